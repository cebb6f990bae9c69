"""Small operations of TileLang that are loops or expressions of the others."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tilebridge.core import ir
from tilebridge.core.ir import Space
from tilebridge.core.ir.signals import ThreadCopy
from tilebridge.frontends.tile import dtypes, scalars, values
from tilebridge.frontends.tile.allocation import allocate, allocate_variable
from tilebridge.frontends.tile.buffers import Box, Element, Tile, as_box
from tilebridge.frontends.tile.builder import current
from tilebridge.frontends.tile.copies import copy, is_shared_work
from tilebridge.frontends.tile.loops import for_each
from tilebridge.frontends.tile.positions import invalid
from tilebridge.frontends.tile.values import Value


def _quantifier(combine: Callable[[object, object], Value], neutral: bool) -> Callable[[object], Value]:
    def quantify(buffer: object) -> Value:
        box, result = as_box(buffer, "T.any_of or T.all_of"), allocate_variable("holds", "bool")
        result.store(neutral)
        for_each(box.squeezed, lambda at: result.store(combine(result, box.at(at))), shared=False)
        return result.snapshot()

    return quantify


any_of, all_of = _quantifier(scalars.Or, False), _quantifier(scalars.And, True)


def transpose(src: object, dst: object, annotations: object = None) -> None:
    """Copies with the last two axes swapped."""
    source, dest = as_box(src, "T.transpose"), as_box(dst, "T.transpose")
    swapped = (*source.extents[:-2], *source.extents[:-3:-1])
    if len(source.extents) < 2 or tuple(extent for extent in swapped if extent is not ir.ONE) != dest.squeezed:
        raise invalid(f"cannot transpose {source!r} into {dest!r}", "Allocate it with the last two extents swapped.")
    shared = is_shared_work(source, dest)
    if source.tile.buffer.storage is dest.tile.buffer.storage:
        staged = allocate("staged", Space.FRAGMENT if shared else Space.LOCAL, source.shape, source.dtype)
        copy(source, staged)
        source = staged.whole

    def visit(at: Sequence[ir.Expr]) -> None:
        position = at if ir.ONE in swapped[-2:] else (*at[:-2], at[-1], at[-2])
        dest.tile.write(dest.element(at), source.at(position))

    for_each(dest.squeezed, visit, shared)


def im2col(
    img: Tile,
    col: object,
    nhw_step: Any,
    c_step: Any,
    kernel: int,
    stride: int,
    dilation: int,
    pad: int,
    **hints: object,
) -> None:
    """Tile (`nhw_step`, `c_step`) of the matrix whose rows are output pixels, and whose columns are (y, x, channel)."""
    dest = as_box(col, "T.im2col")
    if not isinstance(img, Tile) or len(img.shape) != 4 or len(dest.squeezed) != 2:
        raise invalid(f"T.im2col cannot unfold {img!r} into {dest!r}", "It takes a whole NHWC tensor and a matrix.")
    _, height, width, channels = img.shape
    rows, columns = ((size + 2 * pad - dilation * (kernel - 1) - 1) // stride + 1 for size in (height, width))

    def visit(at: Sequence[ir.Expr]) -> None:
        pixel, depth = (
            step * values.size(extent) + values.index(offset)
            for step, extent, offset in zip((nhw_step, c_step), dest.squeezed, at, strict=True)
        )
        tap = depth // channels
        y = pixel // columns % rows * stride + tap // kernel * dilation - pad
        x = pixel % columns * stride + tap % kernel * dilation - pad
        # A tap past the window's last is sent outside the tensor, where loads give 0.
        image = scalars.if_then_else(tap < kernel * kernel, pixel // (rows * columns), -1)
        dest.tile.write(dest.element(at), img[image, y, x, depth % channels])

    for_each(dest.squeezed, visit, is_shared_work(dest))


def dp4a(A: object, B: object, C: object) -> None:
    """Adds the dot product of four int8 elements from the starts of `A` and `B` to the int32 at the start of `C`."""
    a, b, c = (as_box(operand, "T.dp4a") for operand in (A, B, C))
    if (a.dtype, b.dtype, c.dtype) != ("int8", "int8", "int32"):
        raise invalid(f"T.dp4a got {a.dtype}, {b.dtype} and {c.dtype}", "It takes int8, int8 and int32.")
    products = [c.dtype(following(a, step)) * c.dtype(following(b, step)) for step in range(4)]
    c.tile.write(c.origin, sum(products, Element(c.tile, c.origin)))


def following(box: Box, step: ir.Expr | int) -> Element:
    """The element so far along the last axis from a box's start."""
    return Element(box.tile, (*box.origin[:-1], box.origin[-1] + step))


@dataclass(frozen=True, eq=False, repr=False)
class Address(Box):
    writes: bool = True


