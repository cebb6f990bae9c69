"""The table in shared memory that stands for the first cells of a destination while a block updates them."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence

from tilebridge.core import loops
from tilebridge.core.ir import (
    Atomic,
    AtomicOp,
    Body,
    Buffer,
    Expr,
    Let,
    Order,
    Parallel,
    Scope,
    Space,
    Stmt,
    Store,
    Var,
    cast,
    const,
)
from tilebridge.core.ir.dtypes import int32
from tilebridge.core.passes.contention.destinations import Destination, cell, element, size
from tilebridge.core.passes.context import Context

_MARK = int32


def shows_updates(atomic: Atomic, destination: Destination, updates: int) -> bool:
    """Whether a cell that got from one to so many updates always differs from the identity."""
    dtype = destination.accumulator
    counts = atomic.op is AtomicOp.ADD and dtype.is_integer
    return counts and all(step.low > 0 and step.high * updates < 1 << dtype.bits for step in atomic.values)


def cell_bytes(destination: Destination, marked: bool) -> int:
    return destination.accumulator.bytes + _MARK.bytes * marked


class Table:
    """With `marked`, it also records which cells were updated, for when an update by the identity counts."""

    def __init__(self, destination: Destination, role: str, window: int, marked: bool, context: Context) -> None:
        self.destination, self.span = destination, destination.sites[0].atomic.span
        name = f"{destination.buffer.name}_{role}"
        self.totals = Buffer.dense(name, destination.accumulator, Space.SHARED, (window,), self.span)
        self._marks = Buffer.dense(f"{name}_marks", _MARK, Space.SHARED, (window,), self.span) if marked else None
        self.buffers = [self.totals, *filter(None, [self._marks])]
        context.own_buffers.update(self.buffers)

    def clear(self) -> Parallel:
        def body(position: Sequence[Var]) -> Iterable[Stmt]:
            yield Store(self.totals, tuple(position), self.destination.identity, span=self.span)
            if self._marks:
                yield Store(self._marks, tuple(position), const(0, _MARK), span=self.span)

        return loops.parallel(self.totals.extents, body, self.span)

    def find(self, atomic: Atomic, lane: int = 0) -> tuple[Expr, Expr]:
        """The cell for a lane of an atomic, and whether the lane is active and has one."""
        number, inside = cell(atomic, lane)
        return number, atomic.mask & inside & ((number < self.totals.size) if self.is_partial else inside)

    @property
    def is_partial(self) -> bool:
        return size(self.destination.buffer.shape).high > self.totals.size

    def update(self, atomic: Atomic, lane: int = 0, ranks: tuple[Var, ...] = (), olds: tuple[Var, ...] = ()) -> Body:
        """One lane of an atomic, in the table or else in memory. These two give `ranks` and `olds`, or else 0."""
        (number, near), value = self.find(atomic, lane), atomic.values[lane]
        step = cast(value, self.totals.dtype)
        local = Atomic(atomic.op, self.totals, (number,), (step,), ranks, Order.RELAXED, Scope.BLOCK, mask=near)
        parts = [local]
        if self._marks:
            mark = (const(1, _MARK),)
            parts.append(dataclasses.replace(local, op=AtomicOp.OR, buffer=self._marks, values=mark, results=()))
        if self.is_partial:
            indices, far = (*atomic.indices[:-1], atomic.indices[-1] + lane), atomic.mask & ~near
            parts.append(dataclasses.replace(atomic, indices=indices, values=(value,), results=olds, mask=far))
        return tuple(dataclasses.replace(part, span=atomic.span) for part in parts)

    def flush(self, model: Atomic, keeps_old_values: bool = False) -> Parallel:
        """An atomic like `model` for each cell that has an update. Its old value can take the total's place."""
        buffer, span, totals = self.destination.buffer, model.span, self.totals

        def body(position: Sequence[Var]) -> Iterable[Stmt]:
            total, olds = Var("total", totals.dtype), (Var("start", buffer.dtype),) * keeps_old_values
            due = self._marks[position[0]] > 0 if self._marks else self.destination.matters(total)
            yield Let(total, totals[position[0]], span=span)
            indices, values = element(buffer, position[0]), (cast(total, buffer.dtype),)
            yield dataclasses.replace(model, indices=indices, values=values, results=olds, mask=due)
            yield from (Store(totals, tuple(position), cast(old, totals.dtype), span=span) for old in olds)

        return loops.parallel(totals.extents, body, span)
