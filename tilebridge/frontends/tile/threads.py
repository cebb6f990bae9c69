"""What threads do together or apart: barriers, shuffles, warp reductions, thread groups and early exits."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from tilebridge.core import ir
from tilebridge.core.errors import Span
from tilebridge.core.ir import INDEX, ShuffleMode
from tilebridge.core.ir.dtypes import int32, uint32, uint64
from tilebridge.frontends.tile import scalars, values
from tilebridge.frontends.tile.builder import Role, current
from tilebridge.frontends.tile.kernels import WARP
from tilebridge.frontends.tile.positions import here, invalid
from tilebridge.frontends.tile.reductions import COMBINE
from tilebridge.frontends.tile.values import Value

ALL_LANES = 0xFFFFFFFF
NAMED_BARRIERS = 16


def _barrier(barrier_id: object, count: object, waits: bool) -> None:
    builder = current()
    threads = builder.collective("A barrier").threads
    if barrier_id is None:
        if count is not None:
            raise invalid(f"arrive_count={count} has no barrier_id", "Give an id too, as in T.sync_threads(1, 64).")
        builder.emit(ir.Barrier())
        return
    name = values.static(barrier_id, "barrier_id")
    arrivals = threads if count is None else values.static(count, "arrive_count")
    if not 0 <= name < NAMED_BARRIERS:
        raise invalid(f"there is no barrier {name}", f"Give an id from 0 to {NAMED_BARRIERS - 1}.")
    if not 0 < arrivals <= threads or arrivals % WARP:
        hint = f"Give a multiple of {WARP}, at most the block's {threads} threads."
        raise invalid(f"a named barrier cannot wait for {arrivals} threads", hint)
    builder.emit(ir.Barrier(name, arrivals, waits))


def sync_threads(barrier_id: object = None, arrive_count: object = None) -> None:
    """Waits for the block or, at a named barrier, for `arrive_count` of its threads."""
    _barrier(barrier_id, arrive_count, waits=True)


def named_barrier_arrive(barrier_id: object, thread_count: object) -> None:
    """Counts as arrived at a named barrier, and goes on."""
    _barrier(barrier_id, thread_count, waits=False)


def _lane_mask(mask: object) -> ir.Expr | None:
    if mask is None or (isinstance(mask, int) and mask in (ALL_LANES, -1)):
        return None
    value = values.as_value(mask)
    values.offset(value, "a mask of lanes")
    is_wide = mask > ALL_LANES if isinstance(mask, int) else value.dtype.bits == 64
    return values.convert(value, uint64 if is_wide else uint32)


def sync_warp(mask: object = None) -> None:
    current().collective("T.sync_warp")
    current().emit(ir.WaveBarrier(_lane_mask(mask)))


def _shuffle(mode: ShuffleMode, value: object, lane: object, width: object, mask: object) -> Value:
    builder, item, lanes = current(), values.as_value(value), values.static(width, "a shuffle's width")
    builder.collective("A shuffle")
    if lanes not in (1, 2, 4, 8, 16, 32, 64):
        raise invalid(f"a shuffle cannot have the width {lanes}", "Give a power of two, at most the size of a warp.")
    sent = item.expr
    if item.is_index and int32.limits[0] <= sent.low and sent.high <= int32.limits[1]:
        sent = ir.cast(sent, int32)
    result = ir.Var(builder.take_name("shuffled"), sent.dtype)
    builder.emit(ir.Shuffle(result, mode, sent, values.offset(lane, "a lane"), lanes, _lane_mask(mask)))
    return values.index(ir.cast(result, INDEX)) if item.is_index else Value(result)


def shfl_sync(value: object, srcLane: object, width: object = WARP, mask: object = ALL_LANES) -> Value:
    """The value of lane `srcLane` in this lane's group of `width`."""
    return _shuffle(ShuffleMode.INDEX, value, srcLane, width, mask)


def shfl_xor(value: object, delta: object, width: object = WARP, mask: object = ALL_LANES) -> Value:
    return _shuffle(ShuffleMode.XOR, value, delta, width, mask)


def shfl_up(value: object, delta: object, width: object = WARP, mask: object = ALL_LANES) -> Value:
    return _shuffle(ShuffleMode.UP, value, delta, width, mask)


def shfl_down(value: object, delta: object, width: object = WARP, mask: object = ALL_LANES) -> Value:
    return _shuffle(ShuffleMode.DOWN, value, delta, width, mask)


def _warp_reduction(kind: str) -> Callable[[object], Value]:
    def warp_reduce(value: object) -> Value:
        """The result over this thread's 32 lanes, on each of them. Lanes past the block's end do not count."""
        builder = current()
        launch, builder.names = builder.collective(f"T.warp_reduce_{kind}"), []
        thread, total = values.index(launch.thread), values.as_value(value)
        total = Value(total.pinned(), total.is_index)
        for distance in (16, 8, 4, 2, 1):
            if launch.threads % WARP == 0:
                total = values.as_value(COMBINE[kind](total, shfl_xor(total, distance)))
                continue
            present = (thread % WARP + distance < WARP) & (thread + distance < launch.threads)
            other = shfl_sync(total, scalars.if_then_else(present, thread + distance, thread) % WARP)
            total = scalars.if_then_else(present, COMBINE[kind](total, other), total)
        return total if launch.threads % WARP == 0 else shfl_sync(total, 0)

    return warp_reduce


warp_reduce_sum = _warp_reduction("sum")
warp_reduce_max = _warp_reduction("max")
warp_reduce_min = _warp_reduction("min")
warp_reduce_bitand = _warp_reduction("bitand")
warp_reduce_bitor = _warp_reduction("bitor")


def thread_return() -> None:
    """Ends this thread."""
    builder = current()
    if builder.in_parallel:
        raise invalid("a thread cannot end inside T.Parallel", "Use `continue` to skip an element.")
    builder.emit(ir.Return())


def thread_group(first: int, count: int) -> contextlib.AbstractContextManager[None]:
    """`with T.thread_group(first, count):` runs its body, tile operations included, on those threads alone."""
    threads = current().collective("T.thread_group").threads
    if first < 0 or count < 1 or first + count > threads:
        raise invalid(f"a block of {threads} has no {count} threads from {first}", "Choose a range within the block.")
    return _group(first, count, here())


@contextlib.contextmanager
def _group(first: int, count: int, span: Span) -> Iterator[None]:
    builder = current()
    builder.open(Role.BRANCH)
    yield
    builder.emit(ir.ThreadGroup(first, count, builder.close(), span=span))
