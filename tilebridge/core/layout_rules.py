"""How layouts pass between a loop and the fragments that it indexes, and the layout of a loop that has no other."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from tilebridge.core.ir import Expr, Var, walk
from tilebridge.core.ir.evaluate import evaluate
from tilebridge.core.ir.linear import as_digit, terms_of
from tilebridge.core.layout import Axis, Digit, Layout
from tilebridge.core.loops import counter

_LINE_BYTES = 128
_BETWEEN = 1 << 20
"""Room between register strides, for digits that a projection adds before `Layout.of` numbers them."""


@functools.lru_cache(maxsize=256)
def _register(count: int) -> Expr:
    """Loops with one layout share this variable, and so their expressions. It never reaches a kernel."""
    return counter("register", count)


class Placement:
    """A loop's points as functions of the thread and of a register number."""

    def __init__(self, variables: Sequence[Var], layout: Layout, thread: Var) -> None:
        self.variables = tuple(variables)
        self.layout = layout
        self.thread = thread
        self.register = _register(layout.registers)

    @functools.cached_property
    def place(self) -> walk.Substitution:
        position = self.layout.position(self.thread, self.register)
        return walk.Substitution(dict(zip(self.variables, position, strict=True)))

    def _agree(self, a: Expr, b: Expr) -> bool:
        if a is b:
            return True
        if a.reads_memory or not a.free <= {self.thread, self.register}:
            return False
        values = {self.thread: np.arange(self.thread.high + 1)[:, None]}
        if isinstance(self.register, Var):
            values[self.register] = np.arange(self.layout.registers)
        return bool((evaluate(a, values) == evaluate(b, values)).all())

    def register_of(self, fragment: Layout, indices: Sequence[Expr]) -> Expr | None:
        """The register that holds an element, if each thread has the element that it needs in the same one."""
        if tuple(indices) == self.variables and fragment.digits == self.layout.digits:
            return self.register
        position = [self.place(index) for index in indices]
        register = fragment.locate(position, Axis.REGISTER)
        held = self._agree(fragment.locate(position, Axis.THREAD), fragment.owner_of(self.thread))
        return register if held and self.thread not in register.free else None

    def reaches_replicas(self, fragment: Layout) -> bool:
        """Whether all threads that hold an element run the same points."""
        return self._agree(fragment.owner_of(self.thread), self.layout.owner_of(self.thread))

    def project(self, shape: Sequence[int], indices: Sequence[Expr]) -> Layout | None:
        """The layout that gives each thread the elements that it indexes, if the indices are regular enough."""
        if tuple(indices) == self.variables and tuple(shape) == self.layout.shape:
            return self.layout
        spare = itertools.count(1)
        axes = [self._digits(self.place(i), extent, spare) for i, extent in zip(indices, shape, strict=True)]
        if any(axis is None for axis in axes):
            return None
        layout = Layout.of(shape, [axis or () for axis in axes])
        nested = all(b.stride % (a.stride * a.extent) == 0 for a, b in itertools.pairwise(layout.on(Axis.THREAD)))
        exists = all(digit.stride * digit.extent <= self.thread.high + 1 for digit in layout.on(Axis.THREAD))
        return layout if nested and exists else None

    def _digits(self, index: Expr, extent: int, spare: Iterator[int]) -> list[Digit] | None:
        digits, weight = [], 1
        for term, factor in sorted(terms_of(index)[0].items(), key=lambda item: item[1]):
            source, stride, _ = as_digit(term)
            if factor < weight or factor % weight or term.low or term.reads_memory or term.high >= _BETWEEN:
                return None
            digits.append(Digit(factor // weight, Axis.REGISTER, next(spare)))
            if source is self.thread:
                digits.append(Digit(term.high + 1, Axis.THREAD, stride))
            elif self.thread in term.free:
                return None
            else:
                order = stride * _BETWEEN if source is self.register else next(spare)
                digits.append(Digit(term.high + 1, Axis.REGISTER, order))
            weight = factor * (term.high + 1)
        return [*digits, Digit(-(-extent // weight), Axis.REGISTER, _BETWEEN**2 + next(spare))]


def _slice(digits: Sequence[Digit], weight: int, extent: int) -> list[Digit] | None:
    """The digits that count `extent` steps of `weight`, rounded up to whole digits where they do not divide."""
    result: list[Digit] = []
    for whole in digits:
        digit = whole
        if weight > 1:
            below = math.gcd(weight, digit.extent)
            if below not in (weight, digit.extent):
                return None
            digit, weight = digit.split(below)[1], weight // below
        if weight == 1 and extent > 1:
            taken = next(n for n in range(min(extent, digit.extent), digit.extent + 1) if digit.extent % n == 0)
            result.append(digit.split(taken)[0])
            extent = -(-extent // taken)
    return result if extent == 1 else None


def follow(variables: Sequence[Var], fragment: Layout, indices: Sequence[Expr]) -> Layout | None:
    """The layout of a loop that runs each point where the fragment's element is, if the indices use every variable."""
    found: dict[Expr, list[Digit] | None] = {}
    for digits, extent, index in zip(fragment.digits, fragment.shape, indices, strict=True):
        for term, factor in terms_of(index)[0].items():
            if term in variables and factor > 0:
                whole = factor == 1 and term.high + 1 == extent
                found[term] = list(digits) if whole else _slice(digits, factor, term.high + 1)
    axes = [found.get(var, None if var.high else []) for var in variables]
    if any(axis is None for axis in axes):
        return None
    return Layout.of([var.high + 1 for var in variables], [axis or () for axis in axes])


def _splits(extents: Sequence[int], threads: int) -> Iterator[tuple[int, ...]]:
    """The ways to give each axis a number of threads, with no more on any than it can use."""
    if not extents:
        yield ()
        return
    for count in (n for n in range(1, threads + 1) if threads % n == 0):
        if len(extents) > 1 or count >= min(extents[0], threads):
            yield from ((count, *rest) for rest in _splits(extents[1:], threads // count))
        if count >= extents[0]:
            return


@functools.lru_cache(maxsize=256)
def coalesced(shape: tuple[int, ...], fastest: int, width: int, item_bytes: int, threads: int, lanes: int) -> Layout:
    """Vectors of `width` along axis `fastest`, with neighbouring threads on neighbouring vectors.

    It wastes the fewest registers that it can on padding. Other things equal, a row goes to one wave.
    """
    if not shape:
        return Layout.single(0)
    order = [fastest, *(axis for axis in reversed(range(len(shape))) if axis != fastest and shape[axis] > 1)]
    extents = [shape[axis] // (width if axis == fastest else 1) for axis in order]

    def cost(counts: tuple[int, ...]) -> tuple[float, ...]:
        passes = math.prod(-(-extent // count) for extent, count in zip(extents, counts, strict=True))
        run = counts[0] * width * item_bytes
        scattered = 0 if counts[0] >= extents[0] else max(math.log2(_LINE_BYTES / run), 0)
        return passes * (1 + scattered / 4), counts[0] != lanes, *(-count for count in counts)

    counts = min(_splits(extents, threads), key=cost)
    layout, stride = Layout.single(len(shape)).repeat(fastest, width), 1
    for axis, extent, count in zip(order, extents, counts, strict=True):
        layout = layout.spread(axis, count, stride).repeat(axis, -(-extent // count))
        stride *= count
    return layout.cropped(shape)


def replicated(shape: Sequence[int]) -> Layout:
    """Every thread holds everything."""
    layout = Layout.single(len(shape))
    for axis in reversed(range(len(shape))):
        layout = layout.repeat(axis, shape[axis])
    return layout
