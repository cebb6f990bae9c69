"""Lays out the operands of matrix instructions in LDS, so that a wave reads and writes them with no bank conflict.

LDS serves a wave's access in phases, each a fixed set of lanes. The lanes of a phase conflict if they address different
words of one bank. Phases, addresses and swizzles are all linear in their bits, with XOR as the sum. So an access is
free of conflicts if the generators of a phase lead to independent banks, and a short search finds such a swizzle.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tilebridge.backends.hip.targets import is_cdna
from tilebridge.core.ir import ZERO, Buffer, Expr
from tilebridge.core.layout import SWIZZLE_SPANS, SWIZZLE_UNIT, Axis, Layout, SharedLayout
from tilebridge.core.target import Target

LINE = SWIZZLE_SPANS[0]
"""The bytes of 32 banks."""
_UNIT_BITS = (LINE // SWIZZLE_UNIT).bit_length() - 1


@dataclass(frozen=True)
class OperandLayout(SharedLayout):
    """Panels as in `SharedLayout`, of the transpose if `transposed`.

    Where bit `i` of a row's number is set, the places of its 16-byte units within their line are XORed with `flips[i]`.
    Rows that share a line have the same flips, and a panel is whole lines.
    """

    flips: tuple[int, ...] = ()
    transposed: bool = False

    def _permuted(self, buffer: Buffer, row: Expr, inside: Expr) -> Expr:
        """Of an element's offset within its panel. It is its own inverse."""
        unit, line = SWIZZLE_UNIT // buffer.dtype.bytes, LINE // buffer.dtype.bytes
        # Bit by bit, so that the thread's part of the result can be told from the registers'.
        parts = [row // (1 << bit) % 2 * flip for bit, flip in enumerate(self.flips)]
        parts += [inside // (unit << bit) % 2 * (1 << bit) for bit in range(_UNIT_BITS)]
        return inside // line * line + functools.reduce(Expr.__xor__, parts) * unit + inside % unit

    def offset(self, buffer: Buffer, indices: Sequence[Expr], permuted: bool = True) -> Expr:
        *leading, row, column = indices
        start = sum((index * stride for index, stride in zip(leading, buffer.strides, strict=False)), ZERO)
        rows, panel = buffer.extents[-1 if self.transposed else -2], self.span // buffer.dtype.bytes
        if self.transposed:
            row, column = column, row
        inside = row * panel + column % panel
        return start + column // panel * rows * panel + (self._permuted(buffer, row, inside) if permuted else inside)

    def element(self, buffer: Buffer, offset: Expr) -> tuple[Expr, Expr]:
        """The inverse of `offset`, for a matrix that is not transposed."""
        panel, rows = self.span // buffer.dtype.bytes, buffer.extents[0]
        inside = self._permuted(buffer, offset // panel % rows, offset % (panel * rows))
        return inside // panel, offset // (panel * rows) * panel + inside % panel


class Pattern(NamedTuple):
    """One phase of an access of `size` bytes, on banks that span `line` bytes.

    For each generator of the phase's lanes, `steps` has how far it moves in rows and in bytes of a row, as stored.
    """

    steps: tuple[tuple[int, int], ...]
    size: int
    line: int


def phase(target: Target, size: int, writes: bool) -> tuple[tuple[int, ...], int]:
    """The lanes that generate the first phase of an access of `size` bytes, and the bytes of all banks.

    Neighbouring lanes share a phase, except in CDNA's 16-byte reads: there they are 0-3 and 20-23, and with the 64
    banks of gfx950 also 12-15 and 24-27.
    """
    line = 2 * LINE if "wide_lds" in target.features and not writes else LINE
    if size == SWIZZLE_UNIT and is_cdna(target) and not writes:
        return (1, 2, 20, 12)[: 3 + (line > LINE)], line
    return tuple(1 << bit for bit in range(min(line // max(size, 4), target.lanes).bit_length() - 1)), line


def pattern(target: Target, layout: Layout, contiguous: int, item_bytes: int, writes: bool) -> Pattern:
    """Of threads that access a matrix as `layout` deals it out, where its axis `contiguous` lies along stored rows."""
    first = layout.digits[contiguous][:1]
    size = min(math.prod(d.extent for d in first if d.axis is Axis.REGISTER) * item_bytes, SWIZZLE_UNIT)
    generators, line = phase(target, size, writes)

    def index(axis: int, lane: int) -> int:
        weights = itertools.accumulate((d.extent for d in layout.digits[axis]), int.__mul__, initial=1)
        pairs = zip(layout.digits[axis], weights, strict=False)
        return sum(lane // d.stride % d.extent * weight for d, weight in pairs if d.axis is Axis.THREAD)

    steps = [(index(1 - contiguous, lane), index(contiguous, lane) * item_bytes) for lane in generators]
    return Pattern(tuple(steps), size, line)


def _rank(vectors: Iterable[int]) -> int:
    basis: list[int] = []
    for vector in vectors:
        if reduced := functools.reduce(lambda rest, known: min(rest, rest ^ known), basis, vector):
            basis.append(reduced)
    return len(basis)


def _collides(access: Pattern, span: int, flips: Sequence[int]) -> bool:
    """Judges only the generators whose rows `flips` already decides."""
    words, banks = [], []
    for row, byte in (step for step in access.steps if step[0] >> len(flips) == 0):
        turn = functools.reduce(int.__xor__, (flip for bit, flip in enumerate(flips) if row >> bit & 1), 0)
        address = (byte // span << 32 | row * span | byte % span) ^ turn * SWIZZLE_UNIT
        words.append(address // max(access.size, 4))
        banks.append(address % access.line // max(access.size, 4))
    return _rank(banks) < _rank(words)


def _search(patterns: Sequence[Pattern], span: int, flips: tuple[int, ...] = ()) -> tuple[int, ...] | None:
    if any(_collides(access, span, flips) for access in patterns):
        return None
    rows = functools.reduce(int.__or__, (row for access in patterns for row, _ in access.steps), 0) >> len(flips)
    if not rows:
        return flips
    choices = sorted(range(1 << _UNIT_BITS), key=int.bit_count) if rows & 1 and span << len(flips) >= LINE else [0]
    found = (_search(patterns, span, (*flips, flip)) for flip in choices)
    return next((flips for flips in found if flips is not None), None)


@functools.cache
def swizzle(patterns: tuple[Pattern, ...], span: int) -> tuple[int, ...]:
    """Flips that suit as many of the patterns as any do, the earlier ones first."""
    kept: list[Pattern] = []
    best: tuple[int, ...] = ()
    for access in patterns:
        if (flips := _search([*kept, access], span)) is not None:
            kept, best = [*kept, access], flips
    return best
