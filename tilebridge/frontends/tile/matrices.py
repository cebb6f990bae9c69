"""Matrix multiplication."""

from __future__ import annotations

import enum

from tilebridge.core import ir
from tilebridge.core.ir import Space
from tilebridge.core.ir.dtypes import float32
from tilebridge.frontends.tile import values
from tilebridge.frontends.tile.buffers import Box, as_box
from tilebridge.frontends.tile.builder import current
from tilebridge.frontends.tile.positions import invalid, unsupported


class GemmWarpPolicy(enum.IntEnum):
    """A hint for splitting the result among the warps."""

    Square = 0
    FullRow = 1
    FullCol = 2


def _matrix(box: Box, role: str, transposed: bool) -> tuple[ir.Region, int, int]:
    """An operand's region, and its rows and columns in the product."""
    if box.space not in (Space.SHARED, Space.FRAGMENT):
        hint = "T.copy it to a buffer from T.alloc_shared or T.alloc_fragment."
        raise invalid(f"operand {role} of T.gemm, {box!r}, is in {box.space.value} memory", hint)
    region = box.region("T.gemm")
    if len(region.extents) < 2 or any(extent != 1 for extent in region.extents[:-2]):
        hint = "Slice its last two axes, and give an index for each of the others."
        raise invalid(f"operand {role} of T.gemm, {box!r}, is not a matrix", hint)
    rows, columns = region.extents[-2:]
    return (region, columns, rows) if transposed else (region, rows, columns)


def _check_dtypes(a: Box, b: Box, c: Box) -> None:
    left, right, result = a.dtype.stored, b.dtype.stored, c.dtype.stored
    if left is not right and not (left.bits == right.bits == 8 and left.is_float == right.is_float):
        hint = "T.copy one of them to a buffer with the other's dtype."
        raise invalid(f"T.gemm multiplies {a.tile.name} of {a.dtype} by {b.tile.name} of {b.dtype}", hint)
    if left.is_float and not result.is_float:
        raise invalid(f"T.gemm cannot add products of {a.dtype} to {c.tile.name} of {c.dtype}", "Make it float32.")


def gemm(
    A: object,
    B: object,
    C: object,
    transpose_A: bool = False,
    transpose_B: bool = False,
    policy: int = GemmWarpPolicy.Square,
    clear_accum: object = False,
    k_pack: int = 1,
    wg_wait: int = 0,
    mbar: object = None,
    annotations: object = None,
    *,
    tf32: bool = False,
) -> None:
    """`C += A @ B`, or `C = A @ B` where `clear_accum` holds.

    float32 inputs keep their precision, unless they are declared tfloat32 or `tf32` is set.
    """
    builder = current()
    builder.collective("T.gemm")
    if mbar is not None:
        raise unsupported("T.gemm does not support `mbar`", "Remove it: the compiler places every wait itself.")
    boxes = [as_box(operand, "T.gemm") for operand in (A, B, C)]
    a, m, k = _matrix(boxes[0], "A", transpose_A)
    b, depth, n = _matrix(boxes[1], "B", transpose_B)
    c, rows, columns = _matrix(boxes[2], "C", False)
    if (m, k, n) != (rows, depth, columns):
        message = f"T.gemm cannot multiply {m} x {k} ({a.buffer}) by {depth} x {n} ({b.buffer})"
        hint = "It needs M x K, K x N and M x N. Check the shapes, transpose_A and transpose_B."
        raise invalid(f"{message} into {rows} x {columns} ({c.buffer})", hint)
    _check_dtypes(*boxes)
    clear = values.Value(values.condition(clear_accum)).pinned("clear")
    split = ir.WarpPolicy(GemmWarpPolicy(policy).name)
    tf32 = (tf32 and a.buffer.dtype is float32) or "tfloat32" in (boxes[0].dtype, boxes[1].dtype)
    builder.emit(ir.Gemm(a, b, c, bool(transpose_A), bool(transpose_B), clear, split, tf32))
