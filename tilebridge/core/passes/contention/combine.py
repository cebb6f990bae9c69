"""Combines the lanes of a wave that hit one address, where only the data say which they are.

Two lanes compare their addresses, which costs two shuffles. Only if those agree does the wave fold the updates of all
lanes with that address into the first lane's.

Legality: the operator is associative and commutative and no old value is used, so the final values are those of a
serial order; a float sum is regrouped, in float32 at least. The combined update stays where its parts were, in a kernel
where nothing orders memory. Shuffles need the whole wave, so only atomics that all threads reach are combined.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from tilebridge.core.ir import (
    ZERO,
    Atomic,
    Body,
    Break,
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
from tilebridge.core.ir.dtypes import boolean, int32, int64
from tilebridge.core.ir.linear import terms_of
from tilebridge.core.passes.atomics import COMBINERS, with_operands_fixed
from tilebridge.core.passes.contention.destinations import Destination, destinations, orders_memory
from tilebridge.core.passes.context import Context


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
    changes: dict[Stmt, Body] = {}
    for atomic in _reached_by_all(kernel.body, {kernel.thread, context.thread, context.wave}):
        spread = any(context.thread in term.free and not term.reads_memory for term in terms_of(atomic.indices[0])[0])
        if atomic.buffer in found and atomic.width == 1 and not spread and atomics.count(atomic) == 1:
            context.note(atomic.span, "lanes that hit one address combine their updates")
            changes[atomic] = _combined(atomic, found[atomic.buffer], context)
    return dataclasses.replace(kernel, body=walk.transform(kernel.body, changes.get)) if changes else kernel


def _reached_by_all(body: Body, varying: set[Var]) -> Iterator[Atomic]:
    for stmt in body:
        if any(isinstance(inner, Break | Continue | Return) for inner in walk.statements((stmt,))):
            return
        differs = any(value.reads_memory or not varying.isdisjoint(value.free) for value in walk.expressions(stmt))
        if differs or not isinstance(stmt, Let | For):
            varying.update(walk.bound(stmt))
        if isinstance(stmt, Atomic):
            yield stmt
        elif isinstance(stmt, For | If) and not differs:
            for inner in walk.bodies(stmt):
                yield from _reached_by_all(inner, varying)


def _combined(original: Atomic, destination: Destination, context: Context) -> Body:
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
    return (
        *lets,
        Store(update, (ZERO,), atomic.values[0], span=span),
        Store(wanted, (ZERO,), atomic.mask, span=span),
        Let(key, select(atomic.mask, cast(atomic.indices[0], key_type), -1), span=span),
        Shuffle(first, ShuffleMode.INDEX, key, ZERO, lanes, span=span),
        Shuffle(probed, ShuffleMode.INDEX, key, const(lanes // 4), lanes, span=span),
        If(first.equals(probed) & (first >= 0), tuple(folding), span=span),
        dataclasses.replace(atomic, values=(update[0],), mask=wanted[0]),
    )
