"""Copying and filling. The threads share the elements, except those of a local buffer, which each thread has whole."""

from __future__ import annotations

from collections.abc import Sequence

from tilebridge.core import ir
from tilebridge.core.ir import Eviction, Space
from tilebridge.frontends.tile import values
from tilebridge.frontends.tile.allocation import allocate
from tilebridge.frontends.tile.buffers import Box, Element, Tile, as_box, snapshot
from tilebridge.frontends.tile.builder import current
from tilebridge.frontends.tile.loops import for_each
from tilebridge.frontends.tile.positions import invalid


def box_from(start: Element, other: Box) -> Box:
    """The box at a start point with the other operand's extents, aligned at the last axis."""
    buffer = start.tile.buffer
    rank, extents = len(buffer.shape), list(other.extents)
    while len(extents) > rank and ir.ONE in extents:
        extents.remove(ir.ONE)
    if len(extents) > rank:
        raise invalid(f"{start.tile!r} has too few axes for {other!r}", "Slice the larger one, or use T.reshape.")
    overflows = any(e.low > size.high for e, size in zip(reversed(extents), reversed(buffer.shape), strict=False))
    if overflows and buffer.space is not Space.GLOBAL:
        extents = list(other.squeezed)
    return Box(start.tile, start.origin, (ir.ONE,) * (rank - len(extents)) + tuple(extents))


def pair(first: object, second: object, what: str) -> tuple[Box, Box]:
    """Two operands as boxes. One that is a start point takes its extents from the other."""
    a, b = as_box(first, what), as_box(second, what)
    return box_from(first, b) if isinstance(first, Element) else a, box_from(second, a) if isinstance(
        second, Element
    ) else b


def common_extents(a: Box, b: Box) -> tuple[ir.Expr, ...] | None:
    """The extents over which two boxes correspond. Where one is dynamic, the shorter counts."""
    pairs = list(zip(a.squeezed, b.squeezed, strict=False))
    if len(a.squeezed) != len(b.squeezed) or any(x is not y and not x.free and not y.free for x, y in pairs):
        return None
    return tuple(ir.minimum(x, y) for x, y in pairs)


def is_shared_work(*boxes: Box) -> bool:
    return not current().in_parallel and all(box.space is not Space.LOCAL for box in boxes)


def _transfer(source: Box, dest: Box, shared: bool, bulk: bool = False, eviction: Eviction = Eviction.NORMAL) -> None:
    if (extents := common_extents(source, dest)) is None:
        hint = "Slice one to the other's shape, or give a start point such as `A[i, j]`. Axes of size 1 do not count."
        raise invalid(f"cannot copy {source!r} to {dest!r}: the shapes differ", hint)
    if ir.ZERO in extents:
        return
    if shared and source.is_region and dest.is_region:
        current().emit(ir.Copy(source.region("T.copy"), dest.region("T.copy"), bulk, eviction))
    else:
        for_each(extents, lambda at: dest.tile.write(dest.element(at), source.at(at)), shared)


def copy(
    src: object,
    dst: object,
    *,
    coalesced_width: int | None = None,
    disable_tma: bool = False,
    eviction_policy: str | None = None,
    prefer_instruction: str | None = None,
    annotations: object = None,
    loop_layout: object = None,
) -> None:
    """Copies a buffer or a slice, converting the dtype. `A[i, j]` is a start point, sized by the other operand."""
    current().kernel("T.copy")
    policies = {policy.value: policy for policy in Eviction}
    if eviction_policy is not None and eviction_policy not in policies:
        raise invalid(f"T.copy cannot use eviction_policy={eviction_policy!r}", f"It takes {', '.join(policies)}.")
    if isinstance(src, Element) and isinstance(dst, Element):
        dst.tile.write(dst.indices, src)
    else:
        source, dest = pair(src, dst, "T.copy")
        _transfer(
            source,
            dest,
            is_shared_work(source, dest),
            not disable_tma,
            policies[eviction_policy or Eviction.NORMAL.value],
        )


def _fill(box: Box, value: object, shared: bool) -> None:
    value = snapshot(values.scalar(value))
    if ir.ZERO not in box.extents:
        for_each(box.squeezed, lambda at: box.tile.write(box.element(at), value), shared)


def fill(buffer: object, value: object, annotations: object = None) -> None:
    current().kernel("T.fill")
    box = as_box(buffer, "T.fill")
    _fill(box, value, is_shared_work(box))


def clear(buffer: object) -> None:
    fill(buffer, 0)


def assign_box(dest: Box, value: object) -> None:
    """`A[i : i + 4] = value`. Like any other assignment, it is done by each thread that reaches it."""
    if isinstance(value, Box | Tile):
        source = as_box(value, "An assignment")
        if source.tile.buffer.storage is dest.tile.buffer.storage:
            staged = allocate("staged", Space.LOCAL, source.shape, source.dtype).whole
            _transfer(source, staged, shared=False)
            source = staged
        _transfer(source, dest, shared=False)
    elif not isinstance(value, Sequence):
        _fill(dest, value, shared=False)
    elif dest.squeezed != (ir.const(len(value)),):
        raise invalid(f"cannot assign {len(value)} values to {dest!r}", "Slice one axis to that length.")
    else:
        for position, item in enumerate([snapshot(item) for item in value]):
            dest.tile.write(dest.element([ir.const(position)]), item)
