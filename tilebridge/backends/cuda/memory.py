"""CUDA's names for the calls behind device memory, events and modules."""

from __future__ import annotations

import contextlib
from typing import Any

from tilebridge.backends.cuda import driver
from tilebridge.plugins import drivers
from tilebridge.plugins.devices import Device


class CudaDriver(drivers.Driver):
    allocate, free = "cuMemAlloc", "cuMemFree"
    upload, download, fill_words = "cuMemcpyHtoD", "cuMemcpyDtoH", "cuMemsetD32Async"
    synchronise = "cuCtxSynchronize"
    create_event, destroy_event, record_event = "cuEventCreate", "cuEventDestroy", "cuEventRecord"
    await_event, milliseconds = "cuEventSynchronize", "cuEventElapsedTime"
    load_module, unload_module, capture_status = "cuModuleLoadData", "cuModuleUnload", "cuStreamIsCapturing"

    def call(self, name: str, *arguments: object) -> Any:
        return driver.call(name, *arguments)

    def current(self) -> contextlib.AbstractContextManager[None]:
        return driver.current(self.ordinal)

    def cache_bytes(self) -> int:
        return driver.attribute(self.ordinal, "L2_CACHE_SIZE")


class DeviceMemory(drivers.DeviceMemory):
    def __init__(self, device: Device) -> None:
        super().__init__(CudaDriver(device))


class EventTimer(drivers.EventTimer):
    def __init__(self, device: Device) -> None:
        super().__init__(CudaDriver(device))
