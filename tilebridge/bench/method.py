"""How a workload is run: check every result, choose each contender's best, and let those take turns."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

from tilebridge.bench.results import Result, Timing
from tilebridge.bench.sites import Site
from tilebridge.core.errors import TileError

ROUNDS = 5
V = TypeVar("V")


def rotated(turns: Mapping[str, V]) -> dict[str, V]:
    """The order of the next round. The first turn finds the card coolest, so it passes on."""
    items = list(turns.items())
    return dict(items[1:] + items[:1])


class Contents(NamedTuple):
    """What a runner holds, for a process that imports neither PyTorch nor the workloads."""

    site: Site
    blanks: dict[str, Result]
    broken: dict[str, str]
    interpreted: frozenset[str]


class Race:
    """Each runner is a `Runner`, or a `Worker` that holds one. A peer that fails drops out, and the race goes on."""

    def __init__(self, name: str, ours: Any, peers: Mapping[str, Any]) -> None:
        self.result: Result = ours.qualify(name)
        self._runners = {} if self.result.error else {"": ours, **peers}
        for peer, runner in peers.items() if self._runners else ():
            try:
                theirs = runner.qualify(name)
            except TileError as error:
                theirs = Result(name, error=error.message)
            self.result.tried += theirs.tried
            self.result.best += theirs.best
            if theirs.error:
                self._drop(peer, theirs.error)

    def _drop(self, peer: str, error: str) -> None:
        del self._runners[peer]
        self.result.tried.append(Timing(peer, error=error))
        self.result.best = [each for each in self.result.best if each.contender != peer]

    def round(self) -> dict[str, float]:
        seconds: dict[str, float] = {}
        for peer, runner in list(self._runners.items()):
            try:
                seconds |= runner.round()
            except TileError as error:
                if not peer:
                    raise
                self._drop(peer, error.message)
        self._runners = rotated(self._runners)
        for timing in self.result.best:
            if timing.contender in seconds:
                timing.seconds.append(seconds[timing.contender])
        return seconds
