"""Lowers what passes between roles that run side by side: their barriers, and the copies that report to those.

An arrival publishes all that its role has done, so work in the background is awaited first. The exceptions are the
copies that the user let lag: the arrival then counts their bytes, or is held back by the engine until they land.
"""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tilebridge.core import ir, loops
from tilebridge.core.addressing import in_bounds, vector_width
from tilebridge.core.copy_engines import BulkQueue
from tilebridge.core.effects import Access, Mode, declared, own_accesses
from tilebridge.core.ir import Space, walk
from tilebridge.core.ir.scheduled import BulkCopy
from tilebridge.core.ir.signals import Arrive, SignalledCopy, ThreadCopy, Wait
from tilebridge.core.passes.context import Context
from tilebridge.core.passes.divergence import Divergence
from tilebridge.core.passes.lower_tiles import located
from tilebridge.core.passes.roles.merge import at_once
from tilebridge.core.passes.roles.split import WHOLE_BLOCK, arrival_of


@dataclass(frozen=True, eq=False)
class Handover(ir.Stmt):
    """Stands for other roles' accesses to these buffers."""

    buffers: tuple[ir.Buffer, ...]


@declared.register
def _handed_over(stmt: Handover) -> list[Access]:
    return [Access(buffer.whole, Mode.WRITE) for buffer in stmt.buffers]


@dataclass(frozen=True, eq=False)
class _Expect(Arrive):
    """An arrival after which the phase also waits for so many bytes."""

    size: int


class _Unawaited(BulkQueue):
    """The user's own waits finish these loads."""

    def __init__(self, signal: ir.Run) -> None:
        self._signal = signal

    def start(self, copy: BulkCopy, context: Context) -> ir.Body:
        return loops.guarded(context.thread.equals(0), copy.plan.issue(copy, self._signal, context))

    def wait(self, pending: int, registers: Sequence[ir.Buffer]) -> ir.Body:
        return ()


def _is_meeting(stmt: ir.Stmt) -> bool:
    """Whether it is a barrier that other roles may take part in."""
    return isinstance(stmt, ir.Barrier) and stmt.name is not None


