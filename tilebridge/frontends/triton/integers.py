"""Triton's wrapping 32-bit arithmetic, restated in the exact algebra of indices wherever that means the same."""

from __future__ import annotations

import math

from tilebridge.core.ir import INDEX, Apply, Expr, Op, Var, apply, cast, is_op, maximum, select, static, walk
from tilebridge.core.ir.dtypes import int32
from tilebridge.core.ir.linear import combine, terms_of
from tilebridge.frontends.triton.assumptions import Assumptions

LEAST, GREATEST = int32.limits
_RING = (Op.ADD, Op.SUB, Op.MUL, Op.NEG)
_LARGEST_RADIX = 1 << 20
_VECTOR = 16


def is_index(*values: Expr) -> bool:
    """Whether 32- or 64-bit operands derive from positions and sizes, and not from tensors of data."""
    is_wide = values[0].dtype in (int32, INDEX)
    has_index = any(var.dtype is INDEX for value in values for var in value.free)
    return is_wide and has_index and not any(value.reads_memory for value in values)


class Integers:
    def __init__(self, assumptions: Assumptions) -> None:
        self.assumptions = assumptions
        self.axes: set[Var] = set()
        self._lifted: dict[Expr, Expr] = {}

    def lifted(self, value: Expr) -> Expr:
        """An index that equals an int32 modulo 2**32, or any other integer exactly."""
        known = self._lifted
        for node in walk.nodes([value], lambda node: node.dtype is int32 and node not in known):
            known[node] = self._lift(node)
        return known[value] if value.dtype is int32 else cast(value, INDEX)

    def _lift(self, node: Expr) -> Expr:
        known = self._lifted
        if isinstance(node, Apply) and node.op in _RING:
            return apply(node.op, *(known[arg] for arg in node.args))
        if is_op(node, Op.SHL) and static(node.args[1]) in range(31):
            return known[node.args[0]] * (1 << node.args[1].low)
        if is_op(node, Op.SELECT) and not node.reads_memory:
            return select(node.args[0], known[node.args[1]], known[node.args[2]])
        return node.args[0] if is_op(node, Op.CAST) and node.args[0].dtype is INDEX else cast(node, INDEX)

    def exact(self, value: Expr) -> Expr:
        """A signed integer as an index."""
        wide = self.lifted(value)
        if value.dtype is not int32 or self.assumptions.within(wide, LEAST, GREATEST):
            return wide
        # The low digits cannot wrap, and staying outside they still show that neighbours are consecutive.
        high, low = self._split(wide, _LARGEST_RADIX)
        return cast(cast(high, int32), INDEX) + low

    def _split(self, value: Expr, radix: int) -> tuple[Expr, Expr]:
        """`value` as a multiple of some divisor of `radix`, and a part of the tile's position that is less."""
        position = self._position(value)
        radix = math.gcd(radix, (value - position).divisor)
        return value - position + position // radix * radix, position % radix

    def _position(self, value: Expr) -> Expr:
        terms = terms_of(value)[0].items()
        return combine((term, factor) for term, factor in terms if term.free <= self.axes and not term.reads_memory)

    def divided(self, op: Op, a: Expr, b: Expr, wants_boxes: bool) -> Expr:
        """A truncating quotient or remainder."""
        within, dtype = self.assumptions.within, a.dtype
        x, y = self.exact(a), self.exact(b)
        if not (within(x, 0, GREATEST) and within(y, 0, GREATEST)):
            return cast(apply(op, x, y), dtype) if min(x.low, y.low) >= 0 else apply(op, a, b)
        low: Expr | int = 0
        if static(y) is None and y.free.isdisjoint(self.axes):
            x, low = self._split(x, self._run(self._position(x).high + 1, y, wants_boxes))
        if static(y) is None or x.free.isdisjoint(self.axes):
            x, y = self._in_32_bits(x), self._in_32_bits(y)
        return cast(x // y if op is Op.TRUNCDIV else x % y + low, dtype)

    def _run(self, span: int, divisor: Expr, wants_boxes: bool) -> int:
        """How many neighbours surely share a quotient: those of a whole tile, those of a vector, or what is proved."""
        assumptions = self.assumptions
        hopes = [span] * wants_boxes + [math.gcd(span, _VECTOR)] * (not assumptions.is_general)
        for hope in hopes if assumptions.is_known_at_launch(divisor) else ():
            if assumptions.within(divisor % hope, 0, 0):
                return math.lcm(hope, divisor.divisor)
        return divisor.divisor

    def _in_32_bits(self, value: Expr) -> Expr:
        narrowed = maximum(value, 0) if self.assumptions.is_general else self.assumptions.narrowed(value, 0, GREATEST)
        return value if narrowed is None else narrowed
