"""Adds two vectors. The last block may overhang: loads past the end give 0, and stores there do nothing."""

import numpy as np

import tilebridge
import tilebridge.language as T


@tilebridge.jit(out_idx=-1)
def add(length, dtype="float32", block=1024, threads=256):
    @T.prim_func
    def vector_add(X: T.Tensor((length,), dtype), Y: T.Tensor((length,), dtype), Sum: T.Tensor((length,), dtype)):
        with T.Kernel(T.ceildiv(length, block), threads=threads) as part:
            for i in T.Parallel(block):
                at = part * block + i
                Sum[at] = X[at] + Y[at]

    return vector_add


def case(length=100_003):
    """A kernel, its inputs, the right result, and the tolerance."""
    x, y = np.random.default_rng(0).standard_normal((2, length), np.float32)
    return add(length), [x.copy(), y.copy()], x + y, 0


if __name__ == "__main__":
    kernel, inputs, expected, tolerance = case()
    result = kernel(*map(tilebridge.to_device, inputs)).numpy()
    np.testing.assert_allclose(result.astype(np.float32), expected, rtol=tolerance, atol=tolerance)
    print(kernel.explain())
    print("The result matches NumPy.")
