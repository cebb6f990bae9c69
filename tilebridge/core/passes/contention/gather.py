"""Gathers a block's updates of a small destination in shared memory, and flushes each cell once.

Legality: the operator is associative and commutative and no old value is used, so the final values are those of a
serial order; a float sum is regrouped, in float32 at least. An update is only ever delayed, to the end of the last
statement that updates its destination, and never past anything that orders memory. Threads that may wait for others, or
return early, could hold up or miss the flush, so such a kernel keeps its atomics.

Updates that themselves order memory are gathered only if there is nothing for them to order: they are unordered among
themselves, and the kernel writes no other global memory. Their flush keeps their order, and skips only the cells
that had no update.

Where the size is known only at launch, the first cells are gathered and the others go straight to memory.
"""

from __future__ import annotations

import dataclasses

from tilebridge.core.ir import Atomic, Barrier, Body, Buffer, Expr, For, Gemm, Kernel, Return, Scope, Space, Stmt, walk
from tilebridge.core.ir.linear import terms_of
from tilebridge.core.passes.atomics import with_operands_fixed
from tilebridge.core.passes.contention.destinations import (
    Destination,
    Site,
    destinations,
    is_known,
    may_wait,
    orders_memory,
    shared_room,
    size,
)
from tilebridge.core.passes.contention.merge import merge, merged_blocks
from tilebridge.core.passes.contention.table import Table, cell_bytes, shows_updates
from tilebridge.core.passes.context import Context

_LARGEST_GUESSED_WINDOW = 4096
_UPDATES_PER_CELL = 4
"""Below this, clearing and flushing the cells costs more than it saves."""
_LONG_KERNEL = 1 << 19
"""In updates. From here on, the fixed cost no longer shows, and one update for each of `_CELLS_PER_UPDATE` will do."""
_CELLS_PER_UPDATE = 4
"""On an H100 a flush, which is coalesced, costs for each cell at most a tenth of what a scattered update does."""


def gather(kernel: Kernel, context: Context) -> Kernel:
    tables: dict[Buffer, Table] = {}
    room, found = shared_room(kernel, context), destinations(kernel, context)
    for destination in found:
        cells, first = size(destination.buffer.shape), destination.sites[0].atomic
        if destination.returns_values or not any(_may_collide(site, cells, kernel) for site in destination.sites):
            continue
        updates = _updates(destination, kernel, context)
        marked = not (destination.is_relaxed or shows_updates(first, destination, 2 * updates))
        fitting = room // cell_bytes(destination, marked)
        window = cells.high if is_known(cells) else min(cells.high, fitting, _LARGEST_GUESSED_WINDOW)
        reason = _obstacle(destination, kernel, context)
        if not 0 < window <= fitting:
            reason = "it is too large"
        elif reason is None and not _pays(destination, updates, window, kernel):
            reason = "a block has too few updates for each cell"
        if reason is None:
            tables[destination.buffer] = Table(destination, "gathered", window, marked, context)
            room -= window * cell_bytes(destination, marked)
        else:
            context.note(first.span, f"{destination.buffer.name} is not gathered in shared memory: {reason}")
    if any(_can_delay_to_the_end(table.destination, kernel) for table in tables.values()):
        kernel = merge(kernel, context, [buffer for table in tables.values() for buffer in table.buffers])
    for buffer, table in tables.items():
        destination = next(each for each in destinations(kernel, context) if each.buffer is buffer)
        kernel = _gathered(destination, table, kernel, context)
    return kernel


def _pays(destination: Destination, updates: int, window: int, kernel: Kernel) -> bool:
    total = sum(site.updates(kernel.threads) for site in destination.sites) * size(kernel.grid).low
    return updates * _CELLS_PER_UPDATE >= window if total >= _LONG_KERNEL else updates >= _UPDATES_PER_CELL * window


def _may_collide(site: Site, cells: Expr, kernel: Kernel) -> bool:
    """Whether updates are many and scattered. A row of consecutive floats is better off as vector atomics."""
    atomic, loop = site.atomic, site.parallel
    if site.updates(kernel.threads) * 2 < kernel.threads or atomic.bulk:
        return False
    if loop is None or not atomic.indices or terms_of(atomic.indices[-1])[0].get(loop.vars[-1]) != 1:
        return atomic.width == 1
    return atomic.buffer.dtype.is_integer and is_known(cells)


def _can_delay_to_the_end(destination: Destination, kernel: Kernel) -> bool:
    """Updates that order memory get this far only if they are the kernel's only atomics."""
    return not destination.is_relaxed or not orders_memory(kernel.body)


def _updates(destination: Destination, kernel: Kernel, context: Context) -> int:
    """An estimate for one block, after merging."""
    each = sum(site.updates(kernel.threads) for site in destination.sites)
    merges = _can_delay_to_the_end(destination, kernel)
    return each * size(kernel.grid).high // max(merged_blocks(kernel, context), 1) if merges else each


def _stretch(destination: Destination, body: Body) -> tuple[int, int]:
    """The bounds of the statements of `body` from the first update to the last."""
    positions = [body.index((*site.path, site.atomic)[0]) for site in destination.sites]
    return min(positions), max(positions) + 1


def _obstacle(destination: Destination, kernel: Kernel, context: Context) -> str | None:
    start, end = _stretch(destination, kernel.body)
    everything = list(walk.statements(kernel.body))
    if any(isinstance(stmt, Gemm) or (isinstance(stmt, For) and stmt.stages is not None) for stmt in everything):
        return "the kernel's pipelines and products need the shared memory"
    if any(isinstance(stmt, Return) for stmt in walk.statements(kernel.body[:end])):
        return "a thread may return before the flush"
    if may_wait(kernel, context):
        return "threads may wait for each other"
    if destination.is_relaxed:
        return "another atomic orders its updates" if orders_memory(kernel.body[start:end]) else None
    writes = context.effects(*kernel.body).writes
    written = [item for item in writes if isinstance(item, Buffer) and item.space is Space.GLOBAL]
    alone = len(written) == 1 and sum(isinstance(stmt, Atomic) for stmt in everything) == 1
    return None if alone and not destination.sites[0].loops else "its updates order other accesses"


def _gathered(destination: Destination, table: Table, kernel: Kernel, context: Context) -> Kernel:
    buffer, atomics = destination.buffer, [site.atomic for site in destination.sites]
    model = max(atomics, key=lambda atomic: atomic.scope is Scope.DEVICE)

    def redirect(stmt: Stmt) -> Body | None:
        if not (isinstance(stmt, Atomic) and stmt.buffer is buffer):
            return None
        lets, atomic = with_operands_fixed(stmt)
        return (*lets, *(part for lane in range(atomic.width) for part in table.update(atomic, lane)))

    start, end = _stretch(destination, kernel.body)
    stretch, barrier = walk.transform(kernel.body[start:end], redirect), Barrier(span=model.span)
    # Left to be placed, the first barrier would end up inside the loop over the merged blocks.
    middle: Body = (table.clear(), barrier, *stretch, table.flush(model))
    if orders_memory(kernel.body[end:]):
        # Whatever a thread releases later must cover its updates, which other threads now flush.
        middle = (*middle, dataclasses.replace(barrier))
    part = f"the first {table.totals.size} cells of " if table.is_partial else ""
    context.note(model.span, f"updates of {part}{buffer.name} are gathered in shared memory and flushed once")
    return dataclasses.replace(kernel, body=(*kernel.body[:start], *middle, *kernel.body[end:]))
