"""The state of the blocks that run together, and their accesses to memory.

A thread's number in the batch is its block's position there times the block's size, plus its own.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from tilebridge.backends.sim.accesses import READ, WRITE, Access, Kind
from tilebridge.backends.sim.frames import run_starts
from tilebridge.backends.sim.memory import Memory, Window, piece_type
from tilebridge.backends.sim.ordering import Ordering
from tilebridge.backends.sim.queues import Queues
from tilebridge.backends.sim.registers import Registers
from tilebridge.backends.sim.shadow import Shadow
from tilebridge.core.errors import InternalError, Span
from tilebridge.core.ir import Buffer, Space
from tilebridge.core.ir.ops import Array
from tilebridge.plugins.simulation import MisalignedAccess, OutOfBounds, State

if TYPE_CHECKING:
    from tilebridge.backends.sim.launch import Launch
    from tilebridge.backends.sim.program import Program

S = TypeVar("S", bound=State)

_SIGNALS = 192
_SHARED_ALIGNMENT = 1024


def is_widened(buffer: Buffer) -> bool:
    """An atomic on such a view stands for one on a narrower element, and leaves the rest of its word as it is."""
    return buffer.dtype.bits > buffer.storage.dtype.bits


class Batch:
    def __init__(self, launch: Launch, program: Program, first_block: int, blocks: int) -> None:
        self.launch = launch
        self.kernel, self.target, self.settings = launch.kernel, launch.target, launch.settings
        self.first_block, self.blocks = first_block, blocks
        self.span: Span | None = None
        """The source of the statement that is running."""
        threads = self.kernel.threads
        self.block, self.thread = np.divmod(np.arange(blocks * threads), threads)
        self.wave = self.team(np.arange(blocks * threads), self.target.lanes)
        self.wave_starts = run_starts(self.wave).nonzero()[0]
        self.lane_bit = np.uint64(1) << (self.thread % self.target.lanes).astype(np.uint64)
        self.alive = np.ones(blocks * threads, bool)
        self.returned = np.zeros(blocks * threads, bool)
        """Whether a thread has left by `Return`. Only those are excused from barriers and shuffles."""
        self.at_barrier = np.zeros(blocks * threads, bool)
        self.at_cluster_barrier = np.zeros(blocks * threads, bool)
        self.wave_masks = np.zeros(blocks * threads, np.uint64)
        """For a thread at a wave barrier, its mask."""
        self.released = np.zeros(blocks * threads, bool)
        """Whether the barrier that a thread last reached has completed."""
        self.registers_fenced = np.zeros(blocks * threads, np.int32)
        self.queues = Queues(self)
        self.arrivals: dict[int, list[Callable[[], None]]] = {}
        """Each block's asynchronous writes that are under way."""
        signals = _SIGNALS * program.has_instructions
        self.ordering = Ordering(launch.clock, first_block, blocks, threads, signals, self.kernel.cluster)
        self.acquires = program.acquires and self.settings.checks
        self._held = program.held if self.settings.checks else set()
        self._registers: dict[Buffer, Registers] = {}
        self._windows: dict[Buffer | None, Window] = {}
        self._states: dict[object, Any] = {}
        self._pitch = -(-self.kernel.shared_bytes // _SHARED_ALIGNMENT) * _SHARED_ALIGNMENT
        size = blocks * self._pitch
        shadow = Shadow(size, shared=True, reused=program.reuses_shared) if self.settings.checks else None
        self._shared = Memory(np.full(size, 0xFF, np.uint8), shadow)

    def finish(self) -> None:
        for state in (*self._states.values(), self.queues):
            state.finish()

    def state(self, kind: Callable[[], S]) -> S:
        if kind not in self._states:
            self._states[kind] = kind()
        state: S = self._states[kind]
        return state

    def memories(self) -> list[Memory]:
        return [self._shared, *(window.memory for window in self.launch.windows.values())]

    def register_contents(self) -> list[bytes]:
        return [registers.contents() for registers in self._registers.values()]

    def team(self, threads: Array, size: int) -> Array:
        """For each thread, a number that it shares with its aligned group of `size` threads."""
        teams: Array = self.block[threads] * -(-self.kernel.threads // size) + self.thread[threads] // size
        return teams

    def registers(self, buffer: Buffer) -> Registers:
        storage = buffer.storage
        if storage not in self._registers:
            self._registers[storage] = Registers(self, storage, storage in self._held)
        return self._registers[storage]

    def window(self, buffer: Buffer | None) -> Window:
        """A shared one is that within a block. None stands for all of shared memory."""
        if buffer not in self._windows:
            self._windows[buffer] = self._find_window(buffer)
        return self._windows[buffer]

    def _find_window(self, buffer: Buffer | None) -> Window:
        if buffer is None:
            return Window(self._shared, 0, self.kernel.shared_bytes)
        places = self.launch.windows if buffer.space is Space.GLOBAL else self.kernel.shared
        known = buffer if buffer in places else buffer.storage
        if known not in places:
            raise InternalError(f"the {buffer.space.value} buffer {buffer.name} has no memory", self.span)
        if buffer.space is Space.GLOBAL:
            return self.launch.windows[known]
        start = self.kernel.shared[known]
        return Window(self._shared, start, min(start + known.size * known.dtype.bytes, self.kernel.shared_bytes))

    def address(self, buffer: Buffer, index: Array) -> Array:
        start = 0 if buffer.space is Space.LOCAL else self.window(buffer).start
        return np.asarray(index * buffer.dtype.bytes + start)

    def access(
        self, kind: Kind, buffer: Buffer | None, threads: Array, addresses: Array, size: int, block: int | None = None
    ) -> tuple[Memory, Access]:
        """Checks the addresses of an access, and counts it. Shared ones lie in `block`, or in each thread's own."""
        memory, start, end = self.window(buffer)
        if kind.scope and buffer is not None and is_widened(buffer):
            start, end = start // size * size, -(-end // size) * size
        shared = memory is self._shared
        offsets = addresses + (self.block[threads] if block is None else block) * self._pitch if shared else addresses
        access = Access(kind, buffer, threads, self.ordering.agent[threads], offsets, size, block)
        if addresses.min() < start or addresses.max() > end - size:
            piece = int(np.argmax((addresses < start) | (addresses > end - size)))
            extent = f"{(end - start) // buffer.dtype.bytes} elements" if buffer else f"{end} bytes"
            raise OutOfBounds(f"{self.subject(access, piece)} is out of bounds: there are {extent}", self.span)
        if np.bitwise_or.reduce(addresses) & size - 1:
            piece = int(np.argmax(addresses & size - 1))
            raise MisalignedAccess(f"{self.subject(access, piece)} is not aligned to its {size} bytes", self.span)
        if self.settings.profile is not None:
            self.settings.profile.count(self.span, kind, shared, self.wave[threads], addresses, size)
        return memory, access

    def load(self, buffer: Buffer, threads: Array, index: Array, count: int = 1) -> Array:
        """A row of `count` elements for each thread."""
        size = count * buffer.dtype.bytes
        memory, access = self.access(READ, buffer, threads, self.address(buffer, index), size)
        if memory.shadow is not None:
            memory.shadow.record(self, access)
        return memory.get(access.offsets, size).view(buffer.dtype.numpy).reshape(-1, count)

    def store(self, buffer: Buffer, threads: Array, index: Array, rows: Array) -> None:
        size = rows.shape[1] * rows.itemsize
        memory, access = self.access(WRITE, buffer, threads, self.address(buffer, index), size)
        data = np.ascontiguousarray(rows).reshape(-1).view(piece_type(size))
        if memory.shadow is not None:
            memory.shadow.record(self, access, memory.get(access.offsets, size), data)
        memory.set(access.offsets, data)

    def describe(self, threads: Array | int) -> str:
        """Those of the threads that are in the first one's block."""
        threads = np.unique(threads)
        block = self.block[threads[0]]
        own = self.thread[threads[self.block[threads] == block]]
        runs = np.split(own, np.flatnonzero(np.diff(own) != 1) + 1)
        names = [f"{run[0]}" if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs]
        listed = ", ".join(names[:4]) + ", ..." * (len(names) > 4)
        return f"thread{'s' * (len(own) > 1)} {listed} of {self.launch.describe_block(self.first_block + block)}"

    def subject(self, access: Access, piece: int) -> str:
        """One piece of an access, for a message."""
        thread, buffer, address = access.threads[piece], access.buffer, int(access.offsets[piece])
        shared = buffer is None or buffer.space is Space.SHARED
        owner = int(self.block[thread]) if access.block is None else access.block
        address -= owner * self._pitch * shared
        place = f"shared address {address}"
        if buffer is not None:
            offset = address - self.window(buffer).start
            place = f"{buffer.name}[{offset // buffer.dtype.bytes}] ({place if shared else f'byte {offset}'})"
        if shared and owner != self.block[thread]:
            place += f" in {self.launch.describe_block(self.first_block + owner)}"
        return f"the {access.kind} of {place} by {self.describe(thread)}"
