"""Parameters, sizes and outputs in both styles, and the places where kernels are written."""

import runpy
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilebridge
import tilebridge.language as T
from tilebridge.core.printer import print_program


def test_one_type_object_gives_two_tensors(launch):
    vector = T.Tensor((8,), "int32")

    @T.prim_func
    def kernel(A: vector, B: vector):
        with T.Kernel(1):
            for i in T.Parallel(8):
                B[i] = A[i] + 1

    a, b = np.arange(8, dtype=np.int32), np.zeros(8, np.int32)
    launch(kernel, a, b)
    assert (a.tolist(), b.tolist()) == (list(range(8)), list(range(1, 9)))


def test_dynamic_shapes_strides_and_scalars(launch):
    rows, columns, pitch = T.dynamic("rows, columns pitch")

    @T.prim_func
    def kernel(
        A: T.StridedTensor[[rows, columns], [pitch, 1]], scale: T.float32, skip: int, Out: T.Tensor[rows, columns]
    ):
        with T.Kernel(rows) as row:
            for j in T.Parallel(columns - skip):
                Out[row, j] = A[row, j + skip] * scale + rows

    a, out = np.arange(16, dtype=np.float32).reshape(2, 8)[:, :4], np.zeros((2, 4), np.float32)
    launch(kernel, a, 0.5, 1, out)
    assert out.tolist() == [[2.5, 3, 3.5, 0], [6.5, 7, 7.5, 0]]


def test_kernels_run_in_order_through_scratch_memory(launch):
    n = T.dynamic("n")

    @T.prim_func
    def kernel(A: T.Tensor((n,), "int32")):
        mirrored = T.alloc_global((n,), "int32")
        for _ in range(3):
            with T.Kernel(T.ceildiv(n, 32), threads=32) as (b,):
                at = b * 32 + T.get_thread_binding()
                mirrored[n - 1 - at] = A[at] * 2
            with T.Kernel(T.ceildiv(n, 32)) as b:
                T.copy(mirrored[b * 32 : b * 32 + 32], A[b * 32])

    a = np.arange(70, dtype=np.int32)
    launch(kernel, a)
    assert_array_equal(a, np.arange(70)[::-1] * 8)


def test_offsets_past_32_bits(target, run):
    @T.prim_func
    def kernel(A: T.Tensor((3, 1 << 30), "int8"), Row: T.Tensor((1,), "int32"), Out: T.Tensor((3,), "int8")):
        with T.Kernel(3, threads=1) as b:
            Out[b] = A[b, 5] + A[Row[0], 5]

    a, out = np.zeros((3, 1 << 30), np.int8), np.zeros(3, np.int8)
    a.reshape(-1)[2147483653] = 21
    run(tilebridge.compile(kernel), a, np.array([2], np.int32), out)
    assert out.tolist() == [21, 21, 42]


def test_names_that_mean_something_elsewhere(launch):
    @T.prim_func
    def int(half: T.Tensor((4,), "int32"), größe: T.Tensor((4,), "int32"), range: T.int32):
        with T.Kernel(1) as main:
            double = T.alloc_shared((4,), "int32")
            T.copy(half, double)
            for threadIdx in T.Parallel(4):
                float = double[threadIdx]
                größe[threadIdx] = float + main + range

    out = np.zeros(4, np.int32)
    launch(int, np.arange(4, dtype=np.int32), out, 3)
    assert out.tolist() == [3, 4, 5, 6]


@tilebridge.jit
def pair_sums(A, Bias, scale: T.float32, block=32):
    rows = T.dynamic("rows")
    half = T.const("half")
    assert half % 2 == 0
    A: T.Tensor((rows, 2 * half), "float32")
    Bias: T.Tensor[[half], T.float32]
    Sums, Count = T.empty((rows, half), A.dtype), T.empty(1, dtype="int32")
    width = block if half > block else half
    with T.Kernel(T.ceildiv(half, width), rows) as (x, row):
        for j in T.Parallel(width):
            at = x * width + j
            Sums[row, at] = (A[row, at] + A[row, half + at] * (at < half)) * scale + (0 if Bias is None else Bias[at])
        if x + row + T.get_thread_binding() == 0:
            Count[0] = width
    return Count, Sums


