"""Runs several blocks of the user's grid in one, so that what a block gathers or reserves goes to memory less often.

Legality: blocks run in no given order and need not run at the same time, so running some one after another, or
interleaved, is one of the schedules that the kernel already had. That fails only for blocks that wait for each other,
which are never merged. A thread that returns would miss the later blocks, so a kernel with an early return is not
merged either.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterable, Sequence

from tilebridge.core import loops
from tilebridge.core.effects import accesses
from tilebridge.core.ir import (
    Atomic,
    Barrier,
    Body,
    Buffer,
    Expr,
    For,
    If,
    Kernel,
    Let,
    Parallel,
    Return,
    Space,
    Store,
    Var,
    ceildiv,
    const,
    minimum,
    walk,
)
from tilebridge.core.passes.contention.destinations import may_wait, orders_memory, points, shared_bytes, size
from tilebridge.core.passes.context import Context

_THREADS_THAT_FILL_A_DEVICE = 1 << 18
_THREADS_THAT_FILL_A_UNIT = 2048
_FEW_BLOCKS = 1024
_WIDENED_POINTS_PER_THREAD = 16


def _can_merge(kernel: Kernel, context: Context) -> bool:
    returns = any(isinstance(stmt, Return) for stmt in walk.statements(kernel.body))
    # Two negative extents launch nothing, and their product would.
    return not (returns or may_wait(kernel, context) or sum(extent.low < 0 for extent in kernel.grid) > 1)


def merged_blocks(kernel: Kernel, context: Context, tables: Iterable[Buffer] = ()) -> int:
    """The most blocks that `merge` leaves: as many as run at once."""
    target, total = context.target, size(kernel.grid).high
    taken = shared_bytes([*walk.buffers(kernel.body), *tables]) + target.reserved_shared_bytes
    fitting = (target.shared_bytes_per_unit or target.shared_bytes) // max(taken, 1) * kernel.threads
    threads = _THREADS_THAT_FILL_A_DEVICE * min(fitting, _THREADS_THAT_FILL_A_UNIT) // _THREADS_THAT_FILL_A_UNIT
    # Flushes of one cell queue up behind each other, so blocks too small to fill it with few leave it half empty.
    blocks = min(threads // kernel.threads, max(_FEW_BLOCKS, _THREADS_THAT_FILL_A_DEVICE // 2 // kernel.threads))
    return min(total, max(blocks, 1)) if _can_merge(kernel, context) else total


def _coordinates(number: Expr, kernel: Kernel) -> dict[Var, Expr]:
    """Those of the user's block with this number, first axis fastest."""
    values = {}
    for axis, (var, extent) in enumerate(zip(kernel.blocks, kernel.grid, strict=True), 1):
        values[var] = number % extent if axis < len(kernel.grid) else number
        number = number // extent
    return values


def merge(kernel: Kernel, context: Context, tables: Iterable[Buffer]) -> Kernel:
    """One after another, in a serial loop."""
    total, kept = size(kernel.grid), merged_blocks(kernel, context, tables)
    if total.high <= kept:
        return kernel
    block = Var.below("merged_block", kept)
    turns = ceildiv(total - block, kept)
    turn = Var.below("turn", turns)
    coordinates = _coordinates(block + turn * kept, kernel)
    body = (*(Let(var, value, span=kernel.span) for var, value in coordinates.items()), *kernel.body)
    if shared_bytes(walk.buffers(kernel.body)) and not context.options.automatic_barriers:
        body = (*body, Barrier(span=kernel.span))
    context.note(kernel.span, f"blocks are merged into at most {kept}, to flush their atomics less often")
    loop = For(turn, turns, body, span=kernel.span)
    return dataclasses.replace(kernel, grid=(minimum(total, kept),), blocks=(block,), body=(loop,), band=0)


def as_one_loop(kernel: Kernel, context: Context) -> Kernel:
    """Per-thread code as a `Parallel` loop over the threads, where they share no data. Else it changes nothing."""
    everything = list(walk.statements(kernel.body))
    if not all(isinstance(stmt, Let | If | Store | Atomic) for stmt in everything) or orders_memory(kernel.body):
        return kernel
    uses = collections.Counter(context.storage(access.buffer) for access in accesses(kernel.body))
    written = context.effects(*kernel.body).writes
    if any(buffer.space is not Space.GLOBAL or (count > 1 and buffer in written) for buffer, count in uses.items()):
        return kernel

    def body(position: Sequence[Var]) -> Body:
        return walk.Substitution({kernel.thread: position[0]}).body(kernel.body)

    return dataclasses.replace(kernel, body=(loops.parallel((kernel.threads,), body, kernel.span),))


def widen(kernel: Kernel, context: Context) -> Kernel:
    """Side by side, as a further axis of the one `Parallel` loop that is all of the kernel. Else it changes nothing."""
    loop, total = kernel.body[0], size(kernel.grid)
    if len(kernel.body) > 1 or not isinstance(loop, Parallel) or not _can_merge(kernel, context):
        return kernel
    if kernel.thread in walk.used(kernel.body) or any(b.space is not Space.GLOBAL for b in walk.buffers(kernel.body)):
        return kernel
    most = _WIDENED_POINTS_PER_THREAD * kernel.threads // points(loop)
    count = min(most, total.high * kernel.threads // _THREADS_THAT_FILL_A_DEVICE)
    if count < 2:
        return kernel
    block, turn = Var.below("merged_block", ceildiv(total, count)), Var.below("turn", count)
    number = block * count + turn
    body = loops.guarded(number < total, walk.Substitution(_coordinates(number, kernel)).body(loop.body), loop.span)
    wide = Parallel((turn, *loop.vars), (const(count), *loop.extents), body, span=loop.span)
    return dataclasses.replace(kernel, grid=(ceildiv(total, count),), blocks=(block,), body=(wide,), band=0)
