"""Small programs that once went wrong, or that rules 5 and 6 name, against the reference."""

import re
import textwrap

import pytest

import tilebridge
from tests.core import scaling
from tests.fuzz import harness, reference
from tilebridge.core.ir import Barrier, walk
from tilebridge.core.options import Options

CASES = {
    "48 of 64 threads mirror shared cells": """threads=64
        S = T.alloc_shared((48,), "float32")
        if t < 48:
            S[t] = X[0, t]
            Y[0, t] = S[47 - t]
    """,
    "clear, fill a part, sum": """
        S = T.alloc_shared((32, 40), "float32")
        R = T.alloc_fragment((32,), "float32")
        T.clear(S)
        T.copy(X[0:7, 0:33], S[3:10, 5:38])
        T.reduce_sum(S, R)
        T.copy(R, Y[0, 0])
    """,
    "pipelines of no, one and two trips in four stages": """blocks=3
        A = T.alloc_shared((64, 32), "float16")
        C = T.alloc_fragment((64, 64), "float32")
        T.clear(C)
        for k in T.Pipelined(b, num_stages=4):
            T.copy(H[0, k * 32], A)
            T.gemm(A, A, C, transpose_B=True)
        T.copy(C, Y[0, b * 64])
    """,
    "a loop writes replicas and scatters": """
        F = T.alloc_fragment((16, 64), "float32")
        G = T.alloc_fragment((16, 64), "float32")
        R = T.alloc_fragment((16,), "float32")
        T.copy(X[0, 0], F)
        T.copy(X[16, 0], G)
        T.reduce_sum(F, R)
        for i in T.Parallel(16):
            R[i] = R[i] + 5
            G[15 - i, T.int32(X[0, i]) + 3] = 9
        for i, j in T.Parallel(16, 64):
            Y[i, j] = F[i, j] + R[i]
        T.copy(G, Y[16, 0])
    """,
    "a mask keeps the updates of a loop apart": """
        S = T.alloc_shared((96,), "float32")
        T.copy(X[0, 0], S)
        for i in T.Parallel(256):
            if i < 96:
                S[(i * 7 + 1) % 96] += S[i % 5]
        T.copy(S, Y[0, 0])
    """,
    "a running total of products of sums": """
        F = T.alloc_fragment((16, 64), "int32")
        G = T.alloc_fragment((16, 64), "int32")
        a = T.alloc_fragment((16,), "int32")
        c = T.alloc_fragment((16,), "int32")
        total = T.alloc_fragment((16,), "int32")
        T.clear(total)
        for k in T.serial(3):
            T.copy(X[0, k * 64], F)
            T.copy(X[16, k * 64], G)
            T.reduce_sum(F, a, dim=1)
            T.reduce_sum(G, c, dim=1)
            for i in T.Parallel(16):
                total[i] += a[i] * c[i]
        T.copy(total, Y[0, 0])
    """,
    "a guard keeps a loop within a prefetched tile": """
        A = T.alloc_shared((64, 64), "float16")
        G = T.alloc_shared((32, 64), "float16")
        C = T.alloc_fragment((64, 64), "float32")
        T.clear(C)
        for k in T.Pipelined(3, num_stages=2):
            T.copy(H[0, k * 64], A)
            T.copy(H[64, k * 64], G)
            T.gemm(A, A, C)
            for i, j in T.Parallel(64, 64):
                C[i, j] += T.if_then_else(i < 32, G[i, j], 0)
        T.copy(C, Y[0, 0])
    """,
    "229 values on 128 threads": """
        F = T.alloc_fragment((229,), "float32")
        T.copy(X[1, 0], F)
        for i in T.Parallel(229):
            F[i] *= 2
        T.copy(F, Y[0, 0])
    """,
    "a product feeds one that splits its waves differently": """threads=256
        A = T.alloc_shared((64, 64), "float16")
        P = T.alloc_fragment((64, 64), "float16")
        C = T.alloc_fragment((64, 64), "float32")
        D = T.alloc_fragment((64, 64), "float32")
        T.copy(H[0, 0], A)
        T.gemm(A, A, C, clear_accum=True, policy=T.GemmWarpPolicy.FullCol)
        T.copy(C, P)
        T.gemm(P, A, D, clear_accum=True, policy=T.GemmWarpPolicy.FullRow)
        T.gemm(A, P, D)
        T.copy(D, Y[0, 0])
    """,
    "a reshaped fragment is read, written and reduced": """
        F = T.alloc_fragment((16, 64), "float32")
        R = T.alloc_fragment((128,), "float32")
        T.copy(X[0, 0], F)
        V = T.reshape(F, (128, 8))
        T.reduce_max(V, R)
        for i, j in T.Parallel(128, 8):
            V[i, j] -= R[i]
        T.copy(F, Y[0, 0])
    """,
    "a reshaped fragment is an accumulator": """
        A = T.alloc_shared((64, 64), "float16")
        F = T.alloc_fragment((32, 128), "float32")
        T.copy(H[0, 0], A)
        T.copy(X[0, 0], F)
        V = T.reshape(F, (64, 64))
        T.gemm(A, A, V)
        T.copy(F, Y[0, 0])
    """,
    "a reduced fragment has a view of wider elements": """
        F = T.alloc_fragment((8, 8), "int8")
        R = T.alloc_fragment((8,), "int8")
        T.copy(X[0, 0], F)
        V = T.view(F, (32,), "int16")
        T.cumsum(V)
        T.reduce_min(F, R, dim=0)
        T.copy(R, Y[0, 0])
    """,
    "a while loop tests a fragment": """
        F = T.alloc_fragment((64,), "int32")
        T.clear(F)
        while F[40] < 100:
            for i in T.Parallel(64):
                F[i] += i
        T.copy(F, Y[0, 0])
    """,
    "a fragment is written just before a break": """
        F = T.alloc_fragment((64,), "float32")
        T.copy(X[0, 0], F)
        for k in T.serial(5):
            for i in T.Parallel(64):
                F[i] += 1
            if k == 2:
                F[7] = 50
                break
        T.copy(F, Y[0, 0])
    """,
    "every thread adds to one element of a fragment": """
        F = T.alloc_fragment((64,), "float32")
        T.copy(X[0, 0], F)
        F[3] += 1
        T.copy(F, Y[0, 0])
    """,
    "a fragment that threads wrote steers a tile operation": """
        F = T.alloc_fragment((64,), "float32")
        T.clear(F)
        if t < 64:
            F[t] = t
        if F[9] > 0:
            T.copy(F, Y[0, 0])
    """,
    "points add to one element": """
        F = T.alloc_fragment((16,), "float32")
        G = T.alloc_fragment((16, 48), "float32")
        T.clear(F)
        T.copy(X[0, 0], G)
        for i, j in T.Parallel(16, 48):
            F[i] += G[i, j]
        for j in T.Parallel(48):
            F[j // 3] += G[0, j]
        for i, j in T.Parallel(16, 48):
            Y[1, j] += G[i, j]
        T.copy(F, Y[0, 0])
    """,
    "points read the elements that others write": """
        F = T.alloc_fragment((200,), "float32")
        S = T.alloc_shared((200,), "float32")
        T.copy(X[0, 0], F)
        for i in T.Parallel(200):
            F[i] -= F[199 - i] * 2
        for i in T.Parallel(200):
            kept = T.alloc_var("float32", F[i])
            S[i] = kept + 1
            if S[(i + 70) % 200] > 0:
                S[i] += S[199 - i]
            Y[0, i] = Y[0, i + 1] + S[i] + kept
    """,
    "a thread group writes what all threads read": """
        S = T.alloc_shared((32,), "float32")
        with T.thread_group(32, 32):
            S[t - 32] = X[0, t]
            Y[1, t] = S[63 - t]
        Y[0, t] = S[t % 32]
    """,
    "barriers follow a loop on compare-and-swap that some lanes run": """threads=96 blocks=2
        F = T.alloc_fragment((31, 7), "float64")
        G = T.alloc_fragment((64, 17), "float32")
        S = T.alloc_shared((64, 17), "float32")
        T.copy(X[0, 0], F)
        T.copy(X[0, 8], G)
        for i, j in T.Parallel(64, 17):
            S[i, j] = T.atomic_min(Y[b * 64 + i, j - 8], G[i, j], return_prev=True)
        T.copy(S, Y[b * 64, 32])
        T.cumsum(F)
        T.copy(F, Y[b * 64, 64])
    """,
    "floats become signed bytes and are compared": """threads=32
        F = T.alloc_fragment((64, 48), "float32")
        B = T.alloc_fragment((64, 48), "int8")
        T.copy(X[0, 0], F)
        T.copy(F, B)
        T.cummax(B, dim=0, reverse=True)
        T.copy(B, Y[0, 0])
    """,
    "a loop beside a product tests values that it binds itself": """
        A = T.alloc_shared((64, 64), "float16")
        C = T.alloc_fragment((64, 64), "float32")
        T.copy(H[0, 0], A)
        T.gemm(A, A, C, clear_accum=True)
        for i, j in T.Parallel(64, 64):
            first = X[0, 1]
            for k in T.serial(3):
                C[i, j] += T.if_then_else(first > 0 or k == 1, 5, 0)
        T.copy(C, Y[0, 0])
    """,
    "a product's operands are partly constant zeros": """threads=64
        A = T.alloc_shared((32, 16), "float8_e4m3fn")
        C = T.alloc_fragment((32, 32), "float32")
        T.copy(X[0, 0], A)
        T.gemm(A, A, C, transpose_B=True, clear_accum=True)
        T.copy(C, Y[0, 0])
    """,
    "a flat loop suggests a layout over more threads than there are": """threads=256
        F = T.alloc_fragment((2, 8, 48), "float32")
        R = T.alloc_fragment((2, 8), "float32")
        C = T.alloc_fragment((8, 48), "float32")
        V = T.reshape(F, (768,))
        for i in T.Parallel(768):
            V[i] = X[i // 256, i % 256]
        flat = T.reshape(Y, (65536,))
        T.copy(V, flat[32768])
        T.reduce_max(F, R, dim=2)
        T.reduce_sum(F, C, dim=0)
        T.copy(R, Y[0, 0])
        T.copy(C, Y[8, 0])
    """,
    "vectorized loops": """
        L = T.alloc_local((4,), "float32")
        total = T.alloc_var("float32", 0)
        for v in T.vectorized(4):
            L[v] = X[t // 64, t % 64 * 4 + v]
            total += X[5, t * 4 + v]
        for v in T.vectorized(4):
            Y[t // 64, t % 64 * 4 + v] = L[3 - v] + total
        for i in T.Parallel(64):
            for v in T.vectorized(4):
                Y[2, i * 4 + v] = X[2, i * 4 + v]
    """,
    "a short loop whose iterations depend on each other": """
        for v in T.vectorized(4):
            Y[t // 32, t % 32 * 8 + v + 1] += Y[t // 32, t % 32 * 8 + v]
    """,
    "shared memory is updated in place in a matrix layout": """
        A = T.alloc_shared((64, 64), "float16")
        C = T.alloc_fragment((64, 64), "float32")
        T.copy(H[0, 0], A)
        T.gemm(A, A, C, clear_accum=True)
        for i, j in T.Parallel(64, 64):
            A[i, j] += C[i, j]
        for i, j in T.Parallel(64, 64):
            Y[i, j] = A[i, j] + C[i, j]
    """,
}


