"""Expressions: pure, typed, interned scalars that know their range and divisibility.

Build them with the functions of `arith`, or with the operators below, which simplify as they go: equal values
are then the same object, and `is` compares them. A `Load` stands for the memory's content at the statement
that contains it; a `Let` is what carries a loaded value across a write.

>>> i = Var("i", low=0, high=7)
>>> j = Var("j", low=0, high=3)
>>> (i * 4 + j) // 4 is i, ((i * 4 + j) % 4) is j, (i * 4).divisor, (i * 4 + j).high
(True, True, 4, 31)
"""

from __future__ import annotations

import itertools
import weakref
import zlib
from collections.abc import Hashable
from typing import TYPE_CHECKING, TypeAlias, TypeVar

from tilebridge.core import forks
from tilebridge.core.ir.dtypes import INDEX, DType
from tilebridge.core.ir.ops import Op

if TYPE_CHECKING:
    from tilebridge.core.ir.buffers import Buffer

Number: TypeAlias = bool | int | float
_NOTHING: frozenset[Var] = frozenset()
DEEPEST_INLINED = 40
"""A pass puts a variable's value in place of its uses only up to this depth, so that chains of values stay linear."""
_lock = forks.lock()
_serials = itertools.count(1)
_interned: weakref.WeakValueDictionary[Hashable, Expr] = weakref.WeakValueDictionary()


class Expr:
    """For integers and bools, `low <= value <= high` and `divisor` divides the value (0 divides only 0)."""

    __slots__ = ("__weakref__", "args", "depth", "divisor", "dtype", "free", "high", "low", "order", "reads_memory")

    dtype: DType
    args: tuple[Expr, ...]
    depth: int
    low: int
    high: int
    divisor: int
    free: frozenset[Var]
    reads_memory: bool
    order: tuple[int, int]
    """Sorts the terms of a sum, oldest variable first, the same way in every process."""

    def _describe(self, dtype: DType, args: tuple[Expr, ...], salt: int) -> None:
        self.dtype = dtype
        self.args = args
        self.low, self.high = dtype.limits
        self.divisor = 1
        self.free = _NOTHING
        self.reads_memory = False
        age = depth = 0
        for arg in args:
            if not arg.free <= self.free:
                self.free = self.free | arg.free if self.free else arg.free
            self.reads_memory |= arg.reads_memory
            age, depth = max(age, arg.order[0]), max(depth, arg.depth)
            salt = hash((salt, arg.order[1]))
        self.order, self.depth = (age, salt), depth + 1

    def __add__(self, other: Operand) -> Expr:
        return arith.apply(Op.ADD, self, other)

    def __radd__(self, other: Operand) -> Expr:
        return arith.apply(Op.ADD, other, self)

    def __sub__(self, other: Operand) -> Expr:
        return arith.apply(Op.SUB, self, other)

    def __rsub__(self, other: Operand) -> Expr:
        return arith.apply(Op.SUB, other, self)

    def __mul__(self, other: Operand) -> Expr:
        return arith.apply(Op.MUL, self, other)

    def __rmul__(self, other: Operand) -> Expr:
        return arith.apply(Op.MUL, other, self)

    def __floordiv__(self, other: Operand) -> Expr:
        return arith.apply(Op.FLOORDIV, self, other)

    def __mod__(self, other: Operand) -> Expr:
        return arith.apply(Op.FLOORMOD, self, other)

    def __and__(self, other: Operand) -> Expr:
        return arith.apply(Op.AND, self, other)

    def __or__(self, other: Operand) -> Expr:
        return arith.apply(Op.OR, self, other)

    def __xor__(self, other: Operand) -> Expr:
        return arith.apply(Op.XOR, self, other)

    def __lshift__(self, other: Operand) -> Expr:
        return arith.apply(Op.SHL, self, other)

    def __rshift__(self, other: Operand) -> Expr:
        return arith.apply(Op.SHR, self, other)

    def __neg__(self) -> Expr:
        return arith.apply(Op.NEG, self)

    def __invert__(self) -> Expr:
        return arith.apply(Op.NOT, self)

    def __lt__(self, other: Operand) -> Expr:
        return arith.apply(Op.LT, self, other)

    def __le__(self, other: Operand) -> Expr:
        return arith.apply(Op.LE, self, other)

    def __gt__(self, other: Operand) -> Expr:
        return arith.apply(Op.LT, other, self)

    def __ge__(self, other: Operand) -> Expr:
        return arith.apply(Op.LE, other, self)

    def equals(self, other: Operand) -> Expr:
        return arith.apply(Op.EQ, self, other)

    def __bool__(self) -> bool:
        raise TypeError("an expression has no truth value; compare it with `is TRUE` or `is None`")


