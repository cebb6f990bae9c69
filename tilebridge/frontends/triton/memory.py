"""Loads, stores and atomics. Each happens where the source has it, once for each element that its mask selects."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

from tilebridge.core import loops
from tilebridge.core.ir import (
    TRUE,
    ZERO,
    Atomic,
    AtomicOp,
    Copy,
    DType,
    Expr,
    Op,
    Order,
    Scope,
    Space,
    Store,
    Var,
    all_of,
    bitcast,
    cast,
    conjuncts,
    const,
    dtypes,
    is_op,
    select,
)
from tilebridge.core.ir.dtypes import boolean, int8, unsigned
from tilebridge.frontends.triton import boxes, pointers, wrapped_rows
from tilebridge.frontends.triton.builder import Builder, handles
from tilebridge.frontends.triton.dots import feeds_dots, feeds_only_dots
from tilebridge.frontends.triton.mlir import Operation
from tilebridge.frontends.triton.shapes import reshaped
from tilebridge.frontends.triton.values import Item, Pointee, Value, Window, flattened

# TritonAttrDefs.td numbers each of these from 1.
_UPDATES = ("and", "or", "xor", "add", "add", "max", "min", "umax", "umin", "exchange")
_REDUCTIONS = ("add", "min", "max", "inc", "dec", "and", "or", "xor")
_ORDERS = (Order.RELAXED, Order.ACQUIRE, Order.RELEASE, Order.ACQ_REL)
_SCOPES = (Scope.DEVICE, Scope.BLOCK, Scope.SYSTEM)


def _of_window(builder: Builder, op: Operation, window: Window, shape: Sequence[int]) -> tuple[Value, Expr]:
    """The pointers and the mask of a block, in a shape that may lack its leading axes of extent 1."""
    axes = builder.axes(window.block)
    checked = op.numbers("boundaryCheck") if op.name in ("tt.load", "tt.store") else None
    offset, mask = pointers.elements(builder, window, axes, checked)
    pointer = reshaped(builder, Value(offset, axes, window.parts[0].pointee), shape)
    return pointer, reshaped(builder, Value(mask, axes), shape).expr


def _of_rows(builder: Builder, op: Operation, window: Window, rows: Value, column: Value) -> tuple[Value, Expr]:
    """The same for a descriptor's gather or scatter."""
    axes = builder.axes((rows.shape[0], window.block[1]))
    steps = builder.integers.exact(rows.expr), builder.integers.exact(column.expr) + axes[1]
    offset, mask = pointers.elements(builder, window, steps)
    return Value(offset, axes, window.parts[0].pointee), mask


def _padding(window: Window, is_nan: bool) -> Expr:
    assert window.parts[0].pointee
    return const(math.nan if is_nan else 0, window.parts[0].pointee.dtype)


def _load(builder: Builder, op: Operation, pointer: Value, mask: Expr, other: Expr | None) -> Value:
    assert pointer.pointee
    root, dtype, axes = pointer.pointee.root, pointer.pointee.dtype, pointer.axes
    name = op.results[0].name or f"{root.name.removesuffix('_ptr') if root else 'loaded'}_{'tile' if axes else 'value'}"
    zero, is_operand = const(0, dtype), feeds_dots(op.results[0])
    other = zero if other is None else other
    if op.number("isVolatile"):
        polled = _atomic(builder, AtomicOp.LOAD, pointer, None, mask, Order.RELAXED, Scope.SYSTEM, name)
        return polled.holding(select(mask, polled.expr, other))
    is_plain = is_operand and (other is zero or mask is TRUE)
    may_unwrap = is_plain and builder.may_unwrap and feeds_only_dots(op.results[0])
    unwrapped = wrapped_rows.unwrapped_box(builder, pointer, mask) if may_unwrap else None
    box, spoilt = unwrapped or (boxes.recover(builder, pointer, mask, explain=is_operand), [])
    if box is None:
        buffer, index = builder.parameters.flat(pointer)
        value = Value(select(mask, buffer[index], other), axes)
        # The axis along which addresses are consecutive goes last.
        order = sorted(axes, key=lambda axis: axis.high > 0 and axis not in (index - axis).free)
        if is_operand and not value.is_uniform:
            return value.holding(builder.whole(Value(value.expr, tuple(order)), name, Space.SHARED))
        return builder.computed(value, name)
    if is_plain:
        element = builder.tile(name, dtype, box.axes, Space.SHARED)
        builder.emit(Copy(box.region, element.buffer.whole))
        builder.spoilt[element.buffer] = spoilt
        return Value(element, axes)
    return builder.computed(Value(box.element if other is zero else select(mask, box.element, other), axes), name)


