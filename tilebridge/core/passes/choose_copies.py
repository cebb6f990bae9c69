"""Chooses how each copy that no producer makes moves. Afterwards the only copies left are bulk copies.

A store goes to the bulk engine if nothing else in the kernel could notice that it lands late, and so does a loop of
atomics that combines a tile with a tensor. An accumulator goes that way too, through shared memory: whole if there is
room, else a few columns at a time through two small buffers. Loads go to the bulk engine if they can (`bulk_loads`),
else they run in the background. Everything else becomes a parallel loop.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Iterable, Iterator

from tilebridge.core import loops, occupancy
from tilebridge.core.effects import accesses
from tilebridge.core.ir import (
    ZERO,
    Atomic,
    AtomicOp,
    Body,
    Buffer,
    Copy,
    DType,
    Eviction,
    For,
    Gemm,
    Kernel,
    Parallel,
    Region,
    Space,
    Stmt,
    ThreadGroup,
    While,
    const,
    walk,
)
from tilebridge.core.ir.linear import coefficient
from tilebridge.core.ir.scheduled import Background, BlockLoop, BulkCopy, extended
from tilebridge.core.layout import SWIZZLE_SPANS, Axis, SharedLayout
from tilebridge.core.liveness import lifetimes, peak
from tilebridge.core.passes.bulk_loads import BulkLoads
from tilebridge.core.passes.contention.destinations import destinations
from tilebridge.core.passes.context import Context
from tilebridge.core.passes.order_blocks import may_communicate
from tilebridge.core.passes.streams import is_load
from tilebridge.core.passes.tile_updates import as_copy

_Change = Callable[[Body, list[For | While]], Iterator[Stmt]]


def choose_copies(kernel: Kernel, context: Context) -> Kernel:
    body, engine = kernel.body, context.bulk_engine
    if engine is not None:
        body, loads = _Stores(kernel, context).choose(), BulkLoads(kernel, engine, context)
        body = (walk.with_bodies(body[0], loads.choose), *body[1:]) if context.workers_barrier else loads.choose(body)

    def expand(stmt: Stmt, in_background: bool = False) -> Stmt:
        if type(stmt) is not Copy:
            return walk.with_bodies(stmt, lambda inner: [expand(s, isinstance(stmt, Background)) for s in inner])
        if stmt.eviction is not Eviction.NORMAL:
            context.note(stmt.span, f"{stmt.eviction.value} has no effect: only bulk copies take the hint")
        loop = loops.copy_loop(stmt)
        if is_load(stmt) and context.lane_engine:
            return loop if in_background else Background((loop,), span=stmt.span)
        return loop

    return dataclasses.replace(kernel, body=tuple(map(expand, body)))


def _refusal(combine: AtomicOp | None) -> str:
    return f"no bulk {'reduction' if combine else 'store'}"


class _Stores:
    def __init__(self, kernel: Kernel, context: Context) -> None:
        self.context = context
        self.body = kernel.body
        self.uses = collections.Counter(context.storage(access.buffer) for access in accesses(kernel.body))
        self.communicates = may_communicate(kernel.body)
        self.products = {s.c.buffer.extents: s.c.buffer for s in walk.statements(kernel.body) if isinstance(s, Gemm)}
        self.updated = {each.buffer for each in destinations(kernel, context) if not each.returns_values}
        self.room = self.room_at_the_end = 0
        self.lasting: dict[tuple[DType, int, int], list[Buffer]] = {}

    def choose(self) -> Body:
        context = self.context
        body = tuple(self._visit(self.body, [], self._bypass))
        used = peak(lifetimes(body, Space.SHARED, context), lambda buffer: occupancy.footprint(buffer, context))
        resident = occupancy.resident_blocks(used, occupancy.registers_needed(body, context), context)
        self.room = occupancy.shared_share(resident, context) - used
        self.room_at_the_end = 0 if context.is_persistent else used  # The rings' memory is free by then.
        return tuple(self._visit(body, [], self._store))

    def _visit(self, body: Body, around: list[For | While], change: _Change) -> Iterable[Stmt]:
        for stmt in change(body, around):
            if isinstance(stmt, ThreadGroup) and (stmt.first, stmt.count) != (0, self.context.threads):
                yield stmt  # The thread that starts bulk copies may not be among these.
                continue
            repeats = [stmt] if isinstance(stmt, For | While) and not isinstance(stmt, BlockLoop) else []
            yield walk.with_bodies(stmt, lambda inner, repeats=repeats: self._visit(inner, around + repeats, change))  # type: ignore[misc]

    def _bypass(self, body: Body, around: list[For | While]) -> Iterator[Stmt]:
        """Drops a shared buffer that only passes an accumulator on to a store, so that it can be chosen to fit."""
        skip = None
        for first, second in zip(body, (*body[1:], None), strict=False):
            if type(first) is Copy and type(second) is Copy and first.dest == second.source:
                between, direct = first.dest.buffer, dataclasses.replace(second, source=first.source)
                only_passes = between.space is Space.SHARED and self.uses[between] == 2
                if only_passes and between.dtype is second.dest.buffer.dtype and self._can_stage(direct, around, None):
                    skip = second
                    self.context.note(first.span, f"{between.name} is replaced by buffers chosen to fit")
                    yield direct
                    continue
            if first is not skip:
                yield first

    def _store(self, body: Body, around: list[For | While]) -> Iterator[Stmt]:
        for stmt in body:
            if type(stmt) is Copy and stmt.dest.buffer.space is Space.GLOBAL:
                yield from self._send(stmt, around, None) or [stmt]
            else:
                yield from (isinstance(stmt, Parallel) and self._update(stmt, around)) or [stmt]

    def _update(self, loop: Parallel, around: list[For | While]) -> list[Stmt]:
        for atomic in walk.statements(loop.body):
            if isinstance(atomic, Atomic) and atomic.buffer.space is Space.GLOBAL:
                copy = as_copy(atomic, loop, self.context)
                if isinstance(copy, Copy) and (copy.source.buffer.space is Space.SHARED or self._is_product(copy)):
                    return self._send(copy, around, atomic.op)
                if atomic.bulk:
                    reason = copy if isinstance(copy, str) else "its values are not a tile in shared memory"
                    self.context.note(atomic.span, f"no bulk reduction: {reason}")
        return []

    def _send(self, copy: Copy, around: list[For | While], combine: AtomicOp | None) -> list[Stmt]:
        """What stands for a store, or with `combine` a reduction; nothing if the engine cannot make it."""
        if copy.source.buffer.space is Space.SHARED:
            bulk = self._bulk(copy, around, combine, explain=True)
            return [bulk] if bulk else []
        return self._staged(copy, around, combine) if self._can_stage(copy, around, combine) else []

    def _obstacle(self, copy: Copy, around: list[For | While], combine: AtomicOp | None) -> str | None:
        dest, refusal = copy.dest, _refusal(combine)
        if dest.buffer not in self.updated if combine else self.uses[self.context.storage(dest.buffer)] > 1:
            return f"{refusal}: other statements may touch {dest.buffer.name}"
        if self.communicates:
            return f"{refusal}: the kernel orders its accesses with other blocks'"
        changing = {var for stmt in walk.statements(around[:1]) for var in walk.bound(stmt)}
        for loop in () if combine else around:
            apart = isinstance(loop, For) and any(
                start.free & changing == {loop.var}
                and not start.reads_memory
                and abs(coefficient(start, loop.var) or 0) >= extent
                for start, extent in zip(dest.origin, dest.extents, strict=True)
            )
            if not apart:
                return f"{refusal}: iterations of the loop may store to the same place"
        return None

    def _bulk(self, copy: Copy, around: list[For | While], combine: AtomicOp | None, explain: bool) -> BulkCopy | None:
        assert self.context.bulk_engine is not None
        plan = self._obstacle(copy, around, combine) or self.context.bulk_engine.plan(copy, self.context, combine)
        if explain:
            self.context.note(copy.span, plan if isinstance(plan, str) else plan.summary)
        return None if isinstance(plan, str) else extended(copy, BulkCopy, plan=plan, combine=combine)

    def _staging(self, copy: Copy, columns: int) -> Buffer:
        shape = (copy.source.extents[0], columns)
        buffer = Buffer.dense(
            f"{copy.dest.buffer.name}_staging", copy.dest.buffer.dtype, Space.SHARED, shape, copy.span
        )
        self.context.shared_layouts[buffer] = SharedLayout.widest(buffer)
        self.context.own_buffers.add(buffer)
        return buffer

    def _is_product(self, copy: Copy) -> bool:
        """Whether its source lies as a matrix product does, whose rows make poor vectors."""
        source = copy.source
        return source.buffer.space is Space.FRAGMENT and source.is_whole and source.extents in self.products

    def _can_stage(self, copy: Copy, around: list[For | While], combine: AtomicOp | None) -> bool:
        if not (
            self._is_product(copy) and copy.dest.buffer.space is Space.GLOBAL and self.context.thrift.staged_stores
        ):
            return False
        trial = dataclasses.replace(copy, source=self._staging(copy, copy.source.extents[1]).whole)
        return self._bulk(trial, around, combine, explain=False) is not None

    def _staging_buffers(self, copy: Copy, room: int, lasting: bool) -> list[Buffer]:
        """One for the whole accumulator or two for its pieces, as wide as fit. Those that last are used again."""
        (rows, columns), dtype = copy.source.extents, copy.dest.buffer.dtype
        digits = self.context.layouts[self.products[rows, columns]].digits[1]
        most = digits[-1].extent if digits and digits[-1].axis is Axis.REGISTER else 1
        for count in range(1, most + 1):
            width = columns // count
            if most % count or (count > 1 and width * dtype.bytes % SWIZZLE_SPANS[0]):
                continue
            buffers = self.lasting.setdefault((dtype, rows, width), []) if lasting else []
            missing = max(min(count, 2) - len(buffers), 0)
            if not missing or missing * rows * width * dtype.bytes <= room:
                buffers += [self._staging(copy, width) for _ in range(missing)]
                self.room -= missing * rows * width * dtype.bytes if lasting else 0
                return buffers
        return []

    def _staged(self, copy: Copy, around: list[For | While], combine: AtomicOp | None) -> list[Stmt]:
        repeats = bool(around and combine)
        room = self.room if repeats else max(self.room, self.room_at_the_end)
        buffers = self._staging_buffers(copy, room, lasting=repeats or self.context.is_persistent)
        if not buffers:
            self.context.note(copy.span, f"{_refusal(combine)}: shared memory has no room to stage it")
            return []
        (rows, width), self.context.has_staged_stores = buffers[0].extents, True
        pieces: list[Stmt] = []
        for piece in range(copy.source.extents[1] // width):
            staging, dest = buffers[piece % 2].whole, copy.dest
            source = Region(copy.source.buffer, (ZERO, const(piece * width)), (rows, width))
            part = Region(
                dest.buffer, (*dest.origin[:-1], dest.origin[-1] + piece * width), (*dest.extents[:-1], width)
            )
            store = self._bulk(dataclasses.replace(copy, source=staging, dest=part), around, combine, explain=True)
            if store is None:
                return []
            pieces += [Copy(source, staging, span=copy.span), store]
        return pieces
