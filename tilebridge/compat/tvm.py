"""The few of TVM's names that kernels use as a second spelling of the language's own."""

from __future__ import annotations

from tilebridge import language as T
from tilebridge.core.errors import TileError
from tilebridge.frontends.tile.values import Value

DataType, PrimExpr, Cast, Select, Min, Max = T.dtype, T.PrimExpr, T.Cast, T.Select, T.min, T.max
reinterpret, if_then_else, And, Or, Not = T.reinterpret, T.if_then_else, T.And, T.Or, T.Not
call_extern = T.call_extern
TVMError = TileError


def const(value: float, dtype: str | None = None) -> Value:
    return T.dtype(dtype or type(value))(value)


def IntImm(dtype: str, value: float) -> Value:
    return const(value, dtype)


FloatImm = IntImm
