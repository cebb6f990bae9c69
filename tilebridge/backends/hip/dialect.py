"""Scalars in HIP C++ with no header: clang's built-in functions, and OCML for those that LLVM only approximates."""

from __future__ import annotations

from collections.abc import Sequence

from tilebridge.core.cfamily import TYPE_NAMES, Dialect, Term, binary, call, choose, converted, literal, verbatim
from tilebridge.core.ir import DType, Op
from tilebridge.core.ir.dtypes import float8_e4m3fn, float8_e5m2, float16, float32, uint32
from tilebridge.core.options import Options
from tilebridge.core.target import Target

DEVICE = "__attribute__((device))"

# LLVM's AMDGPU backend expands these precisely by itself, so they need no library.
_BUILT_IN = frozenset({"fabs", "floor", "ceil", "trunc", "rint", "copysign", "fma", "sqrt"})
_BUILT_IN_FLOAT32 = frozenset({"exp", "exp2", "exp10", "log", "log2", "log10"})
_OF_TWO = frozenset({"pow", "atan2", "fmod"})
_HARDWARE = {Op.EXP2: "exp2f", Op.LOG2: "logf", Op.SQRT: "sqrtf", Op.RSQRT: "rsqf"}
_OPERATORS = {Op.ADD: "+", Op.SUB: "-", Op.MUL: "*"}


class HipDialect(Dialect):
    function_prefix = "static inline __attribute__((device, always_inline))"

    def __init__(self, target: Target, options: Options) -> None:
        super().__init__()
        self.target = target
        self.fast_math = options.fast_math

    def vector(self, element: str, count: int) -> str:
        """The name of a vector type, which may alias anything."""
        if count == 1:
            return element
        name = f"{element.strip('_')}x{count}"
        self.require(f"typedef {element} {name} __attribute__((ext_vector_type({count}), may_alias));")
        return name

    def library(self, name: str, dtype: DType) -> str:
        if name in _BUILT_IN or (dtype is float32 and name in _BUILT_IN_FLOAT32):
            return "__builtin_" + super().library(name, dtype)
        kind, function = TYPE_NAMES[dtype], f"__ocml_{name}_f{dtype.bits}"
        self.require(f'extern "C" {DEVICE} {kind} {function}({", ".join([kind] * (1 + (name in _OF_TWO)))});')
        return function

    def bitcast(self, value: Term, dtype: DType) -> Term:
        return reinterpreted(value, TYPE_NAMES[dtype], dtype)

    def operation(self, op: Op, args: Sequence[Term], dtype: DType) -> Term:
        if op in (Op.MIN, Op.MAX):
            # The instructions already ignore a NaN and order the zeros. Older compilers can say only the first.
            exact, loose = (Dialect.library(self, f"__builtin_{op.value}{end}", dtype) for end in ("imum_num", ""))
            body = f"#if __has_builtin({exact})\nreturn {exact}(a, b);\n#else\nreturn {loose}(a, b);\n#endif"
            return self.function(op.name.lower(), args, dtype, body)
        if self.fast_math and dtype is float32 and (approximate := self.approximation(op, args)):
            return approximate
        if op in (Op.EXPM1, Op.LOG1P):  # OCML loses the sign of a zero.
            return choose(binary(args[0], "==", literal(0)), args[0], super().operation(op, args, dtype))
        if op is Op.RSQRT:
            return binary(converted(literal(1), dtype), "/", self.operation(Op.SQRT, args, dtype))
        return super().operation(op, args, dtype)

    def approximation(self, op: Op, args: Sequence[Term]) -> Term | None:
        if op in _HARDWARE:
            return call(f"__builtin_amdgcn_{_HARDWARE[op]}", args, float32)
        return super().approximation(op, args)

    def reciprocal(self, value: Term) -> Term:
        return call("__builtin_amdgcn_rcpf", (value,), float32)

    def narrow_operation(self, op: Op, args: Sequence[Term], dtype: DType) -> Term | None:
        if dtype is float16 and op in _OPERATORS:
            a, b = (f"__builtin_bit_cast(_Float16, {name})" for name in "ab")
            body = (
                f"#pragma clang fp contract(off)\nreturn __builtin_bit_cast(f16, (_Float16)({a} {_OPERATORS[op]} {b}));"
            )
            return self.function(op.value, args, dtype, body)
        return super().narrow_operation(op, args, dtype)

    def widen(self, value: Term, dtype: DType) -> Term:
        if dtype is float16:
            return self.function("widen", (converted(value, float16),), float32, _WIDEN_HALF)
        bits = converted(value, uint32)
        if dtype.bits == 8 and "fp8" in self.target.features:
            return call(
                f"__builtin_amdgcn_cvt_f32_{'bf8' if dtype is float8_e5m2 else 'fp8'}", (bits, literal(0)), float32
            )
        if dtype is float8_e5m2:
            return self.widen(binary(bits, "<<", 8), float16)
        if dtype is float8_e4m3fn:
            # Moved into a float16's fields, every value, subnormal or not, is 256 times too small.
            magnitude = binary(bits, "&", 0x7F)
            fields = choose(binary(magnitude, "==", 0x7F), literal(0x7E00, uint32), binary(magnitude, "<<", 7))
            half = binary(fields, "|", binary(binary(bits, "&", 0x80), "<<", 8))
            return binary(self.widen(half, float16), "*", verbatim("256.0f"))
        return super().widen(value, dtype)

    def narrow(self, value: Term, dtype: DType) -> Term:
        if dtype.bits == 16:
            name, native = TYPE_NAMES[dtype], "_Float16" if dtype is float16 else "__bf16"
            return self.function(
                f"round_to_{name}", (value,), dtype, f"return __builtin_bit_cast({name}, ({native})a);"
            )
        return super().narrow(value, dtype)


_WIDEN_HALF = "return __builtin_bit_cast(_Float16, a);"


def reinterpreted(value: Term, kind: str, dtype: DType | None = None) -> Term:
    """The same bits as the C type `kind`. Arithmetic on a narrow integer gives an int, hence the inner cast."""
    own = f"({TYPE_NAMES[value.dtype]})" if value.dtype and value.dtype.bits < 32 else ""
    return Term(f"__builtin_bit_cast({kind}, {own}({{}}))", dtype, (value,))
