"""The launch path against the stand-in driver. `test_launch.py` runs each scenario in a process of its own."""

import struct
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from fake_driver import FakeDriver

import tilebridge
from tilebridge.core import ir
from tilebridge.core.errors import ArgumentError, ResourceError, TargetError
from tilebridge.core.ir.dtypes import bfloat16, float16, float32, int32
from tilebridge.plugins import hookimpl, register, registry
from tilebridge.profiler import do_bench
from tilebridge.runtime.arrays import DeviceArray


class FixedPlan:
    """Lowers the program below to a launch plan with every kind of argument, and an empty body."""

    @hookimpl
    def tilebridge_lower(self, program, guards):
        (matrix, scale, count), (rows,) = program.params, program.sizes
        flat = ir.Buffer.dense("flat", matrix.dtype, ir.Space.GLOBAL, [rows * 64])
        units = ir.Var("units", low=1, high=1024)
        descriptor = ir.Descriptor("map", flat, (ir.index(64), rows), (ir.index(128),), (64, 8), 128)
        kernel = ir.ThreadKernel(
            name="planned",
            arguments=(flat, scale, descriptor, count, rows, units),
            origins={flat: matrix, scale: scale, count: count, rows: rows, units: units},
            written=frozenset(),
            grid=(ir.minimum(ir.ceildiv(rows, 8), units), ir.cast(count, ir.INDEX)),
            units=units,
            blocks=(ir.Var.below("x", 1024), ir.Var.below("y", 65535)),
            threads=384,
            thread=ir.Var.below("thread", 384),
            wave=ir.Var.below("wave", 12),
            body=(),
            shared_bytes=150000,
        )
        return ir.Lowered(program, guards, (kernel,))


def planned(fake, target=None, dtype=bfloat16, scalar=float32):
    if "fixed" not in vars(fake):
        fake.fixed = register(FixedPlan())
    fake.argument_sizes = (8, scalar.bytes, 128, 4, 8, 8)
    matrix = ir.Buffer.dense("A", dtype, ir.Space.GLOBAL, [ir.Var("rows", low=0, high=1 << 40), 64])
    program = ir.Program("planned", (matrix, ir.Var("scale", scalar), ir.Var("count", int32)), ())
    return tilebridge.compile(program, target=target)


def matrix(rows, dtype=bfloat16, ordinal=0):
    return DeviceArray(registry.devices("cuda")[ordinal], dtype, (rows, 64), (64, 1))


def arguments_are_packed(library):
    fake = FakeDriver(library)
    kernel, a = planned(fake), matrix(20)
    kernel(a, 1.5, 7)
    (launch,) = fake.launches
    assert (launch.grid, launch.block, launch.shared, launch.stream) == ((3, 7, 1), (384, 1, 1), 150000, 0)
    assert launch.function.name in kernel.get_assembly()
    pack = struct.pack
    assert launch.arguments == [
        *(pack("Q", a.address), pack("f", 1.5), b"\1" * 128),
        *(pack("i", 7), pack("q", 20), pack("q", 132)),
    ]
    # cuda.h: BFLOAT16 is 9; no interleave, a 128-byte swizzle, 128-byte promotion and zero fill are 0, 3, 2 and 0.
    assert fake.maps == [(9, a.address, [64, 20], [128], [64, 8], [1, 1], 0, 3, 2, 0)]
    kernel(a, -0.0, 7), kernel(a, 0.0, 7), kernel(matrix(4000), 0.0, 1)
    assert [each.arguments[1] for each in fake.launches[1:3]] == [pack("f", -0.0), pack("f", 0.0)]
    assert (len(fake.maps), len(fake.modules), fake.launches[-1].grid) == (2, 1, (132, 1, 1))
    planned(fake, dtype=float16, scalar=float16)(matrix(8, float16), -2.5, 1)
    assert (fake.maps[-1][0], fake.launches[-1].arguments[1]) == (6, pack("e", -2.5))
    assert (fake.thread.contexts, fake.thread.capture_mode) == ([], 0)


def empty_and_oversized_grids(library):
    fake = FakeDriver(library)
    kernel = planned(fake)
    kernel(matrix(0), 1.0, 1), kernel(matrix(8), 1.0, 0), kernel(matrix(8), 1.0, -3)
    with pytest.raises(ResourceError, match="70000"):
        kernel(matrix(8), 1.0, 70000)
    assert not fake.launches


