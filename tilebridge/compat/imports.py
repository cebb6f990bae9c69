"""TileLang's module paths, served from ours: under `tilebridge` always, and under `tilelang` after `replace_tilelang`.

Programs import much that they use only on other hardware or under a flag. So any name in one of TileLang's packages can
be imported, and one that we lack is refused when it is used.
"""

from __future__ import annotations

import builtins
import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

_VERSION = "0.1.16"
"""That of the TileLang which we stand in for."""
_LANGUAGE = "tilebridge.language"
_LANGUAGES = ("language", "cuda.language", "rocm.language", "cpu.language", "language.common")
_DEVICES, _PROGRAMS = "tilebridge.compat.devices", "tilebridge.compat.programs"
_SOURCES = {
    "": "tilebridge",
    "autotuner": "tilebridge.autotuner",
    "backend.target": _DEVICES,
    "cache": "tilebridge.runtime.cache",
    "carver.arch.driver": _DEVICES,
    "contrib.nvcc": _DEVICES,
    "cuda.intrinsics": "tilebridge.layout",
    "cuda.intrinsics.layout.mma_layout": "tilebridge.layout",
    "engine.param": _PROGRAMS,
    "env": _DEVICES,
    "intrinsics": "tilebridge.layout",
    "jit": _PROGRAMS,
    "language.dtypes": _LANGUAGE,
    "language.fp8": "tilebridge.language.fp8",
    "layout": "tilebridge.layout",
    "math": "tilebridge.math",
    "profiler": "tilebridge.profiler",
    "profiler.bench": "tilebridge.profiler",
    "rocm.target": _DEVICES,
    "testing": "tilebridge.testing",
    "tileop.base": _LANGUAGE,
    "transform": _PROGRAMS,
    "tvm": "tilebridge.compat.tvm",
    "tvm.testing": "tilebridge.testing",
    "tvm.tir": "tilebridge.compat.tvm",
    "tvm.tirx": "tilebridge.compat.tvm",
    "utils.device": _DEVICES,
    "utils.target": _DEVICES,
    "utils.tensor": "tilebridge.testing",
}
PACKAGES = frozenset(
    ("ascend", "backend", "cache", "carver", "contrib", "cpu", "cuda", "engine", "env", "errors", "intrinsics", "ir")
) | {"metal", "rocm", "tileop", "tools", "transform", "tvm", "utils", "webgpu", "_ffi_api"}
"""TileLang's packages that have no file of the same name here."""


def _refusal(name: str) -> Exception:
    from tilebridge.frontends.tile.unbuilt import refuse

    prefix, _, last = name.rpartition(".")
    return refuse(prefix, last, ())


class StandIn(ModuleType):
    """A module with the names of one of ours, if any. A name that it lacks is another stand-in, which refuses use."""

    def __getattr__(self, name: str) -> Any:
        path = self.__name__.partition(".")[2]
        inner = f"{path}.{name}".lstrip(".")
        if inner == "__version__":
            return _VERSION
        if inner in _LANGUAGES or (inner in _SOURCES and inner != "jit"):
            return importlib.import_module(f"{self.__name__}.{name}")
        source = importlib.import_module(_SOURCES[path]) if path in _SOURCES else None
        if source and (name != "__file__" or not path) and hasattr(source, name):
            return getattr(source, name)
        if inner == "DataType":
            return importlib.import_module(_LANGUAGE).dtype
        if name.startswith("__") or (not path and name not in PACKAGES):
            raise _refusal(f"{self.__name__}.{name}")
        return StandIn(f"{self.__name__}.{name}")

    def __call__(self, *args: object, **keywords: object) -> Any:
        if self.__name__ == "tilelang.jit":  # Importing the package of this name hides the decorator.
            return importlib.import_module("tilebridge").jit(*args, **keywords)
        raise _refusal(self.__name__)

    def _refuse(self, *_: object) -> NoReturn:
        raise _refusal(self.__name__)

    __iter__ = __getitem__ = __enter__ = __mro_entries__ = __instancecheck__ = _refuse


class _Finder:
    def __init__(self, root: str) -> None:
        self.root = root

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        root, _, rest = name.partition(".")
        if root != self.root or (root == "tilebridge" and rest.partition(".")[0] not in PACKAGES):
            return None
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return StandIn(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__.partition(".")[2] in _LANGUAGES:
            source = "tilebridge.compat.language" if self.root == "tilelang" else _LANGUAGE
            sys.modules[module.__name__] = importlib.import_module(source)


def serve_paths() -> None:
    sys.meta_path.append(_Finder("tilebridge"))


def replace_tilelang() -> None:
    """Makes `import tilelang` give us, for the rest of the process. So does `import tvm`, which TileLang bundles."""
    if any(isinstance(finder, _Finder) and finder.root == "tilelang" for finder in sys.meta_path):
        return
    sys.meta_path.insert(0, _Finder("tilelang"))
    plain_import = builtins.__import__

    def redirecting_import(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        # Our CPU backend needs the real TVM, and so does TVM itself.
        if name.partition(".")[0] == "tvm" and not level:
            importer = str((globals or {}).get("__name__")).partition(".")[0]
            if importer not in ("tilebridge", "tvm", "tvm_ffi"):
                module = plain_import(f"tilelang.{name}", globals, locals, fromlist)
                return module if fromlist else sys.modules["tilelang.tvm"]
        return plain_import(name, globals, locals, fromlist, level)

    builtins.__import__ = redirecting_import
