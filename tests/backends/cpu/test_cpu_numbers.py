"""Conversions and functions on `cpu`, against NumPy, for this host's instruction set and for the baseline."""

import dataclasses
import math

import numpy as np
import pytest

import tilebridge
import tilebridge.language as T
from tilebridge.backends.cpu import toolchain
from tilebridge.core.ir import ops
from tilebridge.core.ir.dtypes import DTYPES, float32

NARROW = ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"]


@pytest.fixture(params=["host", "baseline"])
def instruction_set(request, monkeypatch):
    host = toolchain.host()
    if request.param == "baseline":
        plain = dataclasses.replace(host, cpu="x86-64" if host.triple.startswith("x86") else "generic", features=())
        monkeypatch.setattr(toolchain, "host", lambda: plain)


def mapped(function, x, dtype):
    n, source = len(x), x.dtype.name

    @T.prim_func
    def main(X: T.Tensor((n,), source), Y: T.Tensor((n,), dtype)):
        with T.Kernel(T.ceildiv(n, 1000)) as b:
            for i in T.Parallel(1000):
                Y[b * 1000 + i] = function(X[b * 1000 + i])

    return tilebridge.compile(main, out_idx=-1, target="cpu")(x)


def assert_identical(actual, expected):
    with np.errstate(invalid="ignore"):
        actual, expected = actual.astype(np.float32), expected.astype(np.float32)
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(np.signbit(actual) | np.isnan(actual), np.signbit(expected) | np.isnan(expected))


@pytest.mark.parametrize("name", NARROW)
def test_every_narrow_value_widens_exactly(instruction_set, name):
    dtype = DTYPES[name]
    x = np.arange(1 << dtype.bits).astype(f"uint{dtype.bits}").view(dtype.numpy)
    assert_identical(mapped(T.float32, x, "float32"), x)


@pytest.mark.parametrize("name", NARROW)
def test_every_tie_and_its_neighbours_round_as_the_ir_says(instruction_set, name):
    heads = np.arange(1 << 20, dtype=np.uint32) << 12
    x = np.concatenate([heads - 1, heads, heads + 1]).view(np.float32)
    with np.errstate(all="ignore"):
        expected = ops.convert(x, float32, DTYPES[name])
    assert_identical(mapped(lambda value: T.cast(value, name), x, name), expected)


FUNCTIONS = {name: getattr(np, name) for name in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p")}
FUNCTIONS |= {name: getattr(np, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "sqrt")}
FUNCTIONS |= {"exp10": lambda x: 10**x, "erf": np.vectorize(math.erf), "rsqrt": lambda x: 1 / np.sqrt(x)}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_are_within_four_units_in_the_last_place(instruction_set, name):
    random = np.random.default_rng(0)
    special = [0.0, -0.0, 1.0, -1.0, np.inf, -np.inf, np.nan, 1e-45, 88.72, 88.73, 89.4, -103.9, 127.99, 128.0]
    anything = random.integers(0, 1 << 32, 50_000, np.uint32).view(np.float32)
    usual = [random.uniform(-reach, reach, 30_000) for reach in (1.1, 5, 160, 1e6)]
    x = np.concatenate([anything, *(np.float32(part) for part in (special, *usual, np.arange(9999) * np.pi / 2))])
    actual = mapped(getattr(T, name), x, "float32")
    with np.errstate(all="ignore"):
        exact = FUNCTIONS[name](x.astype(np.float64))
        rounded = exact.astype(np.float32)
        ordinary = np.isfinite(rounded) & (exact != 0)
        error = np.abs(actual - exact)[ordinary] / np.spacing(np.abs(rounded[ordinary]))
    assert_identical(actual[~ordinary], rounded[~ordinary])
    assert error.max() <= 4, x[ordinary][error.argmax()]


@pytest.mark.parametrize("dtype", ["int8", "int32", "int64"])
def test_no_division_traps(dtype):
    least = np.iinfo(dtype).min
    x = np.array([0, -1, 1, least, 7], dtype)
    quotients = mapped(lambda divisor: T.cast(least, dtype) // divisor, x, dtype)
    assert quotients[1:].tolist() == [least, least, 1, least // 7]


@pytest.mark.parametrize(
    ("triple", "cpu", "features", "instruction"),
    [
        ("x86_64-linux-gnu", "sapphirerapids", ("+avx", "+avx512f"), "zmm"),
        ("aarch64-linux-gnu", "neoverse-n1", ("+neon",), "fmla"),
    ],
)
def test_other_processors_compile(monkeypatch, triple, cpu, features, instruction):
    from examples.attention import attention

    monkeypatch.setattr(toolchain, "host", lambda: toolchain.Host(triple, cpu, features))
    kernel = attention(1, 1, 100, 100, 64, causal=True)
    assert instruction in tilebridge.JITKernel(kernel.program, "cpu", kernel.options).get_assembly()
