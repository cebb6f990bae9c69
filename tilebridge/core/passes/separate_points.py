"""Makes the points of each `Parallel` independent, as all later passes assume. Part of `canonicalise`.

Where several points update one element, as in `F[i] += G[i, j]`, the variables that tell them apart become serial
loops. Where a point reads an element that another writes, as in `F[i] = F[i + 1]`, the loop is cut in two, so that all
points finish each statement, and the loads of a store, before any goes on.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator, Sequence, Set

import numpy as np

from tilebridge.core import loops
from tilebridge.core.effects import Access, Mode, accesses, own_accesses
from tilebridge.core.errors import UnsupportedError
from tilebridge.core.hazards import Agent, Touch, collide, touch_of
from tilebridge.core.ir import (
    Atomic,
    Body,
    Buffer,
    Expr,
    For,
    If,
    Let,
    Load,
    Op,
    Parallel,
    Space,
    Stmt,
    Store,
    Var,
    conjuncts,
    const,
    is_op,
    walk,
)
from tilebridge.core.ir.evaluate import evaluate
from tilebridge.core.ir.linear import terms_of
from tilebridge.core.passes.context import Context
from tilebridge.core.passes.divergence import has_thread_slots

_Use = tuple[Access, Touch]

_MOST_POINTS = 1 << 18
"""Of a loop whose addresses are worked out one by one."""
_LARGE = 1 << 20
"""Stands for a size or a stride that is not known, so that rows lie far apart."""
_MOST_HELD = 64
"""The most values that each thread holds across a cut that only tensors ask for."""


def separate_points(body: Body, context: Context) -> Body:
    mentions = functools.cache(lambda: collections.Counter(access.buffer.storage for access in accesses(body)))

    def change(stmt: Stmt) -> Body | None:
        if not isinstance(stmt, Parallel) or has_thread_slots(stmt, context.thread):
            return None
        written = {s.buffer.storage for s in walk.statements(stmt.body) if isinstance(s, Store)}
        found = list(accesses(stmt.body))
        if not any(access.mode is Mode.READ and access.buffer.storage in written for access in found):
            return None
        loop = _serialised(stmt, context)
        cutter = _Cutter(loop, written, context)
        phases = cutter.phases(loop.body)
        if len(phases) == 1:
            return (loop,)
        counts = collections.Counter(access.buffer.storage for access in found)
        own = [b for b in counts if b.space is Space.LOCAL and b in written and counts[b] == mentions()[b]]
        passing = [buffer for buffer in _crossing(phases) if buffer not in own]
        context.note(stmt.span, "points read what others write, so all finish each statement before the next")
        return cutter.as_loops(phases, own, [_set_by_each_point(buffer, loop) for buffer in passing])

    return walk.transform(body, change)


def _crossing(phases: list[list[Stmt]]) -> list[Buffer]:
    """The local buffers that carry a value from one phase to a later one, for more than updating themselves."""
    written: set[Buffer] = set()
    found: list[Buffer] = []
    for phase in phases:
        for stmt in walk.statements(phase):
            updated = stmt.buffer.storage if isinstance(stmt, Store) else None
            read = (load.buffer.storage for load in walk.loads(walk.expressions(stmt)))
            found += [buffer for buffer in read if buffer in written and buffer is not updated]
        written |= {a.buffer.storage for a in accesses(phase) if a.buffer.space is Space.LOCAL and a.mode is Mode.WRITE}
    return list(dict.fromkeys(found))


def _set_by_each_point(buffer: Buffer, loop: Parallel) -> Buffer:
    """Makes sure that no point sees what another has left in a variable of the thread's."""
    first = next(stmt for stmt in loop.body if any(each.storage is buffer for each in walk.buffers([stmt])))
    is_set = isinstance(first, Store) and first.buffer is buffer and buffer.size == 1
    if not is_set or any(load.buffer.storage is buffer for load in walk.loads(walk.expressions(first))):
        raise UnsupportedError(
            f"the points of this loop share {buffer.name}, but must wait for each other between its write and its read",
            first.span,
            f"They read what other points write. Allocate {buffer.name} inside the loop, or write to a new tile.",
        )
    return buffer


def _pinned(body: Body, axes: Set[Var], pins: tuple[Expr, ...] = ()) -> Iterator[tuple[Stmt, tuple[Expr, ...]]]:
    """Each statement, with the equations, and the conditions on the axes alone, that hold wherever it runs."""
    for stmt in body:
        yield stmt, pins
        for place, inner in enumerate(walk.bodies(stmt)):
            tests = conjuncts(~stmt.condition if place else stmt.condition) if isinstance(stmt, If) else []
            known = [test for test in tests if not test.reads_memory and (is_op(test, Op.EQ) or test.free <= axes)]
            yield from _pinned(inner, axes, (*pins, *known))


