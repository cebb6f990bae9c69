"""Reads a cell before a minimum or maximum, and skips the update where it would change nothing.

Legality: an update that leaves the value it finds does what a load does, and the load has the update's scope. Only
relaxed updates whose old value is unused are skipped, so none that releases.

It runs at thread level, where it can read a whole vector at once and leave a vector update in one piece.
"""

from __future__ import annotations

import dataclasses
import functools

from tilebridge.core.ir import Atomic, AtomicOp, Body, Expr, Kernel, Order, Space, Stmt, Var, apply, walk
from tilebridge.core.passes.atomics import COMBINERS, find_rule, with_operands_fixed
from tilebridge.core.passes.contention.destinations import Site, destinations, differs, size
from tilebridge.core.passes.context import Context

_UPDATES_PER_CELL = 4
"""Below this, most updates win, and a single instruction is better sent without looking."""


def skip_losers(kernel: Kernel, context: Context) -> Kernel:
    changes: dict[Stmt, Body] = {}
    for destination in destinations(kernel, context):
        for site in destination.sites:
            atomic = site.atomic
            if atomic.op not in (AtomicOp.MIN, AtomicOp.MAX) or atomic.results or atomic.order is not Order.RELAXED:
                continue
            if find_rule(context.machine, AtomicOp.LOAD, atomic.buffer.dtype, Space.GLOBAL) is None:
                continue
            rule = find_rule(context.machine, atomic.op, atomic.buffer.dtype, Space.GLOBAL, atomic.width)
            native = rule is not None and rule.lower is None
            if not native or _may_repeat(site, kernel):
                context.note(
                    atomic.span, f"{atomic.buffer.name} is read first, and an update that cannot win is skipped"
                )
                changes[atomic] = _read_first(atomic, whole=native or atomic.buffer.dtype.bits < 32)
    return dataclasses.replace(kernel, body=walk.transform(kernel.body, changes.get)) if changes else kernel


def _may_repeat(site: Site, kernel: Kernel) -> bool:
    updates = site.updates(kernel.threads) * size(kernel.grid).high
    return updates >= _UPDATES_PER_CELL * site.atomic.buffer.shape[0].low


def _read_first(original: Atomic, whole: bool) -> Body:
    """With `whole`, a vector is updated in one piece if any of its elements can win."""
    body, atomic = with_operands_fixed(original)
    seen = tuple(Var("seen", atomic.buffer.dtype) for _ in atomic.values)
    body.append(dataclasses.replace(atomic, op=AtomicOp.LOAD, values=(), results=seen))
    pairs = zip(seen, atomic.values, strict=True)
    wins = [differs(apply(COMBINERS[atomic.op], old, value), old) for old, value in pairs]
    if whole:
        return (*body, dataclasses.replace(atomic, mask=atomic.mask & functools.reduce(Expr.__or__, wins)))
    for lane, (value, win) in enumerate(zip(atomic.values, wins, strict=True)):
        indices = (atomic.indices[0] + lane,)
        body.append(dataclasses.replace(atomic, indices=indices, values=(value,), mask=atomic.mask & win))
    return tuple(body)
