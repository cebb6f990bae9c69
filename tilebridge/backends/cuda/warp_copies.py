"""Copies that every thread takes part in: `cp.async` into shared memory, and `ldmatrix` and `stmatrix`."""

from __future__ import annotations

from collections.abc import Sequence

from tilebridge.backends.cuda import instructions as ptx
from tilebridge.core import loops
from tilebridge.core.copy_engines import LaneEngine, WaveAccess, WaveEngine
from tilebridge.core.ir import Body, Buffer, Expr, Issue, Run, Stmt, Var, walk
from tilebridge.core.ir.linear import coefficient
from tilebridge.core.target import Target


class AsyncCopies(LaneEngine):
    """They take no eviction hint: ptxas 13.0 has compiled one to an illegal instruction."""

    name = "cp.async"
    sizes = (4, 8, 16)

    def copy(self, dest: Run, source: Run, mask: Expr) -> Stmt:
        return Issue(ptx.AsyncCopy(dest.count * dest.buffer.dtype.bytes), (dest, source, mask))

    def signal(self, signal: Run) -> Body:
        return (Issue(ptx.AsyncCopyArrive(), (signal,)),)

    def commit(self) -> Body:
        return (Issue(ptx.AsyncCopyCommit()),)

    def wait(self, pending: int, registers: Sequence[Buffer]) -> Body:
        return (Issue(ptx.AsyncCopyWait(pending)),)


class MatrixMoves(WaveEngine):
    """PTX ISA, "ldmatrix". A matrix is eight rows of 16 bytes, and lane `4 * row + word` holds one 32-bit word of it.

    Transposed, that lane holds 16-bit element `row` of rows `2 * word` and `2 * word + 1`. Either way, lane
    `8 * matrix + row` gives the address of a row.
    """

    name = "ldmatrix or stmatrix"

    def __init__(self, target: Target) -> None:
        self.can_store = "stmatrix" in target.features

    def move(self, access: WaveAccess) -> Body | None:
        size, thread = access.shared.dtype.bytes, access.thread
        per_word = max(4 // size, 1)
        matrices, left_over = divmod(access.element.high + 1, per_word)
        if size > 4 or left_over or (access.store and not self.can_store):
            return None
        warp, matrix = Var.below("warp", (thread.high + 1) // 32), Var.below("matrix", matrices)
        row, word, part = Var.below("row", 8), Var.below("word", 4), Var.below("part", per_word)
        offset = walk.substitute(
            access.offset, {thread: warp * 32 + row * 4 + word, access.element: matrix * per_word + part}
        )
        if size == 4 and (coefficient(offset, row), coefficient(offset, word)) == (4, 1):
            return None  # Neighbouring lanes want neighbouring words, which plain accesses serve in one pass too.
        straight = offset - word * per_word - part
        own_row = thread % 8
        if _is_row(straight, (word, part), size):
            start, lanes, transposed = straight, {row: own_row}, False
        elif size == 2 and coefficient(offset, row) == 1 and _is_row(offset - row, (row,), size):
            start, lanes, transposed = offset - row, {word: own_row // 2, part: own_row % 2}, True
        else:
            return None
        count = next(n for n in (4, 2, 1) if matrices % n == 0)
        step = loops.counter("matrices", matrices // count)
        place = {**lanes, warp: thread // 32, matrix: step * count + thread // 8 % count}
        shared = Run(access.shared, walk.substitute(start, place), 16 // size)
        registers = Run(access.registers, step * count * per_word, count * per_word)
        if access.store:
            return loops.unrolled([step], [Issue(ptx.StoreMatrix(count, transposed), (shared, registers))])
        return loops.unrolled([step], [Issue(ptx.LoadMatrix(count, transposed), (registers, shared))])


def _is_row(start: Expr, across: Sequence[Var], size: int) -> bool:
    """Whether an offset is the aligned start of a row, the same for all its elements."""
    return start.free.isdisjoint(across) and start.divisor * size % 16 == 0
