"""What has been done to each cell of a memory, and the checks of a new access against it.

A cell is as large as the smallest access so far. It holds a stamp of its last plain write. Every other access since
then is in a log, one for each kind, and the cell knows the first and last time at which to look there. No reader is
ever forgotten, so a race is found whichever order the threads happened to run in.
"""

from __future__ import annotations

import bisect
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, NoReturn

import numpy as np

from tilebridge.backends.sim.ordering import COLUMN_BITS, FENCED
from tilebridge.core.errors import Span
from tilebridge.core.ir import Buffer, Scope
from tilebridge.core.ir.ops import Array
from tilebridge.plugins.simulation import DataRace, MissingFence, UninitializedRead, UseBeforeWait

if TYPE_CHECKING:
    from tilebridge.backends.sim.batch import Batch

# A stamp packs a time, two flags and an agent. 0 means never written, and 1 written only by atomics.
_AGENT = (1 << 33) - 1
_PENDING = 1 << 33
_BYPASSED = 1 << 34
_TIME_SHIFT = 35
_NEVER = np.iinfo(np.int32).max
_PAGE_BITS = 12
_LARGEST_DENSE = 1 << 26
"""The cells of a larger memory are made a page at a time, as it is touched."""


class Kind(NamedTuple):
    """`scope` is an atomic's. A `background` access is asynchronous; see `Queue` for `bypasses`."""

    writes: bool
    reads: bool
    scope: Scope | None = None
    background: bool = False
    bypasses: bool = False

    def __str__(self) -> str:
        verb = "update" if self.writes and self.reads else "write" if self.writes else "read"
        return f"{'asynchronous ' * self.background}{'atomic ' * bool(self.scope)}{verb}"


READ = Kind(writes=False, reads=True)
WRITE = Kind(writes=True, reads=False)


@dataclass(slots=True)
class Access:
    """Pieces of `size` bytes at `offsets` in the memory. `threads` make them, in the name of `agents`."""

    kind: Kind
    buffer: Buffer | None
    threads: Array
    agents: Array
    offsets: Array
    size: int
    pending: bool = False
    """Whether it lasts until `Shadow.complete`."""
    time: int = 0


@dataclass(slots=True)
class _Entry:
    access: Access
    span: Span | None
    places: Array
    """The offsets among the cells."""
    completed: Array | None
    """For a pending access, the time at which each piece completed."""


class _Log:
    def __init__(self, cells: int) -> None:
        self.entries: list[_Entry] = []
        self.first = np.zeros(cells, np.int32)
        self.last = np.zeros(cells, np.int32)
        self.prune_at = 64

    def since(self, first: int, last: int) -> list[_Entry]:
        start = bisect.bisect_left(self.entries, first, key=lambda entry: entry.access.time)
        return self.entries[start : bisect.bisect_right(self.entries, last, key=lambda entry: entry.access.time)]


