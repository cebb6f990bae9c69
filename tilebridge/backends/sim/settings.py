"""The settings of the simulator. They apply to the calls within a `with configure(...)` block."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import numbers
from collections.abc import Iterator
from typing import Any

from tilebridge.backends.sim.profile import Profile
from tilebridge.core.errors import ArgumentError


@dataclasses.dataclass(frozen=True)
class Settings:
    seed: int = 0
    """Decides the schedule. With 0, waves stay together wherever they can, which is fastest; other seeds part them."""
    checks: bool = True
    """Looks for races, early uses, missing fences and uninitialised reads. The other checks are always made."""
    step_limit: int = 100_000
    """The most iterations that a thread may spend in one run of a `while` loop."""
    units: int = 3
    """The number of multiprocessors that a persistent kernel is told of."""
    resident_threads: int | None = None
    """How many threads run at once. Later blocks start when these have ended. None chooses by the kernel."""
    profile: Profile | None = None
    """Receives the counts of memory accesses."""

    def __post_init__(self) -> None:
        for name, least in (("seed", 0), ("step_limit", 1), ("units", 1), ("resident_threads", 1)):
            value = getattr(self, name)
            is_automatic = name == "resident_threads" and value is None
            if not (is_automatic or (isinstance(value, numbers.Integral) and int(value) >= least)):
                raise ArgumentError(f"the simulator's {name} must be an integer of at least {least}, not {value!r}")
        if self.checks not in (True, False):
            raise ArgumentError(f"the simulator's checks must be True or False, not {self.checks!r}")
        if not isinstance(self.profile, Profile | None):
            hint = "Make a sim.Profile(), pass it here, and print it after the calls."
            raise ArgumentError(f"the simulator's profile must be a Profile, not {self.profile!r}", hint=hint)


_current: contextvars.ContextVar[Settings] = contextvars.ContextVar("settings")


def current() -> Settings:
    return _current.get(Settings())


@contextlib.contextmanager
def configure(**changes: Any) -> Iterator[Settings]:
    """Changes fields of `Settings` for the calling thread."""
    known = [field.name for field in dataclasses.fields(Settings)]
    if unknown := sorted(changes.keys() - known):
        raise ArgumentError(f"the simulator has no setting {unknown[0]!r}", hint=f"It has: {', '.join(known)}.")
    token = _current.set(dataclasses.replace(current(), **changes))
    try:
        yield current()
    finally:
        _current.reset(token)
