"""Per-thread code on `cpu`: where threads part, and where they wait."""

import numpy as np
import pytest

import tilebridge
import tilebridge.language as T
from examples.atomics import histogram, look_back_scan, message_passing, spin_lock, work_queue


def natively(program, *arguments):
    kernel = tilebridge.compile(program, target="cpu")
    kernel(*arguments)
    assert "simulator" not in kernel.explain()


def test_statements_keep_their_order_across_threads_in_a_branch():
    @T.prim_func
    def main(X: T.Tensor((48,), "int32")):
        with T.Kernel(1, threads=64):
            t = T.get_thread_binding()
            cells = T.alloc_shared((48,), "int32")
            if t < 48:
                cells[t] = X[t]
                cells[t] = cells[47 - t]
                X[t] = cells[(t + 1) % 48]

    x = np.arange(48, dtype=np.int32)
    natively(main, x)
    np.testing.assert_array_equal(x, np.roll(np.arange(48)[::-1], -1))


def test_warps_leave_a_loop_of_shuffles_at_different_times():
    @T.prim_func
    def main(Y: T.Tensor((160,), "int32")):
        with T.Kernel(1, threads=160):
            t = T.get_thread_binding()
            warp = t // 32
            total = T.alloc_var("int32", 0)
            for step in T.serial(warp + 3):
                if step == 1:
                    continue
                if warp == 3 and step == 3:
                    break
                if warp == 4 and step == 4:
                    return
                total += T.warp_reduce_sum(T.int32(t * step))
            Y[t] = total

    y = np.full(160, -1, np.int32)
    natively(main, y)
    sums = np.arange(160).reshape(5, 32).sum(1)
    np.testing.assert_array_equal(y, np.repeat([*(sums[:4] * [2, 5, 9, 2]), -1], 32))


def test_the_points_of_a_parallel_loop_add_to_their_threads_variables():
    @T.prim_func
    def main(X: T.Tensor((7, 100), "int32"), Total: T.Tensor((1,), "int32")):
        with T.Kernel(1, threads=96):
            own = T.alloc_var("int32", 0)
            for i, j in T.Parallel(7, 100):
                own += X[i, j]
            T.atomic_add(Total[0], own)

    x, total = np.arange(700, dtype=np.int32).reshape(7, 100), np.zeros(1, np.int32)
    natively(main, x, total)
    assert total[0] == x.sum()


def test_a_retried_compare_and_swap_is_no_wait():
    @T.prim_func
    def main(Cell: T.Tensor((1,), "uint32")):
        with T.Kernel(500, threads=64):
            while True:
                seen = T.atomic_load(Cell[0])
                if T.atomic_cas(Cell[0], seen, seen * 3) == seen:
                    break

    cell = np.ones(1, np.uint32)
    natively(main, cell)
    assert cell[0] == pow(3, 500 * 64, 1 << 32)


def test_a_stray_index_in_the_blocks_memory_touches_nothing():
    @T.prim_func
    def main(At: T.Tensor((16,), "int64"), Y: T.Tensor((16,), "int32")):
        with T.Kernel(1):
            cells = T.alloc_shared((16,), "int32")
            T.clear(cells)
            for i in T.Parallel(16):
                cells[At[i]] = 5
            T.copy(cells, Y)

    y = np.zeros(16, np.int32)
    natively(main, np.array([3] + [1 << 40, -(1 << 33), 16] * 5), y)
    np.testing.assert_array_equal(y, 5 * (np.arange(16) == 3))


@pytest.mark.parametrize(
    ("example", "waits"),
    [(histogram, False), (work_queue, False), (spin_lock, True), (message_passing, True), (look_back_scan, True)],
)
def test_only_kernels_that_wait_go_to_the_simulator(example, waits):
    original, arguments, expected = example.case()
    kernel = tilebridge.JITKernel(original.program, "cpu", original.options)
    kernel(*arguments)
    np.testing.assert_array_equal(arguments[-1], expected)
    assert ("runs on the simulator" in kernel.explain()) == waits


def test_a_consumer_written_before_its_producer_goes_to_the_simulator():
    @T.prim_func
    def main(Y: T.Tensor((32,), "int32")):
        with T.Kernel(1, threads=64):
            t = T.get_thread_binding()
            cells = T.alloc_shared((32,), "int32")
            if t < 32:
                T.sync_threads(1, 64)
                Y[t] = cells[t]
            else:
                cells[t - 32] = t
                T.named_barrier_arrive(1, 64)

    y = np.zeros(32, np.int32)
    kernel = tilebridge.compile(main, target="cpu", pass_configs={"tl.disable_thread_storage_sync": True})
    kernel(y)
    np.testing.assert_array_equal(y, np.arange(32, 64))
    assert "runs on the simulator" in kernel.explain()


def test_prints_and_assertions(capsys):
    @T.prim_func
    def main(X: T.Tensor((2,), "float16")):
        with T.Kernel(1, threads=2):
            t = T.get_thread_binding()
            T.print_line('100% "größe" ', t, " ", X[t], " ", t > 0)
            T.device_assert(X[t] < 9, "too large")

    kernel = tilebridge.compile(main, target="cpu")
    kernel(np.array([0.5, -2], np.float16))
    assert capsys.readouterr().out == '100% "größe" 0 0.5 False\n100% "größe" 1 -2 True\n'
    with pytest.raises(tilebridge.TileError, match=r"(?s)too large.*T\.device_assert"):
        kernel(np.array([0.5, 10], np.float16))