def _store(builder: Builder, pointer: Value, value: Expr, mask: Expr) -> None:
    box = boxes.recover(builder, pointer, mask, explain=False)
    if box is None:
        buffer, index = builder.parameters.flat(pointer)
        builder.parallel(pointer.axes, loops.guarded(mask, [Store(buffer, (index,), value, span=builder.span)]))
    elif box.axes == tuple(axis for axis in pointer.axes if axis.high):
        source = value.args[0] if is_op(value, Op.CAST) else value
        tile = builder.whole(Value(source, pointer.axes), f"{box.region.buffer.name}_tile")
        builder.emit(Copy(tile.buffer.whole, box.region))
    else:
        builder.parallel(pointer.axes, [Store(box.region.buffer, box.region.element(box.axes), value)])


@handles("tt.load")
def _tile_load(builder: Builder, op: Operation, source: Item, mask: Value | None = None, *other: Value) -> Value:
    if isinstance(source, Window):
        padding = _padding(source, op.number("padding") == pointers.PAD_WITH_NAN)
        return _load(builder, op, *_of_window(builder, op, source, op.type.shape), padding)
    value = _load(builder, op, source, mask.expr if mask else TRUE, other[0].expr if other else None)
    return dataclasses.replace(value, pointee=Pointee(builder.dtype(op.type), None)) if op.type.is_pointer else value


@handles("tt.store")
def _tile_store(builder: Builder, op: Operation, dest: Item, value: Value, mask: Value | None = None) -> None:
    data = builder.parameters.absolute(value).expr if value.pointee else value.expr
    if isinstance(dest, Window):
        pointer, inside = _of_window(builder, op, dest, value.shape)
        _store(builder, pointer, cast(data, int8) if data.dtype is boolean else data, inside)
    else:
        _store(builder, dest, data, mask.expr if mask else TRUE)


@handles("tt.descriptor_load")
def _descriptor_load(builder: Builder, op: Operation, window: Window, *at: Value) -> Value:
    place = _of_window(builder, op, pointers.shifted(builder, op, window, *at), op.type.shape)
    return _load(builder, op, *place, _padding(window, window.pads_with_nan))


@handles("tt.descriptor_gather")
def _descriptor_gather(builder: Builder, op: Operation, window: Window, rows: Value, column: Value) -> Value:
    return _load(builder, op, *_of_rows(builder, op, window, rows, column), _padding(window, window.pads_with_nan))


@handles("tt.descriptor_scatter")
def _descriptor_scatter(builder: Builder, op: Operation, window: Window, rows: Value, at: Value, value: Value) -> None:
    pointer, mask = _of_rows(builder, op, window, rows, at)
    _store(builder, pointer, value.expr, mask)


@handles("tt.descriptor_store", "tt.descriptor_reduce")
def _descriptor_store(builder: Builder, op: Operation, window: Window, value: Value, *at: Value) -> None:
    pointer, mask = _of_window(builder, op, pointers.shifted(builder, op, window, *at), value.shape)
    if op.name.endswith("store"):
        return _store(builder, pointer, value.expr, mask)
    kind = _REDUCTIONS[op.number("kind") - 1]
    if kind in ("inc", "dec"):
        raise builder.refuse(f"by {kind}")
    is_unsigned = op.operands[0].type.element.startswith("u")
    data = cast(value.expr, unsigned(value.dtype.bits)) if is_unsigned else value.expr
    _atomic(builder, AtomicOp(kind), pointer, data, mask, Order.RELAXED, Scope.DEVICE, "")
    return None


