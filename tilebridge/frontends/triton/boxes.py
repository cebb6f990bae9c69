"""Recovers a box of a strided tensor from a tile of pointers and its mask, so that copy engines can move it.

The offset is multiplied out into `rest + sum(index * stride)`. A term `origin + index < bound` of the mask gives an
axis its origin and the tensor its extent there; an axis without one is as long as can be. What remains of `rest`
becomes one more axis. Every fact that this needs and that the ranges do not give is checked at launch.
"""

from __future__ import annotations

import collections
import functools
import itertools
import operator
from dataclasses import dataclass
from typing import TypeAlias

from tilebridge.core.ir import INDEX, ONE, ZERO, Assert, Expr, Op, Region, Sum, Var, conjuncts, const, is_op, maximum
from tilebridge.core.ir.linear import coefficient, combine, terms_of
from tilebridge.frontends.triton.builder import Builder
from tilebridge.frontends.triton.values import Value

LONGEST = (1 << 31) - (1 << 20)
"""The extent of an axis that nothing bounds. Copy engines count in 32 bits."""
_LARGEST_STRIDE = 1 << 36
_UNIT_BYTES = 16
_MOST_TERMS = 256
_OUT_OF_REACH = "a tile that a loaded offset places starts before its pointer, or 32 GB past it"

Polynomial: TypeAlias = dict[tuple[Expr, ...], int]


class _NoBoxError(Exception):
    """Says why."""


@dataclass(frozen=True)
class Box:
    """`axes` are those of the tile that move, in the order of the region's."""

    region: Region
    axes: tuple[Expr, ...]

    @property
    def element(self) -> Expr:
        return self.region.buffer[self.region.element(self.axes)]


def _expanded(value: Expr) -> Polynomial:
    total: Polynomial = collections.defaultdict(int)
    if is_op(value, Op.MUL):
        for (left, a), (right, b) in itertools.product(*(_expanded(arg).items() for arg in value.args)):
            total[tuple(sorted(left + right, key=lambda atom: atom.order))] += a * b
    elif isinstance(value, Sum) or value.low == value.high:
        terms, total[()] = terms_of(value)
        for term, factor in terms.items():
            for atoms, inner in _expanded(term).items():
                total[atoms] += factor * inner
    else:
        total[value,] = 1
    if len(total) > _MOST_TERMS:
        raise _NoBoxError("the address has too many terms")
    return {atoms: factor for atoms, factor in total.items() if factor}


def _collected(polynomial: Polynomial) -> Expr:
    return combine((functools.reduce(operator.mul, atoms, ONE), factor) for atoms, factor in polynomial.items())


def _quotient(value: Expr, divisor: Expr) -> Expr:
    """The terms of `value` that a divisor of one term goes into, each divided by it."""
    (atoms, factor), *others = _expanded(divisor).items()
    wanted, found = collections.Counter(atoms), {}
    for term, multiple in () if others else _expanded(value).items():
        if multiple % factor == 0 and wanted <= collections.Counter(term):
            found[tuple((collections.Counter(term) - wanted).elements())] = multiple // factor
    return _collected(found)


