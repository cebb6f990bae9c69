"""What a program demands of its arguments, and what a call's arguments say of its sizes.

The values of a call lie in numbered slots: the parameters (a tensor's is its address), the scratch buffers, the sizes
that are not parameters, and last the device's number of units.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tilebridge.core.effects import Mode, accesses
from tilebridge.core.errors import ArgumentError, ProgramError, Span
from tilebridge.core.ir import Buffer, DType, Expr, Op, Program, SizeFacts, Sum, Var, is_op
from tilebridge.core.ir.program import LARGEST_SIZE
from tilebridge.core.ir.walk import buffers
from tilebridge.runtime import records
from tilebridge.runtime.arrays import View, dense_strides, describe
from tilebridge.runtime.formulas import Formulas

_LARGEST_DIVISOR = 16
_OTHER_SHAPES = "Compile the kernel for this shape, or name the extents that vary with T.dynamic."
_INT32_MAX = (1 << 31) - 1


@dataclass(frozen=True, eq=False, repr=False)
class Packed(Buffer):
    """A tensor of bytes that encode another dtype. `arrays` names the dtypes of arguments; outputs get the first."""

    arrays: tuple[str, ...] = ()


def slots_of(program: Program) -> dict[Buffer | Var, int]:
    """The slot after these holds the number of units."""
    holders = dict.fromkeys((*program.params, *program.scratch, *program.sizes))
    return {holder: slot for slot, holder in enumerate(holders)}


@records.stored
@dataclass(frozen=True, eq=False)
class Parameter:
    """A parameter or a scratch buffer. `extents` is None for a scalar, and else gives the shape and the strides."""

    name: str
    slot: int
    dtype: DType
    span: Span | None
    extents: Formulas | None = None
    rank: int = 0
    written: bool = False
    arrays: tuple[str, ...] = ()
    """As in `Packed`."""
    optional: bool = False
    """No kernel uses it, so None will do."""

    @property
    def array_dtype(self) -> str:
        """That of the PyTorch tensors made for it."""
        return self.arrays[0] if self.arrays else self.dtype.name

    def error(self, message: str, hint: str = "") -> ArgumentError:
        return ArgumentError(f"argument {self.name!r} {message}", self.span, hint)

    def layout(self, slots: Sequence[Any]) -> tuple[tuple[int, ...], tuple[int, ...]]:
        values = self.extents.function(slots) if self.extents else ()
        return values[: self.rank], values[self.rank :]

    def view(self, value: object) -> View:
        try:
            return describe(value)
        except TypeError as error:
            raise self.error(f"must be a tensor, but {error}", "Make one, as with numpy.asarray.") from None
        except BufferError as error:
            raise self.error(f"cannot be used in place: {error}", "Pass a plain copy of it.") from None

    def number(self, value: Any) -> int | float:
        """A scalar argument as a Python number that the dtype can hold."""
        try:
            if self.dtype.is_float and not isinstance(value, str | bytes):
                return float(value)
            number = operator.index(value.item() if hasattr(value, "item") else value)
        except (TypeError, ValueError, RuntimeError, OverflowError):
            raise self.error(f"must be a scalar of {self.dtype}, but is a {type(value).__name__}") from None
        low, high = self.dtype.limits
        if not low <= number <= high:
            raise self.error(f"is {number}, which {self.dtype} cannot hold", f"Its range is {low} to {high}.")
        return number


@records.stored
@dataclass(frozen=True)
class Size:
    name: str
    slot: int
    high: int
    aligns: bool
    """Whether it is part of an innermost extent or a stride, so that its divisor decides how rows are aligned."""
    is_stride: bool

    def facts(self, value: int) -> SizeFacts:
        """Coarse, so that few variants serve all sizes."""
        if self.is_stride and value == 1:
            return SizeFacts(1, 1)
        divisor = min(value & -value or _LARGEST_DIVISOR, _LARGEST_DIVISOR) if self.aligns else 1
        return SizeFacts(min(value, 1), _INT32_MAX if value <= _INT32_MAX else LARGEST_SIZE, divisor)


@records.stored
@dataclass(frozen=True)
class Origin:
    """An extent of an input that is linear in one size, given the sizes `known`. All but `position` are slots."""

    size: int
    tensor: int
    position: int
    known: frozenset[int]


@records.stored
@dataclass(frozen=True)
class Interface:
    """All that a call needs of a program, with no IR. The integers are slots."""

    name: str
    span: Span | None
    slot_count: int
    parameters: tuple[Parameter, ...]
    scratch: tuple[Parameter, ...]
    outputs: tuple[int, ...]
    sizes: tuple[Size, ...]
    origins: tuple[Origin, ...]
    shaping: frozenset[int]
    """What some buffer's shape depends on."""
    innermost: frozenset[int]
    """What some tensor's last stride depends on."""

    @staticmethod
    def of(program: Program) -> Interface:
        slots, span, tensors = slots_of(program), program.span, program.tensors
        body = [stmt for kernel in program.kernels for stmt in kernel.body]
        written = {buffer.storage: False for buffer in buffers(body)}
        written |= {access.buffer.storage: True for access in accesses(body) if access.mode is not Mode.READ}
        parameters = tuple(_parameter(param, slots, written, span) for param in program.params)
        scratch = tuple(_parameter(buffer, slots, written, span) for buffer in program.scratch)

        def used(extents: Iterable[Expr]) -> frozenset[int]:
            return frozenset(slots[var] for extent in extents for var in extent.free)

        shapes = used(extent for tensor in tensors for extent in tensor.shape)
        rows = used(extent for tensor in tensors for extent in (*tensor.shape[-1:], *tensor.strides))
        loose = used(program.sizes) - shapes - used(step for tensor in tensors for step in tensor.strides)
        rows |= loose
        sizes = tuple(
            Size(var.name, slots[var], min(var.high, LARGEST_SIZE), slots[var] in rows, slots[var] not in shapes)
            for var in program.sizes
        )
        origins = [
            Origin(slots[var], slots[tensor], position, used([extent]) - {slots[var]})
            for tensor in tensors
            if slots[tensor] not in program.outputs
            for position, extent in enumerate(_extents(tensor))
            for var in sorted(extent.free, key=slots.__getitem__)
            if _is_linear(extent.args[0] if isinstance(tensor, Packed) and is_op(extent, Op.FLOORDIV) else extent, var)
        ]
        origins.sort(key=lambda origin: origin.position >= parameters[origin.tensor].rank)
        shaping = used(extent for buffer in (*tensors, *program.scratch) for extent in _extents(buffer)) | loose
        innermost = used(step for tensor in tensors for step in tensor.strides[-1:])
        facts = sizes, tuple(origins), shaping, innermost
        return Interface(program.name, span, len(slots) + 1, parameters, scratch, program.outputs, *facts)


