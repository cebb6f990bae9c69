"""Finds plugins, imports each when it is first needed, and builds each target's tables from their hooks.

A plugin that cannot be imported or registered is left out and reported by name; the others go on.
"""

from __future__ import annotations

import difflib
import hashlib
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import pluggy

from tilebridge.core.errors import TargetError
from tilebridge.core.target import Machine, Target
from tilebridge.plugins import hooks
from tilebridge.plugins.devices import Device, Interpreter

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

    from tilebridge.core.passes.interface import Pass

GROUP = "tilebridge"
_BACKEND, _FRONTEND = "backend.", "frontend."


class PluginWarning(UserWarning):
    """A plugin is broken, and has been left out."""


class Registry:
    def __init__(self, entry_points: Iterable[EntryPoint] | None = None) -> None:
        """`entry_points` stands in for those of the installed packages."""
        self._manager = pluggy.PluginManager(GROUP)
        self._manager.add_hookspecs(hooks)
        self._lock = threading.RLock()
        self._waiting = None if entry_points is None else list(entry_points)
        self._versions: dict[str, str] = {}
        self._machines: dict[Target, Machine] = {}
        self._targets: dict[str, tuple[Target, str]] = {}
        self._backends: dict[str, set[str]] = {}
        self.failures: dict[str, str] = {}
        """Why each broken plugin was left out, by its name."""

    @property
    def hook(self) -> Any:
        """Calls a hook of the plugins imported so far, which include those of every target that was resolved."""
        self._load(lambda name: not name.startswith((_BACKEND, _FRONTEND)))
        return self._manager.hook

    def register(self, plugin: object, name: str | None = None) -> str:
        """Adds a plugin that has no entry point, and returns its name. Raises if the plugin is invalid."""
        name = name or self._manager.get_canonical_name(plugin)
        with self._lock:
            self._add(plugin, name)
            # No file vouches for an object made at run time, so its kernels are cached for this registration alone.
            self._versions[name] = os.urandom(16).hex()
        return name

    def unregister(self, name: str) -> None:
        with self._lock:
            self._manager.unregister(name=name)
            self._targets = {key: claim for key, claim in self._targets.items() if claim[1] != name}
            self._versions.pop(name, None)
            self._backends.pop(name, None)
            self._machines.clear()

    def _add(self, plugin: object, name: str) -> None:
        if self._manager.has_plugin(name):
            raise ValueError(f"a plugin named {name!r} is already registered")
        try:
            self._manager.register(plugin, name)
            self._manager.check_pending()
            targets: Iterable[Target] = getattr(plugin, "tilebridge_targets", tuple)()
            for target in targets:
                if target.name in self._targets:
                    raise ValueError(f"the target {target.name} belongs to {self._targets[target.name][1]}")
        except Exception:
            if self._manager.has_plugin(name):
                self._manager.unregister(name=name)
            raise
        self._targets |= {target.name: (target, name) for target in targets}
        self._backends[name] = {target.backend for target in targets}
        if name.startswith(_BACKEND):
            self._backends[name].add(name.removeprefix(_BACKEND))
        self._machines.clear()

    def _unloaded(self) -> list[EntryPoint]:
        with self._lock:
            if self._waiting is None:
                from importlib.metadata import entry_points

                self._waiting = sorted(entry_points(group=GROUP), key=lambda point: point.name)
            return list(self._waiting)

    def _load(self, wanted: Callable[[str], bool]) -> None:
        with self._lock:
            for point in self._unloaded():
                if not wanted(point.name) or point not in (self._waiting or ()):
                    continue
                self._waiting = [other for other in self._unloaded() if other is not point]
                try:
                    self._add(point.load(), point.name)
                except Exception as error:
                    self.failures[point.name] = f"{type(error).__name__}: {error}"
                    message = f"the plugin {point.name!r} ({point.value}) was left out: {self.failures[point.name]}"
                    warnings.warn(message, PluginWarning, stacklevel=2)

    def ask_frontends(self, hook: str, **arguments: object) -> Any:
        """The first answer to a frontend's hook. Imports one more frontend at a time, until there is one."""
        answer = getattr(self.hook, hook)(**arguments)
        with self._lock:
            names = [point.name for point in self._unloaded() if point.name.startswith(_FRONTEND)]
        # With no name left there is still one more round: another thread may have imported the last frontend.
        for name in (*names, ""):
            if answer is None:
                self._load(name.__eq__)
                answer = getattr(self.hook, hook)(**arguments)
        return answer

    def backends(self) -> list[str]:
        """The names of all backends. Imports none that its entry point names."""
        self._load(lambda name: not name.startswith((_BACKEND, _FRONTEND)))
        with self._lock:
            waiting = {
                point.name.removeprefix(_BACKEND) for point in self._unloaded() if point.name.startswith(_BACKEND)
            }
            return sorted(waiting.union(*self._backends.values()))

    def _load_backend(self, backend: str) -> None:
        self._load(lambda name: name == _BACKEND + backend or not name.startswith((_BACKEND, _FRONTEND)))

    def targets(self, backend: str | None = None) -> list[Target]:
        """The targets of one backend, or of all."""
        for name in self.backends() if backend is None else [backend]:
            self._load_backend(name)
        return [target for target, _ in self._targets.values() if backend in (None, target.backend)]

    def interpreter(self, backend: str) -> Interpreter | None:
        self._load_backend(backend)
        interpreter: Interpreter | None = self.hook.tilebridge_interpreter(backend=backend)
        return interpreter

    def simulable(self, target: Target) -> bool:
        """Whether the target takes the core's thread level, which is what an interpreter runs."""
        self._load_backend(target.backend)
        return not hasattr(self._manager.get_plugin(self._targets[target.name][1]), "tilebridge_lower")

    def devices(self, backend: str) -> tuple[Device, ...]:
        """Raises a `TargetError` where the backend lacks a library or its driver."""
        self._load_backend(backend)
        return tuple(self.hook.tilebridge_devices(backend=backend) or ())

    def target(self, name: str) -> Target:
        """The target of a full name such as `cuda:sm_80`. A backend's name alone means its first device's."""
        backend = name.partition(":")[0]
        targets = {target.name: target for target in self.targets(backend)}
        if name in targets:
            return targets[name]
        if name == backend and targets:
            hint = f"To compile without a device, name the architecture: {', '.join(targets)}."
            try:
                devices = self.devices(backend)
            except TargetError as error:
                raise TargetError(error.message, hint=f"{error.hint} {hint}".strip()) from error
            if not devices:
                raise TargetError(f"there is no {backend} device", hint=hint)
            return devices[0].target
        if failure := self.failures.get(_BACKEND + backend):
            raise TargetError(f"the target {name!r} needs the plugin {_BACKEND + backend!r}, which failed: {failure}")
        known = [target.name for target in self.targets()]
        guess = "".join(f"Did you mean {match}? " for match in difflib.get_close_matches(name, known, 1))
        raise TargetError(f"unknown target {name!r}", hint=f"{guess}The targets are {', '.join(known) or 'none'}.")

    def machine(self, target: Target) -> Machine:
        with self._lock:
            self._load_backend(target.backend)
            if target not in self._machines:
                hook = self.hook
                self._machines[target] = Machine(
                    target,
                    atomics=tuple(hook.tilebridge_atomics(target=target) or ()),
                    shuffles=tuple(hook.tilebridge_shuffles(target=target) or ()),
                    copy_engines=tuple(hook.tilebridge_copy_engines(target=target) or ()),
                    matrix_units=tuple(hook.tilebridge_matrix_units(target=target) or ()),
                )
            return self._machines[target]

    def passes(self, target: Target) -> tuple[Pass, ...]:
        """Those that plugins add for a target."""
        return tuple(each for group in self.hook.tilebridge_passes(target=target) for each in group)

    def fingerprint(self, target: Target) -> list[str]:
        """Changes when a plugin that can affect this target's code is edited or upgraded, and so for our own source."""
        self._load_backend(target.backend)
        with self._lock:
            marks = [source_fingerprint(__name__)]
            for name, plugin in self._manager.list_name_plugin():
                other_backend = name.startswith(_BACKEND) and name != _BACKEND + target.backend
                if not other_backend and not name.startswith(_FRONTEND):
                    module = plugin.__name__ if isinstance(plugin, ModuleType) else plugin.__module__
                    marks.append(f"{name} {self._versions.get(name) or source_fingerprint(module)}")
            return sorted(marks)


_fingerprints: dict[str, str] = {}


def source_fingerprint(module: str) -> str:
    """A digest of the names, sizes and times of the files in a module's top-level package, read once per process."""
    name = module.partition(".")[0]
    if name not in _fingerprints:
        top = sys.modules[name]
        folders = [Path(folder) for folder in getattr(top, "__path__", ())]
        files = [file for folder in folders for file in _files(folder)] if folders else [Path(top.__file__ or "")]
        stamps = [(str(file), (status := file.stat()).st_size, status.st_mtime_ns) for file in files]
        _fingerprints[name] = hashlib.sha256(repr(sorted(stamps)).encode()).hexdigest()
    return _fingerprints[name]


def _files(folder: Path) -> Iterable[Path]:
    for entry in os.scandir(folder):
        if entry.is_file():
            yield Path(entry.path)
        elif entry.is_dir() and entry.name != "__pycache__":
            yield from _files(Path(entry.path))


registry = Registry()
"""The one that the runtime uses."""
