"""Flattens a launch's arguments into the leaves that TTIR takes, and reads their numbers."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tilebridge.core.errors import ArgumentError, Span, UnsupportedError
from tilebridge.core.ir import INDEX, DType, dtypes
from tilebridge.frontends.triton.parameters import Leaf
from tilebridge.plugins.devices import Place
from tilebridge.runtime import arrays

DTYPES = {
    **{f"{sign[0]}{bits}": dtypes.DTYPES[f"{sign}{bits}"] for sign in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{f"fp{bits}": dtypes.DTYPES[f"float{bits}"] for bits in (16, 32, 64)},
    "i1": dtypes.boolean,
    "u1": dtypes.boolean,
    "bf16": dtypes.bfloat16,
    "fp8e4nv": dtypes.float8_e4m3fn,
    "fp8e5": dtypes.float8_e5m2,
}
"""By their names in Triton's signatures."""
_places: dict[object, Place] = {}


class Allocation(NamedTuple):
    """A pointer, and the bytes around it that it may reach. Those of a mock tensor are nowhere."""

    address: int
    start: int
    end: int
    place: Place | None
    writable: bool = True


class Pointer:
    """Shows any array to Triton as it expects a tensor."""

    def __init__(self, array: object) -> None:
        self.base = array
        self.dtype = arrays.describe(array).dtype

    def data_ptr(self) -> int:
        return 0


def presented(value: Any) -> Any:
    """An argument in a form from which Triton can tell its type."""
    if isinstance(value, tuple):
        items = map(presented, value)
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if isinstance(value, np.generic):
        return value.item()
    return Pointer(value) if not hasattr(value, "data_ptr") and arrays.is_array(value) else value


def owner_of(value: Any) -> Any:
    """The array behind a pointer that is wrapped, as by `triton.reinterpret`."""
    while not arrays.is_array(value) and hasattr(value, "base"):
        value = value.base
    return value


def allocation_of(value: Any) -> Allocation:
    value = owner_of(value)
    if arrays.is_torch(value):
        storage, device = value.untyped_storage(), value.device
        if device not in _places or value.is_neg():
            _places[device] = arrays.describe(value).place
        start = storage.data_ptr()
        return Allocation(value.data_ptr() or start, start, start + storage.nbytes(), _places[device])
    if isinstance(value, np.ndarray):
        view, root = arrays.describe(value), value
        while isinstance(root.base, np.ndarray):
            root = root.base
        return Allocation(view.address, *np.lib.array_utils.byte_bounds(root), view.place, view.writable)
    if type(value).__name__ == "MockTensor":
        return Allocation(0, 0, 0, None)
    view = arrays.describe(value)
    size = arrays.footprint(view.shape, view.strides) * dtypes.DTYPES[view.dtype].bytes
    return Allocation(view.address, view.address, view.address + size, view.place, view.writable)


class Layout:
    """The leaves of one specialisation of a kernel."""

    def __init__(self, source: Any, span: Span) -> None:
        self.span = span
        self.leaves: list[Leaf] = []
        self.paths: list[tuple[int | str, ...]] = []
        """The indices and attributes that lead from the arguments to each leaf."""
        self.descriptors: list[tuple[int | str, ...]] = []
        for position, param in enumerate(source.fn.params):
            kind = source.signature.get(param.name, "constexpr")
            for path, leaf in self._leaves((position,), param.name, kind, source.constants):
                self.paths.append(path)
                self.leaves.append(leaf._replace(specialised=not param.do_not_specialize))

    def _dtype(self, name: str, kind: str) -> DType:
        if kind not in DTYPES:
            raise UnsupportedError(f"argument {name!r} has the type {kind}, which is not supported", self.span)
        return DTYPES[kind]

    def _leaves(
        self, path: tuple[int, ...], name: str, kind: Any, constants: Mapping[Any, Any]
    ) -> Iterator[tuple[tuple[int | str, ...], Leaf]]:
        if kind == "constexpr" or path in constants:
            return
        if isinstance(kind, tuple):
            for place, (label, item) in enumerate(zip(getattr(kind, "_fields", range(len(kind))), kind, strict=True)):
                yield from self._leaves((*path, place), f"{name}_{label}", item, constants)
        elif match := re.match(r"tensordesc<(\w+)\[([^\]]*)\]", kind):
            self.descriptors.append((*path, "padding"))
            yield (*path, "base"), Leaf(name, self._dtype(name, match[1]), True)
            for field, dtype in (("shape", dtypes.int32), ("strides", INDEX)):
                for axis in range(match[2].count(",") + 1):
                    yield (*path, field, axis), Leaf(f"{name}_{field}_{axis}", dtype)
        else:
            yield path, Leaf(name, self._dtype(name, re.sub(r"^\*k?", "", kind)), kind.startswith("*"))

    def owners(self, arguments: Sequence[Any]) -> list[Any]:
        """The array of each pointer."""
        pairs = zip(self.paths, self.leaves, strict=True)
        return [owner_of(follow(arguments, path)) for path, leaf in pairs if leaf.is_pointer]

    def read(self, arguments: Sequence[Any]) -> tuple[list[Any], dict[int, Allocation]]:
        """The leaves' numbers, and each pointer's allocation by the position of its address among them."""
        numbers: list[Any] = []
        allocations = {}
        for path, leaf in zip(self.paths, self.leaves, strict=True):
            value = follow(arguments, path)
            if not leaf.is_pointer:
                numbers.append(leaf.number(value))
                continue
            try:
                address, start, end, *_ = allocations[len(numbers)] = allocation_of(value)
            except (TypeError, BufferError) as error:
                raise ArgumentError(f"argument {leaf.name!r} cannot be a pointer: {error}", self.span) from None
            size = leaf.dtype.bytes
            if address % size:
                raise ArgumentError(f"argument {leaf.name!r} is not aligned to its {size}-byte elements", self.span)
            numbers += (address, max(end - address, 0) // size, (address - start) // size)
        return numbers, allocations


def follow(value: Any, path: Sequence[int | str]) -> Any:
    for step in path:
        value = getattr(value, step) if isinstance(step, str) else value[step]
    return value
