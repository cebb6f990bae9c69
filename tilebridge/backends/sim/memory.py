"""The bytes of global and shared memory."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Set
from typing import NamedTuple

import numpy as np

from tilebridge.backends.sim.ordering import Message
from tilebridge.backends.sim.shadow import Shadow
from tilebridge.core.ir import Buffer
from tilebridge.core.ir.ops import Array

_ALIGNMENT = 16
"""What a launch guards. An array aligned to this stands for a device allocation, which is aligned to any access."""
_LARGEST_PIECE = 256
_LARGEST_WATCHED = 1 << 40
"""A larger memory stands for the whole address space, through which a kernel follows pointers that it has loaded."""


def piece_type(size: int) -> np.dtype[np.generic]:
    return np.dtype(f"u{size}" if size <= 8 else f"V{size}")


class Memory:
    """Without a `shadow`, accesses are not checked against each other."""

    def __init__(self, data: Array, shadow: Shadow | None) -> None:
        self.shadow = shadow
        self.releases: dict[int, dict[int | None, Message]] = {}
        """For the offset of an atomic: what an acquire learns there, in a given block or (None) in any."""
        self.quiet = False
        """Whoever wants to know sets this, and the next write that changes a byte clears it."""
        self._data = data
        self._views: dict[int, Array] = {}

    def pieces(self, size: int) -> Array:
        if size not in self._views:
            self._views[size] = self._data.view(piece_type(size))
        return self._views[size]

    def get(self, offsets: Array, size: int) -> Array:
        return self.pieces(size).take(offsets >> size.bit_length() - 1)

    def set(self, offsets: Array, data: Array) -> None:
        self.quiet = self.quiet and bool((self.get(offsets, data.itemsize) == data).all())
        self.pieces(data.itemsize)[offsets >> data.itemsize.bit_length() - 1] = data


class Window(NamedTuple):
    """The bytes of a memory that belong to a buffer."""

    memory: Memory
    start: int
    end: int


def global_windows(arrays: Mapping[Buffer, Array], watched: Set[Buffer]) -> dict[Buffer, Window]:
    """Arrays that overlap get one memory, and only one that holds a `watched` buffer has a shadow.

    A memory is rounded outwards to whole pieces. Every access is checked against its window, so the excess is never
    touched.
    """
    spans = {buffer: (array.ctypes.data, array.ctypes.data + array.nbytes) for buffer, array in arrays.items()}
    groups: list[list[Buffer]] = []
    for buffer in sorted(spans, key=spans.__getitem__):
        if not groups or spans[buffer][0] >= max(spans[other][1] for other in groups[-1]):
            groups.append([])
        groups[-1].append(buffer)
    windows: dict[Buffer, Window] = {}
    for group in groups:
        base = spans[group[0]][0] // _ALIGNMENT * _ALIGNMENT
        size = (max(spans[buffer][1] for buffer in group) - base) // _LARGEST_PIECE * _LARGEST_PIECE + _LARGEST_PIECE
        data = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(base))
        memory = Memory(
            data, None if watched.isdisjoint(group) or size > _LARGEST_WATCHED else Shadow(size, shared=False)
        )
        windows |= {buffer: Window(memory, spans[buffer][0] - base, spans[buffer][1] - base) for buffer in group}
    return windows
