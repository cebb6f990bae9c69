"""The scalar operations and their one meaning, as NumPy functions.

Constant folding and the simulator call `compute`; every backend must agree with it.

- Operands have one dtype, except the condition of SELECT. Integers wrap at their own width.
- Floats narrower than 32 bits compute in float32 and round once. A backend may fuse a float32 or float64
  multiply into the add that uses it, and its transcendental functions may differ in the last places.
- MIN and MAX of floats ignore a NaN operand, and hold -0.0 to be less than 0.0.
- Integer division by zero gives an unspecified value and does not trap.
- A shift count is read as unsigned. A count of the width or more shifts every bit out.
- A float converts to an integer towards zero, saturating, with NaN as 0. It converts to an 8-bit float by way of
  float32, saturating at the largest finite value. Anything converts to a 16-bit float by way of float32.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilebridge.core.ir.dtypes import DType, Kind, boolean, float32, unsigned

Array: TypeAlias = NDArray[Any]


class Op(enum.Enum):
    """A value is the operation's name in C's math library, where it has one."""

    ADD = "add"
    SUB = "sub"
    MUL = "mul"
    DIV = "div"
    FLOORDIV = "floordiv"
    FLOORMOD = "floormod"
    TRUNCDIV = "truncdiv"
    TRUNCMOD = "fmod"
    MIN = "fmin"
    MAX = "fmax"
    AND = "and"
    OR = "or"
    XOR = "xor"
    NOT = "not"
    SHL = "shl"
    SHR = "shr"
    LT = "lt"
    LE = "le"
    EQ = "eq"
    NE = "ne"
    NEG = "neg"
    ABS = "fabs"
    SELECT = "select"
    CAST = "cast"
    BITCAST = "bitcast"
    POPCOUNT = "popcount"
    CLZ = "clz"
    FMA = "fma"
    EXP = "exp"
    EXP2 = "exp2"
    EXP10 = "exp10"
    EXPM1 = "expm1"
    LOG = "log"
    LOG2 = "log2"
    LOG10 = "log10"
    LOG1P = "log1p"
    SQRT = "sqrt"
    RSQRT = "rsqrt"
    SIN = "sin"
    COS = "cos"
    TAN = "tan"
    ASIN = "asin"
    ACOS = "acos"
    ATAN = "atan"
    ATAN2 = "atan2"
    SINH = "sinh"
    COSH = "cosh"
    TANH = "tanh"
    ERF = "erf"
    POW = "pow"
    FLOOR = "floor"
    CEIL = "ceil"
    TRUNC = "trunc"
    ROUND = "rint"
    COPYSIGN = "copysign"
    ISNAN = "isnan"
    ISINF = "isinf"

    __hash__ = object.__hash__


PREDICATES = frozenset({Op.LT, Op.LE, Op.EQ, Op.NE, Op.ISNAN, Op.ISINF})


def _truncating_divide(a: Array, b: Array) -> Array:
    return np.floor_divide(a - np.fmod(a, b), b)  # type: ignore[no-any-return]


def _least(a: Array, b: Array) -> Array:
    return np.where(a == b, np.where(np.signbit(a), a, b), np.fmin(a, b)) if a.dtype.kind == "f" else np.minimum(a, b)


def _greatest(a: Array, b: Array) -> Array:
    return np.where(a == b, np.where(np.signbit(a), b, a), np.fmax(a, b)) if a.dtype.kind == "f" else np.maximum(a, b)


def _bits(a: Array) -> Array:
    return a.view(unsigned(8 * a.itemsize).numpy)


def _leading_zeros(a: Array) -> Array:
    smeared = _bits(a)
    for shift in (1, 2, 4, 8, 16, 32):
        smeared = smeared | smeared >> shift
    return 8 * a.itemsize - np.bitwise_count(smeared)


def _fused_multiply_add(a: Array, b: Array, c: Array) -> Array:
    wide = np.longdouble if a.dtype == np.float64 else np.float64
    return a.astype(wide) * b + c  # type: ignore[no-any-return]


_MEANINGS: dict[Op, Callable[..., Any]] = {
    Op.ADD: np.add,
    Op.SUB: np.subtract,
    Op.MUL: np.multiply,
    Op.DIV: np.divide,
    Op.FLOORDIV: np.floor_divide,
    Op.FLOORMOD: np.mod,
    Op.TRUNCDIV: _truncating_divide,
    Op.TRUNCMOD: np.fmod,
    Op.MIN: _least,
    Op.MAX: _greatest,
    Op.AND: np.bitwise_and,
    Op.OR: np.bitwise_or,
    Op.XOR: np.bitwise_xor,
    Op.NOT: np.invert,
    Op.SHL: np.left_shift,
    Op.SHR: np.right_shift,
    Op.LT: np.less,
    Op.LE: np.less_equal,
    Op.EQ: np.equal,
    Op.NE: np.not_equal,
    Op.NEG: np.negative,
    Op.ABS: np.abs,
    Op.POPCOUNT: lambda a: np.bitwise_count(_bits(a)),
    Op.CLZ: _leading_zeros,
    Op.FMA: _fused_multiply_add,
    Op.EXP10: lambda a: np.power(10.0, a.astype(np.float64)),
    Op.RSQRT: lambda a: 1 / np.sqrt(a.astype(np.float64)),
    Op.ERF: np.vectorize(math.erf, otypes=[np.float64]),
}


def convert(value: Array, source: DType, result: DType) -> Array:
    """The meaning of CAST."""
    if source is result:
        return value
    if source.is_float and source.bits < 32:
        value = value.astype(np.float32)
    if result is boolean:
        return np.asarray(value != 0)
    if result.is_float and result.bits < 32:
        value = value.astype(np.float32)
        if result.bits == 8:
            value = np.clip(value, -result.largest, result.largest)
    elif source.is_float and result.kind is not Kind.FLOAT:
        low, high = result.limits
        wide = np.nan_to_num(value.astype(np.float64))
        above = wide >= float(high + 1)
        inside = np.where(above, 0, np.maximum(wide, float(low))).astype(result.numpy)
        return np.where(above, np.asarray(high, result.numpy), inside)
    return np.asarray(value).astype(result.numpy)


def compute(op: Op, operands: Sequence[Array], source: DType, result: DType) -> Array:
    """`op` applied to arrays of dtype `source`. Callers silence NumPy's warnings with `np.errstate`."""
    if op is Op.CAST:
        return convert(operands[0], source, result)
    if op is Op.BITCAST:
        return operands[0].view(result.numpy)
    if op is Op.SELECT:
        return np.where(*operands)
    meaning = _MEANINGS.get(op) or getattr(np, op.value)
    if source.is_float and source.bits < 32:
        wide = np.asarray(meaning(*(operand.astype(np.float32) for operand in operands)))
        return wide if result is boolean else convert(wide, float32, result)
    return np.asarray(meaning(*operands), result.numpy)
