"""Makes a block a program for one thread, in which per-thread code is `Parallel` loops over the threads.

Needs a kernel with no `Copy`, `Reduce` or `Scan`. Consecutive per-thread statements share a loop until one could see
another thread's write, so barriers need no code. A branch or loop in which threads part stays whole if its threads have
nothing to do with each other. Otherwise it runs in lockstep: every thread takes each step under a mask.

Ensures that a local buffer belongs to one `Parallel`, each point of which has its own. All others are shared.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass

from tilebridge.core import loops
from tilebridge.core.effects import Access, Mode, accesses
from tilebridge.core.errors import UnsupportedError
from tilebridge.core.ir import (
    ONE,
    TRUE,
    ZERO,
    Atomic,
    AtomicOp,
    Barrier,
    Body,
    Break,
    Buffer,
    Continue,
    Expr,
    For,
    Gemm,
    If,
    Kernel,
    Let,
    Load,
    Op,
    Parallel,
    Print,
    Return,
    Shuffle,
    ShuffleMode,
    Space,
    Stmt,
    Store,
    Var,
    WaveBarrier,
    While,
    apply,
    cast,
    conjuncts,
    const,
    is_op,
    select,
    walk,
)
from tilebridge.core.ir.dtypes import int32, uint32
from tilebridge.core.ir.linear import coefficient
from tilebridge.core.passes.atomics import with_operands_fixed
from tilebridge.core.passes.context import Context
from tilebridge.core.passes.divergence import Divergence, exits
from tilebridge.core.passes.shuffles import source_lane

_COLLECTIVES = (Parallel, Gemm, Barrier, WaveBarrier, Shuffle)


def split_threads(kernel: Kernel, context: Context) -> Kernel:
    fragments = {buffer for buffer in walk.buffers(kernel.body) if buffer.space is Space.FRAGMENT}
    divergence = Divergence(kernel, context)
    tiles = (fragments & divergence.tiles) - divergence.private
    body = walk.transform(kernel.body, functools.partial(_replicated, kernel.thread, divergence.private))
    body = _moved(_moved(body, tiles, Space.SHARED), fragments - tiles, Space.LOCAL)
    kernel = dataclasses.replace(kernel, body=body)
    deal = functools.partial(_dealt, kernel, Divergence(kernel, context).varying, _locals(body))
    kernel = dataclasses.replace(kernel, body=walk.transform(body, deal))
    return dataclasses.replace(kernel, body=_Splitter(kernel, context).run())


def _replicated(thread: Var, private: Set[Buffer], stmt: Stmt) -> Body | None:
    """Where each thread has its own copy of a fragment, each runs the whole of a loop that writes it."""
    touched = [access for access in accesses([stmt]) if access.buffer in private] if private else []
    if isinstance(stmt, Gemm) and touched:
        message = f"on cpu, a GEMM cannot use {touched[0].buffer.name}, which each thread sets to values of its own"
        raise UnsupportedError(message, stmt.span, "Fill it in a T.Parallel loop.")
    if not isinstance(stmt, Parallel) or all(access.mode is Mode.READ for access in touched):
        return None

    def once(inner: Stmt) -> Body | None:
        return (dataclasses.replace(inner, mask=inner.mask & thread.equals(0)),) if isinstance(inner, Atomic) else None

    return loops.unrolled(stmt.vars, walk.transform(stmt.body, once), stmt.span)


def _moved(body: Body, buffers: Iterable[Buffer], space: Space) -> Body:
    @functools.cache
    def moved(buffer: Buffer) -> Buffer:
        return dataclasses.replace(buffer, space=space, base=buffer.base and moved(buffer.base))

    return walk.Substitution({}, {buffer: moved(buffer) for buffer in buffers}).body(body)


def _locals(body: Iterable[Stmt]) -> Counter[Buffer]:
    return Counter(access.buffer.storage for access in accesses(body) if access.buffer.space is Space.LOCAL)


def _unbound(body: Iterable[Stmt]) -> set[Var]:
    body = tuple(body)
    return walk.used(body) - walk.bound_within(body)


def _dealt(kernel: Kernel, varying: Set[Var | Buffer], uses: Counter[Buffer], stmt: Stmt) -> Body | None:
    """Deals out to the threads the points of a `Parallel` that uses what only a thread has."""
    if not isinstance(stmt, Parallel):
        return None
    outlives = any(count < uses[local] and local in varying for local, count in _locals([stmt]).items())
    shuffles = any(isinstance(inner, _COLLECTIVES) for inner in walk.statements(stmt.body))
    if not outlives and not shuffles and varying.isdisjoint(_unbound([stmt])):
        return None
    points = math.prod(extent.high for extent in stmt.extents)
    turn = Var.below("turn", -(-points // kernel.threads))
    point = turn * kernel.threads + kernel.thread
    inner = walk.Substitution(loops.unflatten(point, stmt.vars)).body(stmt.body)
    return (For(turn, const(turn.high + 1), loops.guarded(point < points, inner, stmt.span), span=stmt.span),)


@dataclass(frozen=True)
class _Place:
    """Where a statement stands: within these masks, outermost first."""

    masks: tuple[Buffer, ...] = ()
    loop: int = 0
    """The position of the nearest loop's mask. That of its iteration comes next."""

    def within(self, *masks: Buffer) -> _Place:
        return dataclasses.replace(self, masks=(*self.masks, *masks))


