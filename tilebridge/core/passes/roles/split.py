"""Cuts a kernel into one body for each role, as that role's threads see it.

A role is a run of waves that take the same side of every branch around tile statements and barriers. Code that
all threads reach goes to every role, but for tile statements: each goes to the role that uses its fragments, or else to
the first, between barriers of the whole block if it shares memory with the others.
"""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from tilebridge.core import ir
from tilebridge.core.effects import Access, Mode, accesses, declared, own_accesses
from tilebridge.core.errors import Span
from tilebridge.core.ir import Space, walk
from tilebridge.core.ir.evaluate import evaluate
from tilebridge.core.ir.signals import Arrive, Declare, SignalledCopy, Wait
from tilebridge.core.passes.context import Context
from tilebridge.core.passes.divergence import Divergence, exits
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
    """A role is made of waves, and one with a GEMM starts at a multiple of `group` threads. Raises `Obstacle`."""
    if kernel.threads % context.target.lanes:
        raise Obstacle("the block is not made of whole waves", kernel.span)
    if leaving := exits(kernel.body):
        raise Obstacle("threads may return early", leaving[0].span)
    if views := [buffer for buffer in walk.buffers(kernel.body) if buffer.base and buffer.space is not Space.GLOBAL]:
        raise Obstacle(f"{views[0].name} is a view", views[0].span)
    splitter = _Splitter(kernel, group, context)
    roles = [Role(each, tuple(splitter.project(kernel.body, n))) for n, each in enumerate(splitter.threads)]
    waits = [stmt for stmt in walk.statements(kernel.body) if isinstance(stmt, ir.Barrier) and stmt.name is not None]
    if len(roles) < 2 or not (waits or holds(kernel.body, Wait) or splitter.gains_without_waits()):
        raise Obstacle("they have too little work of their own", None)
    _require_waits(roles, context)
    for role in roles:
        _require_arrivals(role.body)
    return roles


def _found(stmt: ir.Stmt) -> Iterable[Access]:
    return accesses([stmt]) if isinstance(stmt, ir.Parallel) else own_accesses(stmt)


def _points(stmt: ir.Stmt) -> int:
    if isinstance(stmt, ir.Parallel):
        return math.prod(extent.high for extent in stmt.extents)
    return max(math.prod(access.region.extents) for access in declared(stmt))


class _Splitter:
    def __init__(self, kernel: ir.Kernel, group: int, context: Context) -> None:
        self.context, self.block, self.group = context, kernel.threads, group
        self.divergence = Divergence(kernel, context)
        self.written = context.effects(*kernel.body).writes
        ids, sides = np.arange(kernel.threads).reshape(-1, lanes := context.target.lanes), {}
        for stmt in walk.statements(kernel.body):
            if isinstance(stmt, ir.If) and splits_by_id(stmt, kernel.thread) and is_joint(stmt):
                taken = evaluate(stmt.condition, {kernel.thread: ids})
                if (taken == taken[:, :1]).all():
                    sides[stmt] = taken[:, 0].tolist()
                elif holds([stmt], Wait, ir.Barrier, *ir.TILE_STATEMENTS):
                    raise Obstacle("a role is not made of whole waves", stmt.span)
        runs = [[*run] for _, run in itertools.groupby(range(len(ids)), lambda n: [side[n] for side in sides.values()])]
        self.threads = [range(run[0] * lanes, (run[-1] + 1) * lanes) for run in runs]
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
        if isinstance(stmt, ir.Barrier) and stmt.name == WHOLE_BLOCK:
            raise Obstacle(f"barrier {WHOLE_BLOCK} is the whole block's", stmt.span)
        if len(roles) > 1:
            self._require_shareable(stmt, len(roles) == len(self.threads), bool(fragments))
        runner = next((self.holders[each] for each in fragments if each in self.holders), roles[0])
        for fragment in fragments:
            if self.holders.setdefault(fragment, runner) != runner or runner not in roles:
                raise Obstacle(f"several roles use {fragment.name}", stmt.span)
        if isinstance(stmt, ir.Gemm) and self.threads[runner].start % self.group:
            raise Obstacle(f"a role with a GEMM does not start at a multiple of {self.group} threads", stmt.span)
        roles.insert(0, roles.pop(roles.index(runner)))

    def _require_shareable(self, stmt: ir.Stmt, by_all: bool, has_fragments: bool) -> None:
        meets = self._shares_memory(stmt) or (isinstance(stmt, ir.Barrier) and stmt.name is None)
        if isinstance(stmt, ir.Gemm) or (meets and not by_all):
            raise Obstacle("several roles share this operation", stmt.span)
        if self._runs_once(stmt):
            inner = walk.bound_within([stmt])
            differs = not self.divergence.varying.isdisjoint(walk.used([stmt]) - inner)
            is_local = any(access.buffer.space is Space.LOCAL for access in _found(stmt))
            if differs or is_local or (by_all and stmt in self.divergence.divergent):
                raise Obstacle("an operation of several roles uses their threads' own values", stmt.span)
        elif has_fragments or self._shares_memory(stmt):
            raise Obstacle("the threads of several roles use a fragment here, or memory that changes", stmt.span)

    @staticmethod
    def _runs_once(stmt: ir.Stmt) -> bool:
        """Whether one role can do it for all."""
        is_store = isinstance(stmt, ir.Store) and stmt.buffer.space is not Space.LOCAL
        return is_store or isinstance(stmt, ir.TILE_STATEMENTS)

    def gains_without_waits(self) -> bool:
        """Whether several roles have tile statements of their own, and the common ones are too small to share."""
        tiles = {stmt: roles for stmt, roles in self.reached.items() if isinstance(stmt, ir.TILE_STATEMENTS)}
        common = (stmt for stmt, roles in tiles.items() if len(roles) > 1)
        busy = {roles[0] for roles in tiles.values() if len(roles) == 1}
        return len(busy) > 1 and all(_points(stmt) <= self.block for stmt in common)

    def _shares_memory(self, stmt: ir.Stmt) -> bool:
        return any(a.buffer.space in MEMORY and self.context.storage(a.buffer) in self.written for a in _found(stmt))

    def _meets(self, stmt: ir.Stmt) -> bool:
        """Whether one role does it for all, between meetings."""
        return self._runs_once(stmt) and len(self.reached[stmt]) > 1 and self._shares_memory(stmt)

    def project(self, body: ir.Body, role: int) -> list[ir.Stmt]:
        code: list[ir.Stmt] = []
        for place, stmt in enumerate(body):
            if isinstance(stmt, Declare):
                continue
            roles = self.reached.get(stmt, [])
            meeting = ir.Barrier(WHOLE_BLOCK, self.block, span=stmt.span)
            if stmt in self.sides:
                code += self.project(self._taken(stmt, role), role)
            elif isinstance(stmt, ir.Barrier) and stmt.name is None:
                code.append(meeting if len(roles) > 1 else self._own_barrier(stmt, role))
            elif not self._runs_once(stmt):
                code.append(walk.with_bodies(stmt, lambda inner: self.project(inner, role)))
            elif self._meets(stmt):
                follows = place > 0 and self._meets(body[place - 1])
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


