"""Expressions as Python, spelt so that the tile frontend builds the same nodes again.

Operands always agree in dtype, so promotion never applies. A bare literal stands only where it gets the right dtype.

>>> from tilebridge.core.ir import Var, cast, dtypes
>>> i = Var("i", low=0, high=99)
>>> print_expression(cast((i + 1) // 4 - i, dtypes.float16) * 0.5)
'T.float16((i + 1) // 4 - i) * T.float16(0.5)'
"""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from tilebridge.core.ir import INDEX, Address, Apply, Buffer, Const, Expr, Load, Op, Sum, Var, const, walk
from tilebridge.core.ir.dtypes import boolean, float32, int32

COMPARISON, OR, XOR, AND, SHIFT, SUM, PRODUCT, UNARY, ATOM = range(9)

LONGEST_OPERAND = 100
"""A longer operand gets a name, which bounds both the repetition and the depth of a line."""

_INFIX = {
    Op.LT: ("<", COMPARISON),
    Op.LE: ("<=", COMPARISON),
    Op.EQ: ("==", COMPARISON),
    Op.NE: ("!=", COMPARISON),
    Op.OR: ("|", OR),
    Op.XOR: ("^", XOR),
    Op.AND: ("&", AND),
    Op.SHL: ("<<", SHIFT),
    Op.SHR: (">>", SHIFT),
    Op.ADD: ("+", SUM),
    Op.SUB: ("-", SUM),
    Op.MUL: ("*", PRODUCT),
    Op.DIV: ("/", PRODUCT),
    Op.FLOORDIV: ("//", PRODUCT),
    Op.FLOORMOD: ("%", PRODUCT),
}
_LOGIC = frozenset({Op.AND, Op.OR, Op.XOR, Op.NOT, Op.EQ, Op.NE, Op.SELECT, Op.CAST, Op.BITCAST})


class Text(NamedTuple):
    source: str
    level: int = ATOM

    def within(self, level: int) -> str:
        return self.source if self.level >= level else f"({self.source})"


def literal(node: Const) -> Text:
    """A constant for a place that converts it to its dtype."""
    value = node.value
    if isinstance(value, float) and not math.isfinite(value):
        if math.isinf(value):
            return Text(f"T.infinity(T.{node.dtype})") if value > 0 else Text(f"-T.infinity(T.{node.dtype})", UNARY)
        bits = struct.unpack("Q", struct.pack("d", value))[0]
        return Text(f"T.nan(T.{node.dtype}, bits={bits:#x})")
    if node.dtype is float32 and const(shortest := float(str(np.float32(value))), float32) is node:
        value = shortest
    return Text(repr(value), UNARY if repr(value).startswith("-") else ATOM)


def _constant(node: Const) -> Text:
    text = literal(node)
    is_bare = node.dtype in (INDEX, float32, boolean) or not math.isfinite(node.value)
    return text if is_bare else Text(f"T.{node.dtype}({text.source})")


def _sum(node: Sum, args: list[Text]) -> Text:
    terms = [
        (factor < 0, arg.within(PRODUCT) + (f" * {abs(factor)}" if abs(factor) != 1 else ""))
        for arg, factor in zip(args, node.factors, strict=True)
    ]
    terms += [(node.constant < 0, str(abs(node.constant)))] if node.constant else []
    if min(*node.factors, node.constant) == INDEX.limits[0]:  # Its magnitude is no int64.
        products = [f"{arg.within(PRODUCT)} * {factor}" for arg, factor in zip(args, node.factors, strict=True)]
        return Text(" + ".join([*products, str(node.constant)]), SUM)
    terms.sort(key=lambda term: term[0])
    source = "".join(f" {'-' if negative else '+'} {term}" for negative, term in terms)
    if terms[0][0]:
        return Text(f"0{source}", SUM)
    return Text(source[3:], SUM if len(terms) > 1 else PRODUCT)


def _apply(node: Apply, args: list[Text]) -> Text:
    op, source = node.op, node.args[-1].dtype
    operands = node.args[op is Op.SELECT :]
    if source is int32 and not all(isinstance(arg, Const) for arg in operands):
        args = [literal(arg) if isinstance(arg, Const) else text for arg, text in zip(node.args, args, strict=True)]
    listed = ", ".join(arg.source for arg in args)
    if source is INDEX and op in (Op.BITCAST, Op.POPCOUNT, Op.CLZ):
        listed = f"T.int64({listed})"  # The bits of a bare index are its low 32.
    if (
        op is Op.POW
        or (source is boolean and op not in _LOGIC)
        or (source.is_float and op in (Op.FLOORDIV, Op.FLOORMOD))
    ):
        return Text(f"T.operation({op.name.lower()!r}, {listed})")
    if op in _INFIX:
        symbol, level = _INFIX[op]
        return Text(f"{args[0].within(max(level, OR))} {symbol} {args[1].within(level + 1)}", level)
    if op in (Op.NEG, Op.NOT):
        return Text(("-" if op is Op.NEG else "~") + args[0].within(UNARY), UNARY)
    if op is Op.BITCAST:
        return Text(f"T.reinterpret({listed}, T.{node.dtype})")
    name = node.dtype.name if op is Op.CAST else "if_then_else" if op is Op.SELECT else op.name.lower()
    return Text(f"T.{name}({listed})")


def spell(node: Expr, known: Mapping[Expr, Text], name: Callable[[Var | Buffer], str]) -> Text:
    """One node, given the text of its operands."""
    args = [known[arg] for arg in node.args]
    if isinstance(node, Const):
        return _constant(node)
    if isinstance(node, Var):
        return Text(name(node))
    if isinstance(node, Load | Address):
        access = f"{name(node.buffer)}[{', '.join(arg.source for arg in args) or '()'}]"
        return Text(access if isinstance(node, Load) else f"address({access})")
    if isinstance(node, Sum):
        return _sum(node, args)
    assert isinstance(node, Apply)
    return _apply(node, args)


def print_expression(value: Expr) -> str:
    """For messages. Long operands are left out."""
    known: dict[Expr, Text] = {}
    for node in walk.nodes([value]):
        text = spell(node, known, lambda item: item.name)
        known[node] = text if node is value or len(text.source) <= LONGEST_OPERAND else Text("...")
    return known[value].source
