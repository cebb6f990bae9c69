"""Pointer-style Triton source for rows of any width."""

import triton
import triton.language as tl


@triton.jit
def _softmax(x, y, width, block: tl.constexpr):
    columns = tl.arange(0, block)
    at = width * tl.program_id(0) + columns
    values = tl.load(x + at, columns < width, float("-inf"))
    powers = tl.exp(values - tl.max(values))
    tl.store(y + at, powers / tl.sum(powers), columns < width)


def softmax(through, x, y):
    launch, width = through(_softmax)[(len(x),)], x.shape[1]
    return lambda: launch(x, y, width, triton.next_power_of_2(width))


@triton.jit
def _rms_norm(x, gain, y, width, block: tl.constexpr):
    columns = tl.arange(0, block)
    at, inside = width * tl.program_id(0) + columns, columns < width
    values = tl.load(x + at, inside, 0.0)
    scale = tl.rsqrt(tl.sum(values * values) / width + 1e-6)
    tl.store(y + at, values * scale * tl.load(gain + columns, inside), inside)


def rms_norm(through, x, gain, y):
    launch, width = through(_rms_norm)[(len(x),)], x.shape[1]
    return lambda: launch(x, gain, y, width, triton.next_power_of_2(width))


@triton.jit
def _gemm(a, b, c, m, n, k, height: tl.constexpr, width: tl.constexpr, depth: tl.constexpr):
    rows = height * tl.program_id(1) + tl.arange(0, height)[:, None]
    columns = width * tl.program_id(0) + tl.arange(0, width)[None, :]
    total = tl.zeros((height, width), tl.float32)
    for start in range(0, k, depth):
        steps = start + tl.arange(0, depth)
        left = tl.load(a + rows * k + steps[None, :], (rows < m) & (steps[None, :] < k), 0.0)
        right = tl.load(b + steps[:, None] * n + columns, (steps[:, None] < k) & (columns < n), 0.0)
        total = tl.dot(left, right, total, input_precision="ieee")
    tl.store(c + rows * n + columns, total, (rows < m) & (columns < n))


def gemm(through, a, b, c, tile):
    (m, k), n = a.shape, b.shape[1]
    launch = through(_gemm)[(triton.cdiv(n, tile[1]), triton.cdiv(m, tile[0]))]
    return lambda: launch(a, b, c, m, n, k, *tile)
