"""Takes a scheduled kernel to thread level: loops over registers, flat buffers, and explicit bounds masks."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable

from tilebridge.core import loops
from tilebridge.core.addressing import in_bounds, is_vector
from tilebridge.core.copy_engines import LaneEngine
from tilebridge.core.effects import accesses
from tilebridge.core.errors import InternalError, Span
from tilebridge.core.ir import (
    ZERO,
    Atomic,
    Body,
    Buffer,
    Expr,
    For,
    Kernel,
    Let,
    Load,
    Space,
    Stmt,
    Store,
    Var,
    const,
    select,
    walk,
)
from tilebridge.core.ir.scheduled import Await, Background, BlockLoop, BulkCopy, Lockstep, PlannedGemm, Spread
from tilebridge.core.layout import Axis, Layout
from tilebridge.core.layout_rules import Placement, replicated
from tilebridge.core.passes.context import Context
from tilebridge.core.passes.divergence import Divergence, has_side_effects, has_thread_slots
from tilebridge.core.passes.vectorise import MEMORY, Group, can_group, gains_vectors

_GROUP = 32
"""The most points whose loads are in flight at once."""
_FEW_ROUNDS = 4
"""Up to this many groups are unrolled, so that the loads of one need not wait for the stores of the last."""


def lower_tiles(kernel: Kernel, context: Context) -> Kernel:
    context.varying = Divergence(kernel, context).varying
    lowering = _Lowering(context, context.effects(*kernel.body).writes)
    flatten = _Flatten(context)
    return dataclasses.replace(kernel, body=walk.transform(lowering.body(kernel.body), flatten.statement))


class _Lowering:
    def __init__(self, context: Context, written: frozenset[Buffer | Var], in_gemm: bool = False) -> None:
        """Barriers lie between a GEMM's accesses and all others, whichever threads make them."""
        self.in_gemm = in_gemm
        self.context = context
        self.written = written

    def body(self, body: Iterable[Stmt], background: LaneEngine | None = None) -> Body:
        return tuple(result for stmt in body for result in self._statement(stmt, background))

    def _statement(self, stmt: Stmt, background: LaneEngine | None) -> Body:
        context = self.context
        match stmt:
            case Spread():
                return self._spread(stmt, background)
            case Background():
                lanes = context.lane_engine
                return self.body(stmt.body, lanes) + (located(lanes.commit(), stmt) if lanes and not stmt.ring else ())
            case PlannedGemm():
                return _Lowering(context, self.written, in_gemm=True).body(
                    located(stmt.plan.lower(stmt, context), stmt)
                )
            case Await():
                registers = [context.flat(a.buffer) for a in stmt.finished if a.buffer.space is Space.FRAGMENT]
                return located(stmt.queue.wait(stmt.pending, list(dict.fromkeys(registers))), stmt)
            case BulkCopy():
                return located(stmt.plan.queue.start(stmt, context), stmt)
            case Lockstep():
                return self._lockstep(stmt)
            case BlockLoop():
                return (For(stmt.var, stmt.extent, self.body(stmt.body), span=stmt.span),)
        return (walk.with_bodies(stmt, lambda inner: self.body(inner, background)),)

    def _lockstep(self, loop: Lockstep) -> Body:
        if not gains_vectors(loop, self.context):
            return (loop,)
        group = Group((), self.context, self.written)
        group.converged = False
        return self._grouped(group, (loop,), loop.span)

    def _grouped(self, group: Group, body: Body, span: Span | None) -> Body:
        lowered = group.lower(body)
        for way in group.ways:
            self.context.note(span, way)
        return lowered

    def _spread(self, loop: Spread, background: LaneEngine | None) -> Body:
        context, layout, thread, span = self.context, loop.layout, self.context.thread, loop.span
        spaces = {access.buffer.space for access in accesses(loop.body)}
        outer, inner = _counters(layout)
        register = loops.flatten([*outer, *inner])
        position = layout.position(thread, register)
        active = layout.is_real(position)
        if has_side_effects(loop) and layout.owners < context.threads:
            active = layout.is_owner(thread) & active
        body = loops.guarded(active, _Registers(loop, register, context).body(loop.body), span)
        if not spaces.isdisjoint(MEMORY) and can_group(loop.body, loop.vars) and not has_thread_slots(loop, thread):
            group = Group(inner, context, self.written)
            group.background = background
            group.wave_fence = () if self.in_gemm else group.wave_fence
            body = self._grouped(group, body, span)
        else:
            body = walk.transform(body, lambda stmt: self._lockstep(stmt) if isinstance(stmt, Lockstep) else None)
            body = loops.unrolled(inner, body, span)
        for counter in reversed(outer):
            unroll = Space.FRAGMENT in spaces or counter.high < _FEW_ROUNDS
            body = (For(counter, const(counter.high + 1), body, unroll=unroll, span=span),)
        return body


def located(body: Iterable[Stmt], at: Stmt) -> Body:
    """Gives a backend's statements the source position of the one that they stand for."""
    return walk.transform(body, lambda stmt: None if stmt.span else (dataclasses.replace(stmt, span=at.span),))


