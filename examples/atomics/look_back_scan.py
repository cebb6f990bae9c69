"""A prefix sum in one pass. Each block publishes its total at once, then looks back for the sum of all before it."""

import numpy as np

import tilebridge
import tilebridge.language as T

NOTHING, OWN_TOTAL, RUNNING_TOTAL = 0, 1, 2
"""What a block has published so far. Each total has its own column, so neither is ever overwritten."""


@tilebridge.jit
def prefix_sum(length, block=512, threads=128):
    blocks = T.ceildiv(length, block)

    @T.prim_func
    def scan_with_look_back(
        X: T.Tensor((length,), "int32"),
        Arrivals: T.Tensor((1,), "int32"),
        State: T.Tensor((blocks,), "int32"),
        Totals: T.Tensor((blocks, 3), "int32"),
        Out: T.Tensor((length,), "int32"),
    ):
        with T.Kernel(blocks, threads=threads):
            leads = T.get_thread_binding() == 0
            place, before = T.alloc_shared((1,), "int32"), T.alloc_shared((1,), "int32")
            sums = T.alloc_shared((block,), "int32")
            if leads:
                # Blocks start in no given order. Taking places on arrival means that each waits for ones that run.
                place[0] = T.atomic_add(Arrivals[0], 1, return_prev=True)
            own = place[0]
            T.copy(X[own * block], sums)
            T.cumsum(sums)
            if leads:
                Totals[own, OWN_TOTAL] = sums[block - 1]
                T.atomic_store(State[own], OWN_TOTAL, memory_order="release")
                other, found = T.alloc_var("int32", own - 1), T.alloc_var("int32", 0)
                while other >= 0:
                    state = T.atomic_load(State[other], memory_order="acquire")
                    if state != NOTHING:
                        found += Totals[other, state]
                        other = -1 if state == RUNNING_TOTAL else other - 1
                Totals[own, RUNNING_TOTAL] = found + sums[block - 1]
                T.atomic_store(State[own], RUNNING_TOTAL, memory_order="release")
                before[0] = found
            for i in T.Parallel(block):
                Out[own * block + i] = before[0] + sums[i]

    return scan_with_look_back


def case(length=5000, block=512):
    """A kernel, its arguments, and what the last of them must hold afterwards."""
    x, blocks = np.random.default_rng(0).integers(-99, 99, length, np.int32), -(-length // block)
    zeros = [np.zeros(shape, np.int32) for shape in (1, blocks, (blocks, 3), length)]
    return prefix_sum(length, block), [x, *zeros], np.cumsum(x)


if __name__ == "__main__":
    kernel, arrays, expected = case()
    arguments = [tilebridge.to_device(array) for array in arrays]
    kernel(*arguments)
    np.testing.assert_array_equal(arguments[-1].numpy(), expected)
    print(kernel.explain())
    print("The result matches NumPy.")
