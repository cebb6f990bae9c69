"""The jobs that an executor runs. Those of one run share worker processes, which are replaced after a failure."""

from __future__ import annotations

import collections
import contextlib
import copy
import importlib.util
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

from tilebridge.bench.contenders import BASE, INTERPRETER, OWN, TILELANG
from tilebridge.bench.method import ROUNDS, Contents, Race
from tilebridge.bench.results import Result, Timing
from tilebridge.bench.settings import Settings
from tilebridge.bench.sites import Site
from tilebridge.core.errors import TargetError
from tilebridge.runtime.cluster import exclusive
from tilebridge.runtime.worker import Worker, WorkerError

Value = TypeVar("Value")

_OURS = ""
_IDLE_SECONDS = 10
"""A remote executor is not told that a run is over, so its processes end when no job has come for this long."""
_START_SECONDS = 120
_MOST_ASSISTANTS = 7


@dataclass(frozen=True, eq=False)
class Job:
    run: str
    """Tells one run of the suite from another."""
    settings: Settings
    target: str

    def contents(self) -> Contents:
        with _session(self) as session:
            return session.contents

    def measure(self, name: str, ahead: Sequence[str]) -> Result:
        """`ahead` names the workloads that will follow in this process, so that all compile side by side."""
        with _session(self) as session:
            site = session.contents.site
            with exclusive(site.device) if site.device and site.timed else contextlib.nullcontext():
                return session.measure(name, ahead)


def _open(settings: Settings, target: str, peer: str) -> object:
    if importlib.util.find_spec("torch") is None:
        raise TargetError("the benchmarks need PyTorch", hint="Install it: pip install torch.")
    from tilebridge.bench.runner import Runner

    return Runner.of_suite(settings, target, peer)


