"""`T.Kernel`, and the ids and extents of its blocks and threads."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

from tilebridge.core import ir
from tilebridge.core.ir import walk
from tilebridge.frontends.tile import values
from tilebridge.frontends.tile.builder import Launch, Role, current
from tilebridge.frontends.tile.grid_sync import split
from tilebridge.frontends.tile.packing import by_atomics
from tilebridge.frontends.tile.partials import with_partials
from tilebridge.frontends.tile.positions import here, invalid, unsupported
from tilebridge.frontends.tile.values import Value

WARP = 32
"""The language's warp, on every target."""


class Unpackable(Value):
    """The only id of a grid or loop with one axis. `as i` and `as (i,)` both take it."""

    __slots__ = ()

    def __iter__(self) -> Iterator[Value]:
        yield self


class Kernel:
    """`with T.Kernel(*grid, threads=128) as ids:` is one launch. Its body runs on every thread of every block."""

    def __init__(
        self,
        *blocks: object,
        threads: object = None,
        prelude: str | None = None,
        cluster_dims: object = None,
        is_cpu: bool = False,
        name: str | None = None,
    ) -> None:
        if cluster_dims not in (None, 1, (1, 1, 1), [1, 1, 1]):
            raise unsupported("T.Kernel does not support `cluster_dims`", "Remove the keyword.")
        self.sources = [prelude] if prelude else []
        counts = threads if isinstance(threads, tuple | list) else (128 if threads is None else threads,)
        self.thread_extents = tuple(values.static(count, "the number of threads") for count in counts)
        if len(blocks) > 3 or not 1 <= len(counts) <= 3:
            message = f"the grid has {len(blocks)} axes and the threads have {len(counts)}"
            raise invalid(message, "Each takes one to three. Fold further axes into one with `//` and `%`.")
        if min(self.thread_extents) < 1:
            raise invalid(f"a block cannot have {threads} threads", "Give a positive number, such as 128.")
        self.grid = tuple(values.offset(extent, "a grid's extent") for extent in blocks) or (ir.ONE,)
        self.name = name
        self.span = here()

    def __enter__(self) -> Any:
        builder = current()
        if builder.launch is not None:
            raise invalid("T.Kernel is inside another T.Kernel", "End the first; kernels run one after another.")
        if len(builder.names) not in (0, 1, len(self.grid)):
            message = f"the grid has {len(self.grid)} axes, but {len(builder.names)} block ids are named"
            raise invalid(message, "Name one id for each axis.")
        builder.check_visible(self.grid, self.span)
        blocks = tuple(
            ir.Var.below(builder.take_name(f"b{axis}"), n) for axis, n in zip("xyz", self.grid, strict=False)
        )
        thread = ir.Var.below("thread", math.prod(self.thread_extents))
        builder.launch = Launch(self.grid, blocks, self.thread_extents, thread, sources=list(self.sources))
        builder.open(Role.KERNEL, (*blocks, thread))
        return Unpackable(blocks[0], is_index=True) if len(blocks) == 1 else tuple(map(values.index, blocks))

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            builder = current()
            launch, builder.launch = builder.kernel("T.Kernel"), None
            name = self.name or (f"{builder.name}_{len(builder.kernels)}" if builder.kernels else builder.name)
            body = walk.transform(builder.close(), by_atomics)
            body = with_partials(body, launch.reducers, launch.threads) if launch.reducers else body
            kernel = ir.Kernel(
                name, self.grid, launch.blocks, launch.threads, launch.thread, body, self.span, launch.band
            )
            builder.kernels += split(kernel, builder.scratch)


def _along(items: Sequence[Any], dim: int, beyond: object) -> Any:
    if dim not in (0, 1, 2):
        raise invalid(f"there is no axis {dim}", "Give 0, 1 or 2.")
    return items[dim] if dim < len(items) else beyond


def get_thread_extent(dim: int = 0) -> int:
    return int(_along(current().kernel("T.get_thread_extent").thread_extents, dim, 1))


def get_thread_binding(dim: int = 0) -> Value:
    launch = current().kernel("T.get_thread_binding")
    extent = get_thread_extent(dim)
    return values.index(launch.thread // math.prod(launch.thread_extents[:dim]) % extent)


def thread_binding(start: object, stop: object = None, thread: str = "", annotations: object = None) -> Value:
    """TVM's spelling of a thread's id. A `for` over it runs once."""
    dim = {f"threadIdx.{axis}": dim for dim, axis in enumerate("xyz")}.get(thread)
    bounds = [values.static(bound, "a thread axis") for bound in ((0, start) if stop is None else (start, stop))]
    if dim is None or bounds != [0, get_thread_extent(dim)]:
        hint = 'It takes 0, the extent given to T.Kernel, and thread="threadIdx.x", .y or .z.'
        raise unsupported(f"T.thread_binding cannot bind {bounds} to {thread!r}", hint)
    return Unpackable(get_thread_binding(dim).expr, is_index=True)


def get_block_extent(dim: int = 0) -> int | Value:
    return values.size(_along(current().kernel("T.get_block_extent").grid, dim, ir.ONE))


def get_block_binding(dim: int = 0) -> Value:
    return values.index(_along(current().kernel("T.get_block_binding").blocks, dim, ir.ZERO))


def get_thread_extents() -> list[int]:
    return [get_thread_extent(dim) for dim in range(3)]


def get_thread_bindings() -> list[Value]:
    return [get_thread_binding(dim) for dim in range(3)]


def get_block_extents() -> list[int | Value]:
    return [get_block_extent(dim) for dim in range(3)]


def get_block_bindings() -> list[Value]:
    return [values.index(block) for block in current().kernel("T.get_block_bindings").blocks]


def get_lane_idx(warp_size: object = None) -> Value:
    return values.index(current().kernel("T.get_lane_idx").thread) % (warp_size or WARP)


def get_warp_idx(warp_size: object = None) -> Value:
    return values.index(current().kernel("T.get_warp_idx").thread) // (warp_size or WARP)


def get_warp_group_idx(warp_size: object = None, warps_per_group: object = None) -> Value:
    return get_warp_idx(warp_size) // (warps_per_group or 4)


def use_swizzle(panel_size: int, order: str = "row", enable: bool = True) -> None:
    """A hint: run the blocks in bands, so that neighbours share cached data."""
    current().kernel("T.use_swizzle").band = max(values.static(panel_size, "panel_size"), 0) if enable else 0