def _atomic(
    builder: Builder,
    kind: AtomicOp,
    pointer: Value,
    value: Expr | None,
    mask: Expr,
    order: Order,
    scope: Scope,
    name: str,
    expected: Expr | None = None,
) -> Value:
    """Works in the dtype of `value`. With no `name` for it, the old value is not kept."""
    assert pointer.pointee
    dtype: DType = pointer.pointee.dtype if value is None else value.dtype
    buffer, index = builder.parameters.flat(pointer, dtype, bounded=True)
    values, old = () if value is None else (value,), (Var(name, dtype),) if name else ()
    atomic = Atomic(kind, buffer, (index,), values, old, order, scope, expected, mask)
    if not old:
        box = boxes.recover(builder, pointer, mask, explain=False) if dtype is pointer.pointee.dtype else None
        if box is not None:
            atomic = dataclasses.replace(atomic, buffer=box.region.buffer, indices=box.element.args, mask=TRUE)
        builder.parallel(pointer.axes, [atomic])
        return Value(cast(ZERO, dtype), pointer.axes)
    element = builder.tile(name, dtype, pointer.axes)
    builder.parallel(pointer.axes, [atomic, Store(element.buffer, element.args, old[0])])
    return builder.result(element, pointer.axes)


def _manner(op: Operation, *others: Operation) -> tuple[Order, Scope, str]:
    is_used = any(each.results[0].users for each in (op, *others))
    name = (op.results[0].name or "old") if is_used else ""
    return _ORDERS[op.number("sem") - 1], _SCOPES[op.number("scope") - 1], name


def _halves_of_float(op: Operation) -> list[Operation]:
    """Triton spells a float minimum or maximum as two integer atomics on the same bits, one for each sign."""
    pair = [user for user in op.operands[0].users if user.name == op.name and user.operands[:2] == op.operands[:2]]
    pair = [user for user in pair if user.span == op.span and len(user.operands) == 3]
    kinds = [_UPDATES[user.number("atomic_rmw_op") - 1] for user in pair]
    source = op.operands[0].source
    is_float = source and source.name == "tt.bitcast" and source.operands[0].type.element in ("f32", "f64")
    return pair if is_float and kinds in (["max", "umin"], ["min", "umax"]) else []


@handles("tt.atomic_rmw")
def _update(builder: Builder, op: Operation, pointer: Value, value: Value, mask: Value | None = None) -> Value:
    kind, data, active = _UPDATES[op.number("atomic_rmw_op") - 1], value.expr, mask.expr if mask else TRUE
    if pair := _halves_of_float(op):
        return _float_extreme(builder, pair, pointer, data)
    if kind.startswith("u"):
        data = cast(data, unsigned(data.dtype.bits))
    old = _atomic(builder, AtomicOp(kind.removeprefix("u")), pointer, data, active, *_manner(op))
    return old.holding(cast(old.expr, value.dtype))


def _float_extreme(builder: Builder, pair: list[Operation], pointer: Value, bits: Expr) -> Value:
    """The second half does the work of both, since only then are both masks known."""
    if builder.op is pair[0]:
        return Value(const(0, bits.dtype), pointer.axes)
    masks = [each.expr for each in flattened([builder.items[op.operands[2]] for op in pair])]
    shared = [test for test in conjuncts(masks[0]) if test in conjuncts(masks[1])]
    signs = [all_of(test for test in conjuncts(mask) if test not in shared) for mask in masks]
    covers = signs[0] is ~signs[1] or signs[1] is ~signs[0]
    mask = all_of(shared) if covers else masks[0] | masks[1]
    kind = AtomicOp(_UPDATES[pair[0].number("atomic_rmw_op") - 1])
    old = _atomic(
        builder, kind, pointer, bitcast(bits, dtypes.DTYPES[f"float{bits.dtype.bits}"]), mask, *_manner(*pair)
    )
    result = builder.items[pair[0].results[0]] = old.holding(bitcast(old.expr, bits.dtype))
    return result


@handles("tt.atomic_cas")
def _compare_and_swap(builder: Builder, op: Operation, pointer: Value, expected: Value, value: Value) -> Value:
    return _atomic(builder, AtomicOp.CAS, pointer, value.expr, TRUE, *_manner(op), expected=expected.expr)
