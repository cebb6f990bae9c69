"""How a workload is run: compile, check every result, choose each contender's best, and let those take turns.

A wrong result has no time, and neither has a simulated one.
"""

from __future__ import annotations

import functools
import importlib
import importlib.util
import math
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import torch

from tilebridge.bench import languages
from tilebridge.bench.cold import cold_compile
from tilebridge.bench.workload import OURS, Result, Tensor, Timing, Workload
from tilebridge.plugins.devices import HOST
from tilebridge.runtime import arrays, destinations
from tilebridge.runtime.profiler import measure, timer_of

ROUNDS = 5
_ROUND_SECONDS = 0.02
_LAUNCHES = 1000
_COLD_COMPILES = 3


class _Entrant(NamedTuple):
    timing: Timing
    run: Callable[[], Tensor | None]


def explain(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"[:2000]


class Runner:
    def __init__(self, target: str | None, tilelang: bool) -> None:
        self.destination, self.device = destinations.select(target, None)
        self.timed = not self.destination.interpreter
        self.contenders = [OURS, languages.TILELANG] if tilelang else [OURS]
        self.has_triton = self.device.place != HOST and importlib.util.find_spec("triton") is not None
        self._kernels: dict[tuple[str, str, int], Future[Any]] = {}

    def compile(self, workloads: Iterable[Workload]) -> None:
        """Compiles all tile kernels side by side, before anything is timed."""
        with ThreadPoolExecutor() as pool:
            for workload in (each for each in workloads if each.clock != "compile"):
                for contender in self.contenders:
                    for position, config in enumerate(workload.configs):
                        arguments = {**workload.sizes, **config}
                        try:
                            future = pool.submit(
                                languages.trace(contender, workload.kernel, arguments, self.destination.name)
                            )
                        except Exception as error:
                            future = Future()
                            future.set_exception(error)
                        self._kernels[workload.name, contender, position] = future

    def synchronize(self) -> None:
        """Raises if a kernel has faulted, after which the device is of no more use to this process."""
        timer = timer_of(self.device)
        timer.seconds(timer.mark(0), timer.mark(0))

    def run(self, workload: Workload) -> Result:
        result = Result(workload.name, workload.flops, workload.bytes)
        try:
            (self._compile_cold if workload.clock == "compile" else self._race)(workload, result)
        except Exception as error:
            result.error = explain(error)
        return result

    def _compile_cold(self, workload: Workload, result: Result) -> None:
        for contender in self.contenders:
            result.tried.append(timing := Timing(contender, dict(workload.configs[0])))
            job = (contender, workload.kernel, {**workload.sizes, **timing.config}, self.destination.target.name)
            try:
                runs = [cold_compile(*job) for _ in range(_COLD_COMPILES if contender == OURS else 1)]
            except Exception as error:
                timing.error = explain(error)
                continue
            timing.seconds = [compiling for compiling, _ in runs]
            timing.remark = f"imports took {statistics.median(importing for _, importing in runs):.2f} s more"
            result.best.append(timing)

    def _race(self, workload: Workload, result: Result) -> None:
        torch.manual_seed(0)
        with arrays.torch_device(self.device.place):
            tensors = workload.tensors()
        expected = workload.reference(*tensors)
        reset: Callable[[], object] = tuple if workload.start is None else lambda: tensors[-1].fill_(workload.start)
        right: list[_Entrant] = []
        for timing, prepare in self._entrants(workload, tensors):
            result.tried.append(timing)
            try:
                run = prepare()
                _check(workload, tensors, run, expected, returns=timing.contender in workload.libraries)
                timing.seconds = [self._round(workload, run, reset, 0)] if self.timed else []
                right.append(_Entrant(timing, run))
            except Exception as error:
                timing.error = explain(error)
                self.synchronize()
        best: dict[str, _Entrant] = {}
        for entrant in sorted(right, key=lambda each: each.timing.seconds):
            best.setdefault(entrant.timing.contender, entrant)
        result.best = [Timing(name, each.timing.config, remark=each.timing.remark) for name, each in best.items()]
        for _ in range(ROUNDS if self.timed else 0):
            for timing, entrant in zip(result.best, best.values(), strict=True):
                timing.seconds.append(self._round(workload, entrant.run, reset, entrant.timing.median))

    def _entrants(self, workload: Workload, tensors: Sequence[Tensor]) -> Iterator[tuple[Timing, Callable[[], Any]]]:
        """Each configuration of each contender, with a function that gives its launch."""

        def tile(timing: Timing, position: int) -> Callable[[], object]:
            kernel = self._kernels[workload.name, timing.contender, position].result()
            if timing.contender == OURS:
                timing.remark = kernel.explain()
            return functools.partial(kernel, *tensors)

        for contender in self.contenders:
            for position, config in enumerate(workload.configs):
                yield (timing := Timing(contender, dict(config))), functools.partial(tile, timing, position)
        for config in workload.triton if self.has_triton else ():
            module, _, name = str(workload.triton_kernel or workload.kernel).rpartition(":")
            peer = getattr(importlib.import_module(module or "tilebridge.bench.kernels.triton_peer"), name)
            yield Timing("Triton", dict(config)), functools.partial(peer, lambda kernel: kernel, *tensors, **config)
        for name, function in workload.libraries.items() if self.timed else ():
            yield Timing(name, {}), functools.partial(functools.partial, function, *tensors)

    def _round(self, workload: Workload, run: Callable[[], object], reset: Callable[[], object], about: float) -> float:
        """The seconds of one run, from as many as fill a round if each takes `about` that long."""
        if workload.clock == "launch":
            self.synchronize()
            start = time.perf_counter()
            for _ in range(_LAUNCHES):
                run()
            self.synchronize()
            return (time.perf_counter() - start) / _LAUNCHES
        runs = min(max(int(_ROUND_SECONDS / about), 3), 30) if about else 5
        return statistics.median(measure(run, self.device, runs, reset))


def _check(
    workload: Workload, tensors: Sequence[Tensor], run: Callable[[], Any], expected: Tensor, returns: bool
) -> None:
    tensors[-1].fill_(math.nan if workload.start is None else workload.start)
    returned = run()
    actual, expected = (returned if returns else tensors[-1]).float(), expected.float()
    difference = actual - expected
    errors = [float(difference.norm() / expected.norm()), float(difference.abs().max() / expected.abs().max())]
    if not all(error <= workload.tolerance for error in errors):
        far = ~(difference.abs() <= workload.tolerance * expected.abs().max())
        raise AssertionError(
            f"wrong result: the error is {errors[0]:.2g} of the norm and {errors[1]:.2g} of the largest element; "
            f"{int(far.sum())} of {far.numel()} elements are off, first at {far.nonzero()[:1].tolist()}"
        )
    if workload.also_holds and not workload.also_holds(*tensors):
        raise AssertionError(f"wrong result: {workload.also_holds.__name__} does not hold")
