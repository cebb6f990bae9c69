"""The CPU backend's hooks. Each imports what it needs, so that loading a cached kernel imports no pass."""

from __future__ import annotations

from collections.abc import Sequence

from tilebridge.core.ir import Guards, Lowered, Note, Program, ShuffleMode
from tilebridge.core.options import Options
from tilebridge.core.target import ShuffleRule, Target
from tilebridge.plugins.devices import Binary, Device, Entry, Function, Launcher
from tilebridge.plugins.hooks import hookimpl

CPU = Target("cpu", "", lanes=32, shared_bytes=1 << 30, max_grid=((1 << 31) - 1, 65535, 65535), named_barriers=16)
"""Lowering fills in the host's vectors, which the cache key has through the toolchain."""


@hookimpl
def tilebridge_targets() -> Sequence[Target]:
    return (CPU,)


@hookimpl
def tilebridge_devices(backend: str) -> Sequence[Device] | None:
    if backend != CPU.backend:
        return None
    from tilebridge.backends.cpu import launch, toolchain

    return (Device(CPU, f"this host's CPU ({toolchain.host().cpu})", units=launch.cores()),)


@hookimpl
def tilebridge_shuffles(target: Target) -> Sequence[ShuffleRule] | None:
    return (ShuffleRule(set(ShuffleMode)),) if target == CPU else None


@hookimpl
def tilebridge_obstacle(target: Target, program: Program) -> Note | None:
    if target != CPU:
        return None
    from tilebridge.backends.cpu.waiting import obstacle

    return obstacle(program)


@hookimpl
def tilebridge_lower(target: Target, program: Program, options: Options, guards: Guards) -> Lowered | None:
    if target != CPU:
        return None
    from tilebridge.backends.cpu import lowering, toolchain

    return lowering.lower(target, toolchain.host(), program, options, guards)


@hookimpl
def tilebridge_emit(target: Target, lowered: Lowered) -> str | None:
    if target != CPU:
        return None
    from tilebridge.backends.cpu.emit import emit

    return emit(lowered)


@hookimpl
def tilebridge_compile(target: Target, source: str, lowered: Lowered) -> Binary | None:
    if target != CPU:
        return None
    from tilebridge.backends.cpu import emit, job, toolchain

    assembly = toolchain.assemble(source, toolchain.host())
    functions = tuple(Function(f"block{number}") for number in range(len(lowered.kernels)))
    return Binary(job.encode_image(emit.sites(lowered), assembly), functions, assembly)


@hookimpl
def tilebridge_toolchain(target: Target) -> str | None:
    if target != CPU:
        return None
    from tilebridge.backends.cpu import toolchain

    return toolchain.version()


@hookimpl
def tilebridge_load(device: Device, image: bytes, entries: Sequence[Entry]) -> Sequence[Launcher] | None:
    if device.target != CPU:
        return None
    from tilebridge.backends.cpu.launch import load

    return load(image, entries)
