"""A few blocks take jobs of uneven length from a queue until it is empty. A job sums the start of a row."""

import numpy as np

import tilebridge
import tilebridge.language as T


@tilebridge.jit
def ragged_sums(jobs, width, workers=4, piece=256, threads=64):
    @T.prim_func
    def drain_queue(
        X: T.Tensor((jobs, width), "int32"),
        Lengths: T.Tensor((jobs,), "int32"),
        Taken: T.Tensor((1,), "int32"),
        Sums: T.Tensor((jobs,), "int32"),
    ):
        with T.Kernel(workers, threads=threads):
            leads = T.get_thread_binding() == 0
            ticket = T.alloc_shared((1,), "int32")
            partial = T.alloc_fragment((piece,), "int32")
            total = T.alloc_fragment((1,), "int32")
            while True:
                if leads:
                    ticket[0] = T.atomic_add(Taken[0], 1, return_prev=True)
                job = ticket[0]
                if job >= jobs:
                    break
                T.clear(partial)
                for step in T.serial(T.ceildiv(Lengths[job], piece)):
                    for i in T.Parallel(piece):
                        if step * piece + i < Lengths[job]:
                            partial[i] += X[job, step * piece + i]
                T.reduce_sum(partial, total)
                T.copy(total, Sums[job : job + 1])

    return drain_queue


def case(jobs=23, width=700):
    """A kernel, its arguments, and what the last of them must hold afterwards."""
    random = np.random.default_rng(0)
    x, lengths = random.integers(-99, 99, (jobs, width), np.int32), random.integers(0, width + 1, jobs, np.int32)
    expected = (x * (np.arange(width) < lengths[:, None])).sum(axis=1)
    return ragged_sums(jobs, width), [x, lengths, np.zeros(1, np.int32), np.zeros(jobs, np.int32)], expected


if __name__ == "__main__":
    kernel, arrays, expected = case()
    arguments = [tilebridge.to_device(array) for array in arrays]
    kernel(*arguments)
    np.testing.assert_array_equal(arguments[-1].numpy(), expected)
    print(kernel.explain())
    print("The result matches NumPy.")
