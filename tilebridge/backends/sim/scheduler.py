"""Runs a batch to its end.

A frame runs until it must wait. What runs next is, in this order: another frame that can; the frames at the earliest
join, as one; lanes whose gate has opened; an asynchronous write, which so arrives as late as it can; and frames that
are spinning. Joins only keep frames large. No result depends on them, and no thread is kept at one for ever.
"""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from tilebridge.backends.sim.batch import Batch
from tilebridge.backends.sim.frames import Frame, merge
from tilebridge.backends.sim.program import Act, Block, Branch, End, Program, Repeat, Step
from tilebridge.core.errors import Span
from tilebridge.core.ir.ops import Array
from tilebridge.plugins.simulation import Deadlock, SimulationError, StepLimit

_FIRST_COMPARISON = 16


class Scheduler:
    def __init__(self, program: Program, batch: Batch) -> None:
        self._steps = program.steps
        self._spins_plainly = program.spins_plainly
        self._batch = batch
        self._random = batch.launch.random
        self._parts_waves = batch.settings.seed != 0
        self._runnable: list[tuple[int, Frame]] = []
        self._joining: dict[int, list[Frame]] = defaultdict(list)
        self._parked: dict[Block, list[Frame]] = defaultdict(list)
        self._spinning: list[tuple[Repeat, Frame]] = []
        self._last_size: dict[Step, int] = {}
        self._rounds = 0
        self._snapshot: list[object] = []

    def run(self, frame: Frame) -> None:
        for part in self._split(frame, self._some_waves(frame, np.ones(len(frame), bool)), self._steps[0]):
            if part is not None:
                self._runnable.append((0, part))
        while self._run_next():
            pass
        if self._parked:
            raise self._deadlock()

    def _run_next(self) -> bool:
        if self._runnable:
            self._advance(*self._runnable.pop(self._random.integers(len(self._runnable))))
        elif self._joining:
            position = min(self._joining)
            self._advance(position, merge(self._joining.pop(position), self._steps[position].live), joined=True)
        elif self._open_gate():
            pass
        elif self._batch.arrivals:
            self._deliver()
        elif self._spinning:
            self._check_progress()
            while self._spinning:
                step, frame = self._spinning.pop()
                self._joining[step.target.position].append(frame)
        else:
            return False
        return True

    def _deliver(self) -> None:
        """One write for each block, since every delivery makes all waiting threads look again."""
        arrivals = self._batch.arrivals
        for writes in arrivals.values():
            writes.pop(self._random.integers(len(writes)))()
        self._batch.arrivals = {block: writes for block, writes in arrivals.items() if writes}

    def _advance(self, position: int, frame: Frame, joined: bool = False) -> None:
        batch = self._batch
        while True:
            step = self._steps[position]
            if step.joins and not joined and (self._runnable or self._joining):
                self._joining[position].append(frame)
                return
            joined = False
            batch.span = step.span
            position += 1
            if isinstance(step, Act):
                step.action(batch, frame)
            elif isinstance(step, Branch):
                stay, jump = self._split(frame, step.condition(batch, frame)[0], step)
                if stay is None:
                    position = step.target.position
                elif jump is not None:
                    self._runnable += [(position, stay), (step.target.position, jump)]
                    return
            elif isinstance(step, Block):
                step.gate.arrive(batch, frame)
                if self._parts_waves or step in self._parked or not step.gate.ready(batch, frame).all():
                    self._parked[step].append(frame)
                    return
                step.gate.run(batch, frame)
            elif isinstance(step, Repeat):
                position = step.target.position
                if self._is_spinning(step, frame):
                    self._spinning.append((step, frame))
                    return
            elif isinstance(step, End):
                batch.alive[frame.threads] = False
                return

    def _split(self, frame: Frame, chosen: Array, step: Step) -> tuple[Frame | None, Frame | None]:
        count = np.count_nonzero(chosen)
        if count in (0, chosen.size):
            return (frame, None) if count else (None, frame)
        return frame.part(chosen, step.live), frame.part(~chosen, step.live)

    def _some_waves(self, frame: Frame, ready: Array, team: int = 1) -> Array:
        """The ready lanes or, where the seed asks for it, those of a random choice of waves or larger teams."""
        if not self._parts_waves:
            return ready
        teams = self._batch.team(frame.threads, max(team, self._batch.target.lanes))
        chosen: Array = ready & (self._random.random(teams[-1] + 1) < 0.5)[teams]
        return chosen if chosen.any() else ready

    def _is_spinning(self, step: Repeat, frame: Frame) -> bool:
        """Whether to let others run. A loop that lanes keep leaving, as one on compare-and-swap, is getting on."""
        limit = self._batch.settings.step_limit
        if (endless := frame.where(frame[step.trips] > limit)) is not None:
            raise StepLimit(
                f"a loop has run {limit} times in {self._batch.describe(endless.threads)}",
                step.span,
                "If it does end, raise the limit with tilebridge.backends.sim.configure(step_limit=...).",
                self._waiters(),
            )
        before, self._last_size[step] = self._last_size.get(step), len(frame)
        return step.polls and before is not None and len(frame) >= before

    def _check_progress(self) -> None:
        """Only spinning frames can run. If a round of them changes nothing, neither will any other.

        Comparing states is dear, so it is done for ever rarer pairs of rounds.
        """
        self._rounds += 1
        if self._rounds < _FIRST_COMPARISON or not self._spins_plainly:
            return
        memories = self._batch.memories()
        if self._rounds.bit_count() == 1:
            self._snapshot = self._state()
            for memory in memories:
                memory.quiet = True
        elif self._snapshot:
            before, self._snapshot = self._snapshot, []
            if all(memory.quiet for memory in memories) and before == self._state():
                raise self._livelock()

    def _state(self) -> list[object]:
        counters = {step.trips for step in self._steps if isinstance(step, Repeat)}
        places: dict[Step, list[Frame]] = defaultdict(list, {step: [*parked] for step, parked in self._parked.items()})
        for loop, frame in self._spinning:
            places[loop].append(frame)
        state: dict[object, bytes] = {}
        for step, frames in places.items():
            frame = merge(frames, step.live)
            state[step] = frame.threads.tobytes()
            state |= {(step, var): frame.each(frame[var]).tobytes() for var in step.live - counters & {*frame.values}}
        return [state, self._batch.register_contents()]

    def _livelock(self) -> SimulationError:
        batch, (step, frame) = self._batch, min(self._spinning, key=lambda spinner: spinner[1].threads[0])
        message = f"deadlock: nothing that runs can end this loop for {batch.describe(frame.threads)}"
        hint = f"Only {batch.blocks} blocks run at once (see the setting resident_threads). A GPU has a limit too."
        return Deadlock(message, step.span, hint * (batch.blocks < batch.launch.blocks), self._waiters())

    def _open_gate(self) -> bool:
        steps = list(self._parked)
        for choice in self._random.permutation(len(steps)):
            step = steps[choice]
            self._batch.span = step.span
            frame = self._gather(step)
            ready = self._some_waves(frame, step.gate.ready(self._batch, frame), step.gate.team)
            passing, waiting = self._split(frame, ready, step)
            if passing is not None:
                del self._parked[step]
                if waiting is not None:
                    self._parked[step].append(waiting)
                step.gate.run(self._batch, passing)
                self._runnable.append((step.position + 1, passing))
                return True
        return False

    def _gather(self, step: Block) -> Frame:
        self._parked[step] = [merge(self._parked[step], step.live)]
        return self._parked[step][0]

    def _waiters(self) -> list[tuple[str, Span | None]]:
        return [(f"Waiting: {self._batch.describe(self._gather(step).threads)}", step.span) for step in self._parked]

    def _deadlock(self) -> SimulationError:
        """The most telling of the faults that the waiting threads see, with the places of all the others."""
        faults = []
        for step in sorted(self._parked, key=lambda step: step.position):
            self._batch.span = step.span
            faults.append(step.gate.stuck(self._batch, self._gather(step)))
        fault = min(faults, key=lambda fault: isinstance(fault, Deadlock))
        fault.others += tuple((f"Also: {other.message}", other.span) for other in faults if other is not fault)
        return fault
