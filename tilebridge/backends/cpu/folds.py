"""Copies, reductions and scans as loops. Needs the forms that `canonicalise` leaves: folds between whole fragments."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from tilebridge.core import loops
from tilebridge.core.ir import (
    Body,
    Buffer,
    Copy,
    Expr,
    For,
    Kernel,
    Let,
    Reduce,
    Scan,
    Space,
    Stmt,
    Store,
    Var,
    cast,
    const,
    index,
    walk,
)
from tilebridge.core.passes.canonicalise import combined
from tilebridge.core.passes.context import Context

_ACCUMULATORS = 4
"""Vectors of partial results: enough to hide the latency of an addition."""

_Position = Sequence[Expr | int]


def expand_folds(kernel: Kernel, context: Context) -> Kernel:
    def change(stmt: Stmt) -> Body | None:
        if isinstance(stmt, Copy):
            return (loops.copy_loop(stmt),)
        if isinstance(stmt, Reduce):
            return _Fold(stmt).reduce(context.target.vector_bytes // 4)
        return _Fold(stmt).scan() if isinstance(stmt, Scan) else None

    return dataclasses.replace(kernel, body=walk.transform(kernel.body, change))


class _Fold:
    def __init__(self, stmt: Reduce | Scan) -> None:
        self.stmt, self.axis, self.span = stmt, stmt.axis, stmt.span
        self.dests = [region.buffer for region in stmt.dests]
        extents = stmt.sources[0].extents
        self.length, self.others = extents[self.axis], extents[: self.axis] + extents[self.axis + 1 :]

    def _at(self, others: Sequence[Expr], step: Expr | int) -> tuple[Expr | int, ...]:
        return (*others[: self.axis], step, *others[self.axis :])

    def _terms(self, others: Sequence[Expr], step: Expr | int) -> list[Expr]:
        pairs = zip(self.stmt.sources, self.stmt.combiner.left, strict=True)
        return [cast(region.buffer[self._at(others, step)], var.dtype) for region, var in pairs]

    def _put(self, buffers: Sequence[Buffer], at: _Position, values: Sequence[Expr]) -> Body:
        """Computes all the values before it stores any."""
        lets = [Let(Var("folded", value.dtype), value) for value in values]
        stores = [Store(buffer, tuple(map(index, at)), let.var) for buffer, let in zip(buffers, lets, strict=True)]
        return (*lets, *stores)

    def _join(
        self, buffers: Sequence[Buffer], at: _Position, terms: Sequence[Expr], old: _Position | None = None
    ) -> Body:
        left = [buffer[tuple(at if old is None else old)] for buffer in buffers]
        return self._put(buffers, at, combined(self.stmt.combiner, left, terms))

    def reduce(self, lanes: int) -> Body:
        inner = self.others[self.axis :]
        if self.length > 1 and max(inner, default=1) == 1:
            return self._along_rows(lanes)
        step = Var.below("step", self.length)
        start = loops.parallel(
            self.others, lambda at: self._put(self.dests, at, self.stmt.combiner.identity), self.span
        )
        add = loops.parallel(self.others, lambda at: self._join(self.dests, at, self._terms(at, step)), self.span)
        return start, For(step, const(self.length), (add,))

    def _along_rows(self, lanes: int) -> Body:
        """Each row streams through a few vectors of partial results, which then fold in halves."""
        width = min(lanes * _ACCUMULATORS, 1 << self.length.bit_length() - 1)
        partial = [Buffer.dense("partial", dest.dtype, Space.SHARED, (width,)) for dest in self.dests]
        row = [Var.below("row", extent) for extent in self.others]
        chunks, rest = divmod(self.length, width)
        chunk = Var.below("chunk", chunks)

        def add(first: Expr | int, count: int) -> Stmt:
            return loops.parallel((count,), lambda at: self._join(partial, at, self._terms(row, first + at[0])), None)

        def halve(half: int) -> Stmt:
            return loops.parallel((half,), lambda at: self._join(partial, at, [p[at[0] + half] for p in partial]), None)

        body: Body = (
            loops.parallel((width,), lambda at: self._put(partial, at, self.stmt.combiner.identity), None),
            For(chunk, const(chunks), (add(chunk * width, width),)),
            *([add(chunks * width, rest)] if rest else []),
            *(halve(width >> level) for level in range(1, width.bit_length())),
            *self._put(self.dests, row, [each[0] for each in partial]),
        )
        for var in reversed(row):
            body = (For(var, const(var.high + 1), body, span=self.span),)
        return body

    def scan(self) -> Body:
        assert isinstance(self.stmt, Scan)
        first, direction = (self.length - 1, -1) if self.stmt.reverse else (0, 1)
        done = Var.below("step", self.length - 1)
        previous = done * direction + first

        def start(at: Sequence[Var]) -> Body:
            return self._put(self.dests, self._at(at, first), self._terms(at, first))

        def extend(at: Sequence[Var]) -> Body:
            step = previous + direction
            return self._join(self.dests, self._at(at, step), self._terms(at, step), self._at(at, previous))

        rest = For(done, const(self.length - 1), (loops.parallel(self.others, extend, self.span),))
        return loops.parallel(self.others, start, self.span), *([rest] if self.length > 1 else [])
