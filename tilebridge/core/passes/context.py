"""What the passes know about the kernel in hand, and the decisions that they leave for later ones."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from tilebridge.core.copy_engines import BulkEngine, LaneEngine, WaveEngine
from tilebridge.core.effects import Effects, Mode, own_accesses
from tilebridge.core.errors import Span
from tilebridge.core.ir import Barrier, Buffer, DType, Expr, Guards, Note, Program, Space, Stmt, Var, walk
from tilebridge.core.layout import Layout, SharedLayout
from tilebridge.core.options import Options
from tilebridge.core.target import Machine, Target

ALIGNMENT = 16
"""In bytes: what `Guards` promise of a tensor that is not misaligned."""


@dataclass(frozen=True)
class Thrift:
    """What to give up to fit in shared memory. Lowering starts with nothing given up, and tries again if it must."""

    extra_stages: bool = True
    persistent: bool = True
    staged_stores: bool = True
    staged_loads: bool = True
    producer: bool = True
    """Its rings live from the start, so those of successive loops cannot share memory."""
    fewer_stages: int = 0
    window: int = 1 << 40
    """The most bytes that one exchange between threads may take. Larger ones go in several rounds."""


@dataclass
class Context:
    machine: Machine
    options: Options
    guards: Guards
    program: Program
    thread: Var
    """The user's thread index. The threads of other roles lie beyond its range."""
    threads: int
    thrift: Thrift = Thrift()
    wave: Var = field(default_factory=lambda: Var.below("wave", 1024))
    units: Var = field(default_factory=lambda: Var("units", low=1, high=4096))
    resident: Var = field(default_factory=lambda: Var("resident", low=1, high=32))
    """Stands for `resident_blocks` until that is known."""
    notes: list[Note] = field(default_factory=list)
    origins: dict[Buffer | Var, Buffer | Var] = field(default_factory=dict)
    """The program's own tensor or size, for each that a pass has replaced."""
    layouts: dict[Buffer, Layout] = field(default_factory=dict)
    shared_layouts: dict[Buffer, SharedLayout] = field(default_factory=dict)
    own_buffers: set[Buffer] = field(default_factory=set)
    """Made by the compiler, so their barriers are its job even where the user places the others."""
    transient: set[Buffer] = field(default_factory=set)
    """Never carry a value from one iteration of a loop to the next."""
    varying: set[Var | Buffer] = field(default_factory=set)
    """The variables and local buffers whose values may differ between threads."""
    shared_offsets: dict[Buffer, int] = field(default_factory=dict)
    shared_bytes: int = 0
    resident_blocks: int | None = None
    least_registers: int = 0
    """The largest `GemmPlan.least_registers`."""
    deepest_ring: int = 0
    extra_stages: int = 0
    workers_barrier: Barrier | None = None
    """Where there are roles: what stands for a barrier of the whole block among the user's threads."""
    cluster: int = 1
    """How many blocks run together and share their loads."""
    is_persistent: bool = False
    has_staged_stores: bool = False
    has_staged_loads: bool = False
    largest_exchange: int = 0
    """In bytes, as if it went in one round."""
    _flat: dict[Buffer, Buffer] = field(default_factory=dict)
    _effects: dict[Stmt, Effects] = field(default_factory=dict)

    @property
    def target(self) -> Target:
        return self.machine.target

    def note(self, span: Span | None, text: str) -> None:
        if Note(span, text) not in self.notes:
            self.notes.append(Note(span, text))

    @property
    def bulk_engine(self) -> BulkEngine | None:
        return next((engine for engine in self.machine.copy_engines if isinstance(engine, BulkEngine)), None)

    @property
    def lane_engine(self) -> LaneEngine | None:
        return next((engine for engine in self.machine.copy_engines if isinstance(engine, LaneEngine)), None)

    @property
    def wave_engine(self) -> WaveEngine | None:
        return next((engine for engine in self.machine.copy_engines if isinstance(engine, WaveEngine)), None)

    def temporary(self, name: str, dtype: DType, space: Space, shape: Iterable[int], span: Span | None) -> Buffer:
        """A buffer that is written in full before each use."""
        buffer = Buffer.dense(name, dtype, space, shape, span)
        self.own_buffers.add(buffer)
        self.transient.add(buffer)
        return buffer

    def fits_window(self, size: int) -> bool:
        """Whether threads may exchange so many bytes through shared memory in one round."""
        self.largest_exchange = max(self.largest_exchange, size)
        return size <= self.thrift.window

    def origin(self, buffer: Buffer) -> Buffer | Var:
        return self.origins.get(buffer.storage, buffer.storage)

    def at_launch(self, value: Expr) -> Expr:
        """An expression of sizes, in terms of the program's own."""
        return walk.substitute(value, {new: old for new, old in self.origins.items() if isinstance(old, Var)})

    def storage(self, buffer: Buffer) -> Buffer:
        """The same buffer for any two that may share memory, the reuse of shared memory aside."""
        if self.guards.overlapping and self.origin(buffer) in self.program.tensors:
            return self.program.tensors[0]
        return buffer.storage

    def alignment(self, buffer: Buffer) -> int:
        """In bytes, of the buffer's first element."""
        misaligned = [self.program.params[position] for position in self.guards.misaligned]
        return buffer.dtype.bytes if self.origin(buffer) in misaligned else ALIGNMENT

    def effects(self, *body: Stmt) -> Effects:
        """Of the statements and all within them."""
        for stmt in body:
            if stmt not in self._effects:
                own = [(self.storage(access.buffer), access.mode) for access in own_accesses(stmt)]
                reads = {buffer for buffer, mode in own if mode is Mode.READ}
                writes = {buffer for buffer, mode in own if mode is not Mode.READ}
                used = [var for value in walk.expressions(stmt) for var in value.free]
                effects = Effects(frozenset([*reads, *used]), frozenset([*writes, *walk.bound(stmt)]))
                self._effects[stmt] = effects | self.effects(*(s for inner in walk.bodies(stmt) for s in inner))
        return functools.reduce(Effects.__or__, map(self._effects.__getitem__, body), Effects())

    def shared_layout(self, buffer: Buffer) -> SharedLayout:
        return self.shared_layouts.get(buffer, SharedLayout())

    def offset(self, buffer: Buffer, indices: Sequence[Expr]) -> Expr:
        """In elements, from the start of a buffer that is not a fragment."""
        return self.shared_layout(buffer).offset(buffer, indices)

    def flat(self, buffer: Buffer) -> Buffer:
        """The thread-level form of a buffer. That of a fragment is the registers of one thread."""
        if buffer not in self._flat:
            if buffer.space is Space.FRAGMENT:
                flat = Buffer.dense(buffer.name, buffer.dtype, Space.LOCAL, [self.layouts[buffer].registers])
            else:
                size = self.shared_layout(buffer).size(buffer)
                base = buffer.base and self.flat(buffer.base)
                flat = Buffer.dense(buffer.name, buffer.dtype, buffer.space, [size], buffer.span, base)
            self._flat[buffer] = self._flat[flat] = flat
            self.origins[flat] = self.origins.get(buffer, buffer)
        return self._flat[buffer]

    def registers(self, name: str, dtype: DType, count: int = 1) -> Buffer:
        """A new local buffer, already flat."""
        buffer = Buffer.dense(name, dtype, Space.LOCAL, [count])
        self._flat[buffer] = buffer
        return buffer

    def is_flat(self, buffer: Buffer) -> bool:
        return self._flat.get(buffer) is buffer
