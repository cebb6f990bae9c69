"""Lets statements use any elements of fragments whose copies do not fit in shared memory. Part of `infer_layouts`.

Each such access becomes a loop that shows the fragment through a small window, one page after another. All threads
must run that loop together, so the code around it is taken apart: branches and jumps become flags, a loop runs until
no thread needs it, and each piece is finished by all points before the next. Variables cross the cuts in registers.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Sequence, Set
from typing import NamedTuple, TypeVar

from tilebridge.core import loops
from tilebridge.core.effects import Mode, accesses
from tilebridge.core.errors import Span
from tilebridge.core.ir import (
    FALSE,
    ONE,
    TRUE,
    ZERO,
    Apply,
    Atomic,
    Body,
    Break,
    Buffer,
    Continue,
    Expr,
    For,
    If,
    Let,
    Load,
    Op,
    Return,
    Space,
    Stmt,
    Store,
    Var,
    While,
    arith,
    const,
    static,
    walk,
)
from tilebridge.core.ir.dtypes import INDEX, boolean, int32
from tilebridge.core.ir.scheduled import Spread, extended
from tilebridge.core.layout import Axis, SharedLayout
from tilebridge.core.passes.context import Context
from tilebridge.core.passes.divergence import exits, has_side_effects, has_thread_slots
from tilebridge.core.passes.separate_points import PerPoint

S = TypeVar("S", bound=Stmt)
Guards = tuple[Expr, ...]
"""A piece runs where all hold. Each is tested only where those before it do."""


class _Loop(NamedTuple):
    """The flags of a loop that has been taken apart."""

    repeats: Var
    in_iteration: Var


def may_hold_locks(run: Body) -> bool:
    """Whether threads may be waiting for each other in it, so that they cannot all meet at a window."""
    spins = [stmt for stmt in walk.statements(run) if isinstance(stmt, While)]
    return any(isinstance(stmt, Atomic) and stmt.results for stmt in walk.statements(spins))


class Pager:
    """Rewrites one run of per-thread code, one `Spread`, or the operands of one statement."""

    def __init__(self, fragments: Set[Buffer], span: Span | None, context: Context) -> None:
        self.fragments, self.span, self.context = fragments, span, context
        self.code: list[Stmt] = []
        self.spread: Spread | None = None
        self.saved: dict[Var, Buffer] = {}
        self.alive = Var("alive", boolean)

    def operands(self, stmt: S) -> tuple[Body, S]:
        """The code that fetches what the statement's own operands read, and the statement that uses it."""
        fetched = self._fetched(stmt, ())
        return (*self.code, *self._restored(walk.used([fetched]))), fetched

    def threads(self, run: Body) -> Body:
        if not exits(run):
            self._body(run, (), None)
            return tuple(self.code)
        self._set(self.alive, TRUE, ())
        self._body(run, (self.alive,), None)
        self._emit(Return(span=self.span), (~self.alive,))
        return tuple(self.code)

    def points(self, loop: Spread, kernel: Body) -> Body:
        """A local buffer that nothing else in the kernel uses is each point's own."""
        self.spread, layout, thread = loop, loop.layout, self.context.thread
        guards: Guards = (layout.is_owner(thread),) if has_side_effects(loop) else ()
        register, found = layout.locate(self._position(), Axis.REGISTER), list(accesses(loop.body))
        counts, mentions = (collections.Counter(a.buffer.storage for a in each) for each in (found, accesses(kernel)))
        written = dict.fromkeys(a.buffer for a in found if a.buffer.space is Space.LOCAL and a.mode is not Mode.READ)
        viewed = {access.buffer.storage for access in found if access.buffer.base}
        if has_thread_slots(loop, thread) or any(b.storage in viewed or counts[b] < mentions[b] for b in written):
            turn = Var.below("turn", layout.registers)  # A thread's points share something, so they take turns.
            body = self._nested(lambda: self._body(loop.body, (*guards, register.equals(turn)), None))
            return (For(turn, const(layout.registers), body, span=self.span),)
        arrays = {b: Buffer.dense(b.name, b.dtype, b.space, (layout.registers, *b.extents), b.span) for b in written}
        change = PerPoint({}, arrays, (register,))
        self._body(walk.transform(loop.body, lambda stmt: (change.statement(stmt),)), guards, None)
        return tuple(self.code)

    def _position(self) -> tuple[Expr, ...]:
        return tuple(var if var.high else ZERO for var in self.spread.vars) if self.spread else (ZERO,)

    def _cell(self, var: Var) -> Buffer:
        if var in self.saved:
            return self.saved[var]
        if self.spread is None:
            cell = Buffer.dense(var.name, var.dtype, Space.LOCAL, [1])
        else:
            cell = self.context.temporary(var.name, var.dtype, Space.FRAGMENT, self.spread.layout.shape, self.span)
            self.context.layouts[cell] = self.spread.layout
        return self.saved.setdefault(var, cell)

    def _restored(self, used: set[Var]) -> list[Let]:
        needed = sorted(used & self.saved.keys(), key=lambda var: var.order)
        return [Let(var, self.saved[var][self._position()], span=self.span) for var in needed]

    def _emit(self, stmt: Stmt, guards: Guards) -> None:
        """Adds a piece, which needs no window."""
        restored = self._restored(walk.used([stmt]).union(*(guard.free for guard in guards)))
        bound = () if walk.bodies(stmt) else walk.bound(stmt)
        body: Body = (stmt, *(Store(self._cell(var), self._position(), var, span=self.span) for var in bound))
        for guard in reversed(guards):
            body = loops.guarded(guard, body, self.span)
        body = (*restored, *body)
        self.code += [dataclasses.replace(self.spread, body=body)] if self.spread else body

    def _set(self, var: Var, value: Expr, guards: Guards) -> Var:
        self._emit(Let(var, self._value(value, guards), span=self.span), guards)
        return var

    def _nested(self, write: Callable[[], None]) -> Body:
        outer, self.code = self.code, []
        write()
        inner, self.code = self.code, outer
        return tuple(inner)

    def _body(self, body: Body, guards: Guards, loop: _Loop | None) -> None:
        for stmt in body:
            self.span = stmt.span or self.span
            if self.fragments.isdisjoint(walk.buffers([stmt])) and not exits((stmt,)):
                self._emit(stmt, guards)
            elif isinstance(stmt, If):
                taken = self._set(Var("taken", boolean), stmt.condition, guards)
                self._body(stmt.then, (*guards, taken), loop)
                self._body(stmt.otherwise, (*guards, ~taken), loop)
            elif isinstance(stmt, For | While):
                self._loop(stmt, guards)
            elif isinstance(stmt, Break | Continue):
                assert loop
                self._set(loop.repeats if isinstance(stmt, Break) else loop.in_iteration, FALSE, guards)
            elif isinstance(stmt, Return):
                self._set(self.alive, FALSE, guards)
            elif isinstance(stmt, Store) and stmt.buffer in self.fragments:
                self._store(stmt, guards)
            else:
                self._emit(self._fetched(stmt, guards), guards)

    def _loop(self, loop: For | While, guards: Guards) -> None:
        if isinstance(loop, For) and static(loop.extent) is not None and not exits(loop.body):
            body = self._nested(lambda: self._body(loop.body, guards, None))
            self.code.append(For(loop.var, loop.extent, body, span=loop.span))
            return
        span, flags = loop.span, _Loop(Var("repeats", boolean), Var("in_iteration", boolean))
        trips, inside = Buffer.dense("trips", INDEX, Space.LOCAL, [1]), (*guards, flags.repeats)
        wanted = self.context.temporary("wanted", int32, Space.SHARED, [1], span)
        if isinstance(loop, For):
            condition = trips[0] < self._set(Var.like("extent", loop.extent), loop.extent, guards)
        else:
            condition = loop.condition

        def iteration() -> None:
            self._set(flags.repeats, condition, inside)
            self.code.append(Store(wanted, (ZERO,), const(0, int32), span=span))
            self._emit(Store(wanted, (ZERO,), const(1, int32), span=span), inside)
            self.code.append(If(wanted[0].equals(0), (Break(span=span),), span=span))
            self.code += [Let(var, trips[0], span=span) for var in walk.bound(loop)]
            self.code.append(Store(trips, (ZERO,), trips[0] + ONE, span=span))
            self._set(flags.in_iteration, TRUE, inside)
            self._body(loop.body, (*inside, flags.in_iteration), flags)

        self._set(flags.repeats, TRUE, guards)
        self.code += [Store(trips, (ZERO,), ZERO, span=span), While(TRUE, self._nested(iteration), span=span)]

    def _fetched(self, stmt: S, guards: Guards) -> S:
        return walk.Substitution({value: self._value(value, guards) for value in walk.expressions(stmt)}).operands(stmt)

    def _value(self, value: Expr, guards: Guards) -> Expr:
        """The same value with no load of a paged fragment. An operand that may be skipped is fetched only if not."""
        if self.fragments.isdisjoint(load.buffer for load in walk.loads([value])):
            return value
        first = self._value(value.args[0], guards) if value.args else TRUE
        op = value.op if isinstance(value, Apply) and first.dtype is boolean else None
        tests = [~first] if op is Op.OR else [first, ~first] if op in (Op.AND, Op.SELECT) else [TRUE] * len(value.args)
        rest = [self._value(arg, (*guards, test)) for arg, test in zip(value.args[1:], tests, strict=False)]
        args = (first, *rest)[: len(value.args)]
        if not (isinstance(value, Load) and value.buffer in self.fragments):
            return arith.rebuild(value, args)
        result = Var.like(value.buffer.name, value)
        self._visit(value.buffer, args, guards, lambda window, at: Let(result, window[at], span=self.span))
        return result

    def _store(self, store: Store, guards: Guards) -> None:
        value = self._set(Var.like("value", store.value), store.value, guards)
        indices = [self._value(index, guards) for index in store.indices]
        self._visit(store.buffer, indices, guards, lambda window, at: Store(window, (at,), value, span=self.span))

    def _visit(
        self, fragment: Buffer, indices: Sequence[Expr], guards: Guards, act: Callable[[Buffer, Expr], Stmt]
    ) -> None:
        """Shows each page that the element may be in. A point acts on the window when its own page is there."""
        span, size = self.span, self.context.thrift.window // fragment.dtype.bytes
        offset = SharedLayout().offset(fragment, indices)
        place = self._set(Var.like("place", offset), offset, guards) if offset.reads_memory else offset
        first, last = (min(max(end, 0), fragment.size - 1) // size for end in (offset.low, offset.high))
        counter = Var.below("page", last - first + 1)
        window = self.context.temporary(f"{fragment.name}_window", fragment.dtype, Space.SHARED, [size], span)
        action = act(window, place % size)

        def transfer(shows: bool) -> Spread:
            def move(position: Sequence[Var]) -> Body:
                own = SharedLayout().offset(fragment, position)
                show = Store(window, (own % size,), fragment[tuple(position)], span=span)
                take = Store(fragment, tuple(position), window[own % size], span=span)
                return loops.guarded((own // size).equals(first + counter), [show if shows else take], span)

            return extended(loops.parallel(fragment.extents, move, span), Spread, layout=self.context.layouts[fragment])

        acts = self._nested(lambda: self._emit(action, (*guards, (place // size).equals(first + counter))))
        body = (transfer(shows=True), *acts, *([transfer(shows=False)] if isinstance(action, Store) else []))
        self.code.append(For(counter, const(counter.high + 1), body, span=span))
