"""Launches on `cpu`: cores, threads, processes, arguments and the cache."""

import dataclasses
import multiprocessing
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import tilebridge
import tilebridge.language as T
from tilebridge.backends.cpu import toolchain


@pytest.fixture(autouse=True)
def four_cores(monkeypatch):
    monkeypatch.setenv("TILEBRIDGE_NUM_THREADS", "4")


def doubler():
    m, n, pitch, step = T.dynamic("m, n, pitch, step")

    @T.prim_func
    def main(X: T.StridedTensor((m, n), (pitch, step), "float32"), Y: T.Tensor((m, n), "float32")):
        with T.Kernel(m) as row:
            for j in T.Parallel(n):
                Y[row, j] = X[row, j] * 2

    return tilebridge.compile(main, target="cpu")


class Foreign:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy, Foreign])
def test_strided_arguments_are_used_in_place(wrap):
    x, y = np.arange(6000, dtype=np.float32).reshape(60, 100)[1::2, 3::3].T, np.zeros((33, 30), np.float32)
    doubler()(wrap(x), wrap(y))
    np.testing.assert_array_equal(y, x * 2)


def test_a_read_only_output_is_refused():
    y = np.zeros((2, 2), np.float32)
    y.flags.writeable = False
    with pytest.raises(tilebridge.TileError, match=r"'Y'.*read-only"):
        doubler()(np.ones((2, 2), np.float32), y)


@pytest.mark.parametrize("dtype", ["uint8", "int32", "int64", "float32", "float64"])
def test_no_update_is_lost_between_cores(dtype):
    @T.prim_func
    def main(Cells: T.Tensor((2,), dtype), Seen: T.Tensor((4000, 100), dtype)):
        with T.Kernel(4000, threads=1) as b:
            for i in T.serial(100):
                Seen[b, i] = T.atomic_add(Cells[1], 1, memory_order="acq_rel", return_prev=True)

    cells, seen = np.zeros(2, dtype), np.zeros((4000, 100), dtype)
    tilebridge.compile(main, target="cpu")(cells, seen)
    np.testing.assert_array_equal(cells, np.array([0, 400_000]).astype(dtype))
    np.testing.assert_array_equal(np.sort(seen, axis=None), np.sort(np.arange(400_000).astype(dtype)))


def meeting():
    """Each block says that it has come, and looks a bounded number of times for `wanted` to have."""

    @T.prim_func
    def main(Count: T.Tensor((1,), "int32"), Met: T.Tensor((2,), "int32"), wanted: T.int32):
        with T.Kernel(2, threads=1) as b:
            T.atomic_add(Count[0], 1, memory_order="seq_cst")
            for _ in T.serial(1 << 35):
                if T.atomic_load(Count[0]) >= wanted:
                    Met[b] = 1
                    break

    return tilebridge.compile(main, target="cpu"), np.zeros(1, np.int32), np.zeros(2, np.int32)


def test_blocks_run_at_once_and_python_runs_meanwhile():
    kernel, count, met = meeting()
    launch = threading.Thread(target=kernel, args=(count, met, 3))
    launch.start()
    while count[0] < 2 and launch.is_alive():
        launch.join(0.001)
    count[0] = 3
    launch.join()
    assert met.tolist() == [1, 1]


def test_threads_share_a_kernel():
    kernel = doubler()

    def work(value):
        y = np.zeros((300, 500), np.float32)
        for _ in range(20):
            kernel(np.full_like(y, value), y)
        return np.unique(y).tolist()

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(work, range(12))) == [[2 * value] for value in range(12)]


def _meet_in_a_child():
    kernel, count, met = meeting()
    kernel(count, met, 2)
    sys.exit(0 if met.all() else 1)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_worker_gets_helpers_of_its_own():
    kernel, count, met = meeting()
    kernel(count, met, 2)
    child = multiprocessing.get_context("fork").Process(target=_meet_in_a_child)
    child.start()
    child.join()
    assert child.exitcode == 0


def test_the_cache_tells_processors_apart(monkeypatch, tmp_path):
    monkeypatch.setenv("TILEBRIDGE_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TILEBRIDGE_NUM_THREADS", "1")
    compiled, assemble, host = [], toolchain.assemble, toolchain.host()
    monkeypatch.setattr(toolchain, "assemble", lambda *given: compiled.append(given[1]) or assemble(*given))
    lesser = dataclasses.replace(host, features=tuple(name for name in host.features if name != host.features[1]))

    @T.prim_func
    def main(Y: T.Tensor((9,), "int32")):
        with T.Kernel(1):
            T.fill(Y, 1931)

    for machine in (host, host, lesser, lesser):
        monkeypatch.setattr(toolchain, "host", lambda machine=machine: machine)
        assert (tilebridge.compile(main, out_idx=0, target="cpu")() == 1931).all()
    assert compiled == [host, lesser]


SCRIPT = """
import sys, warnings
{before}
from examples.elementwise import case
kernel, inputs, expected, _ = case()
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    assert (kernel(*inputs) == expected).all() and (kernel(*inputs) == expected).all()
print(kernel.variant.destination.name, [("tilebridge[cpu]" in str(each.message)) for each in caught])
print([name for name in ("tvm", "tvm_ffi", "torch") if sys.modules.get(name)])
"""


@pytest.mark.parametrize(
    ("before", "expected"), [("", "cpu []"), ("sys.modules['tvm'] = None", "sim:cuda:sm_90a [True]")]
)
def test_host_arrays_run_with_and_without_the_extra(request, before, expected):
    command = [sys.executable, "-c", SCRIPT.format(before=before)]
    result = subprocess.run(command, capture_output=True, text=True, cwd=request.config.rootpath)
    assert result.stdout.splitlines() == [expected, "[]"], result.stderr
