"""Runs the workloads on every target through an executor, and saves each result as it comes."""

from __future__ import annotations

import contextlib
import dataclasses
import queue
import re
import uuid
from collections.abc import Generator, Mapping, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor

from rich.console import Console

from tilebridge.bench import jobs, results, tables
from tilebridge.bench.contenders import LANGUAGES
from tilebridge.bench.method import Contents
from tilebridge.bench.results import Result
from tilebridge.bench.settings import Settings
from tilebridge.bench.sites import Site
from tilebridge.core.errors import ArgumentError, TargetError
from tilebridge.core.target import Target
from tilebridge.plugins import registry
from tilebridge.runtime import cluster, destinations
from tilebridge.runtime.worker import explain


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


def _run(batch: Mapping[jobs.Job, Executor], own: bool, console: Console) -> Generator[tuple[Result, str]]:
    """Each result as it comes, and how far the batch is. Our `own` executors keep a target's jobs in one process."""
    pending: dict[Future[Result], Result] = {}
    finished: queue.SimpleQueue[Future[Result]] = queue.SimpleQueue()
    try:
        for job, listing in [(job, executor.submit(job.contents)) for job, executor in batch.items()]:
            contents = listing.result()
            yield from ((result, "-") for result in _announce(job.target, contents, console))
            names = list(contents.blanks)
            for at, name in enumerate(names):
                future = batch[job].submit(job.measure, name, names[at + 1 :] if own else ())
                pending[future] = contents.blanks[name]
                future.add_done_callback(finished.put)
        for at in range(len(pending)):
            future = finished.get()
            try:
                result = future.result()
            except Exception as error:
                result = dataclasses.replace(pending[future], error=explain(error))
            where = f" {result.machine.get('target', '')}" if len(batch) > 1 else ""
            yield result, f"{at + 1}/{len(pending)}{where}"
    finally:
        for future in pending:
            future.cancel()
        for job in batch:
            jobs.finish(job)


def _batches(
    settings: Settings, todo: Sequence[jobs.Job], executor: Executor | None, stack: contextlib.ExitStack
) -> list[dict[jobs.Job, Executor]]:
    """The targets that may run at once. Here, one that is timed has the machine to itself."""
    if executor:
        return [dict.fromkeys(todo, executor)]
    executors: dict[jobs.Job, Executor] = {}
    for job in todo:
        address = settings.scheduler
        executors[job] = cluster.ClusterExecutor(address, job.target) if address else ThreadPoolExecutor(1)
        stack.callback(executors[job].shutdown, wait=False, cancel_futures=True)
    alone = [] if settings.scheduler else [job for job in todo if Site.of(job.target).timed or settings.time_compiles]
    return [*({job: executors.pop(job)} for job in alone), executors]


def run_suite(settings: Settings, console: Console | None = None, executor: Executor | None = None) -> list[Result]:
    """Runs each workload as a job of the executor, or of `settings.scheduler`; with neither, on this machine."""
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
        for batch in _batches(settings, todo, executor, stack):
            stream = _run(batch, not (executor or settings.scheduler), console)
            for result, position in stack.enter_context(contextlib.closing(stream)):
                found.append(result)
                if settings.output:
                    results.save(settings.output, found)
                console.print(f"[{position}] {tables.progress(result)}", soft_wrap=True)
    if not found:
        raise ArgumentError(f"no workload for {', '.join(targets)} matches {settings.pattern!r}")
    return found
