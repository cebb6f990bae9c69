"""Explicit scheduling: roles, their barriers, asynchronous copies, and barriers over the grid."""

import numpy as np
import pytest

import tilebridge
import tilebridge.language as T

RANDOM = np.random.default_rng(0)


@pytest.mark.parametrize("consumer_first", [False, True])
def test_a_producer_and_a_consumer_share_a_loop(launch, consumer_first):
    @T.prim_func
    def kernel(A: T.Tensor((64, 96), "float16"), B: T.Tensor((96, 64), "float16"), C: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=256):
            a, b = T.alloc_shared((2, 64, 32), "float16"), T.alloc_shared((2, 32, 64), "float16")
            c = T.alloc_fragment((64, 64), "float32")
            bars = T.alloc_barrier([128] * 4)
            with T.ws(0):
                T.clear(c)
            for k in range(3):
                for group in [0, 1] if consumer_first else [1, 0]:
                    with T.ws(group):
                        if group:
                            T.mbarrier_wait_parity(bars[2 + k % 2], k // 2 + 1)
                            T.tma_copy(A[0, k * 32], a[k % 2, :, :], barrier=bars[k % 2])
                            T.tma_copy(B[k * 32, 0], b[k % 2, :, :], barrier=bars[k % 2])
                            T.mbarrier_arrive(bars[k % 2])
                        else:
                            T.mbarrier_wait_parity(bars[k % 2], k // 2)
                            T.wgmma_gemm(a[k % 2, :, :], b[k % 2, :, :], c)
                            T.wait_wgmma(0)
                            T.mbarrier_arrive(bars[2 + k % 2])
            with T.ws(0):
                T.copy(c, C)

    a, b = (RANDOM.integers(-3, 4, shape).astype(np.float16) for shape in ((64, 96), (96, 64)))
    launch(kernel, a, b, c := np.zeros((64, 64), np.float32))
    assert (c == a.astype(np.float32) @ b).all()


@pytest.mark.parametrize("rows", [0, 1, 5])
def test_roles_with_loops_of_their_own_take_turns(launch, rows):
    @T.prim_func
    def kernel(X: T.Tensor((8, 32), "int32"), count: T.int32, Sum: T.Tensor((32,), "int32")):
        with T.Kernel(1, threads=96):
            slot, total = T.alloc_shared((32,), "int32"), T.alloc_fragment((32,), "int32")
            full, empty = T.alloc_barrier(32), T.alloc_barrier(1)
            t = T.get_thread_binding()
            if t < 64:
                T.clear(total)
                for k in range(count):
                    T.barrier_wait(full, k % 2)
                    if k != 2:
                        for i in T.Parallel(32):
                            total[i] = total[i] * 2 + slot[31 - i]
                    if t == 0:
                        T.barrier_arrive(empty)
                T.copy(total, Sum)
            else:
                step = T.alloc_var("int32", 0)
                while True:
                    if step == count:
                        break
                    mine = X[step, t - 64]
                    T.barrier_wait(empty, step + 1)
                    slot[t - 64] = mine
                    T.cp_async_barrier_noinc(full)
                    step += 1

    x, expected = RANDOM.integers(0, 99, (8, 32), np.int32), np.zeros(32, np.int32)
    for row in set(range(rows)) - {2}:
        expected = expected * 2 + x[row, ::-1]
    launch(kernel, x, rows, out := np.ones(32, np.int32))
    assert (out == expected).all()


def test_roles_meet_at_a_named_barrier(launch):
    @T.prim_func
    def kernel(Out: T.Tensor((64,), "int32")):
        with T.Kernel(1, threads=64):
            shared = T.alloc_shared((64,), "int32")
            if T.get_thread_binding() < 32:
                T.sync_threads(1, 64)
                T.copy(shared, Out)
            else:
                T.fill(shared, 7)
                T.named_barrier_arrive(1, 64)

    launch(kernel, out := np.zeros(64, np.int32))
    assert (out == 7).all()


def test_roles_that_would_hang_stop_with_a_message():
    @T.prim_func
    def kernel(Out: T.Tensor((1,), "int32")):
        with T.Kernel(1, threads=256):
            bars = T.alloc_barrier([128, 128])
            for group in [0, 1]:
                with T.ws(group):
                    T.barrier_wait(bars[group], 0)
                    T.barrier_arrive(bars[1 - group])
            Out[0] = 1

    with pytest.raises(tilebridge.TileError, match="wait for each other"):
        tilebridge.compile(kernel, target="sim:cuda:sm_80")(np.zeros(1, np.int32))


def test_a_roles_loop_cannot_use_its_threads_ids():
    with pytest.raises(tilebridge.TileError, match="depends on its own threads"):

        @T.prim_func
        def kernel(Out: T.Tensor((64,), "int32")):
            with T.Kernel(1, threads=256), T.ws(1):
                for i in T.Parallel(64):
                    Out[i] = T.get_thread_binding()


def test_asynchronous_copies_arrive(launch):
    @T.prim_func
    def kernel(X: T.Tensor((2, 128), "float32"), Y: T.Tensor((2, 128), "float32")):
        with T.Kernel(1, threads=32):
            shared, t = T.alloc_shared((2, 128)), T.get_thread_binding()
            T.async_copy(X[0, :], shared[0, :])
            T.ptx_cp_async(T.access_ptr(shared[1, 4 * t], "w", 4), T.access_ptr(X[1, 4 * t], "r", 4), 4, t < 30)
            T.ptx_commit_group()
            T.ptx_wait_group(0)
            T.copy(shared, Y)

    x = RANDOM.random((2, 128), np.float32)
    launch(kernel, x, y := np.ones_like(x))
    x[1, 120:] = 0
    assert (y == x).all()


def test_a_grid_barrier_orders_blocks_and_keeps_their_state(run):
    @T.prim_func
    def kernel(X: T.Tensor((5, 32), "int32"), Y: T.Tensor((5, 32), "int32")):
        with T.Kernel(5, threads=32) as b:
            t, mine = T.get_thread_binding(), T.alloc_var("int32", b)
            shared, fragment = T.alloc_shared((32,), "int32"), T.alloc_fragment((32,), "int32")
            loaded = X[b, t]
            T.copy(X[b, :], shared)
            T.copy(X[b, :], fragment)
            X[b, t] = -loaded
            T.sync_grid()
            for i in T.Parallel(32):
                Y[b, i] = fragment[i] + 10 * shared[31 - i] + 100 * X[4 - b, i]
            T.sync_grid()
            Y[b, t] += 1000 * loaded + mine

    x = RANDOM.integers(0, 9, (5, 32), np.int32)
    expected = 1001 * x + 10 * x[:, ::-1] - 100 * x[::-1] + np.arange(5)[:, None]
    run(tilebridge.compile(kernel), x, y := np.zeros_like(x))
    assert (y == expected).all()


def test_a_barrier_orders_threads_where_nothing_else_does(run):
    @T.prim_func
    def kernel(Out: T.Tensor((64,), "int32")):
        with T.Kernel(1, threads=64):
            shared, barrier, t = T.alloc_shared((64,), "int32"), T.alloc_barrier(64), T.get_thread_binding()
            shared[t] = t
            T.barrier_arrive(barrier)
            T.barrier_wait(barrier, 0)
            Out[t] = shared[63 - t]

    manual = {tilebridge.PassConfigKey.TL_DISABLE_THREAD_STORAGE_SYNC: True}
    run(tilebridge.compile(kernel, pass_configs=manual), out := np.zeros(64, np.int32))
    assert (out == np.arange(64)[::-1]).all()
