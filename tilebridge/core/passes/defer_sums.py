"""Keeps a loop's running sums in per-thread parts, so that threads add theirs up once, after the loop.

    for n:  s = sum(x);  t = t * a + s
    t = t if first else 0;  for n:  s = own part of sum(x);  t = t * a + s;  then t = sum of all threads' t

The threads that would hold replicas of `t` hold parts of it. That is exact in real numbers, provided that everything
made from `s` in the loop is a sum of multiples of such parts. Floats are regrouped across iterations, so they need
`fast_math`, or else terms that are never negative and factors between 0 and 1: then nothing cancels or overflows that
would not have.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence

from tilebridge.core import loops
from tilebridge.core.ir import (
    Body,
    Buffer,
    Const,
    Expr,
    For,
    Kernel,
    Load,
    Op,
    Reduce,
    Space,
    Stmt,
    Store,
    Var,
    cast,
    is_op,
    select,
    walk,
)
from tilebridge.core.ir.scheduled import BlockLoop, Spread, extended
from tilebridge.core.layout import Axis, Layout
from tilebridge.core.passes.context import Context
from tilebridge.core.passes.infer_layouts import overwrites

_LONGEST_BODY = 256


def defer_sums(kernel: Kernel, context: Context) -> Kernel:
    if not any(isinstance(stmt, Reduce) for stmt in walk.statements(kernel.body)):
        return kernel
    lasting = set(_read_later(kernel.body, context))

    def change(loop: Stmt) -> Body | None:
        if not isinstance(loop, For) or isinstance(loop, BlockLoop) or loop.extent.high < 2:
            return None
        if any(load.buffer.space is Space.FRAGMENT for load in walk.loads([loop.extent])):
            return None
        before: Body = ()
        after: Body = ()
        settled: set[Stmt] = set()
        for fold in loop.body if len(loop.body) <= _LONGEST_BODY else ():
            parts = _parts(fold, loop.body, context) if isinstance(fold, Reduce) and _crosses(fold, context) else []
            users = {stmt for stmt in loop.body if any(map(context.effects(stmt).touches, parts))}
            if not users.isdisjoint(settled):
                continue  # It would multiply the parts of one sum by those of another.
            if isinstance(fold, Reduce) and (totals := [part for part in parts if part in lasting]):
                settled |= users
                context.note(fold.span, "each thread sums its own part, and the parts meet after the loop")
                place = loop.body.index(fold)
                body = (*loop.body[:place], *_own_sum(fold, context), *loop.body[place + 1 :])
                loop = dataclasses.replace(loop, body=body)
                for total in totals:
                    split, join = _split_and_join(total, fold, context)
                    before, after = (*before, split), (*after, *join)
        return (*before, loop, *after) if after else None

    return dataclasses.replace(kernel, body=walk.transform(kernel.body, change))


def _read_later(body: Body, context: Context) -> Iterator[Buffer | Var]:
    """The buffers that a body reads without having just filled them itself."""
    fresh: set[Buffer | Var] = set()
    for stmt in body:
        effects = context.effects(stmt)
        if isinstance(stmt, Spread | Reduce):
            yield from effects.reads - fresh
            fresh |= {each for each in effects.writes if isinstance(each, Buffer) and _fills(stmt, each)}
            continue
        own = context.effects(walk.with_bodies(stmt, lambda _: ()))
        yield from (own.reads | own.writes) - fresh
        for inner in walk.bodies(stmt):
            yield from _read_later(inner, context)
        fresh -= effects.writes


def _fills(stmt: Spread | Reduce, buffer: Buffer) -> bool:
    return stmt.clear if isinstance(stmt, Reduce) else overwrites(stmt, buffer)


def _crosses(fold: Reduce, context: Context) -> bool:
    """Whether it is a plain sum of terms that lie in several threads."""
    combiner, dest = fold.combiner, fold.dests[0].buffer
    if len(fold.sources) > 1 or not fold.clear or combiner.results[0] is not combiner.left[0] + combiner.right[0]:
        return False
    layout = context.layouts[fold.sources[0].buffer]
    is_spread = any(digit.axis is Axis.THREAD for digit in layout.digits[fold.axis])
    return is_spread and dest.dtype is combiner.left[0].dtype and context.layouts[dest] == layout.without(fold.axis)


def _assignment(stmt: Stmt) -> Store | None:
    """The one statement of a loop that sets each element of a fragment."""
    store = stmt.body[0] if isinstance(stmt, Spread) and len(stmt.body) == 1 else None
    if not (isinstance(stmt, Spread) and isinstance(store, Store) and store.buffer.space is Space.FRAGMENT):
        return None
    is_whole = stmt.layout.shape == store.buffer.extents
    in_order = all(at is var or not var.high for at, var in zip(store.indices, stmt.vars, strict=False))
    return store if is_whole and in_order and store.buffer.base is None else None


def _parts(fold: Reduce, body: Body, context: Context) -> list[Buffer]:
    """All that is made from the sum, if each can be kept in parts."""
    parts = [fold.dests[0].buffer]
    layout = context.layouts[parts[0]]
    stores: dict[Stmt, Store] = {}
    for part in parts:
        for stmt in (each for each in body if each is not fold and context.effects(each).touches(part)):
            store = _assignment(stmt)
            if (
                store is None
                or not isinstance(stmt, Spread)
                or {stmt.layout, context.layouts[store.buffer]} != {layout}
            ):
                return []
            stores[stmt] = store
            parts += [store.buffer] * (store.buffer not in parts)
    found = {stmt: _factors(store.value, store, parts) for stmt, store in stores.items()}
    if None in found.values() or fold.sources[0].buffer in parts:
        return []
    if not parts[0].dtype.is_float or context.options.fast_math:
        return parts
    values = _Values()
    for stmt in body:
        if stmt is fold and not _is_power(values.of(fold.sources[0].buffer)):
            return []
        if not all(_is_fraction(values.at(factor, stores[stmt])) for factor in found.get(stmt) or ()):
            return []
        values.run(stmt, context)
    return parts


def _factors(value: Expr, store: Store, parts: list[Buffer]) -> list[Expr] | None:
    """What the parts are multiplied by, if the value is a sum of multiples of the stored element's own."""
    if isinstance(value, Load) and value.buffer in parts:
        return [] if value.args == store.indices else None
    plain = [arg for arg in value.args if not any(load.buffer in parts for load in walk.loads([arg]))]
    if not ((is_op(value, Op.ADD) and not plain) or (is_op(value, Op.MUL) and len(plain) == 1)):
        return None
    inner = [_factors(arg, store, parts) for arg in value.args if arg not in plain]
    return None if None in inner else [*plain, *(factor for each in inner for factor in each or ())]


