"""The gradients of attention. A block owns a tile of keys, with their dK and dV, and adds its share of dQ atomically.

The weights are recomputed from `Normal`, which the forward pass saves: for each query, log2 of the sum of exp(score).
`Drift` is the dot product of each query's output with that output's gradient. dQ must hold zeros at the start.
"""

import math

import numpy as np

import tilebridge
import tilebridge.language as T


@tilebridge.jit(pass_configs={tilebridge.PassConfigKey.TL_ENABLE_FAST_MATH: True})
def attention_backward(heads, length, depth, causal, block_k=128, block_q=64, stages=2, threads=256):
    scale = 1 / math.sqrt(depth)
    tensor, rows = T.Tensor((heads, length, depth), "float16"), T.Tensor((heads, length), "float32")
    gradient = T.Tensor((heads, length, depth), "float32")

    @T.prim_func
    def gradients(
        Q: tensor, K: tensor, V: tensor, dOut: tensor, Normal: rows, Drift: rows, dK: tensor, dV: tensor, dQ: gradient
    ):
        with T.Kernel(T.ceildiv(length, block_k), heads, threads=threads) as (tile, head):
            k, v = T.alloc_shared((block_k, depth), "float16"), T.alloc_shared((block_k, depth), "float16")
            q, d_out = T.alloc_shared((block_q, depth), "float16"), T.alloc_shared((block_q, depth), "float16")
            normal, drift = T.alloc_shared((block_q,), "float32"), T.alloc_shared((block_q,), "float32")
            weights = T.alloc_fragment((block_k, block_q), "float32")
            d_weights = T.alloc_fragment((block_k, block_q), "float32")
            narrow_weights = T.alloc_fragment((block_k, block_q), "float16")
            d_scores = T.alloc_shared((block_k, block_q), "float16")
            d_k, d_v = T.alloc_fragment((block_k, depth), "float32"), T.alloc_fragment((block_k, depth), "float32")
            d_q = T.alloc_fragment((block_q, depth), "float32")
            first = tile * block_k

            T.copy(K[head, first, 0], k)
            T.copy(V[head, first, 0], v)
            T.clear(d_k)
            T.clear(d_v)
            for step in T.Pipelined(first // block_q if causal else 0, T.ceildiv(length, block_q), num_stages=stages):
                start = step * block_q
                T.copy(Q[head, start, 0], q)
                T.copy(Normal[head, start], normal)
                T.gemm(k, q, weights, transpose_B=True, clear_accum=True)
                T.copy(dOut[head, start, 0], d_out)
                T.copy(Drift[head, start], drift)
                T.gemm(v, d_out, d_weights, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(block_k, block_q):
                    is_visible = first + i <= (start + j if causal else length - 1)
                    weight = T.exp2(weights[i, j] * (scale * math.log2(math.e)) - normal[j])
                    weights[i, j] = T.if_then_else(is_visible, weight, 0)
                T.copy(weights, narrow_weights)
                T.gemm(narrow_weights, d_out, d_v)
                for i, j in T.Parallel(block_k, block_q):
                    d_scores[i, j] = weights[i, j] * (d_weights[i, j] - drift[j]) * scale
                T.gemm(d_scores, q, d_k)
                T.gemm(d_scores, k, d_q, transpose_A=True, clear_accum=True)
                T.atomic_add(dQ[head, start, 0], d_q)
            T.copy(d_k, dK[head, first, 0])
            T.copy(d_v, dV[head, first, 0])

    return gradients


def case(heads=1, length=200, depth=64, causal=True):
    """A kernel, its arguments, and what the last three of them must hold afterwards."""
    inputs = np.random.default_rng(0).standard_normal((4, heads, length, depth)).astype(np.float16)
    q, k, v, d_out = inputs.astype(np.float32)
    powers = np.exp(q @ k.swapaxes(1, 2) / math.sqrt(depth)) * (np.tri(length, dtype=bool) | (not causal))
    weights = powers / powers.sum(axis=2, keepdims=True)
    drift = (weights @ v * d_out).sum(axis=2)
    d_scores = weights * (d_out @ v.swapaxes(1, 2) - drift[..., None]) / math.sqrt(depth)
    outputs = [np.zeros(q.shape, dtype) for dtype in (np.float16, np.float16, np.float32)]
    expected = [d_scores.swapaxes(1, 2) @ q, weights.swapaxes(1, 2) @ d_out, d_scores @ k]
    arguments = [*inputs, np.log2(powers.sum(axis=2)), drift, *outputs]
    return attention_backward(heads, length, depth, causal), arguments, expected


if __name__ == "__main__":
    kernel, arrays, expected = case()
    arguments = [tilebridge.to_device(array) for array in arrays]
    kernel(*arguments)
    np.testing.assert_allclose([each.numpy() for each in arguments[-3:]], expected, rtol=5e-3, atol=5e-3)
    print(kernel.explain())
    print("The result matches NumPy.")
