"""The figures: ratio bars, scaling curves, and shares of the roofline. Only what was timed is drawn."""

from __future__ import annotations

import io
import math
from collections.abc import Sequence
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, FuncFormatter, LogLocator, NullFormatter, PercentFormatter

from tilebridge.bench import tables
from tilebridge.bench.contenders import BASE, BRIDGED, OURS, OWN
from tilebridge.bench.results import Row, Run, worst_first

STYLE = {
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e3e3e3",
    "legend.frameon": False,
    "svg.hashsalt": "tilebridge",
}
# Okabe and Ito's palette, whose colours stay apart under colour blindness.
_PALETTE = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#777777", "#F0E442")
_USUAL = {OURS: 5, BRIDGED: 6, "Triton": 0, "TileLang": 1, "cuBLAS": 2, "PyTorch": 3, "cuDNN": 4}


def _colours(names: Sequence[str]) -> dict[str, str]:
    """The usual contenders keep their colours from one figure to the next."""
    taken = {_USUAL[name] for name in names if name in _USUAL}
    free = [colour for at, colour in enumerate(_PALETTE) if at not in taken]
    others = [name for name in names if name not in _USUAL]
    return {name: _PALETTE[_USUAL[name]] if name in _USUAL else free[others.index(name) % len(free)] for name in names}


def encode(figure: Any, kind: str) -> bytes:
    stream = io.BytesIO()
    with matplotlib.rc_context(STYLE):
        figure.savefig(stream, format=kind, dpi=150, metadata={"Date": None} if kind == "svg" else None)
    return stream.getvalue()


def _stack(counts: Sequence[int]) -> tuple[list[float], float]:
    """Where each group of bars starts, and the height of them all."""
    starts = [sum(counts[:at]) + 0.7 * at for at in range(len(counts))]
    return starts, starts[-1] + counts[-1]


def _label_groups(axes: Any, names: Sequence[str], counts: Sequence[int]) -> None:
    starts, height = _stack(counts)
    axes.set_yticks([start + (count - 1) / 2 for start, count in zip(starts, counts, strict=True)], names)
    axes.tick_params(axis="y", length=0)
    axes.set_ylim(height, -1)
    axes.grid(axis="x")


def ratio_bars(runs: Sequence[Run]) -> Any:
    """A bar for each peer of each workload, on a logarithmic axis. Its whisker spans the extremes of the rounds."""
    panels = [(run, rows) for run in runs if (rows := [row for row in worst_first(run.results) if row.ratios])]
    if not panels:
        return None
    heights = [0.16 * _stack([len(row.peers) for row in rows])[1] + 0.9 for _, rows in panels]
    with matplotlib.rc_context(STYLE):
        figure = Figure((9, sum(heights)), layout="constrained")
        every = figure.subplots(len(panels), squeeze=False, height_ratios=heights)[:, 0]
        for axes, (run, rows) in zip(every, panels, strict=True):
            _draw_ratios(axes, rows)
            axes.set_title(run.label, loc="left", fontweight="bold")
    return figure


def _draw_ratios(axes: Any, rows: Sequence[Row]) -> None:
    counts, ends = [len(row.peers) for row in rows], [1.0]
    colours = _colours(list(dict.fromkeys(peer.contender for row in rows for peer in row.peers)))
    for row, start in zip(rows, _stack(counts)[0], strict=True):
        assert row.timed
        for at, peer in enumerate(row.peers):
            value, y = row.ratios[peer.contender], start + at
            low, high = min(peer.seconds) / max(row.timed.seconds), max(peer.seconds) / min(row.timed.seconds)
            axes.barh(y, value - 1, 0.85, left=1, color=colours[peer.contender])
            axes.plot([low, high], [y, y], color="#222222", linewidth=0.7, marker="|", markersize=3)
            text, colour = f"{tables.ratio(value)} {peer.contender}", "#B00020" if value < 0.995 else "#222222"
            axes.annotate(
                text, (max(high, 1), y), (4, 0), textcoords="offset points", va="center", color=colour, size=8
            )
            ends += [low, high]
    axes.set_xscale("log")
    span = max(math.log(max(ends) / min(ends)), 0.7)
    axes.set_xlim(min(ends) * math.exp(-0.04 * span), min(ends) * math.exp(1.3 * span))
    axes.xaxis.set_major_locator(
        LogLocator(subs=(1,) if span > 7 else (1, 2, 5) if span > 1.5 else (1, 1.5, 2, 3, 5, 7))
    )
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}x"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.axvline(1, color="#222222", linewidth=0.8)
    axes.set_xlabel("tilebridge's speed over the peer's: right of 1x is faster")
    _label_groups(axes, [row.name + " (busy host)" * row.result.busy for row in rows], counts)


