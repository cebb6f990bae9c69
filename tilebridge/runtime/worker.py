"""An object in a process of its own, which may hang or crash without harm. No such process outlives its parent.

`multiprocessing` would not do: a Dask worker may have no such children, and a peer may need another interpreter.
"""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

from tilebridge.core.errors import TargetError, TileError


class WorkerError(TargetError):
    """The process died, hung, or raised."""


def explain(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"[:2000]


def command(code: str, python: str | None = None) -> list[str]:
    """Runs code that can import what we can. Another interpreter prefers its own packages, and borrows the rest."""
    paths = [*map(os.path.abspath, sys.path), str(Path(__file__).parents[2])]
    return [
        python or sys.executable,
        "-c",
        f"import sys; sys.path[{'len(sys.path)' * bool(python)}:] = {paths}\n{code}",
    ]


class Worker:
    """Call `open` first, with a function that makes the object. Its methods are then called as if they were ours."""

    def __init__(self, timeout: float, python: str | None = None, environment: Mapping[str, str] = {}) -> None:
        self.timeout = timeout
        self.step = ""
        """What the object last announced during the latest call."""
        self._pipe, far_end = Pipe()
        # A killed process leaves its temporary files behind, so they all go into one folder.
        self._folder = tempfile.mkdtemp(prefix="tilebridge-worker-")
        try:
            self._process = subprocess.Popen(
                command(f"from {__name__} import serve; serve({far_end.fileno()}, {self._folder!r})", python),
                stdin=subprocess.PIPE,
                stdout=2,
                env={**os.environ, "TMPDIR": self._folder, **environment},
                pass_fds=[far_end.fileno()],
                start_new_session=True,
            )
        except OSError as error:
            os.rmdir(self._folder)
            raise WorkerError(f"{python or sys.executable} cannot be started: {error.strerror}") from None
        finally:
            far_end.close()

    @property
    def alive(self) -> bool:
        return self._process.returncode is None

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return functools.partial(self._call, method)

    def _reply(self) -> tuple[Any, str] | None:
        self.step, deadline = "", time.monotonic() + self.timeout
        while self._pipe.poll(max(deadline - time.monotonic(), 0)):
            message: str | tuple[Any, str] = self._pipe.recv()
            if not isinstance(message, str):
                return message
            self.step = message
        return None

    def _call(self, method: str, *arguments: object) -> Any:
        try:
            self._pipe.send((method, arguments))
            reply = self._reply()
        except (EOFError, OSError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(1)
            self.close()
            status = self._process.returncode
            raise WorkerError(f"its process died: {signal.strsignal(-status) if status < 0 else status}") from None
        if reply is None:
            self.close()
            raise WorkerError(f"it did not finish in {self.timeout:g} s")
        value, failure = reply
        if failure:
            raise WorkerError(failure)
        return value

    def close(self) -> None:
        if self._process.stdin and not self._process.stdin.closed:
            with contextlib.suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.stdin.close()
        self._process.wait()
        shutil.rmtree(self._folder, ignore_errors=True)


_parents: list[Connection] = []


def announce(step: str) -> None:
    """Tells the parent, if this is a worker, what a call is doing. So it knows what hung or crashed."""
    for pipe in _parents:
        pipe.send(step)


def _end(folder: str) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)


def _follow_parent(lifeline: int, folder: str) -> None:
    os.read(lifeline, 1)
    _end(folder)


def serve(descriptor: int, folder: str) -> None:
    threading.Thread(target=_follow_parent, args=(os.dup(0), folder), daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.set_inheritable(descriptor, False)
    pipe, served = Connection(descriptor), None
    _parents.append(pipe)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            method, arguments = pipe.recv()
            value, failure = None, ""
            try:
                if method == "open":
                    served = arguments[0](*arguments[1:])
                else:
                    value = getattr(served, method)(*arguments)
            except Exception as error:
                failure = str(error) if isinstance(error, TileError) else explain(error)
            pipe.send((value, failure))
    _end(folder)
