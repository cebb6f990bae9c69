"""Votes and scans within a warp of 32 lanes, and votes of a whole block. Lanes past the block's end take no part."""

from __future__ import annotations

from collections.abc import Callable

from tilebridge.core import ir
from tilebridge.core.ir import Op, ShuffleMode, Space
from tilebridge.core.ir.dtypes import int32, uint32, uint64, unsigned
from tilebridge.frontends.tile import scalars, values
from tilebridge.frontends.tile.allocation import allocate
from tilebridge.frontends.tile.builder import current
from tilebridge.frontends.tile.kernels import WARP
from tilebridge.frontends.tile.reductions import COMBINE
from tilebridge.frontends.tile.threads import ALL_LANES, _lane_mask, shfl_up, sync_threads
from tilebridge.frontends.tile.values import Value


def _ballot(holds: ir.Expr, mask: object) -> ir.Expr:
    builder = current()
    builder.collective("A vote")
    result = ir.Var(builder.take_name("votes"), uint32)
    builder.emit(ir.Shuffle(result, ShuffleMode.BALLOT, ir.cast(holds, uint32), ir.ZERO, WARP, _lane_mask(mask)))
    return result


def ballot_sync(predicate: object, mask: object = ALL_LANES) -> Value:
    """A uint64 whose bit `n` is set if lane `n` is in `mask` and its predicate holds."""
    return Value(ir.cast(_ballot(values.condition(predicate), mask), uint64))


def ballot(predicate: object) -> Value:
    return ballot_sync(predicate)


def any_sync(predicate: object, mask: object = ALL_LANES) -> Value:
    """1 if the predicate holds on any lane of `mask`, else 0."""
    return Value(ir.cast(_ballot(values.condition(predicate), mask) > 0, int32))


def all_sync(predicate: object, mask: object = ALL_LANES) -> Value:
    """1 if the predicate holds on every lane of `mask`, else 0."""
    return Value(ir.cast(_ballot(~values.condition(predicate), mask).equals(0), int32))


def match_any_sync(value: object, mask: object = ALL_LANES) -> Value:
    """A uint32 with a bit for each lane of `mask` whose value has the same bits as this lane's."""
    item = values.as_value(value).pinned()
    bits, peers = ir.bitcast(item, unsigned(item.dtype.bits)), _ballot(ir.TRUE, mask)
    for position in range(item.high.bit_length() if item.dtype.is_integer and item.low >= 0 else item.dtype.bits):
        is_set = (bits >> position & 1) > 0
        votes = _ballot(is_set, mask)
        peers &= ir.select(is_set, votes, ~votes)
    return Value(peers)


def match_all_sync(value: object, mask: object = ALL_LANES) -> Value:
    """The lanes of `mask` as a uint32 if their values all have the same bits, else 0."""
    peers = match_any_sync(value, mask).expr
    return Value(ir.select(peers.equals(_ballot(ir.TRUE, mask)), peers, 0))


def _block_count(holds: ir.Expr) -> ir.Expr:
    builder = current()
    launch = builder.collective("A vote of the block")
    warps = -(-launch.threads // WARP)
    counts = allocate("votes", Space.SHARED, warps, "int32")
    count = ir.cast(ir.apply(Op.POPCOUNT, _ballot(holds, None)), int32)
    store = ir.Store(counts.buffer, (launch.thread // WARP,), count)
    builder.emit(ir.If((launch.thread % WARP).equals(0), (store,)))
    sync_threads()
    total = Value(sum((counts.read((ir.const(warp),)) for warp in range(warps)), ir.const(0, int32))).pinned()
    sync_threads()
    return total


def syncthreads_count(predicate: object) -> Value:
    """A barrier that gives the number of the block's threads on which the predicate holds."""
    return Value(_block_count(values.condition(predicate)))


def syncthreads_or(predicate: object) -> Value:
    return Value(ir.cast(_block_count(values.condition(predicate)) > 0, int32))


def syncthreads_and(predicate: object) -> Value:
    return Value(ir.cast(_block_count(~values.condition(predicate)).equals(0), int32))


def _warp_scan(kind: str) -> Callable[[object], Value]:
    def warp_scan(value: object) -> Value:
        """The result over the lanes of this thread's 32, from the first up to and including its own."""
        builder = current()
        launch, builder.names = builder.collective(f"T.warp_scan_{kind}"), []
        lane, total = values.index(launch.thread % WARP), values.as_value(value)
        total = Value(total.pinned(), total.is_index)
        for distance in (1, 2, 4, 8, 16):
            total = scalars.if_then_else(lane >= distance, COMBINE[kind](shfl_up(total, distance), total), total)
        return total

    return warp_scan


warp_scan_sum = _warp_scan("sum")
warp_scan_max = _warp_scan("max")
warp_scan_min = _warp_scan("min")
warp_scan_bitand = _warp_scan("bitand")
warp_scan_bitor = _warp_scan("bitor")
