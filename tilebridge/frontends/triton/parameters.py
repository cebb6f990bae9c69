"""The parameters of an imported kernel, and where each finds its value among the numbers of a launch."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tilebridge.core.errors import Span
from tilebridge.core.ir import INDEX, ONE, ZERO, Buffer, DType, Expr, Space, Var, cast, const, dtypes
from tilebridge.core.ir.buffers import UNBOUNDED
from tilebridge.core.ir.linear import combine, terms_of
from tilebridge.core.ir.program import LARGEST_SIZE
from tilebridge.frontends.triton.assumptions import Assumptions
from tilebridge.frontends.triton.values import Pointee, Value

MEMORY_START, _MEMORY_BYTES = 4096, 1 << 47
"""The tensor through which addresses that come from data are followed."""
_GRID_LIMITS = ((65535, 1 << 20, (1 << 31) - 1), (1, 65535, (1 << 31) - 1), (1, 65535, (1 << 31) - 1))
LARGEST_PLAIN_SIZE = 1 << 30
"""Up to here, a size can be rounded up to whole tiles without leaving 32 bits."""


class Leaf(NamedTuple):
    """One argument as the device sees it. A pointer has three numbers: its address, and the elements of its
    allocation from there on and before it. A scalar has one. The grid's three follow those of all leaves.
    """

    name: str
    dtype: DType
    is_pointer: bool = False
    specialised: bool = True

    def number(self, value: Any) -> Any:
        return float(value) if self.dtype.is_float else self.dtype.wrap(int(value))


class Facts(NamedTuple):
    low: int
    high: int
    divisor: int = 1


def integer_facts(value: int, leaf: Leaf) -> Facts:
    """Coarse, so that few programs serve all values."""
    if value == 1 and leaf.specialised:
        return Facts(1, 1)
    divisor = min(value & -value or 16, 16) if leaf.specialised and value % 4 == 0 else 1
    low, high = (value > 0, LARGEST_PLAIN_SIZE) if 0 <= value <= LARGEST_PLAIN_SIZE else leaf.dtype.limits
    return Facts(-(-low // divisor) * divisor, high // divisor * divisor, divisor)


def offset_facts(offset: int) -> Facts:
    return integer_facts(offset, Leaf("", INDEX)) if offset else Facts(0, 0)


def grid_limits(grid: Sequence[int]) -> tuple[int, ...]:
    pairs = zip(grid, _GRID_LIMITS, strict=True)
    return tuple([limits[(extent > limits[0]) + (extent > limits[1])] for extent, limits in pairs])


def is_size(leaf: Leaf) -> bool:
    return not leaf.is_pointer and leaf.dtype in (dtypes.int32, INDEX)


@dataclass(frozen=True)
class _Root:
    lead: Var
    address: Var


class Parameters:
    """`aliases` leads from the position of a pointer to that of a lower one into the same allocation. It becomes an
    offset from that one, which its third number holds, so that the other tensors still count as separate.
    """

    def __init__(
        self,
        leaves: Sequence[Leaf],
        numbers: Sequence[Any],
        aliases: Mapping[int, int],
        span: Span | None,
        is_general: bool = False,
    ) -> None:
        """A kernel that `is_general` takes any sizes, and asserts on the device what others check at launch."""
        self.span, self.aliases = span, aliases
        self.assumptions = Assumptions(is_general)
        self.constants: dict[str, int] = {}
        """The sizes that are compiled in."""
        self.positions: dict[Buffer | Var, int] = {}
        """Among the numbers of a launch."""
        self.params: list[Buffer | Var] = []
        self.memory = Buffer.dense("memory", dtypes.uint8, Space.GLOBAL, [_MEMORY_BYTES], span)
        self._numbers = numbers
        self._roots: dict[Buffer, _Root] = {}
        self._views: dict[tuple[object, ...], Buffer] = {}
        *places, at = itertools.accumulate((3 if leaf.is_pointer else 1 for leaf in leaves), initial=0)
        placed = dict(zip(places, leaves, strict=True))
        own = {
            place: self._pointer(leaf, place) if leaf.is_pointer else self._scalar(leaf, place)
            for place, leaf in placed.items()
            if place not in aliases
        }
        self.values = [
            own.get(place) or self._alias(leaf, place, own[aliases[place]]) for place, leaf in placed.items()
        ]
        self.grid: list[Expr] = []
        self.blocks: list[Var] = []
        for axis, limit in enumerate(grid_limits(numbers[at:])):
            limit = LARGEST_PLAIN_SIZE if is_general and axis == 0 else limit
            self.grid.append(self._size(f"grid_{'xyz'[axis]}", Facts(1, limit), at + axis) if limit > 1 else ONE)
            self.blocks.append(Var.below(f"block_{'xyz'[axis]}", limit))
            self.assumptions.extents[self.blocks[-1]] = self.grid[-1]

    def _size(self, name: str, facts: Facts, at: int) -> Expr:
        if facts.low == facts.high:
            self.constants[name] = facts.low
            return const(facts.low)
        var = Var(name, INDEX, *facts)
        self.params.append(var)
        self.positions[var], self.assumptions.sample[var] = at, self._numbers[at]
        return var

    def _scalar(self, leaf: Leaf, at: int) -> Value:
        if is_size(leaf):
            facts = integer_facts(self._numbers[at], leaf)
            if self.assumptions.is_general and facts.low < facts.high:
                facts = Facts(0, LARGEST_PLAIN_SIZE) if facts.low >= 0 else Facts(*leaf.dtype.limits)
            return Value(cast(self._size(leaf.name, facts, at), leaf.dtype))
        var = Var(leaf.name, leaf.dtype)
        self.params.append(var)
        self.positions[var] = at
        return Value(cast(var, signed(leaf.dtype)))

    def _pointer(self, leaf: Leaf, at: int) -> Value:
        size, lead = (Var(f"{leaf.name}_{part}", INDEX, 0, LARGEST_SIZE) for part in ("size", "lead"))
        buffer = Buffer.dense(leaf.name, leaf.dtype, Space.GLOBAL, [size], self.span)
        address = Var(f"{leaf.name}_address", INDEX, 0, 1 << 57, leaf.dtype.bytes)
        self._roots[buffer] = _Root(lead, address)
        self.params.append(buffer)
        self.positions |= {buffer: at, address: at, size: at + 1, lead: at + 2}
        self.assumptions.sample[lead] = self._numbers[at + 2]
        return Value(ZERO, (), Pointee(signed(leaf.dtype), buffer))

    def _alias(self, leaf: Leaf, at: int, other: Value) -> Value:
        assert other.pointee
        facts = offset_facts(self._numbers[at + 2])
        facts = Facts(0, LARGEST_PLAIN_SIZE) if self.assumptions.is_general and facts.low < facts.high else facts
        offset = self._size(f"{leaf.name}_offset", facts, at + 2)
        return Value(offset, (), Pointee(signed(leaf.dtype), other.pointee.root))

    def _include(self, param: Buffer | Var) -> None:
        if param not in self.params:
            self.params.append(param)

    def absolute(self, pointer: Value) -> Value:
        """The same pointer, as an address."""
        assert pointer.pointee
        dtype, root = pointer.pointee.dtype, pointer.pointee.root
        if root is None:
            return pointer
        self._include(self._roots[root].address)
        return Value(self._roots[root].address + pointer.expr * dtype.bytes, pointer.axes, Pointee(dtype, None))

    def view(self, root: Buffer, dtype: DType, shape: tuple[Expr, ...], strides: tuple[Expr, ...]) -> Buffer:
        key = (root, dtype, shape, strides)
        if key not in self._views:
            self._views[key] = dataclasses.replace(root, dtype=dtype, shape=shape, strides=strides, base=root)
        return self._views[key]

    def _starts_allocation(self, root: Buffer) -> bool:
        lead, assumptions = self._roots[root].lead, self.assumptions
        return not assumptions.sample[lead] if assumptions.is_general else assumptions.within(lead, 0, 0)

    def flat(self, pointer: Value, dtype: DType | None = None, bounded: bool = False) -> tuple[Buffer, Expr]:
        """The array that a pointer indexes, and the index. `bounded` asks for its true extent, where that is safe."""
        assert pointer.pointee
        dtype, root, index = dtype or pointer.pointee.dtype, pointer.pointee.root, pointer.expr
        if root is None:
            self._include(self.memory)
            return self.view(self.memory, dtype, (UNBOUNDED,), (ONE,)), _in_elements(index - MEMORY_START, dtype.bytes)
        if not bounded or (index.low < 0 and not self._starts_allocation(root)):
            return self.view(root, dtype, (UNBOUNDED,), (ONE,)), index
        extent = root.shape[0] * root.dtype.bytes // dtype.bytes
        return root if dtype is root.dtype else self.view(root, dtype, (extent,), (ONE,)), index


def _in_elements(offset: Expr, size: int) -> Expr:
    """Term by term. The range of a loaded address is too wide for the algebra to do so, but its sum does not wrap."""
    terms, constant = terms_of(offset)
    whole = [(term, factor // size) for term, factor in terms.items() if factor % size == 0]
    rest = combine(((term, factor) for term, factor in terms.items() if factor % size), constant % size)
    return combine(whole, constant // size) + rest // size


def signed(dtype: DType) -> DType:
    return dtypes.DTYPES[f"int{dtype.bits}"] if dtype.is_integer else dtype
