"""Folds the updates of a `Parallel` loop along the axes on which their address does not change.

The values go to a fragment, a reduction combines them, and one atomic for each remaining point follows the loop.

Legality: the operator is associative and commutative and no old value is used, so the final values are those of a
serial order; a float sum is regrouped, in float32 at least. The updates are delayed only to the end of their own loop,
in a kernel where nothing orders memory. The reduction may stop the whole block, which a named barrier rules out.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator

from tilebridge.core.ir import (
    Atomic,
    Body,
    Buffer,
    Combiner,
    Expr,
    Kernel,
    Let,
    Parallel,
    Reduce,
    Space,
    Stmt,
    Store,
    Var,
    apply,
    cast,
    select,
    walk,
)
from tilebridge.core.passes.atomics import COMBINERS
from tilebridge.core.passes.canonicalise import canonicalise
from tilebridge.core.passes.contention.destinations import (
    Destination,
    destinations,
    has_named_barriers,
    orders_memory,
    points,
)
from tilebridge.core.passes.context import Context
from tilebridge.core.passes.divergence import Divergence

_FEWEST_FOLDED = 8
_MOST_POINTS_PER_THREAD = 64


def fold(kernel: Kernel, context: Context) -> Kernel:
    found = [each for each in destinations(kernel, context) if not each.returns_values]
    if not found or orders_memory(kernel.body) or has_named_barriers(kernel):
        return kernel
    varying, written = Divergence(kernel, context).varying, context.effects(*kernel.body).writes
    folds: dict[Stmt, list[_Fold]] = {}
    for destination in found:
        for site in destination.sites:
            loop, atomic = site.parallel, site.atomic
            if loop is None or not site.runs_once_per_point() or atomic.width > 1:
                continue
            free = {var for index in atomic.indices for var in index.free}
            inner = walk.bound_within(loop.body)
            reads = [load.buffer for load in walk.loads(atomic.indices)]
            steady = all(read.space is Space.GLOBAL and context.storage(read) not in written for read in reads)
            axes = [axis for axis, var in enumerate(loop.vars) if var not in free and loop.extents[axis].high > 1]
            count = math.prod(loop.extents[axis].high for axis in axes)
            fits = count >= _FEWEST_FOLDED and points(loop) <= _MOST_POINTS_PER_THREAD * kernel.threads
            if steady and fits and (free - set(loop.vars)).isdisjoint(inner | varying):
                context.note(atomic.span, f"{count} updates of each cell of {atomic.buffer.name} are folded into one")
                folds.setdefault(loop, []).append(_Fold(destination, atomic, loop, axes, context))

    def change(stmt: Stmt) -> Body | None:
        if not isinstance(stmt, Parallel) or stmt not in folds:
            return None
        stores: dict[Stmt, Body] = {each.atomic: (each.store(each.value),) for each in folds[stmt]}
        defaults = (each.store(each.destination.identity) for each in folds[stmt])
        loop = dataclasses.replace(stmt, body=(*defaults, *walk.transform(stmt.body, stores.get)))
        finish = dataclasses.replace(kernel, body=tuple(later for each in folds[stmt] for later in each.finish()))
        return (loop, *canonicalise(finish, context).body)

    return dataclasses.replace(kernel, body=walk.transform(kernel.body, change)) if folds else kernel


class _Fold:
    def __init__(
        self, destination: Destination, atomic: Atomic, loop: Parallel, axes: list[int], context: Context
    ) -> None:
        self.destination, self.atomic = destination, atomic
        self.value = select(atomic.mask, cast(atomic.values[0], destination.accumulator), destination.identity)
        self._vars, self._axes, self._context = loop.vars, axes, context
        self._updates = self._fragment([extent.high for extent in loop.extents])

    def _fragment(self, shape: list[int]) -> Buffer:
        name, dtype = f"{self.atomic.buffer.name}_updates", self.destination.accumulator
        return self._context.temporary(name, dtype, Space.FRAGMENT, shape, self.atomic.span)

    def store(self, value: Expr) -> Stmt:
        return Store(self._updates, self._vars, value, span=self.atomic.span)

    def finish(self) -> Iterator[Stmt]:
        destination, span, folded = self.destination, self.atomic.span, self._updates
        left, right, total = (Var(name, folded.dtype) for name in ("left", "right", "total"))
        combiner = Combiner(
            (left,), (right,), (apply(COMBINERS[destination.op], left, right),), (destination.identity,)
        )
        for axis in self._axes:
            source, folded = folded, self._fragment([1 if i == axis else n for i, n in enumerate(folded.extents)])
            yield Reduce((source.whole,), (folded.whole,), axis, combiner, span=span)
        position = tuple(Var.below(var.name, extent) for var, extent in zip(self._vars, folded.extents, strict=True))
        update = dataclasses.replace(
            self.atomic,
            indices=walk.Substitution(dict(zip(self._vars, position, strict=True))).field(self.atomic.indices),
            values=(cast(total, destination.buffer.dtype),),
            mask=destination.matters(total),
        )
        yield Parallel(position, folded.shape, (Let(total, folded[position], span=span), update), span=span)
