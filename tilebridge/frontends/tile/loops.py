"""Loops on the device: what `for` iterates over, and the blocks that they open."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tilebridge.core import ir
from tilebridge.core.errors import Span, UnsupportedError
from tilebridge.core.ir import Space, walk
from tilebridge.frontends.tile import scalars, values
from tilebridge.frontends.tile.builder import MOST_STATEMENTS, Role, current
from tilebridge.frontends.tile.packing import HalfStore, in_pairs
from tilebridge.frontends.tile.positions import here, invalid


@dataclass(frozen=True, eq=False)
class Domain:
    """A box of iterations. A serial one of a single axis may have a start and a step."""

    extents: tuple[ir.Expr, ...]
    start: ir.Expr = ir.ZERO
    step: ir.Expr = ir.ONE
    parallel: bool = False
    unroll: bool = False
    stages: int | None = None
    coordinates: Callable[[values.Value], list[values.Value]] | None = None
    """Turns a single axis into what the loop's variables get."""

    def __iter__(self) -> Iterator[values.Value]:
        hint = "Use it in a `for` statement of a kernel, and put @T.macro on a helper that holds such a loop."
        raise invalid("Python cannot iterate over a device loop", hint)


class Nest:
    """The open block of a loop over a domain."""

    def __init__(self, domain: Domain, names: Sequence[str] = ()) -> None:
        self.builder = current()
        self.builder.kernel("A device loop")
        self.domain = domain
        self.span = here()
        names = names if len(names) == len(domain.extents) else [f"i{axis}" for axis in range(len(domain.extents))]
        self.vars = tuple(map(ir.Var.below, names, domain.extents))
        self.block = self.builder.open(Role.PARALLEL if domain.parallel else Role.LOOP, self.vars)

    @property
    def position(self) -> tuple[ir.Expr, ...]:
        start, step = self.domain.start, self.domain.step
        return self.vars if start is ir.ZERO and step is ir.ONE else (start + self.vars[0] * step,)

    def close(self, skips: bool = False) -> None:
        """`skips` says that the body holds a `continue`."""
        body, domain = self.builder.close(), self.domain
        self.builder.check_visible(domain.extents, self.span)
        if not skips:
            last, extent, body = in_pairs(self.vars[-1], domain.extents[-1], body)
            self.vars = (*self.vars[:-1], last)
            domain = self.domain = dataclasses.replace(domain, extents=(*domain.extents[:-1], extent))
        if domain.parallel and skips:
            body = (ir.For(ir.Var.below("once", 1), ir.ONE, body, span=self.span),)
        if domain.parallel and not self._is_private(body):
            self.builder.emit(self._parallel(body))
            return
        loop = _serial(self.vars, domain, body, self.span)
        if domain.unroll and _unrolled_size([loop]) > MOST_STATEMENTS:
            message = f"this loop unrolls to more than {MOST_STATEMENTS} statements"
            raise UnsupportedError(message, self.span, "Use `range` or T.serial.")
        self.builder.emit(loop)

    def _is_private(self, body: ir.Body) -> bool:
        """Whether it only fills local arrays, and from no fragment. Every thread then needs every iteration."""
        effects = [
            stmt for stmt in walk.statements(body) if isinstance(stmt, ir.Store | ir.Atomic | ir.Print | HalfStore)
        ]
        filled = [stmt.buffer for stmt in effects if isinstance(stmt, ir.Store) and stmt.buffer.space is Space.LOCAL]
        if len(filled) < len(effects) or all(buffer.size == 1 for buffer in filled):
            return False
        return all(buffer.space is not Space.FRAGMENT for buffer in walk.buffers(body))

    def _parallel(self, body: ir.Body) -> ir.Parallel:
        """A directly nested `Parallel` joins this one. Any other runs serially, once this one is the outermost."""
        variables, extents = self.vars, self.domain.extents
        inner = body[0] if len(body) == 1 else None
        if isinstance(inner, ir.Parallel) and all(extent.free.isdisjoint(variables) for extent in inner.extents):
            variables, extents, body = variables + inner.vars, extents + inner.extents, inner.body
        return ir.Parallel(variables, extents, walk.transform(body, _serialize), span=self.span)


def _unrolled_size(body: Sequence[ir.Stmt]) -> int:
    return sum(
        ((ir.static(stmt.extent) or 1) if isinstance(stmt, ir.For) and stmt.unroll else 1)
        * max(sum(map(_unrolled_size, walk.bodies(stmt))), 1)
        for stmt in body
    )


def _serialize(stmt: ir.Stmt) -> ir.Body | None:
    return (_serial(stmt.vars, Domain(stmt.extents), stmt.body, stmt.span),) if isinstance(stmt, ir.Parallel) else None


