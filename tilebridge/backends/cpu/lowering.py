"""The steps from a tile program to one that a single core runs, a block at a time."""

from __future__ import annotations

import dataclasses
import time

from tilebridge.backends.cpu.folds import expand_copies, expand_folds
from tilebridge.backends.cpu.fuse import fuse_loops
from tilebridge.backends.cpu.gemm import expand_gemms
from tilebridge.backends.cpu.memory import flatten, legalise_atomics
from tilebridge.backends.cpu.threads import split_threads
from tilebridge.backends.cpu.toolchain import Host
from tilebridge.backends.cpu.vectorise import vectorise
from tilebridge.core.errors import ResourceError
from tilebridge.core.ir import Guards, Kernel, Lowered, Program, Space, ThreadKernel, walk
from tilebridge.core.lowering import launchable, ordered
from tilebridge.core.options import Options
from tilebridge.core.passes.context import Context
from tilebridge.core.passes.interface import Pass, Phase
from tilebridge.core.target import Target
from tilebridge.plugins import registry

_OWN = (expand_copies, fuse_loops, expand_folds, split_threads, expand_gemms, flatten, vectorise, legalise_atomics)
_LARGEST_ON_STACK = 512
"""In bytes. LLVM can keep such a buffer in registers. The others are in the arena that each core has."""
_CACHE_LINE = 64


def lower(target: Target, host: Host, program: Program, options: Options, guards: Guards) -> Lowered:
    """The core's passes of the tile phase come first, with those of plugins."""
    tuned = dataclasses.replace(target, vector_bytes=host.vector_bytes, registers_per_thread=host.vector_registers)
    machine = dataclasses.replace(registry.machine(target), target=tuned)
    passes = [each for each in ordered(registry.passes(target)) if each.phase is Phase.TILE]
    passes = [
        each for each in passes if each.name != "shuffle_through_memory"
    ]  # `split_threads` takes partial ones too.
    passes += [Pass(f"cpu.{run.__name__}", Phase.SCHEDULE, run) for run in _OWN]
    kernels, notes = [], []
    for kernel in program.kernels:
        context = Context(machine, options, guards, program, kernel.thread, kernel.threads)
        for each in passes:
            start = time.perf_counter()
            kernel = each.run(kernel, context)
            registry.hook.tilebridge_after_pass(name=each.name, kernel=kernel, seconds=time.perf_counter() - start)
        kernels.append(_with_arena(kernel, context))
        notes += context.notes
    return Lowered(program, guards, tuple(kernels), tuple(notes))


def _with_arena(kernel: Kernel, context: Context) -> ThreadKernel:
    offsets, size = {}, 0
    for buffer in dict.fromkeys(buffer.storage for buffer in walk.buffers(kernel.body)):
        if buffer.space is not Space.GLOBAL and buffer.size * buffer.dtype.bytes > _LARGEST_ON_STACK:
            offsets[buffer] = size
            # One line more, so that equal tiles do not fall on the same sets of the cache.
            size += -(-buffer.size * buffer.dtype.bytes // _CACHE_LINE) * _CACHE_LINE + _CACHE_LINE
    if size > context.target.shared_bytes:
        message = f"a block's buffers take {size} bytes, and cpu allows {context.target.shared_bytes}"
        raise ResourceError(message, kernel.span, "Use smaller tiles.")
    return dataclasses.replace(launchable(kernel, context), shared=offsets, shared_bytes=size)
