"""Removes the storage that importing one operation at a time leaves behind.

Two rewrites apply to a fragment that lives within one body. One that a single loop reads, point by point, is computed
in that loop. One that ends up copied to another takes that one's place, which lets products accumulate in place.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterable, Iterator

from tilebridge.core.effects import Access, Mode, accesses
from tilebridge.core.ir import (
    Atomic,
    Body,
    Buffer,
    Copy,
    Expr,
    For,
    If,
    Let,
    Load,
    Order,
    Parallel,
    Reduce,
    Space,
    Stmt,
    Store,
    Var,
    walk,
)
from tilebridge.core.ir.foreign import Foreign
from tilebridge.core.passes.streams import gathered, is_load


def _filling(stmt: Stmt | None) -> Store | None:
    """The last statement of a loop, if it writes each element of a fragment at the loop's own position."""
    if not (isinstance(stmt, Parallel) and stmt.body and isinstance(store := stmt.body[-1], Store)):
        return None
    is_whole = store.indices == stmt.vars and store.buffer.shape == stmt.extents
    return store if is_whole and store.buffer.space is Space.FRAGMENT else None


class _Body:
    """The statements of one body. Those that have been merged into others leave a None."""

    def __init__(self, body: Body, totals: collections.Counter[Buffer], overlapping: bool) -> None:
        self.slots: list[Stmt | None] = list(body)
        self.overlapping = overlapping
        self.uses = [list(accesses([stmt])) for stmt in body]
        self.places: dict[Buffer, set[int]] = collections.defaultdict(set)
        inside: collections.Counter[Buffer] = collections.Counter()
        for place, uses in enumerate(self.uses):
            for access in uses:
                self.places[access.buffer].add(place)
                inside[access.buffer] += 1
        self.local = {buffer for buffer, count in inside.items() if count == totals[buffer]}

    def put(self, place: int, stmt: Stmt | None) -> None:
        for access in self.uses[place]:
            self.places[access.buffer].discard(place)
        self.slots[place], self.uses[place] = stmt, list(accesses([stmt] if stmt else []))
        for access in self.uses[place]:
            self.places[access.buffer].add(place)

    def _of(self, buffer: Buffer, place: int) -> list[Access]:
        return [access for access in self.uses[place] if access.buffer is buffer]

    def _writes(self, buffer: Buffer, place: int) -> bool:
        return any(access.mode is not Mode.READ for access in self._of(buffer, place))

    def _clashes(self, first: Iterable[Access], second: list[Access]) -> list[tuple[Access, Access]]:
        def may_share(a: Buffer, b: Buffer) -> bool:
            return a.storage is b.storage or (self.overlapping and a.space is b.space is Space.GLOBAL)

        pairs = ((a, b) for a in first for b in second if Mode.READ is not a.mode or Mode.READ is not b.mode)
        return [(a, b) for a, b in pairs if may_share(a.buffer, b.buffer)]

    def _can_pass(self, place: int, other: int) -> bool:
        stmt = self.slots[other]
        is_plain = stmt is None or isinstance(stmt, Let) or (_filling(stmt) is not None and not _orders(stmt))
        return is_plain and not self._clashes(self.uses[place], self.uses[other])

    def fuse(self, place: int) -> None:
        """Moves a loop into the only one that reads its fragment."""
        source = self.slots[place]
        store = _filling(source)
        if not (isinstance(source, Parallel) and store and store.buffer in self.local):
            return
        fragment, others = store.buffer, self.places[store.buffer] - {place}
        if len(others) != 1 or (later := min(others)) < place or len(self._of(fragment, place)) > 1:
            return
        user, reads = self.slots[later], set(self._of(fragment, later))
        if not (isinstance(user, Parallel) and len(reads) == 1 and _is_straight(user)) or self._writes(fragment, later):
            return
        if reads.pop().region.origin != user.vars or user.extents != source.extents:
            return
        between = range(place + 1, later)
        if not all(self._can_pass(place, other) for other in between) or (
            _orders(source) and any(self.slots[other] for other in between)
        ):
            return
        body = walk.Substitution(dict(zip(source.vars, user.vars, strict=True))).body(source.body)
        clashes = self._clashes(accesses(body), self.uses[later])
        if any(a.buffer is not fragment and not _is_own_element(a, b, user) for a, b in clashes):
            return
        last = body[-1]
        assert isinstance(last, Store)
        var = last.value if isinstance(last.value, Var) else Var(fragment.name, fragment.dtype)
        binding = () if var is last.value else (Let(var, last.value, span=last.span),)
        rest = walk.Substitution({fragment[user.vars]: var}).body(user.body)
        self.put(place, None)
        self.put(later, dataclasses.replace(user, body=(*body[:-1], *binding, *rest)))

    def _rename(self, old: Buffer, new: Buffer) -> None:
        for place in list(self.places[old]):
            (stmt,) = walk.Substitution({}, {old: new}).body([stmt for stmt in [self.slots[place]] if stmt])
            store = _filling(stmt)
            is_idle = store and len(walk.bodies(stmt)[0]) == 1 and store.value is store.buffer[store.indices]
            self.put(place, None if is_idle else stmt)

    def coalesce(self, place: int) -> None:
        """Where a loop only copies a fragment, has that one made in the copy's storage from the start."""
        stmt = self.slots[place]
        store = _filling(stmt)
        if not (isinstance(stmt, Parallel) and store and len(stmt.body) == 1 and isinstance(store.value, Load)):
            return
        source, dest = store.value.buffer, store.buffer
        if source is dest or store.value.args != store.indices or not _match(source, dest) or source not in self.local:
            return
        first, last = min(self.places[source]), max(self.places[source])
        maker = self.slots[first]
        if any(first < other < place for other in self.places[dest]):
            return
        if first in self.places[dest] and not (maker and self._reads_in_step(maker, dest, first)):
            return
        if any(
            self._writes(each, other) for each in (source, dest) for other in self.places[each] if place < other <= last
        ):
            return
        if last == place or not any(self._writes(source, other) for other in self.places[source] if other > place):
            self._rename(source, dest)

    def _reads_in_step(self, stmt: Stmt, buffer: Buffer, place: int) -> bool:
        store, found = _filling(stmt), self._of(buffer, place)
        return store is not None and all(a.mode is Mode.READ and a.region.origin == store.indices for a in found)

    def reuse(self, place: int) -> None:
        """Lets a loop write its results over an operand that nothing needs any more."""
        stmt = self.slots[place]
        store = _filling(stmt)
        if not (stmt and store and store.buffer in self.local and min(self.places[store.buffer]) == place):
            return
        for old in dict.fromkeys(access.buffer for access in self.uses[place]):
            is_spent = old is not store.buffer and old in self.local and max(self.places[old]) == place
            if is_spent and _match(old, store.buffer) and self._reads_in_step(stmt, old, place):
                self._rename(store.buffer, old)
                return

    def start_early(self, place: int) -> None:
        """Moves a load into shared memory ahead of the arithmetic in front of it, which it can then run under."""
        stmt, first = self.slots[place], place
        if not (stmt and is_load(stmt)):
            return
        while first and self._can_overtake(place, first - 1):
            first -= 1
        for at, moved in enumerate([stmt, *self.slots[first:place]], first) if first < place else ():
            self.put(at, moved)

    def _can_overtake(self, place: int, other: int) -> bool:
        stmt = self.slots[other]
        is_arithmetic = stmt is None or isinstance(stmt, Reduce) or (_filling(stmt) is not None and not _orders(stmt))
        return is_arithmetic and not self._clashes(self.uses[place], self.uses[other])

    def share_tiles(self) -> None:
        """Has successive pipelines load into the same buffers, since a ring keeps its memory throughout."""
        earlier: list[Copy] = []
        for loop in self.slots.copy():
            if not isinstance(loop, For) or loop.stages is None:
                continue
            own = [stmt for stmt in loop.body if isinstance(stmt, Copy) and stmt.dest.buffer.space is Space.SHARED]
            free = earlier.copy()
            for copy in own:
                fitting = [other for other in free if _match(other.dest.buffer, copy.dest.buffer)]
                fitting.sort(key=lambda other: other.source.buffer.storage is not copy.source.buffer.storage)
                if fitting:
                    free.remove(fitting[0])
                    self._rename(copy.dest.buffer, fitting[0].dest.buffer)
                else:
                    earlier.append(copy)


