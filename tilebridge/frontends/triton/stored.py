"""Keeps imported kernels in the disk cache, so that a later process need not make and import their TTIR.

The key spells out all that Triton's frontend can see. That is more than Triton's own key has, which misses a constant
that is read from another module. A kernel that reaches anything which cannot be spelt out is not kept.
"""

from __future__ import annotations

import ast
import hashlib
import os
import pickle
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Any, cast

from tilebridge.core import forks
from tilebridge.core.target import Target
from tilebridge.frontends.triton import ttir
from tilebridge.plugins import registry
from tilebridge.runtime.cache import KERNEL, cache
from tilebridge.runtime.transport import Parcel

if TYPE_CHECKING:
    from tilebridge.frontends.triton.importer import Imported

_MOST_KEPT = 8
"""Of imports that differ only in their finer facts."""


class _OpaqueError(Exception):
    """A value whose meaning may change while its text stays the same."""


def _is_tritons(module: str | None) -> bool:
    return (module or "").partition(".")[0] == "triton"


def _paths(tree: ast.AST) -> dict[tuple[str, ...], None]:
    """Each name in the tree, with the attributes that follow it."""
    found: dict[tuple[str, ...], None] = {}
    nodes: list[object] = [tree]
    for node in nodes:
        attributes: tuple[str, ...] = ()
        while isinstance(node, ast.Attribute):
            attributes = (node.attr, *attributes)
            node = node.value
        if isinstance(node, ast.Name):
            found[node.id, *attributes] = None
        elif isinstance(node, ast.AST):
            nodes += [getattr(node, field, None) for field in node._fields]
        elif isinstance(node, list):
            nodes += node
    return found


class _Speller:
    def __init__(self) -> None:
        self.triton = ttir.require_triton()
        self.functions: dict[int, int] = {}

    def spelt(self, value: Any) -> object:
        language = self.triton.language
        if value is None or type(value) in (bool, int, float, str) or isinstance(value, language.dtype):
            return repr(value)
        if isinstance(value, language.constexpr):
            return ["constexpr", self.spelt(value.value)]
        if isinstance(value, tuple | list):
            return [type(value).__name__, getattr(value, "_fields", ()), *map(self.spelt, value)]
        if isinstance(value, ModuleType) and _is_tritons(value.__name__):
            return value.__name__
        if isinstance(value, self.triton.JITFunction) and not _is_tritons(value.fn.__module__):
            return self._function(value)
        if callable(value) and _is_tritons(getattr(getattr(value, "fn", value), "__module__", None)):
            return [value.__module__, getattr(value, "__qualname__", None) or self._refuse()]
        return self._refuse()

    def _refuse(self) -> object:
        raise _OpaqueError

    def _function(self, function: Any) -> object:
        if id(function) in self.functions:
            return self.functions[id(function)]
        self.functions[id(function)] = len(self.functions)
        if function._repr is not None:
            raise _OpaqueError
        scope, own = function.get_capture_scope(), function.fn.__code__.co_varnames
        found = {}
        with forks.PARSING:
            tree = function.parse()
        for name, *attributes in _paths(tree):
            value, usable = (
                scope.get(name, scope),
                (ModuleType, self.triton.JITFunction, self.triton.language.constexpr),
            )
            # A script's own arrays and sizes often have the names of a kernel's locals.
            if value is scope or (name in own and not isinstance(value, usable)):
                continue
            while attributes and isinstance(value, ModuleType) and not _is_tritons(value.__name__):
                name = f"{name}.{attributes[0]}"
                value = getattr(value, attributes.pop(0), None)
            if name not in found:
                found[name] = self.spelt(value)
        place = function.fn.__module__, function.fn.__qualname__, ttir.span_of(function)
        return [function.src, function.raw_src, place, function.noinline, found]


def identity(source: Any, options: Mapping[str, Any], target: Target) -> str | None:
    """Equal only where the TTIR is, as things stand now. None if that cannot be told."""
    from triton import knobs

    speller = _Speller()
    try:
        seen = speller.spelt([source.fn, list(source.constants.items())])
    except _OpaqueError:
        return None
    triton = speller.triton
    build = triton.__version__, triton.__file__, os.stat(triton.__file__).st_mtime_ns
    settings = knobs.language.knobs, knobs.compilation.knobs
    parts = seen, source.signature, source.attrs, options, build, settings, registry.fingerprint(target), target.name
    return repr(parts)


def _name(key: object, place: int) -> str:
    return hashlib.sha256(repr(("imported", key, place)).encode()).hexdigest() + KERNEL


def _seal(name: str, data: bytes) -> bytes:
    return hashlib.sha256(name.encode() + data).digest()


def imports(key: object) -> Iterator[Imported]:
    """Those kept under this key. The cache gives only files that no other user could have written."""
    for place in range(_MOST_KEPT):
        content = cache.read(name := _name(key, place))
        if content[:32] != _seal(name, content[32:]):
            return
        yield pickle.loads(content[32:]).program


def keep(key: object, place: int, imported: Imported) -> None:
    """`place` is the number of those that `imports` gave."""
    if cache.enabled and not imported.needs_device:
        name, data = _name(key, min(place, _MOST_KEPT - 1)), pickle.dumps(Parcel(cast(Any, imported)))
        cache.write(name, _seal(name, data) + data)
