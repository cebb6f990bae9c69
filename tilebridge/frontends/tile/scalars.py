"""Functions of scalars. Those of integers give a Python integer when they are given nothing else."""

from __future__ import annotations

import builtins
import functools
import math
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilebridge.core import ir
from tilebridge.core.ir import Op
from tilebridge.core.ir.dtypes import float8_e5m2, int32, uint8
from tilebridge.frontends.tile import dtypes, values
from tilebridge.frontends.tile.buffers import snapshot
from tilebridge.frontends.tile.builder import current
from tilebridge.frontends.tile.positions import invalid, unsupported
from tilebridge.frontends.tile.values import Value, as_value, binary, real


def _plain(result: Value, *operands: object) -> Any:
    """A Python integer, where every operand was one."""
    return int(result) if all(isinstance(item, int | np.integer) for item in operands) else result


def _binary_function(op: Op) -> Callable[[object, object], Any]:
    def function(a: object, b: object) -> Any:
        if op in (Op.FLOORDIV, Op.FLOORMOD, Op.TRUNCDIV, Op.TRUNCMOD) and isinstance(a, int):
            _check_divisor(b)
        return _plain(binary(op, a, b), a, b)

    return function


def _check_divisor(divisor: object) -> None:
    if isinstance(divisor, int) and divisor == 0:
        raise invalid("the divisor is 0", "Check the sizes that it is computed from.")


def _real_function(op: Op) -> Callable[..., Value]:
    def function(*operands: object) -> Value:
        expected = 3 if op is Op.FMA else 2 if op in (Op.ATAN2, Op.COPYSIGN) else 1
        if len(operands) != expected:
            raise invalid(f"T.{op.name.lower()} got {len(operands)} arguments", f"It takes {expected}.")
        return real(op, *operands)

    return function


def _rounding(op: Op) -> Callable[[object], Value]:
    return lambda x: real(op, x) if as_value(x).stored.is_float else +as_value(x)


def _narrowed(x: object) -> ir.Expr:
    """The bits of a value. Those of an index are its low 32."""
    value = as_value(x)
    return ir.cast(value.expr, int32) if value.is_index else value.expr


def _bit_count(op: Op) -> Callable[[object], Value]:
    def function(x: object) -> Value:
        if not (bits := _narrowed(x)).dtype.is_integer:
            raise invalid(f"T.{op.name.lower()} needs an integer, not {bits.dtype}", "Use T.reinterpret or T.cast.")
        return Value(ir.apply(op, bits))

    return function


floordiv, floormod = _binary_function(Op.FLOORDIV), _binary_function(Op.FLOORMOD)
truncdiv, truncmod = _binary_function(Op.TRUNCDIV), _binary_function(Op.TRUNCMOD)
shift_left, shift_right = _binary_function(Op.SHL), _binary_function(Op.SHR)
bitwise_and, bitwise_or, bitwise_xor = map(_binary_function, (Op.AND, Op.OR, Op.XOR))
popcount, clz = _bit_count(Op.POPCOUNT), _bit_count(Op.CLZ)
exp, exp2, exp10, expm1 = map(_real_function, (Op.EXP, Op.EXP2, Op.EXP10, Op.EXPM1))
log, log2, log10, log1p = map(_real_function, (Op.LOG, Op.LOG2, Op.LOG10, Op.LOG1P))
sqrt, rsqrt, erf, fma = map(_real_function, (Op.SQRT, Op.RSQRT, Op.ERF, Op.FMA))
sin, cos, tan, sinh, cosh, tanh = map(_real_function, (Op.SIN, Op.COS, Op.TAN, Op.SINH, Op.COSH, Op.TANH))
asin, acos, atan, atan2 = map(_real_function, (Op.ASIN, Op.ACOS, Op.ATAN, Op.ATAN2))
isnan, isinf = _real_function(Op.ISNAN), _real_function(Op.ISINF)
floor, ceil, trunc, nearbyint = map(_rounding, (Op.FLOOR, Op.CEIL, Op.TRUNC, Op.ROUND))
pow = values.power


def round(x: object, rounding_mode: str = "ties-to-even") -> Value:
    if rounding_mode == "ties-to-even" or not as_value(x).stored.is_float:
        return nearbyint(x)
    if rounding_mode != "ties-away-from-zero":
        raise invalid(f"there is no rounding mode {rounding_mode!r}", "Use ties-to-even or ties-away-from-zero.")
    whole = trunc(x)
    return if_then_else(abs(as_value(x) - whole) >= 0.5, whole + copysign(whole.dtype(1), x), whole)


def copysign(x: object, sign: object) -> Any:
    """In the dtype of `x`, if that is a device float: no other bit of it changes."""
    if not (isinstance(x, Value) and x.stored.is_float and isinstance(sign, Value)):
        return _real_function(Op.COPYSIGN)(x, sign)
    if sign.stored is x.stored and x.stored.bits != 16:
        return _real_function(Op.COPYSIGN)(x, sign)
    source, bits = sign if sign.stored.is_float else values.widened(sign), x.stored.bits
    is_negative = reinterpret(source, f"int{source.stored.bits}") < 0
    size = reinterpret(Value(x.expr), f"uint{bits}") & (1 << bits - 1) - 1
    return reinterpret(if_then_else(is_negative, size | 1 << bits - 1, size), x.stored.name)


