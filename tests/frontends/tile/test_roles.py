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
    @T.prim_func
    def kernel(Out: T.Tensor((64,), "int32")):
        with T.Kernel(1, threads=256), T.ws(1):
            for i in T.Parallel(64):
                Out[i] = T.get_thread_binding()

    with pytest.raises(tilebridge.TileError, match="depends on its own threads"):
        tilebridge.compile(kernel, target="sim:cuda:sm_80")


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


def two_consumers(gather: str, stages: int = 2):
    """One role gathers rows of K. The second multiplies by them, and hands its product to the third."""

    @T.prim_func
    def kernel(
        Q: T.Tensor((64, 64), "float16"),
        K: T.Tensor((300, 64), "float16"),
        Rows: T.Tensor((5, 64), "int32"),
        Out: T.Tensor((2, 64, 64), "float32"),
    ):
        with T.Kernel(1, threads=384):
            q, k = T.alloc_shared((64, 64), "float16"), T.alloc_shared((stages, 64, 64), "float16")
            scores = T.alloc_shared((64, 64), "float16")
            s, left, right = (T.alloc_fragment((64, 64), "float32") for _ in range(3))
            full, free = T.alloc_barrier([128] * stages), T.alloc_barrier([256] * stages)
            ready, taken = T.alloc_barrier(128), T.alloc_barrier(1)
            t = T.get_thread_binding()
            T.copy(Q, q)
            T.clear(right)
            if t >= 256:
                for i in range(5):
                    T.barrier_wait(free[i % stages], i // stages + 1)
                    if gather == "threads":
                        for r in range(4):
                            row, column = r * 16 + (t - 256) // 8, t % 8 * 8
                            T.ptx_cp_async(k[i % stages, row, column], K[Rows[i, row], column], 8, row != 3)
                    else:
                        for half in [0, 32]:
                            start = Rows[i, 0] + half
                            source, dest = K[start : start + 32, :], k[i % stages, half : half + 32, :]
                            T.tma_copy(source, dest, barrier=full[i % stages])
                    T.cp_async_barrier_noinc(full[i % stages])
            elif t < 128:
                T.clear(left)
                for i in range(5):
                    T.barrier_wait(full[i % stages], i // stages)
                    T.wgmma_gemm(q, k[i % stages, :, :], s, transpose_B=True, clear_accum=True)
                    T.barrier_wait(taken, i + 1)
                    T.copy(s, scores)
                    T.barrier_arrive(ready)
                    T.gemm(scores, k[i % stages, :, :], left)
                    T.barrier_arrive(free[i % stages])
                T.copy(left, Out[0, :, :])
            else:
                for i in range(5):
                    T.barrier_wait(ready, i)
                    T.gemm(scores, k[i % stages, :, :], right, transpose_B=True)
                    T.barrier_arrive(free[i % stages])
                    if t == 128:
                        T.barrier_arrive(taken)
                T.copy(right, Out[1, :, :])

    return kernel


@pytest.mark.parametrize("gather", ["threads", "engine"])
def test_roles_hand_tiles_to_each_other(launch, gather):
    q, k = (RANDOM.integers(-1, 2, shape).astype(np.float16) for shape in ((64, 64), (300, 64)))
    rows = RANDOM.integers(0, 320, (5, 64), np.int32)
    launch(two_consumers(gather), q, k, rows, out := np.zeros((2, 64, 64), np.float32))
    tiles = np.pad(k, ((0, 99), (0, 0)))[rows if gather == "threads" else rows[:, :1] + np.arange(64)].astype(float)
    tiles[:, 3] *= gather != "threads"
    scores = q @ tiles.transpose(0, 2, 1)
    assert (out == [(scores @ tiles).sum(0), (scores @ tiles.transpose(0, 2, 1)).sum(0)]).all()


@pytest.mark.parametrize(("gather", "way"), [("threads", "the next arrival reports"), ("engine", "reports to full")])
def test_roles_keep_their_schedule_on_hopper(gather, way):
    explanation = tilebridge.compile(two_consumers(gather), target="cuda:sm_90a").explain()
    assert "roles run side by side" in explanation and way in explanation and " 0 bytes spilled" in explanation


def test_the_simulator_finds_a_role_that_does_not_wait():
    @T.prim_func
    def kernel(X: T.Tensor((2, 128), "int32"), Y: T.Tensor((2, 128), "int32")):
        with T.Kernel(1, threads=256):
            slot, full = T.alloc_shared((128,), "int32"), T.alloc_barrier([128, 128])
            for i in range(2):
                with T.ws(0):
                    T.copy(X[i, :], slot)
                    T.barrier_arrive(full[i])
                with T.ws(1):
                    T.barrier_wait(full[i], 0)
                    T.copy(slot, Y[i, :])

    with pytest.raises(tilebridge.TileError, match="slot"):
        tilebridge.compile(kernel, target="sim:cuda:sm_90a")(*np.zeros((2, 2, 128), np.int32))


@pytest.mark.parametrize("flaw", ["no wait", "early arrival", "common fragment", "common store"])
def test_roles_that_count_on_the_order_of_the_source_take_turns(launch, flaw):
    @T.prim_func
    def kernel(X: T.Tensor((128,), "int32"), Y: T.Tensor((128,), "int32")):
        with T.Kernel(1, threads=256):
            slot, tile = T.alloc_shared((128,), "int32"), T.alloc_fragment((128,), "int32")
            full, done, t = T.alloc_barrier(128), T.alloc_barrier(128), T.get_thread_binding()
            if flaw == "common store":
                slot[t // 2] = X[t // 2]
            with T.ws(1):
                if flaw == "early arrival":
                    T.mbarrier_arrive_expect_tx(full, 512)
                    T.tma_copy(X, slot, barrier=full)
                else:
                    if flaw != "common store":
                        T.copy(X, tile if flaw == "common fragment" else slot)
                    T.barrier_arrive(full)
            with T.ws(0):
                if flaw != "no wait":
                    T.barrier_wait(full, 0)
                T.copy(tile if flaw == "common fragment" else slot, Y)
                T.barrier_arrive(done)
            with T.ws(1):
                T.barrier_wait(done, 0)

    launch(kernel, x := np.arange(128, dtype=np.int32), y := np.zeros_like(x))
    assert (y == x).all()
    assert "the roles take turns" in tilebridge.compile(kernel, target="sim:cuda:sm_90a").explain()


def test_roles_that_share_nothing_run_side_by_side(launch):
    @T.prim_func
    def kernel(X: T.Tensor((4, 256), "int32"), Sums: T.Tensor((4,), "int32"), Y: T.Tensor((4, 256), "int32")):
        with T.Kernel(1, threads=96):
            scale, factors = T.alloc_fragment((1,), "int32"), T.alloc_shared((4,), "int32")
            scale[0] = X[0, 1] + 1
            for i in T.Parallel(4):
                factors[i] = scale[0] * i
            if T.get_thread_binding() < 32:
                corner, sums = T.alloc_fragment((4, 4), "int32"), T.alloc_fragment((4,), "int32")
                for i, j in T.Parallel(4, 4):
                    corner[i, j] = X[i, j] * factors[j]
                T.reduce_sum(corner, sums)
                T.copy(sums, Sums)
            else:
                row = T.alloc_shared((256,), "int32")
                for i in T.Pipelined(4, num_stages=2):
                    T.copy(X[i, :], row)
                    for j in T.Parallel(256):
                        Y[i, j] = row[255 - j] + factors[i]

    x = RANDOM.integers(0, 9, (4, 256), np.int32)
    launch(kernel, x, sums := np.zeros(4, np.int32), y := np.zeros_like(x))
    factors = (x[0, 1] + 1) * np.arange(4)
    assert (sums == x[:, :4] @ factors).all() and (y == x[:, ::-1] + factors[:, None]).all()
    explanation = tilebridge.compile(kernel, target="sim:cuda:sm_90a").explain()
    assert "roles run side by side: 32, 64 threads" in explanation and "pipelined" in explanation


@pytest.mark.parametrize(
    "order", ["write, read", "read, write", "write, write", "round the loop", "write, read, private"]
)
def test_roles_with_no_barrier_keep_the_order_of_the_source(launch, order):
    @T.prim_func
    def kernel(Out: T.Tensor((3, 64), "int32")):
        with T.Kernel(1, threads=256):
            cells = T.alloc_shared((64,), "int32")
            T.fill(cells, 1)
            for i in range(3):
                for group in [0, 1]:
                    if order == "round the loop" and group:
                        T.sync_threads()
                    with T.ws(group):
                        if "private" in order:
                            T.sync_threads(3 + group, 128)
                        if (order.split(", ") * 2)[group] == "write" or (order == "round the loop" and group):
                            T.fill(cells, 10 * i + group + 2)
                        else:
                            T.copy(cells, Out[i, :])
                if order == "write, write":
                    T.copy(cells, Out[i, :])

    launch(kernel, out := np.zeros((3, 64), np.int32))
    expected = {"write, read": [2, 12, 22], "write, write": [3, 13, 23]}.get(
        order.removesuffix(", private"), [1, 3, 13]
    )
    assert (out == np.array(expected)[:, None]).all()


def test_a_role_may_read_what_another_overwrites_once_told_to(launch):
    @T.prim_func
    def kernel(Out: T.Tensor((2, 128), "int32")):
        with T.Kernel(1, threads=256):
            cells, is_read = T.alloc_shared((128,), "int32"), T.alloc_barrier(128)
            T.fill(cells, 1)
            with T.ws(0):
                T.barrier_wait(is_read, 0)
                T.fill(cells, 2)
            with T.ws(1):
                for i in T.Parallel(128):
                    Out[0, i] = cells[127 - i]
                T.barrier_arrive(is_read)
            T.copy(cells, Out[1, :])

    launch(kernel, out := np.zeros((2, 128), np.int32))
    assert (out == [[1], [2]]).all()
    assert "roles run side by side" in tilebridge.compile(kernel, target="sim:cuda:sm_90a").explain()


def test_a_variable_may_count_a_rings_slots():
    @T.prim_func
    def kernel(X: T.Tensor((5, 128), "int32"), Y: T.Tensor((5, 128), "int32")):
        with T.Kernel(1, threads=256):
            ring, n = T.alloc_shared((2, 128), "int32"), T.alloc_var("int32")
            full, free = T.alloc_barrier([128, 128]), T.alloc_barrier([128, 128])
            with T.ws(1):
                for k in T.serial(5):
                    T.barrier_wait(free[n % 2], (n // 2 + 1) % 2)
                    T.tma_copy(X[k, :], ring[n % 2, :], barrier=full[n % 2])
                    T.barrier_arrive(full[n % 2])
                    n = n + 1
            with T.ws(0):
                for k in T.serial(5):
                    T.barrier_wait(full[k % 2], k // 2 % 2)
                    for i in T.Parallel(128):
                        Y[k, i] = ring[k % 2, 127 - i]
                    T.barrier_arrive(free[k % 2])

    compiled = tilebridge.compile(kernel, target="sim:cuda:sm_90a")
    compiled(x := RANDOM.integers(0, 99, (5, 128), np.int32), y := np.zeros_like(x))
    assert (y == x[:, ::-1]).all() and "roles run side by side" in compiled.explain()
