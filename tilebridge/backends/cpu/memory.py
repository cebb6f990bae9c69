"""Flattens every buffer, and reduces atomics to those that LLVM has.

The block's own buffers are bounds-checked too, as a whole, so that a stray index cannot damage the process.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

from tilebridge.core import loops
from tilebridge.core.addressing import in_bounds
from tilebridge.core.ir import (
    TRUE,
    ZERO,
    Atomic,
    AtomicOp,
    Body,
    Buffer,
    Expr,
    Kernel,
    Let,
    Load,
    Op,
    Order,
    Space,
    Stmt,
    Store,
    Var,
    apply,
    bitcast,
    select,
    walk,
)
from tilebridge.core.ir.dtypes import unsigned
from tilebridge.core.passes.atomics import COMBINERS, swap_loop, with_operands_fixed
from tilebridge.core.passes.context import Context


def flatten(kernel: Kernel, context: Context) -> Kernel:
    return dataclasses.replace(kernel, body=walk.transform(kernel.body, _Flatten(context).statement))


class _Flatten(walk.Substitution):
    def __init__(self, context: Context) -> None:
        super().__init__({})
        self.context = context

    def _locate(self, buffer: Buffer, indices: Sequence[Expr]) -> tuple[Buffer, Expr, Expr]:
        """The flat buffer, the offset, and whether that is within bounds."""
        flat = self.context.flat(buffer)
        offset = sum((index * stride for index, stride in zip(indices, buffer.strides, strict=True)), ZERO)
        if buffer.space is Space.GLOBAL:
            return flat, offset, in_bounds(buffer, indices)
        return flat, offset, (offset >= 0) & (offset < capacity(flat))

    def visit(self, original: Expr, args: tuple[Expr, ...]) -> Expr:
        if isinstance(original, Load):
            flat, offset, inside = self._locate(original.buffer, args)
            return select(inside, flat[offset], 0)
        return super().visit(original, args)

    def statement(self, original: Stmt) -> Body:
        stmt = self.operands(original)
        if isinstance(stmt, Store):
            flat, offset, inside = self._locate(stmt.buffer, stmt.indices)
            return loops.guarded(inside, [Store(flat, (offset,), stmt.value, span=stmt.span)])
        if not isinstance(stmt, Atomic):
            return (stmt,)
        body, stmt = with_operands_fixed(stmt)
        for lane in range(stmt.width):
            indices = (*stmt.indices[:-1], *(last + lane for last in stmt.indices[-1:]))
            flat, offset, inside = self._locate(stmt.buffer, indices)
            values, results = stmt.values[lane : lane + 1], stmt.results[lane : lane + 1]
            part = dataclasses.replace(stmt, buffer=flat, indices=(offset,), values=values, results=results)
            body.append(dataclasses.replace(part, mask=stmt.mask & inside))
        return tuple(body)


def capacity(buffer: Buffer) -> int:
    """How many of a buffer's elements its storage has room for."""
    return buffer.storage.size * buffer.storage.dtype.bytes // buffer.dtype.bytes


def legalise_atomics(kernel: Kernel, context: Context) -> Kernel:
    return dataclasses.replace(kernel, body=walk.transform(kernel.body, functools.partial(_legalise, context)))


def _legalise(context: Context, stmt: Stmt) -> Body | None:
    if not isinstance(stmt, Atomic):
        return None
    dtype = stmt.buffer.dtype
    if stmt.buffer.space is not Space.GLOBAL:
        return _plain(stmt)
    if stmt.op not in COMBINERS or dtype.is_integer:
        return None
    context.note(stmt.span, f"atomic {stmt.op.value} on {dtype}: no instruction, so a compare-and-swap loop")
    if stmt.op is AtomicOp.ADD or stmt.results or stmt.order is not Order.RELAXED:
        return swap_loop(stmt, unsigned(dtype.bits), can_load=True)
    seen = Var("seen", dtype)
    wins = ~_same(apply(COMBINERS[stmt.op], seen, stmt.values[0]), seen)
    look = dataclasses.replace(stmt, op=AtomicOp.LOAD, values=(), results=(seen,))
    return look, *swap_loop(dataclasses.replace(stmt, mask=stmt.mask & wins), unsigned(dtype.bits), can_load=True)


def _same(a: Expr, b: Expr) -> Expr:
    bits = unsigned(a.dtype.bits)
    return apply(Op.EQ, bitcast(a, bits), bitcast(b, bits))


def _plain(stmt: Atomic) -> Body:
    """One core runs the whole block, so nothing can come between a load of its memory and a store."""
    old = stmt.results[0] if stmt.results else Var("old", stmt.buffer.dtype)
    cell = stmt.buffer[stmt.indices]
    read = Let(old, cell if stmt.mask is TRUE else select(stmt.mask, cell, 0))
    if not stmt.values:
        return (read,)
    new = apply(COMBINERS[stmt.op], old, stmt.values[0]) if stmt.op in COMBINERS else stmt.values[0]
    wanted = stmt.mask if stmt.expected is None else stmt.mask & _same(old, stmt.expected)
    return read, *loops.guarded(wanted, [Store(stmt.buffer, stmt.indices, new)])
