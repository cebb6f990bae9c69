"""Atomics by value: on the CUDA targets, and on a machine that has nothing but a 32-bit compare-and-swap."""

import re

import numpy as np
import pytest

import tilebridge
import tilebridge.language as T
from tests.core.cfamily.cases import edges
from tests.core.passes import atomic_matrix as matrix
from tests.core.passes.bare import ptx_of, run_on
from tilebridge.backends.cuda.targets import TARGETS
from tilebridge.core.errors import UnsupportedError
from tilebridge.core.ir import Op
from tilebridge.core.ir.dtypes import DTYPES, unsigned
from tilebridge.core.ir.ops import compute

FLOATS = ["float16", "bfloat16", "float32", "float64"]
SHIFTS = [0, *(pytest.param(shift, marks=pytest.mark.gpu) for shift in range(1, 6))]
"""A machine with a GPU has the time for every order of every case, simulated and compiled too."""


def array(values, dtype):
    return np.array(values, DTYPES[dtype].numpy)


@pytest.mark.parametrize("shift", SHIFTS)
@pytest.mark.parametrize("dtype", matrix.DTYPES_WITH_ATOMICS, ids=str)
def test_the_matrix_under_contention(run, dtype, shift):
    cases = matrix.cases(dtype, shift)
    initial, values, olds = matrix.arguments(dtype, cases)
    final = initial.copy()
    run(tilebridge.compile(matrix.program(dtype, cases)), final, values, olds)
    matrix.check(dtype, cases, initial, final, values, olds)


@pytest.mark.parametrize("dtype", [dtype for dtype in matrix.DTYPES_WITH_ATOMICS if dtype.bits <= 32], ids=str)
def test_the_matrix_with_only_compare_and_swap(dtype):
    cases = matrix.cases(dtype)
    initial, values, olds = matrix.arguments(dtype, cases)
    final = initial.copy()
    run_on(matrix.program(dtype, cases), final, values, olds)
    matrix.check(dtype, cases, initial, final, values, olds)


def test_the_matrix_has_each_order_with_each_operation():
    seen = {(case.op, case.order, case.returns) for dtype in matrix.DTYPES_WITH_ATOMICS for case in matrix.cases(dtype)}
    assert len(seen) == 8 * 6 * 2 + 4 + 3


@pytest.mark.parametrize("shift", SHIFTS)
@pytest.mark.parametrize("arch", TARGETS)
@pytest.mark.parametrize("dtype", matrix.DTYPES_WITH_ATOMICS, ids=str)
def test_the_matrix_compiles(arch, dtype, shift):
    kernel = tilebridge.compile(matrix.program(dtype, matrix.cases(dtype, shift)), target=f"cuda:{arch}")
    assert ".local" not in kernel.get_assembly()


def test_one_owner_acts_for_the_replicas_of_a_small_tile(run):
    @T.prim_func
    def main(Flags: T.Tensor((4,), "int32"), Seen: T.Tensor((64, 4), "int32")):
        with T.Kernel(1, threads=128):
            old = T.atomic_cas(Flags, 0, 1)
            for i, j in T.Parallel(64, 4):
                Seen[i, j] = old[j]

    flags, seen = np.zeros(4, np.int32), np.full((64, 4), 9, np.int32)
    run(tilebridge.compile(main), flags, seen)
    assert (flags == 1).all() and (seen == 0).all()


@pytest.mark.parametrize("rows", [1, 5])
def test_a_tile_of_awkward_width_counts_each_element_once(run, rows):
    @T.prim_func
    def main(Total: T.Tensor((1,), "int32"), Rows: T.Tensor((rows,), "int32")):
        with T.Kernel(1, threads=128):
            ones, sums = T.alloc_fragment((rows, 48), "int32"), T.alloc_fragment((rows,), "int32")
            T.fill(ones, 1)
            T.reduce_sum(ones, sums)
            T.atomic_add(Rows, sums)
            for i, j in T.Parallel(rows, 48):
                T.atomic_add(Total[0], ones[i, j])

    total, sums = np.zeros(1, np.int32), np.zeros(rows, np.int32)
    run(tilebridge.compile(main), total, sums)
    assert total[0] == 48 * rows and (sums == 48).all()


