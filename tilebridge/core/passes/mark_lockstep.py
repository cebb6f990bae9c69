"""Finds the short serial loops whose iterations may run together, and so share vector accesses. Part of `canonicalise`.

That is what `T.vectorized` asks for. It is proved here and not taken on trust, so any other loop gains it too.
"""

from __future__ import annotations

import collections

from tilebridge.core.effects import Access, Mode, accesses
from tilebridge.core.ir import Body, Buffer, For, If, Let, Op, Space, Stmt, Store, is_op, static, walk
from tilebridge.core.ir.linear import coefficient
from tilebridge.core.ir.scheduled import Lockstep, extended
from tilebridge.core.passes.context import Context

_MOST_TRIPS = 32


def mark_lockstep(stmt: Stmt, context: Context) -> Body | None:
    if type(stmt) is not For or stmt.stages is not None or not 2 <= (static(stmt.extent) or 0) <= _MOST_TRIPS:
        return None
    inner = list(walk.statements(stmt.body))
    if not all(isinstance(each, Let | Store | If) for each in inner):
        return None
    uses: dict[Buffer, list[Access]] = collections.defaultdict(list)
    for access in accesses(stmt.body):
        uses[context.storage(access.buffer)].append(access)
    stores = [each for each in inner if isinstance(each, Store)]
    free = all(_is_private(stmt, found := uses[context.storage(s.buffer)]) or _accumulates(s, found) for s in stores)
    return (extended(stmt, Lockstep),) if free else None


def _is_private(loop: For, uses: list[Access]) -> bool:
    """Whether some axis, indexed alike by all the accesses, gives each iteration elements of its own."""
    if any(access.buffer is not uses[0].buffer for access in uses):
        return False
    changing = {var for stmt in walk.statements(loop.body) for var in walk.bound(stmt)}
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
