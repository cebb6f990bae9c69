"""Cuts a `Gemm` along K where shared memory has no room for whole copies of its operands. Part of `canonicalise`."""

from __future__ import annotations

import dataclasses

from tilebridge.core.ir import FALSE, Body, Gemm, Region, Space, Stmt, walk
from tilebridge.core.passes.context import Context

_STEP_BYTES = 32
"""The depth of a matrix instruction. A slice is a multiple of it."""


def slice_gemms(body: Body, context: Context) -> Body:
    viewed = {buffer.base for buffer in walk.buffers(body) if buffer.base}

    def change(gemm: Stmt) -> Body | None:
        if not isinstance(gemm, Gemm) or gemm.c.buffer.storage in (gemm.a.buffer.storage, gemm.b.buffer.storage):
            return None
        copied = [x for x in (gemm.a, gemm.b) if x.buffer.space is not Space.SHARED or x.buffer.storage in viewed]
        depth, size = gemm.sizes[2], sum(x.extents[-2] * x.extents[-1] * x.buffer.dtype.bytes for x in copied)
        if context.fits_window(size) or any(value.reads_memory for value in walk.expressions(gemm)):
            return None
        unit = _STEP_BYTES // gemm.a.buffer.dtype.bytes
        step = max(depth * context.thrift.window // size // unit, 1) * unit
        context.note(gemm.span, f"in slices {step} deep: shared memory has no room for copies of the whole operands")
        return tuple(
            dataclasses.replace(
                gemm,
                a=_slice(gemm.a, -2 if gemm.transpose_a else -1, start, step),
                b=_slice(gemm.b, -1 if gemm.transpose_b else -2, start, step),
                clear=FALSE if start else gemm.clear,
            )
            for start in range(0, depth, step)
        )

    return walk.transform(body, change)


def _slice(region: Region, axis: int, start: int, step: int) -> Region:
    origin, extents = list(region.origin), list(region.extents)
    origin[axis], extents[axis] = origin[axis] + start, min(step, extents[axis] - start)
    return Region(region.buffer, tuple(origin), tuple(extents))