@pytest.mark.parametrize(("shape", "has_bias"), [((3, 8), True), ((5, 8), True), ((2, 100), False)])
def test_an_eager_function_takes_its_constants_from_the_tensors(run, shape, has_bias):
    a, half = np.arange(np.prod(shape), dtype=np.float32).reshape(shape), shape[1] // 2
    bias = np.arange(half, dtype=np.float32) if has_bias else None
    count, sums = run(pair_sums, a, bias, 2.0)
    assert count[0] == min(half, 32)
    assert_array_equal(sums, (a[:, :half] + a[:, half:]) * 2 + (bias if has_bias else 0))


def test_an_eager_function_compiles_from_sizes_or_types(run):
    by_size, by_type = pair_sums.compile(half=4), pair_sums.compile(T.Tensor((9, 8)), T.Tensor((4,)))
    assert print_program(by_size.program) == print_program(by_type.program)
    assert run(by_size, np.ones((1, 8), np.float32), np.ones(4, np.float32), 3.0)[1].tolist() == [[7] * 4]


def test_eager_constants_may_be_strides_and_a_bare_tensor_takes_any_shape(run):
    @tilebridge.jit
    def gather(A, Out: T.Tensor):
        n, step = T.const("n step")
        A: T.StridedTensor[[n], [step], T.int32]
        with T.Kernel(1):
            for i in T.Parallel(Out.shape[0]):
                Out[i] = A[i] + 100 * step

    for step, dtype in ((2, np.int64), (3, np.float32)):
        out = np.zeros(12 // step, dtype)
        run(gather, np.arange(12, dtype=np.int32)[::step], out)
        assert_array_equal(out, np.arange(12)[::step] + 100 * step)


def test_a_factory_has_no_template():
    @tilebridge.jit
    def factory(n: int, dtype: T.dtype = T.float16):
        @T.prim_func
        def kernel(A: T.Tensor((n,), dtype)):
            with T.Kernel(1):
                T.clear(A)

        return kernel

    assert factory.template is None


POSTPONED = """\
from __future__ import annotations
import tilebridge
import tilebridge.language as T

def lazy(größe, dtype):
	@T.prim_func
	def kernel(A: T.Tensor((größe,), dtype)):
		'''A docstring
that is not indented.'''
		with T.Kernel(1):
			T.fill(A, 3)
	return kernel

def eager(size):
	@tilebridge.jit
	def fill(A, value: T.int32):
		A: T.Tensor((size,), "int32")
		with T.Kernel(1):
			T.fill(A, value)
	return fill
"""


def test_postponed_annotations_in_a_file_with_a_bom_tabs_and_crlf(run, tmp_path):
    path = tmp_path / "my kernels.py"
    path.write_bytes(POSTPONED.replace("\n", "\r\n").encode("utf-8-sig"))
    module, a = runpy.run_path(str(path)), np.zeros(5, np.int32)
    run(tilebridge.compile(module["lazy"](5, "int32")), a)
    assert a.tolist() == [3] * 5
    run(module["eager"](5), a, 4)
    assert a.tolist() == [4] * 5


def test_threads_trace_at_once():
    def trace(n):
        @T.prim_func
        def kernel(A: T.Tensor((n, 1000 + n)), B: T.Tensor((n, 1000 + n))):
            with T.Kernel(n) as b:
                row = T.alloc_shared((1000 + n,), "float32")
                for k in T.serial(n):
                    T.copy(A[k, :], row)
                    T.copy(row, B[b, 0 : 1000 + n])

        return print_program(kernel.program)

    sizes, interval = [n // 8 + 2 for n in range(400)], sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(8) as pool:
            together = list(pool.map(trace, sizes))
    finally:
        sys.setswitchinterval(interval)
    assert together == list(map(trace, sizes))
