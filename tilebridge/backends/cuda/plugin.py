"""The CUDA backend's hooks. Each imports what it needs, so that loading a cached kernel imports no compiler."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from tilebridge.backends.cuda.targets import BACKEND, TARGETS
from tilebridge.core.ir import Instruction, Lowered
from tilebridge.core.options import Options
from tilebridge.core.target import AtomicRule, ShuffleRule, Target
from tilebridge.plugins.devices import Binary, Device, Entry, Launcher, Memory, Timer
from tilebridge.plugins.hooks import hookimpl

if TYPE_CHECKING:
    from tilebridge.core.copy_engines import CopyEngine
    from tilebridge.core.matrix_units import MatrixUnit
    from tilebridge.core.passes.interface import Pass
    from tilebridge.plugins.simulation import Model


@hookimpl
def tilebridge_targets() -> Sequence[Target]:
    return tuple(TARGETS.values())


@hookimpl
def tilebridge_atomics(target: Target) -> Sequence[AtomicRule] | None:
    if target.backend != BACKEND:
        return None
    from tilebridge.backends.cuda import atomics

    return atomics.rules(target)


@hookimpl
def tilebridge_shuffles(target: Target) -> Sequence[ShuffleRule] | None:
    if target.backend != BACKEND:
        return None
    from tilebridge.backends.cuda import shuffles

    return shuffles.rules(target)


@hookimpl
def tilebridge_copy_engines(target: Target) -> Sequence[CopyEngine] | None:
    if target.backend != BACKEND:
        return None
    from tilebridge.backends.cuda.bulk_copy import copy_engines

    return copy_engines(target)


@hookimpl
def tilebridge_matrix_units(target: Target) -> Sequence[MatrixUnit] | None:
    if target.backend != BACKEND:
        return None
    from tilebridge.backends.cuda.mma import matrix_units

    return matrix_units(target)


@hookimpl
def tilebridge_passes(target: Target) -> Sequence[Pass]:
    if target.backend != BACKEND:
        return ()
    from tilebridge.backends.cuda.reconverge import PASS

    return (PASS,)


@hookimpl
def tilebridge_instruction_models(target: Target) -> dict[type[Instruction], Model] | None:
    if target.backend != BACKEND:
        return None
    from tilebridge.backends.cuda.models import models

    return models(target)


@hookimpl
def tilebridge_emit(target: Target, lowered: Lowered, options: Options) -> str | None:
    if target.backend != BACKEND:
        return None
    from tilebridge.backends.cuda.emit import emit

    return emit(target, lowered, options)


@hookimpl
def tilebridge_compile(target: Target, source: str, lowered: Lowered, options: Options) -> Binary | None:
    if target.backend != BACKEND:
        return None
    from tilebridge.backends.cuda.compile import compile_source
    from tilebridge.backends.cuda.emit import symbol

    symbols = [symbol(position, kernel) for position, kernel in enumerate(lowered.kernels)]
    return compile_source(target, source, symbols, options)


@hookimpl
def tilebridge_toolchain(target: Target) -> str | None:
    if target.backend != BACKEND:
        return None
    from tilebridge.backends.cuda.compile import toolchain

    return toolchain()


@hookimpl
def tilebridge_devices(backend: str) -> Sequence[Device] | None:
    if backend != BACKEND:
        return None
    from tilebridge.backends.cuda.driver import devices

    return devices()


@hookimpl
def tilebridge_load(device: Device, image: bytes, entries: Sequence[Entry]) -> Sequence[Launcher] | None:
    if device.target.backend != BACKEND:
        return None
    from tilebridge.backends.cuda.launch import load

    return load(device, image, entries)


@hookimpl
def tilebridge_memory(device: Device) -> Memory | None:
    if device.target.backend != BACKEND:
        return None
    from tilebridge.backends.cuda.memory import DeviceMemory

    return DeviceMemory(device)


@hookimpl
def tilebridge_timer(device: Device) -> Timer | None:
    if device.target.backend != BACKEND:
        return None
    from tilebridge.backends.cuda.memory import EventTimer

    return EventTimer(device)