def _stretches(body: ir.Body) -> list[list[ir.Stmt]]:
    """The statements between meetings of the whole block. A loop with one counts twice, for its end and its start."""
    found: list[list[ir.Stmt]] = [[]]
    for stmt in body:
        if _is_meeting(stmt):
            found.append([])
            continue
        found[-1].append(stmt)
        repeats = isinstance(stmt, ir.For | ir.While) and any(map(_is_meeting, walk.statements([stmt])))
        for first, *rest in [_stretches(inner) for inner in walk.bodies(stmt)] * (1 + repeats):
            found[-1] += first
            found += map(list, rest)
    return found


def _is_meeting(stmt: ir.Stmt) -> bool:
    return isinstance(stmt, ir.Barrier) and stmt.name == WHOLE_BLOCK


def _require_waits(roles: list[Role], context: Context) -> None:
    """Roles that use the same memory, and have waited for nothing, count on the order of the source."""

    def uses(statements: Iterable[ir.Stmt]) -> set[tuple[ir.Buffer, bool]]:
        found = (access for stmt in statements for access in own_accesses(stmt) if access.buffer.space in MEMORY)
        return {(context.storage(access.buffer), access.mode is not Mode.READ) for access in found}

    named = [{s.name for s in walk.statements(role.body) if isinstance(s, ir.Barrier)} for role in roles]
    common = {name for one, another in itertools.combinations(named, 2) for name in one & another} - {None}

    def goes_on(stmt: ir.Stmt) -> bool:
        return not (isinstance(stmt, Wait) or (isinstance(stmt, ir.Barrier) and stmt.name in common))

    for stretches in zip(*(_stretches(role.body) for role in roles), strict=True):
        for own, other in itertools.permutations(stretches, 2):
            rivals = uses(_until_told(other, own)), uses(itertools.takewhile(goes_on, other))
            for stmt in itertools.takewhile(goes_on, own):
                for buffer, writes in uses([stmt]):
                    if (buffer, True) in rivals[writes]:
                        raise Obstacle(f"a role uses {buffer.name}, which another writes, before any wait", stmt.span)


def _until_told(statements: list[ir.Stmt], teller: list[ir.Stmt]) -> Iterator[ir.Stmt]:
    """Those before the first wait at a barrier where `teller` arrives."""
    told = {(stmt.phases, stmt.index) for stmt in teller if isinstance(stmt, Arrive)}
    return itertools.takewhile(lambda s: not (isinstance(s, Wait) and (s.phases, s.index) in told), statements)


def _require_arrivals(body: ir.Body) -> None:
    for stmt in body:
        if isinstance(stmt, SignalledCopy) and arrival_of(stmt, body) is None:
            raise Obstacle("the threads that start this copy do not go on to arrive at its barrier", stmt.span)
        for inner in walk.bodies(stmt):
            _require_arrivals(inner)


def _spellings(body: ir.Body) -> dict[ir.Stmt, ir.Expr]:
    """The barrier's index for each copy and arrival. Two readings of a counter that has not changed get one name."""
    known: dict[ir.Expr, ir.Var] = {}
    same: dict[ir.Var, ir.Expr] = {}
    indices: dict[ir.Stmt, ir.Expr] = {}
    for stmt in body:
        if isinstance(stmt, SignalledCopy | Arrive):
            indices[stmt] = walk.substitute(stmt.index, same)
        elif isinstance(stmt, ir.Let):
            if all(load.buffer.space is Space.LOCAL for load in walk.loads([stmt.value])):
                same[stmt.var] = known.setdefault(walk.substitute(stmt.value, same), stmt.var)
        elif any(access.mode is not Mode.READ and access.buffer.space is Space.LOCAL for access in accesses([stmt])):
            known.clear()
    return indices


def arrival_of(copy: SignalledCopy, body: ir.Body) -> Arrive | None:
    """The arrival, later in the copy's body, that keeps its phase open until it has been started."""
    indices = _spellings(body)
    for stmt in body[body.index(copy) + 1 :]:
        if isinstance(stmt, Arrive) and stmt.phases is copy.phases and indices[stmt] is indices[copy]:
            return stmt
        if any(isinstance(each, Arrive) and each.phases is copy.phases for each in walk.statements([stmt])):
            return None
        if exits((stmt,)) or not copy.index.free.isdisjoint(walk.bound(stmt)):
            return None
    return None
