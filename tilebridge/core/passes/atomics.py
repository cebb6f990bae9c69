"""Rewrites each atomic into those that the target has.

Needs flat buffers. Ensures that every `Atomic` matches a rule, came from a rule's `lower`, or is the 32-bit
compare-and-swap that every backend has. Whatever stands in for an atomic keeps its order, scope and mask.

In order of preference an atomic is: left as it is; given to its rule's `lower`; split into narrower vectors; or run by
the one compare-and-swap loop. The loop compares bit patterns, so it ends on a NaN, and it writes back the other
elements of the word exactly as it found them.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable

from tilebridge.core.errors import UnsupportedError
from tilebridge.core.ir import (
    TRUE,
    ZERO,
    Atomic,
    AtomicOp,
    Body,
    Break,
    Buffer,
    DType,
    Expr,
    If,
    Kernel,
    Let,
    Op,
    Order,
    Space,
    Stmt,
    Store,
    Var,
    While,
    apply,
    bitcast,
    cast,
    ceildiv,
    const,
    select,
    walk,
)
from tilebridge.core.ir.dtypes import DTYPES, uint32, unsigned
from tilebridge.core.passes.context import Context
from tilebridge.core.target import AtomicRule, Machine

COMBINERS = {
    AtomicOp.ADD: Op.ADD,
    AtomicOp.MIN: Op.MIN,
    AtomicOp.MAX: Op.MAX,
    AtomicOp.AND: Op.AND,
    AtomicOp.OR: Op.OR,
    AtomicOp.XOR: Op.XOR,
}
"""The operations that fold their value into the cell."""

_REQUIRED = AtomicRule({AtomicOp.CAS}, {uint32}, {Space.GLOBAL, Space.SHARED})


@dataclasses.dataclass(frozen=True, eq=False)
class Peek(Atomic):
    """A relaxed load that may give an older value of the cell. A backend may serve it from a cache that lags behind."""


def find_rule(machine: Machine, op: AtomicOp, dtype: DType, space: Space, width: int = 1) -> AtomicRule | None:
    rules = (*machine.atomics, _REQUIRED)
    return next(
        (r for r in rules if op in r.ops and dtype in r.dtypes and space in r.spaces and width in r.widths), None
    )


def swap_word(machine: Machine, bits: int, space: Space) -> DType | None:
    """The narrowest word of at least `bits` that the target can compare and swap."""
    words = (unsigned(size) for size in (8, 16, 32, 64) if size >= bits)
    return next((word for word in words if find_rule(machine, AtomicOp.CAS, word, space)), None)


def _view(buffer: Buffer, dtype: DType) -> Buffer:
    if buffer.dtype is dtype:
        return buffer
    extent = ceildiv(buffer.shape[0], dtype.bits // buffer.dtype.bits)
    return Buffer.dense(f"{buffer.name}_{dtype}", dtype, buffer.space, (extent,), buffer.span, buffer.storage)


def with_operands_fixed(stmt: Atomic) -> tuple[list[Stmt], Atomic]:
    """Evaluates the operands once, before any of the steps that stand for the atomic can change what they read."""
    lets: list[Stmt] = []

    def fixed(name: str, value: Expr, mask: Expr) -> Expr:
        if not value.reads_memory:
            return value
        value = select(mask, value, 0)
        var = Var.like(name, value)
        lets.append(Let(var, value, span=stmt.span))
        return var

    mask = fixed("wanted", stmt.mask, TRUE)
    indices = tuple(fixed("cell", index, mask) for index in stmt.indices)
    values = tuple(fixed("operand", value, mask) for value in stmt.values)
    expected = None if stmt.expected is None else fixed("expected", stmt.expected, mask)
    return lets, dataclasses.replace(stmt, indices=indices, values=values, expected=expected, mask=mask)


def _retrying(stmt: Atomic, word: DType, attempts: Callable[[Buffer], Body], old: Callable[[Expr], list[Expr]]) -> Body:
    """Runs `attempts` where the mask holds. They leave the word's old content in the cell that they are given."""
    seen = Buffer.dense("seen", word, Space.LOCAL, (1,), stmt.span)
    body = attempts(seen)
    return (
        Store(seen, (ZERO,), const(0, word), span=stmt.span),
        *(body if stmt.mask is TRUE else (If(stmt.mask, body, span=stmt.span),)),
        *(Let(result, value, span=stmt.span) for result, value in zip(stmt.results, old(seen[0]), strict=False)),
    )


