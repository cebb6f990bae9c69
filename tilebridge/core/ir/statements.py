"""Statements of both levels. They are immutable and distinct by identity.

The body of a kernel runs on every thread of a block. Tile statements (`Parallel`, `Copy`, `Gemm`, `Reduce`, `Scan`)
share their elements among those threads. At tile level the meaning is sequential: each statement is finished, by all
threads, before the next begins, and global accesses out of bounds read 0 or do nothing. Lowering replaces the tile
statements, makes every bounds check and barrier explicit, and flattens every buffer; what remains is the thread level.

A variable is visible from its binding to the end of the enclosing body. Passes copy code without renaming, so one
`Var` may be bound at several places; a use means the nearest binding.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import TypeAlias

from tilebridge.core.errors import Span
from tilebridge.core.ir.arith import FALSE, TRUE
from tilebridge.core.ir.buffers import Buffer, Region, Run
from tilebridge.core.ir.expr import Expr, Var

BINDS = {"binds": True}
"""Field metadata: the field's variables are defined by the statement, not used by it."""
NESTED = {"nested": True}
"""Field metadata: the field is a body."""


@dataclass(frozen=True, eq=False)
class Stmt:
    span: Span | None = field(default=None, kw_only=True, repr=False)


Body: TypeAlias = tuple[Stmt, ...]


@dataclass(frozen=True, eq=False)
class Let(Stmt):
    var: Var = field(metadata=BINDS)
    value: Expr


@dataclass(frozen=True, eq=False)
class Store(Stmt):
    """`value` has the buffer's dtype."""

    buffer: Buffer
    indices: tuple[Expr, ...]
    value: Expr


@dataclass(frozen=True, eq=False)
class If(Stmt):
    condition: Expr
    then: Body = field(metadata=NESTED)
    otherwise: Body = field(default=(), metadata=NESTED)


@dataclass(frozen=True, eq=False)
class For(Stmt):
    """`for var in range(extent)`. The extent is evaluated once. Frontends express a start and a step through `var`."""

    var: Var = field(metadata=BINDS)
    extent: Expr
    body: Body = field(metadata=NESTED)
    unroll: bool = False
    stages: int | None = None
    """Asks for a pipeline with this many buffers for each prefetched tile; 0 leaves the number to the compiler."""


@dataclass(frozen=True, eq=False)
class While(Stmt):
    condition: Expr
    body: Body = field(metadata=NESTED)


@dataclass(frozen=True, eq=False)
class Break(Stmt):
    """Leaves the nearest `For` or `While`."""


@dataclass(frozen=True, eq=False)
class Continue(Stmt):
    """Starts the next iteration of the nearest `For` or `While`."""


@dataclass(frozen=True, eq=False)
class Return(Stmt):
    """Ends the thread."""


@dataclass(frozen=True, eq=False)
class ThreadGroup(Stmt):
    """Only threads `first` to `first + count - 1` run the body. The kernel's thread variable is not renumbered."""

    first: int
    count: int
    body: Body = field(metadata=NESTED)


@dataclass(frozen=True, eq=False)
class Barrier(Stmt):
    """Waits for the whole block or, with a `name`, for `count` threads (whole waves); orders their memory accesses.

    With `waits` off, a thread counts as arrived and goes on. Threads that have ended count as arrived at a barrier
    of the whole block.
    """

    name: int | None = None
    count: int | None = None
    waits: bool = True


@dataclass(frozen=True, eq=False)
class WaveBarrier(Stmt):
    """Waits for the lanes of `mask` in this wave (all, if None), and orders their memory accesses."""

    mask: Expr | None = None


class AtomicOp(enum.Enum):
    ADD = "add"
    MIN = "min"
    MAX = "max"
    AND = "and"
    OR = "or"
    XOR = "xor"
    EXCHANGE = "exchange"
    CAS = "cas"
    LOAD = "load"
    STORE = "store"


class Order(enum.Enum):
    RELAXED = "relaxed"
    CONSUME = "consume"
    ACQUIRE = "acquire"
    RELEASE = "release"
    ACQ_REL = "acq_rel"
    SEQ_CST = "seq_cst"


class Scope(enum.Enum):
    BLOCK = "block"
    DEVICE = "device"
    SYSTEM = "system"


@dataclass(frozen=True, eq=False)
class Atomic(Stmt):
    """One atomic operation on each of `width` consecutive elements of the last axis. A tile's is a `Parallel` of these.

    `values` (none for LOAD) have the buffer's dtype; `results` are empty, or receive the old values. CAS compares bit
    patterns with `expected`. MIN and MAX mean what `Op.MIN` and `Op.MAX` do. Where `mask` is false, or at tile level
    out of bounds, nothing is touched and the result is 0. At thread level the address is aligned to the whole width.
    """

    op: AtomicOp
    buffer: Buffer
    indices: tuple[Expr, ...]
    values: tuple[Expr, ...]
    results: tuple[Var, ...] = field(default=(), metadata=BINDS)
    order: Order = Order.RELAXED
    scope: Scope = Scope.DEVICE
    expected: Expr | None = None
    mask: Expr = TRUE
    bulk: bool = False
    """A hint: send the whole loop's updates through a copy engine, wherever that is legal."""

    @property
    def width(self) -> int:
        return len(self.values or self.results)


