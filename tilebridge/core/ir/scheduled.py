"""Statements that exist only between the two levels: tile statements with their choices made, and the waits that
asynchronous ones need.
"""

from __future__ import annotations

import dataclasses
import enum
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

from tilebridge.core.effects import Access, Mode, declared
from tilebridge.core.ir.arith import ZERO
from tilebridge.core.ir.buffers import Buffer
from tilebridge.core.ir.expr import Expr, Var
from tilebridge.core.ir.statements import BINDS, NESTED, AtomicOp, Body, Copy, For, Gemm, Parallel, Stmt

if TYPE_CHECKING:
    from tilebridge.core.copy_engines import BulkPlan
    from tilebridge.core.layout import Layout
    from tilebridge.core.matrix_units import GemmPlan, Queue


S = TypeVar("S", bound=Stmt)


def extended(stmt: Stmt, kind: type[S], **choices: Any) -> S:
    """A statement as one of its subclasses."""
    return kind(**{field.name: getattr(stmt, field.name) for field in dataclasses.fields(stmt)}, **choices)


@dataclass(frozen=True, eq=False, kw_only=True)
class Spread(Parallel):
    """A `Parallel` whose points are dealt out to threads. Each fragment element that it uses is in the right thread."""

    layout: Layout = field(repr=False)


@dataclass(frozen=True, eq=False)
class Lockstep(For):
    """A thread's iterations may take turns at each statement, so that neighbouring accesses can merge."""


@dataclass(frozen=True, eq=False, kw_only=True)
class PlannedGemm(Gemm):
    plan: GemmPlan = field(repr=False)


@dataclass(frozen=True, eq=False)
class Ring:
    """Slots that a producer fills and consumers empty, in turn. Each buffer's first axis is the slot."""

    name: str
    buffers: tuple[Buffer, ...]
    depth: int
    slot_bytes: int
    signals: Buffer | None
    """For a ring that the bulk engine fills: a "full" signal for each slot, then an "empty" one for each. Without
    them, all threads fill the ring, with one group of background copies for each turn."""
    blocks: int = 1
    """How many blocks fill each other's slots. The consumers of each release a slot in all of them."""

    def __repr__(self) -> str:
        return self.name


class Turn(enum.Enum):
    ACQUIRE = "acquire"
    COMMIT = "commit"
    WAIT = "wait"
    RELEASE = "release"


@dataclass(frozen=True, eq=False)
class RingOp(Stmt):
    """A producer acquires the next free slot, fills it and commits it. A consumer waits for it, and releases it."""

    turn: Turn
    ring: Ring
    slot: Var | None = field(default=None, metadata=BINDS)
    """Receives the slot's number, on ACQUIRE and WAIT."""


@dataclass(frozen=True, eq=False, kw_only=True)
class BulkCopy(Copy):
    """A load into the acquired slot of `ring` or, with no ring, a copy in the queue of its plan."""

    plan: BulkPlan = field(repr=False)
    ring: Ring | None = None
    combine: AtomicOp | None = None


@dataclass(frozen=True, eq=False)
class Background(Stmt):
    """Parallel loops that copy from global to shared memory. Their writes take effect at a later wait.

    They belong to the acquired slot of `ring` or, with no ring, make a group that an `Await` finishes.
    """

    body: Body = field(metadata=NESTED)
    ring: Ring | None = None
    is_vacant: bool = False
    """Whether a barrier already lies between the slot's last use and here. Other slots may be in use."""


@dataclass(frozen=True, eq=False)
class Await(Stmt):
    """Waits until at most `pending` groups of a queue are unfinished. The `finished` accesses last until here."""

    queue: Queue = field(repr=False)
    pending: int
    finished: tuple[Access, ...] = field(repr=False)


@dataclass(frozen=True, eq=False)
class BlockLoop(For):
    """Runs the work of several blocks of the user's grid, one after another. They share no data."""

    tiles: Expr = field(default=ZERO, repr=False)
    """The size of the user's grid, in a persistent kernel."""


declared.register(Await, lambda stmt: stmt.finished)


@declared.register
def _ring_accesses(stmt: RingOp) -> list[Access]:
    return [Access(buffer.whole, Mode.WRITE) for buffer in stmt.ring.buffers]
