"""Kernels that the scheduling passes rearrange give right values, and ptxas takes them as they are meant."""

import numpy as np
import pytest
import torch

import tilebridge
import tilebridge.language as T
from tilebridge.bench import catalogue
from tilebridge.bench.kernels import tile
from tilebridge.core.ir.dtypes import DTYPES

SHAPE = (1, 2, 256, 128)
RAGGED = catalogue.gemm("gemm", 200, 296, 328)
CASES = {
    "two-blocks-to-a-unit": (RAGGED, {"tile": (128, 128, 64), "stages": 2}, "wgmma m64n128"),
    "masked-direct-store": (RAGGED, {"tile": (128, 192, 64), "stages": 5}, "no room to stage"),
    "odd-rows": (catalogue.gemm("gemm", 131, 259, 200, flip_b=True), {}, "C is stored"),
    "turns": (catalogue.attention("attention", (1, 1, 512, 128), True), {}, "2 groups take turns"),
    "three-turns": (
        catalogue.attention("attention", (1, 1, 384, 64), False),
        {"queries": 192, "keys": 64, "threads": 384},
        "3 groups take turns",
    ),
    "bias": (catalogue.attention("attention", SHAPE, False, bias="matrix"), {}, "Bias_tile"),
    "window": (catalogue.attention("attention", (1, 1, 512, 128), True, window=200), {}, "an iteration late"),
    "backward": (catalogue.attention_backward("backward", SHAPE, False), {}, "arithmetic to run under"),
    "causal-backward": (catalogue.attention_backward("backward", SHAPE, True), {}, "arithmetic to run under"),
    "linear": (catalogue.linear_attention("linear", SHAPE), {"values": 64}, "wgmma"),
    "dual": (catalogue.dual_gemm("dual", 136, 264, 200), {}, "wgmma"),
    "dequantising": (catalogue.dequant_gemm("dequant", 128, 256, 256), {}, "wgmma"),
}


@pytest.fixture(autouse=True)
def only_cuda(request):
    if "target" in request.fixturenames and "cuda" not in request.getfixturevalue("target"):
        pytest.skip("the tiles are sized for NVIDIA's shared memory")


def as_numpy(tensor):
    dtype = DTYPES[str(tensor.dtype).removeprefix("torch.")].numpy
    return tensor.contiguous().view(torch.uint8).numpy().view(dtype)


@pytest.mark.parametrize("name", CASES)
def test_values(run, name):
    workload, config, _ = CASES[name]
    torch.manual_seed(0)
    tensors = workload.tensors()
    expected = workload.reference(*tensors).numpy()
    run(getattr(tile, workload.kernel)(**workload.sizes, **config), *map(as_numpy, tensors))
    np.testing.assert_allclose(tensors[-1].float(), expected, atol=0.01 * np.abs(expected).max())
    assert workload.also_holds is None or workload.also_holds(*tensors)


@pytest.mark.parametrize("name", CASES)
def test_hopper_code_neither_spills_nor_serialises(name):
    workload, config, choice = CASES[name]
    factory = getattr(tile, workload.kernel)
    program = factory.trace(**workload.sizes, **config)
    explanation = tilebridge.JITKernel(program, "cuda:sm_90a", factory.options).explain()
    assert choice in explanation
    assert "serialized" not in explanation
    assert explanation.count(" 0 bytes spilled") == len(program.kernels)


@pytest.mark.parametrize(("rows", "threads"), [(192, 384), (256, 512), (128, 1024)])
def test_many_threads_get_an_instruction_that_fits_their_registers(run, rows, threads):
    from tilebridge.bench.kernels.untuned import gemm

    arguments = (rows, 256, 128, 0, (0, 0), False, (rows, 256, 32), 2, threads)
    tilebridge.compile(gemm.trace(*arguments), target="cuda:sm_90a").build()
    tensors = catalogue.gemm("gemm", rows, 256, 128).tensors()
    a, b, bias, c = map(as_numpy, tensors)
    run(gemm(*arguments), a, b, bias[:1], c)
    np.testing.assert_allclose(c.astype(float), a.astype(float) @ b.astype(float), rtol=0.01, atol=0.01)


