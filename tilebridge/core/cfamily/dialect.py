"""The scalar half of a backend's printer: types, conversions and float functions, with portable defaults."""

from __future__ import annotations

import string
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tilebridge.core.cfamily.sharing import INDENT
from tilebridge.core.cfamily.terms import TYPE_NAMES, Term, binary, call, choose, converted, literal, prefix, verbatim
from tilebridge.core.ir import DType, Op, Space, dtypes
from tilebridge.core.ir.dtypes import bfloat16, float32, int32, uint32, unsigned

_OPERATORS = {Op.ADD: "+", Op.SUB: "-", Op.MUL: "*", Op.DIV: "/"}
_SCALED_ARGUMENTS = {Op.EXP: "1.442695041f", Op.EXP10: "3.321928095f"}
_SCALED_RESULTS = {Op.LOG: "0.693147181f", Op.LOG10: "0.301029996f"}


@dataclass(frozen=True)
class _Format:
    """A narrow float. The last three are bit patterns without the sign."""

    fraction: int
    bias: int
    largest: int
    overflow: int
    nan: int


_FORMATS = {
    dtypes.float16: _Format(10, 15, largest=0x7BFF, overflow=0x7C00, nan=0x7E00),
    dtypes.float8_e5m2: _Format(2, 15, largest=0x7B, overflow=0x7B, nan=0x7E),
    dtypes.float8_e4m3fn: _Format(3, 7, largest=0x7E, overflow=0x7E, nan=0x7F),
}


