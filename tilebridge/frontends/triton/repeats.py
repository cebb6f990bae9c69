"""Recognises a launch that repeats an earlier one, in as little Python as will do.

A function with the kernel's own signature looks up a reader by its arguments' types. The reader makes a key of all that
the launch depends on, and looks that up. Both are generated, so that neither has a loop. Failing that, a coarser key
may find an earlier launch whose program serves.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tilebridge.frontends.triton.arguments import allocation_of
from tilebridge.frontends.triton.compiled import Bound, Compiled, Sibling
from tilebridge.frontends.triton.parameters import LARGEST_PLAIN_SIZE, grid_limits
from tilebridge.runtime import arrays
from tilebridge.runtime.memo import remember


class Reader(NamedTuple):
    read: Callable[..., Hashable]
    known: dict[Hashable, Bound]
    classify: Callable[..., Hashable]
    siblings: dict[Hashable, Sibling]


ABSENT = object()
_MOST_LAUNCHES = 1024
_bits = struct.Struct("d").pack

_LAUNCH = """\
def launch({_}grid, /, {parameters} *{_}extra, **{_}options):
    if {_}extra or {_}function.hash is not {_}source {changed}:
        return {_}again({_}grid, {names} *{_}extra, **{_}options)
    if {_}callable({_}grid):
        if False {missing}:
            return {_}again({_}grid, {names} **{_}options)
        {_}grid = {_}grid({{{named} **{_}options}})
    if {_}type({_}grid) is not {_}tuple or {_}len({_}grid) != 1 or {_}type({_}grid[0]) is not {_}int:
        {_}grid = {_}extents({_}grid)
    try:
        {_}read, {_}known, {_}classify, {_}siblings = {_}readers[({types})]
        {_}launch, {_}stream, {_}compiled, {_}sibling = {_}known[{_}read({_}grid, {_}options, {names})]
    except {_}misses:
        {_}launch = None
    if {_}launch is None:
        {_}launch, {_}stream, {_}compiled, {_}sibling = {_}learn({_}grid, {_}options, ({names}))
    {_}launch({_}stream())
    return {_}compiled
"""
_UNFIT = (TypeError, ValueError, BufferError, RuntimeError)
"""Raised by an argument that cannot be a key. Binding it says if it is bad."""


def _frozen(value: Any) -> object:
    """Equal only for arguments that launch alike. Python holds 1 == True == 1.0, and 0.0 == -0.0."""
    kind = type(value)
    if isinstance(value, float | np.floating):
        return kind, _bits(value)
    if isinstance(value, tuple | list):
        return kind, *map(_frozen, value)
    if kind.__name__ in ("TensorDescriptor", "constexpr"):
        return kind, *map(_frozen, vars(value).values())
    if hasattr(value, "data_ptr") or arrays.is_array(value):
        return str(getattr(value, "dtype", None) or arrays.describe(value).dtype), allocation_of(value)
    return kind, value


def _key_text(name: str, value: object) -> str:
    if arrays.is_torch(value):
        return f"{name}.data_ptr(), {name}.dtype, {name}.untyped_storage().nbytes(), {name}.storage_offset()"
    if type(value) in (int, bool, str, type(None)):
        return name
    return f"{'bits' if type(value) is float else 'frozen'}({name})"


def _kind_text(name: str, value: object) -> str:
    """Equal for arguments that have the same type in Triton, the same coarse facts and allocations of one size."""
    if arrays.is_torch(value):
        return f"{_key_text(name, value).replace('data_ptr()', 'data_ptr() & 15')}, {name}.device, {name}.is_neg()"
    if type(value) is int:
        return f"{name} & 15 if 1 < {name} <= {LARGEST_PLAIN_SIZE} else ({name},)"
    return "None" if type(value) is float else _key_text(name, value)


def _reader(values: Sequence[Any], constant: Sequence[bool]) -> Reader:
    names = [f"a{position}" for position in range(len(values))]
    head = f"lambda {', '.join(['grid', 'options', *names])}: (tuple(options.items()) if options else (), "
    scope = {"bits": _bits, "frozen": _frozen, "limits": grid_limits}
    keys = list(map(_key_text, names, values))
    kinds = [
        key if fixed else _kind_text(*pair) for key, fixed, *pair in zip(keys, constant, names, values, strict=True)
    ]
    read = eval(f"{head}grid, {', '.join(keys)})", scope)
    classify = eval(f"{head}len(grid), min(grid) > 0, limits((*grid, 1, 1)[:3]), {', '.join(kinds)})", scope)
    return Reader(read, {}, classify, {})


def launcher(
    function: Any,
    readers: dict[Hashable, Reader],
    bind: Callable[[tuple[int, ...], Mapping[str, Any], Sequence[Any]], Bound],
    extents: Callable[[Any], tuple[int, ...]],
    again: Callable[..., Compiled],
) -> Callable[..., Compiled]:
    """`launch(grid, *arguments)`, for a `JITFunction` as it is now. Arguments that were left out are `ABSENT`.

    It turns to `again` if the number of arguments is wrong, or if the source or a global that it uses has changed.
    """

    def learn(grid: tuple[int, ...], options: Mapping[str, Any], values: Sequence[Any]) -> Bound:
        types = tuple(map(type, values))
        reader = readers.get(types) or remember(readers, types, _reader(values, constant))
        try:
            key, kind = reader.read(grid, options, *values), reader.classify(grid, options, *values)
            sibling = reader.siblings.get(kind)
        except _UNFIT:
            return bind(grid, options, values)
        bound = (sibling and sibling.bind(values, grid)) or bind(grid, options, values)
        if bound.sibling:
            remember(reader.siblings, kind, bound.sibling, _MOST_LAUNCHES)
        return remember(reader.known, key, bound, _MOST_LAUNCHES)

    constant = [param.is_constexpr for param in function.params]
    names, prefix = function.arg_names, "_"
    while any(name.startswith(prefix) for name in names):
        prefix += "_"
    source, watched = function.cache_key, watched_globals(function)
    scope = {each.__name__: each for each in (callable, type, tuple, len, int)} | {
        "function": function,
        "source": source,
        "watched": watched,
        "defaults": [param.default if param.has_default else ABSENT for param in function.params],
        "absent": ABSENT,
        "readers": readers,
        "misses": (KeyError, *_UNFIT),
        "learn": learn,
        "extents": extents,
        "again": again,
    }
    tests = [
        f"{prefix}watched[{n}][0].get({name!r}) is not {prefix}watched[{n}][2]"
        for n, (_, name, _) in enumerate(watched)
    ]
    text = _LAUNCH.format(
        _=prefix,
        parameters="".join(f"{name}={prefix}defaults[{place}], " for place, name in enumerate(names)),
        names="".join(f"{name}, " for name in names),
        named="".join(f"{name!r}: {name}, " for name in names),
        types="".join(f"{prefix}type({name}), " for name in names),
        missing="".join(f"or {name} is {prefix}absent " for name in names),
        changed="".join(f"or {test} " for test in tests),
    )
    namespace: dict[str, Any] = {prefix + name: value for name, value in scope.items()}
    exec(text, namespace)
    launch: Callable[..., Compiled] = namespace["launch"]
    launch.__qualname__ = function.__name__
    return launch


def watched_globals(function: Any) -> list[tuple[dict[str, Any], str, Any]]:
    """The scope, name and value of each global that a kernel uses."""
    return [(scope, name, scope.get(name)) for (name, _), (_, scope) in function.used_global_vals.items()]
