"""Runs a kernel's grid on the calling thread and on helpers, all outside the interpreter lock.

Each claims blocks from a counter in the launch's job, and the caller returns when all blocks are done. It never waits
for a helper to start, so a launch finishes even when the helpers are busy with another's. One that comes late finds
nothing left.
"""

from __future__ import annotations

import ctypes
import functools
import math
import os
import queue
import struct
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilebridge.backends.cpu import toolchain
from tilebridge.backends.cpu.job import Word, decode_image
from tilebridge.core.errors import ArgumentError
from tilebridge.core.ir.dtypes import DTYPES, INDEX
from tilebridge.plugins.devices import Entry, Launch, Launcher
from tilebridge.plugins.simulation import AssertionFailed
from tilebridge.runtime import environment

_WORK = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)
_PRINTER = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_void_p)
_SECONDS_PER_HELPER = 50e-6
"""About what it takes to wake one. A kernel gets as many as its latest launch had work for."""
_CHUNKS_PER_CORE = 16
_ALIGNMENT = 64


def cores() -> int:
    if (text := environment.threads()) is None:
        return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if not text.strip().isdecimal() or int(text) < 1:
        raise ArgumentError(f"TILEBRIDGE_NUM_THREADS is {text!r}", hint="Set it to a whole number, at least 1.")
    return int(text)


class _Arena(threading.local):
    """The memory of the block that a thread is running."""

    size = -1
    address = 0

    def reserve(self, size: int) -> int:
        if size > self.size:
            self.memory = np.zeros(size + _ALIGNMENT, np.uint8)
            self.size, self.address = size, -(-self.memory.ctypes.data // _ALIGNMENT) * _ALIGNMENT
        return self.address


class _Helpers:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """A forked process has none of its parent's threads."""
        self._tasks: queue.SimpleQueue[tuple[_Kernel, Any]] = queue.SimpleQueue()
        self._count = 0
        self._lock = threading.Lock()

    def invite(self, count: int, kernel: _Kernel, job: Any) -> None:
        if self._count < count:
            with self._lock:
                while self._count < count:
                    threading.Thread(target=self._serve, name="tilebridge-cpu", daemon=True).start()
                    self._count += 1
        for _ in range(count):
            self._tasks.put((kernel, job))

    def _serve(self) -> None:
        while True:
            kernel, job = self._tasks.get()
            kernel.module.work(job, _arena.reserve(kernel.entry.shared_bytes), 0)


_arena, _helpers = _Arena(), _Helpers()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_helpers.reset)


class _Module:
    def __init__(self, image: bytes) -> None:
        self.sites, assembly = decode_image(image)
        address, self._code = toolchain.load(assembly)
        self.work: Callable[[Any, int, int], None] = _WORK(address)
        self.printer = _PRINTER(functools.partial(_print, self.sites))


def _print(sites: list[Any], number: int, address: int) -> None:
    texts = []
    for is_text, part in sites[number].parts:
        if not is_text:
            (value,) = struct.unpack_from(part, ctypes.string_at(address, 8))
            part, address = f"{value:g}" if isinstance(value, float) else str(value), address + 8
        texts.append(part)
    print("".join(texts) + "\n", end="")


class _Kernel:
    def __init__(self, module: _Module, number: int, entry: Entry) -> None:
        self.module, self.number, self.entry = module, number, entry
        self.floats = [name in DTYPES and DTYPES[name].is_float for name in entry.types]
        self.format = struct.Struct(f"{Word.ARGUMENTS:d}q{''.join('d' if each else 'q' for each in self.floats)}")
        self.job_type = ctypes.c_int64 * (Word.ARGUMENTS + len(entry.types))
        self.printer = ctypes.cast(module.printer, ctypes.c_void_p).value or 0

    def __call__(self, grid: tuple[int, int, int], arguments: Sequence[Any], /) -> Launch:
        blocks, available = math.prod(grid), cores()
        head = [0] * Word.ARGUMENTS
        head[Word.KERNEL], head[Word.BLOCKS], head[Word.PRINTER] = self.number, blocks, self.printer
        head[Word.WIDTH], head[Word.HEIGHT] = grid[:2]
        head[Word.CHUNK] = max(blocks // (available * _CHUNKS_PER_CORE), 1)
        words = [
            value if is_float else INDEX.wrap(int(value))
            for value, is_float in zip(arguments, self.floats, strict=True)
        ]
        template, most = self.format.pack(*head, *words), min(available, blocks) - 1
        work, fresh, size = self.module.work, self.job_type.from_buffer_copy, self.entry.shared_bytes
        wanted = most

        def launch(_: int) -> None:
            nonlocal wanted
            job, helpers, arena = fresh(template), wanted, _arena.reserve(size)
            start = time.perf_counter()
            try:
                if helpers:
                    _helpers.invite(helpers, self, job)
                    start = time.perf_counter()
            finally:  # Once a helper may have begun, even an interrupt must wait: the arrays are in use.
                work(job, arena, 1)
            wanted = min(int((time.perf_counter() - start) * (helpers + 1) / _SECONDS_PER_HELPER), most)
            if job[Word.FAULT]:
                site = self.module.sites[job[Word.FAULT] - 1]
                raise AssertionFailed(f"an assertion fails: {site.parts[0][1]}".removesuffix(": "), site.span)

        return launch


def load(image: bytes, entries: Sequence[Entry]) -> Sequence[Launcher]:
    module = _Module(image)
    return [_Kernel(module, number, entry) for number, entry in enumerate(entries)]
