"""Runs the body of a parallel loop for a group of one thread's points, a statement at a time.

The points are independent, so all their loads can be issued before the first is used, and neighbouring accesses can
merge into vectors. A condition that differs within the group becomes a mask. A vector whose mask may differ between
its elements takes a scalar path where it does.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence

from tilebridge.core import loops
from tilebridge.core.addressing import in_bounds, throughout, vector_width
from tilebridge.core.copy_engines import LaneEngine, WaveAccess
from tilebridge.core.effects import accesses
from tilebridge.core.errors import Span
from tilebridge.core.ir import (
    FALSE,
    INDEX,
    TRUE,
    ZERO,
    Atomic,
    Body,
    Buffer,
    DType,
    Expr,
    For,
    If,
    Let,
    Load,
    Move,
    Op,
    Run,
    Space,
    Stmt,
    Store,
    Var,
    WaveBarrier,
    all_of,
    arith,
    conjuncts,
    const,
    is_op,
    select,
    walk,
)
from tilebridge.core.ir.dtypes import boolean
from tilebridge.core.ir.expr import DEEPEST_INLINED
from tilebridge.core.ir.scheduled import Lockstep
from tilebridge.core.passes.context import Context
from tilebridge.core.passes.divergence import varies
from tilebridge.core.passes.streams import masked_load

MEMORY = (Space.GLOBAL, Space.SHARED)


def can_group(body: Body, counters: Sequence[Var]) -> bool:
    """Whether the points of the group can take turns at each statement. They would share a thread's own variables."""
    differing: set[Var] = set(counters)
    for stmt in walk.statements(body):
        differs = any(not differing.isdisjoint(value.free) for value in walk.expressions(stmt))
        if not isinstance(stmt, Let | Store | If | For | Atomic) or (isinstance(stmt, For) and differs):
            return False
        if isinstance(stmt, Atomic) and stmt.width > 1:
            return False
        if isinstance(stmt, Store) and stmt.buffer.space is Space.LOCAL:
            return False
        differing.update(walk.bound(stmt) if differs or isinstance(stmt, Atomic) else ())
    return True


def gains_vectors(loop: Lockstep, context: Context) -> bool:
    """Whether it is worth running the iterations together, and no barrier has come between their statements."""
    if not all(isinstance(stmt, Let | Store | If) for stmt in walk.statements(loop.body)):
        return False
    regions = [access.region for access in accesses(loop.body) if access.buffer.space in MEMORY]
    return any(vector_width(r.buffer, context.offset(r.buffer, r.origin), loop.var, context) > 1 for r in regions)


def _guard_of_next(node: Expr, guard: Expr, done: Sequence[Expr]) -> Expr:
    """The condition under which the node evaluates its next operand."""
    chooses = is_op(node, Op.SELECT) or (node.dtype is boolean and (is_op(node, Op.AND) or is_op(node, Op.OR)))
    if not (chooses and done):
        return guard
    return guard & (done[0] if len(done) == 1 and not is_op(node, Op.OR) else ~done[0])


@dataclasses.dataclass(frozen=True)
class _Site:
    """One access, for all points of the group. The last counter is the one along which vectors run."""

    buffer: Buffer
    offset: Expr
    mask: Expr
    counters: list[Var]
    width: int

    @property
    def element(self) -> Expr:
        return loops.flatten(self.counters)

    @property
    def count(self) -> int:
        return math.prod(counter.high + 1 for counter in self.counters)


