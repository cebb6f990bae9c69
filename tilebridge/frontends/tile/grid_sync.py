"""`T.sync_grid`: the kernel ends there, and another with the same grid goes on.

That needs no promise that all blocks are resident at once. What the second part reads of the first's registers and
shared memory travels through scratch tensors.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass

from tilebridge.core import ir, loops
from tilebridge.core.effects import Mode, accesses
from tilebridge.core.ir import Space, walk
from tilebridge.core.passes.divergence import exits
from tilebridge.core.passes.roles.merge import merged
from tilebridge.core.passes.roles.turns import holds, placed
from tilebridge.frontends.tile.builder import Role, current
from tilebridge.frontends.tile.positions import unsupported


@dataclass(frozen=True, eq=False)
class _Cut(ir.Stmt):
    pass


def sync_grid() -> None:
    """Waits for every thread of every block."""
    builder = current()
    builder.collective("T.sync_grid")
    if builder.block.role is not Role.KERNEL or exits(tuple(builder.block.items)):
        hint = "Call it in the kernel's own body. Unroll a loop around it with `for step in list(range(n))`."
        raise unsupported("T.sync_grid is not supported under a device loop or branch, or after a `return`", hint)
    builder.emit(_Cut())


def _needs_old(body: ir.Body, buffer: ir.Buffer) -> bool:
    """Whether the body may read what the buffer held before."""
    for stmt in body:
        if any(access.buffer.storage is buffer for access in accesses([stmt])):
            if isinstance(stmt, ir.Copy):
                return not (stmt.dest.is_whole and stmt.source.buffer.storage is not buffer)
            if isinstance(stmt, ir.Parallel) and len(stmt.body) == 1 and isinstance(store := stmt.body[0], ir.Store):
                whole = (store.buffer, store.indices, stmt.extents) == (buffer, stmt.vars, buffer.shape)
                return not whole or any(load.buffer.storage is buffer for load in walk.loads([store.value]))
            arms = [inner for inner in walk.bodies(stmt) if inner]
            head = accesses([walk.with_bodies(stmt, lambda _: ())])
            if not arms or any(a.buffer.storage is buffer for a in head) or any(_needs_old(a, buffer) for a in arms):
                return True
    return False


def _carry(kernel: ir.Kernel, buffer: ir.Buffer, scratch: list[ir.Buffer]) -> tuple[ir.Stmt, ir.Stmt]:
    """The statements that save and restore a buffer."""
    is_local = buffer.space is Space.LOCAL
    block: ir.Expr = ir.ZERO
    for var, extent in zip(kernel.blocks, kernel.grid, strict=True):
        block = block * extent + var
    owners = ir.maximum(math.prod(kernel.grid, start=ir.ONE), 0) * (kernel.threads if is_local else 1)
    scratch.append(
        saved := ir.Buffer.dense(f"saved_{buffer.name}", buffer.dtype, Space.GLOBAL, (owners, *buffer.shape))
    )
    axes = tuple(ir.Var.below("i", extent) for extent in buffer.shape)
    there = (block * kernel.threads + kernel.thread if is_local else block, *axes)
    save, restore = (
        loops.unrolled(axes, (store,))[0] if is_local else ir.Parallel(axes, buffer.shape, (store,))
        for store in (ir.Store(saved, there, buffer[axes]), ir.Store(buffer, axes, saved[there]))
    )
    return save, restore


def split(kernel: ir.Kernel, scratch: list[ir.Buffer]) -> Iterator[ir.Kernel]:
    """The kernels between its calls of `sync_grid`. Adds the tensors that they need to `scratch`."""
    if not holds(kernel.body, _Cut):
        yield kernel
        return
    # Once the roles are merged, their barriers are variables, and cross the cut like any other.
    kernel = dataclasses.replace(kernel, body=merged(kernel.body, kernel.thread))
    position = next(at for at, stmt in enumerate(kernel.body) if isinstance(stmt, _Cut))
    first, span, rest = list(kernel.body[:position]), kernel.body[position].span, kernel.body[position + 1 :]
    for stmt in reversed(kernel.body[:position]):
        for var in walk.used(rest).intersection(() if walk.bodies(stmt) else walk.bound(stmt)):
            if isinstance(stmt, ir.Let) and not stmt.value.reads_memory:
                rest = (stmt, *rest)
            else:
                register = ir.Buffer.dense(var.name, var.dtype, Space.LOCAL, [1])
                first.append(ir.Store(register, (ir.ZERO,), var))
                rest = (ir.Let(var, register[0]), *rest)
    written = dict.fromkeys(access.buffer.storage for access in accesses(first) if access.mode is not Mode.READ)
    moves = [_carry(kernel, b, scratch) for b in written if b.space is not Space.GLOBAL and _needs_old(rest, b)]
    yield dataclasses.replace(kernel, body=placed([*first, *(save for save, _ in moves)], span))
    body = placed([*(restore for _, restore in moves), *rest], span)
    yield from split(dataclasses.replace(kernel, name=f"{kernel.name}_next", body=body), scratch)
