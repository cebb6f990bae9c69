"""Lets a pipeline prefetch the tiles that its parallel loops read straight from global memory.

Where such a loop indexes a box of a tensor that the kernel never writes, the box is copied to shared memory first. That
copy is a stream like any other. Elements out of bounds are zero either way.
"""

from __future__ import annotations

import dataclasses

from tilebridge.core.ir import (
    Body,
    Copy,
    Expr,
    For,
    Gemm,
    Kernel,
    Load,
    Op,
    Parallel,
    Region,
    Space,
    Stmt,
    Var,
    is_op,
    walk,
)
from tilebridge.core.ir.buffers import UNBOUNDED
from tilebridge.core.ir.linear import coefficient
from tilebridge.core.passes.context import Context
from tilebridge.core.passes.divergence import varies
from tilebridge.core.passes.streams import gathered, trial_streams


def stage_loads(kernel: Kernel, context: Context) -> Kernel:
    if not (context.thrift.staged_loads and any(isinstance(stmt, Gemm) for stmt in walk.statements(kernel.body))):
        return kernel
    written = context.effects(*kernel.body).writes
    copies: dict[tuple[Stmt, Load], Copy] = {}
    for pipeline in walk.statements(kernel.body):
        body = pipeline.body if isinstance(pipeline, For) and pipeline.stages is not None else ()
        for loop in (stmt for stmt in body if isinstance(stmt, Parallel)):
            for load in _candidates(loop):
                constant = load.buffer.space is Space.GLOBAL and context.storage(load.buffer) not in written
                if constant and (copy := _box_copy(load, loop, context)) is not None:
                    copies[loop, load] = copy
    if not copies:
        return kernel
    streams = {stream.copy for stream in trial_streams(_staged(kernel, copies), context)}
    copies = {key: copy for key, copy in copies.items() if copy in streams}
    context.has_staged_loads |= bool(copies)
    return _staged(kernel, copies)


def _candidates(loop: Parallel) -> list[Load]:
    """A box is loaded whole, so a load that only the loop's own tests keep within its tensor is left out.

    So are a gather's indices, since the gather could no longer run ahead.
    """
    loads = walk.loads(value for stmt in walk.statements([loop]) for value in walk.expressions(stmt))
    values = [value for stmt in loop.body for value in walk.expressions(stmt)]
    certain = set(walk.nodes(values, lambda node: not any(is_op(node, op) for op in (Op.SELECT, Op.AND, Op.OR))))
    indices = walk.loads(index for load in loads for index in load.args) if gathered(loop) else []
    return [load for load in loads if load not in indices and (load in certain or UNBOUNDED not in load.buffer.shape)]


def _box_copy(load: Load, loop: Parallel, context: Context) -> Copy | None:
    """A copy of all that the load reads in the loop, if that is a box that the target can fetch in the background."""
    inner = walk.bound_within([loop])
    origin, extents, used = [], [], []
    for index in load.args:
        moving = [var for var in index.free if var in inner]
        if moving and (len(moving) > 1 or moving[0] not in loop.vars or coefficient(index, moving[0]) != 1):
            return None
        origin.append(index - moving[0] if moving else index)
        extents.append(moving[0].high + 1 if moving else 1)
        used += moving
    if extents[-1] == 1 or len(set(used)) < len(used):
        return None
    if any(start.reads_memory or varies(start, context.varying) for start in origin):
        return None
    source = Region(load.buffer, tuple(origin), tuple(extents))
    tile = context.temporary(f"{load.buffer.name}_tile", load.dtype, Space.SHARED, source.shape, loop.span)
    copy = Copy(source, tile.whole, span=loop.span)
    engine = context.bulk_engine
    fetches = not isinstance(engine.plan(copy, context), str) if engine else context.lane_engine is not None
    return copy if fetches else None


def _staged(kernel: Kernel, copies: dict[tuple[Stmt, Load], Copy]) -> Kernel:
    def change(loop: Stmt) -> Body | None:
        own = {load: copy for (user, load), copy in copies.items() if user is loop}
        if not own:
            return None
        reads: dict[Expr, Expr] = {}
        for load, copy in own.items():
            steps = [index - start for index, start in zip(load.args, copy.source.origin, strict=True)]
            reads[load] = copy.dest.buffer[tuple(step for step in steps if isinstance(step, Var))]
        return (*own.values(), *walk.Substitution(reads).body([loop]))

    return dataclasses.replace(kernel, body=walk.transform(kernel.body, change))
