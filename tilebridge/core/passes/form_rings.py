"""Turns streams into rings, and schedules the rings' two ends.

With a bulk engine, the loads go to a role of their own: one extra thread walks the kernel's loops and runs as far ahead
as the rings allow. Otherwise every thread has both roles, and loads a fixed number of iterations ahead.
"""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Callable, Iterable

from tilebridge.core import loops, occupancy
from tilebridge.core.copy_engines import BulkPlan
from tilebridge.core.ir import (
    ZERO,
    Atomic,
    Barrier,
    Body,
    Buffer,
    Copy,
    Expr,
    For,
    Gemm,
    Kernel,
    Let,
    Load,
    Region,
    Space,
    Stmt,
    Store,
    ThreadGroup,
    Var,
    const,
    walk,
)
from tilebridge.core.ir.dtypes import uint64
from tilebridge.core.ir.scheduled import Background, BulkCopy, PlannedGemm, Ring, RingOp, Turn, extended
from tilebridge.core.matrix_units import is_background_gemm
from tilebridge.core.passes.context import Context
from tilebridge.core.passes.streams import Stream, find_streams

_FEWEST_STAGES = 2
"""A pipeline gets at least these, memory permitting: with one, nothing runs ahead."""
_MOST_STAGES = 8
"""Unless the user asks for more."""
_LATENCY_CLOCKS = 2048
_STAGING_BYTES = 32 << 10
_SLACK_BYTES = 1 << 10
"""For signals and reductions."""


def form_rings(kernel: Kernel, context: Context) -> Kernel:
    streams = find_streams(kernel, context, gathers=context.lane_engine is not None)
    if not any(stream.loop for stream in streams):
        return kernel
    plans = _bulk_plans(kernel, streams, context)
    if plans:
        streams = [stream for stream in streams if stream.copy in plans]
        context.extra_stages = _spare_stages(kernel, streams, context) if context.thrift.extra_stages else 0
        return _two_roles(kernel, streams, plans, context)
    stray = {s.buffer for s in streams if not (s.loop and s.copy in s.loop.body and _depth(s, context) > 1)}
    uses = collections.Counter((s.buffer, s.loop) for s in streams)
    stray |= {buffer for (buffer, _), count in uses.items() if count > 1}
    return _one_role(kernel, [stream for stream in streams if stream.buffer not in stray], context)


def _depth(stream: Stream, context: Context) -> int:
    if stream.loop is None:
        return 1
    asked = max(stream.loop.stages or 0, _FEWEST_STAGES)
    return max(asked + context.extra_stages - context.thrift.fewer_stages, 1)


