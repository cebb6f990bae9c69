"""What statements read and write. Dependence, liveness, pipelining and barriers all start from `accesses`."""

from __future__ import annotations

import enum
import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from tilebridge.core.ir import (
    Atomic,
    AtomicOp,
    Buffer,
    Copy,
    Expr,
    Gemm,
    Move,
    Reduce,
    Region,
    Scan,
    Stmt,
    Store,
    Var,
    walk,
)


class Mode(enum.Enum):
    READ = "read"
    WRITE = "write"
    """May read as well."""
    ATOMIC = "atomic"


@dataclass(frozen=True)
class Access:
    region: Region
    mode: Mode

    @property
    def buffer(self) -> Buffer:
        return self.region.buffer


def _element(buffer: Buffer, indices: tuple[Expr, ...], width: int = 1) -> Region:
    return Region(buffer, indices, (*(1,) * (len(indices) - 1), width)[: len(indices)])


@functools.singledispatch
def declared(stmt: Stmt) -> Iterable[Access]:
    """The regions that a statement names as operands. A new kind of statement registers its own."""
    match stmt:
        case Store():
            return [Access(_element(stmt.buffer, stmt.indices), Mode.WRITE)]
        case Atomic():
            mode = Mode.READ if stmt.op is AtomicOp.LOAD else Mode.ATOMIC
            return [Access(_element(stmt.buffer, stmt.indices, stmt.width), mode)]
        case Move():
            ends = ((stmt.source, Mode.READ), (stmt.dest, Mode.WRITE))
            return [Access(Region(run.buffer, (run.offset,), (run.count,)), mode) for run, mode in ends]
        case Copy():
            return [Access(stmt.source, Mode.READ), Access(stmt.dest, Mode.WRITE)]
        case Gemm():
            return [Access(stmt.a, Mode.READ), Access(stmt.b, Mode.READ), Access(stmt.c, Mode.WRITE)]
        case Reduce() | Scan():
            return [*(Access(r, Mode.READ) for r in stmt.sources), *(Access(r, Mode.WRITE) for r in stmt.dests)]
    return ()


@walk.remembered
def own_accesses(stmt: Stmt) -> tuple[Access, ...]:
    """The statement's accesses, without those of its bodies."""
    loads = walk.loads(walk.expressions(stmt))
    return (*(Access(_element(load.buffer, load.args), Mode.READ) for load in loads), *declared(stmt))


def accesses(body: Iterable[Stmt]) -> Iterator[Access]:
    for stmt in walk.statements(body):
        yield from own_accesses(stmt)


@dataclass(frozen=True)
class Effects:
    """Whole buffers, by the memory that they occupy, and variables. A binding counts as a write."""

    reads: frozenset[Buffer | Var] = frozenset()
    writes: frozenset[Buffer | Var] = frozenset()

    def __or__(self, other: Effects) -> Effects:
        return Effects(self.reads | other.reads, self.writes | other.writes)

    def touches(self, item: Buffer | Var) -> bool:
        return item in self.reads or item in self.writes

    def conflicts(self, other: Effects) -> bool:
        """Whether the two may not change places."""
        return not (
            self.writes.isdisjoint(other.reads)
            and self.writes.isdisjoint(other.writes)
            and self.reads.isdisjoint(other.writes)
        )
