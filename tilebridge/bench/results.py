"""What comes of running a workload, and the JSON file that keeps it.

A later release may add fields with defaults. Any other change raises `FORMAT`, and older files must still load.
"""

from __future__ import annotations

import dataclasses
import json
import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from tilebridge.bench.contenders import BASE, BRIDGED, OWN
from tilebridge.core.errors import ArgumentError
from tilebridge.runtime.worker import explain

FORMAT = 1
HARDWARE, SIMULATED, COMPILED = "hardware", "simulated", "compiled only"
"""The values of a machine's `execution`."""


@dataclass
class Timing:
    """One contender at one configuration. One that failed, or that did not run on hardware, has no samples."""

    contender: str
    config: dict[str, Any] = field(default_factory=dict)
    seconds: list[float] = field(default_factory=list)
    """One for each round."""
    error: str = ""
    fits: bool = True
    """False where the error is that it needs more of some resource than the target has. That is no failure."""
    remark: str = ""
    static: dict[str, int] = field(default_factory=dict)
    """Figures from the compiler, such as registers."""
    memory: float = 0
    """For a compilation: the bytes by which its process grew, at the peak."""
    to_binary: float = 0
    """For a first call: the seconds until the binary was ready, or 0 where that is not told apart."""

    def __post_init__(self) -> None:
        # A configuration may hold dtypes or other objects, which neither JSON nor another process can read.
        self.config = json.loads(json.dumps(dict(self.config), default=str))

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    @property
    def spread(self) -> float:
        return (max(self.seconds) - min(self.seconds)) / self.median


@dataclass
class Result:
    name: str
    flops: float = 0
    bytes: float = 0
    best: list[Timing] = field(default_factory=list)
    """For each contender that gave the right result."""
    tried: list[Timing] = field(default_factory=list)
    """Every configuration, with the time that chose among them."""
    error: str = ""
    clock: str = "device"
    series: str = ""
    peak_flops: float = 0
    """The device's FLOP/s for this workload's dtype, or 0 where unknown."""
    peak_bytes: float = 0
    base_share: float = 0
    """This workload's work over that of its base, if it has one."""
    busy: bool = False
    """Whether it was timed on a host with more work than cores, which can slow a threaded peer a hundredfold."""
    machine: dict[str, str] = field(default_factory=dict)

    @property
    def failures(self) -> list[str]:
        """Of our own; a peer's failure is only reported."""
        ours = [each for each in self.tried if each.error and each.fits and each.contender in (*OWN, BASE)]
        errors = [f"{each.contender} {each.config}: {each.error}" for each in ours]
        return [self.error, *errors] if self.error else errors

    @property
    def rows(self) -> list[Row]:
        entered = {each.contender for each in (*self.tried, *self.best)}
        return [Row(self, contender) for contender in [each for each in OWN if each in entered] or OWN[:1]]

    @property
    def ratios(self) -> dict[str, float]:
        return self.rows[0].ratios


class Row(NamedTuple):
    """A result, as seen from one of our two source languages."""

    result: Result
    contender: str

    @property
    def name(self) -> str:
        return self.result.name + " [Triton source]" * (self.contender == BRIDGED)

    @property
    def ours(self) -> Timing | None:
        return next((each for each in self.result.best if each.contender == self.contender), None)

    @property
    def timed(self) -> Timing | None:
        return ours if (ours := self.ours) and ours.seconds else None

    @property
    def failed(self) -> bool:
        own = (self.contender, BASE) if self.contender != BRIDGED else (BRIDGED,)
        wrong = any(each.error and each.fits for each in self.result.tried if each.contender in own)
        return wrong or bool(self.result.error)

    @property
    def peers(self) -> list[Timing]:
        """Those that were timed, fastest first."""
        timed = [each for each in self.result.best if each.contender not in (*OWN, BASE) and each.seconds]
        return sorted(timed, key=lambda each: each.median)

    @property
    def ratios(self) -> dict[str, float]:
        """Our speed over each peer's: above 1, we are ahead."""
        ours = self.timed
        return {each.contender: each.median / ours.median for each in self.peers} if ours else {}

    @property
    def kept(self) -> tuple[float, Timing] | None:
        """The tile source's rate over that of its base, and the base's time."""
        base = next((each for each in self.result.best if each.contender == BASE and each.seconds), None)
        if base is None or self.contender == BRIDGED or not (ours := self.timed):
            return None
        return self.result.base_share * base.median / ours.median, base

    @property
    def share(self) -> float | None:
        """The least time that the device's roofline allows, over ours."""
        result, ours = self.result, self.timed
        limits = [(result.flops, result.peak_flops), (result.bytes, result.peak_bytes)]
        needed = [(work, peak) for work, peak in limits if work]
        if ours is None or not needed or not all(peak for _, peak in needed):
            return None
        return max(work / peak for work, peak in needed) / ours.median


