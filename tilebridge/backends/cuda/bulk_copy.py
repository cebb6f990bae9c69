"""The copy engines of a target. This file holds the bulk engine, TMA; `warp_copies` holds the others.

One function decides for loads, stores and reductions alike. It prefers the 1D copy, which needs no descriptor but
clips nothing, and then the tensor copy.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

from tilebridge.backends.cuda import instructions as ptx
from tilebridge.backends.cuda.warp_copies import AsyncCopies, MatrixMoves
from tilebridge.backends.cuda.wgmma import GROUP_THREADS
from tilebridge.core import loops
from tilebridge.core.addressing import in_bounds
from tilebridge.core.clusters import PAIR, PairEngine
from tilebridge.core.copy_engines import BulkEngine, BulkPlan, BulkQueue, CopyEngine, Sending, Signals
from tilebridge.core.ir import (
    TRUE,
    AtomicOp,
    Body,
    Buffer,
    Copy,
    Descriptor,
    DType,
    Eviction,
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
from tilebridge.core.ir.dtypes import float64, int64
from tilebridge.core.layout import SWIZZLE_ROWS, SharedLayout
from tilebridge.core.passes.atomics import COMBINERS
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


class _BulkGroups(BulkQueue):
    def wait(self, pending: int, registers: Sequence[Buffer]) -> Body:
        return (Issue(ptx.BulkWait(pending, reads_only=True)),)

    def commit(self) -> Body:
        return (Issue(ptx.BulkCommit()),)


def _sides(copy: Copy) -> tuple[Region, Region]:
    """The global region, and the shared one."""
    return (copy.source, copy.dest) if copy.source.buffer.space is Space.GLOBAL else (copy.dest, copy.source)


def _can_reduce(op: AtomicOp, dtype: DType) -> bool:
    """PTX ISA, "cp.reduce.async.bulk", to global memory."""
    if op in (AtomicOp.ADD, AtomicOp.MIN, AtomicOp.MAX) and dtype.is_float:
        return dtype.bits == 16 or (dtype.bits > 16 and op is AtomicOp.ADD)
    return op in COMBINERS and dtype.is_integer and dtype.bits >= 32


@dataclass(frozen=True, kw_only=True)
class LinearPlan(BulkPlan):
    combine: AtomicOp | None

    def issue(self, copy: Copy, signal: Run | None, context: Context) -> Body:
        count = math.prod(copy.dest.extents)
        far, near = (Run(context.flat(r.buffer), context.offset(r.buffer, r.origin), count) for r in _sides(copy))
        size = count * near.buffer.dtype.bytes
        if signal is None:
            return (Sending(ptx.BulkStore(size, self.combine, copy.eviction), (near, far)),)
        return (Issue(ptx.BulkLoad(size, copy.eviction), (near, far, signal)),)


def _is_contiguous(region: Region) -> bool:
    axes = enumerate(zip(region.extents, region.buffer.strides, strict=True))
    return all(extent == 1 or static(stride) == math.prod(region.extents[a + 1 :]) for a, (extent, stride) in axes)


def _linear_obstacle(region: Region, tile: Region, context: Context) -> str | None:
    tensor, size = region.buffer, region.buffer.dtype.bytes
    if context.shared_layout(tile.buffer).span:
        return f"{tile.buffer.name} is swizzled"
    if math.prod(region.extents) * size % _UNIT:
        return f"its size is no multiple of {_UNIT} bytes"
    for side in (region, tile):
        start = SharedLayout().offset(side.buffer, side.origin)
        if not _is_contiguous(side):
            return f"its part of {side.buffer.name} is not contiguous"
        if context.alignment(side.buffer) < _UNIT or start.divisor * size % _UNIT:
            return f"its part of {side.buffer.name} is not known to start at a multiple of {_UNIT} bytes"
    last = [start + (extent - 1) for start, extent in zip(region.origin, region.extents, strict=True)]
    inside = in_bounds(tensor, region.origin) & in_bounds(tensor, last)
    return None if inside is TRUE else f"it may reach outside {tensor.name}"


@dataclass(frozen=True, kw_only=True)
class TensorPlan(BulkPlan):
    descriptor: Descriptor
    axes: tuple[int, ...]
    """Those of the tensor that the descriptor has, innermost first."""
    box: tuple[int, ...]
    """The extents of one instruction's box, on the axes of the regions' `shape`."""
    combine: AtomicOp | None
    multicast: int = 0

    def issue(self, copy: Copy, signal: Run | None, context: Context) -> Body:
        tensor, tile = _sides(copy)
        steps = [loops.counter("box", whole // part) for whole, part in zip(tile.shape, self.box, strict=True)]
        corner = [step * part for step, part in zip(steps, self.box, strict=True)]
        offset = context.shared_layout(tile.buffer).offset(tile.buffer, tile.element(corner), permuted=False)
        shared, origin = Run(context.flat(tile.buffer), offset), tensor.element(corner)
        # A box this far out holds nothing of the tensor, so clamping changes nothing.
        at = [maximum(minimum(origin[axis], _LARGEST_COORDINATE), -_LARGEST_COORDINATE - 1) for axis in self.axes]
        if signal is None:
            issue = Issue(ptx.TensorStore(len(at), self.combine, copy.eviction), (shared, self.descriptor, *at))
        else:
            issue = Issue(
                ptx.TensorLoad(len(at), copy.eviction, self.multicast), (shared, self.descriptor, signal, *at)
            )
        return loops.unrolled(steps, [issue])


def _tensor_obstacle(region: Region, axes: Sequence[int], storing: bool, context: Context) -> str | None:
    tensor, size = region.buffer, region.buffer.dtype.bytes
    if tensor.base and tensor.base.dtype is not tensor.dtype:
        return f"{tensor.name} is a view of another dtype"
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
    takes_panels = span and not tile.origin[-1].divisor * size % span and not tile.extents[-1] * size % span
    inner = slice(first + 1, -1 if takes_panels else None)
    if tile.extents[inner] != buffer.extents[inner] or tile.extents[-1] == 1:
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


class Tma(BulkEngine, PairEngine):
    signals = _Mbarriers()
    stores = _BulkGroups()
    fence = (Issue(ptx.ProxyFence()),)
    meet = (Issue(ptx.ClusterSync()),)
    group_threads = GROUP_THREADS

    def __init__(self, target: Target) -> None:
        self.target = target
        # On the newer targets that have TMA but no wgmma, extra roles have never been measured to help.
        self.suits_roles = "wgmma" in target.features

    def share_registers(self, count: int, increase: bool) -> Body | None:
        return (Issue(ptx.SetRegisters(count, increase)),) if "setmaxnreg" in self.target.features else None

    def arrive_in(self, signal: Run, rank: Expr) -> Body:
        return (Issue(ptx.MbarrierArriveIn(), (signal, rank)),)

    def for_both(self, plan: BulkPlan) -> BulkPlan | None:
        return dataclasses.replace(plan, multicast=(1 << PAIR) - 1) if isinstance(plan, TensorPlan) else None

    def plan(self, copy: Copy, context: Context, combine: AtomicOp | None = None) -> BulkPlan | str:
        region, tile = _sides(copy)
        dtype, kind = region.buffer.dtype, "reduction" if combine else "store" if region is copy.dest else "load"
        if not (copy.bulk and context.options.bulk_copies):
            return f"no TMA: it is turned off for this {'kernel' if copy.bulk else 'copy'}"
        if dtype is not tile.buffer.dtype or not region.shape:
            return "no TMA: the copy converts its elements" if region.shape else "no TMA: the copy has one element"
        if combine and not _can_reduce(combine, dtype):
            return f"no TMA: it cannot {combine.value} {dtype}"
        hint = "" if copy.eviction is Eviction.NORMAL else f", {copy.eviction.value}"
        obstacle = _linear_obstacle(region, tile, context)
        if obstacle is None:
            summary = f"1D bulk {kind} of {math.prod(region.extents) * dtype.bytes} bytes{hint}"
            return LinearPlan(summary=summary, queue=self.stores, combine=combine)
        plan = self._tensor_plan(copy, context, combine)
        if isinstance(plan, str):
            return f"no TMA: {plan} (no 1D form: {obstacle})"
        return dataclasses.replace(plan, summary=f"TMA {kind} of {plan.summary}{hint} (no 1D form: {obstacle})")

    def _tensor_plan(self, copy: Copy, context: Context, combine: AtomicOp | None) -> TensorPlan | str:
        region, tile = _sides(copy)
        tensor, last = region.buffer, len(region.extents) - 1
        # The PTX ISA allows some reductions of int64 here, but an H100 faults on a kernel that has those.
        if combine and tensor.dtype in (float64, int64):
            return f"a tensor copy cannot {combine.value} {tensor.dtype}"
        trivial = [
            static(n) == 1 and static(at) == 0 and e == 1
            for n, at, e in zip(tensor.shape, region.origin, region.extents, strict=True)
        ]
        axes = tuple(axis for axis in range(last, -1, -1) if axis == last or not trivial[axis])
        if obstacle := _tensor_obstacle(region, axes, region is copy.dest, context):
            return obstacle
        span = context.shared_layout(tile.buffer).span
        box = _box(tile, span)
        if box is None:
            return f"this part of {tile.buffer.name} is not made of aligned, contiguous boxes"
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
        return TensorPlan(
            summary=f"{' x '.join(map(str, box))}{'-element' * (len(box) == 1)} boxes"
            + (f", {span}-byte swizzle" if span else ""),
            queue=self.stores,
            prepare=(Issue(ptx.PrefetchDescriptor(), (descriptor,)),),
            descriptor=descriptor,
            axes=axes,
            box=box,
            combine=combine,
        )


def copy_engines(target: Target) -> Sequence[CopyEngine]:
    engines: dict[str, CopyEngine] = {
        "bulk_copy": Tma(target),
        "cp_async": AsyncCopies(),
        "ldmatrix": MatrixMoves(target),
    }
    return [engine for feature, engine in engines.items() if feature in target.features]
