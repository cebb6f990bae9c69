"""Stops a kernel when it is about to store a NaN to a tensor, and names the line.

It acts on every kernel while it is installed. `TILEBRIDGE_BLOCK_PLUGINS=nan_trap` turns it off.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from tilebridge.plugins import sdk
from tilebridge.plugins.sdk import hookimpl, ir, walk

tilebridge_interface = 1


def _check(buffer: ir.Buffer, indices: Sequence[ir.Expr], value: ir.Expr, when: ir.Expr, at: ir.Stmt) -> ir.Stmt:
    """A store out of bounds does nothing, so it may hold anything."""
    is_stored = when & sdk.in_bounds(buffer, indices)
    return ir.Assert(~(is_stored & ir.apply(ir.Op.ISNAN, value)), f"a NaN is stored to {buffer.name}", span=at.span)


def _is_watched(buffer: ir.Buffer) -> bool:
    return buffer.space is ir.Space.GLOBAL and buffer.dtype.is_float


def _guarded(stmt: ir.Stmt) -> ir.Body | None:
    if isinstance(stmt, ir.Store) and _is_watched(stmt.buffer):
        return _check(stmt.buffer, stmt.indices, stmt.value, ir.TRUE, stmt), stmt
    if isinstance(stmt, ir.Atomic) and _is_watched(stmt.buffer) and stmt.op not in (ir.AtomicOp.MIN, ir.AtomicOp.MAX):
        places = [(*stmt.indices[:-1], *(last + n for last in stmt.indices[-1:])) for n in range(len(stmt.values))]
        pairs = zip(places, stmt.values, strict=True)
        return *(_check(stmt.buffer, place, value, stmt.mask, stmt) for place, value in pairs), stmt
    if isinstance(stmt, ir.Copy) and _is_watched(stmt.dest.buffer) and stmt.source.buffer.dtype.is_float:
        position = tuple(ir.Var.below("i", extent) for extent in stmt.dest.shape)
        value = stmt.source.buffer[stmt.source.element(position)]
        check = _check(stmt.dest.buffer, stmt.dest.element(position), value, ir.TRUE, stmt)
        return ir.Parallel(position, tuple(map(ir.const, stmt.dest.shape)), (check,), span=stmt.span), stmt
    return None


def trap_nans(kernel: ir.Kernel, context: sdk.Context) -> ir.Kernel:
    return dataclasses.replace(kernel, body=walk.transform(kernel.body, _guarded))


@hookimpl
def tilebridge_passes() -> Sequence[sdk.Pass]:
    # After `canonicalise`, reductions reach tensors through plain stores. `fold_atomics` would merge the updates.
    return [sdk.Pass("trap_nans", sdk.Phase.TILE, trap_nans, after=("canonicalise",), before=("fold_atomics",))]
