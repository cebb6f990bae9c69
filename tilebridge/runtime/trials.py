"""The search for the fastest of several kernels: compile them all, check each, and race them on the same inputs.

Timing starts when compiling has ended, since compiling threads would delay the launches between the timer's marks.
An executor only compiles, unless its workers have devices of their own. It says so with an attribute `exclusive`, a
picklable function that takes a `Device` and gives a context in which no other job runs on it.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import dataclasses
import functools
import math
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from tilebridge.core import forks
from tilebridge.core.errors import ArgumentError, TargetError, TileError
from tilebridge.core.options import Options
from tilebridge.plugins.devices import Device
from tilebridge.runtime import arrays
from tilebridge.runtime.artifacts import Artifact
from tilebridge.runtime.comparison import Tolerance, as_list
from tilebridge.runtime.kernel import JITKernel
from tilebridge.runtime.profiler import TensorSupplyType, measure
from tilebridge.runtime.transport import Parcel
from tilebridge.runtime.variants import SimulatedVariant

_FIRST_RUNS = 3
_ROUNDS = 10
_FLUSH = 0.1
"""The least milliseconds of flushing a cache."""
_MOST_RUNS = 1000
_MOST_OPINIONS = 4
_SAMPLES = 1 << 14
_Work: TypeAlias = tuple[Callable[[], Any], Callable[[Any], None]]
"""A job for the executor, and what to do with its result."""


class TuningError(TileError):
    """No candidate compiled, ran and gave the right result."""


class TuningWarning(UserWarning):
    """The search was less certain than it should be. Candidates disagreed with no reference, for one."""


@dataclass(frozen=True)
class Rules:
    """Times are in milliseconds."""

    warmup: float = 25
    rep: float = 100
    reference: Callable[..., Any] | None = None
    check: Callable[[Any, Any], object] | None = None
    skip_check: bool = False
    tolerance: Tolerance = field(default_factory=Tolerance)
    early_stop_factor: float = 1.5
    executor: concurrent.futures.Executor | None = None
    supply_type: TensorSupplyType = TensorSupplyType.Auto
    timeout: float = 0
    """In seconds. With 0, a candidate may take for ever."""

    @property
    def is_remote(self) -> bool:
        return hasattr(self.executor, "exclusive")


@dataclass(eq=False)
class Trial:
    """One candidate. It ends with a latency in milliseconds, or with the error that put it out."""

    config: Mapping[str, Any]
    kernel: JITKernel | None = None
    latency: float = math.inf
    error: BaseException | None = None
    stopped_early: bool = False


class _Stage(NamedTuple):
    """A candidate's inputs, those of them that it writes, and what puts those back."""

    device: Device
    inputs: list[Any]
    written: list[Any]
    restore: Callable[[], None]

    def time(self, function: Callable[[], object], runs: int) -> list[float]:
        return [1e3 * seconds for seconds in measure(function, self.device, runs, self.restore)]


@contextlib.contextmanager
def _progress(name: str, total: int) -> Iterator[Callable[[str], None]]:
    """Gives a function that reports one finished step. Only a terminal or a notebook shows the bar."""
    with forks.shielded():
        from rich.console import Console
        from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    hidden = not (console.is_terminal or console.is_jupyter)
    with Progress(*columns, console=console, transient=True, auto_refresh=False, disable=hidden) as bar:
        task = bar.add_task(f"Tuning {name}", total=total)
        yield lambda text: bar.update(task, advance=1, description=f"Tuning {name}: {text}", refresh=True)


@contextlib.contextmanager
def _judging(trial: Trial) -> Iterator[None]:
    """Puts a candidate out if it raises. A missing or faulted device ends the whole search."""
    try:
        yield
    except TargetError:
        raise
    except Exception as error:
        trial.error, trial.kernel, trial.latency = error, None, math.inf


