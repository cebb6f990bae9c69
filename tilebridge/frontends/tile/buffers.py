"""Buffers as user code sees them: whole tiles, boxes of them, their elements, and mutable scalars."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tilebridge.core import ir
from tilebridge.core.ir import Op, Space, walk
from tilebridge.frontends.tile import dtypes, values
from tilebridge.frontends.tile.builder import Launch, current
from tilebridge.frontends.tile.packing import HalfStore
from tilebridge.frontends.tile.positions import here, invalid, unsupported
from tilebridge.frontends.tile.values import Value

Indices = tuple[ir.Expr, ...]


class Tile:
    """A tensor, or a shared, fragment or local buffer. `owner` is the kernel that allocated it, if any."""

    def __init__(self, buffer: ir.Buffer, dtype: dtypes.dtype, owner: Launch | None = None) -> None:
        self.buffer = buffer
        self.dtype = dtype
        self.owner = owner

    @property
    def name(self) -> str:
        return self.buffer.name

    @property
    def shape(self) -> list[int | Value]:
        return [values.size(extent) for extent in self.buffer.shape]

    @property
    def strides(self) -> list[int | Value]:
        return [values.size(stride) for stride in self.buffer.strides]

    @property
    def whole(self) -> Box:
        return Box(self, (ir.ZERO,) * len(self.buffer.shape), self.buffer.shape)

    @property
    def memory(self) -> ir.Buffer:
        """The buffer that statements name."""
        return self.buffer

    @property
    def data(self) -> Tile:
        """`T.Tensor(shape, dtype, tile.data)` is a view."""
        return self

    def scope(self) -> str:
        return {Space.FRAGMENT: "local.fragment"}.get(self.buffer.space, self.buffer.space.value)

    def touch(self) -> Launch:
        launch = current().kernel(f"This use of {self.name}")
        if self.owner not in (None, launch):
            hint = "Allocate it again in this kernel. To pass data between kernels, use T.alloc_global."
            raise invalid(f"{self.name} was allocated by another T.Kernel", hint)
        launch.touched.add(self)
        return launch

    def locate(self, indices: Indices) -> tuple[ir.Buffer, Indices, ir.Expr]:
        """Where an element lives, and the condition under which it may be accessed there."""
        placement = self.touch().placements.get(self)
        return (self.buffer, indices, ir.TRUE) if placement is None else placement.locate(indices)

    def read(self, indices: Indices) -> ir.Expr:
        buffer, indices, inside = self.locate(indices)
        return ir.select(inside, ir.load(buffer, indices), self.touch().safe_values.get(self, 0))

    def write(self, indices: Indices, value: object) -> None:
        builder = current()
        buffer, indices, inside = self.locate(indices)
        store = ir.Store(buffer, indices, self.dtype(value).expr, span=here())
        builder.check_visible([store.value], store.span)
        builder.emit(store if inside is ir.TRUE else ir.If(inside, (store,)))

    def __getitem__(self, key: object) -> Element | Box:
        keys = tuple(key) if isinstance(key, tuple | list) else (key,)
        if len(keys) != len(self.buffer.shape):
            hint = "Give one index or slice for each axis; `:` takes a whole axis."
            raise invalid(f"{self!r} has {len(self.buffer.shape)} axes, but {len(keys)} are indexed", hint)
        if not any(isinstance(item, slice) for item in keys):
            return Element(self, tuple([values.offset(item) for item in keys]))
        axes = [_axis(item, extent) for item, extent in zip(keys, self.buffer.shape, strict=True)]
        return Box(self, tuple(start for start, _ in axes), tuple(extent for _, extent in axes))

    def __setitem__(self, key: object, value: object) -> None:
        place = self[key]
        if isinstance(place, Element):
            self.write(place.indices, value)
        else:
            from tilebridge.frontends.tile.copies import assign_box

            assign_box(place, value)

    def __iter__(self) -> Iterator[Value]:
        raise invalid(f"Python cannot iterate over {self!r}", "Loop over its indices with T.Parallel or T.serial.")

    def __repr__(self) -> str:
        return f"{self.name} {shape_text(self.buffer.shape)}"


class CodedTensor(Tile):
    """A tensor of bit patterns. `buffer` gives its shape in elements and is no part of the program, which has bytes."""

    def __init__(self, buffer: ir.Buffer, dtype: dtypes.dtype, memory: ir.Buffer) -> None:
        super().__init__(buffer, dtype)
        self._memory = memory

    @property
    def memory(self) -> ir.Buffer:
        return self._memory

    def pattern(self, indices: Indices) -> ir.Expr:
        self.touch()
        if self.dtype.bits == 8:
            return self.memory[indices]
        return self.memory[*indices[:-1], indices[-1] // 2] >> ir.cast(indices[-1] % 2 * 4, self.memory.dtype) & 15

    def read(self, indices: Indices) -> ir.Expr:
        assert self.dtype.code
        return self.dtype.code.decode(self.pattern(indices))

    def write(self, indices: Indices, value: object) -> None:
        self.touch()
        store = ir.Store if self.dtype.bits == 8 else HalfStore
        current().emit(store(self.memory, indices, values.pattern(value, self.dtype)))


def shape_text(extents: Sequence[ir.Expr]) -> str:
    return f"[{', '.join(map(values.brief, extents))}]"


class _Widening(walk.Substitution):
    """Redoes narrow integer arithmetic exactly, so that `(s + 64) - s` is 64 for a loaded `s`."""

    def visit(self, original: ir.Expr, args: Indices) -> ir.Expr:
        if isinstance(original, ir.Apply) and original.dtype.is_integer and args[0].dtype.is_integer:
            if original.op is Op.CAST and original.dtype.bits >= 32:
                return ir.index(args[0])
            if original.op in (Op.ADD, Op.SUB, Op.MUL, Op.NEG):
                return ir.apply(original.op, *map(ir.index, args))
        return super().visit(original, args) if isinstance(original, ir.Sum) else original


def _axis(key: object, size: ir.Expr) -> tuple[ir.Expr, ir.Expr]:
    """The start and the extent that an index or a slice selects."""
    if not isinstance(key, slice):
        return values.pinned_offset(key), ir.ONE
    if key.step is not None and values.static(key.step, "a slice's step") != 1:
        raise unsupported(f"a slice cannot have the step {key.step}", "Index the elements in a T.Parallel loop.")
    start, stop = 0 if key.start is None else key.start, values.index(size) if key.stop is None else key.stop
    extent = _Widening({})(values.offset(stop) - values.offset(start))
    origin = values.pinned_offset(start)
    if ir.static(extent) is None:
        return origin, values.pinned_offset(stop) - origin
    if extent.low < 0:
        hint = "A negative bound does not count from the end here. Write the position itself."
        raise invalid(f"the slice {start!r}:{stop!r} ends before it starts", hint)
    return origin, ir.const(extent.low)


@dataclass(frozen=True, eq=False, repr=False)
class Box:
    """A slice of a tile. Neither its origin nor its extents read memory."""

    tile: Tile
    origin: Indices
    extents: Indices

    @property
    def dtype(self) -> dtypes.dtype:
        return self.tile.dtype

    @property
    def space(self) -> Space:
        return self.tile.buffer.space

    @property
    def shape(self) -> list[int | Value]:
        return [values.size(extent) for extent in self.extents]

    @property
    def squeezed(self) -> Indices:
        return tuple(extent for extent in self.extents if extent is not ir.ONE)

    @property
    def is_region(self) -> bool:
        """Whether a tile statement can name it."""
        return self._is_plain and not self.dtype.code

    @property
    def _is_plain(self) -> bool:
        is_static = all(isinstance(extent, ir.Const) for extent in self.extents)
        return is_static and self.tile not in self.tile.touch().placements and self.tile.memory is self.tile.buffer

    def region(self, what: str) -> ir.Region:
        if not self._is_plain or self.space is Space.LOCAL:
            hint = "T.copy it to a shared or fragment buffer first."
            raise unsupported(
                f"{what} cannot take {self!r}: it is local, packed, dynamic in size, or has a layout", hint
            )
        return ir.Region(self.tile.buffer, self.origin, tuple(extent.low for extent in self.extents))

    def element(self, position: Sequence[ir.Expr]) -> Indices:
        """The tile's indices for a position within `squeezed`."""
        steps = iter(position)
        pairs = zip(self.origin, self.extents, strict=True)
        return tuple(start if extent is ir.ONE else start + next(steps) for start, extent in pairs)

    def at(self, position: Sequence[ir.Expr]) -> Element:
        return Element(self.tile, self.element(position))

    def __repr__(self) -> str:
        return f"{self.tile.name} {shape_text(self.extents)}"


