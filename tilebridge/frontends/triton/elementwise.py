"""The operations that work on each element alone. Each maps expressions to an expression."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import TypeAlias

from tilebridge.core.ir import (
    FALSE,
    INDEX,
    TRUE,
    DType,
    Expr,
    Op,
    apply,
    bitcast,
    cast,
    const,
    dtypes,
    is_op,
    select,
    static,
)
from tilebridge.core.ir.dtypes import boolean, int8, unsigned
from tilebridge.frontends.triton.builder import HANDLERS, Builder, handles
from tilebridge.frontends.triton.integers import is_index
from tilebridge.frontends.triton.mlir import Operation
from tilebridge.frontends.triton.values import Value

Rule: TypeAlias = Callable[..., Expr]
"""Takes the builder and the operands' expressions."""

_PLAIN = {
    **{f"arith.{name}f": Op[name.upper()] for name in ("add", "sub", "mul", "neg")},
    **{f"arith.{name}i": Op[name.upper()] for name in ("add", "sub")},
    **{f"math.{name}": Op[name.upper()] for name in ("sin", "cos", "log", "log2", "erf", "floor", "ceil", "fma")},
    "arith.shli": Op.SHL,
    "arith.remf": Op.TRUNCMOD,
    "arith.minnumf": Op.MIN,
    "arith.maxnumf": Op.MAX,
    "math.absf": Op.ABS,
    "math.absi": Op.ABS,
    "tt.precise_sqrt": Op.SQRT,
    "tt.precise_divf": Op.DIV,
}
_APPROXIMATE = {"arith.divf": Op.DIV, **{f"math.{name}": Op[name.upper()] for name in ("exp", "exp2", "sqrt", "rsqrt")}}
_BITWISE = {"arith.andi": Op.AND, "arith.ori": Op.OR, "arith.xori": Op.XOR}
_ORDERED = {"div": Op.TRUNCDIV, "rem": Op.TRUNCMOD, "min": Op.MIN, "max": Op.MAX, "shr": Op.SHR}
"""The integer operations that have a signed and an unsigned form."""


