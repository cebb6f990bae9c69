"""A real Dask scheduler and workers, each a process of its own, on loopback."""

import itertools
import json
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from distributed import Client

import tilebridge
import tilebridge.language as T
from tilebridge.bench import results
from tilebridge.core.errors import TargetError
from tilebridge.runtime import cluster, destinations

LOOPBACK = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")
WITHOUT_CPU = "from tilebridge.plugins import registry; registry.targets('cpu'); registry.unregister('backend.cpu')"


@pytest.fixture
def lab(bench):
    """`lab(*preloads)` starts a worker for each piece of code, and gives the address and the workers."""

    def start(*preloads):
        file = bench.folder / "scheduler.json"
        bench.spawn(sys.executable, "-m", "dask", "scheduler", *LOOPBACK, "--port", "0", "--scheduler-file", str(file))
        address = json.loads(bench.until(lambda: file.exists() and file.read_text()))["address"]
        worker = (sys.executable, "-m", "dask", "worker", address, *LOOPBACK, "--no-nanny", "--nthreads", "2")
        workers = [bench.spawn(*worker, *(("--preload", code) if code else ())) for code in preloads]
        with Client(address, set_as_default=False) as client:
            client.wait_for_workers(len(workers), timeout=120)
        return address, workers

    return start


def test_the_suite_outlives_a_worker_killed_in_mid_run(bench, lab):
    address, workers = lab("", "")
    run = bench.start(
        *("--scheduler", address, "--workloads", bench.scenarios, "-k", "first|stuck-once|last"),
        *("--timeout", "200", "--output", "out.json"),
    )
    [(victim, _)] = bench.until(lambda: bench.processes("stuck-once"))
    next(each for each in workers if each.pid == victim).kill()
    text = run.communicate()[0]
    assert run.returncode == 0, text
    found = results.load(bench.folder / "out.json")
    assert sorted(each.name for each in found) == ["first", "last", "stuck-once"]
    assert all(each.machine["target"] == "cpu" and list(each.ratios) == ["PyTorch"] for each in found)
    assert {parent for parent, _ in bench.processes("stuck-once")} == {each.pid for each in workers}


@tilebridge.jit(target="cpu")
def fill(n, block):
    @T.prim_func
    def main(Y: T.Tensor((n,), "float32")):
        with T.Kernel(T.ceildiv(n, block), threads=32) as part:
            for i in T.Parallel(block):
                Y[part * block + i] = 7

    return main


def test_jobs_go_one_at_a_time_to_the_workers_that_have_the_target(lab):
    def stay():
        start = time.time()
        time.sleep(0.1)
        return os.getpid(), start, time.time()

    address, (_, able) = lab(WITHOUT_CPU, "")
    with pytest.raises(TargetError, match="no worker has the target hip:gfx1100"):
        cluster.ClusterExecutor(address, "hip:gfx1100")
    with cluster.ClusterExecutor(address, "cpu", patience=1) as executor:
        stays = sorted(future.result() for future in [executor.submit(stay) for _ in range(4)])
        assert {pid for pid, _, _ in stays} == {able.pid}
        assert all(one[2] <= next_one[1] for one, next_one in itertools.pairwise(stays))
        with pytest.raises(TimeoutError, match="the job's own"):
            executor.submit(exec, 'raise TimeoutError("the job\'s own")').result()

        tuned = tilebridge.autotune(configs=[{"block": 32}, {"block": 64}], executor=executor)(fill).tune(n=100)
        assert [bool(trial.latency) for trial in tuned.trials] == [True, True]
        tuned.kernel(values := np.zeros(100, np.float32))
        assert (values == 7).all()

        with pytest.raises(TargetError, match="no worker has the target cpu"):
            executor.submit(os._exit, 1).result()


def test_one_holder_at_a_time_has_a_device(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    device, inside = destinations.select("cpu", None)[1], threading.Lock()

    def hold(_):
        with cluster.exclusive(device):
            alone = inside.acquire(blocking=False)
            time.sleep(0.02)
            if alone:
                inside.release()
            return alone

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(hold, range(8)))


def test_a_bad_address_gets_a_message():
    with pytest.raises(TargetError, match="no Dask scheduler answers"):
        cluster.ClusterExecutor("carrier-pigeon://127.0.0.1:1", "cpu")
