"""Plain tile source, with one atomic for each element. TileLang runs this same file with its imports swapped."""

import tilebridge
import tilebridge.language as T


@tilebridge.jit
def histogram(n, bins, order=None, block=1024):
    @T.prim_func
    def main(Keys: T.Tensor((n,), "int32"), Counts: T.Tensor((bins,), "int32")):
        with T.Kernel(T.ceildiv(n, block), threads=256) as part:
            for i in T.Parallel(block):
                at = part * block + i
                if at < n:
                    T.atomic_add(Counts[Keys[at]], 1, memory_order=order)

    return main


@tilebridge.jit
def dispatch(n, experts, order=None, block=1024):
    @T.prim_func
    def main(Choice: T.Tensor((n,), "int32"), Seat: T.Tensor((n,), "int32"), Taken: T.Tensor((experts,), "int32")):
        with T.Kernel(T.ceildiv(n, block), threads=256) as part:
            for i in T.Parallel(block):
                at = part * block + i
                if at < n:
                    Seat[at] = T.atomic_add(Taken[Choice[at]], 1, memory_order=order, return_prev=True)

    return main


@tilebridge.jit
def scatter(n, height, width, dtype, maximum, block=16):
    @T.prim_func
    def main(Rows: T.Tensor((n, width), dtype), Keys: T.Tensor((n,), "int32"), Table: T.Tensor((height, width), dtype)):
        with T.Kernel(T.ceildiv(n, block), threads=128) as part:
            for i, j in T.Parallel(block, width):
                at = part * block + i
                if at < n:
                    if maximum:
                        T.atomic_max(Table[Keys[at], j], Rows[at, j])
                    else:
                        T.atomic_add(Table[Keys[at], j], Rows[at, j])

    return main
