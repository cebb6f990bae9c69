"""Buffers, and the two ways to name part of one: a box of a tile, and a run of a flat array."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tilebridge.core.errors import Span
from tilebridge.core.ir.arith import ONE, ZERO, const, index, load
from tilebridge.core.ir.dtypes import DType
from tilebridge.core.ir.expr import Expr

UNBOUNDED = const(1 << 60)
"""The extent of an axis of a global view that is not bounds-checked, at either end: a bare pointer."""


class Space(enum.Enum):
    GLOBAL = "global"
    SHARED = "shared"
    FRAGMENT = "fragment"
    """A tile spread over the registers of a block's threads. Tile level only."""
    LOCAL = "local"
    """Each thread has its own."""


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class Buffer:
    """An array, distinct by identity. No statement allocates it: it exists from the kernel's start, uninitialised.

    Only a global buffer has a symbolic shape or strides other than row-major. At thread level every buffer has one
    axis, whose index is the offset in elements from the buffer's first.
    """

    name: str
    dtype: DType
    space: Space
    shape: tuple[Expr, ...]
    strides: tuple[Expr, ...]
    span: Span | None = None
    base: Buffer | None = None
    """For a view: the buffer whose memory it starts at. That one is never a view itself."""

    @staticmethod
    def dense(
        name: str,
        dtype: DType,
        space: Space,
        shape: Iterable[Expr | int],
        span: Span | None = None,
        base: Buffer | None = None,
    ) -> Buffer:
        """A row-major buffer."""
        extents = tuple(map(index, shape))
        strides: list[Expr] = [ONE]
        for extent in reversed(extents[1:]):
            strides.insert(0, strides[0] * extent)
        return Buffer(name, dtype, space, extents, tuple(strides[: len(extents)]), span, base)

    @property
    def storage(self) -> Buffer:
        return self.base or self

    @property
    def extents(self) -> tuple[int, ...]:
        """The shape, where it is static; else its upper bounds."""
        return tuple(extent.high for extent in self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.extents)

    @property
    def whole(self) -> Region:
        return Region(self, (ZERO,) * len(self.shape), self.extents)

    def __getitem__(self, indices: Expr | int | tuple[Expr | int, ...]) -> Expr:
        return load(self, indices if isinstance(indices, tuple) else (indices,))

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True, slots=True)
class Region:
    """A box of a buffer, with an origin and a static extent on each axis. A global one may overhang its buffer."""

    buffer: Buffer
    origin: tuple[Expr, ...]
    extents: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        """The extents without those of 1. Two regions correspond element by element when these agree."""
        return tuple(extent for extent in self.extents if extent != 1)

    @property
    def is_whole(self) -> bool:
        return self == self.buffer.whole

    def element(self, position: Sequence[Expr]) -> tuple[Expr, ...]:
        """The buffer's indices for a position within `shape`."""
        offsets = iter(position)
        pairs = zip(self.origin, self.extents, strict=True)
        return tuple(start if extent == 1 else start + next(offsets) for start, extent in pairs)


@dataclass(frozen=True, slots=True)
class Run:
    """Thread level only: `count` consecutive elements of a flat buffer."""

    buffer: Buffer
    offset: Expr
    count: int = 1
