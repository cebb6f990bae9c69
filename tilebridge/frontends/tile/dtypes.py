"""Dtypes as users spell them: strings that can also be called as casts."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

import numpy as np

from tilebridge.core.ir import DType
from tilebridge.core.ir.dtypes import DTYPES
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
}
_STORED_AS = {**DTYPES, "tfloat32": DTYPES["float32"]}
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

    __slots__ = ()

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
        return super().__new__(cls, name)

    def __call__(self, value: object) -> Value:
        from tilebridge.frontends.tile.values import Value, convert

        return Value(convert(value, self.stored))

    @property
    def stored(self) -> DType:
        return _STORED_AS[self]

    @property
    def bits(self) -> int:
        return self.stored.bits

    @property
    def bytes(self) -> int:
        return self.stored.bytes

    itemsize = bytes

    def as_numpy(self) -> np.dtype[Any]:
        return self.stored.numpy

    def as_torch(self) -> Any:
        return getattr(importlib.import_module("torch"), self.stored.name)
