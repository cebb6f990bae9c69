"""Staggers a loop of two dependent GEMMs, so that the arithmetic between them runs under the matrix units.

The last GEMM, and whatever touches its accumulator, form a second stage that runs one iteration late: behind the next
iteration's first GEMM, and in front of the arithmetic on that GEMM's result. Statements change places only where their
effects do not conflict, so no value needs a second copy.

    for n:  s = q @ k[n];  p = f(s);  o = g(o) + p @ v[n]
    for n:  s = q @ k[n];  o = g(o) + p @ v[n - 1];  p = f(s)        (with the first and last steps peeled)
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from tilebridge.core import loops, occupancy
from tilebridge.core.ir import ZERO, Atomic, Barrier, Body, Expr, For, Kernel, Let, Print, Stmt, Var, WaveBarrier, walk
from tilebridge.core.ir.scheduled import BlockLoop, BulkCopy, PlannedGemm, Ring, RingOp, Turn
from tilebridge.core.matrix_units import is_background_gemm
from tilebridge.core.passes.context import Context
from tilebridge.core.passes.divergence import exits
from tilebridge.core.passes.streams import takes_one_slot_each


def overlap_gemms(kernel: Kernel, context: Context) -> Kernel:
    if context.workers_barrier is None:
        return kernel
    late_rings: dict[Var, set[Ring]] = {}

    def change(loop: Stmt) -> Body | None:
        if (
            not isinstance(loop, For)
            or isinstance(loop, BlockLoop)
            or len(list(filter(is_background_gemm, loop.body))) < 2
        ):
            return None
        stages = _Stages(loop, context)
        if not stages.has_work_between():
            return None
        needed = occupancy.registers_needed((loop,), context)
        crowded = needed > occupancy.share_registers(1, needed, context).worker
        obstacle = stages.obstacle() or ("the accumulators would not fit in registers" if crowded else None)
        context.note(loop.span, f"GEMMs not overlapped: {obstacle}" if obstacle else _OVERLAPPED)
        if obstacle:
            return None
        late_rings[loop.var] = {s.ring for s in stages.late if isinstance(s, RingOp) and s.turn is Turn.WAIT}
        return stages.staggered()

    def follow(loop: Stmt) -> Body | None:
        return _loading_late(loop, late_rings[loop.var]) if isinstance(loop, For) and late_rings.get(loop.var) else None

    workers = walk.transform(kernel.body[:-1], change)
    return dataclasses.replace(kernel, body=(*workers, *walk.transform(kernel.body[-1:], follow)))


_OVERLAPPED = "overlapped: the last GEMM runs an iteration late, under the arithmetic on the first one's result"


class _Stages:
    def __init__(self, loop: For, context: Context) -> None:
        self.loop = loop
        self.effects = context.effects
        gemms = [stmt for stmt in loop.body if isinstance(stmt, PlannedGemm) and is_background_gemm(stmt)]
        self.first, self.last = gemms[0], gemms[-1]
        late = [stmt for stmt in loop.body if self.effects(stmt).touches(self.last.c.buffer)]
        work = [stmt for stmt in loop.body if stmt not in late and not isinstance(stmt, RingOp)]
        turns = [s for s in loop.body if isinstance(s, RingOp) and not self.effects(s).conflicts(self.effects(*work))]
        self.late: list[Stmt] = []
        early: list[Stmt] = []
        for stmt in loop.body:
            follows = stmt in late or stmt in turns or self.effects(stmt).conflicts(self.effects(*self.late))
            (self.late if follows else early).append(stmt)
        self.early = early
        issued = [n for n, stmt in enumerate(early) if is_background_gemm(stmt) and stmt.c == self.first.c]  # type: ignore[attr-defined]
        self.head, self.rest = (early[: issued[-1] + 1], early[issued[-1] + 1 :]) if issued else ([], early)

    def has_work_between(self) -> bool:
        between = self.effects(*(stmt for stmt in self.rest if not isinstance(stmt, RingOp)))
        return bool(self.head) and between.touches(self.first.c.buffer) and between.conflicts(self.effects(self.last))

    def obstacle(self) -> str | None:
        late, early = self.effects(*self.late), self.effects(*self.early)
        if self.effects(*self.head).conflicts(late) or any(isinstance(v, Var) for v in early.writes & late.reads):
            return "the last GEMM needs data that the first one's next iteration replaces"
        if any(isinstance(stmt, RingOp) and stmt.ring.depth < 2 for stmt in walk.statements(self.loop.body)):
            return "a ring has only one slot"
        if not takes_one_slot_each(self.loop.body):
            return "a buffer is loaded more than once in an iteration, or under a condition"
        if exits(self.loop.body) or self.loop.extent.reads_memory:
            return "the number of iterations is not known at the start"
        if any(isinstance(s, Barrier | WaveBarrier | Atomic | Print) for s in walk.statements(self.loop.body)):
            return "the loop synchronises or has effects whose order shows"
        return None

    def _sunk(self) -> list[Stmt]:
        """The rest of the first stage, with all that must wait for the last GEMM moved to the end."""
        blocked = self.effects(self.last)
        sooner: list[Stmt] = []
        later: list[Stmt] = []
        for stmt in self.rest:
            waits = self.effects(stmt).conflicts(blocked)
            (later if waits else sooner).append(stmt)
            blocked = blocked | self.effects(stmt) if waits else blocked
        return sooner + later

    def staggered(self) -> Body:
        return _staggered(self.loop, self.early, self.head, self.late, self._sunk())


def _staggered(
    loop: For, early: Sequence[Stmt], head: Sequence[Stmt], late: Sequence[Stmt], rest: Sequence[Stmt]
) -> Body:
    """Runs `late` one iteration behind `early`, between the two parts of that: `head` and `rest`."""

    def at(iteration: Expr, body: Sequence[Stmt]) -> Body:
        return walk.Substitution({loop.var: iteration}).body(body)

    step, final = Var.below(loop.var.name, loop.extent - 1), Var.like(loop.var.name, loop.var)
    steady = (*at(step + 1, head), *at(step, late), *at(step + 1, rest))
    middle = dataclasses.replace(loop, var=step, extent=loop.extent - 1, body=steady)
    body = (*at(ZERO, early), middle, Let(final, loop.extent - 1, span=loop.span), *at(final, late))
    return loops.guarded(loop.extent > 0, body, loop.span)


def _loading_late(loop: For, late: set[Ring]) -> Body:
    """The producer's loop in the same order. Otherwise its wait for a late slot would hold up the early loads."""

    def part(is_late: bool) -> Body:
        def wanted(stmt: Stmt) -> list[Stmt] | None:
            return [stmt] * ((stmt.ring in late) == is_late) if isinstance(stmt, RingOp | BulkCopy) else None

        return loops.sliced(loop.body, wanted)

    return _staggered(loop, part(False), part(False), part(True), ())
