"""How values go round a loop.

An integer or a pointer that grows by a fixed step gets a closed form. One whose elements all move together keeps a
single scalar. Anything else is stored whole. The body is imported under the best guess, and again under weaker ones
until what it yields bears the guess out, which by induction makes it true.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tilebridge.core.effects import Mode, accesses
from tilebridge.core.ir import INDEX, ZERO, Expr, Load, Space, Stmt, Var, cast, walk
from tilebridge.core.ir.dtypes import int32
from tilebridge.frontends.triton.builder import Builder
from tilebridge.frontends.triton.pointers import alike
from tilebridge.frontends.triton.values import Value

_BEST_DIVISOR = 16
_FARTHEST = 1 << 57
"""No pointer moves further."""


def depends_on(value: Expr, body: Sequence[Stmt]) -> bool:
    """Whether the expression uses anything that the statements define."""
    if any(var in value.free for stmt in walk.statements(body) for var in walk.bound(stmt)):
        return True
    read = {load.buffer for load in walk.loads([value])}
    return bool(read) and any(access.buffer in read for access in accesses(body) if access.mode is not Mode.READ)


def cell(builder: Builder, name: str, like: Value) -> Load:
    """Storage for a value that changes. Each thread keeps a scalar for itself."""
    if any(axis.high for axis in like.axes):
        return builder.tile(name, like.dtype, like.axes)
    return builder.tile(name or "value", like.dtype, [ZERO], Space.LOCAL, squeezed=False)


def _snapshot(builder: Builder, element: Load, value: Expr) -> Expr:
    """The value in storage of its own, even if it is just another tile's element."""
    if value.free.isdisjoint(element.args):
        return builder.let(element.buffer.name, value)
    copy = builder.tile(element.buffer.name, value.dtype, [axis for axis in element.args if axis in value.free])
    builder.assign(copy, value)
    return copy


def assign_all(builder: Builder, pairs: Sequence[tuple[Load, Expr]]) -> None:
    """All values are read before any is written."""
    waiting = [(element, value) for element, value in pairs if element is not value]
    ready = []
    for place, (element, value) in enumerate(waiting):
        written = {other.buffer for other, _ in waiting[: place + 1]}
        is_stale = any(load.buffer in written and load is not element for load in walk.loads([value]))
        ready.append(_snapshot(builder, element, value) if is_stale else value)
    for (element, _), value in zip(waiting, ready, strict=True):
        builder.assign(element, value)


@dataclass(frozen=True)
class Carried:
    """A guess. With a `step`, the value is `start + trips * step`. With a `divisor`, it is a fixed tile plus a
    multiple of that. With neither, nothing is known.
    """

    name: str
    start: Value
    storage: Load
    step: Expr | None = None
    divisor: int = 0
    may_step: bool = False

    @staticmethod
    def hopeful(builder: Builder, name: str, start: Value, is_counted: bool) -> Carried:
        if start.dtype not in (int32, INDEX):
            return Carried(name, start, cell(builder, name, start))
        divisor = _BEST_DIVISOR if start.axes else math.gcd(_BEST_DIVISOR, start.expr.divisor)
        return Carried(name, start, cell(builder, name, Value(start.expr)), None, divisor, is_counted)

    @property
    def _base(self) -> Expr:
        return self.start.expr if self.start.axes else cast(ZERO, self.start.dtype)

    def stored(self, builder: Builder, value: Value) -> list[tuple[Load, Expr]]:
        """What to assign so that the next `read` gives this value."""
        if self.step is not None:
            return []
        if not self.divisor:
            return [(self.storage, value.expr)]
        lifted = builder.integers.lifted
        return [(self.storage, cast(lifted(value.expr) - lifted(self._base), value.dtype))]

    def read(self, builder: Builder, trips: Expr) -> Value:
        start = self.start
        if self.step is not None:
            return start.holding(cast(builder.integers.lifted(start.expr) + trips * self.step, start.dtype))
        if self.storage.buffer.space is not Space.LOCAL:
            return start.holding(self.storage)
        low, high = (-_FARTHEST, _FARTHEST) if start.pointee else (None, None)
        var = builder.let(Var(self.storage.buffer.name, start.dtype, low, high, self.divisor or 1), self.storage)
        return start.holding(self._base + var if self.divisor else var)

    def revised(
        self, builder: Builder, old: Value, new: Value, varies: Callable[[Expr], bool], counter: Var | None
    ) -> Carried:
        """The guess that is left after a round that turned `old` into `new`. `varies` tells what differs by round."""
        if new.pointee != old.pointee and old.pointee and old.pointee.root:
            return Carried.hopeful(builder, self.name, alike(builder, [self.start, new])[0], counter is not None)
        if self.step is None and not self.divisor:
            return self
        new = alike(builder, [old, new])[1]
        change = builder.integers.lifted(new.expr) - builder.integers.lifted(old.expr)
        if change is self.step and not varies(change):
            return self
        if self.may_step and not varies(change):
            return dataclasses.replace(self, step=change, may_step=False)
        if not change.free.isdisjoint(old.axes):
            return Carried(self.name, self.start, cell(builder, self.name, self.start))
        divisor = math.gcd(self.divisor, change.divisor)
        is_same = divisor == self.divisor and self.step is None
        return self if is_same else dataclasses.replace(self, step=None, divisor=divisor)
