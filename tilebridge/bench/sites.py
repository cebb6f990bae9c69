"""Where workloads run: a target with a device, a simulated one, or one that can only be compiled for."""

from __future__ import annotations

import contextlib
import platform
from dataclasses import dataclass
from importlib import metadata

from tilebridge.bench.results import COMPILED, HARDWARE, SIMULATED
from tilebridge.core.errors import TargetError
from tilebridge.plugins import registry
from tilebridge.plugins.devices import HOST, Device
from tilebridge.runtime import destinations
from tilebridge.runtime.destinations import Destination


@dataclass(frozen=True)
class Site:
    destination: Destination
    device: Device | None

    @classmethod
    def of(cls, target: str | None) -> Site:
        destination = destinations.resolve(target)
        try:
            return cls(*destinations.select(target, None))
        except TargetError:
            return cls(destination, None)

    @property
    def execution(self) -> str:
        return COMPILED if self.device is None else SIMULATED if self.destination.interpreter else HARDWARE

    @property
    def timed(self) -> bool:
        return self.execution == HARDWARE

    @property
    def on_host(self) -> bool:
        return self.device is not None and self.device.place == HOST

    def describe(self, quick: bool) -> dict[str, str]:
        found = {
            "device": self.device.name if self.device else "no device",
            "target": self.destination.name,
            "execution": self.execution,
            "sizes": "quick" if quick else "full",
            "driver": self.device.driver if self.device else "",
        }
        with contextlib.suppress(TargetError):
            # The rest may be a fingerprint that only the cache has a use for.
            toolchain = registry.hook.tilebridge_toolchain(target=self.destination.target) or ""
            found["toolchain"] = toolchain.partition("\n")[0][:80]
        found |= versions("tilebridge", "torch", "numpy", "triton") | {"python": platform.python_version()}
        return {key: value for key, value in found.items() if value}


def versions(*packages: str) -> dict[str, str]:
    found = {}
    for package in packages:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found
