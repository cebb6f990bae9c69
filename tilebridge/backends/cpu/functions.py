"""The operations that LLVM lacks for vectors, as expressions of those that it has.

The float32 functions reduce their argument to a small interval, and evaluate a polynomial that interpolates the exact
function at that interval's Chebyshev points. They are within a few units in the last place.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from tilebridge.backends.cpu.formats import narrowed, widened
from tilebridge.core.ir import TRUE, DType, Expr, Op, Var, apply, bitcast, cast, const, select
from tilebridge.core.ir.dtypes import float16, float32, float64, int32, int64

_ROUNDER = 1.5 * 2**23
"""Adding it leaves the nearest integer in the low bits of a float32."""
_LARGEST_ANGLE = 2.0**20


class Definition(NamedTuple):
    operands: tuple[Var, ...]
    value: Expr
    valid: Expr = TRUE
    """Where this is false, the C library must answer."""


def _fit(function: Callable[[float], float], x: Expr, low: float, high: float, degree: int) -> Expr:
    series = Chebyshev.interpolate(np.vectorize(function), degree, (low, high))
    *rest, highest = map(float, series.convert(kind=Polynomial).coef)
    total: Expr = const(highest, x.dtype)
    for coefficient in reversed(rest):
        total = total * x + coefficient
    return total


def _odd(function: Callable[[float], float], x: Expr, reach: float, degree: int) -> Expr:
    """An odd function with slope 1 at zero."""
    square = x * x
    return x + x * square * _fit(lambda z: (function(z**0.5) / z**0.5 - 1) / z, square, 0, reach**2, degree)


def _small_expm1(x: Expr, degree: int = 5) -> Expr:
    return x + x * x * _fit(lambda r: (math.expm1(r) - r) / r**2 if abs(r) > 1e-8 else 0.5, x, -0.35, 0.35, degree)


def _exponential(x: Expr, base: float = math.e) -> Expr:
    """The power of two is applied in two halves, so that the result can overflow or be subnormal."""
    step = math.log(2, base)
    head = round(step * 4096) / 4096  # Its product with any exponent is exact.
    vanishes = x < -150 * step
    x = select(vanishes, 0.0, select(x > 129 * step, 129 * step, x))
    shifted = x * (1 / step) + _ROUNDER
    whole = shifted - _ROUNDER
    rest = x - whole * head if head == step else x - whole * head - whole * (step - head)
    exponents = bitcast(shifted, int32) + (const(254, int32) - bitcast(const(_ROUNDER, float32), int32))
    half = exponents >> 1
    result = _small_expm1(rest * math.log(base), 4) + 1.0
    return select(vanishes, 0.0, result * bitcast(half << 23, float32) * bitcast(exponents - half << 23, float32))


def _expm1(x: Expr) -> Expr:
    return _signed(select(_abs(x) < 0.35, _small_expm1(x), _exponential(x) - 1.0), x)


def _logarithm(x: Expr, base: float = math.e) -> Expr:
    is_tiny = x < 2.0**-126
    bits = bitcast(select(is_tiny, x * 2.0**23, x), int32)
    exponent = bits - bitcast(const(math.sqrt(0.5), float32), int32) >> 23
    excess = bitcast(bits - (exponent << 23), float32) - 1.0
    ratio = apply(Op.DIV, excess, excess + 2.0)
    square = ratio * ratio
    series = square * _fit(lambda z: 2 * (math.atanh(z**0.5) / z**0.5 - 1) / z, square, 0, 0.0295, 2)
    fraction = (excess - ratio * (excess - series)) * (1 / math.log(base))
    result = (cast(exponent, float32) - select(is_tiny, const(23.0, float32), 0.0)) * math.log(2, base) + fraction
    unusual = select(x.equals(0.0), -math.inf, select(x < 0.0, math.nan, x))
    return select((x > 0.0) & (x < math.inf), result, unusual)


def _log1p(x: Expr) -> Expr:
    near = x + 1.0
    lost = select((near > 0.0) & (near < math.inf), apply(Op.DIV, x - (near - 1.0), near), 0.0)
    return select(x.equals(0.0), x, _logarithm(near) + lost)


def _abs(x: Expr) -> Expr:
    return apply(Op.ABS, x)


def _signed(size: Expr, like: Expr) -> Expr:
    return apply(Op.COPYSIGN, size, like)


def _tanh(x: Expr) -> Expr:
    far = 1.0 - apply(Op.DIV, 2.0, _exponential(_abs(x) * 2.0) + 1.0)
    return _signed(select(_abs(x) < 0.625, _odd(math.tanh, x, 0.625, 4), far), x)


def _hyperbolic(x: Expr, sign: float) -> Expr:
    """By way of the square root of `exp`, which is finite wherever the result is."""
    root = _exponential(_abs(x) * 0.5)
    half = root * 0.5 * root
    return half + apply(Op.DIV, 0.25 * sign, half)


def _erf(x: Expr) -> Expr:
    size = select(_abs(x) > 4.0, 4.0, _abs(x))
    near = size + size * _fit(lambda z: math.erf(z**0.5) / z**0.5 - 1, size * size, 0, 1, 6)
    far = 1.0 - _exponential(_fit(lambda t: math.log(math.erfc(t + 1)), size - 1.0, 0, 3, 9))
    return _signed(select(size < 1.0, near, far), x)


def _sine(x: Expr, phase: float) -> Expr:
    """`sin(x + phase * pi)`. The nearest multiple of pi is taken off in float64, in two parts."""
    wide = cast(x, float64)
    shifted = wide * (1 / math.pi) + phase + 1.5 * 2**52
    turns = shifted - 1.5 * 2**52 - phase
    head = round(math.pi * 2**28) / 2**28
    rest = wide - turns * head - turns * (math.pi - head + math.sin(math.pi))
    result = cast(_odd(math.sin, rest, math.pi / 2, 4), float32)
    result = select((bitcast(shifted, int64) & 1).equals(0), result, -result)
    return result if phase else select(x.equals(0.0), x, result)


POLYNOMIALS: dict[Op, Callable[[Expr], Expr]] = {
    Op.EXP: _exponential,
    Op.EXP2: lambda x: _exponential(x, 2),
    Op.EXP10: lambda x: _exponential(x, 10),
    Op.EXPM1: _expm1,
    Op.LOG: _logarithm,
    Op.LOG2: lambda x: _logarithm(x, 2),
    Op.LOG10: lambda x: _logarithm(x, 10),
    Op.LOG1P: _log1p,
    Op.TANH: _tanh,
    Op.SINH: lambda x: _signed(select(_abs(x) < 1.0, _odd(math.sinh, x, 1, 3), _hyperbolic(x, -1)), x),
    Op.COSH: lambda x: _hyperbolic(x, 1),
    Op.ERF: _erf,
    Op.SIN: lambda x: _sine(x, 0),
    Op.COS: lambda x: _sine(x, 0.5),
}


def _floor_modulo(a: Expr, b: Expr) -> Expr:
    rest = apply(Op.TRUNCMOD, a, b)
    return select(rest.equals(0.0), _signed(rest, b), select((rest < 0.0) ^ (b < 0.0), rest + b, rest))


def _floor_divide(a: Expr, b: Expr) -> Expr:
    """As NumPy does it: the remainder is exact, where the quotient may have been rounded up to an integer."""
    rest, quotient = apply(Op.TRUNCMOD, a, b), apply(Op.DIV, a, b)
    whole = apply(Op.ROUND, apply(Op.DIV, a - rest, b))
    whole = select(apply(Op.NE, rest, 0.0) & ((rest < 0.0) ^ (b < 0.0)), whole - 1.0, whole)
    return select(b.equals(0.0), quotient, select(whole.equals(0.0), _signed(whole, quotient), whole))


_ANY_FLOAT: dict[Op, Callable[..., Expr]] = {
    Op.RSQRT: lambda x: apply(Op.DIV, 1.0, apply(Op.SQRT, x)),
    Op.EXP10: lambda x: apply(Op.POW, 10.0, x),
    Op.ISINF: lambda x: _abs(x).equals(math.inf),
    Op.FLOORMOD: _floor_modulo,
    Op.FLOORDIV: _floor_divide,
    Op.TRUNCDIV: lambda a, b: _floor_divide(a - apply(Op.TRUNCMOD, a, b), b),
}


def is_narrow(dtype: DType) -> bool:
    return dtype.is_float and dtype.bits < 32


def _conversion(x: Var, result: DType) -> Expr | None:
    if float32 not in (x.dtype, result):
        return cast(cast(x, float32), result)
    if float16 in (x.dtype, result):
        return None
    return widened(x) if result is float32 else narrowed(x, result)


@functools.cache
def definition(op: Op, source: DType, result: DType, count: int) -> Definition | None:
    """None for an operation that the emitter prints as it is. Not for SELECT and BITCAST."""
    operands = tuple(Var("operand", source) for _ in range(count))
    value: Expr | None = None
    if op is Op.CAST:
        value = _conversion(operands[0], result) if is_narrow(source) or is_narrow(result) else None
    elif is_narrow(source):
        value = cast(apply(op, *(cast(operand, float32) for operand in operands)), result)
    elif source is float32 and op in POLYNOMIALS:
        valid = ~(_abs(operands[0]) > _LARGEST_ANGLE) if op in (Op.SIN, Op.COS) else TRUE
        return Definition(operands, POLYNOMIALS[op](operands[0]), valid)
    elif source.is_float and op in _ANY_FLOAT:
        value = _ANY_FLOAT[op](*operands)
    return None if value is None else Definition(operands, value)
