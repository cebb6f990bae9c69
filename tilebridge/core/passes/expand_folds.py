"""Expands `Reduce` and `Scan` into per-thread code, one digit of the folded axis at a time.

Each step folds the totals along one digit: within registers, by shuffles inside a wave, or through shared memory. A
scan also applies the total of all earlier positions to the elements. Padding holds the identity. Replicas compute the
same values, and only owners write to shared memory, so each element counts once.
"""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Callable, Sequence

from tilebridge.core import loops
from tilebridge.core.effects import Mode, accesses
from tilebridge.core.ir import (
    Body,
    Buffer,
    Combiner,
    Const,
    Expr,
    Kernel,
    Let,
    Load,
    Parallel,
    Reduce,
    Scan,
    Shuffle,
    ShuffleMode,
    Space,
    Stmt,
    Store,
    Var,
    cast,
    const,
    select,
    walk,
)
from tilebridge.core.layout import Axis, Digit, Layout
from tilebridge.core.passes.canonicalise import combined
from tilebridge.core.passes.context import Context
from tilebridge.core.passes.infer_layouts import overwrites

Values = Sequence[Expr]
_MANY_PARTS = 16
"""From here on, the lanes of a wave share out the reading of partial results."""


def expand_folds(kernel: Kernel, context: Context) -> Kernel:
    if not any(isinstance(stmt, Reduce | Scan) for stmt in walk.statements(kernel.body)):
        return kernel
    constants = _constant_fragments(kernel.body)

    def change(stmt: Stmt) -> Body | None:
        if not isinstance(stmt, Reduce | Scan):
            return None
        fold, known = _without_flag(stmt, constants, context)
        return *known, *_Fold(fold, context).expand()

    return dataclasses.replace(kernel, body=walk.transform(kernel.body, change))


def _constant_fragments(body: Body) -> dict[Buffer, Expr]:
    """Those that nothing writes but one loop, which fills them with a constant or from another such."""
    writes = collections.Counter(access.buffer.storage for access in accesses(body) if access.mode is not Mode.READ)
    found: dict[Buffer, Expr] = {}
    for loop in (stmt for stmt in walk.statements(body) if isinstance(stmt, Parallel)):
        for store in (stmt for stmt in loop.body if isinstance(stmt, Store) and stmt.buffer.space is Space.FRAGMENT):
            value = found.get(store.value.buffer) if isinstance(store.value, Load) else store.value
            if isinstance(value, Const) and writes[store.buffer] == 1 and overwrites(loop, store.buffer):
                found[store.buffer] = value
    return found


def _without_flag(fold: Reduce | Scan, constants: dict[Buffer, Expr], context: Context) -> tuple[Reduce | Scan, Body]:
    """A combiner with no identity has a last operand that tells terms from padding. With no padding, it is constant.

    Gives the fold of the other operands, and the code that sets the last result.
    """
    combiner, source, dest = fold.combiner, fold.sources[-1].buffer, fold.dests[-1].buffer
    if source not in constants or len(fold.sources) == 1:
        return fold, ()
    layout, flag = context.layouts[source], cast(constants[source], combiner.left[-1].dtype)
    position = layout.position(context.thread, loops.counter("r", layout.registers))[fold.axis]
    *results, last = combined(combiner, (*combiner.left[:-1], flag), (*combiner.right[:-1], flag))
    if last is not flag or position.high >= layout.shape[fold.axis]:
        return fold, ()
    rest = Combiner(combiner.left[:-1], combiner.right[:-1], tuple(results), combiner.identity[:-1])
    register = loops.counter("r", context.layouts[dest].registers)
    filling = loops.unrolled([register], [Store(context.flat(dest), (register,), flag, span=fold.span)], fold.span)
    return dataclasses.replace(fold, sources=fold.sources[:-1], dests=fold.dests[:-1], combiner=rest), filling