class Shadow:
    def __init__(self, size: int, shared: bool) -> None:
        self._shared = shared
        self._pages = np.zeros((size >> _PAGE_BITS) + 1, np.int64) if size > _LARGEST_DENSE else None
        self._used_pages = 1
        self._size = (size if self._pages is None else 0) + (1 << _PAGE_BITS) >> _PAGE_BITS << _PAGE_BITS
        self._shift = _PAGE_BITS
        self._stamps = np.zeros(self._size >> self._shift, np.int64)
        self._marks = np.zeros(len(self._stamps), np.int32)
        self._logs: dict[Kind, _Log] = {}

    def record(self, batch: Batch, access: Access, old: Array | None = None, new: Array | None = None) -> _Entry:
        """Checks an access and remembers it. A plain write comes with the `old` and `new` bytes of each piece."""
        access.time = batch.launch.tick(batch.span, access.kind)
        completed = np.full(len(access.offsets), _NEVER, np.int32) if access.pending else None
        entry = _Entry(access, batch.span, self._locate(access.offsets), completed)
        self._refine(access.size)
        cells = self._cells(entry)
        stamps = self._stamps[cells]
        if self._shared and access.kind.reads and not stamps.all():
            piece = int(stamps.argmin()) // self._ratio(access)
            message = f"{batch.subject(access, piece)} reads what nothing has written"
            raise UninitializedRead(message, batch.span, "Shared memory starts with arbitrary contents.")
        twins = self._check_last_write(batch, access, cells, stamps, old, new)
        if old is None or new is None:
            self._check_logs(batch, access, cells, np.arange(len(cells)))
            self._log(entry, cells)
            if self._shared and access.kind.writes:
                self._stamps[cells] = np.maximum(stamps, 1)
        else:
            self._write(batch, entry, cells, twins, new)
        return entry

    def complete(self, batch: Batch, entry: _Entry, pieces: Array) -> None:
        """Ends the chosen pieces of a pending access."""
        access = entry.access
        assert entry.completed is not None
        entry.completed[pieces] = now = batch.launch.tick(entry.span, access.kind)
        if access.kind.writes and not access.kind.scope:
            cells = self._cells(entry).reshape(len(access.offsets), -1)[pieces]
            self._stamps[cells] = (access.agents[pieces] | _BYPASSED * access.kind.bypasses | now << _TIME_SHIFT)[
                :, None
            ]

    def _ratio(self, access: Access) -> int:
        return access.size >> self._shift

    def _cells(self, entry: _Entry) -> Array:
        first: Array = entry.places >> self._shift
        ratio = self._ratio(entry.access)
        return first if ratio == 1 else (first[:, None] + np.arange(ratio)).ravel()

    def _resize(self, repeats: int, added: int) -> None:
        def resized(array: Array) -> Array:
            result = np.zeros(len(array) * repeats + added, array.dtype)
            kept = array.nonzero()[0]
            result[: len(array) * repeats].reshape(-1, repeats)[kept] = array[kept, None]
            return result

        self._stamps, self._marks = resized(self._stamps), resized(self._marks)
        for log in self._logs.values():
            log.first, log.last = resized(log.first), resized(log.last)

    def _refine(self, size: int) -> None:
        shift = size.bit_length() - 1
        if shift < self._shift:
            self._resize(1 << self._shift - shift, 0)
            self._shift = shift

    def _locate(self, offsets: Array) -> Array:
        if self._pages is None:
            return offsets
        pages = offsets >> _PAGE_BITS
        fresh = np.unique(pages[self._pages[pages] == 0])
        self._pages[fresh] = self._used_pages + np.arange(len(fresh))
        self._used_pages += len(fresh)
        if (needed := self._used_pages << _PAGE_BITS) > self._size:
            self._resize(1, 2 * needed - self._size >> self._shift)
            self._size = 2 * needed
        places: Array = self._pages[pages] << _PAGE_BITS | offsets & (1 << _PAGE_BITS) - 1
        return places

    def _check_last_write(
        self, batch: Batch, access: Access, cells: Array, stamps: Array, old: Array | None, new: Array | None
    ) -> Array | None:
        """Gives, for a plain write, the cells where it is no race only because it stores what is there already."""
        latest = int(stamps.max())
        if latest <= 1:
            return None
        ratio, flags = self._ratio(access), int(np.bitwise_or.reduce(stamps))
        if self._shared and not flags & (_PENDING | _BYPASSED) and not access.kind.bypasses:  # noqa: SIM102
            if latest >> _TIME_SHIFT <= batch.ordering.floor.min():
                return None
        threads, agents, times = np.repeat(access.threads, ratio), stamps & _AGENT, stamps >> _TIME_SHIFT
        seen = batch.ordering.has_seen(threads, agents, times)
        if flags & _PENDING:
            seen &= stamps & _PENDING == 0
        twins = None
        if not seen.all():
            if old is not None and new is not None and not access.kind.background:
                unchanged = (old.view(np.uint8) == new.view(np.uint8)).reshape(len(cells), -1).all(axis=1)
                twins = ~seen & unchanged & (stamps & (_PENDING | _BYPASSED) == 0)
                seen |= twins
            elif WRITE in self._logs:
                self._accept_twins(batch, threads, cells, seen)
            if not seen.all():
                cell = int(seen.argmin())
                pending = bool(stamps[cell] & _PENDING)
                _conflict(batch, access, cell // ratio, int(agents[cell]), int(times[cell]), pending)
        if access.kind.bypasses:
            fenced = (stamps & _BYPASSED != 0) | (times == 0)
            if self._shared:
                fenced |= batch.ordering.has_seen(threads, agents, times, FENCED)
            if not fenced.all():
                cell = int(fenced.argmin())
                _unfenced(batch, access, cell // ratio, int(agents[cell]), int(times[cell]))
        return twins

    def _accept_twins(self, batch: Batch, threads: Array, cells: Array, seen: Array) -> None:
        """Of several threads that stored the same value, a reader need only have seen one."""
        log, doubtful = self._logs[WRITE], np.flatnonzero(~seen & (self._logs[WRITE].first[cells] != 0))
        for entry in log.since(log.first[cells[doubtful]].min(initial=_NEVER), _NEVER):
            theirs = self._cells(entry)
            order = np.argsort(theirs, kind="stable")
            agents = np.repeat(entry.access.agents, self._ratio(entry.access))[order]
            lanes = doubtful[log.first[cells[doubtful]] <= entry.access.time]
            start, end = (np.searchsorted(theirs[order], cells[lanes], side) for side in ("left", "right"))
            while len(left := np.flatnonzero((start < end) & ~seen[lanes])):
                lanes, start, end = lanes[left], start[left], end[left]
                times = np.full(len(lanes), entry.access.time)
                seen[lanes] = batch.ordering.has_seen(threads[lanes], agents[start], times)
                start += 1

    def _check_logs(self, batch: Batch, access: Access, cells: Array, positions: Array) -> None:
        """`positions` says where in the whole access each of the `cells` is."""
        for kind, log in self._logs.items():
            atomic = bool(kind.scope and access.kind.scope)
            if not (access.kind.writes or (kind.writes and kind.scope)):
                continue
            if atomic and (self._shared or Scope.BLOCK not in (kind.scope, access.kind.scope)):
                continue
            last = int(log.last[cells].max(initial=0))
            oldest = int(batch.ordering.floor.min()) + 1 if self._shared and not kind.background else 1
            if last < oldest:
                continue
            first = log.first[cells]
            self._marks[cells] = positions + 1
            for entry in log.since(max(oldest, int(first[first != 0].min())), last):
                self._check_entry(batch, access, log, entry, atomic)
            self._marks[cells] = 0

    def _check_entry(self, batch: Batch, access: Access, log: _Log, entry: _Entry, atomic: bool) -> None:
        cells, time = self._cells(entry), entry.access.time
        hits = self._marks[cells].nonzero()[0]
        hits = hits[(log.first[cells[hits]] != 0) & (log.first[cells[hits]] <= time)]
        if not len(hits):
            return
        ours, theirs = (self._marks[cells[hits]] - 1) // self._ratio(access), hits // self._ratio(entry.access)
        agents = entry.access.agents[theirs]
        times = np.full(len(hits), time) if entry.completed is None else entry.completed[theirs]
        seen = batch.ordering.has_seen(access.threads[ours], agents, times) & (times != _NEVER)
        if atomic:
            seen |= agents >> COLUMN_BITS == access.agents[ours] >> COLUMN_BITS
        if not seen.all():
            hit = seen.argmin()
            _conflict(batch, access, int(ours[hit]), int(agents[hit]), time, times[hit] == _NEVER)

    def _log(self, entry: _Entry, cells: Array) -> None:
        access = entry.access
        if access.kind not in self._logs:
            self._logs[access.kind] = _Log(len(self._stamps))
        log = self._logs[access.kind]
        first = log.first[cells]
        log.first[cells] = np.where(first, first, access.time)
        log.last[cells] = access.time
        if access.kind.scope == Scope.BLOCK and not self._shared:
            return log.entries.append(entry)
        # A spinning thread repeats itself, and only its latest access matters.
        for position in range(len(log.entries) - 1, max(len(log.entries) - 4, -1), -1):
            before = log.entries[position]
            if before.span is entry.span and not access.pending and _is_repeat(before.access, access):
                del log.entries[position]
        log.entries.append(entry)
        if len(log.entries) >= log.prune_at:
            log.entries = [entry for entry in log.entries if self._is_current(log, entry)]
            log.prune_at = 2 * len(log.entries) + 64
        return None

    def _is_current(self, log: _Log, entry: _Entry) -> bool:
        first = log.first[self._cells(entry)]
        return bool(np.any((first != 0) & (first <= entry.access.time)))

    def _write(self, batch: Batch, entry: _Entry, cells: Array, twins: Array | None, new: Array) -> None:
        access, ratio = entry.access, self._ratio(entry.access)
        positions = np.arange(len(cells)) if twins is None else (~twins).nonzero()[0]
        changed = cells[positions]
        self._check_logs(batch, access, changed, positions)
        for log in self._logs.values():
            log.first[changed] = log.last[changed] = 0
        flags = _PENDING * access.pending | _BYPASSED * access.kind.bypasses | access.time << _TIME_SHIFT
        stamps = np.repeat(access.agents | flags, ratio)
        self._stamps[changed] = stamps[positions]
        others = np.flatnonzero(self._stamps[cells] != stamps)
        if not len(others):
            return
        self._marks[cells] = np.arange(len(cells))
        winners, pieces = self._marks[cells[others]] // ratio, others // ratio
        self._marks[cells] = 0
        differs = (new[pieces] != new[winners]) & (access.agents[pieces] != access.agents[winners])
        if differs.any():
            loser = differs.argmax()
            _conflict(batch, access, int(pieces[loser]), int(access.agents[winners[loser]]), access.time, False)
        if not access.kind.background:
            pieces = np.unique(pieces)
            chosen = (access.threads[pieces], access.agents[pieces], access.offsets[pieces])
            twin = _Entry(
                Access(WRITE, access.buffer, *chosen, access.size, time=access.time),
                entry.span,
                entry.places[pieces],
                None,
            )
            self._log(twin, self._cells(twin))


def _is_repeat(before: Access, access: Access) -> bool:
    same = before.size == access.size and len(before.offsets) == len(access.offsets)
    same = same and before.offsets[0] == access.offsets[0]
    return bool(
        same and np.array_equal(before.offsets, access.offsets) and np.array_equal(before.agents, access.agents)
    )


def _conflict(batch: Batch, access: Access, piece: int, agent: int, time: int, pending: bool) -> NoReturn:
    span, kind = batch.launch.events[time]
    subject, other = batch.subject(access, piece), [(f"The {kind} by {batch.launch.describe_agent(agent)}:", span)]
    own = agent == batch.ordering.agent[access.threads[piece]]
    if pending or (kind.background and batch.launch.is_signal(agent)) or own:
        hint = "Wait for that operation first. Other threads than the waiting one also need a barrier after the wait."
        raise UseBeforeWait(f"{subject} does not wait for an earlier {kind}", batch.span, hint, other)
    if kind.scope and access.kind.scope:
        hint = "Atomics from different blocks need device scope."
    elif agent >> COLUMN_BITS == batch.ordering.agent[access.threads[piece]] >> COLUMN_BITS:
        hint = "Put a barrier between the two, or make both atomic."
    else:
        hint = "Blocks run in no order. Make both atomic, or order them by a release and an acquire at device scope."
    raise DataRace(f"{subject} races with another thread's {kind}", batch.span, hint, other)


def _unfenced(batch: Batch, access: Access, piece: int, agent: int, time: int) -> NoReturn:
    span, kind = batch.launch.events[time]
    raise MissingFence(
        f"{batch.subject(access, piece)} may miss an earlier {kind}: no proxy fence lies between them",
        batch.span,
        "Copy engines and matrix units bypass ordinary accesses. Fence after the write, before the barrier.",
        [(f"The {kind} by {batch.launch.describe_agent(agent)}:", span)],
    )
