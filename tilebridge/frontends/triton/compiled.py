"""One specialisation of a Triton kernel: its types, constants and options. It stands in for Triton's `CompiledKernel`.

A launch goes from its arguments' coarse facts to the programs imported under them, from there by their assumptions to
one program, and by alignment and overlap to one variant of that.
"""

from __future__ import annotations

import hashlib
import math
import operator
import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

from tilebridge.core import forks
from tilebridge.core.errors import ArgumentError, TargetError, UnsupportedError
from tilebridge.core.ir import Buffer, Guards, SizeFacts
from tilebridge.core.ir.program import LARGEST_SIZE
from tilebridge.core.target import Target
from tilebridge.frontends.triton import mlir, ttir
from tilebridge.frontends.triton.arguments import Allocation, Layout, allocation_of, follow
from tilebridge.frontends.triton.parameters import (
    MEMORY_START,
    Parameters,
    grid_limits,
    integer_facts,
    is_size,
    offset_facts,
)
from tilebridge.plugins.devices import HOST, Device, Launch, Place
from tilebridge.runtime import arrays, destinations
from tilebridge.runtime.destinations import Destination
from tilebridge.runtime.kernel import JITKernel
from tilebridge.runtime.memo import remember
from tilebridge.runtime.signature import slots_of
from tilebridge.runtime.variants import Variant

if TYPE_CHECKING:
    from tilebridge.frontends.triton.importer import Imported

_ALIGNMENT = 16
_SIZES = SizeFacts(0, (1 << 31) - 1), SizeFacts(0, LARGEST_SIZE)
_lock = forks.lock()


class Bound(NamedTuple):
    """A launch that is ready to be queued, any number of times."""

    launch: Launch
    stream: Callable[[], int]
    compiled: Compiled
    sibling: Sibling | None = None


@dataclass(frozen=True)
class Sibling:
    """Binds launches with the same coarse facts and sizes of tensors, but other addresses and numbers."""

    bound: Bound
    choice: Choice
    variant: Variant
    numbers: Sequence[Any]
    pointers: Sequence[tuple[int, int, int, int]]
    """The position of each among the numbers and among the arguments, and its bytes before and from there on."""
    scalars: Sequence[tuple[int, int, Callable[[Any], Any]]]

    def bind(self, arguments: Sequence[Any], grid: Sequence[int]) -> Bound | None:
        numbers, spans = [*self.numbers[:-3], *(*grid, 1, 1)[:3]], []
        for at, position, before, after in self.pointers:
            address = numbers[at] = arguments[position].data_ptr()
            spans.append((address - before, address + after, at))
        for at, position, number in self.scalars:
            numbers[at] = number(arguments[position])
        choice, variant = self.choice, self.variant
        if choice.overlaps(spans) or not choice.accepts(numbers):
            return None
        assert variant.device
        return Bound(variant.bind(choice.slots(numbers, variant.device)), self.bound.stream, self.bound.compiled)


