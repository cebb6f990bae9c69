"""Range and divisibility of an integer node, from those of its operands. Results are sound under wrapping."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import TypeAlias

from tilebridge.core.ir.expr import Address, Apply, Expr, Sum
from tilebridge.core.ir.ops import Op

Facts: TypeAlias = tuple[int, int, int]
"""Least value, greatest value, divisor."""

_LARGEST_SHARED_ADDRESS = (1 << 24) - 1


def of_terms(terms: Iterable[tuple[Expr, int]], constant: int = 0) -> Facts:
    """The facts of a sum in exact arithmetic."""
    low = high = constant
    divisor = abs(constant)
    for term, factor in terms:
        low += factor * (term.low if factor > 0 else term.high)
        high += factor * (term.high if factor > 0 else term.low)
        divisor = math.gcd(divisor, factor * term.divisor)
    return low, high, divisor


def exact(node: Expr) -> Facts | None:
    """The facts of a node as if it could not wrap, or None where nothing is known."""
    if isinstance(node, Sum):
        return of_terms(zip(node.args, node.factors, strict=True), node.constant)
    if isinstance(node, Address):
        return 0, _LARGEST_SHARED_ADDRESS, 1
    if not isinstance(node, Apply) or node.args[-1].dtype.is_float:
        return None
    a, b = node.args[0], node.args[-1]
    match node.op:
        case Op.ADD | Op.SUB:
            return of_terms([(a, 1), (b, 1 if node.op is Op.ADD else -1)])
        case Op.NEG:
            return -a.high, -a.low, a.divisor
        case Op.MUL:
            corners = [x * y for x in (a.low, a.high) for y in (b.low, b.high)]
            return min(corners), max(corners), a.divisor * b.divisor
        case Op.MIN | Op.MAX:
            pick = min if node.op is Op.MIN else max
            return pick(a.low, b.low), pick(a.high, b.high), math.gcd(a.divisor, b.divisor)
        case Op.SELECT:
            a = node.args[1]
            return min(a.low, b.low), max(a.high, b.high), math.gcd(a.divisor, b.divisor)
        case Op.CAST if node.dtype.is_integer:
            return a.low, a.high, a.divisor
        case Op.FLOORDIV | Op.TRUNCDIV | Op.FLOORMOD | Op.TRUNCMOD:
            return _of_division(node.op, a, b)
        case Op.AND | Op.OR | Op.XOR | Op.SHL | Op.SHR if node.dtype.is_integer:
            return _of_bits(node.op, a, b)
        case Op.POPCOUNT | Op.CLZ:
            return 0, a.dtype.bits, 1
    return None


def _of_division(op: Op, a: Expr, b: Expr) -> Facts | None:
    # Division by zero is unspecified, so a divisor that may be zero counts as at least one.
    if b.low < 0 or b.high < 1 or (a.low < 0 and op in (Op.TRUNCDIV, Op.TRUNCMOD)):
        return None
    if op in (Op.FLOORMOD, Op.TRUNCMOD):
        divisor = math.gcd(a.divisor, b.divisor)
        return 0, min(b.high - divisor, a.high) if a.low >= 0 else b.high - divisor, divisor
    corners = [x // y for x in (a.low, a.high) for y in (max(b.low, 1), b.high)]
    even = b.low == b.high and a.divisor % b.low == 0
    return min(corners), max(corners), a.divisor // b.low if even else 1


def _of_bits(op: Op, a: Expr, b: Expr) -> Facts | None:
    zeros_a, zeros_b = a.divisor & -a.divisor, b.divisor & -b.divisor
    if op is Op.AND and max(a.low, b.low) >= 0:
        return 0, min(x.high for x in (a, b) if x.low >= 0), max(zeros_a, zeros_b)
    if op in (Op.OR, Op.XOR) and min(a.low, b.low) >= 0:
        return 0, (1 << max(a.high, b.high).bit_length()) - 1, math.gcd(zeros_a, zeros_b)
    if op in (Op.SHL, Op.SHR) and b.low >= 0 and b.high < a.dtype.bits:
        corners = [x << y if op is Op.SHL else x >> y for x in (a.low, a.high) for y in (b.low, b.high)]
        return min(corners), max(corners), a.divisor << b.low if op is Op.SHL else 1
    return None


def may_wrap(node: Expr) -> bool:
    facts = exact(node)
    least, greatest = node.dtype.limits
    return facts is not None and (facts[0] < least or facts[1] > greatest)


def infer(node: Expr) -> Facts:
    least, greatest = node.dtype.limits
    low, high, divisor = exact(node) or (least, greatest, 1)
    if low < least or high > greatest:
        return least, greatest, math.gcd(divisor, 1 << node.dtype.bits)
    return low, high, divisor
