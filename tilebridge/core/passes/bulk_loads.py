"""Gives the bulk engine the loads that no producer makes. One of the block's own threads starts each, and all wait.

The engine takes another path to memory than the threads do, so it loads only what nothing writes while the kernel runs.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence

from tilebridge.core import loops
from tilebridge.core.copy_engines import BulkEngine, BulkQueue
from tilebridge.core.ir import (
    ZERO,
    Barrier,
    Body,
    Buffer,
    Copy,
    Expr,
    Kernel,
    Run,
    Space,
    Stmt,
    Store,
    ThreadGroup,
    cast,
    const,
    index,
    walk,
)
from tilebridge.core.ir.dtypes import uint32, uint64
from tilebridge.core.ir.scheduled import Background, BulkCopy, Ring, RingOp, Turn, extended
from tilebridge.core.passes.context import Context
from tilebridge.core.passes.lower_tiles import located
from tilebridge.core.passes.order_blocks import may_communicate

_MOST_SLOTS = 32
"""The bits of the register that holds their parities."""


class _Arrivals(BulkQueue):
    """A signal for each slot of a ring, or just one. Every thread notes the parity of each slot's latest load.

    A wait may therefore be repeated, or come where no load has started. A load overwrites what the last one brought, so
    a barrier lies between them, and no thread can miss a phase.
    """

    def __init__(self, copy: Copy, ring: Ring | None, engine: BulkEngine, context: Context) -> None:
        self.ring, self._engine, name = ring, engine, copy.dest.buffer.name
        self.signals = (Buffer.dense(f"{name}_arrived", uint64, Space.SHARED, [ring.depth if ring else 1], copy.span),)
        self._memory, self._parities = context.flat(self.signals[0]), context.registers(f"{name}_parities", uint32)

    def reset(self) -> Stmt:
        return Store(self._parities, (ZERO,), const(-1, uint32))

    def initialise(self) -> Body:
        slot = loops.counter("slot", self._memory.size)
        return loops.unrolled([slot], self._engine.signals.initialise(Run(self._memory, slot), 1))

    def start(self, copy: BulkCopy, context: Context) -> Body:
        slot = copy.dest.origin[0] if self.ring else ZERO
        signal, size = Run(self._memory, slot), math.prod(copy.dest.extents) * copy.dest.buffer.dtype.bytes
        # The fence covers the writes that the barrier in front has made known to this thread.
        issue = (
            *self._engine.fence,
            *self._engine.signals.arrive(signal, size),
            *copy.plan.issue(copy, signal, context),
        )
        flip = Store(self._parities, (ZERO,), self._parities[0] ^ const(1, uint32) << cast(slot, uint32))
        return flip, *loops.guarded(context.thread.equals(0), issue)

    def wait_for(self, slot: Expr) -> Body:
        return self._engine.signals.wait(Run(self._memory, slot), index(self._parities[0] >> cast(slot, uint32) & 1))

    def wait(self, pending: int, registers: Sequence[Buffer]) -> Body:
        return self.wait_for(ZERO)


class BulkLoads:
    def __init__(self, kernel: Kernel, engine: BulkEngine, context: Context) -> None:
        self._engine, self._context = engine, context
        self._written, self._communicates = context.effects(*kernel.body).writes, may_communicate(kernel.body)
        self._queues: dict[object, _Arrivals] = {}
        fills = [stmt for stmt in walk.statements(kernel.body) if isinstance(stmt, Background) and stmt.ring]
        self._gathered = {fill.ring for fill in fills if not all(isinstance(stmt, Copy) for stmt in fill.body)}

    def choose(self, body: Body) -> Body:
        """`body` is what all of the user's threads run."""
        body = tuple(self._visit(body, None))
        if not self._queues:
            return body
        queues = self._queues.values()

        def awaited(stmt: Stmt) -> Body | None:
            if not (isinstance(stmt, RingOp) and stmt.turn is Turn.WAIT and stmt.slot is not None):
                return None
            waits = [wait for queue in queues if queue.ring is stmt.ring for wait in queue.wait_for(stmt.slot)]
            return stmt, *located(waits, stmt)

        first = next(stmt for stmt in walk.statements(body) if isinstance(stmt, BulkCopy))
        signals = (*(stmt for queue in queues for stmt in queue.initialise()), *self._engine.fence)
        setup = (
            *(queue.reset() for queue in queues),
            *loops.guarded(self._context.thread.equals(0), signals),
            Barrier(),
        )
        return (*located(setup, first), *walk.transform(body, awaited))

    def _visit(self, body: Body, ring: Ring | None) -> Iterator[Stmt]:
        for stmt in body:
            if type(stmt) is Copy and (stmt.source.buffer.space, stmt.dest.buffer.space) == (
                Space.GLOBAL,
                Space.SHARED,
            ):
                yield self._load(stmt, ring)
            elif isinstance(stmt, ThreadGroup):
                yield stmt
            else:
                inner = stmt.ring if isinstance(stmt, Background) else ring
                yield walk.with_bodies(stmt, functools.partial(self._visit, ring=inner))

    def _obstacle(self, copy: Copy, ring: Ring | None) -> str | None:
        if self._context.storage(copy.source.buffer) in self._written:
            return f"no bulk load: the kernel may write to {copy.source.buffer.name}"
        if ring in self._gathered:
            return "no bulk load: the threads gather for this pipeline, and the engine's fences would hold them up"
        if ring and ring.depth > _MOST_SLOTS:
            return f"no bulk load: the pipeline has more than {_MOST_SLOTS} stages"
        return "no bulk load: the kernel orders its accesses with other blocks'" if self._communicates else None

    def _load(self, copy: Copy, ring: Ring | None) -> Copy:
        plan = self._obstacle(copy, ring) or self._engine.plan(copy, self._context)
        self._context.note(copy.span, plan if isinstance(plan, str) else plan.summary)
        if isinstance(plan, str):
            return copy
        key = copy.dest.buffer if ring else copy
        if key not in self._queues:
            self._queues[key] = _Arrivals(copy, ring, self._engine, self._context)
        return extended(copy, BulkCopy, plan=dataclasses.replace(plan, queue=self._queues[key]))
