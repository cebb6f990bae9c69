"""Applies the launch guards: sizes take the ranges and divisors that this variant may assume.

Every variable derived from them is bound afresh with its tighter range, and code that is now dead goes.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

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
    mentioned = [buffer for buffer in walk.buffers(kernel.body) if buffer.space is Space.GLOBAL]
    for buffer in dict.fromkeys([*(buffer.storage for buffer in mentioned), *mentioned]):
        shape, strides, base = change.field((buffer.shape, buffer.strides, buffer.base))
        buffers[buffer] = dataclasses.replace(buffer, shape=shape, strides=strides, base=base)
        context.origins[buffers[buffer]] = buffer
    grid = change.field(kernel.grid)
    blocks = tuple(_rebind(var, extent, change) for var, extent in zip(kernel.blocks, grid, strict=True))
    return dataclasses.replace(kernel, grid=grid, blocks=blocks, body=_refine(kernel.body, change))


def _rebind(var: Var, extent: Expr, change: walk.Substitution) -> Var:
    narrowed = Var.below(var.name, extent)
    change.known[var] = narrowed if narrowed.high else const(0)
    return narrowed


def _refine(body: Body, change: walk.Substitution) -> Body:
    return tuple([refined for stmt in body for refined in _refine_statement(change.operands(stmt), change)])


def _refine_statement(stmt: Stmt, change: walk.Substitution) -> Iterator[Stmt]:
    if any(var in change.known for var in walk.bound(stmt)):
        # The variable is bound a second time, so what was derived from its first binding no longer holds.
        stale = set(walk.bound(stmt))
        change.known = {node: value for node, value in change.known.items() if stale.isdisjoint(node.free)}
    match stmt:
        case Let() if not stmt.value.reads_memory and stmt.value.depth <= DEEPEST_INLINED:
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
