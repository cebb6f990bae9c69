"""The HIP backend's hooks. A module is imported when it is first asked for, so a cached kernel loads no compiler."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from typing import Any

from tilebridge.backends.hip.targets import BACKEND, TARGETS
from tilebridge.core.ir import Lowered
from tilebridge.core.options import Options
from tilebridge.core.target import Target
from tilebridge.plugins.devices import Device, Entry
from tilebridge.plugins.hooks import hookimpl


def _ask(backend: str, module: str, function: str, *arguments: object) -> Any:
    """What a function of this package answers, or None if the question is about another backend."""
    if backend != BACKEND:
        return None
    return getattr(importlib.import_module(f"{__package__}.{module}"), function)(*arguments)


@hookimpl
def tilebridge_targets() -> Sequence[Target]:
    return tuple(TARGETS.values())


@hookimpl
def tilebridge_passes(target: Target) -> Any:
    return _ask(target.backend, "passes", "passes") or ()


@hookimpl
def tilebridge_atomics(target: Target) -> Any:
    return _ask(target.backend, "atomics", "rules", target)


@hookimpl
def tilebridge_shuffles(target: Target) -> Any:
    return _ask(target.backend, "shuffles", "rules")


@hookimpl
def tilebridge_copy_engines(target: Target) -> Any:
    return _ask(target.backend, "bulk_copy", "copy_engines", target)


@hookimpl
def tilebridge_matrix_units(target: Target) -> Any:
    return _ask(target.backend, "mma", "matrix_units", target)


@hookimpl
def tilebridge_instruction_models(target: Target) -> Any:
    return _ask(target.backend, "models", "models", target)


@hookimpl
def tilebridge_emit(target: Target, lowered: Lowered, options: Options) -> Any:
    return _ask(target.backend, "emit", "emit", target, lowered, options)


@hookimpl
def tilebridge_compile(target: Target, source: str, lowered: Lowered, options: Options) -> Any:
    return _ask(target.backend, "compile", "compile_source", target, source, lowered, options)


@hookimpl
def tilebridge_toolchain(target: Target) -> Any:
    return _ask(target.backend, "compile", "version")


@hookimpl
def tilebridge_devices(backend: str) -> Any:
    return _ask(backend, "driver", "devices")


@hookimpl
def tilebridge_load(device: Device, image: bytes, entries: Sequence[Entry]) -> Any:
    return _ask(device.target.backend, "launch", "load", device, image, entries)


@hookimpl
def tilebridge_memory(device: Device) -> Any:
    return _ask(device.target.backend, "memory", "memory", device)


@hookimpl
def tilebridge_timer(device: Device) -> Any:
    return _ask(device.target.backend, "memory", "timer", device)
