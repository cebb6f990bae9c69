"""The tile source of a workload, for us and, through a copy with the imports swapped, for TileLang."""

from __future__ import annotations

import functools
import importlib
import importlib.machinery
import importlib.util
import inspect
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tilebridge
from tilebridge.bench.collection import load
from tilebridge.bench.contenders import TILELANG
from tilebridge.bench.workload import Config, Source

_KERNELS = "tilebridge.bench.kernels.tile"


def find(source: Source, home: str = _KERNELS) -> Any:
    if not isinstance(source, str):
        return source
    module, _, name = source.rpartition(":")
    return getattr(load(module or home), name)


def locate(source: Source, home: str = _KERNELS) -> str:
    """`module:function` or `file:function`, by which another process finds it."""
    if isinstance(source, str):
        return source if ":" in source else f"{home}:{source}"
    function = inspect.unwrap(source)
    if "." in function.__qualname__:
        raise ValueError(f"{function.__qualname__} must be at the top level of its module, to be compiled elsewhere")
    package = function.__module__.partition(".")[0]
    importable = package == "tilebridge" or importlib.machinery.PathFinder.find_spec(package)
    return f"{function.__module__ if importable else inspect.getfile(function)}:{function.__name__}"


@functools.cache
def _for_tilelang(module: str) -> Any:
    spec = None if module.endswith(".py") else importlib.util.find_spec(module)
    original = Path(spec.origin if spec and spec.origin else module)
    # TileLang reads a kernel's source from its file, so the folder lives as long as the module.
    folder = tempfile.TemporaryDirectory()
    path = Path(folder.name, original.name)
    path.write_bytes(re.sub(rb"\btilebridge\b(?!\.bench)", b"tilelang", original.read_bytes()))
    copy = load(str(path))
    vars(copy)["_folder"] = folder
    return copy


def factory(contender: str, source: Source) -> Any:
    if contender != TILELANG:
        return find(source)
    module, _, name = locate(source).rpartition(":")
    return getattr(_for_tilelang(module), name)


def trace(contender: str, source: Source, arguments: Config, target: str) -> Callable[[], Any]:
    """Runs the factory, and returns the rest of the compilation, which may run in any thread."""
    found = factory(contender, source)
    if contender != TILELANG:
        return tilebridge.JITKernel(found.trace(**arguments), target, found.options).build
    compile_kernel = importlib.import_module("tilelang").compile
    return functools.partial(compile_kernel, found.get_tir(**arguments), pass_configs=found.pass_configs)
