"""Chooses how many threads a block has, where nothing in the kernel can tell.

Fewer threads than a group cannot use the group's matrix instructions, and fragments that overfill the registers spill.
Threads beyond those that the work can use are better spent on further blocks.
"""

from __future__ import annotations

import dataclasses
import math

from tilebridge.core import occupancy
from tilebridge.core.effects import declared
from tilebridge.core.ir import (
    TILE_STATEMENTS,
    Atomic,
    Barrier,
    Body,
    Break,
    Continue,
    For,
    Gemm,
    If,
    Kernel,
    Let,
    Parallel,
    Reduce,
    Return,
    Space,
    Store,
    Var,
    While,
    walk,
)
from tilebridge.core.passes.context import Context

_THREADS_PER_ROW = 2
"""Up to this many, each wave holds whole rows of a product."""
_FEWEST_WAVES = 2
"""A multiprocessor holds half as many blocks as waves."""
_MANY = 4
"""Blocks for each multiprocessor."""
_UNCOUNTED = (*TILE_STATEMENTS, Let, Store, If, For, While, Break, Continue, Return)


def size_block(kernel: Kernel, context: Context) -> Kernel:
    engine = context.bulk_engine
    if not (engine and engine.suits_roles) or _can_count(kernel.body) or kernel.thread in walk.used(kernel.body):
        return kernel
    gemms = [stmt for stmt in walk.statements(kernel.body) if isinstance(stmt, Gemm)]
    threads, why = _for_gemms(kernel, gemms, engine.group_threads, context) if gemms else _for_points(kernel, context)
    if threads == kernel.threads:
        return kernel
    context.note(kernel.span, f"the block has {threads} threads, and not {kernel.threads}: {why}")
    context.threads, context.thread = threads, Var.below("thread", threads)
    return dataclasses.replace(kernel, threads=threads, thread=context.thread)


def _for_gemms(kernel: Kernel, gemms: list[Gemm], group: int, context: Context) -> tuple[int, str]:
    wanted = {gemm.sizes[0] * _THREADS_PER_ROW for gemm in gemms}
    if any(each % group for each in wanted):
        return kernel.threads, ""
    needed = occupancy.registers_needed(kernel.body, dataclasses.replace(context, threads=group))
    most = context.target.registers_per_thread
    if kernel.threads <= group and needed > most and not any(each % (2 * group) for each in wanted):
        # With more groups than two, and a producer, each thread has too few registers for one wide instruction.
        return 2 * group, "its fragments would spill"
    if kernel.threads < group:
        return group, "its GEMMs have rows for a whole group"
    folds = any(isinstance(stmt, Reduce) and stmt.axis for stmt in walk.statements(kernel.body))
    if folds and wanted == {group} and 2 * needed <= most and _has_many_small_blocks(kernel, context):
        return group, "more groups would split the rows that it reduces"
    return kernel.threads, ""


def _for_points(kernel: Kernel, context: Context) -> tuple[int, str]:
    everything = list(walk.statements(kernel.body))
    points = [math.prod(extent.high for extent in stmt.extents) for stmt in everything if isinstance(stmt, Parallel)]
    points += [math.prod(access.region.extents) for stmt in everything for access in declared(stmt)]
    lanes = context.target.lanes
    enough = max(-(-max(points, default=1) // lanes), _FEWEST_WAVES) * lanes
    is_idle = 2 * enough <= kernel.threads and not any(isinstance(stmt, Atomic) for stmt in everything)
    if is_idle and _has_many_small_blocks(kernel, context):
        return enough, "the others would only keep further blocks out"
    return kernel.threads, ""


def _has_many_small_blocks(kernel: Kernel, context: Context) -> bool:
    """Whether each multiprocessor would make up for smaller blocks with more of them."""
    shared = sum(occupancy.footprint(each, context) for each in walk.buffers(kernel.body) if each.space is Space.SHARED)
    blocks = math.prod(extent.low for extent in kernel.grid)
    return blocks >= _MANY * context.target.usual_units and 2 * shared <= occupancy.shared_share(_MANY, context)


def _can_count(body: Body, in_parallel: bool = False) -> bool:
    """Whether the results may depend on how many threads run the body."""
    for stmt in body:
        is_free = isinstance(stmt, _UNCOUNTED) or (isinstance(stmt, Barrier) and stmt.name is None)
        if not (is_free or (in_parallel and isinstance(stmt, Atomic))):
            return True
        if in_parallel and isinstance(stmt, Store) and stmt.buffer.space is Space.LOCAL:
            return True
        if any(_can_count(inner, in_parallel or isinstance(stmt, Parallel)) for inner in walk.bodies(stmt)):
            return True
    return False
