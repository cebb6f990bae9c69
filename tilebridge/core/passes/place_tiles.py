"""Keeps each tile where its uses want it, whichever space the source names.

A pipeline's loop that only copies becomes a `Copy`, so that it can run ahead. So can a GEMM's operand that is loaded
into registers, once it is moved to shared memory. A product that passes through shared memory only to be the next
GEMM's left operand stays in registers.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Sequence

from tilebridge.core import loops, occupancy
from tilebridge.core.effects import accesses, own_accesses
from tilebridge.core.ir import Body, Buffer, Copy, For, Gemm, Kernel, Load, Parallel, Space, Stmt, Store, walk
from tilebridge.core.matrix_units import GemmPlan
from tilebridge.core.passes.context import Context
from tilebridge.core.passes.infer_layouts import overwrites
from tilebridge.core.passes.streams import is_load, trial_streams
from tilebridge.core.passes.tile_updates import box_of


def place_tiles(kernel: Kernel, context: Context) -> Kernel:
    if not any(isinstance(stmt, Gemm) for stmt in walk.statements(kernel.body)):
        return kernel
    pipelines = [stmt for stmt in walk.statements(kernel.body) if isinstance(stmt, For) and stmt.stages is not None]
    pipelined = set(walk.statements(pipelines))
    users: dict[Buffer, list[Stmt]] = collections.defaultdict(list)
    _note_users(kernel.body, users)
    viewed = {buffer.base for buffer in users}
    plain = {buffer: found for buffer, found in users.items() if not buffer.base and buffer not in viewed}
    if context.thrift.staged_loads and (context.bulk_engine or context.lane_engine):
        moved = {b: Space.SHARED for b, found in plain.items() if _is_loaded_operand(b, found, pipelined)}
        copies = {stmt: (copy,) for stmt in pipelined if (copy := _as_load(stmt, context))}
        kernel = _streamed(kernel, moved, copies, context)
    for buffer, found in plain.items():
        if buffer.space is Space.SHARED and _is_passed_product(buffer, found, users, context):
            trial = _in_spaces(kernel, {buffer: Space.FRAGMENT})
            if occupancy.registers_needed(trial.body, context) <= occupancy.fragment_budget(context):
                context.note(buffer.span, f"{buffer.name} stays in registers: it only feeds a GEMM")
                kernel = trial
    return kernel


def _note_users(body: Body, users: dict[Buffer, list[Stmt]]) -> None:
    """A parallel loop counts as one statement."""
    for stmt in body:
        for buffer in {
            each.buffer for each in (accesses([stmt]) if isinstance(stmt, Parallel) else own_accesses(stmt))
        }:
            users[buffer].append(stmt)
        for inner in () if isinstance(stmt, Parallel) else walk.bodies(stmt):
            _note_users(inner, users)


def _in_spaces(kernel: Kernel, spaces: dict[Buffer, Space]) -> Kernel:
    buffers = {buffer: dataclasses.replace(buffer, space=space) for buffer, space in spaces.items()}
    return dataclasses.replace(kernel, body=walk.Substitution({}, buffers).body(kernel.body))


def _as_load(loop: Stmt, context: Context) -> Copy | None:
    if not (isinstance(loop, Parallel) and len(loop.body) == 1 and isinstance(store := loop.body[0], Store)):
        return None
    if not isinstance(load := store.value, Load):
        return None
    source, dest = box_of(load.buffer, load.args, loop, context), box_of(store.buffer, store.indices, loop, context)
    if source is None or dest is None or not dest.is_whole or source.extents[-1:] in ((), (1,)):
        return None
    return copy if is_load(copy := Copy(source, dest, span=loop.span)) else None


def _is_loaded_operand(buffer: Buffer, users: Sequence[Stmt], pipelined: set[Stmt]) -> bool:
    def fits(stmt: Stmt) -> bool:
        if isinstance(stmt, Copy):
            source = stmt.source.buffer
            return stmt in pipelined and source.space is Space.GLOBAL and source.dtype is buffer.dtype
        return isinstance(stmt, Gemm) and stmt.c.buffer is not buffer

    return buffer.space is Space.FRAGMENT and all(map(fits, users))


def _streamed(kernel: Kernel, moved: dict[Buffer, Space], copies: dict[Stmt, tuple[Copy]], context: Context) -> Kernel:
    """Makes the changes if every load that they create can run ahead."""
    if not (moved or copies):
        return kernel
    trial = _in_spaces(dataclasses.replace(kernel, body=walk.transform(kernel.body, copies.get)), moved)
    before, after = (len(trial_streams(each, context)) for each in (kernel, trial))
    if after - before < len(moved) + len(copies):
        return kernel
    context.has_staged_loads = True
    for buffer in moved:
        context.note(buffer.span, f"{buffer.name} is in shared memory, so that its loads can run ahead")
    return trial


def _is_passed_product(
    buffer: Buffer, found: Sequence[Stmt], users: dict[Buffer, list[Stmt]], context: Context
) -> bool:
    """Whether each thread would hold just the elements that it must give to the GEMM."""
    gemms = [stmt for stmt in found if isinstance(stmt, Gemm)]
    if not gemms or len(gemms) == len(found) or buffer.dtype.bits != 16 or not context.bulk_engine:
        return False
    for gemm in gemms:
        plan = _plan(gemm, context)
        is_left = gemm.a == buffer.whole and not gemm.transpose_a and gemm.b.buffer is not buffer
        if not (is_left and plan and plan.queue and plan.a and plan.a.owners == context.threads):
            return False
    for writer in (stmt for stmt in found if stmt not in gemms):
        loop = loops.copy_loop(writer) if type(writer) is Copy else writer
        if not (isinstance(loop, Parallel) and len(loop.body) == 1 and overwrites(loop, buffer)):
            return False
        read = [each for each in accesses(loop.body) if each.buffer.space is Space.FRAGMENT]
        for access in read:
            makers = [s for s in users[access.buffer] if isinstance(s, Gemm) and s.c == access.buffer.whole]
            plans = [_plan(maker, context) for maker in makers]
            if access.region.origin != loop.vars or not plans or not all(plan and plan.queue for plan in plans):
                return False
        if not read:
            return False
    return True


def _plan(gemm: Gemm, context: Context) -> GemmPlan | None:
    plans = (unit.plan(gemm, context.threads, True) for unit in context.machine.matrix_units)
    return next((plan for plan in plans if isinstance(plan, GemmPlan)), None)
