"""The dtypes that no machine computes in: how each one's bit patterns map to the values of a wider dtype.

>>> from tilebridge.core import ir
>>> fp4 = CODES["float4_e2m1fn"]
>>> [fp4.decode(fp4.encode(ir.const(x, float32))) for x in (0.25, 0.3, -2.5, 3.5, 100.0)]
[0.0, 0.5, -2.0, 4.0, 6.0]
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from tilebridge.core import ir
from tilebridge.core.ir import DType, Expr, Op
from tilebridge.core.ir.dtypes import float16, float32, int8, uint8, uint16, uint32


@dataclass(frozen=True)
class Code:
    """A pattern is the low `bits` of a uint8. `arrays` names the dtypes of arguments; outputs get the first."""

    bits: int
    wide: DType
    encode: Callable[[Expr], Expr]
    decode: Callable[[Expr], Expr]
    arrays: tuple[str, ...]
    limits: tuple[float, float]


def _low_half(value: Expr) -> Expr:
    return ir.cast(ir.cast(value, int8), uint8) & 15


def _encode_e2m1(value: Expr) -> Expr:
    """To nearest even, saturating. Adding a power of two whose last place is the step between values rounds."""
    single = ir.cast(value, float32)
    size = ir.minimum(ir.apply(Op.ABS, single), 6.0)
    exponent = ir.maximum(ir.bitcast(size, uint32) >> 23, 127) - 127
    steps = ir.bitcast(size + ir.bitcast(exponent + 149 << 23, float32), uint32) & 7
    return ir.cast(steps + 2 * exponent | ir.bitcast(single, uint32) >> 28 & 8, uint8)


def _decode_e2m1(pattern: Expr) -> Expr:
    """Placed at the low end of a float16's exponent, the pattern is the value over 2^14, subnormals included."""
    bits = ir.cast(pattern, uint16)
    return ir.bitcast((bits & 7) << 9 | (bits & 8) << 12, float16) * 16384.0


def _encode_e8m0(value: Expr) -> Expr:
    """The magnitude, rounded up to a power of two and saturating."""
    single = ir.cast(value, float32)
    size = ir.bitcast(single, uint32) & 0x7FFFFFFF
    pattern = ir.select(size <= 0x400000, ir.const(0, uint32), ir.minimum(size + 0x7FFFFF >> 23, 254))
    return ir.cast(ir.select(ir.apply(Op.ISNAN, single), ir.const(255, uint32), pattern), uint8)


def _decode_e8m0(pattern: Expr) -> Expr:
    bits = ir.cast(pattern, uint32)
    return ir.bitcast(bits << 23 | ir.select(bits.equals(0) | bits.equals(255), ir.const(1 << 22, uint32), 0), float32)


CODES = {
    "int4": Code(4, int8, _low_half, lambda pattern: ir.cast(pattern << 4, int8) >> 4, ("int8", "uint8"), (-8, 7)),
    "uint4": Code(4, uint8, _low_half, lambda pattern: pattern & 15, ("uint8", "int8"), (0, 15)),
    "float4_e2m1fn": Code(4, float16, _encode_e2m1, _decode_e2m1, ("float4_e2m1fn_x2", "int8", "uint8"), (-6, 6)),
    "float8_e8m0fnu": Code(8, float32, _encode_e8m0, _decode_e8m0, ("float8_e8m0fnu", "uint8"), (2.0**-127, 2.0**127)),
}