Operand: TypeAlias = Expr | Number
E = TypeVar("E", bound=Expr)


class Const(Expr):
    """A literal. `value` is exactly representable in the dtype."""

    __slots__ = ("value",)
    value: Number

    def __repr__(self) -> str:
        return repr(self.value)


class Var(Expr):
    """An immutable value, bound by a parameter, a loop, a `Let` or an instruction's result. Each is distinct."""

    __slots__ = ("name",)

    def __init__(
        self, name: str, dtype: DType = INDEX, low: int | None = None, high: int | None = None, divisor: int = 1
    ) -> None:
        self._describe(dtype, (), 0)
        self.name = name
        self.low = self.low if low is None else low
        self.high = self.high if high is None else max(high, self.low)
        self.divisor = divisor
        self.free = frozenset((self,))
        self.order = (next(_serials), zlib.crc32(name.encode()))

    @staticmethod
    def like(name: str, value: Expr) -> Var:
        """A variable that keeps what is known of `value`."""
        return Var(name, value.dtype, value.low, value.high, value.divisor or 1)

    @staticmethod
    def below(name: str, extent: Expr | int) -> Var:
        """An index in `range(extent)`."""
        return Var(name, INDEX, 0, (extent if isinstance(extent, int) else extent.high) - 1)

    def __repr__(self) -> str:
        return self.name


class Apply(Expr):
    """An operation. SELECT evaluates only the chosen arm, and AND and OR of bools short-circuit: they guard loads."""

    __slots__ = ("op",)
    op: Op

    def __repr__(self) -> str:
        return f"{self.op.name.lower()}({', '.join(map(repr, self.args))})"


class Sum(Expr):
    """`constant + sum(factor * arg)`: the only form that INDEX addition, and multiplication by a constant, take."""

    __slots__ = ("constant", "factors")
    factors: tuple[int, ...]
    constant: int

    def __repr__(self) -> str:
        terms = [f"{arg!r} * {factor}" for arg, factor in zip(self.args, self.factors, strict=True)]
        return f"({' + '.join(terms)} + {self.constant})"


class Load(Expr):
    """An element of a buffer. `args` are the indices. At tile level, a global load out of bounds gives 0."""

    __slots__ = ("buffer",)
    buffer: Buffer

    def __repr__(self) -> str:
        return f"{self.buffer.name}{list(self.args)}"


class Address(Expr):
    """Thread level only: the byte address of element `args[0]` of a shared buffer, within the block's shared memory."""

    __slots__ = ("buffer",)
    buffer: Buffer

    def __repr__(self) -> str:
        return f"&{self.buffer.name}{list(self.args)}"


def lookup(key: Hashable) -> Expr | None:
    return _interned.get(key)


def intern(key: Hashable, node: E, dtype: DType, args: tuple[Expr, ...], salt: int) -> E:
    """Fills in a node whose own fields are set. Gives the one node for `key`: this one, unless a thread was quicker."""
    node._describe(dtype, args, salt)
    if isinstance(node, Const) and not dtype.is_float:
        node.low = node.high = int(node.value)
        node.divisor = abs(node.low)
    elif isinstance(node, Load):
        node.reads_memory = True
    elif not dtype.is_float:
        node.low, node.high, node.divisor = ranges.infer(node)
    with _lock:
        return _interned.setdefault(key, node)  # type: ignore[return-value]


from tilebridge.core.ir import arith, ranges  # noqa: E402  (they build the nodes above)
