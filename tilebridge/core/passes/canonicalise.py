"""Reduces the tile level to the forms that later passes handle.

Afterwards every `Parallel` has static extents; no `Copy` overlaps itself or involves a local buffer; and a `Reduce` or
`Scan` goes from whole fragments to new ones in the combiner's dtypes, with a loop behind it that stores the results.
No fragment has a view, the points of a `Parallel` are independent, and the user's thread groups are branches.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from tilebridge.core import loops
from tilebridge.core.ir import (
    TRUE,
    Body,
    Break,
    Buffer,
    Combiner,
    Copy,
    Expr,
    For,
    If,
    Kernel,
    Let,
    Parallel,
    Reduce,
    Scan,
    Space,
    Stmt,
    Store,
    ThreadGroup,
    Var,
    While,
    all_of,
    cast,
    ceildiv,
    const,
    static,
    walk,
)
from tilebridge.core.passes.context import Context
from tilebridge.core.passes.mark_lockstep import mark_lockstep
from tilebridge.core.passes.resolve_views import move_resized_views, resolve_views
from tilebridge.core.passes.separate_points import separate_points
from tilebridge.core.passes.slice_gemms import slice_gemms

_POINTS_PER_THREAD = 4
"""Of each pass over a loop of dynamic extent: one vector of 32-bit elements."""


def canonicalise(kernel: Kernel, context: Context) -> Kernel:
    def change(stmt: Stmt) -> Body | None:
        match stmt:
            case Parallel() if any(static(extent) is None for extent in stmt.extents):
                return _static_parallel(stmt, context)
            case Copy():
                return _plain_copy(stmt, context)
            case Reduce() | Scan():
                return _on_fragments(stmt, context)
            case ThreadGroup():
                inside = (kernel.thread >= stmt.first) & (kernel.thread < stmt.first + stmt.count)
                return loops.guarded(inside, stmt.body, stmt.span)
            case While() if any(load.buffer.space is Space.FRAGMENT for load in walk.loads([stmt.condition])):
                # The element may have to be fetched from another thread before each test.
                leave = If(~stmt.condition, (Break(span=stmt.span),), span=stmt.span)
                return (While(TRUE, (leave, *stmt.body), span=stmt.span),)
        return None

    body = walk.transform(slice_gemms(move_resized_views(kernel.body, context), context), change)
    body = separate_points(resolve_views(body, context), context)
    return dataclasses.replace(kernel, body=walk.transform(body, lambda stmt: mark_lockstep(stmt, context)))


def _static_parallel(stmt: Parallel, context: Context) -> Body:
    """Covers each dynamic extent with a serial loop over masked pieces, or with one piece where it is small."""
    room = context.threads * _POINTS_PER_THREAD
    values: dict[Var, Expr] = {}
    inner: list[Var] = []
    outer: list[tuple[Var, Expr]] = []
    for var, extent in reversed(list(zip(stmt.vars, stmt.extents, strict=True))):
        most = min([extent.high, *_limits(stmt, var)])
        whole = static(extent) is not None or most < extent.high or most <= context.threads * _POINTS_PER_THREAD
        piece = extent.high if static(extent) is not None else most if whole else room
        room = max(room // piece, 1)
        inner.insert(0, Var.below(var.name, piece))
        values[var] = inner[0]
        if not whole:
            outer.append((Var.below(f"{var.name}_piece", ceildiv(extent, piece)), ceildiv(extent, piece)))
            values[var] = outer[-1][0] * piece + inner[0]
    inside = all_of(values[var] < extent for var, extent in zip(stmt.vars, stmt.extents, strict=True))
    body = loops.guarded(inside, walk.Substitution(values).body(stmt.body), stmt.span)
    nest: Stmt = Parallel(tuple(inner), tuple(const(var.high + 1) for var in inner), body, span=stmt.span)
    for var, count in outer:
        nest = For(var, count, (nest,), span=stmt.span)
    return (nest,)


def _limits(loop: Parallel, var: Var) -> list[int]:
    """The extents of the unchecked buffers that every point stores to at `var`, and so must stay within."""
    stores = [stmt for stmt in loop.body if isinstance(stmt, Store) and stmt.buffer.space is not Space.GLOBAL]
    return [n for store in stores for index, n in zip(store.indices, store.buffer.extents, strict=True) if index is var]


def _plain_copy(copy: Copy, context: Context) -> Body | None:
    source, dest = copy.source.buffer, copy.dest.buffer
    private = Space.LOCAL in (source.space, dest.space)
    if context.storage(source) is context.storage(dest):
        space = Space.LOCAL if private else Space.FRAGMENT
        between = context.temporary(f"{source.name}_copy", source.dtype, space, copy.dest.shape or (1,), copy.span)
        halves = (dataclasses.replace(copy, dest=between.whole), dataclasses.replace(copy, source=between.whole))
        return tuple(stmt for half in halves for stmt in _plain_copy(half, context) or (half,))
    if private:
        loop = loops.copy_loop(copy)
        return loops.unrolled(loop.vars, loop.body, copy.span)
    return None


def combined(combiner: Combiner, left: Sequence[Expr], right: Sequence[Expr]) -> list[Expr]:
    change = walk.Substitution(dict(zip((*combiner.left, *combiner.right), (*left, *right), strict=True)))
    return [change(result) for result in combiner.results]


def _on_fragments(stmt: Reduce | Scan, context: Context) -> Body:
    dtypes = [var.dtype for var in stmt.combiner.left]
    extents, span = stmt.sources[0].extents, stmt.span
    kept = extents if isinstance(stmt, Scan) else extents[: stmt.axis] + extents[stmt.axis + 1 :]

    def fragments(suffix: str, shape: Sequence[int]) -> list[Buffer]:
        names = [f"{dest.buffer.name}_{suffix}" for dest in stmt.dests]
        return [context.temporary(n, d, Space.FRAGMENT, shape, span) for n, d in zip(names, dtypes, strict=True)]

    def gather(position: Sequence[Var]) -> Body:
        values = [r.buffer[tuple(o + p for o, p in zip(r.origin, position, strict=True))] for r in stmt.sources]
        pairs = zip(inputs, values, strict=True)
        return tuple(Store(buffer, tuple(position), cast(value, buffer.dtype), span=span) for buffer, value in pairs)

    def scatter(position: Sequence[Var]) -> Body:
        places = [dest.element([p for p, n in zip(position, kept, strict=True) if n != 1]) for dest in stmt.dests]
        values = [result[tuple(position)] for result in results]
        stores: list[Stmt] = []
        if isinstance(stmt, Reduce) and not stmt.clear:
            old = [cast(d.buffer[at], dtype) for d, at, dtype in zip(stmt.dests, places, dtypes, strict=True)]
            merged = combined(stmt.combiner, old, values)
            values = [Var(result.name, result.dtype) for result in results] if len(merged) > 1 else merged
            stores += [Let(v, m, span=span) for v, m in zip(values, merged, strict=True) if isinstance(v, Var)]
        for dest, at, value in zip(stmt.dests, places, values, strict=True):
            stores.append(Store(dest.buffer, at, cast(value, dest.buffer.dtype), span=span))
        return tuple(stores)

    first = stmt.sources[0]
    ready = len(dtypes) == 1 and first.is_whole and first.buffer.space is Space.FRAGMENT and not first.buffer.base
    inputs = [first.buffer] if ready else fragments("terms", extents)
    results = fragments("folded", kept)
    fold = dataclasses.replace(stmt, sources=tuple(b.whole for b in inputs), dests=tuple(b.whole for b in results))
    before = () if ready else (loops.parallel(extents, gather, span),)
    fold = dataclasses.replace(fold, clear=True) if isinstance(fold, Reduce) else fold
    return (*before, fold, loops.parallel(kept, scatter, span))
