"""Attention's backward pass in plain pointer-style Triton, by the same steps as the tile source."""

import triton
import triton.language as tl


@triton.jit
def _prepare(out, dout, delta, sums, dim: tl.constexpr):
    rows = 32 * tl.program_id(0) + tl.arange(0, 32)
    at = dim * rows[:, None] + tl.arange(0, dim)[None, :]
    tl.store(delta + rows, tl.sum(tl.load(out + at).to(tl.float32) * tl.load(dout + at), 1))
    tl.store(sums + at, 0.0)


@triton.jit
def _gradients(
    q,
    k,
    v,
    dout,
    lse,
    delta,
    sums,
    dk,
    dv,
    length,
    scale,
    dim: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
    causal: tl.constexpr,
):
    head, top = length * tl.program_id(1), height * tl.program_id(0)
    rows = top + tl.arange(0, height)
    own = dim * (head + rows)[:, None] + tl.arange(0, dim)[None, :]
    keys, values = tl.load(k + own), tl.load(v + own)
    key_sum, value_sum = tl.zeros((height, dim), tl.float32), tl.zeros((height, dim), tl.float32)
    for start in range(top if causal else 0, length, width):
        columns = start + tl.arange(0, width)
        at = dim * (head + columns)[:, None] + tl.arange(0, dim)[None, :]
        queries, slopes = tl.load(q + at), tl.load(dout + at)
        weights = tl.exp2(
            tl.dot(keys, queries.T) * (scale * 1.4426950408889634) - tl.load(lse + head + columns)[None, :]
        )
        if causal:
            weights = tl.where(rows[:, None] <= columns[None, :], weights, 0.0)
        value_sum = tl.dot(weights.to(slopes.dtype), slopes, value_sum)
        change = (weights * (tl.dot(values, slopes.T) - tl.load(delta + head + columns)[None, :])).to(queries.dtype)
        key_sum = tl.dot(change, queries, key_sum)
        tl.atomic_add(sums + at, tl.dot(change.T, keys), sem="relaxed")
    tl.store(dk + own, key_sum * scale)
    tl.store(dv + own, value_sum)


@triton.jit
def _finish(sums, dq, scale, block: tl.constexpr):
    at = block * tl.program_id(0) + tl.arange(0, block)
    tl.store(dq + at, tl.load(sums + at) * scale)


def attention_backward(through, q, k, v, out, dout, lse, delta, sums, dk, dv, dq, tile, warps, stages, causal):
    batch, heads, length, dim = q.shape
    assert length % tile[0] == 0 == tile[0] % tile[1], "this kernel takes whole tiles only"
    scale, parts = dim**-0.5, (lse.numel() // 32,)
    prepare, finish = through(_prepare)[parts], through(_finish)[parts]
    gradients = through(_gradients)[(length // tile[0], batch * heads)]
    arguments = (q, k, v, dout, lse, delta, sums, dk, dv, length, scale, dim, *tile, causal)

    def launch():
        prepare(out, dout, delta, sums, dim)
        main = gradients(*arguments, num_warps=warps, num_stages=stages)
        finish(sums, dq, scale, 32 * dim)
        return main

    return launch