def _match(a: Buffer, b: Buffer) -> bool:
    return (a.space, a.dtype, a.shape) == (b.space, b.dtype, b.shape)


def _orders(stmt: Stmt) -> bool:
    """Whether other accesses must keep their side of it."""
    return any(
        (isinstance(inner, Atomic) and (inner.order is not Order.RELAXED or not inner.values))
        or (isinstance(inner, Foreign) and not inner.pure)
        for inner in walk.statements([stmt])
    )


def _is_straight(loop: Parallel) -> bool:
    return all(isinstance(stmt, Let | Store | If | Atomic) for stmt in walk.statements(loop.body))


def _is_own_element(a: Access, b: Access, loop: Parallel) -> bool:
    """Whether both are of one element, which no other point of the loop touches."""
    index: tuple[Expr, ...] = a.region.origin
    if a.region != b.region or any(each.reads_memory for each in index):
        return False
    if len(loop.vars) == len(index) == 1:
        rest = index[0] - loop.vars[0]
        return rest.free.isdisjoint({loop.vars[0], *(v for s in walk.statements(loop.body) for v in walk.bound(s))})
    return index == loop.vars


def _without_index_tiles(body: Body) -> Body:
    """Lets each gather load its own indices, so that a pipeline can run it ahead."""
    writes = collections.Counter(each.buffer.storage for each in accesses(body) if each.mode is not Mode.READ)
    bypassed: set[Buffer] = set()

    def inlined(value: Expr, known: dict[Buffer, Store]) -> Expr:
        sources = {load: known[load.buffer] for load in walk.loads([value]) if load.buffer in known}
        bypassed.update(load.buffer for load in sources)
        places = {load: dict(zip(store.indices, load.args, strict=True)) for load, store in sources.items()}
        values = {load: walk.substitute(sources[load].value, place) for load, place in places.items()}
        return inlined(walk.substitute(value, values), known) if values else value

    def visit(statements: Body, outer: dict[Buffer, Store]) -> Iterator[Stmt]:
        known = dict(outer)
        for stmt in statements:
            if isinstance(stmt, Parallel) and gathered(stmt) and isinstance(store := stmt.body[0], Store):
                yield dataclasses.replace(stmt, body=(dataclasses.replace(store, value=inlined(store.value, known)),))
                continue
            if (filling := _filling(stmt)) and walk.bodies(stmt) == [(filling,)] and writes[filling.buffer] == 1:
                read = [load.buffer for load in walk.loads([filling.value])]
                if all(each in known or (each.space is Space.GLOBAL and not writes[each.storage]) for each in read):
                    known[filling.buffer] = filling
            yield walk.with_bodies(stmt, lambda inner: visit(inner, known))

    body = tuple(visit(body, {}))
    while idle := bypassed - {each.buffer for each in accesses(body) if each.mode is Mode.READ}:
        body = walk.transform(body, lambda stmt: () if (store := _filling(stmt)) and store.buffer in idle else None)
        bypassed -= idle
    return body


def tidy(body: Body, overlapping: bool, has_dots: bool) -> Body:
    """`overlapping` says that tensors may share memory."""
    body = _without_index_tiles(body) if has_dots and not overlapping else body
    totals = collections.Counter(access.buffer for access in accesses(body))

    def visit(statements: Body) -> Body:
        # What is local to this body is settled before any body within it changes.
        work = _Body(statements, totals, overlapping)
        for place, stmt in enumerate(statements):
            if not isinstance(stmt, Parallel) and walk.bodies(stmt):
                work.put(place, walk.with_bodies(stmt, visit))
        for step in (work.coalesce, work.fuse, work.reuse) if has_dots else (work.coalesce, work.fuse):
            for place in reversed(range(len(statements))):
                step(place)
        for place in range(len(statements)):
            work.start_early(place)
        work.share_tiles()
        return tuple(stmt for stmt in work.slots if stmt)

    return visit(body)
