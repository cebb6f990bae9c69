"""Happens-before: which accesses each thread is sure to come after.

Every access gets a time from one counter, and is made by an *agent*: a thread, or a signal that stands for an
asynchronous unit. Within a block, a thread's knowledge is a vector clock: for each agent, the latest time up to which
it has seen that agent's accesses. Threads synchronise in groups, so they share their clocks as rows of one pool. A
second plane of each clock says how far those accesses have also been fenced for the units that bypass ordinary ones.

The blocks of a cluster count as one block here, with a column for each thread and signal of each.

Order that travels through atomics may cross blocks. It is kept as a graph of `Message`s, and searched only when the
clocks do not settle a question.
"""

from __future__ import annotations

import functools
import heapq
import itertools
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from tilebridge.backends.sim.frames import run_starts
from tilebridge.core.errors import UnsupportedError
from tilebridge.core.ir.ops import Array

COLUMN_BITS = 12
"""An agent's number is its block's, shifted by this, plus its column in the block's clocks."""
COLUMN_MASK = (1 << COLUMN_BITS) - 1
SEEN, FENCED = 0, 1
_SEARCHES_KEPT = 64


class Clock:
    def __init__(self) -> None:
        self.now = 0

    def tick(self) -> int:
        self.now += 1
        return self.now


class Message:
    """What `agent` had done and seen at `time`, with all that `earlier` tell. Without a `clock` it only joins those."""

    __slots__ = ("agent", "clock", "earlier", "time")

    def __init__(self, time: int, earlier: tuple[Message, ...], agent: int = 0, clock: Array | None = None) -> None:
        self.time = time
        self.earlier = earlier
        self.agent = agent
        self.clock = clock

    @staticmethod
    def join(messages: Iterable[Message | None]) -> Message | None:
        distinct = tuple(filter(None, dict.fromkeys(messages)))
        if len(distinct) < 2:
            return distinct[0] if distinct else None
        return Message(max(message.time for message in distinct), distinct)

    def __lt__(self, other: Message) -> bool:
        return self.time > other.time


class _Search:
    """Goes back from one message, latest first, only as far as the questions so far have needed."""

    def __init__(self, start: Message) -> None:
        self._open, self._seen = [start], {start}
        self._found: dict[int, list[Message]] = {}
        """By the sender's block."""

    def covers(self, agents: Array, times: Array) -> Array:
        covered = np.zeros(len(agents), bool)
        blocks, oldest = agents >> COLUMN_BITS, int(times.min())
        asked = set(blocks.tolist())
        known = [message for block in asked for message in self._found.get(block, ()) if message.time >= oldest]
        for message in itertools.chain(known, self._further(oldest)):
            if message.clock is not None and message.agent >> COLUMN_BITS in asked:
                latest = np.where(agents == message.agent, message.time, message.clock[agents & COLUMN_MASK])
                covered |= (blocks == message.agent >> COLUMN_BITS) & (times <= latest)
                if covered.all():
                    break
        return covered

    def _further(self, oldest: int) -> Iterator[Message]:
        while self._open and self._open[0].time >= oldest:
            message = heapq.heappop(self._open)
            for earlier in message.earlier:
                if earlier not in self._seen:
                    self._seen.add(earlier)
                    heapq.heappush(self._open, earlier)
            if message.clock is not None:
                self._found.setdefault(message.agent >> COLUMN_BITS, []).append(message)
                yield message


class Knowledge(NamedTuple):
    """What some threads of one block have done and seen, to be handed to others."""

    clock: Array
    heard: Message | None

    @staticmethod
    def join(parts: Iterable[Knowledge]) -> Knowledge:
        clocks, heard = zip(*parts, strict=True)
        return Knowledge(np.maximum.reduce(clocks), Message.join(heard))


