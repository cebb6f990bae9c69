"""Thread ids, atomics, shuffles, barriers and printing."""

import ctypes

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilebridge
import tilebridge.language as T


def test_thread_and_block_ids(launch):
    @T.prim_func
    def kernel(Out: T.Tensor((3, 2, 4, 16), "int32")):
        with T.Kernel(2, 3, threads=(16, 4)) as (bx, _):
            x, y, z = T.get_thread_bindings()
            place = T.get_warp_idx() * 100 + T.get_lane_idx() + z
            Out[T.get_block_binding(1), bx, y, x] = place + 1000 * T.get_block_extent(1) * T.get_thread_extent(1)

    out, flat = np.zeros((3, 2, 4, 16), np.int32), np.arange(64).reshape(4, 16)
    launch(kernel, out)
    assert_array_equal(out, np.broadcast_to(flat // 32 * 100 + flat % 32 + 12000, out.shape))


@pytest.mark.parametrize("returns", [False, True])
def test_every_thread_adds_to_an_int16_cell(launch, returns):
    @T.prim_func
    def kernel(Cells: T.Tensor((3,), "int16"), Single: T.Tensor((1,), "int32")):
        with T.Kernel(1):
            T.atomic_add(Cells[1], 1, return_prev=returns)
            T.atomic_add(Single, 1)

    cells, single = np.array([-5, 0, 9], np.int16), np.zeros(1, np.int32)
    launch(kernel, cells, single)
    assert (cells.tolist(), single[0]) == ([-5, 128, 9], 128)


def test_each_operation_on_an_element(launch):
    @T.prim_func
    def kernel(Cells: T.Tensor((10,), "int32"), Old: T.Tensor((10,), "int32"), Half: T.Tensor((1,), "float16")):
        with T.Kernel(1, threads=1):
            for i, update in enumerate([T.atomic_max, T.atomic_min, T.atomic_and, T.atomic_or, T.atomic_xor]):
                Old[i] = update(Cells[i], 10, memory_order="acq_rel", return_prev=True, scope="system")
            Old[5] = T.atomic_exchange(Cells[5], 10, scope="block")
            Old[6] = T.atomic_cas(Cells[6], 12, 10)
            Old[7] = T.atomic_cas(Cells[7], 13, 10, "acquire")
            T.atomic_store(Cells[8], T.atomic_load(Cells[1], "acquire") + 1, "release")
            Old[8] = T.atomic_add(Cells[10], 1, return_prev=True)
            Old[9] = T.atomic_add(Cells[9], 1, return_prev=True, mask=Cells[0] == 0)
            T.atomic_max(Half[0], 42.0)

    cells, old, half = np.full(10, 12, np.int32), np.ones(10, np.int32), np.zeros(1, np.float16)
    launch(kernel, cells, old, half)
    assert cells.tolist() == [12, 10, 8, 14, 6, 10, 10, 12, 11, 12]
    assert (old.tolist(), half[0]) == ([12] * 8 + [0, 0], 42)


@pytest.mark.parametrize("dtype", ["int32", "float32", "float16"])
def test_vector_adds(launch, dtype):
    @T.prim_func
    def kernel(Cells: T.Tensor((7,), dtype), Steps: T.Tensor((4,), dtype), Old: T.Tensor((2,), dtype)):
        with T.Kernel(1, threads=1):
            T.atomic_addx4(Cells[0], Steps[0])
            Old[:] = T.atomic_addx2(Cells[5:7], Steps[2:4], return_prev=True)

    cells, old = np.arange(10, 80, 10).astype(dtype), np.zeros(2, dtype)
    launch(kernel, cells, np.array([1, 2, 3, 4], dtype), old)
    assert (cells.tolist(), old.tolist()) == ([11, 22, 33, 44, 50, 63, 74], [60, 70])


def test_tile_atomics_broadcast_and_overhang(launch):
    @T.prim_func
    def kernel(Table: T.Tensor((5, 6), "int32"), Row: T.Tensor((6,), "int32"), Old: T.Tensor((4, 6), "int32")):
        with T.Kernel(1):
            ones = T.alloc_fragment((4, 6), "float32")
            T.fill(ones, 1)
            T.copy(T.atomic_add(Table[2, 0], ones, return_prev=True), Old)
            T.atomic_add(Table[0:2, :], Row)
            floor = Row[5]
            T.atomic_max(Table[:, 0:1], floor)

    start, row = np.arange(30, dtype=np.int32).reshape(5, 6), np.arange(6, dtype=np.int32)
    table, old = start.copy(), np.ones((4, 6), np.int32)
    launch(kernel, table, row, old)
    expected = start + np.array([row, row, *np.ones((3, 6))])
    expected[:, 0] = np.maximum(expected[:, 0], 5)
    assert_array_equal(table, expected)
    assert_array_equal(old, [*start[2:], [0] * 6])


def test_compare_and_swap_on_a_small_tile_happens_once(launch):
    @T.prim_func
    def kernel(Flags: T.Tensor((2,), "int32"), Seen: T.Tensor((2, 128), "int32")):
        with T.Kernel(1):
            old = T.atomic_cas(Flags, 0, 1)
            for i, j in T.Parallel(2, 128):
                Seen[i, j] = old[i]

    flags, seen = np.zeros(2, np.int32), np.ones((2, 128), np.int32)
    launch(kernel, flags, seen)
    assert flags.tolist() == [1, 1]
    assert not seen.any()


def test_shuffles(launch):
    @T.prim_func
    def kernel(Out: T.Tensor((5, 64), "int64")):
        with T.Kernel(1, threads=64):
            t = T.get_thread_binding()
            Out[0, t] = T.shfl_sync(t, 3, width=8)
            Out[1, t] = T.shfl_xor(t << 40, 5)
            Out[2, t] = T.shfl_up(T.float16(t), 2)
            Out[3, t] = T.shfl_down(T.int8(t), 1, 16)
            if t < 4:
                Out[4, t] = T.shfl_xor(t, 1, mask=0xF)
                T.sync_warp(0xF)

    out, t = np.zeros((5, 64), np.int64), np.arange(64)
    launch(kernel, out)
    assert_array_equal(out, [t // 8 * 8 + 3, (t ^ 5) << 40, t - 2 * (t % 32 > 1), t + (t % 16 < 15), (t ^ 1) * (t < 4)])


@pytest.mark.parametrize("threads", [64, 48, 45])
def test_warp_reductions_count_only_the_threads_that_exist(launch, threads):
    @T.prim_func
    def kernel(Out: T.Tensor((3, threads), "int64")):
        with T.Kernel(1, threads=threads):
            t = T.get_thread_binding()
            Out[0, t] = T.warp_reduce_sum(T.int64(t + 1) << 32)
            Out[1, t] = T.warp_reduce_min(T.float32(t + 1))
            Out[2, t] = T.warp_reduce_max(-t)

    out = np.zeros((3, threads), np.int64)
    launch(kernel, out)
    warps = [np.arange(threads)[t // 32 * 32 :][:32] for t in range(threads)]
    assert_array_equal(out.T, [[(warp + 1).sum() << 32, warp[0] + 1, -warp[0]] for warp in warps])


def test_barriers_and_thread_groups(launch, target):
    if "hip" in target:
        pytest.skip("AMD has no named barriers")

    @T.prim_func
    def kernel(Out: T.Tensor((2, 128), "int32")):
        with T.Kernel(1):
            t = T.get_thread_binding()
            cells = T.alloc_shared((128,), "int32")
            cells[t] = t
            T.sync_threads()
            Out[0, t] = cells[127 - t]
            with T.thread_group(64, 64):
                T.sync_threads(3, 64)
                Out[1, t] = 1

    out = np.zeros((2, 128), np.int32)
    launch(kernel, out)
    assert_array_equal(out, [np.arange(128)[::-1], np.arange(128) >= 64])


MESSAGE = 'a "quoted" 100%d %s \\n\nsecond {line} größe'


def test_printed_text_stays_text(run, capfd):
    @T.prim_func
    def kernel(A: T.Tensor((2,), "int32")):
        with T.Kernel(1, threads=32):
            T.print(A, msg="tile")
            if T.get_thread_binding() == 5:
                T.print(A[1] + 1, MESSAGE)

    tilebridge.compile(kernel, target="cuda:sm_90a")
    run(tilebridge.compile(kernel), np.array([7, 8], np.int32))
    ctypes.CDLL(None).fflush(None)  # A GPU's driver prints through C's buffer.
    printed = capfd.readouterr().out
    assert printed.count("tile block (0): A[0] = 7\n") == printed.count("tile block (0): A[1] = 8\n") == 1
    assert f"{MESSAGE} block (0) thread 5: 9\n" in printed


def test_assertions_stop_the_kernel():
    @T.prim_func
    def kernel(A: T.Tensor((2,), "int32")):
        with T.Kernel(1, threads=32):
            T.device_assert(A[0] > 0, MESSAGE)
            assert A[1] > 0, "the second is not positive"

    compiled = tilebridge.compile(kernel, target="sim:cuda:sm_90a")
    compiled(np.array([1, 1], np.int32))
    for values, message in (([0, 1], MESSAGE), ([1, 0], "the second is not positive")):
        with pytest.raises(tilebridge.TileError) as caught:
            compiled(np.array(values, np.int32))
        assert message in caught.value.message
