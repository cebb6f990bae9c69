"""Results as a table, and as JSON."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
import platform
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path

from rich.table import Table

from tilebridge.bench.workload import OURS, Result, Timing
from tilebridge.core.errors import ArgumentError
from tilebridge.plugins import registry
from tilebridge.plugins.devices import Device
from tilebridge.runtime.destinations import Destination

FORMAT = 1


def describe_machine(destination: Destination, device: Device, quick: bool) -> dict[str, str]:
    found = {"device": device.name, "target": destination.name, "sizes": "quick" if quick else "full"}
    if not destination.interpreter:
        found |= {"driver": device.driver, "toolchain": registry.hook.tilebridge_toolchain(target=device.target) or ""}
    for package in ("tilebridge", "torch", "triton", "tilelang"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found | {"python": platform.python_version()}


def save(path: Path, machine: Mapping[str, str], results: Sequence[Result]) -> None:
    """Replaces the file in one step, so that an interrupted run leaves its results so far."""
    rows = [dataclasses.asdict(result) | {"ratios": result.ratios} for result in results]
    draft = path.with_name(f".{path.name}.tmp")
    try:
        draft.write_text(json.dumps({"format": FORMAT, "machine": machine, "results": rows}, indent=1))
        draft.replace(path)
    except OSError as error:
        raise ArgumentError(f"the results cannot be saved to {path}: {error.strerror}") from None


def _time(timing: Timing) -> str:
    unit, scale = next(((u, s) for u, s in (("s", 1), ("ms", 1e3)) if timing.median * s >= 0.1), ("us", 1e6))
    return f"{timing.median * scale:.3g} {unit} ±{50 * timing.spread:.0f}%"


def _rate(result: Result, timing: Timing) -> str:
    if result.flops:
        return f"{result.flops / timing.median / 1e12:.0f} TFLOP/s"
    return f"{result.bytes / timing.median / 1e12:.2f} TB/s" if result.bytes else ""


def _peers(result: Result) -> str:
    ratios = result.ratios
    return ", ".join(
        f"{ratios[t.contender]:.2f}x {t.contender} ({_time(t)})" for t in result.best if t.contender in ratios
    )


def _ours(result: Result) -> str:
    ours = result.ours
    if ours is None:
        return "failed"
    return _time(ours) if ours.seconds else "right, not timed"


def progress(result: Result) -> str:
    lines = [f"{result.name}: {_ours(result)} {_peers(result)}".rstrip()]
    lines += [f"  FAILED {failure}" for failure in result.failures]
    others = [each for each in result.tried if each.error and each.contender != OURS]
    return "\n".join([*lines, *(f"  {each.contender} {each.config} failed: {each.error[:300]}" for each in others)])


def table(results: Sequence[Result]) -> Table:
    """Failures come first, and then the worst ratio."""
    rows = Table("workload", "worst", OURS, "rate", "our speed over each peer's (its time)", box=None)
    for result in sorted(results, key=lambda each: (not each.failures, min(each.ratios.values(), default=math.inf))):
        worst = f"{min(result.ratios.values()):.2f}x" if result.ratios else ""
        rate = _rate(result, result.ours) if result.ours and result.ours.seconds else ""
        rows.add_row(result.name + " (FAILED)" * bool(result.failures), worst, _ours(result), rate, _peers(result))
    return rows
