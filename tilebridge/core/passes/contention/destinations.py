"""Which atomics the contention passes may rewrite, and what those passes need to know of them.

A destination is a global buffer that the kernel only ever updates, atomically, by one associative and commutative
operator, at less than system scope. Nothing in the kernel reads it, stores to it or may alias it. So no thread can
tell when an update lands, except through an old value that it asks for, or through an atomic that orders memory.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from tilebridge.core.ir import (
    Atomic,
    AtomicOp,
    Barrier,
    Body,
    Buffer,
    Descriptor,
    DType,
    Expr,
    For,
    Issue,
    Kernel,
    Op,
    Order,
    Parallel,
    Scope,
    Space,
    Stmt,
    While,
    all_of,
    apply,
    bitcast,
    const,
    walk,
)
from tilebridge.core.ir.dtypes import boolean, float32, int32, unsigned
from tilebridge.core.passes.atomics import COMBINERS
from tilebridge.core.passes.context import Context
from tilebridge.core.passes.divergence import exits

_TRIPS_OF_AN_UNBOUNDED_LOOP = 16
_UNBOUNDED = 1 << 20
_LARGEST_KNOWN = (1 << 31) - 1


@dataclass(frozen=True)
class Site:
    """An atomic, with the statements around it, outermost first."""

    atomic: Atomic
    path: tuple[Stmt, ...]

    @property
    def parallel(self) -> Parallel | None:
        return next((stmt for stmt in self.path if isinstance(stmt, Parallel)), None)

    @property
    def loops(self) -> list[For | While]:
        return [stmt for stmt in self.path if isinstance(stmt, For | While)]

    def runs_once_per_point(self) -> bool:
        """Whether it is in a `Parallel`, with only branches between, that no point leaves early."""
        if self.parallel is None or exits(self.parallel.body):
            return False
        return not any(stmt in self.loops for stmt in self.path[self.path.index(self.parallel) :])

    def updates(self, threads: int) -> int:
        """An estimate of how many elements one block updates here."""
        extents = [loop.extent.high if isinstance(loop, For) else _UNBOUNDED for loop in self.loops]
        trips = math.prod(extent if extent < _UNBOUNDED else _TRIPS_OF_AN_UNBOUNDED_LOOP for extent in extents)
        return trips * self.atomic.width * (points(self.parallel) if self.parallel else threads)


@dataclass(frozen=True)
class Destination:
    buffer: Buffer
    op: AtomicOp
    sites: tuple[Site, ...]

    @property
    def is_relaxed(self) -> bool:
        return all(site.atomic.order is Order.RELAXED for site in self.sites)

    @property
    def returns_values(self) -> bool:
        return any(site.atomic.results for site in self.sites)

    @property
    def accumulator(self) -> DType:
        """The dtype in which updates are combined on their way."""
        dtype = self.buffer.dtype
        return dtype if dtype.bits >= 32 else float32 if dtype.is_float else int32

    @property
    def identity(self) -> Expr:
        """Of the operator, in the accumulator's dtype."""
        dtype = self.accumulator
        if dtype.is_float:
            return const(-0.0 if self.op is AtomicOp.ADD else math.nan, dtype)
        low, high = self.buffer.dtype.limits
        return const({AtomicOp.MIN: high, AtomicOp.MAX: low, AtomicOp.AND: -1}.get(self.op, 0), dtype)

    def matters(self, partial: Expr) -> Expr:
        """Whether a combined update differs from the identity."""
        if partial.dtype.is_float and self.op is not AtomicOp.ADD:
            return ~apply(Op.ISNAN, partial)
        return differs(partial, self.identity)


def differs(a: Expr, b: Expr) -> Expr:
    """Compares bit patterns."""
    bits = unsigned(a.dtype.bits)
    return apply(Op.NE, bitcast(a, bits), bitcast(b, bits))


def points(loop: Parallel) -> int:
    return math.prod(extent.high for extent in loop.extents)


def cell(atomic: Atomic, lane: int = 0) -> tuple[Expr, Expr]:
    """The row-major number of the element that a lane of the atomic updates, and whether it is within bounds."""
    indices = [index + lane * (axis == len(atomic.indices) - 1) for axis, index in enumerate(atomic.indices)]
    number: Expr = const(0)
    for index, extent in zip(indices, atomic.buffer.shape, strict=True):
        number = number * extent + index
    return number, all_of((i >= 0) & (i < extent) for i, extent in zip(indices, atomic.buffer.shape, strict=True))


