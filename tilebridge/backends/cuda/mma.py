"""`mma.sync`: one warp multiplies operands that it holds in registers."""

from __future__ import annotations

from collections.abc import Sequence

from tilebridge.backends.cuda.instructions import Mma
from tilebridge.backends.cuda.operand_layouts import ACCUMULATOR, a_layout, accumulator_dtype, b_layout, family
from tilebridge.backends.cuda.wgmma import WgmmaUnit
from tilebridge.core.ir import Gemm, Issue
from tilebridge.core.ir.dtypes import float16
from tilebridge.core.matrix_units import GemmPlan, MatrixUnit
from tilebridge.core.multiply_add import Atom, AtomPlan
from tilebridge.core.target import Target


class MmaUnit(MatrixUnit):
    def __init__(self, target: Target) -> None:
        self.target = target

    def plan(self, gemm: Gemm, threads: int, by_rows: bool) -> GemmPlan | str:
        a, b = gemm.a.buffer.dtype, gemm.b.buffer.dtype
        kind, features = family(gemm), self.target.features
        if kind is None:
            return f"no tensor cores for {a} times {b} into {gemm.c.buffer.dtype}"
        if threads % self.target.lanes:
            return f"no tensor cores: {threads} threads are not whole warps"
        # Hopper only emulates the 8-bit form, and ptxas 13.0 then misreads operands that it knows to be zero.
        if kind == "fp8" and ("fp8" not in features or "wgmma" in features or gemm.sizes[2] % 32):
            a = b = float16  # Every 8-bit float converts exactly.
        # PTX ISA, "mma": before sm_80 the only shape of this family is m16n8k8, for float16.
        halves = 2 if "mma_bf16" in features else 1
        if halves == 1 and a is not float16:
            return f"no tensor cores for {a} on {self.target.arch}"
        instruction = Mma(halves * 16 // a.bytes, a, b)
        atom = Atom(
            f"mma.sync m16n8k{instruction.k}",
            self.target.lanes,
            a_layout(a, halves),
            b_layout(b, halves),
            ACCUMULATOR,
            (a, b, accumulator_dtype(gemm)),
            lambda *registers: (Issue(instruction, registers),),
        )
        return AtomPlan.tiling(atom, gemm, threads, by_rows)


def matrix_units(target: Target) -> Sequence[MatrixUnit]:
    return (WgmmaUnit(target), MmaUnit(target)) if "wgmma" in target.features else (MmaUnit(target),)
