"""The printed text as a cache key and as a dump. Round trips are tested with the tile frontend."""

import dataclasses
import os
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from tilebridge.core import ir
from tilebridge.core.ir import AtomicOp, Buffer, Space, Var
from tilebridge.core.ir.dtypes import float32, uint32
from tilebridge.core.ir.statements import BINDS, NESTED
from tilebridge.core.printer import print_kernel, print_program

N, I, X, Y = Var("n", low=0, high=1 << 40), Var.below("i", 8), Var("x", float32), Var("y", float32)  # noqa: E741
A = Buffer.dense("A", float32, Space.GLOBAL, (N, 8))
S, R = (Buffer.dense(name, float32, Space.SHARED, (8, 8)) for name in "SR")
ONE, ZERO, AT = ir.const(1, float32), ir.const(0, float32), (ir.ZERO, ir.ZERO)
ROW = ir.Region(R, AT, (1, 8))
ADD, MAX = ir.Combiner((X,), (Y,), (X + Y,), (ZERO,)), ir.Combiner((X,), (Y,), (ir.maximum(X, Y),), (ZERO,))
KERNEL = ir.Kernel("k", (N,), (Var.below("b", N),), 64, Var.below("t", 64), ())

# Each statement, with another value for each field that can have one.
VARIANTS = [
    (ir.Store(A, AT, ZERO), {"buffer": S, "indices": (N, ir.ZERO), "value": ir.const(-0.0, float32)}),
    (ir.Let(X, ONE), {"value": ZERO}),
    (ir.If(N < 3, ()), {"condition": N < 4, "then": (ir.Return(),), "otherwise": (ir.Return(),)}),
    (ir.For(I, ir.const(8), ()), {"var": Var("i", low=0, high=8), "extent": N, "unroll": True, "stages": 0}),
    (ir.For(I, N, (), stages=2), {"unroll": True, "stages": 3}),
    (ir.ThreadGroup(0, 32, ()), {"first": 32, "count": 16}),
    (ir.Barrier(1, 32), {"name": 0, "count": 64, "waits": False}),
    (ir.WaveBarrier(), {"mask": ir.const(0, uint32)}),
    (
        ir.Atomic(AtomicOp.ADD, A, AT, (ONE,)),
        {
            "op": AtomicOp.MAX,
            "values": (ONE, ONE),
            "results": (X,),
            "order": ir.Order.RELEASE,
            "scope": ir.Scope.BLOCK,
            "mask": N < 3,
        },
    ),
    (ir.Atomic(AtomicOp.CAS, A, AT, (ONE,), expected=ZERO), {"expected": ONE}),
    (
        ir.Shuffle(X, ir.ShuffleMode.UP, ONE, N, 32),
        {"mode": ir.ShuffleMode.XOR, "width": 8, "mask": ir.const(1, uint32)},
    ),
    (ir.Print(("1",)), {"parts": (ir.ONE,)}),
    (ir.Assert(N < 3), {"message": "no"}),
    (ir.Copy(ir.Region(A, AT, (8, 8)), S.whole), {"source": ir.Region(A, (N, N), (8, 8)), "bulk": False}),
    (
        ir.Gemm(S.whole, S.whole, R.whole),
        {"transpose_a": True, "transpose_b": True, "clear": ir.TRUE, "policy": ir.WarpPolicy.FULL_ROW, "tf32": True},
    ),
    (ir.Reduce((S.whole,), (ROW,), 0, ADD), {"axis": 1, "combiner": MAX, "clear": False}),
    (
        ir.Scan((S.whole,), (R.whole,), 0, ADD),
        {"axis": 1, "combiner": dataclasses.replace(ADD, identity=(ONE,)), "reverse": True},
    ),
]


def program_of(*body, **changes):
    return ir.Program("k", (A,), (dataclasses.replace(KERNEL, body=body, **changes),))


def with_each_change(original, changes):
    return [original, *(dataclasses.replace(original, **{name: value}) for name, value in changes.items())]


def test_statements_that_differ_print_differently():
    texts = [print_program(program_of(stmt)) for case in VARIANTS for stmt in with_each_change(*case)]
    assert len(set(texts)) == len(texts)


def test_launches_and_signatures_that_differ_print_differently():
    launches = {"name": "other", "threads": 32, "band": 4, "grid": (N + 1,)}
    tensors = {"dtype": uint32, "shape": (N, ir.const(4)), "strides": (N, ir.ONE)}
    aligned = Buffer.dense("A", float32, Space.GLOBAL, (Var("n", low=0, high=1 << 40, divisor=16), 8))
    programs = with_each_change(program_of(), {"name": "j", "outputs": (0,), "params": (aligned,), "scratch": (R,)})
    programs += [program_of(**{name: value}) for name, value in launches.items()]
    programs += [dataclasses.replace(program_of(), params=(other,)) for other in with_each_change(A, tensors)[1:]]
    assert len(set(map(print_program, programs))) == len(programs)


def test_every_process_prints_the_same_text():
    script = (
        "import runpy, sys; from tilebridge.core.printer import print_program\n"
        "attention = runpy.run_path('examples/attention.py')['attention']\n"
        "for n in range(int(sys.argv[1])): attention.trace(1, 1, 64, 64 + n, 64)\n"
        "print(print_program(attention.trace(2, 3, 200, 300, 64, True)))"
    )
    texts = {
        subprocess.check_output(
            [sys.executable, "-c", script, seed],
            env={**os.environ, "PYTHONHASHSEED": seed},
            cwd=Path(__file__).parents[2],
        )
        for seed in ("0", "3")
    }
    assert len(texts) == 1


@dataclass(frozen=True, eq=False)
class Staged(ir.Stmt):
    slot: Var = field(metadata=BINDS)
    region: ir.Region
    body: ir.Body = field(metadata=NESTED)


def test_a_statement_of_a_pass_prints_from_its_fields():
    stmt = Staged(I, ROW, (ir.Store(S, (I, I), ONE),))
    text = print_kernel(dataclasses.replace(KERNEL, body=(stmt,)))
    assert "    i = Staged(region=R[0, 0:8]):  # i from 0 to 7 by 1\n        S[i, i] = 1.0\n" in text


@pytest.mark.parametrize(
    "expected", ["G: T.Tensor([n], T.float32)  # written", "Move(dest=G[n : n + 4], source=L[0:4])"]
)
def test_a_thread_level_kernel_prints_its_plan(expected):
    tensor, local = Buffer.dense("G", float32, Space.GLOBAL, (N,)), Buffer.dense("L", float32, Space.LOCAL, (4,))
    body = (ir.Move(ir.Run(tensor, N, 4), ir.Run(local, ir.ZERO, 4)),)
    kernel = ir.ThreadKernel(
        "k", (tensor, N), {}, frozenset({tensor}), (N,), Var("units"), KERNEL.blocks, 64, KERNEL.thread, Var("w"), body
    )
    assert expected in print_kernel(kernel)