@pytest.mark.parametrize("dtype", ["int8", "int16", "uint16", "int32", "float16", "bfloat16", "float64"])
def test_each_thread_acts_in_per_thread_code(run, dtype):
    @T.prim_func
    def main(One: T.Tensor((1,), dtype), Three: T.Tensor((3,), dtype)):
        with T.Kernel(1, threads=128):
            T.atomic_add(One, 1)
            T.atomic_add(Three[1], 1)

    one, three = array([0], dtype), array([5, 0, 7], dtype)
    run(tilebridge.compile(main), one, three)
    count = -128 if dtype == "int8" else 128
    assert one.tolist() == [count] and three.tolist() == [5, count, 7]


def test_the_value_converts_to_the_destinations_dtype(run):
    @T.prim_func
    def main(Cells: T.Tensor((2,), "float16"), Wide: T.Tensor((1,), "float32")):
        with T.Kernel(1, threads=32):
            T.atomic_max(Cells[0], 42.0)
            T.atomic_max(Cells[1], Wide[0])

    cells = np.zeros(2, np.float16)
    run(tilebridge.compile(main), cells, array([42], "float32"))
    assert cells.tolist() == [42, 42]


@pytest.mark.parametrize("dtype", ["int32", "float32", "float16"])
@pytest.mark.parametrize("start", [0, 1, 4])
def test_a_vector_add_at_any_position(run, dtype, start):
    @T.prim_func
    def main(Cells: T.Tensor((6,), dtype), Values: T.Tensor((4,), dtype), Old: T.Tensor((4,), dtype)):
        with T.Kernel(1, threads=1):
            old = T.atomic_addx4(Cells[start], Values[0], return_prev=True)
            for lane in (0, 1, 2, 3):
                Old[lane] = old[lane]

    padded, old = array([10, 20, 30, 40, 50, 60, 0, 0], dtype), array([9] * 4, dtype)
    cells = padded[:6].copy()
    run(tilebridge.compile(main), cells, array([1, 2, 3, 4], dtype), old)
    assert old.tolist() == padded[start : start + 4].tolist()
    padded[start : start + 4] += array([1, 2, 3, 4], dtype)
    assert cells.tolist() == padded[:6].tolist()


def tile_add(dtype, order):
    @T.prim_func
    def main(Cells: T.Tensor((256,), dtype), Values: T.Tensor((256,), dtype)):
        with T.Kernel(3, threads=128):
            tile = T.alloc_fragment((256,), dtype)
            T.copy(Values, tile)
            T.atomic_add(Cells, tile, memory_order=order)

    return main


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "int16"])
@pytest.mark.parametrize("order", ["acq_rel", "seq_cst"])
def test_a_tile_add_keeps_its_order(run, target, dtype, order):
    cells, values = array(np.zeros(256), dtype), array(np.arange(256) % 9, dtype)
    run(tilebridge.compile(tile_add(dtype, order)), cells, values)
    assert cells.tolist() == (np.arange(256) % 9 * 3).tolist()
    assembly = ptx_of(tile_add(dtype, order), target)
    updates = re.findall(r"(fence\.sc\.gpu; )?(?:atom|red)\.(\w+)\.gpu", assembly)
    assert set(updates) == {("", "acq_rel") if order == "acq_rel" else ("fence.sc.gpu; ", "acquire")}


@pytest.mark.parametrize("dtype", ["int8", "int32", "float16", "float32"])
@pytest.mark.parametrize("update", [T.atomic_add, T.atomic_max])
def test_a_masked_or_stray_atomic_touches_nothing_and_returns_zero(run, dtype, update):
    @T.prim_func
    def main(Cells: T.Tensor((2,), dtype), Where: T.Tensor((4,), "int32"), Old: T.Tensor((4,), dtype)):
        with T.Kernel(1, threads=4):
            t = T.get_thread_binding()
            Old[t] = update(Cells[Where[t]], 50, return_prev=True, mask=t != 3)

    memory, old = array([7] * 48, dtype), array([9] * 4, dtype)
    run(tilebridge.compile(main), memory[16:18], array([-1, 2, 0, 1], "int32"), old)
    assert old.tolist() == [0, 0, 7, 0]
    assert memory.tolist() == [*[7] * 16, 57 if update is T.atomic_add else 50, *[7] * 31]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("form", ["vector", "scalar", "returning"])
