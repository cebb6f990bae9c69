"""Arithmetic, promotion and the math functions."""

import math

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tilebridge.language as T
from tilebridge.language.fp8 import determine_fp8_type

A = np.array([-1, 7, -7, 7, -7, 0, 511, -513], np.int32)
B = np.array([512, -3, 3, 3, -3, 5, 512, 512], np.int32)


def of(dtype):
    return T.dynamic("i") if dtype == "index" else T.scalar("x", dtype)


@pytest.mark.parametrize(
    ("left", "right", "expected"),
    [
        ("float16", 0.5, "float32"),
        ("float16", 2, "float16"),
        ("float16", "int32", "float16"),
        ("float16", "bfloat16", "float32"),
        ("float64", 0.1, "float64"),
        ("float8_e4m3fn", "float16", "float16"),
        ("int32", "uint32", "uint32"),
        ("int32", 0.5, "float32"),
        ("int32", 1 << 40, "int64"),
        ("int8", "int8", "int8"),
        ("int8", 1, "int32"),
        ("int16", "uint8", "int16"),
        ("bool", "bool", "int32"),
        ("index", 3, "int32"),
        ("index", "int8", "int32"),
        ("index", "uint32", "uint32"),
        ("index", "int64", "int64"),
        ("index", "float16", "float16"),
    ],
)
def test_promotion(left, right, expected):
    other = of(right) if isinstance(right, str) else right
    assert (of(left) * other).dtype == (other * of(left)).dtype == expected


def test_a_literal_takes_the_dtype_of_the_bits_beside_it():
    assert (of("uint8") >> 4).dtype == (15 & of("uint8")).dtype == "uint8"
    assert (of("uint32") & 0xFFFF0000).dtype == "uint32"


def test_dtypes_are_strings_with_many_spellings():
    assert T.float16 == "float16" == T.half == T.dtype(np.float16) == T.dtype(np.dtype("float16"))
    assert T.dtype("float") == T.dtype(float) == T.Tensor((1,)).dtype == "float32"
    assert T.dtype(ml_dtypes.bfloat16).bits == 16
    assert (determine_fp8_type(), T.fp8.determine_fp8_type("e5m2")) == ("float8_e4m3fn", "float8_e5m2")


