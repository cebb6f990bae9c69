"""The term of each expression, with the meaning that `ir.ops` gives it."""

from __future__ import annotations

import math
from collections.abc import Callable

from tilebridge.core.cfamily.dialect import Dialect
from tilebridge.core.cfamily.integers import COMPARISONS, Integers, carrier
from tilebridge.core.cfamily.terms import Level, Term, binary, choose, converted, literal
from tilebridge.core.errors import InternalError
from tilebridge.core.ir import Address, Apply, Buffer, Const, DType, Expr, Load, Op, Space, Sum, Var
from tilebridge.core.ir.dtypes import boolean, float32, int32, uint8, uint32, unsigned
from tilebridge.core.ir.walk import nodes


def stored(dtype: DType) -> DType:
    """The type of an element in memory."""
    return uint8 if dtype is boolean else dtype


class Expressions:
    """Serves one function. `array` names a buffer, and `origin` gives the `Address` of a shared one's start."""

    def __init__(self, dialect: Dialect, array: Callable[[Buffer], str], origin: Callable[[Buffer], Term]) -> None:
        self._dialect = dialect
        self._array = array
        self._origin = origin
        self._integers = Integers(dialect)
        self._terms = self._integers.exact

    def term(self, value: Expr, dtype: DType | None = None) -> Term:
        """`value` in its `carrier` type, or wrapped to `dtype` if both are integers."""
        if value not in self._terms:
            for node in nodes([value], lambda node: node not in self._terms):
                self._add(node)
        return self._terms[value] if dtype is None or dtype.is_float else self._integers.get(value, dtype)

    def element(self, buffer: Buffer, offset: Expr) -> Term:
        """An element, to assign or to point at. It has no dtype, so that no temporary takes its place."""
        index = self.term(offset, None if buffer.space is Space.GLOBAL else int32)
        harmless = buffer.space is Space.LOCAL and offset.low >= 0 and offset.high < buffer.size
        return Term(self._array(buffer) + "[{}]", None, (index,), risky=not harmless)

    def _add(self, node: Expr) -> None:
        if isinstance(node, Const):
            term = self._constant(node)
        elif isinstance(node, Var):
            term = Term("", carrier(node), var=node)
        elif isinstance(node, Load):
            term = self.element(node.buffer, node.args[0])
            term.dtype = stored(node.buffer.dtype)
            term = converted(term, carrier(node))
        elif isinstance(node, Address):
            distance = self.term(node.args[0] * node.buffer.dtype.bytes, uint32)
            origin = self._origin(node.buffer)
            term = converted(origin if distance.number == 0 else binary(origin, "+", distance), int32)
        elif isinstance(node, Apply) and (node.dtype.is_float or node.args[-1].dtype.is_float):
            term = converted(self._floating(node), carrier(node))
        elif isinstance(node, Apply | Sum):
            self._integers.add(node)
            return
        else:
            raise InternalError(f"cannot print {node!r}")
        self._terms[node] = term

    def _constant(self, node: Const) -> Term:
        dtype = node.dtype
        if not dtype.is_float:
            return literal(int(node.value), carrier(node))
        pattern = dtype.pattern(node.value)
        if dtype.bits < 32:
            return literal(pattern, dtype)
        if not math.isfinite(node.value):
            return self._dialect.bitcast(literal(pattern, unsigned(dtype.bits)), dtype)
        return Term(str(dtype.numpy.type(node.value)) + "f" * (dtype is float32), dtype, level=Level.UNARY)

    def _floating(self, node: Apply) -> Term:
        """An operation that takes or gives a float."""
        dialect, source = self._dialect, node.args[-1].dtype
        args = [self._terms[arg] for arg in node.args]
        if node.op is Op.SELECT:
            return choose(*args)
        if node.op is Op.CAST:
            return self._cast(node.args[0], node.dtype)
        if node.op is Op.BITCAST:
            operand = self.term(node.args[0], source)
            return converted(operand, node.dtype) if source.bits < 32 else dialect.bitcast(operand, node.dtype)
        if source.bits < 32:
            if (native := dialect.narrow_operation(node.op, args, source)) is not None:
                return native
            args = [dialect.widen(arg, source) for arg in args]
        if node.op in COMPARISONS:
            return binary(args[0], COMPARISONS[node.op], args[1])
        result = dialect.operation(node.op, args, float32 if source.bits < 32 else source)
        return dialect.narrow(result, source) if source.bits < 32 and node.dtype is source else result

    def _cast(self, value: Expr, dtype: DType) -> Term:
        dialect, term = self._dialect, self._terms[value]
        if value.dtype.is_float and value.dtype.bits < 32:
            term = dialect.widen(term, value.dtype)
        if dtype is boolean:
            return binary(term, "!=", literal(0))
        if dtype.is_integer:
            return dialect.saturate(term, dtype)
        if dtype.bits >= 32:
            return converted(term, dtype)
        if value.dtype.is_integer:
            term = dialect.integer_to_float32(term, value.low, value.high)
        return dialect.narrow(converted(term, float32), dtype)