def _serial(variables: Sequence[ir.Var], domain: Domain, body: ir.Body, span: Span | None) -> ir.Stmt:
    for var, extent in zip(reversed(variables), reversed(domain.extents), strict=True):
        body = (ir.For(var, extent, body, domain.unroll, domain.stages, span=span),)
    return body[0]


def for_each(extents: Sequence[ir.Expr], visit: Callable[[Sequence[ir.Expr]], None], shared: bool) -> None:
    """Traces `visit` for the points of a box: `shared` among the threads, or all on each thread."""
    if not extents and not shared:
        visit(())
        return
    is_small = all(isinstance(extent, ir.Const) for extent in extents) and math.prod(e.high for e in extents) <= 256
    nest = Nest(Domain(tuple(extents) or (ir.ONE,), parallel=shared, unroll=is_small and not shared))
    visit(nest.vars[: len(extents)])
    nest.close()


def _range(start: object, stop: object, step: object) -> Domain:
    if stop is None:
        start, stop = 0, start
    first = values.pinned_offset(start, "a loop's start")
    stride = ir.ONE if step is None else values.pinned_offset(step, "a loop's step")
    if stride is ir.ZERO:
        raise invalid("a loop's step cannot be 0", "Use `while` for a loop that ends on a condition.")
    length = values.pinned_offset(stop, "a loop's end") - first
    return Domain((length if stride is ir.ONE else ir.ceildiv(length, stride),), first, stride)


def _box(extents: Sequence[object], what: str) -> tuple[ir.Expr, ...]:
    if not extents:
        raise invalid(f"{what} has no extents", f"Give one for each loop variable, as in `{what}(64, 32)`.")
    return tuple(values.pinned_offset(extent, "a loop's extent") for extent in extents)


def serial(start: object, stop: object = None, step: object = None, *, annotations: object = None) -> Domain:
    """Every thread runs every iteration in order. The bounds are those of `range`."""
    return _range(start, stop, step)


def unroll(
    start: object,
    stop: object = None,
    step: object = None,
    *,
    explicit: bool = False,
    unroll_factor: int | None = None,
    annotations: object = None,
) -> Domain:
    """A serial loop that the compiler unrolls. A partial `unroll_factor` leaves that to the device's compiler."""
    return dataclasses.replace(_range(start, stop, step), unroll=unroll_factor is None)


def vectorized(start: object, stop: object = None, *, annotations: object = None) -> Domain:
    """An unrolled loop, whose neighbouring accesses the compiler may merge."""
    return unroll(start, stop)


def grid(*extents: object) -> Domain:
    """Nested serial loops."""
    return Domain(_box(extents, "T.grid"))


def Parallel(
    *extents: object,
    coalesced_width: int | None = None,
    loop_layout: object = None,
    prefer_async: bool | None = None,
    annotations: object = None,
) -> Domain:
    """Shares the points of a box among the block's threads. The keywords are hints that the compiler does not need."""
    return Domain(_box(extents, "T.Parallel"), parallel=True)


def Pipelined(
    start: object,
    stop: object = None,
    num_stages: object = 0,
    order: object = None,
    stage: object = None,
    sync: object = None,
    group: object = None,
    annotations: object = None,
    *,
    unroll: bool = False,
) -> Domain:
    """A serial loop whose copies may run `num_stages` iterations ahead. With 0, the compiler chooses."""
    stages = values.static(num_stages, "num_stages")
    if stages < 0:
        raise invalid(f"num_stages is {stages}", "Give a positive number, or 0 to let the compiler choose.")
    return dataclasses.replace(_range(start, stop, None), stages=stages, unroll=unroll)


def Persistent(
    domain: Sequence[Any], wave_size: Any, index: Any, group_size: Any = 8, num_stages: int = 0, **hints: object
) -> Domain:
    """Every `wave_size`th point of a box from the `index`th. They go by groups of `group_size` on the last axis."""
    *outer, last = domain
    rows, group = math.prod(outer), scalars.max(scalars.min(group_size or 1, last), 1)

    def coordinates(position: values.Value) -> list[values.Value]:
        if not outer:
            return [position]
        first, within = position // (rows * group) * group, position % (rows * group)
        is_even = isinstance(last, int) and isinstance(group, int) and last % group == 0
        width = group if is_even else scalars.max(scalars.min(group, last - first), 1)
        return [*scalars.index_to_coordinates(within // width, outer), first + within % width]

    return dataclasses.replace(
        _range(index, rows * last, wave_size), stages=num_stages or None, coordinates=coordinates
    )
