"""`Memory`, `Timer` and loaded modules for a backend whose driver has the usual calls."""

from __future__ import annotations

import abc
import contextlib
import functools
import weakref
from dataclasses import dataclass
from typing import Any

from tilebridge.core import forks
from tilebridge.core.errors import TargetError, TileError
from tilebridge.plugins.devices import Allocation, Device

_UNLOADED_TOGETHER = 16
"""Unloading waits for the device, so it is done seldom."""


class Driver(abc.ABC):
    """One device's driver. Each attribute names a function, and its comment gives the arguments."""

    allocate: str  # size
    free: str  # pointer. It waits for the work that uses the memory.
    upload: str  # address, host address, size
    download: str  # host address, address, size
    fill_words: str  # address, value, count of 32-bit words, stream
    synchronise: str
    create_event: str  # flags
    destroy_event: str  # event
    record_event: str  # event, stream
    await_event: str  # event
    milliseconds: str  # start, end
    load_module: str  # image
    unload_module: str  # module
    capture_status: str  # stream. It gives 0 unless a graph is being captured there.

    def __init__(self, device: Device) -> None:
        self.ordinal = device.place.ordinal

    @abc.abstractmethod
    def call(self, name: str, *arguments: object) -> Any:
        """The function's result. A failure is a `TargetError`, or a `ResourceError` where memory ran out."""

    @abc.abstractmethod
    def current(self) -> contextlib.AbstractContextManager[None]:
        """Makes the device current on this thread."""

    @abc.abstractmethod
    def cache_bytes(self) -> int:
        """The size of the device's last-level cache."""

    def is_capturing(self, stream: int) -> bool:
        """True also where the driver cannot tell. No graph is captured on the default stream."""
        try:
            return bool(stream and self.call(self.capture_status, stream))
        except TargetError:
            return True


class _Handle:
    """Owns an object of the driver. The driver frees what is left at exit."""

    def __init__(self, driver: Driver, value: Any, release: str) -> None:
        self.value = value
        weakref.finalize(self, _release, driver, release, value).atexit = False

    @property
    def address(self) -> int:
        return int(self.value)


def _release(driver: Driver, function: str, value: Any) -> None:
    # After a kernel's fault every call fails, and the user hears of it from a call of their own.
    with contextlib.suppress(TargetError), driver.current():
        driver.call(function, value)


class DeviceMemory:
    def __init__(self, driver: Driver) -> None:
        self.driver = driver

    def allocate(self, size: int) -> Allocation:
        driver = self.driver
        with driver.current():
            return _Handle(driver, driver.call(driver.allocate, size), driver.free)

    def upload(self, address: int, host_address: int, size: int) -> None:
        self._copy(self.driver.upload, address, host_address, size)

    def download(self, host_address: int, address: int, size: int) -> None:
        self._copy(self.driver.download, host_address, address, size)

    def _copy(self, function: str, dest: int, source: int, size: int) -> None:
        # A copy is ordered with the default stream alone, and one from pageable memory may return before it lands.
        driver = self.driver
        with driver.current():
            driver.call(driver.synchronise)
            driver.call(function, dest, source, size)
            driver.call(driver.synchronise)


class EventTimer:
    def __init__(self, driver: Driver) -> None:
        self.driver = driver

    def mark(self, stream: int) -> _Handle:
        driver = self.driver
        with driver.current():
            event = _Handle(driver, driver.call(driver.create_event, 0), driver.destroy_event)
            driver.call(driver.record_event, event.value, stream)
        return event

    def seconds(self, start: Any, end: Any) -> float:
        driver = self.driver
        with driver.current():
            driver.call(driver.await_event, end.value)
            return float(driver.call(driver.milliseconds, start.value, end.value)) / 1e3

    @functools.cached_property
    def _filler(self) -> tuple[Allocation, int]:
        size = max(256 << 20, 4 * self.driver.cache_bytes())
        return DeviceMemory(self.driver).allocate(size), size

    def flush_cache(self, stream: int) -> None:
        filler, size = self._filler
        with self.driver.current():
            self.driver.call(self.driver.fill_words, filler.address, 0, size // 4, stream)


class Module:
    """A loaded binary. It stays loaded while this object lives, so each launch that needs it must hold it."""

    def __init__(self, driver: Driver, value: Any) -> None:
        self.driver, self.value = driver, value
        self.is_captured = False

    def before_launch(self, stream: int) -> None:
        """A graph may outlive every object of ours, so a module that was captured in one stays for good."""
        if not self.is_captured and self.driver.is_capturing(stream):
            self.is_captured = True
            _captured.append(self)


@dataclass
class _Loaded:
    value: Any
    image: bytes
    """A driver may read it long after loading."""
    user: weakref.ref[Module]


_captured: list[Module] = []
_loaded: dict[tuple[type[Driver], int], dict[bytes, _Loaded]] = {}
_loading = forks.lock()


def load_module(driver: Driver, image: bytes, stream: int) -> Module:
    """Equal images share a module. `stream` is the one that the caller works on.

    Only a later load unloads those that are no longer held. So the garbage collector never calls the driver, which
    could be in the middle of a capture or shut down.
    """
    with _loading, driver.current():
        modules = _loaded.setdefault((type(driver), driver.ordinal), {})
        if known := modules.get(image):
            module = known.user() or Module(driver, known.value)
            known.user = weakref.ref(module)
            return module
        unused = [each for each in modules.values() if each.user() is None]
        if len(unused) >= _UNLOADED_TOGETHER and not driver.is_capturing(stream):
            with contextlib.suppress(TileError):
                # This waits for launches in flight. Synchronising the device would also end another thread's capture.
                driver.call(driver.free, driver.call(driver.allocate, 1))
                for each in unused:
                    driver.call(driver.unload_module, modules.pop(each.image).value)
        module = Module(driver, driver.call(driver.load_module, image))
        modules[image] = _Loaded(module.value, image, weakref.ref(module))
        return module
