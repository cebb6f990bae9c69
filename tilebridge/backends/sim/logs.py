"""The accesses of one kind that have been made to a memory's cells since each was last overwritten.

A log forgets no reader, so a race is found whichever order the threads happened to run in. Adding to it is cheap: each
cell only notes the first and last time at which to look, and the entries are searched when a conflicting access comes.
"""

from __future__ import annotations

import bisect
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from tilebridge.backends.sim.accesses import Access, Kind, conflict
from tilebridge.backends.sim.cells import Cells, Table
from tilebridge.backends.sim.frames import run_starts
from tilebridge.backends.sim.ordering import COLUMN_MASK
from tilebridge.core.ir.ops import Array

if TYPE_CHECKING:
    from tilebridge.backends.sim.batch import Batch

NEVER = np.iinfo(np.int32).max
_FEW_ENTRIES = 4


@dataclass(slots=True)
class Entry:
    time: int
    size: int
    places: Array
    agents: Array
    completed: Array | None = None
    """For a pending access, the time at which each piece completed."""

    def repeats(self, other: Entry) -> bool:
        alike = (self.size, len(self.places), self.places[0]) == (other.size, len(other.places), other.places[0])
        return alike and np.array_equal(self.places, other.places) and np.array_equal(self.agents, other.agents)