def source(case):
    options, _, body = case.partition("\n")
    launch = {"blocks": "1", "threads": "128"} | dict(option.split("=") for option in options.split())
    return f"""
import tilebridge.language as T

@T.prim_func
def main(X: T.Tensor((64, 256), "float32"), H: T.Tensor((256, 256), "float16"), Y: T.Tensor((256, 256), "float32")):
    with T.Kernel({launch["blocks"]}, threads={launch["threads"]}) as b:
        t = T.get_thread_binding()
{textwrap.indent(textwrap.dedent(body), " " * 8)}"""


@pytest.mark.parametrize("name", CASES)
def test_matches_the_reference(name, target, run):
    harness.check(source(CASES[name]), target, run)


@pytest.mark.parametrize("other", ["sim:hip:gfx942", "cpu"])
@pytest.mark.parametrize("name", CASES)
def test_matches_the_reference_on_other_backends(name, other):
    harness.check(source(CASES[name]), other)


def test_vectorized_loops_use_vectors():
    explanation = harness.check(source(CASES["vectorized loops"]), "sim:cuda:sm_90a").explain()
    assert set(re.findall(r"is (?:loaded|stored) (\d+) bytes", explanation)) == {"16"}
    assert explanation.count("16 bytes at a time") == 4


def test_a_tile_operation_in_a_thread_group_is_refused():
    body = "\nwith T.thread_group(0, 32):\n    T.copy(X[0:8, :], Y[0:8, :])"
    with pytest.raises(tilebridge.TileError, match=r"all threads|thread group"):
        tilebridge.compile(harness.traced(source(body)), target="sim:cuda:sm_90a")


