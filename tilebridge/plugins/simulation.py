"""What a backend gives the simulator: a `Model` of each of its instructions, and the faults that a model may raise.

A model runs once for all the threads that execute its statement together, which may belong to many blocks. Arrays have
a row for each of these threads, in order of block and thread, and a *lane* here is such a row's number.

A model says what the instruction does and leaves the checks of memory to the simulator: it touches registers and memory
only through `Threads`, which looks for races, stray addresses and uses before a wait.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

from tilebridge.core.errors import Span, TileError
from tilebridge.core.ir import AtomicOp, Buffer, ThreadKernel
from tilebridge.core.ir.ops import Array
from tilebridge.core.target import Target


class SimulationError(TileError):
    """A fault in a running kernel. `others` are further source lines that take part in it, each with a caption."""

    def __init__(
        self, message: str, span: Span | None = None, hint: str = "", others: Sequence[tuple[str, Span | None]] = ()
    ) -> None:
        super().__init__(message, span, hint)
        self.others = tuple(others)

    def __str__(self) -> str:
        parts = [self.message, self.span.excerpt() if self.span else ""]
        for caption, span in self.others:
            parts += [caption, span.excerpt() if span else ""]
        return "\n".join(filter(None, (*parts, self.hint)))


class DataRace(SimulationError):
    """Two threads access one address, at least one writes, and nothing orders them."""


class UseBeforeWait(SimulationError):
    """Memory or registers are used while an asynchronous operation may still be working on them."""


class MissingFence(SimulationError):
    """An asynchronous unit is handed data without the fence that makes it visible there."""


class UninitializedRead(SimulationError):
    """Shared memory is read before anything has written it."""


class OutOfBounds(SimulationError):
    """An access leaves its buffer."""


class MisalignedAccess(SimulationError):
    """An address is no multiple of what the access needs."""


class DivergentBarrier(SimulationError):
    """Threads that must execute a barrier or a collective instruction together do not."""


class AbsentLane(SimulationError):
    """A shuffle reads from a lane that takes no part in it."""


class Deadlock(SimulationError):
    """Every thread that is left waits for something that cannot happen."""


class WrongByteCount(SimulationError):
    """A barrier expects another number of bytes than the copies deliver."""


class IllegalInstruction(SimulationError):
    """An instruction's operands break a limit of the hardware."""


class StepLimit(SimulationError):
    """A loop runs for longer than the simulator was told to allow."""


class AssertionFailed(SimulationError):
    """An assertion in the kernel does not hold."""


class Location(NamedTuple):
    """A `Run` operand: for each lane, the byte address of its first element.

    Registers count from their buffer's start, and shared memory from the block's. A global address is misaligned
    where the tensor's is.
    """

    buffer: Buffer
    address: Array
    elements: int


class TensorView(NamedTuple):
    """A `Descriptor` operand, with its expressions evaluated. `address` is that of the buffer's first element."""

    buffer: Buffer
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    swizzle: int


class Pieces(NamedTuple):
    """Accesses of `size` bytes each, a power of two to which they must be aligned. `lanes` says who makes each.

    They must lie within `buffer`. None stands for the whole of the block's shared memory.
    """

    buffer: Buffer | None
    lanes: Array
    addresses: Array
    size: int
    block: int | None = None
    """A `Threads.peer` of all the lanes. The shared memory, and the signal that they go through, are then its."""


@dataclass(frozen=True)
class Queue:
    """Asynchronous accesses that a thread gathers into groups, which complete in order when it waits for them.

    `team` consecutive threads issue and wait as one. With `bypasses`, the accesses take another path to memory than
    ordinary ones do, and see ordinary writes only after `Threads.fence_memory`.
    """

    name: str
    team: int = 1
    bypasses: bool = False


class Signal(Protocol):
    """Carries order from some threads of one block to others, as a barrier object in memory does."""

    def release(self, lanes: Array) -> None:
        """Takes in all that these lanes have done or seen."""

    def publish(self) -> None:
        """Makes all that was taken in so far, and every write sent through this signal, available to `acquire`."""

    def acquire(self, lanes: Array) -> None:
        """Orders what these lanes do next after all that is published."""


