"""A product of 8-bit floats with too few rows for `wgmma` is computed as its transpose."""

import ml_dtypes
import numpy as np
import pytest

import tilebridge
import tilebridge.language as T


@pytest.mark.parametrize(("m", "n", "threads"), [(8, 64, 128), (32, 64, 256), (48, 256, 256)])
def test_few_rows_of_8_bit_floats(run, m, n, threads):
    @T.prim_func
    def kernel(
        A: T.Tensor((m, 128), "float8_e4m3fn"),
        B: T.Tensor((n, 128), "float8_e5m2"),
        C: T.Tensor((m, n), "float16"),
        Sums: T.Tensor((m,), "float32"),
    ):
        with T.Kernel(1, threads=threads):
            a, b = T.alloc_shared((m, 64), A.dtype), T.alloc_shared((n, 64), B.dtype)
            c, sums = T.alloc_fragment((m, n), "float32"), T.alloc_fragment((m,), "float32")
            T.clear(c)
            for k in T.Pipelined(2, num_stages=2):
                T.copy(A[0, 64 * k], a)
                T.copy(B[0, 64 * k], b)
                T.gemm(a, b, c, transpose_B=True)
            T.reduce_sum(c, sums, dim=1)
            T.copy(c, C)
            T.copy(sums, Sums)

    a, b = (np.random.default_rng(rows).integers(-2, 3, (rows, 128)) for rows in (m, n))
    c, sums = np.zeros((m, n), np.float16), np.zeros(m, np.float32)
    run(tilebridge.compile(kernel), a.astype(ml_dtypes.float8_e4m3fn), b.astype(ml_dtypes.float8_e5m2), c, sums)
    assert (c == a @ b.T).all() and (sums == c.sum(1, np.float32)).all()
    assert "warpgroups, transposed" in tilebridge.compile(kernel, target="sim:cuda:sm_90a").explain()
