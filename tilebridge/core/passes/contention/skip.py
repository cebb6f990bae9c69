"""Reads a cell before a minimum or maximum, and skips the update where it would change nothing.

Legality: the kernel does nothing else to the cell, so it moves one way only, and an update that loses against any value
that the cell has had would lose now. The read may therefore be early, and stale. Only relaxed updates whose old value
is unused are skipped, so none that releases.

It runs at thread level, where it can read a whole vector at once and leave a vector update in one piece. All reads of
an unrolled loop come before its first update, so that they are in flight together.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

from tilebridge.core import loops
from tilebridge.core.ir import (
    TRUE,
    Atomic,
    AtomicOp,
    Body,
    Expr,
    For,
    If,
    Kernel,
    Op,
    Order,
    Space,
    Stmt,
    Store,
    Var,
    apply,
    walk,
)
from tilebridge.core.passes.atomics import (
    COMBINERS,
    Peek,
    extremum_by_integers,
    extremum_of_numbers,
    find_rule,
    with_operands_fixed,
)
from tilebridge.core.passes.contention.destinations import Site, destinations, differs, size
from tilebridge.core.passes.context import Context

_UPDATES_PER_CELL = 4
"""Below this, most updates win, and an integer's is sent without looking. Floats come in rows, which read cheaply."""
_MOST_IN_FLIGHT = 32


def skip_losers(kernel: Kernel, context: Context) -> Kernel:
    changes: dict[Stmt, Body] = {}
    for site in (site for destination in destinations(kernel, context) for site in destination.sites):
        atomic, dtype = site.atomic, site.atomic.buffer.dtype
        if atomic.op not in (AtomicOp.MIN, AtomicOp.MAX) or atomic.results or atomic.order is not Order.RELAXED:
            continue
        if find_rule(context.machine, AtomicOp.LOAD, dtype, Space.GLOBAL) is None:
            continue
        rule = find_rule(context.machine, atomic.op, dtype, Space.GLOBAL, atomic.width)
        if rule is None or rule.lower is not None or dtype.is_float or _may_repeat(site, kernel):
            context.note(atomic.span, f"{atomic.buffer.name} is read first, and an update that cannot win is skipped")
            nest = _nest(site)
            by_integers = rule is not None and rule.lower is extremum_by_integers
            changes[(*nest, atomic)[0]] = _read_first(atomic, [loop.var for loop in nest], by_integers, context)

    def rewrite(body: Body) -> Body:
        return tuple(new for stmt in body for new in changes.get(stmt) or (walk.with_bodies(stmt, rewrite),))

    return dataclasses.replace(kernel, body=rewrite(kernel.body)) if changes else kernel


def _may_repeat(site: Site, kernel: Kernel) -> bool:
    updates = site.updates(kernel.threads) * size(kernel.grid).high
    return updates >= _UPDATES_PER_CELL * site.atomic.buffer.shape[0].low


def _nest(site: Site) -> list[For]:
    """The unrolled loops that hold nothing but the atomic, if its operands are in registers."""
    nest: list[For] = []
    if all(load.buffer.space is Space.LOCAL for load in walk.loads(walk.expressions(site.atomic))):
        for loop in reversed(site.path):
            if not (isinstance(loop, For) and loop.unroll and len(loop.body) == 1):
                break
            if loop.extent.low != loop.var.high + 1 or loop.extent.low * _count(nest, site) > _MOST_IN_FLIGHT:
                break
            nest.insert(0, loop)
    return nest


def _count(nest: Sequence[For], site: Site) -> int:
    return size(loop.extent for loop in nest).high * site.atomic.width


def _read_first(original: Atomic, counters: Sequence[Var], by_integers: bool, context: Context) -> Body:
    lets, atomic = ([], original) if counters else with_operands_fixed(original)
    dtype, span, first = atomic.buffer.dtype, atomic.span, loops.flatten(counters) * atomic.width
    seen, found = (
        context.registers("seen", dtype, first.high + atomic.width),
        [Var("found", dtype) for _ in atomic.values],
    )
    peek = Peek(AtomicOp.LOAD, atomic.buffer, atomic.indices, (), tuple(found), scope=atomic.scope, mask=atomic.mask)
    keep = [Store(seen, (first + lane,), value, span=span) for lane, value in enumerate(found)]
    olds = [seen[first + lane] for lane in range(atomic.width)]
    wins = [differs(apply(COMBINERS[atomic.op], old, new), old) for old, new in zip(olds, atomic.values, strict=True)]
    update: Body = (dataclasses.replace(atomic, mask=TRUE),)
    if by_integers:
        # A cell that has held a number never holds a NaN again.
        update = (If(apply(Op.ISNAN, olds[0]), update, extremum_of_numbers(atomic), span=span),)
    update = loops.guarded(atomic.mask & functools.reduce(Expr.__or__, wins), update, span)
    reads = loops.unrolled(counters, (dataclasses.replace(peek, span=span), *keep), span)
    return (*lets, *reads, *loops.unrolled(counters, update, span))
