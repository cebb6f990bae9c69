"""Running sums stay in per-thread parts only where that changes no result."""

import numpy as np
import pytest

import tilebridge
import tilebridge.language as T

DEFERRED = "each thread sums its own part"


def running_sum(use, dtype, width=96):
    steps = T.dynamic("steps")

    @T.prim_func
    def kernel(A: T.Tensor((steps, 4, width), dtype), count: T.int32, C: T.Tensor((2, 4), dtype)):
        with T.Kernel(1, threads=128):
            terms, step = T.alloc_fragment((4, width), dtype), T.alloc_fragment((4,), dtype)
            total, other = T.alloc_fragment((4,), dtype), T.alloc_fragment((4,), dtype)
            T.copy(C[0, :], total)
            T.copy(C[1, :], other)
            for k in T.serial(count):
                T.copy(A[k, :, :], terms)
                T.reduce_sum(terms, step, dim=1)
                for i in T.Parallel(4):
                    total[i] = total[i] * (3 if use == "scaled" else 1) + step[i]
                for i in T.Parallel(4):
                    if use == "offset":
                        total[i] += 1
                    if use == "greatest":
                        other[i] = T.max(other[i], total[i])
                    if use == "sum of sums":
                        other[i] += total[i]
                    if use == "square":
                        other[i] += step[i] * step[i]
                    if use == "mirrored":
                        other[i] += total[3 - i]
            T.copy(total, C[0, :])
            T.copy(other, C[1, :])

    return kernel


@pytest.mark.parametrize("use", ["scaled", "sum of sums", "offset", "greatest", "square", "mirrored"])
def test_integer_sums(run, use):
    kernel = tilebridge.compile(running_sum(use, "int32"))
    a = np.random.default_rng(0).integers(-9, 9, (5, 4, 96), np.int32)
    for count in (0, 5):
        c = np.arange(8, dtype=np.int32).reshape(2, 4) + 3
        total, other = c.copy()
        for step in a[:count].sum(2):
            total = total * (3 if use == "scaled" else 1) + step + (use == "offset")
            other = other + {"sum of sums": total, "square": step * step, "mirrored": total[::-1]}.get(use, 0)
            other = np.maximum(other, total) if use == "greatest" else other
        run(kernel, a, count, c)
        assert (c == [total, other]).all()


@pytest.mark.parametrize(("use", "is_deferred"), [("scaled", True), ("sum of sums", True), ("greatest", False)])
def test_explain_says_so(use, is_deferred):
    assert (DEFERRED in tilebridge.compile(running_sum(use, "int32"), target="cuda:sm_80").explain()) == is_deferred


def test_float_terms_that_cancel_keep_their_order(run):
    a, c = np.zeros((3, 4, 96), np.float32), np.ones((2, 4), np.float32)
    a[:, :, 0], a[:, :, 50] = 2.0**30, -(2.0**30)
    run(tilebridge.compile(running_sum("plain", "float32")), a, 3, c)
    assert (c == 1).all()


@T.prim_func
def log_sum_exp(A: T.Tensor((4, 1000), "float32"), C: T.Tensor((4,), "float32")):
    with T.Kernel(1, threads=128):
        terms, step, peak = (T.alloc_fragment(shape, "float32") for shape in ((4, 200), (4,), (4,)))
        old, mass = T.alloc_fragment((4,), "float32"), T.alloc_fragment((4,), "float32")
        T.fill(peak, -T.infinity("float32"))
        T.clear(mass)
        for k in T.serial(5):
            T.copy(A[0, k * 200], terms)
            T.copy(peak, old)
            T.reduce_max(terms, peak, dim=1, clear=False)
            for i, j in T.Parallel(4, 200):
                terms[i, j] = T.exp(terms[i, j] - peak[i])
            T.reduce_sum(terms, step, dim=1)
            for i in T.Parallel(4):
                mass[i] = mass[i] * T.exp(old[i] - peak[i]) + step[i]
        for i in T.Parallel(4):
            C[i] = T.log(mass[i]) + peak[i]


def test_a_softmax_denominator_needs_no_fast_math(run):
    a, c = np.random.default_rng(1).normal(0, 30, (4, 1000)).astype(np.float32), np.zeros(4, np.float32)
    run(tilebridge.compile(log_sum_exp), a, c)
    np.testing.assert_allclose(c, np.logaddexp.reduce(a.astype(float), 1), rtol=1e-6)
    assert DEFERRED in tilebridge.compile(log_sum_exp, target="cuda:sm_80").explain()
