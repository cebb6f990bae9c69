"""The passes in order, and the driver that takes a program through them."""

from __future__ import annotations

import dataclasses
import graphlib
import itertools
import time
from collections.abc import Callable, Sequence

from tilebridge.core.effects import Mode, accesses
from tilebridge.core.errors import InternalError, ResourceError
from tilebridge.core.ir import (
    Buffer,
    Descriptor,
    Guards,
    Issue,
    Kernel,
    Lowered,
    Program,
    SizeFacts,
    Space,
    ThreadKernel,
    Var,
    walk,
)
from tilebridge.core.options import Options
from tilebridge.core.passes import contention
from tilebridge.core.passes.allocate_shared import allocate_shared
from tilebridge.core.passes.atomics import legalise_atomics
from tilebridge.core.passes.canonicalise import canonicalise
from tilebridge.core.passes.choose_copies import choose_copies
from tilebridge.core.passes.choose_gemms import choose_gemms
from tilebridge.core.passes.context import Context, Thrift
from tilebridge.core.passes.defer_sums import defer_sums
from tilebridge.core.passes.divergence import check_convergence
from tilebridge.core.passes.expand_folds import expand_folds
from tilebridge.core.passes.form_rings import form_rings
from tilebridge.core.passes.hoist_costly import hoist_costly
from tilebridge.core.passes.infer_layouts import infer_layouts
from tilebridge.core.passes.interface import Pass, Phase
from tilebridge.core.passes.lower_rings import lower_rings
from tilebridge.core.passes.lower_tiles import lower_tiles
from tilebridge.core.passes.order_blocks import order_blocks
from tilebridge.core.passes.order_gemms import order_gemms
from tilebridge.core.passes.overlap_gemms import overlap_gemms
from tilebridge.core.passes.pair_blocks import pair_blocks
from tilebridge.core.passes.place_barriers import place_barriers
from tilebridge.core.passes.place_tiles import place_tiles
from tilebridge.core.passes.place_waits import place_waits
from tilebridge.core.passes.read_early import read_early
from tilebridge.core.passes.roles.concurrent import passes_for
from tilebridge.core.passes.roles.merge import merge_roles
from tilebridge.core.passes.settle_masks import settle_masks
from tilebridge.core.passes.shuffles import legalise_shuffles, shuffle_through_memory
from tilebridge.core.passes.size_block import size_block
from tilebridge.core.passes.specialise import specialise
from tilebridge.core.passes.stage_loads import stage_loads
from tilebridge.core.passes.start_loads import start_loads
from tilebridge.core.passes.take_turns import take_turns
from tilebridge.core.target import Machine

Observer = Callable[[str, Kernel, float], None]

_WINDOWS = (1 << 15, 1 << 13, 1 << 10)
"""The values of `Thrift.window` to try."""

_BUILT_IN = {
    Phase.TILE: (
        merge_roles,
        specialise,
        size_block,
        canonicalise,
        check_convergence,
        shuffle_through_memory,
        settle_masks,
    ),
    Phase.SCHEDULE: (
        place_tiles,
        stage_loads,
        choose_gemms,
        form_rings,
        order_blocks,
        start_loads,
        choose_copies,
        infer_layouts,
        defer_sums,
        overlap_gemms,
        order_gemms,
        read_early,
        place_waits,
        expand_folds,
        allocate_shared,
        place_barriers,
        take_turns,
        pair_blocks,
        lower_rings,
        lower_tiles,
    ),
    Phase.THREAD: (legalise_atomics, legalise_shuffles, hoist_costly),
}


def ordered(extra: Sequence[Pass]) -> list[Pass]:
    """All passes. Within its phase, one that names no neighbour runs after the built-in ones; ties go by name."""
    built_in = [Pass(run.__name__, phase, run) for phase, runs in _BUILT_IN.items() for run in runs]
    passes = {each.name: each for each in (*built_in, *contention.PASSES, *extra)}
    earlier = {name: {other for other in each.after if other in passes} for name, each in passes.items()}
    for first, second in itertools.pairwise(built_in):
        earlier[second.name].add(first.name)
    for each in passes.values():
        earlier[each.name].update(other.name for other in passes.values() if other.phase < each.phase)
        for other in set(each.before) & set(passes):
            earlier[other].add(each.name)
    sorter, order = graphlib.TopologicalSorter(earlier), []
    try:
        sorter.prepare()
    except graphlib.CycleError as cycle:
        raise InternalError(f"these passes must each run before the next: {', '.join(cycle.args[1])}") from None
    ready: list[str] = []
    while sorter.is_active():
        ready = sorted([*ready, *sorter.get_ready()], key=lambda name: (passes[name] not in built_in, name))
        order.append(passes[ready.pop(0)])
        sorter.done(order[-1].name)
    return order


