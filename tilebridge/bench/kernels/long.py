"""A kernel whose source is as long as one likes."""

import tilebridge
import tilebridge.language as T


@tilebridge.jit
def layers(rows, width, count):
    """Each layer scales a row and centres it. All are written out while tracing."""

    @T.prim_func
    def main(
        X: T.Tensor((rows, width), "float32"),
        Gains: T.Tensor((count, width), "float32"),
        Y: T.Tensor((rows, width), "float32"),
    ):
        with T.Kernel(rows, threads=128) as row:
            values = T.alloc_fragment((width,), "float32")
            total = T.alloc_fragment((1,), "float32")
            T.copy(X[row, :], values)
            for layer in list(range(count)):
                for i in T.Parallel(width):
                    values[i] = values[i] * Gains[layer, i] + 1
                T.reduce_sum(values, total, dim=0)
                for i in T.Parallel(width):
                    values[i] -= total[0] / width
            T.copy(values, Y[row, :])

    return main
