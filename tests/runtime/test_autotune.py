"""The tuner picks the fastest right candidate, leaves its inputs alone, and remembers."""

import contextlib
import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest

import tilebridge
import tilebridge.language as T
from tests.runtime.kernels import scale
from tilebridge.autotuner import AutoTuner, TuningError, TuningWarning, set_autotune_inputs
from tilebridge.runtime import trials
from tilebridge.runtime.artifacts import Artifact

QUICK = {"warmup": 0, "rep": 0}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEBRIDGE_CACHE_DIR", str(tmp_path))


@pytest.fixture
def timed(monkeypatch):
    """A clock on which a candidate takes as many milliseconds as it has threads. Lists those of each timed run."""
    runs = []

    def measure(function, device, count, reset):
        threads = function.func.program.kernels[0].threads if hasattr(function.func, "program") else 1
        for _ in range(min(count, 2)):
            reset()
            function()
        runs.extend([threads] * count)
        return [threads / 1e3] * count

    monkeypatch.setattr(trials, "measure", measure)
    return runs


def shifted(n, threads=32, shift=1, tile=1):
    @T.prim_func
    def main(X: T.Tensor((n,), "float32"), Y: T.Tensor((n,), "float32")):
        with T.Kernel(1, threads=threads):
            staged = T.alloc_shared((tile * n,), "float32")
            T.copy(X, staged[:n])
            for i in T.Parallel(n):
                Y[i] = staged[i] + shift

    return main


factory = tilebridge.jit(out_idx=-1)(shifted)


@tilebridge.jit
def total(X, Total, threads):
    n = T.const("n")
    X: T.Tensor((n,), "int32")
    Total: T.Tensor((1,), "int32")
    with T.Kernel(1, threads=threads):
        for i in T.Parallel(n):
            T.atomic_add(Total[0], X[i])


def test_the_first_call_of_a_tuned_sum_counts_once(run):
    tuned = tilebridge.autotune(configs={"threads": [32, 64, 128]}, warmup=1, rep=1)(total)
    result = np.zeros(1, np.int32)
    for calls in (1, 2):
        run(tuned, np.ones(120, np.int32), result)
        assert result[0] == 120 * calls


def test_the_fastest_that_fits_and_is_right_wins(run, timed):
    configs = [{"threads": 128}, {"threads": 32, "shift": 2}, {"threads": 32, "tile": 1 << 20}, {"threads": 64}]
    result = tilebridge.autotune(configs=configs, ref_prog=lambda x: x + 1, **QUICK)(factory).tune(8)
    assert (result.config, result.latency, result.ref_latency) == ({"threads": 64}, 64, 1)
    assert "wrong" in str(result.trials[1].error) and "shared memory" in str(result.trials[2].error)
    assert run(result.kernel, np.zeros(8, np.float32)).tolist() == [1] * 8


def test_without_a_reference_the_majority_is_right(target, timed):
    configs = [{"threads": 32, "shift": 2}, {"threads": 128}, {"threads": 64}]
    with pytest.warns(TuningWarning, match="minority"):
        assert tilebridge.autotune(configs=configs, **QUICK)(factory)(8).config == {"threads": 64}


def test_slow_candidates_get_few_runs(target, timed):
    tilebridge.autotune(configs={"threads": [32, 256]}, warmup=0, rep=1000)(factory)(8)
    assert timed.count(256) == 3 and timed.count(32) > 30


def test_a_call_that_gives_every_parameter_is_not_tuned(run, timed):
    tuned = tilebridge.autotune(configs={"threads": [32, 64], "shift": [1]})(factory)
    assert run(tuned(8, 128, shift=5), np.zeros(8, np.float32)).tolist() == [5] * 8
    assert not timed
    assert tuned(8, shift=5).config == {"threads": 32}


def test_the_winner_is_stored_until_the_program_changes(target, timed):
    def tune(shift):
        @tilebridge.autotune(configs=lambda n: [{"threads": 64}, {"threads": 32}], **QUICK)
        @tilebridge.jit(out_idx=-1)
        def kernel(n, threads):
            return shifted(n, threads, shift)

        timed.clear()
        return kernel(8).config, bool(timed)

    assert [tune(1), tune(1), tune(2)] == [({"threads": 32}, searched) for searched in (True, False, True)]


