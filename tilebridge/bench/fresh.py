"""The program of a fresh process that times one compilation or one tuning. Imports are counted apart."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import pickle
import pkgutil
import sys
import time
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

from tilebridge.bench import languages, triton_source
from tilebridge.bench.contenders import BRIDGED, OURS, OWN, TILELANG, TRITON
from tilebridge.bench.settings import Settings
from tilebridge.bench.triton_source import Call
from tilebridge.plugins import registry
from tilebridge.runtime import arrays
from tilebridge.runtime.worker import explain


class Task(NamedTuple):
    clock: str
    contender: str
    target: str
    source: Any = None
    """A tile factory and its arguments, the calls of Triton kernels, or a workload's name and the settings."""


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


def _tuning(task: Task, name: str, settings: Settings) -> tuple[Callable[[], object], Callable[[], object]]:
    """From source to the first call of the winner, and the check of the winner's result."""
    from tilebridge.bench.runner import Runner
    from tilebridge.bench.stage import Stage

    runner = Runner.of_suite(settings, task.target, TILELANG if task.contender == TILELANG else "")
    workload = runner.workloads[name]
    stage = Stage(workload, runner.site)
    if task.contender in (OURS, TILELANG):
        factory = languages.factory(task.contender, workload.kernel)
        library = importlib.import_module(task.contender.lower())
        tuned = library.autotune(configs=list(workload.configs))(
            factory.with_target(task.target) if task.contender == OURS else factory
        )
        winner = functools.cache(lambda: stage.bind(tuned(**workload.sizes)))
    else:
        call = _tuned([triton_source.record(workload, stage.tensors, config)[0] for config in workload.triton])
        through = triton_source.through(task.contender, task.target)
        winner = functools.cache(lambda: functools.partial(call.convert(stage.on_device).run, through))
    if task.contender == TRITON:
        triton_source.prepare_for_threads([call])
    runner.synchronize()

    def tune() -> None:
        winner()()
        runner.synchronize()

    return tune, lambda: stage.check(winner(), returns=False)


def main(start: float) -> None:
    sys.excepthook = lambda _, error, __: print(explain(error), file=sys.stderr)
    task: Task = pickle.load(sys.stdin.buffer)
    _import_compiler(task)
    work, check = _tuning(task, *task.source) if task.clock == "autotune" else (_compilation(task), tuple)
    ready = time.perf_counter()
    work()
    seconds = time.perf_counter() - ready
    check()
    print(f"\n{seconds} {ready - start}")