def elementwise(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        def handler(builder: Builder, op: Operation, *operands: Value) -> Value:
            return Value(rule(builder, *(operand.expr for operand in operands)), builder.axes(op.type.shape))

        HANDLERS.update(dict.fromkeys(names, handler))
        return rule

    return register


def as_unsigned(value: Expr) -> Expr:
    return cast(value, unsigned(value.dtype.bits))


def _widened(value: Expr, is_signed: bool) -> Expr:
    """A bit as an integer that arithmetic can take."""
    return value if value.dtype is not boolean else -cast(value, int8) if is_signed else cast(value, int8)


def _truncated(value: Expr, dtype: DType) -> Expr:
    return apply(Op.NE, value & 1, 0) if dtype is boolean else cast(value, dtype)


def _plain(op: Op, builder: Builder, *args: Expr) -> Expr:
    builder.precise.add(op)
    return _truncated(apply(op, *(_widened(arg, False) for arg in args)), args[0].dtype)


def _approximate(op: Op, builder: Builder, *args: Expr) -> Expr:
    builder.approximate.add(op)
    return apply(op, *args)


def _bitwise(op: Op, builder: Builder, a: Expr, b: Expr) -> Expr:
    if op is Op.XOR and b is TRUE:
        return ~a
    if op is Op.AND and is_index(a, b) and b.low == b.high >= 0 and (b.low + 1).bit_count() == 1:
        return cast(builder.integers.lifted(a) & b.low, a.dtype)
    return apply(op, a, b)


def _signed(op: Op, builder: Builder, a: Expr, b: Expr) -> Expr:
    if not is_index(a, b):
        return _truncated(apply(op, _widened(a, True), _widened(b, True)), a.dtype)
    if op in (Op.TRUNCDIV, Op.TRUNCMOD):
        return builder.integers.divided(op, a, b, builder.has_dots)
    if op is Op.SHR and static(b) not in range(31):
        return apply(op, a, b)
    return cast(apply(op, builder.integers.exact(a), builder.integers.exact(b)), a.dtype)


def _unsigned(op: Op, builder: Builder, a: Expr, b: Expr) -> Expr:
    if a.dtype is not boolean and min(a.low, b.low) >= 0:
        return _signed(op, builder, a, b)
    return _truncated(apply(op, as_unsigned(a), as_unsigned(b)), a.dtype)


for _table, _rule in ((_PLAIN, _plain), (_APPROXIMATE, _approximate), (_BITWISE, _bitwise)):
    for _name, _op in _table.items():
        elementwise(_name)(functools.partial(_rule, _op))
for _name, _op in _ORDERED.items():
    elementwise(f"arith.{_name}si")(functools.partial(_signed, _op))
    elementwise(f"arith.{_name}ui")(functools.partial(_unsigned, _op))


def _is_nan(*args: Expr) -> Expr:
    return functools.reduce(Expr.__or__, [apply(Op.ISNAN, arg) for arg in args])


@elementwise("arith.minimumf", "arith.maximumf")
def _extreme_or_nan(builder: Builder, a: Expr, b: Expr) -> Expr:
    return select(_is_nan(a, b), math.nan, apply(Op.MIN if "min" in builder.op.name else Op.MAX, a, b))


@elementwise("tt.clampf")
def _clamp(builder: Builder, value: Expr, low: Expr, high: Expr) -> Expr:
    clamped = apply(Op.MIN, apply(Op.MAX, value, low), high)
    return select(_is_nan(value), value, clamped) if builder.op.number("propagateNan") else clamped


def _zero_extended(value: Expr) -> Expr:
    return cast(bitcast(value, unsigned(value.dtype.bits)), dtypes.uint64)


@elementwise("arith.muli")
def _product(builder: Builder, a: Expr, b: Expr) -> Expr:
    """Where the upper half is wanted too, as for random numbers, one wide product gives both."""
    operands = builder.op.operands
    for user in min((operand.users for operand in operands), key=len) if a.dtype is dtypes.int32 else ():
        if user.name == "tt.mulhiui" and set(user.operands) == set(operands):
            x, y = (a, b) if user.operands[0] is operands[0] else (b, a)
            return cast(_zero_extended(x) * _zero_extended(y), a.dtype)
    return _plain(Op.MUL, builder, a, b)


def high_product(a: Expr, b: Expr) -> Expr:
    """The upper half of the unsigned product."""
    dtype, x, y = a.dtype, _zero_extended(a), _zero_extended(b)
    if dtype.bits < 64:
        return cast(x * y >> dtype.bits, dtype)
    (x1, x0), (y1, y0) = ((arg >> 32, arg & 0xFFFFFFFF) for arg in (x, y))
    middle = x1 * y0 + (x0 * y0 >> 32)
    return cast(x1 * y1 + (middle >> 32) + (x0 * y1 + (middle & 0xFFFFFFFF) >> 32), dtype)


elementwise("tt.mulhiui")(lambda _, a, b: high_product(a, b))


def _compared(relation: int, a: Expr, b: Expr) -> Expr:
    """`relation` counts through <, <=, > and >=."""
    return apply((Op.LT, Op.LE)[relation % 2], *((a, b) if relation < 2 else (b, a)))


def _are_bits(*values: Expr) -> bool:
    return all(value.low >= 0 and value.high <= 1 for value in values)


def _truth(bit: Expr) -> Expr:
    return bit.args[0] if is_op(bit, Op.CAST) and bit.args[0].dtype is boolean else apply(Op.NE, bit, 0)


@elementwise("arith.cmpi")
def _compare_integers(builder: Builder, a: Expr, b: Expr) -> Expr:
    predicate = builder.op.number("predicate")  # eq, ne, then four signed relations and four unsigned ones
    if (
        predicate < 2
        and any(is_op(arg, Op.CAST) and arg.args[0].dtype is boolean for arg in (a, b))
        and _are_bits(a, b)
    ):
        differ = apply(Op.XOR, _truth(a), _truth(b))
        return differ if predicate else ~differ
    if predicate >= 6 and (a.dtype is boolean or min(a.low, b.low) < 0):
        a, b = as_unsigned(a), as_unsigned(b)
    elif is_index(a, b):
        a, b = builder.integers.exact(a), builder.integers.exact(b)
    else:
        a, b = _widened(a, True), _widened(b, True)
    return apply((Op.EQ, Op.NE)[predicate], a, b) if predicate < 2 else _compared((predicate - 2) % 4, a, b)


@elementwise("arith.cmpf")
def _compare_floats(builder: Builder, a: Expr, b: Expr) -> Expr:
    predicate = builder.op.number("predicate")
    if predicate == 13:
        return apply(Op.NE, a, b)
    # From 8 on, each is the negation of one that is false for a NaN.
    ordered = (FALSE, a.equals(b), a > b, a >= b, a < b, a <= b, (a < b) | (a > b), ~_is_nan(a, b))
    return ordered[predicate] if predicate < 8 else ~ordered[15 - predicate]


@elementwise("arith.extsi", "arith.sitofp")
def _from_signed(builder: Builder, value: Expr) -> Expr:
    dtype = builder.dtype(builder.op.type)
    return builder.integers.exact(value) if dtype is INDEX and is_index(value) else cast(_widened(value, True), dtype)


@elementwise("arith.extui", "arith.uitofp")
def _from_unsigned(builder: Builder, value: Expr) -> Expr:
    if is_index(value) and builder.assumptions.within(builder.integers.lifted(value), 0, value.dtype.limits[1]):
        return _from_signed(builder, value)
    return cast(value if value.low >= 0 else as_unsigned(value), builder.dtype(builder.op.type))


@elementwise("arith.trunci")
def _truncate(builder: Builder, value: Expr) -> Expr:
    return _truncated(value, builder.dtype(builder.op.type))


@elementwise("arith.fptosi", "arith.extf", "arith.truncf")
def _convert(builder: Builder, value: Expr) -> Expr:
    return cast(value, builder.dtype(builder.op.type))


@elementwise("arith.fptoui")
def _to_unsigned(builder: Builder, value: Expr) -> Expr:
    dtype = builder.dtype(builder.op.type)
    return cast(cast(value, unsigned(dtype.bits)), dtype)


@elementwise("tt.fp_to_fp")
def _round(builder: Builder, value: Expr) -> Expr:
    dtype = builder.dtype(builder.op.type)
    nearest = cast(value, dtype)
    if builder.op.number("rounding", 1):
        return nearest
    is_beyond = apply(Op.ABS, cast(nearest, value.dtype)) > apply(Op.ABS, value)
    return select(is_beyond, bitcast(bitcast(nearest, unsigned(dtype.bits)) - 1, dtype), nearest)


@handles("arith.constant")
def _constant(builder: Builder, op: Operation) -> Value:
    text, dtype = op.attributes["value"].removeprefix("dense<").removesuffix(">"), builder.dtype(op.type)
    if text[0] in '["':
        raise builder.refuse("with differing elements")
    value: Expr
    if text.startswith("0x"):
        value = bitcast(const(int(text, 16), unsigned(dtype.bits)), dtype)
    else:
        value = const(float(text) if dtype.is_float else text == "true" if text[0] in "tf" else int(text), dtype)
    return Value(value, builder.axes(op.type.shape))


@handles("ub.poison")
def _poison(builder: Builder, op: Operation) -> Value:
    if op.type.is_pointer:
        raise builder.refuse("of a pointer")
    return Value(const(0, builder.dtype(op.type)), builder.axes(op.type.shape))
