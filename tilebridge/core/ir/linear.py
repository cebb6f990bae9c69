"""The algebra of INDEX expressions: sums in canonical form, and division and comparison of sums.

A digit of a mixed-radix number always comes out as `x // a % b`, and neighbouring digits merge again, so that
layouts can be compared by the identity of their expressions. A rule that needs exact arithmetic applies only where
the range shows that nothing wraps.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable
from typing import TypeAlias

from tilebridge.core.ir import arith, ranges
from tilebridge.core.ir.dtypes import INDEX, boolean
from tilebridge.core.ir.expr import Const, Expr, Sum, intern, lookup
from tilebridge.core.ir.ops import Op

Terms: TypeAlias = dict[Expr, int]
_order = operator.attrgetter("order")


def terms_of(value: Expr) -> tuple[Terms, int]:
    """The factor of each term, and the constant."""
    if isinstance(value, Sum):
        return dict(zip(value.args, value.factors, strict=True)), value.constant
    return ({}, value.low) if isinstance(value, Const) else ({value: 1}, 0)


def combine(parts: Iterable[tuple[Expr, int]], constant: int = 0) -> Expr:
    """`constant + sum(factor * part)`."""
    terms: Terms = {}
    for part, factor in parts:
        if isinstance(part, Sum):
            constant += factor * part.constant
            for term, inner in zip(part.args, part.factors, strict=True):
                terms[term] = terms.get(term, 0) + factor * inner
        elif part.low == part.high:
            constant += factor * part.low
        else:
            terms[part] = terms.get(part, 0) + factor
    terms = {term: wrapped for term, factor in terms.items() if (wrapped := INDEX.wrap(factor))}
    constant = INDEX.wrap(constant)
    if not terms:
        return arith.const(constant)
    if len(terms) > 1 and (merged := _merge_digits(terms)) is not None:
        return combine(merged, constant)
    args = tuple(sorted(terms, key=_order))
    factors = tuple([terms[term] for term in args])
    if factors == (1,) and not constant:
        return args[0]
    key = (args, factors, constant)
    if (known := lookup(key)) is not None:
        return known
    node = Sum()
    node.factors, node.constant = factors, constant
    return intern(key, node, INDEX, args, hash((factors, constant)))


def as_digit(value: Expr) -> tuple[Expr, int, int | None]:
    """Reads `value` as `source // weight % extent`. The extent is None for a leading digit."""
    extent = None
    if arith.is_op(value, Op.FLOORMOD) and value.args[1].low == value.args[1].high > 0:
        value, extent = value.args[0], value.args[1].low
    if arith.is_op(value, Op.FLOORDIV) and value.args[1].low == value.args[1].high > 0:
        return value.args[0], value.args[1].low, extent
    return value, 1, extent


def _merge_digits(terms: Terms) -> list[tuple[Expr, int]] | None:
    """Joins one pair of neighbouring digits of the same number, if there is one."""
    digits = {term: as_digit(term) for term in terms if term.args}
    for lower, (source, weight, extent) in digits.items():
        if extent is None:
            continue
        for upper, (other, upper_weight, upper_extent) in digits.items():
            if other is source and upper_weight == weight * extent and terms[upper] == terms[lower] * extent > 0:
                whole = source // weight if upper_extent is None else source // weight % (extent * upper_extent)
                rest = [(term, factor) for term, factor in terms.items() if term is not lower and term is not upper]
                return [*rest, (whole, terms[lower])]
    return None


def _split(terms: Terms, constant: int, radix: int) -> tuple[Terms, Terms, int] | None:
    """Writes a sum as `multiples + carry + rest`, where `radix` divides the first two and `0 <= rest < radix`.

    Returns the terms of the multiples, those of the rest, and the carry.
    """
    rest = {term: factor for term, factor in terms.items() if factor * term.divisor % radix}
    low, high, _ = ranges.of_terms(rest.items(), constant)
    if low // radix != high // radix:
        return None
    return {term: factor for term, factor in terms.items() if term not in rest}, rest, low // radix * radix


def _radices(terms: Terms, multiple: int) -> list[int]:
    """The divisors of `multiple` at which the sum might split, greatest first."""
    found = {math.gcd(factor * term.divisor, multiple) for term, factor in terms.items()}
    found |= {math.gcd(a, b) for a in found for b in found}
    return sorted(found - {1}, reverse=True)


def _divide_exactly(terms: Terms, constant: int, by: int) -> Expr:
    parts = []
    for term, factor in terms.items():
        shared = math.gcd(factor, by)
        parts.append((term if shared == by else _divide_term(term, by // shared), factor // shared))
    return combine(parts, constant // by)


def _divide_term(value: Expr, by: int) -> Expr:
    source, weight, extent = as_digit(value)
    if extent is None and 1 < weight < (1 << 62) // by:
        return source // (weight * by)
    if extent is not None and extent % by == 0:
        return source // (weight * by) % (extent // by)
    return arith.node(Op.FLOORDIV, (value, arith.const(by)), INDEX)


def _divide(value: Expr, by: int) -> Expr:
    terms, constant = terms_of(value)
    whole = {term: factor // by for term, factor in terms.items() if factor % by == 0}
    if whole or not 0 <= constant < by:
        rest = combine(((term, factor) for term, factor in terms.items() if term not in whole), constant % by)
        if not ranges.may_wrap(rest):
            return combine([*whole.items(), (rest // by, 1)], constant // by)
    for radix in _radices(terms, by) if isinstance(value, Sum) else ():
        if (split := _split(terms, constant, radix)) is not None:
            return _divide_exactly(split[0], split[2], radix) // (by // radix)
    return _divide_term(value, by)


def _modulo(value: Expr, by: int) -> Expr:
    terms, constant = terms_of(value)
    kept = {term: factor for term, factor in terms.items() if factor * term.divisor % by}
    if len(kept) < len(terms) or not 0 <= constant < by:
        rest = combine(kept.items(), constant % by)
        if not ranges.may_wrap(rest) and (len(kept) < len(terms) or rest.low >= 0):
            return rest % by
    if value.low // by == value.high // by:
        return value - value.low // by * by
    for radix in _radices(terms, by) if isinstance(value, Sum) else ():
        if radix < by and (split := _split(terms, constant, radix)) is not None:
            multiples, small, carry = split
            upper = _divide_exactly(multiples, carry, radix) % (by // radix)
            return combine([(upper, radix), *small.items()], constant - carry)
    source, weight, extent = as_digit(value)
    if extent is not None and extent % by == 0:
        return source // weight % by
    return arith.node(Op.FLOORMOD, (value, arith.const(by)), INDEX)


def _sides(terms: Terms, constant: int) -> tuple[Expr, Expr]:
    """Two sums with positive factors whose difference is the given one."""
    left = combine((term, factor) for term, factor in terms.items() if factor > 0)
    return left, combine(((term, -factor) for term, factor in terms.items() if factor < 0), -constant)


def _misses_a_radix(terms: Terms, constant: int) -> bool:
    """Whether the sum provably leaves a remainder by some number, and so is never 0."""
    for radix in _radices(terms, 0):
        split = _split(terms, constant, radix)
        if split is not None and ranges.of_terms(split[1].items(), constant - split[2])[0] > 0:
            return True
    return False


def _compare(op: Op, a: Expr, b: Expr) -> Expr | None:
    """Sorts the terms to the two sides. An ordering drops the terms too small to matter, such as a vector's lane."""
    gap = a - b - int(op is Op.LE)
    if max(-a.low, a.high, -b.low, b.high) >= 1 << 61:
        # Equality survives wrapping, so it is enough that the difference is known.
        differ = op in (Op.EQ, Op.NE) and (gap.low > 0 or gap.high < 0)
        small = op in (Op.EQ, Op.NE) and max(-gap.low, gap.high) < 1 << 61
        return arith.const(op is Op.NE, boolean) if differ or (small and _misses_a_radix(*terms_of(gap))) else None
    terms, constant = terms_of(gap)
    if op in (Op.EQ, Op.NE):
        if not terms or gap.low > 0 or gap.high < 0 or _misses_a_radix(terms, constant):
            return arith.const((not terms and not constant) == (op is Op.EQ), boolean)
    elif gap.high < 0 or gap.low >= 0:
        return arith.const(gap.high < 0, boolean)
    else:
        op = Op.LT
        for radix in _radices(terms, 0):
            if (split := _split(terms, constant, radix)) is not None:
                terms, _, constant = split
                break
    sides = _sides(terms, constant)
    return None if any(map(ranges.may_wrap, sides)) else arith.node(op, sides, boolean)


