"""Finds the loads that may run ahead of the code around them.

A stream is a copy that fills a whole shared buffer from a tensor that the kernel never writes, at a place that can be
computed without the kernel's other work. Every other access to the buffer follows a stream in the same body, so the
buffer carries nothing from one filling to the next. A gather, which is a parallel loop that does nothing but fill the
buffer with loaded elements and zeros, can be a stream too. So can a load that meets these conditions only within its
own loop. No producer can take either, but the block's own threads can run them some iterations ahead.
"""

from __future__ import annotations

import collections
import dataclasses
from dataclasses import dataclass

from tilebridge.core.copy_engines import BulkEngine, BulkPlan
from tilebridge.core.effects import accesses, own_accesses
from tilebridge.core.ir import (
    TILE_STATEMENTS,
    TRUE,
    Assert,
    Body,
    Buffer,
    Copy,
    Expr,
    For,
    If,
    Kernel,
    Let,
    Load,
    Op,
    Parallel,
    Space,
    Stmt,
    Store,
    Var,
    const,
    is_op,
    walk,
)
from tilebridge.core.ir.scheduled import RingOp
from tilebridge.core.passes.context import Context
from tilebridge.core.passes.divergence import exits

_SELF_CONTAINED = (*TILE_STATEMENTS, Let, Store, If, For, Assert)


@dataclass(frozen=True)
class Stream:
    copy: Copy | Parallel
    buffer: Buffer
    users: tuple[Stmt, ...]
    """The later statements of the same body that use what it loads."""
    loop: For | None
    """The nearest pipelined loop around it."""
    confined: str | None = None
    """Why it cannot start before its loop does."""

    def plan(self, engine: BulkEngine, context: Context) -> BulkPlan | str:
        if self.confined:
            return f"not loaded by a producer: {self.confined}"
        return engine.plan(self.copy, context) if isinstance(self.copy, Copy) else "no bulk load: it is a gather"


def is_load(stmt: Stmt) -> bool:
    """Whether it is a copy from global to shared memory that converts nothing."""
    if type(stmt) is not Copy:
        return False
    source, dest = stmt.source.buffer, stmt.dest.buffer
    return source.space is Space.GLOBAL and dest.space is Space.SHARED and source.dtype is dest.dtype


def masked_load(value: Expr) -> tuple[Load, Expr] | None:
    """The load and its mask, if the value is an element of a tensor or else zero."""
    is_masked = is_op(value, Op.SELECT) and value.args[2] is const(0, value.dtype)
    mask, load = value.args[:2] if is_masked else (TRUE, value)
    return (load, mask) if isinstance(load, Load) and load.buffer.space is Space.GLOBAL else None


def gathered(stmt: Stmt) -> Buffer | None:
    """The shared buffer that the statement fills, if it is a gather."""
    if type(stmt) is not Parallel or not stmt.body or not isinstance(store := stmt.body[-1], Store):
        return None
    fills = store.buffer.space is Space.SHARED and (store.indices, store.buffer.shape) == (stmt.vars, stmt.extents)
    is_plain = all(isinstance(inner, Let) for inner in stmt.body[:-1]) and masked_load(store.value) is not None
    return store.buffer if fills and is_plain else None


