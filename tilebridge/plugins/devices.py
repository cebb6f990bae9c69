"""What a backend hands to the runtime: devices, binaries, launchers, memory and timers.

Addresses and streams are plain integers. Stream 0 is the device's default stream.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

from tilebridge.core.ir import Buffer, Lowered, Var
from tilebridge.core.ir.ops import Array
from tilebridge.core.target import Target


class Place(NamedTuple):
    """Where an array's memory is, as DLPack numbers it: a `DLDeviceType` and an ordinal."""

    kind: int
    ordinal: int


HOST = Place(1, 0)


@dataclass(frozen=True)
class Device:
    target: Target
    """The device's own architecture."""
    name: str
    place: Place = HOST
    units: int = 1
    """The number of multiprocessors."""
    also_runs: frozenset[str] = frozenset()
    """The names of other targets whose source, compiled for `target`, runs here."""
    driver: str = ""
    """The driver's version, for reports."""


@dataclass(frozen=True)
class Function:
    """One kernel of a binary, with the resources that the device's compiler gave it. None means not reported."""

    symbol: str
    registers: int | None = None
    spilled_bytes: int | None = None
    remarks: tuple[str, ...] = ()
    """What the device's compiler said about its speed."""


@dataclass(frozen=True)
class Binary:
    image: bytes
    functions: tuple[Function, ...]
    """One for each of `Lowered.kernels`."""
    assembly: str = ""


POINTER = "pointer"
DESCRIPTOR = "descriptor"


@dataclass(frozen=True)
class Entry:
    """How to call one kernel of a binary."""

    symbol: str
    threads: int
    shared_bytes: int
    types: tuple[str, ...]
    """For each argument: `POINTER`, `DESCRIPTOR`, or the name of a scalar's dtype."""


class TensorMap(NamedTuple):
    """A `Descriptor` with its expressions evaluated. `dtype` is the name of the elements' type."""

    address: int
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    swizzle: int


Launch: TypeAlias = Callable[[int], None]
"""Queues one kernel on a stream. The runtime keeps it, and calls it again from any thread, also several at once."""


class Launcher(Protocol):
    def __call__(self, grid: tuple[int, int, int], arguments: Sequence[int | float | TensorMap], /) -> Launch:
        """Packs the arguments, which match `Entry.types`. The grid is not empty, and within the target's limits."""


class Allocation(Protocol):
    """Device memory that lasts as long as this object, and until the work queued on it is done."""

    @property
    def address(self) -> int: ...


class Memory(Protocol):
    """Each method returns when its work, and all that was queued on the device before, is done."""

    def allocate(self, size: int) -> Allocation:
        """At least one byte, aligned to 256."""

    def upload(self, address: int, host_address: int, size: int) -> None: ...

    def download(self, host_address: int, address: int, size: int) -> None: ...


class Timer(Protocol):
    def mark(self, stream: int) -> object:
        """Queues a reading of the device's clock."""

    def seconds(self, start: object, end: object) -> float:
        """Waits for the second mark, and gives the time between the two."""

    def flush_cache(self, stream: int) -> None:
        """Queues work that evicts everything from the device's last-level cache."""


class HostTimer:
    """For a device whose launches have finished when they return."""

    def mark(self, stream: int) -> object:
        return time.perf_counter()

    def seconds(self, start: Any, end: Any) -> float:
        return float(end - start)

    def flush_cache(self, stream: int) -> None:
        """The host's caches are left as they are."""


class Interpreter(Protocol):
    """Runs the thread level of another backend's target on the host, with no source and no binary."""

    def __call__(self, target: Target, lowered: Lowered, values: Mapping[Buffer | Var, Array | int | float], /) -> None:
        """Runs every kernel in order. `target` is the one that was lowered for.

        `values` has each of the program's parameters, sizes and scratch buffers. A buffer's is a writable view of the
        caller's memory with one axis, from its first element to its last, so that thread-level offsets index it.
        """
