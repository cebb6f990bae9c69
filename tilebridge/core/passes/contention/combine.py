"""Combines the lanes of a wave that hit one address, where only the data say which they are.

Two lanes compare their addresses, which costs two shuffles. Only if those agree does the wave fold the updates of all
lanes with that address into the first lane's.

Legality: the operator is associative and commutative and no old value is used, so the final values are those of a
serial order; a float sum is regrouped, in float32 at least. The combined update stays where its parts were, in a kernel
where nothing orders memory. Shuffles need the whole wave, so a wave that has split in a branch combines nothing.
"""

from __future__ import annotations

import dataclasses

from tilebridge.core import loops
from tilebridge.core.ir import (
    FALSE,
    TRUE,
    ZERO,
    Atomic,
    Body,
    Break,
    Buffer,
    Continue,
    Expr,
    For,
    If,
    Kernel,
    Let,
    Return,
    Shuffle,
    ShuffleMode,
    Space,
    Stmt,
    Store,
    Var,
    apply,
    cast,
    const,
    select,
    walk,
)
from tilebridge.core.ir.dtypes import boolean, int32, int64, uint32
from tilebridge.core.ir.linear import terms_of
from tilebridge.core.passes.atomics import COMBINERS, with_operands_fixed
from tilebridge.core.passes.contention.destinations import Destination, destinations, orders_memory
from tilebridge.core.passes.context import Context

_VOTERS = 32
"""The lanes of one ballot."""


def combine_lanes(kernel: Kernel, context: Context) -> Kernel:
    atomics = [stmt for stmt in walk.statements(kernel.body) if isinstance(stmt, Atomic)]
    if not atomics or not context.machine.shuffles or kernel.threads % context.target.lanes:
        return kernel
    if orders_memory(kernel.body):
        return kernel
    found = {each.buffer: each for each in destinations(kernel, context) if not each.returns_values}
    for atomic in atomics:
        # Floats gathered in shared memory are commonly updated by a loop, which every collision makes longer.
        buffer = atomic.buffer
        if buffer.space is Space.SHARED and buffer.dtype.is_float and context.origin(buffer) in context.own_buffers:
            found[buffer] = Destination(buffer, atomic.op, ())
    if not found:
        return kernel
    body = _Waves(found, {kernel.thread, context.thread, context.wave}, context).rewrite(kernel.body, TRUE)
    return kernel if body == kernel.body else dataclasses.replace(kernel, body=body)


class _Waves:
    """Follows the code that whole waves run."""

    def __init__(self, found: dict[Buffer, Destination], varying: set[Var], context: Context) -> None:
        self._found, self._varying, self._context = found, varying, context

    def rewrite(self, body: Body, whole: Expr) -> Body:
        """`whole` tells whether all lanes of the wave have come here."""
        code: list[Stmt] = []
        for place, stmt in enumerate(body):
            if any(isinstance(inner, Break | Continue | Return) for inner in walk.statements((stmt,))):
                return (*code, *body[place:])
            differs = any(v.reads_memory or not self._varying.isdisjoint(v.free) for v in walk.expressions(stmt))
            if differs or not isinstance(stmt, Let | For):
                self._varying.update(walk.bound(stmt))
            if isinstance(stmt, Atomic) and self._may_meet(stmt):
                self._context.note(stmt.span, "lanes that hit one address combine their updates")
                code += _combined(stmt, self._found[stmt.buffer], whole, self._context)
            elif isinstance(stmt, For | If) and not differs:
                code.append(walk.with_bodies(stmt, lambda inner: self.rewrite(inner, whole)))
            else:
                code += self._branch(stmt, whole) if isinstance(stmt, If) else (stmt,)
        return tuple(code)

    def _may_meet(self, atomic: Atomic) -> bool:
        terms = terms_of(atomic.indices[0])[0]
        spread = any(self._context.thread in term.free and not term.reads_memory for term in terms)
        return atomic.buffer in self._found and atomic.width == 1 and not spread

    def _branch(self, branch: If, whole: Expr) -> Body:
        """The lanes vote first, to learn whether they all take it."""
        context, span = self._context, branch.span
        taken, all_take = Var("taken", boolean), context.registers("whole", boolean)
        if context.target.lanes % _VOTERS or (then := self.rewrite(branch.then, all_take[0])) == branch.then:
            return (branch,)
        others = Var("others", uint32)
        vote: list[Stmt] = [Shuffle(others, ShuffleMode.BALLOT, cast(~taken, uint32), ZERO, _VOTERS, span=span)]
        stragglers: Expr = others
        if context.target.lanes > _VOTERS:
            far = Var("others", uint32)
            vote.append(Shuffle(far, ShuffleMode.XOR, others, const(_VOTERS), context.target.lanes, span=span))
            stragglers |= far
        return (
            Let(taken, branch.condition, span=span),
            Store(all_take, (ZERO,), FALSE, span=span),
            *loops.guarded(whole, (*vote, Store(all_take, (ZERO,), stragglers.equals(0), span=span)), span),
            dataclasses.replace(branch, condition=taken, then=then),
        )


def _combined(original: Atomic, destination: Destination, whole: Expr, context: Context) -> Body:
    lets, atomic = with_operands_fixed(original)
    span, lanes, buffer = atomic.span, context.target.lanes, atomic.buffer
    key_type = int32 if buffer.size < 1 << 31 else int64
    key, first, probed = (Var(name, key_type) for name in ("key", "first_key", "probed_key"))
    update, wanted = context.registers("update", buffer.dtype), context.registers("wanted", boolean)
    leads, joins = (context.thread % lanes).equals(0), key.equals(first)
    total: Expr = select(joins, cast(update[0], destination.accumulator), destination.identity)
    folding: list[Stmt] = []
    for step in range(lanes.bit_length() - 1):
        own, other = Var("own", total.dtype), Var("other", total.dtype)
        folding += [
            Let(own, total, span=span),
            Shuffle(other, ShuffleMode.XOR, own, const(1 << step), lanes, span=span),
        ]
        total = apply(COMBINERS[atomic.op], own, other)
    folding.append(Store(update, (ZERO,), select(leads, cast(total, buffer.dtype), update[0]), span=span))
    folding.append(Store(wanted, (ZERO,), wanted[0] & (leads | ~joins), span=span))
    probe = (
        Let(key, select(atomic.mask, cast(atomic.indices[0], key_type), -1), span=span),
        Shuffle(first, ShuffleMode.INDEX, key, ZERO, lanes, span=span),
        Shuffle(probed, ShuffleMode.INDEX, key, const(lanes // 4), lanes, span=span),
        If(first.equals(probed) & (first >= 0), tuple(folding), span=span),
    )
    return (
        *lets,
        Store(update, (ZERO,), atomic.values[0], span=span),
        Store(wanted, (ZERO,), atomic.mask, span=span),
        *loops.guarded(whole, probe, span),
        dataclasses.replace(atomic, values=(update[0],), mask=wanted[0]),
    )
