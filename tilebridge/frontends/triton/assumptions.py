"""Facts that cannot be proved of every launch, but can be checked before one.

A kernel is imported for a sample launch. Where it needs a bound that the static ranges do not give, it asks whether the
bound holds for the sample. Each question and its answer become a guard, and a launch that answers any of them
differently gets a program of its own.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from tilebridge.core.ir import INDEX, Expr, Var, cast, const, maximum, minimum, walk
from tilebridge.core.ir.dtypes import boolean

_OVERFLOW, _LARGEST = 1 << 30, 1 << 32


@dataclass(frozen=True)
class Bound:
    value: Expr
    low: int
    high: int


class _AtLaunch(walk.Substitution):
    """Gives expressions the ranges that they have in one launch."""

    def __init__(self, numbers: Mapping[Var, int], extents: Mapping[Var, Expr]) -> None:
        super().__init__({})
        self.numbers = numbers
        self.extents = extents

    def visit(self, original: Expr, args: tuple[Expr, ...]) -> Expr:
        if not isinstance(original, Var):
            return super().visit(original, args)
        if original in self.extents:
            return Var.below(original.name, self(self.extents[original]))
        return const(self.numbers[original], original.dtype) if original in self.numbers else original

    def holds(self, bound: Bound) -> bool:
        value = self(bound.value)
        return bound.low <= value.low and value.high <= bound.high


class Assumptions:
    def __init__(self, is_general: bool) -> None:
        self.is_general = is_general
        self.relied_on: list[Expr] = []
        """In a general kernel, which has no guards: what is yet to be asserted."""
        self.asserts_overflow = False
        """Where it is off, an index that Triton would wrap is exact. That serves addresses and their masks."""
        self.sample: dict[Var, int] = {}
        """The integers that are known at launch, with their values in the sample."""
        self.extents: dict[Var, Expr] = {}
        """The extent of each block index and loop counter."""
        self.answers: dict[Bound, bool] = {}
        self._in_sample = _AtLaunch(self.sample, self.extents)

    def __getstate__(self) -> dict[str, object]:
        """Without what it has worked out for the sample."""
        return vars(self) | {"_in_sample": _AtLaunch(self.sample, self.extents)}

    def is_known_at_launch(self, value: Expr) -> bool:
        return not value.reads_memory and value.free <= self.sample.keys()

    def within(self, value: Expr, low: int, high: int) -> bool:
        """Whether the program may rely on `low <= value <= high`."""
        if low <= value.low and value.high <= high:
            return True
        if value.reads_memory or not self._inputs(value):
            return False
        bound = Bound(value, low, high)
        holds = self.answers.setdefault(bound, self._in_sample.holds(bound))
        if holds and self.is_general:
            number = cast(value, INDEX)
            most = _LARGEST if self.asserts_overflow else _OVERFLOW
            tests = [number >= low] * (low > -most) + [number <= high] * (high < most)
            self.relied_on += [value] if value.dtype is boolean else tests
        return holds

    def narrowed(self, value: Expr, low: int, high: int) -> Expr | None:
        """An equal expression whose static range lies within these bounds, if they can be relied on."""
        if self.is_general and isinstance(value, Var) and value in self.sample and value.low >= 0:
            return value  # The runtime specialises a size by itself.
        if not self.within(value, low, high):
            return None
        step = value.divisor or 1
        return minimum(maximum(value, -(-low // step) * step), high // step * step)

    def _inputs(self, value: Expr) -> set[Var]:
        bounds = [self._inputs(self.extents[var]) for var in value.free if var in self.extents]
        return {var for var in value.free if var in self.sample}.union(*bounds)

    def inputs(self) -> list[Var]:
        """The integers that the answers depend on."""
        used = {var for bound in self.answers for var in self._inputs(bound.value)}
        return [var for var in self.sample if var in used]

    def hold_for(self, numbers: Mapping[Var, int]) -> bool:
        launch = _AtLaunch(numbers, self.extents)
        return all(launch.holds(bound) == answer for bound, answer in self.answers.items())
