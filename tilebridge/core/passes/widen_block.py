"""Gives a kernel more threads where its GEMMs want them, and nothing in it can tell how many it has.

Fewer threads than a group cannot use the group's matrix instructions, and fragments that overfill the registers spill.
"""

from __future__ import annotations

import dataclasses

from tilebridge.core import occupancy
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
_UNCOUNTED = (*TILE_STATEMENTS, Let, Store, If, For, While, Break, Continue, Return)


def widen_block(kernel: Kernel, context: Context) -> Kernel:
    engine = context.bulk_engine
    gemms = [stmt for stmt in walk.statements(kernel.body) if isinstance(stmt, Gemm)]
    if not (gemms and engine and engine.suits_roles):
        return kernel
    if _can_count(kernel.body) or kernel.thread in walk.used(kernel.body):
        return kernel
    group, threads, why = engine.group_threads, kernel.threads, ""
    rows = [gemm.sizes[0] * _THREADS_PER_ROW for gemm in gemms]
    if threads < group and all(each % group == 0 for each in rows):
        threads, why = group, "its GEMMs have rows for a whole group"
    if threads == group and all(each % (2 * group) == 0 for each in rows) and _spills(kernel, threads, context):
        # With more groups than two, and a producer, each thread has too few registers for one wide instruction.
        threads, why = 2 * group, "its fragments would spill"
    if threads == kernel.threads:
        return kernel
    context.note(kernel.span, f"the block has {threads} threads, and not {kernel.threads}: {why}")
    context.threads, context.thread = threads, Var.below("thread", threads)
    return dataclasses.replace(kernel, threads=threads, thread=context.thread)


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


def _spills(kernel: Kernel, threads: int, context: Context) -> bool:
    needed = occupancy.registers_needed(kernel.body, dataclasses.replace(context, threads=threads))
    return needed > context.target.registers_per_thread
