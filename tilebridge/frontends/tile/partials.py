"""Keeps a reducer's updates in registers for as long as nothing else uses it, and combines them at the end.

An update is traced as an atomic. Here each point of its loop gets an element of a fragment, which gathers that point's
updates over the loops around it. A reduction of the fragment follows those loops. That is faster than threads queuing
for one cell, and a float sum keeps more of its precision.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence, Set

from tilebridge.core import ir, loops
from tilebridge.core.effects import Mode, own_accesses
from tilebridge.core.ir import Space, walk
from tilebridge.core.passes.atomics import COMBINERS
from tilebridge.core.passes.divergence import exits

_MOST_PER_THREAD = 64


def with_partials(
    body: ir.Body, identities: dict[ir.Buffer, ir.Expr], threads: int, counters: Set[ir.Var] = frozenset()
) -> ir.Body:
    """`identities` has an entry for each reducer. `counters` are the variables of the loops around the body."""
    code: list[ir.Stmt] = []
    for outer in body:
        parts = list(_partials(outer, identities, threads, counters))
        stores: dict[ir.Stmt, ir.Body] = {part.atomic: (part.update(),) for part in parts}
        (stmt,) = walk.transform([outer], stores.get)
        if not isinstance(stmt, ir.Parallel):
            around = {*counters, *walk.bound(stmt)}
            inner = functools.partial(with_partials, identities=identities, threads=threads, counters=around)
            stmt = walk.with_bodies(stmt, inner)
        code += (*(part.start() for part in parts), stmt, *(later for part in parts for later in part.finish()))
    return tuple(code)


def _partials(
    outer: ir.Stmt, identities: dict[ir.Buffer, ir.Expr], threads: int, counters: Set[ir.Var]
) -> Iterator[_Partial]:
    """For the updates that can wait until the statement's end."""
    inside = list(walk.statements([outer]))
    updates = [stmt for stmt in inside if isinstance(stmt, ir.Atomic) and stmt.buffer in identities]
    if not updates or exits((outer,)):
        return
    used = {access.buffer for stmt in inside for access in own_accesses(stmt) if access.mode is not Mode.ATOMIC}
    room = _MOST_PER_THREAD * threads
    serial = [stmt.var for stmt in inside if isinstance(stmt, ir.For) and ir.static(stmt.extent)]
    for loop in (stmt for stmt in inside if isinstance(stmt, ir.Parallel) and all(map(ir.static, stmt.extents))):
        for atomic in (stmt for stmt in walk.statements(loop.body) if stmt in updates):
            assert isinstance(atomic, ir.Atomic)
            free = {var for index in atomic.indices for var in index.free}
            axes = (*dict.fromkeys(var for var in serial if var in free), *loop.vars)
            size = math.prod(var.high + 1 for var in axes)
            is_steady = not any(index.reads_memory for index in atomic.indices) and free <= {*axes, *counters}
            is_plain = not atomic.results and atomic.width == 1 and atomic.op in COMBINERS and atomic.buffer not in used
            if is_steady and is_plain and size <= room and any(var.high and var not in free for var in loop.vars):
                room -= size
                yield _Partial(atomic, axes, free, identities[atomic.buffer])


class _Partial:
    def __init__(self, atomic: ir.Atomic, axes: Sequence[ir.Var], kept: Set[ir.Var], identity: ir.Expr) -> None:
        """`kept` are the variables of the atomic's place."""
        self.atomic, self._axes, self._kept, self._identity = atomic, tuple(axes), kept, identity
        self._fragment = self._new([var.high + 1 for var in axes])

    def _new(self, shape: Sequence[int]) -> ir.Buffer:
        reducer = self.atomic.buffer
        return ir.Buffer.dense(f"{reducer.name}_partial", reducer.dtype, Space.FRAGMENT, shape, self.atomic.span)

    def start(self) -> ir.Stmt:
        fragment, span = self._fragment, self.atomic.span
        return loops.parallel(
            fragment.extents, lambda at: [ir.Store(fragment, (*at,), self._identity, span=span)], span
        )

    def update(self) -> ir.Stmt:
        value = ir.select(self.atomic.mask, self.atomic.values[0], self._identity)
        total = ir.apply(COMBINERS[self.atomic.op], self._fragment[self._axes], value)
        return ir.Store(self._fragment, self._axes, total, span=self.atomic.span)

    def finish(self) -> Iterator[ir.Stmt]:
        atomic, folded = self.atomic, self._fragment
        left, right = (ir.Var(name, folded.dtype) for name in ("left", "right"))
        combiner = ir.Combiner((left,), (right,), (ir.apply(COMBINERS[atomic.op], left, right),), (self._identity,))
        for axis in (axis for axis, var in enumerate(self._axes) if var.high and var not in self._kept):
            source, folded = folded, self._new([1 if at == axis else n for at, n in enumerate(folded.extents)])
            yield ir.Reduce((source.whole,), (folded.whole,), axis, combiner, span=atomic.span)

        def flush(at: Sequence[ir.Var]) -> ir.Body:
            indices = walk.Substitution(dict(zip(self._axes, at, strict=True))).field(atomic.indices)
            pairs = zip(indices, atomic.buffer.shape, strict=True)
            inside = ir.all_of(test for index, extent in pairs for test in (index >= 0, index < extent))
            update = dataclasses.replace(atomic, indices=indices, values=(folded[tuple(at)],), mask=ir.TRUE)
            return loops.guarded(inside, [update], atomic.span)

        yield loops.parallel(folded.extents, flush, atomic.span)
