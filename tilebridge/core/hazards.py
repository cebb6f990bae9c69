"""Whether two accesses to memory may come from different threads and meet in one cell."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass

from tilebridge.core.effects import Access, Mode, own_accesses
from tilebridge.core.ir import (
    FALSE,
    Atomic,
    AtomicOp,
    Buffer,
    Expr,
    If,
    Op,
    Order,
    Space,
    Stmt,
    Var,
    conjuncts,
    is_op,
    walk,
)
from tilebridge.core.ir.dtypes import INDEX
from tilebridge.core.ir.linear import coefficient
from tilebridge.core.ir.scheduled import Await, BulkCopy, PlannedGemm, RingOp, Spread
from tilebridge.core.loops import counter
from tilebridge.core.occupancy import footprint
from tilebridge.core.passes.context import Context
from tilebridge.core.passes.divergence import has_side_effects

PER_THREAD = "per thread"


@dataclass(frozen=True)
class Agent:
    """Who makes an access. Two with one `key` are the same thread wherever their `points` agree. None is anybody."""

    key: Hashable = None
    points: tuple[Var, ...] = ()


@dataclass(frozen=True)
class Touch:
    buffer: Buffer
    mode: Mode
    indices: tuple[Expr | None, ...]
    """None where the index comes from memory."""
    ranging: frozenset[Var]
    """The variables that take several values in this one touch."""
    agent: Agent
    commutes: Hashable = None
    """Equal, and not None, for atomics whose order nobody can observe."""
    orders: bool = False
    """An atomic that publishes, or acquires, the other accesses to global memory."""
    by_tile: bool = False
    """Whether the compiler, and not the user, has chosen the threads that make it."""

    def coarsened(self) -> Touch:
        """The same by any thread, anywhere in the buffer."""
        anywhere = (None,) * len(self.indices)
        return dataclasses.replace(self, indices=anywhere, ranging=frozenset(), agent=Agent())

    def renamed(self, values: Mapping[Var, Expr]) -> Touch:
        """The touch at other values of some variables, which may be any in their ranges. Its own points stay."""
        values = {var: value for var, value in values.items() if var not in self.agent.points}
        if all(index is None or index.free.isdisjoint(values) for index in self.indices):
            return self
        change = walk.Substitution(values)
        indices = tuple(None if index is None else change(index) for index in self.indices)
        added = {var for old, value in values.items() for var in value.free if var is not old}
        return dataclasses.replace(self, indices=indices, ranging=self.ranging | added)


def narrowed(agent: Agent, condition: Expr, thread: Var) -> Agent:
    """The agent under a condition: one fixed thread, if the condition names it."""
    for part in conjuncts(condition) if agent.key is PER_THREAD else ():
        if (is_op(part, Op.EQ) or is_op(part, Op.LT)) and part.free == {thread} and part.args[0].dtype is INDEX:
            left, right = part.args
            if not part.reads_memory and coefficient(left - right, thread) and is_op(part, Op.EQ):
                return Agent(part)
            if part is (thread < 1):
                return Agent(thread.equals(0))
    return agent


def touches(stmt: Stmt, agent: Agent, context: Context, bound: frozenset[Var] = frozenset()) -> Iterator[Touch]:
    """The accesses to global and shared memory of a statement and all within it."""
    by_engine = isinstance(stmt, Await | BulkCopy | PlannedGemm | RingOp)
    for access in own_accesses(stmt):
        if access.buffer.space in (Space.GLOBAL, Space.SHARED):
            touch = touch_of(access, Agent() if by_engine else agent, bound, context)
            if isinstance(stmt, Atomic) and access.buffer is stmt.buffer and access.region.origin == stmt.indices:
                commutes = None if stmt.results or stmt.op in _LAST_WINS else stmt.op
                touch = dataclasses.replace(touch, commutes=commutes, orders=stmt.order is not Order.RELAXED)
            yield dataclasses.replace(touch, by_tile=True) if by_engine else touch
    if isinstance(stmt, Spread):
        alone = stmt.layout.owners == context.threads or has_side_effects(stmt)
        agent = Agent(stmt.layout, stmt.vars) if alone else Agent()
    for place, body in enumerate(walk.bodies(stmt)):
        inner = narrowed(agent, stmt.condition, context.thread) if isinstance(stmt, If) and place == 0 else agent
        within = bound.union(walk.bound(stmt), *map(walk.bound, body))
        for touch in (touch for nested in body for touch in touches(nested, inner, context, within)):
            yield dataclasses.replace(touch, by_tile=True) if isinstance(stmt, Spread) else touch


_LAST_WINS = (AtomicOp.STORE, AtomicOp.EXCHANGE, AtomicOp.CAS)


def touch_of(access: Access, agent: Agent, bound: frozenset[Var], context: Context) -> Touch:
    steps = [counter("step", extent) for extent in access.region.extents]
    pairs = zip(access.region.origin, steps, strict=True)
    indices = tuple(None if start.reads_memory else start + step for start, step in pairs)
    free = {var for index in indices if index is not None for var in index.free}
    ranging = {var for var in free if var in bound or var in context.varying or var in steps}
    return Touch(access.buffer, access.mode, indices, frozenset(ranging), agent)


def may_conflict(earlier: Touch, later: Touch, context: Context) -> bool:
    """Whether the order of the two could matter, whatever their indices and threads."""
    if earlier.mode is later.mode is Mode.READ or (earlier.commutes and earlier.commutes is later.commutes):
        return False
    a, b = earlier.buffer, later.buffer
    if a.space is not Space.SHARED or b.space is not Space.SHARED:
        return context.storage(a) is context.storage(b)
    (low, first), (high, _) = sorted(
        ((context.shared_offsets[x.storage], x.storage) for x in (a, b)), key=lambda p: p[0]
    )
    return high < low + footprint(first, context)


def collide(earlier: Touch, later: Touch) -> bool:
    """For two that may conflict: whether different threads may be at one cell."""
    axes = zip(earlier.indices, later.indices, strict=True) if earlier.buffer is later.buffer else ()
    if any(a is not None and b is not None and (a.high < b.low or b.high < a.low) for a, b in axes):
        return False
    if earlier.agent.key is None or earlier.agent.key != later.agent.key:
        return earlier.buffer is not later.buffer or not _apart(earlier, later, {})
    if not earlier.agent.points:
        return False
    if earlier.buffer is not later.buffer:
        return True
    # Two different points agree up to some axis, and lie a positive distance apart on it.
    same: dict[Var, Expr] = {}
    for mine, theirs in zip(earlier.agent.points, later.agent.points, strict=True):
        distance = Var("distance", low=1, high=mine.high)
        if mine.high and not all(_apart(earlier, later, {**same, theirs: mine + d}) for d in (distance, -distance)):
            return True
        same[theirs] = mine
    return False


def _apart(earlier: Touch, later: Touch, given: dict[Var, Expr]) -> bool:
    """Whether the cells provably differ, when the later one's variables are as given or else anything."""
    change = walk.Substitution({**{var: Var.like(var.name, var) for var in later.ranging}, **given})
    pairs = [*zip(earlier.indices, later.indices, strict=True), (_offset(earlier), _offset(later))]
    return any(a is not None and b is not None and a.equals(change(b)) is FALSE for a, b in pairs)


def _offset(touch: Touch) -> Expr | None:
    """Of a shared cell, in row-major order. It joins again the indices that a source has cut from one number."""
    terms = [
        index * stride for index, stride in zip(touch.indices, touch.buffer.strides, strict=True) if index is not None
    ]
    is_known = touch.buffer.space is Space.SHARED and len(terms) == len(touch.indices) > 1
    return sum(terms[1:], terms[0]) if is_known else None
