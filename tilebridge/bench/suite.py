"""Runs workloads in a worker process, which is replaced when one of them faults the device, crashes or hangs."""

from __future__ import annotations

import importlib.util
import multiprocessing
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from rich.console import Console

from tilebridge.bench import report
from tilebridge.bench.workload import Result
from tilebridge.core.errors import ArgumentError, TargetError
from tilebridge.runtime import destinations


@dataclass(frozen=True)
class Settings:
    pattern: str = ""
    target: str | None = None
    tilelang: bool = False
    quick: bool = False
    output: Path | None = None
    timeout: float = 45
    """The seconds that one workload may take. Compiling them all may take ten times that."""


def _work(settings: Settings, done: Sequence[str], pipe: Connection) -> None:
    """Sends the names of the workloads left, None when they are compiled, and then each result and whether to go on."""
    from tilebridge.bench.collection import collect
    from tilebridge.bench.method import Runner

    everything = collect(settings.quick).workloads.values()
    chosen = [each for each in everything if re.search(settings.pattern, each.name) and each.name not in done]
    pipe.send([each.name for each in chosen])
    runner = Runner(settings.target, settings.tilelang)
    runner.compile(chosen)
    pipe.send(None)
    for workload in chosen:
        result = runner.run(workload)
        try:
            runner.synchronize()
        except TargetError:
            pipe.send((result, False))
            return
        pipe.send((result, True))


def _receive(pipe: Connection, seconds: float) -> Any:
    if not pipe.poll(seconds):
        raise TimeoutError(f"it did not finish in {seconds:g} s")
    try:
        return pipe.recv()
    except EOFError:
        raise ChildProcessError("the worker process died") from None


def _session(settings: Settings, done: Sequence[str]) -> Iterator[tuple[Result, bool]]:
    """The results that one worker delivers, each with whether it is the last of the suite."""
    context = multiprocessing.get_context("spawn")
    pipe, far_end = context.Pipe(duplex=False)
    worker = context.Process(target=_work, args=(settings, done, far_end))
    worker.start()
    far_end.close()
    try:
        try:
            names = _receive(pipe, 10 * settings.timeout)
            _receive(pipe, 10 * settings.timeout)
        except OSError as error:
            raise TargetError(f"the workloads could not be compiled: {error}") from None
        if not names:
            raise ArgumentError(f"no workload matches {settings.pattern!r}")
        for name in names:
            try:
                result, healthy = _receive(pipe, settings.timeout)
            except OSError as error:
                result, healthy = Result(name, error=str(error)), False
            yield result, name == names[-1]
            if not healthy:
                return
        worker.join(5)
    finally:
        worker.kill()
        worker.join()


def run_suite(settings: Settings, console: Console) -> bool:
    """Whether every kernel of ours compiled and gave the right result."""
    try:
        re.compile(settings.pattern)
    except re.error as error:
        raise ArgumentError(f"{settings.pattern!r} is no regular expression: {error}") from None
    for module in ("torch", "tilelang") if settings.tilelang else ("torch",):
        if importlib.util.find_spec(module) is None:
            raise TargetError(f"these benchmarks need {module}", hint=f"Install it: pip install {module}.")
    machine = report.describe_machine(*destinations.select(settings.target, None), settings.quick)
    console.print(", ".join(f"{key}: {value}" for key, value in machine.items()), soft_wrap=True)
    results: list[Result] = []
    finished = False
    while not finished:
        for result, last in _session(settings, [each.name for each in results]):
            results.append(result)
            finished = last
            console.print(report.progress(result), soft_wrap=True)
            if settings.output:
                report.save(settings.output, machine, results)
    console.width = console.width if console.is_terminal else 200
    console.print(report.table(results))
    return not any(result.failures for result in results)
