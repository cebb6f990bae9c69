"""Brings a warp together again between a loop on an atomic and the next barrier.

ptxas lets the lanes of such a loop yield, so they may leave it apart. Version 13.0 can then let them reach `bar.sync`
apart too, where each part counts as the whole warp, and the block's barriers fall out of step. `__syncwarp()` in front
of the statement that holds the barrier prevents that. It comes no earlier, since a lane may still hold a lock.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator

from tilebridge.core.ir import Atomic, Barrier, Body, For, Kernel, Shuffle, Stmt, WaveBarrier, While, walk
from tilebridge.core.passes.context import Context
from tilebridge.core.passes.interface import Pass, Phase


def _needs_the_warp(stmt: Stmt) -> bool:
    """ptxas may move a barrier above the shuffles in front of it."""
    return isinstance(stmt, Barrier) or (isinstance(stmt, Shuffle) and stmt.mask is None)


def _yields(stmt: Stmt) -> bool:
    loops = [inner for inner in walk.statements([stmt]) if isinstance(inner, While)]
    return any(isinstance(inner, Atomic) for inner in walk.statements(loops))


def _joined(body: Body, apart: bool) -> Iterator[Stmt]:
    for stmt in body:
        yields = _yields(stmt)
        if not any(map(_needs_the_warp, walk.statements([stmt]))):
            apart |= yields
            yield stmt
            continue
        if walk.bodies(stmt) and not any(isinstance(inner, Barrier) for inner in walk.statements([stmt])):
            # Only the shuffles themselves are known to be reached by the whole warp.
            repeats = yields and isinstance(stmt, For | While)
            yield walk.with_bodies(stmt, functools.partial(_joined, apart=apart or repeats))
            apart |= yields
            continue
        if apart:
            yield WaveBarrier(span=stmt.span)
        apart = yields
        yield (
            walk.with_bodies(stmt, functools.partial(_joined, apart=isinstance(stmt, For | While))) if yields else stmt
        )


def reconverge(kernel: Kernel, context: Context) -> Kernel:
    has_barriers = any(isinstance(stmt, Barrier) for stmt in walk.statements(kernel.body))
    if not (has_barriers and any(map(_yields, kernel.body))):
        return kernel
    return dataclasses.replace(kernel, body=tuple(_joined(kernel.body, apart=False)))


PASS = Pass("reconverge", Phase.THREAD, reconverge, after=("legalise_atomics", "legalise_shuffles"))
