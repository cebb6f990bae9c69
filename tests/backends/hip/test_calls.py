"""A call has the effect of one launch: on the caller's stream, in a captured graph, from any thread, and when tuned."""

import concurrent.futures
import contextlib
import ctypes
import gc
import threading

import numpy as np
import pytest

import tilebridge
import tilebridge.language as T
from tests.backends.hip import harness
from tests.runtime import test_autotune
from tests.runtime.kernels import add_one
from tilebridge.core.errors import TargetError
from tilebridge.runtime import arrays
from tilebridge.runtime.cache import cache

pytestmark = pytest.mark.parametrize("target", ["harness:hip:gfx942"], indirect=True)

SIDE_STREAM = 0x7F12_3456_7890


@pytest.fixture
def caller(target, monkeypatch):
    """Like PyTorch's, its `stream` is each thread's own."""
    state = threading.local()
    monkeypatch.setattr(arrays, "current_stream", lambda place: getattr(state, "stream", 0))
    return state


@contextlib.contextmanager
def captured(caller):
    """Gives a function that, afterwards, replays what was launched on a side stream."""
    library, stream, graph = harness.library(), ctypes.c_void_p(SIDE_STREAM), ctypes.c_void_p()
    library.standin_end_capture.restype = ctypes.c_void_p
    gc.collect()
    library.standin_begin_capture(stream)
    caller.stream = SIDE_STREAM
    try:
        yield lambda: library.standin_replay(graph)
    finally:
        caller.stream = 0
        graph.value = library.standin_end_capture(stream)


@T.prim_func
def add(X: T.Tensor((100,), "int64"), amount: T.int64):
    with T.Kernel(2, threads=64) as block:
        for i in T.Parallel(64):
            X[block * 64 + i] += amount


def zeros():
    return tilebridge.to_device(np.zeros(100, np.int64))


@pytest.mark.parametrize("warm", [False, True])
def test_a_graph_replays_the_launch_after_its_kernel_is_gone(caller, warm):
    kernel, x = tilebridge.compile(add_one.function(200 + warm)), tilebridge.to_device(np.zeros(200 + warm, np.float32))
    if warm:
        kernel(x, x)
    with captured(caller) as replay:
        kernel(x, x)
    assert (x.numpy() == warm).all()
    del kernel
    gc.collect()
    assert [replay(), replay()] == [0, 0] and (x.numpy() == 2 + warm).all()


def test_a_capture_takes_only_its_own_threads_launches(caller):
    kernel, x, y = tilebridge.compile(add), zeros(), zeros()
    with captured(caller) as replay, concurrent.futures.ThreadPoolExecutor(1) as pool:
        kernel(x, 1)
        pool.submit(kernel, y, 5).result()
        kernel(x, 1 << 40)
    kernel(x, 10)
    assert replay() == 0 and (x.numpy() == (1 << 40) + 11).all() and (y.numpy() == 5).all()


def test_a_call_that_a_capture_forbids_is_named(caller):
    x = zeros()
    with captured(caller), pytest.raises(TargetError, match="hipErrorStreamCaptureUnsupported"):
        x.numpy()


def test_fresh_threads_make_the_first_call_together(target):
    kernel, together = tilebridge.compile(add), threading.Barrier(4)

    def count(amount):
        x = zeros()
        together.wait(60)
        for _ in range(20):
            kernel(x, amount)
        return set(x.numpy().tolist())

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(count, range(1, 5))) == [{20}, {40}, {60}, {80}]


def test_the_first_call_of_a_tuned_sum_counts_once(run):
    test_autotune.test_the_first_call_of_a_tuned_sum_counts_once(run)


def test_a_code_object_is_loaded_once_on_a_device(target, monkeypatch):
    monkeypatch.setattr(cache, "enabled", False)
    modules, x = ctypes.c_int.in_dll(harness.library(), "standin_modules"), zeros()
    tilebridge.compile(add)(x, 1)
    before = modules.value
    for _ in range(3):
        tilebridge.compile(add)(x, 1)
    assert modules.value == before and (x.numpy() == 4).all()
