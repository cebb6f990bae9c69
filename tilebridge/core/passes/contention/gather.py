"""Gathers a block's updates of a small destination in shared memory, and flushes each cell once.

Legality: the operator is associative and commutative and no old value is used, so the final values are those of a
serial order; a float sum is regrouped, in float32 at least. An update is only ever delayed, to the end of the last
statement that updates its destination, and never past anything that orders memory. Threads that may wait for others, or
return early, could hold up or miss the flush, so such a kernel keeps its atomics.

Updates that themselves order memory are gathered only if there is nothing for them to order: they are unordered among
themselves, and the kernel writes no other global memory. Their flush keeps their order, and skips no cell.

Where the size is known only at launch, the first cells are gathered and the others go straight to memory.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from tilebridge.core import loops
from tilebridge.core.ir import (
    TRUE,
    Atomic,
    Barrier,
    Body,
    Buffer,
    Expr,
    For,
    Gemm,
    Kernel,
    Let,
    Order,
    Return,
    Scope,
    Space,
    Stmt,
    Store,
    Var,
    cast,
    static,
    walk,
)
from tilebridge.core.ir.linear import terms_of
from tilebridge.core.passes.atomics import with_operands_fixed
from tilebridge.core.passes.contention.destinations import (
    Destination,
    Site,
    cell,
    destinations,
    element,
    may_wait,
    orders_memory,
    shared_room,
    size,
)
from tilebridge.core.passes.contention.merge import merge, merged_blocks
from tilebridge.core.passes.context import Context

_LARGEST_GUESSED_WINDOW = 4096
_UPDATES_PER_CELL = 4
"""Below this, clearing and flushing the cells costs more than it saves."""


def gather(kernel: Kernel, context: Context) -> Kernel:
    windows: dict[Buffer, int] = {}
    room, found = shared_room(kernel, context), destinations(kernel, context)
    for destination in found:
        cells = size(destination.buffer.shape)
        fitting = room // destination.accumulator.bytes
        window = cells.high if static(cells) is not None else min(cells.high, fitting, _LARGEST_GUESSED_WINDOW)
        if destination.returns_values or not any(_may_collide(site, cells, kernel) for site in destination.sites):
            continue
        reason = _obstacle(destination, kernel, context)
        if not 0 < window <= fitting:
            reason = "it is too large"
        elif reason is None and _updates(destination, kernel, context) < _UPDATES_PER_CELL * window:
            reason = "a block has too few updates for each cell"
        if reason is None:
            windows[destination.buffer] = window
            room -= window * destination.accumulator.bytes
        else:
            name = destination.buffer.name
            context.note(destination.sites[0].atomic.span, f"{name} is not gathered in shared memory: {reason}")
    if any(each.buffer in windows and _can_delay_to_the_end(each, kernel) for each in found):
        kernel = merge(kernel, context)
    for buffer, window in windows.items():
        destination = next(each for each in destinations(kernel, context) if each.buffer is buffer)
        kernel = _gathered(destination, window, kernel, context)
    return kernel


def _may_collide(site: Site, cells: Expr, kernel: Kernel) -> bool:
    """Whether updates are many and scattered. A row of consecutive floats is better off as vector atomics."""
    atomic, loop = site.atomic, site.parallel
    if site.updates(kernel.threads) * 2 < kernel.threads:
        return False
    if loop is None or not atomic.indices or terms_of(atomic.indices[-1])[0].get(loop.vars[-1]) != 1:
        return atomic.width == 1
    return atomic.buffer.dtype.is_integer and static(cells) is not None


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


def _redirected(original: Atomic, table: Buffer) -> Body:
    body, atomic = with_operands_fixed(original)
    for lane, value in enumerate(atomic.values):
        number, inside = cell(atomic, lane)
        near = inside & (number < table.size) if size(atomic.buffer.shape).high > table.size else inside
        update = dataclasses.replace(atomic, buffer=table, indices=(number,), values=(cast(value, table.dtype),))
        body.append(dataclasses.replace(update, order=Order.RELAXED, scope=Scope.BLOCK, mask=atomic.mask & near))
        if near is not inside:
            indices = (*atomic.indices[:-1], atomic.indices[-1] + lane)
            body.append(dataclasses.replace(atomic, indices=indices, values=(value,), mask=atomic.mask & ~near))
    return tuple(body)


def _gathered(destination: Destination, window: int, kernel: Kernel, context: Context) -> Kernel:
    buffer, atomics = destination.buffer, [site.atomic for site in destination.sites]
    model = max(atomics, key=lambda atomic: atomic.scope is Scope.DEVICE)
    span, cells = model.span, size(buffer.shape)
    table = Buffer.dense(f"{buffer.name}_gathered", destination.accumulator, Space.SHARED, (window,), span)
    context.own_buffers.add(table)

    def clear(position: Sequence[Var]) -> Body:
        return (Store(table, tuple(position), destination.identity, span=span),)

    def flush(position: Sequence[Var]) -> Body:
        total = Var("total", table.dtype)
        mask = destination.matters(total) if destination.is_relaxed else TRUE
        values = (cast(total, buffer.dtype),)
        update = dataclasses.replace(model, indices=element(buffer, position[0]), values=values, mask=mask)
        return loops.guarded(position[0] < cells, (Let(total, table[position[0]], span=span), update), span)

    def redirect(stmt: Stmt) -> Body | None:
        return _redirected(stmt, table) if isinstance(stmt, Atomic) and stmt.buffer is buffer else None

    start, end = _stretch(destination, kernel.body)
    # Whatever a thread releases later must cover its updates, which other threads now flush.
    fence = (Barrier(span=span),) if orders_memory(kernel.body[end:]) else ()
    stretch = walk.transform(kernel.body[start:end], redirect)
    middle = (loops.parallel((window,), clear, span), *stretch, loops.parallel((window,), flush, span), *fence)
    part = "" if cells.high <= window else f"the first {window} cells of "
    context.note(span, f"updates of {part}{buffer.name} are gathered in shared memory and flushed once")
    return dataclasses.replace(kernel, body=(*kernel.body[:start], *middle, *kernel.body[end:]))
