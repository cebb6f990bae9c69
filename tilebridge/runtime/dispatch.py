"""The path of a call, in three steps of which the last two are remembered.

A generated function reads the arguments. Their shapes, strides, dtypes and devices lead to a `Site`, made when those
were checked. Their addresses and scalars lead from there to a `Launch`, made when the guards chose a variant and its
arguments were packed. A repeated call costs two dictionary lookups, and shares only immutable data between threads.
"""

from __future__ import annotations

import operator
import struct
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeAlias

from tilebridge.core import forks
from tilebridge.core.ir import Guards
from tilebridge.plugins.devices import HOST, Device, Launch
from tilebridge.runtime import destinations, pytorch
from tilebridge.runtime.arrays import (
    View,
    allocator,
    awaited,
    describe,
    footprint,
    is_foreign,
    is_torch,
    poison,
    stream_reader,
)
from tilebridge.runtime.destinations import Destination, describe_place
from tilebridge.runtime.memo import remember
from tilebridge.runtime.signature import Parameter, Signature
from tilebridge.runtime.variants import Variant

FindVariant: TypeAlias = Callable[[Destination, Guards, Device], Variant]

_ALIGNMENT = 16
_DOUBLE = struct.Struct("d")
"""Floats are keyed by their bits, since 0.0 == -0.0 and NaN != NaN."""
_ABSENT = ...


def tensor_key(name: str) -> str:
    """Source text for all that a call must know of a PyTorch tensor, but its address. Other arrays make it raise."""
    return f"{name}.shape, {name}.stride(), {name}.dtype, {name}.device, "


class Site:
    """The calls whose arguments differ only in their addresses, and in scalars that shape no buffer."""

    @forks.shielded()
    def __init__(self, owner: Dispatcher, views: Mapping[int, View], scalars: Mapping[int, int | float]) -> None:
        signature = self.signature = owner.signature
        self.find_variant = owner.find_variant
        self.slots = signature.match(views, scalars)
        self.destination, self.device = _place(signature, views, owner.target)
        self.slots[-1] = self.device.units
        self.facts = tuple(size.facts(self.slots[size.slot]) for size in signature.sizes)
        owners = [view.owner for view in views.values()]
        like = next((each for each in owners if is_torch(each)), owners[0] if owners else None)
        self.waits = self.device.place != HOST and any(map(is_foreign, owners))
        self.stream = stream_reader(self.device.place, like)
        self.allocators = [
            allocator(self.device, like, each.dtype, *self._layout(each), each.array_dtype)
            for each in signature.allocated
        ]
        self.keyed = [*signature.inputs, *signature.allocated]
        self.extents = [
            (param, param.dtype.bytes, footprint(*param.layout(self.slots)) * param.dtype.bytes)
            for param in signature.inputs
            if param.slot in views
        ]
        self.self_overlapping = any(p.written and _repeats(views[p.slot]) for p, _, _ in self.extents)
        self.variants: dict[tuple[tuple[int, ...], bool], Variant] = {}
        self.launches: dict[tuple[Any, ...], Launch] = {}

    def _layout(self, param: Parameter) -> tuple[tuple[int, ...], tuple[int, ...]]:
        shape, strides = param.layout(self.slots)
        if min((*shape, *strides), default=0) < 0:
            raise param.error(f"would be allocated with shape {shape} and strides {strides}")
        return shape, strides

    def bind(self, key: tuple[Any, ...]) -> Launch:
        """`key` has the address or value of each input, and then the address of each allocated buffer."""
        slots = self.slots.copy()
        for param, value in zip(self.keyed, key, strict=True):
            if param.extents:
                slots[param.slot] = value
            else:
                slots[param.slot] = _DOUBLE.unpack(value)[0] if param.dtype.is_float else param.number(value)
        launch = self.variant(slots).bind(slots)
        return remember(self.launches, key, awaited(launch, self.device) if self.waits else launch, 1024)

    def variant(self, slots: Sequence[Any] | Mapping[int, Any]) -> Variant:
        facts = self._address_facts(slots)
        variant = self.variants.get(facts)
        if variant is None:
            guards = Guards(self.facts, frozenset(facts[0]), facts[1])
            variant = self.variants[facts] = self.find_variant(self.destination, guards, self.device)
        return variant

    def _address_facts(self, slots: Sequence[Any] | Mapping[int, Any]) -> tuple[tuple[int, ...], bool]:
        """The misaligned tensors, and whether a written one may overlap another. New buffers are neither."""
        misaligned: tuple[int, ...] = ()
        overlapping = self.self_overlapping
        earlier: list[tuple[int, int, bool]] = []
        for param, itemsize, size in self.extents:
            start = slots[param.slot]
            if not size:
                continue
            if start % _ALIGNMENT:
                if start % itemsize:
                    raise param.error(f"is not aligned to its {itemsize}-byte elements", "Pass an aligned copy.")
                misaligned += (param.slot,)
            for other_start, other_end, written in earlier:
                if start < other_end and other_start < start + size and (written or param.written):
                    overlapping = True
            earlier.append((start, start + size, param.written))
        return misaligned, overlapping


