"""One compiled variant of a program: its source, its binary and its launch plan, as data that can be stored."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from tilebridge.core.errors import Span
from tilebridge.core.ir import ONE, Buffer, Descriptor, Lowered, Note, ThreadKernel
from tilebridge.plugins.devices import DESCRIPTOR, POINTER, Binary, Entry
from tilebridge.runtime import records
from tilebridge.runtime.formulas import Formulas
from tilebridge.runtime.signature import slots_of

FORMAT = 1


@records.stored
@dataclass(frozen=True)
class MapPlan:
    """How to make a `TensorMap`. `extents` gives its shape and then its strides."""

    position: int
    dtype: str
    extents: Formulas
    box: tuple[int, ...]
    swizzle: int


@records.stored
@dataclass(frozen=True)
class KernelPlan:
    name: str
    entry: Entry
    grid: Formulas
    """Three extents."""
    slots: tuple[int, ...]
    """Where each argument's value is. For a descriptor, that is its tensor's address."""
    maps: tuple[MapPlan, ...]
    span: Span | None


@records.stored
@dataclass(frozen=True, eq=False)
class Artifact:
    source: str
    binary: Binary
    kernels: tuple[KernelPlan, ...]
    notes: tuple[Note, ...]

    @staticmethod
    def of(lowered: Lowered, source: str, binary: Binary) -> Artifact:
        pairs = zip(lowered.kernels, binary.functions, strict=True)
        plans = tuple(_plan(lowered, kernel, function.symbol) for kernel, function in pairs)
        return Artifact(source, binary, plans, lowered.notes)

    def encode(self) -> bytes:
        """JSON, a zero byte, and the binary's image."""
        head = dataclasses.replace(self, binary=dataclasses.replace(self.binary, image=b""))
        return records.encode([FORMAT, head]).encode() + b"\0" + self.binary.image

    @staticmethod
    def decode(data: bytes) -> Artifact:
        """Raises ValueError for another format."""
        head, _, image = data.partition(b"\0")
        version, artifact = records.decode(head)
        if version != FORMAT or not isinstance(artifact, Artifact):
            raise ValueError(f"format {version} is not {FORMAT}")
        return dataclasses.replace(artifact, binary=dataclasses.replace(artifact.binary, image=image))


def _plan(lowered: Lowered, kernel: ThreadKernel, symbol: str) -> KernelPlan:
    slots = slots_of(lowered.program)
    slots[kernel.units] = len(slots)
    slots |= {new: slots[old.storage if isinstance(old, Buffer) else old] for new, old in kernel.origins.items()}
    types, places, maps = [], [], []
    for position, argument in enumerate(kernel.arguments):
        if isinstance(argument, Descriptor):
            extents = Formulas.of((*argument.shape, *argument.strides), slots)
            maps.append(MapPlan(position, argument.buffer.dtype.name, extents, argument.box, argument.swizzle))
            types.append(DESCRIPTOR)
            places.append(slots[argument.buffer])
        else:
            types.append(POINTER if isinstance(argument, Buffer) else argument.dtype.name)
            places.append(slots[argument])
    entry = Entry(symbol, kernel.threads, kernel.shared_bytes, tuple(types))
    grid = Formulas.of((*kernel.grid, ONE, ONE)[:3], slots)
    return KernelPlan(kernel.name, entry, grid, tuple(places), tuple(maps), kernel.span)