class Signature:
    def __init__(self, source: Program | Interface) -> None:
        interface = self.interface = source if isinstance(source, Interface) else Interface.of(source)
        self.name, self.span, self.slot_count = interface.name, interface.span, interface.slot_count
        self.parameters, self.scratch, self.sizes = interface.parameters, interface.scratch, interface.sizes
        self.outputs = [self.parameters[position] for position in interface.outputs]
        self.inputs = [param for param in self.parameters if param.slot not in interface.outputs]
        self.tensors = [param for param in self.parameters if param.extents]
        self.allocated = [*dict.fromkeys(self.outputs), *self.scratch]
        self.shaping = [param for param in self.inputs if param.slot in interface.shaping]
        """The scalars that some buffer's shape depends on."""

    def __str__(self) -> str:
        return f"{self.name}({', '.join(param.name for param in self.inputs)})"

    def arrange(self, positional: Sequence[object], named: Mapping[str, object]) -> list[object]:
        """The arguments in the order of `inputs`."""
        rest = [param.name for param in self.inputs[len(positional) :]]
        returned = ", ".join(param.name for param in self.outputs)
        hint = f"The call allocates and returns {returned}." if returned else ""
        if len(positional) > len(self.inputs):
            problem = f"takes {len(self.inputs)} arguments, but got {len(positional)}"
        elif unknown := [name for name in named if name not in rest]:
            problem = f"got an unknown or repeated argument {unknown[0]!r}"
        elif missing := [name for name in rest if name not in named]:
            problem = f"is missing {', '.join(map(repr, missing))}"
        else:
            return [*positional, *(named[name] for name in rest)]
        raise ArgumentError(f"{self} {problem}", self.span, hint)

    def match(self, views: Mapping[int, View], scalars: Mapping[int, int | float]) -> list[Any]:
        """Checks the inputs, which are keyed by slot. Returns the slots, with the sizes and scalars filled in."""
        tensors = [(param, views[param.slot]) for param in self.inputs if param.slot in views]
        for param, view in tensors:
            _check_kind(param, view)
        slots: list[Any] = [scalars.get(slot, 0) for slot in range(self.slot_count)]
        origins = self._solve(views, slots, set(scalars))
        for param, view in tensors:
            _check_layout(param, view, slots, origins)
        for size in self.sizes:
            if not 0 <= slots[size.slot] <= size.high:
                message = f"the size {size.name} is {slots[size.slot]}, outside its range of 0 to {size.high}"
                raise ArgumentError(message, self.span)
        return slots

    def _solve(self, views: Mapping[int, View], slots: list[Any], known: set[int]) -> list[str]:
        """Reads each size from the first extent that fixes it, and says which that was."""
        names = {size.slot: size.name for size in self.sizes}
        origins = [f"{names[slot]} = {slots[slot]}" for slot in sorted(known & names.keys())]
        unfixed: set[Origin] = set()
        while True:
            open_ = (each for each in self.interface.origins if each.size not in known and each not in unfixed)
            source = next((each for each in open_ if each.known <= known), None)
            if source is None:
                break
            if source.tensor not in views:
                unfixed.add(source)
                continue
            tensor, view = self.parameters[source.tensor], views[source.tensor]
            value, rank = _invert(source, tensor, (*view.shape, *view.strides)[source.position], slots), tensor.rank
            if value is None or (source.position >= rank and not _matters(view, source.position - rank)):
                unfixed.add(source)
                continue
            slots[source.size] = value
            known.add(source.size)
            kind = f"axis {source.position}" if source.position < rank else f"stride {source.position - rank}"
            origins.append(f"{names[source.size]} = {value} from {kind} of {tensor.name}")
        for size in self.sizes:
            if size.slot not in known:
                if not any(s.size == size.slot and (size.is_stride or s.tensor not in views) for s in unfixed):
                    hint = "Use it alone as an extent of an input, or make it a scalar parameter."
                    raise ProgramError(f"no argument of {self} tells the size {size.name}", self.span, hint)
                slots[size.slot] = self.likely(size)
        return origins

    def likely(self, size: Size) -> int:
        """A value with the facts that most calls have."""
        return 1 if size.is_stride and size.slot in self.interface.innermost else _LARGEST_DIVISOR

    @functools.cached_property
    def likely_facts(self) -> tuple[SizeFacts, ...]:
        return tuple(size.facts(self.likely(size)) for size in self.sizes)


