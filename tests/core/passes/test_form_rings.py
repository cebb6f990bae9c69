"""Pipelines that cannot all hold their memory at once."""

import numpy as np

import tilebridge
import tilebridge.language as T


def test_successive_pipelines_share_memory(run):
    @T.prim_func
    def kernel(A: T.Tensor((8, 2, 8192), "float32"), C: T.Tensor((8192,), "float32")):
        with T.Kernel(1, threads=256):
            total = T.alloc_fragment((8192,), "float32")
            T.clear(total)
            for row in list(range(8)):
                tile = T.alloc_shared((8192,), "float32")
                for k in T.Pipelined(2, num_stages=2):
                    T.copy(A[row, k, :], tile)
                    for i in T.Parallel(8192):
                        total[i] += tile[i] * (row + k)
            T.copy(total, C)

    a = np.random.default_rng(0).integers(-9, 9, (8, 2, 8192)).astype(np.float32)
    run(tilebridge.compile(kernel), a, c := np.zeros(8192, np.float32))
    assert (c == np.einsum("rki,rk->i", a, np.add.outer(range(8), range(2)))).all()
