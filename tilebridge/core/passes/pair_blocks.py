"""Has two neighbouring persistent blocks each load half of a tile that both need, and deliver it to both.

Persistent blocks take the same turns on their rings, whichever tiles they work on. So a pair can share a ring: a slot
is free once the consumers of both have released it. Whether the two want the same tile is tested at each load, so it
need not be proved. It is only guessed, from the first pair of a large problem.

On an H100 this pays only where rows are misaligned, and the cache is the limit. Elsewhere it loses a little.
"""

from __future__ import annotations

import dataclasses
import math

from tilebridge.core import loops
from tilebridge.core.clusters import PAIR, PairEngine
from tilebridge.core.ir import (
    TRUE,
    ZERO,
    Body,
    Expr,
    For,
    If,
    Kernel,
    Let,
    Region,
    Stmt,
    Var,
    all_of,
    ceildiv,
    const,
    maximum,
    minimum,
    walk,
)
from tilebridge.core.ir.scheduled import BlockLoop, BulkCopy, PlannedGemm, RingOp
from tilebridge.core.passes.context import Context

_FEWEST_LOADS = 8
_FEWEST_SLOTS = 4
"""With fewer, each block holds the other up."""
_BYTES_PER_CLOCK = 40
"""A block that loads less than this for each clock of its GEMMs has bandwidth to spare."""
_SECTOR = 32
_LARGE = 1 << 12


def pair_blocks(kernel: Kernel, context: Context) -> Kernel:
    if not (isinstance(context.bulk_engine, PairEngine) and context.is_persistent):
        return kernel
    tiles = next(stmt.tiles for stmt in walk.statements(kernel.body) if isinstance(stmt, BlockLoop))
    if tiles.high < context.target.usual_units // 2 or not _common_loads(kernel):
        return kernel
    paired = _in_pairs(kernel, tiles, context)
    halves = {copy: half for copy in _common_loads(paired) if (half := _Half.of(copy, context))}
    if not halves:
        return kernel
    (block,) = paired.blocks
    rings = {copy.ring: dataclasses.replace(copy.ring, blocks=PAIR) for copy in halves if copy.ring}
    partner = walk.Substitution({block: block ^ 1})

    def change(stmt: Stmt) -> Body | None:
        if isinstance(stmt, Let) and (value := partner(stmt.value)) is not stmt.value:
            partner.known[stmt.var] = other = Var.like(f"other_{stmt.var.name}", stmt.var)
            return stmt, Let(other, value, span=stmt.span)
        if isinstance(stmt, BulkCopy) and stmt in halves:
            context.note(stmt.span, "two neighbouring blocks each load half, for both, where they need the same tile")
            is_common = all_of([start.equals(partner(start)) for start in stmt.source.origin])
            return halves[stmt].loads(is_common, block % PAIR)
        return None

    def shared(stmt: Stmt) -> Body | None:
        if isinstance(stmt, RingOp | BulkCopy) and stmt.ring in rings:
            return (dataclasses.replace(stmt, ring=rings[stmt.ring]),)
        return None

    context.cluster = PAIR
    workers, producer = paired.body
    return dataclasses.replace(paired, body=walk.transform((workers, *walk.transform([producer], change)), shared))


