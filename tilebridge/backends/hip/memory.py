"""HIP's names for the calls behind device memory, events and modules."""

from __future__ import annotations

import contextlib
from typing import Any

from tilebridge.backends.hip import driver
from tilebridge.plugins.devices import Device, Memory, Timer
from tilebridge.plugins.drivers import DeviceMemory, Driver, EventTimer


class HipDriver(Driver):
    allocate, free = "hipMalloc", "hipFree"
    upload, download, fill_words = "hipMemcpyHtoD", "hipMemcpyDtoH", "hipMemsetD32Async"
    synchronise = "hipDeviceSynchronize"
    create_event, destroy_event, record_event = "hipEventCreateWithFlags", "hipEventDestroy", "hipEventRecord"
    await_event, milliseconds = "hipEventSynchronize", "hipEventElapsedTime"
    load_module, unload_module, capture_status = "hipModuleLoadData", "hipModuleUnload", "hipStreamIsCapturing"

    def call(self, name: str, *arguments: object) -> Any:
        return driver.call(name, *arguments)

    def current(self) -> contextlib.AbstractContextManager[None]:
        return driver.current(self.ordinal)

    def cache_bytes(self) -> int:
        # The last level is the Infinity Cache, of up to 256 MiB, which HIP does not report.
        return 256 << 20


def memory(device: Device) -> Memory:
    return DeviceMemory(HipDriver(device))


def timer(device: Device) -> Timer:
    return EventTimer(HipDriver(device))