def test_python_integers_stay_python_integers():
    results = [T.ceildiv(7, -3), T.ceildiv(7, 2), T.floordiv(-1, 512), T.truncdiv(-1, 512), T.min(4, 2, 3), T.abs(-5)]
    assert results == [-2, 4, -1, 0, 2, 5]
    assert {type(result) for result in results} == {int}


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda a, b: a // b, A // B),
        (lambda a, b: a % b, A % B),
        (lambda a, b: a // 512, A // 512),
        (T.ceildiv, -(-A // B)),
        (T.truncdiv, np.trunc(A / B)),
        (T.truncmod, np.fmod(A, B)),
        (lambda a, b: a**3 - abs(b), A**3 - abs(B)),
        (lambda a, b: T.clamp(a, -3, 5), np.clip(A, -3, 5)),
        (lambda a, b: (a << 3) ^ (b >> 1) | ~a & 12, (A << 3) ^ (B >> 1) | ~A & 12),
        (lambda a, b: T.popcount(a) * 100 + T.clz(b), [3222, 300, 3030, 330, 3000, 29, 922, 3122]),
        (lambda a, b: (a < b) + (a == 7) + T.And(a, b > 3), (A < B) * 1 + (A == 7) + ((A != 0) & (B > 3))),
    ],
)
def test_integer_operations(elementwise, function, expected):
    assert_array_equal(elementwise(function, "int32", A, B), expected)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16"])
def test_narrow_integers_wrap_after_each_step(elementwise, dtype):
    top = np.iinfo(dtype).max
    x, y = np.array([top, top - 1, 100, 3], dtype), np.array([top, 2, 100, 5], dtype)
    assert_array_equal(elementwise(lambda a, b: (a * b + a) // b, "int32", x, y), (x * y + x) // y)


@pytest.mark.parametrize(
    ("function", "reference"),
    [
        *((getattr(T, name), getattr(np, name)) for name in ("exp", "exp2", "log", "log2", "log1p", "sqrt", "tanh")),
        (T.rsqrt, lambda x: x**-0.5),
        (T.erf, np.vectorize(math.erf)),
        (T.sigmoid, lambda x: 1 / (1 + np.exp(-x))),
        (lambda x: T.pow(x, 1.5) + T.sin(x) * T.cos(x), lambda x: x**1.5 + np.sin(x) * np.cos(x)),
    ],
)
def test_float_functions(elementwise, function, reference):
    x = np.linspace(0.1, 4, 16, dtype=np.float32)
    assert_allclose(elementwise(function, "float32", x), reference(x), rtol=1e-5, atol=1e-6)


def test_rounding(elementwise):
    x = np.array([0.5, 1.5, 2.5, -0.5, -2.5, 0.49999997, -1.7], np.float32)
    assert_array_equal(elementwise(T.round, "float32", x), [0, 2, 2, 0, -2, 0, -2])
    assert_array_equal(elementwise(lambda v: T.round(v, "ties-away-from-zero"), "float32", x), [1, 2, 3, -1, -3, 0, -2])
    assert_array_equal(elementwise(T.int32, "int32", x), [0, 1, 2, 0, -2, 0, -1])


def test_classification(elementwise):
    x = np.array([1, np.nan, np.inf, -np.inf], np.float16)
    kinds = elementwise(lambda v: T.isnan(v) + 2 * T.isinf(v) + 4 * T.isfinite(v), "int32", x)
    assert_array_equal(kinds, [4, 1, 2, 2])


def test_half_times_a_python_float_is_computed_in_float32(elementwise):
    x = np.array([60000, 1], np.float16)
    assert_array_equal(elementwise(lambda v: v * 4.0, "float32", x), [240000, 4])
    assert_array_equal(elementwise(lambda v: v * 4, "float32", x), [np.inf, 4])


def test_a_python_float_keeps_its_precision_beside_float64(elementwise):
    assert elementwise(lambda v: v * 0.1, "float64", np.ones(1))[0] == 0.1


def test_casts_and_reinterpretation_take_their_arguments_in_tilelangs_orders(elementwise):
    x = np.array([1.5, -0.0, 3e9], np.float32)
    assert_array_equal(elementwise(lambda v: T.reinterpret(v, "uint32"), "uint32", x), x.view(np.uint32))
    assert_array_equal(elementwise(lambda v: T.reinterpret(T.int32, v), "int32", x), x.view(np.int32))
    both = elementwise(lambda v: T.cast(v, "uint8") + T.Cast("int16", v), "int32", np.array([2.9, 300], np.float32))
    assert_array_equal(both, [4, 555])


def test_indices_are_exact_and_an_explicit_cast_wraps(launch):
    @T.prim_func
    def kernel(Out: T.Tensor((3, 3), "int64"), Row: T.Tensor((3,), "int32")):
        with T.Kernel(3, threads=32) as b:
            if T.get_thread_binding() == 0:
                Out[0, b] = b * (1 << 30) + Row[b]
                Out[1, b] = T.int32(b) * (1 << 30)
                Out[2, b] = T.reinterpret(b * (1 << 30) - 1, "uint32")

    out = np.zeros((3, 3), np.int64)
    launch(kernel, out, np.full(3, 5, np.int32))
    assert out.tolist() == [[5, 2**30 + 5, 2147483653], [0, 2**30, -(2**31)], [2**32 - 1, 2**30 - 1, 2**31 - 1]]


def test_limits(launch):
    @T.prim_func
    def kernel(Out: T.Tensor((5,), "float64")):
        with T.Kernel(1, threads=1):
            Out[0:5] = T.max_value("float16"), T.min_value("int8"), -T.infinity("bfloat16"), T.nan(), T.float16(0.1)

    out = np.zeros(5)
    launch(kernel, out)
    assert_array_equal(out, [65504, -128, -np.inf, np.nan, float(np.float16(0.1))])


def test_a_widening_cast_sees_a_narrow_result_before_it_wraps(elementwise):
    x = np.array([0x0FFF, 0x8001, 7], np.uint16)
    wide = x.astype(np.uint32)
    assert_array_equal(elementwise(lambda a: T.cast(a << 20, "uint32"), "uint32", x), wide << 20)
    assert_array_equal(elementwise(lambda a: (a << 8 | a >> 4).astype("uint32"), "uint32", x), wide << 8 | wide >> 4)
    assert_array_equal(elementwise(lambda a: T.cast(a + a, "uint32"), "uint32", x), 2 * wide)
    assert_array_equal(elementwise(lambda a: T.cast(a * a, "uint32"), "uint32", x), wide * wide)
    assert_array_equal(elementwise(lambda a: T.cast(a - T.uint16(8), "float32"), "float32", x), x - 8.0)

    @T.macro
    def named(a):
        shifted = a << 8
        return T.cast(shifted, "uint32")

    assert_array_equal(elementwise(named, "uint32", x), x << 8)


def test_copysign_and_nextafter_keep_the_dtype_of_their_first_operand(elementwise):
    x = np.array([1, 1, -0.0, 65504, 2], np.float16)
    y = np.array([1 + 1e-12, -1e-300, -1e-300, -np.inf, 2], np.float64)
    expected = np.nextafter(x, np.array([np.inf, -np.inf, -np.inf, -np.inf, 2], np.float16))
    assert_array_equal(elementwise(T.nextafter, "float64", x, y), expected)
    payloads = np.array([0x7C01, 0xFE01, 0x8001, 0, 0x3C00], np.uint16)
    copied = elementwise(T.copysign, "float16", payloads.view(np.float16), y).view(np.uint16)
    assert_array_equal(copied, payloads & 0x7FFF | (y < 0) * 0x8000)
