"""Scalars in CUDA C++ with no header: NVRTC's built-in functions, and PTX for the narrow floats.

Which architecture has which form of `cvt`, `add` and `min` is in the "Target ISA Notes" of each in the PTX ISA.
"""

from __future__ import annotations

from collections.abc import Sequence

from tilebridge.backends.cuda.ptx import inline
from tilebridge.backends.cuda.targets import capability
from tilebridge.core.cfamily import TYPE_NAMES, Dialect, Term, binary, call, choose, converted, literal, verbatim
from tilebridge.core.ir import DType, Op
from tilebridge.core.ir.dtypes import (
    Kind,
    bfloat16,
    float8_e5m2,
    float16,
    float32,
    float64,
    int32,
    int64,
    uint16,
    uint32,
    uint64,
)
from tilebridge.core.options import Options
from tilebridge.core.target import Target

_APPROXIMATIONS = {Op.EXP2: "ex2", Op.LOG2: "lg2", Op.SQRT: "sqrt", Op.RSQRT: "rsqrt", Op.SIN: "sin", Op.COS: "cos"}


def ptx_type(dtype: DType) -> str:
    if dtype.is_float:
        return f"f{dtype.bits}" if dtype.bits >= 32 else TYPE_NAMES[dtype]
    return f"{'s' if dtype.kind is Kind.SIGNED else 'u'}{dtype.bits}"


class CudaDialect(Dialect):
    function_prefix = "static __device__ __forceinline__"

    def __init__(self, target: Target, options: Options) -> None:
        super().__init__()
        self._capability = capability(target)
        self._has_fp8 = "fp8" in target.features
        self._fast_math = options.fast_math
        self._approximations = options.approximate

    def _pure(self, text: str, args: Sequence[Term], result: DType, name: str = "") -> Term:
        return inline(self, text, *args, result=result, kind="pure", name=name)

    def bitcast(self, value: Term, dtype: DType) -> Term:
        if dtype is float32:
            return call("__uint_as_float", (converted(value, uint32),), dtype)
        if dtype is float64:
            return call("__longlong_as_double", (converted(value, int64),), dtype)
        if value.dtype is float32:
            return converted(call("__float_as_uint", (value,), uint32), dtype)
        return converted(call("__double_as_longlong", (value,), int64), dtype)

    def count_bits(self, op: Op, value: Term) -> Term:
        assert value.dtype
        return call(("__popc" if op is Op.POPCOUNT else "__clz") + "ll" * (value.dtype.bits == 64), (value,), int32)

    def wide_product(self, a: Term, b: Term) -> Term:
        # From C, NVVM makes one multiplication for each half that is used, and an addition besides.
        return self._pure("mul.wide.u32 $r, $0, $1;", (a, b), uint64)

    def operation(self, op: Op, args: Sequence[Term], dtype: DType) -> Term:
        if op in (Op.MIN, Op.MAX):
            # The instructions already ignore a NaN and order the zeros.
            return call(self.library(op.value, dtype), args, dtype)
        is_loose = dtype is float32 and (self._fast_math or op.name in self._approximations)
        if is_loose and op is Op.DIV and not self._fast_math:
            return self._pure("div.full.f32 $r, $0, $1;", args, float32)
        approximate = self.approximation(op, args) if is_loose else None
        if approximate is None and dtype is float32 and op in (Op.EXP, Op.EXP2):
            # A function of ours is computed ahead of a choice. These few instructions cost less than a branch.
            return self.function(op.value, args, dtype, f"return {self.library(op.value, dtype)}(a);")
        return approximate or super().operation(op, args, dtype)

    def approximation(self, op: Op, args: Sequence[Term]) -> Term | None:
        if op in _APPROXIMATIONS:
            return self._pure(f"{_APPROXIMATIONS[op]}.approx.ftz.f32 $r, $0;", args, float32)
        if op is Op.TANH:
            return self._pure("tanh.approx.f32 $r, $0;", args, float32)
        return super().approximation(op, args)

    def reciprocal(self, value: Term) -> Term:
        return self._pure("rcp.approx.ftz.f32 $r, $0;", (value,), float32)

    def narrow_operation(self, op: Op, args: Sequence[Term], dtype: DType) -> Term | None:
        # Rounding a sum or product twice, by way of float32, gives the same bits as rounding it once. The explicit
        # `.rn` keeps the assembler from fusing a multiply into an add.
        kind = ptx_type(dtype)
        if op in (Op.ADD, Op.SUB, Op.MUL) and (dtype is float16 or (dtype is bfloat16 and self._capability >= 90)):
            return self._pure(f"{op.value}.rn.{kind} $r, $0, $1;", args, dtype)
        if op in (Op.MIN, Op.MAX) and dtype.bits == 16 and self._capability >= 80:
            return self._pure(f"{op.name.lower()}.{kind} $r, $0, $1;", args, dtype)
        return super().narrow_operation(op, args, dtype)

    def saturate(self, value: Term, dtype: DType) -> Term:
        assert value.dtype
        result = dtype if dtype.bits >= 32 else int32 if dtype.kind is Kind.SIGNED else uint32
        text = f"cvt.rzi.{ptx_type(result)}.{ptx_type(value.dtype)} $r, $0;"
        term = self._pure(text, (value,), result)
        if result is not dtype:
            # ptxas takes the narrow forms' results to be sign-extended, and an H100 has given values that were not.
            low, high = (literal(limit, result) for limit in dtype.limits)
            term = call("min", (call("max", (term, low), result), high), result)
        if 64 in (dtype.bits, value.dtype.bits):
            # These forms give a NaN as the sign bit alone.
            return choose(binary(value, "==", value), term, literal(0, result))
        return term

    def integer_to_float32(self, value: Term, low: int, high: int) -> Term:
        # A small integer dropped into the fraction of a large float costs an add, where `cvt` runs at an eighth of
        # the rate or so (CUDA C++ Programming Guide, "Arithmetic Instructions").
        if low >= 0 and high < 1 << 23:
            biased, bias = binary(converted(value, uint32), "|", 0x4B000000), "8388608.0f"
        elif max(-low, high) < 1 << 22:
            biased, bias = binary(converted(value, uint32), "+", 0x4B400000), "12582912.0f"
        else:
            return converted(value, float32)
        return binary(self.bitcast(biased, float32), "-", verbatim(bias))

    def widen(self, value: Term, dtype: DType) -> Term:
        if dtype is float16:
            return self._pure("cvt.f32.f16 $r, $0;", (value,), float32)
        if dtype is bfloat16:
            # As a shift, the upper half of a word takes two instructions.
            return self._pure("mov.b32 $r, {0, $0};", (value,), float32, "widen_bf16")
        if dtype is float8_e5m2:
            return self.widen(converted(binary(converted(value, uint32), "<<", 8), float16), float16)
        if dtype.bits == 8 and self._has_fp8:
            pair = self._pure("cvt.rn.f16x2.e4m3x2 $r, $0;", (converted(value, uint16),), uint32)
            return self.widen(converted(pair, float16), float16)
        return super().widen(value, dtype)

    def narrow(self, value: Term, dtype: DType) -> Term:
        kind = ptx_type(dtype)
        if dtype is float16 or (dtype is bfloat16 and self._capability >= 80):
            return self._pure(f"cvt.rn.{kind}.f32 $r, $0;", (value,), dtype)
        if dtype.bits == 8 and self._has_fp8:
            return converted(self._pure(f"cvt.rn.satfinite.{kind}x2.f32 $r, 0f00000000, $0;", (value,), uint16), dtype)
        return super().narrow(value, dtype)
