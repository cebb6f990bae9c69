# mypy: ignore-errors
"""Cases for barriers and shuffles."""

import numpy as np

import tilebridge
import tilebridge.language as T
from tilebridge.conformance.harness import expect, launch, sample


def barriers(target, live):
    """Threads pass values round the block, over and over. Those from `live` on have ended."""

    @T.prim_func
    def main(X: T.Tensor((2, live), "int32")):
        with T.Kernel(2, threads=128) as block:
            t = T.get_thread_binding()
            cells = T.alloc_shared((live,), "int32")
            if live < 128 and t >= live:
                return
            value = T.alloc_var("int32", X[block, t])
            for step in T.serial(9):
                cells[t] = value
                T.sync_threads()
                value = cells[(t + 37) % live] + step
                T.sync_threads()
            X[block, t] = value

    x = np.arange(2 * live, dtype=np.int32).reshape(2, live)
    expected = np.roll(x, -37 * 9, axis=1) + 36
    launch(tilebridge.compile(main, target=target), target, x)
    expect("X", x, expected)


def wave_barriers(target):
    """Groups of eight lanes pass values round, with no barrier of the block."""

    @T.prim_func
    def main(X: T.Tensor((64,), "int32")):
        with T.Kernel(1, threads=64):
            t = T.get_thread_binding()
            cells, value = T.alloc_shared((64,), "int32"), T.alloc_var("int32", X[t])
            for _ in T.serial(5):
                cells[t] = value
                T.sync_warp()
                value = cells[t // 8 * 8 + (t + 1) % 8]
                T.sync_warp()
            X[t] = value

    x = np.arange(64, dtype=np.int32)
    launch(tilebridge.compile(main, target=target, pass_configs={"tl.disable_thread_storage_sync": True}), target, x)
    expect("X", x, np.roll(np.arange(64).reshape(8, 8), -5, axis=1).ravel())


def shuffles(target, dtype, modes, widths, threads=64):
    """Only the first `threads` of the block's 64 take part."""
    forms = [(mode, width) for mode in modes for width in widths]

    @T.prim_func
    def main(X: T.Tensor((64,), dtype), Y: T.Tensor((len(forms), threads), dtype)):
        with T.Kernel(1, threads=64):
            t = T.get_thread_binding()
            if threads == 64 or t < threads:
                for row, (mode, width) in enumerate(forms):
                    shuffle = T.shfl_sync if mode == "index" else getattr(T, f"shfl_{mode}")
                    Y[row, t] = shuffle(X[t], t * 5 + 3 if mode == "index" else min(3, width - 1), width)

    x = np.arange(1, 65).astype(sample(1, dtype).dtype)
    x *= x.dtype.type((1 << 33) + 1 if x.itemsize == 8 else 1)
    y, t = np.zeros((len(forms), threads), x.dtype), np.arange(threads)
    launch(tilebridge.compile(main, target=target), target, x, y)
    for (mode, width), row in zip(forms, y, strict=True):
        first, step = t // width * width, min(3, width - 1)
        source = {"index": first + (t * 5 + 3) % width, "xor": t ^ step, "up": t - step, "down": t + step}[mode]
        expect(f"{mode} at width {width}", row, x[np.where(source // width == t // width, source, t)])
