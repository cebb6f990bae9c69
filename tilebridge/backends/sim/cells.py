"""Divides a memory into cells, each as large as the smallest access so far, and keeps tables with a value for each."""

from __future__ import annotations

import numpy as np
from numpy.typing import DTypeLike

from tilebridge.core.ir.ops import Array

_PAGE_BITS = 12
_PAGE = 1 << _PAGE_BITS
_LARGEST_DENSE = 1 << 26
"""The cells of a larger memory are made a page at a time, as it is touched."""


class Table:
    """`values` start as zeros, and are replaced when the cells change."""

    __slots__ = ("values",)
    values: Array


class Cells:
    def __init__(self, size: int) -> None:
        self._pages = np.zeros(size // _PAGE + 1, np.int64) if size > _LARGEST_DENSE else None
        self._used_pages = 1
        self._capacity = (size // _PAGE + 1 if self._pages is None else 1) * _PAGE
        self._shift = _PAGE_BITS
        self._tables: list[Table] = []

    def table(self, dtype: DTypeLike) -> Table:
        self._tables.append(Table())
        self._tables[-1].values = np.zeros(self._capacity >> self._shift, dtype)
        return self._tables[-1]

    def admit(self, offsets: Array, size: int) -> Array:
        """Makes cells for the pieces of an access, and gives their places. A place stays valid when cells change."""
        shift = size.bit_length() - 1
        if shift < self._shift:
            repeats, self._shift = 1 << self._shift - shift, shift
            self._resize(repeats)
        if self._pages is None:
            return offsets
        pages = offsets >> _PAGE_BITS
        fresh = np.unique(pages[self._pages[pages] == 0])
        self._pages[fresh] = self._used_pages + np.arange(len(fresh))
        self._used_pages += len(fresh)
        if self._used_pages * _PAGE > self._capacity:
            self._capacity = 2 * self._used_pages * _PAGE
            self._resize(1)
        places: Array = self._pages[pages] * _PAGE + offsets % _PAGE
        return places

    def per_piece(self, size: int) -> int:
        return size >> self._shift

    def at(self, places: Array, size: int) -> Array:
        """The cells of each piece in turn."""
        first: Array = places >> self._shift
        return first if size >> self._shift == 1 else (first[:, None] + np.arange(size >> self._shift)).ravel()

    def _resize(self, repeats: int) -> None:
        for table in self._tables:
            old, table.values = table.values, np.zeros(self._capacity >> self._shift, table.values.dtype)
            kept = old.nonzero()[0]
            table.values[: len(old) * repeats].reshape(-1, repeats)[kept] = old[kept, None]
