"""Gives each `Gemm` a plan, moves its operands to where the plan wants them, and lays out shared memory.

Afterwards a Gemm's C is a whole fragment with the plan's layout and dtype, B is shared, and A is shared or a whole
fragment with the plan's layout.
"""

from __future__ import annotations

import dataclasses

from tilebridge.core.effects import accesses
from tilebridge.core.ir import (
    TRUE,
    Body,
    Buffer,
    Copy,
    Gemm,
    Kernel,
    Parallel,
    Reduce,
    Region,
    Space,
    Stmt,
    WarpPolicy,
    walk,
)
from tilebridge.core.ir.dtypes import DType
from tilebridge.core.ir.scheduled import PlannedGemm, extended
from tilebridge.core.layout import Layout, SharedLayout
from tilebridge.core.matrix_units import GemmPlan
from tilebridge.core.multiply_add import MultiplyAdd
from tilebridge.core.passes.context import Context


def choose_gemms(kernel: Kernel, context: Context) -> Kernel:
    everything = list(walk.statements(kernel.body))
    gemms = [stmt for stmt in everything if isinstance(stmt, Gemm)]
    # One GEMM feeds the next from registers, or rows are reduced: then all split by rows, and no data changes waves.
    chained = len(gemms) > 1 and any(gemm.a.buffer.space is Space.FRAGMENT for gemm in gemms)
    by_rows = chained or any(isinstance(stmt, Reduce) and stmt.axis == 1 for stmt in everything)
    by_rows = by_rows or any(gemm.policy is WarpPolicy.FULL_ROW for gemm in gemms)
    viewed = {part for buffer in walk.buffers(kernel.body) if buffer.base for part in (buffer, buffer.base)}

    def change(stmt: Stmt) -> Body | None:
        if not isinstance(stmt, Gemm):
            return None
        return _Planner(stmt, viewed, context).planned(by_rows)

    body = walk.transform(kernel.body, change)
    for buffer in walk.buffers(body) if gemms else _read_across(body):
        if buffer.space is Space.SHARED and buffer not in viewed:
            context.shared_layouts.setdefault(buffer, SharedLayout.widest(buffer))
    return dataclasses.replace(kernel, body=body)


def _read_across(body: Body) -> list[Buffer]:
    """The buffers that some loop walks down a column, where neighbouring threads would meet in one bank."""
    return [
        access.buffer
        for loop in walk.statements(body)
        if isinstance(loop, Parallel) and loop.vars
        for access in accesses(loop.body)
        if any(loop.vars[-1] in index.free for index in access.region.origin[:-1])
    ]


class _Planner:
    def __init__(self, gemm: Gemm, viewed: set[Buffer], context: Context) -> None:
        """A buffer that has views keeps its plain layout. It is copied, unless there is no room for that."""
        self.gemm = gemm
        self.viewed = viewed
        self.context = context
        self.before: list[Stmt] = []
        self.after: list[Stmt] = []

    def planned(self, by_rows: bool) -> Body:
        gemm = self.gemm
        for name in "ab":
            buffer = getattr(gemm, name).buffer
            if buffer.space is Space.SHARED:
                stays = buffer not in self.viewed or not self.context.thrift.staged_loads
                self.context.has_staged_loads |= not stays
            else:
                stays = (
                    name == "a" and buffer.space is Space.FRAGMENT and not (gemm.transpose_a or buffer in self.viewed)
                )
            if not stays:
                self._relocate(name, Space.SHARED)
        plan, refusals = self._plan(by_rows)
        if self.gemm.a.buffer.space is Space.FRAGMENT and plan.a is None:
            self._relocate("a", Space.SHARED)
            plan, refusals = self._plan(by_rows)
        self._claim("c", plan.c, plan.accumulator)
        if self.gemm.a.buffer.space is Space.FRAGMENT and plan.a is not None:
            self._claim("a", plan.a, gemm.a.buffer.dtype)
        for buffer, layout in plan.shared.items():
            other = self.context.shared_layouts.get(buffer, layout)
            self.context.shared_layouts[buffer] = SharedLayout(min(layout.span, other.span))
        self.context.least_registers = max(self.context.least_registers, plan.least_registers)
        self.context.note(gemm.span, "; ".join([plan.summary, *refusals]))
        return (*self.before, extended(self.gemm, PlannedGemm, plan=plan), *self.after)

    def _plan(self, by_rows: bool) -> tuple[GemmPlan, list[str]]:
        refusals: list[str] = []
        for unit in self.context.machine.matrix_units:
            plan = unit.plan(self.gemm, self.context.threads, by_rows)
            if not isinstance(plan, str) and not self.viewed.isdisjoint(plan.shared):
                plan = f"no {plan.summary}: an operand has a view, and there is no room for a copy of it"
            if not isinstance(plan, str):
                return plan, refusals
            refusals.append(plan)
        return MultiplyAdd().plan(self.gemm, self.context.threads, by_rows), refusals

    def _relocate(self, name: str, space: Space, dtype: DType | None = None) -> Region:
        """Replaces an operand with a copy of it."""
        old: Region = getattr(self.gemm, name)
        span = self.gemm.span
        new = self.context.temporary(old.buffer.name, dtype or old.buffer.dtype, space, old.extents[-2:], span).whole
        if name != "c" or self.gemm.clear is not TRUE:
            self.before.append(Copy(old, new, span=span))
        if name == "c":
            self.after.append(Copy(new, old, span=span))
        self.gemm = dataclasses.replace(self.gemm, **{name: new})  # type: ignore[arg-type]
        return new

    def _claim(self, name: str, layout: Layout, dtype: DType) -> None:
        region: Region = getattr(self.gemm, name)
        buffer, layouts = region.buffer, self.context.layouts
        usable = buffer.space is Space.FRAGMENT and buffer.dtype is dtype and region.is_whole and not buffer.base
        distinct = name == "c" or buffer is not self.gemm.c.buffer
        if not (usable and distinct and len(buffer.shape) == 2 and layouts.setdefault(buffer, layout) == layout):
            layouts[self._relocate(name, Space.FRAGMENT, dtype).buffer] = layout