def element(buffer: Buffer, number: Expr) -> tuple[Expr, ...]:
    """The inverse of `cell`. A number beyond the last element is out of bounds on the first axis."""
    indices: list[Expr] = []
    for extent in reversed(buffer.shape[1:]):
        indices.insert(0, number % extent)
        number = number // extent
    return (number, *indices)[: len(buffer.shape)]


def size(extents: Iterable[Expr]) -> Expr:
    product: Expr = const(1)
    for extent in extents:
        product = product * extent
    return product


def is_known(cells: Expr) -> bool:
    """Whether a size is a constant, and not the bound that stands for a pointer's."""
    return cells.low == cells.high < _LARGEST_KNOWN


def orders_memory(body: Iterable[Stmt]) -> bool:
    """Whether anything here may order other accesses as another block sees them."""
    return any(
        isinstance(stmt, Issue) or (isinstance(stmt, Atomic) and stmt.order is not Order.RELAXED)
        for stmt in walk.statements(body)
    )


def has_named_barriers(kernel: Kernel) -> bool:
    """Threads may wait at one for others that are further on, so a barrier of the whole block could deadlock them."""
    return any(isinstance(stmt, Barrier) and stmt.name is not None for stmt in walk.statements(kernel.body))


def may_wait(kernel: Kernel, context: Context) -> bool:
    """Whether a thread may wait for some others: at a named barrier, or in a loop until they have written memory."""
    if has_named_barriers(kernel):
        return True
    written = context.effects(*kernel.body).writes
    for loop in walk.statements(kernel.body):
        if isinstance(loop, While) or (isinstance(loop, For) and exits(loop.body)):
            polled = context.effects(loop).reads & written
            if any(isinstance(item, Buffer) and item.space is Space.GLOBAL for item in polled):
                return True
            if any(isinstance(stmt, Atomic) and stmt.results for stmt in walk.statements(loop.body)):
                return True
    return False


def shared_bytes(buffers: Iterable[Buffer]) -> int:
    return sum(b.size * b.dtype.bytes for b in {buffer.storage for buffer in buffers if buffer.space is Space.SHARED})


def shared_room(kernel: Kernel, context: Context) -> int:
    """How many more bytes of shared memory a block can take and still leave a multiprocessor nearly full."""
    return min(128 * kernel.threads, context.target.shared_bytes // 2) - shared_bytes(walk.buffers(kernel.body))


def _sites(body: Body, path: tuple[Stmt, ...] = ()) -> Iterator[Site]:
    for stmt in body:
        if isinstance(stmt, Atomic) and stmt.buffer.space is Space.GLOBAL:
            yield Site(stmt, path)
        for inner in walk.bodies(stmt):
            yield from _sites(inner, (*path, stmt))


def _otherwise_touched(body: Body) -> Iterator[Buffer]:
    for stmt in walk.statements(body):
        if isinstance(stmt, Atomic) or walk.bodies(stmt):
            yield from (load.buffer for load in walk.loads(walk.expressions(stmt)))
        else:
            yield from walk.buffers((stmt,))
        if isinstance(stmt, Issue):
            yield from (operand.buffer for operand in stmt.operands if isinstance(operand, Descriptor))


def destinations(kernel: Kernel, context: Context) -> list[Destination]:
    """At either level. `explain()` gets the reason for each other buffer with such atomics."""
    groups: dict[Buffer, list[Site]] = {}
    for site in _sites(kernel.body):
        groups.setdefault(context.storage(site.atomic.buffer), []).append(site)
    touched = {context.storage(buffer) for buffer in _otherwise_touched(kernel.body)} if groups else set()
    found = []
    for storage, sites in groups.items():
        first, atomics = sites[0].atomic, [site.atomic for site in sites]
        dtype = first.buffer.dtype
        if first.op not in COMBINERS or dtype is boolean or (dtype.is_float and dtype.bits < 16):
            continue
        if storage in touched or any(atomic.buffer is not first.buffer for atomic in atomics):
            reason = (
                "may share memory with another tensor" if context.guards.overlapping else "is also read or stored to"
            )
        elif any(atomic.op is not first.op for atomic in atomics):
            reason = "is also used by another atomic operation"
        elif any(atomic.scope is Scope.SYSTEM for atomic in atomics):
            reason = "is updated at system scope"
        else:
            found.append(Destination(first.buffer, first.op, tuple(sites)))
            continue
        context.note(first.span, f"plain atomics: {first.buffer.name} {reason}")
    return found
