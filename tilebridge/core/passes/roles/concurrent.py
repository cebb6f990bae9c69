"""Takes roles through the passes side by side, each as a kernel with its own threads, and joins them into one block.

Their contexts share all that concerns shared memory. Between the passes the kernel is one `ThreadGroup` for each role.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence

from tilebridge.core import ir, occupancy
from tilebridge.core.ir import Kernel, Space, walk
from tilebridge.core.ir.scheduled import BulkCopy
from tilebridge.core.ir.signals import Arrive, Phases, Wait
from tilebridge.core.passes.context import Context
from tilebridge.core.passes.interface import Pass, Phase
from tilebridge.core.passes.lower_tiles import located
from tilebridge.core.passes.order_blocks import order_blocks
from tilebridge.core.passes.roles import registers
from tilebridge.core.passes.roles.fences import place_fences
from tilebridge.core.passes.roles.handovers import Handover, Handovers
from tilebridge.core.passes.roles.merge import splits_by_id
from tilebridge.core.passes.roles.split import Obstacle, split
from tilebridge.core.passes.roles.turns import holds
from tilebridge.core.passes.specialise import specialise

_FOR_WHOLE_BLOCKS = frozenset(("merge_roles", "specialise", "size_block", "order_blocks")) | {
    "fold_atomics",
    "reserve_ranges",
    "gather_atomics",
}
"""The passes that no role goes through."""

_Step = Callable[[Kernel, Context], Kernel]


def passes_for(order: Sequence[Pass], kernel: Kernel, context: Context) -> Sequence[Pass]:
    """The passes that keep the kernel's roles apart, if it has any and they can be; else those given."""
    branches = [stmt for stmt in walk.statements(kernel.body) if splits_by_id(stmt, kernel.thread)]
    if not holds(branches, Wait, *ir.TILE_STATEMENTS):
        return order
    try:
        # A trial, with a context of its own, since the decision comes before the first pass.
        trial = Context(
            context.machine, context.options, context.guards, context.program, kernel.thread, kernel.threads
        )
        _Block(trial).split_roles(kernel, trial)
    except Obstacle as obstacle:
        context.note(obstacle.span or kernel.span, f"the roles take turns on all threads: {obstacle}")
        return order
    return list(_Block(context).passes(order))


@dataclasses.dataclass
class _Role:
    first: int
    kernel: Kernel
    context: Context
    handovers: Handovers
    barrier: ir.Barrier
    registers: int = 0


