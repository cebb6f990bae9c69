"""Finds the loads that may run ahead of the code around them.

A stream is a copy that fills a whole shared buffer from a tensor that the kernel never writes, at a place that can be
computed without the kernel's other work. Every other access to the buffer follows a stream in the same body, so the
buffer carries nothing from one filling to the next.
"""

from __future__ import annotations

import collections
from dataclasses import dataclass

from tilebridge.core.effects import own_accesses
from tilebridge.core.ir import Body, Buffer, Copy, Expr, For, If, Kernel, Let, Space, Stmt, Var, walk
from tilebridge.core.ir.scheduled import RingOp
from tilebridge.core.passes.context import Context
from tilebridge.core.passes.divergence import exits


@dataclass(frozen=True)
class Stream:
    copy: Copy
    users: tuple[Stmt, ...]
    """The later statements of the same body that use what it loads."""
    loop: For | None
    """The nearest pipelined loop around it."""


def is_load(stmt: Stmt) -> bool:
    """Whether it is a copy from global to shared memory that converts nothing."""
    if type(stmt) is not Copy:
        return False
    source, dest = stmt.source.buffer, stmt.dest.buffer
    return source.space is Space.GLOBAL and dest.space is Space.SHARED and source.dtype is dest.dtype


class _Finder:
    def __init__(self, kernel: Kernel, context: Context) -> None:
        self.context = context
        self.written = context.effects(*kernel.body).writes
        self.unforeseeable: set[Var] = {context.thread}
        self.found: dict[Buffer, list[Stream]] = collections.defaultdict(list)

    def _is_foreseeable(self, value: Expr) -> bool:
        return self.unforeseeable.isdisjoint(value.free) and all(
            load.buffer.space is Space.GLOBAL and self.context.storage(load.buffer) not in self.written
            for load in walk.loads([value])
        )

    def _obstacle(self, copy: Copy, foreseeable: bool) -> str | None:
        if not copy.dest.is_whole:
            return f"it fills only part of {copy.dest.buffer.name}"
        if self.context.storage(copy.source.buffer) in self.written:
            return f"the kernel may write to {copy.source.buffer.name}"
        return None if foreseeable else "whether or where it loads depends on the kernel's own results"

    def visit(self, body: Body, loop: For | None, reachable: bool) -> None:
        for place, stmt in enumerate(body):
            foreseeable = reachable and all(map(self._is_foreseeable, walk.expressions(stmt)))
            if not (foreseeable and isinstance(stmt, Let | For)):
                self.unforeseeable.update(walk.bound(stmt))
            if isinstance(stmt, Copy) and is_load(stmt):
                if obstacle := self._obstacle(stmt, foreseeable):
                    self.refuse(stmt, loop, obstacle)
                else:
                    self.found[stmt.dest.buffer].append(Stream(stmt, self._users(stmt, body[place + 1 :]), loop))
            steady = isinstance(stmt, If) or (isinstance(stmt, For) and not exits(stmt.body))
            pipelined = stmt if isinstance(stmt, For) and stmt.stages is not None else loop
            for inner in walk.bodies(stmt):
                self.visit(inner, pipelined, foreseeable and steady)

    def _users(self, copy: Copy, later: Body) -> tuple[Stmt, ...]:
        users = []
        for stmt in later:
            if isinstance(stmt, Copy) and is_load(stmt) and stmt.dest == copy.dest:
                break
            if self.context.effects(stmt).touches(copy.dest.buffer):
                users.append(stmt)
        return tuple(users)

    def refuse(self, copy: Copy, loop: For | None, reason: str) -> None:
        if loop is not None:
            self.context.note(copy.span, f"not prefetched: {reason}")


def find_streams(kernel: Kernel, context: Context) -> list[Stream]:
    finder = _Finder(kernel, context)
    finder.visit(kernel.body, None, not exits(kernel.body))
    touching: dict[Buffer, set[Stmt]] = collections.defaultdict(set)
    viewed = set()
    for stmt in walk.statements(kernel.body):
        for access in own_accesses(stmt):
            touching[access.buffer.storage].add(stmt)
            viewed |= {access.buffer, access.buffer.base} if access.buffer.base else set()
    streams = []
    for buffer, found in finder.found.items():
        copies = {stream.copy for stream in found}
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


def takes_one_slot_each(body: Body) -> bool:
    """Whether an iteration uses one slot of each of its rings, unconditionally.

    The producer can then deliver them all, so the consumers may wait for them in any order.
    """
    turns = collections.Counter((stmt.ring, stmt.turn) for stmt in walk.statements(body) if isinstance(stmt, RingOp))
    return len(turns) == turns.total() == sum(isinstance(stmt, RingOp) for stmt in body)
