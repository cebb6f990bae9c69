"""MFMA on CDNA and WMMA on RDNA: one wave multiplies operands that it holds in registers.

The instructions spread a column of the result over few lanes, so they are given the transposed problem, and a lane
holds part of one row. Which column of B a lane supplies, and which step of the depth a register stands for, is ours to
choose. The choice gives each lane up to eight neighbours of C, and as many along the depth. So operands load and
results store 16 bytes at a time, and one product feeds the next from the same registers.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

from tilebridge.backends.hip.instructions import JoinHalves, MatrixProduct
from tilebridge.backends.hip.targets import is_cdna
from tilebridge.core.ir import ZERO, Body, Buffer, DType, Gemm, Issue, Run, Space, Stmt
from tilebridge.core.ir.dtypes import (
    bfloat16,
    float8_e4m3fn,
    float8_e5m2,
    float16,
    float32,
    float64,
    int8,
    int32,
    uint8,
)
from tilebridge.core.layout import Axis, Digit, Layout
from tilebridge.core.matrix_units import GemmPlan, MatrixUnit
from tilebridge.core.multiply_add import Atom, AtomPlan
from tilebridge.core.target import Target

_NEIGHBOURS = 8
_EIGHT_BITS = {float8_e4m3fn: "fp8", float8_e5m2: "bf8"}

# For each dtype, deepest first: the depth of the 32 x 32 form, which the 16 x 16 one doubles, and the name's ending.
_CDNA2 = {float16: [(8, "f16")], bfloat16: [(8, "bf16_1k")], int8: [(8, "i8")], float32: [(2, "f32")]}
_CDNA3 = {**_CDNA2, int8: [(16, "_i8")]}
_CDNA4 = {
    **_CDNA3,
    float16: [(16, "_f16"), *_CDNA3[float16]],
    bfloat16: [(16, "_bf16"), *_CDNA3[bfloat16]],
    int8: [(32, "_i8"), *_CDNA3[int8]],
}
_MFMA = {"gfx90a": _CDNA2, "gfx942": _CDNA3, "gfx950": _CDNA4}


def products(target: Target, a: DType, b: DType, tf32: bool = False) -> Iterator[MatrixProduct]:
    """The instructions that multiply `a` by `b`, best first."""
    eight_bits = "fp8" in target.features and a in _EIGHT_BITS and b in _EIGHT_BITS
    pair = f"{_EIGHT_BITS[a]}_{_EIGHT_BITS[b]}" if eight_bits else ""
    d, kind = (int32, "i32") if a.is_integer else (float32, "f32")
    if not is_cdna(target):
        inputs = "iu8" if {a, b} <= {int8, uint8} else {float16: "f16", bfloat16: "bf16"}.get(a) if a is b else None
        if inputs := pair or inputs:
            ending, held, together = ("", 16, 1) if target.arch == "gfx1100" else ("_gfx12", 8, 8)
            yield MatrixProduct(f"wmma_{kind}_16x16x16_{inputs}_w32{ending}", 16, 16, held, a, b, d, together)
        return
    if a is b is float64:
        yield MatrixProduct("mfma_f64_16x16x4f64", 16, 4, 1, a, b, a, 1)
    forms = [(16, f"_{pair}")] if pair else _MFMA[target.arch].get(a, []) if a is b else []
    if tf32 and a is b is float32 and target.arch == "gfx942":
        forms = [(4, "_xf32"), *forms]
    for size, (shallow, ending) in itertools.product((32, 16), forms):
        depth = shallow * 32 // size
        yield MatrixProduct(f"mfma_{kind}_{size}x{size}x{depth}{ending}", size, depth, depth * size // 64, a, b, d, 4)


def atom(product: MatrixProduct, lanes: int, across: int, along: int, joins: bool) -> Atom:
    """`across` instructions side by side, times as many deep as give each lane `along` values of an operand's row.

    With `joins`, each lane is given half of what it needs of A, and gets the rest from the other half of the wave.
    """
    size, held, together = product.size, product.held, product.rows_together
    groups = lanes // size
    sums, run = size // groups, min(size // groups * across, _NEIGHBOURS)
    line, group = Digit(size, Axis.THREAD, 1), Digit(groups, Axis.THREAD, size)
    own = Digit(along, Axis.REGISTER, 1)
    depth = [own] if held == product.depth else [own, group]
    steps = along * groups if len(depth) == 2 else along
    near, far = Digit(sums * across, Axis.REGISTER, 1).split(run)
    c = Layout.of((size, size * across), [[line], [near, group, far]])
    # A lane supplies the column of B whose sums the hardware puts where `c` expects them.
    turns, further = Digit(sums // together, Axis.THREAD, together * groups).split(min(run, sums) // together)
    columns = [Digit(together, Axis.THREAD, 1), turns, Digit(across, Axis.REGISTER, along)]
    b = Layout.of((size * across, steps), [[*columns, Digit(groups, Axis.THREAD, together), further], depth])
    a = Layout.of((size, steps), [[line], [Digit(held // 2, Axis.REGISTER, 1), group] if joins else depth])

    def issue(total: Run, left: Run, right: Run) -> Body:
        code: list[Stmt] = []
        if joins:
            joined = Run(Buffer.dense("joined", left.buffer.dtype, Space.LOCAL, [held]), ZERO, held)
            code.append(Issue(JoinHalves(), (joined, left)))
            left = joined
        for step, tile in itertools.product(range(0, along, held), range(across)):
            operands = (
                Run(total.buffer, total.offset + tile * sums, sums),
                Run(right.buffer, right.offset + tile * along + step, held),
                Run(left.buffer, left.offset + step, held),
            )
            code.append(Issue(product, operands))
        return tuple(code)

    return Atom(f"v_{product.builtin}", lanes, a, b, c, (product.b, product.a, product.d), issue)


class MatrixCores(MatrixUnit):
    def __init__(self, target: Target) -> None:
        self.target = target

    def plan(self, gemm: Gemm, threads: int, by_rows: bool) -> GemmPlan | str:
        a, b, c = (region.buffer.dtype for region in (gemm.a, gemm.b, gemm.c))
        refusal, remark = f"no matrix cores for {a} times {b} into {c}", ""
        if {a, b} <= _EIGHT_BITS.keys() and "fp8" not in self.target.features:
            # The 16-bit instructions of gfx90a flush subnormals, and those of e5m2 would still be some in float16.
            a = b = bfloat16 if self.target.arch == "gfx90a" and float8_e5m2 in (a, b) else float16
            remark = f"; {self.target.arch} has no instruction for these 8-bit floats, so they are widened to {a}"
        found = [p for p in products(self.target, b, a, gemm.tf32) if c.is_integer == p.d.is_integer]
        found = [product for product in found if c.bits <= product.d.bits]
        if not found:
            return refusal
        if threads % self.target.lanes:
            return f"no matrix cores: {threads} threads are not whole waves of {self.target.lanes}"
        plans = [AtomPlan.tiling(each, gemm, threads, by_rows) for each in self._atoms(found, gemm)]
        best = min(plans, key=lambda plan: _cost(plan, gemm, by_rows))
        return dataclasses.replace(best, summary=best.summary + remark)

    def _atoms(self, found: Sequence[MatrixProduct], gemm: Gemm) -> Iterator[Atom]:
        """The widest first."""
        lanes, in_registers = self.target.lanes, gemm.a.buffer.space is Space.FRAGMENT
        for product in found:
            replicates = product.held == product.depth
            widest = _NEIGHBOURS if in_registers else self.target.vector_bytes // product.a.bytes
            if product.held > widest and not replicates:
                continue
            joins = replicates and in_registers and gemm.a.buffer.dtype is product.b
            runs = [n for n in (16, 8, 4, 2, 1) if product.held <= n <= max(widest, product.held)]
            sums = product.size**2 // lanes
            for across, along in itertools.product(range(max(_NEIGHBOURS // sums, 1), 0, -1), runs):
                yield atom(product, lanes, across, along, joins)


def _cost(plan: AtomPlan, gemm: Gemm, by_rows: bool) -> tuple[int, ...]:
    """The multiplications of one wave, padding and all, and then the waves that share a row where that matters."""
    (rows, columns), step = plan.atom.c.shape, plan.atom.a.shape[1]
    work = plan.repeats[0] * rows * plan.repeats[1] * columns * -(-gemm.sizes[2] // step) * step
    return work, plan.waves[1] * by_rows


def matrix_units(target: Target) -> Sequence[MatrixUnit]:
    return (MatrixCores(target),)