def _extents(buffer: Buffer) -> tuple[Expr, ...]:
    return (*buffer.shape, *buffer.strides)


def _parameter(
    holder: Buffer | Var, slots: Mapping[Any, int], written: Mapping[Buffer, bool], span: Span | None
) -> Parameter:
    """`written` has the buffers that are used."""
    if isinstance(holder, Var):
        return Parameter(holder.name, slots[holder], holder.dtype, span)
    if unknown := [var.name for extent in _extents(holder) for var in extent.free if var not in slots]:
        raise ProgramError(f"no argument tells the size {unknown[0]} of {holder.name}", holder.span or span)
    extents = Formulas.of(_extents(holder), slots)
    slot, rank, arrays = slots[holder], len(holder.shape), holder.arrays if isinstance(holder, Packed) else ()
    return Parameter(
        holder.name,
        slot,
        holder.dtype,
        holder.span or span,
        extents,
        rank,
        written.get(holder, False),
        arrays,
        holder not in written,
    )


def _is_linear(extent: Expr, var: Var) -> bool:
    users = [arg for arg in extent.args if var in arg.free]
    additive = isinstance(extent, Sum) or any(is_op(extent, op) for op in (Op.ADD, Op.SUB, Op.CAST))
    if additive or (is_op(extent, Op.MUL) and len(users) == 1):
        return all(_is_linear(arg, var) for arg in users)
    return extent is var


def _invert(source: Origin, tensor: Parameter, actual: int, slots: list[Any]) -> int | None:
    """The size that gives this extent, rounded down. None if the extent does not vary with it."""
    assert tensor.extents
    samples = []
    step = 2 if tensor.arrays else 1
    for value in (step, 0):
        slots[source.size] = value
        samples.append(tensor.extents.function(slots)[source.position])
    slope = samples[0] - samples[1]
    return (actual - samples[1]) * step // slope if slope else None


def _matters(view: View, axis: int) -> bool:
    """Libraries report any stride for an axis that is never stepped along."""
    return view.shape[axis] > 1 and all(view.shape)


def _check_kind(param: Parameter, view: View) -> None:
    if view.dtype not in (param.dtype.name, *param.arrays):
        hint = "Arguments are never converted. Convert it first, or compile the kernel for its dtype."
        raise param.error(f"has dtype {view.dtype}, but must have {param.array_dtype}", hint)
    if len(view.shape) != param.rank:
        raise param.error(
            f"has rank {len(view.shape)} (shape {view.shape}), but must have rank {param.rank}", "Reshape it."
        )
    if param.written and not view.writable:
        raise param.error(
            "is read-only, but the kernel writes to it",
            "Pass a writable array, or have the call allocate it with out_idx.",
        )
    if any(stride < 0 and _matters(view, axis) for axis, stride in enumerate(view.strides)):
        raise param.error(f"has negative strides {view.strides}", "Pass a contiguous copy.")


def _check_layout(param: Parameter, view: View, slots: Sequence[Any], origins: Sequence[str]) -> None:
    shape, strides = param.layout(slots)
    sizes = f"Here {'; '.join(origins)}." if origins else ""
    if view.shape != shape:
        raise param.error(f"has shape {view.shape}, but must have {shape}", sizes or _OTHER_SHAPES)
    if any(view.strides[axis] != strides[axis] and _matters(view, axis) for axis in range(param.rank)):
        dense = "Arguments are never copied. Pass a contiguous one, or declare the parameter with strides."
        raise param.error(
            f"has strides {view.strides}, but must have {strides}", dense if strides == dense_strides(shape) else sizes
        )