def _repeats(view: View) -> bool:
    """Whether two elements of a view may have one address."""
    reach = 0
    for stride, extent in sorted(zip(view.strides, view.shape, strict=True)):
        if extent > 1:
            if stride <= reach:
                return all(view.shape)
            reach += (extent - 1) * stride
    return False


def _place(signature: Signature, views: Mapping[int, View], target: str | None) -> tuple[Destination, Device]:
    tensors = [(param, views[param.slot].place) for param in signature.inputs if param.slot in views]
    if not tensors:
        return destinations.select(target, None)
    first, place = next((pair for pair in tensors if pair[1] != HOST), tensors[0])
    hint = "Arguments are never copied. Move it with its own library, or with tilebridge.to_device."
    try:
        chosen = destinations.select(target, place)
    except destinations.WrongPlaceError as error:
        raise first.error(f"is on {describe_place(place)}, but {error.message}", hint) from None
    for param, other in tensors:
        if other != place:
            raise param.error(f"is on {describe_place(other)}, but {first.name!r} is on {describe_place(place)}", hint)
    return chosen


class Dispatcher:
    def __init__(self, signature: Signature, target: str | None, find_variant: FindVariant) -> None:
        self.signature = signature
        self.target = target
        self.find_variant = find_variant
        self.sites: dict[Hashable, Site] = {}

    def read(self, arguments: Sequence[object]) -> tuple[dict[int, View], dict[int, int | float]]:
        """The tensors and the scalars among the inputs, by slot. A tensor left out with None has no entry."""
        pairs = list(zip(self.signature.inputs, arguments, strict=True))
        views = {p.slot: p.view(value) for p, value in pairs if p.extents and not (value is None and p.optional)}
        return views, {param.slot: param.number(value) for param, value in pairs if not param.extents}

    def _site(self, views: Mapping[int, View], scalars: Mapping[int, int | float]) -> Site:
        parts: list[object] = []
        for param in self.signature.inputs:
            found = _key_parts(views[param.slot]) if param.slot in views else ()
            parts += [found] if param.optional else found
        key = (*parts, *(scalars[param.slot] for param in self.signature.shaping))
        return self.sites.get(key) or remember(self.sites, key, Site(self, views, scalars))

    def variant(self, arguments: Sequence[object]) -> Variant:
        """The one that a call would run."""
        views, scalars = self.read(self.signature.arrange(arguments, {}))
        return self._site(views, scalars).variant({slot: view.address for slot, view in views.items()})

    def general(
        self, kernel: Any, positional: Sequence[object], named: Mapping[str, object], poisoned: bool = False
    ) -> Any:
        """Any call: the first at a site, one with arrays of another library than PyTorch, or a wrong one."""
        signature = self.signature
        arguments = signature.arrange([each for each in positional if each is not _ABSENT], named)
        if any(map(pytorch.is_fake, arguments)):
            return pytorch.call_kernel(kernel, arguments, {})
        views, scalars = self.read(arguments)
        site = self._site(views, scalars)
        made = {param: allocate() for param, allocate in zip(signature.allocated, site.allocators, strict=True)}
        for param in signature.outputs if poisoned else ():
            poison(made[param])
        values = (
            {param.slot: 0 for param in signature.inputs}
            | {slot: view.address for slot, view in views.items()}
            | scalars
        )
        inputs = [
            _DOUBLE.pack(values[param.slot]) if param.dtype.is_float and not param.extents else values[param.slot]
            for param in signature.inputs
        ]
        key = (*inputs, *(describe(array).address for array in made.values()))
        (site.launches.get(key) or site.bind(key))(site.stream())
        results = [made[param] for param in signature.outputs]
        return results if len(results) > 1 else next(iter(results), None)

    def generate(self) -> Callable[..., Any]:
        """`general` for PyTorch tensors at a known site, as straight code. Its text has no name of the user's."""
        signature = self.signature
        names = {param: f"a{param.slot}" for param in (*signature.inputs, *signature.allocated)}
        inputs = "".join(f"{names[param]}, " for param in signature.inputs)
        site_key = "".join(_key_text(param, names[param]) for param in signature.inputs if param.extents)
        site_key += "".join(f"index({names[param]}), " for param in signature.shaping)
        values = "".join(f"{_value_text(param, names[param])}, " for param in signature.inputs)
        made = [names[param] for param in signature.allocated]
        results = [names[param] for param in signature.outputs]
        lines = [
            f"def call(kernel, {inputs.replace(',', '=absent,')}/, *extra, **named):",
            "    if is_traced():",
            f"        return traced(kernel, [each for each in ({inputs}*extra,) if each is not absent], named)",
            "    try:",
            f"        site = {f'sites[{site_key}]' if any(each.extents for each in signature.inputs) else None}",
            f"        key = ({values})",
            "    except Exception:",
            "        site = None",
            "    if site is None or extra or named:",
            f"        return general(kernel, ({inputs}*extra,), named)",
            *(f"    {name} = site.allocators[{position}]()" for position, name in enumerate(made)),
            f"    key += ({''.join(f'{name}.data_ptr(), ' for name in made)})" if made else "",
            "    (site.launches.get(key) or site.bind(key))(site.stream())",
            f"    return [{', '.join(results)}]" if len(results) > 1 else f"    return {''.join(results)}",
        ]
        scope: dict[str, Any] = {"sites": self.sites, "general": self.general, "absent": _ABSENT}
        scope |= {"index": operator.index, "bits": _DOUBLE.pack}
        scope |= {"is_traced": pytorch.is_traced, "traced": pytorch.call_kernel}
        exec(compile("\n".join(lines), "<tilebridge launcher>", "exec"), scope)
        call: Callable[..., Any] = scope["call"]
        return call


def _key_text(param: Parameter, name: str) -> str:
    return f"() if {name} is None else ({tensor_key(name)}), " if param.optional else tensor_key(name)


def _value_text(param: Parameter, name: str) -> str:
    if param.extents:
        return f"0 if {name} is None else {name}.data_ptr()" if param.optional else f"{name}.data_ptr()"
    return f"bits({name})" if param.dtype.is_float else f"index({name})"


def _key_parts(view: View) -> tuple[object, ...]:
    """For a PyTorch tensor, this equals what `tensor_key` computes."""
    owner: Any = view.owner
    if is_torch(owner):
        return view.shape, view.strides, owner.dtype, owner.device
    return view.shape, view.strides, view.dtype, (view.place, view.writable, type(owner))
