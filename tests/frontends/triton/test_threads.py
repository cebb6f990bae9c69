"""Several threads take up Triton kernels at once."""

import gc
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import triton
import triton.language as tl

import tilebridge


def scaled(x, y, factor: tl.constexpr):
    at = tl.arange(0, 16)
    tl.store(y + at, tl.load(x + at) * factor + (1 + (2 + (3 + (4 - 10)))))


def test_a_thread_switch_inside_a_parse():
    """A collection that runs Python code lets another thread in while a syntax tree is being built."""

    def switch(*_):
        if sys._getframe(1).f_globals.get("__name__") == "ast":
            time.sleep(0.001)

    def launch(factor):
        x, y = np.arange(16, dtype=np.int32), np.zeros(16, np.int32)
        tilebridge.from_triton(kernels[factor], "sim:cuda:sm_80")[(1,)](x, y, factor)
        return (y == x * factor).all()

    kernels = [triton.jit(scaled) for _ in range(8)]
    assert launch(0)
    thresholds = gc.get_threshold()
    gc.set_threshold(10, 10**6, 10**6)
    gc.callbacks.append(switch)
    try:
        with ThreadPoolExecutor(8) as pool:
            assert all(pool.map(launch, range(8)))
    finally:
        gc.callbacks.remove(switch)
        gc.set_threshold(*thresholds)
