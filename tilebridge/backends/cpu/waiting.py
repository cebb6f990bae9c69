"""Finds the kernels whose threads or blocks wait on each other in a way that no fixed order of execution satisfies.

A core finishes one block before it starts the next, and runs the arms of a branch one after the other.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TypeAlias

from tilebridge.backends.cpu.retries import may_stall
from tilebridge.core.effects import Mode, accesses
from tilebridge.core.ir import (
    Atomic,
    AtomicOp,
    Barrier,
    Body,
    Expr,
    If,
    Kernel,
    Let,
    Note,
    Program,
    Space,
    ThreadGroup,
    While,
    walk,
)

_Path: TypeAlias = tuple[tuple[object, ...], ...]


def obstacle(program: Program) -> Note | None:
    for kernel in program.kernels:
        for loop in walk.statements(kernel.body):
            if isinstance(loop, While) and (poll := _poll(loop)) is not None:
                return Note(poll.span, f"runs on the simulator: this loop may wait for a write to {poll.buffer.name}")
            if isinstance(loop, While) and _only_watches(loop):
                return Note(loop.span, "runs on the simulator: only another thread's write can end this loop")
        if (barrier := _hand_over(kernel)) is not None:
            return Note(barrier.span, "runs on the simulator: threads in different branches meet at this barrier")
    return None


def _only_watches(loop: While) -> bool:
    """A spin on plain loads is a race. The simulator says so, where native code would hang."""
    return all(access.mode is Mode.READ for access in accesses((loop,)))


def _poll(loop: While) -> Atomic | None:
    """An atomic whose answer may stay the same for ever, unless another thread acts.

    A ticket always advances. So does a compare-and-swap that moves on to another cell or expects what it last saw, and
    a load that only prepares such an attempt.
    """
    inside = list(walk.statements(loop.body))
    changing = {var for stmt in inside for var in walk.bound(stmt) if not isinstance(stmt, Let)}
    stored = {access.buffer.storage for access in accesses(loop.body) if access.mode is not Mode.READ}

    def changes(value: Expr) -> bool:
        return not changing.isdisjoint(value.free) or any(load.buffer.storage in stored for load in walk.loads([value]))

    for stmt in inside:
        if isinstance(stmt, Let) and changes(stmt.value):
            changing.add(stmt.var)
    used = walk.used([loop])
    asking = [stmt for stmt in inside if isinstance(stmt, Atomic) and not used.isdisjoint(stmt.results)]
    swaps = [atomic for atomic in asking if atomic.expected is not None]
    attempts = [swap for swap in swaps if any(map(changes, swap.indices)) or not may_stall(loop, swap)]
    retried = {(attempt.buffer, attempt.indices) for attempt in attempts}
    for atomic in asking:
        is_ticket = atomic.op is AtomicOp.ADD and all(value.low > 0 or value.high < 0 for value in atomic.values)
        undone = sum(isinstance(other, Atomic) and other.buffer is atomic.buffer for other in inside) > 1
        if not (is_ticket and not undone) and (atomic.buffer, atomic.indices) not in retried:
            return atomic
    return None


def _barriers(body: Body, kernel: Kernel, path: _Path) -> Iterator[tuple[Barrier, _Path]]:
    """Each barrier, with the branches around it that threads may take differently."""
    for stmt in body:
        if isinstance(stmt, Barrier):
            yield stmt, path
        for arm, inner in enumerate(walk.bodies(stmt)):
            if isinstance(stmt, ThreadGroup):
                yield from _barriers(inner, kernel, (*path, (stmt.first, stmt.count)))
            elif isinstance(stmt, If) and _may_differ(stmt.condition, kernel):
                yield from _barriers(inner, kernel, (*path, (stmt.condition, arm)))
            else:
                yield from _barriers(inner, kernel, path)


def _may_differ(condition: Expr, kernel: Kernel) -> bool:
    varying = {kernel.thread}

    def varies(value: Expr) -> bool:
        return not varying.isdisjoint(value.free) or any(x.buffer.space is Space.LOCAL for x in walk.loads([value]))

    for stmt in walk.statements(kernel.body):
        if not walk.bodies(stmt) and (not isinstance(stmt, Let) or varies(stmt.value)):
            varying.update(walk.bound(stmt))
    return varies(condition)


def _hand_over(kernel: Kernel) -> Barrier | None:
    if not any(isinstance(stmt, Barrier) for stmt in walk.statements(kernel.body)):
        return None
    paths: dict[int | None, _Path] = {}
    for barrier, path in _barriers(kernel.body, kernel, ()):
        if not barrier.waits or (path and paths.setdefault(barrier.name, path) != path):
            return barrier
    return None
