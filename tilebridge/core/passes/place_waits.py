"""Awaits each asynchronous statement at the first later one that conflicts with it.

The release of a slot that an unfinished GEMM reads moves behind that GEMM's wait. A loop whose next iteration can issue
a GEMM before it needs the last one's result keeps one in flight across its back edge.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

from tilebridge.core import loops
from tilebridge.core.effects import Access, Effects, Mode, accesses, declared
from tilebridge.core.ir import Body, Buffer, Expr, For, If, Kernel, Space, Stmt, ThreadGroup, While, maximum, walk
from tilebridge.core.ir.scheduled import Await, Background, BulkCopy, PlannedGemm, Ring, RingOp, Turn
from tilebridge.core.matrix_units import Queue
from tilebridge.core.passes.context import Context
from tilebridge.core.passes.divergence import exits


@dataclass(frozen=True)
class _Group:
    stmt: Stmt
    queue: Queue
    accesses: tuple[Access, ...]
    later: int = 0
    """At least this many groups have entered its queue since."""
    releases: tuple[RingOp, ...] = ()
    issued: Expr | None = None
    """For a group from an earlier iteration or a finished loop: the condition that there was one."""

    @property
    def is_gemm(self) -> bool:
        return isinstance(self.stmt, PlannedGemm)


def place_waits(kernel: Kernel, context: Context) -> Kernel:
    return dataclasses.replace(kernel, body=_Waits(context, []).run(kernel.body, until=lambda _: True))


def _joined(*states: list[_Group]) -> list[_Group]:
    """What may be pending where paths meet."""
    groups: dict[Stmt, _Group] = {}
    for group in (group for state in states for group in state):
        if group.stmt not in groups or group.later < groups[group.stmt].later:
            groups[group.stmt] = group
    return list(groups.values())


class _Waits:
    def __init__(self, context: Context, pending: list[_Group]) -> None:
        self.context = context
        self.pending = list(pending)
        self.code: list[Stmt] = []

    def run(self, body: Body, until: Callable[[_Group], bool] = lambda _: False) -> Body:
        """The body with its waits. At its end, the groups that `until` picks are finished."""
        for stmt in body:
            self._statement(stmt)
        self._finish(until, body[-1] if body else None)
        return tuple(self.code)

    def _queue(self, stmt: Stmt) -> Queue | None:
        if isinstance(stmt, PlannedGemm):
            return stmt.plan.queue
        if isinstance(stmt, BulkCopy) and stmt.ring is None:
            return stmt.plan.queue
        return self.context.lane_engine if isinstance(stmt, Background) and stmt.ring is None else None

    def _effects(self, found: tuple[Access, ...]) -> Effects:
        reads = [self.context.storage(access.buffer) for access in found]
        writes = [self.context.storage(access.buffer) for access in found if access.mode is not Mode.READ]
        return Effects(frozenset(reads), frozenset(writes))

    def _finish(self, picks: Callable[[_Group], bool], at: Stmt | None) -> None:
        for queue in dict.fromkeys(group.queue for group in self.pending if picks(group)):
            allowed = min(group.later for group in self.pending if group.queue is queue and picks(group))
            done = [group for group in self.pending if group.queue is queue and group.later >= allowed]
            self.pending = [group for group in self.pending if group.queue is not queue or group.later < allowed]
            busy = {a.buffer for group in self.pending for a in group.accesses if a.buffer.space is Space.FRAGMENT}
            finished = tuple(access for group in done for access in group.accesses if access.buffer not in busy)
            self.code.append(Await(queue, allowed, finished, span=at.span if at else None))
            for group in done:
                self.code += group.releases if group.issued is None else loops.guarded(group.issued, group.releases)

    def _before(self, stmt: Stmt, ignoring: Callable[[_Group], frozenset[Buffer]] = lambda _: frozenset()) -> None:
        effects, leaves = self.context.effects(stmt), bool(exits((stmt,)))

        def conflicts(group: _Group) -> bool:
            own = self._effects(tuple(access for access in group.accesses if access.buffer not in ignoring(group)))
            return leaves or own.conflicts(effects)

        self._finish(conflicts, stmt)

    def _statement(self, stmt: Stmt) -> None:
        inside = [inner for body in walk.bodies(stmt) for inner in walk.statements(body)]
        if isinstance(stmt, RingOp):
            self._turn(stmt)
        elif queue := self._queue(stmt):
            self._issue(stmt, queue)
        elif isinstance(stmt, ThreadGroup):
            self.code.append(dataclasses.replace(stmt, body=_Waits(self.context, []).run(stmt.body, lambda _: True)))
        elif _only_refills(inside):
            self._before(stmt, lambda _: frozenset(b for s in inside if isinstance(s, RingOp) for b in s.ring.buffers))
            self.code.append(stmt)
        elif isinstance(stmt, If | For | While) and any(isinstance(s, RingOp) or self._queue(s) for s in inside):
            head = self.context.effects(walk.with_bodies(stmt, lambda _: ()))
            self._finish(lambda group: group.is_gemm or self._effects(group.accesses).conflicts(head), stmt)
            self._branch(stmt) if isinstance(stmt, If) else self._loop(stmt)
        else:
            self._before(stmt)
            self.code.append(stmt)

    def _entered(self, queue: Queue) -> None:
        self.pending = [dataclasses.replace(g, later=g.later + (g.queue is queue)) for g in self.pending]

    def _issue(self, stmt: Stmt, queue: Queue) -> None:
        def chained(group: _Group) -> frozenset[Buffer]:
            """GEMMs of one queue may accumulate into the same registers back to back."""
            same = isinstance(stmt, PlannedGemm) and isinstance(group.stmt, PlannedGemm) and group.stmt.c == stmt.c
            return frozenset([stmt.c.buffer] if isinstance(stmt, PlannedGemm) and same and group.queue is queue else [])

        self._before(stmt, chained)
        self.code.append(stmt)
        self._entered(queue)
        if isinstance(stmt, PlannedGemm):
            self._finish(lambda group: group.stmt is stmt, stmt)
        found = accesses([stmt]) if isinstance(stmt, Background) else declared(stmt)
        # Bulk copies are chosen only where nothing in the kernel can tell when they reach global memory.
        lasting = tuple(a for a in found if not (isinstance(stmt, BulkCopy) and a.buffer.space is Space.GLOBAL))
        lasting = tuple(Access(a.buffer.whole, a.mode) for a in lasting if a.buffer.space is not Space.LOCAL)
        self.pending = [*(group for group in self.pending if group.stmt is not stmt), _Group(stmt, queue, lasting)]

    def _turn(self, op: RingOp) -> None:
        ring = op.ring
        if op.turn is Turn.WAIT:
            # The producer can only deliver if every ring has a slot that is not held back.
            held = collections.Counter(release.ring for group in self.pending for release in group.releases)
            full: set[Ring] = {other for other, count in held.items() if count >= other.depth}
            self._finish(lambda group: any(release.ring in full for release in group.releases), op)
        elif op.turn is Turn.COMMIT and ring.signals is None and self.context.lane_engine:
            self._entered(self.context.lane_engine)
        elif op.turn is Turn.RELEASE and ring.signals is not None:
            readers = [group for group in self.pending if any(a.buffer in ring.buffers for a in group.accesses)]
            if readers and all(group.is_gemm and group.issued is None for group in readers):
                holder = readers[-1]
                self.pending[self.pending.index(holder)] = dataclasses.replace(holder, releases=(*holder.releases, op))
                return
            self._before(op)
        elif op.turn is Turn.RELEASE:
            self._before(op)
        self.code.append(op)

    def _branch(self, branch: If) -> None:
        arms = [_Waits(self.context, self.pending) for _ in range(2)]
        then, otherwise = (
            arm.run(body, lambda group: group.is_gemm) for arm, body in zip(arms, walk.bodies(branch), strict=True)
        )
        self.code.append(dataclasses.replace(branch, then=then, otherwise=otherwise))
        self.pending = _joined(*(arm.pending for arm in arms))

    def _loop(self, loop: For | While) -> None:
        self._before(loop)
        steady = isinstance(loop, For) and not loop.extent.reads_memory and not exits(loop.body)
        choices: list[Callable[[_Group], bool]] = [_holds_operand_registers, lambda group: group.is_gemm]
        for until in choices if steady else [lambda _: True]:
            first = _Waits(self.context, self.pending)
            body, left = first.run(loop.body, until), first.pending
            if not isinstance(loop, For) or all(group.stmt in {g.stmt for g in self.pending} for group in left):
                break
            carried = [dataclasses.replace(group, issued=loop.var > 0) for group in left]
            body = _Waits(self.context, _joined(carried, self.pending)).run(loop.body, until)
            queues = {group.queue for group in left if group.is_gemm}
            order = (
                s for s in walk.statements(body) if (s.queue if isinstance(s, Await) else self._queue(s)) in queues
            )
            opener = next(order, None)
            if opener is None or (opener in body and not isinstance(opener, Await) and _only_new(left)):
                left = [dataclasses.replace(group, issued=loop.extent > 0) for group in left]
                break
        placed: Body = (dataclasses.replace(loop, body=body),)
        if isinstance(loop, For) and loop.extent.low < 1 and any(group.is_gemm for group in left):
            # Paths that define an accumulator must not meet while one of them has a GEMM in flight on it.
            rest = _Waits(self.context, [dataclasses.replace(g, issued=None) if g.is_gemm else g for g in left])
            entered = dataclasses.replace(loop, extent=maximum(loop.extent, 1), body=body)
            placed = loops.guarded(loop.extent > 0, (entered, *rest.run((), lambda group: group.is_gemm)), loop.span)
            left = rest.pending
        self.code += placed
        self.pending = _joined(left, self.pending)


def _only_refills(statements: list[Stmt]) -> bool:
    """Whether they fill a slot that nothing uses, with copies that the ring itself awaits."""
    fills = [stmt.is_vacant for stmt in statements if isinstance(stmt, Background)]
    turns = {stmt.turn for stmt in statements if isinstance(stmt, RingOp)}
    return (
        bool(fills) and all(fills) and turns == {Turn.ACQUIRE} and not any(isinstance(s, BulkCopy) for s in statements)
    )


def _only_new(groups: list[_Group]) -> bool:
    """Whether the GEMMs among them were issued by the loop's own body, and not by a loop within it."""
    return all(group.issued is None for group in groups if group.is_gemm)


def _holds_operand_registers(group: _Group) -> bool:
    return isinstance(group.stmt, PlannedGemm) and group.stmt.a.buffer.space is Space.FRAGMENT
