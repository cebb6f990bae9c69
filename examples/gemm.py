"""A linear layer, `relu(A @ B + bias)`. The bias and the activation are applied while the product is in registers."""

import numpy as np

import tilebridge
import tilebridge.language as T


@tilebridge.jit(out_idx=-1)
def linear_relu(m, n, k, dtype="float16", block_m=128, block_n=128, block_k=64, stages=3, threads=256):
    @T.prim_func
    def gemm_bias_relu(
        A: T.Tensor((m, k), dtype),
        B: T.Tensor((k, n), dtype),
        Bias: T.Tensor((n,), dtype),
        C: T.Tensor((m, n), dtype),
    ):
        with T.Kernel(T.ceildiv(n, block_n), T.ceildiv(m, block_m), threads=threads) as (x, y):
            a = T.alloc_shared((block_m, block_k), dtype)
            b = T.alloc_shared((block_k, block_n), dtype)
            product = T.alloc_fragment((block_m, block_n), "float32")
            top, left = y * block_m, x * block_n

            T.use_swizzle(8)
            T.clear(product)
            for step in T.Pipelined(T.ceildiv(k, block_k), num_stages=stages):
                T.copy(A[top, step * block_k], a)
                T.copy(B[step * block_k, left], b)
                T.gemm(a, b, product)
            for i, j in T.Parallel(block_m, block_n):
                product[i, j] = T.max(product[i, j] + Bias[left + j], 0)
            T.copy(product, C[top, left])

    return gemm_bias_relu


def case(m=256, n=256, k=256):
    """A kernel, its inputs, the right result, and the tolerance."""
    random = np.random.default_rng(0)
    a, b, bias = (random.standard_normal(shape).astype(np.float16) for shape in ((m, k), (k, n), n))
    expected = np.maximum(a.astype(np.float32) @ b.astype(np.float32) + bias, 0)
    return linear_relu(m, n, k), [a, b, bias], expected, 2e-3


if __name__ == "__main__":
    kernel, inputs, expected, tolerance = case()
    result = kernel(*map(tilebridge.to_device, inputs)).numpy()
    np.testing.assert_allclose(result.astype(np.float32), expected, rtol=tolerance, atol=tolerance)
    print(kernel.explain())
    print("The result matches NumPy.")
