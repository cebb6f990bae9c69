"""A GPU kernel compiler: tile programs enter one IR and leave through a backend plugin.

Each public name is imported when it is first used.
"""

import importlib
from typing import TYPE_CHECKING

from tilebridge.compat import imports as _imports
from tilebridge.core import forks as _forks

if TYPE_CHECKING:
    from tilebridge.core.errors import TileError
    from tilebridge.frontends.triton.bridge import from_triton
    from tilebridge.frontends.triton.takeover import triton_backend
    from tilebridge.math import cdiv, next_power_of_2
    from tilebridge.runtime.arrays import DeviceArray, to_device
    from tilebridge.runtime.autotune import autotune
    from tilebridge.runtime.cache import clear_cache, disable_cache, enable_cache
    from tilebridge.runtime.exports import load
    from tilebridge.runtime.jit import jit
    from tilebridge.runtime.kernel import JITKernel, compile, par_compile
    from tilebridge.runtime.pass_configs import PassConfigKey
    from tilebridge.runtime.profiler import TensorSupplyType

__all__ = [
    "DeviceArray",
    "JITKernel",
    "PassConfigKey",
    "TensorSupplyType",
    "TileError",
    "autotune",
    "cdiv",
    "clear_cache",
    "compile",
    "disable_cache",
    "enable_cache",
    "from_triton",
    "jit",
    "load",
    "next_power_of_2",
    "par_compile",
    "to_device",
    "triton_backend",
]

_HOMES = {
    "core.errors": ("TileError",),
    "frontends.triton.bridge": ("from_triton",),
    "frontends.triton.takeover": ("triton_backend",),
    "math": ("cdiv", "next_power_of_2"),
    "runtime.arrays": ("DeviceArray", "to_device"),
    "runtime.autotune": ("autotune",),
    "runtime.cache": ("clear_cache", "disable_cache", "enable_cache"),
    "runtime.exports": ("load",),
    "runtime.jit": ("jit",),
    "runtime.kernel": ("JITKernel", "compile", "par_compile"),
    "runtime.pass_configs": ("PassConfigKey",),
    "runtime.profiler": ("TensorSupplyType",),
}
_SUBMODULES = ("autotuner", "language", "layout", "math", "plugins", "profiler", "testing")
_imports.serve_paths()


@_forks.shielded()
def _import(module: str) -> object:
    return importlib.import_module(f"{__name__}.{module}")


def __getattr__(name: str) -> object:
    if name in _SUBMODULES or name in _imports.PACKAGES:
        return _import(name)
    for home, names in _HOMES.items():
        if name in names:
            return globals().setdefault(name, getattr(_import(home), name))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, *_SUBMODULES})