def _step(stmt: Atomic, op: AtomicOp, cells: Buffer, offset: Expr, *operands: Expr) -> Atomic:
    """One unmasked scalar atomic with the order and scope of `stmt`. For CAS, the expected value comes last."""
    expected = operands[1] if op is AtomicOp.CAS else None
    found = (Var("found", cells.dtype),)
    return Atomic(op, cells, (offset,), operands[:1], found, stmt.order, stmt.scope, expected, span=stmt.span)


def _updated(stmt: Atomic, old: Expr, value: Expr) -> Expr:
    if stmt.op in COMBINERS:
        return apply(COMBINERS[stmt.op], old, value)
    if stmt.expected is None:
        return value
    bits = unsigned(old.dtype.bits)
    return select(bitcast(old, bits).equals(bitcast(stmt.expected, bits)), value, old)


def swap_loop(stmt: Atomic, word: DType, can_load: bool) -> Body:
    """Any atomic whose elements lie within one `word`, by compare-and-swap on that word."""
    lets, stmt = with_operands_fixed(stmt)
    dtype, span = stmt.buffer.dtype, stmt.span
    bits, cells, per_word = unsigned(dtype.bits), _view(stmt.buffer, word), word.bits // dtype.bits
    offset = stmt.indices[0] // per_word
    first = stmt.indices[0] % per_word if stmt.width < per_word else ZERO
    shifts = [cast((first + lane) * dtype.bits, word) for lane in range(stmt.width)]

    def elements(content: Expr) -> list[Expr]:
        return [bitcast(cast(content >> shift, bits), dtype) for shift in shifts]

    def attempts(seen: Buffer) -> Body:
        before = Var("before", word)
        fields = [const(bits.limits[1], word) << shift for shift in shifts]
        after = before & ~functools.reduce(Expr.__or__, fields) if stmt.width < per_word else const(0, word)
        for old, value, shift in zip(elements(before), stmt.values, shifts, strict=False):
            after |= cast(bitcast(_updated(stmt, old, value), bits), word) << shift
        swap = _step(stmt, AtomicOp.CAS, cells, offset, after if stmt.values else before, before)
        keep = Store(seen, (ZERO,), swap.results[0], span=span)
        if not stmt.values:
            return Let(before, seen[0], span=span), swap, keep
        done = If(swap.results[0].equals(before), (Break(span=span),), span=span)
        loop = While(TRUE, (Let(before, seen[0], span=span), swap, keep, done), span=span)
        if not can_load:
            return (loop,)  # A first guess of zero fails once, and so reads the word.
        guess = dataclasses.replace(_step(stmt, AtomicOp.LOAD, cells, offset), order=Order.RELAXED)
        return guess, Store(seen, (ZERO,), guess.results[0], span=span), loop

    return (*lets, *_retrying(stmt, word, attempts, elements))


def _by_sign(stmt: Atomic, bits: Expr) -> tuple[Expr, Atomic, Atomic]:
    """Whether a float's sign bit is clear, and the integer update for each of the two cases."""
    signed, (offset,) = DTYPES[f"int{bits.dtype.bits}"], stmt.indices
    opposite = AtomicOp.MIN if stmt.op is AtomicOp.MAX else AtomicOp.MAX
    forwards = _step(stmt, stmt.op, _view(stmt.buffer, signed), offset, bitcast(bits, signed))
    return bitcast(bits, signed) >= 0, forwards, _step(stmt, opposite, _view(stmt.buffer, bits.dtype), offset, bits)


def extremum_of_numbers(stmt: Atomic) -> Body:
    """What is left of `extremum_by_integers` with no mask, no result, and no NaN on either side."""
    test, *steps = _by_sign(stmt, bitcast(stmt.values[0], unsigned(stmt.buffer.dtype.bits)))
    then, otherwise = ((dataclasses.replace(step, results=()),) for step in steps)
    return (If(test, then, otherwise, span=stmt.span),)


