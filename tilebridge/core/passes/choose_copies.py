"""Chooses how each copy that is not in a ring moves. Afterwards the only copies left are bulk copies.

A store goes to the bulk engine if nothing else in the kernel could notice that it lands late. An accumulator is stored
that way too, through shared memory: whole if there is room, else a few columns at a time through two small buffers.
Other loads into shared memory run in the background, and everything else becomes a parallel loop.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Iterable, Iterator

from tilebridge.core import loops, occupancy
from tilebridge.core.effects import accesses
from tilebridge.core.ir import ZERO, Body, Buffer, Copy, For, Gemm, Kernel, Region, Space, Stmt, While, const, walk
from tilebridge.core.ir.linear import coefficient
from tilebridge.core.ir.scheduled import Background, BlockLoop, BulkCopy, extended
from tilebridge.core.layout import SWIZZLE_SPANS, Axis, SharedLayout
from tilebridge.core.liveness import lifetimes, peak
from tilebridge.core.passes.context import Context
from tilebridge.core.passes.order_blocks import may_communicate
from tilebridge.core.passes.streams import is_load

_Change = Callable[[Body, list[For | While]], Iterator[Stmt]]


def choose_copies(kernel: Kernel, context: Context) -> Kernel:
    body = _Stores(kernel, context).choose() if context.bulk_engine else kernel.body

    def expand(stmt: Stmt, in_background: bool = False) -> Stmt:
        if type(stmt) is not Copy:
            return walk.with_bodies(stmt, lambda inner: [expand(s, isinstance(stmt, Background)) for s in inner])
        loop = loops.copy_loop(stmt)
        return (
            Background((loop,), span=stmt.span) if is_load(stmt) and context.lane_engine and not in_background else loop
        )

    return dataclasses.replace(kernel, body=tuple(map(expand, body)))


class _Stores:
    def __init__(self, kernel: Kernel, context: Context) -> None:
        self.context = context
        self.body = kernel.body
        self.uses = collections.Counter(context.storage(access.buffer) for access in accesses(kernel.body))
        self.communicates = may_communicate(kernel.body)
        self.products = {s.c.buffer.extents: s.c.buffer for s in walk.statements(kernel.body) if isinstance(s, Gemm)}
        self.room = 0

    def choose(self) -> Body:
        context = self.context
        body = tuple(self._visit(self.body, [], self._bypass))
        used = peak(lifetimes(body, Space.SHARED, context), lambda buffer: occupancy.footprint(buffer, context))
        resident = occupancy.resident_blocks(used, occupancy.registers_needed(body, context), context)
        self.room = occupancy.shared_share(resident, context) - used
        if not context.is_persistent:
            self.room = max(self.room, used)  # The rings' memory is free by the end.
        return tuple(self._visit(body, [], self._store))

    def _visit(self, body: Body, around: list[For | While], change: _Change) -> Iterable[Stmt]:
        for stmt in change(body, around):
            repeats = [stmt] if isinstance(stmt, For | While) and not isinstance(stmt, BlockLoop) else []
            yield walk.with_bodies(stmt, lambda inner, repeats=repeats: self._visit(inner, around + repeats, change))  # type: ignore[misc]

    def _bypass(self, body: Body, around: list[For | While]) -> Iterator[Stmt]:
        """Drops a shared buffer that only passes an accumulator on to a store, so that it can be chosen to fit."""
        skip = None
        for first, second in zip(body, (*body[1:], None), strict=False):
            if type(first) is Copy and type(second) is Copy and first.dest == second.source:
                between, direct = first.dest.buffer, dataclasses.replace(second, source=first.source)
                only_passes = between.space is Space.SHARED and self.uses[between] == 2
                if only_passes and between.dtype is second.dest.buffer.dtype and self._can_stage(direct, around):
                    skip = second
                    self.context.note(first.span, f"{between.name} is replaced by buffers chosen to fit")
                    yield direct
                    continue
            if first is not skip:
                yield first

    def _store(self, body: Body, around: list[For | While]) -> Iterator[Stmt]:
        for stmt in body:
            if type(stmt) is not Copy or stmt.dest.buffer.space is not Space.GLOBAL:
                yield stmt
            elif stmt.source.buffer.space is Space.SHARED:
                yield self._bulk(stmt, around, explain=True) or stmt
            else:
                yield from (self._can_stage(stmt, around) and self._staged(stmt, around)) or [stmt]

    def _obstacle(self, copy: Copy, around: list[For | While]) -> str | None:
        dest = copy.dest
        if self.uses[self.context.storage(dest.buffer)] > 1:
            return f"no bulk store: other statements may touch {dest.buffer.name}"
        if self.communicates:
            return "no bulk store: the kernel orders its accesses with other blocks'"
        changing = {var for stmt in walk.statements(around[:1]) for var in walk.bound(stmt)}
        for loop in around:
            apart = isinstance(loop, For) and any(
                start.free & changing == {loop.var}
                and not start.reads_memory
                and abs(coefficient(start, loop.var) or 0) >= extent
                for start, extent in zip(dest.origin, dest.extents, strict=True)
            )
            if not apart:
                return "no bulk store: iterations of the loop may store to the same place"
        return None

    def _bulk(self, copy: Copy, around: list[For | While], explain: bool) -> BulkCopy | None:
        assert self.context.bulk_engine is not None
        plan = self._obstacle(copy, around) or self.context.bulk_engine.plan(copy, self.context)
        if explain:
            self.context.note(copy.span, plan if isinstance(plan, str) else plan.summary)
        return None if isinstance(plan, str) else extended(copy, BulkCopy, plan=plan)

    def _staging(self, copy: Copy, columns: int) -> Buffer:
        shape = (copy.source.extents[0], columns)
        buffer = Buffer.dense(
            f"{copy.dest.buffer.name}_staging", copy.dest.buffer.dtype, Space.SHARED, shape, copy.span
        )
        self.context.shared_layouts[buffer] = SharedLayout.widest(buffer)
        self.context.own_buffers.add(buffer)
        return buffer

    def _can_stage(self, copy: Copy, around: list[For | While]) -> bool:
        """Whether it stores a tile that lies as a matrix product does, whose rows make poor vectors."""
        source = copy.source
        if not (source.buffer.space is Space.FRAGMENT and source.is_whole and source.shape in self.products):
            return False
        trial = dataclasses.replace(copy, source=self._staging(copy, source.extents[1]).whole)
        stores = copy.dest.buffer.space is Space.GLOBAL and self.context.thrift.staged_stores
        return stores and self._bulk(trial, around, explain=False) is not None

    def _staged(self, copy: Copy, around: list[For | While]) -> list[Stmt]:
        (rows, columns), size = copy.source.extents, copy.dest.buffer.dtype.bytes
        digits = self.context.layouts[self.products[rows, columns]].digits[1]
        most = digits[-1].extent if digits and digits[-1].axis is Axis.REGISTER else 1
        counts = [
            n for n in range(1, most + 1) if most % n == 0 and (n == 1 or columns // n * size % SWIZZLE_SPANS[0] == 0)
        ]
        count = next((n for n in counts if rows * columns // n * size * min(n, 2) <= self.room), None)
        if count is None:
            self.context.note(copy.span, "no bulk store: shared memory has no room to stage it")
            return []
        width, self.context.has_staged_stores = columns // count, True
        buffers = [self._staging(copy, width) for _ in range(min(count, 2))]
        self.room -= len(buffers) * rows * width * size if self.context.is_persistent else 0
        pieces: list[Stmt] = []
        for piece in range(count):
            staging, dest = buffers[piece % 2].whole, copy.dest
            source = Region(copy.source.buffer, (ZERO, const(piece * width)), (rows, width))
            part = Region(
                dest.buffer, (*dest.origin[:-1], dest.origin[-1] + piece * width), (*dest.extents[:-1], width)
            )
            store = dataclasses.replace(copy, source=staging, dest=part)
            pieces += [Copy(source, staging, span=copy.span), self._bulk(store, around, explain=True) or store]
        return pieces
