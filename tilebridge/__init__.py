"""A GPU kernel compiler: tile programs enter one IR and leave through a backend plugin.

Each public name is imported when it is first used.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tilebridge.core.errors import TileError
    from tilebridge.math import cdiv, next_power_of_2
    from tilebridge.runtime.arrays import DeviceArray, to_device
    from tilebridge.runtime.cache import disable_cache, enable_cache
    from tilebridge.runtime.jit import jit
    from tilebridge.runtime.kernel import JITKernel, compile
    from tilebridge.runtime.pass_configs import PassConfigKey
    from tilebridge.runtime.profiler import TensorSupplyType

__all__ = [
    "DeviceArray",
    "JITKernel",
    "PassConfigKey",
    "TensorSupplyType",
    "TileError",
    "cdiv",
    "compile",
    "disable_cache",
    "enable_cache",
    "jit",
    "next_power_of_2",
    "to_device",
]

_HOMES = {
    "core.errors": ("TileError",),
    "math": ("cdiv", "next_power_of_2"),
    "runtime.arrays": ("DeviceArray", "to_device"),
    "runtime.cache": ("disable_cache", "enable_cache"),
    "runtime.jit": ("jit",),
    "runtime.kernel": ("JITKernel", "compile"),
    "runtime.pass_configs": ("PassConfigKey",),
    "runtime.profiler": ("TensorSupplyType",),
}
_SUBMODULES = ("language", "layout", "math", "plugins", "profiler")


def __getattr__(name: str) -> object:
    if name in _SUBMODULES:
        return importlib.import_module(f"{__name__}.{name}")
    for home, names in _HOMES.items():
        if name in names:
            return globals().setdefault(name, getattr(importlib.import_module(f"{__name__}.{home}"), name))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, *_SUBMODULES})