@pytest.mark.parametrize("threads", [128, 256])
@pytest.mark.parametrize("inner_is_last", [False, True])
def test_an_inner_loop_may_use_more_slots_than_its_ring_has(run, threads, inner_is_last):
    steps, inner, tile = 3, 10, (128, 64)

    @T.macro
    def add_extras(X, step, x, total):
        for r in T.serial(inner):
            T.copy(X[step, r, :, :], x)
            for i, j in T.Parallel(*tile):
                total[i, j] += x[i, j]

    @T.prim_func
    def main(
        Q: T.Tensor(tile, "float16"),
        KV: T.Tensor((2, steps, 64, 64), "float16"),
        X: T.Tensor((steps, inner, *tile), "float16"),
        Out: T.Tensor(tile, "float32"),
    ):
        with T.Kernel(1, threads=threads):
            q, x = T.alloc_shared(tile, "float16"), T.alloc_shared(tile, "float16")
            k, v = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            scores, total = T.alloc_fragment(tile, "float32"), T.alloc_fragment(tile, "float32")
            weights = T.alloc_fragment(tile, "float16")
            T.copy(Q, q)
            T.clear(total)
            for step in T.Pipelined(steps, num_stages=2):
                T.copy(KV[0, step, :, :], k)
                T.gemm(q, k, scores, clear_accum=True)
                if not inner_is_last:
                    add_extras(X, step, x, scores)
                T.copy(scores, weights)
                T.copy(KV[1, step, :, :], v)
                T.gemm(weights, v, total)
                if inner_is_last:
                    add_extras(X, step, x, total)
            T.copy(total, Out)

    random = np.random.default_rng(0)
    q, kv, x = (random.integers(-1, 2, shape) for shape in (tile, (2, steps, 64, 64), (steps, inner, *tile)))
    extras = x.sum(1)
    expected = (q @ kv[0] @ kv[1] + extras if inner_is_last else (q @ kv[0] + extras) @ kv[1]).sum(0)
    result = run(tilebridge.compile(main, out_idx=-1), *(each.astype(np.float16) for each in (q, kv, x)))
    np.testing.assert_array_equal(result, expected)


def test_operands_in_registers_outlast_the_iterations_of_a_loop(run):
    steps, tile = 4, (64, 64)

    @T.prim_func
    def main(
        A: T.Tensor((2, *tile), "float16"), B: T.Tensor((steps, *tile), "float16"), Out: T.Tensor((2, *tile), "float32")
    ):
        with T.Kernel(1, threads=128):
            b = T.alloc_shared(tile, "float16")
            a, other, p, q = (T.alloc_fragment(tile, "float16") for _ in range(4))
            x, y, first, second = (T.alloc_fragment(tile, "float32") for _ in range(4))
            staged = T.alloc_shared((2, *tile), "float16")
            T.copy(A, staged)
            T.copy(staged[0, :, :], a)
            T.copy(staged[1, :, :], other)
            T.clear(first)
            T.clear(second)
            for step in T.Pipelined(steps, num_stages=2):
                T.copy(B[step, :, :], b)
                T.gemm(a, b, x, clear_accum=True)
                T.gemm(other, b, y, clear_accum=True)
                for i, j in T.Parallel(*tile):
                    p[i, j] = x[i, j] + y[i, j]
                    q[i, j] = x[i, j] - y[i, j]
                T.gemm(p, b, first)
                T.gemm(q, b, second)
            T.copy(first, Out[0, :, :])
            T.copy(second, Out[1, :, :])

    random = np.random.default_rng(0)
    a, b = random.integers(-1, 2, (2, *tile)), random.integers(-1, 2, (steps, *tile))
    result = run(tilebridge.compile(main, out_idx=-1), a.astype(np.float16), b.astype(np.float16))
    np.testing.assert_array_equal(result, [((a[0] + sign * a[1]) @ b @ b).sum(0) for sign in (1, -1)])
