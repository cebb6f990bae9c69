"""Lets `rows % M` be a box where the last tile is ragged, by showing that the rows that wrap round are never used.

Such a load is imported as if masked by `rows < M`, which spoils the other rows. `are_unused` then follows the spoilt
part through products and elementwise loops, and requires that every store leaves out just that part. If not, the kernel
is imported again as it is written.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tilebridge.core.effects import Mode, own_accesses
from tilebridge.core.ir import (
    ZERO,
    Atomic,
    Body,
    Buffer,
    Copy,
    Expr,
    Gemm,
    Op,
    Parallel,
    Space,
    Stmt,
    Store,
    is_op,
    walk,
)
from tilebridge.frontends.triton import boxes
from tilebridge.frontends.triton.builder import Builder
from tilebridge.frontends.triton.values import Value


class Spoilt(NamedTuple):
    """The elements of a buffer whose index on `axis` is `extent - origin` or more."""

    axis: int
    origin: Expr
    extent: Expr


def _unclamped(builder: Builder, value: Expr) -> Expr:
    """Without the clamps that only tell the ranges what the guards ensure."""
    while (is_op(value, Op.MIN) or is_op(value, Op.MAX)) and not value.args[1].free:
        if not builder.assumptions.within(value.args[0], value.low, value.high):
            break
        value = value.args[0]
    return value


def unwrapped_box(builder: Builder, pointer: Value, mask: Expr) -> tuple[boxes.Box, list[Spoilt]] | None:
    plain, bounds = {}, {}
    for node in walk.nodes([pointer.expr]):
        if is_op(node, Op.FLOORMOD) and node.args[1].free and builder.assumptions.is_known_at_launch(node.args[1]):
            axes = [axis for axis in pointer.axes if axis in node.free]
            row = _unclamped(builder, node.args[0]) if len(axes) == 1 else ZERO
            origin = walk.substitute(row, dict.fromkeys(axes, ZERO))
            # A row may lack its low digits, which stand outside the remainder.
            steps = [axis // radix * radix for axis in axes for radix in (1, 4, 8, 16)]
            if row - origin in steps and axes[0] not in bounds and builder.assumptions.within(origin, 0, boxes.LONGEST):
                plain[node], bounds[axes[0]] = row, origin + axes[0] < node.args[1]
    if not plain or not mask.free.isdisjoint(bounds):
        return None
    for bound in bounds.values():
        mask &= bound
    box = boxes.recover(builder, pointer.holding(walk.substitute(pointer.expr, plain)), mask, explain=False)
    if box is None:
        return None
    rank, region = len(box.axes), box.region
    sides = zip(box.axes, region.origin[-rank:], region.buffer.shape[-rank:], strict=True)
    spoilt = [Spoilt(place, origin, extent) for place, (axis, origin, extent) in enumerate(sides) if axis in bounds]
    fixed = {*builder.parameters.blocks, *builder.assumptions.sample}
    return (box, spoilt) if all(each.origin.free <= fixed and each.extent.free for each in spoilt) else None


def _leaves_out(buffer: Buffer, indices: Sequence[Expr], step: Expr, spoilt: Spoilt) -> bool:
    pairs = zip(indices, buffer.shape, strict=True)
    return any(index is spoilt.origin + step and extent is spoilt.extent for index, extent in pairs)


def _spread(
    stmt: Stmt, buffer: Buffer, indices: Sequence[Expr], spoilt: Spoilt
) -> Iterator[tuple[Buffer, Spoilt] | None]:
    """What a statement that reads the buffer spoils in turn. None stands for something that shows."""
    if isinstance(stmt, Gemm):
        for side, (region, flipped) in enumerate(((stmt.a, stmt.transpose_a), (stmt.b, stmt.transpose_b))):
            if region.buffer is buffer:
                yield (stmt.c.buffer, spoilt._replace(axis=side)) if spoilt.axis == side ^ flipped else None
    elif isinstance(stmt, Copy):
        at = spoilt.axis - len(indices)
        dest = stmt.dest
        if dest.buffer.space is not Space.GLOBAL or (dest.origin[at], dest.buffer.shape[at]) != spoilt[1:]:
            yield None
    elif isinstance(stmt, Store | Atomic) and indices[spoilt.axis].free:
        step = indices[spoilt.axis]
        if any(index.reads_memory for index in stmt.indices) or step.args:
            yield None
        elif stmt.buffer.space is not Space.GLOBAL and isinstance(stmt, Store) and step in stmt.indices:
            yield stmt.buffer, spoilt._replace(axis=stmt.indices.index(step))
        elif not _leaves_out(stmt.buffer, stmt.indices, step, spoilt) or walk.bound(stmt):
            yield None
    else:
        yield None


def are_unused(body: Body, tiles: Mapping[Buffer, Sequence[Spoilt]]) -> bool:
    statements = [stmt for stmt in walk.statements(body) if not isinstance(stmt, Parallel)]
    reads = [(stmt, access) for stmt in statements for access in own_accesses(stmt) if access.mode is Mode.READ]
    found = [(buffer, spoilt) for buffer, parts in tiles.items() for spoilt in parts]
    for buffer, spoilt in found:
        for stmt, access in reads:
            for spread in _spread(stmt, buffer, access.region.origin, spoilt) if access.buffer is buffer else ():
                if spread is None:
                    return False
                found += [spread] * (spread not in found)
    return True
