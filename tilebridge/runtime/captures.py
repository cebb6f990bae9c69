"""What a function under `jit` depends on beside its arguments, so that a remembered kernel is never stale.

>>> sizes = {"block": 128}
>>> seen = Captures(lambda: sizes["block"])
>>> seen.unchanged()
True
>>> sizes["block"] = 256
>>> seen.unchanged()
False
"""

from __future__ import annotations

import ast
import functools
import inspect
import sys
from collections.abc import Hashable, Iterable, Iterator, Mapping
from types import CellType, CodeType, FunctionType, MappingProxyType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np

from tilebridge.core import forks

_MISSING = object()
_PLAIN = (int, bool, str, bytes, type(None))
_DEPTH = 16


def freeze(value: Any, depth: int = _DEPTH) -> Hashable:
    """A key that tells apart what Python holds equal, such as 1, 1.0 and True, and that follows mutable containers."""
    kind: Any = type(value)
    if kind in _PLAIN:
        return kind, value
    if isinstance(value, float):
        return kind, value.hex()
    if depth and isinstance(value, tuple | list | set | frozenset):
        return kind, tuple([freeze(item, depth - 1) for item in value])
    if depth and isinstance(value, dict):
        return kind, freeze(list(value.items()), depth - 1)
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype, value.shape, hash(value.tobytes())
    try:
        hash(value)
    except TypeError:
        # What can be neither hashed nor looked into matches nothing.
        return (kind, freeze(vars(value), depth - 1)) if depth and hasattr(value, "__dict__") else object()
    return kind, value


def _names(code: CodeType) -> set[str]:
    inner = [_names(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    return set(code.co_names).union(*inner)


@functools.lru_cache(maxsize=1024)
def _annotation_names(code: CodeType, file: str) -> frozenset[str]:
    """Frontends evaluate annotations that Python leaves out of the bytecode. Equal code may come from two files."""
    try:
        source = inspect.getsource(code)
        with forks.PARSING:
            tree = ast.parse(f"if True:\n{source}" if source[0].isspace() else source)
    except (OSError, SyntaxError):  # There is no source, or it is a lambda in a longer statement.
        return frozenset()
    roots = [
        node.annotation for node in ast.walk(tree) if isinstance(node, ast.AnnAssign | ast.arg) and node.annotation
    ]
    parts = [node for root in roots for node in ast.walk(root)]
    variables = {node.id for node in parts if isinstance(node, ast.Name)} - {*code.co_varnames, *code.co_cellvars}
    return frozenset(variables | {node.attr for node in parts if isinstance(node, ast.Attribute)})


def _content(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


class _Slots(Mapping[str, object]):
    """The attributes of an object that its class keeps in slots, as they are now."""

    def __init__(self, owner: object) -> None:
        spaces = (vars(kind).items() for kind in type(owner).__mro__)
        self._owner = owner
        self._names = {name for space in spaces for name, each in space if isinstance(each, MemberDescriptorType)}

    def __getitem__(self, name: str) -> object:
        return getattr(self._owner, name, _MISSING) if name in self._names else _MISSING

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class Captures:
    """The globals, closure cells, attributes and containers that a function can reach, through its helpers too.

    Installed libraries other than the function's own are taken not to change.
    """

    def __init__(self, function: Any, arguments: Iterable[object] = ()) -> None:
        self._module: str = function.__module__ or ""
        self._entries: dict[tuple[int, str], tuple[Mapping[str, object], str, object]] = {}
        self._cells: list[tuple[CellType, object]] = []
        self._containers: list[tuple[object, Hashable]] = []
        self._names: set[str] = set()
        self._namespaces: list[Mapping[str, object]] = []
        pending, seen = [function, *arguments], {}
        while pending:
            value = pending.pop()
            if type(value) not in _PLAIN and id(value) not in seen:
                seen[id(value)] = value
                pending += self._visit(value)
            if not pending:  # Any name in the code so far may be an attribute of any object so far.
                pending += [found for space in self._namespaces for found in self._watch(space, self._names & {*space})]
        # An object or a subclass may later get an attribute of its own in front of its class's.
        inherited = {name for space in self._namespaces if isinstance(space, MappingProxyType) for name in space}
        absent = [(space, name) for space in self._namespaces for name in (self._names & inherited) - {*space}]
        self._watched = [*self._entries.values(), *((space, name, _MISSING) for space, name in absent)]

    def unchanged(self) -> bool:
        for space, name, value in self._watched:
            if space.get(name, _MISSING) is not value:
                return False
        for cell, value in self._cells:
            if _content(cell) is not value:
                return False
        return not self._containers or all(freeze(container) == frozen for container, frozen in self._containers)

    def _is_library(self, module: str | None) -> bool:
        package = (module or "").partition(".")[0]
        if package in ("tilebridge", "tilelang"):
            return module != self._module
        if package == self._module.partition(".")[0]:
            return False
        file = getattr(sys.modules.get(package), "__file__", None) or ""
        return package in sys.stdlib_module_names or "site-packages" in file or "dist-packages" in file

    def _watch(self, space: Mapping[str, object], names: Iterable[str]) -> list[object]:
        new = {
            (id(space), name): (space, name, space[name]) for name in names if (id(space), name) not in self._entries
        }
        self._entries |= new
        return [value for _, _, value in new.values()]

    def _visit(self, value: Any) -> list[object]:
        """Records what can change in a value, and returns the values that it leads to."""
        if isinstance(value, FunctionType):
            return self._visit_function(value)
        if isinstance(value, list | set | dict | np.ndarray):
            self._containers.append((value, freeze(value)))
        if isinstance(value, tuple | list | set | frozenset | dict):
            return list(value.values() if isinstance(value, dict) else value)
        if isinstance(value, MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, functools.partial):
            return [value.func, value.args, value.keywords]
        if isinstance(value, property):
            return [value.fget]
        space = getattr(value, "__dict__", None)
        if isinstance(value, ModuleType | type):
            if self._is_library(value.__name__ if isinstance(value, ModuleType) else value.__module__):
                return []
            self._namespaces.append(vars(value))
            return [*value.__bases__, vars(value).get("__call__")] if isinstance(value, type) else []
        if hasattr(type(value), "__slots__") and not self._is_library(type(value).__module__):
            self._namespaces.append(_Slots(value))
        if not isinstance(space, dict):
            return [type(value)]
        self._namespaces.append(space)
        # A macro or another decorator's object holds the user's function under a name of its own.
        return [type(value), *(each for each in space.values() if isinstance(each, FunctionType))]

    def _visit_function(self, function: FunctionType) -> list[object]:
        cells = [(cell, _content(cell)) for cell in function.__closure__ or ()]
        wrapped = getattr(function, "__wrapped__", None)
        if self._is_library(function.__globals__.get("__name__")):
            return [wrapped, *(value for _, value in cells if isinstance(value, FunctionType))]
        self._cells += cells
        names = _names(function.__code__) | _annotation_names(function.__code__, function.__code__.co_filename)
        self._names |= names
        found = self._watch(function.__globals__, names & function.__globals__.keys())
        return [wrapped, function.__defaults__, function.__kwdefaults__, *found, *(value for _, value in cells)]
