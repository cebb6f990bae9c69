"""Merges the roles of a block into one program that all its threads run.

A role is a branch on the thread's id that holds tile operations or waits. The whole block takes over its tile
operations, and what each thread does alone stays with the role's threads. Barriers become counters of which every
thread keeps the same copy, and neighbouring roles that wait take turns. That is one of the orders in which the roles
could have run side by side, so the results are the same.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator

import numpy as np

from tilebridge.core import ir
from tilebridge.core.effects import Mode, own_accesses
from tilebridge.core.errors import UnsupportedError
from tilebridge.core.ir import Space, walk
from tilebridge.core.ir.dtypes import boolean, int32, uint64
from tilebridge.core.ir.evaluate import evaluate
from tilebridge.core.ir.signals import Arrive, Declare, Phases, SignalledCopy, ThreadCopy, Wait
from tilebridge.core.passes.context import Context
from tilebridge.core.passes.divergence import exits, varies
from tilebridge.core.passes.roles.turns import Carrier, Until, holds, in_turns, must_be_ready, placed


def merge_roles(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Afterwards no statement of `ir.signals` is left."""
    return dataclasses.replace(kernel, body=merged(kernel.body, kernel.thread))


def at_once(stmt: ir.Stmt) -> ir.Body:
    """A copy that may lag, as one that does not."""
    if isinstance(stmt, SignalledCopy):
        return (ir.Copy(stmt.source, stmt.dest, stmt.bulk, stmt.eviction, span=stmt.span),)
    assert isinstance(stmt, ThreadCopy)
    step = ir.Var.below("i", stmt.dest.extents[-1])
    source, dest = ((*region.origin[:-1], region.origin[-1] + step) for region in (stmt.source, stmt.dest))
    store = ir.Store(stmt.dest.buffer, dest, ir.select(stmt.mask, stmt.source.buffer[source], 0), span=stmt.span)
    return (ir.For(step, ir.const(step.high + 1), (store,), unroll=True, span=stmt.span),)


def merged(body: ir.Body, thread: ir.Var) -> ir.Body:
    if holds(body, Declare, ThreadCopy):
        body = walk.transform(body, lambda s: () if isinstance(s, Declare) else None)
        body = walk.transform(body, lambda s: at_once(s) if isinstance(s, SignalledCopy | ThreadCopy) else None)
    branches = (stmt for stmt in walk.statements(body) if splits_by_id(stmt, thread))
    has_roles = holds(branches, Wait, *ir.TILE_STATEMENTS)
    if not has_roles and not holds(body, Arrive, Wait):
        return body
    merger = _Merger(body, thread)
    if not has_roles and not holds(merger.divergent, Wait):
        # With one role, every arrival that a wait needs comes before it.
        return walk.transform(body, lambda s: {Arrive: (), Wait: (ir.Barrier(span=s.span),)}.get(type(s)))
    one = walk.transform(merger.body(body, ir.TRUE), must_be_ready)
    counters = [(counter, ir.const(at)) for counter in merger.counters.values() for at in range(counter.size)]
    return placed([*(ir.Store(counter, (at,), ir.const(0, int32)) for counter, at in counters), *one], body[0].span)


def splits_by_id(stmt: ir.Stmt, thread: ir.Var) -> bool:
    is_static = isinstance(stmt, ir.If) and stmt.condition.free == {thread} and not stmt.condition.reads_memory
    return is_static and not exits((stmt,))


def is_joint(stmt: ir.Stmt) -> bool:
    """Whether the whole block must run some of it."""
    return holds([stmt], Arrive, Wait, ir.Barrier, *ir.TILE_STATEMENTS)


def _locals(stmt: ir.Stmt, *modes: Mode) -> set[ir.Buffer]:
    found = (access.buffer for access in own_accesses(stmt) if access.mode in modes)
    return {buffer.storage for buffer in found if buffer.space is Space.LOCAL}


