"""The CUDA printer. On a GPU these tests check its every operation against the IR's own definition."""

import numpy as np
import pytest

import tilebridge
import tilebridge.language as T
from tests.core.cfamily import cases
from tilebridge.backends.cuda.targets import TARGETS
from tilebridge.core.ir import Kernel, Program, Var, const
from tilebridge.core.ir.dtypes import DTYPES

THREADS = 128
BLOCK, THREAD = Var.below("block", cases.POINTS // THREADS), Var.below("thread", THREADS)
POINT = BLOCK * THREADS + THREAD
NARROW_FLOATS = [dtype for dtype in DTYPES.values() if dtype.is_float and dtype.bits < 32]
FAST_MATH = {tilebridge.PassConfigKey.TL_ENABLE_FAST_MATH: True}


def program(sheet):
    kernel = Kernel("sheet", (const(BLOCK.high + 1),), (BLOCK,), THREADS, THREAD, sheet.body())
    return Program("sheet", tuple(sheet.arrays), (kernel,))


def check(run, sheet):
    kernel = tilebridge.compile(program(sheet))
    run(kernel, *sheet.arrays.values())
    sheet.check()


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=str)
def test_every_operation_on_edge_values(run, dtype):
    check(run, cases.every_operation(POINT, dtype))


@pytest.mark.parametrize("dtype", NARROW_FLOATS, ids=str)
def test_narrow_floats_round_to_even(run, dtype):
    check(run, cases.roundings(POINT, dtype))


@pytest.mark.parametrize("seed", range(3))
def test_narrowing_to_32_bits_changes_no_value(run, seed):
    check(run, cases.random_integers(POINT, seed))


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=str)
def test_every_operation_compiles_for_the_oldest_and_the_newest(dtype):
    sheet = program(cases.every_operation(POINT, dtype))
    for arch in (next(iter(TARGETS)), next(reversed(TARGETS))) if dtype.bits < 32 else ("sm_75",):
        assert f".target {arch}" in tilebridge.compile(sheet, target=f"cuda:{arch}").get_assembly()


APPROXIMATED = {
    T.exp: np.exp,
    T.exp2: np.exp2,
    T.exp10: lambda x: 10**x,
    T.log: np.log,
    T.log2: np.log2,
    T.log10: np.log10,
    T.sqrt: np.sqrt,
    T.rsqrt: lambda x: x**-0.5,
    T.sin: np.sin,
    T.cos: np.cos,
    T.tanh: np.tanh,
    lambda x: 3 / x: lambda x: 3 / x,
    lambda x: x / 3: lambda x: x / 3,
}


@T.prim_func
def approximations(X: T.Tensor((128,), "float32"), Out: T.Tensor((len(APPROXIMATED), 128), "float32")):
    with T.Kernel(1, threads=128):
        for i in T.Parallel(128):
            for row, function in list(enumerate(APPROXIMATED)):
                Out[row, i] = function(X[i])


def test_fast_math_is_close(run):
    x = np.linspace(0.01, 3, 128, dtype=np.float32)
    out = run(tilebridge.compile(approximations, out_idx=1, pass_configs=FAST_MATH), x)
    np.testing.assert_allclose(out, [function(x) for function in APPROXIMATED.values()], rtol=1e-3, atol=1e-5)


def test_only_fast_math_approximates():
    fast = tilebridge.compile(approximations, target="cuda:sm_75", pass_configs=FAST_MATH).get_assembly()
    precise = tilebridge.compile(approximations, target="cuda:sm_75").get_assembly()
    assert "div.rn.f32" in precise and "div.rn.f32" not in fast
    assert "sin.approx" in fast and "sin.approx" not in precise


def test_names_and_messages_stay_text(run):
    @T.prim_func
    def größe(int: T.Tensor((32,), "int32"), half: T.Tensor((32,), "float16"), threadIdx: T.int32):
        with T.Kernel(1, threads=32):
            main = T.get_thread_binding()
            __shared__ = int[main] + threadIdx
            T.device_assert(__shared__ > 0, 'a "quote", 100%s and\na new line */')
            if __shared__ < 0:
                T.print(__shared__, 'größe "%n" \\')
            half[main] = __shared__

    out = np.zeros(32, np.float16)
    run(tilebridge.compile(größe), np.arange(32, dtype=np.int32), out, 2)
    assert out.tolist() == list(range(2, 34))
    assert "vprintf" in tilebridge.compile(größe, target="cuda:sm_80").get_assembly()


def test_no_pointer_is_promised_to_be_unshared_where_atomics_order_memory():
    def copy(order):
        @T.prim_func
        def main(Flag: T.Tensor((1,), "int32"), X: T.Tensor((32,), "int32"), Out: T.Tensor((32,), "int32")):
            with T.Kernel(1, threads=32):
                t = T.get_thread_binding()
                if T.atomic_load(Flag[0], memory_order=order) != 0:
                    Out[t] = X[t]

        return tilebridge.compile(main, target="cuda:sm_90a").get_assembly()

    assert "ld.global.nc" in copy("relaxed")
    assert "ld.global.nc" not in copy("acquire")


def test_threads_that_hold_only_padding_store_nothing(run):
    @T.prim_func
    def main(
        X: T.Tensor((2, 7), "float32"), Peaks: T.Tensor((7,), "int32"), Out: T.StridedTensor((2, 7), (8, 1), "float32")
    ):
        with T.Kernel(1, threads=128):
            tile, peaks = T.alloc_shared((2, 7), "float32"), T.alloc_shared((7,), "int32")
            T.copy(X, tile)
            T.reduce_absmax(tile, peaks, dim=0)
            T.copy(peaks, Peaks)
            T.copy(tile, Out)

    x = np.arange(14, dtype=np.float32).reshape(2, 7)
    peaks, out = np.zeros(7, np.int32), np.full((2, 8), -1, np.float32)
    run(tilebridge.compile(main), x, peaks, out[:, :7])
    np.testing.assert_array_equal(peaks, x[1])
    np.testing.assert_array_equal(out, np.pad(x, ((0, 0), (0, 1)), constant_values=-1))
