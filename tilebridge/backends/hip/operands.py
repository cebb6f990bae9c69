"""Decides where the operands of matrix instructions live: in registers, or in LDS and which way round."""

from __future__ import annotations

import collections
import dataclasses
import math

from tilebridge.backends.hip import lds
from tilebridge.backends.hip.mma import MatrixCores
from tilebridge.core.effects import own_accesses
from tilebridge.core.ir import Body, Buffer, Copy, For, Gemm, Kernel, Region, Space, Stmt, While, walk
from tilebridge.core.ir.scheduled import PlannedGemm
from tilebridge.core.layout import SWIZZLE_SPANS, SWIZZLE_UNIT, Layout
from tilebridge.core.layout_rules import coalesced
from tilebridge.core.multiply_add import AtomPlan
from tilebridge.core.passes.context import Context
from tilebridge.core.passes.streams import is_load

_MOST_HELD_BYTES = 256
"""For each thread, of an operand that stays in registers."""


def _users(body: Body) -> dict[Buffer, list[Stmt]]:
    """The statements that touch each shared buffer. One that has a view is left out."""
    users: dict[Buffer, list[Stmt]] = collections.defaultdict(list)
    for stmt in walk.statements(body):
        for access in own_accesses(stmt):
            if access.buffer.space is Space.SHARED:
                users[access.buffer].append(stmt)
    viewed = {buffer.base for buffer in users}
    return {buffer: found for buffer, found in users.items() if not buffer.base and buffer not in viewed}


def operands_to_registers(kernel: Kernel, context: Context) -> Kernel:
    """Keeps in registers a left operand that is loaded once and multiplied in a loop, as attention's queries are.

    That saves reading it in each iteration, and a block has only 64 KiB of LDS on most architectures.
    """
    loops = [stmt for stmt in walk.statements(kernel.body) if isinstance(stmt, For | While)]
    held: dict[Buffer, Buffer] = {}
    for buffer, (load, *others) in _users(kernel.body).items():
        if not (others and isinstance(load, Copy) and is_load(load) and load.dest == buffer.whole):
            continue
        fragment = dataclasses.replace(buffer, space=Space.FRAGMENT)
        within = (set(walk.statements(loop.body)) for loop in loops)
        repeated = any(load not in inner and inner.issuperset(others) for inner in within)
        if repeated and len(buffer.shape) == 2 and all(_can_hold(stmt, buffer, fragment, context) for stmt in others):
            held[buffer] = fragment
            context.note(load.span, f"{buffer.name} stays in registers")
    return dataclasses.replace(kernel, body=walk.Substitution({}, held).body(kernel.body)) if held else kernel


def _can_hold(gemm: Stmt, buffer: Buffer, fragment: Buffer, context: Context) -> bool:
    if not isinstance(gemm, Gemm) or gemm.a != buffer.whole or gemm.transpose_a or gemm.b.buffer is buffer:
        return False
    plan = MatrixCores(context.target).plan(dataclasses.replace(gemm, a=fragment.whole), context.threads, True)
    return not isinstance(plan, str) and bool(plan.a and plan.a.registers * buffer.dtype.bytes <= _MOST_HELD_BYTES)


def lay_out_operands(kernel: Kernel, context: Context) -> Kernel:
    """Needs planned GEMMs. Gives their shared operands an `OperandLayout`, with the depth along stored rows."""
    for buffer, users in _users(kernel.body).items():
        reads = [read for stmt in users for read in _reads(stmt, buffer)]
        if not reads or len(buffer.shape) < 2:
            continue
        # Only a copy can be made to transpose on its way. Other statements would meet in one bank.
        whole = all(isinstance(s, Gemm) or (type(s) is Copy and s.dest == buffer.whole) for s in users)
        writer = transposing(buffer, context) if whole and all(down for _, down in reads) else None
        (rows, columns), size, target = buffer.extents[-2:][:: -1 if writer else 1], buffer.dtype.bytes, context.target
        span = next((span for span in SWIZZLE_SPANS if columns * size % span == 0 == rows * span % lds.LINE), 0)
        patterns = [lds.pattern(target, layout, 1, size, False) for layout, down in reads if writer or not down]
        if span and patterns:
            patterns += [lds.pattern(target, writer, 0, size, True)] if writer else []
            flips = lds.swizzle(tuple(dict.fromkeys(patterns)), span)
            context.shared_layouts[buffer] = lds.OperandLayout(span, flips, transposed=writer is not None)
            if writer:
                context.note(users[0].span, f"{buffer.name} is stored transposed, as the matrix cores read it")
    return kernel