class Search:
    def __init__(self, rules: Rules, supply: Callable[[JITKernel], list[Any] | None]) -> None:
        """`supply` gives a candidate's inputs, or None for random ones."""
        self.rules, self.supply = rules, supply
        self.inputs: list[Any] | None = None
        self.expected: list[Any] | None = None
        self.reference_latency: float | None = None
        self.overhead = math.inf
        """The milliseconds that each run spends outside the kernel, on restoring inputs and flushing the cache."""
        self.opinions: list[tuple[list[Any], list[Trial]]] = []
        """With no reference: each distinct result, and the candidates that gave it."""

    def run(
        self, name: str, configs: Sequence[Mapping[str, Any]], make: Callable[[Mapping[str, Any]], JITKernel]
    ) -> tuple[Trial, list[Trial]]:
        """The winner, and all."""
        trials, is_remote = [Trial(config) for config in configs], self.rules.is_remote
        with _progress(name, len(trials) * (1 if is_remote else 2)) as advance:
            self._farm_out(trials, make, self._remote_job if is_remote else self._compile_job, advance)
            self.rehearse(() if is_remote else trials)
            for trial in () if is_remote else trials:
                with _judging(trial):
                    if trial.kernel:
                        self.qualify(trial, trial.kernel)
                advance(f"best {min(each.latency for each in trials):.4f} ms")
            self._vote(trials)
            self.race(() if is_remote else trials)
        best = min(trials, key=lambda trial: (bool(trial.error), trial.stopped_early, trial.latency))
        if best.error:
            reasons = "".join(f"\n  {dict(t.config)}: {str(t.error).partition(chr(10))[0]}" for t in trials[:8])
            message = f"none of the {len(trials)} configurations of {name} works:{reasons}"
            raise TuningError(message, getattr(best.error, "span", None)) from best.error
        return best, trials

    @forks.shielded()
    def inputs_of(self, kernel: JITKernel) -> list[Any]:
        """The same for every candidate, unless a configuration changes their shapes."""
        if self.inputs is None or not kernel.accepts(*self.inputs):
            given = self.supply(kernel)
            self.inputs = kernel.get_profiler(self.rules.supply_type).inputs() if given is None else given
            self.expected, self.opinions = None, []
        return self.inputs

    def _compile_job(self, trial: Trial, kernel: JITKernel) -> _Work | None:
        variant = kernel.variant_for(*self.inputs_of(kernel))
        if isinstance(variant, SimulatedVariant):
            return None
        return variant.job(), lambda data: variant.adopt(Artifact.decode(data))

    def _remote_job(self, trial: Trial, kernel: JITKernel) -> _Work:
        def finish(outcome: tuple[float, float | None, list[Any] | None]) -> None:
            trial.latency, self.reference_latency, samples = outcome
            if samples is not None:
                self._add_opinion(trial, samples)

        rules, exclusive = dataclasses.replace(self.rules, executor=None), self.rules.executor.exclusive  # type: ignore[union-attr]
        settings = kernel.requested_target, kernel.options, rules, self.supply(kernel), exclusive
        return functools.partial(_attempt_remotely, Parcel(kernel.program), *settings), finish

    def _farm_out(
        self,
        trials: Sequence[Trial],
        make: Callable[[Mapping[str, Any]], JITKernel],
        plan: Callable[[Trial, JITKernel], _Work | None],
        advance: Callable[[str], None],
    ) -> None:
        waiting: dict[concurrent.futures.Future[Any], tuple[Trial, Callable[[Any], None]]] = {}
        pool = self.rules.executor or concurrent.futures.ThreadPoolExecutor()
        try:
            for trial in trials:
                with _judging(trial):
                    trial.kernel = make(trial.config)
                    if work := plan(trial, trial.kernel):
                        waiting[pool.submit(work[0])] = trial, work[1]
                        continue
                advance("compiling")
            for future in concurrent.futures.as_completed(waiting):
                trial, finish = waiting[future]
                with _judging(trial):
                    finish(future.result())
                advance("compiling")
        finally:
            for future in waiting:
                future.cancel()
            if pool is not self.rules.executor:
                pool.shutdown(wait=False)

    def rehearse(self, trials: Sequence[Trial]) -> None:
        """With a timeout, puts out those that hang or fault in another process."""
        if not self.rules.timeout:
            return
        from tilebridge.runtime.rehearsal import Rehearsal
        from tilebridge.runtime.worker import WorkerError

        with contextlib.closing(Rehearsal(self.rules.timeout)) as rehearsal:
            try:
                for trial in trials:
                    with _judging(trial):
                        if trial.kernel:
                            rehearsal.run(trial.kernel, self.inputs_of(trial.kernel))
            except WorkerError as error:
                message = f"the timeout has no effect, since a second process cannot run these kernels: {error.message}"
                warnings.warn(message, TuningWarning, stacklevel=2)

    @contextlib.contextmanager
    def _staged(self, kernel: JITKernel) -> Iterator[_Stage]:
        inputs = self.inputs_of(kernel)
        device = kernel.variant_for(*inputs).device
        assert device
        torch = sys.modules.get("torch")
        if torch and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise TargetError("cannot tune while a CUDA graph is captured", hint="Call it once before the capture.")
        written = [value for param, value in zip(kernel.signature.inputs, inputs, strict=True) if param.written]
        with arrays.preserved(written) as restore:
            yield _Stage(device, inputs, written, restore)

    def qualify(self, trial: Trial, kernel: JITKernel) -> None:
        """Checks a candidate, and gives it a first latency."""
        rules = self.rules
        with self._staged(kernel) as stage:
            if not rules.skip_check:
                self._check(trial, kernel, stage)
            if rules.reference and self.reference_latency is None:
                reference = functools.partial(rules.reference, *arrays.for_reference(stage.inputs))
                self.reference_latency = min(stage.time(reference, _FIRST_RUNS))
            start = time.perf_counter()
            trial.latency = min(stage.time(functools.partial(kernel, *stage.inputs), _FIRST_RUNS))
            each = 1e3 * (time.perf_counter() - start) / _FIRST_RUNS
            self.overhead = min(self.overhead, max(each - trial.latency, _FLUSH))

    def race(self, trials: Sequence[Trial]) -> None:
        """The qualified take turns. Each round drops those too far behind, by a margin that narrows as runs add up."""
        times: dict[Trial, list[float]] = {trial: [] for trial in trials if trial.kernel and not trial.error}
        for turn in range(_ROUNDS):
            best = min((trial.latency for trial in times), default=0)
            margin = 1 + (self.rules.early_stop_factor - 1) / 3**turn
            for trial in [each for each in times if each.latency > margin * best]:
                trial.stopped_early = True
                del times[trial]
            for trial, runs in times.items():
                with _judging(trial):
                    if trial.kernel:
                        runs += self._round(trial.kernel, trial.latency, self.rules.warmup / len(times) * (not turn))
                        trial.latency = statistics.median(runs or [trial.latency])

    def _round(self, kernel: JITKernel, latency: float, warmup: float) -> list[float]:
        unheeded = min(int(warmup / (latency + self.overhead)), _MOST_RUNS)
        count = math.ceil(min(int(self.rules.rep / (latency + self.overhead)), _MOST_RUNS) / _ROUNDS)
        if not count:
            return []
        with self._staged(kernel) as stage:
            return stage.time(functools.partial(kernel, *stage.inputs), unheeded + count)[unheeded:]

    def _check(self, trial: Trial, kernel: JITKernel, stage: _Stage) -> None:
        """The results are the outputs. A kernel that has none is judged by the inputs that it writes."""
        rules, (_, inputs, written, restore) = self.rules, stage
        if rules.reference and self.expected is None:
            given = arrays.for_reference(inputs)
            changed = [value for param, value in zip(kernel.signature.inputs, given, strict=True) if param.written]
            self.expected = list(map(arrays.snapshot, as_list(rules.reference(*given)) or changed))
            restore()
        results = as_list(kernel.call_for_check(*inputs)) or written
        if self.expected is None:
            self._add_opinion(trial, results)
        elif rules.check:
            rules.check(results, self.expected)
        elif problem := self._mismatch(results, self.expected):
            raise ArgumentError(f"its result is wrong: {problem}")

    def _add_opinion(self, trial: Trial, results: Sequence[Any]) -> None:
        same = next((group for seen, group in self.opinions if not self._mismatch(results, seen)), None)
        if same is not None:
            same.append(trial)
        elif len(self.opinions) < _MOST_OPINIONS:
            self.opinions.append((list(map(arrays.snapshot, results)), [trial]))

    def _mismatch(self, ours: Sequence[Any], theirs: Sequence[Any]) -> str | None:
        if len(ours) != len(theirs):
            return f"it has {len(ours)} results, and the reference {len(theirs)}"
        tolerance = dataclasses.replace(self.rules.tolerance, forgives_unwritten=False)
        pairs = enumerate(zip(ours, theirs, strict=True))
        return next(filter(None, (tolerance.mismatch(f"result {at}", *pair) for at, pair in pairs)), None)

    def _vote(self, trials: Sequence[Trial]) -> None:
        """Puts out those that differ from a majority, and says so if there is none."""
        if len(self.opinions) < 2:
            return
        ran = [trial for trial in trials if not trial.error]
        majority = next((group for _, group in self.opinions if 2 * len(group) > len(ran)), ran)
        for trial in ran:
            if trial not in majority:
                trial.latency, trial.error = math.inf, ArgumentError("its result differs from that of most others")
        one, other = (dict(group[0].config) for _, group in self.opinions[:2])
        outcome = "Pass ref_prog to say which is right." if majority is ran else "The minority is left out."
        warnings.warn(f"{one} and {other} give different results. {outcome}", TuningWarning, stacklevel=2)


def _attempt_remotely(
    parcel: Parcel,
    target: str | None,
    options: Options,
    rules: Rules,
    inputs: list[Any] | None,
    exclusive: Callable[[Device | None], contextlib.AbstractContextManager[object]],
) -> tuple[float, float | None, list[Any] | None]:
    """Gives the two latencies and, where no reference has judged the results, samples of them."""
    kernel, search = JITKernel(parcel.program, target, options), Search(rules, lambda _: inputs)
    trial = Trial({}, kernel)
    variant = kernel.variant_for(*search.inputs_of(kernel))
    variant.resources()
    with exclusive(variant.device):
        search.rehearse([trial])
        if trial.error:
            raise trial.error
        search.qualify(trial, kernel)
        search.race([trial])
    results = [arrays.on_host(each).reshape(-1) for seen, _ in search.opinions for each in seen]
    samples = [each[:: len(each) // _SAMPLES | 1].copy() for each in results]
    return trial.latency, search.reference_latency, samples if search.opinions else None
