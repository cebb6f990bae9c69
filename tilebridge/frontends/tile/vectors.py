"""Short vectors such as `float32x4`, and wide loads and stores. A vector is a tuple of scalars, lowest address first.

Nothing here reaches the IR as a vector: the compiler merges neighbouring accesses itself.
"""

from __future__ import annotations

import functools
import math
import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tilebridge.core.ir.dtypes import unsigned
from tilebridge.frontends.tile import dtypes, scalars, values
from tilebridge.frontends.tile.buffers import Box, Element, Tile, as_box, snapshot
from tilebridge.frontends.tile.builder import current
from tilebridge.frontends.tile.control import Branch
from tilebridge.frontends.tile.positions import invalid
from tilebridge.frontends.tile.values import Value


def lanewise(function: Callable[..., object]) -> Callable[..., Vector]:
    """`function` over vectors of one length. A scalar operand serves every lane."""

    def apply(*operands: object) -> Vector:
        lengths = {len(operand) for operand in operands if isinstance(operand, Vector)}
        if len(lengths) != 1:
            raise invalid(f"{operands} are not vectors of one length", "Make each with a dtype such as T.float16x2.")
        columns = [each if isinstance(each, Vector) else (each,) * min(lengths) for each in operands]
        return Vector(map(function, *columns))

    return apply


class Vector(tuple[Any, ...]):
    __slots__ = ()

    __add__ = __radd__ = lanewise(operator.add)
    __mul__ = __rmul__ = lanewise(operator.mul)
    __sub__, __truediv__, __neg__ = lanewise(operator.sub), lanewise(operator.truediv), lanewise(operator.neg)


add2, sub2, mul2, fma2 = lanewise(operator.add), lanewise(operator.sub), lanewise(operator.mul), lanewise(scalars.fma)
max2, min2, abs2 = lanewise(scalars.max), lanewise(scalars.min), lanewise(scalars.abs)


def Broadcast(value: object, lanes: object) -> Vector:
    return Vector((snapshot(values.as_value(value)),) * values.static(lanes, "the number of lanes"))


@dataclass(frozen=True)
class VectorType:
    """Calling it makes a vector of its lanes' values, or of one value for all."""

    element: dtypes.dtype
    lanes: int

    @staticmethod
    def named(name: object) -> VectorType | None:
        match = re.fullmatch(r"(\w+)x(2|4|8|16|32)", str(name))
        return VectorType(dtypes.dtype(match[1]), int(match[2])) if match and dtypes.is_name(match[1]) else None

    def __str__(self) -> str:
        return f"{self.element}x{self.lanes}"

    def __call__(self, *items: Any) -> Vector:
        items = tuple(items[0]) if len(items) == 1 and isinstance(items[0], Vector) else items
        if len(items) not in (1, self.lanes):
            raise invalid(f"{self} got {len(items)} values", f"Give {self.lanes}, or one for all lanes.")
        return Vector(map(self.element, items * (self.lanes // len(items))))


class VectorTile(Tile):
    """A buffer of vectors: one of scalars, with a last axis for the lanes."""

    def __getitem__(self, key: object) -> Any:
        keys = key if isinstance(key, tuple) else (key,)
        return Vector(Tile.__getitem__(self, (*keys, lane)) for lane in range(self.buffer.extents[-1]))

    def __setitem__(self, key: object, value: Any) -> None:
        items = VectorType(self.dtype, self.buffer.extents[-1])(value)
        for place, item in zip(self[key], items, strict=True):
            self.write(place.indices, item)


def extract_lane(vector: Vector, lane: object) -> Value:
    position = values.static(lane, "a vector's lane")
    if not 0 <= position < len(vector):
        raise invalid(f"a vector of {len(vector)} has no lane {position}", "Count its lanes from 0.")
    return +vector[position]  # type: ignore[no-any-return]


def regrouped(items: Sequence[object], kind: dtypes.dtype) -> Vector:
    """The same bits, as values of another dtype."""
    parts = [values.as_value(item) for item in items]
    width, wanted = parts[0].dtype.bits, kind.bits
    if width == wanted:
        return Vector(scalars.reinterpret(part, kind) for part in parts)
    wide, narrow = dtypes.dtype(unsigned(max(width, wanted, 8)).name), dtypes.dtype(unsigned(max(wanted, 8)).name)
    words = [wide(scalars.reinterpret(part, unsigned(max(width, 8)).name)) for part in parts]
    if width > wanted:
        pieces = [word >> shift for word in words for shift in range(0, width, wanted)]
    else:
        count = wanted // width
        groups = [words[start : start + count] for start in range(0, len(words), count)]
        pieces = [functools.reduce(operator.or_, (w << n * width for n, w in enumerate(group))) for group in groups]
    return Vector(scalars.reinterpret(narrow(piece), kind) for piece in pieces)


def _bits(items: Sequence[object]) -> int:
    return sum(values.as_value(item).dtype.bits for item in items)


def reinterpret(value: object, dtype: object, *, span: object = None) -> Any:
    """The same bits as another dtype of that size. The arguments may come in either order."""
    if isinstance(dtype, Box | Vector) or values.is_scalar(dtype):
        value, dtype = dtype, value
    if isinstance(dtype, str) and dtype == "handle":
        return value  # TVM's programs pass a null handle to T.attr.
    if isinstance(value, Box):
        value = Vector(_consecutive(value, math.prod(e.high for e in value.extents) * value.dtype.bits))
    wanted = VectorType.named(dtype)
    if wanted is None and not isinstance(value, Vector):
        return scalars.reinterpret(value, dtype)
    items, kind = value if isinstance(value, Vector) else [value], wanted or VectorType(dtypes.dtype(dtype), 1)
    if _bits(items) != kind.lanes * kind.element.bits:
        raise invalid(f"cannot reinterpret {_bits(items)} bits as {dtype}", "Choose a dtype of that size.")
    result = regrouped(items, kind.element)
    return result if wanted else result[0]


def _consecutive(place: object, bits: int) -> list[Element]:
    """The elements that so many bits cover, along the last axis from the start of a buffer, slice or element."""
    box = as_box(place, "A wide access")
    if bits % box.dtype.bits:
        raise invalid(f"{bits} bits are not whole elements of {box!r}", "Use T.view to get narrower elements.")
    *outer, start = box.origin
    return [Element(box.tile, (*outer, start + step)) for step in range(bits // box.dtype.bits)]


def wide_load(bits: int) -> Callable[..., Any]:
    def load(src: object, pred: object = None) -> Any:
        """Gives uint32 words, which are 0 where `pred` is false."""
        words = regrouped(_consecutive(src, bits), dtypes.dtype("uint32"))
        words = words if pred is None else Vector(scalars.if_then_else(pred, word, 0) for word in words)
        return words if bits > 32 else words[0]

    return load


def wide_store(bits: int) -> Callable[..., None]:
    def store(dst: object, value: object, pred: object = None) -> None:
        places, items = _consecutive(dst, bits), value if isinstance(value, Vector) else [snapshot(value)]
        if _bits(items) != bits:
            raise invalid(f"a store of {bits} bits got {_bits(items)}", "Pass a value of that size.")
        parts, branch = regrouped(items, places[0].tile.dtype), Branch(current(), True if pred is None else pred)
        if branch.then():
            for place, part in zip(places, parts, strict=True):
                place.tile.write(place.indices, part)
        branch.otherwise()
        branch.close()

    return store


def load_read_only(place: object) -> Value:
    """`T.__ldg`. The compiler knows itself which tensors a kernel only reads."""
    box = as_box(place, "T.__ldg")
    return Element(box.tile, box.origin)
