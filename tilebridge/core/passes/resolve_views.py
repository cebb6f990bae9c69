"""Removes the views of fragments, which have no memory to share. Part of `canonicalise`.

An element of a view becomes the element of the fragment that it stands for, so layouts flow through a reshape as they
do through any other index. Where the elements differ in size, the fragment and its views move to shared memory.
"""

from __future__ import annotations

import dataclasses
import math

from tilebridge.core import loops
from tilebridge.core.ir import Body, Buffer, Copy, Expr, Gemm, Load, Region, Space, Stmt, Store, bitcast, walk
from tilebridge.core.layout import SharedLayout
from tilebridge.core.passes.context import Context


def move_resized_views(body: Body, context: Context) -> Body:
    views = list(filter(is_fragment_view, walk.buffers(body)))
    resized = [view.storage for view in views if view.dtype.bits != view.storage.dtype.bits]
    moved = {base: dataclasses.replace(base, space=Space.SHARED) for base in resized}
    for base, shared in moved.items():
        context.own_buffers.add(shared)
        context.note(base.span, f"{base.name} is in shared memory: a view of it has elements of another size")
    for view in views:
        if view.storage in moved:
            moved[view] = dataclasses.replace(view, space=Space.SHARED, base=moved[view.storage])
            context.own_buffers.add(moved[view])
    return walk.Substitution({}, moved).body(body) if moved else body


def resolve_views(body: Body, context: Context) -> Body:
    """No view may differ from its fragment in the size of an element, and no `Reduce` or `Scan` may name one."""
    if not any(map(is_fragment_view, walk.buffers(body))):
        return body
    return walk.transform(walk.transform(body, lambda stmt: _as_loops(stmt, context)), _Elements({}).statement)


def is_fragment_view(buffer: Buffer) -> bool:
    return buffer.space is Space.FRAGMENT and buffer.base is not None


def _as_loops(stmt: Stmt, context: Context) -> Body | None:
    """Leaves views only where single elements are named."""
    if isinstance(stmt, Copy) and (is_fragment_view(stmt.source.buffer) or is_fragment_view(stmt.dest.buffer)):
        return (loops.copy_loop(stmt),)
    if not isinstance(stmt, Gemm):
        return None

    def plain(region: Region) -> Region:
        view = region.buffer
        if not is_fragment_view(view):
            return region
        return context.temporary(view.name, view.dtype, Space.FRAGMENT, region.extents[-2:], stmt.span).whole

    gemm = dataclasses.replace(stmt, a=plain(stmt.a), b=plain(stmt.b), c=plain(stmt.c))
    pairs = [(stmt.a, gemm.a), (stmt.b, gemm.b), (stmt.c, gemm.c), (gemm.c, stmt.c)]
    copies = [[loops.copy_loop(Copy(old, new, span=stmt.span))] if old != new else [] for old, new in pairs]
    return (*copies[0], *copies[1], *copies[2], gemm, *copies[3])


class _Elements(walk.Substitution):
    @staticmethod
    def _place(view: Buffer, indices: tuple[Expr, ...]) -> tuple[Expr, ...]:
        offset, extents = SharedLayout().offset(view, indices), view.storage.extents
        digits = [offset // math.prod(extents[axis + 1 :]) for axis in range(len(extents))]
        return tuple(digit % extent for digit, extent in zip(digits, extents, strict=True))

    def visit(self, original: Expr, args: tuple[Expr, ...]) -> Expr:
        if isinstance(original, Load) and is_fragment_view(view := original.buffer):
            return bitcast(view.storage[self._place(view, args)], view.dtype)
        return super().visit(original, args)

    def statement(self, original: Stmt) -> Body:
        stmt = self.operands(original)
        if isinstance(stmt, Store) and is_fragment_view(view := stmt.buffer):
            value = bitcast(stmt.value, view.storage.dtype)
            return (Store(view.storage, self._place(view, stmt.indices), value, span=stmt.span),)
        return (stmt,)
