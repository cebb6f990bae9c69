"""What a backend supplies to move tiles faster than a loop of vector accesses. Each is only an optimisation."""

from __future__ import annotations

import abc
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

from tilebridge.core import loops
from tilebridge.core.effects import Access, Mode, declared
from tilebridge.core.ir import AtomicOp, Body, Buffer, Copy, Expr, Issue, Region, Run, Stmt, Var
from tilebridge.core.matrix_units import Queue

if TYPE_CHECKING:
    from tilebridge.core.ir.scheduled import BulkCopy
    from tilebridge.core.passes.context import Context


class Signals(abc.ABC):
    """Counting barriers in shared memory, each one uint64, whose phase flips when all arrivals and bytes are in."""

    @abc.abstractmethod
    def initialise(self, signal: Run, arrivals: int) -> Body: ...

    @abc.abstractmethod
    def arrive(self, signal: Run, expected_bytes: int = 0) -> Body: ...

    @abc.abstractmethod
    def wait(self, signal: Run, parity: Expr) -> Body:
        """Returns once the phase of this parity is over. On a new signal, that of parity 1 is."""


@dataclass(frozen=True, eq=False)
class Sending(Issue):
    """An instruction that writes to the run of global memory that is its last operand."""


@declared.register
def _sent(stmt: Sending) -> list[Access]:
    run = stmt.operands[-1]
    assert isinstance(run, Run)
    return [Access(Region(run.buffer, (run.offset,), (run.count,)), Mode.WRITE)]


class BulkQueue(Queue):
    """How the bulk copies that no producer makes are started and awaited."""

    signals: tuple[Buffer, ...] = ()
    """The shared buffers that it needs for the whole kernel."""

    def start(self, copy: BulkCopy, context: Context) -> Body:
        """What all threads run."""
        return loops.guarded(context.thread.equals(0), (*copy.plan.issue(copy, None, context), *self.commit()))


@dataclass(frozen=True, kw_only=True)
class BulkPlan(abc.ABC):
    summary: str
    """For `explain()`."""
    queue: BulkQueue
    """The engine's `stores`, unless a pass has chosen another."""
    prepare: Body = ()
    """Worth running once, on one thread, at the kernel's start."""

    @abc.abstractmethod
    def issue(self, copy: Copy, signal: Run | None, context: Context) -> Body:
        """What one thread runs to start the copy. A load counts its bytes on `signal`."""


class BulkEngine(abc.ABC):
    """Copies a whole box between global and shared memory on one thread's request."""

    signals: Signals
    stores: BulkQueue
    """Its wait frees the source of a store. The data is in global memory by the end of the kernel."""
    fence: Body
    """What threads that wrote shared memory must run before the barrier that hands it to the engine."""
    group_threads: int
    """The size of a group of threads that can be given a role of its own."""
    suits_roles: bool = True
    """Whether a pipeline should get a producer role, or else have one of its own threads start the copies."""

    @abc.abstractmethod
    def plan(self, copy: Copy, context: Context, combine: AtomicOp | None = None) -> BulkPlan | str:
        """A plan for a load, a store or, with `combine`, a reduction into memory; or the reason why there is none."""

    def share_registers(self, count: int, increase: bool) -> Body | None:
        """Changes the registers per thread of the calling group, where the target can."""
        return None


class LaneEngine(Queue):
    """Copies one vector for each thread from global to shared memory, in the background."""

    name: str
    sizes: tuple[int, ...]
    """In bytes."""

    @abc.abstractmethod
    def copy(self, dest: Run, source: Run, mask: Expr) -> Stmt:
        """Where `mask` is false, it writes zeros."""

    def signal(self, signal: Run) -> Body:
        """Keeps the signal's phase open until this thread's copies so far have landed. The thread arrives next."""
        return (*self.commit(), *self.wait(0, ()))


@dataclass(frozen=True)
class WaveAccess:
    """Every thread moves `registers`, element `element` of which lies at `offset` in a shared buffer.

    `offset` depends on the thread only through `thread`. Whole waves take part.
    """

    shared: Buffer
    offset: Expr
    registers: Buffer
    element: Var
    thread: Var
    store: bool


class WaveEngine(abc.ABC):
    """Moves between shared memory and registers for a whole wave at once, in patterns that vectors cannot."""

    name: str

    @abc.abstractmethod
    def move(self, access: WaveAccess) -> Body | None:
        """None if the access has no such pattern."""


CopyEngine: TypeAlias = BulkEngine | LaneEngine | WaveEngine
