"""Whole programs: what a frontend produces, and what lowering hands to a backend."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from tilebridge.core.errors import Span
from tilebridge.core.ir.buffers import Buffer
from tilebridge.core.ir.expr import Expr, Var
from tilebridge.core.ir.statements import Body, Descriptor

LARGEST_SIZE = 1 << 40
"""The upper bound of a dynamic size or stride, and the `high` of its variable."""


@dataclass(frozen=True, eq=False)
class Kernel:
    """One launch. `blocks` has a variable for each of the one to three axes of `grid`; `thread` counts from 0."""

    name: str
    grid: tuple[Expr, ...]
    blocks: tuple[Var, ...]
    threads: int
    thread: Var
    body: Body
    span: Span | None = None
    band: int = 0
    """A hint: run the blocks in bands this many high along the second axis, so that neighbours share cached data."""


@dataclass(frozen=True, eq=False)
class Program:
    """Kernels that run in order, at tile level.

    A parameter is a global buffer or a scalar. Any other variable in a parameter's shape or strides is a dynamic
    size, read from the arguments at the call. `scratch` buffers are global, and last for one call.
    """

    name: str
    params: tuple[Buffer | Var, ...]
    kernels: tuple[Kernel, ...]
    scratch: tuple[Buffer, ...] = ()
    outputs: tuple[int, ...] = ()
    """The positions of the parameters that a call allocates and returns."""
    span: Span | None = None

    @property
    def tensors(self) -> tuple[Buffer, ...]:
        return tuple(param for param in self.params if isinstance(param, Buffer))

    @property
    def sizes(self) -> tuple[Var, ...]:
        """The variables of the tensors' shapes and strides as they appear, then the parameters declared as sizes."""
        extents = [extent for tensor in self.tensors for extent in (*tensor.shape, *tensor.strides)]
        extents += [each for each in self.params if isinstance(each, Var) and each.high == LARGEST_SIZE]
        return tuple(dict.fromkeys(var for extent in extents for var in sorted(extent.free, key=lambda v: v.order)))


@dataclass(frozen=True)
class SizeFacts:
    low: int = 1
    high: int = (1 << 31) - 1
    divisor: int = 1


@dataclass(frozen=True)
class Guards:
    """What one variant of a program assumes of its arguments. The launcher picks a variant whose guards hold."""

    sizes: tuple[SizeFacts, ...] = ()
    """One for each of `Program.sizes`."""
    misaligned: frozenset[int] = frozenset()
    """The positions of the tensor parameters aligned only to their elements. The others start at 16-byte multiples."""
    overlapping: bool = False
    """Whether a tensor that is written may share memory with another."""


@dataclass(frozen=True, eq=False)
class ThreadKernel:
    """One launch at thread level, with its launch plan.

    `grid`, and the expressions of descriptors, use the program's own scalars and sizes, and `units`: the number of the
    device's multiprocessors. A grid with an extent below 1 launches nothing.
    """

    name: str
    arguments: tuple[Buffer | Var | Descriptor, ...]
    """In order. Each buffer is the flat form of a tensor, and each variable a scalar or size: see `origins`."""
    origins: Mapping[Buffer | Var, Buffer | Var]
    """For each buffer and variable among the arguments and in their descriptors: the program's own."""
    written: frozenset[Buffer]
    """The arguments that the kernel may write."""
    grid: tuple[Expr, ...]
    units: Var
    blocks: tuple[Var, ...]
    threads: int
    thread: Var
    wave: Var
    """`thread // lanes`, in a form that the device's compiler knows to be the same across a wave."""
    body: Body
    shared: Mapping[Buffer, int] = field(default_factory=dict)
    """The byte offset of each shared buffer in the block's shared memory, which starts at a multiple of 1024."""
    shared_bytes: int = 0
    resident_blocks: int | None = None
    """The registers must leave room for this many blocks on a multiprocessor; None leaves that open."""
    cluster: int = 1
    """This many consecutive blocks run at once, and can reach each other's shared memory. It divides the 1D grid."""
    span: Span | None = None


@dataclass(frozen=True)
class Note:
    """One line of `explain()`: what was chosen for a source line, or why a faster way was not."""

    span: Span | None
    text: str


@dataclass(frozen=True, eq=False)
class Lowered:
    program: Program
    guards: Guards
    kernels: tuple[ThreadKernel, ...]
    notes: tuple[Note, ...] = ()
