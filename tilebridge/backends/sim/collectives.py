"""Statements at which threads wait for each other. Each is one or two gates, which the scheduler asks who may pass."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from tilebridge.backends.sim.batch import Batch
from tilebridge.backends.sim.expressions import Plan
from tilebridge.backends.sim.frames import Frame, run_starts
from tilebridge.backends.sim.instructions import Call
from tilebridge.backends.sim.ordering import Knowledge
from tilebridge.core.errors import InternalError, Span
from tilebridge.core.ir import Barrier, Expr, Issue, Shuffle, ShuffleMode, Stmt, WaveBarrier, cast, const
from tilebridge.core.ir.dtypes import uint64
from tilebridge.core.ir.ops import Array
from tilebridge.plugins.simulation import (
    AbsentLane,
    Deadlock,
    DivergentBarrier,
    IllegalInstruction,
    Model,
    SimulationError,
)

if TYPE_CHECKING:
    from tilebridge.backends.sim.statements import Context

_SAME_PATH = "Move it out of any branch or loop that these threads do not all take alike."


class Gate:
    team = 1
    """The scheduler must not part the threads of an aligned group of this size, nor those of a wave."""

    def arrive(self, batch: Batch, frame: Frame) -> None:
        """Called once for each thread that reaches the gate."""

    def ready(self, batch: Batch, frame: Frame) -> Array:
        """Which lanes may pass. `frame` has all that wait here."""
        return batch.released[frame.threads]

    def run(self, batch: Batch, frame: Frame) -> None:
        """Called for the lanes that pass."""

    def stuck(self, batch: Batch, frame: Frame) -> SimulationError:
        return Deadlock(f"deadlock: nothing ends the wait of {batch.describe(frame.threads)}", batch.span)


def gates(stmt: Stmt, context: Context, grouped: bool) -> list[Gate]:
    """`grouped` says that the statement is inside a `ThreadGroup`."""
    if isinstance(stmt, Issue):
        model = context.model(stmt)
        return [*[_ClusterGate()] * model.meets, _InstructionGate(stmt, model)]
    if isinstance(stmt, Shuffle):
        return [_BallotGate(stmt) if stmt.mode is ShuffleMode.BALLOT else _ShuffleGate(stmt)]
    if isinstance(stmt, WaveBarrier):
        return [_WaveBarrierGate(stmt.mask)]
    if isinstance(stmt, Barrier):
        return [_WaveGate("barrier"), _BarrierGate(stmt, grouped)]
    raise InternalError(f"{type(stmt).__name__} is no statement of the thread level", stmt.span)


class _WaveGate(Gate):
    """Lets a lane pass when all the lanes that its mask names, and that have not returned, are here."""

    fault: type[SimulationError] = DivergentBarrier

    def __init__(self, name: str, mask: Expr | None = None) -> None:
        self._name = name
        self._masked = mask is not None
        self._mask = Plan(const(-1, uint64) if mask is None else cast(mask, uint64))

    def masks(self, batch: Batch, frame: Frame) -> Array:
        masks = frame.each(self._mask(batch, frame)[0])
        if self._masked and (left_out := frame.where(masks & batch.lane_bit[frame.threads] == 0)) is not None:
            message = f"the mask of this {self._name} leaves out {batch.describe(left_out.threads)}, which execute it"
            raise AbsentLane(message, batch.span, "The mask must name exactly the lanes that take part.")
        return masks

    def present(self, batch: Batch, frame: Frame) -> Array:
        return frame.threads

    def missing(self, batch: Batch, frame: Frame) -> Array:
        """For each lane, the mask of those that it waits for."""
        absent = ~batch.returned
        absent[self.present(batch, frame)] = False
        by_wave = np.bitwise_or.reduceat(batch.lane_bit * absent, batch.wave_starts)
        missing: Array = by_wave[batch.wave[frame.threads]] & self.masks(batch, frame)
        return missing

    def ready(self, batch: Batch, frame: Frame) -> Array:
        return np.equal(self.missing(batch, frame), 0)

    def stuck(self, batch: Batch, frame: Frame) -> SimulationError:
        wave = batch.wave == batch.wave[frame.threads[0]]
        absent = np.flatnonzero(wave & (batch.lane_bit & self.missing(batch, frame)[0] != 0))
        here = frame.threads[wave[frame.threads]]
        message = f"this {self._name} is reached by {batch.describe(here)}, and not by {batch.describe(absent)}"
        return self.fault(message, batch.span, _SAME_PATH)


class _WaveBarrierGate(_WaveGate):
    """The lanes may meet from different wave barriers."""

    def __init__(self, mask: Expr | None) -> None:
        super().__init__("wave barrier", mask)

    def present(self, batch: Batch, frame: Frame) -> Array:
        return batch.wave_masks.nonzero()[0]

    def arrive(self, batch: Batch, frame: Frame) -> None:
        batch.wave_masks[frame.threads] = self.masks(batch, frame)
        batch.released[frame.threads] = False

    def ready(self, batch: Batch, frame: Frame) -> Array:
        complete = frame.threads[super().ready(batch, frame) & ~batch.released[frame.threads]]
        while len(complete):
            mask = batch.wave_masks[complete[0]]
            waves = np.zeros(len(batch.wave_starts), bool)
            waves[batch.wave[complete[batch.wave_masks[complete] == mask]]] = True
            met = np.flatnonzero(waves[batch.wave] & (batch.wave_masks != 0) & (batch.lane_bit & mask != 0))
            batch.ordering.meet(met, batch.wave[met])
            batch.wave_masks[met] = 0
            batch.released[met] = True
            complete = complete[~batch.released[complete]]
        return batch.released[frame.threads]


class _BallotGate(_WaveGate):
    fault = AbsentLane

    def __init__(self, stmt: Shuffle) -> None:
        super().__init__("vote", stmt.mask)
        self._stmt = stmt
        self._value = Plan(stmt.value)

    def run(self, batch: Batch, frame: Frame) -> None:
        bits = batch.lane_bit[frame.threads] * (frame.each(self._value(batch, frame)[0]) != 0)
        waves, votes = batch.wave[frame.threads], np.zeros(len(batch.wave_starts), np.uint64)
        np.bitwise_or.at(votes, waves, bits)
        first = batch.thread[frame.threads] % batch.target.lanes // self._stmt.width * self._stmt.width
        seen = votes[waves] & self.masks(batch, frame)
        frame.values[self._stmt.result] = (seen >> first.astype(np.uint64)).astype(np.uint32)


class _ShuffleGate(_WaveGate):
    fault = AbsentLane

    def __init__(self, stmt: Shuffle) -> None:
        super().__init__("shuffle", stmt.mask)
        self._stmt = stmt
        self._operands = Plan(stmt.value, stmt.lane)

    def run(self, batch: Batch, frame: Frame) -> None:
        value, operand = self._operands(batch, frame)
        lane = batch.thread[frame.threads] % batch.target.lanes
        source = self._source(lane, operand.astype(np.int64))
        wanted = frame.threads - lane + source
        found = np.minimum(np.searchsorted(frame.threads, wanted), len(frame) - 1)
        absent = (frame.threads[found] != wanted) | (batch.wave[frame.threads[found]] != batch.wave[frame.threads])
        absent |= self.masks(batch, frame) >> source.astype(np.uint64) & 1 == 0
        if absent.any():
            first = absent.argmax()
            raise AbsentLane(
                f"{batch.describe(frame.threads[first])} reads lane {source[first]}, which is not in this shuffle",
                batch.span,
                "That lane has ended, does not exist or is left out by the mask, so the value is undefined.",
            )
        frame.values[self._stmt.result] = value[found] if value.ndim else value

    def _source(self, lane: Array, operand: Array) -> Array:
        mode, width = self._stmt.mode, self._stmt.width
        first = lane - lane % width
        if mode is ShuffleMode.INDEX:
            return np.asarray(first + operand % width)
        operand = np.maximum(operand, 0)
        if mode is ShuffleMode.UP:
            return np.where(lane - operand >= first, lane - operand, lane)
        source = lane ^ operand if mode is ShuffleMode.XOR else lane + operand
        return np.where(source < first + width, source, lane)


class _Barriers:
    """The barriers of a batch that some threads have reached."""

    def __init__(self) -> None:
        self.places: dict[int, tuple[_BarrierGate, Array]] = {}
        """For a block: a barrier of the whole block outside any `ThreadGroup`, and threads that wait at it."""
        self.named: dict[tuple[int, int], tuple[int, list[tuple[Array, Knowledge, bool]]]] = {}
        """For a block and a name: the count, and each wave that has arrived, with whether it waits."""

    def finish(self) -> None:
        """Arrivals that nobody waits for do no harm."""


class _BarrierGate(Gate):
    """Gets whole waves."""

    def __init__(self, stmt: Barrier, grouped: bool) -> None:
        self._stmt = stmt
        self._grouped = grouped

    @property
    def span(self) -> Span | None:
        return self._stmt.span

    def arrive(self, batch: Batch, frame: Frame) -> None:
        batch.released[frame.threads] = not self._stmt.waits
        if self._stmt.name is not None:
            for wave in np.split(frame.threads, run_starts(batch.wave[frame.threads]).nonzero()[0][1:]):
                self._count(batch, self._stmt.name, wave)
            return
        batch.at_barrier[frame.threads] = True
        if self._grouped or len(frame) == len(batch.alive):
            return
        for threads in np.split(frame.threads, run_starts(batch.block[frame.threads]).nonzero()[0][1:]):
            other, theirs = batch.state(_Barriers).places.setdefault(int(batch.block[threads[0]]), (self, threads))
            if other is not self:
                message = f"this barrier is reached by {batch.describe(threads)}, while others wait at a different one"
                raise DivergentBarrier(message, self.span, _SAME_PATH, [(f"{batch.describe(theirs)}:", other.span)])

    def _count(self, batch: Batch, name: int, wave: Array) -> None:
        lanes, named = batch.target.lanes, batch.state(_Barriers).named
        count = self._stmt.count or -(-batch.kernel.threads // lanes) * lanes
        if count % lanes or not 0 <= name < max(batch.target.named_barriers, 1):
            raise IllegalInstruction(f"{batch.target.name} has no barrier {name} for {count} threads", self.span)
        key = int(batch.block[wave[0]]), name
        expected, arrived = named.setdefault(key, (count, []))
        if expected != count:
            message = f"barrier {name} is set to {count} threads by {batch.describe(wave)}, and to {expected} by others"
            raise DivergentBarrier(message, self.span)
        arrived.append((wave, batch.ordering.release(wave), self._stmt.waits))
        if len(arrived) * lanes == count:
            del named[key]
            if waiting := [threads for threads, _, waits in arrived if waits]:
                threads = np.sort(np.concatenate(waiting))
                batch.ordering.acquire(threads, Knowledge.join(knowledge for _, knowledge, _ in arrived))
                batch.released[threads] = True

    def ready(self, batch: Batch, frame: Frame) -> Array:
        if self._stmt.name is None:
            arrived = batch.at_barrier.reshape(batch.blocks, -1)
            everyone = (arrived | batch.returned.reshape(arrived.shape)).all(axis=1)
            complete = np.asarray(arrived.any(axis=1) & everyone)
            if complete.any():
                batch.ordering.meet_blocks(complete)
                batch.released.reshape(arrived.shape)[complete] = True
                arrived[complete] = False
                places = batch.state(_Barriers).places
                for block in [block for block in places if complete[block]]:
                    del places[block]
        return batch.released[frame.threads]

    def stuck(self, batch: Batch, frame: Frame) -> SimulationError:
        name, who = self._stmt.name, batch.describe(frame.threads)
        if name is None:
            skipping = (batch.block == batch.block[frame.threads[0]]) & ~batch.alive & ~batch.returned
            if skipping.any():
                message = f"this barrier is reached by {who}, and not by {batch.describe(skipping.nonzero()[0])}"
                return DivergentBarrier(message, self.span, _SAME_PATH)
            return Deadlock(f"deadlock: the rest of the block never joins {who} at this barrier", self.span)
        count, arrived = batch.state(_Barriers).named[int(batch.block[frame.threads[0]]), name]
        message = f"deadlock: barrier {name} holds {who}; {len(arrived) * batch.target.lanes} of {count} have arrived"
        return Deadlock(message, self.span)


class _ClusterGate(Gate):
    """The threads may meet from different places, and those that have ended take no part."""

    def arrive(self, batch: Batch, frame: Frame) -> None:
        batch.released[frame.threads] = False
        batch.at_cluster_barrier[frame.threads] = True

    def ready(self, batch: Batch, frame: Frame) -> Array:
        size = batch.kernel.cluster * batch.kernel.threads
        everyone = (batch.at_cluster_barrier | ~batch.alive).reshape(-1, size).all(axis=1)
        if len(met := np.flatnonzero(batch.at_cluster_barrier & np.repeat(everyone, size))):
            batch.ordering.meet(met, met // size)
            batch.released[met], batch.at_cluster_barrier[met] = True, False
        return batch.released[frame.threads]

    def stuck(self, batch: Batch, frame: Frame) -> SimulationError:
        return Deadlock(f"deadlock: the rest of the cluster never joins {batch.describe(frame.threads)}", batch.span)


class _InstructionGate(Gate):
    def __init__(self, stmt: Issue, model: Model) -> None:
        self._call = Call(stmt)
        self._name = type(stmt.instruction).__name__
        self._model = model
        self.team = model.together

    def _whole(self, batch: Batch, frame: Frame) -> Array:
        if self.team == 1:
            return np.ones(len(frame), bool)
        teams = batch.team(frame.threads, self.team)
        return np.equal(np.bincount(teams)[teams], self.team)

    def ready(self, batch: Batch, frame: Frame) -> Array:
        ready = self._whole(batch, frame)
        if self._model.ready is not None and (whole := frame.where(ready)) is not None:
            ready[ready.nonzero()] = self._call(self._model.ready, batch, whole)
        return ready

    def run(self, batch: Batch, frame: Frame) -> None:
        self._call(self._model.run, batch, frame)

    def stuck(self, batch: Batch, frame: Frame) -> SimulationError:
        if (partial := frame.where(~self._whole(batch, frame))) is not None:
            who = batch.describe(partial.threads)
            message = f"{self._name} needs whole groups of {self.team} threads, and is reached only by {who}"
            return DivergentBarrier(message, batch.span, _SAME_PATH)
        if self._model.stuck is None:
            return super().stuck(batch, frame)
        return self._call(self._model.stuck, batch, frame)