def _in_pairs(kernel: Kernel, tiles: Expr, context: Context) -> Kernel:
    """With an even grid. A block whose partner has the last tile loads that tile too, and releases it unused."""
    units = maximum(context.units // PAIR, 1) * PAIR
    running = units * context.resident
    grid = minimum(ceildiv(tiles, PAIR) * PAIR, running)
    block = Var.below("block", grid)
    own, both = (ceildiv(tiles - first, running) for first in (block, block // PAIR * PAIR))

    def work(loop: Stmt) -> Body | None:
        if not isinstance(loop, BlockLoop):
            return None
        turns = loops.sliced(loop.body, lambda stmt: [stmt] if isinstance(stmt, RingOp) else None)
        idle = loops.guarded(own < both, turns, loop.span) if tiles.divisor % PAIR else ()
        return dataclasses.replace(loop, extent=own), *idle

    def load(loop: Stmt) -> Body | None:
        if not isinstance(loop, BlockLoop):
            return None
        tile, *rest = loop.body
        assert isinstance(tile, Let)
        clamped = dataclasses.replace(tile, value=minimum(tile.value, tiles - 1))
        return (dataclasses.replace(loop, extent=both, body=(clamped, *rest)),)

    workers, producer = walk.Substitution({kernel.blocks[0]: block, context.units: units}).body(kernel.body)
    body = (*walk.transform([workers], work), *walk.transform([producer], load))
    return dataclasses.replace(kernel, grid=(grid,), blocks=(block,), body=body)


def _common_loads(kernel: Kernel) -> list[BulkCopy]:
    """The loads that are worth sharing, and that the first two blocks both make."""
    (workers, producer), (block,) = kernel.body, kernel.blocks
    everything = list(walk.statements([producer]))
    long = [stmt for stmt in everything if type(stmt) is For and stmt.extent.high >= _FEWEST_LOADS]
    copies = list(dict.fromkeys(stmt for stmt in walk.statements(long) if isinstance(stmt, BulkCopy)))
    working = [stmt for loop in walk.statements([workers]) if type(loop) is For for stmt in loop.body]
    clocks = sum(stmt.plan.clocks for stmt in working if isinstance(stmt, PlannedGemm))
    traffic = sum(math.prod(copy.dest.extents) * copy.dest.buffer.dtype.bytes for copy in copies)
    costly = [copy for copy in copies if copy.ring and copy.ring.depth >= _FEWEST_SLOTS and _straddles(copy.source)]
    if not (costly and 0 < _BYTES_PER_CLOCK * clocks < traffic):
        return []
    sizes = walk.used([producer]) - walk.bound_within([producer])
    sample = {var: const(min(max(_LARGE, var.low), var.high), var.dtype) for var in sizes if var.dtype.is_integer}
    sample |= {stmt.var: ZERO for stmt in everything if isinstance(stmt, BlockLoop)}
    first, second = (walk.Substitution({**sample, block: const(rank)}) for rank in range(PAIR))
    for let in (stmt for stmt in everything if isinstance(stmt, Let)):
        first.known[let.var], second.known[let.var] = first(let.value), second(let.value)
    common = {copy.dest.buffer for copy in costly if first.field(copy.source) == second.field(copy.source)}
    return [stmt for stmt in everything if isinstance(stmt, BulkCopy) and stmt.dest.buffer in common]


def _straddles(region: Region) -> bool:
    """Whether rows may start within a sector of the cache."""
    pitches = zip(region.buffer.strides[:-1], region.extents, strict=False)
    return any(extent > 1 and pitch.divisor * region.buffer.dtype.bytes % _SECTOR for pitch, extent in pitches)


@dataclasses.dataclass(frozen=True)
class _Half:
    """Half number `which` of a load, for its own block or for both."""

    which: Var
    own: BulkCopy
    both: BulkCopy

    @staticmethod
    def of(copy: BulkCopy, context: Context) -> _Half | None:
        engine, which = context.bulk_engine, Var.below("half", PAIR)
        assert isinstance(engine, PairEngine)
        if copy.source.shape[0] % (2 * PAIR):
            return None
        half = dataclasses.replace(copy, source=_halved(copy.source, which), dest=_halved(copy.dest, which))
        plan = engine.plan(half, context)
        if isinstance(plan, str) or (both := engine.for_both(plan)) is None:
            return None
        return _Half(which, dataclasses.replace(half, plan=plan), dataclasses.replace(half, plan=both))

    def loads(self, is_common: Expr, rank: Expr) -> Body:
        together = walk.Substitution({self.which: rank}).body([self.both])
        if is_common is TRUE:
            return together
        return (If(is_common, together, loops.unrolled([self.which], [self.own], self.own.span), span=self.own.span),)


def _halved(region: Region, which: Var) -> Region:
    origin, extents = list(region.origin), list(region.extents)
    axis = next(axis for axis, extent in enumerate(extents) if extent > 1)
    extents[axis] //= PAIR
    origin[axis] += which * extents[axis]
    return Region(region.buffer, tuple(origin), tuple(extents))
