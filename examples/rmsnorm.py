"""RMSNorm along each row, with a learned gain. The number of rows is dynamic: one kernel serves every batch."""

import numpy as np

import tilebridge
import tilebridge.language as T


@tilebridge.jit(out_idx=-1)
def rmsnorm(columns, dtype="float16", epsilon=1e-6, threads=256):
    rows = T.dynamic("rows")

    @T.prim_func
    def rms_norm(
        X: T.Tensor((rows, columns), dtype), Gain: T.Tensor((columns,), dtype), Y: T.Tensor((rows, columns), dtype)
    ):
        with T.Kernel(rows, threads=threads) as row:
            x = T.alloc_fragment((columns,), "float32")
            squares = T.alloc_fragment((columns,), "float32")
            total = T.alloc_fragment((1,), "float32")

            T.copy(X[row, :], x)
            for j in T.Parallel(columns):
                squares[j] = x[j] * x[j]
            T.reduce_sum(squares, total)
            for j in T.Parallel(columns):
                Y[row, j] = x[j] * T.rsqrt(total[0] / columns + epsilon) * Gain[j]

    return rms_norm


def case(rows=37, columns=1000):
    """A kernel, its inputs, the right result, and the tolerance."""
    random = np.random.default_rng(0)
    x, gain = (random.standard_normal(shape).astype(np.float16) for shape in ((rows, columns), columns))
    wide = x.astype(np.float32)
    expected = wide / np.sqrt(np.mean(wide * wide, axis=1, keepdims=True) + 1e-6) * gain
    return rmsnorm(columns), [x, gain], expected, 1e-3


if __name__ == "__main__":
    kernel, inputs, expected, tolerance = case()
    result = kernel(*map(tilebridge.to_device, inputs)).numpy()
    np.testing.assert_allclose(result.astype(np.float32), expected, rtol=tolerance, atol=tolerance)
    print(kernel.explain())
    print("The result matches NumPy.")