class _Merger:
    """A role is named by its condition. `private` holds what may still differ between threads after the merge."""

    def __init__(self, body: ir.Body, thread: ir.Var) -> None:
        self.thread = thread
        self.counters: dict[Phases, ir.Buffer] = {}
        self.named: dict[tuple[int | None, int], Phases] = {}
        self.carrier = Carrier()
        self.private: set[ir.Var | ir.Buffer] = {thread}
        self.divergent: set[ir.Stmt] = set()
        self.readers: dict[ir.Buffer, dict[ir.Stmt, ir.Expr]] = {}
        self.synchronising: set[ir.Expr] = set()
        """The roles that wait for the whole block."""
        self._survey(body, ir.TRUE, False)
        size = 0
        while size != (size := len(self.private) + len(self.divergent)):
            self._survey(body, ir.TRUE, False)

    def _threads(self, role: ir.Expr) -> frozenset[int]:
        ids = np.arange(self.thread.high + 1)
        return frozenset(ids[np.broadcast_to(evaluate(role, {self.thread: ids}), ids.shape)].tolist())

    def _is_role(self, stmt: ir.Stmt) -> bool:
        return splits_by_id(stmt, self.thread) and is_joint(stmt)

    def _arms(self, stmt: ir.Stmt, role: ir.Expr) -> Iterator[tuple[ir.Expr, ir.Body]]:
        assert isinstance(stmt, ir.If)
        for inner, body in ((role & stmt.condition, stmt.then), (role & ~stmt.condition, stmt.otherwise)):
            if len(body) == 1 and self._is_role(body[0]):
                yield from self._arms(body[0], inner)
            elif body and self._threads(inner):
                yield inner, body

    def _differs(self, stmt: ir.Stmt) -> bool:
        leaving = exits(stmt.body) if isinstance(stmt, ir.For | ir.While) else ()
        values = walk.expressions(stmt)
        return not self.divergent.isdisjoint([stmt, *leaving]) or any(varies(each, self.private) for each in values)

    def _survey(self, body: ir.Body, role: ir.Expr, divergent: bool) -> None:
        for stmt in body:
            if self._is_role(stmt) and not divergent:
                for inner, arm in self._arms(stmt, role):
                    self._survey(arm, inner, False)
                continue
            if divergent:
                self.divergent.add(stmt)
            if isinstance(stmt, ir.Barrier) and stmt.name is None and role is not ir.TRUE:
                self.synchronising.add(role)
            if (differs := self._differs(stmt)) or not isinstance(stmt, ir.Let | ir.For):
                self.private.update(walk.bound(stmt))
            for buffer in _locals(stmt, Mode.READ):
                self.readers.setdefault(buffer, {})[stmt] = role
            for buffer in _locals(stmt, Mode.WRITE):
                seen_by_others = role is not ir.TRUE and set(self.readers.get(buffer, {}).values()) - {role}
                if differs or seen_by_others or not isinstance(stmt, ir.Store):
                    self.private.add(buffer)
            for nested in walk.bodies(stmt):
                self._survey(nested, role, differs or isinstance(stmt, ir.Parallel))

    def _is_common(self, stmt: ir.Stmt) -> bool:
        """Whether all threads run it, though it belongs to a role."""
        if walk.bodies(stmt) and not isinstance(stmt, ir.Parallel):
            inner = [each for nested in walk.bodies(stmt) for each in nested if not isinstance(each, ir.Let)]
            return is_joint(stmt) or (not self._differs(stmt) and any(map(self._is_common, inner)))
        if isinstance(stmt, ir.Store):
            return stmt.buffer.space is Space.LOCAL and stmt.buffer.storage not in self.private
        return is_joint(stmt) or (isinstance(stmt, ir.Let | ir.Break | ir.Continue) and not self._differs(stmt))

    def body(self, body: ir.Body, role: ir.Expr) -> ir.Body:
        code: list[ir.Stmt] = []
        alone: list[ir.Stmt] = []
        arms: list[tuple[ir.Expr, ir.Body]] = []
        for stmt in (*body, None):
            is_role = stmt is not None and self._is_role(stmt)
            if not is_role:
                code += self._side_by_side(arms)
                arms = []
            if stmt is not None and role is not ir.TRUE and not self._is_common(stmt):
                alone.append(stmt)
                continue
            code += [ir.If(role, self.carrier.enclose(alone), span=alone[0].span)] if alone else []
            alone = []
            if stmt is not None and is_role:
                arms += self._arms(stmt, role)
            elif stmt is not None:
                code += placed(self._common(stmt, role), stmt.span)
        return tuple(code)

    def _side_by_side(self, arms: Iterable[tuple[ir.Expr, ir.Body]]) -> Iterator[ir.Stmt]:
        group: dict[frozenset[int], ir.Body] = {}
        for role, body in arms:
            threads = self._threads(role)
            if any(other & threads and other != threads for other in group):
                yield from in_turns(list(group.values()))
                group = {}
            group[threads] = group.get(threads, ()) + self.body(body, role)
        yield from in_turns(list(group.values()))

    def _common(self, stmt: ir.Stmt, role: ir.Expr) -> Iterable[ir.Stmt]:
        if role is ir.TRUE and not holds([stmt], Arrive, Wait) and not any(map(self._is_role, walk.statements([stmt]))):
            return [stmt]
        if self._differs(stmt) or (isinstance(stmt, ir.Parallel) and self._needs_its_threads(stmt)):
            raise UnsupportedError(
                "the whole block runs a role's tile operations and barriers, but this depends on its own threads",
                stmt.span,
                "Keep thread ids, and values that differ between threads or roles, out of it and of its conditions.",
            )
        arrivals = len(self._threads(role))
        match stmt:
            case Arrive():
                return [self._arrive(stmt.phases, stmt.index, arrivals)]
            case Wait():
                return [Until(self._is_odd(stmt.phases, stmt.index) ^ stmt.parity.equals(1)), ir.Barrier()]
            case ir.Barrier():
                return self._meet(stmt, arrivals)
            case ir.Parallel():
                return [stmt]
        return [walk.with_bodies(stmt, lambda inner: self.body(inner, role))]

    def _needs_its_threads(self, loop: ir.Parallel) -> bool:
        inside = list(walk.statements([loop]))
        outer = walk.used([loop]) - {var for stmt in inside for var in walk.bound(stmt)}
        written = {buffer for stmt in inside for buffer in _locals(stmt, Mode.WRITE)}
        read = {buffer for stmt in inside for buffer in _locals(stmt, Mode.READ)}
        escapes = any(self.readers.get(buffer, {}).keys() - set(inside) for buffer in written)
        return escapes or not self.private.isdisjoint(outer | (read - written))

    def _counter(self, phases: Phases) -> ir.Buffer:
        """The arrivals so far, modulo those of two phases."""
        if phases not in self.counters:
            self.counters[phases] = ir.Buffer.dense(phases.memory.name, int32, Space.LOCAL, [len(phases.counts)])
        return self.counters[phases]

    def _arrive(self, phases: Phases, index: ir.Expr, arrivals: int) -> ir.Stmt:
        counter = self._counter(phases)
        return ir.Store(counter, (index,), (counter[index] + arrivals) % (2 * phases.count(index)))

    def _is_odd(self, phases: Phases, index: ir.Expr) -> ir.Expr:
        return self._counter(phases)[index] >= phases.count(index)

    def _meet(self, barrier: ir.Barrier, arrivals: int) -> list[ir.Stmt]:
        count = barrier.count or len(frozenset[int]().union(*map(self._threads, self.synchronising)))
        if barrier.waits and count <= arrivals:
            return [ir.Barrier()]
        new = Phases(ir.Buffer.dense("arrivals", uint64, Space.SHARED, [1]), (count,))
        phases = self.named.setdefault((barrier.name, count), new)
        was_odd, is_odd = ir.Var("was_odd", boolean), self._is_odd(phases, ir.ZERO)
        waiting = [Until(is_odd ^ was_odd), ir.Barrier()] if barrier.waits else []
        return [ir.Let(was_odd, is_odd), self._arrive(phases, ir.ZERO, arrivals), *waiting]
