"""Rewrites each shuffle into those that the target has.

Needs the thread level. Ensures that every `Shuffle` has the mode and size of a rule: a narrower value is widened, a
wider one crosses in parts, and a mode that is missing becomes an indexed read. On a target with no shuffles at all,
`shuffle_through_memory` has removed them at tile level, before barriers were placed.
"""

from __future__ import annotations

import dataclasses
import functools

from tilebridge.core.errors import UnsupportedError
from tilebridge.core.ir import (
    Body,
    Expr,
    Kernel,
    Let,
    Shuffle,
    ShuffleMode,
    Space,
    Stmt,
    Store,
    Var,
    bitcast,
    cast,
    index,
    select,
    walk,
)
from tilebridge.core.ir.dtypes import unsigned
from tilebridge.core.passes.context import Context
from tilebridge.core.passes.divergence import Divergence
from tilebridge.core.target import Machine, Target


def source_lane(stmt: Shuffle, own: Expr, lanes: int) -> Expr:
    """The lane of the wave that lane `own` reads."""
    given, start = index(stmt.lane), own // stmt.width * stmt.width
    if stmt.mode is ShuffleMode.INDEX:
        return start + given % stmt.width
    distance = select((given >= 0) & (given < lanes), given % lanes, 0)
    if stmt.mode is ShuffleMode.UP:
        return select(own - distance >= start, own - distance, own)
    other = own ^ distance if stmt.mode is ShuffleMode.XOR else own + distance
    return select(other < start + stmt.width, other, own)


def _check_width(stmt: Shuffle, target: Target) -> None:
    if stmt.width > target.lanes:
        message = f"a shuffle of width {stmt.width} is wider than the {target.lanes} lanes of {target.name}"
        raise UnsupportedError(message, stmt.span, f"Use a width of at most {target.lanes}.")


def shuffle_through_memory(kernel: Kernel, context: Context) -> Kernel:
    """Needs the tile level. Where the target has no shuffles, ensures that the kernel has none."""
    if context.machine.shuffles or not any(isinstance(stmt, Shuffle) for stmt in walk.statements(kernel.body)):
        return kernel
    target, thread, divergent = context.target, kernel.thread, Divergence(kernel, context).divergent

    def exchange(stmt: Stmt) -> Body | None:
        if not isinstance(stmt, Shuffle):
            return None
        _check_width(stmt, target)
        if stmt in divergent:
            message = f"{target.name} shuffles through shared memory, which needs all threads of the block"
            raise UnsupportedError(message, stmt.span, "Move the shuffle out of code that only some threads reach.")
        slots = context.temporary("exchange", stmt.value.dtype, Space.SHARED, (kernel.threads,), stmt.span)
        source = thread // target.lanes * target.lanes + source_lane(stmt, thread % target.lanes, target.lanes)
        received = slots[select(source < kernel.threads, source, thread)]
        return Store(slots, (thread,), stmt.value, span=stmt.span), Let(stmt.result, received, span=stmt.span)

    return dataclasses.replace(kernel, body=walk.transform(kernel.body, exchange))


def _legalise(stmt: Stmt, thread: Var, machine: Machine) -> Body | None:
    if not isinstance(stmt, Shuffle):
        return None
    dtype, lanes = stmt.value.dtype, machine.target.lanes
    _check_width(stmt, machine.target)
    sizes = [rule.bits for rule in machine.shuffles if stmt.mode in rule.modes]
    if not sizes and stmt.mode is not ShuffleMode.INDEX:
        lane = source_lane(stmt, thread % lanes, lanes)
        indexed = dataclasses.replace(stmt, mode=ShuffleMode.INDEX, lane=lane, width=lanes)
        return _legalise(indexed, thread, machine) or (indexed,)
    if not sizes:
        raise UnsupportedError(f"{machine.target.name} has no shuffles", stmt.span, "Exchange through shared memory.")
    if dtype.bits in sizes:
        return None
    word, bits = unsigned(sizes[0]), unsigned(dtype.bits)
    parts = {shift: Var(stmt.result.name, word) for shift in range(0, dtype.bits, word.bits)}
    whole = bitcast(stmt.value, bits)
    moves = [dataclasses.replace(stmt, result=part, value=cast(whole >> shift, word)) for shift, part in parts.items()]
    joined = functools.reduce(Expr.__or__, (cast(part, bits) << shift for shift, part in parts.items()))
    return (*moves, Let(stmt.result, bitcast(joined, dtype), span=stmt.span))


def legalise_shuffles(kernel: Kernel, context: Context) -> Kernel:
    body = walk.transform(kernel.body, lambda stmt: _legalise(stmt, kernel.thread, context.machine))
    return kernel if body == kernel.body else dataclasses.replace(kernel, body=body)
