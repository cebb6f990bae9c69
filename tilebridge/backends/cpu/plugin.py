"""The CPU backend's hooks. Each imports what it needs, so that loading a cached kernel imports no pass."""

from __future__ import annotations

from collections.abc import Sequence

from tilebridge.core.ir import AtomicOp, Guards, Lowered, Note, Program, Space
from tilebridge.core.ir.dtypes import DTYPES
from tilebridge.core.options import Options
from tilebridge.core.target import AtomicRule, Target
from tilebridge.plugins.devices import Binary, Device, Entry, Function, Launcher
from tilebridge.plugins.hooks import hookimpl

CPU = Target("cpu", "", lanes=32, shared_bytes=1 << 30, max_grid=((1 << 31) - 1, 65535, 65535), named_barriers=16)
"""Lowering fills in the host's vectors, which the cache key has through the toolchain."""


@hookimpl
def tilebridge_targets() -> Sequence[Target]:
    return (CPU,)


@hookimpl
def tilebridge_devices() -> Sequence[Device]:
    from tilebridge.backends.cpu import launch, toolchain

    return (Device(CPU, f"this host's CPU ({toolchain.host().cpu})", units=launch.cores()),)


@hookimpl
def tilebridge_atomics() -> Sequence[AtomicRule]:
    """What `memory.legalise_atomics` runs with no loop."""
    everything, whole = set(DTYPES.values()), {AtomicOp.LOAD, AtomicOp.STORE, AtomicOp.EXCHANGE, AtomicOp.CAS}
    return (
        AtomicRule(set(AtomicOp), {dtype for dtype in everything if dtype.is_integer}, {Space.GLOBAL}),
        AtomicRule(whole, everything, {Space.GLOBAL}),
        AtomicRule(set(AtomicOp), everything, {Space.SHARED}),
    )


@hookimpl
def tilebridge_obstacle(program: Program) -> Note | None:
    from tilebridge.backends.cpu.waiting import obstacle

    return obstacle(program)


@hookimpl
def tilebridge_lower(target: Target, program: Program, options: Options, guards: Guards) -> Lowered:
    from tilebridge.backends.cpu import lowering, toolchain

    return lowering.lower(target, toolchain.host(), program, options, guards)


@hookimpl
def tilebridge_emit(lowered: Lowered) -> str:
    from tilebridge.backends.cpu.emit import emit

    return emit(lowered)


@hookimpl
def tilebridge_compile(source: str, lowered: Lowered) -> Binary:
    from tilebridge.backends.cpu import emit, job, toolchain

    assembly = toolchain.assemble(source, toolchain.host())
    functions = tuple(Function(f"block{number}") for number in range(len(lowered.kernels)))
    return Binary(job.encode_image(emit.sites(lowered), assembly), functions, assembly)


@hookimpl
def tilebridge_toolchain() -> str:
    from tilebridge.backends.cpu import toolchain

    return toolchain.version()


@hookimpl
def tilebridge_load(image: bytes, entries: Sequence[Entry]) -> Sequence[Launcher]:
    from tilebridge.backends.cpu.launch import load

    return load(image, entries)
