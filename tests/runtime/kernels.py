"""Small kernels for the runtime's tests."""

import tilebridge
import tilebridge.language as T


@tilebridge.jit
def add_one(n=None, dtype="float32"):
    n = T.dynamic("n") if n is None else n

    @T.prim_func
    def main(X: T.Tensor((n,), dtype), Y: T.Tensor((n,), dtype)):
        with T.Kernel(T.ceildiv(n, 128), threads=32) as block:
            for i in T.Parallel(128):
                Y[block * 128 + i] = X[block * 128 + i] + 1

    return main


@tilebridge.jit(out_idx=[-1])
def scale():
    rows, columns = T.dynamic("rows"), T.dynamic("columns")
    pitch, step = T.dynamic("pitch"), T.dynamic("step")

    @T.prim_func
    def main(
        X: T.StridedTensor((rows, columns), (pitch, step), "float32"),
        factor: T.float32,
        shift: T.int32,
        Y: T.Tensor((rows, columns), "float32"),
    ):
        with T.Kernel(rows, T.ceildiv(columns, 64), threads=32) as (row, block):
            for i in T.Parallel(64):
                Y[row, block * 64 + i] = X[row, block * 64 + i] * factor + shift

    return main


@tilebridge.jit
def eager_add(X, Y, block=64):
    n = T.const("n")
    X: T.Tensor((n,), "float32")
    Y: T.Tensor((n,), "float32")
    Out = T.empty((n,), "float32")
    with T.Kernel(T.ceildiv(n, block), threads=32) as b:
        for i in T.Parallel(block):
            Out[b * block + i] = X[b * block + i] + Y[b * block + i]
    return Out


@tilebridge.jit(out_idx=-1)
def late_copy(n):
    @T.prim_func
    def main(X: T.Tensor((n,), "float32"), Y: T.Tensor((n,), "float32")):
        with T.Kernel(1, threads=128):
            for i in T.Parallel(n):
                idle = T.alloc_var("float32", init=i)
                for _ in T.serial(3_000_000):
                    idle = idle * 0.5 + 1
                Y[i] = T.if_then_else(idle > 0, X[i], 0)

    return main
