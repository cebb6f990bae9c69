"""A block gets more threads only where its GEMMs gain, and no result can tell."""

import numpy as np
import pytest

import tilebridge
import tilebridge.language as T


def product(rows, columns, threads, extra=None):
    @T.prim_func
    def kernel(
        A: T.Tensor((rows, 32), "float16"),
        B: T.Tensor((32, columns), "float16"),
        C: T.Tensor((rows, columns), "float32"),
        Count: T.Tensor((1,), "int32"),
    ):
        with T.Kernel(1, threads=threads):
            a, b = T.alloc_shared((rows, 32), "float16"), T.alloc_shared((32, columns), "float16")
            c = T.alloc_fragment((rows, columns), "float32")
            T.copy(A, a)
            T.copy(B, b)
            T.gemm(a, b, c, clear_accum=True)
            T.copy(c, C)
            if extra == "atomic":
                T.atomic_add(Count[0], 1)
            elif extra == "id":
                for i in T.Parallel(1):
                    Count[i] = threads + T.get_thread_binding()

    return kernel


@pytest.mark.parametrize(
    ("rows", "columns", "threads", "extra", "expected"),
    [
        (64, 32, 32, None, 128),
        (128, 256, 64, None, 256),
        (128, 128, 128, None, 128),
        (48, 32, 32, None, 32),
        (64, 32, 32, "atomic", 32),
        (64, 32, 32, "id", 32),
    ],
)
def test_the_threads_of_a_product(rows, columns, threads, extra, expected):
    random = np.random.default_rng(0)
    a, b = (random.integers(-3, 4, shape).astype(np.float16) for shape in ((rows, 32), (32, columns)))
    kernel = tilebridge.compile(product(rows, columns, threads, extra), target="sim:cuda:sm_90a")
    kernel(a, b, c := np.zeros((rows, columns), np.float32), count := np.zeros(1, np.int32))
    assert (c == a.astype(np.float32) @ b).all() and count[0] == (threads if extra else 0)
    assert f": {expected} threads," in kernel.explain()


@pytest.mark.parametrize(("blocks", "expected"), [(8, 256), (600, 64)])
def test_idle_threads_make_room_for_other_blocks(blocks, expected):
    @T.prim_func
    def kernel(X: T.Tensor((blocks, 48), "int32")):
        with T.Kernel(blocks, threads=256) as row:
            cells = T.alloc_shared((48,), "int32")
            T.copy(X[row, :], cells)
            T.cumsum(cells)
            T.copy(cells, X[row, :])

    compiled, x = tilebridge.compile(kernel, target="sim:cuda:sm_90a"), np.ones((blocks, 48), np.int32)
    compiled(x)
    assert (x == np.arange(1, 49)).all() and f": {expected} threads," in compiled.explain()


def test_reduced_rows_stay_in_one_group():
    @T.prim_func
    def kernel(A: T.Tensor((64, 16), "float16"), Sums: T.Tensor((528, 64), "float32")):
        with T.Kernel(528, threads=256) as block:
            a, c = T.alloc_shared((64, 16), "float16"), T.alloc_fragment((64, 64), "float32")
            sums = T.alloc_fragment((64,), "float32")
            if block < 2:
                T.copy(A, a)
                T.gemm(a, a, c, transpose_B=True, clear_accum=True)
                T.reduce_sum(c, sums)
                T.copy(sums, Sums[block, :])

    a, compiled = np.tri(64, 16, dtype=np.float16), tilebridge.compile(kernel, target="sim:cuda:sm_90a")
    compiled(a, sums := np.zeros((528, 64), np.float32))
    assert (sums[:2] == (a.astype(np.float32) @ a.T).sum(1)).all() and ": 128 threads," in compiled.explain()
