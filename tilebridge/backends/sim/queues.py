"""Asynchronous work that each thread gathers into groups. It completes at the wait, which is as late as it can."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from tilebridge.core.errors import Span
from tilebridge.core.ir.ops import Array
from tilebridge.plugins.simulation import Queue, UseBeforeWait

if TYPE_CHECKING:
    from tilebridge.backends.sim.batch import Batch

_DONE = np.iinfo(np.int64).max


@dataclass
class _Work:
    """Pieces, each with its thread and the number of its group in that thread."""

    span: Span | None
    threads: Array
    groups: Array
    complete: Callable[[Array], None]
    reads_shared: bool


class Queues:
    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._closed: dict[Queue, Array] = defaultdict(lambda: np.zeros(len(self._batch.alive), np.int64))
        self._work: dict[Queue, list[_Work]] = defaultdict(list)

    def add(self, queue: Queue, threads: Array, complete: Callable[[Array], None], reads_shared: bool) -> None:
        """`complete` gets the numbers of the pieces that a wait ends."""
        self._work[queue].append(_Work(self._batch.span, threads, self._closed[queue][threads], complete, reads_shared))

    def commit(self, queue: Queue, threads: Array) -> None:
        self._closed[queue][threads] += 1

    def wait(self, queue: Queue, threads: Array, pending: int) -> None:
        due = np.zeros(len(self._batch.alive), np.int64)
        due[threads] = self._closed[queue][threads] - pending
        for work in self._work[queue]:
            if len(chosen := np.flatnonzero(work.groups < due[work.threads])):
                work.complete(chosen)
                work.groups[chosen] = _DONE
        self._work[queue] = [work for work in self._work[queue] if work.groups.min() != _DONE]

    def finish(self) -> None:
        """What nobody waited for completes by the end of the kernel, but shared memory does not last that long."""
        for work in (work for queue in self._work.values() for work in queue):
            chosen = np.flatnonzero(work.groups != _DONE)
            if work.reads_shared and self._batch.settings.checks:
                who = self._batch.describe(work.threads[chosen])
                message = f"the block ends while an asynchronous read of its shared memory, by {who}, is under way"
                raise UseBeforeWait(message, work.span, "Commit the operation, and wait for it before the end.")
            work.complete(chosen)
