"""What a fresh process does to time one first call or one tuning. Imports and inputs are made ready beforehand."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import pkgutil
import re
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

from tilebridge.bench import languages, triton_source
from tilebridge.bench.contenders import BRIDGED, OURS, OWN, TILELANG, TRITON
from tilebridge.bench.settings import Settings
from tilebridge.bench.triton_source import Call
from tilebridge.plugins import registry
from tilebridge.runtime import arrays

if TYPE_CHECKING:
    from tilebridge.bench.stage import Stage

Step = Callable[[], object]


class Task(NamedTuple):
    clock: str
    contender: str
    target: str
    workload: str
    settings: Settings
    source: Any = None
    """To stop at the binary: a tile factory and its arguments, or the calls of Triton kernels."""


def _import_package(name: str) -> None:
    """All its modules, if there is such a package."""
    spec = importlib.util.find_spec(name)
    for module in pkgutil.iter_modules(spec.submodule_search_locations, f"{name}.") if spec else ():
        importlib.import_module(module.name)


def _import_compiler(task: Task) -> None:
    """Also what a compiler would import only during its first compilation."""
    if task.contender in OWN:
        for module in ("ml_dtypes", "tilebridge.core.lowering", "tilebridge.core.printer", "tilebridge.runtime.jit"):
            importlib.import_module(module)
        target = registry.machine(registry.target(task.target)).target
        _import_package(f"tilebridge.backends.{target.backend}")
        registry.hook.tilebridge_toolchain(target=target)
        registry.fingerprint(target)
    if task.contender in (BRIDGED, TRITON):
        for module in ("torch", "triton.compiler.code_generator", "triton.experimental.gluon"):
            importlib.import_module(module)
    if task.contender == TILELANG:
        importlib.import_module("tilelang.language")
    if task.contender == BRIDGED:
        _import_package("tilebridge.frontends.triton")
    if task.contender == TRITON:
        # It hashes its own library once in each process, which takes longer than a small kernel does.
        importlib.import_module("triton.runtime.cache").triton_key()


def _aim_triton(target: str) -> None:
    """Makes Triton compile for the target, with no device."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver

    backend, _, architecture = target.partition(":")
    number = architecture.removeprefix("sm_").rstrip("af")
    aim = GPUTarget(backend, int(number) if backend == "cuda" else architecture, registry.target(target).lanes)
    driver.set_active(SimpleNamespace(get_current_device=int, get_current_stream=int, get_current_target=lambda: aim))


def _compilation(task: Task) -> Callable[[], object]:
    """From source to binary."""
    if task.contender in (OURS, TILELANG):
        kernel, arguments = task.source
        languages.factory(task.contender, kernel)
        return lambda: languages.trace(task.contender, kernel, arguments, task.target)()
    if task.contender == TRITON:
        _aim_triton(task.target)
    calls = [call._replace(kernel=languages.find(call.kernel)) for call in task.source]
    return lambda: [call.compile(task.contender, task.target) for call in calls]


def _tuned(calls: Sequence[Call]) -> Call:
    """One call under `triton.autotune`, whose configurations are the arguments in which the calls differ."""
    import triton

    first = calls[0]
    named = [dict(zip(call.kernel.arg_names, call.args, strict=False)) | call.kwargs for call in calls]
    options = [name for name in named[0] if name not in first.kernel.arg_names]
    scalars = [name for name, value in named[0].items() if name not in options and not arrays.is_torch(value)]
    varied = [name for name in scalars if len({each[name] for each in named}) > 1]
    configs = [
        triton.Config({name: each[name] for name in varied}, **{name: each[name] for name in options}) for each in named
    ]
    grids = {tuple(each[name] for name in varied): call.grid for each, call in zip(named, calls, strict=True)}
    fixed = {name: value for name, value in named[0].items() if name not in (*varied, *options)}
    kernel = triton.autotune(configs, key=[])(first.kernel)
    return Call(kernel, lambda chosen: grids[tuple(chosen[name] for name in varied)], (), fixed)


