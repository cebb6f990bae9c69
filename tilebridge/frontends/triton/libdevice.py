"""libdevice, under NVIDIA's names, in terms of the IR's operations, so that it runs on every target."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable

from tilebridge.core.ir import Expr, Op, apply, bitcast, cast, const, dtypes, select
from tilebridge.core.ir.dtypes import float32, float64, int32, int64, uint32, uint64, unsigned
from tilebridge.frontends.triton.builder import Builder
from tilebridge.frontends.triton.elementwise import as_unsigned, elementwise, high_product
from tilebridge.frontends.triton.foreign import call_library

_SAME = ["exp", "exp2", "exp10", "expm1", "log", "log2", "log10", "log1p", "sqrt", "rsqrt", "sin", "cos", "tan"]
_SAME += ["asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh", "erf", "pow", "floor", "ceil", "trunc", "rint"]
_SAME += ["copysign", "isnan", "isinf", "fma", "fmod", "fabs"]
_OPS = {
    **{name: Op(name) for name in _SAME},
    **{f"{width}{op.value}_rn": op for width in "fd" for op in (Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.SQRT)},
    "abs": Op.ABS,
    "llabs": Op.ABS,
    "nearbyint": Op.ROUND,
    "fma_rn": Op.FMA,
    "fmaf_rn": Op.FMA,
    "clz": Op.CLZ,
    "clzll": Op.CLZ,
    "popc": Op.POPCOUNT,
    "popcll": Op.POPCOUNT,
    "llrint": Op.ROUND,
    "fdivide": Op.DIV,
    "frsqrt_rn": Op.RSQRT,
}
_ROUNDINGS = {"rn": Op.ROUND, "rz": Op.TRUNC, "rd": Op.FLOOR, "ru": Op.CEIL}
_INTEGERS = {"int": int32, "uint": uint32, "ll": int64, "ull": uint64}

_abs, _sqrt, _log1p, _is_nan = (functools.partial(apply, op) for op in (Op.ABS, Op.SQRT, Op.LOG1P, Op.ISNAN))


def _bits(x: Expr) -> Expr:
    return bitcast(x, dtypes.DTYPES[f"int{x.dtype.bits}"])


def _over(a: Expr | float, b: Expr | float) -> Expr:
    return apply(Op.DIV, a, b)


def _signed_as(magnitude: Expr, x: Expr) -> Expr:
    return apply(Op.COPYSIGN, magnitude, x)


def _round(x: Expr) -> Expr:
    """Ties go away from zero."""
    whole = apply(Op.TRUNC, x)
    return select(_abs(x - whole) >= 0.5, whole + _signed_as(const(1, x.dtype), x), whole)


def _beyond(x: Expr, moderate: Expr) -> Expr:
    """For the inverse hyperbolic functions, whose squares would overflow."""
    return select(x > 2.0**28, apply(Op.LOG, x) + math.log(2), moderate)


def _asinh(x: Expr) -> Expr:
    a = _abs(x)
    return _signed_as(_beyond(a, _log1p(a + _over(a * a, 1 + _sqrt(1 + a * a)))), x)


def _acosh(x: Expr) -> Expr:
    return select(x < 1, math.nan, _beyond(x, _log1p(x - 1 + _sqrt((x - 1) * (x + 1)))))


def _norm(*sides: Expr) -> Expr:
    longest = functools.reduce(functools.partial(apply, Op.MAX), map(_abs, sides))
    squares = functools.reduce(Expr.__add__, [_over(side, longest) * _over(side, longest) for side in sides])
    plain = functools.reduce(Expr.__add__, map(_abs, sides))
    return select(apply(Op.ISINF, longest), longest, select(longest > 0, longest * _sqrt(squares), plain))


def _next_after(x: Expr, y: Expr) -> Expr:
    step = select((x < y).equals(x > 0), _bits(x) + 1, _bits(x) - 1)
    least = _signed_as(select(x.equals(0), bitcast(const(1, step.dtype), x.dtype), x), y)
    moved = select(x.equals(0), least, bitcast(step, x.dtype))
    return select(_is_nan(x) | _is_nan(y), math.nan, select(x.equals(y), y, moved))


def _scaled(x: Expr, power: Expr) -> Expr:
    """In three exact steps, none of which leaves the range of float64."""
    power, total = cast(apply(Op.MIN, apply(Op.MAX, power, -2200), 2200), int64), cast(x, float64)
    for part in (power // 3, power // 3, power - power // 3 * 2):
        total = total * bitcast(part + 1023 << 52, float64)
    return cast(total, x.dtype)


def _reversed_bits(x: Expr) -> Expr:
    bits, width = as_unsigned(x), x.dtype.bits
    for step in (1 << n for n in range(width.bit_length() - 1)):
        mask = ((1 << width) - 1) // ((1 << step) + 1)
        bits = (bits & mask) << step | (bits >> step) & mask
    return bits


def _signed_high_product(a: Expr, b: Expr) -> Expr:
    return high_product(a, b) - select(a < 0, b, 0) - select(b < 0, a, 0)


def _permuted_bytes(x: Expr, y: Expr, choice: Expr) -> Expr:
    both = cast(as_unsigned(y), uint64) << 32 | cast(as_unsigned(x), uint64)
    picked = [(both >> cast((choice >> 4 * n & 7) * 8, uint64) & 255) << 8 * n for n in range(4)]
    return functools.reduce(Expr.__or__, picked)


_COMPOSED: dict[str, Callable[..., Expr]] = {
    "round": _round,
    "llround": _round,
    "asinh": _asinh,
    "acosh": _acosh,
    "atanh": lambda x: _signed_as(_log1p(_over(_abs(x) * 2, 1 - _abs(x))) * 0.5, x),
    "fdim": lambda x, y: select(x <= y, 0, x - y),
    "finite": lambda x: _abs(x) < math.inf,
    "isfinite": lambda x: _abs(x) < math.inf,
    "signbit": lambda x: _bits(x) < 0,
    "saturate": lambda x: apply(Op.MIN, apply(Op.MAX, x, 0), 1),
    "powi": lambda x, n: apply(Op.POW, x, cast(n, x.dtype)),
    "nextafter": _next_after,
    **dict.fromkeys(("hypot", "norm3d", "norm4d"), _norm),
    **dict.fromkeys(("rhypot", "rnorm3d", "rnorm4d"), lambda *sides: _over(1, _norm(*sides))),
    **dict.fromkeys(("frcp_rn", "drcp_rn"), lambda x: _over(1, x)),
    **dict.fromkeys(("ldexp", "scalbn"), _scaled),
    **dict.fromkeys(("brev", "brevll"), _reversed_bits),
    **dict.fromkeys(("ffs", "ffsll"), lambda x: select(x.equals(0), 0, apply(Op.POPCOUNT, x ^ x - 1))),
    **dict.fromkeys(("mulhi", "mul64hi"), _signed_high_product),
    **dict.fromkeys(("umulhi", "umul64hi"), high_product),
    **dict.fromkeys(("float_as_int", "float_as_uint", "double_as_longlong"), _bits),
    **dict.fromkeys(("int_as_float", "uint_as_float"), lambda x: bitcast(x, float32)),
    "longlong_as_double": lambda x: bitcast(x, float64),
    "double2hiint": lambda x: _bits(x) >> 32,
    "double2loint": _bits,
    "hiloint2double": lambda high, low: bitcast(cast(high, int64) << 32 | cast(as_unsigned(low), int64), float64),
    "byte_perm": _permuted_bytes,
}


def _converted(name: str, args: tuple[Expr, ...]) -> Expr | None:
    """Such as float2int_rz. The result still has to be cast to its dtype."""
    match = re.fullmatch(r"([a-z]+)2([a-z]+)_(r[nzdu])", name)
    if match and match[2] in _INTEGERS:
        return cast(apply(_ROUNDINGS[match[3]], args[0]), _INTEGERS[match[2]])
    if match and match[3] == "rn":
        return cast(args[0], unsigned(args[0].dtype.bits)) if match[1].startswith("u") else args[0]
    return None


@elementwise("tt.extern_elementwise")
def _call(builder: Builder, *args: Expr) -> Expr:
    symbol, dtype = builder.op.text("symbol"), builder.dtype(builder.op.type)
    if not symbol.startswith("__nv_"):
        raise builder.refuse(f"of {symbol}", "Of external libraries, only triton.language.extra.libdevice is known.")
    plain = symbol.removeprefix("__nv_").removeprefix("fast_")
    # A last letter may give the width.
    name = next((each for each in (plain, re.sub("[fd]$", "", plain)) if each in _OPS or each in _COMPOSED), plain)
    builder.forbids_fusion |= bool(re.fullmatch("[fd](add|sub|mul)_rn", name))
    if name in _OPS:
        (builder.approximate if "fast_" in symbol else builder.precise).add(_OPS[name])
        return cast(apply(_OPS[name], *args), dtype)
    value = _COMPOSED[name](*args) if name in _COMPOSED else _converted(name, args)
    return call_library(builder, symbol, args) if value is None else cast(value, dtype)
