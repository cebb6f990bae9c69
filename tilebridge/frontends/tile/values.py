"""Device scalars as user code sees them, and the rules of promotion.

Block and thread ids, loop variables and dynamic sizes are *indices*. An index promotes like int32 but is held exactly,
in 64 bits, and stays an index beside a Python integer or a value that int32 could hold: offsets never wrap.
"""

from __future__ import annotations

import numbers
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from tilebridge.core import ir
from tilebridge.core.ir import INDEX, DType, Op
from tilebridge.core.ir.dtypes import Kind, boolean, float32, float64, int32, int64, uint64
from tilebridge.frontends.tile import dtypes
from tilebridge.frontends.tile.builder import current
from tilebridge.frontends.tile.positions import invalid

Number: TypeAlias = bool | int | float

_MAY_WRAP = frozenset({Op.ADD, Op.SUB, Op.MUL, Op.SHL})
_BIT_OPS = frozenset({Op.AND, Op.OR, Op.XOR, Op.SHL, Op.SHR})
_KEEP_BOOL = frozenset({Op.AND, Op.OR, Op.XOR, Op.EQ, Op.NE})


def _operator(op: Op, swapped: bool = False) -> Callable[[Value, object], Value]:
    def method(self: Value, other: object) -> Value:
        return binary(op, other, self) if swapped else binary(op, self, other)

    return method


class Value:
    """An immutable scalar on the device."""

    __slots__ = ("_expr", "_moment", "is_index")
    __array_ufunc__ = None

    def __init__(self, expr: ir.Expr, is_index: bool = False) -> None:
        self._expr = expr
        self.is_index = is_index and expr.dtype is INDEX
        self._moment = current().moment if expr.reads_memory else None

    @property
    def expr(self) -> ir.Expr:
        """The expression that has this value at the current point of the trace."""
        if self._moment is not None and self._moment[2] != current().clock:
            return self.pinned()
        return self._expr

    def pinned(self, name: str = "value") -> ir.Expr:
        """The same, in a form that reads no memory."""
        if self._moment is not None:
            self._expr, self._moment = current().pin(self._expr, self._moment, name), None
        return self._expr

    @property
    def stored(self) -> DType:
        return self._expr.dtype

    @property
    def dtype(self) -> dtypes.dtype:
        return dtypes.dtype("int32" if self.is_index else self.stored.name)

    @property
    def constant(self) -> Number | None:
        return self._expr.value if isinstance(self._expr, ir.Const) else None

    def astype(self, dtype: object) -> Value:
        return dtypes.dtype(dtype)(self)

    __add__, __radd__ = _operator(Op.ADD), _operator(Op.ADD, swapped=True)
    __sub__, __rsub__ = _operator(Op.SUB), _operator(Op.SUB, swapped=True)
    __mul__, __rmul__ = _operator(Op.MUL), _operator(Op.MUL, swapped=True)
    __truediv__, __rtruediv__ = _operator(Op.DIV), _operator(Op.DIV, swapped=True)
    __floordiv__, __rfloordiv__ = _operator(Op.FLOORDIV), _operator(Op.FLOORDIV, swapped=True)
    __mod__, __rmod__ = _operator(Op.FLOORMOD), _operator(Op.FLOORMOD, swapped=True)
    __and__, __rand__ = _operator(Op.AND), _operator(Op.AND, swapped=True)
    __or__, __ror__ = _operator(Op.OR), _operator(Op.OR, swapped=True)
    __xor__, __rxor__ = _operator(Op.XOR), _operator(Op.XOR, swapped=True)
    __lshift__, __rlshift__ = _operator(Op.SHL), _operator(Op.SHL, swapped=True)
    __rshift__, __rrshift__ = _operator(Op.SHR), _operator(Op.SHR, swapped=True)
    __lt__, __gt__ = _operator(Op.LT), _operator(Op.LT, swapped=True)
    __le__, __ge__ = _operator(Op.LE), _operator(Op.LE, swapped=True)
    __hash__ = object.__hash__

    def __eq__(self, other: object) -> Value:  # type: ignore[override]
        return binary(Op.EQ, self, other) if is_scalar(other) else NotImplemented

    def __ne__(self, other: object) -> Value:  # type: ignore[override]
        return binary(Op.NE, self, other) if is_scalar(other) else NotImplemented

    def __pow__(self, other: object) -> Value:
        return power(self, other)

    def __rpow__(self, other: object) -> Value:
        return power(other, self)

    def __pos__(self) -> Value:
        return Value(self.expr, self.is_index)

    def __neg__(self) -> Value:
        return Value(-_counted(self.expr), self.is_index)

    def __abs__(self) -> Value:
        value = _counted(self.expr)
        return Value(value if value.dtype.is_integer and value.low >= 0 else ir.apply(Op.ABS, value), self.is_index)

    def __invert__(self) -> Value:
        if self.stored.is_float:
            raise invalid(f"`~` needs an integer or a bool, not {self.dtype}", "Use `not`, or T.reinterpret the bits.")
        return Value(~self.expr, self.is_index)

    def _known(self, purpose: str, hint: str) -> Number:
        if (constant := self.constant) is None:
            raise invalid(f"Python needs {purpose} now, but `{self!r}` is known only on the device", hint)
        return constant

    def __bool__(self) -> bool:
        hint = "Put @T.macro on the helper that branches on it, or use T.if_then_else, `&` and `|`."
        return bool(self._known("a truth value", hint))

    def __index__(self) -> int:
        hint = "To index a Python list, unroll the loop: `for i in list(range(n))`. To convert, use T.cast."
        return int(self._known("an integer", hint))

    def __float__(self) -> float:
        return float(self._known("a float", "Use T.cast, and the math functions of T in place of Python's."))

    def __repr__(self) -> str:
        return brief(self._expr)


