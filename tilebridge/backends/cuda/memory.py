"""Device memory for users with no array library, and timing by events."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any

from tilebridge.backends.cuda import driver
from tilebridge.plugins.devices import Allocation, Device


class _Handle:
    """Owns an object of the driver. The driver frees what is left at exit."""

    def __init__(self, value: Any, release: Callable[[Any], None]) -> None:
        self.value = value
        weakref.finalize(self, release, value).atexit = False

    @property
    def address(self) -> int:
        return int(self.value)


def _release(ordinal: int, function: str, value: Any) -> None:
    # After a kernel's fault every call fails, and the user hears of it from a call of their own.
    with contextlib.suppress(driver.DriverError), driver.current(ordinal):
        driver.call(function, value)


class DeviceMemory:
    def __init__(self, device: Device) -> None:
        self.ordinal = device.place.ordinal

    def allocate(self, size: int) -> Allocation:
        with driver.current(self.ordinal):
            pointer = driver.call("cuMemAlloc", size)
        # cuMemFree waits for the work that uses the memory.
        return _Handle(pointer, functools.partial(_release, self.ordinal, "cuMemFree"))

    def upload(self, address: int, host_address: int, size: int) -> None:
        self._copy("cuMemcpyHtoD", address, host_address, size)

    def download(self, host_address: int, address: int, size: int) -> None:
        self._copy("cuMemcpyDtoH", host_address, address, size)

    def _copy(self, function: str, dest: int, source: int, size: int) -> None:
        # A copy is ordered with the default stream alone, and one from pageable memory may return before it lands.
        with driver.current(self.ordinal):
            driver.call("cuCtxSynchronize")
            driver.call(function, dest, source, size)
            driver.call("cuCtxSynchronize")


class EventTimer:
    def __init__(self, device: Device) -> None:
        self.device = device
        self.ordinal = device.place.ordinal

    def mark(self, stream: int) -> _Handle:
        with driver.current(self.ordinal):
            event = _Handle(
                driver.call("cuEventCreate", 0), functools.partial(_release, self.ordinal, "cuEventDestroy")
            )
            driver.call("cuEventRecord", event.value, stream)
        return event

    def seconds(self, start: Any, end: Any) -> float:
        with driver.current(self.ordinal):
            driver.call("cuEventSynchronize", end.value)
            return float(driver.call("cuEventElapsedTime", start.value, end.value)) / 1e3

    @functools.cached_property
    def _filler(self) -> tuple[Allocation, int]:
        size = max(256 << 20, 4 * driver.attribute(self.ordinal, "L2_CACHE_SIZE"))
        return DeviceMemory(self.device).allocate(size), size

    def flush_cache(self, stream: int) -> None:
        filler, size = self._filler
        with driver.current(self.ordinal):
            driver.call("cuMemsetD32Async", filler.address, 0, size // 4, stream)
