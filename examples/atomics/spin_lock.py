"""A lock made of compare-and-swap. While it holds it, a block adds its row to a total with plain accesses."""

import numpy as np

import tilebridge
import tilebridge.language as T


@tilebridge.jit
def locked_sum(rows, width, threads=128):
    @T.prim_func
    def add_under_lock(
        X: T.Tensor((rows, width), "int32"), Lock: T.Tensor((1,), "int32"), Total: T.Tensor((width,), "int32")
    ):
        with T.Kernel(rows, threads=threads) as row:
            # One thread takes the lock for its block. The barriers extend its acquire and release to the others.
            leads = T.get_thread_binding() == 0
            if leads:
                while T.atomic_cas(Lock[0], 0, 1, memory_order="acquire") != 0:
                    pass
            T.sync_threads()
            for i in T.Parallel(width):
                Total[i] += X[row, i]
            T.sync_threads()
            if leads:
                T.atomic_store(Lock[0], 0, memory_order="release")

    return add_under_lock


def case(rows=12, width=200):
    """A kernel, its arguments, and what the last of them must hold afterwards."""
    x = np.random.default_rng(0).integers(-99, 99, (rows, width), np.int32)
    return locked_sum(rows, width), [x, np.zeros(1, np.int32), np.zeros(width, np.int32)], x.sum(axis=0)


if __name__ == "__main__":
    kernel, arrays, expected = case()
    arguments = [tilebridge.to_device(array) for array in arrays]
    kernel(*arguments)
    np.testing.assert_array_equal(arguments[-1].numpy(), expected)
    print(kernel.explain())
    print("The result matches NumPy.")
