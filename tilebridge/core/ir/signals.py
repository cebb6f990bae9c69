"""Tile-level statements of kernels that are scheduled by hand: barriers that count arrivals, and copies that may lag.

A copy may take effect at once, which is how a target without the engines runs it. `passes.roles` removes them all.
"""

from __future__ import annotations

from dataclasses import dataclass

from tilebridge.core.effects import Access, Mode, declared
from tilebridge.core.ir.arith import const, select
from tilebridge.core.ir.buffers import Buffer, Region
from tilebridge.core.ir.dtypes import int32
from tilebridge.core.ir.expr import Expr
from tilebridge.core.ir.statements import Copy, Stmt


@dataclass(frozen=True, eq=False)
class Phases:
    """Barriers, each with an element of `memory` and the number of arrivals that ends a phase."""

    memory: Buffer
    counts: tuple[int, ...]

    def count(self, index: Expr) -> Expr:
        result: Expr = const(self.counts[0], int32)
        for position, count in enumerate(self.counts):
            result = result if count == self.counts[0] else select(index.equals(position), count, result)
        return result


@dataclass(frozen=True, eq=False)
class Declare(Stmt):
    """Comes before the barriers' uses. They are in their first phase from the kernel's start."""

    phases: Phases


@dataclass(frozen=True, eq=False)
class Arrive(Stmt):
    phases: Phases
    index: Expr


@dataclass(frozen=True, eq=False)
class Wait(Stmt):
    """Until the barrier is no longer in a phase of this parity, which is 0 or 1."""

    phases: Phases
    index: Expr
    parity: Expr


@dataclass(frozen=True, eq=False, kw_only=True)
class SignalledCopy(Copy):
    """A load into shared memory that need not be finished until the barrier's phase is."""

    phases: Phases
    index: Expr


@dataclass(frozen=True, eq=False)
class ThreadCopy(Stmt):
    """One thread's load of part of a row into shared memory, or of zeros where `mask` is false.

    It need not be finished until the thread next arrives at a barrier, or uses the buffer in another way.
    """

    source: Region
    dest: Region
    mask: Expr


@declared.register
def _copied(stmt: ThreadCopy) -> list[Access]:
    return [Access(stmt.source, Mode.READ), Access(stmt.dest, Mode.WRITE)]
