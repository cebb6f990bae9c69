"""Cuts a kernel into one body for each role, as that role's threads see it.

A role is a run of thread groups that take the same side of every branch around tile statements and barriers. Code that
all threads reach goes to every role, but for tile statements: each goes to the role that uses its fragments, or else to
the first, between barriers of the whole block if it shares memory with the others.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from tilebridge.core import ir
from tilebridge.core.effects import Access, Mode, accesses, own_accesses
from tilebridge.core.errors import Span
from tilebridge.core.ir import Space, walk
from tilebridge.core.ir.evaluate import evaluate
from tilebridge.core.ir.signals import Arrive, Declare, SignalledCopy, Wait
from tilebridge.core.passes.context import Context
from tilebridge.core.passes.divergence import exits
from tilebridge.core.passes.roles.merge import is_joint, splits_by_id
from tilebridge.core.passes.roles.turns import holds

MEMORY = (Space.SHARED, Space.GLOBAL)
WHOLE_BLOCK = 0
"""The name of the barrier at which all roles meet."""


class Obstacle(Exception):
    """Why the roles cannot run side by side."""

    def __init__(self, reason: str, span: Span | None) -> None:
        super().__init__(reason)
        self.span = span


@dataclass(frozen=True)
class Role:
    """The body still uses the kernel's thread variable."""

    threads: range
    body: ir.Body


def split(kernel: ir.Kernel, group: int, context: Context) -> list[Role]:
    """`group` threads are the least that a role can have. Raises `Obstacle`."""
    if kernel.threads % group:
        raise Obstacle(f"the block is not made of groups of {group} threads", kernel.span)
    if leaving := exits(kernel.body):
        raise Obstacle("threads may return early", leaving[0].span)
    if views := [buffer for buffer in walk.buffers(kernel.body) if buffer.base and buffer.space is not Space.GLOBAL]:
        raise Obstacle(f"{views[0].name} is a view", views[0].span)
    splitter = _Splitter(kernel, group, context)
    roles = [Role(each, tuple(splitter.project(kernel.body, n))) for n, each in enumerate(splitter.threads)]
    _require_waits(roles, context)
    return roles


def _found(stmt: ir.Stmt) -> Iterable[Access]:
    return accesses([stmt]) if isinstance(stmt, ir.Parallel) else own_accesses(stmt)


