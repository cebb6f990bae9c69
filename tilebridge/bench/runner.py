"""Compiles, checks and times the contenders that share one process. `method` says in what order.

A wrong result has no time, and neither has one that did not run on hardware.
"""

from __future__ import annotations

import dataclasses
import functools
import importlib.util
import os
import re
import statistics
import sys
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import torch

from tilebridge.bench import languages, resources, roofline, triton_source, waiting
from tilebridge.bench.collection import collect
from tilebridge.bench.contenders import BASE, BRIDGED, INTERPRETER, LANGUAGES, OURS, OWN, TILELANG, TRITON
from tilebridge.bench.method import Contents, rotated
from tilebridge.bench.results import Result, Timing
from tilebridge.bench.settings import Settings
from tilebridge.bench.sites import Site, versions
from tilebridge.bench.stage import Stage, reaches, sketch_tensors
from tilebridge.bench.workload import Config, Workload
from tilebridge.core.errors import ResourceError
from tilebridge.runtime import arrays
from tilebridge.runtime.profiler import measure
from tilebridge.runtime.worker import announce, explain

_ROUND_SECONDS = 0.02
_LAUNCHES = 1000
_CLOSE = 1.2
_NVIDIA_LIBRARIES = ("cuBLAS", "cuDNN")


class _Built(NamedTuple):
    kernels: list[Any]
    static: dict[str, int]
    explanation: str


class _Entry(NamedTuple):
    """One configuration of a compiler."""

    contender: str
    config: Config
    built: Future[_Built]


class _Entrant(NamedTuple):
    timing: Timing
    run: Callable[[], object]
    stage: Stage | None


def _located(error: Exception) -> str:
    """With the innermost line that is neither ours nor an installed package's, which is in the user's workload."""
    ours = (os.path.dirname(os.path.dirname(__file__)), sys.prefix, sys.base_prefix, "<")
    frames = [each for each in traceback.extract_tb(error.__traceback__) if not each.filename.startswith(ours)]
    return explain(error) + "".join(f" ({each.filename}:{each.lineno})" for each in frames[-1:])


