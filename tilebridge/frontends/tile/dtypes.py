"""Dtypes as users spell them: strings that can also be called as casts."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

import numpy as np

from tilebridge.core.ir import DType
from tilebridge.core.ir.dtypes import DTYPES
from tilebridge.frontends.tile.codes import CODES, Code
from tilebridge.frontends.tile.positions import invalid, unsupported

if TYPE_CHECKING:
    from tilebridge.frontends.tile.values import Value

_ALIASES = {
    "float": "float32",
    "half": "float16",
    "double": "float64",
    "short": "int16",
    "int": "int32",
    "uint": "uint32",
    "long": "int64",
    "float8_e4m3": "float8_e4m3fn",
    "float4_e2m1fn_x2": "float4_e2m1fn",
}
_STORED_AS = {**DTYPES, "tfloat32": DTYPES["float32"], **{name: code.wide for name, code in CODES.items()}}
NAMES = tuple(_STORED_AS)
UNBUILT_PREFIXES = ("float", "bfloat", "tfloat", "int", "uint", "handle")


def is_name(name: str) -> bool:
    return name in _STORED_AS or name in _ALIASES


def _spelling(source: object) -> str:
    if isinstance(source, str):
        return str.__str__(source)
    if source in (int, float, bool) and isinstance(source, type):
        return source.__name__
    if isinstance(source, type) and issubclass(source, np.generic):
        return np.dtype(source).name
    return str(source).removeprefix("torch.")


class dtype(str):
    """A scalar type, from its name or from NumPy's, PyTorch's or Python's own.

    >>> dtype("half") == "float16", dtype(np.int8).bits
    (True, 8)
    """

    name: str

    def __new__(cls, source: object) -> dtype:
        if isinstance(source, dtype):
            return source
        name = _spelling(source)
        name = _ALIASES.get(name, name)
        if name not in _STORED_AS:
            hint = f"The dtypes are {', '.join(_STORED_AS)}."
            if name.startswith(UNBUILT_PREFIXES):
                raise unsupported(f"the dtype {name} is not supported", hint)
            raise invalid(f"{source!r} is not a dtype", hint)
        made = super().__new__(cls, name)
        made.name = name
        return made

    def __call__(self, value: object) -> Value:
        from tilebridge.frontends.tile.values import Coded, Value, convert, pattern

        return Coded(pattern(value, self), self) if self.code else Value(convert(value, self.stored))

    @property
    def code(self) -> Code | None:
        """For a dtype whose values are held in a wider one."""
        return CODES.get(self)

    @property
    def stored(self) -> DType:
        return _STORED_AS[self]

    @property
    def bits(self) -> int:
        return (self.code or self.stored).bits

    @property
    def bytes(self) -> int:
        return -(-self.bits // 8)

    itemsize = bytes

    lanes = 1

    def as_numpy(self) -> np.dtype[Any]:
        return self.stored.numpy

    def as_torch(self) -> Any:
        return getattr(importlib.import_module("torch"), self.code.arrays[0] if self.code else self.stored.name)
