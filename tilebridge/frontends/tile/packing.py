"""Stores of four-bit elements to a tensor, where two neighbours share a byte, the first in its low half.

A loop that stores consecutive elements takes two iterations at a time and stores whole bytes. Any other store must
leave the neighbour to whichever thread has it, so it is two atomics.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from tilebridge.core import ir
from tilebridge.core.ir import AtomicOp, linear, walk
from tilebridge.core.ir.dtypes import uint8
from tilebridge.core.passes.divergence import exits


@dataclass(frozen=True, eq=False)
class HalfStore(ir.Stmt):
    """Lasts only while a kernel is traced. `buffer` has bytes, but the last of `indices` counts halves."""

    buffer: ir.Buffer
    indices: tuple[ir.Expr, ...]
    pattern: ir.Expr

    @property
    def byte(self) -> tuple[ir.Expr, ...]:
        return (*self.indices[:-1], self.indices[-1] // 2)


def _is_consecutive(store: HalfStore, var: ir.Var) -> bool:
    start = store.indices[-1] - var
    plain = all(var not in index.free and not index.reads_memory for index in (*store.indices[:-1], start))
    return plain and start.divisor % 2 == 0 and var in linear.terms_of(store.indices[-1])[0]


def in_pairs(var: ir.Var, extent: ir.Expr, body: ir.Body) -> tuple[ir.Var, ir.Expr, ir.Body]:
    """A loop's last variable, its extent and its body, with two iterations in one where that makes whole bytes."""
    stores = [stmt for stmt in body if isinstance(stmt, HalfStore)]
    if len(stores) != 1 or not _is_consecutive(stores[0], var) or extent.divisor % 2 or exits(body):
        return var, extent, body
    bound = {each for stmt in walk.statements(body) for each in walk.bound(stmt)}
    loaded = {load.buffer.storage for s in walk.statements(body) for load in walk.loads(walk.expressions(s))}
    if stores[0].buffer.storage in loaded or any(index.free & bound for index in stores[0].indices):
        return var, extent, body
    pair, low, paired = ir.Var.below(var.name, extent // 2), ir.Var("low", uint8), []
    for half in (0, 1):
        for original, stmt in zip(body, walk.Substitution({var: 2 * pair + half}).body(body), strict=True):
            if original is not stores[0] or not isinstance(stmt, HalfStore):
                paired.append(stmt)
            elif half:
                paired.append(ir.Store(stmt.buffer, stmt.byte, low | stmt.pattern << 4, span=stmt.span))
            else:
                paired.append(ir.Let(low, stmt.pattern, span=stmt.span))
    return pair, extent // 2, tuple(paired)


def by_atomics(stmt: ir.Stmt) -> ir.Body | None:
    if not isinstance(stmt, HalfStore):
        return None
    pattern, indices = ir.Var("pattern", uint8), tuple(ir.Var.like("index", index) for index in stmt.indices)
    shift, byte = ir.cast(indices[-1] % 2 * 4, uint8), dataclasses.replace(stmt, indices=indices).byte
    steps = (
        *map(ir.Let, (pattern, *indices), (stmt.pattern, *stmt.indices)),
        ir.Atomic(AtomicOp.AND, stmt.buffer, byte, (~(ir.const(15, uint8) << shift),)),
        ir.Atomic(AtomicOp.OR, stmt.buffer, byte, (pattern << shift,)),
    )
    return tuple(dataclasses.replace(step, span=stmt.span) for step in steps)