class Choice:
    """An imported kernel, with its variants."""

    def __init__(self, imported: Imported) -> None:
        self.imported = imported
        positions = imported.parameters.positions
        self._inputs = {var: positions[var] for var in imported.parameters.assumptions.inputs()}
        self._written = {positions[buffer] for buffer in imported.written if buffer in positions}
        self._tensors = {at for holder, at in positions.items() if isinstance(holder, Buffer)}
        sample = imported.parameters.assumptions.sample
        self._verdicts = {tuple([sample[var] for var in self._inputs]): True}
        self._kernels: dict[bool, JITKernel] = {}
        self._variants: dict[Hashable, tuple[JITKernel, Variant]] = {}
        self._slots: list[int] = []

    def accepts(self, numbers: Sequence[Any]) -> bool:
        key = tuple([numbers[at] for at in self._inputs.values()])
        if key not in self._verdicts:
            holds = self.imported.parameters.assumptions.hold_for(dict(zip(self._inputs, key, strict=True)))
            return remember(self._verdicts, key, holds)
        return self._verdicts[key]

    def clashes(self, allocations: Mapping[int, Allocation]) -> list[tuple[int, int]]:
        """The pairs of tensors that may share memory, of which the kernel writes the first."""
        for at in self._written:
            own = allocations[at]
            if not own.writable:
                name = next(each.name for each, place in self.imported.parameters.positions.items() if place == at)
                raise ArgumentError(f"argument {name!r} is read-only, but the kernel writes to it", self.imported.span)
        return self.overlaps([(each.start, each.end, at) for at, each in allocations.items()])

    def overlaps(self, spans: Sequence[tuple[int, int, int]]) -> list[tuple[int, int]]:
        """The same, from the start, the end and the position of each."""
        return [
            (at, other)
            for low, high, at in spans
            if at in self._written
            for start, end, other in spans
            if low < end and start < high and at != other and other in self._tensors
        ]

    def variant(
        self, numbers: Sequence[Any], allocations: Mapping[int, Allocation], where: Destination, device: Device | None
    ) -> tuple[JITKernel, Variant]:
        if where.interpreter and self.imported.needs_device:
            raise self.imported.needs_device
        overlapping = bool(self.clashes(allocations)) or self.imported.follows_addresses
        misaligned = tuple([at for at in allocations if numbers[at] % _ALIGNMENT])
        is_large = any(numbers[at + 1] > _SIZES[0].high for at in allocations)
        key = (overlapping, misaligned, is_large, where, device)
        if key not in self._variants:
            with _lock:
                kernel, positions = self._kernel(overlapping, where), self.imported.parameters.positions
                params = list(enumerate(kernel.program.params))
                slots = [n for n, param in params if isinstance(param, Buffer) and positions.get(param) in misaligned]
                guards = Guards((_SIZES[is_large],) * len(kernel.program.sizes), frozenset(slots), overlapping)
                self._variants[key] = kernel, kernel._variant(where, guards, device)
        return self._variants[key]

    def _kernel(self, overlapping: bool, where: Destination) -> JITKernel:
        if overlapping not in self._kernels:
            program, positions = self.imported.program(overlapping), self.imported.parameters.positions
            self._slots = [positions.get(holder, -1) for holder in slots_of(program)]
            self._kernels[overlapping] = JITKernel(program, where.name, self.imported.options)
        return self._kernels[overlapping]

    def slots(self, numbers: Sequence[Any], device: Device) -> list[Any]:
        return [*(numbers[at] if at >= 0 else MEMORY_START for at in self._slots), device.units]