class Coded(Value):
    """A value of a dtype that has a `Code`. It computes as the wider dtype."""

    __slots__ = ("_dtype", "pattern")

    def __init__(self, pattern: ir.Expr, dtype: dtypes.dtype) -> None:
        assert dtype.code
        super().__init__(dtype.code.decode(pattern))
        self.pattern, self._dtype = Value(pattern), dtype

    @property
    def dtype(self) -> dtypes.dtype:
        return self._dtype


class Narrow(Value):
    """A result of fewer than 32 bits that may have wrapped. As in C, a cast that widens it sees what it was before."""

    __slots__ = ("wide",)

    def __init__(self, expr: ir.Expr, wide: Value) -> None:
        super().__init__(expr)
        self.wide = wide

    def astype(self, dtype: object) -> Value:
        kind = dtypes.dtype(dtype)
        return kind(self.wide if kind.stored.is_float or kind.bits > self.stored.bits else self)


def pattern(value: object, dtype: dtypes.dtype) -> ir.Expr:
    """The bits of a value that is converted to a dtype with a `Code`."""
    assert dtype.code
    item = as_value(value)
    known: Value | None = getattr(item, "pattern", None) if item.dtype == dtype else None
    return dtype.code.encode(item.expr) if known is None else known.expr


def widened(value: object) -> Value:
    """A float of at least 32 bits."""
    item = as_value(value)
    return item if item.stored is float64 else Value(convert(item, float32))


def like(model: object, result: Value) -> Value:
    """The result in the model's dtype, if that is a float."""
    return as_value(model).dtype(result) if as_value(model).stored.is_float else result


def brief(value: ir.Expr) -> str:
    """An expression as a message shows it."""
    from tilebridge.core.printer import print_expression

    return print_expression(value)


def is_scalar(value: object) -> bool:
    return isinstance(value, Value | numbers.Real | np.bool_)


def scalar(value: object) -> Value | Number:
    if isinstance(value, Value | int | float):
        return value
    if isinstance(value, np.generic) and isinstance(number := value.item(), int | float):
        return number
    hint = "Index a buffer to get an element, as in `A[i, j]`, in a T.Parallel loop if all are meant."
    raise invalid(f"expected a number or a device value, not {value!r}", hint)


def index(expr: ir.Expr) -> Value:
    return Value(expr, is_index=True)


def size(expr: ir.Expr) -> int | Value:
    """An extent as users get it: a Python integer where it is static."""
    return expr.low if isinstance(expr, ir.Const) else index(expr)


def _counted(value: ir.Expr) -> ir.Expr:
    return ir.cast(value, int32) if value.dtype is boolean else value


def _literal_dtype(number: Number) -> DType:
    if isinstance(number, bool | float):
        return boolean if isinstance(number, bool) else float32
    for candidate in (int32, int64, uint64):
        if candidate.wrap(number) == number:
            return candidate
    raise invalid(f"the integer {number} does not fit in 64 bits", "Write it as a float, or mask it.")


def _join(a: DType, b: DType) -> DType:
    if a is b or b is boolean:
        return a
    if a is boolean or a.is_float != b.is_float:
        return a if a.is_float else b
    if a.bits != b.bits:
        return a if a.bits > b.bits else b
    return float32 if a.is_float else a if a.kind is Kind.UNSIGNED else b