class Element(Value):
    """`A[i, j]`: a loaded value that also names a place, for an atomic or as the start point of a copy."""

    __slots__ = ("_indices", "tile")

    def __init__(self, tile: Tile, indices: Indices) -> None:
        super().__init__(tile.read(indices))
        self.tile = tile
        self._indices = [Value(item) for item in indices]

    @property
    def dtype(self) -> dtypes.dtype:
        return self.tile.dtype if self.tile.dtype.code else super().dtype

    @property
    def indices(self) -> Indices:
        return tuple([item.expr for item in self._indices])

    @property
    def origin(self) -> Indices:
        return tuple([item.pinned("offset") for item in self._indices])


class Variable(Element):
    """A place that plain assignment stores to: the result of `T.alloc_var`, or a macro's `T.Ref` parameter."""

    __slots__ = ("is_new",)

    def __init__(self, tile: Tile, indices: Indices, is_new: bool = False) -> None:
        super().__init__(tile, indices)
        self.is_new = is_new
        """Until it is named or used, assigning it to a name binds the place and not its value."""

    @property
    def expr(self) -> ir.Expr:
        self.is_new = False
        return self.tile.read(self.indices)

    def pinned(self, name: str = "value") -> ir.Expr:
        return self.snapshot().pinned(name)

    @property
    def is_alive(self) -> bool:
        return self.tile.owner in (None, current().launch)

    def snapshot(self) -> Value:
        return Value(self.expr)

    def store(self, value: object) -> None:
        self.is_new = False
        self.tile.write(self.indices, value)

    def __getitem__(self, key: object) -> Element | Box:
        return self.tile[key]

    def __setitem__(self, key: object, value: object) -> None:
        self.tile[key] = value

    def __iter__(self) -> Iterator[Value]:
        raise invalid(f"{self.tile.name} is one scalar, so it cannot be unpacked", "Assign it to a single name.")


def snapshot(value: object) -> object:
    """A variable's present value. Anything else is already immutable."""
    return value.snapshot() if isinstance(value, Variable) and not value.is_new else value


def as_box(operand: object, what: str) -> Box:
    """A whole tile, a slice, or a single element."""
    if isinstance(operand, Box):
        return operand
    if isinstance(operand, Tile):
        return operand.whole
    if isinstance(operand, Element):
        return Box(operand.tile, operand.origin, (ir.ONE,) * len(operand.tile.buffer.shape))
    raise invalid(f"{what} needs a buffer or a slice of one, not `{operand!r}`", "Pass `A` or `A[i : i + n, :]`.")
