"""What the passes know of a machine: its limits, and the tables that its backend supplies."""

from __future__ import annotations

from collections.abc import Callable, Set
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tilebridge.core.ir import Atomic, AtomicOp, Body, DType, ShuffleMode, Space

if TYPE_CHECKING:
    from tilebridge.core.copy_engines import CopyEngine
    from tilebridge.core.matrix_units import MatrixUnit


@dataclass(frozen=True)
class Target:
    """A machine to compile for. A unit is one multiprocessor."""

    backend: str
    arch: str
    lanes: int
    shared_bytes: int
    """The most that one block can have."""
    shared_bytes_per_unit: int = 0
    reserved_shared_bytes: int = 0
    """What each resident block takes from its unit beyond its own."""
    usual_units: int = 1
    """How many a typical device has. Only choices of speed depend on it."""
    max_threads: int = 1024
    max_grid: tuple[int, int, int] = ((1 << 31) - 1, 65535, 65535)
    registers_per_unit: int = 65536
    registers_per_thread: int = 255
    vector_bytes: int = 16
    named_barriers: int = 0
    features: frozenset[str] = frozenset()
    """The backend's own words for what this architecture can do. The core never reads them."""
    threads_per_unit: int = 0
    blocks_per_unit: int = 0
    """With `threads_per_unit`, the most that are resident at once. 0 is unknown. They serve only reports."""

    @property
    def name(self) -> str:
        return f"{self.backend}:{self.arch}" if self.arch else self.backend


@dataclass(frozen=True)
class AtomicRule:
    """Atomics that a target has, at every order and scope.

    With no `lower`, the backend's emitter prints the `Atomic` as it is. Otherwise `lower` rewrites it, at thread level,
    into statements that the emitter can print.
    """

    ops: Set[AtomicOp]
    dtypes: Set[DType]
    spaces: Set[Space]
    widths: tuple[int, ...] = (1,)
    lower: Callable[[Atomic], Body] | None = None


@dataclass(frozen=True)
class ShuffleRule:
    """Shuffles that the backend's emitter prints. The core splits or widens other dtypes to `bits`."""

    modes: Set[ShuffleMode]
    bits: int = 32


@dataclass(frozen=True)
class Machine:
    """A target with its tables. Each is in order of preference, and the core has a fallback for an empty one."""

    target: Target
    atomics: tuple[AtomicRule, ...] = ()
    shuffles: tuple[ShuffleRule, ...] = ()
    copy_engines: tuple[CopyEngine, ...] = ()
    matrix_units: tuple[MatrixUnit, ...] = ()