class Handovers:
    """The steps for one role, in order. Each is a pass."""

    def __init__(self, others: ir.Body, block: int, context: Context) -> None:
        """The block has so many threads."""
        self._block = block
        assert context.bulk_engine is not None
        self._engine = context.bulk_engine
        self._others = context.effects(*others)
        self.lagging: set[ir.Buffer] = set()
        """What its threads fill in the background."""

    def mark(self, kernel: ir.Kernel, context: Context) -> ir.Kernel:
        """Makes the other roles' accesses known to the passes, and decides which threads' copies may lag."""
        own, others = context.effects(*kernel.body), self._others
        memory = [each.storage for each in walk.buffers(kernel.body) if each.space in (Space.SHARED, Space.GLOBAL)]
        pairs = ((each, context.storage(each)) for each in dict.fromkeys(memory))
        common = tuple(b for b, s in pairs if s in others.writes or (s in own.writes and s in others.reads))
        rest = (stmt for stmt in walk.statements(kernel.body) if not isinstance(stmt, ThreadCopy))
        used = {access.buffer for stmt in rest for access in own_accesses(stmt)}
        # An arrival covers only its own thread's copies.
        all_arrive = not any(isinstance(stmt, Arrive) for stmt in Divergence(kernel, context).divergent)

        filled = dict.fromkeys(common)

        def change(stmt: ir.Stmt) -> ir.Body | None:
            if isinstance(stmt, ir.Copy) and stmt.dest.buffer.space is Space.SHARED:
                filled[stmt.dest.buffer] = None
            if isinstance(stmt, ThreadCopy):
                changes = context.storage(stmt.source.buffer) in own.writes | others.writes
                return at_once(stmt) if changes or stmt.dest.buffer in used or not all_arrive else None
            if isinstance(stmt, ir.Barrier) and stmt.name == WHOLE_BLOCK:
                # Until `lower` it counts as the role's own, which it includes, so that no other is placed beside it.
                return Handover(tuple(filled), span=stmt.span), dataclasses.replace(stmt, count=context.threads)
            publishes = isinstance(stmt, Arrive) or _is_meeting(stmt)
            return (Handover(common, span=stmt.span), stmt) if publishes else None

        return dataclasses.replace(kernel, body=(Handover(common), *walk.transform(kernel.body, change)))

    def choose_lagging_copies(self, kernel: ir.Kernel, context: Context) -> ir.Kernel:
        """Needs the layouts of shared memory."""
        written = context.effects(*kernel.body).writes

        def visit(body: ir.Body) -> Iterator[ir.Stmt]:
            expected = Counter[ir.Stmt | None]()
            for stmt in body:
                if isinstance(stmt, SignalledCopy):
                    copy = self._signalled(stmt, context.storage(stmt.source.buffer) in written, context)
                    size = math.prod(stmt.dest.extents) * stmt.dest.buffer.dtype.bytes
                    expected[arrival_of(stmt, body)] += size * isinstance(copy, BulkCopy)
                    yield copy
                elif isinstance(stmt, ThreadCopy):
                    yield from self._of_thread(stmt, context) or at_once(stmt)
                elif isinstance(stmt, Arrive) and expected[stmt]:
                    yield _Expect(stmt.phases, stmt.index, expected[stmt], span=stmt.span)
                else:
                    yield walk.with_bodies(stmt, visit)

        return dataclasses.replace(kernel, body=tuple(visit(kernel.body)))

    def _signalled(self, copy: SignalledCopy, source_changes: bool, context: Context) -> ir.Stmt:
        (plain,) = at_once(copy)
        plan = self._engine.plan(copy, context)
        if source_changes or isinstance(plan, str):
            return plain
        context.note(copy.span, f"{plan.summary}, which reports to {copy.phases.memory.name}")
        queue = _Unawaited(ir.Run(context.flat(copy.phases.memory), copy.index))
        plan = dataclasses.replace(plan, queue=queue)
        return BulkCopy(copy.source, copy.dest, copy.bulk, copy.eviction, plan=plan, span=copy.span)

    def _of_thread(self, copy: ThreadCopy, context: Context) -> ir.Body:
        engine, count = context.lane_engine, copy.dest.extents[-1]
        size, lane = count * copy.dest.buffer.dtype.bytes, ir.Var.below("lane", count)
        if engine is None or size not in engine.sizes:
            return ()
        runs, mask = [], copy.mask
        for region in (copy.dest, copy.source):
            buffer, indices = region.buffer, (*region.origin[:-1], region.origin[-1] + lane)
            inside = in_bounds(buffer, indices)
            if vector_width(buffer, context.offset(buffer, indices), lane, context) < count or lane in inside.free:
                return ()
            runs.append(ir.Run(context.flat(buffer), context.offset(buffer, region.origin), count))
            mask &= inside
        self.lagging.add(copy.dest.buffer)
        context.note(copy.span, f"{engine.name}, which the next arrival reports")
        return located([engine.copy(runs[0], runs[1], mask)], copy)

    def unmark(self, kernel: ir.Kernel, context: Context) -> ir.Kernel:
        """Threads that all arrive each speak for themselves. Where only some do, the role must meet first."""
        divergent = Divergence(kernel, context).divergent
        body = walk.transform(kernel.body, lambda s: () if isinstance(s, Handover) and s not in divergent else None)
        return dataclasses.replace(kernel, body=body)

    def _landed(self, context: Context) -> ir.Body:
        engine = context.lane_engine
        return (*engine.commit(), *engine.wait(0, ()), *self._engine.fence) if engine and self.lagging else ()

    def lower(self, kernel: ir.Kernel, context: Context, own: ir.Barrier) -> ir.Kernel:
        """`own` stands for a barrier of all the role's threads."""
        signals, lanes = self._engine.signals, context.lane_engine

        def change(stmt: ir.Stmt) -> ir.Body | None:
            if isinstance(stmt, ir.Barrier):
                meeting = ir.Barrier(WHOLE_BLOCK, self._block) if stmt.name == WHOLE_BLOCK else stmt
                return located((*self._landed(context), meeting) if _is_meeting(stmt) else (own,), stmt)
            if not isinstance(stmt, Arrive | Wait):
                return () if isinstance(stmt, Handover) else None
            signal = ir.Run(context.flat(stmt.phases.memory), stmt.index)
            if isinstance(stmt, Wait):
                return located(signals.wait(signal, stmt.parity), stmt)
            arrive = signals.arrive(signal)
            if isinstance(stmt, _Expect):
                arrive = (ir.If(context.thread.equals(0), signals.arrive(signal, stmt.size), arrive),)
            return located((*(lanes.signal(signal) if lanes and self.lagging else ()), *arrive), stmt)

        return dataclasses.replace(kernel, body=walk.transform(kernel.body, change))
