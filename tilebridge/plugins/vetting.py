"""What is checked of a plugin before it is trusted, and how an edit to one is noticed."""

from __future__ import annotations

import dataclasses
import difflib
import hashlib
import importlib.util
import os
import re
import sys
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import pluggy

from tilebridge.core.errors import InternalError, TileError
from tilebridge.plugins import hooks

if TYPE_CHECKING:
    from tilebridge.core.ir import Kernel, Var
    from tilebridge.core.passes.context import Context
    from tilebridge.core.passes.interface import Pass
    from tilebridge.core.target import Target

_DECLARATION = "tilebridge_interface"
_OURS = "tilebridge"
_IMPORT = re.compile(r"(?m)^[ \t]*(?:from[ \t]+(\w+)[\w.]*[ \t]+import|import[ \t]+([\w., \t]+))")
RESERVED_NAMES = ("auto", "device")
"""The runtime gives these a meaning of its own as a target."""


class PluginWarning(UserWarning):
    """A plugin is broken, and has been left out, or looks mistaken."""


def check_target(target: Target) -> None:
    if target.backend in RESERVED_NAMES or ":" in target.backend or not target.backend:
        raise ValueError(f"{target.backend!r} cannot name a backend")
    if target.lanes < 1 or target.lanes.bit_count() != 1:
        raise ValueError(f"{target.name} has {target.lanes} lanes, which is no power of two")


def check_interface(plugin: object, manager: pluggy.PluginManager, required: bool) -> None:
    """Raises ValueError for another version of the interface, and for a hook that would never be called."""
    version = getattr(plugin, _DECLARATION, None)
    if version is None and required:
        raise ValueError(f"it must declare the interface that it was written for: {_DECLARATION} = {hooks.INTERFACE}")
    if version not in (None, hooks.INTERFACE):
        raise ValueError(f"it needs version {version!r} of the plugin interface, and this is version {hooks.INTERFACE}")
    known = [name for name in vars(hooks) if name.startswith("tilebridge_")]
    for name in dir(plugin):
        options = manager.parse_hookimpl_opts(plugin, name)
        if options is None and name in known:
            raise ValueError(f"{name} must be a plain function or method under @hookimpl")
        if options is not None and (options.get("specname") or name) not in known:
            guess = "".join(f"; did you mean {match}?" for match in difflib.get_close_matches(name, known, 1))
            raise ValueError(f"there is no hook {name}{guess}")


def check_order(passes: Sequence[Pass]) -> None:
    """Raises for a cycle, and for a name that another pass has."""
    from tilebridge.core.lowering import ordered

    names = [each.name for each in (*ordered(()), *passes)]
    if taken := sorted({name for name in names if names.count(name) > 1}):
        raise ValueError(f"there is already a pass named {taken[0]}")
    for each in passes:
        if isinstance(each.before, str) or isinstance(each.after, str):
            raise ValueError(f"the pass {each.name} needs tuples of names as `before` and `after`, not a string")
        for other in (name for name in (*each.before, *each.after) if name not in names):
            for match in difflib.get_close_matches(other, [name for name in names if name != each.name], 1, 0.85):
                message = f"the pass {each.name} is placed by {other!r}, which is no pass; did you mean {match}?"
                warnings.warn(message, PluginWarning, stacklevel=2)
    ordered(passes)


def _fault(kernel: Kernel) -> TileError | None:
    from tilebridge.core.verifier import verify

    try:
        verify(kernel)
    except TileError as error:
        return error
    return None


def checked(original: Pass, plugin: str) -> Pass:
    """The pass, named in the error if it crashes or leaves invalid IR."""
    from tilebridge.core.ir import Kernel, walk

    who = f"the pass {original.name!r} of the plugin {plugin!r}"

    def unbound(kernel: Kernel) -> set[Var]:
        bound = walk.bound_within(kernel.body)
        return {*walk.used(kernel.body)} - bound - {kernel.thread, *kernel.blocks}

    def run(kernel: Kernel, context: Context) -> Kernel:
        try:
            result = original.run(kernel, context)
        except TileError:
            raise
        except Exception as error:
            raise InternalError(f"{who} failed: {error!r}", kernel.span) from error
        if not isinstance(result, Kernel):
            raise InternalError(f"{who} returned {type(result).__name__}, not a Kernel", kernel.span)
        if result is kernel:
            return result
        if (fault := _fault(result)) is not None and _fault(kernel) is None:
            raise InternalError(f"{who} left invalid IR: {fault.message}", fault.span or kernel.span)
        given = {*context.program.params, *context.program.sizes, *context.origins, context.wave, context.units}
        if strays := unbound(result) - unbound(kernel) - given:
            raise InternalError(f"{who} left invalid IR: nothing binds {min(map(str, strays))}", kernel.span)
        return result

    return dataclasses.replace(original, run=run)


_fingerprints: dict[str, str] = {}


def source_fingerprint(module: str) -> str:
    """A digest of the names, sizes and times of the files that a module may depend on, read once per process."""
    name = module.partition(".")[0]
    if name not in _fingerprints:
        files = _package_files(name, whole=True) if name == _OURS else _reachable(name)
        stamps = [(str(file), (status := file.stat()).st_size, status.st_mtime_ns) for file in files]
        _fingerprints[name] = hashlib.sha256(repr(sorted(stamps)).encode()).hexdigest()
    return _fingerprints[name]


def _reachable(first: str) -> list[Path]:
    """The files of a package, and of those that it imports, even inside a function."""
    found: list[Path] = []
    pending, seen = [first], {first, _OURS, *sys.stdlib_module_names}
    while pending:
        name = pending.pop()
        found += (files := _package_files(name, whole=name == first))
        is_library = name != first and any(_is_installed(file) and file.stem == "__init__" for file in files)
        for file in () if is_library else (file for file in files if file.suffix == ".py"):
            imported = {
                part.split()[0].partition(".")[0]
                for match in _IMPORT.finditer(file.read_text("latin-1"))
                for part in (match[1] or match[2]).split(",")
                if part.strip()
            }
            pending += sorted(each for each in imported - seen if each.isidentifier())
            seen |= imported
    return found


def _is_installed(file: Path) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(file.parts)


def _package_files(name: str, whole: bool) -> list[Path]:
    """One file stands for an installed library, since an upgrade rewrites them all."""
    try:
        spec = importlib.util.find_spec(name)
    except ValueError:  # A script, as __main__.
        return []
    origin = [Path(spec.origin)] if spec and spec.origin and spec.has_location else []
    folders = [Path(folder) for folder in spec.submodule_search_locations or ()] if spec else []
    if not folders or (not whole and all(map(_is_installed, folders))):
        return origin
    return [file for folder in folders for file in _files(folder)]


def _files(folder: Path) -> Iterable[Path]:
    for entry in os.scandir(folder):
        if entry.is_file():
            yield Path(entry.path)
        elif entry.is_dir() and entry.name != "__pycache__":
            yield from _files(Path(entry.path))
