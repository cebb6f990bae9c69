"""Pointer arithmetic, block pointers and descriptors. The last two become tensors of pointers where they are used."""

from __future__ import annotations

import dataclasses
import itertools
import re
from collections.abc import Collection, Sequence

from tilebridge.core.ir import INDEX, ZERO, Assert, Expr, all_of, bitcast, cast
from tilebridge.core.ir.dtypes import boolean, int32
from tilebridge.core.ir.linear import coefficient
from tilebridge.frontends.triton.builder import Builder, handles
from tilebridge.frontends.triton.mlir import Operation
from tilebridge.frontends.triton.values import Pointee, Value, Window

PAD_WITH_NAN = 2
_VECTOR_BYTES = 16


def alike(builder: Builder, values: Sequence[Value]) -> list[Value]:
    """Values of one type in one form: pointers into different tensors all become addresses."""
    differ = len({value.pointee for value in values}) > 1
    return [builder.parameters.absolute(value) if differ else value for value in values]


def advanced(pointer: Value, count: Expr) -> Value:
    assert pointer.pointee
    return pointer.holding(pointer.expr + count * (1 if pointer.pointee.root else pointer.pointee.dtype.bytes))


@handles("tt.addptr")
def _add(builder: Builder, op: Operation, pointer: Value, offset: Value) -> Value:
    moved = advanced(pointer, builder.integers.exact(offset.expr))
    assert moved.pointee
    hinted = re.findall(r"\d+", op.attributes.get("tt.divisibility", "").partition(":")[0])
    if moved.pointee.root or not hinted:
        return moved
    size = moved.pointee.dtype.bytes
    for axis, promise in zip(reversed(moved.axes), itertools.cycle(reversed(hinted))):
        if int(promise) % _VECTOR_BYTES == 0 and coefficient(moved.expr, axis) == size:
            start = moved.holding(moved.expr - axis * size)
            return moved.holding(_multiple(builder, start, _VECTOR_BYTES, "tl.multiple_of") + axis * size)
    return moved


def _multiple(builder: Builder, value: Value, divisor: int, whose: str) -> Expr:
    """An equal index that is evidently a multiple. Only data can tell if it is, so the device checks."""
    if value.expr.divisor % divisor == 0:
        return value.expr
    check = Assert((value.expr % divisor).equals(0), f"an address is less aligned than {whose} says")
    builder.parallel([axis for axis in value.axes if axis in value.expr.free], [check])
    return value.expr // divisor * divisor


@handles("tt.bitcast", "arith.bitcast")
def _bitcast(builder: Builder, op: Operation, value: Value) -> Value:
    dtype = builder.dtype(op.type)
    if value.pointee is None:
        return value.holding(cast(value.expr, dtype) if boolean in (dtype, value.dtype) else bitcast(value.expr, dtype))
    offset = value.expr * value.pointee.dtype.bytes
    if value.pointee.root and offset.divisor % dtype.bytes == 0:
        return Value(offset // dtype.bytes, value.axes, Pointee(dtype, value.pointee.root))
    return Value(builder.parameters.absolute(value).expr, value.axes, Pointee(dtype, None))


@handles("tt.int_to_ptr")
def _from_address(builder: Builder, op: Operation, address: Value) -> Value:
    return Value(cast(address.expr, INDEX), address.axes, Pointee(builder.dtype(op.type), None))


@handles("tt.ptr_to_int")
def _to_address(builder: Builder, op: Operation, pointer: Value) -> Value:
    return Value(builder.parameters.absolute(pointer).expr, pointer.axes)


@handles("tt.make_tensor_ptr")
def _block_pointer(builder: Builder, op: Operation, *parts: Value) -> Window:
    return Window(parts, op.type.block or ())


def descriptor(parts: Sequence[Value], block: tuple[int, ...], pads_with_nan: bool) -> Window:
    """`parts` are the base, the shape and the strides."""
    return Window((*parts, *(Value(cast(ZERO, int32)) for _ in block)), block, pads_with_nan)


@handles("tt.make_tensor_descriptor")
def _descriptor(builder: Builder, op: Operation, *parts: Value) -> Window:
    """Its base and its outer strides are multiples of 16 bytes by Triton's rules."""
    block, (base, *numbers) = op.type.block or (), parts
    assert base.pointee
    if base.pointee.root is None:
        unit, whose = _VECTOR_BYTES // base.pointee.dtype.bytes, "a tensor descriptor"
        numbers[len(block) : -1] = [Value(_multiple(builder, each, unit, whose)) for each in numbers[len(block) : -1]]
        base = base.holding(_multiple(builder, base, _VECTOR_BYTES, whose))
    return descriptor((base, *numbers), block, op.number("padding") == PAD_WITH_NAN)


@handles("tt.advance")
def shifted(builder: Builder, op: Operation, window: Window, *steps: Value) -> Window:
    moved = [at.holding(at.expr + step.expr) for at, step in zip(window.parts[-len(steps) :], steps, strict=True)]
    return dataclasses.replace(window, parts=(*window.parts[: -len(steps)], *moved))


def elements(
    builder: Builder, window: Window, steps: Sequence[Expr], checked: Collection[int] | None = None
) -> tuple[Expr, Expr]:
    """The offset of the element at `steps` within the block, and its mask on the `checked` axes or on all."""
    rank, numbers = len(window.block), [builder.integers.exact(part.expr) for part in window.parts[1:]]
    shape, strides, origin = numbers[:rank], numbers[rank : 2 * rank], numbers[2 * rank :]
    place = [start + step for start, step in zip(origin, steps, strict=True)]
    offset = sum((at * stride for at, stride in zip(place, strides, strict=True)), ZERO)
    axes = range(rank) if checked is None else checked
    mask = all_of(test for axis in axes for test in (place[axis] >= 0, place[axis] < shape[axis]))
    return advanced(window.parts[0], offset).expr, mask
