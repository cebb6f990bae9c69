"""Builders for the loops that passes write again and again."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence

from tilebridge.core.errors import Span
from tilebridge.core.ir import (
    FALSE,
    TRUE,
    ZERO,
    Body,
    Copy,
    Expr,
    For,
    If,
    Let,
    Parallel,
    Stmt,
    Store,
    Var,
    cast,
    const,
    walk,
)


def counter(name: str, extent: int) -> Expr:
    """A new variable for `range(extent)`, or 0 where there is nothing to count."""
    return Var.below(name, extent) if extent > 1 else ZERO


def unrolled(counters: Iterable[Expr], body: Iterable[Stmt], span: Span | None = None) -> Body:
    """A nest of unrolled loops, outermost first, each over the whole range of its counter."""
    nest = tuple(body)
    for var in reversed(list(counters)):
        if isinstance(var, Var) and nest:
            nest = (For(var, const(var.high + 1), nest, unroll=True, span=span),)
    return nest


def guarded(condition: Expr, body: Iterable[Stmt], span: Span | None = None) -> Body:
    body = tuple(body)
    if condition is FALSE or not body:
        return ()
    return body if condition is TRUE else (If(condition, body, span=span),)


def flatten(counters: Sequence[Expr]) -> Expr:
    """The number whose digits are the counters, most significant first."""
    number: Expr = ZERO
    for digit in counters:
        number = number * (digit.high + 1) + digit
    return number


def unflatten(number: Expr, counters: Sequence[Expr]) -> dict[Expr, Expr]:
    """The inverse of `flatten`: the value of each counter."""
    extents = [digit.high + 1 for digit in counters]
    return {
        digit: number // math.prod(extents[place + 1 :]) % extents[place]
        for place, digit in enumerate(counters)
        if isinstance(digit, Var)
    }


def parallel(shape: Sequence[int], body: Callable[[Sequence[Var]], Iterable[Stmt]], span: Span | None) -> Parallel:
    position = tuple(Var.below(f"i{axis}", extent) for axis, extent in enumerate(shape))
    return Parallel(position, tuple(map(const, shape)), tuple(body(position)), span=span)


def copy_loop(copy: Copy) -> Parallel:
    """The meaning of a `Copy` between buffers that do not overlap."""
    source, dest = copy.source, copy.dest

    def assign(position: Sequence[Var]) -> Body:
        value = cast(source.buffer[source.element(position)], dest.buffer.dtype)
        return (Store(dest.buffer, dest.element(position), value, span=copy.span),)

    return parallel(dest.shape, assign, copy.span)


def sliced(body: Body, wanted: Callable[[Stmt], Iterable[Stmt] | None]) -> Body:
    """Just the wanted statements, with the loops, branches and bindings that lead to them."""
    kept: list[Stmt] = []
    used: set[Var] = set()
    for stmt in reversed(body):
        found = wanted(stmt)
        if found is None and isinstance(stmt, For | If):
            inner = walk.with_bodies(stmt, lambda nested: sliced(nested, wanted))
            found = [inner] if any(walk.bodies(inner)) else []
        elif found is None:
            found = [stmt] if isinstance(stmt, Let) and stmt.var in used else []
        kept[:0] = found
        used |= walk.used(found)
    return tuple(kept)
