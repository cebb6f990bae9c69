"""What has been done to each cell of a memory, and the checks of a new access against it.

A cell holds a stamp of its last plain write. Every other access since then is in a `Log`. So are the *twins* of that
write: stores of the same value by other threads, which are no race.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from tilebridge.backends.sim.accesses import WRITE, Access, Kind, conflict, unfenced
from tilebridge.backends.sim.cells import Cells
from tilebridge.backends.sim.logs import NEVER, Entry, Log
from tilebridge.backends.sim.ordering import FENCED
from tilebridge.core.ir import Buffer, Scope
from tilebridge.core.ir.ops import Array
from tilebridge.plugins.simulation import UninitializedRead

if TYPE_CHECKING:
    from tilebridge.backends.sim.batch import Batch

# A stamp packs a time, two flags and an agent. 0 means never written, and 1 written only by atomics.
_AGENT = (1 << 33) - 1
_PENDING = 1 << 33
_BYPASSED = 1 << 34
_TIME_SHIFT = 35


def _unchanged(access: Access, old: Array | None, new: Array | None, cells: int) -> Array:
    """Which cells a write is sure to leave as they are. One in the background may land after another."""
    if old is None or new is None or access.kind.background:
        return np.zeros(cells, bool)
    return np.asarray((old.view(np.uint8) == new.view(np.uint8)).reshape(cells, -1).all(axis=1))


class Shadow:
    def __init__(self, size: int, shared: bool, reused: bool = False) -> None:
        """`reused` says that several shared buffers take turns in the same bytes."""
        self._shared = shared
        self._cells = Cells(size)
        self._stamps, self._marks = self._cells.table(np.int64), self._cells.table(np.int32)
        self._logs: dict[Kind, Log] = {}
        self._tenants = self._cells.table(np.int16) if reused else None
        self._tenant_numbers: dict[Buffer, int] = {}

    def record(self, batch: Batch, access: Access, old: Array | None = None, new: Array | None = None) -> Entry:
        """Checks an access and remembers it. A plain write comes with the `old` and `new` bytes of each piece."""
        time, places = batch.launch.tick(batch.span, access.kind), self._cells.admit(access.offsets, access.size)
        completed = np.full(len(places), NEVER, np.int32) if access.pending else None
        entry = Entry(time, access.size, places, access.agents, completed)
        cells, ratio = self._cells.at(places, access.size), self._cells.per_piece(access.size)
        stamps = self._stamps.values[cells]
        unchanged = functools.partial(_unchanged, access, old, new, len(cells))
        twins = self._check_last_write(batch, access, cells, stamps, None if new is None else unchanged)
        if self._shared:
            self._check_initialised(batch, access, cells, stamps != 0)
        if new is not None:
            self._write(batch, access, entry, cells, twins, new, unchanged)
            return entry
        for kind in self._logs:
            self._check_log(batch, access, kind, cells, None)
        self._log(access.kind).add(batch, entry, cells)
        if access.kind.writes and self._shared:
            self._stamps.values[cells] = np.maximum(stamps, 1)
        elif access.kind.writes and access.kind.scope is Scope.BLOCK:
            others = self._winners(cells) // ratio
            blocks = batch.launch.block_of(access.agents)
            strangers = blocks[others] != np.repeat(blocks, ratio)
            if strangers.any():
                cell = int(strangers.argmax())
                raise conflict(batch, access, cell // ratio, int(access.agents[others[cell]]), time, False)
        return entry

    def complete(self, batch: Batch, kind: Kind, entry: Entry, pieces: Array) -> None:
        """Ends the chosen pieces of a pending access."""
        assert entry.completed is not None
        entry.completed[pieces] = now = batch.launch.tick(*batch.launch.events[entry.time])
        if kind.writes and not kind.scope:
            stamps = entry.agents[pieces] | _BYPASSED * kind.bypasses | now << _TIME_SHIFT
            cells = self._cells.at(entry.places[pieces], entry.size)
            self._stamps.values[cells] = np.repeat(stamps, self._cells.per_piece(entry.size))

    def _log(self, kind: Kind) -> Log:
        if kind not in self._logs:
            self._logs[kind] = Log(kind, self._cells, self._marks, self._shared)
        return self._logs[kind]

    def _winners(self, cells: Array) -> Array:
        """For each position, the last one that has the same cell."""
        self._marks.values[cells] = np.arange(len(cells))
        winners: Array = self._marks.values[cells]
        self._marks.values[cells] = 0
        return winners

    def _check_initialised(self, batch: Batch, access: Access, cells: Array, written: Array) -> None:
        """What another buffer has left in the same bytes does not count."""
        if self._tenants is not None and access.buffer is not None:
            tenant = self._tenant_numbers.setdefault(access.buffer.storage, len(self._tenant_numbers) + 1)
            written = self._tenants.values[cells] == tenant
            if access.kind.writes:
                self._tenants.values[cells] = tenant
        if access.kind.reads and not written.all():
            subject = batch.subject(access, int(written.argmin()) // self._cells.per_piece(access.size))
            hint = "A shared buffer starts with arbitrary contents."
            raise UninitializedRead(f"{subject} finds nothing written there", batch.span, hint)

    def _check_last_write(
        self, batch: Batch, access: Access, cells: Array, stamps: Array, unchanged: Callable[[], Array] | None
    ) -> Array | None:
        """Gives, for a plain write, the cells where it is a twin."""
        latest, flags = int(stamps.max()) >> _TIME_SHIFT, int(np.bitwise_or.reduce(stamps))
        ordinary = not flags & (_PENDING | _BYPASSED) and not access.kind.bypasses
        if latest <= (batch.ordering.floor.min() if self._shared and ordinary else 0):
            return None
        ratio, twins = self._cells.per_piece(access.size), None
        threads, agents, times = np.repeat(access.threads, ratio), stamps & _AGENT, stamps >> _TIME_SHIFT
        seen = batch.ordering.has_seen(threads, agents, times)
        if flags & _PENDING:
            seen &= stamps & _PENDING == 0
        if unchanged is not None:
            if not seen.all():
                twins = ~seen & unchanged() & (stamps & (_PENDING | _BYPASSED) == 0)
                seen |= twins
        elif WRITE in self._logs and not seen.all():
            seen[~seen] = self._logs[WRITE].has_any_seen(batch, threads[~seen], cells[~seen])
        if not seen.all():
            cell = int(seen.argmin())
            pending = bool(stamps[cell] & _PENDING)
            raise conflict(batch, access, cell // ratio, int(agents[cell]), int(times[cell]), pending)
        if access.kind.bypasses:
            fenced = (stamps & _BYPASSED != 0) | (times == 0)
            if self._shared and not fenced.all():
                fenced |= batch.ordering.has_seen(threads, agents, times, FENCED)
            if not fenced.all():
                cell = int(fenced.argmin())
                raise unfenced(batch, access, cell // ratio, int(agents[cell]), int(times[cell]))
        return twins

    def _check_log(self, batch: Batch, access: Access, kind: Kind, cells: Array, positions: Array | None) -> None:
        """`positions` says where in the whole access each of the `cells` is, if they are not all of them."""
        atomic = bool(kind.scope and access.kind.scope)
        if not access.kind.writes and not (kind.writes and kind.scope):
            return
        if atomic and (self._shared or Scope.BLOCK not in (kind.scope, access.kind.scope)):
            return
        pieces = (np.arange(len(cells)) if positions is None else positions) // self._cells.per_piece(access.size)
        self._logs[kind].check(batch, access, cells, pieces, across_blocks=atomic)

    def _write(
        self,
        batch: Batch,
        access: Access,
        entry: Entry,
        cells: Array,
        twins: Array | None,
        new: Array,
        unchanged: Callable[[], Array],
    ) -> None:
        ratio = self._cells.per_piece(access.size)
        flags = _PENDING * access.pending | _BYPASSED * access.kind.bypasses | entry.time << _TIME_SHIFT
        stamps = np.repeat(access.agents | flags, ratio)
        positions = None if twins is None else (~twins).nonzero()[0]
        changed = cells if positions is None else cells[positions]
        for kind, log in self._logs.items():
            # Twins stand until the value changes, whoever stores it again.
            ending = (~unchanged()).nonzero()[0] if kind == WRITE else positions
            ended = cells if ending is None else cells[ending]
            self._check_log(batch, access, kind, ended, ending)
            log.clear(ended)
        self._stamps.values[changed] = stamps if positions is None else stamps[positions]
        losers = np.flatnonzero(self._stamps.values[cells] != stamps)
        if not len(losers):
            return
        winners, pieces = self._winners(cells)[losers] // ratio, losers // ratio
        differs = (new[pieces] != new[winners]) & (access.agents[pieces] != access.agents[winners])
        if differs.any():
            loser = differs.argmax()
            raise conflict(batch, access, int(pieces[loser]), int(access.agents[winners[loser]]), entry.time, False)
        if not access.kind.background:
            pieces = pieces[np.diff(pieces, prepend=-1) != 0]
            twin = Entry(entry.time, entry.size, entry.places[pieces], entry.agents[pieces])
            self._log(WRITE).add(batch, twin, self._cells.at(twin.places, twin.size))