class _Splitter:
    def __init__(self, kernel: ir.Kernel, group: int, context: Context) -> None:
        self.context, self.block = context, kernel.threads
        self.written = context.effects(*kernel.body).writes
        ids, sides = np.arange(kernel.threads).reshape(-1, group), {}
        for stmt in walk.statements(kernel.body):
            if isinstance(stmt, ir.If) and splits_by_id(stmt, kernel.thread) and is_joint(stmt):
                taken = evaluate(stmt.condition, {kernel.thread: ids})
                if (taken == taken[:, :1]).all():
                    sides[stmt] = taken[:, 0].tolist()
                elif holds([stmt], Wait, ir.Barrier, *ir.TILE_STATEMENTS):
                    raise Obstacle(f"a role is not made of groups of {group} threads", stmt.span)
        runs = [[*run] for _, run in itertools.groupby(range(len(ids)), lambda n: [side[n] for side in sides.values()])]
        self.threads = [range(run[0] * group, (run[-1] + 1) * group) for run in runs]
        self.sides: dict[ir.Stmt, list[bool]] = {stmt: [side[run[0]] for run in runs] for stmt, side in sides.items()}
        self.reached: dict[ir.Stmt, list[int]] = collections.defaultdict(list)
        for role in range(len(runs)):
            for stmt in self._reachable(kernel.body, role):
                self.reached[stmt].append(role)
        self.holders: dict[ir.Buffer, int] = {}
        for stmt, roles in sorted(self.reached.items(), key=lambda pair: len(pair[1])):
            self._assign(stmt, roles)

    def _taken(self, branch: ir.Stmt, role: int) -> ir.Body:
        return walk.bodies(branch)[not self.sides[branch][role]]

    def _reachable(self, body: ir.Body, role: int) -> Iterator[ir.Stmt]:
        for stmt in body:
            if stmt in self.sides:
                yield from self._reachable(self._taken(stmt, role), role)
                continue
            yield stmt
            for inner in () if isinstance(stmt, ir.Parallel) else walk.bodies(stmt):
                yield from self._reachable(inner, role)

    def _assign(self, stmt: ir.Stmt, roles: list[int]) -> None:
        """Chooses who runs a statement, and gives that role its fragments."""
        fragments = [access.buffer for access in _found(stmt) if access.buffer.space is Space.FRAGMENT]
        is_tile = isinstance(stmt, ir.TILE_STATEMENTS)
        if isinstance(stmt, ir.Barrier) and stmt.name is None and 1 < len(roles) < len(self.threads):
            raise Obstacle("only some roles reach a barrier of the whole block", stmt.span)
        if isinstance(stmt, ir.Barrier) and stmt.name == WHOLE_BLOCK:
            raise Obstacle(f"barrier {WHOLE_BLOCK} is the whole block's", stmt.span)
        if len(roles) > 1:
            if isinstance(stmt, ir.Gemm) or (self._shares_memory(stmt) and len(roles) < len(self.threads)):
                raise Obstacle("several roles share this operation", stmt.span)
            if not is_tile and (fragments or self._shares_memory(stmt)):
                raise Obstacle("the threads of several roles use a fragment here, or memory that changes", stmt.span)
            is_own = self.context.thread in walk.used([stmt]) or any(
                a.buffer.space is Space.LOCAL for a in _found(stmt)
            )
            if is_tile and is_own:
                raise Obstacle("a tile operation of several roles uses their threads' own values", stmt.span)
        runner = next((self.holders[each] for each in fragments if each in self.holders), roles[0])
        for fragment in fragments:
            if self.holders.setdefault(fragment, runner) != runner or runner not in roles:
                raise Obstacle(f"several roles use {fragment.name}", stmt.span)
        if is_tile:
            roles.insert(0, roles.pop(roles.index(runner)))

    def _shares_memory(self, stmt: ir.Stmt) -> bool:
        return any(a.buffer.space in MEMORY and self.context.storage(a.buffer) in self.written for a in _found(stmt))

    def project(self, body: ir.Body, role: int) -> list[ir.Stmt]:
        code: list[ir.Stmt] = []
        for stmt in (each for each in body if not isinstance(each, Declare)):
            roles = self.reached.get(stmt, [])
            meeting = ir.Barrier(WHOLE_BLOCK, self.block, span=stmt.span)
            if stmt in self.sides:
                code += self.project(self._taken(stmt, role), role)
            elif isinstance(stmt, ir.Barrier) and stmt.name is None:
                code.append(meeting if len(roles) > 1 else self._own_barrier(stmt, role))
            elif not isinstance(stmt, ir.TILE_STATEMENTS):
                code.append(walk.with_bodies(stmt, lambda inner: self.project(inner, role)))
            elif len(roles) > 1 and self._shares_memory(stmt):
                follows = bool(code) and isinstance(last := code[-1], ir.Barrier) and last.name == WHOLE_BLOCK
                code += [
                    *[meeting][follows:],
                    *[stmt][: roles[0] == role],
                    ir.Barrier(WHOLE_BLOCK, self.block, span=stmt.span),
                ]
            elif roles[0] == role:
                code.append(stmt)
        return code

    def _own_barrier(self, barrier: ir.Barrier, role: int) -> ir.Barrier:
        plain = (roles for stmt, roles in self.reached.items() if isinstance(stmt, ir.Barrier) and stmt.name is None)
        if any(len(roles) == 1 and roles != [role] for roles in plain):
            raise Obstacle("roles meet at different barriers of the whole block", barrier.span)
        return barrier


def _require_waits(roles: list[Role], context: Context) -> None:
    """A role that reads what another writes, and has waited for nothing, counts on the order of the source."""
    if len(roles) < 2:
        raise Obstacle("there is only one", None)
    for role in roles:
        others = context.effects(*(stmt for other in roles if other is not role for stmt in other.body)).writes
        for stmt in itertools.takewhile(
            lambda each: not isinstance(each, Wait | ir.Barrier), walk.statements(role.body)
        ):
            for buffer in (a.buffer for a in own_accesses(stmt) if a.mode is Mode.READ and a.buffer.space in MEMORY):
                if context.storage(buffer) in others:
                    raise Obstacle(f"a role reads {buffer.name}, which another writes, before any wait", stmt.span)
        for body in (role.body, *(body for stmt in walk.statements(role.body) for body in walk.bodies(stmt))):
            for place, stmt in enumerate(body):
                if isinstance(stmt, SignalledCopy) and arrival_of(stmt, body[place + 1 :]) is None:
                    raise Obstacle("the threads that start this copy do not go on to arrive at its barrier", stmt.span)


def arrival_of(copy: SignalledCopy, later: ir.Body) -> Arrive | None:
    """The arrival that keeps the copy's phase open until it has been started."""
    for stmt in later:
        if isinstance(stmt, Arrive) and stmt.phases is copy.phases and stmt.index is copy.index:
            return stmt
        if any(isinstance(each, Arrive) and each.phases is copy.phases for each in walk.statements([stmt])):
            return None
        if exits((stmt,)) or not copy.index.free.isdisjoint(walk.bound(stmt)):
            return None
    return None
