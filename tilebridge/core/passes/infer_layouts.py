"""Gives a layout to every fragment and every parallel loop. It never fails.

Matrix plans have fixed some fragments. Layouts spread from those through loops and folds, in both directions; what is
left is seeded for coalescing, largest loop first. Wherever a statement then needs an element that another thread holds,
the fragment takes a trip through shared memory around that statement. Afterwards each `Parallel` is a `Spread`, and
every fragment access is local.
"""

from __future__ import annotations

import collections
import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set

from tilebridge.core import loops
from tilebridge.core.addressing import vector_width
from tilebridge.core.effects import Access, Mode, accesses, declared, own_accesses
from tilebridge.core.errors import UnsupportedError
from tilebridge.core.ir import (
    TILE_STATEMENTS,
    ZERO,
    Atomic,
    Body,
    Buffer,
    Expr,
    Kernel,
    Parallel,
    Reduce,
    Scan,
    Space,
    Stmt,
    Store,
    Var,
    walk,
)
from tilebridge.core.ir.linear import terms_of
from tilebridge.core.ir.scheduled import RingOp, Spread, extended
from tilebridge.core.layout import Layout, SharedLayout
from tilebridge.core.layout_rules import Placement, coalesced, follow, replicated
from tilebridge.core.passes.context import Context
from tilebridge.core.passes.divergence import Divergence, exits, has_side_effects
from tilebridge.core.passes.page_fragments import Pager, may_hold_locks

_FEW_REGISTERS = 32
"""A fragment may be replicated up to this many registers, whatever the loops around it use."""


def infer_layouts(kernel: Kernel, context: Context) -> Kernel:
    inference = _Inference(kernel, context)
    inference.solve()
    return dataclasses.replace(kernel, body=inference.rewrite(kernel.body))


def _of_fragments(found: Iterable[Access]) -> list[Access]:
    return list(dict.fromkeys(access for access in found if access.buffer.space is Space.FRAGMENT))


def _shape(loop: Parallel) -> tuple[int, ...]:
    return tuple(extent.high for extent in loop.extents)


def _walked_axes(uses: Mapping[Parallel, list[Access]]) -> set[Var]:
    """The loop variables that run along an axis of a fragment which some loop takes one slice at a time.

    Each thread needs its part of every slice, so such an axis belongs in registers.
    """
    axes: set[tuple[Buffer, int]] = set()
    links: list[tuple[Expr, tuple[Buffer, int]]] = []
    for loop, found in uses.items():
        for access in found:
            moving = [not index.free.isdisjoint(loop.vars) for index in access.region.origin]
            for axis, index in enumerate(access.region.origin):
                if index in loop.vars:
                    links.append((index, (access.buffer, axis)))
                elif any(moving) and not moving[axis] and access.buffer.extents[axis] > 1:
                    axes.add((access.buffer, axis))
    variables: set[Var] = set()
    while new := {var for var, axis in links if axis in axes and isinstance(var, Var)} - variables:
        variables |= new
        axes.update(axis for var, axis in links if var in new)
    return variables


def _stores_apart(loop: Parallel) -> Sequence[Parallel]:
    """A loop that ends in stores to memory, as two: every replica runs the first, and only owners the second."""
    parts = [dataclasses.replace(loop, body=(stmt,)) for stmt in loop.body]
    cut = next((place for place, part in enumerate(parts) if has_side_effects(part)), 0)
    first, second = loop.body[:cut], loop.body[cut:]
    bound = {var for stmt in first for var in walk.bound(stmt)}
    if not first or exits(loop.body) or not bound.isdisjoint(walk.used(second)):
        return (loop,)
    return dataclasses.replace(loop, body=first), dataclasses.replace(loop, body=second)


