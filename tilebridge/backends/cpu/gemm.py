"""A `Gemm` as blocks of C that stay in vector registers while a panel of B streams past.

Sums are in C's dtype, widened to at least 32 bits. An operand is first packed where it has another dtype, and B also
where its rows do not run along N.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import TypeAlias

from tilebridge.backends.cpu.lanes import Lanes
from tilebridge.core import loops
from tilebridge.core.ir import (
    Body,
    Buffer,
    Expr,
    For,
    Gemm,
    Kernel,
    Let,
    Region,
    Space,
    Stmt,
    Store,
    Var,
    cast,
    const,
    select,
    walk,
)
from tilebridge.core.ir.dtypes import boolean, float32, int32
from tilebridge.core.passes.context import Context

_Matrix: TypeAlias = Callable[[Expr, Expr], Expr]


def expand_gemms(kernel: Kernel, context: Context) -> Kernel:
    body = walk.transform(kernel.body, lambda stmt: _Product(stmt, context).body() if isinstance(stmt, Gemm) else None)
    return dataclasses.replace(kernel, body=body)


def _place(region: Region, row: Expr, column: Expr) -> tuple[Expr, ...]:
    return (*region.origin[:-2], region.origin[-2] + row, region.origin[-1] + column)


def _even_parts(total: int, most: int) -> list[tuple[int, int]]:
    """The size and number of each kind of part.

    >>> _even_parts(128, 6)
    [(6, 18), (5, 4)]
    """
    count = -(-total // most)
    size, larger = divmod(total, count)
    return [(size, number) for size, number in ((size + 1, larger), (size, count - larger)) if number]


def _repeated(parts: list[tuple[int, int]], body: Callable[[Expr, int], Body]) -> Iterator[Stmt]:
    """`body(start, size)` for consecutive parts."""
    start = 0
    for size, number in parts:
        if size and number:
            part = Var.below("part", number)
            yield For(part, const(number), body(part * size + start, size))
            start += size * number


class _Product:
    def __init__(self, gemm: Gemm, context: Context) -> None:
        self.gemm, self.context = gemm, context
        dtype = gemm.c.buffer.dtype
        self.dtype = dtype if dtype.bits >= 32 else float32 if dtype.is_float else int32
        self.clear = Var("clear", boolean)
        self.setup: list[Stmt] = [Let(self.clear, gemm.clear)]
        m, n, k = gemm.sizes
        self.a = self._operand(gemm.a, gemm.transpose_a, (m, k), may_transpose=True)
        self.b = self._operand(gemm.b, gemm.transpose_b, (k, n), may_transpose=False)

    def _operand(self, region: Region, transposed: bool, shape: tuple[int, int], may_transpose: bool) -> _Matrix:
        buffer = region.buffer

        def element(row: Expr, column: Expr) -> Expr:
            return buffer[_place(region, column, row) if transposed else _place(region, row, column)]

        axes = zip(region.origin, region.extents, buffer.extents, strict=True)
        inside = all(start.low >= 0 and start.high + n <= size and not start.reads_memory for start, n, size in axes)
        apart = buffer.storage is not self.gemm.c.buffer.storage
        if buffer.dtype is self.dtype and inside and apart and (may_transpose or not transposed):
            return element
        packed = Buffer.dense(f"{buffer.name}_packed", self.dtype, Space.SHARED, shape)
        fill = loops.parallel(shape, lambda at: [Store(packed, tuple(at), cast(element(*at), self.dtype))], None)
        self.setup.append(fill)
        return lambda row, column: packed[row, column]

    def body(self) -> Body:
        target, (m, n, _) = self.context.target, self.gemm.sizes
        # Besides the sums, a step holds a row of B, and one element of A with a product.
        vectors = target.registers_per_thread // 8
        height = (target.registers_per_thread - vectors - 2) // vectors
        width = min(vectors * target.vector_bytes // self.dtype.bytes, n)
        rows = _even_parts(m, height)
        self.context.note(self.gemm.span, f"{self.dtype} multiply-adds on {rows[0][0]} x {width} sums in registers")

        def panel(left: Expr, columns: int) -> Body:
            return tuple(_repeated(rows, functools.partial(self._block, left, columns)))

        return (*self.setup, *_repeated([(width, n // width), (n % width, 1)], panel))

    def _block(self, left: Expr, columns: int, top: Expr, rows: int) -> Body:
        c, dtype = self.gemm.c, self.dtype
        sums = [Buffer.dense("sums", dtype, Space.SHARED, (columns,)) for _ in range(rows)]
        k = Var.below("k", self.gemm.sizes[2])

        def fetch(lane: Var) -> Iterator[Stmt]:
            for row, each in enumerate(sums):
                old = cast(c.buffer[_place(c, top + row, left + lane)], dtype)
                yield Store(each, (lane,), select(self.clear, const(0, dtype), old))

        def add(lane: Var) -> Iterator[Stmt]:
            right = Var("right", dtype)
            yield Let(right, self.b(k, left + lane))
            for row, each in enumerate(sums):
                yield Store(each, (lane,), self.a(top + row, k) * right + each[lane])

        def keep(lane: Var) -> Iterator[Stmt]:
            for row, each in enumerate(sums):
                yield Store(c.buffer, _place(c, top + row, left + lane), cast(each[lane], c.buffer.dtype))

        steps = For(k, const(k.high + 1), (Lanes.of(columns, add),))
        return Lanes.of(columns, fetch), steps, Lanes.of(columns, keep)