def test_no_working_candidate_is_an_error_with_reasons(target):
    with pytest.raises(TuningError, match=r"(?s)none of the 2.*4096 threads"):
        tilebridge.autotune(configs={"threads": [2048, 4096]})(factory)(8)


def test_an_interrupt_leaves_the_inputs_and_the_tuner_whole(monkeypatch):
    monkeypatch.setenv("TILEBRIDGE_TARGET", "sim:cuda:sm_80")
    tuned = tilebridge.autotune(configs={"threads": [32, 64]}, **QUICK)(total)
    ones, result = np.ones(120, np.int32), np.full(1, 5, np.int32)

    def interrupted(function, *_):
        function()
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(trials, "measure", interrupted)
        tuned(ones, result)
    assert result[0] == 5
    tuned(ones, result)
    assert result[0] == 125


def test_the_builder_tunes_on_given_inputs(monkeypatch, timed):
    monkeypatch.setenv("TILEBRIDGE_TARGET", "sim:cuda:sm_80")
    x, seen = np.arange(8, dtype=np.float32), []
    tuner = AutoTuner.from_kernel(lambda threads: shifted(8, threads), [{"threads": 64}, {"threads": 32}])
    with set_autotune_inputs(x):
        tuner.set_compile_args(out_idx=[-1]).set_profile_args(ref_prog=lambda x: seen.append(x) or x + 1)
    result = tuner.run(warmup=0, rep=0)
    assert result.config == {"threads": 32} and seen[0] is x
    assert result.kernel(x).tolist() == (x + 1).tolist()


def test_a_job_compiles_the_same_in_another_process():
    kernel = scale.with_target("cuda:sm_90a")()
    job = kernel.variant.job()
    assert pickle.loads(pickle.dumps(job)).parcel.program is not kernel.program
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        artifact = Artifact.decode(pool.submit(job).result())
    assert (artifact.source, artifact.kernels) == (kernel.get_kernel_source(), kernel.variant.artifact.kernels)


def test_workers_with_devices_check_and_time_whole_candidates(target, timed):
    class Farm(ThreadPoolExecutor):
        exclusive = contextlib.nullcontext

        def submit(self, job):
            return super().submit(pickle.loads(pickle.dumps(job)))

    configs = [{"threads": 32, "shift": 2}, {"threads": 128}, {"threads": 4096}, {"threads": 64}]
    with Farm(1) as farm, pytest.warns(TuningWarning, match="minority"):
        assert tilebridge.autotune(configs=configs, executor=farm, **QUICK)(factory)(8).config == {"threads": 64}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_candidate_that_hangs_is_left_out(device):
    def spinning(step):
        @T.prim_func
        def main(Count: T.Tensor((2,), "int32")):
            with T.Kernel(1, threads=1):
                while Count[0] < 4:
                    Count[0] += step
                    T.atomic_add(Count[1], 1)

        return main

    count = tilebridge.to_device(np.zeros(2, np.int32), device)
    tuned = tilebridge.autotune(configs={"step": [0, 2]}, timeout=1, **QUICK)(tilebridge.jit(target=device)(spinning))
    with set_autotune_inputs(count):
        result = tuned.tune()
    assert result.config == {"step": 2} and "did not finish in 1 s" in str(result.trials[0].error)
    result.kernel(count)
    assert count.numpy().tolist() == [4, 2]


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_a_candidate_that_leaves_a_tail_unwritten_is_wrong(target, timed, dtype):
    @tilebridge.autotune(configs={"threads": [64, 32]}, ref_prog=lambda x: x + 3, **QUICK)
    @tilebridge.jit(out_idx=-1)
    def kernel(threads):
        @T.prim_func
        def main(X: T.Tensor((256,), dtype), Y: T.Tensor((256,), dtype)):
            with T.Kernel(1, threads=threads):
                for i in T.Parallel(256 if threads == 64 else 255):
                    Y[i] = X[i] + 3

        return main

    result = kernel.tune()
    assert result.config == {"threads": 64} and "unwritten" in str(result.trials[1].error)