def lower(
    program: Program,
    machine: Machine,
    options: Options,
    guards: Guards | None = None,
    passes: Sequence[Pass] = (),
    observe: Observer | None = None,
) -> Lowered:
    """One variant of a program at thread level. With no guards: aligned, separate tensors of ordinary sizes."""
    guards = guards or Guards(tuple(SizeFacts() for _ in program.sizes))
    order = ordered(passes)
    kernels, notes = [], []
    for kernel in program.kernels:
        if kernel.threads > machine.target.max_threads:
            most = f"{machine.target.name} allows {machine.target.max_threads}"
            raise ResourceError(
                f"the block has {kernel.threads} threads, and {most}", kernel.span, "Use fewer threads."
            )
        thrift: Thrift | None = Thrift()
        while thrift is not None:
            context = Context(machine, options, guards, program, kernel.thread, kernel.threads, thrift)
            try:
                kernels.append(launchable(_run(order, kernel, context, observe), context))
                break
            except ResourceError:
                thrift = _thriftier(context)
                if thrift is None:
                    raise
        if context.thrift.fewer_stages:
            context.note(
                kernel.span, f"pipelines have {context.deepest_ring or 1} stages: more do not fit in shared memory"
            )
        notes += context.notes
    return Lowered(program, guards, tuple(kernels), tuple(notes))


def _run(order: Sequence[Pass], kernel: Kernel, context: Context, observe: Observer | None) -> Kernel:
    for each in passes_for(order, kernel, context):
        start = time.perf_counter()
        kernel = each.run(kernel, context)
        if observe:
            observe(each.name, kernel, time.perf_counter() - start)
    return kernel


def _thriftier(context: Context) -> Thrift | None:
    """The next thing to give up after running out of shared memory, cheapest first."""
    thrift = context.thrift
    if context.extra_stages:
        return dataclasses.replace(thrift, extra_stages=False)
    if context.is_persistent:
        return dataclasses.replace(thrift, persistent=False)
    if thrift.staged_stores and context.has_staged_stores:
        return dataclasses.replace(thrift, staged_stores=False)
    lean = Thrift(extra_stages=False, staged_loads=False, producer=thrift.producer, window=thrift.window)
    if context.has_staged_loads:
        return lean
    if context.deepest_ring > 1:
        return dataclasses.replace(lean, fewer_stages=thrift.fewer_stages + max(context.deepest_ring // 16, 1))
    if thrift.producer and context.workers_barrier is not None:
        return dataclasses.replace(lean, producer=False)
    smaller = [size for size in _WINDOWS if size < min(thrift.window, context.largest_exchange)]
    return dataclasses.replace(lean, window=smaller[0]) if smaller else None


def launchable(kernel: Kernel, context: Context) -> ThreadKernel:
    """Collects the kernel's arguments, and puts its launch plan in terms of the program's own."""
    everything = list(walk.statements(kernel.body))
    operands = [operand for stmt in everything if isinstance(stmt, Issue) for operand in stmt.operands]
    descriptors = list(dict.fromkeys(operand for operand in operands if isinstance(operand, Descriptor)))
    buffers = list(dict.fromkeys(buffer.storage for buffer in walk.buffers(kernel.body)))
    tensors = [buffer for buffer in buffers if buffer.space is Space.GLOBAL]
    bound = {kernel.thread, context.wave, *kernel.blocks, *(var for stmt in everything for var in walk.bound(stmt))}
    scalars = sorted(walk.used(kernel.body) - bound, key=lambda var: var.order)
    named: list[Buffer | Var] = [*tensors, *scalars, *(descriptor.buffer for descriptor in descriptors)]

    def origin(item: Buffer | Var) -> Buffer | Var:
        return origin(context.origins[item]) if item in context.origins else item

    return ThreadKernel(
        name=kernel.name,
        arguments=(*tensors, *scalars, *descriptors),
        origins={item: origin(item) for item in named},
        written=frozenset(a.buffer.storage for a in accesses(kernel.body) if a.mode is not Mode.READ) & set(tensors),
        grid=tuple(map(context.at_launch, kernel.grid)),
        units=context.units,
        blocks=kernel.blocks,
        threads=kernel.threads,
        thread=kernel.thread,
        wave=context.wave,
        body=kernel.body,
        shared={context.flat(buffer): offset for buffer, offset in context.shared_offsets.items()},
        shared_bytes=context.shared_bytes,
        resident_blocks=context.resident_blocks,
        cluster=context.cluster,
        span=kernel.span,
    )
