"""The two compilers that take the tile source: ours, and TileLang through a copy with the imports swapped."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tilebridge
from tilebridge.bench.workload import OURS, Config

TILELANG = "TileLang"


@functools.cache
def kernels(contender: str, name: str = "tilebridge.bench.kernels.tile") -> Any:
    if contender == OURS:
        return importlib.import_module(name)
    # TileLang reads a kernel's source from its file, so the folder lives as long as the module.
    folder = tempfile.TemporaryDirectory()
    path = Path(folder.name, name.replace(".", "_") + ".py")
    source = Path(importlib.util.find_spec(name).origin).read_text(encoding="utf-8")
    path.write_text(source.replace("tilebridge", "tilelang"), encoding="utf-8")
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec
    assert spec.loader
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    vars(module)["_folder"] = folder
    spec.loader.exec_module(module)
    return module


def trace(contender: str, kernel: str, arguments: Config, target: str) -> Callable[[], Any]:
    """Runs the factory, and returns the rest of the compilation, which may run in any thread."""
    module, _, name = kernel.rpartition(":")
    factory = getattr(kernels(contender, module) if module else kernels(contender), name)
    if contender == OURS:
        return tilebridge.JITKernel(factory.trace(**arguments), target, factory.options).build
    compile_kernel = importlib.import_module("tilelang").compile
    return functools.partial(compile_kernel, factory.get_tir(**arguments), pass_configs=factory.pass_configs)
