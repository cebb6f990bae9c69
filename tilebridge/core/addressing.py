"""Facts about addresses and masks that decide how wide an access can be."""

from __future__ import annotations

from collections.abc import Sequence

from tilebridge.core.ir import (
    TRUE,
    Atomic,
    AtomicOp,
    Buffer,
    Expr,
    Op,
    Space,
    Var,
    all_of,
    conjuncts,
    const,
    is_op,
    walk,
)
from tilebridge.core.ir.buffers import UNBOUNDED
from tilebridge.core.ir.dtypes import INDEX
from tilebridge.core.ir.linear import coefficient
from tilebridge.core.loops import counter
from tilebridge.core.passes.atomics import find_rule
from tilebridge.core.passes.context import Context


def in_bounds(buffer: Buffer, indices: Sequence[Expr]) -> Expr:
    """The mask that a global access needs. Other memory is not checked."""
    if buffer.space is not Space.GLOBAL:
        return TRUE
    axes = [(i, extent) for i, extent in zip(indices, buffer.shape, strict=True) if extent is not UNBOUNDED]
    return all_of(test for i, extent in axes for test in (i >= 0, i < extent))


def is_vector(offset: Expr, var: Var, width: int) -> bool:
    """Whether each `width` consecutive values of `var` address one aligned run."""
    if (var.high + 1) % width or var not in offset.free:
        return False
    lane = Var.below("lane", width)
    offset = walk.substitute(offset, {var: counter("vector", (var.high + 1) // width) * width + lane})
    return coefficient(offset, lane) == 1 and (offset - lane).divisor % width == 0


def vector_width(buffer: Buffer, offset: Expr, var: Var, context: Context, atomic: Atomic | None = None) -> int:
    """The most elements along `var` that one access, or one atomic like the given one, can cover."""
    width = min(context.target.vector_bytes, context.alignment(buffer)) // buffer.dtype.bytes
    while width > 1 and not ((atomic is None or _has_atomic(atomic, width, context)) and is_vector(offset, var, width)):
        width //= 2
    return max(width, 1)


def _has_atomic(atomic: Atomic, width: int, context: Context) -> bool:
    """Elements that share a word are worth joining even with no rule: they then share one compare-and-swap loop."""
    dtype = atomic.buffer.dtype
    if atomic.op is AtomicOp.CAS:
        return False
    return (
        width * dtype.bits <= 32 or find_rule(context.machine, atomic.op, dtype, atomic.buffer.space, width) is not None
    )


def throughout(condition: Expr, variables: Sequence[Var], enumerate_up_to: int = 0) -> Expr | None:
    """A condition, free of `variables`, that holds just when `condition` does for all their values.

    That of a linear inequality is the inequality at its worst corner. Others are spelt out value by value, if there
    are at most `enumerate_up_to`; else there is no answer.
    """
    for var in variables:
        parts = []
        for part in conjuncts(condition):
            linear = is_op(part, Op.LT) and part.args[0].dtype is INDEX
            slope = coefficient(part.args[0] - part.args[1], var) if linear else None
            if var not in part.free:
                parts.append(part)
            elif slope is not None:
                parts.append(walk.substitute(part, {var: const(var.high if slope > 0 else var.low)}))
            elif var.high - var.low < enumerate_up_to:
                parts += [walk.substitute(part, {var: const(value)}) for value in range(var.low, var.high + 1)]
            else:
                return None
        condition = all_of(parts)
    return condition