class Dialect:
    """One object serves one source file, and collects the definitions that its functions need."""

    int64_name = "long long"
    function_prefix = "static inline"
    """Precedes each helper function."""

    def __init__(self) -> None:
        self._used: dict[str, None] = {}
        self._names: dict[tuple[str, str], str] = {}
        self._taken: set[str] = set()

    def require(self, definition: str) -> None:
        """Puts `definition` before the kernels, once."""
        self._used[definition] = None

    def source(self, functions: Iterable[str]) -> str:
        """The whole file."""
        printed = list(functions)
        types = [
            "typedef signed char i8;",
            "typedef short i16;",
            f"typedef {self.int64_name} i64;",
            "typedef unsigned char u8, e4m3, e5m2;",
            "typedef unsigned short u16, f16, bf16;",
            "typedef unsigned int u32;",
            f"typedef unsigned {self.int64_name} u64;",
        ]
        return "\n\n".join(["\n".join(types), *self._used, *printed]) + "\n"

    def pointer(self, element: str, space: Space) -> str:
        """The type of a pointer to `element` in this space."""
        return f"{element}*"

    def define(
        self, name: str, parameters: Sequence[str], args: Sequence[Term], dtype: DType | str | None, body: str
    ) -> Term:
        """A call of a helper function, which joins the file if the call does. A taken name gets a number.

        A result that is no scalar is given as the name of its type.
        """
        rest = f"({', '.join(parameters)}) {{\n{textwrap.indent(body, INDENT)}\n}}"
        if (name, rest) not in self._names:
            unique = name if name not in self._taken else f"{name}_{len(self._names)}"
            self._taken.add(unique)
            self._names[name, rest] = f"tb_{unique}"
        name = self._names[name, rest]
        result, scalar = (TYPE_NAMES[dtype], dtype) if isinstance(dtype, DType) else (dtype or "void", None)
        return call(name, args, scalar, f"{self.function_prefix} {result} {name}{rest}")

    def function(self, name: str, args: Sequence[Term], dtype: DType, body: str) -> Term:
        """As `define`, for a function of scalars that `body` knows as `a`, `b` and so on."""
        types = [TYPE_NAMES[arg.dtype] for arg in args if arg.dtype]
        parameters = [f"{kind} {letter}" for kind, letter in zip(types, string.ascii_lowercase, strict=False)]
        return self.define(f"{name}_{types[0]}", parameters, args, dtype, body)

    def bitcast(self, value: Term, dtype: DType) -> Term:
        """Between a float and an integer of 32 or 64 bits."""
        assert value.dtype
        union = f"union {{ {TYPE_NAMES[value.dtype]} from; {TYPE_NAMES[dtype]} to; }} both = {{a}};"
        return self.function(f"as_{TYPE_NAMES[dtype]}", (value,), dtype, f"{union}\nreturn both.to;")

    def count_bits(self, op: Op, value: Term) -> Term:
        """POPCOUNT or CLZ of a u32 or u64, as an int."""
        assert value.dtype
        suffix = "ll" * (value.dtype.bits == 64)
        if op is Op.POPCOUNT:
            return call(f"__builtin_popcount{suffix}", (value,), int32)
        return self.function("clz", (value,), int32, f"return a ? __builtin_clz{suffix}(a) : {value.dtype.bits};")

    def wide_product(self, a: Term, b: Term) -> Term:
        """Of two u32, as a u64."""
        return binary(converted(a, dtypes.uint64), "*", converted(b, dtypes.uint64))

    def library(self, name: str, dtype: DType) -> str:
        """The spelling of a function of C's math library, for float32 or float64."""
        return name + "f" * (dtype is float32)

    def operation(self, op: Op, args: Sequence[Term], dtype: DType) -> Term:
        """Any operation on float32 or float64 but a comparison, a choice or a conversion."""
        a, b = args[0], args[-1]
        match op:
            case Op.ADD | Op.SUB | Op.MUL | Op.DIV:
                return binary(a, _OPERATORS[op], b)
            case Op.NEG:
                return prefix("-", a, dtype)
            case Op.ISNAN:
                return binary(a, "!=", a)
            case Op.ISINF:
                infinity = literal(0xFF << 23 if dtype is float32 else 0x7FF << 52, unsigned(dtype.bits))
                return binary(self.operation(Op.ABS, args, dtype), "==", self.bitcast(infinity, dtype))
            case Op.MIN | Op.MAX:
                x, y = (self.bitcast(arg, unsigned(dtype.bits)) for arg in args)
                zero = self.bitcast(binary(x, "|" if op is Op.MIN else "&", y), dtype)
                return choose(binary(a, "==", b), zero, call(self.library(op.value, dtype), args, dtype))
            case Op.FLOORDIV | Op.FLOORMOD:
                return self.function(op.value, args, dtype, self._flooring(op, dtype))
            case Op.TRUNCDIV:
                whole = binary(a, "-", self.operation(Op.TRUNCMOD, args, dtype))
                return self.operation(Op.FLOORDIV, (whole, b), dtype)
        return call(self.library(op.value, dtype), args, dtype)

    def approximation(self, op: Op, args: Sequence[Term]) -> Term | None:
        """For a subclass with fast math: float32 operations in terms of its EXP2, its LOG2 and its `reciprocal`."""
        a, b = args[0], args[-1]
        if op in _SCALED_ARGUMENTS:
            return self.operation(Op.EXP2, (binary(a, "*", verbatim(_SCALED_ARGUMENTS[op])),), float32)
        if op in _SCALED_RESULTS:
            return binary(self.operation(Op.LOG2, args, float32), "*", verbatim(_SCALED_RESULTS[op]))
        if op is Op.DIV:
            # Written as a product, so that divisions by one value share its reciprocal.
            constant = b.args == () and b.var is None
            return binary(a, "*", Dialect.reciprocal(self, b) if constant else self.reciprocal(b))
        return None

    def reciprocal(self, value: Term) -> Term:
        """Of a float32. It may be approximate."""
        return binary(verbatim("1.0f", float32), "/", value)

    def _flooring(self, op: Op, dtype: DType) -> str:
        kind = TYPE_NAMES[dtype]
        fmod, floor, copysign = (self.library(name, dtype) for name in ("fmod", "floor", "copysign"))
        start = (
            f"const {kind} rest = {fmod}(a, b), zero = 0;\nconst bool crosses = rest != 0 && (rest < 0) != (b < 0);\n"
        )
        if op is Op.FLOORMOD:
            return f"{start}return rest == 0 ? {copysign}(zero, b) : crosses ? rest + b : rest;"
        return (
            f"{start}const {kind} near = (a - rest) / b - crosses, below = {floor}(near);\n"
            f"return b == 0 ? a / b : near == 0 ? {copysign}(zero, a / b) : below + (near - below > 0.5f);"
        )

    def narrow_operation(self, op: Op, args: Sequence[Term], dtype: DType) -> Term | None:
        """An operation on narrow floats, where there is a better way to the same bits than through float32."""
        if dtype.bits == 16 and op in (Op.NEG, Op.ABS):
            bits = converted(args[0], uint32)
            return converted(binary(bits, "^", 0x8000) if op is Op.NEG else binary(bits, "&", 0x7FFF), dtype)
        return None

    def saturate(self, value: Term, dtype: DType) -> Term:
        """A float32 or float64 as an integer."""
        low, high = dtype.limits
        least, greatest = (literal(limit, dtype).template for limit in dtype.limits)
        kind = TYPE_NAMES[dtype]
        body = f"return a != a ? 0 : a <= {low}.0f ? {least} : a >= {high + 1}.0f ? {greatest} : ({kind})a;"
        return self.function(f"to_{kind}", (value,), dtype, body)

    def integer_to_float32(self, value: Term, low: int, high: int) -> Term:
        """An integer between `low` and `high`, on its way to a narrow float."""
        return converted(value, float32)

    def widen(self, value: Term, dtype: DType) -> Term:
        """A narrow float as float32."""
        bits = converted(value, uint32)
        if dtype is bfloat16:
            return self.bitcast(binary(bits, "<<", 16), float32)
        form, sign = _FORMATS[dtype], 1 << dtype.bits - 1
        magnitude = binary(bits, "&", sign - 1)
        moved = binary(magnitude, "<<", 23 - form.fraction)
        step = verbatim(f"{2.0 ** (1 - form.bias - form.fraction)}f", float32)
        subnormal = self.bitcast(binary(converted(magnitude, float32), "*", step), uint32)
        normal = binary(moved, "+", 127 - form.bias << 23)
        finite = choose(binary(magnitude, "<", 1 << form.fraction), subnormal, normal)
        result = choose(binary(magnitude, "<=", form.largest), finite, binary(moved, "|", 0xFF << 23))
        return self.bitcast(binary(result, "|", binary(binary(bits, "&", sign), "<<", 32 - dtype.bits)), float32)

    def narrow(self, value: Term, dtype: DType) -> Term:
        """A float32 as a narrow float, rounded to the nearest and to even."""
        name, bits = f"round_to_{TYPE_NAMES[dtype]}", self.bitcast(value, uint32)
        if dtype is bfloat16:
            body = "return (a & 0x7fffffff) > 0x7f800000 ? 0x7fff : (a + 0x7fff + (a >> 16 & 1)) >> 16;"
            return self.function(name, (bits,), dtype, body)
        form = _FORMATS[dtype]
        body = f"""\
const u32 sign = a >> 31 << {dtype.bits - 1}, magnitude = a & 0x7fffffff;
if (magnitude > 0x7f800000) return sign | {form.nan:#x};
const int exponent = (int)(magnitude >> 23) - {128 - form.bias};
if (exponent < {-form.fraction - 1}) return sign;
const int dropped = {23 - form.fraction} + (exponent < 0 ? -exponent : 0);
const u32 digits = (magnitude & 0x7fffff) + ((exponent < 0 ? 1u : exponent + 1u) << 23);
const u32 rounded = (digits + (1u << (dropped - 1)) - 1 + (digits >> dropped & 1)) >> dropped;
return sign | (rounded > {form.largest:#x} ? {form.overflow:#x} : rounded);"""
        return self.function(name, (bits,), dtype, body)
