"""Matrix products. Each gets an accumulator of its own, and `tidy` makes it work in place where it can."""

from __future__ import annotations

import math
from collections.abc import Iterator

from tilebridge.core.ir import (
    FALSE,
    TRUE,
    Const,
    DType,
    Expr,
    For,
    Gemm,
    Load,
    Op,
    Space,
    Var,
    apply,
    bitcast,
    cast,
    const,
    dtypes,
    select,
)
from tilebridge.frontends.triton.builder import Builder, handles
from tilebridge.frontends.triton.mlir import Operation, Result
from tilebridge.frontends.triton.values import Value

_TF32 = 0
_E2M1, _FP16 = 4, 6
"""In TritonAttrDefs.td, ScaleDotElemType."""


def _uses(result: Result) -> Iterator[bool]:
    """For each use of the value, perhaps transposed: whether it is as a factor of a product of matrices."""
    for user in result.users:
        if user.name == "tt.trans":
            yield from _uses(user.results[0])
        else:
            yield user.name == "tt.dot" and user.operands[2] is not result and len(result.type.shape) == 2


def feeds_dots(result: Result) -> bool:
    return any(_uses(result))


def feeds_only_dots(result: Result) -> bool:
    return set(_uses(result)) == {True}


def _stored(value: Value) -> bool:
    element = value.expr
    is_matrix = isinstance(element, Load) and set(element.args) == set(value.axes) and len(element.args) == 2
    return is_matrix and isinstance(element, Load) and element.buffer.extents == tuple(a.high + 1 for a in element.args)


def _operand(builder: Builder, value: Value, name: str, space: Space) -> Load:
    """An element of a buffer of two axes that holds the matrix, or its transpose."""
    if _stored(value):
        assert isinstance(value.expr, Load)
        return value.expr
    element = _matrix(builder, name, value.dtype, value, space)
    builder.assign(element, value.expr)
    return element


def _matrix(builder: Builder, name: str, dtype: DType, like: Value, space: Space) -> Load:
    return builder.tile(name, dtype, like.axes, space, squeezed=False)


def _product(builder: Builder, op: Operation, a: Value, b: Value, c: Value, tf32: bool) -> Value:
    if len(c.axes) > 2:
        return _batched(builder, op, a, b, c, tf32)
    left = _operand(builder, a, op.operands[0].name or "left", Space.FRAGMENT)
    right = _operand(builder, b, op.operands[1].name or "right", Space.SHARED)
    total = _matrix(builder, op.results[0].name or "product", c.dtype, c, Space.FRAGMENT)
    is_zero = isinstance(c.expr, Const) and c.expr.value == 0
    if not is_zero:
        builder.assign(total, c.expr)
    flips = left.args != a.axes, right.args != b.axes
    regions = left.buffer.whole, right.buffer.whole, total.buffer.whole
    builder.emit(Gemm(*regions, *flips, TRUE if is_zero else FALSE, tf32=tf32 and a.dtype is dtypes.float32))
    return Value(total, c.axes)


def _batched(builder: Builder, op: Operation, a: Value, b: Value, c: Value, tf32: bool) -> Value:
    name, batch = op.results[0].name or "product", c.shape[:-2]
    item = Var.below("item", math.prod(batch))
    leading = [item // math.prod(batch[place + 1 :]) % extent for place, extent in enumerate(batch)]
    kept = [value.holding(builder.whole(value, name, Space.SHARED)) for value in (a, b)]
    kept.append(c if c.is_uniform else c.holding(builder.whole(c, name, Space.SHARED)))
    results = c.holding(builder.tile(name, c.dtype, c.axes, Space.SHARED))
    with builder.nested() as body:
        planes = [builder.axes(value.shape[-2:]) for value in kept]
        slices = [Value(value.at([*leading, *axes]), axes) for value, axes in zip(kept, planes, strict=True)]
        product = _product(builder, op, slices[0], slices[1], slices[2], tf32)
        dest = results.at([*leading, *product.axes])
        assert isinstance(dest, Load)
        builder.assign(dest, product.expr, product.axes)
    builder.emit(For(item, const(math.prod(batch)), tuple(body)))
    return results


@handles("tt.dot")
def _dot(builder: Builder, op: Operation, a: Value, b: Value, c: Value) -> Value:
    return _product(builder, op, a, b, c, op.number("inputPrecision", 2) == _TF32)


def _four_bit_float(code: Expr) -> Expr:
    """E2M1, by way of the float16 that has the same bits and so is 2**14 times smaller."""
    code = cast(code, dtypes.uint16)
    return cast(bitcast((code & 7) << 9 | (code & 8) << 12, dtypes.float16), dtypes.float32) * 16384.0


def _scale(code: Expr) -> Expr:
    if code.dtype.is_float:
        return cast(code, dtypes.float32)
    exponent = cast(cast(code, dtypes.uint8), dtypes.uint32)
    return select(exponent.equals(255), math.nan, bitcast(exponent << 23, dtypes.float32))


def _unpacked(builder: Builder, value: Value, along: int) -> Value:
    shape = [extent * (2 if place == along else 1) for place, extent in enumerate(value.shape)]
    axes = builder.axes(shape)
    byte = value.at([axis // 2 if place == along else axis for place, axis in enumerate(axes)])
    return Value(_four_bit_float(apply(Op.SHR, byte, cast(axes[along] % 2 * 4, byte.dtype))), axes)


@handles("tt.dot_scaled")
def _scaled_dot(builder: Builder, op: Operation, a: Value, b: Value, c: Value, *given: Value) -> Value:
    """Both factors are scaled in a 16-bit float, as Triton does where the hardware has no such instruction."""
    formats, scales = [op.number(f"{side}_elem_type") for side in "ab"], iter(given)
    dtype, rank, factors = dtypes.float16 if _FP16 in formats else dtypes.bfloat16, len(c.axes), []
    for side, value in enumerate((a, b)):
        inner, outer = rank - 1 - side, rank - 2 + side
        if formats[side] == _E2M1:
            value = _unpacked(builder, value, inner if op.number(("lhs_k_pack", "rhs_k_pack")[side], 1) else outer)
        element = cast(value.expr, dtypes.float32)
        if op.numbers("operandSegmentSizes")[3 + side]:
            scale = next(scales)
            group = value.axes[inner] // (value.shape[inner] // scale.shape[-1])
            element = element * _scale(scale.at([*value.axes[:-2], value.axes[outer], group]))
        factors.append(value.holding(cast(element, dtype)))
    return _product(builder, op, factors[0], factors[1], c, False)
