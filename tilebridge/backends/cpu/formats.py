"""bfloat16 and the 8-bit floats, as arithmetic on their bits. They round to nearest, ties to even."""

from __future__ import annotations

from tilebridge.core.ir import DType, Expr, Op, apply, bitcast, cast, const, select
from tilebridge.core.ir.dtypes import bfloat16, float8_e4m3fn, float8_e5m2, float16, float32, uint8, uint16, uint32

# The bits of the fraction, the exponent's bias, and the largest finite value.
_MINIFLOATS = {float8_e4m3fn: (3, 7, 448.0), float8_e5m2: (2, 15, 57344.0)}
_FRACTION, _BIAS = 23, 127


def widened(value: Expr) -> Expr:
    if value.dtype is bfloat16:
        return bitcast(cast(bitcast(value, uint16), uint32) << 16, float32)
    if value.dtype is float8_e5m2:
        return cast(bitcast(cast(bitcast(value, uint8), uint16) << 8, float16), float32)
    fraction, bias, _ = _MINIFLOATS[value.dtype]
    bits = cast(bitcast(value, uint8), uint32)
    size = bits & 0x7F
    normal = bitcast((size << _FRACTION - fraction) + (_BIAS - bias << _FRACTION), float32)
    finite = select(size < 1 << fraction, cast(size, float32) * 2.0 ** (1 - bias - fraction), normal)
    magnitude = select(size.equals(0x7F), float("nan"), finite)
    return bitcast(bitcast(magnitude, uint32) | (bits & 0x80) << 24, float32)


def _rounded(bits: Expr, dropped: int) -> Expr:
    return (bits + (bits >> dropped & 1) + ((1 << dropped - 1) - 1)) >> dropped


def narrowed(value: Expr, dtype: DType) -> Expr:
    """Of a float32. An 8-bit float saturates."""
    bits, is_nan = bitcast(value, uint32), apply(Op.ISNAN, value)
    if dtype is bfloat16:
        return bitcast(cast(select(is_nan, bits >> 16 | 0x40, _rounded(bits, 16)), uint16), dtype)
    fraction, bias, largest = _MINIFLOATS[dtype]
    size = apply(Op.ABS, value)
    size = select(size < largest, size, largest)
    normal = _rounded(bitcast(size, uint32), _FRACTION - fraction) - (_BIAS - bias << fraction)
    # Beside this number, the last place of a float32 is worth one subnormal step.
    anchor = const(2.0 ** (1 - bias - fraction + _FRACTION), float32)
    subnormal = bitcast(size + anchor, uint32) - bitcast(anchor, uint32)
    code = select(is_nan, 0x7F, select(size < 2.0 ** (1 - bias), subnormal, normal))
    return bitcast(cast(code | bits >> 24 & 0x80, uint8), dtype)
