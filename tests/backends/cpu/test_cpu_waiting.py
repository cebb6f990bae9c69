"""Loops around a compare-and-swap: those that wait go to the simulator, and retries stay native."""

import numpy as np
import pytest

import tilebridge
import tilebridge.language as T
from tests.core.passes import test_bulk_copies as copies


def outcome(program, waits, dtype="int32"):
    """Asks before it launches, since a wait that ran natively would never end."""
    kernel, cells = tilebridge.compile(program, target="cpu"), np.zeros(2, dtype)
    assert ("runs on the simulator" in kernel.explain()) == waits
    kernel(cells)
    return cells.tolist()


def test_a_semaphore_waits_for_a_later_block():
    @T.prim_func
    def main(Cells: T.Tensor((2,), "int32")):
        with T.Kernel(40, threads=1) as b:
            if b == 39:
                T.atomic_add(Cells[0], 40)
            else:
                while True:
                    seen = T.atomic_load(Cells[0])
                    if seen > 0 and T.atomic_cas(Cells[0], seen, seen - 1) == seen:
                        break
                T.atomic_add(Cells[1], 1)

    assert outcome(main, waits=True) == [1, 39]


def test_a_lock_in_one_bit_of_a_word():
    @T.prim_func
    def main(Cells: T.Tensor((2,), "int32")):
        with T.Kernel(2, threads=4):
            while True:
                free = T.atomic_load(Cells[0]) & ~1
                if T.atomic_cas(Cells[0], free, free | 1, memory_order="acquire") == free:
                    break
            Cells[1] += 1
            T.atomic_store(Cells[0], 0, memory_order="release")

    assert outcome(main, waits=True) == [0, 8]


def test_a_block_that_acquires_a_flag_sees_the_data():
    copies.test_a_block_that_acquires_a_flag_sees_the_store_before_its_release(
        lambda program, *arrays: tilebridge.compile(program, target="cpu")(*arrays)
    )


def test_a_spin_on_a_plain_load_is_reported_as_a_race():
    @T.prim_func
    def main(Cells: T.Tensor((2,), "int32")):
        with T.Kernel(4, threads=1) as b:
            if b == 3:
                Cells[0] = 1
            while Cells[0] == 0:
                pass

    with pytest.raises(tilebridge.TileError, match="races with"):
        outcome(main, waits=True)


def test_a_retry_may_give_up_on_what_it_sees():
    @T.prim_func
    def main(Cells: T.Tensor((2,), "int32")):
        with T.Kernel(50, threads=64):
            while True:
                seen = T.atomic_load(Cells[0])
                if seen >= 1000 or T.atomic_cas(Cells[0], seen, seen + 1) == seen:
                    break

    assert outcome(main, waits=False) == [1000, 0]


@pytest.mark.parametrize("dtype", ["int32", "float32"])
def test_a_retry_may_start_from_a_guess_and_end_by_a_flag(dtype):
    @T.prim_func
    def main(Cells: T.Tensor((2,), dtype)):
        with T.Kernel(50, threads=64):
            old, done = T.alloc_var(dtype, 0), T.alloc_var("bool", False)
            while not done:
                assumed = old
                old = T.atomic_cas(Cells[0], assumed, assumed + 2)
                done = old == assumed

    assert outcome(main, waits=False, dtype=dtype) == [6400, 0]


def test_a_retry_inside_another_loop():
    @T.prim_func
    def main(Cells: T.Tensor((2,), "int32")):
        with T.Kernel(5, threads=4):
            left = T.alloc_var("int32", 5)
            while left > 0:
                left -= 1
                while True:
                    seen = T.atomic_load(Cells[0])
                    if T.atomic_cas(Cells[0], seen, seen + 3) == seen:
                        break

    assert outcome(main, waits=False) == [300, 0]


def test_a_retry_in_tritons_language():
    triton = pytest.importorskip("triton")
    import triton.language as tl

    @triton.jit
    def triple(cell):
        assumed = tl.load(cell, volatile=True)
        old = tl.atomic_cas(cell, assumed, assumed * 3)
        while old != assumed:
            assumed = old
            old = tl.atomic_cas(cell, assumed, assumed * 3)

    cell = np.ones(1, np.int32)
    compiled = tilebridge.from_triton(triple, "cpu")[500,](cell)
    assert cell.view(np.uint32)[0] == pow(3, 500, 1 << 32)
    assert "runs on the simulator" not in compiled.explain()