class _Recovery:
    def __init__(self, builder: Builder, pointer: Value) -> None:
        self.builder = builder
        self.assumptions = builder.assumptions
        self.pointer = pointer
        self.axes = [axis for axis in pointer.axes if axis.high]
        self.rest = _collected(_expanded(pointer.expr))
        self.strides = {axis: self._stride(axis) for axis in self.axes}
        if self.rest.reads_memory or not self.rest.free.isdisjoint(self.axes):
            raise _NoBoxError("the addresses are not evenly spaced")
        self.origins: dict[Expr, Expr] = {}
        self.planes: dict[Expr, Expr] = {}
        """The origin of each axis that the mask tests, and along which the tile does not extend."""
        self.ends: dict[Expr, Expr] = {}
        """For each axis with an upper bound: how many indices from 0 lie within it."""
        self.checks: list[Expr] = []

    def _take(self, part: Expr) -> None:
        self.rest = _collected(_expanded(self.rest - part))

    def _stride(self, axis: Expr) -> Expr:
        stride = _quotient(self.rest, axis)
        self._take(stride * axis)
        if stride is ZERO or not self.assumptions.is_known_at_launch(stride):
            raise _NoBoxError("the addresses are not evenly spaced by strides that are known at launch")
        return stride

    def _narrowed(self, value: Expr, high: int, what: str) -> Expr:
        narrowed = self.assumptions.narrowed(value, 1, high)
        if narrowed is None:
            raise _NoBoxError(f"{what} is not positive, or too large")
        return narrowed

    def _moving_part(self, value: Expr) -> Expr:
        terms, constant = terms_of(value)
        moving = [(term, factor) for term, factor in terms.items() if not self.assumptions.is_known_at_launch(term)]
        return combine(moving, max(constant, 0))

    def read(self, test: Expr) -> None:
        """Takes in one term of the mask."""
        is_bound = is_op(test, Op.LT) or is_op(test, Op.LE)
        if not is_bound or test.args[0].dtype is not INDEX or test.reads_memory:
            raise _NoBoxError("the mask is not a set of bounds")
        gap = test.args[0] - test.args[1] - int(is_op(test, Op.LE))
        axes = [axis for axis in self.axes if axis in gap.free]
        if not axes:
            return None if self.assumptions.within(test, 1, 1) else self._read_uniform(test, gap)
        slope = coefficient(gap, axes[0]) if len(axes) == 1 else None
        if slope == 1 and axes[0] not in self.ends:
            self.ends[axes[0]] = axes[0] - gap
        elif slope == -1 and axes[0] not in self.origins:
            self.origins[axes[0]] = -gap - axes[0] - 1
        else:
            raise _NoBoxError("the mask is not one bound for each axis")
        return None

    def _read_uniform(self, test: Expr, gap: Expr) -> None:
        """A test that the whole tile passes or fails: an index has dropped out of it, or it bounds another axis."""
        origin = self._moving_part(gap)
        for axis in self.axes:
            fits = axis not in self.ends and (test.args[0] + axis < test.args[1]) is test
            if fits and len(_expanded(self.rest - origin * self.strides[axis])) < len(_expanded(self.rest)):
                self.ends[axis] = -gap
                return
        is_known = self.assumptions.is_known_at_launch
        if tested := [(axis, at) for axis, at in self.planes.items() if test is (at >= 0) or is_known(at - gap)]:
            axis, start = tested[0]
        else:
            start = origin if terms_of(origin)[0] and min(terms_of(origin)[0].values()) > 0 else -gap - 1
            axis, stride = Var.below("plane", 1), _quotient(self.rest, start)
            if stride is ZERO or not self.assumptions.is_known_at_launch(stride):
                raise _NoBoxError("the mask is not one bound for each axis")
            self.planes[axis], self.strides[axis] = start, stride
        if test is (start >= 0):
            self.origins[axis] = start
        elif axis not in self.ends:
            self.ends[axis] = -gap
        else:
            raise _NoBoxError("the mask is not one bound for each axis")

    def _bounded(self, axis: Expr) -> tuple[Expr, Expr]:
        """The origin and the extent of an axis that the mask tests."""
        origin = self.origins.get(axis)
        if origin is None:
            origin = self._moving_part(-self.ends[axis])
            if not self.assumptions.within(origin, 0, INDEX.limits[1]):
                raise _NoBoxError("a bound is not known at launch, or the tile may start before the tensor")
        if axis not in self.ends and not self.assumptions.within(origin, -LONGEST, LONGEST - axis.high - 1):
            raise _NoBoxError("an axis may be too long")
        extent = origin + self.ends[axis] if axis in self.ends else const(LONGEST)
        if not self.assumptions.is_known_at_launch(extent):
            raise _NoBoxError("a bound is not known at launch")
        self._take(origin * self.strides[axis])
        start = origin if axis in self.origins else maximum(origin, 0)
        return start, self._narrowed(extent, (1 << 31) - 1, "a bound")

    def _unbounded(self, axis: Expr) -> tuple[Expr, Expr]:
        origin = _quotient(self.rest, self.strides[axis])
        if origin is ZERO or not self.assumptions.within(origin, 0, LONGEST - axis.high - 1):
            return ZERO, const(axis.high + 1)
        self._take(origin * self.strides[axis])
        return maximum(origin, 0), const(LONGEST)

    def _offset(self, unit: int) -> Expr:
        """What is left of the address, as an index along an axis whose stride is `unit`."""
        if self.rest.divisor % unit:
            raise _NoBoxError(f"the tile is not known to start at a multiple of {_UNIT_BYTES} bytes")
        if not self._is_within_reach(self.rest // unit):
            raise _NoBoxError("the tile may start before the tensor, or too far into it")
        return maximum(self.rest // unit, 0)

    def _is_within_reach(self, origin: Expr) -> bool:
        """Of an axis that nothing bounds. Where loaded data decides, the device checks."""
        assumptions = self.assumptions
        if assumptions.within(origin, 0, LONGEST - 1):
            return True
        if all(var in assumptions.sample or var in assumptions.extents for var in origin.free):
            return False
        self.checks.append((origin >= 0) & (origin < LONGEST))
        return True

    def _batches(self) -> list[tuple[Expr, Expr, Expr, int]]:
        """An axis for each size that multiplies what is left. Its alignment is then the runtime's to find."""
        strides: dict[Expr, None] = {}
        for atoms in _expanded(self.rest):
            sizes = tuple(atom for atom in atoms if self.assumptions.is_known_at_launch(atom))
            strides |= {_collected({sizes: 1}): None} if sizes else {}
        sides: list[tuple[Expr, Expr, Expr, int]] = []
        for stride in strides:
            origin, pitch = _quotient(self.rest, stride), self.assumptions.narrowed(stride, 1, _LARGEST_STRIDE)
            if pitch is not None and origin is not ZERO and self._is_within_reach(origin):
                self._take(origin * stride)
                sides.append((maximum(origin, 0), const(LONGEST), pitch, 1))
        return sides

    def box(self) -> Box:
        assert self.pointer.pointee
        root, dtype = self.pointer.pointee.root, self.pointer.pointee.dtype
        moving = sorted(self.axes, key=lambda axis: self.strides[axis] is ONE)
        order = [*self.planes, *moving]
        if root is None or self.strides[order[-1]] is not ONE:
            raise _NoBoxError("no axis is contiguous" if root else "the address comes from data")
        strides = [self._narrowed(self.strides[axis], _LARGEST_STRIDE, "a stride") for axis in order]
        places = {axis: self._bounded(axis) for axis in order if axis in self.ends or axis in self.origins}
        places |= {axis: self._unbounded(axis) for axis in order if axis not in places}
        sides = [(*places[axis], stride, axis.high + 1) for axis, stride in zip(order, strides, strict=True)]
        unit = _UNIT_BYTES // dtype.bytes
        if self.assumptions.is_general and self.rest.divisor % unit:
            sides[:0] = self._batches()
        if self.rest is not ZERO:
            sides.insert(0, (self._offset(unit), const(LONGEST), const(unit), 1))
        for check in self.checks:
            self.builder.emit(Assert(check, _OUT_OF_REACH))
        origin, shape, steps, extents = zip(*sides, strict=True)
        return Box(Region(self.builder.parameters.view(root, dtype, shape, steps), origin, extents), tuple(moving))


def recover(builder: Builder, pointer: Value, mask: Expr, explain: bool) -> Box | None:
    """The box whose elements within bounds are just those that the mask selects. Only a kernel with dots gains."""
    if not builder.has_dots or sum(extent > 1 for extent in pointer.shape) < 2:
        return None
    relied = len(builder.assumptions.relied_on)
    try:
        recovery = _Recovery(builder, pointer)
        for test in sorted(conjuncts(mask), key=lambda test: test.free.isdisjoint(pointer.axes)):
            recovery.read(test)
        return recovery.box()
    except _NoBoxError as reason:
        del builder.assumptions.relied_on[relied:]
        if explain:
            builder.note(f"not a box, so no copy engine moves it: {reason}")
        return None
