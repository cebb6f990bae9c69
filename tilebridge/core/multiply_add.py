"""GEMM from registers: tiles a backend's matrix instruction over the block, and loads its operands step by step.

Plain multiply-add is the instruction that every target has, a "wave" of one thread wide.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tilebridge.core import loops
from tilebridge.core.ir import (
    ZERO,
    Body,
    Buffer,
    DType,
    Expr,
    For,
    Gemm,
    Op,
    Region,
    Run,
    Space,
    Stmt,
    Store,
    Var,
    apply,
    cast,
    const,
    select,
)
from tilebridge.core.ir.dtypes import float32, int32
from tilebridge.core.ir.scheduled import Spread, extended
from tilebridge.core.layout import Axis, Layout
from tilebridge.core.matrix_units import GemmPlan, MatrixUnit

if TYPE_CHECKING:
    from tilebridge.core.passes.context import Context


@dataclass(frozen=True)
class Atom:
    """One instruction, `c += a @ b`, on `lanes` threads. B's layout is that of its transpose, N by K."""

    name: str
    lanes: int
    a: Layout
    b: Layout
    c: Layout
    dtypes: tuple[DType, DType, DType]
    """Of A, B and C. Operands of other dtypes are converted as they are loaded."""
    issue: Callable[[Run, Run, Run], Body]
    """Given the registers of C, A and B."""


