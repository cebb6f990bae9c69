"""Loads a cubin, and launches its kernels.

The argument block of a launch is written once and only read afterwards, so any number of threads may share it.
"""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilebridge.backends.cuda import driver
from tilebridge.backends.cuda.memory import CudaDriver
from tilebridge.core.errors import ResourceError
from tilebridge.core.ir.dtypes import DTYPES
from tilebridge.plugins.devices import DESCRIPTOR, POINTER, Device, Entry, Launch, Launcher, TensorMap
from tilebridge.plugins.drivers import Module, load_module
from tilebridge.runtime.arrays import current_stream
from tilebridge.runtime.memo import remember

_SLOT = 8
# Bulk reductions compute in the map's type. For the types without a name of their own, a map only moves bits.
_MAP_TYPES = {"float16", "bfloat16", "float32", "float64", "int32", "int64"}
_CONFIG = struct.Struct("=7I4xQQI4x")
"""cuda.h's CUlaunchConfig: the grid, the block, shared bytes, the stream, and the attributes with their count."""
_WRONG_CONTEXT = ("CUDA_ERROR_INVALID_CONTEXT", "CUDA_ERROR_INVALID_HANDLE")


def load(device: Device, image: bytes, entries: Sequence[Entry]) -> list[Launcher]:
    for entry in entries:
        if entry.shared_bytes > device.target.shared_bytes:
            raise ResourceError(
                f"the kernel needs {entry.shared_bytes} bytes of shared memory, "
                f"and a block of {device.name} has {device.target.shared_bytes}",
                hint=f"Compile it for {device.target.name}, or use smaller tiles.",
            )
    limit = driver.api().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    launchers: list[Launcher] = []
    module = load_module(CudaDriver(device), image, current_stream(device.place))
    with module.driver.current():
        for entry in entries:
            function = driver.call("cuModuleGetFunction", module.value, entry.symbol.encode())
            if entry.shared_bytes:
                driver.call("cuFuncSetAttribute", function, limit, entry.shared_bytes)
            launchers.append(_Launcher(module, function, entry))
    return launchers


@functools.lru_cache(maxsize=4096)
def _encode(ordinal: int, tensor: TensorMap) -> Any:
    api = driver.api()
    dtype = tensor.dtype.upper() if tensor.dtype in _MAP_TYPES else f"UINT{DTYPES[tensor.dtype].bits}"
    swizzle = f"{tensor.swizzle}B" if tensor.swizzle else "NONE"
    arguments = (
        getattr(api.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{dtype}"),
        len(tensor.shape),
        tensor.address,
        [api.cuuint64_t(extent) for extent in tensor.shape],
        # One axis has no strides, but the driver refuses a null array.
        [api.cuuint64_t(stride) for stride in tensor.strides or (0,)],
        [api.cuuint32_t(extent) for extent in tensor.box],
        [api.cuuint32_t(1) for _ in tensor.box],
        api.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(api.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
        api.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        api.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    status, encoded = api.cuTensorMapEncodeTiled(*arguments)
    if status:  # A fresh thread has no context.
        with driver.current(ordinal):
            status, encoded = api.cuTensorMapEncodeTiled(*arguments)
    if status:
        driver.check(f"cuTensorMapEncodeTiled of {tensor}", status)
    return encoded


def _slot(kind: str) -> tuple[str, Callable[[Any], Any] | None]:
    """The `struct` format of an argument's slot, and what its value must go through first.

    The driver reads as many bytes as the parameter has from the start of the slot: the low ones, on these hosts.
    """
    if kind in (POINTER, DESCRIPTOR, "uint64"):
        return "Q", None
    if not DTYPES[kind].is_float:
        return "q", None
    dtype = DTYPES[kind].numpy
    return "8s", lambda value: np.asarray(value, dtype).tobytes()


@functools.cache
def _launch_kernel() -> Callable[..., int]:
    """cuLaunchKernelEx, for arguments that are converted already. The bindings convert theirs at each call."""
    flags = driver.api().CUdriverProcAddress_flags.CU_GET_PROC_ADDRESS_LEGACY_STREAM
    function = ctypes.CFUNCTYPE(ctypes.c_int)(int(driver.call("cuGetProcAddress", b"cuLaunchKernelEx", 12000, flags)))
    function.argtypes = None  # type: ignore[assignment]
    return function


class _Launcher:
    """An argument block is the table of pointers that the driver takes, and then a slot for each value."""

    def __init__(self, module: Module, function: Any, entry: Entry) -> None:
        self.module, self.ordinal = module, module.driver.ordinal
        self.function = ctypes.c_void_p.from_param(int(function))
        self.entry = entry
        count = len(entry.types)
        slots = [_slot(kind) for kind in entry.types]
        self.layout = struct.Struct(f"={count}Q{''.join(code for code, _ in slots)}")
        self.block_type = ctypes.c_uint64 * max(2 * count, 1)
        self.converted = [(position, convert) for position, (_, convert) in enumerate(slots) if convert]
        self.descriptors = [position for position, kind in enumerate(entry.types) if kind == DESCRIPTOR]
        self.alone = driver.call("cuDeviceGetCount") == 1

    def __call__(self, grid: tuple[int, int, int], arguments: Sequence[Any], /) -> Launch:
        block = self.block_type()
        address = ctypes.addressof(block)
        values = list(arguments)
        size = _SLOT * len(values)
        table = list(range(address + size, address + 2 * size, _SLOT))
        owned = []
        for position, convert in self.converted:
            values[position] = convert(values[position])
        for position in self.descriptors:
            encoded = _encode(self.ordinal, values[position])
            owned.append(encoded)
            table[position], values[position] = encoded.getPtr(), 0
        self.layout.pack_into(block, 0, *table, *values)
        return self._launch(grid, ctypes.byref(block) if values else None, owned)

    def _launch(self, grid: tuple[int, int, int], table: object, owned: object) -> Launch:
        module, entry, ordinal, alone = self.module, self.entry, self.ordinal, self.alone
        by_stream: dict[int, Callable[[], int]] = {}

        def prepare(stream: int, _owned: object = owned) -> Callable[[], int]:
            config = _CONFIG.pack(*grid, entry.threads, 1, 1, entry.shared_bytes, stream, 0, 0)
            queue: Callable[[], int] = functools.partial(_launch_kernel(), config, self.function, table, None)
            return remember(by_stream, stream, queue, 64)

        def launch(stream: int) -> None:
            if stream:
                module.before_launch(stream)
            queue = by_stream.get(stream) or prepare(stream)
            # Asking for the current context costs a tenth of a launch. With one device, a launch in the wrong context
            # or in none fails and does nothing, so it is cheaper to try.
            if alone or int(driver.api().cuCtxGetCurrent()[1]) == int(driver.context(ordinal)):
                if not (code := queue()):
                    return
                if driver.api().CUresult(code).name not in _WRONG_CONTEXT:
                    driver.check(f"launching {entry.symbol}", driver.api().CUresult(code))
            with driver.current(ordinal):
                code = queue()
            driver.check(f"launching {entry.symbol}", driver.api().CUresult(code))

        return launch