class _Fold:
    def __init__(self, fold: Reduce | Scan, context: Context) -> None:
        self.fold = fold
        self.context = context
        self.span = fold.span
        self.layout = context.layouts[fold.sources[0].buffer]
        self.is_scan = isinstance(fold, Scan)
        self.reverse = isinstance(fold, Scan) and fold.reverse
        self.counters = {digit: Var.below("r", digit.extent) for digit in reversed(self.layout.on(Axis.REGISTER))}
        self.open: list[Expr] = list(self.counters.values())
        """The counters that still index the totals."""
        self.elements = [context.flat(dest.buffer) for dest in fold.dests]
        self.totals: list[Buffer] = []
        self.code: list[Stmt] = []

    def expand(self) -> Body:
        self._gather()
        digits = self.layout.digits[self.fold.axis]
        if not self.is_scan:
            digits = tuple(sorted(digits, key=lambda digit: digit.axis is Axis.THREAD))
        far: list[Digit] = []
        lanes: list[Digit] = []
        for digit in digits:
            if digit.axis is Axis.REGISTER:
                self._within_registers(self.counters[digit])
                continue
            near, rest = digit.split(self._reach(digit))
            self._within_wave(near)
            lanes += [near] if near.extent > 1 else []
            far += [rest] if rest.extent > 1 else []
            if self.is_scan and far:
                self._through_memory([far.pop()], [])
        if far:
            self._through_memory(far, lanes)
        elif not self.is_scan:
            self._agree(lanes)
        if not self.is_scan:
            self._emit(self.open, self._assign(self.elements, loops.flatten(self.open), self._total()))
        return tuple(self.code)

    def _reach(self, digit: Digit) -> int:
        """How much of a thread digit shuffles can fold: a power of two whose every partner exists."""
        lanes = self.context.target.lanes
        if not self.context.machine.shuffles or lanes % digit.stride or self.context.threads % digit.stride:
            return 1
        return math.gcd(digit.extent, lanes // digit.stride, self.context.threads // digit.stride)

    def _arrays(self, name: str, counters: Sequence[Expr]) -> list[Buffer]:
        size = math.prod(counter.high + 1 for counter in counters)
        return [self.context.registers(name, var.dtype, size) for var in self.fold.combiner.left]

    def _emit(self, counters: Sequence[Expr], body: Sequence[Stmt]) -> None:
        self.code += loops.unrolled(counters, body, self.span)

    def _assign(self, buffers: Sequence[Buffer], at: Expr, values: Values) -> list[Stmt]:
        """All values are computed before any is stored."""
        lets = [Let(Var("next", value.dtype), value, span=self.span) for value in values] if len(values) > 1 else []
        ready = [let.var for let in lets] or values
        return [*lets, *(Store(b, (at,), value, span=self.span) for b, value in zip(buffers, ready, strict=True))]

    def _total(self, values: dict[Expr, Expr] | None = None) -> list[Expr]:
        at = walk.substitute(loops.flatten(self.open), values or {})
        return [buffer[at] for buffer in self.totals]

    def _combine(self, earlier: Values, later: Values) -> list[Expr]:
        return combined(self.fold.combiner, earlier, later)

    def _prefix(self, change: Callable[[Values], Values], values: dict[Expr, Expr] | None = None) -> Body:
        """For a scan: changes each element under the current total."""
        if not self.is_scan:
            return ()
        at = walk.substitute(loops.flatten(list(self.counters.values())), values or {})
        below = [counter for counter in self.counters.values() if counter not in self.open]
        return loops.unrolled(below, self._assign(self.elements, at, change([b[at] for b in self.elements])), self.span)

    def _gather(self) -> None:
        fold, register = self.fold, loops.flatten(self.open)
        real = self.layout.position(self.context.thread, register)[fold.axis] < self.layout.shape[fold.axis]
        values = [
            select(real, cast(self.context.flat(source.buffer)[register], identity.dtype), identity)
            for source, identity in zip(fold.sources, fold.combiner.identity, strict=True)
        ]
        self.totals = self._arrays("terms", self.open)
        starts = self._assign(self.elements, register, values) if self.is_scan else []
        self._emit(self.open, [*self._assign(self.totals, register, values), *starts])

    def _within_registers(self, counter: Var) -> None:
        others = [other for other in self.open if other is not counter]
        running, at = self._arrays("total", others), loops.flatten(others)
        so_far = [buffer[at] for buffer in running]
        step = loops.counter("r", counter.high)
        first: dict[Expr, Expr] = {counter: const(counter.high if self.reverse else 0)}
        later: dict[Expr, Expr] = {counter: counter.high - 1 - step if self.reverse else step + 1}
        prefix = self._prefix(lambda own: self._combine(so_far, own), later)
        advance = self._assign(running, at, self._combine(so_far, self._total(later)))
        self._emit(others, self._assign(running, at, self._total(first)))
        self._emit([step, *others], [*prefix, *advance])
        self.open, self.totals = others, running

    def _within_wave(self, digit: Digit) -> None:
        for bit in range(digit.extent.bit_length() - 1):
            self._with_partner(digit.stride << bit)

    def _agree(self, digits: list[Digit]) -> None:
        """Lanes may break a tie differently, so they all take the results of the first."""
        own, width = self._total(), self.context.target.lanes
        if len(own) == 1 or not digits:
            return
        thread, results = self.context.thread, [Var("first", value.dtype) for value in own]
        lane = (thread - sum(digit.of(thread) * digit.stride for digit in digits)) % width
        pairs = zip(results, own, strict=True)
        body = [Shuffle(result, ShuffleMode.INDEX, value, lane, width, span=self.span) for result, value in pairs]
        self._emit(self.open, [*body, *self._assign(self.totals, loops.flatten(self.open), results)])

    def _with_partner(self, distance: int) -> None:
        own = self._total()
        other = [Var("other", value.dtype) for value in own]
        lanes, span = self.context.target.lanes, self.span
        body: list[Stmt] = [
            Shuffle(result, ShuffleMode.XOR, value, const(distance), lanes, span=span)
            for result, value in zip(other, own, strict=True)
        ]
        is_later = (self.context.thread // distance % 2).equals(int(not self.reverse))

        def either(if_later: Values, otherwise: Values) -> list[Expr]:
            return [select(is_later, a, b) for a, b in zip(if_later, otherwise, strict=True)]

        body += self._prefix(lambda element: either(self._combine(other, element), element))
        total = self._combine(own, other)
        if self.is_scan:
            total = either(self._combine(other, own), total)
        self._emit(self.open, [*body, *self._assign(self.totals, loops.flatten(self.open), total)])

    def _through_memory(self, digits: list[Digit], lanes: list[Digit]) -> None:
        """Writes one total for each value of the digits, and has every thread fold all those of its own row.

        The threads along one of `lanes` have the same row, so each may read just one total and shuffle for the rest.
        """
        context, thread, span = self.context, self.context.thread, self.span
        along = self.layout.digits[self.fold.axis]
        rows = self.layout.without(self.fold.axis).on(Axis.THREAD)
        if self.is_scan:
            after = next(n for n, d in enumerate(along) if d.axis is Axis.THREAD and _contains(d, digits[0]))
            rows += [digit for digit in along[after + 1 :] if digit.axis is Axis.THREAD]
        writers = Layout((1, 1), (tuple(rows), tuple(digits)))
        row, own = writers.position(thread, const(0))
        count, at = math.prod(digit.extent for digit in digits), loops.flatten(self.open)
        shape = (math.prod(digit.extent for digit in rows), count)
        at_once = context.fits_window((at.high + 1) * math.prod(shape) * sum(t.dtype.bytes for t in self.totals))
        rounds, together = ([], self.open) if at_once else (self.open, [])
        slot = loops.flatten(together)
        parts = [context.temporary("parts", t.dtype, Space.SHARED, (slot.high + 1, *shape), span) for t in self.totals]
        own = count - 1 - own if self.reverse else own
        stores = [Store(p, (slot, row, own), value, span=span) for p, value in zip(parts, self._total(), strict=True)]
        writing = loops.guarded(writers.is_owner(thread), loops.unrolled(together, stores, span), span)
        context.note(span, f"{count} partial results meet in shared memory")
        readers = next((digit.split(count)[0] for digit in lanes if digit.extent % count == 0), None)
        if readers and at_once and count * len(parts) >= _MANY_PARTS:
            self.code += writing
            self._emit(self.open, self._assign(self.totals, at, [p[slot, row, readers.of(thread)] for p in parts]))
            self._within_wave(readers)
            self._agree([readers])
            return
        step = loops.counter("part", count - 1)
        prefix = self._prefix(lambda element: self._combine(self._total(), element))
        advance = self._assign(self.totals, at, self._combine(self._total(), [p[slot, row, step + 1] for p in parts]))
        exchange = (
            *writing,
            *loops.unrolled(together, self._assign(self.totals, at, [part[slot, row, 0] for part in parts]), span),
            *loops.unrolled([step, *together], [*loops.guarded(own.equals(step + 1), prefix, span), *advance], span),
        )
        self._emit(rounds, exchange)


def _contains(digit: Digit, part: Digit) -> bool:
    return digit.stride <= part.stride < digit.stride * digit.extent
