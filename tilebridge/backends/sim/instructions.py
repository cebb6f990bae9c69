"""The simulator's side of `plugins.simulation`: operands, and the `Threads` through which a model acts."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from tilebridge.backends.sim import atomics
from tilebridge.backends.sim.accesses import Access, Kind
from tilebridge.backends.sim.batch import Batch
from tilebridge.backends.sim.clusters import Visits
from tilebridge.backends.sim.expressions import Plan
from tilebridge.backends.sim.frames import Frame
from tilebridge.backends.sim.memory import Memory, piece_type
from tilebridge.backends.sim.ordering import Knowledge
from tilebridge.core.ir import Address, AtomicOp, Buffer, Descriptor, Issue, Run, Scope, Space, walk
from tilebridge.core.ir.ops import Array
from tilebridge.plugins.simulation import IllegalInstruction, Location, Pieces, Queue, State, TensorView

R = TypeVar("R")
S = TypeVar("S", bound=State)


class Call:
    """Evaluates an instruction's operands, and calls one of its model's functions with them."""

    def __init__(self, stmt: Issue) -> None:
        self._stmt = stmt
        dynamic = (operand for operand in stmt.operands if not isinstance(operand, Descriptor))
        self._plan = Plan(*(operand.offset if isinstance(operand, Run) else operand for operand in dynamic))
        named = (node.buffer for node in walk.nodes(walk.expressions(stmt)) if isinstance(node, Address))
        self._addressed = [buffer for buffer in named if buffer.space is Space.SHARED]

    def __call__(self, function: Callable[..., R], batch: Batch, frame: Frame) -> R:
        values = iter(self._plan(batch, frame))
        operands: list[Array | Location | TensorView] = []
        for operand in self._stmt.operands:
            if isinstance(operand, Descriptor):
                operands.append(batch.launch.view(operand))
            elif isinstance(operand, Run):
                address = frame.each(batch.address(operand.buffer, next(values)))
                operands.append(Location(operand.buffer, address, operand.count))
            else:
                operands.append(frame.each(next(values)))
        return function(Threads(batch, frame.threads, self._addressed), self._stmt.instruction, *operands)


@dataclass
class _Signals:
    """For a block and a signal's column: what it has taken in, and what it has published."""

    taken: dict[tuple[int, int], Knowledge] = field(default_factory=dict)
    published: dict[tuple[int, int], Knowledge] = field(default_factory=dict)

    def finish(self) -> None:
        """A signal may be left with anything."""


class _Signal:
    def __init__(self, batch: Batch, threads: Array, block: int, key: Hashable) -> None:
        self._ordering, self._threads = batch.ordering, threads
        self._signals = batch.state(_Signals)
        self._key = block, int(batch.ordering.column(key, block))

    def release(self, lanes: Array) -> None:
        taken, new = self._signals.taken.get(self._key), self._ordering.release(self._threads[lanes])
        self._signals.taken[self._key] = new if taken is None else Knowledge.join((taken, new))

    def publish(self) -> None:
        taken = self._signals.taken.get(self._key) or self._ordering.nothing()
        self._signals.published[self._key] = self._ordering.stamp(taken, self._key[1])

    def acquire(self, lanes: Array) -> None:
        if self._key in self._signals.published:
            self._ordering.acquire(self._threads[lanes], self._signals.published[self._key])


