"""Finds plugins, imports each when it is first needed, and builds each target's tables from their hooks.

A plugin that cannot be imported or registered is left out and reported by name; the others go on.
"""

from __future__ import annotations

import difflib
import functools
import os
import warnings
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import TYPE_CHECKING, Any

import pluggy

from tilebridge.core import forks
from tilebridge.core.errors import TargetError, TileError
from tilebridge.core.target import Machine, Target
from tilebridge.plugins import hooks
from tilebridge.plugins.devices import Device, Interpreter
from tilebridge.plugins.vetting import (
    PluginWarning,
    check_interface,
    check_order,
    check_target,
    checked,
    source_fingerprint,
)

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

    from tilebridge.core.passes.interface import Pass

__all__ = ["PluginWarning", "Registry", "registry"]

GROUP = "tilebridge"
BLOCKING_VARIABLE = "TILEBRIDGE_BLOCK_PLUGINS"
_BACKEND, _FRONTEND = "backend.", "frontend."


def _is_ours(point: EntryPoint) -> bool:
    return point.module.startswith("tilebridge.")


def _is_eager(name: str) -> bool:
    return not name.startswith((_BACKEND, _FRONTEND))


class _Hooks:
    def __init__(self, call: Callable[..., Any]) -> None:
        self._call = call

    def __getattr__(self, hook: str) -> Callable[..., Any]:
        return functools.partial(self._call, hook)