def _by_constant(op: Op, a: Expr, value: int) -> Expr | None:
    if op is Op.SHL and 0 <= value < 63:
        return a * (1 << value)
    if op is Op.SHR and 0 <= value < 63:
        return a // (1 << value)
    if op is Op.AND and 0 <= value < 1 << 62 and value & value + 1 == 0:
        return a % (value + 1)
    if op in (Op.FLOORDIV, Op.FLOORMOD) and value == 1:
        return a if op is Op.FLOORDIV else arith.ZERO
    if op in (Op.FLOORDIV, Op.FLOORMOD) and value > 0 and isinstance(a, Const):
        return arith.const(a.low // value if op is Op.FLOORDIV else a.low % value)
    if op in (Op.FLOORDIV, Op.FLOORMOD) and value > 0 and not ranges.may_wrap(a):
        return _divide(a, value) if op is Op.FLOORDIV else _modulo(a, value)
    return None


def simplify(op: Op, args: tuple[Expr, ...]) -> Expr | None:
    """The canonical form of an operation on INDEX operands, or None to leave it as written."""
    a, b = args[0], args[-1]
    match op:
        case Op.ADD | Op.SUB:
            return combine([(a, 1), (b, 1 if op is Op.ADD else -1)])
        case Op.NEG:
            return combine([(a, -1)])
        case Op.MUL if a.low == a.high:
            return combine([(b, a.low)])
        case Op.MUL if b.low == b.high:
            return combine([(a, b.low)])
        case Op.LT | Op.LE | Op.EQ | Op.NE:
            return _compare(op, a, b)
        case Op.MIN | Op.MAX:
            if (a <= b) is arith.TRUE:
                return a if op is Op.MIN else b
            return (b if op is Op.MIN else a) if (b <= a) is arith.TRUE else None
        case Op.TRUNCDIV | Op.TRUNCMOD if a.low >= 0 and b.low >= 0:
            return a // b if op is Op.TRUNCDIV else a % b
    return _by_constant(op, a, b.low) if len(args) == 2 and b.low == b.high else None


def coefficient(value: Expr, var: Expr) -> int | None:
    """`c`, if `value` is `c * var` plus something that does not depend on `var`."""
    terms, _ = terms_of(value)
    return None if any(term is not var and var in term.free for term in terms) else terms.get(var, 0)
