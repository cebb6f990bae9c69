"""The copy engines of a target. This file holds the bulk engine, TMA; `warp_copies` holds the others."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tilebridge.backends.cuda import instructions as ptx
from tilebridge.backends.cuda.warp_copies import AsyncCopies, MatrixMoves
from tilebridge.backends.cuda.wgmma import GROUP_THREADS
from tilebridge.core import loops
from tilebridge.core.copy_engines import BulkEngine, BulkPlan, CopyEngine, Signals
from tilebridge.core.ir import (
    AtomicOp,
    Body,
    Buffer,
    Copy,
    Descriptor,
    Expr,
    Issue,
    Region,
    Run,
    Space,
    const,
    maximum,
    minimum,
    static,
)
from tilebridge.core.layout import SWIZZLE_ROWS
from tilebridge.core.matrix_units import Queue
from tilebridge.core.passes.context import Context
from tilebridge.core.target import Target

# CUDA driver API, cuTensorMapEncodeTiled.
_UNIT = 16
_LONGEST_SIDE = 256
_MOST_AXES = 5
_LARGEST_STRIDE = 1 << 40
_LARGEST_COORDINATE = (1 << 31) - 1
_LINE = 128


class _Mbarriers(Signals):
    def initialise(self, signal: Run, arrivals: int) -> Body:
        return (Issue(ptx.MbarrierInit(), (signal, const(arrivals))),)

    def arrive(self, signal: Run, expected_bytes: int = 0) -> Body:
        if expected_bytes:
            return (Issue(ptx.MbarrierExpect(), (signal, const(expected_bytes))),)
        return (Issue(ptx.MbarrierArrive(), (signal,)),)

    def wait(self, signal: Run, parity: Expr) -> Body:
        return (Issue(ptx.MbarrierWait(), (signal, parity)),)


class _BulkGroups(Queue):
    def wait(self, pending: int, registers: Sequence[Buffer]) -> Body:
        return (Issue(ptx.BulkWait(pending, reads_only=True)),)

    def commit(self) -> Body:
        return (Issue(ptx.BulkCommit()),)


def _sides(copy: Copy) -> tuple[Region, Region]:
    """The global region, and the shared one."""
    return (copy.source, copy.dest) if copy.source.buffer.space is Space.GLOBAL else (copy.dest, copy.source)


@dataclass(frozen=True, kw_only=True)
class TensorPlan(BulkPlan):
    descriptor: Descriptor
    axes: tuple[int, ...]
    """Those of the tensor that the descriptor has, innermost first."""
    box: tuple[int, ...]
    """The extents of one instruction's box, on the axes of the regions' `shape`."""
    combine: AtomicOp | None

    def issue(self, copy: Copy, signal: Run | None, context: Context) -> Body:
        tensor, tile = _sides(copy)
        steps = [loops.counter("box", whole // part) for whole, part in zip(tile.shape, self.box, strict=True)]
        corner = [step * part for step, part in zip(steps, self.box, strict=True)]
        offset = context.shared_layout(tile.buffer).offset(tile.buffer, tile.element(corner), permuted=False)
        shared, origin = Run(context.flat(tile.buffer), offset), tensor.element(corner)
        # A box this far out holds nothing of the tensor, so clamping changes nothing.
        at = [maximum(minimum(origin[axis], _LARGEST_COORDINATE), -_LARGEST_COORDINATE - 1) for axis in self.axes]
        if signal is None:
            issue = Issue(ptx.TensorStore(len(at), self.combine), (shared, self.descriptor, *at))
        else:
            issue = Issue(ptx.TensorLoad(len(at)), (shared, self.descriptor, signal, *at))
        return loops.unrolled(steps, [issue])


def _tensor_obstacle(region: Region, axes: Sequence[int], storing: bool, context: Context) -> str | None:
    tensor, size = region.buffer, region.buffer.dtype.bytes
    if len(axes) > _MOST_AXES:
        return f"{tensor.name} has more than {_MOST_AXES} axes"
    if static(tensor.strides[-1]) != 1 or region.extents[-1] == 1:
        return f"the tile's rows are not contiguous in {tensor.name}"
    pitches = [tensor.strides[axis] * size for axis in axes[1:]]
    if context.alignment(tensor) < _UNIT or any(pitch.divisor % _UNIT for pitch in pitches):
        return f"the rows of {tensor.name} are not known to start at multiples of {_UNIT} bytes"
    if region.origin[-1].divisor * size % _UNIT or region.extents[-1] * size % _UNIT:
        return f"the tile is not known to start and end at multiples of {_UNIT} bytes"
    if any(extent.low < 1 or extent.high > _LARGEST_COORDINATE for extent in tensor.shape):
        return f"{tensor.name} may be empty, or too long on an axis"
    if any(pitch.low < 1 or pitch.low >= _LARGEST_STRIDE for pitch in pitches):
        return f"a stride of {tensor.name} may be zero, or is too long"
    if storing and (any(start.low < 0 for start in region.origin) or tensor.shape[-1].divisor * size % _UNIT):
        return f"the tile may start before {tensor.name}, or a row of it may end within {_UNIT} bytes"
    return None


def _box(tile: Region, span: int) -> tuple[int, ...] | None:
    """The largest box that tiles the region and that is itself one aligned piece of shared memory."""
    buffer, size, shape = tile.buffer, tile.buffer.dtype.bytes, tile.shape
    first = next(axis for axis, extent in enumerate(tile.extents) if extent > 1)
    start = sum((at * stride for at, stride in zip(tile.origin, buffer.strides, strict=True)), const(0))
    if tile.extents[first + 1 :] != buffer.extents[first + 1 :] or tile.extents[-1] == 1:
        return None
    if span:
        rows_aligned = tile.origin[-2].divisor % SWIZZLE_ROWS == 0 and tile.extents[-2] % SWIZZLE_ROWS == 0
        if not rows_aligned:
            return None
        rows = next(n for n in range(min(shape[-2], _LONGEST_SIDE), 0, -SWIZZLE_ROWS) if shape[-2] % n == 0)
        return (*(1 for _ in shape[:-2]), rows, span // size)
    if start.divisor * size % _LINE:
        return None
    for axis in reversed(range(len(shape))):
        if shape[axis] > _LONGEST_SIDE:
            row_bytes = math.prod(shape[axis + 1 :]) * size
            sides = (n for n in range(_LONGEST_SIDE, 0, -1) if shape[axis] % n == 0 and n * row_bytes % _LINE == 0)
            side = next(sides, None)
            return None if side is None else (*(1 for _ in shape[:axis]), side, *shape[axis + 1 :])
    return shape


class Tma(BulkEngine):
    signals = _Mbarriers()
    stores = _BulkGroups()
    fence = (Issue(ptx.ProxyFence()),)
    group_threads = GROUP_THREADS

    def __init__(self, target: Target) -> None:
        self.target = target

    def share_registers(self, count: int, increase: bool) -> Body | None:
        return (Issue(ptx.SetRegisters(count, increase)),) if "setmaxnreg" in self.target.features else None

    def plan(self, copy: Copy, context: Context, combine: AtomicOp | None = None) -> BulkPlan | str:
        region, tile = _sides(copy)
        tensor, storing = region.buffer, region is copy.dest
        if not (copy.bulk and context.options.bulk_copies):
            return "no TMA: it is turned off"
        if tensor.dtype is not tile.buffer.dtype or not region.shape:
            return "no TMA: the copy converts its elements, or has only one"
        last = len(tensor.shape) - 1
        trivial = [
            static(n) == 1 and static(at) == 0 and e == 1
            for n, at, e in zip(tensor.shape, region.origin, region.extents, strict=True)
        ]
        axes = tuple(axis for axis in range(last, -1, -1) if axis == last or not trivial[axis])
        if obstacle := _tensor_obstacle(region, axes, storing, context):
            return f"no TMA: {obstacle}"
        span = context.shared_layout(tile.buffer).span
        box = _box(tile, span)
        if box is None:
            return f"no TMA: this part of {tile.buffer.name} is not made of aligned, contiguous boxes"
        sides = iter(box)
        extents = [1 if extent == 1 else next(sides) for extent in region.extents]
        descriptor = Descriptor(
            f"{tensor.name}_map",
            context.flat(tensor.storage),
            tuple(context.at_launch(tensor.shape[axis]) for axis in axes),
            tuple(context.at_launch(tensor.strides[axis] * tensor.dtype.bytes) for axis in axes[1:]),
            tuple(extents[axis] for axis in axes),
            span,
        )
        if tensor.base and tensor.base.dtype is not tensor.dtype:
            return f"no TMA: {tensor.name} is a view of another dtype"
        kind = "reduction" if combine else "store" if storing else "load"
        summary = f"TMA {kind} of {' x '.join(map(str, box))} boxes" + (f", {span}-byte swizzle" if span else "")
        prepare = (Issue(ptx.PrefetchDescriptor(), (descriptor,)),)
        return TensorPlan(summary=summary, prepare=prepare, descriptor=descriptor, axes=axes, box=box, combine=combine)


def copy_engines(target: Target) -> Sequence[CopyEngine]:
    engines = {"bulk_copy": Tma(target), "cp_async": AsyncCopies(), "ldmatrix": MatrixMoves(target)}
    # On the newer targets that have TMA but no wgmma, extra roles have never been measured to help.
    usable = target.features - (set() if "wgmma" in target.features else {"bulk_copy"})
    return [engine for feature, engine in engines.items() if feature in usable]
