"""Decides whether the iterations of a loop may run side by side, as further lanes.

That holds if no thread, in two iterations, touches an element that it writes in one of them. What different threads do
to each other without a barrier is a race in either order, and the checks find it.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tilebridge.core.ir import Buffer, Expr, For, If, Let, Move, Space, Stmt, Store, Var, linear, walk
from tilebridge.core.ir.evaluate import evaluate

_MOST_POINTS = 1 << 17
"""The proof tries every value of the variables in an index, and gives up beyond this many."""


class _Access(NamedTuple):
    buffer: Buffer
    offset: Expr
    width: int
    writes: bool


def _accesses(stmt: Stmt) -> Iterator[_Access]:
    for load in walk.loads(walk.expressions(stmt)):
        yield _Access(load.buffer, load.args[0], 1, False)
    if isinstance(stmt, Store):
        yield _Access(stmt.buffer, stmt.indices[0], 1, True)
    elif isinstance(stmt, Move):
        yield _Access(stmt.source.buffer, stmt.source.offset, stmt.source.count, False)
        yield _Access(stmt.dest.buffer, stmt.dest.offset, stmt.dest.count, True)


def is_independent(loop: For, aliased: bool) -> bool:
    """`aliased` says that different global buffers may share memory."""
    inner = list(walk.statements(loop.body))
    if not all(isinstance(stmt, Let | Store | Move | If | For) for stmt in inner):
        return False
    by_storage: dict[Buffer | None, set[_Access]] = defaultdict(set)
    for access in (access for stmt in inner for access in _accesses(stmt)):
        by_storage[None if aliased and access.buffer.space is Space.GLOBAL else access.buffer.storage].add(access)
    varying = {loop.var, *(var for stmt in inner for var in walk.bound(stmt))}
    written = (accesses for accesses in by_storage.values() if any(access.writes for access in accesses))
    return all(_are_disjoint(accesses, loop.var, varying) for accesses in written)


def _are_disjoint(accesses: set[_Access], counter: Var, varying: set[Var]) -> bool:
    if len({access.buffer for access in accesses}) > 1 or any(access.offset.reads_memory for access in accesses):
        return False
    runs = _without_common_base({(access.offset, access.width) for access in accesses}, varying)
    if any(counter not in index.free for index, _ in runs):
        return False
    variables = sorted({var for index, _ in runs for var in index.free}, key=lambda var: (var in varying, var.order))
    if any(var.dtype.is_float for var in variables):
        return False
    shape = [var.high - var.low + 1 for var in variables]
    if math.prod(shape) * sum(width for _, width in runs) > _MOST_POINTS:
        return False
    axes = np.meshgrid(*(np.arange(var.low, var.high + 1) for var in variables), indexing="ij", sparse=True)
    values = dict(zip(variables, axes, strict=True))
    # A row for each value of the variables that the loop leaves alone.
    rows = math.prod(size for var, size in zip(variables, shape, strict=True) if var not in varying)
    starts = [(np.broadcast_to(evaluate(index, values), shape).reshape(rows, -1), width) for index, width in runs]
    elements = np.hstack([start + step for start, width in starts for step in range(width)])
    iteration = np.broadcast_to(values[counter] - counter.low, shape).reshape(rows, -1)
    trips = counter.high - counter.low + 1
    pairs = np.sort(elements * trips + np.tile(iteration, sum(width for _, width in runs)))
    return not np.any((np.diff(pairs // trips) == 0) & (np.diff(pairs) != 0))


def _without_common_base(runs: set[tuple[Expr, int]], varying: set[Var]) -> list[tuple[Expr, int]]:
    """Drops the terms that all the indices have and that the loop does not change."""
    sums = [(*linear.terms_of(index), width) for index, width in runs]
    fixed = [{(term, factor) for term, factor in terms.items() if not term.free & varying} for terms, _, _ in sums]
    base = set.intersection(*fixed)
    return [
        (linear.combine([pair for pair in terms.items() if pair not in base], constant), width)
        for terms, constant, width in sums
    ]
