"""PTX ISA, "Warp Level Matrix Multiply-Accumulate Instructions": mma, ldmatrix and stmatrix.

All fragments are built from one block of 8 rows by 4 registers, in which lane `4 * row + column` holds each register.
An operand is a grid of such blocks, and a thread's registers go down the grid first.
"""

from __future__ import annotations

import numpy as np

from tilebridge.backends.cuda.instructions import LoadMatrix, Mma, StoreMatrix
from tilebridge.backends.cuda.models.rules import CHUNK, WARP, require, require_registers
from tilebridge.core.ir import DType, Instruction, Space
from tilebridge.core.ir.dtypes import float32
from tilebridge.core.ir.ops import Array
from tilebridge.plugins.simulation import Location, Model, Pieces, Threads


def from_fragments(fragments: Array, down: int, width: int) -> Array:
    """Each warp's matrix. The grid is `down` blocks high, and a lane holds `width` adjacent elements of each block."""
    warps = len(fragments) // WARP
    blocks = fragments.reshape(warps, 8, 4, -1, down, width)
    return blocks.transpose(0, 4, 1, 3, 2, 5).reshape(warps, 8 * down, -1)


def to_fragments(matrices: Array, width: int) -> Array:
    warps, rows, _ = matrices.shape
    return matrices.reshape(warps, rows // 8, 8, -1, 4, width).transpose(0, 2, 4, 3, 1, 5).reshape(warps * WARP, -1)


def numbers(data: Array, dtype: DType) -> Array:
    """The values that the tensor cores read in these bytes. Of a tf32 they ignore the low 13 bits."""
    data = np.ascontiguousarray(data)
    if dtype is float32:
        data = data.view(np.uint32) & np.uint32(0xFFFFE000)
    return data.view(dtype.numpy).astype(np.float64)


def accumulate(old: Array, product: Array, inputs: DType) -> Array:
    """The sum is rounded once, where the hardware's order and rounding are not specified. Integers wrap."""
    if inputs.is_integer:
        return (old.view(np.int32) + product.astype(np.int64)).astype(np.int32)
    return (old.view(np.float32) + product).astype(np.float32)


def require_inputs(threads: Threads, a: DType, b: DType) -> None:
    alike = a is b or (a.bits == b.bits == 8 and a.is_float == b.is_float)
    known = a.bits <= (32 if a.is_float else 8)
    require(threads, alike and known, f"the tensor cores do not multiply {a} by {b}")


def _mma(threads: Threads, mma: Mma, accumulator: Location, a: Location, b: Location) -> None:
    require_inputs(threads, mma.a, mma.b)
    depth = mma.k * mma.a.bytes
    require(threads, depth in (16, 32), f"there is no m16n8k{mma.k} for {mma.a}")
    require_registers(threads, "the accumulator", accumulator, 4)
    require_registers(threads, "A", a, depth // 8)
    require_registers(threads, "B", b, depth // 16)
    left = from_fragments(numbers(threads.get(a), mma.a), 2, 4 // mma.a.bytes)
    right = from_fragments(numbers(threads.get(b), mma.b), 1, 4 // mma.b.bytes)
    product = to_fragments(left @ right.transpose(0, 2, 1), 2)
    threads.put(accumulator, accumulate(threads.get(accumulator), product, mma.a))


def _rows(threads: Threads, count: int, row: Location, registers: Location) -> Pieces:
    """Lanes `8 * i` to `8 * i + 7` give the rows of matrix `i`."""
    require(threads, count in (1, 2, 4), f"there is no x{count} form")
    require(threads, row.buffer.space is Space.SHARED, "the rows must be in shared memory")
    require_registers(threads, "the fragment", registers, count)
    lanes = np.flatnonzero(threads.thread % WARP < 8 * count)
    return Pieces(row.buffer, lanes, row.address[lanes], CHUNK)


def _load_matrix(threads: Threads, load: LoadMatrix, registers: Location, row: Location) -> None:
    matrices = threads.read(_rows(threads, load.count, row, registers)).view(np.uint16).reshape(-1, load.count, 8, 8)
    if load.transposed:
        matrices = matrices.swapaxes(2, 3)
    threads.put(registers, to_fragments(matrices.reshape(-1, 8 * load.count, 8), 2))


def _store_matrix(threads: Threads, store: StoreMatrix, row: Location, registers: Location) -> None:
    rows = _rows(threads, store.count, row, registers)
    matrices = from_fragments(threads.get(registers).view(np.uint16), store.count, 2).reshape(-1, 8, 8)
    threads.write(rows, matrices.swapaxes(1, 2) if store.transposed else matrices)


MODELS: dict[type[Instruction], Model] = {
    Mma: Model(_mma, together=WARP),
    LoadMatrix: Model(_load_matrix, together=WARP),
    StoreMatrix: Model(_store_matrix, together=WARP),
}