class State(Protocol):
    """What a backend's models remember between instructions, for a set of blocks that run together."""

    def finish(self) -> None:
        """Called when the blocks have ended. May raise a fault."""


S = TypeVar("S", bound=State)


class Threads(Protocol):
    """The threads that execute an instruction, and everything that its model may do."""

    @property
    def target(self) -> Target: ...

    @property
    def kernel(self) -> ThreadKernel: ...

    @property
    def span(self) -> Span | None: ...

    @property
    def lanes(self) -> Array:
        """0, 1, 2 and so on: one for each thread."""

    @property
    def thread(self) -> Array:
        """Each lane's number within its block."""

    @property
    def block(self) -> Array:
        """For each lane, a number that only the threads of its block have."""

    def describe(self, lanes: Array | int) -> str:
        """The block and threads, for a message."""

    def state(self, kind: Callable[[], S]) -> S:
        """The one object of this kind, made on first use."""

    def get(self, registers: Location, queue: Queue | None = None) -> Array:
        """The registers' values, a row for each lane. With a `queue`, no thread may change them before its wait."""

    def put(self, registers: Location, values: Array, queue: Queue | None = None) -> None:
        """Sets the registers to the bytes of each row. With a `queue`, only that queue may use them before its wait."""

    def read(self, pieces: Pieces, queue: Queue | None = None) -> Array:
        """A row of bytes for each piece. With a `queue`, the memory must stay as it is until the wait."""

    def write(self, pieces: Pieces, data: Array, queue: Queue | None = None) -> None:
        """Writes the bytes of each row of `data`. With a `queue`, they arrive at the wait."""

    def update(self, op: AtomicOp, pieces: Pieces, values: Array, queue: Queue) -> None:
        """Combines one element with each piece at the wait: atomically, relaxed, and at device scope."""

    def commit(self, queue: Queue) -> None:
        """Closes each thread's current group, even an empty one."""

    def wait(self, queue: Queue, pending: int) -> None:
        """Completes each thread's closed groups, but for the latest `pending`."""

    def hand_over(self, queue: Queue, lanes: Array, through: Hashable) -> None:
        """Lets the unfinished accesses of lanes of one block report to its signal `through`, as well as to waits."""

    def peer(self, lane: int, rank: int) -> int:
        """The block of that rank in the lane's cluster, numbered as in `block`."""

    def signal(self, lane: int, key: Hashable, block: int | None = None) -> Signal:
        """The signal that `key` names, in the lane's block or a peer. Its methods take lanes of this `Threads`."""

    def fetch(self, pieces: Pieces, through: Hashable) -> Array:
        """Like `read`, for a unit that bypasses ordinary accesses and reports to the signal named `through`."""

    def send(self, pieces: Pieces, data: Array, through: Hashable, then: Callable[[], None]) -> None:
        """Like `write`, for such a unit. The bytes arrive when no thread can go on without; `then` is called next."""

    def fence_memory(self) -> None:
        """Makes the shared-memory writes that each thread has made or seen visible to the units that bypass."""

    def fence_registers(self) -> None:
        """Lets queues use the registers that each thread has accessed so far."""


@dataclass(frozen=True)
class Model:
    """One instruction's behaviour. Each function takes the `Threads`, the instruction, and then its operands.

    An `Expr` operand arrives as an array with a value for each lane, a `Run` as a `Location`, and a `Descriptor` as a
    `TensorView`.
    """

    run: Callable[..., None]
    together: int = 1
    """How many consecutive threads must execute it at once. `run` and `ready` get whole, aligned groups of these."""
    ready: Callable[..., Array] | None = None
    """For an instruction that blocks: which lanes may `run` now. Must change nothing."""
    stuck: Callable[..., SimulationError] | None = None
    """For an instruction that blocks: the fault to raise for lanes that will never be ready."""
    meets: bool = False
    """Whether it first waits until all living threads of the cluster are at such an instruction, and orders them."""
    holds_registers: bool = False
    """Whether it gives its register operands to a queue."""