class Group:
    def __init__(self, counters: Sequence[Var], context: Context, written: frozenset[Buffer | Var]) -> None:
        self.counters = counters
        self.context = context
        self.written = written
        self.background: LaneEngine | None = None
        self.ways: dict[str, None] = {}
        """How memory was accessed, for `explain()`."""
        self.bound: dict[Expr, Expr] = {}
        self.settled: set[Buffer] = set()
        """Registers that hold one value for each point, and never change."""
        self.masks: dict[Expr, set[Expr]] = {}
        """For each loaded register, the tests without which it holds zero."""
        self.code: list[Stmt] = []
        self.converged = context.threads % context.target.lanes == 0
        self.wave_fence: Body = (WaveBarrier(),)
        """Goes around an access by the wave engine, whose lanes touch memory for each other. Barriers were placed as
        if each touched its own elements."""
        self.span: Span | None = None

    def lower(self, body: Body, mask: Expr = TRUE) -> Body:
        outer, self.code = self.code, []
        for original in body if mask is not FALSE else ():
            used = {
                var: self.bound[var] for value in walk.expressions(original) for var in value.free if var in self.bound
            }
            stmt = walk.Substitution(used).operands(original) if used else original
            self.span = stmt.span
            match stmt:
                case Let():
                    self.bound[stmt.var] = self._settle(stmt.var.name, self._fetched(stmt.value, mask), mask)
                case Store():
                    self._store(stmt, mask)
                case Atomic():
                    self._atomic(stmt, mask)
                case Lockstep() if gains_vectors(stmt, self.context):
                    self._together(stmt, mask)
                case If() | For():
                    self._control(stmt, mask)
        code, self.code = self.code, outer
        return tuple(code)

    def _together(self, loop: Lockstep, mask: Expr) -> None:
        """The iterations join the group as further points."""
        counters, self.counters = self.counters, [*self.counters, loop.var]
        self.code += self.lower(loop.body, mask)
        self.counters = counters

    def _control(self, stmt: If | For, mask: Expr) -> None:
        head = stmt.condition if isinstance(stmt, If) else stmt.extent
        head = self._settle("holds", self._fetched(head, TRUE if isinstance(stmt, For) else mask), TRUE)
        if isinstance(stmt, If) and self._among(head):
            self.code += self.lower(stmt.then, mask & head) + self.lower(stmt.otherwise, mask & ~head)
            return
        converged = self.converged
        self.converged = converged and not head.reads_memory and not varies(head, self.context.varying)
        stmt = (
            dataclasses.replace(stmt, condition=head)
            if isinstance(stmt, If)
            else dataclasses.replace(stmt, extent=head)
        )
        lowered = walk.with_bodies(stmt, lambda inner: self.lower(inner, mask))
        self.code.append(lowered)
        self.converged = converged

    def _among(self, *values: Expr) -> list[Var]:
        return [counter for counter in self.counters if any(counter in value.free for value in values)]

    def _each(self, counters: Iterable[Expr], body: Iterable[Stmt]) -> None:
        self.code += loops.unrolled(counters, body, self.span)

    def _registers(self, name: str, dtype: DType, counters: Sequence[Var]) -> Buffer:
        registers = self.context.registers(name, dtype, math.prod(counter.high + 1 for counter in counters))
        self.settled.add(registers)
        return registers

    def _computed(self, name: str, value: Expr, counters: Sequence[Var], mask: Expr = TRUE) -> Buffer:
        """Registers filled with a value. Only one that reads an array at a computed place needs the mask."""
        registers = self._registers(name, value.dtype, counters)
        risky = any(not load.args[0].free <= set(self.counters) for load in walk.loads([value]) if load.args)
        store = Store(registers, (loops.flatten(counters),), select(mask, value, 0) if risky else value, span=self.span)
        self._each(counters, [store])
        return registers

    def _settle(self, name: str, value: Expr, mask: Expr) -> Expr:
        """An expression that later stores cannot change. Indices and conditions stay open to analysis if they can."""
        is_open = value.dtype in (INDEX, boolean) and value.depth <= DEEPEST_INLINED
        if is_open and all(load.buffer in self.settled for load in walk.loads([value])):
            return value
        if isinstance(value, Load) and value.buffer in self.settled:
            return value
        counters = self._among(value)
        mask = all_of(part for part in conjuncts(mask) if set(self._among(part)) <= set(counters))
        return self._computed(name, value, counters, mask)[loops.flatten(counters)]

    def _fetched(self, root: Expr, mask: Expr) -> Expr:
        """Issues the loads of an expression, and gives it in terms of the registers that they fill."""
        remote: set[Expr] = set()
        for node in walk.nodes([root], lambda node: node.reads_memory):
            if (isinstance(node, Load) and node.buffer.space in MEMORY) or not remote.isdisjoint(node.args):
                remote.add(node)
        known: dict[tuple[Expr, Expr], Expr] = {}
        stack: list[tuple[Expr, Expr, list[Expr]]] = [(root, mask, [])]
        """Each node that is being visited, with its guard and the operands that are done."""
        while True:
            node, guard, args = stack[-1]
            is_new = node in remote and (node, guard) not in known
            if is_new and len(args) < len(node.args):
                stack.append((node.args[len(args)], _guard_of_next(node, guard, args), []))
                continue
            if is_new and isinstance(node, Load) and node.buffer.space in MEMORY:
                known[node, guard] = self._load(node, tuple(args), guard)
            elif is_new:
                known[node, guard] = self._rebuilt(node, args)
            stack.pop()
            if not stack:
                return known.get((node, guard), node)
            stack[-1][2].append(known.get((node, guard), node))

    def _rebuilt(self, node: Expr, args: Sequence[Expr]) -> Expr:
        """A masked load has already given the zeros that a choice would put in its place."""
        if is_op(node, Op.SELECT) and args[1] in self.masks and args[2] is const(0, node.dtype):
            return select(all_of(part for part in conjuncts(args[0]) if part not in self.masks[args[1]]), *args[1:])
        return arith.rebuild(node, tuple(args))

    def _site(
        self,
        buffer: Buffer,
        indices: Sequence[Expr],
        mask: Expr,
        also: Sequence[Var] = (),
        atomic: Atomic | None = None,
    ) -> _Site:
        offset = self.context.offset(buffer, indices)
        mask = all_of([*conjuncts(mask), *conjuncts(in_bounds(buffer, indices))])
        counters = self._among(offset, mask, *also)
        widths = {counter: vector_width(buffer, offset, counter, self.context, atomic) for counter in counters}
        if max(widths.values(), default=1) > 1:
            counters.sort(key=widths.__getitem__)
        return _Site(self.context.flat(buffer), offset, mask, counters, max(widths.values(), default=1))

    def _vectors(self, site: _Site, access: Callable[[walk.Substitution, int, Expr], Iterable[Stmt]]) -> None:
        """Covers a site. `access` gets what places its first element, its width, and its mask."""
        if site.width == 1:
            self._each(site.counters, access(walk.Substitution({}), 1, site.mask))
            return
        *outer, along = site.counters
        vector, lane = loops.counter("vector", (along.high + 1) // site.width), Var.below("lane", site.width)
        first, each = (walk.Substitution({along: vector * site.width + at}) for at in (ZERO, lane))
        mask, counters = each(site.mask), [*outer, vector]
        if lane not in mask.free:
            self._each(counters, access(first, site.width, mask))
            return
        # One test decides for all the vectors that it cannot tell apart, such as those of a column.
        ragged = all_of(part for part in conjuncts(mask) if lane in part.free)
        even = all_of(part for part in conjuncts(mask) if lane not in part.free)
        whole = throughout(ragged, [lane], site.width)
        assert whole is not None
        alike = [counter for counter in counters if counter not in whole.free]
        edge = loops.unrolled([*alike, lane], access(each, 1, mask), self.span)
        vectors = loops.unrolled(alike, access(first, site.width, even), self.span)
        body = edge if whole is FALSE else (If(whole, vectors, edge, span=self.span),)
        self._each([counter for counter in counters if counter in whole.free], body)

    def _transfer(self, site: _Site, registers: Buffer, store: bool) -> None:
        def move(place: walk.Substitution, width: int, mask: Expr) -> Body:
            here, there = Run(registers, place(site.element), width), Run(site.buffer, place(site.offset), width)
            return (Move(there, here, mask, span=self.span) if store else Move(here, there, mask, span=self.span),)

        self._vectors(site, move)
        self._record(site, "stored" if store else "loaded")

    def _record(self, site: _Site, verb: str) -> None:
        self.ways[f"{site.buffer.name} is {verb} {site.width * site.buffer.dtype.bytes} bytes at a time"] = None

    def _by_wave(self, site: _Site, registers: Callable[[list[Var]], Buffer], store: bool) -> Buffer | None:
        """Tries the wave engine, for an access too narrow as vectors. Gives the registers, in the group's order."""
        context, counters = self.context, self._among(*site.counters)
        engine = context.wave_engine
        narrow = site.width * site.buffer.dtype.bytes <= 4 and site.buffer.space is Space.SHARED and counters
        regular = not site.offset.reads_memory and not varies(site.offset, context.varying - {context.thread})
        if not (engine and narrow and regular and self.converged and site.mask is TRUE):
            return None
        element = Var.below("element", site.count)
        offset = walk.substitute(site.offset, loops.unflatten(element, counters))
        start = len(self.code)
        tile = registers(counters)
        moves = engine.move(WaveAccess(site.buffer, offset, tile, element, context.thread, store))
        if moves is None:
            del self.code[start:]
            return None
        fenced = (*self.wave_fence, *moves, *self.wave_fence)
        self.code += walk.transform(fenced, lambda stmt: (dataclasses.replace(stmt, span=self.span),))
        self.ways[f"{site.buffer.name} is {'stored' if store else 'loaded'} by {engine.name}"] = None
        return tile

    def _load(self, load: Load, indices: tuple[Expr, ...], mask: Expr) -> Expr:
        buffer = load.buffer
        if buffer.space is Space.GLOBAL and self.context.storage(buffer) not in self.written:
            # Reading more than asked is harmless here, so points that share an address can share the load.
            used = set(self._among(*indices))
            mask = all_of(part for part in conjuncts(mask) if set(self._among(part)) <= used)
        site = self._site(buffer, indices, mask)
        tile = self._by_wave(site, lambda counters: self._registers(buffer.name, buffer.dtype, counters), store=False)
        if tile is not None:
            return tile[loops.flatten(self._among(*site.counters))]
        registers = self._registers(buffer.name, buffer.dtype, site.counters)
        self._transfer(site, registers, store=False)
        self.masks[registers[site.element]] = set(conjuncts(site.mask))
        return registers[site.element]

    def _store(self, store: Store, mask: Expr) -> None:
        indices = tuple(self._fetched(index, mask) for index in store.indices)
        if self.background and self._in_background(store, indices, mask, self.background):
            return
        value = self._fetched(store.value, mask)
        if store.buffer.space not in MEMORY:
            stmt = Store(store.buffer, indices, value, span=self.span)
            is_variable = store.buffer.space is Space.LOCAL and not self.context.is_flat(store.buffer)
            accumulates = is_variable and store.buffer[indices] in walk.loads([value])
            counters = self.counters if accumulates else self._among(value, mask, *indices)
            self._each(counters, loops.guarded(mask, [stmt], self.span))
            return
        site = self._site(store.buffer, indices, mask, self._among(value))
        name = store.buffer.name
        if self._by_wave(site, lambda counters: self._computed(name, value, counters), store=True) is None:
            self._transfer(site, self._computed(name, value, site.counters, mask), store=True)

    def _in_background(self, store: Store, indices: tuple[Expr, ...], mask: Expr, engine: LaneEngine) -> bool:
        if (masked := masked_load(store.value)) is None:
            return False
        load, wanted = masked[0], mask & self._fetched(masked[1], mask)
        dest = self._site(store.buffer, indices, mask)
        source = self._site(load.buffer, [self._fetched(index, wanted) for index in load.args], wanted)
        width = min(dest.width, source.width)
        if width * load.dtype.bytes not in engine.sizes or (width > 1 and dest.counters[-1] is not source.counters[-1]):
            return False

        def copy(place: walk.Substitution, width: int, inside: Expr) -> Body:
            to, at = place(dest.offset), place(source.offset)
            if width * load.dtype.bytes in engine.sizes:
                stmt = engine.copy(Run(dest.buffer, to, width), Run(source.buffer, at, width), inside)
            else:
                stmt = Store(dest.buffer, (to,), select(inside, source.buffer[at], 0))
            return loops.guarded(place(mask), [dataclasses.replace(stmt, span=self.span)], self.span)

        counters = [counter for counter in dest.counters if counter not in source.counters] + source.counters
        self._vectors(dataclasses.replace(source, counters=counters, width=width), copy)
        self.ways[f"{engine.name}, {width * load.dtype.bytes} bytes at a time"] = None
        return True

    def _atomic(self, atomic: Atomic, mask: Expr) -> None:
        mask = mask & self._settle("active", self._fetched(atomic.mask, mask), mask)
        indices = tuple(self._fetched(index, mask) for index in atomic.indices)
        values = tuple(self._fetched(value, mask) for value in atomic.values)
        expected = None if atomic.expected is None else self._fetched(atomic.expected, mask)
        site = self._site(atomic.buffer, indices, mask, self.counters, atomic)
        old = [self._registers(result.name, result.dtype, site.counters) for result in atomic.results]
        operands = [self._computed("operand", value, site.counters, mask) for value in values]

        def issue(place: walk.Substitution, width: int, inside: Expr) -> Body:
            slots = [place(site.element) + lane for lane in range(width)]
            results = [(Var("old", b.dtype), b, slot) for b in old for slot in slots]
            wide = dataclasses.replace(
                atomic,
                buffer=site.buffer,
                indices=(place(site.offset),),
                values=tuple(registers[slot] for registers in operands for slot in slots),
                results=tuple(var for var, _, _ in results),
                expected=None if expected is None else place(expected),
                mask=inside,
            )
            return (wide, *(Store(registers, (slot,), var, span=self.span) for var, registers, slot in results))

        self._vectors(site, issue)
        self._record(site, "updated")
        self.bound.update(
            (result, registers[site.element]) for result, registers in zip(atomic.results, old, strict=True)
        )
