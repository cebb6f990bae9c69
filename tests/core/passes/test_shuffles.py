"""Shuffles and warp reductions by value."""

import numpy as np
import pytest

import tilebridge
import tilebridge.language as T
from tests.core.passes.bare import run_on
from tilebridge.core.errors import UnsupportedError
from tilebridge.core.ir import ShuffleMode
from tilebridge.core.ir.dtypes import DTYPES, boolean
from tilebridge.core.target import ShuffleRule

THREADS = 64
SHUFFLES = [
    (shuffle, lane, width)
    for shuffle in (T.shfl_sync, T.shfl_xor, T.shfl_up, T.shfl_down)
    for lane, width in ((1, 32), (5, 8), (9, 8), (16, 32), (33, 32), (0, 1), (None, 16))
]
"""A lane of None differs between the threads."""


def source(shuffle, thread, lane, width):
    lane = thread * 7 % 40 if lane is None else lane
    start = thread // width * width
    if shuffle is T.shfl_sync:
        return start + lane % width
    other = {T.shfl_xor: thread ^ lane, T.shfl_up: thread - lane, T.shfl_down: thread + lane}[shuffle]
    leaves = lane >= 32 or other >= start + width or (shuffle is T.shfl_up and other < start)
    return thread if leaves else other


def check_every_shuffle(launch, dtype):
    @T.prim_func
    def main(X: T.Tensor((THREADS,), dtype.name), Out: T.Tensor((len(SHUFFLES), THREADS), dtype.name)):
        with T.Kernel(1, threads=THREADS):
            t = T.get_thread_binding()
            for row, (shuffle, lane, width) in list(enumerate(SHUFFLES)):
                Out[row, t] = shuffle(X[t], t * 7 % 40 if lane is None else lane, width)

    raw = np.random.default_rng(0).integers(0, 2 if dtype is boolean else 256, (THREADS, dtype.bytes), np.uint8)
    out = np.zeros((len(SHUFFLES), THREADS), dtype.numpy)
    launch(main, raw.view(dtype.numpy).reshape(-1), out)
    sources = [[source(shuffle, t, lane, width) for t in range(THREADS)] for shuffle, lane, width in SHUFFLES]
    assert out.tobytes() == raw[sources].tobytes()


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=str)
def test_every_mode_keeps_every_bit(run, dtype):
    check_every_shuffle(lambda program, *arrays: run(tilebridge.compile(program), *arrays), dtype)


@pytest.mark.parametrize("dtype", ["int8", "float32", "float64"])
@pytest.mark.parametrize("rules", [(ShuffleRule({ShuffleMode.INDEX}),), ()], ids=["indexed", "none"])
def test_a_target_that_lacks_some_modes_or_all(dtype, rules):
    check_every_shuffle(lambda program, *arrays: run_on(program, *arrays, shuffles=rules), DTYPES[dtype])


def test_only_the_lanes_of_the_mask_take_part(run):
    @T.prim_func
    def main(Out: T.Tensor((32,), "int32")):
        with T.Kernel(1, threads=32):
            t = T.get_thread_binding()
            if t < 8:
                Out[t] = T.shfl_xor(t * 10, 3, mask=0xFF)

    out = np.full(32, -1, np.int32)
    run(tilebridge.compile(main), out)
    assert out.tolist() == [(t ^ 3) * 10 for t in range(8)] + [-1] * 24
    with pytest.raises(UnsupportedError, match="needs all threads of the block"):
        run_on(main, out)


@pytest.mark.parametrize(("dtype", "unit"), [("int32", 1), ("float32", 1), ("int64", 2**33 + 1)])
def test_a_sum_over_a_partial_wave(run, dtype, unit):
    @T.prim_func
    def main(X: T.Tensor((48,), dtype), Total: T.Tensor((1,), dtype)):
        with T.Kernel(1, threads=48):
            t = T.get_thread_binding()
            partial = T.warp_reduce_sum(X[t])
            if t % 32 == 0:
                T.atomic_add(Total[0], partial)

    total = np.zeros(1, dtype)
    run(tilebridge.compile(main), (np.arange(1, 49) * unit).astype(dtype), total)
    assert total[0] == 1176 * unit


def test_a_wave_reduces_through_shared_memory_with_its_own_barrier(run):
    @T.prim_func
    def main(X: T.Tensor((8,), "int32"), Total: T.Tensor((1,), "int32")):
        with T.Kernel(1, threads=32):
            t, cells = T.get_thread_binding(), T.alloc_shared((8,), "int32")
            if t < 8:
                cells[t] = X[t]
            for half in (4, 2, 1):
                T.sync_warp()
                if t < half:
                    cells[t] += cells[t + half]
            if t == 0:
                Total[0] = cells[0]

    total, manual = np.zeros(1, np.int32), {tilebridge.PassConfigKey.TL_DISABLE_THREAD_STORAGE_SYNC: True}
    run(tilebridge.compile(main, pass_configs=manual), 3 ** np.arange(8, dtype=np.int32), total)
    assert total[0] == 3280


def test_the_target_decides_the_widest_shuffle():
    @T.prim_func
    def main(Out: T.Tensor((64,), "int32")):
        with T.Kernel(1, threads=64):
            t = T.get_thread_binding()
            Out[t] = T.shfl_xor(t, 32, width=64)

    out, rules = np.zeros(64, np.int32), (ShuffleRule(set(ShuffleMode)),)
    run_on(main, out, lanes=64, shuffles=rules)
    assert out.tolist() == [t ^ 32 for t in range(64)]
    with pytest.raises(UnsupportedError, match="wider than the 32 lanes") as caught:
        run_on(main, out, shuffles=rules)
    assert "shfl_xor" in caught.value.span.text


@pytest.mark.parametrize("name", ["sim:hip:gfx942", "sim:hip:gfx1100"])
def test_a_gemm_on_32_threads_whatever_the_wave(name):
    @T.prim_func
    def main(A: T.Tensor((32, 32), "float16"), C: T.Tensor((32, 32), "float32")):
        with T.Kernel(1, threads=32):
            a, product = T.alloc_shared((32, 32), "float16"), T.alloc_fragment((32, 32), "float32")
            T.copy(A, a)
            T.gemm(a, a, product, clear_accum=True)
            T.copy(product, C)

    a, c = np.random.default_rng(0).integers(-4, 5, (32, 32)).astype(np.float16), np.zeros((32, 32), np.float32)
    tilebridge.compile(main, target=name)(a, c)
    np.testing.assert_array_equal(c, a @ a)
