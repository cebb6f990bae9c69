"""Loads into LDS: a pipeline's go through registers, one iteration ahead, and others go directly where they can.

A pipeline of direct loads would need a second copy of each tile, which costs a resident block, and LLVM waits for all
direct loads before any read of LDS that it cannot tell apart from them.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Sequence

from tilebridge.backends.hip import operands
from tilebridge.backends.hip.instructions import DirectLoad, WaitForLoads
from tilebridge.backends.hip.lds import OperandLayout
from tilebridge.core import loops, occupancy
from tilebridge.core.copy_engines import CopyEngine, LaneEngine
from tilebridge.core.ir import (
    ZERO,
    Body,
    Buffer,
    Copy,
    Expr,
    For,
    If,
    Issue,
    Kernel,
    Let,
    Move,
    Run,
    Space,
    Stmt,
    Store,
    Var,
    const,
    walk,
)
from tilebridge.core.ir.scheduled import Background
from tilebridge.core.passes.context import Context
from tilebridge.core.passes.divergence import varies
from tilebridge.core.passes.streams import Stream, find_streams, is_load
from tilebridge.core.target import Target


class DirectLoads(LaneEngine):
    """Its copies are provisional: `place_direct_loads` keeps those whose lanes land one after another."""

    name = "direct-to-LDS loads"

    def __init__(self, target: Target) -> None:
        self.sizes = (4, 16) if "wide_lds" in target.features else (4,)

    def copy(self, dest: Run, source: Run, mask: Expr) -> Stmt:
        return Issue(DirectLoad(dest.count * dest.buffer.dtype.bytes), (dest, source, mask))

    def wait(self, pending: int, registers: Sequence[Buffer]) -> Body:
        return (Issue(WaitForLoads()),)


def copy_engines(target: Target) -> Sequence[CopyEngine]:
    return (DirectLoads(target),) if "direct_loads" in target.features else ()


def schedule_loads(kernel: Kernel, context: Context) -> Kernel:
    """Needs the operands' layouts. Ensures that no loop still asks for a pipeline."""
    streams = find_streams(kernel, context)
    fillings = collections.Counter((stream.buffer, stream.loop) for stream in streams)
    by_loop: dict[Stmt, list[Stream]] = collections.defaultdict(list)
    for stream in streams:
        if stream.loop and stream.copy in stream.loop.body and fillings[stream.buffer, stream.loop] == 1:
            by_loop[stream.loop].append(stream)
    target = context.target
    most = min(target.registers_per_thread, target.registers_per_unit // context.threads)
    spare = most - occupancy.registers_needed(kernel.body, context) if by_loop else 0

    def visit(body: Body) -> Body:
        code: list[Stmt] = []
        for stmt in body:
            if isinstance(stmt, For) and stmt.stages is not None:
                for part in _prefetching(stmt, _affordable(by_loop[stmt], spare, context), context):
                    code.append(walk.with_bodies(part, visit))
            elif type(stmt) is Copy:
                code += operands.through_registers(stmt, context) or _unswizzled(stmt, context) or [stmt]
            else:
                code.append(walk.with_bodies(stmt, visit))
        return tuple(code)

    return dataclasses.replace(kernel, body=visit(kernel.body))


def _affordable(streams: list[Stream], spare: int, context: Context) -> list[Copy]:
    copies = []
    for copy in (stream.copy for stream in streams if isinstance(stream.copy, Copy)):
        words = -(-copy.dest.buffer.size * copy.dest.buffer.dtype.bytes // (4 * context.threads))
        if words <= spare:
            copies.append(copy)
            spare -= words
        else:
            context.note(copy.span, f"not prefetched: it would take {words} registers more than a thread can spare")
    return copies


def _prefetching(loop: For, copies: list[Copy], context: Context) -> Body:
    """Each iteration stores the tiles that the one before it loaded, and starts on those of the next."""
    span, plain = loop.span, dataclasses.replace(loop, stages=None)
    if not copies:
        return (plain,)
    tiles = {copy: operands.staging(copy, context) for copy in copies}
    context.transient -= {tile.buffer for tile in tiles.values()}
    fetches = loops.sliced(
        loop.body, lambda s: [dataclasses.replace(s, dest=tiles[s])] if isinstance(s, Copy) and s in tiles else None
    )
    extent = Var.like("trips", loop.extent) if loop.extent.reads_memory else loop.extent

    def fetch(iteration: Expr) -> Body:
        ahead = Var.like(loop.var.name, loop.var)
        body = (Let(ahead, iteration, span=span), *walk.Substitution({loop.var: ahead}).body(fetches))
        return loops.guarded(iteration < extent, body, span)

    # All stores come first, so that one pair of barriers serves them all.
    stores = [dataclasses.replace(copy, source=tile) for copy, tile in tiles.items()]
    following = Let(Var.like("next", loop.var + 1), loop.var + 1, span=span)
    body = (*stores, following, *fetch(following.var), *(stmt for stmt in loop.body if stmt not in tiles))
    context.note(span, "pipelined: each thread loads one iteration ahead, into registers")
    count = (Let(extent, loop.extent, span=span),) if isinstance(extent, Var) and extent is not loop.extent else ()
    return (*count, *fetch(ZERO), dataclasses.replace(plain, extent=extent, body=body))


def _unswizzled(copy: Copy, context: Context) -> Body | None:
    """A load that fills a swizzled buffer in the order of its addresses, so that the swizzle falls on the source."""
    buffer, engine = copy.dest.buffer, context.lane_engine
    layout = context.shared_layout(buffer)
    fills = is_load(copy) and copy.dest.is_whole and len(buffer.shape) == len(copy.dest.shape) == 2
    if not (
        fills and engine and max(engine.sizes) == context.target.vector_bytes and isinstance(layout, OperandLayout)
    ):
        return None
    cells = Buffer.dense(buffer.name, buffer.dtype, Space.SHARED, [buffer.size], buffer.span, buffer)

    def assign(position: Sequence[Var]) -> Body:
        value = copy.source.buffer[copy.source.element(layout.element(buffer, position[0]))]
        return (Store(cells, tuple(position), value, span=copy.span),)

    return (Background((loops.parallel([buffer.size], assign, copy.span),), span=copy.span),)


def place_direct_loads(kernel: Kernel, context: Context) -> Kernel:
    """Needs the thread level. Gives each direct load its wave's address and its zero fill, or makes it a plain copy."""
    thread, lanes = kernel.thread, context.target.lanes
    wave, lane = loops.counter("wave", -(-kernel.threads // lanes)), Var.below("lane", min(lanes, kernel.threads))

    def place(stmt: Stmt) -> Body | None:
        if not (isinstance(stmt, Issue) and isinstance(stmt.instruction, DirectLoad)):
            return None
        dest, source, mask = stmt.operands
        assert isinstance(dest, Run) and isinstance(source, Run) and isinstance(mask, Expr)
        span, dtype = stmt.span, dest.buffer.dtype
        between = Run(context.registers("between", dtype, dest.count), ZERO, dest.count)
        start = walk.substitute(dest.offset, {thread: wave * lanes + lane}) - lane * dest.count
        if lane in start.free or start.reads_memory or varies(start, context.varying):
            context.note(span, "no direct-to-LDS load after all: a wave's lanes do not land one after another")
            return Move(between, source, mask, span=span), Move(dest, between, span=span)
        start = walk.substitute(start, {wave: context.wave % (wave.high + 1)}) if isinstance(wave, Var) else start
        load = dataclasses.replace(stmt, operands=(dataclasses.replace(dest, offset=start), source))
        at = loops.counter("r", dest.count)
        zeros = loops.unrolled([at], [Store(between.buffer, (at,), const(0, dtype), span=span)], span)
        return (If(mask, (load,), (*zeros, Move(dest, between, span=span)), span=span),)

    body = walk.transform(kernel.body, place)
    return kernel if body == kernel.body else dataclasses.replace(kernel, body=body)
