"""A GEMM with few output tiles and a long inner axis. Blocks split that axis, and add their parts atomically."""

import numpy as np

import tilebridge
import tilebridge.language as T


@tilebridge.jit(out_idx=-1)
def split_k(m, n, k, splits=4, dtype="float16", block_m=64, block_n=128, block_k=64, stages=3, threads=128):
    steps = T.ceildiv(k, splits * block_k)
    tiles = T.ceildiv(n, block_n), T.ceildiv(m, block_m)

    @T.prim_func
    def split_k_gemm(A: T.Tensor((m, k), dtype), B: T.Tensor((k, n), dtype), C: T.Tensor((m, n), "float32")):
        with T.Kernel(*tiles, threads=threads) as (x, y):
            T.clear(C[y * block_m : (y + 1) * block_m, x * block_n : (x + 1) * block_n])

        with T.Kernel(*tiles, splits, threads=threads) as (x, y, part):
            a = T.alloc_shared((block_m, block_k), dtype)
            b = T.alloc_shared((block_k, block_n), dtype)
            partial = T.alloc_fragment((block_m, block_n), "float32")

            T.clear(partial)
            for step in T.Pipelined(steps, num_stages=stages):
                start = (part * steps + step) * block_k
                T.copy(A[y * block_m, start], a)
                T.copy(B[start, x * block_n], b)
                T.gemm(a, b, partial)
            T.atomic_add(C[y * block_m, x * block_n], partial)

    return split_k_gemm


def case(m=64, n=128, k=1024, splits=4):
    """A kernel, its inputs, the right result, and the tolerance."""
    random = np.random.default_rng(0)
    a, b = (random.standard_normal(shape).astype(np.float16) for shape in ((m, k), (k, n)))
    return split_k(m, n, k, splits), [a, b], a.astype(np.float32) @ b.astype(np.float32), 1e-3


if __name__ == "__main__":
    kernel, inputs, expected, tolerance = case()
    result = kernel(*map(tilebridge.to_device, inputs)).numpy()
    np.testing.assert_allclose(result.astype(np.float32), expected, rtol=tolerance, atol=tolerance)
    print(kernel.explain())
    print("The result matches NumPy.")
