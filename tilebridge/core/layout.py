"""Where the elements of a tile live: in which thread and register, or at which offset of shared memory.

A `Layout` writes each index as a mixed-radix number. A digit is read either from the thread's id or from the
register's number, as `id // stride % extent`. Threads that agree on all thread digits hold replicas, and the one whose
id has nothing but those digits is the owner. The digits may cover more than the shape; the excess is padding.

Here 8 threads hold a 4 x 8 tile. Each has two neighbours in a row, in two rows:

>>> pair = Layout.single(2).repeat(1, 2)
>>> tile = pair.spread(1, 4, stride=1).spread(0, 2, stride=4).repeat(0, 2)
>>> tile.shape, tile.registers
((4, 8), 4)
>>> tile.position(const(5), const(3))
(3, 3)
"""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tilebridge.core.ir import ZERO, Buffer, Expr, all_of, const
from tilebridge.core.ir.linear import combine


class Axis(enum.Enum):
    REGISTER = "register"
    THREAD = "thread"

    __hash__ = object.__hash__


class Digit(NamedTuple):
    extent: int
    axis: Axis
    stride: int

    def split(self, low: int) -> tuple[Digit, Digit]:
        """The part below `low`, which must divide the extent, and the part above."""
        return Digit(low, self.axis, self.stride), Digit(self.extent // low, self.axis, self.stride * low)

    def of(self, number: Expr) -> Expr:
        return number // self.stride % self.extent


def _merged(digits: Iterable[Digit]) -> tuple[Digit, ...]:
    result: list[Digit] = []
    for digit in digits:
        if result and result[-1].axis is digit.axis and result[-1].stride * result[-1].extent == digit.stride:
            result[-1] = result[-1]._replace(extent=result[-1].extent * digit.extent)
        elif digit.extent > 1:
            result.append(digit)
    return tuple(result)


@functools.lru_cache(maxsize=1024)
def _index(digits: tuple[Digit, ...], thread: Expr, register: Expr) -> Expr:
    weight, parts = 1, []
    for digit in digits:
        parts.append((digit.of(thread if digit.axis is Axis.THREAD else register), weight))
        weight *= digit.extent
    return combine(parts)


@dataclass(frozen=True)
class Layout:
    shape: tuple[int, ...]
    digits: tuple[tuple[Digit, ...], ...]
    """For each axis of the shape, least significant first."""

    @staticmethod
    def of(shape: Sequence[int], digits: Iterable[Iterable[Digit]]) -> Layout:
        """The canonical form: registers are numbered densely in the order of their strides, and neighbours merge."""
        axes = [[digit for digit in axis if digit.extent > 1] for axis in digits]
        places = [
            (d.stride, a, n) for a, axis in enumerate(axes) for n, d in enumerate(axis) if d.axis is Axis.REGISTER
        ]
        stride = 1
        for _, a, n in sorted(places):
            axes[a][n] = axes[a][n]._replace(stride=stride)
            stride *= axes[a][n].extent
        return Layout(tuple(shape), tuple(map(_merged, axes)))

    @staticmethod
    def single(rank: int) -> Layout:
        """One element, which every thread holds."""
        return Layout((1,) * rank, ((),) * rank)

    def _extended(self, axis: int, digit: Digit) -> Layout:
        digits = [(*own, digit) if a == axis else own for a, own in enumerate(self.digits)]
        return Layout.of([math.prod(d.extent for d in own) for own in digits], digits)

    def repeat(self, axis: int, count: int) -> Layout:
        """`count` copies of this tile along `axis`, in further registers."""
        return self._extended(axis, Digit(count, Axis.REGISTER, self.registers))

    def spread(self, axis: int, count: int, stride: int) -> Layout:
        """`count` copies of this tile along `axis`, in threads `stride` apart."""
        return self._extended(axis, Digit(count, Axis.THREAD, stride))

    def cropped(self, shape: Sequence[int]) -> Layout:
        return Layout(tuple(shape), self.digits)

    def without(self, axis: int) -> Layout:
        """The layout of a reduction's result: the threads that shared `axis` hold replicas."""
        return Layout.of(self.shape[:axis] + self.shape[axis + 1 :], self.digits[:axis] + self.digits[axis + 1 :])

    def on(self, axis: Axis) -> list[Digit]:
        """The digits of one kind, by rising stride."""
        return sorted((d for own in self.digits for d in own if d.axis is axis), key=lambda d: d.stride)

    @functools.cached_property
    def registers(self) -> int:
        return math.prod(digit.extent for digit in self.on(Axis.REGISTER))

    @functools.cached_property
    def owners(self) -> int:
        return math.prod(digit.extent for digit in self.on(Axis.THREAD))

    def position(self, thread: Expr, register: Expr) -> tuple[Expr, ...]:
        """The element that a thread holds in a register."""
        return tuple(_index(own, thread, register) for own in self.digits)

    def locate(self, position: Sequence[Expr], axis: Axis) -> Expr:
        """The owner, or the register, of an element."""
        parts = []
        for own, index in zip(self.digits, position, strict=True):
            weight = 1
            for digit in own:
                if digit.axis is axis:
                    parts.append((index // weight % digit.extent, digit.stride))
                weight *= digit.extent
        return combine(parts)

    def owner_of(self, thread: Expr) -> Expr:
        """The owner of the elements that `thread` holds."""
        return combine((digit.of(thread), digit.stride) for digit in self.on(Axis.THREAD))

    def is_owner(self, thread: Expr) -> Expr:
        conditions, covered = [], 1
        for digit in self.on(Axis.THREAD):
            conditions.append(Digit(digit.stride // covered, Axis.THREAD, covered).of(thread).equals(0))
            covered = digit.stride * digit.extent
        return all_of([*conditions, thread < covered])

    def is_real(self, position: Sequence[Expr]) -> Expr:
        """False for padding."""
        return all_of(index < const(extent) for index, extent in zip(position, self.shape, strict=True))


SWIZZLE_UNIT = 16
SWIZZLE_ROWS = 8
SWIZZLE_SPANS = (128, 64, 32)


@dataclass(frozen=True)
class SharedLayout:
    """Row-major if `span` is 0. Otherwise the last two axes are cut into panels `span` bytes wide, stored one after
    another, and the 16-byte units of a row are permuted so that eight rows of one column fall in different banks.
    """

    span: int = 0

    @staticmethod
    def widest(buffer: Buffer, dividing: int = 0) -> SharedLayout:
        """The best swizzle for the buffer whose span also divides `dividing` bytes."""
        if len(buffer.shape) < 2 or buffer.extents[-2] % SWIZZLE_ROWS:
            return SharedLayout()
        width = math.gcd(buffer.extents[-1] * buffer.dtype.bytes, dividing)
        return SharedLayout(next((span for span in SWIZZLE_SPANS if width % span == 0), 0))

    @property
    def alignment(self) -> int:
        """In bytes. The pattern follows the address, and copy engines want whole lines."""
        return max(self.span * SWIZZLE_ROWS, SWIZZLE_SPANS[0])

    def size(self, buffer: Buffer) -> Expr:
        """In elements, from the buffer's first to its last."""
        return SharedLayout().offset(buffer, [extent - 1 for extent in buffer.shape]) + 1

    def offset(self, buffer: Buffer, indices: Sequence[Expr], permuted: bool = True) -> Expr:
        """In elements. With `permuted` off: the offset before the swizzle, which is what engines are given."""
        plain = len(indices) - 2 if self.span else len(indices)
        offset = sum((index * stride for index, stride in zip(indices[:plain], buffer.strides, strict=False)), ZERO)
        if not self.span:
            return offset
        row, column = indices[-2:]
        panel, unit = self.span // buffer.dtype.bytes, SWIZZLE_UNIT // buffer.dtype.bytes
        inside = column % panel
        if permuted:
            turn = row // (SWIZZLE_SPANS[0] // self.span) % (panel // unit)
            inside = (inside // unit ^ turn) * unit + column % unit
        return offset + (column // panel * buffer.extents[-2] + row) * panel + inside