@pytest.mark.parametrize("shape", ["values", "indices", "pure loop body"])
def test_a_chain_of_values_may_be_longer_than_pythons_stack(shape):
    harness.check(scaling.source(shape, 1000), "sim:cuda:sm_90a")


@pytest.mark.parametrize("size", [1, 40])
def test_a_fragment_that_every_thread_sets_to_its_own_value_is_that_threads(size, target, run):
    body = f"""
        total = T.alloc_fragment(({size},), "float32")
        T.clear(total)
        for k in T.serial(40):
            total[k % {size}] += X[k, t]
        Y[0, t] = total[t % {size}]
    """
    x, h, y = reference.arguments(source(body)).values()
    run(tilebridge.compile(harness.traced(source(body))), x, h, y)
    assert y[0, :128].tolist() == [x[t % size : 40 : size, t].sum() for t in range(128)]


def test_loops_and_branches_may_nest_as_deep_as_the_language_allows():
    lines = ['S = T.alloc_shared((128,), "float32")', "S[t] = X[0, t]"]
    for depth in range(80):
        header = f"if b < {depth + 1}:" if depth % 5 else f"for k{depth} in T.serial(T.min(b + 1, 2)):"
        lines += [" " * depth + "S[t] = S[127 - t] + 1", " " * depth + header]
    lines.append(" " * 80 + "Y[0, t] = S[t // 2]")
    harness.check(source("\n" + "\n".join(lines)), "sim:cuda:sm_90a")


