"""Recognises the loops of atomics that a copy engine can run: those that combine a tile with a box of a tensor."""

from __future__ import annotations

from collections.abc import Sequence

from tilebridge.core.addressing import in_bounds
from tilebridge.core.ir import (
    Atomic,
    Buffer,
    Copy,
    Expr,
    If,
    Load,
    Op,
    Order,
    Parallel,
    Region,
    Space,
    Stmt,
    conjuncts,
    is_op,
)
from tilebridge.core.ir.linear import coefficient
from tilebridge.core.passes.context import Context
from tilebridge.core.passes.divergence import varies


def box_of(buffer: Buffer, indices: Sequence[Expr], loop: Parallel, context: Context) -> Region | None:
    """The box that the indices cover, if its axes are the loop's, in order."""
    left = [var for var in loop.vars if var.high]
    origin, extents = [], []
    for index in indices:
        var = left.pop(0) if left and coefficient(index, left[0]) == 1 else None
        origin.append(index if var is None else index - var)
        extents.append(1 if var is None else var.high + 1)
    moves = any(start.reads_memory or varies(start, {*context.varying, *loop.vars}) for start in origin)
    return None if left or moves else Region(buffer, tuple(origin), tuple(extents))


def as_copy(atomic: Atomic, loop: Parallel, context: Context) -> Copy | str:
    """The copy that visits the same elements as the loop around an atomic, or the reason why there is none."""
    if atomic.results or atomic.order is not Order.RELAXED or atomic.width > 1:
        return "it has a memory order or a vector form, or its old values are used"
    conditions = conjuncts(atomic.mask)
    body: Sequence[Stmt] = loop.body
    while len(body) == 1 and isinstance(branch := body[0], If) and not branch.otherwise:
        conditions += conjuncts(branch.condition)
        body = branch.then
    if tuple(body) != (atomic,) or not set(conditions) <= set(conjuncts(in_bounds(atomic.buffer, atomic.indices))):
        return "its loop does other work, or has a mask"
    (value,) = atomic.values
    load = value.args[0] if is_op(value, Op.CAST) else value
    if not isinstance(load, Load) or load.buffer.space not in (Space.SHARED, Space.FRAGMENT):
        return "its values are not a tile in shared memory"
    source, dest = box_of(load.buffer, load.args, loop, context), box_of(atomic.buffer, atomic.indices, loop, context)
    if source is None or dest is None:
        return "it does not combine one box with another of the same shape"
    return Copy(source, dest, span=atomic.span)
