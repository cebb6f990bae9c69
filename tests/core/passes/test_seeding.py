"""Layouts are chosen so that tiles stay where they are."""

import numpy as np

import tilebridge
import tilebridge.language as T


def test_an_axis_that_a_serial_loop_walks_stays_in_registers(run):
    @T.prim_func
    def kernel(X: T.Tensor((4, 256), "int32"), Y: T.Tensor((256,), "int32")):
        with T.Kernel(1, threads=64):
            x, doubled = T.alloc_fragment((4, 256), "int32"), T.alloc_fragment((4, 256), "int32")
            total = T.alloc_fragment((256,), "int32")
            T.copy(X, x)
            for i, j in T.Parallel(4, 256):
                doubled[i, j] = 2 * x[i, j]
            T.clear(total)
            for i in T.serial(4):
                for j in T.Parallel(256):
                    total[j] = 3 * total[j] + doubled[i, j]
            T.copy(total, Y)

    x, compiled = np.arange(1024, dtype=np.int32).reshape(4, 256), tilebridge.compile(kernel)
    run(compiled, x, y := np.zeros(256, np.int32))
    assert (y == np.array([54, 18, 6, 2]) @ x).all()
    assert "passes through shared memory" not in compiled.explain()


def test_a_loop_that_also_stores_keeps_its_replicas_in_registers(run):
    @T.prim_func
    def kernel(X: T.Tensor((2, 512), "int32"), Sums: T.Tensor((2,), "int32"), Y: T.Tensor((2, 512), "int32")):
        with T.Kernel(1):
            x, sums = T.alloc_fragment((2, 512), "int32"), T.alloc_fragment((2,), "int32")
            T.copy(X, x)
            T.reduce_sum(x, sums)
            for i in T.Parallel(2):
                sums[i] += 1
                Sums[i] = sums[i]
            for i, j in T.Parallel(2, 512):
                Y[i, j] = x[i, j] - sums[i]

    x, compiled = np.arange(1024, dtype=np.int32).reshape(2, 512), tilebridge.compile(kernel)
    run(compiled, x, sums := np.zeros(2, np.int32), y := np.zeros_like(x))
    assert (sums == x.sum(1) + 1).all() and (y == x - sums[:, None]).all()
    assert "passes through shared memory" not in compiled.explain()


def test_an_operand_with_a_view_is_read_in_place_where_no_copy_fits():
    @T.prim_func
    def kernel(B: T.Tensor((256, 256), "float16"), C: T.Tensor((64, 256), "float32"), Word: T.Tensor((1,), "int32")):
        with T.Kernel(1):
            a, b = T.alloc_shared((64, 256), "float16"), T.alloc_shared((256, 256), "float16")
            c = T.alloc_fragment((64, 256), "float32")
            T.copy(B[0, 0], a)
            T.copy(B, b)
            T.gemm(a, b, c, clear_accum=True)
            T.copy(c, C)
            Word[0] = T.view(b, (256, 128), "int32")[9, 5]

    b = np.random.default_rng(0).integers(-2, 3, (256, 256)).astype(np.float16)
    c, word = np.zeros((64, 256), np.float32), np.zeros(1, np.int32)
    tilebridge.compile(kernel, target="sim:cuda:sm_90a")(b, c, word)
    assert (c == b[:64].astype(np.float32) @ b).all() and word[0] == b.view(np.int32)[9, 5]
