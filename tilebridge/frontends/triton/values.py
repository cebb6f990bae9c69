"""What a value of TTIR becomes: an expression of its own indices, which takes no register until something needs one."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tilebridge.core.ir import Buffer, DType, Expr, Var, dtypes, walk

DTYPES = {
    "i1": dtypes.boolean,
    **{f"{sign}i{bits}": dtypes.DTYPES[f"int{bits}"] for sign in ("", "s", "u") for bits in (8, 16, 32, 64)},
    "f8E4M3FN": dtypes.float8_e4m3fn,
    "f8E5M2": dtypes.float8_e5m2,
    "f16": dtypes.float16,
    "bf16": dtypes.bfloat16,
    "f32": dtypes.float32,
    "f64": dtypes.float64,
}
"""MLIR's integers have no sign. Here they are signed, and an unsigned operation converts its operands."""


@dataclass(frozen=True)
class Pointee:
    """With a `root`, a pointer's expression counts elements from that parameter's start. Without, it is an address."""

    dtype: DType
    root: Buffer | None


@dataclass(frozen=True)
class Value:
    """A tensor or a scalar. Each of `axes` is a variable, or 0 where the extent is 1; equal shapes share them."""

    expr: Expr
    axes: tuple[Expr, ...] = ()
    pointee: Pointee | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.high + 1 for axis in self.axes)

    @property
    def dtype(self) -> DType:
        return self.expr.dtype

    @property
    def is_uniform(self) -> bool:
        return self.expr.free.isdisjoint(self.axes)

    def at(self, indices: Sequence[Expr]) -> Expr:
        moved = {axis: index for axis, index in zip(self.axes, indices, strict=True) if axis is not index}
        moved = {axis: index for axis, index in moved.items() if isinstance(axis, Var) and axis in self.expr.free}
        return walk.substitute(self.expr, moved) if moved else self.expr

    def holding(self, expr: Expr) -> Value:
        return dataclasses.replace(self, expr=expr)


@dataclass(frozen=True)
class Window:
    """A block pointer or a tensor descriptor. `parts` are the base, then the shape, the strides and the offsets."""

    parts: tuple[Value, ...]
    block: tuple[int, ...]
    pads_with_nan: bool = False


Item: TypeAlias = Value | Window


def flattened(items: Sequence[Item]) -> list[Value]:
    return [part for item in items for part in (item.parts if isinstance(item, Window) else (item,))]


def regrouped(values: Sequence[Value], like: Sequence[Item]) -> list[Item]:
    """The inverse of `flattened`."""
    rest = iter(values)
    return [
        dataclasses.replace(item, parts=tuple(next(rest) for _ in item.parts))
        if isinstance(item, Window)
        else next(rest)
        for item in like
    ]
