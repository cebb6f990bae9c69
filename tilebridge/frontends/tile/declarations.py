"""The types of parameters, and the sizes in them. A type is only a description: each parameter gets its own buffer."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from tilebridge.core import ir
from tilebridge.core.errors import Span
from tilebridge.core.ir.dtypes import uint8
from tilebridge.core.ir.program import LARGEST_SIZE
from tilebridge.frontends.tile import dtypes, values
from tilebridge.frontends.tile.buffers import CodedTensor, Tile
from tilebridge.frontends.tile.builder import current
from tilebridge.frontends.tile.positions import here, invalid, unsupported
from tilebridge.frontends.tile.values import Value
from tilebridge.runtime.signature import Packed

HIGHEST_RANK = 16


def extents_of(shape: object, what: str = "an extent") -> tuple[ir.Expr, ...]:
    extents = tuple(values.offset(item, what) for item in (shape if isinstance(shape, tuple | list) else (shape,)))
    if len(extents) > HIGHEST_RANK:
        raise unsupported(f"a buffer has {len(extents)} axes", f"Merge some: the limit is {HIGHEST_RANK}.")
    return extents


@dataclass(frozen=True, eq=False)
class Declaration:
    """`pitches` are the strides, or None for a contiguous tensor."""

    extents: tuple[ir.Expr, ...]
    dtype: dtypes.dtype
    pitches: tuple[ir.Expr, ...] | None = None

    @property
    def shape(self) -> list[int | Value]:
        return [values.size(extent) for extent in self.extents]

    def make(self, name: str, span: Span) -> Tile:
        buffer = ir.Buffer.dense(name, self.dtype.stored, ir.Space.GLOBAL, self.extents, span)
        if self.pitches is not None:
            buffer = ir.Buffer(name, buffer.dtype, buffer.space, buffer.shape, self.pitches, span)
        return (
            CodedTensor(buffer, self.dtype, _as_bytes(buffer, self.dtype))
            if self.dtype.code
            else Tile(buffer, self.dtype)
        )


def _as_bytes(tensor: ir.Buffer, dtype: dtypes.dtype) -> Packed:
    assert dtype.code
    shape, strides = tensor.shape, tensor.strides
    if dtype.bits == 4:
        halved = (*shape[-1:], *strides[:-1])
        if strides[-1:] != (ir.ONE,) or any(isinstance(each, ir.Const) and each.low % 2 for each in halved):
            hint = "Two elements share a byte: make its last extent even, and its rows contiguous."
            raise unsupported(f"{tensor.name} of {dtype} has rows that are not whole bytes", hint)
        shape, strides = (*shape[:-1], shape[-1] // 2), (*(stride // 2 for stride in strides[:-1]), ir.ONE)
    return Packed(tensor.name, uint8, tensor.space, shape, strides, tensor.span, arrays=dtype.code.arrays)


def declaration(shape: object, dtype: object, strides: object = None) -> Declaration:
    if dtype is Pointer:
        raise unsupported("a tensor of T.ptr is not supported", "Stack the tensors in one, and pass offsets.")
    extents = extents_of(shape)
    pitches = None if strides is None else extents_of(strides, "a stride")
    if any(extent.high < 0 for extent in extents):
        raise invalid(f"the shape {shape} has a negative extent", "Name an unknown size with T.dynamic.")
    if pitches is not None and len(pitches) != len(extents):
        message = f"the shape has {len(extents)} axes, but there are {len(pitches)} strides"
        raise invalid(message, "Give one stride for each axis, counted in elements.")
    return Declaration(extents, dtypes.dtype(dtype), pitches)


class TensorKind:
    """`T.Tensor` and its like. Square brackets mean the same as a call."""

    def __call__(self, shape: object, dtype: object = "float32", data: object = None, *, strides: object = None) -> Any:
        if data is None:
            return declaration(shape, dtype, strides)
        from tilebridge.frontends.tile.allocation import view

        return view(data, shape, dtype, strides=strides)

    def __getitem__(self, key: object) -> Any:
        items = key if isinstance(key, tuple) else (key,)
        if all(map(values.is_scalar, items)):
            return self(items)
        return self if _is_pattern(items[0]) else self(*items)


def _is_pattern(shape: object) -> bool:
    """`T.Tensor[[int, int], dtype]` documents a macro's parameter, and fixes nothing."""
    return any(item is ... or item is int for item in (shape if isinstance(shape, tuple | list) else (shape,)))


class StridedKind(TensorKind):
    def __call__(self, shape: object, strides: object, dtype: object = "float32") -> Any:  # type: ignore[override]
        return declaration(shape, dtype, strides)


class Ref:
    """Annotates a macro's parameter that takes a variable or an element, so that assigning to it stores there."""

    def __class_getitem__(cls, dtype: object) -> type[Ref]:
        return cls


class Pointer:
    """`T.ptr` annotates a parameter whose type `T.make_tensor` gives later. The body gets an instance."""

    def __init__(self, name: str = "") -> None:
        self.name = name


def make_tensor(ptr: object, shape: object, dtype: object = "float32", strides: object = None) -> Any:
    """Declares the tensor behind a `T.ptr` parameter."""
    if isinstance(ptr, Tile):
        return TensorKind()(shape, dtype, ptr, strides=strides)
    if not isinstance(ptr, Pointer):
        hint = "Pass each tensor as a parameter, or stack them in one and pass offsets."
        raise unsupported("T.make_tensor of a computed address is not supported", hint)
    signature = current().signature
    if ptr.name in signature.params:
        raise unsupported(f"{ptr.name} is declared twice", "Make the second tensor with T.view.")
    return signature.declare(ptr.name, declaration(shape, dtype, strides), here())


def _split(names: str) -> list[str]:
    if not (found := re.findall(r"[^\s,]+", names)):
        raise invalid("no size is named", 'Give the names in one string, as in "M, N".')
    return found


def size_variable(name: str) -> ir.Var:
    return ir.Var(name, ir.INDEX, 0, LARGEST_SIZE)


def dynamic(name: str, dtype: object = "int32") -> Any:
    """Sizes that are read from the tensors at each call. One name gives one value, and several give a tuple."""
    is_index = dtypes.dtype(dtype).bits <= 32
    sizes = tuple(Value(size_variable(item), is_index) for item in _split(name))
    return sizes if len(sizes) > 1 else sizes[0]


def scalar(name: str, dtype: object) -> Value:
    """A scalar parameter that shapes can mention. Annotate the parameter with it."""
    return Value(ir.Var(name, dtypes.dtype(dtype).stored))


def const(name: str, dtype: object = "int32") -> Any:
    """In an eager function: sizes that are taken from the tensors, and compiled in."""
    sizes = tuple(map(current().signature.constant, _split(name)))
    return sizes if len(sizes) > 1 else sizes[0]


def empty(*shape: object, dtype: object = "float32") -> Tile:
    """In an eager function: a tensor that each call allocates. The dtype may follow a shape given as one tuple."""
    builder = current()
    if builder.launch is not None:
        raise invalid("T.empty is inside T.Kernel", "Move it before the kernel.")
    extents = list(shape)
    if len(extents) == 2 and not values.is_scalar(extents[1]):
        dtype = extents.pop()
    tile = declaration(extents[0] if len(extents) == 1 else extents, dtype).make(builder.take_name("output"), here())
    builder.signature.allocated.append(tile)
    return tile