class Runner:
    """With `peer`, it runs that contender alone. Otherwise it runs ours, Triton and the libraries."""

    def __init__(self, settings: Settings, site: Site, peer: str = "") -> None:
        self.settings = settings
        self.site = site
        self.peer = peer
        self.workloads: dict[str, Workload] = {}
        self.broken: dict[str, str] = {}
        self._small: set[str] = set()
        self._pool = ThreadPoolExecutor()
        self._entries: dict[str, list[_Entry]] = {}
        self._locks: dict[str, threading.Lock] = defaultdict(threading.Lock)
        self._stage: Stage | None = None
        self._best: dict[str, _Entrant] = {}
        self._left_out: set[tuple[str, str]] = set()

    @classmethod
    def of_suite(cls, settings: Settings, target: str | None, peer: str) -> Runner:
        """A processor and a simulator take the workloads that are sized for accelerators at their quick sizes."""
        runner = cls(settings, site := Site.of(target), peer)
        for for_host in (False, True) if site.on_host and site.timed else (False,):
            quick = settings.quick or (site.on_host and not for_host)
            found = collect(quick, settings.files)
            runner.broken |= found.broken
            for each in found.workloads.values():
                if each.host == for_host and re.search(settings.pattern, each.name) and runner._takes(each):
                    runner.add(each, quick)
        return runner

    def add(self, workload: Workload, quick: bool) -> None:
        self.workloads[workload.name] = workload
        self._small |= {workload.name} if quick else set()

    def _takes(self, workload: Workload) -> bool:
        if workload.clock in waiting.CLOCKS and not self.site.timed:
            return self.settings.time_compiles and workload.clock != "autotune"
        return any(contender in OWN or self.peer for contender in self._compilers(workload))

    def _compilers(self, workload: Workload) -> dict[str, Sequence[Config]]:
        """The configurations of each compiler that this process runs."""
        site, triton = self.site, workload.triton if importlib.util.find_spec("triton") else ()
        waits = workload.clock in waiting.CLOCKS
        if self.peer:
            chosen = {TILELANG: workload.configs, INTERPRETER: triton if workload.interpret else ()}[self.peer]
            found = {self.peer: chosen if site.timed or waits else ()}
        else:
            ours = {
                OURS: workload.configs,
                BRIDGED: triton,
            }
            found = {LANGUAGES[each]: ours[LANGUAGES[each]] for each in self.settings.languages}
            if (reaches(site) and not site.on_host) or (waits and not site.timed):
                found[TRITON] = triton
        return {contender: configs for contender, configs in found.items() if configs}

    def contents(self) -> Contents:
        interpreted = frozenset(name for name, each in self.workloads.items() if each.interpret)
        return Contents(self.site, {name: self.blank(name) for name in self.workloads}, self.broken, interpreted)

    def blank(self, name: str) -> Result:
        """A workload's result before anything has run."""
        each = self.workloads[name]
        machine = versions(self.peer.lower()) if self.peer else self._machine(name in self._small)
        return Result(
            name, float(each.flops), float(each.bytes), clock=each.clock, series=each.series, machine=dict(machine)
        )

    @functools.cached_property
    def _machine(self) -> Callable[[bool], Mapping[str, str]]:
        return functools.cache(self.site.describe)

    def submit(self, name: str) -> None:
        """Starts to compile all of a workload's kernels, side by side with those of the others."""
        workload = self.workloads[name]
        if name in self._entries or workload.clock in waiting.CLOCKS:
            return
        tensors = functools.cache(lambda: sketch_tensors(workload, self.site))
        entries = self._entries.setdefault(name, [])
        for contender, configs in self._compilers(workload).items():
            for config in configs[: 1 if self.settings.quick else None]:
                try:
                    jobs = self._jobs(workload, contender, config, tensors)
                    # Launches of one Triton kernel at one configuration share an object that tells only of the latest.
                    lock = self._locks[repr(config)] if contender == BRIDGED else threading.Lock()
                    future = self._pool.submit(self._build, contender, jobs, lock)
                except Exception as error:
                    future = Future()
                    future.set_exception(error)
                entries.append(_Entry(contender, config, future))

    def _jobs(
        self, workload: Workload, contender: str, config: Config, tensors: Callable[[], Sequence[Any]]
    ) -> list[Callable[[], Any]]:
        target = self.site.destination.name
        if contender in (OURS, TILELANG):
            return [languages.trace(contender, workload.kernel, {**workload.sizes, **config}, target)]
        calls = triton_source.record(workload, tensors(), config)
        if contender == TRITON:
            triton_source.prepare_for_threads(calls)
        calls = [] if contender == INTERPRETER else [call.convert(triton_source.stand_in) for call in calls]
        return [functools.partial(call.compile, contender, target) for call in calls]

    def _build(self, contender: str, jobs: Sequence[Callable[[], Any]], lock: threading.Lock) -> _Built:
        with lock:
            kernels = [job() for job in jobs]
            if contender not in OWN:
                return _Built(kernels, {}, "")
            binaries = not (self.settings.quick and self.site.destination.interpreter)
            return _Built(kernels, resources.figures(kernels, binaries), "\n".join(each.explain() for each in kernels))

    def leave_out(self, name: str, peers: Iterable[str]) -> None:
        self._left_out |= {(name, peer) for peer in peers}

    def wait(self, name: str) -> None:
        wait([entry.built for entry in self._entries.get(name, ())])

    def synchronize(self) -> None:
        """Raises if a kernel has faulted, after which the device is of no more use to this process."""
        if self.site.device:
            timer = arrays.timer_of(self.site.device)
            timer.seconds(timer.mark(0), timer.mark(0))

    def qualify(self, name: str) -> Result:
        """Checks every configuration, and keeps the fastest right one of each contender for `round`."""
        workload, result = self.workloads[name], self.blank(name)
        self._stage, self._best = None, {}
        uses_host = workload.clock != "device" or self.site.on_host
        result.busy = uses_host and os.getloadavg()[0] > (os.cpu_count() or 1) + 1
        try:
            if workload.clock in waiting.CLOCKS:
                result.tried = waiting.measure(workload, self._compilers(workload), self.site, self.settings)
                result.best = [each for each in result.tried if not each.error]
            else:
                self._qualify(workload, result)
        except Exception as error:
            result.error = _located(error)
        return result

    def _qualify(self, workload: Workload, result: Result) -> None:
        site, name, right = self.site, workload.name, []
        # Other processes may have filled the device while this one compiled ahead.
        if any(isinstance(each.built.exception(), torch.OutOfMemoryError) for each in self._entries.get(name, ())):
            del self._entries[name]
        self.submit(name)
        self.wait(name)
        self._stage = stage = Stage(workload, site) if site.device else None
        for timing, prepare, returns in self._entrants(workload):
            if (name, timing.contender) in self._left_out:
                continue
            result.tried.append(timing)
            announce(timing.contender)
            try:
                run = prepare()
                if stage:
                    stage.check(run, returns)
                timing.seconds = [self._estimate(run, stage)] if site.timed else []
                right.append(_Entrant(timing, run, stage))
            except Exception as error:
                timing.error, timing.fits = explain(error), not isinstance(error, ResourceError)
                self.synchronize()
        announce("")
        if workload.base and site.timed and any(each.timing.contender == OURS for each in right):
            right += self._qualify_base(workload, workload.base, result)
        if site.timed:
            self._retime_close_ones(right)
        best: dict[str, _Entrant] = {}
        for entrant in sorted(right, key=lambda each: each.timing.median if site.timed else 0):
            best.setdefault(entrant.timing.contender, entrant)
        result.best = [dataclasses.replace(each.timing, seconds=[]) for each in best.values()]
        if stage and site.device and site.timed:
            self._best = best
            if workload.clock == "device" and not self.peer:
                probe = reaches(site) and name not in self._small
                if workload.flops and not workload.bytes:
                    result.bytes = sum(each.nbytes for each in stage.tensors)
                peaks = roofline.peaks(result, stage.tensors, site.device, self.settings.peaks, probe)
                result.peak_flops, result.peak_bytes = peaks

    def _retime_close_ones(self, right: Sequence[_Entrant]) -> None:
        """A contender's close configurations take turns twice more, since the clock drifts between first estimates."""
        for contender in dict.fromkeys(each.timing.contender for each in right):
            own = [each for each in right if each.timing.contender == contender]
            limit = _CLOSE * min(each.timing.median for each in own)
            close = [each for each in own if each.timing.median <= limit]
            announce(contender)
            for each in [*reversed(close), *close] if len(close) > 1 else ():
                each.timing.seconds.append(self._time(each.run, each.stage, max(limit, _ROUND_SECONDS / 5)))
        announce("")

    def _qualify_base(self, workload: Workload, base: Workload, result: Result) -> Iterator[_Entrant]:
        """Each right configuration of the base. With no FLOPs or bytes to compare, the two do equal work."""
        works = [(workload.flops, base.flops), (workload.bytes, base.bytes), (1, 1)]
        result.base_share = next(own / other for own, other in works if own and other)
        staged = functools.cache(lambda: Stage(base, self.site))
        for config in base.configs[: 1 if self.settings.quick else None]:
            result.tried.append(timing := Timing(BASE, dict(config)))
            try:
                build = languages.trace(OURS, base.kernel, {**base.sizes, **config}, self.site.destination.name)
                (stage := staged()).check(run := stage.bind(build()), returns=False)
                timing.seconds = [self._estimate(run, stage)]
                yield _Entrant(timing, run, stage)
            except Exception as error:
                timing.error, timing.fits = _located(error), not isinstance(error, ResourceError)
                self.synchronize()

    def _entrants(self, workload: Workload) -> Iterator[tuple[Timing, Callable[[], Any], bool]]:
        """Each configuration of each contender, what gives its launch, and whether that returns the result."""
        for entry in self._entries.pop(workload.name):
            timing = Timing(entry.contender, dict(entry.config))
            yield timing, functools.partial(self._launch, entry, timing), False
        if self._stage and self.site.timed and reaches(self.site) and not self.peer:
            for name, function in workload.libraries.items():
                # PyTorch calls whichever library the device has.
                foreign = name in _NVIDIA_LIBRARIES and self.site.destination.target.backend != "cuda"
                yield Timing("PyTorch" if foreign else name), functools.partial(self._stage.bind, function), True

    def _launch(self, entry: _Entry, timing: Timing) -> Callable[[], object]:
        kernels, timing.static, timing.remark = entry.built.result()
        if (stage := self._stage) is None:
            return tuple
        if entry.contender in (OURS, TILELANG):
            return stage.bind(kernels[0])
        through = triton_source.through(entry.contender, self.site.destination.name)
        if not reaches(self.site):
            through = triton_source.converting(through, stage.on_device)
        return triton_source.launch(stage.workload, through, stage.tensors, entry.config)

    def round(self) -> dict[str, float]:
        """The seconds of one run of each contender that qualified."""
        seconds = {}
        for name, each in self._best.items():
            announce(name)
            seconds[name] = self._time(each.run, each.stage, each.timing.median)
        self._best = rotated(self._best)
        return seconds

    def _estimate(self, run: Callable[[], object], stage: Stage | None) -> float:
        once = self._time(run, stage, 1)
        return once if once > _ROUND_SECONDS else self._time(run, stage, _ROUND_SECONDS / 5)

    def _time(self, run: Callable[[], object], stage: Stage | None, about: float) -> float:
        """The seconds of one run, from as many as fill a round if each takes `about` that long."""
        assert stage
        assert self.site.device
        if stage.workload.clock == "launch":
            launches = _LAUNCHES if about < 10 * _ROUND_SECONDS else 1
            self.synchronize()
            start = time.perf_counter()
            for _ in range(launches):
                run()
            self.synchronize()
            return (time.perf_counter() - start) / launches
        runs = min(max(int(_ROUND_SECONDS / about), 3), 30) if about < 10 * _ROUND_SECONDS else 1
        return max(statistics.median(measure(run, self.site.device, runs, stage.reset)), 1e-9)
