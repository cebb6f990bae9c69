"""Copies, fills, reductions, scans, GEMMs, views and layouts."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal, assert_array_less

import tilebridge.language as T
from tilebridge.layout import make_swizzled_layout


def counting(*shape, dtype=np.float32):
    return np.arange(1, np.prod(shape) + 1).reshape(shape).astype(dtype)


def test_a_start_point_takes_its_extents_from_the_other_operand(launch):
    @T.prim_func
    def kernel(A: T.Tensor((2, 9, 20), "int32"), Out: T.Tensor((3, 4, 2, 8), "float16")):
        with T.Kernel(1):
            tile = T.alloc_shared((4, 1, 8), "float32")
            T.annotate_layout({tile: make_swizzled_layout(tile)})
            T.copy(A[1, 2:6, 3:11], tile)
            T.copy(tile[:, 0, :], Out[0, :, 1, :])
            T.copy(tile, Out[1, 0, 0, 0])
            T.copy(A[0, 7, 16], Out[2, 0, :, :])

    a, out = counting(2, 9, 20, dtype=np.int32), np.zeros((3, 4, 2, 8), np.float16)
    launch(kernel, a, out)
    expected = np.zeros_like(out)
    expected[0, :, 1] = expected[1, :, 0] = a[1, 2:6, 3:11]
    expected[2, 0, :, :4] = a[0, 7:, 16:]
    assert_array_equal(out, expected)


def test_out_of_bounds_loads_give_zero_and_stores_are_skipped(launch):
    @T.prim_func
    def kernel(A: T.Tensor((2, 5)), Index: T.Tensor((4,), "int32"), Out: T.Tensor((3, 8))):
        with T.Kernel(1):
            tile = T.alloc_fragment((8,), "float32")
            T.copy(A[1, -2:6], tile)
            T.copy(tile, Out[0, 0])
            for i in T.Parallel(4):
                Out[1, i] = A[0, Index[i]] + 1
                Out[2, Index[i] * 2] = 7

    out = np.zeros((3, 8), np.float32)
    launch(kernel, counting(2, 5), np.array([-1, 2, 5, 1 << 20], np.int32), out)
    assert out.tolist() == [[0, 0, 6, 7, 8, 9, 10, 0], [1, 4, 1, 1, 0, 0, 0, 0], [0, 0, 0, 0, 7, 0, 0, 0]]


def test_a_dynamic_slice_copies_only_its_own_elements(launch):
    @T.prim_func
    def kernel(A: T.Tensor((100,)), Ends: T.Tensor((4,), "int32"), Out: T.Tensor((3, 64))):
        with T.Kernel(3) as b:
            tile = T.alloc_shared((64,), "float32")
            T.fill(tile, -1)
            T.copy(A[Ends[b] : Ends[b + 1]], tile)
            T.copy(tile, Out[b, :])

    a, out = counting(100), np.zeros((3, 64), np.float32)
    launch(kernel, a, np.array([0, 32, 32, 100], np.int32), out)
    assert out.tolist() == [[*a[:32], *[-1] * 32], [-1] * 64, [*a[32:96]]]


def test_a_slice_from_a_loaded_start_has_a_static_extent(launch):
    @T.prim_func
    def kernel(A: T.Tensor((64,)), Page: T.Tensor((2,), "int32"), Out: T.Tensor((2,))):
        with T.Kernel(2) as b:
            total = T.alloc_fragment((1,), "float32")
            page = A[Page[b] * 16 : (Page[b] + 1) * 16]
            tile = T.alloc_fragment(page.shape, page.dtype)
            T.copy(page, tile)
            T.reduce_sum(tile, total)
            T.copy(total, Out[b])

    a, out = counting(64), np.zeros(2, np.float32)
    launch(kernel, a, np.array([3, 1], np.int32), out)
    assert out.tolist() == [a[48:].sum(), a[16:32].sum()]


def test_filling_int8_with_a_negative_number(launch):
    @T.prim_func
    def kernel(Out: T.Tensor((4, 64), "int8")):
        with T.Kernel(1):
            tile = T.alloc_shared((4, 64), "int8")
            T.fill(tile, -3)
            T.clear(tile[1:3, 5:])
            T.copy(tile, Out)

    out, expected = np.ones((4, 64), np.int8), np.full((4, 64), -3)
    expected[1:3, 5:] = 0
    launch(kernel, out)
    assert_array_equal(out, expected)


def test_each_thread_has_the_whole_of_a_local_buffer(launch):
    @T.prim_func
    def kernel(A: T.Tensor((32, 4)), Out: T.Tensor((32, 4))):
        with T.Kernel(1, threads=32):
            t = T.get_thread_binding()
            row, ramp = T.alloc_local((4,), "float32"), T.alloc_local((4,), "float32")
            T.fill(ramp, t)
            T.copy(A[t, 0], row)
            for i in T.Parallel(4):
                ramp[i] += row[3 - i]
            ramp[1:4] = ramp[0:3]
            Out[t, :] = ramp

    a, out = counting(32, 4), np.zeros((32, 4), np.float32)
    launch(kernel, a, out)
    assert_array_equal(out, a[:, [3, 3, 2, 1]] + np.arange(32)[:, None])


REDUCTIONS = {
    "sum": (np.add, lambda x: x),
    "max": (np.maximum, lambda x: x),
    "min": (np.minimum, lambda x: x),
    "abssum": (np.add, np.abs),
    "absmax": (np.maximum, np.abs),
    "bitand": (np.bitwise_and, lambda x: x),
    "bitor": (np.bitwise_or, lambda x: x),
    "bitxor": (np.bitwise_xor, lambda x: x),
}


@pytest.mark.parametrize("kind", REDUCTIONS)
def test_reductions(launch, kind):
    reduce = getattr(T, f"reduce_{kind}")

    @T.prim_func
    def kernel(A: T.Tensor((6, 5), "int32"), Rows: T.Tensor((6,), "int32"), Columns: T.Tensor((5,), "int32")):
        with T.Kernel(1):
            tile, staged = T.alloc_fragment((6, 5), "int32"), T.alloc_shared((6, 5), "int32")
            rows, columns = T.alloc_fragment((6, 1), "int32"), T.alloc_shared((5,), "int32")
            T.copy(A, tile)
            T.copy(A, staged)
            T.copy(Columns, columns)
            reduce(tile, rows)
            reduce(staged, columns, dim=0, clear=False)
            T.copy(rows, Rows)
            T.copy(columns, Columns)

    a = np.random.default_rng(0).integers(-99, 99, (6, 5), np.int32) | 4
    old = np.array([-200, -7, 0, 7, 200], np.int32)
    rows, columns = np.zeros(6, np.int32), old.copy()
    launch(kernel, a, rows, columns)
    combine, prepare = REDUCTIONS[kind]
    assert_array_equal(rows, combine.reduce(prepare(a), axis=1))
    assert_array_equal(columns, combine(old, combine.reduce(prepare(a), axis=0)))


def test_each_thread_reduces_its_own_local_buffer(launch):
    @T.prim_func
    def kernel(A: T.Tensor((32, 3, 4)), Sums: T.Tensor((32, 4)), Peaks: T.Tensor((32, 3))):
        with T.Kernel(1, threads=32):
            t = T.get_thread_binding()
            own, sums = T.alloc_local((3, 4), "float32"), T.alloc_local((4,), "float32")
            T.copy(A[t, :, :], own)
            T.fill(sums, t)
            T.reduce_sum(own, sums, dim=0, clear=False)
            T.copy(sums, Sums[t, :])
            T.reduce_absmax(own, Peaks[t, :])

    a, sums, peaks = counting(32, 3, 4) - 200, np.zeros((32, 4), np.float32), np.zeros((32, 3), np.float32)
    launch(kernel, a, sums, peaks)
    assert_array_equal(sums, a.sum(1) + np.arange(32)[:, None])
    assert_array_equal(peaks, np.abs(a).max(2))


def test_a_maximum_ignores_nan_unless_asked(launch):
    @T.prim_func
    def kernel(A: T.Tensor((2, 40), "float16"), Out: T.Tensor((2, 2), "float16")):
        with T.Kernel(1):
            tile, top = T.alloc_fragment((2, 40), "float16"), T.alloc_fragment((2,), "float16")
            T.copy(A, tile)
            for row, propagates in enumerate([False, True]):
                T.reduce_max(tile, top, nan_propagate=propagates)
                T.copy(top, Out[row, :])

    a, out = -counting(2, 40, dtype=np.float16), np.zeros((2, 2), np.float16)
    a[0, 17] = np.nan
    launch(kernel, a, out)
    assert_array_equal(out, [[-1, -41], [np.nan, -41]])


def test_scans(launch):
    @T.prim_func
    def kernel(A: T.Tensor((5, 37)), Out: T.Tensor((3, 5, 37))):
        with T.Kernel(1):
            tile, result = T.alloc_fragment((5, 37), "float32"), T.alloc_shared((5, 37), "float32")
            T.copy(A, tile)
            T.cumsum(tile, result, dim=-1, reverse=True)
            T.copy(result, Out[0, 0, 0])
            T.cummax(tile, result, dim=1)
            T.copy(result, Out[1, 0, 0])
            T.cumsum(tile)
            T.copy(tile, Out[2, 0, 0])

    a, out = np.random.default_rng(0).integers(-9, 9, (5, 37)).astype(np.float32), np.zeros((3, 5, 37), np.float32)
    launch(kernel, a, out)
    assert_array_equal(out, [a[:, ::-1].cumsum(1)[:, ::-1], np.maximum.accumulate(a, 1), a.cumsum(0)])


def test_a_fold_of_two_tiles_finds_the_first_maximum(launch):
    def better(a, i, b, j):
        wins = (a > b) | (a == b) & (i < j)
        return T.if_then_else(wins, a, b), T.if_then_else(wins, i, j)

    @T.prim_func
    def kernel(A: T.Tensor((4, 50)), Out: T.Tensor((4,), "int32")):
        with T.Kernel(1):
            value, place = T.alloc_fragment((4, 50), "float32"), T.alloc_fragment((4, 50), "int32")
            best, where = T.alloc_fragment((4,), "float32"), T.alloc_fragment((4,), "int32")
            for i, j in T.Parallel(4, 50):
                value[i, j], place[i, j] = A[i, j], j
            T.fold([value, place], [best, where], 1, better, [-T.infinity("float32"), T.max_value("int32")])
            T.copy(where, Out)

    a, out = np.random.default_rng(0).integers(0, 12, (4, 50)).astype(np.float32), np.zeros(4, np.int32)
    launch(kernel, a, out)
    assert_array_equal(out, a.argmax(1))


@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 2**-19), ("float32", 2**-19), ("tfloat32", 2**-9)])
def test_gemm_transposes_and_clears_on_a_device_condition(launch, dtype, tolerance):
    @T.prim_func
    def kernel(A: T.Tensor((3, 32, 64), dtype), B: T.Tensor((3, 16, 32), dtype), C: T.Tensor((64, 16))):
        with T.Kernel(1):
            a, b = T.alloc_shared((32, 64), dtype), T.alloc_shared((2, 16, 32), dtype)
            c = T.alloc_fragment((64, 16), "float32")
            T.fill(c, 5)
            for k in T.serial(3):
                T.copy(A[k, 0, 0], a)
                T.copy(B[k, :, :], b[k % 2, :, :])
                T.gemm(a, b[k % 2, :, :], c, transpose_A=True, transpose_B=True, clear_accum=k == 1)
            T.copy(c, C)

    random = np.random.default_rng(0)
    a, b = (random.standard_normal(shape).astype(T.dtype(dtype).as_numpy()) for shape in ((3, 32, 64), (3, 16, 32)))
    c = np.zeros((64, 16), np.float32)
    launch(kernel, a, b, c)
    products = np.einsum("skm,snk->mnsk", a[1:].astype(float), b[1:].astype(float))
    assert_array_less(abs(c - products.sum((2, 3))), tolerance * abs(products).sum((2, 3)))


def test_views_share_memory(launch):
    @T.prim_func
    def kernel(A: T.Tensor((4, 8)), Out: T.Tensor((2, 32), "uint16")):
        with T.Kernel(1):
            tile = T.alloc_shared((32,), "float32")
            T.copy(T.reshape(A, (32,)), tile)
            T.copy(T.view(tile, (2, 32), "uint16"), Out)

    a, out = counting(4, 8) / 7, np.zeros((2, 32), np.uint16)
    launch(kernel, a, out)
    assert out.tobytes() == a.tobytes()


def test_a_layout_on_a_tensor_moves_its_elements_for_one_kernel(launch):
    rows = T.dynamic("rows")

    def interleaved(tensor):
        return T.Layout(tensor.shape, lambda i, j: [i, j % 2, j // 2])

    @T.prim_func
    def kernel(A: T.Tensor((rows, 6)), Moved: T.Tensor((rows, 6)), Back: T.Tensor((4, 8)), Raw: T.Tensor((rows, 6))):
        with T.Kernel(1):
            T.annotate_layout({Moved: interleaved(Moved)})
            T.copy(A[0:4, 0:8], Moved[0:4, 0:8])
        with T.Kernel(1):
            T.annotate_layout({Moved: interleaved(Moved)})
            T.atomic_add(Moved[0:4, 1:8], 100)
        with T.Kernel(1):
            T.annotate_layout({Moved: interleaved(Moved)})
            T.copy(Moved[0, 0], Back)
        with T.Kernel(1):
            T.copy(Moved[0:4, :], Raw[0:4, :])

    a = counting(3, 6)
    moved, back, raw = np.zeros_like(a), np.ones((4, 8), np.float32), np.zeros_like(a)
    launch(kernel, a, moved, back, raw)
    logical = a + 100 * (np.arange(6) > 0)
    assert_array_equal(back, np.pad(logical, ((0, 1), (0, 2))))
    assert_array_equal(raw, logical[:, [0, 2, 4, 1, 3, 5]])