def _stage(task: Task) -> tuple[Stage, Step]:
    """The workload's tensors on the device, and what waits for the device."""
    from tilebridge.bench.runner import Runner
    from tilebridge.bench.stage import Stage

    runner = Runner.of_suite(task.settings, task.target, TILELANG if task.contender == TILELANG else "")
    stage = Stage(runner.workloads[task.workload], runner.site)
    stage.reset()
    runner.synchronize()
    return stage, runner.synchronize


def _first_call(task: Task, stage: Stage) -> tuple[Step, Callable[[], Step]]:
    """What takes the source to a binary, and what gives its launch."""
    workload = stage.workload
    if task.contender in (OURS, TILELANG):
        languages.factory(task.contender, workload.kernel)
        arguments = {**workload.sizes, **workload.configs[0]}
        kernel = functools.cache(lambda: languages.trace(task.contender, workload.kernel, arguments, task.target)())
        return kernel, lambda: stage.bind(kernel())
    calls = [
        call.convert(stage.on_device) for call in triton_source.record(workload, stage.tensors, workload.triton[0])
    ]
    through = functools.cache(triton_source.through(task.contender, task.target))
    if task.contender == TRITON:
        triton_source.prepare_for_threads(calls)
    return (
        lambda: [through(call.kernel).warmup(*call.args, grid=call.grid, **call.kwargs) for call in calls],
        lambda: lambda: [call.run(through) for call in calls],
    )


def _tuning(task: Task, stage: Stage) -> Callable[[], Step]:
    """What gives the launch of the winner."""
    workload = stage.workload
    if task.contender in (OURS, TILELANG):
        factory = languages.factory(task.contender, workload.kernel)
        library = importlib.import_module(task.contender.lower())
        tuned = library.autotune(configs=list(workload.configs))(
            factory.with_target(task.target) if task.contender == OURS else factory
        )
        return lambda: stage.bind(tuned(**workload.sizes))
    call = _tuned([triton_source.record(workload, stage.tensors, config)[0] for config in workload.triton])
    if task.contender == TRITON:
        triton_source.prepare_for_threads([call])
    through = triton_source.through(task.contender, task.target)
    return lambda: functools.partial(call.convert(stage.on_device).run, through)


def _resident(kind: str) -> int:
    """Bytes, by Linux's name for the figure."""
    found = re.search(rf"{kind}:\s*(\d+) kB", Path("/proc/self/status").read_text(errors="replace"))
    return int(found[1]) << 10 if found else 0


class Times(NamedTuple):
    total: float
    to_binary: float
    """The part before loading and launching, where that is told apart."""
    memory: int
    """How far the process grew, at its peak."""


class Sample:
    """Its methods are called in order."""

    stage: Stage | None
    build: Step
    launch: Callable[[], Any]
    finish: Step

    def __init__(self, task: Task) -> None:
        self.task = task
        _import_compiler(task)

    def prepare(self) -> None:
        task = self.task
        self.stage, self.finish = (None, tuple) if task.source else _stage(task)
        if self.stage is None:
            self.build, self.launch = _compilation(task), tuple
        elif task.clock == "autotune":
            self.build, self.launch = tuple, functools.cache(_tuning(task, self.stage))
        else:
            self.build, self.launch = _first_call(task, self.stage)

    def time(self) -> Times:
        with contextlib.suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak so far.
        before, start = _resident("VmRSS"), time.perf_counter()
        self.build()
        built = time.perf_counter()
        if self.stage:
            self.launch()()
            self.finish()
        total = time.perf_counter() - start
        is_split = self.stage and self.task.clock != "autotune"
        return Times(total, built - start if is_split else 0, max(_resident("VmHWM") - before, 0))

    def check(self) -> None:
        if self.stage:
            self.stage.check(self.launch(), returns=False)
