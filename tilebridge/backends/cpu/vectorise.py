"""Turns each `Parallel` into serial loops around `Lanes`. Needs flat buffers.

Bounds checks are mostly linear in the position, so the vectors of a row that pass them all form one range. Those run a
copy of the body with no checks, and the few others run it under masks.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from tilebridge.backends.cpu.functions import POLYNOMIALS
from tilebridge.backends.cpu.lanes import Lanes
from tilebridge.core import loops
from tilebridge.core.effects import accesses
from tilebridge.core.ir import (
    INDEX,
    TRUE,
    ZERO,
    Apply,
    Body,
    Buffer,
    Const,
    Expr,
    For,
    If,
    Kernel,
    Let,
    Load,
    Op,
    Parallel,
    Space,
    Stmt,
    Store,
    Var,
    ceildiv,
    conjuncts,
    const,
    is_op,
    maximum,
    minimum,
    select,
    walk,
)
from tilebridge.core.ir.linear import coefficient
from tilebridge.core.passes.context import Context

_SAFE_MAGNITUDE = 1 << 61


def vectorise(kernel: Kernel, context: Context) -> Kernel:
    def change(stmt: Stmt) -> Body | None:
        return _expanded(stmt, context) if isinstance(stmt, Parallel) else None

    return dataclasses.replace(kernel, body=walk.transform(kernel.body, change))


def _serial(variables: list[Var], body: Body) -> Body:
    for var in reversed(variables):
        body = (For(var, const(var.high + 1), body),)
    return body


def _expanded(loop: Parallel, context: Context) -> Body:
    offsets = [access.region.origin[0] for access in accesses(loop.body)]
    widest = context.target.vector_bytes // 4

    def merit(var: Var) -> tuple[float, int]:
        """Vectors should be full, and should not gather."""
        slopes = [coefficient(offset, var) for offset in offsets]
        cost = 1 + sum(widest if slope not in (0, 1) else 1 for slope in slopes)
        return min(var.high + 1, widest) / cost, loop.vars.index(var)

    candidates = [var for var in loop.vars if var.high > 0]
    var = max(candidates, key=merit, default=None)
    if var is None or (reason := _obstacle(loop.body, var)) is not None:
        if var is not None and loop.span:
            context.note(loop.span, f"not vectorised: {reason}")
        return _serial(list(loop.vars), loop.body)
    values = [value for stmt in walk.statements(loop.body) for value in walk.expressions(stmt)]
    # A polynomial is one long chain, so two registers' worth keep the core busier.
    has_chains = any(isinstance(node, Apply) and node.op in POLYNOMIALS for node in walk.nodes(values))
    width = min(var.high + 1, widest * 2 if has_chains else widest)
    if loop.span:
        context.note(loop.span, f"vectors of {width} along {var.name}")
    return _serial([other for other in loop.vars if other is not var], _Row(var, width, loop.body).body())


def _obstacle(body: Body, var: Var) -> str | None:
    varying = {var}
    for stmt in walk.statements(body):
        values = list(walk.expressions(stmt))
        varies = any(not varying.isdisjoint(value.free) for value in values)
        varies |= any(load.buffer.space is Space.LOCAL for load in walk.loads(values))
        if not isinstance(stmt, Let | Store | If | For):
            return f"it has a statement of the kind {type(stmt).__name__}"
        if isinstance(stmt, For) and varies:
            return "its points run a loop for different lengths"
        if varies:
            varying.update(walk.bound(stmt))
    if any(buffer.space is Space.LOCAL and buffer.base for buffer in walk.buffers(body)):
        return "it has a view of a local buffer"
    return None


def _guards(body: Body) -> Iterator[Expr]:
    """The conditions that usually hold: those without which an access does not happen."""
    for stmt in walk.statements(body):
        if isinstance(stmt, If) and not stmt.otherwise:
            yield from conjuncts(stmt.condition)
        for node in walk.nodes(walk.expressions(stmt), lambda node: node.reads_memory):
            if is_op(node, Op.SELECT) and node.args[1].reads_memory and not node.args[2].reads_memory:
                yield from conjuncts(node.args[0])


def _pruned(stmt: Stmt) -> Body | None:
    if isinstance(stmt, If) and isinstance(stmt.condition, Const):
        return stmt.then if stmt.condition is TRUE else stmt.otherwise
    return None


class _Row:
    def __init__(self, var: Var, width: int, body: Body) -> None:
        self.var, self.width, self.inner = var, width, body
        self.vectors = ceildiv(const(var.high + 1), width).low

    def body(self) -> Body:
        settled, start, stop = self._clear_range()
        plain = walk.transform(walk.Substitution(dict.fromkeys(settled, TRUE)).body(self.inner), _pruned)
        whole, rest = divmod(self.var.high + 1, self.width)
        if not settled:
            step = Var.below("step", whole)
            tail = _lanes(self.var, const(whole * self.width), rest, plain) if rest else ()
            return *_serial([step], _lanes(self.var, step * self.width, self.width, plain)), *tail
        first, count = Var.like("first", start), Var.like("count", maximum(stop - start, 0))
        result: list[Stmt] = [Let(first, start), Let(count, maximum(stop - start, 0))]
        if count.high:
            step = Var.below("step", count)
            result.append(For(step, count, self._vector(first + step, plain, whole)))
        if count.low < self.vectors:
            step = Var.below("step", self.vectors - count)
            masked = self._vector(select(step < first, step, step + count), self.inner, self.vectors)
            result.append(For(step, self.vectors - count, masked))
        return tuple(result)

    def _clear_range(self) -> tuple[list[Expr], Expr, Expr]:
        """Conditions, and the range of whole vectors in which they all hold."""
        inner = walk.bound_within(self.inner)
        whole = (self.var.high + 1) // self.width
        settled: list[Expr] = []
        start: Expr = ZERO
        stop: Expr = const(whole)
        for test in dict.fromkeys(_guards(self.inner)):
            if test.reads_memory or not inner.isdisjoint(test.free):
                continue
            if self.var not in test.free:
                stop = select(test, stop, 0)
                settled.append(test)
            elif is_op(test, Op.LT) and test.args[0].dtype is INDEX:
                gap = test.args[0] - test.args[1]
                slope = coefficient(gap, self.var)
                if slope and all(max(-side.low, side.high) < _SAFE_MAGNITUDE for side in test.args):
                    rest = gap - self.var * slope
                    if slope > 0:
                        stop = minimum(stop, ceildiv(-rest, slope) // self.width)
                    else:
                        start = maximum(start, ceildiv(rest // -slope + 1, self.width))
                    settled.append(test)
        return settled, minimum(start, whole), stop

    def _vector(self, number: Expr, body: Body, bound: int) -> Body:
        """The body on one vector, whose number is below `bound`."""
        vector = Var("vector", INDEX, max(number.low, 0), min(number.high, bound - 1))
        return Let(vector, number), *_lanes(self.var, vector * self.width, self.width, body)


def _lanes(var: Var, start: Expr, count: int, body: Body) -> Body:
    """The body for `count` values of `var`, less those beyond its range."""
    lane = Var.below("lane", count)
    spread = walk.transform(body, _Spread(var, start + lane, lane).statement)
    return (Lanes(lane, loops.guarded(start + lane <= var.high, spread)),)


class _Spread(walk.Substitution):
    """Places a body on the lanes, each of which gets its own copy of a local buffer."""

    def __init__(self, var: Var, position: Expr, lane: Var) -> None:
        super().__init__({var: position})
        self.lane = lane
        self.copies: dict[Buffer, Buffer] = {}

    def _cell(self, buffer: Buffer, offset: Expr) -> tuple[Buffer, Expr]:
        width = self.lane.high + 1
        wide = self.copies.setdefault(
            buffer, Buffer.dense(buffer.name, buffer.dtype, Space.SHARED, [buffer.size * width])
        )
        return wide, offset * width + self.lane

    def visit(self, original: Expr, args: tuple[Expr, ...]) -> Expr:
        if isinstance(original, Load) and original.buffer.space is Space.LOCAL:
            wide, offset = self._cell(original.buffer, args[0])
            return wide[offset]
        return super().visit(original, args)

    def statement(self, original: Stmt) -> Body:
        stmt = self.operands(original)
        if isinstance(stmt, Store) and stmt.buffer.space is Space.LOCAL:
            wide, offset = self._cell(stmt.buffer, stmt.indices[0])
            return (Store(wide, (offset,), stmt.value),)
        return (stmt,)
