"""Chooses which block of the user's grid each hardware block runs, and when.

Blocks that may wait on each other keep their numbers. Others are free to move: into bands that share cached tiles, the
longest first where their work differs, or onto persistent blocks, whose producer loads ahead during an epilogue.
"""

from __future__ import annotations

import dataclasses
import functools
import operator

from tilebridge.core.effects import accesses
from tilebridge.core.ir import (
    ONE,
    Atomic,
    AtomicOp,
    Body,
    Copy,
    Expr,
    For,
    If,
    Kernel,
    Let,
    Order,
    Space,
    Stmt,
    ThreadGroup,
    Var,
    While,
    ceildiv,
    const,
    maximum,
    minimum,
    walk,
)
from tilebridge.core.ir.scheduled import BlockLoop, RingOp
from tilebridge.core.passes.context import Context

_BAND = 16
"""Tiles down a band, where the user gives no number: about the square root of the blocks that run at once."""


def may_communicate(body: Body) -> bool:
    """Whether a block may order its accesses with another's, or wait for one."""
    for stmt in walk.statements(body):
        if isinstance(stmt, Atomic) and (stmt.order is not Order.RELAXED or stmt.op is AtomicOp.LOAD):
            return True
        if isinstance(stmt, While) and any(isinstance(inner, Atomic) for inner in walk.statements(stmt.body)):
            return True
    return False


def order_blocks(kernel: Kernel, context: Context) -> Kernel:
    free = not may_communicate(kernel.body)
    working = [s for s in walk.statements(kernel.body) if isinstance(s, For | If | While) and _holds_tiles(s)]
    uneven = [s for s in working if isinstance(s, While) or any(_differs(v, kernel) for v in walk.expressions(s))]
    if free:
        kernel = _longest_first(kernel, uneven, context)
    band = (kernel.band or _BAND * _shares_tiles(kernel)) if free and len(kernel.grid) > 1 else 0
    too_large = any(extent.high > limit for extent, limit in zip(kernel.grid, context.target.max_grid, strict=False))
    context.is_persistent = free and not uneven and context.thrift.persistent and context.workers_barrier is not None
    if not (band or context.is_persistent or (too_large and len(kernel.grid) > 1)):
        return kernel
    tiles = functools.reduce(operator.mul, [maximum(extent, 0) for extent in kernel.grid], ONE)
    running = context.units * context.resident
    grid = minimum(tiles, running) if context.is_persistent else tiles
    block = Var.below("block", minimum(grid, context.target.max_grid[0]))
    if band:
        context.note(kernel.span, f"blocks run in bands {band} high, to share cached tiles")
    if context.is_persistent:
        context.note(kernel.span, "persistent: each block takes tiles until none are left")

    def place(body: Body) -> Body:
        if not context.is_persistent:
            return (*_coordinates(block, kernel, band), *body)
        turns = ceildiv(tiles - block, running)
        turn, tile = Var.below("turn", turns), Var.below("tile", tiles)
        work = (Let(tile, block + turn * running), *_coordinates(tile, kernel, band), *body)
        return (BlockLoop(turn, turns, work, tiles=tiles, span=kernel.span),)

    roles = context.workers_barrier is not None
    body = tuple(walk.with_bodies(role, place) for role in kernel.body) if roles else place(kernel.body)
    return dataclasses.replace(kernel, grid=(grid,), blocks=(block,), body=body)


def _holds_tiles(stmt: Stmt) -> bool:
    return any(isinstance(inner, RingOp | Copy) for inner in walk.statements([stmt]))


def _differs(value: Expr, kernel: Kernel) -> bool:
    """Whether a trip count or condition may differ between blocks. A variable that is not a size may."""
    sizes = {var for extent in kernel.grid for var in extent.free}
    bound = {var for stmt in walk.statements(kernel.body) if isinstance(stmt, Let) for var in walk.bound(stmt)}
    return value.reads_memory or not (value.free - sizes).isdisjoint({*kernel.blocks, *bound})


def _longest_first(kernel: Kernel, uneven: list[For | If | While], context: Context) -> Kernel:
    """Counts an axis down where a loop grows along it, so that the short blocks fill the gaps at the end."""
    for block, extent in zip(kernel.blocks, kernel.grid, strict=True):
        for trips in (loop.extent for loop in uneven if isinstance(loop, For) and block in loop.extent.free):
            first, last = (walk.substitute(trips, {block: const(end)}) for end in (0, block.high))
            if last.high > first.high:
                context.note(kernel.span, f"the longest blocks run first: {block.name} counts down")
                turned = Var.like(block.name, block)
                blocks = tuple(turned if other is block else other for other in kernel.blocks)
                bind = Let(block, extent - 1 - turned, span=kernel.span)
                if context.workers_barrier is None:
                    return dataclasses.replace(kernel, blocks=blocks, body=(bind, *kernel.body))
                roles = [
                    dataclasses.replace(r, body=(bind, *r.body)) for r in kernel.body if isinstance(r, ThreadGroup)
                ]
                return dataclasses.replace(kernel, blocks=blocks, body=tuple(roles))
    return kernel


def _shares_tiles(kernel: Kernel) -> bool:
    """Whether each row of the grid loads one set of tiles and each column another, as in a matrix product."""
    plane = set(kernel.blocks[:2])
    loops = [stmt for stmt in walk.statements(kernel.body) if isinstance(stmt, For)]
    copies = [stmt for stmt in walk.statements(loops) if isinstance(stmt, Copy)]
    regions = [access.region for access in accesses(copies) if access.buffer.space is Space.GLOBAL]
    axes = [plane & {var for start in region.origin for var in start.free} for region in regions]
    return all({block} in axes for block in plane)


def _coordinates(number: Expr, kernel: Kernel, band: int) -> Body:
    """Binds the user's block variables for the block of a given number, first axis fastest."""
    values = []
    rest = number
    for extent in kernel.grid[:-1]:
        values.append(rest % extent)
        rest = rest // extent
    values.append(rest)
    if band:
        across, down = kernel.grid[:2]
        inside = number % (across * down) if len(values) > 2 else number
        top = inside // (across * band) * band
        height = const(band) if down.divisor % band == 0 else maximum(minimum(down - top, band), 1)
        values[:2] = inside % (across * band) // height, top + inside % (across * band) % height
    return tuple(Let(var, value, span=kernel.span) for var, value in zip(kernel.blocks, values, strict=True))
