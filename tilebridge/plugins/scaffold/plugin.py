"""The backend's hooks. Only targets, emit, compile and load are required."""

from __future__ import annotations

import ctypes
import functools
import os
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tilebridge.plugins import sdk
from tilebridge.plugins.sdk import cfamily, dtypes, hookimpl, ir

from . import printer

tilebridge_interface = 1

TARGET = sdk.Target(backend="scaffold", arch="", lanes=32, shared_bytes=256 << 10)
_FLAGS = ("-O1", "-shared", "-fPIC", "-pthread", "-fno-strict-aliasing", "-Werror=implicit-function-declaration")
_SHARED_ALIGNMENT = 1024


@hookimpl
def tilebridge_targets() -> Sequence[sdk.Target]:
    return [TARGET]


@hookimpl
def tilebridge_emit(target: sdk.Target, lowered: ir.Lowered) -> str:
    return printer.emit(target, lowered)


def _cc(*arguments: str, source: str = "") -> str:
    try:
        done = subprocess.run(["cc", *arguments], input=source, capture_output=True, text=True)
    except FileNotFoundError:
        raise sdk.TargetError(f"{TARGET.name} needs a C compiler", hint="Put one on the PATH as `cc`.") from None
    if done.returncode:
        raise sdk.InternalError(f"cc refused the generated source:\n{done.stderr}")
    return done.stdout


@functools.cache
def _version() -> str:
    return _cc("--version")


@hookimpl
def tilebridge_toolchain() -> str:
    return _version()


@hookimpl
def tilebridge_compile(source: str, lowered: ir.Lowered) -> sdk.Binary:
    functions = [sdk.Function(cfamily.symbol(position, kernel)) for position, kernel in enumerate(lowered.kernels)]
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "kernels.so")
        _cc(*_FLAGS, "-xc", "-", "-o", str(library), "-lm", source=source)
        return sdk.Binary(library.read_bytes(), tuple(functions))


@hookimpl
def tilebridge_load(image: bytes, entries: Sequence[sdk.Entry]) -> Sequence[sdk.Launcher]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernels.so")
        path.write_bytes(image)
        library = ctypes.CDLL(str(path))
    return [functools.partial(_prepare, library, entry) for entry in entries]


def _prepare(
    library: ctypes.CDLL, entry: sdk.Entry, grid: tuple[int, int, int], arguments: Sequence[Any]
) -> sdk.Launch:
    """Packs the arguments once. The runtime calls the result for each launch, perhaps from several threads."""
    kinds = [np.uintp if name == sdk.POINTER else dtypes.DTYPES[name].numpy for name in entry.types]
    values = [np.array(value, kind) for value, kind in zip(arguments, kinds, strict=True)]

    def launch(stream: int) -> None:
        pointers = (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values))
        memory = np.empty(entry.shared_bytes + _SHARED_ALIGNMENT, np.uint8)
        shared = ctypes.c_void_p(memory.ctypes.data + -memory.ctypes.data % _SHARED_ALIGNMENT)
        sizes, failure = [*map(ctypes.c_long, grid), entry.threads], ctypes.c_char_p()
        if error := library.run(library[entry.symbol], pointers, *sizes, shared, ctypes.byref(failure)):
            raise sdk.TargetError(f"{entry.threads} threads could not start: {os.strerror(error)}")
        if failure.value:
            raise sdk.AssertionFailed(failure.value.decode())

    return launch
