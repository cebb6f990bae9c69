"""Which target and device a kernel goes to, from the name that the user gave and the place of the arguments."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from types import SimpleNamespace

from tilebridge.core.errors import TargetError
from tilebridge.core.target import Target
from tilebridge.plugins import registry
from tilebridge.plugins.devices import HOST, Device, Place
from tilebridge.runtime import environment

SIMULATED = "sim:cuda:sm_90a"
"""Where kernels run when no backend has a device for them."""
OF_ARGUMENTS = "device"
"""The name of whatever target the arguments' device has, whatever the environment says."""


class SimulatorWarning(UserWarning):
    """Host arrays are running on the simulator because nothing else can take them."""


class WrongPlaceError(TargetError):
    """The arrays are somewhere that the target cannot reach."""


@dataclass(frozen=True)
class Destination:
    target: Target
    """What the kernel is lowered for."""
    interpreter: str = ""
    """The backend that runs the result on the host, if any."""

    @property
    def name(self) -> str:
        return f"{self.interpreter}:{self.target.name}" if self.interpreter else self.target.name


class TargetName(str):
    """A name with the attributes of TVM's target that TileLang's programs read."""

    __slots__ = ()

    @property
    def kind(self) -> SimpleNamespace:
        return SimpleNamespace(name=resolve(self).target.backend)

    @property
    def attrs(self) -> dict[str, object]:
        target = resolve(self).target
        return {"arch": target.arch, "thread_warp_size": target.lanes}


def requested(name: str | None) -> str | None:
    """The target that the user asked for, in the call or in the environment."""
    if name is not None and not isinstance(name, str):
        raise TargetError(f"a target is a name such as 'cuda:sm_90a', not {name!r}")
    name = environment.target() if name in (None, "auto") else name
    return None if name == "auto" else name


def resolve(name: str | None) -> Destination:
    """Needs no device where the name has an architecture. With no name at all: the best device present."""
    name = requested(name)
    if name is None or name == OF_ARGUMENTS:
        best = next((device for device in present() if device.place != HOST), None) or next(present(), None)
        return Destination(best.target) if best else resolve(SIMULATED)
    backend, _, rest = name.partition(":")
    if registry.interpreter(backend):
        if name.endswith(":"):
            raise TargetError(f"{name!r} names no target to simulate", hint=f"Write it as in {SIMULATED}.")
        target = registry.target(rest or SIMULATED.partition(":")[2])
        if not registry.simulable(target):
            raise TargetError(f"{target.name} has no threads to simulate", hint=f"Use {target.name}, or {SIMULATED}.")
        return Destination(target, backend)
    return Destination(registry.target(name))


def present() -> Iterator[Device]:
    """The devices of every backend that has its libraries and its driver."""
    for backend in registry.backends():
        with contextlib.suppress(TargetError):
            yield from registry.devices(backend)


def select(name: str | None, place: Place | None) -> tuple[Destination, Device]:
    """Where to run on arrays at `place`, which is None when there are no arrays."""
    name = requested(name)
    if name in (None, OF_ARGUMENTS) and place is not None:
        return for_place(place)
    destination = resolve(name)
    target = destination.target
    if destination.interpreter:
        devices: tuple[Device, ...] = (Device(target, f"the simulator of {target.name}"),)
    else:
        devices = registry.devices(target.backend)
    hint = f"To run it on the host, use the target sim:{target.name}."
    if not devices:
        raise TargetError(f"there is no {target.backend} device to run a kernel for {target.name}", hint=hint)
    reachable = [device for device in devices if place in (None, device.place)]
    if not reachable:
        raise WrongPlaceError(f"{destination.name} runs on {describe_place(devices[0].place)}")
    if name == target.backend:
        return Destination(reachable[0].target), reachable[0]
    for device in reachable:
        if device.target == target or target.name in device.also_runs:
            return destination, device
    own = reachable[0].target.name
    raise TargetError(f"{reachable[0].name} ({own}) cannot run code for {target.name}", hint=f"Use {own}. {hint}")


def for_place(place: Place) -> tuple[Destination, Device]:
    causes = []
    # Asking a GPU's backend starts its driver, which host arrays have no use for.
    for backend in [name for name in registry.backends() if (name == "cpu") == (place == HOST)]:
        try:
            for device in registry.devices(backend):
                if device.place == place:
                    return Destination(device.target), device
        except TargetError as error:
            causes.append(f"{backend}: {error.message}. {error.hint}")
    if place != HOST:
        raise TargetError(f"no backend can run on {describe_place(place)}", hint="\n".join(causes))
    _warn_once()
    return select(SIMULATED, place)


@functools.cache
def _warn_once() -> None:
    message = (
        "host arrays run on the simulator, which is slow. For native code: pip install 'tilebridge[cpu]'. "
        f"Choose the simulator with target={SIMULATED!r} or TILEBRIDGE_TARGET to silence this warning."
    )
    warnings.warn(message, SimulatorWarning, stacklevel=2)


def describe_place(place: Place) -> str:
    kind = {2: "CUDA device", 10: "ROCm device"}.get(place.kind, f"DLPack device type {place.kind}, number")
    return "the host" if place == HOST else f"{kind} {place.ordinal}"
