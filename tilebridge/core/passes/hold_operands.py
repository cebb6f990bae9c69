"""Keeps the left operand of a background GEMM in registers, where a loop would read it from shared memory every time.

With narrow products, the bandwidth of shared memory runs out before the matrix units do. The operand is loaded once in
front of the loop, if the loop never writes it and as many blocks as before fit on a multiprocessor.
"""

from __future__ import annotations

import dataclasses

from tilebridge.core import loops, occupancy
from tilebridge.core.ir import Body, Buffer, Copy, For, Kernel, Space, Stmt, walk
from tilebridge.core.ir.scheduled import BlockLoop, PlannedGemm, RingOp, Turn
from tilebridge.core.matrix_units import is_background_gemm
from tilebridge.core.passes.context import Context

_FEWEST_TRIPS = 4


def hold_operands(kernel: Kernel, context: Context) -> Kernel:
    if context.workers_barrier is None:
        return kernel
    shared = occupancy.shared_needed(kernel.body, context)
    needed = occupancy.registers_needed(kernel.body, context)
    room = occupancy.share_registers(occupancy.resident_blocks(shared, needed, context), 1 << 16, context).worker

    def change(loop: Stmt) -> Body | None:
        nonlocal needed
        if not isinstance(loop, For) or isinstance(loop, BlockLoop) or loop.extent.high < _FEWEST_TRIPS:
            return None
        written = context.effects(loop).writes
        loads, body = [], list(loop.body)
        for place, gemm in enumerate(loop.body):
            if not (isinstance(gemm, PlannedGemm) and is_background_gemm(gemm) and gemm.plan.a):
                continue
            a, words = gemm.a, gemm.plan.a.registers * gemm.a.buffer.dtype.bytes // 4
            varies = a.buffer.storage in written or any(at.reads_memory or at.free & written for at in a.origin)
            if a.buffer.space is Space.SHARED and not (gemm.transpose_a or varies) and needed + words <= room:
                needed += words
                held = Buffer.dense(f"{a.buffer.name}_held", a.buffer.dtype, Space.FRAGMENT, a.extents[-2:], gemm.span)
                context.layouts[held] = gemm.plan.a
                loads.append(loops.copy_loop(Copy(a, held.whole, span=gemm.span)))
                body[place] = dataclasses.replace(gemm, a=held.whole)
                context.note(gemm.span, f"{a.buffer.name} stays in registers throughout the loop")
        return (*loads, dataclasses.replace(loop, body=tuple(body))) if loads else None

    body = walk.transform(kernel.body, change)
    return kernel if body == kernel.body else dataclasses.replace(kernel, body=_releasing_early(body, context))


def _releasing_early(body: Body, context: Context) -> Body:
    """Frees each slot just after its last use, so that a persistent block's next tile can arrive during the loop."""
    code: list[Stmt] = []
    for stmt in body:
        place = len(code)
        if isinstance(stmt, RingOp) and stmt.turn is Turn.RELEASE:
            while place and not context.effects(code[place - 1]).conflicts(context.effects(stmt)):
                place -= 1
        code.insert(place, walk.with_bodies(stmt, lambda inner: _releasing_early(inner, context)))
    return tuple(code)
