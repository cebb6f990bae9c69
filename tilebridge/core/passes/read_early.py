"""Reads a ring's tile into registers while the GEMM that it will be combined with is still running.

A loop that uses a GEMM's result waits for that GEMM, and would only then start its own loads from shared memory.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from tilebridge.core import occupancy
from tilebridge.core.ir import Body, Buffer, Expr, For, Kernel, Space, Stmt, Store, walk
from tilebridge.core.ir.scheduled import BlockLoop, PlannedGemm, RingOp, Spread
from tilebridge.core.matrix_units import is_background_gemm
from tilebridge.core.passes.context import Context


def read_early(kernel: Kernel, context: Context) -> Kernel:
    def change(loop: Stmt) -> Body | None:
        if not isinstance(loop, For) or isinstance(loop, BlockLoop) or not any(map(is_background_gemm, loop.body)):
            return None
        return (dataclasses.replace(loop, body=tuple(_with_reads(loop, context))),)

    if context.workers_barrier is None:
        return kernel
    return dataclasses.replace(kernel, body=walk.transform(kernel.body, change))


def _with_reads(loop: For, context: Context) -> Iterator[Stmt]:
    spare = occupancy.fragment_budget(context) - occupancy.fragment_registers((loop,), context)
    slots = {buffer for stmt in loop.body if isinstance(stmt, RingOp) for buffer in stmt.ring.buffers}
    running: set[Buffer] = set()
    for stmt in loop.body:
        effects = context.effects(stmt)
        awaited = set(filter(effects.touches, running))
        running -= awaited
        if isinstance(stmt, PlannedGemm) and is_background_gemm(stmt):
            running.add(stmt.c.buffer)
        if not (awaited and isinstance(stmt, Spread)):
            yield stmt
            continue
        copies: dict[Expr, Expr] = {}
        for load in walk.loads(value for inner in stmt.body for value in walk.expressions(inner)):
            words = -(-stmt.layout.registers * load.dtype.bytes // 4)
            is_constant = load.buffer in slots and load.buffer.storage not in effects.writes
            is_inside = all(var.high < n for var, n in zip(stmt.vars, load.buffer.extents[1:], strict=False))
            if is_constant and load.args[1:] == stmt.vars and is_inside and words <= spare:
                spare -= words
                tile = context.temporary(load.buffer.name, load.dtype, Space.FRAGMENT, stmt.layout.shape, stmt.span)
                context.layouts[tile], copies[load] = stmt.layout, tile[stmt.vars]
                context.note(stmt.span, f"{load.buffer.name} is read into registers before the GEMM ends")
                yield dataclasses.replace(stmt, body=(Store(tile, stmt.vars, load, span=stmt.span),))
        yield from walk.Substitution(copies).body([stmt])
