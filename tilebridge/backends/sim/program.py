"""A kernel as a list of steps with jumps between them, so that threads can stand at different places.

Only statements that may wait or jump become steps of their own. The stretches between them run as one step each.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from tilebridge.backends.sim import collectives
from tilebridge.backends.sim.atomics import ACQUIRING
from tilebridge.backends.sim.batch import Batch
from tilebridge.backends.sim.expressions import Plan
from tilebridge.backends.sim.frames import Frame
from tilebridge.backends.sim.statements import Action, Context, sequence
from tilebridge.core.errors import Span
from tilebridge.core.ir import (
    FALSE,
    ZERO,
    Atomic,
    Barrier,
    Body,
    Break,
    Buffer,
    Continue,
    Expr,
    For,
    If,
    Issue,
    Let,
    Return,
    Run,
    Shuffle,
    Space,
    Stmt,
    ThreadGroup,
    ThreadKernel,
    Var,
    WaveBarrier,
    While,
    walk,
)


@dataclass(eq=False)
class Step:
    """Does nothing by itself. The threads that reach a step with `joins` wait a while for others to catch up."""

    span: Span | None = None
    uses: set[Var] = field(default_factory=set)
    binds: set[Var] = field(default_factory=set)
    joins: bool = False
    live: set[Var] = field(default_factory=set)
    """The variables that may be read from here on."""
    position: int = 0


@dataclass(eq=False, kw_only=True)
class Act(Step):
    action: Action


@dataclass(eq=False, kw_only=True)
class Block(Step):
    gate: collectives.Gate


@dataclass(eq=False, kw_only=True)
class Branch(Step):
    """Lanes that meet the condition go on, and the others jump."""

    condition: Plan
    target: Step


@dataclass(eq=False, kw_only=True)
class Repeat(Step):
    """The jump back of a `While`. A loop that `polls` memory may be waiting for another thread."""

    target: Step
    trips: Var
    polls: bool


class End(Step):
    pass


def _excuse(batch: Batch, frame: Frame) -> None:
    batch.returned[frame.threads] = True


class Program:
    def __init__(self, kernel: ThreadKernel, context: Context) -> None:
        self._context = context
        self._thread = kernel.thread
        self.steps: list[Step] = []
        self._end = End(joins=True)
        self._grouped: set[Stmt] = set()
        given = {kernel.thread, kernel.wave, *kernel.blocks, *(v for v in kernel.arguments if isinstance(v, Var))}
        self._body(tuple(self._normalise(kernel.body, given, kernel.span, False)), None)
        self.steps.append(self._end)
        for position, step in enumerate(self.steps):
            step.position = position
        self._find_live_variables()

        every = list(walk.statements(kernel.body))
        issues = [stmt for stmt in every if isinstance(stmt, Issue)]
        self.has_instructions = bool(issues)
        self.held: set[Buffer] = {
            operand.buffer.storage
            for stmt in issues
            for operand in stmt.operands
            if isinstance(operand, Run) and context.model(stmt).holds_registers
        }
        """The buffers whose registers a queue may hold."""
        loops = list(walk.statements(stmt for stmt in every if isinstance(stmt, While)))
        self.spins_plainly = not any(isinstance(s, Issue) or (isinstance(s, Barrier) and not s.waits) for s in loops)
        """Whether all that a `While` can change is in memory, registers and variables."""
        places = sorted((start, start + buffer.size * buffer.dtype.bytes) for buffer, start in kernel.shared.items())
        self.reuses_shared = any(after[0] < before[1] for before, after in itertools.pairwise(places))
        atomics = [stmt for stmt in every if isinstance(stmt, Atomic)]
        self.acquires = any(stmt.order in ACQUIRING for stmt in atomics) and any(stmt.results for stmt in atomics)
        """Whether atomics can order anything. A kernel that reads no atomic's result cannot know what it follows."""

    def _normalise(self, body: Body, visible: set[Var], span: Span | None, grouped: bool) -> Iterator[Stmt]:
        """Gives every statement a span, makes a `ThreadGroup` an `If`, and restores variables that a body hides."""
        visible = set(visible)
        for stmt in body:
            stmt = stmt if stmt.span else dataclasses.replace(stmt, span=span)
            if walk.bodies(stmt):
                yield from self._normalise_compound(stmt, visible, grouped)
                continue
            if grouped:
                self._grouped.add(stmt)
            visible.update(walk.bound(stmt))
            yield stmt

    def _normalise_compound(self, stmt: Stmt, visible: set[Var], grouped: bool) -> Iterator[Stmt]:
        if isinstance(stmt, ThreadGroup):
            inside = (self._thread >= stmt.first) & (self._thread < stmt.first + stmt.count)
            stmt, grouped = If(inside, stmt.body, span=stmt.span), True
        hidden = walk.bound_within([stmt]) & visible
        saved = {var: Var.like(var.name, var) for var in hidden}
        restore = [Let(var, copy) for var, copy in saved.items()]
        own = set(walk.bound(stmt))
        scope, span = visible | own, stmt.span
        again = [let for let in restore if let.var not in own]
        stmt = walk.with_bodies(stmt, lambda body: (*again, *self._normalise(body, scope, span, grouped)))
        yield from (Let(copy, var) for var, copy in saved.items())
        yield walk.Substitution(saved).operands(stmt)
        yield from restore

    def _is_step(self, stmt: Stmt) -> bool:
        if isinstance(stmt, Issue):
            model = self._context.model(stmt)
            return model.together > 1 or model.ready is not None or model.meets
        if isinstance(stmt, While | Break | Continue | Return | Barrier | WaveBarrier | Shuffle):
            return True
        return any(self._is_step(inner) for body in walk.bodies(stmt) for inner in body)

    def _body(self, body: Body, loop: tuple[Step, Step] | None) -> None:
        """`loop` has the targets of `Continue` and `Break`."""
        for is_step, stretch in itertools.groupby(body, self._is_step):
            if not is_step:
                self._act(*stretch)
                continue
            for stmt in stretch:
                self._step(stmt, loop)

    def _act(self, *body: Stmt) -> None:
        uses: set[Var] = set()
        for stmt in reversed(body):
            inner = walk.bound_within([stmt])
            uses = uses - inner | walk.used([stmt])
        binds = {var for stmt in body for var in walk.bound(stmt)}
        self.steps.append(Act(body[0].span, uses, binds, action=sequence(body, self._context)))

    def _branch(self, condition: Expr, target: Step, span: Span | None) -> None:
        self.steps.append(Branch(span, set(condition.free), condition=Plan(condition), target=target))

    def _step(self, stmt: Stmt, loop: tuple[Step, Step] | None) -> None:
        if isinstance(stmt, If):
            otherwise, after = Step(), Step(joins=True)
            self._branch(stmt.condition, otherwise, stmt.span)
            self._body(stmt.then, loop)
            self._branch(FALSE, after, stmt.span)
            self.steps.append(otherwise)
            self._body(stmt.otherwise, loop)
            self.steps.append(after)
        elif isinstance(stmt, For | While):
            self._loop(stmt)
        elif isinstance(stmt, Return):
            self.steps.append(Act(stmt.span, action=_excuse))
            self._branch(FALSE, self._end, stmt.span)
        elif isinstance(stmt, Break | Continue):
            assert loop is not None
            self._branch(FALSE, loop[isinstance(stmt, Break)], stmt.span)
        else:
            for gate in collectives.gates(stmt, self._context, stmt in self._grouped):
                self.steps.append(Block(stmt.span, walk.used([stmt]), gate=gate))
            self.steps[-1].binds.update(walk.bound(stmt))

    def _loop(self, stmt: For | While) -> None:
        head, latch, after = Step(joins=True), Step(joins=True), Step(joins=True)
        trips, extent = Var("trips"), Var("extent")
        start = [Let(extent, stmt.extent, span=stmt.span)] if isinstance(stmt, For) else []
        self._act(*start, Let(trips, ZERO))
        self.steps.append(head)
        self._branch(trips < extent if isinstance(stmt, For) else stmt.condition, after, stmt.span)
        self._body((Let(stmt.var, trips), *stmt.body) if isinstance(stmt, For) else stmt.body, (latch, after))
        self.steps.append(latch)
        self._act(Let(trips, trips + 1))
        if isinstance(stmt, For):
            self._branch(FALSE, head, stmt.span)
        else:
            polls = any(buffer.space is not Space.LOCAL for buffer in walk.buffers([stmt]))
            self.steps.append(Repeat(stmt.span, {trips}, target=head, trips=trips, polls=polls))
        self.steps.append(after)

    def _successors(self, step: Step) -> Iterable[Step]:
        yield from self.steps[step.position + 1 : step.position + 2]
        if isinstance(step, Branch | Repeat):
            yield step.target

    def _find_live_variables(self) -> None:
        changed = True
        while changed:
            changed = False
            for step in reversed(self.steps):
                live = step.uses.union(*(successor.live - step.binds for successor in self._successors(step)))
                changed |= live != step.live
                step.live = live
