"""Applies the launch guards: sizes take the ranges and divisors that this variant may assume.

Every variable derived from them is bound afresh with its tighter range, and code that is now dead goes. Values
that read no memory take the place of their variables, up to a depth.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from tilebridge.core.effects import accesses
from tilebridge.core.ir import (
    FALSE,
    TRUE,
    Body,
    Buffer,
    Expr,
    For,
    If,
    Kernel,
    Let,
    Parallel,
    Space,
    Stmt,
    Var,
    const,
    walk,
)
from tilebridge.core.ir.expr import DEEPEST_INLINED
from tilebridge.core.passes.context import Context


def specialise(kernel: Kernel, context: Context) -> Kernel:
    values: dict[Var, Expr] = {}
    for size, facts in zip(context.program.sizes, context.guards.sizes, strict=True):
        low = -(-facts.low // facts.divisor) * facts.divisor
        narrowed = Var(size.name, size.dtype, low, facts.high // facts.divisor * facts.divisor, facts.divisor)
        values[size] = const(facts.low, size.dtype) if facts.low == facts.high else narrowed
        context.origins[narrowed] = size
    buffers: dict[Buffer, Buffer] = {}
    change = walk.Substitution(values, buffers)
    mentioned = [access.buffer for access in accesses(kernel.body) if access.buffer.space is Space.GLOBAL]
    for buffer in dict.fromkeys([*(buffer.storage for buffer in mentioned), *mentioned]):
        shape, strides, base = change.field((buffer.shape, buffer.strides, buffer.base))
        buffers[buffer] = dataclasses.replace(buffer, shape=shape, strides=strides, base=base)
        context.origins[buffers[buffer]] = buffer
    grid = change.field(kernel.grid)
    blocks = tuple(_rebind(var, extent, change) for var, extent in zip(kernel.blocks, grid, strict=True))
    return dataclasses.replace(
        kernel, grid=grid, blocks=blocks, body=_refine(kernel.body, _Shallow(change.known, buffers))
    )


def _rebind(var: Var, extent: Expr, change: walk.Substitution) -> Var:
    narrowed = Var.below(var.name, extent)
    change.known[var] = narrowed if narrowed.high else const(0)
    return narrowed


class _Shallow(walk.Substitution):
    """Names the values that grow deep. Each statement that used a long chain would otherwise repeat all of it."""

    def __init__(self, values: dict[Expr, Expr], buffers: dict[Buffer, Buffer]) -> None:
        super().__init__(values, buffers)
        self.lets: list[Let] = []

    def visit(self, original: Expr, args: tuple[Expr, ...]) -> Expr:
        value = super().visit(original, args)
        if value.reads_memory or value.depth <= DEEPEST_INLINED:
            return value
        self.lets.append(Let(Var.like("value", value), value))
        return self.lets[-1].var


def _refine(body: Body, change: _Shallow) -> Body:
    code: list[Stmt] = []
    named: set[Var] = set()
    for original in body:
        stmt = change.operands(original)
        code += (dataclasses.replace(let, span=stmt.span) for let in change.lets)
        named.update(let.var for let in change.lets)
        change.lets.clear()
        code += _refine_statement(stmt, change)
    if named:
        change.known = {node: value for node, value in change.known.items() if named.isdisjoint(value.free)}
    return tuple(code)


def _refine_statement(stmt: Stmt, change: _Shallow) -> Iterator[Stmt]:
    if any(var in change.known for var in walk.bound(stmt)):
        # The variable is bound a second time, so what was derived from its first binding no longer holds.
        stale = set(walk.bound(stmt))
        change.known = {node: value for node, value in change.known.items() if stale.isdisjoint(node.free)}
    match stmt:
        case Let() if not stmt.value.reads_memory:
            change.known[stmt.var] = stmt.value
            return
        case Let():
            change.known[stmt.var] = var = Var.like(stmt.var.name, stmt.value)
            stmt = dataclasses.replace(stmt, var=var)
        case If() if stmt.condition is TRUE or stmt.condition is FALSE:
            yield from _refine(stmt.then if stmt.condition is TRUE else stmt.otherwise, change)
            return
        case For() if stmt.extent.high < 1:
            return
        case For():
            stmt = dataclasses.replace(stmt, var=_rebind(stmt.var, stmt.extent, change))
        case Parallel() if any(extent.high < 1 for extent in stmt.extents):
            return
        case Parallel():
            axes = zip(stmt.vars, stmt.extents, strict=True)
            stmt = dataclasses.replace(stmt, vars=tuple(_rebind(var, extent, change) for var, extent in axes))
    yield walk.with_bodies(stmt, lambda inner: _refine(inner, change))
