"""Attention with an online softmax, so that the scores never reach memory.

A block owns a tile of queries and walks over the keys. For each query it keeps the greatest score so far, and the
weights' sum and the weighted values relative to that score. A causal mask aligns the last query with the last key.
"""

import math

import numpy as np

import tilebridge
import tilebridge.language as T


@tilebridge.jit(out_idx=-1, pass_configs={tilebridge.PassConfigKey.TL_ENABLE_FAST_MATH: True})
def attention(
    batch, heads, queries, keys, depth, causal=False, dtype="float16", block_q=128, block_k=128, stages=2, threads=256
):
    if causal and keys < queries:
        raise ValueError(f"causal attention needs at least as many keys ({keys}) as queries ({queries})")
    scale = math.log2(math.e) / math.sqrt(depth)

    @T.prim_func
    def flash_attention(
        Q: T.Tensor((batch, heads, queries, depth), dtype),
        K: T.Tensor((batch, heads, keys, depth), dtype),
        V: T.Tensor((batch, heads, keys, depth), dtype),
        Out: T.Tensor((batch, heads, queries, depth), dtype),
    ):
        with T.Kernel(T.ceildiv(queries, block_q), heads, batch, threads=threads) as (tile, head, item):
            q = T.alloc_shared((block_q, depth), dtype)
            k = T.alloc_shared((block_k, depth), dtype)
            v = T.alloc_shared((block_k, depth), dtype)
            scores = T.alloc_fragment((block_q, block_k), "float32")
            weights = T.alloc_fragment((block_q, block_k), dtype)
            mixed = T.alloc_fragment((block_q, depth), "float32")
            peak = T.alloc_fragment((block_q,), "float32")
            decay = T.alloc_fragment((block_q,), "float32")
            total = T.alloc_fragment((block_q,), "float32")
            first = tile * block_q
            horizon = first + keys - queries + 1  # How many keys the tile's first query sees, if causal.

            T.copy(Q[item, head, first, 0], q)
            T.fill(peak, -T.infinity("float32"))
            T.clear(total)
            T.clear(mixed)
            needed = T.min(horizon + block_q - 1, keys) if causal else keys
            for step in T.Pipelined(T.ceildiv(needed, block_k), num_stages=stages):
                T.copy(K[item, head, step * block_k, 0], k)
                T.copy(V[item, head, step * block_k, 0], v)
                T.gemm(q, k, scores, transpose_B=True, clear_accum=True, policy=T.GemmWarpPolicy.FullRow)
                if causal or keys % block_k:
                    for i, j in T.Parallel(block_q, block_k):
                        is_visible = step * block_k + j < (horizon + i if causal else keys)
                        scores[i, j] = T.if_then_else(is_visible, scores[i, j], -T.infinity("float32"))

                T.copy(peak, decay)
                T.reduce_max(scores, peak, clear=False)
                for i in T.Parallel(block_q):
                    decay[i] = T.exp2((decay[i] - peak[i]) * scale)
                    total[i] *= decay[i]
                for i, j in T.Parallel(block_q, block_k):
                    scores[i, j] = T.exp2(scores[i, j] * scale - peak[i] * scale)
                T.reduce_sum(scores, total, clear=False)
                T.copy(scores, weights)

                for i, d in T.Parallel(block_q, depth):
                    mixed[i, d] *= decay[i]
                T.gemm(weights, v, mixed, policy=T.GemmWarpPolicy.FullRow)

            for i, d in T.Parallel(block_q, depth):
                mixed[i, d] *= 1 / total[i]
            T.copy(mixed, Out[item, head, first, 0])

    return flash_attention


def case(batch=1, heads=2, queries=256, keys=256, depth=64, causal=True):
    """A kernel, its inputs, the right result, and the tolerance."""
    random = np.random.default_rng(0)
    inputs = [random.standard_normal((batch, heads, n, depth)).astype(np.float16) for n in (queries, keys, keys)]
    q, k, v = (array.astype(np.float32) for array in inputs)
    scores = q @ k.swapaxes(-1, -2) / math.sqrt(depth)
    if causal:
        scores = np.where(np.tri(queries, keys, keys - queries, dtype=bool), scores, -np.inf)
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    expected = weights / weights.sum(axis=-1, keepdims=True) @ v
    return attention(batch, heads, queries, keys, depth, causal), inputs, expected, 2e-3


if __name__ == "__main__":
    kernel, inputs, expected, tolerance = case()
    result = kernel(*map(tilebridge.to_device, inputs)).numpy()
    np.testing.assert_allclose(result.astype(np.float32), expected, rtol=tolerance, atol=tolerance)
    print(kernel.explain())
    print("The result matches NumPy.")