def access_ptr(base: object, access_type: object = "r", *extents: object, offset: Any = 0, **sizes: object) -> Address:
    """Names a place in a buffer, for `T.ptx_cp_async` and `T.call_extern`. The type is "r", "w" or "rw"."""
    box = as_box(following(as_box(base, "T.access_ptr"), values.offset(offset)), "T.access_ptr")
    return Address(box.tile, box.origin, box.extents, access_type not in ("r", 1))


def address_of(base: object) -> Address:
    return access_ptr(base, "rw")


def ptx_cp_async(dst: object, src: object, count: object, predicate: object = True) -> None:
    """This thread copies `count` consecutive elements, or writes zeros where `predicate` is false."""
    dest, source = as_box(dst, "T.ptx_cp_async"), as_box(src, "T.ptx_cp_async")
    if dest.dtype != source.dtype:
        raise invalid(f"T.ptx_cp_async cannot copy {source.dtype} to {dest.dtype}", "Use T.copy to convert.")

    def visit(at: Sequence[ir.Expr]) -> None:
        item = scalars.if_then_else(predicate, following(source, at[0]), source.dtype(0))
        dest.tile.write(following(dest, at[0]).indices, item)

    length = ir.const(values.static(count, "the length of a copy"))
    ends = [Box(box.tile, box.origin, (*(ir.ONE for _ in box.origin[1:]), length)) for box in (source, dest)]
    is_load = (source.space, dest.space) == (ir.Space.GLOBAL, ir.Space.SHARED) and not current().in_parallel
    if is_load and length.low > 0 and all(box.is_region for box in ends):
        from_, to = (box.region("T.ptx_cp_async") for box in ends)
        current().emit(ThreadCopy(from_, to, values.condition(predicate)))
    else:
        for_each([length], visit, shared=False)


def evaluate(value: object) -> None:
    """An operation's effect has been traced by the time its result gets here."""
    current()


def find_first_set(value: object) -> Value:
    """`T.__ffs`: one more than the position of the lowest set bit, or 0."""
    bits = values.as_value(value)
    bits = dtypes.dtype(f"uint{max(bits.dtype.bits, 32)}")(bits)
    return dtypes.dtype("int32")(bits.dtype.bits - scalars.clz(bits & -bits))


def asinh(x: object) -> Value:
    size = scalars.abs(values.widened(x))
    near = scalars.log1p(size + size * size / (1 + scalars.sqrt(size * size + 1)))
    return values.like(x, scalars.copysign(scalars.if_then_else(size > 1e9, _log_twice(size), near), x))


def acosh(x: object) -> Value:
    above = values.widened(x) - 1
    near = scalars.log1p(above + scalars.sqrt(above) * scalars.sqrt(above + 2))
    return values.like(x, scalars.if_then_else(above > 1e9, _log_twice(above + 1), near))


def _log_twice(x: Value) -> Value:
    return scalars.log(x) + x.dtype(math.log(2))


def atanh(x: object) -> Value:
    wide = values.widened(x)
    return values.like(x, (scalars.log1p(wide) - scalars.log1p(-wide)) / 2)


def ldexp(x: object, exponent: Any) -> Value:
    """In three steps, so that no factor overflows where the result does not."""
    wide = values.widened(x)
    fraction, bias = (52, 1023) if wide.dtype.bits == 64 else (23, 127)
    whole = dtypes.dtype(f"int{wide.dtype.bits}")(scalars.clamp(exponent, 3 - 3 * bias, 3 * bias))
    for part in (whole // 3, (whole + 1) // 3, (whole + 2) // 3):
        wide = wide * scalars.reinterpret(part + bias << fraction, wide.dtype)
    return values.like(x, wide)


def clamp_symmetric(x: object, limit: object) -> Value:
    """`x` within `-limit` to `limit`. A NaN in either stays."""
    value = values.as_value(x)
    bound = value.dtype(limit)
    clamped = scalars.copysign(scalars.min(abs(value), abs(bound)), value)
    return scalars.if_then_else(scalars.isnan(value) | scalars.isnan(bound), value + bound, clamped)


def nextafter(x: object, towards: object) -> Value:
    """A step in the dtype of `x`, if that is a float. The direction is found before `towards` is rounded to it."""
    start, end = (Value(each) for each in values.promote([x, towards])[0])
    if not start.stored.is_float:
        raise invalid(f"T.nextafter needs floats, not {start.dtype}", "Add or subtract 1.")
    own = x if isinstance(x, Value) and x.stored.is_float else start
    kind, whole = own.dtype, dtypes.dtype(f"int{own.dtype.bits}")
    stepped = scalars.reinterpret(own, whole) + whole(scalars.if_then_else((start < end) == (start > 0), 1, -1))
    least = scalars.copysign(scalars.reinterpret(whole(1), kind), end)
    moved = scalars.if_then_else(start == 0, least, scalars.reinterpret(stepped, kind))
    unordered = scalars.isnan(start) | scalars.isnan(end)
    return scalars.if_then_else(unordered, kind(start + end), scalars.if_then_else(start == end, kind(end), moved))