def promote(operands: Sequence[object]) -> tuple[list[ir.Expr], bool]:
    """The operands in their common dtype, and whether that is an index."""
    scalars = [scalar(operand) for operand in operands]
    common = boolean
    for item in scalars:
        common = _join(
            common, (int32 if item.is_index else item.stored) if isinstance(item, Value) else _literal_dtype(item)
        )
    flags = [item.is_index for item in scalars if isinstance(item, Value)]
    is_index = common is int32 and (any(flags) or not flags)
    return [convert(item, INDEX if is_index else common) for item in scalars], is_index


def convert(value: object, dtype: DType) -> ir.Expr:
    item = scalar(value)
    return ir.cast(item.expr, dtype) if isinstance(item, Value) else ir.const(item, dtype)


def as_value(value: object) -> Value:
    if isinstance(value, Value):
        return value
    (expr,), is_index = promote([value])
    return Value(expr, is_index)


def condition(value: object) -> ir.Expr:
    return convert(value, boolean)


def offset(value: object, what: str = "an index") -> ir.Expr:
    """An integer, as an INDEX expression."""
    item = scalar(value)
    if item.stored.is_float if isinstance(item, Value) else isinstance(item, float):
        raise invalid(f"{what} must be an integer, but `{item!r}` is a float", "Divide with `//`, or use T.cast.")
    return convert(item, INDEX)


def pinned_offset(value: object, what: str = "an index") -> ir.Expr:
    """The same, in a form that no later write can change."""
    if isinstance(value, Value) and value.expr.reads_memory:
        value = Value(value.pinned("offset"))
    return offset(value, what)


def static(value: object, what: str) -> int:
    expr = offset(value, what)
    if (known := ir.static(expr)) is None:
        hint = "Pass it as a Python integer. In an eager function, name the size with T.const in place of T.dynamic."
        raise invalid(f"{what} must be known at compile time, but is `{brief(expr)}`", hint)
    return known


def _bit_operands(a: object, b: object) -> tuple[object, object]:
    """A literal takes the dtype of the bits beside it, if that can hold it."""
    value, literal = (a, b) if isinstance(a, Value) else (b, a)
    if isinstance(value, Value) and isinstance(literal, int) and value.stored.is_integer:
        kind = value.stored
        if -(1 << kind.bits - 1) <= literal < 1 << kind.bits:
            typed = Value(ir.const(literal, kind), value.is_index)
            return (value, typed) if value is a else (typed, value)
    return a, b


def binary(op: Op, a: object, b: object) -> Value:
    (left, right), is_index = promote(_bit_operands(a, b) if op in _BIT_OPS else (a, b))
    kind = left.dtype
    if op is Op.DIV and not kind.is_float:
        raise invalid("`/` between two integers is ambiguous", "Use `//` for the floor, or cast one side to a float.")
    if op in _BIT_OPS and kind.is_float:
        raise invalid(f"a bit operation needs integers, not {kind}", "Use T.reinterpret to reach a float's bits.")
    if op in (Op.FLOORDIV, Op.FLOORMOD, Op.TRUNCDIV) and kind.is_float:
        raise invalid(f"`//` and `%` need integers, not {kind}", "Use T.floor(a / b), or T.fmod(a, b).")
    if op not in _KEEP_BOOL:
        left, right = _counted(left), _counted(right)
    result = ir.apply(op, left, right)
    if result.dtype.is_integer and result.dtype.bits < 32 and (op in _MAY_WRAP or Narrow in (type(a), type(b))):
        pairs = ((a, left), (b, right))
        wide = [item.wide if isinstance(item, Narrow) else Value(ir.cast(own, int32)) for item, own in pairs]
        return Narrow(result, binary(op, *wide))
    return Value(result, is_index)


def real(op: Op, *operands: object) -> Value:
    """A function of floats. Integers become float32."""
    args, _ = promote(operands)
    return Value(ir.apply(op, *(arg if arg.dtype.is_float else ir.cast(arg, float32) for arg in args)))


def power(base: object, exponent: object) -> Value:
    """A whole, constant exponent multiplies, which is exact for integers and holds for negative bases."""
    value = as_value(base)
    if isinstance(exponent, int) and 0 <= exponent <= 64:
        result = factor = _counted(value.expr)
        for bit in f"{exponent:b}"[1:]:
            result = result * result * factor if bit == "1" else result * result
        return Value(result if exponent else ir.const(1, factor.dtype), value.is_index)
    if not promote([base, exponent])[0][0].dtype.is_float:
        hint = "Use `1 << n` for a power of two, or cast the base to a float."
        raise invalid("an integer power needs a constant exponent from 0 to 64", hint)
    return real(Op.POW, base, exponent)
