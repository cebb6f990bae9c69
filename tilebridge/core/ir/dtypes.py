"""Scalar types. There is one object for each, so they compare by identity."""

from __future__ import annotations

import enum
import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np


class Kind(enum.Enum):
    BOOL = "bool"
    SIGNED = "int"
    UNSIGNED = "uint"
    FLOAT = "float"


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """`bits` is the size in memory, so a bool has eight."""

    name: str
    kind: Kind
    bits: int

    def __repr__(self) -> str:
        return self.name

    @property
    def bytes(self) -> int:
        return self.bits // 8

    @property
    def is_float(self) -> bool:
        return self.kind is Kind.FLOAT

    @property
    def is_integer(self) -> bool:
        return self.kind in (Kind.SIGNED, Kind.UNSIGNED)

    @functools.cached_property
    def limits(self) -> tuple[int, int]:
        """The least and greatest value of an integer type or bool."""
        if self.kind is Kind.BOOL:
            return 0, 1
        if self.kind is Kind.SIGNED:
            return -(1 << self.bits - 1), (1 << self.bits - 1) - 1
        return 0, (1 << self.bits) - 1

    @functools.cached_property
    def numpy(self) -> np.dtype[Any]:
        if hasattr(np, self.name):
            return np.dtype(self.name)
        import ml_dtypes

        kind: type[np.generic] = getattr(ml_dtypes, self.name)
        return np.dtype(kind)

    def wrap(self, value: int) -> int:
        """`value` reduced to this integer type, as two's complement does."""
        low, high = self.limits
        return value if low <= value <= high else (value - low) % (high - low + 1) + low

    @property
    def largest(self) -> float:
        """The greatest finite value of a float type."""
        return _FORMATS[self.name][2] if self.name in _FORMATS else float(np.finfo(self.numpy).max)

    def round(self, value: float) -> float:
        """The meaning of a cast of a literal to this float type. It spares a cold compile the import of ml_dtypes."""
        if self.bits == 64:
            return value
        with np.errstate(all="ignore"):
            single = float(np.float32(value))
        if self.bits == 32 or math.isnan(single):
            return single
        fraction, least_exponent, largest = _FORMATS[self.name]
        size = min(abs(single), largest if self.bits == 8 else 2 * largest)
        step = 2.0 ** (max(math.frexp(size)[1] - 1, least_exponent) - fraction)
        size = round(size / step) * step
        return math.copysign(math.inf if size > largest else size, single)

    def pattern(self, value: float) -> int:
        """The bits of a value of this float type. Each format that NumPy lacks is part of one that it has."""
        if self is bfloat16:
            return float32.pattern(value) >> 16
        if self is float8_e5m2:
            return float16.pattern(value) >> 8
        if self is float8_e4m3fn:
            half = float16.pattern(value / 256)
            return half >> 8 & 0x80 | (0x7F if math.isnan(value) else half >> 7 & 0x7F)
        return int(np.asarray(value, self.numpy).view(unsigned(self.bits).numpy))


_FORMATS = {
    "float16": (10, -14, 65504.0),
    "bfloat16": (7, -126, 2.0**128 - 2.0**120),
    "float8_e4m3fn": (3, -6, 448.0),
    "float8_e5m2": (2, -14, 57344.0),
}
"""The bits of the fraction, the least normal exponent and the greatest finite value."""

boolean = DType("bool", Kind.BOOL, 8)
int8 = DType("int8", Kind.SIGNED, 8)
int16 = DType("int16", Kind.SIGNED, 16)
int32 = DType("int32", Kind.SIGNED, 32)
int64 = DType("int64", Kind.SIGNED, 64)
uint8 = DType("uint8", Kind.UNSIGNED, 8)
uint16 = DType("uint16", Kind.UNSIGNED, 16)
uint32 = DType("uint32", Kind.UNSIGNED, 32)
uint64 = DType("uint64", Kind.UNSIGNED, 64)
float8_e4m3fn = DType("float8_e4m3fn", Kind.FLOAT, 8)
float8_e5m2 = DType("float8_e5m2", Kind.FLOAT, 8)
float16 = DType("float16", Kind.FLOAT, 16)
bfloat16 = DType("bfloat16", Kind.FLOAT, 16)
float32 = DType("float32", Kind.FLOAT, 32)
float64 = DType("float64", Kind.FLOAT, 64)

INDEX = int64
"""The type of every index, size and loop variable. Emitters compute in 32 bits wherever the range allows."""

DTYPES: dict[str, DType] = {value.name: value for value in tuple(globals().values()) if isinstance(value, DType)}


def unsigned(bits: int) -> DType:
    return DTYPES[f"uint{bits}"]
