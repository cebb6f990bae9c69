"""One compiled variant of a program: its source, its binary and its launch plan, as data that can be stored."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass
from typing import Any

from tilebridge.core.errors import Span
from tilebridge.core.ir import ONE, Buffer, Descriptor, Lowered, Note, ThreadKernel
from tilebridge.plugins.devices import DESCRIPTOR, POINTER, Binary, Entry, Function
from tilebridge.runtime.formulas import Formulas, Step
from tilebridge.runtime.signature import slots_of

FORMAT = 1


@dataclass(frozen=True)
class MapPlan:
    """How to make a `TensorMap`. `extents` gives its shape and then its strides."""

    position: int
    dtype: str
    extents: Formulas
    box: tuple[int, ...]
    swizzle: int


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
        return json.dumps([FORMAT, head], default=_plain).encode() + b"\0" + self.binary.image

    @staticmethod
    def decode(data: bytes) -> Artifact:
        """Raises ValueError for another format."""
        head, _, image = data.partition(b"\0")
        version, artifact = json.loads(head, object_hook=_record)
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


_RECORDS: dict[str, Any] = {
    kind.__name__: kind for kind in (Artifact, Binary, Entry, Formulas, Function, KernelPlan, MapPlan, Note, Span)
}


def _plain(value: Any) -> object:
    if isinstance(value, bytes):
        return None
    return {"record": type(value).__name__} | {f.name: getattr(value, f.name) for f in dataclasses.fields(value)}


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


def _record(fields: dict[str, Any]) -> object:
    kind = _RECORDS[fields.pop("record")]
    fields = {name: _frozen(value) for name, value in fields.items()}
    if kind is Formulas:
        fields["steps"] = tuple(map(Step._make, fields["steps"]))
    return kind(**fields)