@dataclass(frozen=True, kw_only=True)
class AtomPlan(GemmPlan):
    atom: Atom
    waves: tuple[int, int]
    repeats: tuple[int, int]

    @staticmethod
    def tiling(atom: Atom, gemm: Gemm, threads: int, by_rows: bool) -> AtomPlan:
        """The split among waves with the least work for each, and then the fewest loads."""
        m, n, k = gemm.sizes
        tiles = [-(-size // extent) for size, extent in zip((m, n), atom.c.shape, strict=True)]
        count = threads // atom.lanes

        def cost(waves: tuple[int, int]) -> tuple[int, ...]:
            down, across = -(-tiles[0] // waves[0]), -(-tiles[1] // waves[1])
            return down * across, waves[1] * by_rows, down * atom.c.shape[0] + across * atom.c.shape[1]

        waves = min(((down, min(count // down, tiles[1])) for down in range(1, min(count, tiles[0]) + 1)), key=cost)
        repeats = (-(-tiles[0] // waves[0]), -(-tiles[1] // waves[1]))
        steps, ragged = divmod(k, atom.a.shape[1])
        a = _tiled(atom, atom.a.repeat(1, max(steps, 1)), [(0, 0)], waves, repeats).cropped((m, k))
        return AtomPlan(
            summary=f"{atom.name}, split {waves[0]} x {waves[1]} ways",
            accumulator=atom.dtypes[2],
            c=_tiled(atom, atom.c, [(1, 1), (0, 0)], waves, repeats).cropped((m, n)),
            a=None if ragged or atom.lanes == 1 or gemm.a.buffer.dtype is not atom.dtypes[0] else a,
            atom=atom,
            waves=waves,
            repeats=repeats,
        )

    def lower(self, gemm: Gemm, context: Context) -> Sequence[Stmt]:
        atom, span, c = self.atom, gemm.span, context.flat(gemm.c.buffer)
        steps = -(-gemm.sizes[2] // atom.a.shape[1])
        step, down, across = (loops.counter(*pair) for pair in zip("kmn", (steps, *self.repeats), strict=True))
        b, loads = self._operand(gemm, 1, step, context)
        if gemm.a.buffer.space is Space.FRAGMENT:
            a, place = context.flat(gemm.a.buffer), down * steps + step
        else:
            (a, more), place = self._operand(gemm, 0, step, context), down
            loads = more + loads
        runs = [(c, down * self.repeats[1] + across, atom.c), (a, place, atom.a), (b, across, atom.b)]
        issue = atom.issue(*(Run(buffer, at * layout.registers, layout.registers) for buffer, at, layout in runs))
        body = (*loads, *loops.unrolled([down, across], issue, span))
        if isinstance(step, Var):
            body = (For(step, const(steps), body, unroll=atom.lanes > 1, span=span),)
        register = loops.counter("r", c.size)
        clear = loops.unrolled([register], [Store(c, (register,), const(0, c.dtype), span=span)], span)
        return (*loops.guarded(gemm.clear, clear, span), *body)

    def _operand(self, gemm: Gemm, side: int, step: Expr, context: Context) -> tuple[Buffer, Body]:
        """Registers for one step of A (side 0) or B (side 1), and the loop that fills them. Padding reads as zero."""
        region: Region = (gemm.a, gemm.b)[side]
        k_first = (gemm.transpose_a, not gemm.transpose_b)[side]
        layout = _tiled(self.atom, (self.atom.a, self.atom.b)[side], [(0, side)], self.waves, self.repeats)
        dtype = self.atom.dtypes[side]
        tile = context.temporary(f"{region.buffer.name}_step", dtype, Space.FRAGMENT, layout.shape, gemm.span)
        context.layouts[tile] = layout

        def fill(position: Sequence[Var]) -> Body:
            outer, k = position[0], step * layout.shape[1] + position[1]
            row, column = (k, outer) if k_first else (outer, k)
            value = region.buffer[(*region.origin[:-2], region.origin[-2] + row, region.origin[-1] + column)]
            inside = (outer < gemm.sizes[side]) & (k < gemm.sizes[2])
            return (Store(tile, tuple(position), select(inside, cast(value, dtype), 0), span=gemm.span),)

        loop = loops.parallel(layout.shape, fill, gemm.span)
        return context.flat(tile), (extended(loop, Spread, layout=layout),)


def _tiled(
    atom: Atom, layout: Layout, axes: list[tuple[int, int]], waves: tuple[int, int], repeats: tuple[int, int]
) -> Layout:
    """Extends each listed axis of an atom's operand along its side of C: 0 for rows, 1 for columns.

    A wave takes a solid block. Single threads interleave instead, so that neighbours touch neighbouring memory.
    """
    for axis, side in axes:
        if atom.lanes == 1:
            layout = layout.spread(axis, waves[side], (waves[1], 1)[side]).repeat(axis, repeats[side])
        else:
            layout = layout.repeat(axis, repeats[side]).spread(axis, waves[side], atom.lanes * (1, waves[0])[side])
    return layout


class MultiplyAdd(MatrixUnit):
    """Accumulates in C's dtype, widened to at least 32 bits."""

    def plan(self, gemm: Gemm, threads: int, by_rows: bool) -> GemmPlan:
        dtype = gemm.c.buffer.dtype
        if dtype.bits < 32:
            dtype = float32 if dtype.is_float else int32
        m, n, k = gemm.sizes
        width = next(w for w in (4, 2, 1) if w == 1 or (n % w == 0 and m * n >= w * threads))
        depth = next(d for d in (4, 2, 1) if k % d == 0)
        one = Layout.single(2)
        a, b, c = one.repeat(1, depth), one.repeat(1, depth).repeat(0, width), one.repeat(1, width)

        def issue(sums: Run, left: Run, right: Run) -> Body:
            stores = []
            for inner, column in itertools.product(map(const, range(depth)), map(const, range(width))):
                x = left.buffer[left.offset + a.locate((ZERO, inner), Axis.REGISTER)]
                y = right.buffer[right.offset + b.locate((column, inner), Axis.REGISTER)]
                old = sums.buffer[sums.offset + column]
                new = apply(Op.FMA, x, y, old) if dtype.is_float else x * y + old
                stores.append(Store(sums.buffer, (sums.offset + column,), new, span=gemm.span))
            return tuple(stores)

        atom = Atom(f"{dtype} multiply-add", 1, a, b, c, (dtype, dtype, dtype), issue)
        return AtomPlan.tiling(atom, gemm, threads, by_rows=False)