def scaling_curves(run: Run) -> Any:
    """For each series, every contender's rate against the size of the work."""
    timed = [each for each in run.results if each.series and (each.flops or each.bytes) and each.rows[0].timed]
    series = {name: [each for each in timed if each.series == name] for name in dict.fromkeys(r.series for r in timed)}
    if not (series := {name: results for name, results in series.items() if len(results) > 1}):
        return None
    across = min(len(series), 3)
    down = math.ceil(len(series) / across)
    colours = _colours(
        list(dict.fromkeys(each.contender for result in timed for each in result.best if each.contender != BASE))
    )
    with matplotlib.rc_context(STYLE):
        figure = Figure((9 if across > 1 else 5, 3 * down), layout="constrained")
        for at, (name, results) in enumerate(series.items()):
            axes, unit = figure.add_subplot(down, across, at + 1), "FLOP" if results[0].flops else "B"
            for contender, colour in colours.items():
                found = [(r.flops or r.bytes, t) for r in results for t in r.best if t.contender == contender]
                points = [(work, [work / each for each in (t.median, *t.seconds)]) for work, t in found if t.seconds]
                if points:
                    works, rates = zip(*sorted(points), strict=True)
                    look = {"linewidth": 2, "zorder": 3} if contender in OWN else {"linewidth": 1, "linestyle": "--"}
                    axes.plot(works, [each[0] for each in rates], marker=".", color=colour, label=contender, **look)
                    axes.fill_between(works, [*map(min, rates)], [*map(max, rates)], color=colour, alpha=0.15, lw=0)
            axes.set(xscale="log", title=name, ylim=(0, None))
            sizes = sorted(each.flops or each.bytes for each in results)
            axes.set_xticks(sorted({sizes[0], sizes[len(sizes) // 2], sizes[-1]}))
            axes.xaxis.set_major_formatter(EngFormatter(unit, places=0))
            axes.minorticks_off()
            axes.yaxis.set_major_formatter(EngFormatter(f"{unit}/s"))
            axes.grid()
            axes.legend(fontsize=7)
    return figure


def roofline_shares(runs: Sequence[Run]) -> Any:
    """For each workload, a bar for each device."""
    shares: dict[str, dict[str, float]] = {}
    for run in runs:
        for row in (row for result in run.results for row in result.rows):
            if row.share:
                shares.setdefault(row.name, {})[run.label] = row.share
    if not shares:
        return None
    shares = dict(sorted(shares.items(), key=lambda item: min(item[1].values())))
    counts = [len(each) for each in shares.values()]
    colours = _colours([run.label for run in runs if any(run.label in each for each in shares.values())])
    starts, height = _stack(counts)
    with matplotlib.rc_context(STYLE):
        figure = Figure((9, 0.13 * height + 0.2 * len(colours) + 0.9), layout="constrained")
        axes, keys = figure.subplots(), {}
        for start, devices in zip(starts, shares.values(), strict=True):
            for at, (label, share) in enumerate(devices.items()):
                keys[label] = axes.barh(start + at, share, 0.9, color=colours[label])
                axes.bar_label(keys[label], [f"{share:.0%}"], padding=3, size=8)
        axes.axvline(1, color="#222222", linewidth=0.8, zorder=0.8)
        axes.set_xlim(0, 1.08 * max(1, *(max(each.values()) for each in shares.values())))
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        _label_groups(axes, list(shares), counts)
        figure.legend(keys.values(), keys.keys(), loc="outside upper left")
    return figure
