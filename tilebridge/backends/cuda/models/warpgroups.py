"""PTX ISA, "Asynchronous Warpgroup Level Matrix Multiply-Accumulate Instructions", and setmaxnreg."""

from __future__ import annotations

from collections import Counter

import numpy as np

from tilebridge.backends.cuda.instructions import (
    PinRegisters,
    SetRegisters,
    Wgmma,
    WgmmaCommit,
    WgmmaFence,
    WgmmaWait,
)
from tilebridge.backends.cuda.models.matrices import accumulate, from_fragments, numbers, require_inputs, to_fragments
from tilebridge.backends.cuda.models.rules import CHUNK, WARP, WARPGROUP, require, require_registers, swizzled
from tilebridge.core.ir import DType, Instruction
from tilebridge.core.ir.ops import Array
from tilebridge.plugins.simulation import Deadlock, Location, Model, Pieces, Queue, SimulationError, Threads

_QUEUE = Queue("wgmma", team=WARPGROUP, bypasses=True)
_SPANS = (0, 128, 64, 32)
"""The swizzle for each value of a descriptor's bits 62 and 63."""
_FIELD = 0x3FFF
_DEPTH = 32
"""The bytes along K."""


def _chunks(start: Array, leading: Array, stride: int, span: int, mn: Array, k: Array, transposed: bool) -> Array:
    """PTX ISA, "Canonical Layouts". The major axis (K, unless `transposed`) counts chunks, the other elements."""
    if not transposed:
        offset = mn % 8 * (span or CHUNK) + mn // 8 * stride + k * (CHUNK if span else leading)
    elif not span:
        offset = mn * stride + k % 8 * CHUNK + k // 8 * leading
    else:
        across = span // CHUNK
        offset = mn % across * CHUNK + mn // across * leading + k % 8 * span + k // 8 * stride
    return swizzled(start + offset, span)


