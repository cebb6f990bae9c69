"""The CUDA driver: its errors, its devices, and their primary contexts, which PyTorch uses too."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

from tilebridge.backends.cuda import bindings
from tilebridge.backends.cuda.targets import TARGETS, capability
from tilebridge.core.errors import ResourceError, TargetError
from tilebridge.core.target import Target
from tilebridge.plugins.devices import Device, Place

_DLPACK_CUDA = 2
_HINTS = {
    "CUDA_ERROR_OUT_OF_MEMORY": "Free some device memory, or use smaller tensors.",
    "CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES": "Use fewer threads or smaller tiles.",
}


class DriverError(TargetError):
    """The driver refused a call. It also reports here the fault of an earlier kernel."""


def api() -> Any:
    return bindings.module("driver")


def check(name: str, status: Any) -> None:
    if not status:
        return
    message = f"{name} failed with {status.name}"
    raise ResourceError(message, hint=_HINTS[status.name]) if status.name in _HINTS else DriverError(message)


def call(name: str, *arguments: object) -> Any:
    """Calls a function of the driver, and returns its result if it has one."""
    status, *results = getattr(api(), name)(*arguments)
    check(name, status)
    return results[0] if results else None


@functools.cache
def devices() -> tuple[Device, ...]:
    driver = api()
    try:
        (status,) = driver.cuInit(0)
    except (RuntimeError, OSError) as error:
        raise TargetError(
            "there is no NVIDIA driver", hint="Running CUDA kernels needs a GPU and its driver."
        ) from error
    if status == driver.CUresult.CUDA_ERROR_NO_DEVICE:
        return ()
    check("cuInit", status)
    found = [_describe(ordinal) for ordinal in range(call("cuDeviceGetCount"))]
    return tuple(device for device in found if device)


def attribute(ordinal: int, name: str) -> int:
    key = getattr(api().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(call("cuDeviceGetAttribute", key, call("cuDeviceGet", ordinal)))


def _describe(ordinal: int) -> Device | None:
    """None for a device older than every target."""
    level = 10 * attribute(ordinal, "COMPUTE_CAPABILITY_MAJOR") + attribute(ordinal, "COMPUTE_CAPABILITY_MINOR")
    older = [target for target in TARGETS.values() if capability(target) <= level]
    if not older:
        return None
    target = older[-1] if capability(older[-1]) == level else _unlisted(ordinal, level, older)
    name = call("cuDeviceGetName", 256, call("cuDeviceGet", ordinal)).partition(b"\0")[0].decode()
    major, minor = divmod(call("cuDriverGetVersion") // 10, 100)
    return Device(
        target,
        name,
        Place(_DLPACK_CUDA, ordinal),
        attribute(ordinal, "MULTIPROCESSOR_COUNT"),
        frozenset(other.name for other in older if other.features <= target.features),
        f"CUDA {major}.{minor}",
    )


def _unlisted(ordinal: int, level: int, older: list[Target]) -> Target:
    """An architecture with no row of its own has the portable features of the one before, and the device's limits."""
    return dataclasses.replace(
        next(target for target in reversed(older) if not target.arch.endswith("a")),
        arch=f"sm_{level}",
        shared_bytes=attribute(ordinal, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        shared_bytes_per_unit=attribute(ordinal, "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR"),
    )


@functools.cache
def context(ordinal: int) -> Any:
    return call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", ordinal))


@contextlib.contextmanager
def current(ordinal: int) -> Iterator[None]:
    """Makes a device current on this thread, and allows calls that a graph capture in progress would forbid."""
    call("cuCtxPushCurrent", context(ordinal))
    try:
        mode = call("cuThreadExchangeStreamCaptureMode", api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        try:
            yield
        finally:
            api().cuThreadExchangeStreamCaptureMode(mode)
    finally:
        api().cuCtxPopCurrent()
