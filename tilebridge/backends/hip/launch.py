"""Loads a code object, and launches its kernels."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilebridge.backends.hip import driver
from tilebridge.backends.hip.memory import HipDriver
from tilebridge.core.errors import ResourceError
from tilebridge.core.ir.dtypes import DTYPES
from tilebridge.plugins.devices import POINTER, Device, Entry, Launch, Launcher
from tilebridge.plugins.drivers import Module, load_module
from tilebridge.runtime.arrays import current_stream

_MOST_THREADS = (1 << 32) - 1
"""Along the first axis of a grid: a dispatch packet counts threads, not blocks."""
_HEADER = struct.Struct("=6Q")
"""What `hipModuleLaunchKernel` takes as `extra`: 1, the buffer, 2, the address of its size, and 3. Then the size."""


def load(device: Device, image: bytes, entries: Sequence[Entry]) -> list[Launcher]:
    module = load_module(HipDriver(device), image, current_stream(device.place))
    with module.driver.current():
        functions = [driver.call("hipModuleGetFunction", module.value, entry.symbol.encode()) for entry in entries]
    return [_Launcher(module, function, entry) for function, entry in zip(functions, entries, strict=True)]


class _Launcher:
    """Arguments lie as in a C structure. A launch's block is written once and only read afterwards, by any thread."""

    def __init__(self, module: Module, function: Any, entry: Entry) -> None:
        self.module = module
        self.function = function
        self.entry = entry
        fields = [("", np.uint64 if kind == POINTER else DTYPES[kind].numpy) for kind in entry.types]
        self.layout = np.dtype(fields, align=True)
        self.size = max(
            (offset + dtype.itemsize for dtype, offset, *_ in (self.layout.fields or {}).values()), default=0
        )
        self.block_type = ctypes.c_uint64 * (_HEADER.size // 8 + -(-self.layout.itemsize // 8) + 1)
        self.alone = driver.call("hipGetDeviceCount") == 1

    def __call__(self, grid: tuple[int, int, int], arguments: Sequence[Any], /) -> Launch:
        threads, symbol = self.entry.threads, self.entry.symbol
        if grid[0] * threads > _MOST_THREADS:
            message = f"{grid[0]} blocks of {threads} threads exceed the {_MOST_THREADS} threads of a grid's first axis"
            raise ResourceError(message, hint="Give each block more work, or use a second axis.")
        block = self.block_type()
        extra = ctypes.addressof(block)
        _HEADER.pack_into(block, 0, 1, extra + _HEADER.size, 2, extra + _HEADER.size - 8, 3, self.size)
        if arguments:
            np.frombuffer(memoryview(block), self.layout, 1, _HEADER.size)[0] = tuple(arguments)
        api, module, ordinal, alone = driver.api(), self.module, self.module.driver.ordinal, self.alone
        # LDS is part of the code object, so none is asked for here.
        launch_kernel, fixed = api.hipModuleLaunchKernel, (self.function, *grid, threads, 1, 1, 0)

        def launch(stream: int, _owned: object = block) -> None:
            if stream:
                module.before_launch(stream)
            if alone or api.hipGetDevice()[1] == ordinal:
                (status,) = launch_kernel(*fixed, stream, None, extra)
            else:
                with driver.current(ordinal):
                    (status,) = launch_kernel(*fixed, stream, None, extra)
            if status:
                raise driver.failure(f"launching {symbol}", status)

        return launch