def _shared_operand(
    threads: Threads, name: str, low: Array, high: int, rows: int, dtype: DType, transposed: bool
) -> Array:
    """Each warpgroup's matrix, with K last. PTX ISA, "Matrix Descriptor Format"."""
    low = low.astype(np.int64) & 0xFFFFFFFF
    same = low == np.repeat(low[::WARPGROUP], WARPGROUP)
    require(threads, same, f"the descriptor of {name} differs within a warpgroup")
    require(threads, not high >> 17 & 7, f"the descriptor of {name} has a base offset, which has no model")
    reserved = (low & 0xC000C000 != 0) | bool(high & 0x3FF1C000)
    require(threads, ~reserved, f"the descriptor of {name} sets reserved bits")
    require(threads, not transposed or dtype.bits == 16, f"only 16-bit operands can be transposed, not {dtype}")
    low = low[::WARPGROUP, None, None]
    start, leading, stride = (low & _FIELD) << 4, (low >> 16 & _FIELD) << 4, (high & _FIELD) << 4
    if transposed:
        mn, k = np.arange(rows // 8)[None, :], np.arange(_DEPTH // 2)[:, None]
    else:
        mn, k = np.arange(rows)[:, None], np.arange(_DEPTH // CHUNK)[None, :]
    addresses = _chunks(start, leading, stride, _SPANS[high >> 30 & 3], mn, k, transposed)
    # A warp reads its own 16 rows of A. All read B, so each lane answers for some of it.
    spread = np.arange(addresses[0].size).reshape(addresses[0].shape) * 37
    lane = mn // (2 if transposed else 16) * WARP + spread % WARP if name == "A" else spread % WARPGROUP
    lanes = threads.lanes[::WARPGROUP, None, None] + lane
    data = threads.read(Pieces(None, lanes.ravel(), addresses.ravel(), CHUNK), _QUEUE)
    values = numbers(data, dtype).reshape(len(low), addresses.shape[1], -1)
    return values.swapaxes(1, 2) if transposed else values


def _wgmma(threads: Threads, mma: Wgmma, accumulator: Location, a: Location | Array, b: Array, keep: Array) -> None:
    require_inputs(threads, mma.a, mma.b)
    step = 16 if mma.a.is_integer and mma.n > 24 else 8
    require(threads, 8 <= mma.n <= 256 and mma.n % step == 0, f"there is no wgmma with n = {mma.n} for {mma.a}")
    require_registers(threads, "the accumulator", accumulator, mma.n // 2)
    if isinstance(a, Location):
        require(threads, not mma.transpose_a, "A cannot be transposed in registers")
        require_registers(threads, "A", a, 4)
        left = from_fragments(numbers(threads.get(a, _QUEUE), mma.a), 2, 4 // mma.a.bytes)
    else:
        left = _shared_operand(threads, "A", a, mma.a_high, 64, mma.a, mma.transpose_a)
    right = _shared_operand(threads, "B", b, mma.b_high, mma.n, mma.b, mma.transpose_b)
    product = left.reshape(len(right), 64, -1) @ right.swapaxes(1, 2)
    old = threads.get(accumulator, _QUEUE).view(np.uint32) * keep.astype(bool)[:, None]
    threads.put(accumulator, accumulate(old, to_fragments(product.reshape(-1, 16, mma.n), 2), mma.a), _QUEUE)


class _Registers(dict[int, Array]):
    """For a block, the registers that each thread of each warpgroup has."""

    def finish(self) -> None:
        """A block may end with any."""


def _registers(threads: Threads, lane: int) -> tuple[Array, int]:
    """The warpgroups' registers, and their most in all. A kernel starts with as many as its launch bounds allow."""
    kernel = threads.kernel
    start = min(threads.target.registers_per_unit // (kernel.threads * (kernel.resident_blocks or 1)) // 8 * 8, 256)
    groups = -(-kernel.threads // WARPGROUP)
    return threads.state(_Registers).setdefault(int(threads.block[lane]), np.full(groups, start)), groups * start


def _has_registers(threads: Threads, change: SetRegisters) -> Array:
    """An increase waits until the block's other warpgroups have given up enough."""
    ready, claimed = np.zeros(len(threads.lanes), bool), Counter[int]()
    for lane in threads.lanes[::WARPGROUP].tolist():
        held, most = _registers(threads, lane)
        block, more = int(threads.block[lane]), change.count - held[threads.thread[lane] // WARPGROUP]
        if held.sum() + claimed[block] + more <= most or not change.increase:
            claimed[block] += more
            ready[lane : lane + WARPGROUP] = True
    return ready


def _lacks_registers(threads: Threads, change: SetRegisters) -> SimulationError:
    held, most = _registers(threads, 0)
    message = f"deadlock: setmaxnreg never gets {change.count} registers for {threads.describe(threads.lanes)}"
    return Deadlock(message, threads.span, f"The warpgroups have {held.tolist()}, and may have {most} in all.")


def _set_registers(threads: Threads, change: SetRegisters) -> None:
    for lane in threads.lanes[::WARPGROUP].tolist():
        _registers(threads, lane)[0][threads.thread[lane] // WARPGROUP] = change.count
    legal = 24 <= change.count <= 256 and change.count % 8 == 0
    require(threads, legal, f"setmaxnreg takes a multiple of 8 from 24 to 256, not {change.count}")


MODELS: dict[type[Instruction], Model] = {
    Wgmma: Model(_wgmma, together=WARPGROUP, holds_registers=True),
    WgmmaFence: Model(lambda threads, _: threads.fence_registers(), together=WARPGROUP),
    WgmmaCommit: Model(lambda threads, _: threads.commit(_QUEUE), together=WARPGROUP),
    WgmmaWait: Model(lambda threads, wait: threads.wait(_QUEUE, wait.pending), together=WARPGROUP),
    PinRegisters: Model(lambda threads, pin, registers: None),
    SetRegisters: Model(_set_registers, together=WARPGROUP, ready=_has_registers, stuck=_lacks_registers),
}
