"""Results as rows of text: for the terminal, for Markdown and for the page. Failures and losses come first."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rich.console import Console
from rich.table import Table
from rich.text import Text

from tilebridge.bench.contenders import BASE, OURS, OWN
from tilebridge.bench.results import COMPILED, Result, Row, Run, Timing, worst_first

_STATIC = {
    "registers": "registers",
    "spilled_bytes": "spilled bytes",
    "shared_bytes": "shared bytes",
    "threads": "threads",
    "instructions": "instructions",
}


class Grid(NamedTuple):
    heads: list[str]
    rows: list[list[str]]


def describe(machine: Mapping[str, str]) -> str:
    return ", ".join(f"{key}: {value}" for key, value in machine.items())


def _digits(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:#.3g}".rstrip(".")


def duration(timing: Timing) -> str:
    unit, scale = next(((u, s) for u, s in (("s", 1), ("ms", 1e3)) if timing.median * s >= 0.1), ("us", 1e6))
    spread = f" ±{50 * timing.spread:.0f}%" * (len(timing.seconds) > 1)
    part = f", {_digits(timing.to_binary * scale)} to the binary" * bool(timing.to_binary)
    return f"{_digits(timing.median * scale)} {unit}{spread}{part}"


def ratio(value: float) -> str:
    return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f}x"


def rate(row: Row) -> str:
    work, unit = (row.result.flops, "FLOP/s") if row.result.flops else (row.result.bytes, "B/s")
    if not work or not row.timed:
        return ""
    speed = work / row.timed.median
    return f"{_digits(speed / 1e12)} T{unit}" if speed >= 1e12 else f"{_digits(speed / 1e9)} G{unit}"


def outcome(row: Row) -> str:
    if row.ours is None:
        return "failed" if row.failed else "does not fit"
    if row.timed:
        memory = f", {row.timed.memory / 1e6:.0f} MB" if row.timed.memory and row.result.clock == "compile" else ""
        return duration(row.timed) + memory + " (busy host)" * row.result.busy
    return "compiled, not run" if row.result.machine.get("execution") == COMPILED else "right, not timed"


def _against(row: Row) -> str:
    ratios = row.ratios
    parts = [f"{ratio(ratios[each.contender])} {each.contender} ({duration(each)})" for each in row.peers if ratios]
    if kept := row.kept:
        parts.append(f"{ratio(kept[0])} the rate of its base ({duration(kept[1])})")
    return ", ".join(parts)


def problems(result: Result) -> list[str]:
    theirs = [each for each in result.tried if each.error and each.contender not in (*OWN, BASE)]
    lines = [f"FAILED {failure}" for failure in result.failures]
    unfit = [each for row in result.rows if not row.ours for each in result.tried if each.contender == row.contender]
    lines += [f"{each.contender} {each.config}: {each.error.splitlines()[0]}" for each in unfit if not each.fits]
    return [*lines, *(f"{each.contender} {each.config} failed: {each.error[:300]}" for each in theirs)]


def progress(result: Result) -> str:
    lines = [f"{row.name}: {outcome(row)} {_against(row)}".rstrip() for row in result.rows]
    return "\n  ".join([*lines, *problems(result)])


def grid(results: Sequence[Result]) -> Grid:
    """Columns that would be empty are left out. Static figures stand only where there is no time."""
    heads = ["workload", "worst", OURS, "rate", "of roofline", "our speed over each peer's (its time)"]
    heads += [f"{name} (static)" for name in _STATIC.values()]
    rows = []
    for row in worst_first(results):
        static = row.ours.static if row.ours and not row.timed else {}
        worst = ratio(min(row.ratios.values())) if row.ratios else ""
        share = f"{row.share:.0%}" if row.share else ""
        absent = {each.contender for each in row.result.tried if each.error} - {*OWN, BASE}
        absent -= {each.contender for each in row.result.best}
        against = ", ".join(filter(None, [_against(row), *(f"{peer} failed" for peer in sorted(absent))]))
        cells = [row.name + " (FAILED)" * row.failed, worst, outcome(row), rate(row), share, against]
        rows.append(cells + [str(static.get(name, "")) for name in _STATIC])
    used = [at for at in range(len(heads)) if any(row[at] for row in rows)]
    return Grid([heads[at] for at in used], [[row[at] for at in used] for row in rows])


def show(table: Grid, console: Console) -> None:
    shown = Table(*table.heads, box=None)
    for row in table.rows:
        shown.add_row(*map(Text, row))
    for column in shown.columns:
        column.overflow = "fold"
    console.width = console.width if console.is_terminal else 240
    console.print(shown)


def _plain(text: str) -> str:
    return re.sub(r"[\\`*\[\]<>|&~$#]|(?<!\w)_|_(?!\w)", r"\\\g<0>", " ".join(text.split()))


def markdown(runs: Sequence[Run]) -> str:
    parts = []
    for run in runs:
        table = grid(run.results)
        lines = [[*map(_plain, table.heads)], ["---"] * len(table.heads), *([*map(_plain, row)] for row in table.rows)]
        parts += [f"### {_plain(run.label)}", _plain(describe(run.machine))]
        parts.append("\n".join(f"| {' | '.join(line)} |" for line in lines))
    return "\n\n".join(parts) + "\n"
