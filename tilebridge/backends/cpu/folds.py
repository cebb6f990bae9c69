"""Copies, reductions and scans as loops. Needs the forms that `canonicalise` leaves: folds between whole fragments."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from tilebridge.backends.cpu.fuse import is_plain, is_pointwise
from tilebridge.core import loops
from tilebridge.core.ir import (
    Body,
    Buffer,
    Copy,
    Expr,
    For,
    Kernel,
    Let,
    Parallel,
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


def expand_copies(kernel: Kernel, context: Context) -> Kernel:
    body = walk.transform(kernel.body, lambda stmt: (loops.copy_loop(stmt),) if isinstance(stmt, Copy) else None)
    return dataclasses.replace(kernel, body=body)


def expand_folds(kernel: Kernel, context: Context) -> Kernel:
    def expanded(body: Body) -> Body:
        result: list[Stmt] = []
        for before, stmt in zip((None, *body), body, strict=False):
            if isinstance(stmt, Reduce):
                fold = _Fold(stmt)
                if isinstance(before, Parallel) and fold.can_absorb(before, context):
                    fold.producer = before
                    result.pop()
                result += fold.reduce(context.target.vector_bytes // 4)
            else:
                result += _Fold(stmt).scan() if isinstance(stmt, Scan) else (walk.with_bodies(stmt, expanded),)
        return tuple(result)

    return dataclasses.replace(kernel, body=expanded(kernel.body))


class _Fold:
    def __init__(self, stmt: Reduce | Scan) -> None:
        self.stmt, self.axis, self.span = stmt, stmt.axis, stmt.span
        self.dests = [region.buffer for region in stmt.dests]
        extents = stmt.sources[0].extents
        self.length, self.others = extents[self.axis], extents[: self.axis] + extents[self.axis + 1 :]
        self.is_along_rows = self.length > 1 and max(self.others[self.axis :], default=1) == 1
        self.producer: Parallel | None = None
        """The loop before, if each of its points is to run just before its term is folded."""

    def can_absorb(self, loop: Parallel, context: Context) -> bool:
        sources = [region.buffer for region in self.stmt.sources]
        return (
            self.is_along_rows
            and loop.extents == sources[0].shape
            and is_plain(loop, context)
            and all(is_pointwise(loop, source, context) for source in sources)
        )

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
        if self.is_along_rows:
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
            lane = Var.below("lane", count)
            body = self._join(partial, [lane], self._terms(row, first + lane))
            if self.producer is not None:
                point = dict(zip(self.producer.vars, map(index, self._at(row, first + lane)), strict=True))
                body = (*walk.Substitution(point).body(self.producer.body), *body)
            return Parallel((lane,), (const(count),), body, span=self.span if count == width else None)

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