class _Inference:
    def __init__(self, kernel: Kernel, context: Context) -> None:
        self.context = context
        self.layouts = context.layouts
        self.divergence = Divergence(kernel, context)
        everything = list(walk.statements(kernel.body))
        self.uses = {s: _of_fragments(accesses(s.body)) for s in everything if isinstance(s, Parallel)}
        self.folds = [stmt for stmt in everything if isinstance(stmt, Reduce | Scan)]
        self.results = {dest.buffer for fold in self.folds for dest in fold.dests}
        self.tiles, self.body = self.divergence.tiles, kernel.body
        self.placed: dict[Parallel, Placement] = {}
        self.users: dict[Buffer, list[Stmt]] = collections.defaultdict(list)
        for stmt in (*self.uses, *self.folds):
            for access in self.uses[stmt] if isinstance(stmt, Parallel) else declared(stmt):
                self.users[access.buffer].append(stmt)
        fragments = (buffer for buffer in walk.buffers(kernel.body) if buffer.space is Space.FRAGMENT)
        self.fragments = {fragment: place for place, fragment in enumerate(fragments)}

    def solve(self) -> None:
        for fragment in (fragment for fragment in self.fragments if fragment in self.divergence.private):
            self.layouts.setdefault(fragment, replicated(fragment.extents))
        self._propagate(list(self.layouts))
        unplaced = [loop for loop in self.uses if loop not in self.placed]
        walked = _walked_axes(self.uses)
        seeds = {loop: self._seed(loop, walked) for loop in unplaced}
        for loop in sorted(unplaced, key=lambda loop: seeds[loop][0], reverse=True):
            if loop not in self.placed:
                self._propagate(self._place(loop, seeds[loop][1]))
        for fragment in self.fragments:
            if fragment not in self.layouts and fragment not in self.results:
                whole = loops.parallel(fragment.extents, lambda _: (), None)
                small = fragment.size <= _FEW_REGISTERS and fragment not in self.tiles
                self.layouts[fragment] = replicated(fragment.extents) if small else self._seed(whole)[1]
                self._propagate([fragment])

    def _propagate(self, known: list[Buffer]) -> None:
        work = collections.deque(known)
        while work:
            for stmt in self.users[work.popleft()]:
                if isinstance(stmt, Reduce | Scan):
                    work.extend(self._fold(stmt))
                elif isinstance(stmt, Parallel) and stmt not in self.placed and (layout := self._follow(stmt)):
                    work.extend(self._place(stmt, layout))

    def _fold(self, fold: Reduce | Scan) -> list[Buffer]:
        source = self.layouts.get(fold.sources[0].buffer)
        if source is None or fold.dests[0].buffer in self.layouts:
            return []
        for dest in fold.dests:
            self.layouts[dest.buffer] = source if isinstance(fold, Scan) else source.without(fold.axis)
        return [dest.buffer for dest in fold.dests]

    def _follow(self, loop: Parallel) -> Layout | None:
        """Of the layouts that known fragments suggest, the one that leaves the least data in the wrong threads."""
        known = [access for access in self.uses[loop] if access.buffer in self.layouts]
        suggested = [follow(loop.vars, self.layouts[access.buffer], access.region.origin) for access in known]
        candidates = [layout for layout in dict.fromkeys(suggested) if layout]
        if len(candidates) < 2:
            return candidates[0] if candidates else None

        def cost(layout: Layout) -> int:
            return sum(b.size for b in self._strays(loop, Placement(loop.vars, layout, self.context.thread), known))

        return min(candidates, key=cost)

    def _place(self, loop: Parallel, layout: Layout) -> list[Buffer]:
        self.placed[loop] = placement = Placement(loop.vars, layout, self.context.thread)
        found = []
        for access in self.uses[loop]:
            fragment = access.buffer
            if fragment not in self.layouts and fragment not in self.results:
                projected = placement.project(fragment.extents, access.region.origin)
                if projected and projected.registers <= max(_FEW_REGISTERS, 4 * layout.registers):
                    self.layouts[fragment] = projected
                    found.append(fragment)
        return found

    def _seed(self, loop: Parallel, walked: Set[Var] = frozenset()) -> tuple[tuple[int, ...], Layout]:
        """The loop's claim to go first, and the layout that suits its best access to memory."""
        context, shape = self.context, _shape(loop)
        spread = tuple(1 if var in walked else extent for var, extent in zip(loop.vars, shape, strict=True))
        spread = spread if math.prod(spread) >= context.threads else shape
        best = (0, 1, len(shape) - 1, 4)
        widest = max((access.buffer.dtype.bytes for access in accesses(loop.body)), default=1)
        limit = min(2 * math.prod(spread) // context.threads, 2 * context.target.vector_bytes // widest)
        for stmt in walk.statements(loop.body):
            for access in own_accesses(stmt):
                buffer = access.buffer
                if buffer.space not in (Space.GLOBAL, Space.SHARED):
                    continue
                offset = context.offset(buffer, access.region.origin)
                plain = SharedLayout().offset(buffer, access.region.origin)
                atomic = stmt if isinstance(stmt, Atomic) and access.mode is Mode.ATOMIC else None
                for axis, var in enumerate(loop.vars):
                    if terms_of(plain)[0].get(var) == 1 and spread[axis] == shape[axis]:
                        width = vector_width(buffer, offset, var, context, atomic)
                        # A global atomic pays for every sector that it touches, where loads share theirs in the cache.
                        rank = 1 if buffer.space is Space.SHARED else 2 if atomic is None else 3
                        best = max(best, (rank, width, axis, buffer.dtype.bytes))
        rank, width, axis, item_bytes = best
        while width > max(limit, 1):
            width //= 2
        layout = coalesced(spread, axis, width, item_bytes, context.threads, context.target.lanes)
        for axis in (axis for axis in reversed(range(len(shape))) if spread[axis] != shape[axis]):
            layout = layout.repeat(axis, shape[axis])
        layout = layout.cropped(shape)
        return (math.prod(shape), rank, width), layout

    def _strays(self, loop: Parallel, placement: Placement, uses: list[Access]) -> set[Buffer]:
        """The fragments of which the loop needs elements that other threads hold."""
        strays, written = set(), {access.buffer for access in uses if access.mode is not Mode.READ}
        for access in uses:
            layout = self.layouts[access.buffer]
            register = placement.register_of(layout, access.region.origin)
            writes = access.mode is not Mode.READ
            irregular = register is None or register.reads_memory or self.divergence.varies(register)
            if irregular or (writes and not placement.reaches_replicas(layout)):
                strays.add(access.buffer)
        # Only one replica of a point may store to memory, or to a shared copy. The others would keep old values.
        alone = placement.layout.owners < self.context.threads and (strays & written or has_side_effects(loop))
        return strays | written if alone else strays

    def _thread_strays(self, statements: Iterable[Stmt]) -> Iterator[Buffer]:
        """The same for per-thread code, which can use a fragment in place only if every thread holds all of it."""
        for stmt in statements:
            for access in _of_fragments(own_accesses(stmt)):
                if isinstance(stmt, TILE_STATEMENTS) and access in declared(stmt):
                    continue
                differs = stmt in self.divergence.divergent or any(map(self.divergence.varies, walk.expressions(stmt)))
                private = access.buffer not in self.tiles and not any(map(self.divergence.varies, access.region.origin))
                private = private or access.buffer in self.divergence.private
                if self.layouts[access.buffer].owners > 1 or (access.mode is Mode.WRITE and differs and not private):
                    yield access.buffer

    def _is_per_thread(self, stmt: Stmt) -> bool:
        """Whether it holds no tile statement, and all threads that stay in the kernel's loops come out at its end."""
        if any(isinstance(inner, (*TILE_STATEMENTS, RingOp)) for inner in walk.statements([stmt])):
            return False
        return all(exit_ in self.divergence.divergent for exit_ in exits((stmt,)))

    def rewrite(self, body: Body) -> Body:
        code: list[Stmt] = []
        for per_thread, group in itertools.groupby(body, self._is_per_thread):
            if per_thread:
                for run in self._runs(tuple(group)):
                    code += self._staged(run, set(self._thread_strays(walk.statements(run))))
            else:
                code += (result for stmt in group for result in self._rewrite(stmt))
        return tuple(code)

    def _runs(self, body: Body) -> Iterator[Body]:
        """Cuts per-thread code wherever no shared copy is needed on both sides, so that few are alive at once."""
        strays = [set(self._thread_strays(walk.statements([stmt]))) for stmt in body]
        last = {fragment: place for place, found in enumerate(strays) for fragment in found}
        start = end = 0
        for place, stmt in enumerate(body):
            end = max(end, len(body) - 1 if exits((stmt,)) else place, *(last[each] for each in strays[place]))
            if place == end:
                yield body[start : place + 1]
                start = place + 1

    def _rewrite(self, stmt: Stmt) -> Body:
        if isinstance(stmt, Parallel):
            placement, code = self.placed[stmt], list[Stmt]()
            for loop in _stores_apart(stmt) if placement.layout.owners < self.context.threads else (stmt,):
                strays = self._strays(loop, placement, _of_fragments(accesses(loop.body)))
                code += self._staged((extended(loop, Spread, layout=placement.layout),), strays)
            return tuple(code)
        strays = set(self._thread_strays([stmt]))
        copies = self._copies(stmt, strays)
        before = [self._transfer(fragment, copy, stmt) for fragment, copy in copies.items()]
        pager = Pager(strays - copies.keys(), stmt.span, self.context)
        fetches, stmt = pager.operands(walk.Substitution({}, copies).operands(stmt))
        return (*before, *fetches, walk.with_bodies(stmt, self.rewrite))

    def _copies(self, at: Stmt, strays: set[Buffer], may_page: bool = True) -> dict[Buffer, Buffer]:
        """Of those that are not too large. The others are left to a `Pager`."""
        context, copies = self.context, {}
        for fragment in sorted(strays, key=self.fragments.__getitem__):
            if at in self.divergence.divergent:
                raise UnsupportedError(
                    f"this needs elements of {fragment.name} from threads that may have returned",
                    at.span,
                    "Copy the fragment to shared memory before any thread returns.",
                )
            if may_page and not context.fits_window(fragment.size * fragment.dtype.bytes):
                context.note(at.span, f"{fragment.name} passes through shared memory in pages: all of it does not fit")
                continue
            copy = context.temporary(fragment.name, fragment.dtype, Space.SHARED, fragment.extents, at.span)
            copies[fragment], context.shared_layouts[copy] = copy, SharedLayout.widest(copy)
            why = "other threads hold the elements needed"
            context.note(at.span, f"{fragment.name} passes through shared memory: {why}")
        return copies

    def _staged(self, run: Body, strays: set[Buffer]) -> Body:
        """Lets the statements use shared copies of some fragments."""
        if not strays:
            return run
        first, written = run[0], self.context.effects(*run).writes
        copies = self._copies(first, strays, not may_hold_locks(run))
        needed = [f for f in copies if not (isinstance(first, Parallel) and overwrites(first, f))]
        before = [self._transfer(fragment, copies[fragment], first) for fragment in needed]
        after = [self._transfer(copy, fragment, run[-1]) for fragment, copy in copies.items() if fragment in written]
        run = walk.Substitution({}, copies).body(run)
        if paged := strays - copies.keys():
            pager = Pager(paged, first.span, self.context)
            run = pager.points(run[0], self.body) if isinstance(run[0], Spread) else pager.threads(run)
        return (*before, *run, *after)

    def _transfer(self, source: Buffer, dest: Buffer, at: Stmt) -> Spread:
        def assign(position: Sequence[Var]) -> Body:
            return (Store(dest, tuple(position), source[tuple(position)], span=at.span),)

        loop = loops.parallel(source.extents, assign, at.span)
        layout = self.layouts[source if source.space is Space.FRAGMENT else dest]
        return extended(loop, Spread, layout=layout)


def overwrites(loop: Parallel, buffer: Buffer) -> bool:
    """Whether the loop writes every element of the buffer and reads none."""
    if _shape(loop) != buffer.extents or any(a.buffer is buffer and a.mode is Mode.READ for a in accesses(loop.body)):
        return False
    position = tuple(var if var.high else ZERO for var in loop.vars)
    stores = [stmt for stmt in loop.body if isinstance(stmt, Store) and stmt.buffer is buffer]
    return any(store.indices in (position, loop.vars) for store in stores)
