"""Reserves a range for a whole `Parallel` loop where it adds integers and uses the old values.

The loop is cut in two at the atomic. The first half ranks the updates of each cell in shared memory, one atomic for
each cell then adds their total, and the second half takes that atomic's old value plus the rank.

Legality: the results are those of the serial order in which a block's updates of a cell follow each other by rank. The
points of the loop run in no order, so all may stop at the atomic, unless they wait for each other or take turns at a
place of their thread's. The combined atomic has the order and scope of those it replaces, and barriers keep it after
all that preceded them and before all that followed. It is skipped only for a cell that no point updated.

Where the size is known only at launch, the first cells are reserved and the others go straight to memory.
"""

from __future__ import annotations

import dataclasses

from tilebridge.core.effects import accesses
from tilebridge.core.ir import (
    INDEX,
    AtomicOp,
    Body,
    If,
    Kernel,
    Let,
    Parallel,
    Space,
    Stmt,
    Store,
    Var,
    cast,
    select,
    walk,
)
from tilebridge.core.ir.dtypes import int32
from tilebridge.core.passes.atomics import with_operands_fixed
from tilebridge.core.passes.contention.destinations import (
    Site,
    destinations,
    is_known,
    may_wait,
    points,
    shared_room,
    size,
)
from tilebridge.core.passes.contention.merge import as_one_loop, widen
from tilebridge.core.passes.contention.table import Table, cell_bytes, shows_updates
from tilebridge.core.passes.context import Context
from tilebridge.core.passes.divergence import has_thread_slots

_POINTS_PER_CELL = 2
_MOST_POINTS_PER_THREAD = 32
"""Each point keeps a few registers across the cut."""


def reserve(kernel: Kernel, context: Context) -> Kernel:
    if not any(_is_ticket(site) for destination in destinations(kernel, context) for site in destination.sites):
        return kernel
    looped = as_one_loop(kernel, context)
    wide = widen(looped, context)
    changes = _cuts(wide, context)
    if changes and wide is not looped:
        context.note(kernel.span, "each block takes the points of several, to reserve longer ranges")
    return dataclasses.replace(wide, body=walk.transform(wide.body, changes.get)) if changes else kernel


def _cuts(kernel: Kernel, context: Context) -> dict[Stmt, Body]:
    changes: dict[Stmt, Body] = {}
    room = shared_room(kernel, context)
    for destination in destinations(kernel, context):
        for site in destination.sites:
            loop, cells = site.parallel, size(destination.buffer.shape)
            if loop is None or loop in changes or not _is_ticket(site):
                continue
            marked = not shows_updates(site.atomic, destination, points(loop))
            window = min(cells.high, points(loop) // _POINTS_PER_CELL, room // cell_bytes(destination, marked))
            reason = _obstacle(site, loop, kernel, context)
            if window < (cells.high if is_known(cells) else 1):
                reason = "the loop has too few updates for each cell"
            if reason is not None:
                context.note(site.atomic.span, f"no range of {destination.buffer.name} is reserved: {reason}")
                continue
            table = Table(destination, "reserved", window, marked, context)
            context.transient.update(table.buffers)
            part = f"of the first {window} cells" if table.is_partial else "cell"
            context.note(
                site.atomic.span, f"each block reserves one range for each {part} of {destination.buffer.name}"
            )
            room -= window * cell_bytes(destination, marked)
            changes[loop] = _Cut(table, site, loop, context).statements()
    return changes


def _is_ticket(site: Site) -> bool:
    atomic = site.atomic
    return atomic.op is AtomicOp.ADD and atomic.buffer.dtype.is_integer and len(atomic.results) == 1


def _obstacle(site: Site, loop: Parallel, kernel: Kernel, context: Context) -> str | None:
    writes = context.effects(loop).writes
    if not site.runs_once_per_point():
        return "a point may run it more than once, or leave early"
    if may_wait(kernel, context):
        return "threads may wait for each other"
    if any(access.buffer.space is Space.LOCAL and access.buffer.storage in writes for access in accesses((loop,))):
        return "the loop changes a variable of its thread"
    if has_thread_slots(loop, context.thread):
        return "the points of a thread take turns at a place of its own"
    return "the loop is too long" if points(loop) > _MOST_POINTS_PER_THREAD * kernel.threads else None


class _Cut:
    def __init__(self, table: Table, site: Site, loop: Parallel, context: Context) -> None:
        self._table, self._site, self._loop, self._context = table, site, loop, context
        self._span = site.atomic.span

    def statements(self) -> Body:
        ranking, finishing = (dataclasses.replace(self._loop, body=half) for half in self._halves(self._loop.body))
        return self._table.clear(), ranking, self._table.flush(self._site.atomic, keeps_old_values=True), finishing

    def _halves(self, body: Body) -> tuple[Body, Body]:
        """What runs before the combined atomic, and what runs after it."""
        at = next(i for i, stmt in enumerate(body) if stmt is self._site.atomic or stmt in self._site.path)
        holder = body[at]
        before, after = self._branch(holder) if isinstance(holder, If) else self._atomic()
        before, after = (*body[:at], *before), (*after, *body[at + 1 :])
        wanted = walk.used(after)
        bound = [var for stmt in before if not walk.bodies(stmt) for var in walk.bound(stmt) if var in wanted]
        saves, restores = [], []
        for var in dict.fromkeys(bound):
            dtype = int32 if var.dtype is INDEX and int32.limits[0] <= var.low <= var.high < 1 << 31 else var.dtype
            extents = [extent.high for extent in self._loop.extents]
            kept = self._context.temporary(var.name, dtype, Space.FRAGMENT, extents, self._span)
            saves.append(Store(kept, self._loop.vars, cast(var, dtype), span=self._span))
            restores.append(Let(var, cast(kept[self._loop.vars], var.dtype), span=self._span))
        return (*before, *saves), (*restores, *after)

    def _branch(self, branch: If) -> tuple[Body, Body]:
        condition, then, otherwise = branch.condition, branch.then, branch.otherwise
        if self._site.atomic not in walk.statements(then):
            condition, then, otherwise = ~condition, otherwise, then
        lets: Body = ()
        if condition.reads_memory:
            taken = Var.like("taken", condition)
            lets, condition = (Let(taken, condition, span=branch.span),), taken
        before, after = self._halves(then)
        return (*lets, If(condition, before, span=branch.span)), (If(condition, after, otherwise, span=branch.span),)

    def _atomic(self) -> tuple[Body, Body]:
        lets, atomic = with_operands_fixed(self._site.atomic)
        table, (old,) = self._table, atomic.results
        rank, direct, offset = Var("rank", table.totals.dtype), Var("direct", old.dtype), Var("offset", old.dtype)
        found = cast(rank, old.dtype) + direct if table.is_partial else cast(rank, old.dtype)
        ranking = (*lets, *table.update(atomic, ranks=(rank,), olds=(direct,)), Let(offset, found, span=self._span))
        number, near = table.find(atomic)
        return ranking, (Let(old, cast(select(near, table.totals[number], 0), old.dtype) + offset, span=self._span),)
