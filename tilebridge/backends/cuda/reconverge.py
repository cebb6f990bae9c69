"""Brings a warp together again between a loop on an atomic and the next instruction that needs all of it.

ptxas lets the lanes of such a loop yield, so they may leave it apart. It can then overlook that, and let them reach a
barrier or a shuffle apart too. It even drops a `__syncwarp` as needless, unless the mask seems to differ between lanes.
Such a one goes in front of the instruction, and no earlier, since a lane may still hold a lock.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator

from tilebridge.backends.cuda.instructions import LoadMatrix, Mma, StoreMatrix, WgmmaFence
from tilebridge.core.ir import Atomic, Barrier, Body, For, Issue, Kernel, Shuffle, Stmt, WaveBarrier, While, walk
from tilebridge.core.passes.context import Context
from tilebridge.core.passes.interface import Pass, Phase


@dataclasses.dataclass(frozen=True, eq=False)
class Rejoin(WaveBarrier):
    """Prints with a mask that ptxas cannot tell is the same in all lanes."""


def _needs_the_warp(stmt: Stmt) -> bool:
    if isinstance(stmt, Issue):
        return isinstance(stmt.instruction, Mma | WgmmaFence | LoadMatrix | StoreMatrix)
    return isinstance(stmt, Barrier) or (isinstance(stmt, Shuffle | WaveBarrier) and stmt.mask is None)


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
            yield Rejoin(span=stmt.span)
        apart = yields
        yield (
            walk.with_bodies(stmt, functools.partial(_joined, apart=isinstance(stmt, For | While))) if yields else stmt
        )


def reconverge(kernel: Kernel, context: Context) -> Kernel:
    if not any(map(_yields, kernel.body)):
        return kernel
    return dataclasses.replace(kernel, body=tuple(_joined(kernel.body, apart=False)))


PASS = Pass("reconverge", Phase.THREAD, reconverge, after=("legalise_atomics", "legalise_shuffles"))
