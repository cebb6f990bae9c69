"""`wgmma`: four warps multiply operands in shared memory, A perhaps in registers, in the background."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tilebridge.backends.cuda.instructions import PinRegisters, ProxyFence, Wgmma, WgmmaCommit, WgmmaFence, WgmmaWait
from tilebridge.backends.cuda.operand_layouts import ACCUMULATOR, a_layout, accumulator_dtype, family
from tilebridge.core import loops
from tilebridge.core.ir import ZERO, Body, Buffer, Expr, Gemm, Issue, Region, Run, Space, Stmt, address
from tilebridge.core.layout import SWIZZLE_ROWS, Layout, SharedLayout
from tilebridge.core.matrix_units import GemmPlan, MatrixUnit, Queue
from tilebridge.core.occupancy import registers_at_launch
from tilebridge.core.passes.context import Context
from tilebridge.core.target import Target

GROUP_THREADS = 128
_ROWS = 64
_WIDEST = 256
_BESIDE_ACCUMULATOR = 32
"""ptxas refuses an instruction unless the launch, before any `setmaxnreg`, has about this many registers more."""
_BYTE_PRODUCTS = 4096
"""For each clock and multiprocessor. Wider elements take longer in proportion."""
_STEP_BYTES = 32
"""Of K, in one instruction."""
# PTX ISA, "Matrix Descriptor Format": bits 62 and 63 hold the swizzle.
_SWIZZLE_CODES = {128: 1, 64: 2, 32: 3}


def _pins(buffers: Sequence[Buffer]) -> Body:
    return tuple(Issue(PinRegisters(), (Run(buffer, ZERO, buffer.size),)) for buffer in buffers)


class _Groups(Queue):
    def wait(self, pending: int, registers: Sequence[Buffer]) -> Body:
        return (Issue(WgmmaWait(pending)), *_pins(registers))


_QUEUE = _Groups()
_FENCE = (Issue(ProxyFence()),)


@dataclass(frozen=True)
class _Operand:
    """A matrix in shared memory. It is K-major if K is its last axis."""

    region: Region
    k_major: bool

    def swizzle(self, width: int) -> SharedLayout:
        """The widest that an instruction spanning `width` of M or N can read. A span of 0 means that none can."""
        buffer, (row, column) = self.region.buffer, self.region.origin[-2:]
        size = buffer.dtype.bytes
        if row.divisor % SWIZZLE_ROWS or column.divisor * size % _STEP_BYTES:
            return SharedLayout()
        return SharedLayout.widest(buffer, 0 if self.k_major else math.gcd(width, column.divisor) * size)

    def descriptor(self, outer: Expr, k: Expr, context: Context) -> tuple[Expr, int]:
        """The two halves of the descriptor of the part at (`outer`, `k`). Its fields count 16 bytes."""
        buffer, origin = self.region.buffer, self.region.origin
        layout = context.shared_layout(buffer)
        row, column = (outer, k) if self.k_major else (k, outer)
        offset = layout.offset(buffer, (*origin[:-2], origin[-2] + row, origin[-1] + column), permuted=False)
        next_panel = 1 if self.k_major else buffer.extents[-2] * layout.span // 16
        low = address(context.flat(buffer)) % (1 << 18) // 16 + offset * buffer.dtype.bytes // 16 + (next_panel << 16)
        return low, SWIZZLE_ROWS * layout.span // 16 | _SWIZZLE_CODES[layout.span] << 30


def _operands(gemm: Gemm) -> tuple[_Operand, _Operand]:
    return _Operand(gemm.a, not gemm.transpose_a), _Operand(gemm.b, gemm.transpose_b)


def _turned(gemm: Gemm) -> Gemm:
    """The product that gives the transpose of C, in the same registers."""
    *outer, rows, columns = gemm.c.extents
    c = replace(gemm.c, extents=(*outer, columns, rows))
    return replace(gemm, a=gemm.b, b=gemm.a, c=c, transpose_a=not gemm.transpose_b, transpose_b=not gemm.transpose_a)


@dataclass(frozen=True, kw_only=True)
class WgmmaPlan(GemmPlan):
    groups: tuple[int, int]
    width: int
    """The N of one instruction."""
    is_turned: bool = False

    def lower(self, gemm: Gemm, context: Context) -> Sequence[Stmt]:
        gemm = _turned(gemm) if self.is_turned else gemm
        (m, n, k), (down, across) = gemm.sizes, self.groups
        a, b = _operands(gemm)
        depth = _STEP_BYTES // gemm.a.buffer.dtype.bytes
        tall, wide, steps = m // down // _ROWS, n // across // self.width, k // depth
        step, row, column = loops.counter("k", steps), loops.counter("m", tall), loops.counter("n", wide)
        group = context.wave // 4
        c = context.flat(gemm.c.buffer)
        left: Expr | Run
        if gemm.a.buffer.space is Space.FRAGMENT:
            registers, count = [c, context.flat(gemm.a.buffer)], depth // 2
            left, a_high = Run(registers[1], (row * steps + step) * count, count), 0
        else:
            registers = [c]
            left, a_high = a.descriptor((group % down * tall + row) * _ROWS, step * depth, context)
        right, b_high = b.descriptor((group // down % across * wide + column) * self.width, step * depth, context)
        dtypes = gemm.a.buffer.dtype, gemm.b.buffer.dtype
        instruction = Wgmma(self.width, *dtypes, a_high, b_high, not a.k_major, not b.k_major)
        sums = Run(c, (row * wide + column) * (self.width // 2), self.width // 2)
        issue = Issue(instruction, (sums, left, right, ~gemm.clear | (step > 0)))
        return (
            *_pins(registers),
            Issue(WgmmaFence()),
            *loops.unrolled([step, row, column], [issue]),
            Issue(WgmmaCommit()),
        )


def _divisors(number: int) -> list[int]:
    return [n for n in range(number, 0, -1) if number % n == 0]


def _over_group(warp: Layout, columns: int, rows: int, down: int) -> Layout:
    """One warp's layout, repeated along the columns, stacked over a group's warps, then its row tiles, then groups."""
    return warp.repeat(1, columns).spread(0, 4, stride=32).repeat(0, rows).spread(0, down, stride=GROUP_THREADS)


@dataclass(frozen=True)
class WgmmaUnit(MatrixUnit):
    target: Target

    def plan(self, gemm: Gemm, threads: int, by_rows: bool) -> GemmPlan | str:
        """With too few rows, 8-bit floats are multiplied the other way round: `mma.sync` would have to widen them."""
        plan = self._plan(gemm, threads)
        if not isinstance(plan, str) or family(gemm) != "fp8" or gemm.a.buffer.space is not Space.SHARED:
            return plan
        if isinstance(turned := self._plan(_turned(gemm), threads), str):
            return plan
        c = Layout.of(turned.c.shape[::-1], turned.c.digits[::-1])
        return replace(turned, summary=f"{turned.summary}, transposed", c=c, a=None, is_turned=True)

    def _plan(self, gemm: Gemm, threads: int) -> WgmmaPlan | str:
        (m, n, k), dtype = gemm.sizes, gemm.a.buffer.dtype
        a, b = _operands(gemm)
        depth = _STEP_BYTES // dtype.bytes
        # PTX ISA, "Matrix Shape" of wgmma: past 24, integer instructions take N in steps of 16.
        unit = 16 if dtype.is_integer or not b.k_major else 8
        if family(gemm) is None:
            return "no wgmma for these dtypes"
        if threads % GROUP_THREADS or m % _ROWS or n % unit or k % depth:
            return f"no wgmma: it needs multiples of {GROUP_THREADS} threads, and of {_ROWS} x {unit} x {depth}"
        if dtype.bytes != 2 and not (a.k_major and b.k_major):
            return f"no wgmma: {dtype} operands need K as their last axis (transpose_B=True)"
        groups = threads // GROUP_THREADS
        down = math.gcd(groups, m // _ROWS)
        across = math.gcd(groups // down, n // unit)
        launched = registers_at_launch(min(threads + GROUP_THREADS, self.target.max_threads), 1, self.target)
        widest = min(_WIDEST, 2 * (launched - _BESIDE_ACCUMULATOR))
        width = unit * next(d for d in _divisors(n // across // unit) if d * unit <= widest)
        shared = [(b.region.buffer, b.swizzle(width))]
        shared += [(a.region.buffer, a.swizzle(_ROWS))] if a.region.buffer.space is Space.SHARED else []
        if not all(layout.span for _, layout in shared):
            return "no wgmma: an operand does not start and end on multiples of 8 rows and 32 bytes"
        tall = m // down // _ROWS
        return WgmmaPlan(
            summary=f"wgmma m{_ROWS}n{width}k{depth} on {down} x {across} warpgroups",
            accumulator=accumulator_dtype(gemm),
            c=_over_group(ACCUMULATOR, n // across // 8, tall, down).spread(1, across, stride=GROUP_THREADS * down),
            a=_over_group(a_layout(dtype), k // depth, tall, down),
            shared=dict(sorted(shared, key=lambda pair: -pair[1].span)),
            queue=_QUEUE,
            fence=_FENCE,
            clocks=m * n * k * dtype.bytes // _BYTE_PRODUCTS,
            least_registers=width // 2 + _BESIDE_ACCUMULATOR,
            groups=(down, across),
            width=width,
        )
