"""Lane exchanges: by DPP where the pattern is fixed and stays in a row of 16 lanes, else through the LDS crossbar.

A wave runs in lockstep, so the instructions take no mask.
"""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

from tilebridge.backends.hip.targets import is_cdna
from tilebridge.core.cfamily import Term, binary, call, converted, literal
from tilebridge.core.errors import UnsupportedError
from tilebridge.core.ir import (
    Barrier,
    Body,
    Expr,
    Kernel,
    Shuffle,
    ShuffleMode,
    Stmt,
    ThreadGroup,
    WaveBarrier,
    bitcast,
    cast,
    const,
    index,
    select,
    static,
    walk,
)
from tilebridge.core.ir.dtypes import int32, uint32, uint64
from tilebridge.core.passes.context import Context
from tilebridge.core.passes.divergence import Divergence
from tilebridge.core.passes.shuffles import source_lane
from tilebridge.core.target import ShuffleRule, Target

if TYPE_CHECKING:
    from tilebridge.backends.hip.emit import HipPrinter

WARP = 32
"""The lanes that a kernel's 32-bit masks speak of."""
_ROW = 16
_ROW_SHIFTS = {ShuffleMode.DOWN: 0x100, ShuffleMode.UP: 0x110}
_ROW_ROTATE_8, _ROW_XOR = 0x128, 0x160
_EXCHANGES = frozenset({ShuffleMode.INDEX, ShuffleMode.XOR, ShuffleMode.UP, ShuffleMode.DOWN})


def rules() -> tuple[ShuffleRule, ...]:
    return (ShuffleRule(frozenset(ShuffleMode), bits=32),)


def split_waves(kernel: Kernel, context: Context) -> Kernel:
    """Needs the tile level. Makes each half of a wave of 64 lanes one warp, and refuses barriers that AMD lacks."""
    if not any(isinstance(stmt, Shuffle | WaveBarrier | Barrier) for stmt in walk.statements(kernel.body)):
        return kernel
    groups = [stmt for stmt in walk.statements(kernel.body) if isinstance(stmt, ThreadGroup)]
    target, divergent = context.target, Divergence(kernel, context).divergent.union(walk.statements(groups))

    def own_half(mask: Expr | None) -> Expr:
        lanes = const(0xFFFFFFFF, uint64) if mask is None else cast(mask, uint64)
        return lanes << cast(kernel.thread // WARP % 2 * WARP, uint64)

    def change(stmt: Stmt) -> Body | None:
        if isinstance(stmt, Barrier) and stmt.name is not None:
            if stmt.waits and stmt.count in (None, kernel.threads) and stmt not in divergent:
                return (Barrier(span=stmt.span),)
            message = f"{target.name} has no named barriers for part of a block"
            raise UnsupportedError(message, stmt.span, "Use T.sync_threads() with no arguments, on all threads.")
        if target.lanes == WARP or not isinstance(stmt, Shuffle | WaveBarrier):
            return None
        if isinstance(stmt, Shuffle) and stmt.width > WARP:
            return None
        narrow = stmt in divergent if stmt.mask is None else stmt.mask.dtype.bits <= WARP
        stmt = dataclasses.replace(stmt, mask=own_half(stmt.mask)) if narrow else stmt
        if isinstance(stmt, Shuffle) and stmt.mode is ShuffleMode.XOR and stmt.lane.high >= WARP:
            stmt = dataclasses.replace(stmt, lane=select(index(stmt.lane) < WARP, stmt.lane, 0))
        return (stmt,)

    return dataclasses.replace(kernel, body=walk.transform(kernel.body, change))


def shuffle(printer: HipPrinter, stmt: Shuffle) -> Term:
    if stmt.mode not in _EXCHANGES:
        return _ballot(printer, stmt)
    value, lanes = printer.term(bitcast(stmt.value, int32), int32), printer.lanes
    source = source_lane(stmt, printer.kernel.thread % lanes, lanes)
    moved = _by_pattern(stmt, value, printer.target)
    if moved is None and stmt.width == lanes and stmt.mode is ShuffleMode.INDEX and printer.is_uniform(source):
        moved = _builtin("readlane", value, printer.term(source, int32))
    moved = moved or _builtin("ds_bpermute", printer.term(source * 4, int32), value)
    dtype = stmt.value.dtype
    return printer.dialect.bitcast(moved, dtype) if dtype.is_float else converted(moved, dtype)


def _ballot(printer: HipPrinter, stmt: Shuffle) -> Term:
    lanes, holds = printer.lanes, printer.term(~stmt.value.equals(0))
    votes = call(f"__builtin_amdgcn_ballot_w{lanes}", (holds,), uint32 if lanes == WARP else uint64)
    if stmt.mask is not None:
        votes = binary(votes, "&", printer.term(stmt.mask, votes.dtype))
    if lanes > WARP:
        votes = binary(votes, ">>", printer.term(printer.kernel.thread // WARP % 2 * WARP, int32))
    return converted(votes, uint32)


def _builtin(name: str, *operands: Term | int) -> Term:
    return call(f"__builtin_amdgcn_{name}", [literal(x) if isinstance(x, int) else x for x in operands], int32)


def _by_pattern(stmt: Shuffle, value: Term, target: Target) -> Term | None:
    """The ISA manuals' "Data Parallel Processing" and "DS_SWIZZLE_B32"."""
    mode, width, lane = stmt.mode, stmt.width, static(stmt.lane)
    if lane is None or lane < 0:
        return None
    if mode in _ROW_SHIFTS and width == _ROW and 0 < lane < _ROW:
        # A lane with no source in its row keeps the first operand.
        return _builtin("update_dpp", value, value, _ROW_SHIFTS[mode] + lane, 0xF, 0xF, 0)
    if (width <= 4 and lane < 4) or (mode is ShuffleMode.XOR and lane < 4):
        sources = [static(source_lane(stmt, const(own), target.lanes)) or 0 for own in range(4)]
        return _dpp(value, sum(source << 2 * own for own, source in enumerate(sources)))
    if mode is ShuffleMode.INDEX and width <= WARP and width < target.lanes:
        return _builtin("ds_swizzle", value, (WARP - width) | (lane % width) << 5)
    if mode is not ShuffleMode.XOR or lane >= min(width, WARP):
        return None
    if lane < _ROW and (lane == 8 or not is_cdna(target)):
        return _dpp(value, _ROW_ROTATE_8 if is_cdna(target) else _ROW_XOR + lane)
    if lane == _ROW and not is_cdna(target):
        return other_row(value)
    return _builtin("ds_swizzle", value, 0x1F | lane << 10)


def _dpp(value: Term, control: int) -> Term:
    # With a zero for lanes that have no source, LLVM can fold the move into the instruction that uses it.
    return _builtin("update_dpp", 0, value, control, 0xF, 0xF, 1)


def other_row(value: Term) -> Term:
    """On RDNA: the value of the lane 16 away."""
    return _builtin("permlanex16", value, value, literal(0x76543210, uint32), literal(0xFEDCBA98, uint32), 0, 0)
