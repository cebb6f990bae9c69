"""Gives each shared buffer its offset. Buffers whose lifetimes do not meet may overlap; barriers come afterwards."""

from __future__ import annotations

from tilebridge.core.errors import ResourceError
from tilebridge.core.ir import Buffer, Kernel, Space, walk
from tilebridge.core.ir.scheduled import BulkCopy
from tilebridge.core.liveness import lifetimes, overlap
from tilebridge.core.occupancy import footprint
from tilebridge.core.passes.context import ALIGNMENT, Context


def allocate_shared(kernel: Kernel, context: Context) -> Kernel:
    lives = lifetimes(kernel.body, Space.SHARED, context)
    sizes = {buffer: footprint(buffer, context) for buffer in lives}
    copies = [stmt for stmt in walk.statements(kernel.body) if isinstance(stmt, BulkCopy)]
    engines = {region.buffer.storage for copy in copies for region in (copy.source, copy.dest)}
    offsets = context.shared_offsets

    def alignment(buffer: Buffer) -> int:
        layout = context.shared_layout(buffer)
        return layout.alignment if layout.span or buffer in engines else ALIGNMENT

    for buffer in sorted(lives, key=lambda buffer: (-alignment(buffer), -sizes[buffer])):
        offset = 0
        for other in sorted(
            (other for other in offsets if overlap(lives[other], lives[buffer])), key=offsets.__getitem__
        ):
            if offset + sizes[buffer] > offsets[other]:
                offset = max(offset, -(-(offsets[other] + sizes[other]) // alignment(buffer)) * alignment(buffer))
        offsets[buffer] = offset
    context.shared_bytes = max((offsets[buffer] + sizes[buffer] for buffer in offsets), default=0)
    if context.shared_bytes > context.target.shared_bytes:
        largest = sorted(sizes, key=sizes.__getitem__, reverse=True)
        listing = ", ".join(f"{buffer.name} {sizes[buffer]:,}" for buffer in largest[:6])
        raise ResourceError(
            f"the kernel needs {context.shared_bytes:,} bytes of shared memory, "
            f"and {context.target.name} has {context.target.shared_bytes:,} for a block",
            largest[0].span or kernel.span,
            f"The largest buffers, in bytes: {listing}. Use smaller tiles or a narrower dtype.",
        )
    return kernel
