"""Plain float32 tile source, for processors."""

import tilebridge
import tilebridge.language as T


@tilebridge.jit
def gemm(M, N, K, tile=(128, 128, 64)):
    height, width, depth = tile

    @T.prim_func
    def main(A: T.Tensor((M, K), "float32"), B: T.Tensor((K, N), "float32"), C: T.Tensor((M, N), "float32")):
        with T.Kernel(T.ceildiv(N, width), T.ceildiv(M, height)) as (column, row):
            a = T.alloc_shared((height, depth), "float32")
            b = T.alloc_shared((depth, width), "float32")
            total = T.alloc_fragment((height, width), "float32")
            T.clear(total)
            for k in T.Pipelined(T.ceildiv(K, depth)):
                T.copy(A[row * height, k * depth], a)
                T.copy(B[k * depth, column * width], b)
                T.gemm(a, b, total)
            T.copy(total, C[row * height, column * width])

    return main


@tilebridge.jit
def softmax(rows, width):
    @T.prim_func
    def main(X: T.Tensor((rows, width), "float32"), Y: T.Tensor((rows, width), "float32")):
        with T.Kernel(rows) as row:
            values = T.alloc_fragment((width,), "float32")
            peak = T.alloc_fragment((1,), "float32")
            mass = T.alloc_fragment((1,), "float32")
            T.copy(X[row, :], values)
            T.reduce_max(values, peak)
            for j in T.Parallel(width):
                values[j] = T.exp(values[j] - peak[0])
            T.reduce_sum(values, mass)
            for j in T.Parallel(width):
                Y[row, j] = values[j] / mass[0]

    return main


@tilebridge.jit
def rms_norm(rows, width):
    @T.prim_func
    def main(
        X: T.Tensor((rows, width), "float32"),
        Gain: T.Tensor((width,), "float32"),
        Y: T.Tensor((rows, width), "float32"),
    ):
        with T.Kernel(rows) as row:
            values = T.alloc_fragment((width,), "float32")
            squares = T.alloc_fragment((width,), "float32")
            energy = T.alloc_fragment((1,), "float32")
            T.copy(X[row, :], values)
            for j in T.Parallel(width):
                squares[j] = values[j] * values[j]
            T.reduce_sum(squares, energy)
            for j in T.Parallel(width):
                Y[row, j] = values[j] * T.rsqrt(energy[0] / width + 1e-6) * Gain[j]

    return main
