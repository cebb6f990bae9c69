"""Makes what one role's threads write to shared memory visible to the engines that any role starts.

A thread fences its own stores before it next arrives or meets others. It cannot fence a copy that is still in the
background, so that is left to the roles that wait for the copy.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from tilebridge.core import ir
from tilebridge.core.copy_engines import BulkQueue
from tilebridge.core.effects import Mode, declared, own_accesses
from tilebridge.core.ir import Space, walk
from tilebridge.core.ir.scheduled import Await, BulkCopy, PlannedGemm
from tilebridge.core.ir.signals import Arrive, Wait
from tilebridge.core.passes.divergence import exits
from tilebridge.core.passes.lower_tiles import located
from tilebridge.core.passes.roles.handovers import Handover
from tilebridge.core.passes.roles.turns import holds


def _used_by_engines(body: Iterable[ir.Stmt]) -> set[ir.Buffer]:
    users = (
        s for s in walk.statements(body) if isinstance(s, BulkCopy) or (isinstance(s, PlannedGemm) and s.plan.fence)
    )
    return {access.buffer for stmt in users for access in declared(stmt) if access.buffer.space is Space.SHARED}


def place_fences(bodies: Sequence[ir.Body], lagging: Sequence[set[ir.Buffer]], fence: ir.Body) -> list[ir.Body]:
    """For each role: its body, and the buffers that its threads fill in the background."""
    buffers = _used_by_engines(stmt for body in bodies for stmt in body)
    fillers = (stmt for body, late in zip(bodies, lagging, strict=True) if late & buffers for stmt in body)
    reporting = {stmt.phases for stmt in walk.statements(fillers) if isinstance(stmt, Arrive)}

    def after_waiting(stmt: ir.Stmt) -> ir.Body | None:
        return located((stmt, *fence), stmt) if isinstance(stmt, Wait) and stmt.phases in reporting else None

    return [walk.transform(_Writers(buffers, fence).body(body, is_dirty=False)[0], after_waiting) for body in bodies]


class _Writers:
    def __init__(self, buffers: set[ir.Buffer], fence: ir.Body) -> None:
        self.buffers, self.fence = buffers, fence
        self.instructions = {stmt.instruction for stmt in fence if isinstance(stmt, ir.Issue)}

    def _stores(self, outer: ir.Stmt) -> bool:
        """A wait for the threads' own copies counts as their store."""
        inner = (stmt for stmt in walk.statements([outer]) if not isinstance(stmt, BulkCopy | Handover))
        by_threads = (s for s in inner if not (isinstance(s, Await) and isinstance(s.queue, BulkQueue)))
        found = (access for stmt in by_threads for access in own_accesses(stmt))
        return any(access.mode is not Mode.READ and access.buffer in self.buffers for access in found)

    def body(self, body: ir.Body, is_dirty: bool) -> tuple[ir.Body, bool]:
        """`is_dirty` says that some store may lack its fence."""
        code: list[ir.Stmt] = []
        for stmt in body:
            if isinstance(stmt, Arrive | ir.Barrier):
                code += (*located(self.fence if is_dirty else (), stmt), stmt)
                is_dirty = False
            elif holds([stmt], Arrive, ir.Barrier):
                fenced, is_dirty = self._control(stmt, is_dirty)
                code.append(fenced)
            else:
                is_fence = isinstance(stmt, ir.Issue) and stmt.instruction in self.instructions
                is_dirty = (is_dirty and not is_fence) or self._stores(stmt)
                code.append(stmt)
        return tuple(code), is_dirty

    def _control(self, stmt: ir.Stmt, is_dirty: bool) -> tuple[ir.Stmt, bool]:
        ends = [self.body(inner, is_dirty)[1] for inner in walk.bodies(stmt)]
        if isinstance(stmt, ir.If):
            return walk.with_bodies(stmt, lambda inner: self.body(inner, is_dirty)[0]), any(ends)
        again = is_dirty or any(ends) or (any(map(exits, walk.bodies(stmt))) and self._stores(stmt))
        return walk.with_bodies(stmt, lambda inner: self.body(inner, again)[0]), again
