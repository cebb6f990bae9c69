"""Reorders the body of a loop so that its background GEMMs have arithmetic to run under.

Statements pass each other only where their effects do not conflict. A beam search looks for the order with the fewest
clocks, counting the matrix units and the arithmetic units apart, among those whose fragments fit in registers. A slot
is awaited just before its first use, and released just after its last.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from tilebridge.core import occupancy
from tilebridge.core.effects import Mode, accesses
from tilebridge.core.ir import (
    TRUE,
    Atomic,
    Barrier,
    Body,
    Buffer,
    For,
    If,
    Kernel,
    Let,
    Order,
    Print,
    Space,
    Stmt,
    WaveBarrier,
    walk,
)
from tilebridge.core.ir.scheduled import BlockLoop, PlannedGemm, RingOp, Spread, Turn
from tilebridge.core.matrix_units import is_background_gemm
from tilebridge.core.passes.context import Context
from tilebridge.core.passes.divergence import exits
from tilebridge.core.passes.infer_layouts import overwrites
from tilebridge.core.passes.streams import takes_one_slot_each

_WORTHWHILE = 0.95
_LONGEST_BODY = 96
_BEAM = 12
_LOADED = 16
"""Registers for what a statement fetches from memory."""
_HANDOVER = 100
"""Clocks for a statement's barriers, if it writes shared memory."""


def order_gemms(kernel: Kernel, context: Context) -> Kernel:
    def change(loop: Stmt) -> Body | None:
        if not isinstance(loop, For) or isinstance(loop, BlockLoop) or not _is_free(loop.body):
            return None
        graph = _Graph(loop.body, context)
        written = functools.reduce(graph.extended, loop.body, _Prefix())
        best = graph.search(max(written.registers, occupancy.fragment_budget(context)))
        if best is None or graph.least_clocks(best) >= _WORTHWHILE * graph.least_clocks(written):
            return None
        context.note(loop.span, "overlapped: GEMMs are issued where they have arithmetic to run under")
        return (dataclasses.replace(loop, body=tuple(best.finished)),)

    if context.workers_barrier is None:
        return kernel
    return dataclasses.replace(kernel, body=walk.transform(kernel.body, change))


def _is_free(body: Body) -> bool:
    """Whether only effects constrain the order."""
    everything = list(walk.statements(body))
    return (
        sum(map(is_background_gemm, body)) > 1
        and len(body) <= _LONGEST_BODY
        and takes_one_slot_each(body)
        and not exits(body)
        and not any(isinstance(stmt, Barrier | WaveBarrier | Print) for stmt in everything)
        and all(stmt.order is Order.RELAXED for stmt in everything if isinstance(stmt, Atomic))
    )


@dataclass(frozen=True)
class _Prefix:
    """The start of an order."""

    finished: Mapping[Stmt, int] = dataclasses.field(default_factory=dict)
    """When each statement ends, in the order of issue."""
    in_flight: Body = ()
    now: int = 0
    units_free: int = 0
    registers: int = 0
    """The most so far."""