class ShuffleMode(enum.Enum):
    INDEX = "index"
    XOR = "xor"
    UP = "up"
    DOWN = "down"
    BALLOT = "ballot"


@dataclass(frozen=True, eq=False)
class Shuffle(Stmt):
    """Reads `value` from another lane, within groups of `width` lanes: a power of two, at most the wave.

    INDEX reads lane `lane % width` of the group. UP and DOWN keep the own value where they would leave the group, and
    XOR where it would reach a later group. `mask` names the lanes that take part; None means all that the wave has.

    BALLOT has a uint32 value, a width of 32 and no use for `lane`. Bit `n` of its result tells whether lane `n` of the
    group takes part and has a value other than 0.
    """

    result: Var = field(metadata=BINDS)
    mode: ShuffleMode
    value: Expr
    lane: Expr
    width: int
    mask: Expr | None = None


@dataclass(frozen=True, eq=False)
class Print(Stmt):
    """Prints the parts, text as it is and values by their dtype, and ends the line."""

    parts: tuple[str | Expr, ...]


@dataclass(frozen=True, eq=False)
class Assert(Stmt):
    condition: Expr
    message: str = ""


# The tile level.


@dataclass(frozen=True, eq=False)
class Parallel(Stmt):
    """Runs the body once for each point of a box, in no order. The body holds no tile statement and no barrier."""

    vars: tuple[Var, ...] = field(metadata=BINDS)
    extents: tuple[Expr, ...]
    body: Body = field(metadata=NESTED)


class Eviction(enum.Enum):
    """A hint: when the cache should give up the global side of a copy."""

    NORMAL = "evict_normal"
    FIRST = "evict_first"
    LAST = "evict_last"


@dataclass(frozen=True, eq=False)
class Copy(Stmt):
    """Copies between regions of equal `shape`, converting the dtype. `bulk` off forbids the copy engines."""

    source: Region
    dest: Region
    bulk: bool = True
    eviction: Eviction = Eviction.NORMAL


class WarpPolicy(enum.Enum):
    SQUARE = "Square"
    FULL_ROW = "FullRow"
    FULL_COLUMN = "FullCol"


@dataclass(frozen=True, eq=False)
class Gemm(Stmt):
    """`c += a @ b`, or `c = a @ b` where `clear` holds. The matrices are the regions' last two axes.

    Other axes have extent 1. `a` and `b` are shared or fragments. `tf32` lets float32 inputs lose all but ten bits of
    their fraction. `policy` is a hint for splitting `c` among waves.
    """

    a: Region
    b: Region
    c: Region
    transpose_a: bool = False
    transpose_b: bool = False
    clear: Expr = FALSE
    policy: WarpPolicy = WarpPolicy.SQUARE
    tf32: bool = False

    @property
    def sizes(self) -> tuple[int, int, int]:
        """M, N and K."""
        return self.c.extents[-2], self.c.extents[-1], self.a.extents[-2 if self.transpose_a else -1]


@dataclass(frozen=True)
class Combiner:
    """An associative function of two tuples, `results(left, right)`, with its identity. It reads no memory."""

    left: tuple[Var, ...]
    right: tuple[Var, ...]
    results: tuple[Expr, ...]
    identity: tuple[Expr, ...]


@dataclass(frozen=True, eq=False)
class Reduce(Stmt):
    """Folds `sources` along `axis` of their `extents`, in any order. With `clear` off, the old `dests` count once too.

    Each dest has the `shape` that is left. Sources convert to the dtypes of the combiner, and results to the dests'.
    """

    sources: tuple[Region, ...]
    dests: tuple[Region, ...]
    axis: int
    combiner: Combiner
    clear: bool = True


@dataclass(frozen=True, eq=False)
class Scan(Stmt):
    """An inclusive prefix fold along `axis` of the sources' `extents`, into dests of the same `shape`."""

    sources: tuple[Region, ...]
    dests: tuple[Region, ...]
    axis: int
    combiner: Combiner
    reverse: bool = False


TILE_STATEMENTS = (Parallel, Copy, Gemm, Reduce, Scan)


# The thread level.


@dataclass(frozen=True, eq=False)
class Move(Stmt):
    """One vector access between memory and a local buffer of the same dtype.

    Its size is a power of two, and both sides are aligned to it. Where `mask` is false, a load gives zeros and a
    store does nothing.
    """

    dest: Run
    source: Run
    mask: Expr = TRUE


@dataclass(frozen=True, eq=False)
class Descriptor:
    """A kernel argument that tells a copy engine about a global tensor. Axes are listed innermost first.

    `strides` are in bytes, and omit the innermost axis. `swizzle` is the span in bytes of the pattern in shared
    memory, or 0. The launcher evaluates the expressions and encodes the result.
    """

    name: str
    buffer: Buffer
    shape: tuple[Expr, ...]
    strides: tuple[Expr, ...]
    box: tuple[int, ...]
    swizzle: int


@dataclass(frozen=True)
class Instruction:
    """The base of a backend's own operations. A subclass holds the static choices and documents the operands."""


@dataclass(frozen=True, eq=False)
class Issue(Stmt):
    """Runs a backend's instruction. It returns results by writing to runs of local buffers."""

    instruction: Instruction
    operands: tuple[Expr | Run | Descriptor, ...] = ()
