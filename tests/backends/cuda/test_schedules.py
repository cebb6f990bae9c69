"""Kernels that the scheduling passes rearrange give right values, and ptxas takes them as they are meant."""

import numpy as np
import pytest
import torch

import tilebridge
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
