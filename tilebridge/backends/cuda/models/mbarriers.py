"""PTX ISA, "mbarrier". A phase completes when every arrival is in and the expected bytes have been delivered."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from tilebridge.backends.cuda.instructions import (
    ClusterSync,
    MbarrierArrive,
    MbarrierArriveIn,
    MbarrierExpect,
    MbarrierInit,
    MbarrierWait,
)
from tilebridge.backends.cuda.models.rules import require
from tilebridge.core.errors import Span
from tilebridge.core.ir import Instruction, Space
from tilebridge.core.ir.ops import Array
from tilebridge.plugins.simulation import (
    Deadlock,
    IllegalInstruction,
    Location,
    Model,
    Pieces,
    Signal,
    SimulationError,
    Threads,
    UninitializedRead,
    WrongByteCount,
)

_SIZE = 8
_LARGEST_COUNT = (1 << 20) - 1


@dataclass
class _Mbarrier:
    name: str
    count: int
    pending: int
    phase: int = 0
    expected: int = 0
    issued: int = 0
    """The bytes of the copies that count towards this phase, whether they have arrived or not."""
    delivered: int = 0
    expecter: Span | None = None
    copier: Span | None = None

    def advance(self, signal: Signal) -> None:
        if self.pending == 0 and self.issued > self.expected:
            raise self.mismatch()
        if self.pending == 0 and self.delivered == self.expected:
            self.phase += 1
            self.pending, self.expected, self.issued, self.delivered = self.count, 0, 0, 0
            signal.publish()

    def mismatch(self) -> WrongByteCount:
        message = f"{self.name} expects {self.expected} bytes in phase {self.phase}, and copies deliver {self.issued}"
        hint = "A box counts in full, also where it overhangs its tensor."
        return WrongByteCount(message, self.expecter or self.copier, hint, [("The last copy:", self.copier)])


class _Mbarriers(dict[tuple[int, int], _Mbarrier]):
    """By block and address."""

    def finish(self) -> None:
        for barrier in self.values():
            if barrier.issued != barrier.expected:
                raise barrier.mismatch()


def _groups(threads: Threads, at: Location) -> Iterator[tuple[tuple[int, int], Array]]:
    """Each block and address, with the lanes that name it."""
    keys = threads.block << 32 | at.address
    order = np.argsort(keys, kind="stable")
    for lanes in np.split(order, np.flatnonzero(np.diff(keys[order])) + 1):
        yield (int(threads.block[lanes[0]]), int(at.address[lanes[0]])), lanes


def _find(threads: Threads, at: Location, lane: int, block: int | None = None) -> _Mbarrier:
    barrier = threads.state(_Mbarriers).get(
        (int(threads.block[lane]) if block is None else block, int(at.address[lane]))
    )
    if barrier is None:
        message = f"the mbarrier at shared address {at.address[lane]} is used by {threads.describe(lane)}"
        raise UninitializedRead(f"{message} before it is initialised", threads.span)
    return barrier


def _cells(threads: Threads, at: Location) -> Pieces:
    return Pieces(at.buffer, threads.lanes, at.address, _SIZE)


def _init(threads: Threads, _: MbarrierInit, at: Location, count: Array) -> None:
    require(threads, at.buffer.space is Space.SHARED, "an mbarrier must be in shared memory")
    require(threads, (count >= 1) & (count <= _LARGEST_COUNT), f"an mbarrier counts 1 to {_LARGEST_COUNT} arrivals")
    threads.write(_cells(threads, at), count.astype(np.uint64))
    for key, lanes in _groups(threads, at):
        name = f"the mbarrier of {at.buffer.name} at shared address {key[1]}, set up by {threads.describe(lanes)},"
        threads.state(_Mbarriers)[key] = _Mbarrier(name, int(count[lanes[0]]), int(count[lanes[0]]))


def _arrive(threads: Threads, _: Instruction, at: Location, expected: Array | None = None) -> None:
    for lanes, address in users(threads, at):
        barrier = _find(threads, at, lanes[0])
        if expected is not None:
            barrier.expected += int(expected[lanes].sum())
            barrier.expecter = threads.span
            require(threads, 0 <= barrier.expected <= _LARGEST_COUNT, f"at most {_LARGEST_COUNT} bytes can be expected")
        _count(threads, lanes, barrier, threads.signal(lanes[0], address))


def _arrive_in(threads: Threads, _: MbarrierArriveIn, at: Location, rank: Array) -> None:
    for (_block, address), group in _groups(threads, at):
        for chosen in np.unique(rank[group]).tolist():
            lanes = group[rank[group] == chosen]
            block = threads.peer(lanes[0], chosen)
            threads.read(Pieces(at.buffer, lanes, at.address[lanes], _SIZE, block))
            _count(threads, lanes, _find(threads, at, lanes[0], block), threads.signal(lanes[0], address, block))


def _count(threads: Threads, lanes: Array, barrier: _Mbarrier, signal: Signal) -> None:
    if len(lanes) > barrier.pending:
        message = f"{barrier.name} has {barrier.pending} arrivals left in this phase"
        raise IllegalInstruction(f"{message}, and gets {len(lanes)} from {threads.describe(lanes)}", threads.span)
    signal.release(lanes)
    barrier.pending -= len(lanes)
    barrier.advance(signal)


def users(threads: Threads, at: Location) -> Iterator[tuple[Array, int]]:
    """The lanes that name each mbarrier, with its signal."""
    threads.read(_cells(threads, at))
    for (_block, address), lanes in _groups(threads, at):
        _find(threads, at, lanes[0])
        yield lanes, address


def start_copy(threads: Threads, at: Location, lane: int, size: int, block: int | None = None) -> Callable[[], None]:
    """Notes a copy that reports to the mbarrier, and gives the function to call when its bytes have arrived."""
    address = int(at.address[lane])
    threads.fetch(Pieces(at.buffer, np.array([lane]), np.array([address]), _SIZE, block), address)
    barrier, signal = _find(threads, at, lane, block), threads.signal(lane, address, block)
    barrier.issued += size
    barrier.copier = threads.span
    barrier.advance(signal)

    def deliver() -> None:
        barrier.delivered += size
        barrier.advance(signal)

    return deliver


def _has_passed(threads: Threads, _: MbarrierWait, at: Location, parity: Array) -> Array:
    phases = np.empty(len(parity), np.int64)
    for _key, lanes in _groups(threads, at):
        phases[lanes] = _find(threads, at, lanes[0]).phase
    require(threads, (parity == 0) | (parity == 1), "a parity must be 0 or 1")
    return np.not_equal(phases & 1, parity)  # type: ignore[no-any-return]


def _wait(threads: Threads, _: MbarrierWait, at: Location, parity: Array) -> None:
    for lanes, address in users(threads, at):
        threads.signal(lanes[0], address).acquire(lanes)


def _stuck(threads: Threads, _: MbarrierWait, at: Location, parity: Array) -> SimulationError:
    waits = [(_find(threads, at, lanes[0]), lanes) for _key, lanes in _groups(threads, at)]
    for barrier, _lanes in waits:
        if barrier.issued != barrier.expected:
            return barrier.mismatch()
    barrier, lanes = waits[0]
    missing = f"{barrier.pending} of its {barrier.count} arrivals in phase {barrier.phase}"
    return Deadlock(f"deadlock: {barrier.name} holds {threads.describe(lanes)}, and lacks {missing}", threads.span)


MODELS: dict[type[Instruction], Model] = {
    MbarrierInit: Model(_init),
    MbarrierArrive: Model(_arrive),
    MbarrierArriveIn: Model(_arrive_in),
    ClusterSync: Model(lambda threads, _: None, meets=True),
    MbarrierExpect: Model(_arrive),
    MbarrierWait: Model(_wait, ready=_has_passed, stuck=_stuck),
}
