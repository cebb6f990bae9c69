"""Blocks pass a message along a chain: each acquires its predecessor's flag, and releases its own."""

import numpy as np

import tilebridge
import tilebridge.language as T


@tilebridge.jit
def relay(stations, width, threads=64):
    @T.prim_func
    def pass_along(
        Arrivals: T.Tensor((1,), "int32"),
        Ready: T.Tensor((stations + 1,), "int32"),
        Messages: T.Tensor((stations + 1, width), "int32"),
    ):
        with T.Kernel(stations, threads=threads):
            leads = T.get_thread_binding() == 0
            place = T.alloc_shared((1,), "int32")
            if leads:
                # Blocks start in no given order. Taking places on arrival means that each waits for one that runs.
                place[0] = T.atomic_add(Arrivals[0], 1, return_prev=True)
                while T.atomic_load(Ready[place[0]], memory_order="acquire") == 0:
                    pass
            T.sync_threads()
            station = place[0]
            for i in T.Parallel(width):
                Messages[station + 1, i] = Messages[station, width - 1 - i] + station
            T.sync_threads()
            if leads:
                T.atomic_store(Ready[station + 1], 1, memory_order="release")

    return pass_along


def case(stations=9, width=100):
    """A kernel, its arguments, and what the last of them must hold afterwards."""
    ready, messages = np.zeros(stations + 1, np.int32), np.zeros((stations + 1, width), np.int32)
    ready[0], messages[0] = 1, np.arange(width)
    expected = messages.copy()
    for station in range(stations):
        expected[station + 1] = expected[station, ::-1] + station
    return relay(stations, width), [np.zeros(1, np.int32), ready, messages], expected


if __name__ == "__main__":
    kernel, arrays, expected = case()
    arguments = [tilebridge.to_device(array) for array in arrays]
    kernel(*arguments)
    np.testing.assert_array_equal(arguments[-1].numpy(), expected)
    print(kernel.explain())
    print("The result matches NumPy.")
