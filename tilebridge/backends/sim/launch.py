"""One launch of a kernel: its global memory, and its grid cut into batches of blocks that run together."""

from __future__ import annotations

import math
import weakref
from collections.abc import Mapping

import numpy as np

from tilebridge.backends.sim import settings
from tilebridge.backends.sim.accesses import Kind
from tilebridge.backends.sim.batch import Batch
from tilebridge.backends.sim.frames import Frame
from tilebridge.backends.sim.memory import global_windows
from tilebridge.backends.sim.ordering import COLUMN_BITS, COLUMN_MASK, Clock
from tilebridge.backends.sim.program import Program
from tilebridge.backends.sim.scheduler import Scheduler
from tilebridge.backends.sim.statements import Context
from tilebridge.core.errors import ResourceError, Span
from tilebridge.core.ir import Buffer, Descriptor, Expr, Instruction, ThreadKernel, Var
from tilebridge.core.ir.evaluate import evaluate
from tilebridge.core.ir.ops import Array
from tilebridge.core.target import Target
from tilebridge.plugins.simulation import IllegalInstruction, Model, SimulationError, TensorView

_MOST_BLOCKS = 1 << 21
_MOST_IN_CLUSTER = 3072
_BATCH_THREADS, _BATCH_SHARED_BYTES = 1 << 15, 1 << 24
_GPU_THREADS, _GPU_SHARED_BYTES = 132 * 2048, 132 * (228 << 10)
"""What an H100 holds at once."""
_programs: weakref.WeakKeyDictionary[ThreadKernel, tuple[Context, Program]] = weakref.WeakKeyDictionary()


def run(
    kernel: ThreadKernel,
    target: Target,
    values: Mapping[Buffer | Var, Array | int | float],
    models: Mapping[type[Instruction], Model] | None = None,
) -> None:
    """Simulates a kernel. `values` has a contiguous array for each global buffer, and a number for each scalar."""
    try:
        with np.errstate(all="ignore"):
            Launch(kernel, target, values).run(models or {})
    except SimulationError as fault:
        raise fault.with_traceback(None) from None  # The fault is the kernel's, and our own frames only hide it.


class Launch:
    def __init__(
        self, kernel: ThreadKernel, target: Target, values: Mapping[Buffer | Var, Array | int | float]
    ) -> None:
        self.kernel, self.target, self.settings = kernel, target, settings.current()
        self.random = np.random.default_rng(self.settings.seed)
        self.clock = Clock()
        self.events: dict[int, tuple[Span | None, Kind]] = {}
        """What the access at each time was."""
        scalars = {**values, kernel.units: self.settings.units}
        self._scalars = {v: np.asarray(x).astype(v.dtype.numpy) for v, x in scalars.items() if isinstance(v, Var)}
        self._grid = [self.value(extent) for extent in kernel.grid]
        self.blocks = math.prod(self._grid) if min(self._grid) > 0 else 0
        self._views: dict[Descriptor, TensorView] = {}
        arrays = {buffer: np.asarray(value) for buffer, value in values.items() if isinstance(buffer, Buffer)}
        self.windows = global_windows(arrays, kernel.written if self.settings.checks else frozenset())

    def run(self, models: Mapping[type[Instruction], Model]) -> None:
        kernel, total = self.kernel, self.blocks
        if total > _MOST_BLOCKS:
            raise ResourceError(
                f"the simulator runs at most {_MOST_BLOCKS} blocks, and this grid has {total}", kernel.span
            )
        if total % kernel.cluster:
            raise IllegalInstruction(f"{total} blocks are no whole number of clusters of {kernel.cluster}", kernel.span)
        if kernel.cluster * kernel.threads > _MOST_IN_CLUSTER:
            raise ResourceError(f"the simulator runs clusters of at most {_MOST_IN_CLUSTER} threads", kernel.span)
        context = Context(models, len({window.memory for window in self.windows.values()}) < len(self.windows))
        if kernel not in _programs or _programs[kernel][0] != context:
            _programs[kernel] = context, Program(kernel, context)
        program = _programs[kernel][1]
        step = -(-self._resident_blocks(program) // kernel.cluster) * kernel.cluster
        for first in range(0, total, step):
            batch = Batch(self, program, first, min(step, total - first))
            Scheduler(program, batch).run(self._first_frame(batch))
            batch.finish()

    def _resident_blocks(self, program: Program) -> int:
        """Small batches are fastest, but blocks that may wait for each other must all be there, as on a GPU."""
        threads, shared_bytes = self.kernel.threads, self.kernel.shared_bytes + 1
        if self.settings.resident_threads is not None:
            return max(self.settings.resident_threads // threads, self.settings.units)
        if program.acquires and self.blocks <= min(_GPU_THREADS // threads, _GPU_SHARED_BYTES // shared_bytes):
            return max(self.blocks, 1)
        return max(min(_BATCH_THREADS // threads, _BATCH_SHARED_BYTES // shared_bytes), self.settings.units)

    def value(self, value: Expr) -> int:
        """The value of an expression of the launch plan."""
        return int(evaluate(value, self._scalars))

    def view(self, descriptor: Descriptor) -> TensorView:
        if descriptor not in self._views:
            buffer = descriptor.buffer
            start = self.windows[buffer if buffer in self.windows else buffer.storage].start
            shape, strides = (tuple(map(self.value, values)) for values in (descriptor.shape, descriptor.strides))
            self._views[descriptor] = TensorView(buffer, start, shape, strides, descriptor.box, descriptor.swizzle)
        return self._views[descriptor]

    def tick(self, span: Span | None, kind: Kind) -> int:
        self.events[self.clock.tick()] = span, kind
        return self.clock.now

    def describe_block(self, block: int) -> str:
        position = [int(index) for index in np.unravel_index(block, self._grid, order="F")]
        return f"block {position[0] if len(position) == 1 else tuple(position)}"

    def is_signal(self, agent: int) -> bool:
        return agent & COLUMN_MASK >= self.kernel.threads * self.kernel.cluster

    def block_of(self, agents: Array | int) -> Array:
        threads, cluster, columns = self.kernel.threads, self.kernel.cluster, agents & COLUMN_MASK
        rank = np.where(columns < threads * cluster, columns // threads, columns % cluster)
        return np.asarray((agents >> COLUMN_BITS) * cluster + rank)

    def describe_agent(self, agent: int) -> str:
        block = self.describe_block(int(self.block_of(agent)))
        return block if self.is_signal(agent) else f"thread {(agent & COLUMN_MASK) % self.kernel.threads} of {block}"

    def _first_frame(self, batch: Batch) -> Frame:
        kernel = self.kernel
        positions = np.unravel_index(batch.first_block + np.arange(batch.blocks), self._grid, order="F")
        values = {var: position[batch.block] for var, position in zip(kernel.blocks, positions, strict=True)}
        values |= {kernel.thread: batch.thread, kernel.wave: batch.thread // self.target.lanes}
        typed = {var: value.astype(var.dtype.numpy, copy=False) for var, value in values.items()}
        return Frame(np.arange(len(batch.thread)), self._scalars | typed)
