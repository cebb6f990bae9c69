"""Dtypes of four bits, the exponent-only float, and short vectors."""

import ml_dtypes
import numpy as np
import pytest
import torch

import tilebridge
import tilebridge.language as T


def packed(patterns):
    return (patterns[..., ::2] & 15 | patterns[..., 1::2] << 4).astype(np.uint8)


@tilebridge.jit
def convert(X, source, dest):
    rows = T.dynamic("rows")
    n = T.const("n")
    X: T.Tensor((rows, n), source)
    Y = T.empty((rows, n), dest)
    with T.Kernel(rows, threads=32) as row:
        staged = T.alloc_fragment((n,), source)
        T.copy(X[row, :], staged)
        T.copy(staged, Y[row, :])
    return Y


def test_float4_rounds_as_the_reference_does(run):
    x = np.append(np.arange(-56, 56) / 8, [-0.0, 0.2501, 4.99, 5.01, 1e30, -np.inf]).astype(np.float32)[None]
    expected = np.clip(x, -6, 6).astype(ml_dtypes.float4_e2m1fn)
    patterns = packed(expected.view(np.uint8))
    assert run(convert, patterns, "float4_e2m1fn", "float32").tobytes() == expected.astype(np.float32).tobytes()
    kernel = tilebridge.compile(convert.trace(source="float32", dest="float4_e2m1fn", n=x.size))
    kernel = tilebridge.compile(
        type(kernel.program)(kernel.program.name, kernel.program.params, kernel.program.kernels)
    )
    run(kernel, x, out := np.zeros_like(patterns))
    assert (out == patterns).all()
    assert "atom" not in kernel.get_kernel_source()


def test_pytorch_gets_its_own_narrow_dtypes(monkeypatch):
    monkeypatch.setenv("TILEBRIDGE_TARGET", "sim:cuda:sm_80")
    x = torch.tensor([[0.0, 1.0, 1.1, -3.0, 3e38, 2.0**-127]])
    scales, halves = convert(x, "float32", "float8_e8m0fnu"), convert(x, "float32", "float4_e2m1fn")
    assert scales.float().tolist() == [[2.0**-127, 1, 2, 4, 2.0**127, 2.0**-127]]
    assert torch.equal(convert(scales, "float8_e8m0fnu", "float32"), scales.float())
    assert (halves.dtype, halves.shape) == (torch.float4_e2m1fn_x2, (1, 3))
    assert convert(halves, "float4_e2m1fn", "float32").tolist() == [[0, 1, 1, -3, 6, 0]]


def test_threads_store_halves_of_one_byte(run):
    n = T.dynamic("n")

    @T.prim_func
    def kernel(Out: T.Tensor((n,), "int4")):
        with T.Kernel(1, threads=32):
            Out[T.get_thread_binding() + 1] = T.get_thread_binding() - 8

    run(tilebridge.compile(kernel), out := np.full(10, 0x55, np.uint8))
    assert (out == packed(np.array([5, *range(-8, 11)]))).all()


def test_a_gemm_of_four_bit_integers(run):
    @T.prim_func
    def kernel(A: T.Tensor((16, 64), "int4"), B: T.Tensor((16, 64), "int4"), C: T.Tensor((16, 16), "int32")):
        with T.Kernel(1, threads=32):
            a, b = T.alloc_shared((16, 64), "int4"), T.alloc_shared((16, 64), "int4")
            c = T.alloc_fragment((16, 16), "int32")
            T.copy(A, a)
            T.copy(B, b)
            T.gemm(a, b, c, transpose_B=True, clear_accum=True)
            T.copy(c, C)

    a, b = np.random.default_rng(0).integers(-8, 8, (2, 16, 64))
    run(tilebridge.compile(kernel), packed(a), packed(b), c := np.zeros((16, 16), np.int32))
    assert (c == a @ b.T).all()


def test_rows_must_be_whole_bytes():
    with pytest.raises(tilebridge.TileError, match="not whole bytes"):
        convert.trace(source="int4", dest="int8", n=3)


def test_wide_accesses_and_vectors(launch):
    @T.prim_func
    def kernel(X: T.Tensor((256,), "float16"), Y: T.Tensor((256,), "float16"), Z: T.Tensor((64,), "float16")):
        with T.Kernel(1, threads=32):
            t = T.get_thread_binding()
            words = T.ldg128(X[8 * t : 8 * t + 8], pred=t < 30)
            T.stg128(Y[8 * t], words, pred=t > 0)
            pairs = T.alloc_local((1,), T.float16x2)
            pairs[0] = T.max2(T.abs2(T.reinterpret(words[1], T.float16x2)), T.float16x2(100, 0))
            Z[2 * t : 2 * t + 2] = pairs[0] * 2

    x, y, z = -np.arange(256, dtype=np.float16), np.ones(256, np.float16), np.zeros(64, np.float16)
    launch(kernel, x, y, z)
    x[240:] = 0
    assert (y[8:] == x[8:]).all() and (y[:8] == 1).all()
    assert (z.reshape(32, 2) == 2 * np.maximum(-x.reshape(32, 8)[:, 2:4], [100, 0])).all()


def test_sums_into_four_bits_wrap(launch):
    @T.prim_func
    def kernel(Out: T.Tensor((33,), "int32")):
        with T.Kernel(1):
            cells, total = T.alloc_shared((32,), "int4"), T.alloc_fragment((1,), "int4")
            T.fill(cells, 7)
            T.reduce_sum(cells[:3], total)
            T.cumsum(cells)
            T.copy(cells, Out[:32])
            T.copy(total, Out[32:])

    launch(kernel, out := np.zeros(33, np.int32))
    assert (out == (7 * np.array([*range(1, 33), 3]) + 8) % 16 - 8).all()


def test_an_atomic_on_four_bits_is_refused():
    with pytest.raises(tilebridge.TileError, match="atomic_add on int4 is not supported"):

        @T.prim_func
        def kernel(Out: T.Tensor((32,), "int4")):
            with T.Kernel(1):
                T.atomic_add(Out[0], 1)