class _Graph:
    def __init__(self, body: Body, context: Context) -> None:
        effects = context.effects
        self.needs = {s: [e for e in body[:n] if effects(e).conflicts(effects(s))] for n, s in enumerate(body)}
        self.releases = [stmt for stmt in body if isinstance(stmt, RingOp) and stmt.turn is Turn.RELEASE]
        self.work = [stmt for stmt in body if not isinstance(stmt, RingOp | Let)]
        self.body = body
        waves = -(-context.threads // (context.target.lanes * occupancy.SCHEDULERS))
        self.cost: dict[Stmt, int] = {}
        self.scratch: dict[Stmt, int] = collections.defaultdict(int)
        self.users: dict[Buffer, list[Stmt]] = collections.defaultdict(list)
        for stmt in self.work:
            found = list(accesses([stmt]))
            for fragment in {access.buffer for access in found if access.buffer.space is Space.FRAGMENT}:
                self.users[fragment].append(stmt)
            if isinstance(stmt, PlannedGemm):
                self.cost[stmt] = stmt.plan.clocks
                continue
            hands_over = any(a.buffer.space is Space.SHARED and a.mode is not Mode.READ for a in found)
            self.cost[stmt] = waves * _instructions(stmt) + _HANDOVER * hands_over
            self.scratch[stmt] = _LOADED * any(a.buffer.space is not Space.FRAGMENT for a in found)
        self.words = {fragment: occupancy.words(fragment, context) for fragment in self.users}
        self.carried = {fragment for fragment, users in self.users.items() if not _replaces(users[0], fragment)}

    def _live(self, issued: Mapping[Stmt, int], in_flight: Body) -> int:
        def is_live(users: list[Stmt]) -> bool:
            return users[0] in issued and any(user not in issued or user in in_flight for user in users)

        return sum(self.words[each] for each, users in self.users.items() if each in self.carried or is_live(users))

    def extended(self, prefix: _Prefix, stmt: Stmt) -> _Prefix:
        if stmt not in self.cost:
            return dataclasses.replace(prefix, finished={**prefix.finished, stmt: 0})
        queued = is_background_gemm(stmt)
        awaited = [each for each in self.needs[stmt] if not (queued and is_background_gemm(each))]
        start = max([prefix.now, *(prefix.finished[each] for each in awaited)])
        landed = max((n + 1 for n, gemm in enumerate(prefix.in_flight) if gemm in awaited), default=0)
        in_flight = prefix.in_flight[landed:] + (stmt,) * queued
        end = (max(start, prefix.units_free) if queued else start) + self.cost[stmt]
        finished = {**prefix.finished, stmt: end}
        live = max(self._live(prefix.finished, in_flight), self._live(finished, in_flight)) + self.scratch[stmt]
        now, units_free = (start, end) if queued else (end, prefix.units_free)
        return _Prefix(finished, in_flight, now, units_free, max(prefix.registers, live))

    def least_clocks(self, prefix: _Prefix) -> int:
        """Of any whole order that starts so."""
        ends = [prefix.now, prefix.units_free]
        for stmt in (each for each in self.work if each not in prefix.finished):
            ends[is_background_gemm(stmt)] += self.cost[stmt]
        return max(ends)

    def _pulled(self, prefix: _Prefix, stmt: Stmt) -> _Prefix:
        """With the statement, the waits and bindings that it needs, and the releases that it allows."""
        for earlier in (*self.needs[stmt], stmt):
            if earlier not in prefix.finished:
                prefix = self.extended(prefix, stmt) if earlier is stmt else self._pulled(prefix, earlier)
        for release in self.releases:
            if release not in prefix.finished and all(each in prefix.finished for each in self.needs[release]):
                prefix = self.extended(prefix, release)
        return prefix

    def _is_ready(self, stmt: Stmt, prefix: _Prefix) -> bool:
        left = (each for each in self.needs[stmt] if each not in prefix.finished)
        return all(each not in self.cost and self._is_ready(each, prefix) for each in left)

    def _steps(self, prefix: _Prefix) -> Iterator[_Prefix]:
        ready = (stmt for stmt in self.work if stmt not in prefix.finished and self._is_ready(stmt, prefix))
        return (self._pulled(prefix, stmt) for stmt in ready)

    def search(self, budget: int) -> _Prefix | None:
        beam = [_Prefix()]
        for _ in self.work:
            fitting = [longer for prefix in beam for longer in self._steps(prefix) if longer.registers <= budget]
            distinct: dict[object, _Prefix] = {}
            for prefix in sorted(fitting, key=lambda each: (self.least_clocks(each), each.registers)):
                distinct.setdefault((frozenset(prefix.finished), prefix.in_flight), prefix)
            beam = list(distinct.values())[:_BEAM]
        return functools.reduce(self._pulled, self.body, beam[0]) if beam else None


def _replaces(stmt: Stmt, fragment: Buffer) -> bool:
    if isinstance(stmt, PlannedGemm):
        return stmt.clear is TRUE and stmt.c.buffer is fragment
    return isinstance(stmt, Spread) and overwrites(stmt, fragment)


def _instructions(stmt: Stmt) -> int:
    """Roughly, for one thread."""
    own = sum(bool(node.args) and node.dtype.is_float for node in walk.nodes(walk.expressions(stmt)))
    inner = [sum(map(_instructions, body)) for body in walk.bodies(stmt)]
    if isinstance(stmt, Spread):
        return stmt.layout.registers * sum(inner)
    return min(inner) if isinstance(stmt, If) else own + sum(inner)
