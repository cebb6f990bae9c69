"""The memory and the arithmetic of the reference, written from docs/language.md with NumPy alone.

A scalar of a kernel is an array with one value for each lane: each thread or, inside `T.Parallel`, each point.
"""

import functools
from dataclasses import dataclass

import ml_dtypes
import numpy as np


class Undefined(Exception):
    """The program has no one right answer: it reads unset memory, races, or rounds a sum."""


def require(holds, reason):
    if not np.all(holds):
        raise Undefined(reason)


def numpy_dtype(name):
    return np.dtype(getattr(ml_dtypes, name, name))


def is_float(dtype):
    return dtype.kind not in "biu"


def convert(value, dtype):
    value = np.asarray(value)
    if is_float(value.dtype) and dtype.kind in "iu":
        limits = np.iinfo(dtype)
        return np.clip(np.nan_to_num(value.astype(np.float64)), limits.min, limits.max).astype(dtype)
    if is_float(dtype) and dtype.itemsize < 4:
        largest = float(ml_dtypes.finfo(dtype).max) if dtype.itemsize == 1 else np.inf
        value = np.clip(value.astype(np.float32), -largest, largest)
    return value.astype(dtype)


def promote(*values):
    literals = {bool: np.bool_, int: np.int32, float: np.float32}
    values = [np.asarray(value, literals.get(type(value))) for value in values]
    dtypes = {value.dtype for value in values}
    widest = max(dtypes, key=lambda dtype: (is_float(dtype), dtype.kind != "b", dtype.itemsize, dtype.kind == "u"))
    if widest.itemsize == 2 and sum(is_float(dtype) and dtype.itemsize == 2 for dtype in dtypes) == 2:
        widest = np.dtype(np.float32)
    return [convert(value, widest) for value in values]


def require_exact(magnitude, dtype):
    """All data are whole numbers, so a sum is the same in any order while its terms' magnitudes fit the fraction."""
    if is_float(dtype):
        require(magnitude <= 2 ** min(ml_dtypes.finfo(dtype).nmant + 1, 22), f"a sum rounds in {dtype}")


def uniform(value):
    value = np.asarray(value)
    require(value == value.flat[0], "a tile operation's operand differs between threads")
    return value.flat[0]


class Array:
    """A buffer. `known` has a flag for each byte. A private one has a first axis of lanes."""

    def __init__(self, data, space, known=None):
        self.data, self.space, self.dtype = data, space, data.dtype
        self.known = np.full(data.nbytes, space == "global") if known is None else known
        self.known = self.known.reshape(*data.shape, data.itemsize)
        self.added = np.zeros(data.shape)

    @property
    def whole(self):
        return Box(self, (0,) * self.data.ndim, self.data.shape)

    def cells(self, indices, active):
        """The lanes that take part, and the indices of each."""
        active, *indices = np.broadcast_arrays(active, *indices)
        bounds = [(i >= 0) & (i < n) for i, n in zip(indices, self.data.shape, strict=True)]
        inside = functools.reduce(np.logical_and, bounds)
        require(self.space == "global" or inside | ~active, "an index is out of bounds")
        return active & inside, tuple(i[active & inside] for i in indices)

    def load(self, indices, active=True):
        lanes, cells = self.cells(indices, active)
        require(self.known[cells], "a read of unset memory")
        result = np.zeros(lanes.shape, self.dtype)
        result[lanes] = self.data[cells]
        return result

    def store(self, indices, value, active=True):
        value, active, *indices = np.broadcast_arrays(convert(value, self.dtype), active, *indices)
        lanes, cells = self.cells(indices, active)
        require(np.isfinite(value[lanes].astype(np.float64)), "a value overflows")
        self.data[cells], self.known[cells] = value[lanes], True
        require(self.data[cells] == value[lanes], "two lanes store different values to one cell")


@dataclass
class Element:
    array: Array
    indices: tuple


@dataclass
class Box:
    array: Array
    origin: tuple
    extents: tuple

    @property
    def indices(self):
        return np.ix_(*(start + np.arange(n) for start, n in zip(self.origin, self.extents, strict=True)))

    def read(self):
        return self.array.load(self.indices)

    def write(self, values):
        self.array.store(self.indices, np.reshape(values, self.extents))