class _Splitter:
    def __init__(self, kernel: Kernel, context: Context) -> None:
        self.kernel, self.context, self.thread = kernel, context, kernel.thread
        self.divergence = Divergence(kernel, context)
        self.saved: dict[Var, Buffer] = {}
        """Where each thread's value of a variable waits for a later loop."""
        self.private: set[Buffer] = set()

    def run(self) -> Body:
        returns = not self.divergence.divergent.isdisjoint(exits(self.kernel.body))
        root = self._array("running")
        start = (self._loop([self._set(root, TRUE)]),) if returns else ()
        body = (*start, *self._body(self.kernel.body, _Place((root,) if returns else ())))
        read = {access.buffer for access in accesses(body) if access.mode is Mode.READ}
        unread = set(self.saved.values()) - read
        body = walk.transform(body, lambda stmt: () if isinstance(stmt, Store) and stmt.buffer in unread else None)
        others = [b for b in walk.buffers(body) if b.space is Space.LOCAL and b.storage not in self.private]
        widen = _Widen([b for b in others if b.storage in self.divergence.varying], self.thread, self.kernel.threads)
        return _moved(walk.transform(body, widen.statement), others, Space.SHARED)

    def _array(self, name: str) -> Buffer:
        return Buffer.dense(name, int32, Space.SHARED, (self.kernel.threads,))

    def _holds(self, place: _Place) -> Expr:
        return place.masks[-1][self.thread] > 0 if place.masks else TRUE

    def _set(self, mask: Buffer, condition: Expr) -> Stmt:
        return Store(mask, (self.thread,), cast(condition, int32))

    def _restored(self, body: Iterable[Stmt]) -> Body:
        """The statements, behind the values that they need of earlier loops."""
        result: list[Stmt] = []
        known: set[Var] = set()
        for stmt in body:
            needed = sorted((walk.used([stmt]) & self.saved.keys()) - known, key=lambda var: var.order)
            result += [*(Let(var, self.saved[var][self.thread]) for var in needed), stmt]
            known.update(needed, walk.bound(stmt))
        return tuple(result)

    def _loop(self, body: Iterable[Stmt], condition: Expr = TRUE) -> Stmt:
        inner = self._restored(body)
        return Parallel((self.thread,), (const(self.kernel.threads),), loops.guarded(condition, inner))

    def _if_any(self, mask: Buffer, then: Body, otherwise: Body = ()) -> Body:
        found = Buffer.dense("any", int32, Space.SHARED, (1,))
        clear, note = (Store(found, (ZERO,), const(value, int32)) for value in (0, 1))
        return clear, self._loop([note], mask[self.thread] > 0), If(found[0] > 0, then, otherwise)

    def _body(self, body: Body, place: _Place) -> Body:
        result: list[Stmt] = []
        pending: list[Stmt] = []
        touched: dict[Buffer, bool] = {}

        def flush() -> None:
            if pending:
                result.append(self._loop(pending, self._holds(place)))
            pending.clear()
            touched.clear()

        for stmt in (step for original in body for step in self._steps(original)):
            if not self._is_per_thread(stmt):
                flush()
                result += self._together(stmt, place)
                continue
            own = {key: any(a.mode is not Mode.READ for a in found) for key, found in self._visible(stmt).items()}
            if any(key in touched and (writes or touched[key]) for key, writes in own.items()):
                flush()
            touched.update(own)
            pending.append(stmt)
            for var in () if walk.bodies(stmt) else walk.bound(stmt):
                array = self.saved.setdefault(
                    var, Buffer.dense(var.name, var.dtype, Space.SHARED, (self.kernel.threads,))
                )
                pending.append(Store(array, (self.thread,), var))
            if any(isinstance(inner, Print) for inner in walk.statements([stmt])):
                flush()
        flush()
        return tuple(result)

    def _visible(self, stmt: Stmt) -> dict[Buffer, list[Access]]:
        """The accesses that other threads could notice, by their memory."""
        found = defaultdict(list)
        for access in accesses([stmt]):
            if access.buffer.space is not Space.LOCAL:
                found[self.context.storage(access.buffer)].append(access)
        return found

    def _steps(self, stmt: Stmt) -> Iterator[Stmt]:
        """The statement, in parts of which none both writes memory and reads what other threads write there."""
        steps: Iterable[Stmt] = (stmt,)
        if isinstance(stmt, Shuffle):
            steps = self._exchange(stmt)
        elif isinstance(stmt, Store | Atomic) and self._is_per_thread(stmt) and self._interacts(stmt):
            if isinstance(stmt, Atomic):
                lets, fixed = with_operands_fixed(stmt)
                steps = (*lets, fixed)
            else:
                reads = {value: Var.like("read", value) for value in (*stmt.indices, stmt.value) if value.reads_memory}
                steps = (*(Let(var, value) for value, var in reads.items()), walk.Substitution(reads).operands(stmt))
        for step in steps:
            if step is not stmt and not isinstance(step, Parallel):
                self.divergence.varying.update(walk.bound(step))
                self.divergence.divergent.add(step)
            yield step

    def _exchange(self, stmt: Shuffle) -> Body:
        thread, threads, lanes = self.thread, self.kernel.threads, max(self.context.target.lanes, stmt.width)
        if stmt.mode is ShuffleMode.BALLOT:
            votes = Buffer.dense("votes", uint32, Space.SHARED, (-(-threads // stmt.width),))
            bit = cast(apply(Op.NE, stmt.value, 0), uint32) << cast(thread % stmt.width, uint32)
            return (
                loops.parallel(votes.extents, lambda at: [Store(votes, tuple(at), const(0, uint32))], stmt.span),
                Atomic(AtomicOp.OR, votes, (thread // stmt.width,), (bit,)),
                Let(stmt.result, votes[thread // stmt.width]),
            )
        slots = Buffer.dense("exchange", stmt.value.dtype, Space.SHARED, (threads,))
        source = thread // lanes * lanes + source_lane(stmt, thread % lanes, lanes)
        return Store(slots, (thread,), stmt.value), Let(stmt.result, slots[select(source < threads, source, thread)])

    def _is_per_thread(self, stmt: Stmt) -> bool:
        """Whether each thread can run the whole statement by itself, and all need to."""
        divergence = self.divergence
        if isinstance(stmt, (*_COLLECTIVES, Break, Continue, Return)):
            return False
        if isinstance(stmt, Let):
            return stmt.var in divergence.varying
        if walk.bodies(stmt):
            if stmt not in divergence.splitting and stmt not in divergence.divergent:
                return False
            if exits((stmt,)) or any(isinstance(inner, _COLLECTIVES) for inner in walk.statements([stmt])):
                return False
            return self._has_one_thread(stmt) or not self._interacts(stmt)
        if isinstance(stmt, Atomic | Print) or (isinstance(stmt, Store) and stmt.buffer.storage in divergence.varying):
            return True
        return stmt in divergence.divergent or any(map(divergence.varies, walk.expressions(stmt)))

    def _has_one_thread(self, stmt: Stmt) -> bool:
        if not isinstance(stmt, If) or stmt.otherwise:
            return False
        tests = [test for test in conjuncts(stmt.condition) if is_op(test, Op.EQ) and test.args[0].dtype is ZERO.dtype]
        gaps = [test.args[0] - test.args[1] for test in tests]
        return any(coefficient(gap, self.thread) and gap.free == {self.thread} and not gap.reads_memory for gap in gaps)

    def _interacts(self, stmt: Stmt) -> bool:
        """Whether the result may depend on threads keeping in step. One that updates a cell of its own does not."""
        inner = walk.bound_within([stmt])
        for found in self._visible(stmt).values():
            origin = found[0].region.origin
            steady = all(not index.reads_memory and inner.isdisjoint(index.free) for index in origin)
            one_cell = steady and all(access.region == found[0].region for access in found)
            own_cell = one_cell and any(map(self.divergence.varies, origin))
            if len(found) > 1 and not own_cell and any(access.mode is not Mode.READ for access in found):
                return True
        return False

    def _together(self, stmt: Stmt, place: _Place) -> Body:
        """A statement that the block runs once."""
        parts = stmt in self.divergence.splitting
        match stmt:
            case Barrier() | WaveBarrier():
                return ()
            case Parallel():
                self.private.update(_locals([stmt]).keys() & self.divergence.varying)
            case Break() | Continue() | Return() if stmt in self.divergence.divergent:
                start = 0 if isinstance(stmt, Return) else place.loop + isinstance(stmt, Continue)
                leave = [Store(mask, (self.thread,), const(0, int32)) for mask in place.masks[start:]]
                return (self._loop(leave, self._holds(place)),)
            case If() if parts:
                return self._branch(stmt, place)
            case For() | While() if parts or (isinstance(stmt, While) and stmt in self.divergence.divergent):
                return self._repeat(stmt, place)
            case If() | For() | While():
                return (walk.with_bodies(stmt, lambda inner: self._body(inner, place)),)
        return (stmt,)

    def _branch(self, stmt: If, place: _Place) -> Body:
        self.context.note(stmt.span, "threads take the arms of this branch in lockstep")
        tests = ((stmt.condition, stmt.then), (~stmt.condition, stmt.otherwise))
        arms = [(self._array("taken"), test, body) for test, body in tests if body]
        result = [self._loop([self._set(mask, self._holds(place) & test) for mask, test, _ in arms])]
        for mask, _, body in arms:
            result += self._if_any(mask, self._body(body, place.within(mask)))
        return tuple(result)

    def _repeat(self, stmt: For | While, place: _Place) -> Body:
        self.context.note(stmt.span, "threads run this loop in lockstep")
        looping, iterating, thread = self._array("looping"), self._array("iterating"), self.thread
        start = [self._set(looping, self._holds(place))]
        if isinstance(stmt, For):
            extents = Buffer.dense("extent", ONE.dtype, Space.SHARED, (self.kernel.threads,))
            start.append(Store(extents, (thread,), select(self._holds(place), stmt.extent, 0)))
        condition = stmt.var < extents[thread] if isinstance(stmt, For) else stmt.condition
        stay = [self._set(looping, (looping[thread] > 0) & condition), Store(iterating, (thread,), looping[thread])]
        inner = dataclasses.replace(place, loop=len(place.masks)).within(looping, iterating)
        test = self._loop(stay)
        body = (test, *self._if_any(looping, self._body(stmt.body, inner), (Break(),)))
        repeat = For(stmt.var, const(stmt.extent.high), body) if isinstance(stmt, For) else While(TRUE, body)
        return self._loop(start), repeat


class _Widen(walk.Substitution):
    """Gives local buffers a last axis, for the thread."""

    def __init__(self, buffers: list[Buffer], thread: Var, threads: int) -> None:
        super().__init__({})
        self.thread = thread
        retyped = {buffer.storage for buffer in buffers if buffer.dtype.bits != buffer.storage.dtype.bits}
        self.wide: dict[Buffer, Buffer] = {}
        for buffer in dict.fromkeys([*(each.storage for each in buffers), *buffers]):
            storage = buffer.storage
            if storage in retyped:
                strides = (*buffer.strides, const(storage.size * storage.dtype.bytes // buffer.dtype.bytes))
            else:
                strides = (*(stride * threads for stride in buffer.strides), ONE)
            shape, base = (*buffer.shape, const(threads)), buffer.base and self.wide[buffer.base]
            self.wide[buffer] = Buffer(buffer.name, buffer.dtype, Space.SHARED, shape, strides, buffer.span, base)

    def visit(self, original: Expr, args: tuple[Expr, ...]) -> Expr:
        if isinstance(original, Load) and original.buffer in self.wide:
            return self.wide[original.buffer][(*args, self.thread)]
        return super().visit(original, args)

    def statement(self, original: Stmt) -> Body:
        stmt = self.operands(original)
        if isinstance(stmt, Store) and stmt.buffer in self.wide:
            return (dataclasses.replace(stmt, buffer=self.wide[stmt.buffer], indices=(*stmt.indices, self.thread)),)
        return (stmt,)
