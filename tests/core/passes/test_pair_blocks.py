"""Blocks that share their loads, and tiles that are read under a GEMM, give the same products."""

import numpy as np
import pytest

import tilebridge
import tilebridge.language as T

PAIRED = "two neighbouring blocks"
HOPPER = pytest.mark.parametrize(
    "target", ["sim:cuda:sm_90a", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)


def product(m, n, k, gated=False):
    @T.prim_func
    def kernel(
        A: T.Tensor((m, k), "float16"),
        B: T.Tensor((k, n), "float16"),
        Gate: T.Tensor((m, n), "float16"),
        C: T.Tensor((m, n), "float32"),
    ):
        with T.Kernel(T.ceildiv(n, 64), T.ceildiv(m, 64), threads=128) as (column, row):
            a, b = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 64), "float16")
            total = T.alloc_fragment((64, 64), "float32")
            T.clear(total)
            for step in T.Pipelined(T.ceildiv(k, 32), num_stages=4):
                T.copy(A[row * 64, step * 32], a)
                T.copy(B[step * 32, column * 64], b)
                T.gemm(a, b, total)
                if gated:
                    for i, j in T.Parallel(64, 64):
                        total[i, j] *= Gate[row * 64 + i, column * 64 + j]
            T.copy(total, C[row * 64, column * 64])

    return kernel


def operands(m, n, k):
    random = np.random.default_rng(0)
    return [random.integers(-2, 3, shape).astype(np.float16) for shape in ((m, k), (k, n), (m, n))]


def explained(kernel):
    return tilebridge.compile(kernel, target="cuda:sm_90a").explain()


@HOPPER
@pytest.mark.parametrize(("m", "n"), [(500, 520), (440, 648)], ids=["even rows", "odd rows and an odd grid"])
def test_shared_loads(run, m, n):
    kernel, (a, b, gate) = product(m, n, 264), operands(m, n, 264)
    run(tilebridge.compile(kernel), a, b, gate, c := np.zeros((m, n), np.float32))
    assert (c == a.astype(np.float32) @ b.astype(np.float32)).all()
    assert PAIRED in explained(kernel)


@HOPPER
@pytest.mark.parametrize("m", [10, 100, 300])
def test_shared_loads_on_a_grid_chosen_at_launch(run, m):
    kernel, (a, b, gate) = product(T.dynamic("m"), 136, 264), operands(m, 136, 264)
    run(tilebridge.compile(kernel), a, b, gate, c := np.zeros((m, 136), np.float32))
    assert (c == a.astype(np.float32) @ b.astype(np.float32)).all()
    assert PAIRED in explained(kernel)


@pytest.mark.parametrize(("m", "n"), [(200, 520), (500, 528)], ids=["few blocks", "aligned rows"])
def test_blocks_that_stay_single(m, n):
    assert PAIRED not in explained(product(m, n, 264))


@HOPPER
def test_a_tile_read_under_the_gemm(run):
    kernel, (a, b, gate) = product(100, 72, 128, gated=True), operands(100, 72, 128)
    run(tilebridge.compile(kernel), a, b, gate, c := np.zeros((100, 72), np.float32))
    expected = 0
    for k in range(0, 128, 32):
        expected = (expected + a[:, k : k + 32].astype(np.float32) @ b[k : k + 32].astype(np.float32)) * gate
    assert (c == expected).all()
    assert "before the GEMM ends" in explained(kernel)
