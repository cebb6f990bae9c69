"""What a run of the suite is asked to do. It travels to every worker."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tilebridge.bench.contenders import LANGUAGES


@dataclass(frozen=True)
class Settings:
    pattern: str = ""
    """A regular expression that a workload's name must match somewhere."""
    targets: Sequence[str] = ()
    quick: bool = False
    files: Sequence[str] = ()
    """Modules, or absolute paths of Python files, whose workloads replace the installed ones."""
    languages: Sequence[str] = tuple(LANGUAGES)
    tilelang: bool | None = None
    """None makes it a peer on accelerators, where it is installed."""
    tilelang_python: str | None = None
    """The interpreter of an environment that has TileLang, if ours has not."""
    time_compiles: bool = False
    """Whether compilations are timed even for a target that has no device here."""
    peaks: Mapping[str, float] = field(default_factory=dict)
    """Replaces the measured roofline: `bytes` per second, and FLOP/s by the name of a dtype."""
    output: Path | None = None
    scheduler: str | None = None
    timeout: float = 45
    """The seconds for each step of a workload: compiling it, checking it, and each round of timing."""
