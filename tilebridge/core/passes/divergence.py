"""Which values may differ between the threads of a block, and so which statements all threads reach together."""

from __future__ import annotations

from collections.abc import Set

from tilebridge.core.effects import Mode, accesses, declared
from tilebridge.core.errors import ProgramError
from tilebridge.core.ir import (
    TILE_STATEMENTS,
    Atomic,
    Body,
    Break,
    Buffer,
    Continue,
    Expr,
    For,
    If,
    Kernel,
    Let,
    Parallel,
    Print,
    Return,
    Space,
    Stmt,
    Store,
    Var,
    While,
    walk,
)
from tilebridge.core.ir.foreign import Foreign
from tilebridge.core.ir.scheduled import RingOp
from tilebridge.core.passes.context import Context

_JUMPS = (Break, Continue, Return)


def varies(value: Expr, varying: Set[Var | Buffer]) -> bool:
    return not varying.isdisjoint(value.free) or any(load.buffer.storage in varying for load in walk.loads([value]))


def exits(body: Body) -> list[Stmt]:
    """The statements that can leave a loop's body early."""
    return [found for stmt in body for found in ([stmt] if isinstance(stmt, _JUMPS) else _inner_exits(stmt))]


@walk.remembered
def _inner_exits(stmt: Stmt) -> tuple[Stmt, ...]:
    inner = [exit_ for nested in walk.bodies(stmt) for exit_ in exits(nested)]
    return tuple(exit_ for exit_ in inner if isinstance(exit_, Return) or not isinstance(stmt, For | While))


def has_side_effects(loop: Parallel) -> bool:
    """Whether the loop does more than write fragments, so that only one replica of each point may run."""
    return any(
        isinstance(stmt, Atomic | Print)
        or (isinstance(stmt, Foreign) and not stmt.pure)
        or (isinstance(stmt, Store) and stmt.buffer.space is not Space.FRAGMENT)
        for stmt in walk.statements(loop.body)
    )


def has_thread_slots(loop: Parallel, thread: Var) -> bool:
    """Whether the loop reads back what it writes at a place of each thread's, which that thread's points share."""
    inner = walk.bound_within([loop])

    def is_own(index: Expr) -> bool:
        in_variable = any(load.buffer.space is Space.LOCAL for load in walk.loads([index]))
        return thread in index.free or (in_variable and index.free.isdisjoint(inner))

    found = list(accesses(loop.body))
    writes = [access for access in found if access.mode is Mode.WRITE]
    slots = {access.buffer.storage for access in writes if any(map(is_own, access.region.origin))}
    return any(access.mode is Mode.READ and access.buffer.storage in slots for access in found)


def tile_buffers(body: Body) -> set[Buffer]:
    """The buffers that tile statements share among the threads."""
    found: set[Buffer] = set()
    for stmt in walk.statements(body):
        if isinstance(stmt, TILE_STATEMENTS):
            found.update(a.buffer for a in (accesses(stmt.body) if isinstance(stmt, Parallel) else declared(stmt)))
    return found


@walk.remembered
def _inputs(stmt: Stmt) -> frozenset[Var | Buffer]:
    values = walk.expressions(stmt)
    return frozenset(
        [*(var for value in values for var in value.free), *(x.buffer.storage for x in walk.loads(values))]
    )


class Divergence:
    """`varying` holds the variables and local buffers that may differ; `divergent`, the statements that only some
    threads may reach; and `splitting`, the loops and branches in which threads may part.
    """

    def __init__(self, kernel: Kernel, context: Context) -> None:
        self.varying: set[Var | Buffer] = {context.thread, context.wave, kernel.thread}
        self.divergent: set[Stmt] = set()
        self.splitting: set[Stmt] = set()
        self.tiles = tile_buffers(kernel.body)
        """A fragment that no tile statement uses may serve each thread as a variable. The others hold one value."""
        self.private: set[Buffer] = set()
        """The fragments of which all threads set the same element to values of their own. Only a copy for each thread
        gives that a meaning."""
        size = -1
        while size != (size := len(self.varying) + len(self.divergent) + len(self.private)):
            self._visit(kernel.body, False)

    def varies(self, value: Expr) -> bool:
        return varies(value, self.varying)

    def _is_private(self, buffer: Buffer) -> bool:
        is_variable = buffer in self.private or buffer not in self.tiles
        return buffer.space is Space.LOCAL or (buffer.space is Space.FRAGMENT and is_variable)

    def _visit(self, body: Body, divergent: bool) -> None:
        for stmt in body:
            if divergent:
                self.divergent.add(stmt)
            differs = not self.varying.isdisjoint(_inputs(stmt))
            by_all = isinstance(stmt, Store) and differs and not divergent and stmt.buffer.space is Space.FRAGMENT
            if isinstance(stmt, Store) and by_all and not any(map(self.varies, stmt.indices)):
                self.private.add(stmt.buffer)
            if isinstance(stmt, Store) and (differs or divergent) and self._is_private(stmt.buffer):
                self.varying.add(stmt.buffer.storage)
            if differs or not isinstance(stmt, Let | For | RingOp):
                self.varying.update(walk.bound(stmt))
            leaves = isinstance(stmt, For | While) and not self.divergent.isdisjoint(exits(stmt.body))
            if isinstance(stmt, Parallel) or (isinstance(stmt, If | For | While) and differs) or leaves:
                self.splitting.add(stmt)
            for inner in walk.bodies(stmt):
                self._visit(inner, divergent or stmt in self.splitting)
            divergent = divergent or (bool(walk.bodies(stmt)) and not self.divergent.isdisjoint(exits((stmt,))))


def check_convergence(kernel: Kernel, context: Context) -> Kernel:
    """Ensures that all threads reach each tile statement, with the same operands."""
    divergence = Divergence(kernel, context)
    for stmt in walk.statements(kernel.body):
        if isinstance(stmt, TILE_STATEMENTS) and stmt in divergence.divergent:
            raise ProgramError(
                "a tile operation needs all threads of the block, but only some may get here",
                stmt.span,
                "Move it out of the condition, loop or early exit that depends on the thread.",
            )
        if isinstance(stmt, TILE_STATEMENTS) and any(map(divergence.varies, walk.expressions(stmt))):
            raise ProgramError(
                "the position or extent of a tile differs between the threads that share it",
                stmt.span,
                "Compute it from block indices and loop counters, or index the elements in a serial loop.",
            )
    context.varying = divergence.varying
    return kernel