def _counters(layout: Layout) -> tuple[list[Var], list[Var]]:
    """A counter for each register digit, most significant first: those outside the group, and those within it."""
    outer: list[Var] = []
    inner: list[Var] = []
    for digit in layout.on(Axis.REGISTER):
        room = 1 if outer else _GROUP // math.prod(counter.high + 1 for counter in inner)
        part = max(n for n in range(1, room + 1) if digit.extent % n == 0)
        inner[:0] = [Var.below("r", part)] if part > 1 else []
        outer[:0] = [Var.below("r", digit.extent // part)] if part < digit.extent else []
    return outer, inner


class _Registers(walk.Substitution):
    """Places a loop's body on one thread: its variables become positions, and fragment elements become registers."""

    def __init__(self, loop: Spread, register: Expr, context: Context) -> None:
        super().__init__(dict(zip(loop.vars, loop.layout.position(context.thread, register), strict=True)))
        self.context = context
        self.placement = Placement(loop.vars, loop.layout, context.thread)
        self.numbered = walk.Substitution({self.placement.register: register} if register is not ZERO else {})

    def _register(self, fragment: Buffer, indices: tuple[Expr, ...]) -> Expr:
        register = self.placement.register_of(self.context.layouts[fragment], indices)
        if register is None:
            raise InternalError(f"{fragment.name} is used by a thread that does not hold it", fragment.span)
        return self.numbered(register)

    def visit(self, original: Expr, args: tuple[Expr, ...]) -> Expr:
        if isinstance(original, Load) and original.buffer.space is Space.FRAGMENT:
            return self.context.flat(original.buffer)[self._register(original.buffer, original.args)]
        return super().visit(original, args)

    def body(self, body: Iterable[Stmt]) -> Body:
        def change(stmt: Stmt) -> Body:
            if isinstance(stmt, Store) and stmt.buffer.space is Space.FRAGMENT:
                at = self._register(stmt.buffer, stmt.indices)
                return (Store(self.context.flat(stmt.buffer), (at,), self(stmt.value), span=stmt.span),)
            return (self.operands(stmt),)

        return walk.transform(body, change)


class _Flatten(walk.Substitution):
    """Turns the indices that are left into offsets, under their bounds masks."""

    def __init__(self, context: Context) -> None:
        super().__init__({})
        self.context = context

    def _offset(self, buffer: Buffer, indices: tuple[Expr, ...]) -> Expr:
        # Where each thread has all in order, a stray index stays one, for the simulator to find.
        if buffer.space is Space.FRAGMENT and self.context.layouts[buffer] != replicated(buffer.extents):
            return self.context.layouts[buffer].locate(indices, Axis.REGISTER)
        return self.context.offset(buffer, indices)

    def visit(self, original: Expr, args: tuple[Expr, ...]) -> Expr:
        if isinstance(original, Load) and not self.context.is_flat(original.buffer):
            buffer = original.buffer
            return select(in_bounds(buffer, args), self.context.flat(buffer)[self._offset(buffer, args)], 0)
        return super().visit(original, args)

    def statement(self, original: Stmt) -> Body:
        stmt = self.operands(original)
        if isinstance(stmt, Lockstep):
            return (For(stmt.var, stmt.extent, stmt.body, stmt.unroll, span=stmt.span),)
        if not isinstance(stmt, Store | Atomic) or self.context.is_flat(stmt.buffer):
            return (stmt,)
        if isinstance(stmt, Atomic) and stmt.width > 1:
            return self._wide_atomic(stmt)
        inside = in_bounds(stmt.buffer, stmt.indices)
        flat = dataclasses.replace(
            stmt, buffer=self.context.flat(stmt.buffer), indices=(self._offset(stmt.buffer, stmt.indices),)
        )
        if isinstance(flat, Atomic):
            return (dataclasses.replace(flat, mask=flat.mask & inside),)
        return loops.guarded(inside, [flat], stmt.span)

    def _wide_atomic(self, atomic: Atomic) -> Body:
        """Stays a vector only if it is provably aligned, and in or out of bounds as a whole."""
        buffer, lane = atomic.buffer, Var.below("lane", atomic.width)
        *leading, last = atomic.indices
        inside, offset = in_bounds(buffer, (*leading, last + lane)), self._offset(buffer, (*leading, last + lane))
        aligned = self.context.alignment(buffer) >= atomic.width * buffer.dtype.bytes
        if aligned and lane not in inside.free and is_vector(offset, lane, atomic.width):
            at = (self._offset(buffer, atomic.indices),)
            return (
                dataclasses.replace(atomic, buffer=self.context.flat(buffer), indices=at, mask=atomic.mask & inside),
            )
        # The operands are read first, since the earlier elements' updates must not change the later ones'.
        reads = [
            Let(Var.like("operand", v), v, span=atomic.span) for v in (atomic.mask, *atomic.indices, *atomic.values)
        ]
        mask, *operands = (let.var for let in reads)
        *outer, start = operands[: len(atomic.indices)]
        values = operands[len(atomic.indices) :]
        parts = [
            dataclasses.replace(
                atomic,
                indices=(*outer, start + n),
                values=tuple(values[n : n + 1]),
                results=atomic.results[n : n + 1],
                mask=mask,
            )
            for n in range(atomic.width)
        ]
        return (*reads, *(stmt for part in parts for stmt in self.statement(part)))