def worst_first(results: Iterable[Result]) -> list[Row]:
    rows = [row for result in results for row in result.rows]
    return sorted(rows, key=lambda row: (not row.failed, bool(row.ours), min(row.ratios.values(), default=math.inf)))


class Run(NamedTuple):
    """Results from one kind of machine, with each workload at most once."""

    label: str
    machine: Mapping[str, str]
    results: list[Result]


def runs(files: Sequence[Sequence[Result]]) -> list[Run]:
    found: list[Run] = []
    for results in files:
        groups: dict[frozenset[tuple[str, str]], list[Result]] = {}
        for result in results:
            groups.setdefault(frozenset(result.machine.items()), []).append(result)
        for group in groups.values():
            machine, names = group[0].machine, {result.name for result in group}
            same = (run for run in found if run.machine == machine)
            if joined := next((run for run in same if names.isdisjoint(each.name for each in run.results)), None):
                joined.results.extend(group)
                continue
            target, execution = machine.get("target", "no target"), machine.get("execution", HARDWARE)
            label = (
                f"{target} on {machine.get('device', 'no device')}"
                if execution == HARDWARE
                else f"{target}, {execution}"
            )
            label += ", quick sizes" * (machine.get("sizes") == "quick")
            earlier = sum(run.label.partition(" #")[0] == label for run in found)
            found.append(Run(f"{label} #{earlier + 1}" if earlier else label, machine, group))
    return found


def write(path: Path, data: bytes | None) -> None:
    """Replaces a file in one step. With no data, only finds out whether that would work."""
    draft = path.parent / f".{path.name}.tmp"
    if path.exists() and not path.is_file():
        raise ArgumentError(f"{path} cannot be written: it is no regular file")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(data or b"")
        if data is None:
            draft.unlink()
        else:
            draft.replace(path)
    except OSError as error:
        raise ArgumentError(f"{path} cannot be written: {error.strerror}") from None


def save(path: Path, results: Sequence[Result]) -> None:
    """One result to a line. This runs after every workload, and indented JSON is slow to write."""
    machine = results[0].machine
    entries = [vars(result) | {"ratios": result.ratios} for result in results]
    for entry in entries:
        if entry["machine"] == machine:
            del entry["machine"]
    lines = ",\n".join(json.dumps(entry, default=vars) for entry in entries)
    write(path, f'{{"format": {FORMAT}, "machine": {json.dumps(machine)}, "results": [\n{lines}\n]}}\n'.encode())


def load(path: Path) -> list[Result]:
    try:
        document = json.loads(path.read_bytes())
        if document["format"] != FORMAT:
            hint = "A later release of tilebridge may have written it."
            raise ArgumentError(f"{path} has format {document['format']!r}, and this is {FORMAT}", hint=hint)
        return [_result({"machine": document["machine"], **entry}) for entry in document["results"]]
    except OSError as error:
        raise ArgumentError(f"{path} cannot be read: {error.strerror}") from None
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
        raise ArgumentError(f"{path} holds no results of `tilebridge bench`: {explain(error)}") from None


def _visible(text: str) -> str:
    """With control characters as escapes. A terminal would obey them, and SVG cannot hold them."""
    return "".join(each if each.isprintable() or each == "\n" else ascii(each)[1:-1] for each in text)


def _result(entry: dict[str, Any]) -> Result:
    result = _record(Result, entry)
    result.best, result.tried = ([_record(Timing, each) for each in entry.get(key, ())] for key in ("best", "tried"))
    result.machine = {_visible(key): _visible(str(value)) for key, value in result.machine.items()}
    result.name, result.series, result.error = map(_visible, (result.name, result.series, result.error))
    timings = (*result.best, *result.tried)
    for each in timings:
        each.contender, each.error, each.remark = map(_visible, (each.contender, each.error, each.remark))
    if not all(0 < float(seconds) < math.inf for each in timings for seconds in each.seconds):
        raise ValueError(f"{result.name} has a time that is not a positive number")
    counts = [result.flops, result.bytes, result.peak_flops, result.peak_bytes]
    if not all(
        0 <= float(count) < math.inf for count in [*counts, *(n for each in timings for n in each.static.values())]
    ):
        raise ValueError(f"{result.name} has a count that is negative or not finite")
    return result


Record = TypeVar("Record", Result, Timing)
_KINDS: dict[str, type | tuple[type, ...]] = {
    "bool": bool,
    "str": str,
    "float": (int, float),
    "list": list,
    "dict": dict,
}


def _record(kind: type[Record], entry: dict[str, Any]) -> Record:
    known = {each.name: _KINDS[str(each.type).partition("[")[0]] for each in dataclasses.fields(kind)}
    values = {name: entry[name] for name in known if name in entry}
    for name, value in values.items():
        if not isinstance(value, known[name]):
            raise TypeError(f"{name} is a {type(value).__name__}")
    return kind(**values)
