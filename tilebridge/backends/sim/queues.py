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
    agents: Array | None
    """In whose names the pieces will complete, if they access memory."""


class Queues:
    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._closed: dict[Queue, Array] = defaultdict(lambda: np.zeros(len(self._batch.alive), np.int64))
        self._work: dict[Queue, list[_Work]] = defaultdict(list)
        self._handed: dict[Queue, dict[int, Array]] = defaultdict(dict)
        """For a signal's column: each thread's oldest group that may have accesses in its name, and is not awaited."""

    def add(
        self,
        queue: Queue,
        threads: Array,
        complete: Callable[[Array], None],
        reads_shared: bool = False,
        agents: Array | None = None,
    ) -> None:
        """`complete` gets the numbers of the pieces that a wait ends."""
        groups = self._closed[queue][threads]
        self._work[queue].append(_Work(self._batch.span, threads, groups, complete, reads_shared, agents))

    def hand_over(self, queue: Queue, threads: Array, column: int) -> None:
        """Completes the threads' accesses in the name of a signal. A wait for them then learns of that signal."""
        ordering, handed = self._batch.ordering, self._handed[queue]
        for work in self._work[queue]:
            chosen = np.flatnonzero(np.isin(work.threads, threads) & (work.groups != _DONE))
            if work.agents is not None and len(chosen):
                work.agents[chosen] = ordering.signal_agents(work.threads[chosen], column)
                work.complete(chosen)
                oldest = handed.setdefault(column, np.full(len(self._batch.alive), _DONE))
                np.minimum.at(oldest, work.threads[chosen], work.groups[chosen])
                work.groups[chosen] = _DONE
        self._forget_finished(queue)

    def commit(self, queue: Queue, threads: Array) -> None:
        self._closed[queue][threads] += 1

    def wait(self, queue: Queue, threads: Array, pending: int) -> None:
        due = np.zeros(len(self._batch.alive), np.int64)
        due[threads] = self._closed[queue][threads] - pending
        for work in self._work[queue]:
            if len(chosen := np.flatnonzero(work.groups < due[work.threads])):
                work.complete(chosen)
                work.groups[chosen] = _DONE
        for column, oldest in self._handed[queue].items():
            if len(learning := np.flatnonzero(oldest < due)):
                self._batch.ordering.learn(learning, np.full(len(learning), column))
                oldest[learning] = self._closed[queue][learning] - pending
        self._forget_finished(queue)

    def _forget_finished(self, queue: Queue) -> None:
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
