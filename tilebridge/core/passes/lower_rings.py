"""Maps ring operations to counters and to the backend's signals or copy groups, and sets up the roles.

Each end of a ring counts its own turns, modulo twice the depth: the low part is the slot, and the high part the parity
of the signal's phase. The counters carry on across loops, and across the tiles of a persistent block.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from tilebridge.core import loops, occupancy
from tilebridge.core.clusters import PairEngine
from tilebridge.core.copy_engines import BulkEngine
from tilebridge.core.ir import (
    INDEX,
    ZERO,
    Barrier,
    Body,
    Buffer,
    Expr,
    Kernel,
    Let,
    Run,
    Stmt,
    Store,
    ThreadGroup,
    Var,
    WaveBarrier,
    cast,
    const,
    select,
    walk,
)
from tilebridge.core.ir.dtypes import int32
from tilebridge.core.ir.scheduled import BulkCopy, Ring, RingOp, Turn
from tilebridge.core.passes.context import Context
from tilebridge.core.passes.lower_tiles import located


def lower_rings(kernel: Kernel, context: Context) -> Kernel:
    lowering = _Rings(context, set(_released_elsewhere(kernel.body)))
    body = walk.transform(kernel.body, lowering.statement)
    body = (*(Store(counter, (ZERO,), const(0, int32)) for counter in lowering.counters.values()), *body)
    if context.workers_barrier is None or context.bulk_engine is None:
        return dataclasses.replace(kernel, body=body)
    return _with_roles(kernel, body, context.bulk_engine, context)


def _wrapped(value: Expr, modulus: int) -> Expr:
    """`value % modulus`, for a value below twice the modulus."""
    return value % modulus if modulus & modulus - 1 == 0 else select(value < modulus, value, value - modulus)


def _released_elsewhere(body: Body) -> Iterator[Ring]:
    """The rings whose releases do not each follow their own wait, in the same body, with no other turn between."""
    held: set[Ring] = set()
    for stmt in body:
        for inner in walk.bodies(stmt):
            yield from _released_elsewhere(inner)
            yield from held & {each.ring for each in walk.statements(inner) if isinstance(each, RingOp)}
        if isinstance(stmt, RingOp) and stmt.turn in (Turn.WAIT, Turn.RELEASE):
            if (stmt.ring in held) == (stmt.turn is Turn.WAIT):
                yield stmt.ring
            held ^= {stmt.ring}
    yield from held


class _Rings:
    def __init__(self, context: Context, counted: set[Ring]) -> None:
        self.context = context
        self.counted = counted
        """The rings whose releases need a counter. The others release the slot in `awaited`."""
        self.awaited: dict[Ring, Expr] = {}
        self.counters: dict[tuple[object, Turn], Buffer] = {}

    def statement(self, stmt: Stmt) -> Body | None:
        if isinstance(stmt, RingOp):
            return located(self._with_signals(stmt) if stmt.ring.signals else self._with_groups(stmt), stmt)
        if isinstance(stmt, BulkCopy) and stmt.ring and stmt.ring.signals:
            full = Run(self.context.flat(stmt.ring.signals), stmt.dest.origin[0])
            return located(stmt.plan.issue(stmt, full, self.context), stmt)
        return None

    def _next(self, op: RingOp) -> tuple[list[Stmt], Expr, Expr]:
        """Takes a turn. Gives the statements, the slot and the parity."""
        ring = op.ring
        if (ring, op.turn) not in self.counters:
            self.counters[ring, op.turn] = self.context.registers(f"{ring.name}_{op.turn.value}", int32)
        counter, turn = self.counters[ring, op.turn], Var.below("turn", 2 * ring.depth)
        slot = op.slot if op.slot is not None else Var.below("slot", ring.depth)
        code: list[Stmt] = [
            Let(turn, cast(counter[0], INDEX)),
            Store(counter, (ZERO,), cast(_wrapped(turn + 1, 2 * ring.depth), int32)),
            Let(slot, _wrapped(turn, ring.depth)),
        ]
        return code, slot, cast(turn >= ring.depth, INDEX)

    def _with_groups(self, op: RingOp) -> list[Stmt]:
        engine = self.context.lane_engine
        if op.turn is Turn.COMMIT:
            return [*engine.commit()] if engine else []
        if op.turn is Turn.RELEASE:
            return []
        return [*self._next(op)[0], *(engine.wait(op.ring.depth - 2, ()) if engine and op.turn is Turn.WAIT else ())]

    def _with_signals(self, op: RingOp) -> list[Stmt]:
        context, ring = self.context, op.ring
        assert context.bulk_engine is not None and ring.signals is not None
        if op.turn is Turn.COMMIT:
            return []  # The bytes that arrive complete the phase.
        signals, memory = context.bulk_engine.signals, context.flat(ring.signals)
        is_known = op.turn is Turn.RELEASE and ring not in self.counted
        code, slot, parity = ([], self.awaited[ring], ZERO) if is_known else self._next(op)
        full, empty = Run(memory, slot), Run(memory, slot + ring.depth)
        if op.turn is Turn.ACQUIRE:
            return [*code, *signals.wait(empty, 1 - parity), *signals.arrive(full, ring.slot_bytes)]
        if op.turn is Turn.WAIT:
            self.awaited[ring] = slot
            return [*code, *signals.wait(full, parity)]
        engine, lane = context.bulk_engine, context.thread % context.target.lanes
        if ring.blocks > 1 and isinstance(engine, PairEngine):
            return [*code, WaveBarrier(), *loops.guarded(lane < ring.blocks, engine.arrive_in(empty, lane))]
        return [*code, WaveBarrier(), *loops.guarded(lane.equals(0), signals.arrive(empty))]


def _with_roles(kernel: Kernel, body: Body, engine: BulkEngine, context: Context) -> Kernel:
    """Adds the producer's threads to the block, gives their registers to the workers, and initialises the signals."""
    *start, workers, producer = body
    assert isinstance(workers, ThreadGroup)
    needed = occupancy.registers_needed(kernel.body, context)
    context.resident_blocks = resident = occupancy.resident_blocks(context.shared_bytes, needed, context)
    registers = occupancy.share_registers(resident, needed, context)
    take, give = engine.share_registers(registers.worker, True), engine.share_registers(registers.producer, False)
    if take is None or give is None or registers.worker <= registers.launched:
        take = give = ()
    threads = context.threads + (engine.group_threads if give else context.target.lanes)
    thread = Var.below("thread", threads)
    everything = list(walk.statements(kernel.body))
    setup: list[Stmt] = []
    for ring in dict.fromkeys(stmt.ring for stmt in everything if isinstance(stmt, RingOp)):
        assert ring.signals is not None
        memory, slot = context.flat(ring.signals), loops.counter("slot", ring.depth)
        full = engine.signals.initialise(Run(memory, slot), 1)
        waves = ring.blocks * context.threads // context.target.lanes
        empty = engine.signals.initialise(Run(memory, slot + ring.depth), waves)
        setup += loops.unrolled([slot], [*full, *empty])
    prepare = dict.fromkeys(s for stmt in everything if isinstance(stmt, BulkCopy) for s in stmt.plan.prepare)
    # A block of a pair may not signal its partner before that is ready, nor leave while it may still be signalled.
    meet = engine.meet if context.cluster > 1 and isinstance(engine, PairEngine) else ()
    roles = (
        *start,
        ThreadGroup(context.threads, 1, (*prepare, *setup, *engine.fence)),
        *(meet or [Barrier()]),
        ThreadGroup(0, context.threads, (*take, Let(context.thread, thread), *workers.body)),
        ThreadGroup(context.threads, threads - context.threads, (*give, producer)),
        *meet,
    )
    settled = walk.Substitution({context.resident: const(resident)})
    body = located(settled.body(roles), Barrier(span=kernel.span))
    return dataclasses.replace(kernel, grid=settled.field(kernel.grid), threads=threads, thread=thread, body=body)
