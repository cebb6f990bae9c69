"""Runs several bodies that wait for each other on one set of threads, each as a state machine:

    while not all done:
        if state[0] == 0: ...; state[0] = 1
        if state[0] == 1: if what it waits for holds: state[0] = 2
        if state[1] == 0: ...

A round in which nothing moves stops the kernel with a message, where the hardware would hang.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tilebridge.core import ir
from tilebridge.core.errors import Span
from tilebridge.core.ir import INDEX, Space, walk
from tilebridge.core.ir.dtypes import boolean, int32
from tilebridge.core.passes.divergence import exits

_STUCK = "the block's roles wait for each other, or for one that comes later in the program"


@dataclass(frozen=True, eq=False)
class Until(ir.Stmt):
    """Lets the other bodies run until the condition holds."""

    condition: ir.Expr


def must_be_ready(stmt: ir.Stmt) -> ir.Body | None:
    """For a wait with nobody to take turns with."""
    return (ir.Assert(stmt.condition, _STUCK, span=stmt.span),) if isinstance(stmt, Until) else None


def holds(body: Iterable[ir.Stmt], *kinds: type) -> bool:
    return any(isinstance(stmt, kinds) for stmt in walk.statements(body))


def placed(body: Iterable[ir.Stmt], span: Span | None) -> ir.Body:
    return walk.transform(body, lambda stmt: None if stmt.span else (dataclasses.replace(stmt, span=span),))


def _register(name: str, dtype: ir.DType) -> ir.Buffer:
    return ir.Buffer.dense(name, dtype, Space.LOCAL, [1])


def _set(register: ir.Buffer, value: ir.Expr | int) -> ir.Stmt:
    return ir.Store(register, (ir.ZERO,), value if isinstance(value, ir.Expr) else ir.const(value, register.dtype))


class Carrier:
    """Takes variables from one body to later ones in registers. Each is bound again, so it keeps its known range."""

    def __init__(self) -> None:
        self.registers: dict[ir.Var, ir.Buffer] = {}

    def enclose(self, body: Sequence[ir.Stmt]) -> ir.Body:
        own = walk.bound_within(body)
        needed = sorted(walk.used(body) & self.registers.keys() - own, key=lambda var: var.order)
        code: list[ir.Stmt] = [ir.Let(var, self.registers[var][0]) for var in needed]
        for stmt in body:
            code.append(stmt)
            for var in () if walk.bodies(stmt) else walk.bound(stmt):
                code.append(_set(self.registers.setdefault(var, _register(var.name, var.dtype)), var))
        return tuple(code)


class _Machine:
    """Each step ends by choosing the next. The last is empty, and means done."""

    def __init__(self, body: ir.Body, moved: ir.Buffer) -> None:
        self.state, self.moved = _register("state", int32), moved
        self.steps: list[list[ir.Stmt]] = [[]]
        self._add(body, [], [])
        self._begin_step()

    def _begin_step(self) -> int:
        """Ends the last step, which leads to the new one."""
        self.steps[-1] += [_set(self.state, len(self.steps)), _set(self.moved, True)]
        self.steps.append([])
        return len(self.steps) - 1

    def _end_step(self) -> list[ir.Stmt]:
        """Gives the ended step, for `_redirect`."""
        return self.steps[self._begin_step() - 1]

    def _redirect(self, step: list[ir.Stmt], to: int, when: ir.Expr = ir.TRUE) -> None:
        step.append(ir.If(when, (_set(self.state, to),)))

    def _add(self, body: ir.Body, breaks: list[list[ir.Stmt]], continues: list[list[ir.Stmt]]) -> None:
        for stmt in body:
            if isinstance(stmt, Until):
                waiting = self._begin_step()
                self.steps[waiting].append(ir.If(stmt.condition, (_set(self.state, waiting + 1),)))
                self.steps.append([])
            elif isinstance(stmt, ir.Break | ir.Continue):
                (breaks if isinstance(stmt, ir.Break) else continues).append(self._end_step())
            elif isinstance(stmt, ir.If) and (holds([stmt], Until) or exits((stmt,))):
                test = self._end_step()
                self._add(stmt.then, breaks, continues)
                first = self._end_step()
                self._redirect(test, len(self.steps) - 1, ~stmt.condition)
                self._add(stmt.otherwise, breaks, continues)
                self._redirect(first, self._begin_step())
            elif isinstance(stmt, ir.For | ir.While) and holds([stmt], Until):
                self._loop(stmt)
            else:
                self.steps[-1].append(stmt)

    def _loop(self, loop: ir.For | ir.While) -> None:
        start: list[ir.Stmt] = []
        if isinstance(loop, ir.For):
            counter, extent = _register(loop.var.name, INDEX), _register("extent", INDEX)
            self.steps[-1] += [_set(counter, 0), _set(extent, loop.extent)]
            start += [ir.Let(loop.var, counter[0]), _set(counter, counter[0] + 1)]
        goes_on = loop.condition if isinstance(loop, ir.While) else counter[0] < extent[0]
        head, breaks, continues = self._begin_step(), list[list[ir.Stmt]](), list[list[ir.Stmt]]()
        test = self._end_step()
        self._add((*start, *loop.body), breaks, continues)
        for step in (*continues, self._end_step()):
            self._redirect(step, head)
        self._redirect(test, len(self.steps) - 1, ~goes_on)
        for step in breaks:
            self._redirect(step, len(self.steps) - 1)

    def round(self) -> list[ir.Stmt]:
        carrier = Carrier()
        return [ir.If(self.state[0].equals(at), carrier.enclose(step)) for at, step in enumerate(self.steps[:-1])]

    @property
    def is_done(self) -> ir.Expr:
        return self.state[0].equals(len(self.steps) - 1)


def in_turns(bodies: Sequence[ir.Body]) -> ir.Body:
    """The bodies start in order, and each runs until it must wait."""
    first = next((place for place, body in enumerate(bodies) if holds(body, Until)), len(bodies))
    free, waiting = [stmt for body in bodies[:first] for stmt in body], [body for body in bodies[first:] if body]
    if len(waiting) < 2:
        return (*free, *(stmt for body in waiting for stmt in body))
    moved = _register("moved", boolean)
    machines = [_Machine(body, moved) for body in waiting]
    steps = [step for machine in machines for step in machine.round()]
    busy = ~ir.all_of(machine.is_done for machine in machines)
    loop = ir.While(busy, (_set(moved, False), *steps, ir.Assert(moved[0], _STUCK)))
    return placed((*free, *(_set(machine.state, 0) for machine in machines), loop), waiting[0][0].span)