def abs(x: object) -> Any:
    return _plain(builtins.abs(as_value(x)), x)


def bitwise_not(x: object) -> Any:
    return _plain(~as_value(x), x)


def min(first: object, *others: object) -> Any:
    return functools.reduce(_binary_function(Op.MIN), others, first)


def max(first: object, *others: object) -> Any:
    return functools.reduce(_binary_function(Op.MAX), others, first)


def clamp(dst: object, min_val: object, max_val: object) -> Any:
    return min(max(dst, min_val), max_val)


def ceildiv(lhs: object, rhs: object) -> Any:
    """The quotient rounded up, whatever the signs."""
    _check_divisor(rhs)
    (a, _), is_index = values.promote([lhs, rhs])
    quotient = ir.ceildiv(values.offset(lhs, "a dividend"), values.offset(rhs, "a divisor"))
    return _plain(Value(ir.cast(quotient, a.dtype), is_index), lhs, rhs)


def align_up(value: object, multiple: object) -> Any:
    return ceildiv(value, multiple) * multiple


def sigmoid(x: object) -> Value:
    return 1 / (1 + exp(-as_value(x)))


def isfinite(x: object) -> Value:
    return ~(isnan(x) | isinf(x))


def if_then_else(cond: object, t: object, f: object) -> Value:
    """Only the chosen arm reads memory."""
    arms, is_index = values.promote([t, f])
    return Value(ir.select(values.condition(cond), *arms), is_index)


def And(a: object, b: object) -> Value:
    return Value(values.condition(a) & values.condition(b))


def Or(a: object, b: object) -> Value:
    return Value(values.condition(a) | values.condition(b))


def Not(a: object) -> Value:
    return Value(~values.condition(a))


def cast(value: object, dtype: Any, round: str = "", sat: bool = True, rbits: object = None) -> Any:
    if round not in ("", "rn") or not sat or rbits is not None:
        raise unsupported(f"T.cast does not support round={round!r}, sat={sat}", "It rounds to nearest and saturates.")
    if isinstance(value, values.Narrow) and getattr(dtype, "lanes", 1) == 1:
        return value.astype(dtype)
    return dtype(value) if getattr(dtype, "lanes", 1) > 1 else dtypes.dtype(dtype)(value)


def Cast(dtype: object, value: object) -> Any:
    return cast(value, dtype)


def reinterpret(value: object, dtype: object) -> Value:
    """The same bits as another dtype of that size. Four bits go to and from the low half of a byte."""
    source, kind = as_value(value).dtype, dtypes.dtype(dtype)
    bits = values.pattern(value, source) if source.code else _narrowed(value)
    if source.bytes != kind.bytes:
        message = f"cannot reinterpret the {source.bits} bits of {source} as the {kind.bits} of {kind}"
        raise invalid(message, "T.cast it to a dtype of that size first.")
    if kind.code:
        return values.Coded(ir.bitcast(bits, uint8) & (1 << kind.bits) - 1, kind)
    return Value(ir.bitcast(bits, kind.stored))


def _limits(dtype: object) -> tuple[float, float]:
    kind = dtypes.dtype(dtype)
    if kind.code:
        return kind.code.limits
    return (-kind.stored.largest, kind.stored.largest) if kind.stored.is_float else kind.stored.limits


def min_value(dtype: object) -> Value:
    """The least finite value."""
    return dtypes.dtype(dtype)(_limits(dtype)[0])


def max_value(dtype: object) -> Value:
    return dtypes.dtype(dtype)(_limits(dtype)[1])


def infinity(dtype: object = "float32") -> Value:
    if not dtypes.dtype(dtype).stored.is_float:
        raise invalid(f"{dtype} has no infinity", "Use T.max_value or T.min_value.")
    if dtypes.dtype(dtype) == "float8_e5m2":  # A cast would saturate.
        return Value(ir.arith.node(Op.BITCAST, (ir.const(0x7C, uint8),), float8_e5m2))
    return dtypes.dtype(dtype)(math.inf)


def nan(dtype: object = "float32", bits: int = 0x7FF8 << 48) -> Value:
    """`bits` choose the sign and payload, as those of a float64."""
    return dtypes.dtype(dtype)(struct.unpack("d", struct.pack("Q", bits))[0])


def index_to_coordinates(index: Any, shape: Sequence[object]) -> list[Any]:
    coordinates = []
    for extent in reversed(shape):
        coordinates.append(index % extent)
        index = index // extent
    return coordinates[::-1]


@dataclass(frozen=True)
class Unevaluated:
    value: object


def meta_var(value: object) -> Any:
    """`name = T.meta_var(value)` names an expression, and leaves its loads where the name is used."""
    return Unevaluated(snapshot(value))


def let(value: object) -> Value:
    """Computes a value here, once, even if it could be inlined."""
    builder, item = current(), as_value(value)
    var = ir.Var.like(builder.take_name("value"), item.expr)
    builder.emit(ir.Let(var, item.expr))
    return Value(var, item.is_index)


def operation(name: str, *operands: object) -> Value:
    """An operation of the IR by its name, with none of the language's own rules."""
    args, is_index = values.promote(operands)
    return Value(ir.apply(Op[name.upper()], *args), is_index)