class Compiled:
    """What it tells of code and resources is about the variant that the latest new kind of launch chose."""

    function = module = packed_metadata = None

    def __init__(self, source: Any, options: Mapping[str, Any], target: str | None) -> None:
        self.src, self.name, self.target = source, source.name, target
        self.span = ttir.span_of(source.fn)
        self.options = ttir.checked_options(options, self.span)
        self.layout = Layout(source, self.span)
        self.choice: Choice | None = None
        self._latest: tuple[JITKernel, Variant] | None = None
        self._modules: dict[Target, tuple[str, mlir.Operation]] = {}
        self._identities: dict[Target, str | None] = {}
        self._choices: dict[Hashable, list[Choice]] = {}
        self._places: dict[tuple[Place | None, ...], tuple[Destination, Device]] = {}
        self.leaf_at = [leaf for leaf in self.layout.leaves for _ in range(3 if leaf.is_pointer else 1)]
        self._sized = [(at, leaf) for at, leaf in enumerate(self.leaf_at) if is_size(leaf)]

    def module_for(self, target: Target) -> tuple[str, mlir.Operation]:
        with _lock:
            if target not in self._modules:
                text = ttir.make_ttir(self.src, self.options, target)
                self._modules[target] = text, mlir.parse(text, ttir.library_folder())
            return self._modules[target]

    def _choose(
        self, arguments: Sequence[Any], numbers: Sequence[Any], aliases: Mapping[int, int], target: Target
    ) -> Choice:
        pads = tuple([follow(arguments, path) == "nan" for path in self.layout.descriptors])
        facts = [integer_facts(numbers[at], leaf) for at, leaf in self._sized]
        facts += [offset_facts(numbers[at + 2]) for at in aliases]
        coarse = (pads, grid_limits(numbers[-3:]), *facts, *aliases.items())
        choices = self._choices.setdefault((target, coarse), [])
        for choice in choices:
            if choice.accepts(numbers):
                return choice
        with _lock:
            choice = self._imported(numbers, aliases, pads, target, coarse)
        choices.append(choice)
        self.name = choice.imported.name
        return choice

    def _imported(
        self, numbers: Sequence[Any], aliases: Mapping[int, int], pads: Sequence[bool], target: Target, coarse: object
    ) -> Choice:
        """From the disk cache if it can be. Once there is TTIR, that decides what the kernel means."""
        from tilebridge.frontends.triton import stored
        from tilebridge.frontends.triton.importer import Imported

        if target not in self._modules:
            self._identities[target] = stored.identity(self.src, self.options, target)
        identity, place = self._identities.get(target), 0
        key = identity, self.layout.leaves, coarse
        for choice in map(Choice, stored.imports(key)) if identity else ():
            if choice.accepts(numbers):
                return choice
            place += 1
        parameters = Parameters(self.layout.leaves, numbers, aliases, self.span)
        imported = Imported(self.module_for(target)[1], parameters, pads, self.options, target)
        if identity:
            imported.program(overlapping=False)
            stored.keep(key, place, imported)
        return Choice(imported)

    def _aliases(
        self, clashes: Sequence[tuple[int, int]], allocations: Mapping[int, Allocation], numbers: list[Any]
    ) -> dict[int, int]:
        """Leads each clashing pointer to the lowest in its allocation, and puts the offset among its numbers."""
        aliases = {}
        involved = sorted({at for pair in clashes for at in pair}, key=lambda at: (numbers[at], at))
        for at in involved:
            first = next(other for other in involved if allocations[other][1:] == allocations[at][1:])
            offset, remainder = divmod(numbers[at] - numbers[first], self.leaf_at[at].dtype.bytes)
            if first != at and not remainder:
                aliases[at], numbers[at + 2] = first, offset
        return aliases

    def _where(self, allocations: Mapping[int, Allocation]) -> tuple[Destination, Device]:
        places = tuple([each.place if each.end > each.start else None for each in allocations.values()])
        if places not in self._places:
            named = {place: self.leaf_at[at].name for at, place in zip(allocations, places, strict=True) if place}
            anywhere = next((each.place for each in allocations.values() if each.place), None)
            listed = " and ".join(f"{name!r} is on {destinations.describe_place(at)}" for at, name in named.items())
            hint = "Arguments are never copied. Move it with its own library, or with tilebridge.to_device."
            if len(named) > 1:
                raise ArgumentError(f"argument {listed}", self.span, hint)
            try:
                self._places[places] = destinations.select(self.target, next(iter(named), anywhere))
            except destinations.WrongPlaceError as error:
                raise ArgumentError(f"argument {listed}, but {error.message}", self.span, hint) from None
        return self._places[places]

    @forks.shielded()
    def _prepare(
        self, arguments: Sequence[Any], grid: Sequence[int], needs_device: bool
    ) -> tuple[list[Any], Choice, Variant]:
        if not 1 <= len(grid) <= 3:
            raise ArgumentError(f"the grid has {len(grid)} axes, but must have one to three", self.span)
        if min(grid) < 0:
            raise ArgumentError(f"the grid {tuple(grid)} has a negative extent", self.span)
        numbers, allocations = self.layout.read(arguments)
        numbers += [max(extent, 1) for extent in (*grid, 1, 1)[:3]]
        device: Device | None
        try:
            where, device = self._where(allocations)
        except (ArgumentError, TargetError):
            if needs_device:
                raise
            where, device = destinations.resolve(self.target), None
        choice = self._choose(arguments, numbers, {}, where.target)
        if aliases := self._aliases(choice.clashes(allocations), allocations, numbers):
            choice = self._choose(arguments, numbers, aliases, where.target)
        self.choice = choice
        latest = self._latest = choice.variant(numbers, allocations, where, device)
        return numbers, choice, latest[1]

    def build(self, arguments: Sequence[Any], grid: Sequence[int]) -> Compiled:
        """Compiles what a launch with these arguments would run. Needs no device."""
        self._prepare(arguments, grid, needs_device=False)[2].resources()
        return self

    def bind(self, arguments: Sequence[Any], grid: Sequence[int]) -> Bound:
        """`arguments` has one for each parameter, constant or not."""
        numbers, choice, variant = self._prepare(arguments, grid, needs_device=True)
        device = variant.device
        assert device
        if (
            self.options["launch_cooperative_grid"]
            and math.prod(grid) > device.units
            and not variant.destination.interpreter
        ):
            message = (
                f"a cooperative grid of {math.prod(grid)} programs exceeds the {device.units} that surely run at once"
            )
            raise UnsupportedError(message, self.span)
        launch = variant.bind(choice.slots(numbers, device)) if min(grid) > 0 else lambda _: None
        owners = [] if device.place == HOST else self.layout.owners(arguments)
        launch = arrays.awaited(launch, device) if any(map(arrays.is_foreign, owners)) else launch
        like = next(filter(arrays.is_torch, owners), None)
        bound = Bound(launch, arrays.stream_reader(device.place, like), self)
        is_plain = min(grid) > 0 and not self.options["launch_cooperative_grid"]
        return bound._replace(sibling=self._sibling(bound, arguments, numbers, choice, variant) if is_plain else None)

    def _sibling(
        self, bound: Bound, arguments: Sequence[Any], numbers: Sequence[Any], choice: Choice, variant: Variant
    ) -> Sibling | None:
        """There is one where the arguments are numbers and separate PyTorch tensors."""
        if choice.imported.parameters.aliases or variant.guards.overlapping:
            return None
        pointers, scalars, at = [], [], 0
        for (position, *within), leaf in zip(self.layout.paths, self.layout.leaves, strict=True):
            assert isinstance(position, int)
            if within or (leaf.is_pointer and not (arrays.is_torch(arguments[position]) and numbers[at + 1])):
                return None
            if leaf.is_pointer:
                address, start, end, *_ = allocation_of(arguments[position])
                pointers.append((at, position, address - start, end - address))
            else:
                scalars.append((at, position, leaf.number))
            at += 3 if leaf.is_pointer else 1
        return Sibling(bound, choice, variant, numbers, pointers, scalars)

    @property
    def latest(self) -> JITKernel:
        if self._latest is None:
            raise ArgumentError(f"{self.name} has no code before its first launch", self.span)
        kernel, variant = self._latest
        kernel._latest = variant
        return kernel

    @property
    def variant(self) -> Variant:
        return self.latest.variant

    def get_kernel_source(self) -> str:
        return self.latest.get_kernel_source()

    def explain(self) -> str:
        """What the compiler chose for each line of the Triton source, and why it refused a faster way."""
        lines = [self.latest.explain()]
        for note in self.choice.imported.notes if self.choice else ():
            lines += (
                [f"{os.path.basename(note.span.file)}:{note.span.line}: {note.span.text.strip()}"] if note.span else []
            )
            lines.append(f"    {note.text}")
        return "\n".join(lines)

    # What follows is the part of `CompiledKernel` that libraries use.

    def __getitem__(self, grid: Sequence[int]) -> Callable[..., None]:
        def launch(*arguments: Any, stream: int | None = None) -> None:
            bound = self.bind(arguments, tuple(map(operator.index, grid)))
            bound.launch(bound.stream() if stream is None else stream)

        return launch

    def run(self, x: int, y: int, z: int, stream: int | None, *rest: Any) -> None:
        """The kernel's arguments follow a handle, two kinds of metadata and two hooks."""
        self[x, y, z](*rest[5:], stream=stream)

    def launch_metadata(self, *_: object) -> None:
        """There is none for Triton's profiler."""

    def _init_handles(self) -> None:
        """A binary is loaded at its first launch."""

    @property
    def hash(self) -> str:
        return hashlib.sha256(f"tilebridge {self.src.hash()} {self.options}".encode()).hexdigest()

    def _resource(self, field: str) -> int:
        function = self._latest and self._latest[1].resources()[0][3]
        return getattr(function, field, None) or 0

    @property
    def n_regs(self) -> int:
        return self._resource("registers")

    @property
    def n_spills(self) -> int:
        return self._resource("spilled_bytes") // 4

    @property
    def metadata(self) -> SimpleNamespace:
        shared = self._latest[1].resources()[0][2] if self._latest else 0
        return SimpleNamespace(**self.options, name=self.name, shared=shared)

    @property
    def asm(self) -> dict[str, str]:
        return {"ttir": self.module_for(self.variant.target)[0], "source": self.get_kernel_source()}
