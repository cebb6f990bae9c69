"""A local buffer for all the threads of a batch, and the rules for registers that an asynchronous unit holds."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from tilebridge.core.errors import Span
from tilebridge.core.ir import Buffer
from tilebridge.core.ir.dtypes import boolean
from tilebridge.core.ir.ops import Array
from tilebridge.plugins.simulation import MisalignedAccess, MissingFence, OutOfBounds, UseBeforeWait

if TYPE_CHECKING:
    from tilebridge.backends.sim.batch import Batch

Selection: TypeAlias = tuple[Array, Any]


class Registers:
    """Uninitialised registers have every bit set, which is a NaN or -1, so that a use of one shows in the result."""

    def __init__(self, batch: Batch, storage: Buffer, held: bool) -> None:
        self._batch = batch
        self._storage = storage
        self._bytes = storage.size * storage.dtype.bytes
        pitch = -(-self._bytes // 8) * 8
        self._data = np.full((len(batch.alive), pitch), 1 if storage.dtype is boolean else 0xFF, np.uint8)
        self._held = held
        if held:
            shape = len(batch.alive), storage.size
            self._touched = np.zeros(shape, np.int32)
            self._readers, self._writers = np.zeros(shape, np.int16), np.zeros(shape, np.int16)
            self._holder: Span | None = None

    def contents(self) -> bytes:
        return self._data.tobytes()

    def load(self, buffer: Buffer, threads: Array, index: Array, count: int = 0, aligned: bool = False) -> Array:
        """One element for each thread or, with a `count`, a row of them."""
        selection = self._select(buffer, threads, index, count, aligned)
        if self._held:
            self._touch(buffer, threads, index, count, writes=False)
        return self._data.view(buffer.dtype.numpy)[selection]

    def store(
        self, buffer: Buffer, threads: Array, index: Array, values: Array, count: int = 0, aligned: bool = False
    ) -> None:
        selection = self._select(buffer, threads, index, count, aligned)
        if self._held:
            self._touch(buffer, threads, index, count, writes=True)
        self._data.view(buffer.dtype.numpy)[selection] = values

    def hold(
        self, buffer: Buffer, threads: Array, index: Array, count: int, values: Array | None
    ) -> tuple[Array, Callable[[Array], None]]:
        """Reads, or writes `values`, for an asynchronous unit. Also gives a function that frees the chosen lanes."""
        selection = self._select(buffer, threads, index, count, False)
        if values is not None:
            self._data.view(buffer.dtype.numpy)[selection] = values
        contents = self._data.view(buffer.dtype.numpy)[selection]
        if not self._held:
            return contents, lambda lanes: None
        batch, own = self._batch, self._own(buffer, threads, index, count)
        unfenced = self._touched[own].max(axis=1) >= batch.registers_fenced[threads]
        if unfenced.any():
            who = batch.describe(threads[unfenced])
            message = f"{buffer.name} goes to an asynchronous unit with no register fence since its last use by {who}"
            raise MissingFence(message, batch.span)
        holds = self._readers if values is None else self._writers
        holds[own] += 1
        self._holder = batch.span

        def free(lanes: Array) -> None:
            holds[self._own(buffer, threads[lanes], index[lanes] if index.ndim else index, count)] -= 1

        return contents, free

    def _select(self, buffer: Buffer, threads: Array, index: Array, count: int, aligned: bool) -> Selection:
        low, high = (index.min(), index.max()) if index.ndim else (int(index),) * 2
        last = self._bytes // buffer.dtype.bytes - (count or 1)
        if low < 0 or high > last:
            lane = np.argmax((index < 0) | (index > last))
            where = f"{buffer.name}[{index.flat[lane]}] by {self._batch.describe(threads[lane])}"
            raise OutOfBounds(f"the access to {where} leaves its {buffer.size} elements", self._batch.span)
        if aligned and np.any(index & count - 1):
            message = f"a vector of {count} elements starts at an offset in {buffer.name} that is no multiple of that"
            raise MisalignedAccess(message, self._batch.span)
        return _selection(threads, np.asarray(low) if low == high else index, count)

    def _own(self, buffer: Buffer, threads: Array, index: Array, count: int) -> Selection:
        """The same registers, counted in elements of the storage."""
        size, unit = buffer.dtype.bytes, self._storage.dtype.bytes
        if size == unit:
            return _selection(threads, index, count)
        return _selection(threads, index * size // unit, -(-(count or 1) * size // unit))

    def _touch(self, buffer: Buffer, threads: Array, index: Array, count: int, writes: bool) -> None:
        batch, own = self._batch, self._own(buffer, threads, index, count)
        busy = self._writers[own] + self._readers[own] if writes else self._writers[own]
        if busy.any():
            who = batch.describe(threads[busy.reshape(len(threads), -1).any(axis=1)])
            message = f"{buffer.name} is {'written' if writes else 'read'} by {who} while an asynchronous unit holds it"
            raise UseBeforeWait(message, batch.span, "Wait for that operation first.", [("Issued at:", self._holder)])
        self._touched[own] = batch.launch.clock.now


def _selection(threads: Array, index: Array, count: int) -> Selection:
    if not index.ndim:
        return threads, slice(int(index), int(index) + count) if count else int(index)
    return (threads[:, None], index[:, None] + np.arange(count)) if count else (threads, index)
