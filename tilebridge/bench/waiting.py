"""Times what users wait for: a cold compilation, a load from the cache, an import, and autotuning.

Each sample is a fresh process, which `fresh` runs. Its caches start empty, the device compiler's own included.
"""

from __future__ import annotations

import os
import pickle
import statistics
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from tilebridge.bench import fresh, languages, triton_source
from tilebridge.bench.contenders import OURS, TILELANG, TRITON
from tilebridge.bench.results import Timing
from tilebridge.bench.settings import Settings
from tilebridge.bench.sites import Site
from tilebridge.bench.stage import sketch_tensors
from tilebridge.bench.workload import Config, Workload
from tilebridge.runtime.worker import command, explain

CLOCKS = ("compile", "load", "import", "autotune")
_SAMPLES = 3
_IMPORTS = {OURS: "tilebridge.language", TRITON: "triton.language", TILELANG: "tilelang.language", "NumPy": "numpy"}
_CACHES = ("TILEBRIDGE_CACHE_DIR", "TILELANG_CACHE_DIR", "TRITON_CACHE_DIR")


def measure(
    workload: Workload, compilers: Mapping[str, Sequence[Config]], site: Site, settings: Settings
) -> list[Timing]:
    if workload.clock == "import":
        names = [*compilers, "NumPy"] if OURS in compilers else compilers
        compilers = {name: ({},) for name in names if name in _IMPORTS}
    # A compilation takes one core, so several may share a large machine. Tuning takes all of it.
    tuning = workload.clock == "autotune"
    with ThreadPoolExecutor(1 if tuning else max((os.cpu_count() or 1) // (1 if settings.quick else 3), 1)) as pool:
        samples = {}
        for name, configs in compilers.items():
            count = 1 if settings.quick or tuning or name == TILELANG else _SAMPLES
            task = _task(workload, name, configs, site, settings)
            samples[name] = [pool.submit(_sample, task, settings.timeout) for _ in range(count)]
    shown = {name: {"configurations": len(configs)} if tuning else configs[0] for name, configs in compilers.items()}
    return [_timing(Timing(name, dict(shown[name])), futures) for name, futures in samples.items()]


def _task(
    workload: Workload, contender: str, configs: Sequence[Config], site: Site, settings: Settings
) -> fresh.Task | Exception:
    task = fresh.Task(workload.clock, contender, site.destination.target.name)
    try:
        if workload.clock == "autotune":
            return task._replace(source=(workload.name, settings))
        if workload.clock == "import":
            return task
        if contender in (OURS, TILELANG):
            return task._replace(source=(languages.locate(workload.kernel), {**workload.sizes, **configs[0]}))
        calls = triton_source.record(workload, sketch_tensors(workload, site), configs[0])
        return task._replace(source=[_portable(call) for call in calls])
    except Exception as error:
        return error


def _portable(call: triton_source.Call) -> triton_source.Call:
    kernel = languages.locate(triton_source.jit_function(call.kernel).fn)
    return call.convert(triton_source.stand_in)._replace(kernel=kernel, grid=(1,) if callable(call.grid) else call.grid)


def _timing(timing: Timing, futures: Sequence[Future[tuple[float, float]]]) -> Timing:
    try:
        samples = [future.result() for future in futures]
    except Exception as error:
        timing.error = explain(error)
        return timing
    timing.seconds = [seconds for seconds, _ in samples]
    if importing := statistics.median(importing for _, importing in samples):
        timing.remark = f"imports took {importing:.2f} s more"
    return timing


def _sample(task: fresh.Task | Exception, timeout: float) -> tuple[float, float]:
    if isinstance(task, Exception):
        raise task
    with tempfile.TemporaryDirectory() as cache:
        if task.clock == "load":
            _run(task, cache, timeout)
        return _run(task, cache, timeout)


def _run(task: fresh.Task, cache: str, timeout: float) -> tuple[float, float]:
    """The seconds of the task, and of the imports before it."""
    code = "import time; start = time.perf_counter()\n"
    if task.clock == "import":
        code += f"import {_IMPORTS[task.contender]}; print('\\n', time.perf_counter() - start, 0)"
    else:
        code += f"from {fresh.__name__} import main; main(start)"
    environment = os.environ | {name: os.path.join(cache, name) for name in _CACHES} | {"CUDA_CACHE_DISABLE": "1"}
    limit = timeout * (4 if task.clock == "autotune" else 1)
    try:
        done = subprocess.run(
            command(code), input=pickle.dumps(task), env=environment, capture_output=True, timeout=limit
        )
    except subprocess.TimeoutExpired:
        raise TimeoutError(f"it did not finish in {limit:g} s") from None
    if done.returncode:
        raise RuntimeError(done.stderr.decode(errors="replace").strip()[-1900:] or f"status {done.returncode}")
    seconds, importing = map(float, done.stdout.split()[-2:])
    return seconds, importing
