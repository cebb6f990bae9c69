"""Tiles change spaces where that lets loads run ahead, or saves a trip through shared memory."""

import numpy as np
import pytest

import tilebridge
import tilebridge.language as T

RANDOM = np.random.default_rng(0)


def small(*shape):
    return RANDOM.integers(-2, 3, shape).astype(np.float16)


@pytest.mark.parametrize("way", ["fragment", "loop", "used again"])
def test_a_pipelines_operand_runs_ahead_however_it_is_loaded(run, way):
    @T.prim_func
    def kernel(A: T.Tensor((60, 128), "float16"), B: T.Tensor((128, 64), "float16"), C: T.Tensor((64, 64), "float32")):
        with T.Kernel(1):
            left = (T.alloc_shared if way == "loop" else T.alloc_fragment)((64, 32), "float16")
            b, c = T.alloc_shared((32, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            T.clear(c)
            for k in T.Pipelined(4, num_stages=2):
                if way == "loop":
                    for i, j in T.Parallel(64, 32):
                        left[i, j] = A[i, 32 * k + j]
                else:
                    T.copy(A[0, 32 * k], left)
                T.copy(B[32 * k, 0], b)
                T.gemm(left, b, c)
            if way == "used again":
                T.gemm(left, b, c)
            T.copy(c, C)

    a, b, compiled = small(60, 128), small(128, 64), tilebridge.compile(kernel)
    run(compiled, a, b, c := np.ones((64, 64), np.float32))
    expected = a.astype(np.float32) @ b + (way == "used again") * (a[:, 96:].astype(np.float32) @ b[96:])
    assert (c[:60] == expected).all() and not c[60:].any()
    explanation = tilebridge.compile(kernel, target="sim:cuda:sm_90a").explain()
    assert explanation.count("by the producer") == (0 if way == "used again" else 2)


@pytest.mark.parametrize("transposed", [False, True])
def test_a_product_feeds_the_next_from_registers(run, transposed):
    @T.prim_func
    def kernel(A: T.Tensor((64, 64), "float16"), C: T.Tensor((64, 64), "float32")):
        with T.Kernel(1):
            a, between = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            s, c = T.alloc_fragment((64, 64), "float32"), T.alloc_fragment((64, 64), "float32")
            T.copy(A, a)
            T.gemm(a, a, s, clear_accum=True)
            for i, j in T.Parallel(64, 64):
                between[i, j] = T.if_then_else(i >= j, s[i, j], 0)
            T.gemm(between, a, c, transpose_A=transposed, clear_accum=True)
            T.copy(c, C)

    a = small(64, 64)
    run(tilebridge.compile(kernel), a, c := np.zeros((64, 64), np.float32))
    s = np.tril(a.astype(np.float32) @ a)
    assert (c == (s.T if transposed else s) @ a).all()
    assert ("stays in registers" in tilebridge.compile(kernel, target="sim:cuda:sm_90a").explain()) != transposed


def test_a_pipelined_loop_may_spread_a_scalar_tensor(run):
    @T.prim_func
    def kernel(A: T.Tensor((), "float32"), C: T.Tensor((4, 64), "float32")):
        with T.Kernel(1):
            tile = T.alloc_shared((1,), "float32")
            for k in T.Pipelined(4, num_stages=2):
                for i in T.Parallel(1):
                    tile[i] = A[()]
                for i in T.Parallel(64):
                    C[k, i] = tile[0]

    run(tilebridge.compile(kernel), np.array(3, np.float32), c := np.zeros((4, 64), np.float32))
    assert (c == 3).all()