class Ordering:
    """The knowledge of a batch's threads. `threads` are always in rising order."""

    def __init__(self, clock: Clock, first_block: int, blocks: int, threads: int, signals: int, cluster: int) -> None:
        first_block, blocks, threads = first_block // cluster, blocks // cluster, threads * cluster
        signals = min(signals * cluster, COLUMN_MASK + 1 - threads)
        self._clock = clock
        self._cluster = cluster
        self._threads = threads
        self._block, self._column = np.divmod(np.arange(blocks * threads), threads)
        self.agent: Array = (first_block + self._block) << COLUMN_BITS | self._column
        self.floor = np.zeros(blocks, np.int64)
        """For each block, the time of its last barrier: all its threads have seen what any of them did before."""
        self._pool: Array = np.zeros((4 * blocks + 64, 2 if signals else 1, threads + signals), np.int32)
        self._used = 1
        self._row = np.zeros(blocks * threads, np.intp)
        self._signals: dict[Hashable, int] = {}
        self._heard: Array | None = None
        self._search = functools.lru_cache(_SEARCHES_KEPT)(_Search)

    def column(self, signal: Hashable, blocks: Array | int) -> Array:
        """Of the signal of that name in each of these blocks."""
        first = self._signals.setdefault(signal, self._threads + len(self._signals) * self._cluster)
        if first + self._cluster > self._pool.shape[2]:
            raise UnsupportedError(f"the simulator follows at most {len(self._signals) - 1} barrier objects in a block")
        return np.asarray(first + blocks % self._cluster)

    def last_barrier(self, threads: Array) -> Array:
        times: Array = self.floor[self._block[threads]]
        return times

    def signal_agents(self, threads: Array, columns: Array | int) -> Array:
        return self.agent[threads] & ~COLUMN_MASK | columns

    def has_seen(self, threads: Array, agents: Array, times: Array, plane: int = SEEN) -> Array:
        """For each thread, whether it comes after the access that the agent made at that time. Time 0 is the launch."""
        own = self.agent[threads]
        near = (agents ^ own) <= COLUMN_MASK
        seen: Array = self._pool[self._row[threads], plane, agents & COLUMN_MASK] * near >= times
        if plane == FENCED:
            return seen
        seen |= agents == own
        if self._heard is not None and not seen.all():
            open_lanes = (~seen).nonzero()[0]
            asking: dict[Message | None, list[int]] = {}
            for lane, heard in zip(open_lanes.tolist(), self._heard[threads[open_lanes]], strict=True):
                asking.setdefault(heard, []).append(lane)
            for heard, lanes in asking.items():
                seen[lanes] = heard is not None and self._search(heard).covers(agents[lanes], times[lanes])
        return seen

    def identity(self, threads: Array) -> tuple[Array, ...]:
        """Keys that are all equal for two threads only if they have seen the same of other agents."""
        return self._row[threads], self._block[threads], *(() if self._heard is None else (self._heard[threads],))

    def meet(self, threads: Array, groups: Array) -> None:
        """The threads of each group, all in one block, tell each other all they know."""
        starts = run_starts(groups)
        group = np.cumsum(starts) - 1
        distinct = run_starts(groups, self._row[threads])
        clocks = self._pool[self._row[threads[distinct]]]
        if len(clocks) > group[-1] + 1:
            clocks = np.stack([part.max(axis=0) for part in np.split(clocks, starts[distinct].nonzero()[0][1:])])
        clocks[group, SEEN, self._column[threads]] = self._clock.tick()
        self._assign(threads, clocks, group)
        if self._heard is not None:
            for members in np.split(threads, starts.nonzero()[0][1:]):
                self._heard[members] = Message.join(self._heard[members])

    def meet_blocks(self, chosen: Array) -> None:
        size = self._threads // self._cluster
        threads = np.repeat(chosen, size).nonzero()[0]
        self.meet(threads, threads // size)
        if self._cluster == 1:
            self.floor[chosen] = self._clock.now

    def release(self, threads: Array) -> Knowledge:
        rows = self._row[threads]
        clock = self._pool[rows[run_starts(rows)]].max(axis=0)
        clock[SEEN, self._column[threads]] = self._clock.tick()
        return Knowledge(clock, None if self._heard is None else Message.join(self._heard[threads]))

    def acquire(self, threads: Array, knowledge: Knowledge) -> None:
        clocks, which = self._copies(threads)
        self._assign(threads, np.maximum(clocks, knowledge.clock), which)
        if knowledge.heard is not None:
            self.hear(threads, knowledge.heard)

    def nothing(self) -> Knowledge:
        return Knowledge(np.zeros_like(self._pool[0]), None)

    def stamp(self, knowledge: Knowledge, column: int) -> Knowledge:
        """`knowledge`, and all that the signal in `column` has done so far."""
        clock = knowledge.clock.copy()
        clock[SEEN, column] = self._clock.tick()
        return Knowledge(clock, knowledge.heard)

    def learn(self, threads: Array, columns: Array) -> None:
        """Each thread sees all that the signal in its column has done so far."""
        clocks, which = self._copies(threads, columns)
        clocks[which, SEEN, columns] = self._clock.tick()
        self._assign(threads, clocks, which)

    def fence(self, threads: Array) -> None:
        """Threads that shared a clock may go on sharing it, because an access must be seen as well as fenced."""
        clocks, which = self._copies(threads)
        clocks[:, FENCED] = np.maximum(clocks[:, FENCED], clocks[:, SEEN])
        clocks[which, FENCED, self._column[threads]] = self._clock.tick()
        self._assign(threads, clocks, which)

    def message(self, thread: int, earlier: Message | None, copies: dict[int, Array]) -> Message:
        """A release by `thread` that continues `earlier`. `copies` saves copying a shared clock again."""
        row = int(self._row[thread])
        if row not in copies:
            copies[row] = self._pool[row, SEEN].copy()
        heard = None if self._heard is None else self._heard[thread]
        sources = tuple(filter(None, (earlier, heard)))
        return Message(self._clock.now, sources, int(self.agent[thread]), copies[row])

    def hear(self, threads: Iterable[int], message: Message) -> None:
        if self._heard is None:
            self._heard = np.full(len(self._row), None, object)
        for before, group in itertools.groupby(threads, self._heard.__getitem__):
            if before is None or message not in before.earlier[:1]:
                self._heard[list(group)] = Message.join((message, before))

    def _copies(self, threads: Array, *keys: Array) -> tuple[Array, Array]:
        """A copy of the clock of each run of like threads, and for each thread which is its own."""
        rows = self._row[threads]
        starts = run_starts(rows, self._block[threads], *keys)
        return self._pool[rows[starts]], np.cumsum(starts) - 1

    def _assign(self, threads: Array, clocks: Array, which: Array) -> None:
        if self._used + len(clocks) > len(self._pool):
            kept, self._row = np.unique(self._row, return_inverse=True)
            pool = np.empty((max(len(self._pool), 4 * (len(kept) + len(clocks))), *clocks.shape[1:]), np.int32)
            pool[: len(kept)] = self._pool[kept]
            self._pool, self._used = pool, len(kept)
        self._pool[self._used : self._used + len(clocks)] = clocks
        self._row[threads] = self._used + which
        self._used += len(clocks)
