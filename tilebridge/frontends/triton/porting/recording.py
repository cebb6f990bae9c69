"""Keeps one launch of each kernel, with its tensors as they were before and after."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tilebridge.core.errors import ArgumentError
from tilebridge.core.ir import DType
from tilebridge.core.ir.dtypes import uint8
from tilebridge.frontends.triton import arguments as argument_kinds
from tilebridge.frontends.triton.arguments import Allocation, follow
from tilebridge.frontends.triton.bridge import from_triton
from tilebridge.frontends.triton.compiled import Bound, Compiled
from tilebridge.frontends.triton.takeover import replaced
from tilebridge.plugins.devices import HOST
from tilebridge.runtime import arrays, destinations
from tilebridge.runtime.destinations import Destination


@dataclass
class Record:
    """`before` and `after` have each pointer's memory as a flat array, by the position of its address in `numbers`."""

    compiled: Compiled
    destination: Destination
    numbers: list[Any]
    nan_padded: tuple[bool, ...]
    overlaps: bool
    aliases: Mapping[int, int]
    before: dict[int, Any] = field(default_factory=dict)
    after: dict[int, Any] = field(default_factory=dict)
    others: frozenset[Compiled] = frozenset()
    """The kernel's other specialisations that were launched."""

    @property
    def name(self) -> str:
        return str(self.compiled.src.fn.__name__)

    @staticmethod
    def of(compiled: Compiled, arguments: Sequence[Any], grid: Sequence[int]) -> Record:
        """Of a launch that has just been bound."""
        numbers, allocations = compiled.layout.read(arguments)
        assert compiled.choice
        pads = tuple(follow(arguments, path) == "nan" for path in compiled.layout.descriptors)
        overlaps = bool(compiled.choice.clashes(allocations))
        aliases = compiled.choice.imported.parameters.aliases
        for at, first in aliases.items():
            numbers[at + 2] = (numbers[at] - numbers[first]) // compiled.leaf_at[at].dtype.bytes
        return Record(compiled, compiled.variant.destination, [*numbers, *(*grid, 1, 1)[:3]], pads, overlaps, aliases)


def _bytes_of(value: Any, allocation: Allocation) -> Any:
    if allocation.place == HOST:
        return arrays.host_run(allocation.start, allocation.end - allocation.start, uint8).copy()
    if not arrays.is_torch(value):
        return arrays.on_host(value).ravel(order="K").view(np.uint8)
    return value.new_empty(0, dtype=arrays.torch_dtype("uint8")).set_(value.untyped_storage().clone())


def flat_copies(compiled: Compiled, arguments: Sequence[Any]) -> dict[int, Any]:
    """Pointers into one allocation share its copy."""
    layout, copies, flat = compiled.layout, {}, {}
    for owner, (at, allocation) in zip(layout.owners(arguments), layout.read(arguments)[1].items(), strict=True):
        leaf = compiled.leaf_at[at]
        if allocation[1:3] not in copies:
            copies[allocation[1:3]] = _bytes_of(owner, allocation)
        rest = copies[allocation[1:3]][allocation.address - allocation.start :]
        rest = rest[: len(rest) - len(rest) % leaf.dtype.bytes]
        flat[at] = rest.view(arrays.torch_dtype(leaf.dtype.name) if arrays.is_torch(rest) else leaf.dtype.numpy)
    return flat


@contextlib.contextmanager
def recorded(only: str = "") -> Iterator[dict[object, Record]]:
    """Keeps the first launch of each kernel's last specialisation, which under `autotune` is the winner."""
    records: dict[object, Record] = {}
    bind = Compiled.bind

    def watched(compiled: Compiled, arguments: Sequence[Any], grid: Sequence[int]) -> Bound:
        bound, function = bind(compiled, arguments, grid), compiled.src.fn.fn
        if only not in ("", function.__name__) or min(grid) < 1:
            return bound
        record = Record.of(compiled, arguments, grid)

        def launch(stream: int) -> None:
            if function in records and records[function].compiled is compiled:
                return bound.launch(stream)
            if earlier := records.get(function):
                record.others = (earlier.others | {earlier.compiled}) - {compiled}
            record.before = flat_copies(compiled, arguments)
            bound.launch(stream)
            record.after, records[function] = flat_copies(compiled, arguments), record
            return None

        return bound._replace(launch=launch, sibling=None)

    with replaced(Compiled, "bind", watched):
        yield records


def _random(dtype: DType, shape: tuple[int, ...], random: np.random.Generator) -> Any:
    """Integers are 0 or 1, which most kernels can take as indices."""
    return (random.standard_normal(shape) if dtype.is_float else random.integers(0, 2, shape)).astype(dtype.numpy)


def launch(
    kernel: Any, grid: str, positional: Sequence[object], named: Mapping[str, object], target: str | None
) -> None:
    """Launches a kernel on random tensors, each given as in `fp16[128,64]`.

    With no target and no accelerator, it is simulated: a tensor given too small would crash the host.
    """
    random, target = np.random.default_rng(0), destinations.requested(target)
    if target is None and destinations.select(None, None)[1].place == HOST:
        target = destinations.SIMULATED

    def made(value: object) -> object:
        match = re.fullmatch(r"\*?(\w+)\[(\d+(?:, ?\d+)*)\]", value) if isinstance(value, str) else None
        if match is None:
            return value
        if match[1] not in argument_kinds.DTYPES:
            raise ArgumentError(f"there is no dtype {match[1]}", hint=f"There are {', '.join(argument_kinds.DTYPES)}.")
        shape = tuple(map(int, match[2].split(",")))
        return arrays.to_device(_random(argument_kinds.DTYPES[match[1]], shape, random), target)

    if not re.fullmatch(r"\d+(, ?\d+){0,2}", grid):
        raise ArgumentError(f"the grid {grid!r} is not one to three numbers", hint="Write it as in 8,2.")
    extents = tuple(map(int, grid.split(",")))
    from_triton(kernel, target)[extents](*map(made, positional), **{key: made(value) for key, value in named.items()})
