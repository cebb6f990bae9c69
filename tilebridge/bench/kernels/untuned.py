"""Plain tile source for operands that come in batches, with strides or with sizes known only at the call."""

import tilebridge
import tilebridge.language as T


@tilebridge.jit
def gemm(M, N, K, batch, pitches, is_dynamic, tile, stages, threads):
    """With `batch`, each operand has that leading axis. With `pitches`, A and B are windows of wider matrices."""
    height, width, depth = tile
    if is_dynamic:
        M, N, K = T.dynamic("M"), T.dynamic("N"), T.dynamic("K")
    leading = (batch,) if batch else ()

    def matrix(rows, columns, pitch=0):
        if pitch:
            return T.StridedTensor((rows, columns), (pitch, 1), "bfloat16")
        return T.Tensor((*leading, rows, columns), "bfloat16")

    Left, Right, Product = matrix(M, K, pitches[0]), matrix(K, N, pitches[1]), matrix(M, N)

    def at(item, *indices):
        return (item, *indices) if batch else indices

    @T.prim_func
    def main(A: Left, B: Right, Bias: T.Tensor((1,), "bfloat16"), C: Product):
        with T.Kernel(T.ceildiv(N, width), T.ceildiv(M, height), max(batch, 1), threads=threads) as (column, row, item):
            a = T.alloc_shared((height, depth), "bfloat16")
            b = T.alloc_shared((depth, width), "bfloat16")
            result = T.alloc_shared((height, width), "bfloat16")
            total = T.alloc_fragment((height, width), "float32")
            T.clear(total)
            for k in T.Pipelined(T.ceildiv(K, depth), num_stages=stages):
                T.copy(A[at(item, row * height, k * depth)], a)
                T.copy(B[at(item, k * depth, column * width)], b)
                T.gemm(a, b, total)
            T.copy(total, result)
            T.copy(result, C[at(item, row * height, column * width)])

    return main
