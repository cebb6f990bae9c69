"""Runs jobs on a Dask cluster, each on a worker that has the target, and keeps timings on one device apart."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, ParamSpec, TypeVar

from tilebridge.core.errors import TargetError
from tilebridge.plugins.devices import Device
from tilebridge.runtime import destinations

Value = TypeVar("Value")
Arguments = ParamSpec("Arguments")

_ATTEMPTS = 3
"""A job that has outlived this many workers is taken to be what kills them."""


@contextlib.contextmanager
def exclusive(device: Device) -> Iterator[None]:
    """Waits until no other thread or process of this user holds the device. A process that dies lets go of it."""
    key = "-".join(map(str, device.place))
    path = os.path.join(tempfile.gettempdir(), f"tilebridge-{os.getuid()}-{key}.lock")
    file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield
    finally:
        os.close(file)


def present_targets() -> list[str]:
    """The target of each kind of device on this machine."""
    return list(dict.fromkeys(device.target.name for device in destinations.present()))


def _refusal(target: str) -> str:
    try:
        destinations.select(target, None)
    except TargetError as error:
        return error.message
    return ""


def _connect(address: str) -> Any:
    try:
        import distributed
    except ImportError:
        raise TargetError("a scheduler needs Dask", hint="Install it: pip install 'tilebridge[cluster]'.") from None
    try:
        return distributed.Client(address, timeout=10, set_as_default=False)
    except (OSError, ValueError) as error:
        raise TargetError(f"no Dask scheduler answers at {address!r}: {error}") from None


def cluster_targets(address: str) -> list[str]:
    """The targets that at least one worker has a device for."""
    with contextlib.closing(_connect(address)) as client:
        answers = client.run(present_targets, on_error="ignore")
    return sorted({target for answer in answers.values() for target in answer})


class ClusterExecutor(ThreadPoolExecutor):
    """Gives each worker that has `target` one job at a time. The job of a worker that dies goes to another.

    Dask alone would wait for ever once the last fitting worker is gone. Here the jobs fail after `patience` seconds.
    """

    exclusive = staticmethod(exclusive)
    """Tells the autotuner that the workers have the device, and how a job takes it."""

    def __init__(self, address: str, target: str, patience: float = 15) -> None:
        self._client = _connect(address)
        self._target = target
        self._patience = patience
        self._refusals: dict[str, str] = {}
        self._busy: set[str] = set()
        self._change = threading.Condition()
        self._last_seen = time.monotonic()
        if not (able := self._able()):
            self._client.close()
            raise self._nobody()
        super().__init__(len(able))

    def submit(
        self, fn: Callable[Arguments, Value], /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Future[Value]:
        return super().submit(self._run, functools.partial(fn, *args, **kwargs))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Without `wait`, the jobs that are running are abandoned."""
        super().shutdown(wait, cancel_futures=cancel_futures)
        self._client.close()

    def _able(self) -> list[str]:
        alive = list(self._client.nthreads())
        if new := [worker for worker in alive if worker not in self._refusals]:
            answers = self._client.run(_refusal, self._target, workers=new, on_error="return")
            self._refusals |= {worker: str(answer) for worker, answer in answers.items()}
        return [worker for worker in alive if self._refusals.get(worker) == ""]

    def _nobody(self) -> TargetError:
        hint = "\n".join(f"{worker}: {why or 'it has left'}" for worker, why in self._refusals.items())
        return TargetError(f"no worker has the target {self._target}", hint=hint)

    @contextlib.contextmanager
    def _idle_worker(self) -> Iterator[str]:
        with self._change:
            while not (idle := [worker for worker in self._able() if worker not in self._busy]):
                if not self._busy and time.monotonic() - self._last_seen > self._patience:
                    raise self._nobody()
                self._change.wait(0.5)
            self._busy.add(idle[0])
        try:
            yield idle[0]
        finally:
            with self._change:
                self._busy.remove(idle[0])
                self._last_seen = time.monotonic()
                self._change.notify()

    def _run(self, job: Callable[[], Value]) -> Value:
        from distributed import KilledWorker

        for _ in range(_ATTEMPTS):
            with self._idle_worker() as worker:
                future, ended = self._client.submit(job, workers=[worker], pure=False), threading.Event()
                future.add_done_callback(lambda _, ended=ended: ended.set())
                while worker in self._client.nthreads():
                    if ended.wait(0.5):
                        try:
                            value: Value = future.result(self._patience)
                        except (KilledWorker, TimeoutError):
                            if worker in self._client.nthreads():
                                raise
                        else:
                            return value
                future.cancel()
        raise TargetError(f"{_ATTEMPTS} workers in turn died while they ran this job")