class Threads:
    def __init__(self, batch: Batch, threads: Array, addressed: Sequence[Buffer]) -> None:
        """`addressed` has the shared buffers whose addresses are among the operands."""
        self._batch = batch
        self._addressed = addressed
        self._threads = threads
        self.target, self.kernel, self.span = batch.target, batch.kernel, batch.span
        self.lanes = np.arange(len(threads))
        self.thread, self.block = batch.thread[threads], batch.block[threads]

    def describe(self, lanes: Array | int) -> str:
        return self._batch.describe(self._threads[lanes])

    def state(self, kind: Callable[[], S]) -> S:
        return self._batch.state(kind)

    def get(self, registers: Location, queue: Queue | None = None) -> Array:
        if queue is not None:
            return self._hold(registers, None, queue)
        buffer = registers.buffer
        return self._batch.registers(buffer).load(buffer, self._threads, _index(registers), registers.elements)

    def put(self, registers: Location, values: Array, queue: Queue | None = None) -> None:
        buffer = registers.buffer
        rows = np.ascontiguousarray(values).reshape(len(self._threads), -1).view(buffer.dtype.numpy)
        if queue is not None:
            self._hold(registers, rows, queue)
        else:
            self._batch.registers(buffer).store(buffer, self._threads, _index(registers), rows, registers.elements)

    def read(self, pieces: Pieces, queue: Queue | None = None) -> Array:
        if not len(pieces.lanes):
            return np.empty((0, pieces.size), np.uint8)
        kind = Kind(False, True, None, queue is not None, queue is not None and queue.bypasses)
        memory, access = self._access(kind, pieces)
        self._record(memory, access, queue, None, lambda chosen: None)
        self._visit(pieces, access)
        return memory.get(access.offsets, pieces.size).view(np.uint8).reshape(-1, pieces.size)

    def write(self, pieces: Pieces, data: Array, queue: Queue | None = None) -> None:
        if not len(pieces.lanes):
            return
        kind = Kind(True, False, None, queue is not None, queue is not None and queue.bypasses)
        memory, access = self._access(kind, pieces)
        new = _as_pieces(data, pieces.size)
        self._record(memory, access, queue, new, lambda chosen: memory.set(access.offsets[chosen], new[chosen]))
        self._visit(pieces, access)

    def update(self, op: AtomicOp, pieces: Pieces, values: Array, queue: Queue) -> None:
        if not len(pieces.lanes):
            return
        assert pieces.buffer is not None
        dtype = pieces.buffer.dtype
        memory, access = self._access(Kind(True, True, Scope.DEVICE, True, queue.bypasses), pieces)
        operands = _as_pieces(values, pieces.size).view(dtype.numpy)

        def land(chosen: Array) -> None:
            order = chosen[np.argsort(access.offsets[chosen], kind="stable")]
            atomics.apply(memory, op, dtype, access.offsets[order], operands[order])

        self._record(memory, access, queue, None, land)

    def commit(self, queue: Queue) -> None:
        self._batch.queues.commit(queue, self._threads)

    def wait(self, queue: Queue, pending: int) -> None:
        self._batch.queues.wait(queue, self._threads, pending)
        if queue.team > 1:
            self._batch.ordering.learn(self._threads, self._team_columns(queue, self._threads))

    def hand_over(self, queue: Queue, lanes: Array, through: Hashable) -> None:
        column = self._batch.ordering.column(through, self.block[lanes[0]])
        self._batch.queues.hand_over(queue, self._threads[lanes], int(column))

    def peer(self, lane: int, rank: int) -> int:
        size = self.kernel.cluster
        if not 0 <= rank < size:
            raise IllegalInstruction(f"{self.describe(lane)} names block {rank} of a cluster of {size}", self.span)
        return int(self.block[lane]) // size * size + rank

    def signal(self, lane: int, key: Hashable, block: int | None = None) -> _Signal:
        return _Signal(self._batch, self._threads, int(self.block[lane]) if block is None else block, key)

    def fetch(self, pieces: Pieces, through: Hashable) -> Array:
        if not len(pieces.lanes):
            return np.empty((0, pieces.size), np.uint8)
        memory, access = self._access(Kind(False, True, None, True, True), pieces, through)
        if memory.shadow is not None:
            memory.shadow.record(self._batch, access)
        self._visit(pieces, access)
        return memory.get(access.offsets, pieces.size).view(np.uint8).reshape(-1, pieces.size)

    def send(self, pieces: Pieces, data: Array, through: Hashable, then: Callable[[], None]) -> None:
        memory, access = self._access(Kind(True, False, None, True, True), pieces, through)
        new = _as_pieces(data, pieces.size)
        if memory.shadow is not None:
            memory.shadow.record(self._batch, access, memory.get(access.offsets, pieces.size), new)
        self._visit(pieces, access)

        def arrive() -> None:
            memory.set(access.offsets, new)
            then()

        self._batch.arrivals.setdefault(int(self.block[pieces.lanes[0]]), []).append(arrive)

    def fence_memory(self) -> None:
        self._batch.ordering.fence(self._threads)

    def fence_registers(self) -> None:
        self._batch.registers_fenced[self._threads] = self._batch.launch.clock.tick()

    def _hold(self, registers: Location, rows: Array | None, queue: Queue) -> Array:
        buffer, index = registers.buffer, _index(registers)
        contents, free = self._batch.registers(buffer).hold(buffer, self._threads, index, registers.elements, rows)
        self._batch.queues.add(queue, self._threads, free)
        return contents

    def _team_columns(self, queue: Queue, threads: Array) -> Array:
        teams = range(-(-self._batch.kernel.threads // queue.team))
        ranks = np.arange(self.kernel.cluster)
        columns = np.array([self._batch.ordering.column((queue, team), ranks) for team in teams])
        return np.asarray(columns[self._batch.thread[threads] // queue.team, self._batch.block[threads] % len(ranks)])

    def _visit(self, pieces: Pieces, access: Access) -> None:
        shared = access.buffer is None or access.buffer.space is Space.SHARED
        if pieces.block is not None and shared and self._batch.settings.checks:
            self._batch.state(Visits).note(self._batch, pieces.block, access)

    def _buffer_of(self, pieces: Pieces) -> Buffer | None:
        """Bare addresses belong to the operand's buffer, and not to whichever had the same bytes before."""
        for buffer in self._addressed if pieces.buffer is None else ():
            window = self._batch.window(buffer)
            if window.start <= pieces.addresses[0] < window.end:
                return buffer
        return pieces.buffer

    def _access(self, kind: Kind, pieces: Pieces, through: Hashable = None) -> tuple[Memory, Access]:
        ordering, threads = self._batch.ordering, self._threads[pieces.lanes]
        buffer, block = self._buffer_of(pieces), pieces.block
        memory, access = self._batch.access(kind, buffer, threads, pieces.addresses, pieces.size, block)
        if through is not None:
            columns = ordering.column(through, self.block[pieces.lanes] if block is None else block)
            access.agents = ordering.signal_agents(threads, columns)
        return memory, access

    def _record(
        self, memory: Memory, access: Access, queue: Queue | None, new: Array | None, land: Callable[[Array], None]
    ) -> None:
        """Checks an access, and calls `land` with the numbers of its pieces when they take effect."""
        batch, shadow = self._batch, memory.shadow
        access.pending = queue is not None
        if queue is not None and queue.team > 1:
            access.agents = batch.ordering.signal_agents(access.threads, self._team_columns(queue, access.threads))
        ends = [land]
        if shadow is not None:
            entry = shadow.record(batch, access, None if new is None else memory.get(access.offsets, access.size), new)
            ends.append(functools.partial(shadow.complete, batch, access.kind, entry))
        if queue is None:
            land(np.arange(len(access.threads)))
            return

        def complete(chosen: Array) -> None:
            for end in ends:
                end(chosen)

        shared = access.buffer is None or access.buffer.space is Space.SHARED
        self._batch.queues.add(queue, access.threads, complete, shared and access.kind.reads, access.agents)


def _index(registers: Location) -> Array:
    address = registers.address
    return (address if address.min() != address.max() else address[0]) // registers.buffer.dtype.bytes


def _as_pieces(data: Array, size: int) -> Array:
    return np.ascontiguousarray(data).reshape(-1).view(piece_type(size))