def test_a_loop_that_only_reads_what_came_before_holds_no_barrier():
    body = """
        S = T.alloc_shared((8, 128), "float32")
        T.copy(X[0, 0], S)
        for k in T.serial(8):
            Y[k, t] = S[k, 127 - t]
    """
    variant = harness.check(source(body), "sim:cuda:sm_80").variant
    (kernel,) = variant.compiler.lower(variant.target, variant.guards).kernels
    barriers = [stmt for stmt in walk.statements(kernel.body) if isinstance(stmt, Barrier)]
    assert len(barriers) == 1 and barriers[0] in kernel.body


@pytest.mark.parametrize(
    "body",
    [
        "for k in T.serial(8):\n    for i in T.Parallel(256):\n        Y[k, i] *= 2",
        "for k in T.serial(4):\n    for i in T.Parallel(64):\n        Y[0, k * 64 + i] += X[k, i]",
        'S = T.alloc_shared((16, 64), "float32")\nfor k in T.serial(8):\n'
        "    S[(k * 128 + t) // 64, (k * 128 + t) % 64] = X[k, t]\nT.copy(S, Y[0, 0])",
    ],
    ids=["rows in place", "runs in place", "indices cut from one number"],
)
def test_iterations_at_separate_cells_need_no_barrier(body):
    variant = harness.check(source("\n" + body), "sim:cuda:sm_80").variant
    (kernel,) = variant.compiler.lower(variant.target, variant.guards).kernels
    assert all(stmt in kernel.body for stmt in walk.statements(kernel.body) if isinstance(stmt, Barrier))


def test_the_points_of_one_thread_take_turns_in_its_own_slot(target, run):
    body = """
        slot = T.alloc_shared((128,), "float32")
        sums = T.alloc_shared((128,), "float32")
        sums[t] = 0
        for i, j in T.Parallel(8, 256):
            slot[t] = X[i, j]
            sums[t] += slot[t]
            Y[i, j] = slot[t] * 2
        Y[8, t] = sums[t]
    """
    x, h, y = reference.arguments(source(body)).values()
    run(tilebridge.compile(harness.traced(source(body))), x, h, y)
    assert (y[:8] == 2 * x[:8]).all()
    assert y[8, :128].sum() == x[:8].sum()


REVERSAL = """
    F = T.alloc_fragment((256,), "float32")
    T.copy(X[0, 0], F)
    held = T.alloc_var("float32", 7)
    for i in T.Parallel(256):
        held {} F[255 - i]
        F[i] = held
    T.copy(F, Y[0, 0])
    Y[1, t] = held
"""


def test_a_threads_variable_carries_each_points_value_across_a_cut(target, run):
    x, h, y = reference.arguments(source(REVERSAL.format("="))).values()
    run(tilebridge.compile(harness.traced(source(REVERSAL.format("=")))), x, h, y)
    assert (y[0] == x[0, ::-1]).all()
    assert set(y[1, :128]) <= {*x[0], 7}


def test_a_running_total_cannot_cross_a_cut():
    with pytest.raises(tilebridge.TileError, match="points of this loop share held") as error:
        tilebridge.compile(harness.traced(source(REVERSAL.format("+="))), target="sim:cuda:sm_80")
    assert error.value.span.text.strip() == "held += F[255 - i]"


def test_an_operand_in_registers_outlasts_each_iteration(target, run):
    body = """threads=256
        Q = T.alloc_fragment((64, 16), "float16")
        K = T.alloc_shared((64, 16), "float16")
        V = T.alloc_shared((64, 64), "float16")
        S = T.alloc_fragment((64, 64), "float32")
        P = T.alloc_fragment((64, 64), "float16")
        R = T.alloc_fragment((64,), "float32")
        C = T.alloc_fragment((64, 64), "float32")
        T.copy(H[0, 0], Q)
        T.clear(C)
        for k in T.Pipelined(4):
            T.copy(H[k * 64, 16], K)
            T.gemm(Q, K, S, transpose_B=True, clear_accum=True)
            T.reduce_max(S, R)
            for i, j in T.Parallel(64, 64):
                P[i, j] = S[i, j] - R[i]
            T.copy(H[k * 64, 64], V)
            T.gemm(P, V, C)
        T.copy(C, Y[0, 0])
    """
    harness.check(source(body), target, run, options=Options(bulk_copies=False))