class _Session:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.lock = threading.Lock()
        self.users = 0
        self.idle: threading.Timer | None = None
        self._workers: dict[str, Worker] = {}
        self._spawned: list[Worker] = []
        self._contents: dict[str, Contents] = {}
        self._compiled: dict[str, set[str]] = {}
        self._cached: set[str] = set()
        self._alone: set[str] = set()
        """Those that failed while compiling ahead. They compile one workload at a time, to show which was the cause."""
        self._closed = False

    @property
    def contents(self) -> Contents:
        if _OURS not in self._contents:
            self._together(self._worker, [_OURS, *[TILELANG] * self._has_tilelang()])
        return self._contents[_OURS]

    def _together(self, step: Callable[[str], Value], peers: Sequence[str]) -> dict[str, Value]:
        with ThreadPoolExecutor() as pool:
            return dict(zip(peers, pool.map(step, peers), strict=True))

    def _has_tilelang(self) -> bool:
        settings = self.job.settings
        installed = settings.tilelang_python or importlib.util.find_spec("tilelang")
        if settings.tilelang and not installed:
            raise TargetError("TileLang is not installed", hint="Name an environment with --tilelang-python.")
        if settings.tilelang is not None or not installed:
            return bool(settings.tilelang)
        site = Site.of(self.job.target)
        return site.timed and not site.on_host

    def _worker(self, peer: str) -> Worker:
        if self._closed:
            raise TargetError("the run was stopped")
        if peer not in self._workers or not self._workers[peer].alive:
            self._workers[peer] = worker = self._spawn(peer)
            self._start(worker, peer)
            self._contents[peer], self._compiled[peer] = worker.contents(), set()
        self._workers[peer].timeout = self.job.settings.timeout
        return self._workers[peer]

    def _spawn(self, peer: str) -> Worker:
        python = self.job.settings.tilelang_python if peer == TILELANG else None
        worker = Worker(_START_SECONDS, python, {"TRITON_INTERPRET": str(int(peer == INTERPRETER))})
        self._spawned.append(worker)
        return worker

    def _start(self, worker: Worker, peer: str) -> None:
        worker.open(_open, self.job.settings, self.job.target, peer)
        worker.timeout = self.job.settings.timeout

    def _fill_caches(self, peer: str, names: Sequence[str]) -> None:
        """Every compiler here runs much Python, so on a large machine further processes share the work."""
        count = min((os.cpu_count() or 1) // 2 - 1, _MOST_ASSISTANTS, len(names) // 5)
        if count < 1 or self._contents[peer].site.destination.interpreter:
            return
        queue, assistants = collections.deque(names), [self._spawn(peer) for _ in range(count)]
        starting = set(assistants)

        def assist(worker: Worker) -> None:
            # Whatever stops an assistant will meet the main worker too, which reports it.
            with contextlib.suppress(WorkerError):
                self._start(worker, peer)
                starting.remove(worker)
                _compile_from(queue, worker)
            worker.close()

        with ThreadPoolExecutor(count) as pool:
            pool.map(assist, assistants)
            try:
                _compile_from(queue, self._workers[peer])
            finally:
                queue.clear()
                for worker in list(starting):
                    worker.close()

    def _compile(self, peer: str, name: str, ahead: Sequence[str]) -> Worker | WorkerError:
        try:
            worker = self._worker(peer)
            left = self._contents[peer].blanks.keys() - self._compiled[peer]
            names = [each for each in ([name] if peer in self._alone else [name, *ahead]) if each in left]
            if peer not in self._cached:
                self._cached.add(peer)
                self._fill_caches(peer, names)
            for step in (worker.submit, worker.wait):
                for each in names:
                    step(each)
            self._compiled[peer].update(names)
        except WorkerError as error:
            if peer in self._alone or not ahead:
                return error
            self._alone.add(peer)
            return self._compile(peer, name, ())
        return worker

    def measure(self, name: str, ahead: Sequence[str]) -> Result:
        if name not in self.contents.blanks:
            return Result(name, error="this worker does not have the workload")
        result = copy.deepcopy(self.contents.blanks[name])
        if name in self.contents.interpreted and self.contents.site.timed and self.contents.site.on_host:
            self._worker(INTERPRETER)
        peers = [peer for peer, contents in self._contents.items() if name in contents.blanks]
        ready = self._together(lambda peer: self._compile(peer, name, ahead), peers)
        workers = {peer: each for peer, each in ready.items() if isinstance(each, Worker)}
        machine = dict(result.machine)
        for contents in self._contents.values():
            machine = next(iter(contents.blanks.values()), result).machine | machine
        others = {peer: each for peer, each in workers.items() if peer != _OURS}
        result = self._race_past_peers(result, ready.pop(_OURS), others)
        _close_faulted(list(workers.values()))
        result.tried += [
            Timing(peer, error=each.message) for peer, each in ready.items() if isinstance(each, WorkerError)
        ]
        result.machine = {**result.machine, **machine}
        return result

    def _race_past_peers(self, blank: Result, ours: Worker | WorkerError, peers: dict[str, Worker]) -> Result:
        """A peer that hangs or ends our process is left out, and the race starts again in a new one."""
        failed: list[Timing] = []
        while isinstance(ours, Worker):
            result = self._race(copy.deepcopy(blank), ours, peers)
            if not (result.error and ours.step) or ours.step in (*OWN, BASE):
                result.error = f"{ours.step}: {result.error}" if result.error and ours.step else result.error
                result.tried += failed
                return result
            failed.append(Timing(ours.step, error=result.error))
            ours.close()
            if isinstance(ours := self._compile(_OURS, blank.name, ()), Worker):
                ours.leave_out(blank.name, [each.contender for each in failed])
        blank.error = f"while it compiled, {ours.message}"
        return blank

    def _race(self, result: Result, ours: Worker, peers: dict[str, Worker]) -> Result:
        if result.clock not in ("device", "launch"):
            # Each of its fresh processes has the timeout to itself.
            for worker in (ours, *peers.values()):
                worker.timeout *= 16
        try:
            race = Race(result.name, ours, peers)
            result = race.result
            for _ in range(ROUNDS):
                race.round()
        except WorkerError as error:
            result.error, result.best = error.message, []
        return result

    def close(self) -> None:
        self._closed = True
        for worker in self._spawned:
            worker.close()


def _compile_from(queue: collections.deque[str], worker: Worker) -> None:
    """Keeps two workloads in flight, so that one's Python overlaps the other's native compiler."""
    previous = ""
    with contextlib.suppress(IndexError):
        while True:
            worker.submit(name := queue.popleft())
            worker.wait(previous)
            previous = name
    worker.wait(previous)


def _close_faulted(workers: Sequence[Worker]) -> None:
    for worker in workers:
        try:
            worker.synchronize()
        except WorkerError:
            worker.close()


_sessions: dict[tuple[str, str], _Session] = {}
_sessions_lock = threading.Lock()


@contextlib.contextmanager
def _session(job: Job) -> Iterator[_Session]:
    with _sessions_lock:
        session = _sessions.setdefault((job.run, job.target), _Session(job))
        session.users += 1
        if session.idle:
            session.idle.cancel()
    try:
        with session.lock:
            yield session
    finally:
        with _sessions_lock:
            session.users -= 1
            if not session.users:
                session.idle = threading.Timer(_IDLE_SECONDS, finish, (job, False))
                session.idle.daemon = True
                session.idle.start()


def finish(job: Job, even_if_busy: bool = True) -> None:
    """Ends the worker processes that this process holds for a run."""
    with _sessions_lock:
        session = _sessions.get((job.run, job.target))
        if session is None or (session.users and not even_if_busy):
            return
        del _sessions[job.run, job.target]
    session.close()