class _Block:
    def __init__(self, context: Context) -> None:
        if context.bulk_engine is None or not context.bulk_engine.suits_roles:
            raise Obstacle(f"{context.target.name} does not run roles side by side", None)
        self.engine = context.bulk_engine
        self.roles: list[_Role] = []
        self.phases: list[Phases] = []
        self._wave = context.wave
        self._prepare: dict[ir.Stmt, None] = {}

    def passes(self, order: Sequence[Pass]) -> Iterator[Pass]:
        yield Pass("split_roles", Phase.TILE, self.split_roles)
        before = {"choose_copies": Handovers.choose_lagging_copies, "place_barriers": Handovers.unmark}
        for each in (each for each in order if each.phase < Phase.THREAD and each.name not in _FOR_WHOLE_BLOCKS):
            if step := before.get(each.name):
                yield Pass(step.__name__, each.phase, functools.partial(self._handing_over, step))
            if each.name == "lower_tiles":
                yield Pass("lower_handovers", each.phase, self._lower_handovers)
            run = self._allocate if each.name == "allocate_shared" else self._each
            yield dataclasses.replace(each, run=functools.partial(run, each.run))
        yield Pass("join_roles", Phase.SCHEDULE, self._join)
        yield from (each for each in order if each.phase is Phase.THREAD)

    def split_roles(self, kernel: Kernel, context: Context) -> Kernel:
        kernel = order_blocks(specialise(kernel, context), context)
        roles = split(kernel, self.engine.group_threads, context)
        everything = list(walk.statements(kernel.body))
        self.phases = list(dict.fromkeys(stmt.phases for stmt in everything if isinstance(stmt, Arrive | Wait)))
        shared = [each for each in walk.buffers(kernel.body) if each.space is Space.SHARED]
        if sum(occupancy.footprint(each, context) for each in shared) > context.target.shared_bytes:
            raise Obstacle("their buffers do not all fit in shared memory at once", None)
        taken = {stmt.name for stmt in everything if isinstance(stmt, ir.Barrier)}
        names = sorted(set(range(1, context.target.named_barriers)) - taken)
        if len(names) < len(roles):
            raise Obstacle("too few named barriers are left for them", None)
        options = dataclasses.replace(context.options, warp_specialize=False)
        for role, name in zip(roles, names, strict=False):
            first, count = role.threads.start, len(role.threads)
            thread, wave = ir.Var.below("thread", count), ir.Var.below("wave", count // context.target.lanes)
            own = dataclasses.replace(context, thread=thread, threads=count, wave=wave, varying=set(), options=options)
            body = walk.Substitution({kernel.thread: thread + first}).body(role.body)
            others = tuple(stmt for other in roles if other is not role for stmt in other.body)
            handovers = Handovers(others, kernel.threads, own)
            part = handovers.mark(dataclasses.replace(kernel, threads=count, thread=thread, body=body), own)
            self.roles.append(_Role(first, part, own, handovers, ir.Barrier(name, count)))
        return self._shown(kernel)

    def _shown(self, kernel: Kernel) -> Kernel:
        """Each role binds its own thread and wave."""
        groups = []
        for role in self.roles:
            own, lanes = role.context, role.context.target.lanes
            ids = (ir.Let(own.thread, kernel.thread - role.first), ir.Let(own.wave, self._wave - role.first // lanes))
            groups.append(ir.ThreadGroup(role.first, own.threads, (*ids, *role.kernel.body), span=kernel.span))
        return dataclasses.replace(kernel, body=tuple(groups))

    def _each(self, step: _Step, kernel: Kernel, context: Context) -> Kernel:
        for role in self.roles:
            role.kernel = step(role.kernel, role.context)
        return self._shown(kernel)

    def _handing_over(self, step: Callable[..., Kernel], kernel: Kernel, context: Context) -> Kernel:
        for role in self.roles:
            role.kernel = step(role.handovers, role.kernel, role.context)
        return self._shown(kernel)

    def _allocate(self, allocate: _Step, kernel: Kernel, context: Context) -> Kernel:
        """No role knows where another is, so all buffers are alive throughout, as in an endless loop."""
        for fact in ("has_staged_stores", "has_staged_loads", "deepest_ring", "largest_exchange", "least_registers"):
            setattr(context, fact, max(getattr(role.context, fact) for role in self.roles))
        for role in self.roles:
            role.registers = registers.needed(role.kernel, role.context)
        signals = Handover(tuple(phases.memory for phases in self.phases))
        transient, context.transient = context.transient, set()
        allocate(dataclasses.replace(kernel, body=(ir.While(ir.TRUE, (signals, *kernel.body)),)), context)
        context.transient = transient
        return kernel

    def _lower_handovers(self, kernel: Kernel, context: Context) -> Kernel:
        lagging = [role.handovers.lagging for role in self.roles]
        bodies = place_fences([role.kernel.body for role in self.roles], lagging, self.engine.fence)
        self._prepare = dict.fromkeys(
            first for stmt in walk.statements(kernel.body) if isinstance(stmt, BulkCopy) for first in stmt.plan.prepare
        )
        for role, body in zip(self.roles, bodies, strict=True):
            role.kernel = role.handovers.lower(dataclasses.replace(role.kernel, body=body), role.context, role.barrier)
        return self._shown(kernel)

    def _join(self, kernel: Kernel, context: Context) -> Kernel:
        needs, threads = [role.registers for role in self.roles], [role.context.threads for role in self.roles]
        launched, shares, sharing = 0, [0] * len(threads), ""
        if all(count % self.engine.group_threads == 0 for count in threads):
            context.resident_blocks, launched, shares = registers.share(needs, threads, context)
            sharing = f", with {', '.join(map(str, shares))} registers"
        groups = []
        for role, group, share in zip(self.roles, kernel.body, shares, strict=True):
            assert isinstance(group, ir.ThreadGroup)
            change = self.engine.share_registers(share, share > launched) if share != launched else None
            groups.append(dataclasses.replace(group, body=(*(change or ()), *group.body, ir.Return())))
            context.varying |= role.context.varying
        context.note(kernel.span, f"roles run side by side: {', '.join(map(str, threads))} threads{sharing}")
        setup = [*self._prepare]
        for phases in self.phases:
            for at, count in enumerate(phases.counts):
                setup += self.engine.signals.initialise(ir.Run(context.flat(phases.memory), ir.const(at)), count)
        body = (ir.ThreadGroup(0, 1, (*setup, *self.engine.fence)), ir.Barrier(), *groups)
        return dataclasses.replace(kernel, body=located(body, ir.Barrier(span=kernel.span)))
