import dataclasses
from dataclasses import dataclass, field

import pytest

from tilebridge.core import ir
from tilebridge.core.errors import InternalError, ProgramError, Span
from tilebridge.core.ir import ONE, ZERO, AtomicOp, Buffer, Space, Var
from tilebridge.core.ir.dtypes import float32, int32
from tilebridge.core.ir.statements import BINDS, NESTED
from tilebridge.core.verifier import verify

K, X, Y, B, THREAD = Var.below("k", 8), Var("x", float32), Var("y", float32), Var.below("b", 1), Var.below("t", 32)
A, STRANGER = (Buffer.dense(name, float32, Space.GLOBAL, (8,)) for name in ("A", "Stranger"))
S, WIDE = Buffer.dense("S", float32, Space.SHARED, (8, 8)), Buffer.dense("W", float32, Space.SHARED, (8, 16))
F, L = Buffer.dense("F", float32, Space.FRAGMENT, (8,)), Buffer.dense("L", int32, Space.LOCAL, (4,))
VALUE, EIGHT = ir.const(1, float32), ir.const(8)
ADD = ir.Combiner((X,), (Y,), (X + Y,), (VALUE,))


@dataclass(frozen=True, eq=False)
class Staged(ir.Stmt):
    slot: Var = field(metadata=BINDS)
    region: ir.Region
    body: ir.Body = field(metadata=NESTED)


def kernel_of(*body):
    return ir.Kernel("k", (ONE,), (B,), 32, THREAD, body)


def program_of(*body):
    return ir.Program("k", (A,), (kernel_of(*body),))


def flat(*body):
    return ir.ThreadKernel("k", (A,), {}, frozenset(), (ONE,), Var("units"), (B,), 32, THREAD, Var("wave"), body)


def test_valid_code_passes_at_both_levels():
    per_thread = ir.For(K, EIGHT, (ir.Let(X, A[K]), ir.If(X > 0, (ir.Break(),)), ir.Store(A, (THREAD,), X)))
    tiles = ir.Gemm(S.whole, WIDE.whole, WIDE.whole), ir.Reduce((WIDE.whole,), (F.whole,), 1, ADD)
    staged = Staged(K, A.whole, (ir.Store(A, (K,), VALUE),))
    for subject in (program_of(per_thread, *tiles, staged), kernel_of(ir.Print((Var("size"),))), flat(per_thread)):
        assert verify(subject) is None


FAULTS = [
    (program_of(ir.Store(A, (K,), VALUE)), "k is not bound"),
    (kernel_of(ir.If(THREAD < 3, (ir.Let(X, VALUE),)), ir.Store(A, (ZERO,), X)), "x is not bound"),
    (kernel_of(Staged(K, ir.Region(A, (K,), (1,)), ())), "k is not bound"),
    (program_of(ir.Store(A, (ZERO,), ONE)), "stored to A is int64, not float32"),
    (program_of(ir.Store(A, (ir.const(0, int32),), VALUE)), "an index of A is int32"),
    (program_of(ir.Let(X, S[0])), "S has 2 axes, not 1"),
    (program_of(ir.Let(X, STRANGER[0])), "Stranger is not a parameter"),
    (program_of(ir.Let(X, ONE)), "the value of x is int64"),
    (program_of(ir.If(THREAD, ())), "a condition is int64"),
    (program_of(ir.Break()), "Break is outside a loop"),
    (program_of(ir.For(K, EIGHT, (ir.Parallel((K,), (EIGHT,), (ir.Continue(),)),))), "Continue is outside a loop"),
    (program_of(ir.Parallel((K,), (EIGHT,), (ir.Copy(A.whole, F.whole),))), "Copy is inside Parallel"),
    (program_of(ir.Parallel((K,), (EIGHT,), (ir.Barrier(),))), "Barrier is inside Parallel"),
    (program_of(ir.Parallel((K,), (), ())), "do not pair up"),
    (program_of(ir.Copy(S.whole, WIDE.whole)), r"a copy from \(8, 8\) to \(8, 16\)"),
    (program_of(ir.Gemm(S.whole, WIDE.whole, WIDE.whole, transpose_b=True)), "a GEMM of"),
    (program_of(ir.Gemm(F.whole, S.whole, S.whole)), "F is not a matrix"),
    (program_of(ir.Reduce((WIDE.whole,), (F.whole,), 0, ADD)), r"not of shape \[16\]"),
    (program_of(ir.Scan((S.whole,), (S.whole,), 2, ADD)), "no axis 2"),
    (program_of(ir.Scan((S.whole,), (S.whole,), 0, dataclasses.replace(ADD, results=(A[0],)))), "more than its arg"),
    (program_of(ir.Atomic(AtomicOp.CAS, A, (ZERO,), (VALUE,))), "expected value"),
    (program_of(ir.Atomic(AtomicOp.ADD, F, (ZERO,), (VALUE,))), "in registers"),
    (program_of(ir.Shuffle(X, ir.ShuffleMode.XOR, VALUE, ONE, 12)), "the width 12"),
    (flat(ir.Parallel((K,), (EIGHT,), ())), "Parallel is left at thread level"),
    (flat(ir.Let(X, S[0, 0])), "S is not a flat array"),
    (flat(ir.Let(X, F[0])), "F is not a flat array"),
    (flat(ir.Move(ir.Run(L, ZERO, 4), ir.Run(A, ZERO, 4))), "changes the dtype"),
    (dataclasses.replace(program_of(), params=(A, A)), "listed twice"),
]


@pytest.mark.parametrize(("subject", "fault"), FAULTS, ids=[fault for _, fault in FAULTS])
def test_fault(subject, fault):
    with pytest.raises(InternalError, match=fault):
        verify(subject)


def test_a_certain_overrun_is_the_users_fault_at_their_line():
    span = Span("kernel.py", 7)
    with pytest.raises(ProgramError, match="index 8 is outside axis 0 of F") as caught:
        verify(program_of(ir.Store(F, (THREAD + 8,), VALUE, span=span)))
    assert caught.value.span == span
