"""Joins neighbouring loops over one box, so that arithmetic overlaps the wait for memory.

Two loops may join if each cell that one writes and the other touches belongs to one point: both index it by just their
own variables. Loops with bounds checks stay apart, since each has its own range of vectors that need none.
"""

from __future__ import annotations

import dataclasses

from tilebridge.core.addressing import in_bounds
from tilebridge.core.effects import accesses
from tilebridge.core.ir import TRUE, Body, Buffer, Kernel, Let, Parallel, Space, Stmt, Store, walk
from tilebridge.core.passes.context import Context
from tilebridge.core.passes.divergence import Divergence

_MOST_STATEMENTS = 16


def is_plain(stmt: Stmt, context: Context) -> bool:
    """Whether it is a short `Parallel` with no branch and no bounds check, which uses nothing of a thread's own."""
    if not isinstance(stmt, Parallel) or len(stmt.body) > _MOST_STATEMENTS:
        return False
    own = {*stmt.vars, *(each.var for each in stmt.body if isinstance(each, Let))}
    return (
        all(isinstance(each, Let | Store) for each in stmt.body)
        and context.varying.isdisjoint(walk.used(stmt.body) - own)
        and context.varying.isdisjoint(access.buffer for access in accesses(stmt.body))
        and all(
            access.buffer.space is not Space.LOCAL and in_bounds(access.buffer, access.region.origin) is TRUE
            for access in accesses(stmt.body)
        )
    )


def is_pointwise(loop: Parallel, buffer: Buffer, context: Context) -> bool:
    """Whether the loop touches the buffer's memory only as `buffer[loop.vars]`."""
    here = tuple(var if var.high else var * 0 for var in loop.vars)
    touching = [each for each in accesses(loop.body) if context.storage(each.buffer) is context.storage(buffer)]
    return buffer.space is not Space.GLOBAL and all(
        each.buffer is buffer and each.region.origin in (here, loop.vars) for each in touching
    )


def _joined(first: Stmt, second: Stmt, context: Context) -> Parallel | None:
    if not (isinstance(first, Parallel) and isinstance(second, Parallel) and first.extents == second.extents):
        return None
    if not (is_plain(first, context) and is_plain(second, context)):
        return None
    a, b = context.effects(first), context.effects(second)
    shared = {item for item in (a.writes & (b.reads | b.writes)) | (a.reads & b.writes) if isinstance(item, Buffer)}
    if not all(is_pointwise(loop, buffer, context) for loop in (first, second) for buffer in shared):
        return None
    renamed = walk.Substitution(dict(zip(second.vars, first.vars, strict=True))).body(second.body)
    return dataclasses.replace(first, body=(*first.body, *renamed))


def fuse_loops(kernel: Kernel, context: Context) -> Kernel:
    def fused(body: Body) -> Body:
        result: list[Stmt] = []
        for stmt in (walk.with_bodies(original, fused) for original in body):
            if result and (joined := _joined(result[-1], stmt, context)) is not None:
                result[-1] = joined
            else:
                result.append(stmt)
        return tuple(result)

    context.varying = Divergence(kernel, context).varying
    return dataclasses.replace(kernel, body=fused(kernel.body))
