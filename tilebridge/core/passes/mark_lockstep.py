"""Finds the short serial loops whose iterations may run together, and so share vector accesses. Part of `canonicalise`.

That is what `T.vectorized` asks for. It is proved here and not taken on trust, so any other loop gains it too.
Other short loops that read a tensor are unrolled, so that one iteration's loads need not wait for the last one's work.
"""

from __future__ import annotations

import collections
import dataclasses

from tilebridge.core.effects import Access, Mode, accesses
from tilebridge.core.ir import Body, Buffer, For, If, Let, Op, Space, Stmt, Store, is_op, static, walk
from tilebridge.core.ir.foreign import Foreign
from tilebridge.core.ir.linear import coefficient
from tilebridge.core.ir.scheduled import Lockstep, extended
from tilebridge.core.ir.signals import ThreadCopy
from tilebridge.core.passes.context import Context

_MOST_TRIPS = 32
_MOST_UNROLLED_TRIPS = 8
_MOST_UNROLLED = 256
_PER_THREAD = (Let, Store, If, For, Foreign, ThreadCopy)


def mark_lockstep(stmt: Stmt, context: Context) -> Body | None:
    if type(stmt) is not For or stmt.stages is not None or not 2 <= (static(stmt.extent) or 0) <= _MOST_TRIPS:
        return None
    inner = list(walk.statements(stmt.body))
    if not all(isinstance(each, Let | Store | If) for each in inner):
        return _unrolled(stmt)
    uses: dict[Buffer, list[Access]] = collections.defaultdict(list)
    for access in accesses(stmt.body):
        uses[context.storage(access.buffer)].append(access)
    stores = [each for each in inner if isinstance(each, Store)]
    free = all(_is_private(stmt, found := uses[context.storage(s.buffer)]) or _accumulates(s, found) for s in stores)
    return (extended(stmt, Lockstep),) if free else _unrolled(stmt)


def _unrolled(loop: For) -> Body | None:
    is_plain = all(isinstance(each, _PER_THREAD) for each in walk.statements(loop.body))
    reads = any(access.buffer.space is Space.GLOBAL and access.mode is Mode.READ for access in accesses(loop.body))
    is_short = loop.extent.high <= _MOST_UNROLLED_TRIPS and _length((loop,)) <= _MOST_UNROLLED
    return (dataclasses.replace(loop, unroll=True),) if is_plain and reads and is_short else None


def _length(body: Body) -> int:
    """In statements, once unrolled. A loop in lockstep counts as its vector form."""
    trips = [stmt.extent.high if type(stmt) is For else 1 for stmt in body]
    return sum(count * (sum(map(_length, walk.bodies(stmt))) or 1) for stmt, count in zip(body, trips, strict=True))


def _is_private(loop: For, uses: list[Access]) -> bool:
    """Whether some axis, indexed alike by all the accesses, gives each iteration elements of its own."""
    if any(access.buffer is not uses[0].buffer for access in uses):
        return False
    changing = walk.bound_within(loop.body)
    for first, *others in zip(*(access.region.origin for access in uses), strict=True):
        steady = not first.reads_memory and first.free.isdisjoint(changing)
        if steady and coefficient(first, loop.var) and all(other is first for other in others):
            return True
    return False


def _accumulates(store: Store, uses: list[Access]) -> bool:
    """Whether it adds to a thread's own total, which nothing else in the loop uses."""
    if store.buffer.space is not Space.LOCAL or sorted(a.mode is Mode.READ for a in uses) != [False, True]:
        return False
    total, value = store.buffer[store.indices], store.value
    folds = any(is_op(value, op) for op in (Op.ADD, Op.MIN, Op.MAX)) and value.args[0] is total
    return folds and total not in walk.loads(value.args[1:])
