"""A histogram, written as one atomic for each key. The compiler gathers the counts in shared memory."""

import numpy as np

import tilebridge
import tilebridge.language as T


@tilebridge.jit
def histogram(length, bins, block=1024, threads=256):
    @T.prim_func
    def count_keys(Keys: T.Tensor((length,), "int32"), Counts: T.Tensor((bins,), "int32")):
        with T.Kernel(T.ceildiv(length, block), threads=threads) as b:
            for i in T.Parallel(block):
                if b * block + i < length:
                    T.atomic_add(Counts[Keys[b * block + i]], 1)

    return count_keys


def case(length=10_000, bins=256):
    """A kernel, its arguments, and what the last of them must hold afterwards."""
    keys = np.random.default_rng(0).integers(0, bins, length, np.int32)
    return histogram(length, bins), [keys, np.zeros(bins, np.int32)], np.bincount(keys, minlength=bins)


if __name__ == "__main__":
    kernel, arrays, expected = case()
    arguments = [tilebridge.to_device(array) for array in arrays]
    kernel(*arguments)
    np.testing.assert_array_equal(arguments[-1].numpy(), expected)
    print(kernel.explain())
    print("The result matches NumPy.")
