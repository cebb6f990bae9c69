"""The constructors of expressions. Each folds constants and returns the canonical node."""

from __future__ import annotations

import functools
import struct
import zlib
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from tilebridge.core.errors import InternalError
from tilebridge.core.ir import ranges
from tilebridge.core.ir.dtypes import INDEX, DType, boolean, float32, float64, unsigned
from tilebridge.core.ir.expr import Address, Apply, Const, Expr, Load, Number, Operand, intern, lookup
from tilebridge.core.ir.ops import PREDICATES, Op, compute, convert

if TYPE_CHECKING:
    from tilebridge.core.ir.buffers import Buffer

_SALTS = {op: zlib.crc32(op.value.encode()) for op in Op}
_REMEMBERED = 1 << 13
"""Passes build the same indices again and again, so the latest results are kept."""


def const(value: Number, dtype: DType = INDEX) -> Const:
    """`value` converted to `dtype`: integers wrap, and floats round."""
    return _integer(value) if dtype is INDEX and type(value) is int else _literal(value, dtype)


@functools.lru_cache(maxsize=_REMEMBERED)
def _integer(value: int) -> Const:
    return _literal(value, INDEX)


def _literal(value: Number, dtype: DType) -> Const:
    if isinstance(value, float) and not dtype.is_float:
        with np.errstate(all="ignore"):
            value = convert(np.asarray(value, np.float64), float64, dtype).item()
    if dtype.is_float:
        value = dtype.round(float(value))
        pattern = struct.unpack("q", struct.pack("d", value))[0]
    else:
        pattern = value = bool(value) if dtype is boolean else dtype.wrap(int(value))
    known = lookup((dtype, pattern))
    if isinstance(known, Const):
        return known
    node = Const()
    node.value = value
    return intern((dtype, pattern), node, dtype, (), hash(pattern))


TRUE = const(True, boolean)
FALSE = const(False, boolean)
ZERO = const(0)
ONE = const(1)


def index(value: Expr | int) -> Expr:
    return cast(value, INDEX) if isinstance(value, Expr) else const(value)


def static(value: Expr) -> int | None:
    """The value of an integer expression, if it has only one."""
    return value.low if value.low == value.high and not value.dtype.is_float else None


def load(buffer: Buffer, indices: Iterable[Expr | int]) -> Expr:
    return _access(Load(), buffer, tuple(map(index, indices)), buffer.dtype)


def address(buffer: Buffer, offset: Expr | int = 0) -> Expr:
    return _access(Address(), buffer, (index(offset),), INDEX)


def _access(node: Load | Address, buffer: Buffer, args: tuple[Expr, ...], dtype: DType) -> Expr:
    key = (isinstance(node, Load), buffer, args)
    if (known := lookup(key)) is not None:
        return known
    node.buffer = buffer
    return intern(key, node, dtype, args, zlib.crc32(buffer.name.encode()))


def node(op: Op, args: tuple[Expr, ...], dtype: DType) -> Expr:
    """The node as given, with no rewriting beyond a range that leaves one value."""
    key = (op, dtype, args)
    if (made := lookup(key)) is None:
        made = Apply()
        made.op = op
        made = intern(key, made, dtype, args, _SALTS[op])
    return const(made.low, dtype) if made.low == made.high and not dtype.is_float else made


def is_op(value: Expr, op: Op) -> bool:
    return isinstance(value, Apply) and value.op is op


def _fold(op: Op, args: Sequence[Expr], dtype: DType) -> Expr | None:
    numbers, source = [arg.value for arg in args if isinstance(arg, Const)], args[-1].dtype
    if len(numbers) < len(args):
        return None
    if op is Op.BITCAST and source.is_float:
        return bitcast(const(source.pattern(numbers[0]), unsigned(source.bits)), dtype)
    # Narrow floats compute in float32, and `const` rounds the result.
    source, wide = (float32 if each.is_float and each.bits < 32 else each for each in (source, dtype))
    with np.errstate(all="ignore"):
        values = [np.asarray(number, source.numpy) for number in numbers]
        result = compute(op, values, source, dtype if op is Op.BITCAST else wide)
        if op is Op.BITCAST and dtype.is_float and (np.isnan(result) or (np.isinf(result) and dtype.bits == 8)):
            return None  # A literal would lose the NaN's payload, or saturate.
    return const(result.item(), dtype)


def _typed(operands: Sequence[Operand]) -> tuple[Expr, ...]:
    """Python numbers take the dtype of the expressions beside them."""
    if len(operands) == 2 and isinstance(a := operands[0], Expr):
        if not isinstance(b := operands[1], Expr):
            return a, const(b, a.dtype)
        if a.dtype is b.dtype:
            return a, b
    dtypes = {operand.dtype for operand in operands if isinstance(operand, Expr)}
    if len(dtypes) > 1:
        raise InternalError(f"operands differ in dtype: {', '.join(sorted(dtype.name for dtype in dtypes))}")
    dtype = dtypes.pop() if dtypes else INDEX
    return tuple([operand if isinstance(operand, Expr) else const(operand, dtype) for operand in operands])


def apply(op: Op, *operands: Operand) -> Expr:
    """Any operation but CAST, BITCAST and SELECT. Promotion is the frontend's job: the dtypes must agree."""
    return _apply(op, _typed(operands))


