"""Times what users wait for: a cold first call, a load from the cache, an import, and autotuning.

Each sample is a fresh process, which `fresh` runs. Its caches start empty, the device compiler's own included.
"""

from __future__ import annotations

import contextlib
import operator
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from tilebridge.bench import fresh, languages, triton_source
from tilebridge.bench.contenders import OURS, TILELANG, TRITON
from tilebridge.bench.results import Timing
from tilebridge.bench.settings import Settings
from tilebridge.bench.sites import Site
from tilebridge.bench.stage import sketch_tensors
from tilebridge.bench.workload import Config, Workload
from tilebridge.runtime.worker import Worker, WorkerError, command

CLOCKS = ("compile", "load", "import", "autotune")
_SAMPLES = 3
_IMPORTS = {OURS: "tilebridge.language", TRITON: "triton.language", TILELANG: "tilelang.language", "NumPy": "numpy"}
_CACHES = ("TILEBRIDGE_CACHE_DIR", "TILELANG_CACHE_DIR", "TRITON_CACHE_DIR")


def measure(
    workload: Workload, compilers: Mapping[str, Sequence[Config]], site: Site, settings: Settings
) -> list[Timing]:
    if workload.clock == "import":
        names = [*compilers, "NumPy"] if OURS in compilers else compilers
        return [_imports(name, settings) for name in names if name in _IMPORTS]
    tuning = workload.clock == "autotune"
    samples: list[_Sample] = []
    for name, configs in compilers.items():
        count = 1 if settings.quick or tuning or name == TILELANG else _SAMPLES
        samples += [_Sample(_task(workload, name, configs, site, settings)) for _ in range(count)]
    size = max((os.cpu_count() or 1) // (1 if settings.quick else 2), 1)
    for start in range(0, len(samples), size):
        _run(samples[start : start + size], workload.clock)
    shown = {name: {"configurations": len(configs)} if tuning else configs[0] for name, configs in compilers.items()}
    return [_timing(Timing(name, dict(shown[name])), samples) for name in compilers]


def _task(workload: Workload, contender: str, configs: Sequence[Config], site: Site, settings: Settings) -> fresh.Task:
    task = fresh.Task(workload.clock, contender, site.destination.target.name, workload.name, settings)
    # A launch needs PyTorch, whose import in each process would be most of a quick run.
    if workload.clock == "autotune" or (site.timed and not settings.quick):
        return task
    if contender in (OURS, TILELANG):
        return task._replace(source=(languages.locate(workload.kernel), {**workload.sizes, **configs[0]}))
    calls = triton_source.record(workload, sketch_tensors(workload, site), configs[0])
    return task._replace(source=[_portable(call) for call in calls])


def _portable(call: triton_source.Call) -> triton_source.Call:
    kernel = languages.locate(triton_source.jit_function(call.kernel).fn)
    return call.convert(triton_source.stand_in)._replace(kernel=kernel, grid=(1,) if callable(call.grid) else call.grid)


class _Sample:
    """One process, with caches of its own. After a failure it takes no further step."""

    worker: Worker
    importing: float
    times: fresh.Times

    def __init__(self, task: fresh.Task) -> None:
        self.task, self.error = task, ""

    def start(self, stack: contextlib.ExitStack, cache: str) -> None:
        environment = {name: os.path.join(cache, name) for name in _CACHES} | {"CUDA_CACHE_DISABLE": "1"}
        self.worker = Worker(4 * self.task.settings.timeout, environment=environment)
        stack.callback(self.worker.close)

    def step(self, name: str) -> None:
        start = time.perf_counter()
        try:
            if not self.error and name == "open":
                self.worker.open(fresh.Sample, self.task)
                self.importing = time.perf_counter() - start
            elif not self.error and name == "time":
                self.times = self.worker.time()
            elif not self.error:
                getattr(self.worker, name)()
        except WorkerError as error:
            self.error = error.message


def _run(samples: Sequence[_Sample], clock: str) -> None:
    """All take each step together, so that none is timed while another imports, opens the device or checks."""
    # A compilation takes one core, so several may share a large machine. Tuning takes all of it.
    at_once = 1 if clock == "autotune" else max((os.cpu_count() or 1) // 3, 1)
    with tempfile.TemporaryDirectory() as folder:
        # A load is the second process to use its caches.
        for is_filling in (True, False) if clock == "load" else (False,):
            with contextlib.ExitStack() as stack:
                for position, sample in enumerate(samples):
                    sample.start(stack, os.path.join(folder, str(position)))
                for name in ("open", "prepare", "time", "check"):
                    alone = name == "time" and not is_filling
                    with ThreadPoolExecutor((1 if clock == "load" else at_once) if alone else len(samples)) as pool:
                        list(pool.map(operator.methodcaller("step", name), samples))


def _timing(timing: Timing, samples: Sequence[_Sample]) -> Timing:
    own = [each for each in samples if each.task.contender == timing.contender]
    timing.error = next((each.error for each in own if each.error), "")
    if not timing.error:
        timing.seconds = [each.times.total for each in own]
        timing.memory = max(each.times.memory for each in own)
        timing.remark = f"imports took {statistics.median(each.importing for each in own):.2f} s more"
        timing.to_binary = statistics.median(each.times.to_binary for each in own)
    return timing


def _imports(contender: str, settings: Settings) -> Timing:
    """The first run is not timed. It gives a checkout of ours the bytecode that an installed package has."""
    code = f"import time; start = time.perf_counter(); import {_IMPORTS[contender]}; print(time.perf_counter() - start)"
    timing, count = Timing(contender), 1 if settings.quick or contender == TILELANG else _SAMPLES
    with tempfile.TemporaryDirectory() as folder:
        bytecode = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": folder} if contender == OURS else {}
        for _ in range(count + bool(bytecode)):
            done = subprocess.run(
                command(code), env=os.environ | bytecode, capture_output=True, timeout=settings.timeout
            )
            if done.returncode:
                return Timing(contender, error=done.stderr.decode(errors="replace").strip()[-1900:] or "it failed")
            timing.seconds = [*timing.seconds, float(done.stdout.split()[-1])][-count:]
    return timing
