"""Small loads start early, but not before what they depend on."""

import numpy as np
import pytest

import tilebridge
import tilebridge.language as T


def two_loads(between):
    @T.prim_func
    def kernel(A: T.Tensor((8, 64), "float32"), Rows: T.Tensor((4,), "int32"), C: T.Tensor((4, 64), "float32")):
        with T.Kernel(1, threads=64):
            first, second = T.alloc_shared((64,), "float32"), T.alloc_shared((64,), "float32")
            row, total = T.alloc_var("int32"), T.alloc_fragment((64,), "float32")
            T.fill(second, 1)
            for k in T.serial(4):
                T.copy(A[k, :], first)
                for i in T.Parallel(64):
                    total[i] = first[63 - i] * (second[63 - i] if between == "read" else 2)
                if between == "index":
                    row = Rows[k]
                T.copy(A[row + 4, :], second)
                for i in T.Parallel(64):
                    C[k, i] = total[i] + second[63 - i]

    return kernel


@pytest.mark.parametrize("between", ["nothing", "read", "index"])
def test_an_early_load_changes_no_result(run, between):
    a, rows = np.arange(512, dtype=np.float32).reshape(8, 64), np.array([3, 1, 0, 2], np.int32)
    run(tilebridge.compile(two_loads(between)), a, rows, c := np.zeros((4, 64), np.float32))
    factor = np.stack([np.ones(64), a[4], a[4], a[4]]) if between == "read" else 2
    assert (c[:, ::-1] == a[:4] * factor + a[rows + 4 if between == "index" else [4] * 4]).all()


def test_both_loads_start_before_the_first_wait():
    @T.prim_func
    def kernel(A: T.Tensor((2, 64), "float32"), C: T.Tensor((2, 64), "float32")):
        with T.Kernel(1, threads=64):
            for row in [0, 1]:
                tile = T.alloc_shared((64,), "float32")
                T.copy(A[row, :], tile)
                for i in T.Parallel(64):
                    C[row, i] = tile[63 - i]

    body = tilebridge.compile(kernel, target="cuda:sm_90a").get_kernel_source().partition("__global__")[2]
    assert body.rindex("bulk_load") < body.index("mbarrier_wait")