def _reads(stmt: Stmt, buffer: Buffer) -> list[tuple[Layout, bool]]:
    """How a wave holds the buffer as an operand, depth last, and whether the depth runs down its columns."""
    if not (isinstance(stmt, PlannedGemm) and isinstance(stmt.plan, AtomPlan) and stmt.plan.atom.lanes > 1):
        return []
    atom = stmt.plan.atom
    sides = ((stmt.a, atom.a, stmt.transpose_a), (stmt.b, atom.b, not stmt.transpose_b))
    return [(layout, down) for region, layout, down in sides if region.buffer is buffer]


def transposing(buffer: Buffer, context: Context) -> Layout | None:
    """How threads hold a matrix on its way to being stored transposed: in blocks that are vectors both ways."""
    size, threads = buffer.dtype.bytes, context.threads
    if len(buffer.shape) != 2 or buffer.extents[0] * size % SWIZZLE_SPANS[-1]:
        return None
    rows, columns = buffer.extents
    wide = math.gcd(SWIZZLE_UNIT // size, columns)
    high = min(1 << max(buffer.size // (threads * wide), 1).bit_length() - 1, SWIZZLE_UNIT // size)
    high = max(high, 4 // size)
    # First as many lanes side by side as read a cache line, unless each writes so little that they would conflict.
    beside = math.gcd(lds.LINE // (wide * size), columns // wide, threads)
    down = math.gcd(rows // high, threads // beside)
    further = min(threads // (beside * down), columns // (wide * beside))
    layout = Layout.single(2).repeat(1, wide).repeat(0, high).spread(1, beside, 1).spread(0, down, beside)
    layout = layout.spread(1, further, beside * down)
    layout = layout.repeat(1, -(-columns // layout.shape[1])).repeat(0, rows // layout.shape[0])
    return layout.cropped(buffer.extents)


def staging(copy: Copy, context: Context) -> Region:
    """A fragment through which a copy can fill a whole shared buffer, with vectors on both sides."""
    buffer, shape = copy.dest.buffer, copy.dest.shape
    tile = context.temporary(f"{buffer.name}_next", buffer.dtype, Space.FRAGMENT, shape or (1,), copy.span)
    if _is_transposed(buffer, context) and (layout := transposing(buffer, context)):
        context.layouts[tile] = layout
    elif isinstance(stored := context.shared_layout(buffer), lds.OperandLayout):
        size = buffer.dtype.bytes
        width = min(SWIZZLE_UNIT // size, 1 << max(tile.size // context.threads, 1).bit_length() - 1)
        lanes = stored.span // (width * size)
        context.layouts[tile] = coalesced(shape, len(shape) - 1, width, size, context.threads, lanes)
    return tile.whole


def _is_transposed(buffer: Buffer, context: Context) -> bool:
    layout = context.shared_layout(buffer)
    return isinstance(layout, lds.OperandLayout) and layout.transposed


def through_registers(copy: Copy, context: Context) -> Body | None:
    """The two steps of a load into a buffer that is stored transposed."""
    if copy.source.buffer.space is not Space.GLOBAL or not _is_transposed(copy.dest.buffer, context):
        return None
    tile = staging(copy, context)
    return dataclasses.replace(copy, dest=tile), dataclasses.replace(copy, source=tile)
