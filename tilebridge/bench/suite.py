"""Runs the workloads on every target through an executor, and saves each result as it comes."""

from __future__ import annotations

import contextlib
import dataclasses
import re
import uuid
from collections.abc import Generator, Sequence
from concurrent.futures import Executor, Future, as_completed

from rich.console import Console

from tilebridge.bench import jobs, results, tables
from tilebridge.bench.contenders import LANGUAGES
from tilebridge.bench.method import Contents
from tilebridge.bench.results import Result
from tilebridge.bench.settings import Settings
from tilebridge.core.errors import ArgumentError, TargetError
from tilebridge.core.target import Target
from tilebridge.plugins import registry
from tilebridge.runtime import cluster, destinations


def matcher(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise ArgumentError(f"{pattern!r} is no regular expression: {error}") from None


def default_targets(settings: Settings) -> list[str]:
    """Every device present. A quick run also simulates the backends that have none."""
    if named := destinations.requested(None):
        return [named]
    if settings.scheduler:
        if not (found := cluster.cluster_targets(settings.scheduler)):
            raise TargetError("no worker has a device", hint="Start workers with tilebridge, or name a --target.")
        return found
    found = cluster.present_targets()
    for backend in registry.backends() if settings.quick else ():
        if not any(name.partition(":")[0] == backend for name in found):
            simulated = [each for each in registry.targets(backend) if _has_models(each)]
            names = [f"sim:{each.name}" for each in simulated]
            found += [destinations.SIMULATED] if destinations.SIMULATED in names else names[:1]
    return found or [destinations.SIMULATED]


def _has_models(target: Target) -> bool:
    return registry.hook.tilebridge_instruction_models(target=target) is not None


def _announce(target: str, contents: Contents, console: Console) -> list[Result]:
    """Says what will run, and gives a failed result for each source of workloads that is broken."""
    machine = next((each.machine for each in contents.blanks.values()), {"target": target})
    console.print(f"{len(contents.blanks)} workloads; {tables.describe(machine)}", soft_wrap=True)
    return [Result(source, error=why, machine=dict(machine)) for source, why in contents.broken.items()]


def _in_turn(todo: Sequence[jobs.Job], console: Console) -> Generator[tuple[Result, str]]:
    """Each result, and how far the run has come. One target at a time, so that none disturbs another's times."""
    for job in todo:
        contents = job.contents()
        yield from ((result, "-") for result in _announce(job.target, contents, console))
        names = list(contents.blanks)
        for at, name in enumerate(names):
            yield job.measure(name, names[at + 1 :]), f"{at + 1}/{len(names)}"
        jobs.finish(job)


def _spread(todo: Sequence[tuple[jobs.Job, Executor]], console: Console) -> Generator[tuple[Result, str]]:
    pending: dict[Future[Result], Result] = {}
    try:
        for job, executor in todo:
            contents = executor.submit(job.contents).result()
            yield from ((result, "-") for result in _announce(job.target, contents, console))
            pending |= {executor.submit(job.measure, name, ()): blank for name, blank in contents.blanks.items()}
        for at, future in enumerate(as_completed(pending)):
            try:
                result = future.result()
            except Exception as error:
                result = dataclasses.replace(pending[future], error=results.explain(error))
            yield result, f"{at + 1}/{len(pending)}"
    finally:
        for future in pending:
            future.cancel()


def run_suite(settings: Settings, console: Console | None = None, executor: Executor | None = None) -> list[Result]:
    """Runs each workload as a job of the executor, or of `settings.scheduler`; with neither, here and in turn."""
    console = console or Console(quiet=True)
    matcher(settings.pattern)
    if unknown := [each for each in settings.languages if each not in LANGUAGES]:
        raise ArgumentError(f"there is no language {unknown[0]!r}", hint=f"There are {' and '.join(LANGUAGES)}.")
    if settings.output:
        results.write(settings.output, None)
    targets = dict.fromkeys(settings.targets or default_targets(settings))
    todo = [jobs.Job(uuid.uuid4().hex, settings, target) for target in targets]
    found: list[Result] = []
    with contextlib.ExitStack() as stack:
        executors: list[Executor] = []
        for job in todo:
            stack.callback(jobs.finish, job)
            if executor:
                executors.append(executor)
            elif settings.scheduler:
                executors.append(remote := cluster.ClusterExecutor(settings.scheduler, job.target))
                stack.callback(remote.shutdown, wait=False, cancel_futures=True)
            else:
                destinations.resolve(job.target)
        stream = _spread(list(zip(todo, executors, strict=True)), console) if executors else _in_turn(todo, console)
        for result, position in stack.enter_context(contextlib.closing(stream)):
            found.append(result)
            if settings.output:
                results.save(settings.output, found)
            console.print(f"[{position}] {tables.progress(result)}", soft_wrap=True)
    if not found:
        raise ArgumentError(f"no workload for {', '.join(targets)} matches {settings.pattern!r}")
    return found