class Registry:
    def __init__(self, entry_points: Iterable[EntryPoint] | None = None) -> None:
        """`entry_points` stands in for those of the installed packages."""
        self._manager = pluggy.PluginManager(GROUP)
        self._manager.add_hookspecs(hooks)
        self._lock = forks.lock()
        self._waiting = None if entry_points is None else list(entry_points)
        self._versions: dict[str, str] = {}
        """Of each plugin that is not our own."""
        self._by_hand: set[str] = set()
        self._packages: dict[str, str] = {}
        self._machines: dict[Target, Machine] = {}
        self._targets: dict[str, tuple[Target, str]] = {}
        self._backends: dict[str, set[str]] = {}
        self.blocked = {name.strip() for name in os.environ.get(BLOCKING_VARIABLE, "").split(",")} - {""}
        self.failures: dict[str, str] = {}
        """Why each broken plugin was left out, by its name."""
        self.listeners: list[Callable[[], None]] = []
        """Called when a plugin is registered, unregistered or blocked, to drop the kernels compiled before."""

    @property
    def hook(self) -> Any:
        """Calls a hook of the plugins imported so far, which include those of every target that was resolved."""
        self._load(_is_eager)
        return _Hooks(self._call)

    @forks.shielded()
    def _call(self, hook: str, **arguments: Any) -> Any:
        subject = arguments["device"].target if "device" in arguments else arguments.get("target")
        backend = subject.backend if subject else arguments.get("backend")
        with self._lock:
            others = [self._manager.get_plugin(name) for name in self._backends if not self._serves(name, backend)]
        return self._manager.subset_hook_caller(hook, others)(**arguments)

    def _serves(self, name: str, backend: str | None) -> bool:
        """A backend hears only of its own targets. Any other plugin hears of all."""
        return backend is None or backend in (self._backends[name] or {backend})

    def register(self, plugin: object, name: str | None = None) -> str:
        """Adds a plugin that has no entry point, and returns its name. Raises if the plugin is invalid.

        The name is that of the module or class, unless given. It replaces an earlier registration of that name.
        """
        name = name or getattr(plugin, "__name__", type(plugin).__name__)
        assert name
        if self._is_blocked(name):
            return name
        with forks.shielded(), self._lock:
            if name in self._by_hand:
                self.unregister(name)
            # No file vouches for an object made at run time, so its kernels are cached for this registration alone.
            self._add(plugin, name, os.urandom(16).hex())
            self._by_hand.add(name)
        self._changed()
        return name

    def unregister(self, name: str) -> None:
        with forks.shielded(), self._lock:
            self._remove(name)
        self._changed()

    def block(self, name: str) -> None:
        """Leaves out the plugin of this name from now on. It is not imported, unless that has happened already."""
        self.blocked.add(name)
        for each in (name, _BACKEND + name, _FRONTEND + name):
            self.unregister(each)

    def _is_blocked(self, name: str) -> bool:
        return not self.blocked.isdisjoint((name, name.removeprefix(_BACKEND).removeprefix(_FRONTEND)))

    def _changed(self) -> None:
        for listener in self.listeners:
            listener()

    def _remove(self, name: str) -> None:
        if self._manager.has_plugin(name):
            self._manager.unregister(name=name)
        self._targets = {key: claim for key, claim in self._targets.items() if claim[1] != name}
        self._versions.pop(name, None)
        self._backends.pop(name, None)
        self._by_hand.discard(name)
        self._machines.clear()

    def _add(self, plugin: object, name: str, version: str | None) -> None:
        if self._manager.has_plugin(name):
            raise ValueError(f"a plugin named {name!r} is already registered")
        check_interface(plugin, self._manager, required=False)
        try:
            self._manager.register(plugin, name)
            self._manager.check_pending()
            targets: list[Target] = list(getattr(plugin, "tilebridge_targets", tuple)())
            if name.startswith(_BACKEND) and not targets and not hasattr(plugin, "tilebridge_interpreter"):
                raise ValueError("it has no targets")
            for target in targets:
                self._check_claim(target, name)
        except Exception:
            self._remove(name)
            raise
        self._targets |= {target.name: (target, name) for target in targets}
        self._backends[name] = {target.backend for target in targets}
        if name.startswith(_BACKEND):
            self._backends[name].add(name.removeprefix(_BACKEND))
        if version is not None:
            self._versions[name] = version
        self._machines.clear()

    def _check_claim(self, target: Target, name: str) -> None:
        """Whoever's entry point has the backend's name owns its targets, whichever plugin is imported first."""
        check_target(target)
        owner = _BACKEND + target.backend
        if owner != name:
            self._load(owner.__eq__)
        if target.name in self._targets:
            raise ValueError(f"the target {target.name} belongs to {self._targets[target.name][1]}")
        if name.startswith(_BACKEND) and owner != name:
            raise ValueError(f"the target {target.name} needs an entry point named {owner!r}")

    def _unloaded(self) -> list[EntryPoint]:
        """Our own come first, so that no other is imported for a job that they can do."""
        with forks.shielded(), self._lock:
            if self._waiting is None:
                from importlib.metadata import entry_points

                self._waiting = sorted(entry_points(group=GROUP), key=lambda point: (not _is_ours(point), point.name))
            return [point for point in self._waiting if not self._is_blocked(point.name)]

    def _load(self, wanted: Callable[[str], bool]) -> None:
        with forks.shielded(), self._lock:
            for point in self._unloaded():
                if not wanted(point.name) or not any(point is other for other in self._waiting or ()):
                    continue
                self._waiting = [other for other in self._unloaded() if other is not point]
                package = point.dist.name if point.dist else point.module
                if self._packages.setdefault(point.name, package) != package:
                    taken = ValueError(f"the name belongs to the package {self._packages[point.name]}")
                    self._fail(f"{point.name} of {package}", taken)
                    continue
                try:
                    plugin = point.load()
                    check_interface(plugin, self._manager, required=not _is_ours(point))
                    module = plugin.__name__ if isinstance(plugin, ModuleType) else plugin.__module__
                    release = point.dist.version if point.dist and not _is_ours(point) else ""
                    self._add(plugin, point.name, None if _is_ours(point) else release + source_fingerprint(module))
                except (Exception, SystemExit) as error:
                    self._fail(point.name, error, f" ({point.value})")

    def _fail(self, name: str, error: BaseException, origin: str = "") -> None:
        self.failures[name] = f"{type(error).__name__}: {error}"
        warnings.warn(f"the plugin {name!r}{origin} was left out: {self.failures[name]}", PluginWarning, stacklevel=2)

    def check(self) -> None:
        """Imports every plugin and orders every target's passes, so that `failures` is complete."""
        self._load(lambda _: True)
        for target in self.targets():
            try:
                self.passes(target)
            except TargetError:
                continue

    def ask_frontends(self, hook: str, **arguments: object) -> Any:
        """The first answer to a frontend's hook. Imports one more frontend at a time, until there is one.

        Most functions under `jit` have no template, so that question imports only our own.
        """
        answer = getattr(self.hook, hook)(**arguments)
        points = [point for point in self._unloaded() if hook != "tilebridge_template" or _is_ours(point)]
        # With no name left there is still one more round: another thread may have imported the last frontend.
        for name in (*(point.name for point in points if point.name.startswith(_FRONTEND)), ""):
            if answer is None:
                self._load(name.__eq__)
                answer = getattr(self.hook, hook)(**arguments)
        return answer

    def backends(self) -> list[str]:
        """The names of all backends, our own first. Imports none that its entry point names."""
        self._load(_is_eager)
        with forks.shielded(), self._lock:
            waiting = [point for point in self._unloaded() if point.name.startswith(_BACKEND)]
            found = [(not _is_ours(point), point.name.removeprefix(_BACKEND)) for point in waiting]
            found += [(name in self._versions, each) for name, own in self._backends.items() for each in own]
        return list(dict.fromkeys(backend for _, backend in sorted(found)))

    def _load_backend(self, backend: str) -> None:
        self._load(lambda name: name == _BACKEND + backend or _is_eager(name))

    def targets(self, backend: str | None = None) -> list[Target]:
        """The targets of one backend, or of all."""
        for name in self.backends() if backend is None else [backend]:
            self._load_backend(name)
        return [target for target, _ in self._targets.values() if backend in (None, target.backend)]

    def _implements(self, target: Target, hook: str) -> bool:
        owners = [name for name, own in self._backends.items() if target.backend in own]
        return any(hasattr(self._manager.get_plugin(name), hook) for name in owners)

    def interpreter(self, backend: str) -> Interpreter | None:
        self._load_backend(backend)
        interpreter: Interpreter | None = self.hook.tilebridge_interpreter(backend=backend)
        return interpreter

    def simulable(self, target: Target) -> bool:
        """Whether the target takes the core's thread level, which is what an interpreter runs."""
        self._load_backend(target.backend)
        return not self._implements(target, "tilebridge_lower")

    def devices(self, backend: str) -> tuple[Device, ...]:
        """Raises a `TargetError` where the backend lacks a library or its driver, or is broken."""
        targets = self.targets(backend)
        try:
            found = self.hook.tilebridge_devices(backend=backend)
        except TileError:
            raise
        except Exception as error:
            raise TargetError(f"the backend {backend} failed to list its devices: {error!r}") from error
        if found is None:
            return tuple(Device(each, "the host") for each in targets if self._implements(each, "tilebridge_load"))
        return tuple(found)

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
        plugin = _BACKEND + backend
        if self._is_blocked(plugin) or plugin in self.failures:
            why = "is blocked" if self._is_blocked(plugin) else f"failed: {self.failures[plugin]}"
            raise TargetError(f"the target {name!r} needs the plugin {plugin!r}, which {why}")
        known = [target.name for target in self.targets()]
        guess = "".join(f"Did you mean {match}? " for match in difflib.get_close_matches(name, known, 1))
        raise TargetError(f"unknown target {name!r}", hint=f"{guess}The targets are {', '.join(known) or 'none'}.")

    def machine(self, target: Target) -> Machine:
        with forks.shielded(), self._lock:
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
        """Those that plugins add for a target. A plugin whose passes have no place in the order is left out."""
        self._load_backend(target.backend)
        found: list[Pass] = []
        with forks.shielded(), self._lock:
            givers = self._manager.hook.tilebridge_passes.get_hookimpls()
            for giver in sorted(givers, key=lambda each: (not self._backends[each.plugin_name], each.plugin_name)):
                name = giver.plugin_name
                if not self._serves(name, target.backend):
                    continue
                try:
                    own: Any = giver.function(*[target][: len(giver.argnames)]) or ()
                    if name in self._versions:
                        own = [checked(each, name) for each in own]
                        check_order([*found, *own])
                except Exception as error:
                    is_backend = bool(self._backends[name])
                    self._remove(name)
                    self._fail(name, error)
                    if is_backend:
                        raise TargetError(f"{target.name} needs the plugin {name!r}, which failed: {error}") from error
                else:
                    found += own
        return tuple(found)

    def fingerprint(self, target: Target) -> list[str]:
        """Changes when a plugin that can affect this target's code is edited or upgraded, and so for our own source."""
        self._load_backend(target.backend)
        with forks.shielded(), self._lock:
            names = [name for name in self._versions if self._serves(name, target.backend)]
            giving = {name for name in names if hasattr(self._manager.get_plugin(name), "tilebridge_passes")}
            marks = [
                f"{name} {self._versions[name]}" for name in names if name in giving or not name.startswith(_FRONTEND)
            ]
            marks += [each.name for each in self.passes(target)] if giving else []
            return sorted([source_fingerprint(__name__), *marks])


registry = Registry()
"""The one that the runtime uses."""
