"""One HTML page for any number of runs. It has no script, and needs no other file."""

from __future__ import annotations

import base64
from collections.abc import Iterator, Sequence
from html import escape
from typing import Any

from tilebridge.bench import plots, tables
from tilebridge.bench.results import HARDWARE, Row, Run, worst_first

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>tilebridge benchmarks</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #222; background: #fff; }
body { max-width: 76rem; margin: 2rem auto; padding: 0 1rem; }
h2 { margin-top: 2.5rem; border-bottom: 1px solid #ccc; }
img { width: 100%; max-width: 62rem; }
p { color: #555; overflow-wrap: anywhere; }
.wide { overflow-x: auto; }
table { border-collapse: collapse; font-size: 13px; font-variant-numeric: tabular-nums; }
th, td { padding: 0.2rem 1.2rem 0.2rem 0; text-align: left; vertical-align: top; border-bottom: 1px solid #eee; }
th { vertical-align: bottom; }
td:not(:last-child) { white-space: nowrap; }
.bad { color: #b00020; font-weight: 600; }
pre { white-space: pre-wrap; overflow-wrap: anywhere; font-size: 12px; background: #f6f6f6; padding: 0.5rem; }
</style>
<h1>tilebridge benchmarks</h1>
<p>A ratio is tilebridge's speed over a peer's, in one run on one device: below 1x, the peer is faster. Every result was
checked before it was timed. Times are medians, ± half the range of the rounds.</p>"""
_ROOFLINE = """<h2>Share of each device's own roofline</h2>
<p>The least time that the device's bandwidth and arithmetic allow, over the time taken. Unless the run was given other
peaks, these are measured with PyTorch's copy and matrix product, so a kernel that beats those passes 100%.</p>"""


def _image(heading: str, figure: Any, meaning: str) -> Iterator[str]:
    if figure is not None:
        data = base64.b64encode(plots.encode(figure, "svg")).decode()
        width = f"max-width: {62 * figure.get_figwidth() / 9:.0f}rem"
        yield f'{heading}<img alt="{escape(meaning)}" style="{width}" src="data:image/svg+xml;base64,{data}">'


def _table(heads: Sequence[str], rows: Sequence[Sequence[tuple[str, bool]]]) -> str:
    """Each cell comes with whether it shows a failure or a loss."""
    lines = ["".join(f"<th>{escape(head)}</th>" for head in heads)]
    lines += ["".join(f"<td{' class=bad' * bad}>{escape(text)}</td>" for text, bad in row) for row in rows]
    return "<div class=wide><table>\n" + "".join(f"<tr>{line}</tr>\n" for line in lines) + "</table></div>"


def _bad(row: Row) -> bool:
    return row.failed or not row.ours or min(row.ratios.values(), default=1) < 0.995


def _summary(row: Row | None) -> tuple[str, bool]:
    if row is None:
        return "", False
    against = [f"{tables.ratio(value)} {peer}" for peer, value in row.ratios.items()][:1]
    against += ["busy host"] * (row.result.busy and bool(tables.rate(row)))
    return "failed" if row.failed else ", ".join([tables.rate(row) or tables.outcome(row), *against]), _bad(row)


def _side_by_side(runs: Sequence[Run]) -> Iterator[str]:
    columns = [{row.name: row for result in run.results for row in result.rows} for run in runs]
    names = dict.fromkeys(name for column in columns for name in column)
    yield "<h2>Side by side</h2><p>Each run's rate or time, and its ratio to the fastest peer there.</p>"
    rows = [[(name, False), *(_summary(column.get(name)) for column in columns)] for name in names]
    yield _table(["workload", *(run.label for run in runs)], rows)


def _section(at: int, run: Run) -> Iterator[str]:
    yield f'<h2 id="run-{at}">{escape(run.label)}</h2><p>{escape(tables.describe(run.machine))}</p>'
    if (execution := run.machine.get("execution", HARDWARE)) != HARDWARE:
        yield f"<p><b>This target was {escape(execution)}.</b> Its kernels have static figures, and no times.</p>"
    yield from _image("", plots.ratio_bars([run]), "Bars of the ratios in the table below")
    yield from _image("<h3>Scaling</h3>", plots.scaling_curves(run), "Each contender's rate by size of work")
    grid = tables.grid(run.results)
    marked = zip(worst_first(run.results), grid.rows, strict=True)
    yield "<h3>Figures</h3>"
    yield _table(grid.heads, [[(text, _bad(row) and at < 2) for at, text in enumerate(cells)] for row, cells in marked])
    for result in run.results:
        if problems := tables.problems(result):
            title = f"{result.name}: {'failed' if result.failures else 'not every contender ran'}"
            yield f"<details{' open' * bool(result.failures)}><summary>{escape(title)}</summary>"
            yield "".join(f"<pre>{escape(line)}</pre>" for line in problems) + "</details>"


def page(runs: Sequence[Run]) -> str:
    links = "".join(f'<li><a href="#run-{at}">{escape(run.label)}</a></li>' for at, run in enumerate(runs))
    parts = [_HEAD, *((f"<ul>{links}</ul>", *_side_by_side(runs)) if len(runs) > 1 else ())]
    parts += [part for at, run in enumerate(runs) for part in _section(at, run)]
    parts += _image(_ROOFLINE, plots.roofline_shares(runs), "Bars of each workload's share of the roofline")
    return "\n".join([*parts, "</html>\n"])
