"""Lane exchanges and votes. PTX ISA, "shfl.sync" and "vote.sync": every mode moves 32 bits."""

from __future__ import annotations

from tilebridge.core.cfamily import Printer, Term, call, converted, literal
from tilebridge.core.ir import Expr, Shuffle, ShuffleMode, bitcast, cast, select
from tilebridge.core.ir.dtypes import float32, int32, uint32
from tilebridge.core.target import ShuffleRule, Target

_FUNCTIONS = {
    ShuffleMode.INDEX: "__shfl_sync",
    ShuffleMode.XOR: "__shfl_xor_sync",
    ShuffleMode.UP: "__shfl_up_sync",
    ShuffleMode.DOWN: "__shfl_down_sync",
}


def rules(target: Target) -> tuple[ShuffleRule, ...]:
    return (ShuffleRule(frozenset(ShuffleMode), bits=32),)


def lane_mask(printer: Printer, mask: Expr | None) -> Term:
    # Lanes that a partial wave lacks count as having exited, so the full mask suits it too.
    return literal(-1, uint32) if mask is None else printer.term(mask, uint32)


def shuffle(printer: Printer, stmt: Shuffle) -> Term:
    if stmt.mode is ShuffleMode.BALLOT:
        return call("__ballot_sync", (lane_mask(printer, stmt.mask), printer.term(stmt.value > 0)), uint32)
    lane = stmt.lane
    if stmt.mode is not ShuffleMode.INDEX and (lane.low < 0 or lane.high >= printer.lanes):
        # The instruction reads five bits of the distance, and anything beyond them leaves the group.
        wide = cast(lane, int32) if lane.dtype.bits < 32 else lane
        lane = select((wide >= 0) & (wide < printer.lanes), wide, 0)
    carried = float32 if stmt.value.dtype is float32 else uint32
    value = printer.term(bitcast(stmt.value, carried), carried)
    operands = (lane_mask(printer, stmt.mask), value, printer.term(lane, int32), literal(stmt.width))
    return converted(call(_FUNCTIONS[stmt.mode], operands, carried), stmt.value.dtype)