def _loaded(loop: Parallel) -> set[Var]:
    return {var for stmt in walk.statements(loop.body) if not isinstance(stmt, For) for var in walk.bound(stmt)}


def _serialised(loop: Parallel, context: Context) -> Parallel:
    read: set[Expr] = set()
    serial: set[Var] = set()
    loaded = _loaded(loop)
    for stmt, pins in _pinned(loop.body, set(loop.vars)):
        read.update(walk.loads(walk.expressions(stmt)))
        if isinstance(stmt, Store) and stmt.buffer.space is not Space.LOCAL and stmt.buffer[stmt.indices] in read:
            serial |= _undetermined(stmt, pins, loop, loaded)
    if not serial:
        return loop
    body = loop.body
    for var in (var for var in reversed(loop.vars) if var in serial):
        body = (For(var, const(var.high + 1), body, span=loop.span),)
    names = ", ".join(var.name for var in loop.vars if var in serial)
    context.note(loop.span, f"serial along {names}: points update one element. A reduction or an atomic is faster")
    kept = tuple(var for var in loop.vars if var not in serial) or (Var.below("once", 1),)
    return Parallel(kept, tuple(const(var.high + 1) for var in kept), body, span=loop.span)


def _undetermined(store: Store, pins: Sequence[Expr], loop: Parallel, loaded: set[Var]) -> set[Var]:
    """The loop's variables in which two points that reach one element differ."""
    moving = {var for var in loop.vars if var.high}
    plain = [i for i in store.indices if not i.reads_memory and i.free.isdisjoint(loaded)]
    for index in plain:
        terms = [term for term in terms_of(index)[0] if not term.free.isdisjoint(loop.vars)]
        moving -= {term for term in terms if len(terms) == 1 and isinstance(term, Var)}
    if not moving or (len(plain) < len(store.indices) and store.buffer.space is not Space.FRAGMENT):
        return set()  # In memory, an index that comes from data is the user's promise of distinct elements.
    free = {var for value in (*plain, *pins) for var in value.free}
    shape = [var.high + 1 for var in loop.vars]
    if math.prod(shape) > _MOST_POINTS:
        return moving - free
    grid = dict(zip(loop.vars, np.indices(shape).reshape(len(shape), -1), strict=True))
    values = {var: min(var.high, max(var.low, _LARGE)) for var in free} | grid
    runs = np.ones(math.prod(shape), bool)
    for pin in (pin for pin in pins if not pin.free.isdisjoint(loop.vars)):
        holds = evaluate(pin, values)
        runs &= holds if holds.any() else evaluate(pin, {var: var.low for var in free} | grid)
    cells = np.stack([np.broadcast_to(evaluate(i, values), runs.shape)[runs] for i in (const(0), *plain)])
    order = np.lexsort(cells)
    same = (np.diff(cells[:, order]) == 0).all(axis=0)
    return {var for var in moving if np.diff(grid[var][runs][order])[same].any()}


