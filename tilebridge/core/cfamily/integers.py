"""Integer and bool operations as terms, free of undefined behaviour and in 32 bits wherever the ranges allow.

Each node has an exact term, whose type is the node's `carrier`. A node that needs 64 bits also has a term for its low
32 bits, which is all that shared offsets, masks and narrowing casts ask for. Arithmetic that may overflow is unsigned;
the rest is signed, which lets the device's compiler fold constants into addresses.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from tilebridge.core.cfamily.dialect import Dialect
from tilebridge.core.cfamily.terms import TYPE_NAMES, Term, binary, choose, converted, literal, prefix
from tilebridge.core.errors import InternalError
from tilebridge.core.ir import Apply, DType, Expr, Op, Sum, ranges, static
from tilebridge.core.ir.dtypes import Kind, boolean, int32, int64, uint32, uint64, unsigned

COMPARISONS = {Op.LT: "<", Op.LE: "<=", Op.EQ: "==", Op.NE: "!="}
_ARITHMETIC = {Op.ADD: "+", Op.SUB: "-", Op.MUL: "*"}
_BITWISE = {Op.AND: "&", Op.OR: "|", Op.XOR: "^"}
_SIGNED = {32: int32, 64: int64}

# Each serves divisors other than 0 and -1, which C leaves undefined for some dividends.
_SIGNED_DIVISIONS = {
    Op.TRUNCDIV: "a / b",
    Op.TRUNCMOD: "a % b",
    Op.FLOORDIV: "a / b - (a % b != 0 && (a ^ b) < 0)",
    Op.FLOORMOD: "a % b + (a % b != 0 && (a ^ b) < 0 ? b : 0)",
}


def _holds(dtype: DType, low: int, high: int) -> bool:
    return dtype.limits[0] <= low and high <= dtype.limits[1]


def _holder(*values: Expr) -> DType:
    """The cheapest type that holds every one of the values."""
    low, high = min(value.low for value in values), max(value.high for value in values)
    return next((dtype for dtype in (int32, uint32) if _holds(dtype, low, high)), values[0].dtype)


def carrier(value: Expr) -> DType:
    """The type in which a value is kept."""
    return _holder(value) if value.dtype.is_integer else value.dtype


def _power_of_two(value: Expr) -> int | None:
    number = static(value)
    return number.bit_length() - 1 if number and number > 0 and number & number - 1 == 0 else None


def _stays_within(dtype: DType, parts: Sequence[tuple[Expr, int]], constant: int = 0) -> bool:
    """Whether no operand, product or partial sum can overflow, whatever their order and whichever are subtracted."""
    reach = sum(abs(factor) * max(-part.low, part.high) for part, factor in parts)
    return reach + abs(constant) <= dtype.limits[1] or (
        all(part.low >= 0 and factor > 0 for part, factor in parts)
        and -reach <= constant <= 0 <= dtype.limits[1] - reach
    )


class Integers:
    """The terms of the nodes seen so far. Operands must be added before their users."""

    def __init__(self, dialect: Dialect) -> None:
        self.dialect = dialect
        self.exact: dict[Expr, Term] = {}
        self._low: dict[Expr, Term] = {}

    def get(self, node: Expr, dtype: DType) -> Term:
        """The node's value, wrapped to `dtype`."""
        term = self.exact[node]
        return converted(self._low.get(node, term) if dtype.bits <= 32 else term, dtype)

    def add(self, node: Apply | Sum) -> None:
        kept = carrier(node)
        term = self._modular(node, max(kept.bits, 32))
        if term is not None and kept.bits == 64:
            self._low[node] = self._modular(node, 32) or term
        if term is None:
            assert isinstance(node, Apply)
            term = self._whole(node)
        if node.dtype.bits < 32 and (node.low, node.high) == node.dtype.limits:
            term = converted(term, node.dtype)
        self.exact[node] = converted(term, kept)

    def _modular(self, node: Apply | Sum, bits: int) -> Term | None:
        """The low `bits` of a node, if the low bits of its operands decide them."""
        if isinstance(node, Sum):
            return self._sum(list(zip(node.args, node.factors, strict=True)), node.constant, bits)
        if node.dtype is boolean:
            return None
        a, b = node.args[0], node.args[-1]
        signed, wrapping = _SIGNED[bits], unsigned(bits)
        plain = carrier(node) if carrier(node).bits == bits else signed
        match node.op:
            case Op.MUL if carrier(node) is uint64 and _holds(uint32, 0, max(a.high, b.high)):
                return converted(self.dialect.wide_product(self.get(a, uint32), self.get(b, uint32)), wrapping)
            case Op.ADD | Op.SUB | Op.MUL | Op.NEG:
                facts = ranges.exact(node)
                safe = facts and _holds(signed, min(facts[0], a.low, b.low), max(facts[1], a.high, b.high))
                work = signed if safe else wrapping
                if node.op is Op.NEG:
                    return prefix("-", self.get(a, work), work)
                return binary(self.get(a, work), _ARITHMETIC[node.op], self.get(b, work))
            case Op.AND | Op.OR | Op.XOR:
                return binary(self.get(a, plain), _BITWISE[node.op], self.get(b, plain))
            case Op.NOT:
                return prefix("~", self.get(a, plain), plain)
            case Op.SELECT:
                return choose(self.exact[a], self.get(node.args[1], plain), self.get(b, plain))
            case Op.CAST | Op.BITCAST:
                return self.get(a, plain)
            case Op.SHL:
                return self._shift(self.get(a, wrapping), "<<", b, bits)
            case Op.FLOORMOD if _power_of_two(b) is not None:
                return binary(self.get(a, plain), "&", b.low - 1)
        return None

    def _sum(self, parts: list[tuple[Expr, int]], constant: int, bits: int) -> Term:
        work = _SIGNED[bits] if _stays_within(_SIGNED[bits], parts, constant) else unsigned(bits)
        small: list[tuple[Expr, int]] = []
        for part in sorted(parts, key=lambda part: abs(part[1]) * part[0].high) if bits == 64 else ():
            if _stays_within(int32, [*small, part]):
                small.append(part)
        grouped = {part for part, _ in small}
        addends = [(self.get(part, work), factor) for part, factor in parts if part not in grouped]
        if small:
            addends.append((converted(self._sum(small, 0, 32), work), 1))
        products = [
            (term if abs(factor) == 1 else binary(term, "*", abs(factor)), factor < 0) for term, factor in addends
        ]
        if constant:
            products.append((literal(abs(constant), work), constant < 0))
        (first, negated), *rest = sorted(products, key=lambda product: product[1])
        start = prefix("-", first, work) if negated else first
        return functools.reduce(lambda total, next_: binary(total, "-" if next_[1] else "+", next_[0]), rest, start)

    def _shift(self, value: Term, operator: str, count: Expr, bits: int, keeps_sign: bool = False) -> Term:
        amount = self.get(count, int32)
        if count.low >= 0 and count.high < bits:
            return binary(value, operator, amount)
        assert value.dtype
        within = binary(self.get(count, unsigned(max(carrier(count).bits, 32))), "<", bits)
        if keeps_sign:
            return binary(value, operator, choose(within, amount, literal(bits - 1)))
        return choose(within, binary(value, operator, binary(amount, "&", bits - 1)), literal(0, value.dtype))

    def _whole(self, node: Apply) -> Term:
        """A node that needs the whole of its operands."""
        a, b = node.args[0], node.args[-1]
        if node.dtype is boolean and (logic := self._logic(node)) is not None:
            return logic
        if node.op in (Op.POPCOUNT, Op.CLZ):
            padding = max(32 - a.dtype.bits, 0)
            word = converted(self.get(a, unsigned(a.dtype.bits)), unsigned(a.dtype.bits + padding))
            count = self.dialect.count_bits(node.op, word)
            return binary(count, "-", padding) if node.op is Op.CLZ and padding else count
        if node.op is Op.SHR:
            work = carrier(a)
            return self._shift(self.get(a, work), ">>", b, work.bits, keeps_sign=a.low < 0)
        if node.op in _SIGNED_DIVISIONS:
            return self._divide(node)
        work = _holder(a, b)
        x, y = self.get(a, work), self.get(b, work)
        match node.op:
            case Op.LT | Op.LE | Op.EQ | Op.NE:
                return binary(x, COMPARISONS[node.op], y)
            case Op.MIN | Op.MAX:
                body = "return a < b ? a : b;" if node.op is Op.MIN else "return a < b ? b : a;"
                return self.dialect.function(node.op.name.lower(), (x, y), work, body)
            case Op.ABS if a.low < 0:
                wrapping = unsigned(work.bits)
                body = f"return a < 0 ? -({TYPE_NAMES[wrapping]})a : ({TYPE_NAMES[wrapping]})a;"
                return self.dialect.function("abs", (x,), wrapping, body)
            case Op.ABS | Op.FLOOR | Op.CEIL | Op.TRUNC | Op.ROUND:
                return x
            case Op.ISNAN | Op.ISINF:
                return literal(False, boolean)
        raise InternalError(f"{node.op.name} has no meaning for {a.dtype}")

    def _logic(self, node: Apply) -> Term | None:
        args = [self.exact[arg] for arg in node.args]
        match node.op:
            case Op.AND | Op.MUL:
                return binary(args[0], "&&", args[1])
            case Op.OR | Op.ADD:
                return binary(args[0], "||", args[1])
            case Op.XOR | Op.SUB:
                return binary(args[0], "!=", args[1])
            case Op.NOT:
                return prefix("!", args[0], boolean)
            case Op.SELECT:
                return choose(*args)
            case Op.CAST | Op.BITCAST:
                return binary(args[0], "!=", 0)
        return None

    def _divide(self, node: Apply) -> Term:
        a, b = node.args
        quotient = node.op in (Op.FLOORDIV, Op.TRUNCDIV)
        places = _power_of_two(b)
        if places is not None and (node.op is Op.FLOORDIV or a.low >= 0):
            work = _holder(a, b)
            return binary(self.get(a, work), ">>", places) if quotient else binary(self.get(a, work), "&", b.low - 1)
        if min(a.low, b.low) >= 0:
            work = unsigned(_holder(a, b).bits)
            divisor = self.get(b, work)
            if b.low == 0:
                divisor = choose(binary(divisor, "==", 0), literal(1, work), divisor)
            return binary(self.get(a, work), "/" if quotient else "%", divisor)
        work = _holder(a, b, node) if b.low < 0 else _holder(a, b)
        assert work.kind is Kind.SIGNED
        name, wrapping = TYPE_NAMES[work], TYPE_NAMES[unsigned(work.bits)]
        special = f"b ? ({name})-({wrapping})a : a" if quotient else "0"
        body = f"if (b == 0 || b == -1) return {special};\nreturn {_SIGNED_DIVISIONS[node.op]};"
        return self.dialect.function(node.op.name.lower(), (self.get(a, work), self.get(b, work)), work, body)
