"""The operations that only make or rearrange indices."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

from tilebridge.core import loops
from tilebridge.core.ir import ONE, ZERO, Expr, Space, cast, select
from tilebridge.core.ir.dtypes import int32
from tilebridge.frontends.triton.builder import Builder, handles
from tilebridge.frontends.triton.mlir import Operation
from tilebridge.frontends.triton.pointers import alike
from tilebridge.frontends.triton.values import Value


def _moved(value: Value, indices: Sequence[Expr], axes: tuple[Expr, ...]) -> Value:
    return dataclasses.replace(value, expr=value.at(indices), axes=axes)


def reshaped(builder: Builder, value: Value, shape: Sequence[int]) -> Value:
    axes = builder.axes(shape)
    number = loops.flatten(axes)
    digits = [number // math.prod(value.shape[place + 1 :]) % extent for place, extent in enumerate(value.shape)]
    return _moved(value, digits, axes)


@handles("tt.get_program_id", "tt.get_num_programs")
def _of_grid(builder: Builder, op: Operation) -> Value:
    axis, parameters = op.number("axis"), builder.parameters
    block = parameters.blocks[axis]
    return Value(cast(parameters.grid[axis] if "num" in op.name else block if block.high else ZERO, int32))


@handles("tt.make_range")
def _range(builder: Builder, op: Operation) -> Value:
    axes = builder.axes(op.type.shape)
    return Value(cast(axes[0] + op.number("start"), int32), axes)


@handles("tt.splat", "tt.broadcast")
def _broadcast(builder: Builder, op: Operation, value: Value) -> Value:
    return dataclasses.replace(value, axes=builder.axes(op.type.shape))


@handles("tt.expand_dims")
def _expand(builder: Builder, op: Operation, value: Value) -> Value:
    axes, new = builder.axes(op.type.shape), op.number("axis")
    return _moved(value, axes[:new] + axes[new + 1 :], axes)


@handles("tt.trans")
def _transpose(builder: Builder, op: Operation, value: Value) -> Value:
    axes, order = builder.axes(op.type.shape), op.numbers("order")
    return _moved(value, [axes[order.index(place)] for place in range(len(axes))], axes)


@handles("tt.reshape")
def _reshape(builder: Builder, op: Operation, value: Value) -> Value:
    return reshaped(builder, value, op.type.shape)


@handles("tt.unsplat")
def _unsplat(builder: Builder, op: Operation, value: Value) -> Value:
    return dataclasses.replace(value, axes=())


@handles("tt.join")
def _join(builder: Builder, op: Operation, *halves: Value) -> Value:
    axes, (first, second) = builder.axes(op.type.shape), alike(builder, halves)
    return Value(select(axes[-1] < 1, first.expr, second.expr), axes, first.pointee)


@handles("tt.split")
def _split(builder: Builder, op: Operation, value: Value) -> list[Value]:
    return [_moved(value, (*value.axes[:-1], half), value.axes[:-1]) for half in (ZERO, ONE)]


@handles("tt.cat")
def _concatenate(builder: Builder, op: Operation, *halves: Value) -> Value:
    axes, (first, second) = builder.axes(op.type.shape), alike(builder, halves)
    within = (axes[0] % first.shape[0], *axes[1:])
    return Value(select(axes[0] < first.shape[0], first.at(within), second.at(within)), axes, first.pointee)


@handles("tt.gather")
def _gather(builder: Builder, op: Operation, source: Value, indices: Value) -> Value:
    name, along = op.results[0].name, op.number("axis")
    table = source.holding(builder.whole(source, f"{name}_source", Space.SHARED))
    # An index out of range gives no defined value, but must not reach other memory.
    chosen = builder.integers.lifted(indices.expr) % source.shape[along]
    place = (*indices.axes[:along], chosen, *indices.axes[along + 1 :])
    return builder.computed(_moved(table, place, indices.axes), name)
