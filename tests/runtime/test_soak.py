"""Many launches and many compiles leave nothing behind."""

import dataclasses
import gc
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import tilebridge
from tests.runtime.kernels import add_one, late_copy, scale
from tilebridge.plugins import drivers
from tilebridge.runtime.cache import cache


def host_blocks():
    gc.collect()
    return sys.getallocatedblocks()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_hundred_thousand_launches(device):
    kernel, x = scale.with_target(device)(), torch.ones(2, 8, device=device)

    def launch(count):
        for shift in range(count):
            result = kernel(x, 2.0, shift % 3000)
        return result

    launch(4000)
    before, held = host_blocks(), torch.cuda.memory_allocated()
    assert launch(100_000 if device == "cuda" else 20_000)[0, 0] == (1001 if device == "cuda" else 2001)
    # A site keeps between 512 and 1024 packed launches, of some thirty objects each.
    assert host_blocks() - before < 20_000 and torch.cuda.memory_allocated() == held


def test_a_dropped_kernel_is_freed():
    def once(size):
        kernel = tilebridge.compile(add_one.function(size), target="sim:cuda:sm_80")
        kernel(np.zeros(size, np.float32), np.zeros(size, np.float32))
        return weakref.ref(kernel), weakref.ref(kernel.program)

    references = [reference for size in range(1, 20) for reference in once(size)]
    gc.collect()
    assert not any(reference() for reference in references)


@pytest.mark.gpu
def test_eight_threads_launch_one_kernel():
    kernel = add_one.with_target("cuda")()

    def work(size):
        with torch.cuda.stream(torch.cuda.Stream()):
            x = torch.full((size,), float(size), device="cuda")
            for _ in range(2000):
                kernel(x, x)
            return x.unique().tolist()

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(100, 108))) == [[size + 2000] for size in range(100, 108)]


@pytest.mark.gpu
def test_unloading_spares_running_kernels_and_graphs(monkeypatch):
    monkeypatch.setattr(cache, "enabled", False)
    monkeypatch.setattr(drivers, "_UNLOADED_TOGETHER", 1)
    x, side, graph = torch.ones(128, device="cuda"), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    spare = [(tilebridge.compile(add_one.function(size), target="cuda"), x[:size].clone()) for size in range(1, 5)]

    def load_another():
        gc.collect()
        kernel, values = spare.pop()
        with torch.cuda.stream(side):
            kernel(values, values)
        return sum(map(len, drivers._loaded.values()))

    slow = tilebridge.compile(late_copy.function(128), out_idx=-1, target="cuda")
    torch.cuda.synchronize()
    loaded = load_another()
    with torch.cuda.stream(torch.cuda.Stream()):
        copies = [slow(x) for _ in range(30)]
    del slow
    assert load_another() <= loaded
    torch.cuda.synchronize()
    assert all((each == 1).all() for each in copies)
    captured = tilebridge.compile(add_one.function(128), target="cuda")
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        captured(x, x)
        (other := threading.Thread(target=load_another)).start()
        other.join()
    del captured
    load_another()
    graph.replay(), graph.replay()
    assert (x == 3).all()


@pytest.mark.gpu
def test_a_thousand_binaries_leave_few_modules(monkeypatch):
    monkeypatch.setattr(cache, "enabled", False)
    x = torch.zeros(100, device="cuda")
    artifact, before = add_one.with_target("cuda")(100).variant.artifact, sum(map(len, drivers._loaded.values()))
    for padding in range(1000):
        kernel = tilebridge.JITKernel(add_one.trace(100), "cuda", add_one.options)
        binary = dataclasses.replace(artifact.binary, image=artifact.binary.image + bytes(padding))
        kernel.variant_for(x, x).adopt(dataclasses.replace(artifact, binary=binary))
        kernel(x, x)
        if padding % 100 == 0:
            gc.collect()
    assert (x == 1000).all() and sum(map(len, drivers._loaded.values())) < before + 200
