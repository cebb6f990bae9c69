"""When buffers hold values, as intervals of statement numbers."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Mapping

from tilebridge.core.effects import own_accesses
from tilebridge.core.ir import Body, Buffer, For, Parallel, Space, Stmt, While, walk
from tilebridge.core.ir.scheduled import BlockLoop, BulkCopy, RingOp
from tilebridge.core.passes.context import Context

Interval = tuple[int, int]
_ALWAYS = (-1, sys.maxsize)


def lifetimes(body: Body, space: Space, context: Context) -> dict[Buffer, Interval]:
    """A buffer used in a loop lives throughout it, unless it is transient and that loop is the first to use it.

    A producer's ring lives from the start.
    """
    found: dict[Buffer, Interval] = {}
    clock = itertools.count()

    def widen(buffer: Buffer, interval: Interval) -> None:
        first, last = found.get(buffer, interval)
        found[buffer] = min(first, interval[0]), max(last, interval[1])

    def visit(stmt: Stmt) -> set[Buffer]:
        start = next(clock)
        if isinstance(stmt, RingOp) and stmt.ring.signals and space is Space.SHARED:
            widen(stmt.ring.signals, _ALWAYS)
            for buffer in stmt.ring.buffers:
                widen(buffer, _ALWAYS if context.is_persistent else (-1, -1))
        for buffer in stmt.plan.queue.signals if isinstance(stmt, BulkCopy) and space is Space.SHARED else ():
            widen(buffer, _ALWAYS)
        is_producer = isinstance(stmt, RingOp | BulkCopy) and stmt.ring and stmt.ring.signals
        own = {a.buffer.storage for a in own_accesses(stmt) if a.buffer.space is space and not is_producer}
        used = own.union(*(visit(inner) for nested in walk.bodies(stmt) for inner in nested))
        end = next(clock)
        repeats = isinstance(stmt, For | While) and not isinstance(stmt, BlockLoop)
        lasting = {b for b in used - own if b not in context.transient or found[b][0] < start} if repeats else set()
        for buffer in used if isinstance(stmt, Parallel) else own | lasting:
            widen(buffer, (start, end))
        for buffer in own if isinstance(stmt, BulkCopy) and context.is_persistent else ():
            widen(buffer, _ALWAYS)  # A store may still be reading when the next tile begins.
        return used

    for stmt in body:
        visit(stmt)
    # In the order of first use, and not that of the sets above, so that ties break the same way in every process.
    return {buffer: found[buffer] for buffer in (*(b.storage for b in walk.buffers(body)), *found) if buffer in found}


def overlap(a: Interval, b: Interval) -> bool:
    return a[0] <= b[1] and b[0] <= a[1]


def peak(lives: Mapping[Buffer, Interval], size: Callable[[Buffer], int]) -> int:
    """The greatest total size that is alive at once."""
    steps = sorted(s for b, (first, last) in lives.items() for s in ((first, 0, size(b)), (last, 1, -size(b))))
    return max(itertools.accumulate(change for _, _, change in steps), default=0)
