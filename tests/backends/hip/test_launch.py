"""The launcher and the runtime's calls, through the real hip-python."""

import concurrent.futures
import ctypes
import gc
import subprocess
import sys

import numpy as np
import pytest

import tilebridge
import tilebridge.language as T
from tests.backends.hip import harness
from tilebridge.backends.hip import driver
from tilebridge.core.errors import ResourceError, TargetError
from tilebridge.plugins import registry
from tilebridge.runtime import arrays


@pytest.fixture
def gfx942(stand_in, monkeypatch):
    """The second of five devices, so it is not the current one."""
    monkeypatch.setenv("TILEBRIDGE_TARGET", "hip:gfx942")
    return stand_in


@tilebridge.jit
def increment():
    length = T.dynamic("length")

    @T.prim_func
    def main(X: T.Tensor((length,), "int32")):
        with T.Kernel(T.ceildiv(length, 64), threads=64) as block:
            for i in T.Parallel(64):
                X[block * 64 + i] += 1

    return main


def test_arguments_lie_where_the_code_object_says(gfx942):
    @T.prim_func
    def main(
        a: T.int8,
        b: T.float64,
        Out: T.Tensor((8,), "float64"),
        c: T.float16,
        d: T.uint64,
        e: T.bool,
        f: T.bfloat16,
        g: T.float32,
        h: T.int16,
    ):
        with T.Kernel(1, threads=1):
            for place, value in list(enumerate((a, b, c, d, e, f, g, h))):
                Out[place] = value

    values, out = [-3, 1e100, 0.5, 2**63, True, -2.0, 1.25, -300], np.zeros(8)
    harness.run(tilebridge.compile(main), *values[:2], out, *values[2:])
    assert out.tolist() == values


def test_each_device_gets_its_own_code_from_any_thread(stand_in):
    devices = registry.devices("hip")
    assert [(d.target.arch, d.place, d.units, d.driver) for d in devices[:1]] == [("gfx90a", (10, 0), 4, "HIP 7.2")]
    kernel = increment()

    def count(device):
        x = tilebridge.to_device(np.arange(100, dtype=np.int32), device.target.name)
        for _ in range(3):
            kernel(x)
        return x.numpy().tolist(), driver.call("hipGetDevice")

    with concurrent.futures.ThreadPoolExecutor(len(devices)) as pool:
        assert list(pool.map(count, devices)) == [(list(range(3, 103)), 0)] * len(devices)


class Foreign:
    """Another library's array on a ROCm device."""

    def __init__(self, array, ordinal):
        self.array, self.ordinal = array, ordinal

    def __dlpack_device__(self):
        return 10, self.ordinal

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


def test_a_dlpack_array_decides_the_device_and_runs_on_the_callers_stream(stand_in, monkeypatch):
    monkeypatch.setattr(arrays, "current_stream", lambda place: 0x1230)
    x = np.zeros(70, np.int32)
    increment()(Foreign(x, 3))
    assert (x == 1).all() and ctypes.c_void_p.in_dll(stand_in, "standin_last_stream").value == 0x1230


def test_memory_is_freed_and_its_lack_is_named(gfx942):
    gc.collect()
    before, x = gfx942.standin_allocations(), tilebridge.to_device(np.zeros(5, np.int32))
    assert gfx942.standin_allocations() == before + 1
    with pytest.raises(ResourceError, match="hipErrorOutOfMemory"):
        arrays.memory_of(x.device).allocate(1 << 40)
    del x
    assert gfx942.standin_allocations() == before


def test_events_time_a_launch(gfx942):
    x, kernel = tilebridge.to_device(np.zeros(64, np.int32)), increment()
    timer = registry.hook.tilebridge_timer(device=x.device)
    timer.flush_cache(0)
    start = timer.mark(0)
    kernel(x)
    assert timer.seconds(start, timer.mark(0)) > 0 and (x.numpy() == 1).all()


def test_a_grid_of_too_many_threads_is_refused(gfx942):
    @T.prim_func
    def main(X: T.Tensor((1,), "int32")):
        with T.Kernel(1 << 24, threads=256):
            X[0] = 1

    with pytest.raises(ResourceError, match="4294967295 threads"):
        harness.run(tilebridge.compile(main), np.zeros(1, np.int32))


def test_a_failed_assertion_prints_and_stops_the_kernel(gfx942, capfd):
    @T.prim_func
    def main(X: T.Tensor((1,), "int32")):
        with T.Kernel(1, threads=1):
            T.device_assert(X[0] > 0, "100% hidden #1")

    with pytest.raises(TargetError, match="hipErrorLaunchFailure"):
        harness.run(tilebridge.compile(main), np.zeros(1, np.int32))
    assert "100% hidden #1" in capfd.readouterr().out


@pytest.mark.parametrize(
    ("present", "message"),
    [((), "there is no hip device"), (("gfx906",), "Stand-in 0 is a gfx906, which has no target")],
)
def test_a_machine_with_no_usable_device(present, message):
    with harness.installed(present), pytest.raises(TargetError, match=message):
        tilebridge.to_device(np.zeros(1), "hip")


def test_a_machine_with_no_rocm():
    harness.library()  # Skips where there is one.
    script = "import numpy, tilebridge; tilebridge.to_device(numpy.zeros(1), 'hip')"
    errors = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert "TargetError: ROCm's library libamdhip64.so was not found" in errors


def test_offsets_beyond_two_gibibytes(stand_in):
    @T.prim_func
    def main(X: T.Tensor((3, 1 << 30), "int8"), Out: T.Tensor((3, 64), "int8")):
        with T.Kernel(3, threads=64) as row:
            for i in T.Parallel(64):
                Out[row, i] = X[row, i]

    x = np.zeros((3, 1 << 30), np.int8)  # The host maps only the pages that are touched.
    x[2, 5] = 7
    for ordinal in range(len(registry.devices("hip"))):
        out = np.zeros((3, 64), np.int8)
        tilebridge.compile(main)(Foreign(x, ordinal), Foreign(out, ordinal))
        assert out[2, 5] == out.sum() == 7
