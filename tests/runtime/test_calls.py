"""A call has the effect of one launch, on the caller's stream, from any thread."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from tests.runtime.kernels import add_one, scale


def test_threads_share_a_kernel(run):
    kernel = scale()
    inputs = [np.full((2, 16), value, np.float32) for value in range(16)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda value: run(kernel, inputs[value], 2.0, value), range(16)))
    assert [np.unique(result).tolist() for result in results] == [[3 * value] for value in range(16)]


def test_the_first_call_runs_once(run):
    x = np.zeros(100, np.float32)
    run(add_one(100), x, x)
    assert x.tolist() == [1] * 100


@pytest.mark.gpu
def test_a_launch_from_a_fresh_thread():
    kernel, x = add_one(96), torch.zeros(96, device="cuda")
    for _ in range(2):  # The first call loads the kernel, and the second is remembered.
        with ThreadPoolExecutor(1) as pool:
            pool.submit(kernel, x, x).result()
    assert x.tolist() == [2] * 96


@pytest.mark.gpu
@pytest.mark.parametrize("warm", [True, False])
def test_a_graph_replays_the_launch(warm):
    kernel, x = add_one(200 + warm), torch.zeros(200 + warm, device="cuda")
    if warm:
        kernel(x, x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        kernel(x, x)
    graph.replay()
    graph.replay()
    assert x.tolist() == [2 + warm] * len(x)


@pytest.mark.gpu
def test_a_launch_waits_for_the_callers_stream():
    kernel, x, y = add_one(64), torch.zeros(64, device="cuda"), torch.zeros(64, device="cuda")
    kernel(x, y)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        x.fill_(7)
        kernel(x, y)
        assert y.tolist() == [8] * 64