class Log:
    def __init__(self, kind: Kind, cells: Cells, marks: Table, shared: bool) -> None:
        """`marks` is scratch space, all zeros between uses."""
        self._kind, self._cells, self._marks, self._shared = kind, cells, marks, shared
        self._entries: list[Entry] = []
        self._first, self._last = cells.table(np.int32), cells.table(np.int32)
        self._prune_at = 64
        self._summary: tuple[Table, Table] | None = None
        self._summarised = 0

    def add(self, batch: Batch, entry: Entry, cells: Array) -> None:
        first = self._first.values[cells]
        if not first.all():
            self._first.values[cells] = np.where(first, first, entry.time)
        self._last.values[cells] = entry.time
        if self._kind.scope and entry.completed is None:
            # A spinning thread repeats itself, and only its latest access matters.
            recent = self._entries[-_FEW_ENTRIES:]
            self._entries[-_FEW_ENTRIES:] = [before for before in recent if not entry.repeats(before)]
        self._entries.append(entry)
        if len(self._entries) >= self._prune_at:
            self._entries = [kept for kept in self._between(self._oldest(batch), NEVER) if len(self._current(kept)[0])]
            self._prune_at = 2 * len(self._entries) + 64

    def clear(self, cells: Array) -> None:
        for table in (self._first, self._last, *(self._summary or ())):
            table.values[cells] = 0

    def check(self, batch: Batch, access: Access, cells: Array, pieces: Array, across_blocks: bool) -> None:
        """Raises unless the access comes after every entry, or every other block's. `pieces` has each cell's."""
        oldest, last = self._oldest(batch), self._last.values[cells]
        if last.max(initial=0) < oldest:
            return
        doubtful = last >= oldest
        if len(self._window(cells[doubtful], oldest)) > _FEW_ENTRIES and not self._kind.background:
            doubtful &= ~self._is_private(batch, access.threads[pieces], cells, last, across_blocks)
        cells, pieces = cells[doubtful], pieces[doubtful]
        entries = self._window(cells, oldest)
        for chosen in self._rounds(batch, access.threads[pieces], cells):
            self._marks.values[cells[chosen]] = pieces[chosen] + 1
            for entry in entries:
                self._check_entry(batch, access, entry, across_blocks)
            self._marks.values[cells[chosen]] = 0

    def has_any_seen(self, batch: Batch, threads: Array, cells: Array) -> Array:
        """For each thread, whether it comes after at least one access to its cell."""
        seen = np.zeros(len(cells), bool)
        for entry in self._window(cells, 1):
            theirs, pieces = self._current(entry)
            order = np.lexsort((entry.agents[pieces], theirs))
            theirs, agents = theirs[order], entry.agents[pieces[order]]
            start, end = np.searchsorted(theirs, cells, "left"), np.searchsorted(theirs, cells, "right")
            while len(lanes := np.flatnonzero((start < end) & ~seen)):
                times = np.full(len(lanes), entry.time)
                seen[lanes] = batch.ordering.has_seen(threads[lanes], agents[start[lanes]], times)
                start += 1
        return seen

    def _oldest(self, batch: Batch) -> int:
        """Every thread that can reach the memory has seen the entries before this time."""
        return int(batch.ordering.floor.min()) + 1 if self._shared and not self._kind.background else 1

    def _between(self, first: int, last: int) -> list[Entry]:
        start = bisect.bisect_left(self._entries, first, key=lambda entry: entry.time)
        return self._entries[start : bisect.bisect_right(self._entries, last, key=lambda entry: entry.time)]

    def _window(self, cells: Array, oldest: int) -> list[Entry]:
        first = self._first.values[cells]
        return self._between(max(oldest, first[first != 0].min(initial=NEVER)), self._last.values[cells].max(initial=0))

    def _current(self, entry: Entry, marked: bool = False) -> tuple[Array, Array]:
        """The cells of an entry that have not been overwritten since, and the piece of each."""
        cells = self._cells.at(entry.places, entry.size)
        positions = self._marks.values[cells].nonzero()[0] if marked else np.arange(len(cells))
        first = self._first.values[cells[positions]]
        positions = positions[(first != 0) & (first <= entry.time)]
        return cells[positions], positions // self._cells.per_piece(entry.size)

    def _rounds(self, batch: Batch, threads: Array, cells: Array) -> Iterator[Array]:
        """Choices of lanes with one lane at most for each cell.

        Threads that know the same differ only in having seen themselves, so the first and last can speak for all.
        """
        lanes = np.arange(len(cells))
        self._marks.values[cells] = lanes
        repeated = (self._marks.values[cells] != lanes).any()
        self._marks.values[cells] = 0
        if not repeated:
            yield lanes
            return
        order = np.argsort(cells, kind="stable")
        starts = run_starts(cells[order], *batch.ordering.identity(threads[order]))
        order = order[starts | np.roll(starts, -1)]
        rank = np.arange(len(order)) - np.searchsorted(cells[order], cells[order])
        yield from np.split(order[np.argsort(rank, kind="stable")], np.cumsum(np.bincount(rank))[:-1])

    def _check_entry(self, batch: Batch, access: Access, entry: Entry, across_blocks: bool) -> None:
        cells, theirs = self._current(entry, marked=True)
        if not len(cells):
            return
        ours, agents = self._marks.values[cells] - 1, entry.agents[theirs]
        times = np.full(len(cells), entry.time) if entry.completed is None else entry.completed[theirs]
        seen = batch.ordering.has_seen(access.threads[ours], agents, times) & (times != NEVER)
        if across_blocks:
            seen |= batch.launch.block_of(agents) == batch.launch.block_of(access.agents[ours])
        if not seen.all():
            hit = seen.argmin()
            raise conflict(batch, access, int(ours[hit]), int(agents[hit]), entry.time, times[hit] == NEVER)

    def _is_private(self, batch: Batch, threads: Array, cells: Array, last: Array, across_blocks: bool) -> Array:
        """Whether only the thread itself has been at its cell, or only its block and before their last barrier.

        This keeps long serial loops from searching the same entries again and again. The summary has, for each cell,
        one agent plus 1, and the bits in which any other differs.
        """
        owners, spread = self._summary = self._summary or (self._cells.table(np.int64), self._cells.table(np.int64))
        for entry in self._between(self._summarised + 1, NEVER):
            theirs, pieces = self._current(entry)
            known = owners.values[theirs]
            owners.values[theirs] = np.where(known, known, entry.agents[pieces] + 1)
            np.bitwise_or.at(spread.values, theirs, (owners.values[theirs] - 1) ^ entry.agents[pieces])
            self._summarised = entry.time
        others = (owners.values[cells] - 1) ^ batch.ordering.agent[threads] | spread.values[cells]
        settled = (across_blocks and batch.kernel.cluster == 1) | (last <= batch.ordering.last_barrier(threads))
        private: Array = (others == 0) | (settled & (others <= COLUMN_MASK))
        return private
