"""Accesses to memory, and the faults that two of them make together."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from tilebridge.core.ir import Buffer, Scope
from tilebridge.core.ir.ops import Array
from tilebridge.plugins.simulation import DataRace, MissingFence, SimulationError, UseBeforeWait

if TYPE_CHECKING:
    from tilebridge.backends.sim.batch import Batch


class Kind(NamedTuple):
    """`scope` is an atomic's. A `background` access is asynchronous; see `Queue` for `bypasses`."""

    writes: bool
    reads: bool
    scope: Scope | None = None
    background: bool = False
    bypasses: bool = False

    def __str__(self) -> str:
        verb = "update" if self.writes and self.reads else "write" if self.writes else "read"
        return f"{'asynchronous ' * self.background}{'atomic ' * bool(self.scope)}{verb}"


READ = Kind(writes=False, reads=True)
WRITE = Kind(writes=True, reads=False)


@dataclass(slots=True)
class Access:
    """Pieces of `size` bytes at `offsets` in a memory. `threads` make them, in the name of `agents`."""

    kind: Kind
    buffer: Buffer | None
    threads: Array
    agents: Array
    offsets: Array
    size: int
    block: int | None = None
    """Whose shared memory it is, if not each thread's own."""
    pending: bool = False
    """Whether it lasts until a wait completes it."""


def conflict(batch: Batch, access: Access, piece: int, agent: int, time: int, pending: bool) -> SimulationError:
    """For a piece that is not ordered after what `agent` did at `time`, which may be `pending` still."""
    span, kind = batch.launch.events[time]
    subject, other = batch.subject(access, piece), [(f"The {kind} by {batch.launch.describe_agent(agent)}:", span)]
    if pending or batch.launch.is_signal(agent):
        hint = "Wait for that operation first. Other threads than the waiting one also need a barrier after the wait."
        return UseBeforeWait(f"{subject} does not wait for an earlier {kind}", batch.span, hint, other)
    if kind.scope and access.kind.scope:
        hint = "Atomics from different blocks need device scope."
    elif batch.launch.block_of(agent) == batch.launch.block_of(access.agents[piece]):
        hint = "Put a barrier between the two, or make both atomic."
    else:
        hint = "Blocks run in no order. Make both atomic, or order them by a release and an acquire at device scope."
    return DataRace(f"{subject} races with another thread's {kind}", batch.span, hint, other)


def unfenced(batch: Batch, access: Access, piece: int, agent: int, time: int) -> SimulationError:
    span, kind = batch.launch.events[time]
    return MissingFence(
        f"{batch.subject(access, piece)} may miss an earlier {kind}: no proxy fence lies between them",
        batch.span,
        "Copy engines and matrix units bypass ordinary accesses. Fence after the write, before the barrier.",
        [(f"The {kind} by {batch.launch.describe_agent(agent)}:", span)],
    )
