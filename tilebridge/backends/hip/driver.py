"""The HIP runtime, through hip-python: its errors and its devices."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Iterator
from typing import Any

from tilebridge.backends.hip.targets import TARGETS
from tilebridge.core.errors import ResourceError, TargetError
from tilebridge.plugins.devices import Device, Place

_DLPACK_ROCM = 10


@functools.cache
def api() -> Any:
    try:
        return importlib.import_module("hip").hip
    except (ImportError, AttributeError) as error:
        hint = "Install the extra: pip install 'tilebridge[hip]'."
        raise TargetError(f"running HIP kernels needs hip-python ({error})", hint=hint) from error


def failure(action: str, status: Any) -> Exception:
    """The runtime also reports here the fault of an earlier kernel."""
    message = f"{action} failed with {status.name}"
    if status == api().hipError_t.hipErrorOutOfMemory:
        return ResourceError(message, hint="Free some device memory, or use smaller tensors.")
    return TargetError(message)


def call(name: str, *arguments: object) -> Any:
    """Each function of hip-python returns its status, and then its result if it has one."""
    answer = getattr(api(), name)(*arguments)
    if answer[0]:
        raise failure(name, answer[0])
    return answer[-1]


@functools.cache
def devices() -> tuple[Device, ...]:
    """Those of known architectures. It is an error if there are only others."""
    try:
        status, count = api().hipGetDeviceCount()
    except RuntimeError as error:
        hint = "Running HIP kernels needs an AMD GPU and ROCm. Set ROCM_PATH if it is not in /opt/rocm."
        raise TargetError("ROCm's library libamdhip64.so was not found", hint=hint) from error
    if status == api().hipError_t.hipErrorNoDevice:
        return ()
    if status:
        raise failure("hipGetDeviceCount", status)
    found, unknown = [], []
    for ordinal in range(count):
        facts = properties(ordinal)
        name, arch = _text(facts.name), _text(facts.gcnArchName).partition(":")[0]
        if arch in TARGETS:
            major, minor = divmod(call("hipRuntimeGetVersion") // 100_000, 100)
            place, units = Place(_DLPACK_ROCM, ordinal), facts.multiProcessorCount
            found.append(Device(TARGETS[arch], name, place, units, driver=f"HIP {major}.{minor}"))
        else:
            unknown.append(f"{name} is a {arch}")
    if unknown and not found:
        raise TargetError(f"{'; '.join(unknown)}, which has no target", hint=f"There are {', '.join(TARGETS)}.")
    return tuple(found)


def properties(ordinal: int) -> Any:
    try:
        return call("hipGetDeviceProperties", ordinal)
    except TypeError:  # Before version 10, hip-python fills a structure of the caller's.
        facts = api().hipDeviceProp_t()
        call("hipGetDeviceProperties", facts, ordinal)
        return facts


def _text(field: str | bytes) -> str:
    return field.decode(errors="replace") if isinstance(field, bytes) else field


@contextlib.contextmanager
def current(ordinal: int) -> Iterator[None]:
    """Makes a device current on this thread."""
    before = call("hipGetDevice")
    call("hipSetDevice", ordinal)
    try:
        yield
    finally:
        api().hipSetDevice(before)
