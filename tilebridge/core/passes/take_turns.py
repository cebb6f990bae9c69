"""Makes the groups of a block issue a loop's GEMMs in turn, so that one group's arithmetic runs under another's GEMMs.

Left alone the groups keep step: they queue for the matrix units together, and then for the arithmetic units. Each group
waits at a named barrier of its own before it issues, and arrives at the next group's afterwards. That cannot hang. The
loop has no other barrier and takes one slot of each ring, and a group that has passed the turn on finishes its
iteration, and releases every slot, without needing the turn again.
"""

from __future__ import annotations

import dataclasses

from tilebridge.core import loops
from tilebridge.core.ir import Barrier, Body, For, Kernel, Stmt, walk
from tilebridge.core.ir.scheduled import Await, BlockLoop, PlannedGemm, Spread
from tilebridge.core.passes.context import Context
from tilebridge.core.passes.divergence import exits
from tilebridge.core.passes.streams import takes_one_slot_each


def take_turns(kernel: Kernel, context: Context) -> Kernel:
    if context.workers_barrier is None or context.bulk_engine is None:
        return kernel
    size = context.bulk_engine.group_threads
    count, group = context.threads // size, context.wave // (size // context.target.lanes)
    taken = {stmt.name for stmt in walk.statements(kernel.body) if isinstance(stmt, Barrier)}
    names = sorted(set(range(1, context.target.named_barriers)) - taken - {context.workers_barrier.name})[:count]
    if not 1 < count == len(names):
        return kernel

    def change(loop: Stmt) -> Body | None:
        issuing = _issuing(loop.body) if isinstance(loop, For) and not isinstance(loop, BlockLoop) else None
        if issuing is None or not isinstance(loop, For):
            return None

        def barrier(own: int, waits: bool) -> Body:
            name = names[own if waits else (own + 1) % count]
            return loops.guarded(group.equals(own), [Barrier(name, 2 * size, waits, span=loop.span)], loop.span)

        take, give = ([stmt for own in range(count) for stmt in barrier(own, waits)] for waits in (True, False))
        body = (*loop.body[: issuing.start], *take, *loop.body[issuing], *give, *loop.body[issuing.stop :])
        context.note(loop.span, f"{count} groups take turns on the matrix units")
        return (*barrier(count - 1, False), dataclasses.replace(loop, body=body), *barrier(0, True))

    return dataclasses.replace(kernel, body=walk.transform(kernel.body, change))


def _issuing(body: Body) -> slice | None:
    """The statements that issue the GEMMs, if they wait for none, and arithmetic that waits for all of them follows."""
    everything = list(walk.statements(body))
    gemms = [stmt for stmt in everything if isinstance(stmt, PlannedGemm)]
    if len(gemms) < 2 or not all(gemm in body and gemm.plan.queue for gemm in gemms):
        return None
    if exits(body) or not takes_one_slot_each(body) or any(isinstance(stmt, Barrier) for stmt in everything):
        return None
    issuing = slice(body.index(gemms[0]), body.index(gemms[-1]) + 1)
    after = body[issuing.stop :]
    finishes = any(isinstance(s, Await) and s.queue is gemms[-1].plan.queue and not s.pending for s in after)
    waits = any(isinstance(stmt, Await) for stmt in walk.statements(body[issuing]))
    return issuing if finishes and not waits and any(isinstance(stmt, Spread) for stmt in after) else None