@pytest.mark.parametrize("op", [Op.MIN, Op.MAX])
def test_min_and_max_ignore_nan_and_order_the_zeros(run, dtype, form, op):
    update, kind = T.atomic_min if op is Op.MIN else T.atomic_max, DTYPES[dtype]

    @T.prim_func
    def main(Cells: T.Tensor((1024,), dtype), Values: T.Tensor((1024,), dtype), Old: T.Tensor((1024,), dtype)):
        with T.Kernel(1, threads=128 if form == "vector" else 1024):
            for i in T.Parallel(1024):
                if form == "returning":
                    Old[i] = update(Cells[i], Values[i], return_prev=True)
                else:
                    update(Cells[i], Values[i])

    specials, bits = edges(kind), unsigned(kind.bits).numpy
    specials[2] = -specials[-1]  # a NaN with the sign bit
    initial, values = np.repeat(specials, 32), np.tile(specials, 32)
    cells, old = initial.copy(), initial.copy() if form != "returning" else np.zeros_like(initial)
    run(tilebridge.compile(main), cells, values, old)
    with np.errstate(all="ignore"):
        expected = compute(op, [initial, values], kind, kind)
        assert ((cells.view(bits) == expected.view(bits)) | (np.isnan(cells) & np.isnan(expected))).all()
    assert (old.view(bits) == initial.view(bits)).all()


def neighbours(dtype):
    @T.prim_func
    def main(Cells: T.Tensor((7,), dtype), Where: T.Tensor((64,), "int32"), Old: T.Tensor((64,), dtype)):
        with T.Kernel(1, threads=64):
            t = T.get_thread_binding()
            Old[t] = T.atomic_add(Cells[Where[t]], 1, return_prev=True)

    return main


def check_neighbours(launch, dtype):
    """Two cells of one word at once, one beside -0.0, one that holds NaN, and the last of an odd number."""
    cells = array([0, 0, -0.0, 0, np.nan, -0.0, 0], dtype)
    launch(neighbours(dtype), cells, array([0, 1, 3, 6] * 15 + [4] * 4, "int32"), array([0] * 64, dtype))
    assert str(cells.astype(np.float32).tolist()) == "[15.0, 15.0, -0.0, 15.0, nan, -0.0, 15.0]"


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_16_bit_atomic_leaves_its_neighbour_alone(run, dtype):
    check_neighbours(lambda program, *arrays: run(tilebridge.compile(program), *arrays), dtype)
    check_neighbours(run_on, dtype)


@pytest.mark.parametrize("dtype", ["int8", "int16", "bfloat16"])
def test_a_narrow_atomic_on_a_view_that_starts_inside_a_word(run, dtype):
    memory = array([0] * 9, dtype)
    run(tilebridge.compile(neighbours(dtype)), memory[1:8], array([0, 1, 3, 6] * 16, "int32"), array([0] * 64, dtype))
    assert memory.tolist() == [0, 16, 16, 0, 16, 0, 0, 16, 0]


@pytest.mark.parametrize("returns", [False, True])
def test_a_target_without_a_wide_enough_swap_refuses_at_the_users_line(returns):
    @T.prim_func
    def main(Cells: T.Tensor((1,), "int64")):
        with T.Kernel(1, threads=32):
            T.atomic_max(Cells[0], 1, return_prev=returns)

    with pytest.raises(UnsupportedError, match="no atomic max on int64") as caught:
        run_on(main, np.zeros(1, np.int64))
    assert "T.atomic_max(Cells[0]" in caught.value.span.text


def test_a_misaligned_tensor_is_refused_where_its_word_cannot_be_found():
    with pytest.raises(UnsupportedError, match="needs Cells to start at a multiple"):
        run_on(neighbours("int16"), misaligned={0})
