"""Which dtypes the tensor cores take, and how one warp holds their operands.

PTX ISA, "Matrix Fragments for mma.m16n8k*" and "Register Fragments" of wgmma, which stacks four warps' worth. In each
8 x 8 block of 32-bit words, four neighbouring lanes share a row.
"""

from __future__ import annotations

from tilebridge.core.ir import DType, Gemm
from tilebridge.core.ir.dtypes import bfloat16, float8_e4m3fn, float8_e5m2, float16, float32, int8, int32, uint8
from tilebridge.core.layout import Layout

_FAMILIES = {
    float16: "fp16",
    bfloat16: "bf16",
    float32: "tf32",
    float8_e4m3fn: "fp8",
    float8_e5m2: "fp8",
    int8: "int8",
    uint8: "int8",
}


def family(gemm: Gemm) -> str | None:
    """The kind of instruction that multiplies the operands as the user asked, if there is one."""
    kind, c = _FAMILIES.get(gemm.a.buffer.dtype), gemm.c.buffer.dtype
    if kind != _FAMILIES.get(gemm.b.buffer.dtype) or (kind == "tf32" and not gemm.tf32):
        return None
    return kind if c.bits <= 32 and c.is_integer == (kind == "int8") else None


def accumulator_dtype(gemm: Gemm) -> DType:
    return int32 if gemm.a.buffer.dtype.is_integer else float32


def _block(per_lane: int) -> Layout:
    return Layout.single(2).repeat(1, per_lane).spread(1, 4, stride=1).spread(0, 8, stride=4)


ACCUMULATOR = _block(2).repeat(0, 2)


def a_layout(dtype: DType, halves: int = 2) -> Layout:
    return _block(4 // dtype.bytes).repeat(0, 2).repeat(1, halves)


def b_layout(dtype: DType, halves: int = 2) -> Layout:
    """Of the transpose, N by K."""
    return _block(4 // dtype.bytes).repeat(1, halves)
