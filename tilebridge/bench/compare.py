"""Finds regressions between two runs: failures that are new, and times that are longer beyond the noise."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from tilebridge.bench import tables
from tilebridge.bench.results import Result, Row, Timing
from tilebridge.core.errors import ArgumentError

REGRESSIONS = ("FAILS", "SLOWER", "SPILLS MORE")


class Change(NamedTuple):
    where: str
    old: Row | None
    new: Row | None
    verdict: str

    @property
    def speed(self) -> float | None:
        """The new speed over the old."""
        old, new = self.old and self.old.timed, self.new and self.new.timed
        return old.median / new.median if old and new else None


def _quartiles(timing: Timing) -> tuple[float, float]:
    low, _, high = statistics.quantiles(timing.seconds * (1 + (len(timing.seconds) == 1)), method="inclusive")
    return low, high


def _verdict(old: Row, new: Row, threshold: float) -> str:
    if (new.failed and not old.failed) or (old.ours and not new.ours):
        return "FAILS"
    if old.timed and new.timed:
        (old_low, old_high), (new_low, new_high) = _quartiles(old.timed), _quartiles(new.timed)
        if new_low > old_high * (1 + threshold):
            return "SLOWER"
        if old_low > new_high * (1 + threshold):
            return "faster"
        if new.timed.median > old.timed.median * (1 + threshold):
            return "noisy"
    elif old.ours and new.ours:
        before, after = (each.static.get("spilled_bytes") for each in (old.ours, new.ours))
        if before is not None and after is not None and after > before:
            return "SPILLS MORE"
    return "still fails" if new.failed else "fixed" if old.failed else "same"


def _keyed(results: Sequence[Result]) -> dict[tuple[str, str, float, int], Result]:
    """By place, name and amount of work. Those that share all three go by their order."""
    found: dict[tuple[str, str, float, int], Result] = {}
    repeats: Counter[tuple[str, str, float]] = Counter()
    for result in results:
        where = ", ".join(result.machine.get(key, "") for key in ("device", "target", "sizes"))
        key = where, result.name, result.flops or result.bytes
        found[*key, repeats[key]] = result
        repeats[key] += 1
    return found


def changes(old: Sequence[Result], new: Sequence[Result], threshold: float) -> list[Change]:
    """Only a workload on the same device and target, at the same sizes, is compared. The worst comes first."""
    before, after = _keyed(old), _keyed(new)
    if not before.keys() & after.keys():
        places = ["; ".join(sorted({where for where, *_ in each})) for each in (before, after)]
        hint = f"The old one ran on: {places[0]}\nThe new one ran on: {places[1]}"
        raise ArgumentError("the two runs have no workload in common on one device, target and size", hint=hint)
    found = []
    for key in before | after:
        sides = [before.get(key), after.get(key)]
        for contender in dict.fromkeys(row.contender for result in sides if result for row in result.rows):
            # A workload that crashed has failed in every language, though it names none.
            was, now = (
                Row(each, contender) if each and (each.error or Row(each, contender) in each.rows) else None
                for each in sides
            )
            verdict = _verdict(was, now, threshold) if was and now else "not run" if was else "new"
            found.append(Change(key[0], was, now, "FAILS" if verdict == "new" and now and now.failed else verdict))
    return sorted(found, key=lambda each: (each.verdict not in REGRESSIONS, each.speed or 1))


def grid(found: Sequence[Change]) -> tables.Grid:
    rows = []
    for each in found:
        name = next(row.name for row in (each.old, each.new) if row)
        times = [tables.outcome(row) if row else "" for row in (each.old, each.new)]
        rows.append([name, each.verdict, tables.ratio(each.speed) if each.speed else "", *times, each.where])
    return tables.Grid(["workload", "verdict", "new speed", "old", "new", "on"], rows)