def threads_share_a_kernel(library):
    fake = FakeDriver(library)
    kernel, a = planned(fake), matrix(8)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda count: kernel(a, float(count), count), list(range(1, 100)) * 3))
    assert sorted(each.grid[1] for each in fake.launches) == sorted(list(range(1, 100)) * 3)
    assert all(each.arguments[1] == struct.pack("f", each.grid[1]) for each in fake.launches)


def each_device_gets_its_own_code(library):
    fake = FakeDriver(library, (90, 80, 86))
    kernel = planned(fake, "cuda")
    fake.thread.contexts.append(1)
    for ordinal, arch in enumerate(["sm_90a", "sm_80"]):
        kernel(matrix(8, ordinal=ordinal), 1.0, 1)
        assert fake.launches[-1].function.context == ordinal + 1
        assert f".target {arch}" in kernel.get_assembly()
    assert fake.thread.contexts == [1]
    with pytest.raises(TargetError, match="cannot run code for cuda:sm_90a"):
        planned(fake, "cuda:sm_90a")(matrix(8, ordinal=1), 1.0, 1)
    with pytest.raises(ResourceError, match="150000 bytes of shared memory"):
        planned(fake, "cuda:sm_80")(matrix(8, ordinal=2), 1.0, 1)


def older_code_runs_on_a_newer_device(library):
    fake = FakeDriver(library, (103,))
    kernel = planned(fake, "cuda:sm_80")
    assert ".target sm_80" in kernel.get_assembly()
    kernel(matrix(8), 1.0, 1)
    assert ".target sm_103" in kernel.get_assembly()
    assert len(fake.launches) == 1


def memory_is_copied_and_freed(library):
    fake = FakeDriver(library)
    host = np.arange(24, dtype=np.float16).reshape(4, 6).T
    array = tilebridge.to_device(host, "cuda")
    assert array.address in fake.memory
    np.testing.assert_array_equal(array.numpy(), host)
    del array
    assert not fake.memory
    with pytest.raises(ResourceError, match="OUT_OF_MEMORY"):
        matrix(1 << 24)
    with pytest.raises(ArgumentError, match="'A' is on the host, but cuda:sm_90a runs on CUDA device 0"):
        planned(fake, "cuda", float16)(np.zeros((8, 64), np.float16), 1.0, 1)


def events_time_the_launch_alone(library):
    fake = FakeDriver(library)
    kernel, a = planned(fake), matrix(8)
    assert do_bench(lambda: kernel(a, 1.0, 1), warmup=2, rep=10) == pytest.approx(2)
    assert not any(fake.events)


def a_fault_is_reported_once(library):
    fake = FakeDriver(library)
    kernel, a = planned(fake), matrix(8)
    fake.failure = 700
    with pytest.raises(TargetError, match="ILLEGAL_ADDRESS"):
        kernel(a, 1.0, 1)
    assert len(fake.launches) == 1


def unused_modules_are_unloaded(library):
    from tilebridge.backends.cuda import launch

    fake = FakeDriver(library)
    kernel, a = planned(fake, "cuda"), matrix(8)
    artifact, device = kernel.variant.artifact, registry.devices("cuda")[0]
    fake.argument_sizes = ()

    def once(number, stream=0):
        entry = launch.Entry("main", 32, 0, ())
        (launcher,) = launch.load(device, artifact.binary.image + bytes(number), [entry])
        (queue := launcher((1, 1, 1), []))(stream)
        return queue

    kernel(a, 1.0, 1)
    held = once(1, stream=7)
    fake.capturing.add(7)
    launch.current_stream = lambda _: 7
    once(2, stream=7)
    for number in range(3, 40):
        once(number)
    assert all(fake.modules)
    fake.capturing.clear()
    for number in range(40, 200):
        once(number, stream=7 * (number % 2))
    assert all(fake.modules[:3]) and sum(map(bool, fake.modules)) <= 3 + 17
    held(0), kernel(a, 1.0, 1)
    assert [each.function.module for each in fake.launches[-2:]] == [2, 1]
    assert fake.launches[1].stream == 7


def no_device(library):
    fake = FakeDriver(library, ())
    with pytest.raises(TargetError, match=r"(?s)no cuda device.*cuda:sm_90a"):
        planned(fake, "cuda")
    assert planned(fake, "cuda:sm_90a").get_assembly()


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2])
