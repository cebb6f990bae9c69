"""Places the barriers and fences that make a block's statements take effect in order.

It carries the accesses made since the last barrier through the kernel, and puts one in front of each statement that
could meet another thread's. A branch that only some threads take is cut in two around the barrier. In a loop whose
threads run different numbers of iterations there is no place for one, and no order between the threads to keep.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

from tilebridge.core import loops
from tilebridge.core.effects import Mode, own_accesses
from tilebridge.core.errors import UnsupportedError
from tilebridge.core.hazards import PER_THREAD, Agent, Touch, collide, may_conflict, narrowed, touches
from tilebridge.core.ir import (
    ZERO,
    Atomic,
    Barrier,
    Body,
    Buffer,
    Continue,
    Expr,
    For,
    If,
    Kernel,
    Let,
    Shuffle,
    Space,
    Stmt,
    Store,
    ThreadGroup,
    Var,
    WaveBarrier,
    While,
    walk,
)
from tilebridge.core.ir.scheduled import Await, Background, BlockLoop, BulkCopy, PlannedGemm, RingOp, Spread, Turn
from tilebridge.core.passes.context import Context
from tilebridge.core.passes.divergence import Divergence, exits

_MOST_COMPARED = 48
"""Past this many accesses to one buffer a barrier is cheaper than comparing each with all the others."""
_MOST_KEPT = 128
"""Past this many accesses with no barrier between them, only their buffers are remembered."""


@dataclasses.dataclass(frozen=True, eq=False)
class _Fenced(Barrier):
    """A barrier, with the buffers whose fences go in front of it."""

    fences: frozenset[Buffer] = frozenset()


class _Placed(_Fenced):
    """A barrier of this pass, which all threads must reach."""


@dataclasses.dataclass(frozen=True)
class _State:
    touches: tuple[Touch, ...] = ()
    spinning: bool = False
    """A thread may hold a lock that another waits for, so the threads must not wait for each other."""
    paired: bool = False
    """Some threads have entered a role with barriers of its own, and may wait there for those of the next role."""

    def __or__(self, other: _State) -> _State:
        joined = tuple(dict.fromkeys(self.touches + other.touches))
        return _State(joined, self.spinning or other.spinning, self.paired or other.paired)

    def renamed(self, values: dict[Var, Expr]) -> _State:
        return _State(tuple(touch.renamed(values) for touch in self.touches), self.spinning, self.paired)


def place_barriers(kernel: Kernel, context: Context) -> Kernel:
    divergence = Divergence(kernel, context)
    context.varying = divergence.varying
    placer = _Placer(kernel, divergence, context)
    body, _ = placer.body(kernel.body, _State(), Agent(PER_THREAD, (context.thread,)))
    return dataclasses.replace(kernel, body=walk.transform(body, placer.finish))


def _anything(body: Iterable[Stmt]) -> dict[Var, Expr]:
    """New variables for all that the statements bind."""
    return {var: Var.like(var.name, var) for stmt in walk.statements(body) for var in walk.bound(stmt)}


@walk.remembered
def _is_in_registers(stmt: Stmt) -> bool:
    """Whether it only computes, so that it neither needs a barrier nor changes the need for one."""
    plain = isinstance(stmt, Let | Store | Shuffle | If | For | Spread)
    private = plain and all(access.buffer.space in (Space.LOCAL, Space.FRAGMENT) for access in own_accesses(stmt))
    return private and all(_is_in_registers(inner) for body in walk.bodies(stmt) for inner in body)


class _Placer:
    def __init__(self, kernel: Kernel, divergence: Divergence, context: Context) -> None:
        self.context = context
        self.divergence = divergence
        self.written = context.effects(*kernel.body).writes
        stores = (stmt for stmt in walk.statements(kernel.body) if isinstance(stmt, Store | Atomic))
        self.modified = {stmt.buffer for stmt in stores}
        self.settled: set[Stmt] = set()
        """The loops whose iterations are already in order. The second round of an outer loop meets them again."""
        self.in_need: set[Stmt] = set()
        """The loops that hold barriers whatever comes before. Trying again would double the work at each depth."""
        self.fences: dict[Buffer, Body] = {}
        for stmt in walk.statements(kernel.body):
            if isinstance(stmt, PlannedGemm) and stmt.plan.fence:
                self.fences.update((region.buffer.storage, stmt.plan.fence) for region in (stmt.a, stmt.b))
            elif isinstance(stmt, BulkCopy) and not stmt.ring and context.bulk_engine:
                self.fences[stmt.source.buffer.storage] = context.bulk_engine.fence

    def finish(self, stmt: Stmt) -> Body | None:
        if not isinstance(stmt, Barrier):
            return None
        fences = dict.fromkeys(self.fences[buffer] for buffer in stmt.fences) if isinstance(stmt, _Fenced) else {}
        plain = Barrier(stmt.name, stmt.count, stmt.waits) if stmt.count else self.context.workers_barrier or Barrier()
        return tuple(dataclasses.replace(s, span=stmt.span) for s in (*(s for f in fences for s in f), plain))

    def _touches(self, stmt: Stmt, agent: Agent) -> _State:
        found = touches(stmt, agent, self.context)
        return _State(tuple(t for t in found if self.context.storage(t.buffer) in self.written or t.orders))

    def _barrier(self, state: _State, at: Stmt) -> _Placed:
        dirty = {touch.buffer.storage for touch in state.touches if touch.mode is not Mode.READ}
        fences = frozenset(dirty.intersection(self.fences)) | (at.fences if isinstance(at, _Fenced) else frozenset())
        return _Placed(fences=fences, span=at.span)

    def _meets(self, state: _State, new: _State) -> bool:
        context = self.context
        for later in new.touches:
            rivals = [touch for touch in state.touches if self._is_rival(touch, later, state.spinning)]
            if any(touch.orders or later.orders for touch in rivals if self._is_handover(touch, later)):
                return True
            rivals = [touch for touch in rivals if may_conflict(touch, later, context)]
            if (len(rivals) > _MOST_COMPARED and later.agent.points) or any(collide(t, later) for t in rivals):
                return True
        return False

    def _is_rival(self, earlier: Touch, later: Touch, spinning: bool) -> bool:
        """Whether it is this pass's job to order the two."""
        if earlier.by_tile or later.by_tile:
            return True
        reused = later.buffer.space is Space.SHARED and earlier.buffer.storage is not later.buffer.storage
        ours = self.context.options.automatic_barriers or later.buffer in self.context.own_buffers or reused
        return ours and not spinning

    @staticmethod
    def _is_handover(earlier: Touch, later: Touch) -> bool:
        """Whether an ordering atomic of one would have to speak for other threads' accesses in the other."""
        return earlier.buffer.space is later.buffer.space is Space.GLOBAL and earlier.agent.key != later.agent.key

    def body(self, body: Body, state: _State, agent: Agent) -> tuple[Body, _State]:
        code: list[Stmt] = []
        for stmt in (part for whole in body for part in self._reading_first(whole, agent)):
            placed, state = self._statement(stmt, state, agent)
            code += placed
            if len(state.touches) > _MOST_KEPT:
                state = dataclasses.replace(state, touches=tuple({t.coarsened(): None for t in state.touches}))
        return tuple(code), state

    def _reading_first(self, stmt: Stmt, agent: Agent) -> Body:
        """Cuts a store in two if it overwrites what other threads read in the same statement."""
        if isinstance(stmt, Store) and stmt.buffer in self.context.effects(stmt).reads:
            *reads, write = self._touches(stmt, agent).touches or [None]
            common = not any(map(self.divergence.varies, stmt.indices))
            shifted = tuple(read for read in reads if read and write and (common or read.indices != write.indices))
            if write and stmt.buffer.space is write.buffer.space and self._meets(_State(shifted), _State((write,))):
                value = Var("value", stmt.value.dtype)
                self.context.varying.add(value)
                return Let(value, stmt.value, span=stmt.span), dataclasses.replace(stmt, value=value)
        return (stmt,)

    def _statement(self, stmt: Stmt, state: _State, agent: Agent) -> tuple[Body, _State]:
        if isinstance(stmt, Barrier):
            whole = stmt.waits and stmt.count in (None, self.context.threads)
            if isinstance(stmt, _Placed):
                return (self._barrier(state, stmt),), _State()
            fenced = _Fenced(stmt.name, stmt.count, stmt.waits, self._barrier(state, stmt).fences, span=stmt.span)
            return (fenced,), _State() if whole else state
        if isinstance(stmt, ThreadGroup):
            inner = self.body(stmt.body, state, agent)[0] if stmt.first < self.context.threads else stmt.body
            return (dataclasses.replace(stmt, body=inner),), state
        if isinstance(stmt, RingOp):
            return self._turn(stmt, state, agent)
        if isinstance(stmt, Await):
            return (stmt,), state | self._touches(stmt, agent)
        if _is_in_registers(stmt):
            return (stmt,), state
        uniform = isinstance(stmt, If | For | While) and not self._splits(stmt)
        new = self._touches(walk.with_bodies(stmt, lambda _: ()) if uniform else stmt, agent)
        is_role = not uniform and any(isinstance(inner, Barrier) and inner.count for inner in walk.statements([stmt]))
        is_vacant = isinstance(stmt, Background) and stmt.is_vacant
        waits = not (is_role and state.paired) and not is_vacant and self._meets(state, new)
        before: Body = (self._barrier(state, stmt),) if waits else ()
        state = _State() if before else state
        if is_role:
            placed: Body = (stmt,)
            state |= new | _State(paired=True)
        elif isinstance(stmt, If):
            placed, state = self._branch(stmt, state | self._touches(If(stmt.condition, ()), agent), agent)
        elif isinstance(stmt, For | While) and uniform:
            placed, state = self._behind_one(stmt, state | new, agent) or self._loop(stmt, state | new, agent)
        else:
            placed, state = (stmt,), self._unordered(stmt, state, new, agent)
        return (*before, *placed), state

    def _splits(self, stmt: If | For | While) -> bool:
        leaving = [] if isinstance(stmt, If) else exits(stmt.body)
        differs = any(map(self.divergence.varies, walk.expressions(stmt)))
        return differs or not self.divergence.divergent.isdisjoint(leaving)

    def _unordered(self, stmt: Stmt, state: _State, new: _State, agent: Agent) -> _State:
        """The state behind a statement that can hold no barrier."""
        if isinstance(stmt, Background):
            # Its writes count from the wait. Threads that could not copy in the background are done by then too.
            return state | _State(tuple(touch for touch in new.touches if touch.mode is Mode.READ))
        if not isinstance(stmt, For | While):
            return state | new
        spins = agent.key is PER_THREAD and isinstance(stmt, While)
        spins = spins and any(isinstance(inner, Atomic) and inner.results for inner in walk.statements(stmt.body))
        if not (spins or state.spinning):
            self._check_private(stmt, agent)
        return state | new | _State(spinning=spins)

    def _check_private(self, loop: For | While, agent: Agent) -> None:
        """Refuses a diverging loop in which a thread reads what another has just written to shared memory."""
        written = _State()
        for stmt in loop.body:
            if any(isinstance(inner, Barrier | WaveBarrier) for inner in walk.statements([stmt])):
                return
            found = [touch for touch in self._touches(stmt, agent).touches if touch.buffer.space is Space.SHARED]
            for read in (touch for touch in found if touch.mode is Mode.READ):
                others = _State(tuple(touch for touch in written.touches if touch.indices != read.indices))
                if self._meets(others, _State((read,))):
                    raise UnsupportedError(
                        f"this reads {read.buffer.name} after other threads may have written it, "
                        "in a loop that not all threads run alike, so no barrier can go between the two",
                        stmt.span,
                        "Give the loop the same number of iterations on every thread, and put the condition inside it.",
                    )
            written |= _State(tuple(touch for touch in found if touch.mode is Mode.WRITE))

    def _turn(self, op: RingOp, state: _State, agent: Agent) -> tuple[Body, _State]:
        if op.ring.signals is None:
            return (op,), state | self._touches(op, agent) if op.turn is Turn.WAIT else state
        engine = self.context.bulk_engine
        refills_written = op.turn is Turn.RELEASE and not self.modified.isdisjoint(op.ring.buffers)
        return (*(engine.fence if engine and refills_written else ()), op), state

    def _behind_one(self, loop: For | While, state: _State, agent: Agent) -> tuple[Body, _State] | None:
        """A loop that must wait only for what came before it gets one barrier in front, and none in each iteration."""
        waits = (Barrier, RingOp, Await, Background, While)
        if not state.touches or any(isinstance(stmt, waits) for stmt in walk.statements([loop])):
            return None
        if loop in self.in_need or not self._meets(state, self._touches(loop, agent)):
            return None
        placed, after = self._loop(loop, _State(), agent)
        if any(isinstance(stmt, Barrier) for stmt in walk.statements(placed)):
            self.in_need.add(loop)
            return None
        return (self._barrier(state, loop), *placed), after

    def _loop(self, loop: For | While, state: _State, agent: Agent) -> tuple[Body, _State]:
        """A second round, over the first one's barriers, starts from what an earlier iteration may have left."""
        head = self._touches(walk.with_bodies(loop, lambda _: ()), agent) if isinstance(loop, While) else _State()
        body, end = self.body(loop.body, state, agent)
        if exits(loop.body):
            end |= self._touches(loop, agent)
        anything = _anything([dataclasses.replace(loop, body=body)])
        earlier = dict(anything)
        if isinstance(loop, For):
            earlier[loop.var] = loop.var - Var("back", low=1, high=loop.var.high)
        carried = end.renamed(earlier)
        if isinstance(loop, BlockLoop):
            carried = _State(tuple(touch for touch in carried.touches if touch.buffer.space is Space.SHARED))
        if carried.touches and loop not in self.settled and not (isinstance(loop, For) and loop.extent.high <= 1):
            body, _ = self.body(body, state | carried, agent)
        if self._meets(carried, head):
            body = _before_continuing(body, self._barrier(carried, loop))
        runs = isinstance(loop, For) and loop.extent.low > 0 and not exits(loop.body)
        self.settled.add(placed := dataclasses.replace(loop, body=body))
        return (placed,), end.renamed(anything) | (_State() if runs else state | head)

    def _branch(self, branch: If, state: _State, agent: Agent) -> tuple[Body, _State]:
        then, after_then = self.body(branch.then, state, narrowed(agent, branch.condition, self.context.thread))
        otherwise, after_else = self.body(branch.otherwise, state, agent)
        placed = dataclasses.replace(branch, then=then, otherwise=otherwise)
        after = (after_then | after_else).renamed(_anything([placed]))
        if not (self._splits(branch) and any(isinstance(stmt, _Placed) for stmt in walk.statements([placed]))):
            return (placed,), after
        taken = Var("taken", branch.condition.dtype)
        self.context.varying.add(taken)
        cut = (*self._predicated(then, taken), *self._predicated(otherwise, ~taken))
        return (Let(taken, branch.condition, span=branch.span), *cut), after

    def _is_constant(self, value: Expr) -> bool:
        """Whether any thread may compute it at any time."""
        read = [load.buffer for load in walk.loads([value])]
        fixed = all(b.space is Space.GLOBAL and self.context.storage(b) not in self.written for b in read)
        return fixed and not self.divergence.varies(value)

    def _predicated(self, body: Body, condition: Expr) -> Body:
        """Runs the body under a condition, but its barriers on all threads. Values cross them in registers."""
        code: list[Stmt] = []
        run: list[Stmt] = []
        saved: dict[Var, Expr] = {}
        for original in body:
            (stmt,) = walk.Substitution(saved).body([original]) if saved else (original,)
            inner = list(walk.statements([stmt]))
            if isinstance(stmt, Let) and self._is_constant(stmt.value):
                code.append(stmt)
            elif not any(isinstance(nested, _Placed) for nested in inner):
                run.append(stmt)
                for var in () if walk.bodies(stmt) else walk.bound(stmt):
                    register = Buffer.dense(var.name, var.dtype, Space.LOCAL, [1])
                    run.append(Store(register, (ZERO,), var, span=stmt.span))
                    saved[var] = register[0]
                    self.context.varying.add(register)
            elif any(map(self.divergence.varies, walk.expressions(stmt))):
                raise UnsupportedError(
                    "this needs a barrier inside, but only some threads can tell how often it runs",
                    stmt.span,
                    "Compute its bounds before the condition that depends on the thread.",
                )
            else:
                code += (
                    *loops.guarded(condition, run, run[0].span if run else None),
                    walk.with_bodies(stmt, lambda nested: self._predicated(nested, condition)),
                )
                run = []
        return (*code, *loops.guarded(condition, run, run[0].span if run else None))


def _before_continuing(body: Body, barrier: Barrier) -> Body:
    """Puts a barrier on every path back to a loop's head."""
    own = set(exits(body))
    return (*walk.transform(body, lambda s: (barrier, s) if isinstance(s, Continue) and s in own else None), barrier)
