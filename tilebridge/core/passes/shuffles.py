"""Rewrites each shuffle into those that the target has.

Needs the thread level. Ensures that every `Shuffle` has the mode and size of a rule: a narrower value is widened, a
wider one crosses in parts, a mode that is missing becomes an indexed read, and a missing ballot several. On a target
with no shuffles at all, `shuffle_through_memory` has removed them at tile level, before barriers were placed.
"""

from __future__ import annotations

import dataclasses
import functools

from tilebridge.core.errors import UnsupportedError
from tilebridge.core.ir import (
    TRUE,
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
    const,
    index,
    select,
    walk,
)
from tilebridge.core.ir.dtypes import uint32, uint64, unsigned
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


def _is_voter(stmt: Shuffle, other: Expr, threads: int, lanes: int) -> Expr:
    """Whether the thread `other`, of this thread's wave, takes part."""
    named = TRUE if stmt.mask is None else (cast(stmt.mask, uint64) >> cast(other % lanes, uint64) & 1) > 0
    return named & (other < threads)


def _ballot_by_shuffles(stmt: Shuffle, thread: Var, threads: int, lanes: int) -> Body:
    """A butterfly where all lanes of the group take part, else a read from each that does."""
    own, first = thread % stmt.width, thread // stmt.width * stmt.width
    bit = Var("bit", uint32)
    body: list[Stmt] = [Let(bit, cast(stmt.value > 0, uint32) << cast(own, uint32), span=stmt.span)]
    votes: Expr = bit
    is_whole = stmt.mask is None and threads % stmt.width == 0
    for step in range(stmt.width.bit_length() - 1 if is_whole else stmt.width):
        source = (
            const(1 << step) if is_whole else select(_is_voter(stmt, first + step, threads, lanes), const(step), own)
        )
        mode, sent = (ShuffleMode.XOR, votes) if is_whole else (ShuffleMode.INDEX, bit)
        body.append(read := dataclasses.replace(stmt, result=Var("votes", uint32), mode=mode, value=sent, lane=source))
        votes |= read.result
    return (*body, Let(stmt.result, votes, span=stmt.span))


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
        if stmt.mode is ShuffleMode.BALLOT:
            group = [thread // stmt.width * stmt.width + lane for lane in range(stmt.width)]
            votes = [_is_voter(stmt, other, kernel.threads, target.lanes) & (slots[other] > 0) for other in group]
            received = functools.reduce(Expr.__or__, (cast(vote, uint32) << lane for lane, vote in enumerate(votes)))
        else:
            source = thread // target.lanes * target.lanes + source_lane(stmt, thread % target.lanes, target.lanes)
            received = slots[select(source < kernel.threads, source, thread)]
        return Store(slots, (thread,), stmt.value, span=stmt.span), Let(stmt.result, received, span=stmt.span)

    return dataclasses.replace(kernel, body=walk.transform(kernel.body, exchange))


def _legalise(stmt: Stmt, kernel: Kernel, machine: Machine) -> Body | None:
    if not isinstance(stmt, Shuffle):
        return None
    dtype, lanes = stmt.value.dtype, machine.target.lanes
    _check_width(stmt, machine.target)
    sizes = [rule.bits for rule in machine.shuffles if stmt.mode in rule.modes]
    if not sizes and stmt.mode is ShuffleMode.BALLOT:
        steps = _ballot_by_shuffles(stmt, kernel.thread, kernel.threads, lanes)
        return walk.transform(steps, lambda step: _legalise(step, kernel, machine))
    if not sizes and stmt.mode is not ShuffleMode.INDEX:
        lane = source_lane(stmt, kernel.thread % lanes, lanes)
        indexed = dataclasses.replace(stmt, mode=ShuffleMode.INDEX, lane=lane, width=lanes)
        return _legalise(indexed, kernel, machine) or (indexed,)
    if not sizes:
        raise UnsupportedError(f"{machine.target.name} has no shuffles", stmt.span, "Exchange through shared memory.")
    if dtype.bits in sizes or stmt.mode is ShuffleMode.BALLOT:
        return None
    word, bits = unsigned(sizes[0]), unsigned(dtype.bits)
    parts = {shift: Var(stmt.result.name, word) for shift in range(0, dtype.bits, word.bits)}
    whole = bitcast(stmt.value, bits)
    moves = [dataclasses.replace(stmt, result=part, value=cast(whole >> shift, word)) for shift, part in parts.items()]
    joined = functools.reduce(Expr.__or__, (cast(part, bits) << shift for shift, part in parts.items()))
    return (*moves, Let(stmt.result, bitcast(joined, dtype), span=stmt.span))


def legalise_shuffles(kernel: Kernel, context: Context) -> Kernel:
    body = walk.transform(kernel.body, lambda stmt: _legalise(stmt, kernel, context.machine))
    return kernel if body == kernel.body else dataclasses.replace(kernel, body=body)