class _Finder:
    def __init__(self, scope: Body, context: Context, gathers: bool) -> None:
        self.context = context
        self.gathers = gathers
        self.written = context.effects(*scope).writes
        self.unforeseeable: set[Var] = {context.thread}
        self.found: dict[Buffer, list[Stream]] = collections.defaultdict(list)

    def _is_foreseeable(self, value: Expr, own: frozenset[Var] = frozenset()) -> bool:
        return self.unforeseeable.isdisjoint(value.free - own) and all(
            load.buffer.space is Space.GLOBAL and self.context.storage(load.buffer) not in self.written
            for load in walk.loads([value])
        )

    def _obstacle(self, copy: Copy | Parallel, foreseeable: bool) -> str | None:
        if isinstance(copy, Copy) and not copy.dest.is_whole:
            return f"it fills only part of {copy.dest.buffer.name}"
        for source in (access.buffer for access in accesses([copy]) if access.buffer.space is Space.GLOBAL):
            if self.context.storage(source) in self.written:
                return f"the kernel may write to {source.name}"
        inside = list(walk.statements([copy]))
        own = frozenset(walk.bound_within([copy]))
        values = [value for stmt in inside for value in walk.expressions(stmt)]
        foreseeable = foreseeable and all(self._is_foreseeable(value, own) for value in values)
        return None if foreseeable else "whether or where it loads depends on the kernel's own results"

    def visit(self, body: Body, loop: For | None, reachable: bool) -> None:
        for place, stmt in enumerate(body):
            foreseeable = reachable and all(map(self._is_foreseeable, walk.expressions(stmt)))
            if not (foreseeable and isinstance(stmt, Let | For)):
                self.unforeseeable.update(walk.bound(stmt))
            if isinstance(stmt, Copy | Parallel) and (buffer := self._filled(stmt, loop)):
                obstacle = self._obstacle(stmt, foreseeable)
                if obstacle and not (self.gathers and loop and self._runs_ahead_within(loop, stmt)):
                    self.refuse(stmt, loop, obstacle)
                else:
                    users = self._users(buffer, body[place + 1 :], loop)
                    self.found[buffer].append(Stream(stmt, buffer, users, loop, obstacle))
            steady = isinstance(stmt, If) or (isinstance(stmt, For) and not exits(stmt.body))
            pipelined = stmt if isinstance(stmt, For) and stmt.stages is not None else loop
            for inner in walk.bodies(stmt):
                self.visit(inner, pipelined, foreseeable and steady)

    def _runs_ahead_within(self, loop: For, copy: Copy | Parallel) -> bool:
        """Whatever precedes the loop is done by then. What it waits for might not be, so it must wait for nothing."""
        if copy not in loop.body or not all(isinstance(stmt, _SELF_CONTAINED) for stmt in walk.statements(loop.body)):
            return False
        inner = _Finder((loop,), self.context, gathers=True)
        for stmt in loop.body[: loop.body.index(copy)]:
            if not (isinstance(stmt, Let) and inner._is_foreseeable(stmt.value)):
                inner.unforeseeable.update(walk.bound(stmt))
        return inner._obstacle(copy, foreseeable=True) is None

    def _filled(self, stmt: Stmt, loop: For | None) -> Buffer | None:
        if isinstance(stmt, Copy):
            return stmt.dest.buffer if is_load(stmt) else None
        return gathered(stmt) if self.gathers and loop else None

    def _users(self, buffer: Buffer, later: Body, loop: For | None) -> tuple[Stmt, ...]:
        users = []
        for stmt in later:
            if self._filled(stmt, loop) is buffer and (not isinstance(stmt, Copy) or stmt.dest.is_whole):
                break
            if self.context.effects(stmt).touches(buffer):
                users.append(stmt)
        return tuple(users)

    def refuse(self, copy: Stmt, loop: For | None, reason: str) -> None:
        if loop is not None:
            self.context.note(copy.span, f"not prefetched: {reason}")


def find_streams(kernel: Kernel, context: Context, gathers: bool = False) -> list[Stream]:
    """With `gathers`, also those that only the block's own threads can run ahead."""
    finder = _Finder(kernel.body, context, gathers)
    finder.visit(kernel.body, None, not exits(kernel.body))
    touching: dict[Buffer, set[Stmt]] = collections.defaultdict(set)
    viewed = set()
    for stmt in walk.statements(kernel.body):
        for access in own_accesses(stmt):
            touching[access.buffer.storage].add(stmt)
            viewed |= {access.buffer, access.buffer.base} if access.buffer.base else set()
    streams = []
    for buffer, found in finder.found.items():
        copies = set(walk.statements(stream.copy for stream in found))
        users = {stmt for stream in found for stmt in walk.statements(stream.users)}
        contained = touching[buffer] <= copies | users and copies.isdisjoint(users)
        if contained and buffer not in viewed and all(stream.users for stream in found):
            streams += found
        else:
            for stream in found:
                finder.refuse(
                    stream.copy, stream.loop, f"{buffer.name} is not used just between this load and the next"
                )
    return streams


def trial_streams(kernel: Kernel, context: Context) -> list[Stream]:
    """Those of a kernel that may yet be discarded. It leaves no notes."""
    return find_streams(kernel, dataclasses.replace(context, notes=[]))


def takes_one_slot_each(body: Body) -> bool:
    """Whether an iteration uses one slot of each of its rings, unconditionally.

    The producer can then deliver them all, so the consumers may wait for them in any order.
    """
    turns = collections.Counter((stmt.ring, stmt.turn) for stmt in walk.statements(body) if isinstance(stmt, RingOp))
    return len(turns) == turns.total() == sum(isinstance(stmt, RingOp) for stmt in body)