class _Cutter:
    def __init__(self, loop: Parallel, written: set[Buffer], context: Context) -> None:
        self.loop = loop
        self.written = written
        self.context = context
        self.inner = frozenset(var for stmt in walk.statements([loop]) for var in walk.bound(stmt))
        self.loaded = _loaded(loop)
        small = math.prod(var.high + 1 for var in loop.vars) <= _MOST_HELD * context.threads
        self.spaces = {Space.FRAGMENT, Space.SHARED, *[Space.GLOBAL] * small}
        self.pending: dict[Buffer, dict[Access, Touch]] = collections.defaultdict(dict)
        """The accesses since the last cut, by the memory that they touch."""

    def _touches(self, statements: Iterable[Stmt]) -> list[_Use]:
        found = []
        for stmt in statements:
            for access in own_accesses(stmt):
                origin, space = access.region.origin, access.buffer.space
                from_data = any(index.reads_memory or not index.free.isdisjoint(self.loaded) for index in origin)
                is_atomic = isinstance(stmt, Atomic) and (access.buffer, origin) == (stmt.buffer, stmt.indices)
                if (
                    space in self.spaces
                    and access.buffer.storage in self.written
                    and not is_atomic
                    and not (from_data and space is Space.GLOBAL)
                ):
                    touch = touch_of(access, Agent(self.loop, self.loop.vars), self.inner, self.context)
                    found.append((access, touch))
        return found

    @staticmethod
    def _meet(earlier: Iterable[_Use], later: Sequence[_Use]) -> bool:
        """A read and a write that are spelt alike are one point's."""
        return any(
            a.mode is not b.mode and a.buffer.storage is b.buffer.storage and a.region != b.region and collide(x, y)
            for a, x in earlier
            for b, y in later
        )

    def phases(self, body: Body) -> list[list[Stmt]]:
        """The body in parts, each of which all points finish before the next."""
        result: list[list[Stmt]] = [[]]
        for stmt in (part for whole in body for part in self._reading_first(whole)):
            own = self._touches([stmt] if isinstance(stmt, If) else walk.statements([stmt]))
            if any(self._meet(self.pending[use[0].buffer.storage].items(), [use]) for use in own):
                self.pending.clear()
                result.append([])
            for access, touch in own:
                self.pending[access.buffer.storage][access] = touch
            first, *rest = self._branch(stmt) if isinstance(stmt, If) else [[stmt]]
            result[-1] += first
            result += rest
        return result

    def _reading_first(self, stmt: Stmt) -> Body:
        own = self._touches([stmt]) if isinstance(stmt, Store) else []
        if not (isinstance(stmt, Store) and self._meet(own, own)):
            return (stmt,)
        operands = (*stmt.indices, stmt.value)
        lets = {value: Let(Var.like("read", value), value, span=stmt.span) for value in operands if value.reads_memory}
        *indices, value = (lets[value].var if value in lets else value for value in operands)
        self.inner |= {let.var for let in lets.values()}
        return (*lets.values(), dataclasses.replace(stmt, indices=tuple(indices), value=value))

    def _branch(self, branch: If) -> list[list[Stmt]]:
        then, otherwise = self.phases(branch.then), self.phases(branch.otherwise)
        if len(then) == len(otherwise) == 1:
            return [[dataclasses.replace(branch, then=tuple(then[0]), otherwise=tuple(otherwise[0]))]]
        taken, span = branch.condition, branch.span
        before: list[Stmt] = []
        if taken.reads_memory:
            before = [Let(taken := Var("taken", taken.dtype), branch.condition, span=span)]
        first = [list(loops.guarded(taken, part, span)) for part in then]
        second = [list(loops.guarded(~taken, part, span)) for part in otherwise]
        result = [*first[:-1], first[-1] + second[0], *second[1:]]
        return [before + result[0], *result[1:]]

    def as_loops(self, phases: list[list[Stmt]], own: Sequence[Buffer], borrowed: Sequence[Buffer]) -> Body:
        """Values, and the local buffers that are each point's `own`, cross the cuts in fragments.

        So do the `borrowed` variables of the thread, which end with the value of one of its points.
        """
        loop, span = self.loop, self.loop.span
        position = tuple(var if var.high else const(0) for var in loop.vars)

        def held(item: Var | Buffer, extents: Sequence[int] = ()) -> Buffer:
            shape = [*(var.high + 1 for var in loop.vars), *extents]
            return self.context.temporary(item.name, item.dtype, Space.FRAGMENT, shape, span)

        arrays = {buffer: held(buffer, buffer.extents) for buffer in (*own, *borrowed)}
        values: dict[Var, Buffer] = {}
        result = []
        for place, phase in enumerate(phases):
            change = PerPoint({var: buffer[position] for var, buffer in values.items()}, arrays, position)
            later = walk.used(stmt for rest in phases[place + 1 :] for stmt in rest)
            simple = [stmt for stmt in walk.statements(phase) if not walk.bodies(stmt)]
            values.update((var, held(var)) for stmt in simple for var in walk.bound(stmt) if var in later)

            def keep(stmt: Stmt, change: PerPoint = change) -> Body:
                kept = [Store(values[var], position, var, span=span) for var in walk.bound(stmt) if var in values]
                return (change.statement(stmt), *kept)

            result.append(dataclasses.replace(loop, body=walk.transform(phase, keep)))
        firsts = {buffer: (const(0),) * len(buffer.shape) for buffer in borrowed}
        back = tuple(Store(buffer, at, arrays[buffer][(*position, *at)], span=span) for buffer, at in firsts.items())
        return (*result, *[dataclasses.replace(loop, body=back)] * bool(back))


class PerPoint(walk.Substitution):
    """Also replaces local buffers with `arrays`, in which each point has its own at `position`."""

    def __init__(self, values: dict[Var, Expr], arrays: dict[Buffer, Buffer], position: tuple[Expr, ...]) -> None:
        super().__init__(values)
        self.arrays = arrays
        self.position = position

    def visit(self, original: Expr, args: tuple[Expr, ...]) -> Expr:
        if isinstance(original, Load) and original.buffer in self.arrays:
            return self.arrays[original.buffer][(*self.position, *args)]
        return super().visit(original, args)

    def statement(self, original: Stmt) -> Stmt:
        stmt = self.operands(original)
        if isinstance(stmt, Store) and stmt.buffer in self.arrays:
            return dataclasses.replace(stmt, buffer=self.arrays[stmt.buffer], indices=(*self.position, *stmt.indices))
        return stmt