class _Values:
    """What an element of each fragment holds, part way through an iteration, in terms of unknowns."""

    def __init__(self) -> None:
        self.known: dict[Buffer, Expr] = {}

    def of(self, buffer: Buffer) -> Expr:
        return self.known.setdefault(buffer, Var("unknown", buffer.dtype))

    def at(self, value: Expr, store: Store) -> Expr:
        def element(load: Load) -> Expr:
            is_own = load.buffer.space is Space.FRAGMENT and load.args == store.indices
            return self.of(load.buffer) if is_own else Var("unknown", load.dtype)

        return walk.substitute(value, {load: element(load) for load in walk.loads([value])})

    def run(self, stmt: Stmt, context: Context) -> None:
        store = _assignment(stmt)
        assigned = {store.buffer: self.at(store.value, store)} if store else {}
        written = context.effects(stmt).writes
        self.known = {each: value for each, value in self.known.items() if each.storage not in written} | assigned


def _is_power(value: Expr) -> bool:
    return is_op(value, Op.EXP) or is_op(value, Op.EXP2)


def _is_fraction(value: Expr) -> bool:
    """Whether it is a power of `c * (x - max(x, y))`, for a positive constant."""
    if not _is_power(value):
        return False
    exponent = value.args[0]
    if is_op(exponent, Op.MUL) and isinstance(scale := exponent.args[1], Const) and scale.value > 0:
        exponent = exponent.args[0]
    return is_op(exponent, Op.SUB) and is_op(exponent.args[1], Op.MAX) and exponent.args[0] in exponent.args[1].args


def _spread(layout: Layout, fold: Reduce, store: Callable[[Sequence[Var], tuple[Var, ...]], Store]) -> Spread:
    """A loop whose statement gets the position, and the position without the folded axis."""

    def body(at: Sequence[Var]) -> Body:
        return (dataclasses.replace(store(at, (*at[: fold.axis], *at[fold.axis + 1 :])), span=fold.span),)

    return extended(loops.parallel(layout.shape, body, fold.span), Spread, layout=layout)


def _own_sum(fold: Reduce, context: Context) -> Body:
    """A thread's points run one after another, so they can add to its replica in turn."""
    source, dest = fold.sources[0].buffer, fold.dests[0].buffer
    zero, layout = fold.combiner.identity[0], context.layouts[source]
    return (
        _spread(_holders(fold, context), fold, lambda _, row: Store(dest, row, zero)),
        _spread(layout, fold, lambda at, row: Store(dest, row, dest[row] + cast(source[tuple(at)], dest.dtype))),
    )


def _holders(fold: Reduce, context: Context) -> Layout:
    """The layout of the terms, with one element along the folded axis for each thread that holds any."""
    layout = context.layouts[fold.sources[0].buffer]
    threads = [digit for digit in layout.digits[fold.axis] if digit.axis is Axis.THREAD]
    shape, digits = list(layout.shape), list(layout.digits)
    shape[fold.axis], digits[fold.axis] = math.prod(digit.extent for digit in threads), tuple(threads)
    return Layout.of(shape, digits)


def _split_and_join(total: Buffer, fold: Reduce, context: Context) -> tuple[Stmt, Body]:
    layout, zero = _holders(fold, context), fold.combiner.identity[0]
    parts = context.temporary(f"{total.name}_parts", total.dtype, Space.FRAGMENT, layout.shape, fold.span)
    context.layouts[parts] = layout
    split = _spread(layout, fold, lambda at, row: Store(total, row, select(at[fold.axis].equals(0), total[row], zero)))
    gather = _spread(layout, fold, lambda at, row: Store(parts, tuple(at), total[row]))
    return split, (gather, dataclasses.replace(fold, sources=(parts.whole,), dests=(total.whole,)))