@functools.lru_cache(maxsize=_REMEMBERED)
def _apply(op: Op, args: tuple[Expr, ...]) -> Expr:
    source = args[0].dtype
    dtype = boolean if op in PREDICATES else source
    simpler = linear.simplify(op, args) if source is INDEX else None
    if simpler is None:
        simpler = _fold(op, args, dtype)
    if simpler is None and source is boolean:
        simpler = _simplify_logic(op, args)
    elif simpler is None:
        simpler = _simplify_float(op, args) if source.is_float else _simplify_integer(op, args)
    return node(op, args, dtype) if simpler is None else simpler


def _simplify_logic(op: Op, args: tuple[Expr, ...]) -> Expr | None:
    a, b = args[0], args[-1]
    if op in (Op.AND, Op.OR):
        neutral, absorbing = (TRUE, FALSE) if op is Op.AND else (FALSE, TRUE)
        if a is absorbing or b is absorbing:
            return absorbing
        return a if b is neutral or a is b else b if a is neutral else None
    if op is Op.NOT and is_op(a, Op.NOT):
        return a.args[0]
    if op is Op.NOT and is_op(a, Op.LT) and not a.args[0].dtype.is_float:
        return a.args[1] <= a.args[0]
    return None


def _simplify_float(op: Op, args: tuple[Expr, ...]) -> Expr | None:
    a, b = args[0], args[-1]
    if op in (Op.MUL, Op.DIV) and isinstance(b, Const) and b.value == 1:
        return a
    return a if op in (Op.MIN, Op.MAX) and a is b else None


def _simplify_integer(op: Op, args: tuple[Expr, ...]) -> Expr | None:
    a, b = args[0], args[-1]
    if (op in (Op.ADD, Op.SUB, Op.OR, Op.XOR, Op.SHL, Op.SHR) and static(b) == 0) or (op is Op.MUL and static(b) == 1):
        return a
    if (op in (Op.ADD, Op.OR, Op.XOR) and static(a) == 0) or (op is Op.MUL and static(a) == 1):
        return b
    if op in (Op.MIN, Op.MAX) and (a is b or a.high <= b.low or b.high <= a.low):
        return a if (a.high <= b.low) == (op is Op.MIN) else b
    if op in (Op.LT, Op.LE):
        slack = int(op is Op.LE)
        return TRUE if a.high < b.low + slack else FALSE if a.low >= b.high + slack else None
    if op in (Op.EQ, Op.NE) and (a is b or a.high < b.low or b.high < a.low):
        return TRUE if (a is b) == (op is Op.EQ) else FALSE
    return None


def cast(value: Expr, dtype: DType) -> Expr:
    if value.dtype is dtype:
        return value
    if (folded := _fold(Op.CAST, [value], dtype)) is not None:
        return folded
    widened = is_op(value, Op.CAST) and value.dtype.is_integer and value.args[0].dtype.is_integer
    if widened and not ranges.may_wrap(value):
        return cast(value.args[0], dtype)
    return node(Op.CAST, (value,), dtype)


def bitcast(value: Expr, dtype: DType) -> Expr:
    if value.dtype.bits != dtype.bits:
        raise InternalError(f"cannot reinterpret {value.dtype} as {dtype}")
    if is_op(value, Op.BITCAST):
        value = value.args[0]
    if value.dtype is dtype:
        return value
    folded = _fold(Op.BITCAST, [value], dtype)
    return node(Op.BITCAST, (value,), dtype) if folded is None else folded


def select(condition: Expr, then: Operand, otherwise: Operand) -> Expr:
    a, b = _typed((then, otherwise))
    if condition is TRUE or a is b:
        return a
    return b if condition is FALSE else node(Op.SELECT, (condition, a, b), a.dtype)


def minimum(a: Operand, b: Operand) -> Expr:
    return apply(Op.MIN, a, b)


def maximum(a: Operand, b: Operand) -> Expr:
    return apply(Op.MAX, a, b)


def ceildiv(a: Expr, b: Expr | int) -> Expr:
    """The quotient rounded up, whatever the signs."""
    if (b if isinstance(b, int) else b.low) >= 0:
        return (a + b - 1) // b
    return -(-a // b)


def all_of(conditions: Iterable[Expr]) -> Expr:
    return functools.reduce(Expr.__and__, dict.fromkeys([TRUE, *conditions]))


def conjuncts(condition: Expr) -> list[Expr]:
    """The inverse of `all_of`."""
    parts: list[Expr] = []
    seen: set[Expr] = {TRUE}
    stack = [condition]
    while stack:
        if (part := stack.pop()) not in seen:
            seen.add(part)
            stack += reversed(part.args) if is_op(part, Op.AND) else ()
            parts += [] if is_op(part, Op.AND) else [part]
    return parts


def rebuild(original: Expr, args: tuple[Expr, ...]) -> Expr:
    """`original` over other operands, simplified afresh."""
    if isinstance(original, Load):
        return load(original.buffer, args)
    if isinstance(original, Address):
        return address(original.buffer, args[0])
    if not isinstance(original, Apply):
        terms, constant = linear.terms_of(original)
        return linear.combine(zip(args, terms.values(), strict=True), constant)
    if original.op is Op.SELECT:
        return select(*args)
    if original.op in (Op.CAST, Op.BITCAST):
        return (cast if original.op is Op.CAST else bitcast)(args[0], original.dtype)
    return apply(original.op, *args)


from tilebridge.core.ir import linear  # noqa: E402  (it builds on the constructors above)