def extremum_by_integers(stmt: Atomic) -> Body:
    """A rule's `lower` for float MIN and MAX, on a target that has them, and CAS, for integers of the same size.

    The bits of non-negative floats sort as signed integers, and those of negative floats sort backwards as unsigned
    ones. That already puts -0.0 below 0.0. A NaN operand becomes the NaN that loses every comparison. A NaN in memory
    with the other sign would win them all, so it is replaced by compare-and-swap.
    """
    lets, stmt = with_operands_fixed(stmt)
    dtype, span, (offset,), (value,) = stmt.buffer.dtype, stmt.span, stmt.indices, stmt.values
    word, signed, is_max = unsigned(dtype.bits), DTYPES[f"int{dtype.bits}"], stmt.op is AtomicOp.MAX
    bits = Var("bits", word)
    losing = const(-1 if is_max else signed.limits[1], word)
    lets.append(Let(bits, select(apply(Op.ISNAN, value), losing, bitcast(value, word)), span=span))

    def attempts(seen: Buffer) -> Body:
        test, *steps = _by_sign(stmt, bits)
        arms = [(step, Store(seen, (ZERO,), bitcast(step.results[0], word), span=span)) for step in steps]
        limit = bitcast(const(float("inf" if is_max else "-inf"), dtype), signed if is_max else word)
        swap = _step(stmt, AtomicOp.CAS, steps[1].buffer, offset, bits, seen[0])
        body = (
            If(test, *arms, span=span),
            If(bitcast(seen[0], limit.dtype) <= limit, (Break(span=span),), span=span),
            swap,
            If(swap.results[0].equals(seen[0]), (Break(span=span),), span=span),
        )
        return (While(TRUE, body, span=span),)

    return (*lets, *_retrying(stmt, word, attempts, lambda content: [bitcast(content, dtype)]))


class _Legaliser:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._machine = context.machine

    def rewrite(self, stmt: Stmt) -> Body | None:
        if not isinstance(stmt, Atomic):
            return None
        op, dtype, space = stmt.op, stmt.buffer.dtype, stmt.buffer.space
        if (rule := find_rule(self._machine, op, dtype, space, stmt.width)) is not None:
            return rule.lower(stmt) if rule.lower else (stmt,)
        divisors = [width for width in range(stmt.width - 1, 0, -1) if stmt.width % width == 0]
        native = [width for width in divisors if find_rule(self._machine, op, dtype, space, width)]
        if native:
            return self._split(stmt, native[0])
        if stmt.width > 1 and (stmt.width * dtype.bits > 32 or stmt.width.bit_count() > 1):
            return self._split(stmt, max(32 // dtype.bits, 1) if stmt.width.bit_count() == 1 else 1)
        word = swap_word(self._machine, stmt.width * dtype.bits, space)
        if word is None:
            raise UnsupportedError(
                f"{self._machine.target.name} has no atomic {op.value} on {dtype} in {space.value} memory",
                stmt.span,
                f"It would need a {dtype.bits}-bit compare-and-swap. Use a dtype of 32 bits or fewer.",
            )
        if word.bits > dtype.bits and self._context.alignment(stmt.buffer) < word.bytes:
            raise UnsupportedError(
                f"an atomic {op.value} on {dtype} needs {stmt.buffer.name} to start at a multiple of 16 bytes",
                stmt.span,
                f"{self._machine.target.name} updates it through {word.bits}-bit words. Pass an aligned tensor.",
            )
        self._context.note(stmt.span, f"atomic {op.value} on {dtype}: no instruction, so a compare-and-swap loop")
        can_load = find_rule(self._machine, AtomicOp.LOAD, word, space) is not None
        return walk.transform(swap_loop(stmt, word, can_load), self.rewrite)

    def _split(self, stmt: Atomic, width: int) -> Body:
        body, stmt = with_operands_fixed(stmt)
        for start in range(0, stmt.width, width):
            values, results = stmt.values[start : start + width], stmt.results[start : start + width]
            part = dataclasses.replace(stmt, indices=(stmt.indices[0] + start,), values=values, results=results)
            body.extend(self.rewrite(part) or ())
        return tuple(body)


def legalise_atomics(kernel: Kernel, context: Context) -> Kernel:
    body = walk.transform(kernel.body, _Legaliser(context).rewrite)
    return kernel if body == kernel.body else dataclasses.replace(kernel, body=body)
