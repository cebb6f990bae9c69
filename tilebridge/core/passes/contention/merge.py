"""Runs several blocks of the user's grid in one, so that what a block gathers is flushed less often.

Legality: blocks run in no given order and need not run at the same time, so running some one after another is one of
the schedules that the kernel already had. That fails only for blocks that wait for each other, which are never merged.
A thread that returns would miss the later blocks, so a kernel with an early return is not merged either.
"""

from __future__ import annotations

import dataclasses

from tilebridge.core.ir import Barrier, For, Kernel, Let, Return, Space, Stmt, Var, ceildiv, minimum, walk
from tilebridge.core.passes.contention.destinations import may_wait, size
from tilebridge.core.passes.context import Context

_THREADS_THAT_FILL_A_DEVICE = 1 << 18


def merged_blocks(kernel: Kernel, context: Context) -> int:
    """The most blocks that `merge` leaves."""
    if may_wait(kernel, context) or any(isinstance(stmt, Return) for stmt in walk.statements(kernel.body)):
        return size(kernel.grid).high
    return min(size(kernel.grid).high, _THREADS_THAT_FILL_A_DEVICE // kernel.threads)


def merge(kernel: Kernel, context: Context) -> Kernel:
    total, kept = size(kernel.grid), merged_blocks(kernel, context)
    if total.high <= kept or sum(extent.low < 0 for extent in kernel.grid) > 1:
        return kernel
    block = Var.below("merged_block", kept)
    turns = ceildiv(total - block, kept)
    turn = Var.below("turn", turns)
    number = block + turn * kept
    body: list[Stmt] = []
    for axis, (var, extent) in enumerate(zip(kernel.blocks, kernel.grid, strict=True), 1):
        body.append(Let(var, number % extent if axis < len(kernel.grid) else number, span=kernel.span))
        number = number // extent
    body += kernel.body
    shares = any(buffer.space is Space.SHARED for buffer in walk.buffers(kernel.body))
    if shares and not context.options.automatic_barriers:
        body.append(Barrier(span=kernel.span))
    context.note(kernel.span, f"blocks are merged into at most {kept}, to flush their atomics less often")
    loop = For(turn, turns, tuple(body), span=kernel.span)
    return dataclasses.replace(kernel, grid=(minimum(total, kept),), blocks=(block,), body=(loop,), band=0)