def _spare_stages(kernel: Kernel, streams: list[Stream], context: Context) -> int:
    """How many more slots the rings can have in shared memory that no other block would use."""
    slots = {s.buffer: _depth(s, context) for s in streams if s.loop}
    stage = sum(occupancy.footprint(buffer, context) for buffer in slots)
    shared = {buffer.storage for buffer in walk.buffers(kernel.body) if buffer.space is Space.SHARED}
    used = sum(occupancy.footprint(buffer, context) * slots.get(buffer, 1) for buffer in shared)
    resident = occupancy.resident_blocks(used, occupancy.registers_needed(kernel.body, context), context)
    blocks = math.prod(extent.high for extent in kernel.grid)
    resident = min(resident, max(-(-blocks // context.target.usual_units), 1))
    has_own_staging = any(
        isinstance(stmt, Copy) and stmt.source.buffer in shared for stmt in walk.statements(kernel.body)
    )
    whole = occupancy.shared_share(resident, context) - used - _SLACK_BYTES
    # A slot stays held until the next GEMM is issued, so a third is worth more than a staged store.
    third = stage if max(slots.values()) == _FEWEST_STAGES else 0
    room = max(whole - (0 if has_own_staging else _STAGING_BYTES), min(whole, third))
    pipelines = [stream.loop for stream in streams if stream.loop]
    return max(min(room // stage, max(map(_useful_stages, pipelines)) - max(slots.values())), 0)


def _useful_stages(loop: For) -> int:
    """Enough to cover the latency of a load."""
    clocks = sum(stmt.plan.clocks for stmt in walk.statements(loop.body) if isinstance(stmt, PlannedGemm))
    return min(_FEWEST_STAGES + _LATENCY_CLOCKS // max(clocks, 1), _MOST_STAGES, loop.extent.high)


def _bulk_plans(kernel: Kernel, streams: list[Stream], context: Context) -> dict[Stmt, BulkPlan]:
    """The plans of the streams that a loading role would take, or none if there should be no such role."""
    engine, loop = context.bulk_engine, next(stream.loop for stream in streams if stream.loop)
    if engine is None or not engine.suits_roles:
        return {}
    if not context.options.warp_specialize:
        context.note(loop.span, "no producer role: warp specialisation is turned off")
        return {}
    if not context.thrift.producer:
        context.note(loop.span, "no producer role: its rings do not all fit in shared memory at once")
        return {}
    if context.threads % engine.group_threads or 2 * context.threads > context.target.max_threads:
        most = context.target.max_threads // 2
        context.note(
            loop.span, f"no producer role: it needs a multiple of {engine.group_threads} threads, up to {most}"
        )
        return {}
    plans = {stream: stream.plan(engine, context) for stream in streams}
    refused = set()
    for stream, plan in plans.items():
        if isinstance(plan, str):
            context.note(stream.copy.span, plan)
            refused.add(stream.buffer)
    pipelined = [stream for stream in streams if stream.loop]
    left = [stream for stream in pipelined if stream.buffer in refused]
    if len(left) == len(pipelined) or any(isinstance(user, Gemm) for stream in left for user in stream.users):
        return {}
    return {s.copy: plan for s, plan in plans.items() if not isinstance(plan, str) and s.buffer not in refused}


class _Slots(walk.Substitution):
    """Points the accesses to some buffers at one slot of their rings."""

    def __init__(self, rings: dict[Buffer, Buffer], slot: Var) -> None:
        super().__init__({})
        self.rings = rings
        self.slot = slot if slot.high else ZERO

    def visit(self, original: Expr, args: tuple[Expr, ...]) -> Expr:
        if isinstance(original, Load) and original.buffer in self.rings:
            return self.rings[original.buffer][(self.slot, *args)]
        return super().visit(original, args)

    def field(self, value: object) -> object:
        if isinstance(value, Region) and value.buffer in self.rings:
            return Region(self.rings[value.buffer], (self.slot, *map(self, value.origin)), (1, *value.extents))
        return super().field(value)

    def statement(self, original: Stmt) -> Body:
        stmt = self.operands(original)
        if isinstance(stmt, Store | Atomic) and stmt.buffer in self.rings:
            return (dataclasses.replace(stmt, buffer=self.rings[stmt.buffer], indices=(self.slot, *stmt.indices)),)
        return (stmt,)


class _Rings:
    """The rings of a kernel. Streams with equal keys share their turns."""

    def __init__(self, streams: list[Stream], key: Callable[[Stream], object], bulk: bool, context: Context) -> None:
        self.context = context
        self.slotted: dict[Buffer, Buffer] = {}
        self.groups: dict[object, list[Stream]] = collections.defaultdict(list)
        self.ring_of: dict[Buffer, Ring] = {}
        depths: dict[Buffer, int] = collections.defaultdict(int)
        for stream in streams:
            self.groups[key(stream)].append(stream)
            depths[stream.buffer] = max(depths[stream.buffer], _depth(stream, context))
        for group in self.groups.values():
            buffers = [stream.buffer for stream in group]
            if buffers[0] not in self.ring_of:
                ring = self._ring(buffers, depths[buffers[0]], bulk)
                self.ring_of.update(dict.fromkeys(buffers, ring))

    def _ring(self, buffers: list[Buffer], depth: int, bulk: bool) -> Ring:
        context = self.context
        for buffer in buffers:
            layout = context.shared_layout(buffer)
            step = layout.alignment // buffer.dtype.bytes
            pitch = const(math.ceil(buffer.size / step) * step)
            slotted = dataclasses.replace(buffer, shape=(const(depth), *buffer.shape), strides=(pitch, *buffer.strides))
            self.slotted[buffer], context.shared_layouts[slotted] = slotted, layout
            context.own_buffers.add(slotted)
        name = "_".join(buffer.name for buffer in buffers)
        signals = Buffer.dense(f"{name}_signals", uint64, Space.SHARED, [2 * depth]) if bulk else None
        context.deepest_ring = max(context.deepest_ring, depth)
        slot_bytes = sum(buffer.size * buffer.dtype.bytes for buffer in buffers)
        return Ring(name, tuple(self.slotted[buffer] for buffer in buffers), depth, slot_bytes, signals)

    def turn(self, turn: Turn, group: list[Stream]) -> tuple[RingOp, _Slots]:
        """An operation on the group's ring, and what points the group's buffers at the slot that it gives."""
        buffers = [stream.buffer for stream in group]
        ring = self.ring_of[buffers[0]]
        slot = Var.below("slot", ring.depth)
        op = RingOp(turn, ring, slot if turn in (Turn.ACQUIRE, Turn.WAIT) else None, span=group[0].copy.span)
        return op, _Slots({buffer: self.slotted[buffer] for buffer in buffers}, slot)


def _two_roles(kernel: Kernel, streams: list[Stream], plans: dict[Stmt, BulkPlan], context: Context) -> Kernel:
    fillings = collections.Counter(stream.buffer for stream in streams)

    def key(stream: Stream) -> object:
        return (stream.users[0], stream.users[-1]) if fillings[stream.buffer] == 1 else stream.copy

    rings = _Rings(streams, key, True, context)
    loads: dict[Stmt, list[Stmt]] = {stream.copy: [] for stream in streams}
    waits, releases, slots = (collections.defaultdict(list) for _ in range(3))
    for group in rings.groups.values():
        acquire, fill = rings.turn(Turn.ACQUIRE, group)
        copies = [extended(fill.operands(s.copy), BulkCopy, plan=plans[s.copy], ring=acquire.ring) for s in group]
        last = max((stream.copy for stream in group), key=list(walk.statements(kernel.body)).index)
        loads[last] = [acquire, *copies, rings.turn(Turn.COMMIT, group)[0]]
        wait, use = rings.turn(Turn.WAIT, group)
        waits[group[0].users[0]].append(wait)
        releases[group[0].users[-1]].append(rings.turn(Turn.RELEASE, group)[0])
        for user in {user for stream in group for user in stream.users}:
            slots[user].append(use)
        for stream in group:
            context.note(
                stream.copy.span, f"{plans[stream.copy].summary}, by the producer, into {acquire.ring.depth} slots"
            )

    def consume(body: Body) -> Iterable[Stmt]:
        for original in (stmt for stmt in body if stmt not in loads):
            changed: Body = (walk.with_bodies(original, consume),)
            for use in slots[original]:
                changed = walk.transform(changed, use.statement)
            yield from (*waits[original], *changed, *releases[original])

    threads = context.threads
    taken = {stmt.name for stmt in walk.statements(kernel.body) if isinstance(stmt, Barrier)}
    context.workers_barrier = Barrier(max(set(range(1, context.target.named_barriers)) - taken), threads)
    context.note(kernel.span, f"roles: one producer thread loads for {threads} consumer threads")
    producer = ThreadGroup(threads, 1, loops.sliced(kernel.body, loads.get))
    return dataclasses.replace(kernel, body=(ThreadGroup(0, threads, tuple(consume(kernel.body))), producer))


def _one_role(kernel: Kernel, streams: list[Stream], context: Context) -> Kernel:
    # A buffer that several loops fill gets slots of its own in each: their lifetimes do not meet, so they share memory.
    by_loop: dict[Stmt, list[Stream]] = collections.defaultdict(list)
    for stream in streams:
        assert stream.loop is not None
        by_loop[stream.loop].append(stream)

    def visit(body: Body) -> Iterable[Stmt]:
        for stmt in body:
            inner = walk.with_bodies(stmt, visit)
            yield from (
                _prefetching(inner, by_loop[stmt], context) if isinstance(inner, For) and stmt in by_loop else [inner]
            )

    return dataclasses.replace(kernel, body=tuple(visit(kernel.body)))


def _prefetching(loop: For, group: list[Stream], context: Context) -> Body:
    rings = _Rings(group, lambda _: None, False, context)
    acquire, fill = rings.turn(Turn.ACQUIRE, group)
    wait, use = rings.turn(Turn.WAIT, group)
    ring, span, copies = acquire.ring, loop.span, {stream.copy for stream in group}
    before: Body = ()
    extent = loop.extent
    if extent.reads_memory:
        extent = Var.like("trips", loop.extent)
        before = (Let(extent, loop.extent, span=span),)

    def load(iteration: Expr, is_vacant: bool) -> Body:
        def started(stmt: Stmt) -> list[Stmt] | None:
            background = Background(walk.transform([stmt], fill.statement), ring, is_vacant=is_vacant, span=stmt.span)
            return [background] if stmt in copies else None

        # Under its guard the iteration is one of the loop's own, so the loop's variable may stand for it.
        ahead = Var.like(loop.var.name, loop.var)
        loads = walk.Substitution({loop.var: ahead}).body(loops.sliced(loop.body, started))
        body = (Let(ahead, iteration, span=span), acquire, *loads)
        return (*loops.guarded(iteration < extent, body, span), rings.turn(Turn.COMMIT, group)[0])

    early = Var.below("early", ring.depth - 1)
    work = walk.transform([stmt for stmt in loop.body if stmt not in copies], use.statement)
    # Threads that do the copying themselves first give the matrix units something to do.
    engine = context.bulk_engine
    by_threads = engine is None or any(isinstance(stream.plan(engine, context), str) for stream in group)
    first = next((n + 1 for n, stmt in enumerate(work) if is_background_gemm(stmt) and by_threads), 0)
    # One barrier hands over the slot that has arrived, and frees the one that the last iteration used.
    ahead = load(loop.var + (ring.depth - 1), is_vacant=True)
    steady = (wait, Barrier(span=span), *work[:first], *ahead, *work[first:], rings.turn(Turn.RELEASE, group)[0])
    context.note(span, f"pipelined: each thread loads {ring.depth - 1} iterations ahead")
    prologue = For(early, const(ring.depth - 1), load(early, is_vacant=False), span=span)
    return (*before, prologue, dataclasses.replace(loop, extent=extent, body=steady))
