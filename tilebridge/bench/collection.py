"""Finds the workloads: our own, those of installed plugins, and those in the user's files.

Each source is a module with a function `workloads(quick)`. One that is broken is reported, and the others go on.
"""

from __future__ import annotations

import importlib
import importlib.util
import pkgutil
import sys
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from tilebridge.bench import workloads as package
from tilebridge.bench.workload import Workload

GROUP = "tilebridge.workloads"


class Collection(NamedTuple):
    workloads: dict[str, Workload]
    broken: dict[str, str]
    """Why each source gave nothing, by its name."""


def load(source: str) -> ModuleType:
    """The module of a dotted name, or of a path that ends in `.py`."""
    if not source.endswith(".py"):
        return importlib.import_module(source)
    for module in list(sys.modules.values()):
        if isinstance(module, ModuleType) and vars(module).get("__file__") == source:
            return module
    name = f"_tilebridge_bench_{len(sys.modules)}_{Path(source).stem}"
    spec = importlib.util.spec_from_file_location(name, source)
    assert spec
    assert spec.loader
    sys.path.append(str(Path(source).parent))
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def installed() -> list[str]:
    ours = [each.name for each in pkgutil.iter_modules(package.__path__, f"{package.__name__}.")]
    return ["tilebridge.bench.catalogue", *ours, *sorted(point.module for point in metadata.entry_points(group=GROUP))]


def collect(quick: bool, files: Sequence[str] = ()) -> Collection:
    """The workloads of these files, or with none, all that are installed."""
    found = Collection({}, {})
    for source in files or installed():
        try:
            given = load(source).workloads(quick)
            new = list(given.values() if isinstance(given, Mapping) else given)
            names = [each.name for each in new]
            if taken := [name for name in names if name in found.workloads or names.count(name) > 1]:
                raise ValueError(f"two workloads are named {taken[0]!r}")
            found.workloads.update(zip(names, new, strict=True))
        except Exception as error:
            found.broken[source] = f"{type(error).__name__}: {error}"
    return found
