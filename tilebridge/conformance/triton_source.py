# mypy: ignore-errors
"""Cases in Triton's language."""

import numpy as np
import triton
import triton.language as tl

import tilebridge
from tilebridge.conformance.harness import expect, launch, sample


def gemm(target):
    @triton.jit
    def main(a, b, c, m, n, k):
        rows = 32 * tl.program_id(0) + tl.arange(0, 32)[:, None]
        columns = 32 * tl.program_id(1) + tl.arange(0, 32)[None, :]
        total = tl.zeros((32, 32), tl.float32)
        for start in range(0, k, 16):
            steps = start + tl.arange(0, 16)
            left = tl.load(a + rows * k + steps[None, :], (rows < m) & (steps[None, :] < k), 0.0)
            right = tl.load(b + steps[:, None] * n + columns, (steps[:, None] < k) & (columns < n), 0.0)
            total = tl.dot(left, right, total)
        tl.store(c + rows * n + columns, total, (rows < m) & (columns < n))

    a, b, c = sample((50, 37), "float32", 1), sample((37, 45), "float32", 2), np.zeros((50, 45), np.float32)
    launch(tilebridge.from_triton(main, target)[2, 2], target, a, b, c, 50, 45, 37)
    expect("the product", c, a @ b)


def softmax(target):
    @triton.jit
    def main(x, y, width):
        columns = tl.arange(0, 256)
        at = width * tl.program_id(0) + columns
        values = tl.load(x + at, columns < width, float("-inf"))
        powers = tl.exp(values - tl.max(values))
        tl.store(y + at, powers / tl.sum(powers), columns < width)

    x, y = sample((5, 229), "float32"), np.zeros((5, 229), np.float32)
    launch(tilebridge.from_triton(main, target)[5,], target, x, y, 229)
    expect("the softmax", y, np.exp(x) / np.exp(x).sum(1, keepdims=True), 1e-6)


def histogram(target):
    @triton.jit
    def main(keys, counts, n):
        at = 1024 * tl.program_id(0) + tl.arange(0, 1024)
        tl.atomic_add(counts + tl.load(keys + at, at < n), 1, at < n)

    keys, counts = sample(3001, "int32") + 8, np.zeros(17, np.int32)
    launch(tilebridge.from_triton(main, target)[3,], target, keys, counts, 3001)
    expect("the counts", counts, np.bincount(keys))
