"""Blocks that run together, and reach into each other's shared memory."""

from __future__ import annotations

import numpy as np

from tilebridge.backends.sim.accesses import Access
from tilebridge.backends.sim.batch import Batch
from tilebridge.core.errors import Span
from tilebridge.plugins.simulation import UseBeforeWait


class Visits:
    """The accesses to other blocks' shared memory. A block must not end before one of its threads has seen each."""

    def __init__(self) -> None:
        self._batch: Batch | None = None
        self._latest: dict[tuple[int, int], tuple[int, int, Span | None]] = {}
        """For a block and an agent: the time, thread and source of the last visit."""

    def note(self, batch: Batch, block: int, access: Access) -> None:
        """Call it once the access is recorded."""
        self._batch, strangers = batch, batch.block[access.threads] != block
        for agent, place in zip(*np.unique(access.agents[strangers], return_index=True), strict=True):
            self._latest[block, int(agent)] = batch.launch.clock.now, int(access.threads[strangers][place]), batch.span

    def finish(self) -> None:
        batch = self._batch
        assert batch
        size = batch.kernel.threads
        for (block, agent), (time, thread, span) in self._latest.items():
            own = block * size + np.arange(size)
            if not batch.ordering.has_seen(own, np.full(size, agent), np.full(size, time)).any():
                name = batch.launch.describe_block(batch.first_block + block)
                message = f"{name} may end before this access to its shared memory, by {batch.describe(thread)}"
                raise UseBeforeWait(message, span, "Let the blocks of the cluster meet before they end.")
