"""Softmax along each row. A block holds one row in its registers, so memory is read and written once."""

import numpy as np

import tilebridge
import tilebridge.language as T


@tilebridge.jit(out_idx=-1)
def softmax(rows, columns, dtype="float16", threads=256):
    @T.prim_func
    def row_softmax(X: T.Tensor((rows, columns), dtype), Y: T.Tensor((rows, columns), dtype)):
        with T.Kernel(rows, threads=threads) as row:
            x = T.alloc_fragment((columns,), "float32")
            peak = T.alloc_fragment((1,), "float32")
            total = T.alloc_fragment((1,), "float32")

            T.copy(X[row, :], x)
            T.reduce_max(x, peak)
            for j in T.Parallel(columns):
                x[j] = T.exp(x[j] - peak[0])
            T.reduce_sum(x, total)
            for j in T.Parallel(columns):
                x[j] *= 1 / total[0]
            T.copy(x, Y[row, :])

    return row_softmax


def case(rows=37, columns=1000):
    """A kernel, its inputs, the right result, and the tolerance."""
    x = np.random.default_rng(0).normal(scale=3, size=(rows, columns)).astype(np.float32)
    weights = np.exp(x - x.max(axis=1, keepdims=True))
    return softmax(rows, columns, "float32"), [x], weights / weights.sum(axis=1, keepdims=True), 1e-6


if __name__ == "__main__":
    kernel, inputs, expected, tolerance = case()
    result = kernel(*map(tilebridge.to_device, inputs)).numpy()
    np.testing.assert_allclose(result.astype(np.float32), expected, rtol=tolerance, atol=tolerance)
    print(kernel.explain())
    print("The result matches NumPy.")
