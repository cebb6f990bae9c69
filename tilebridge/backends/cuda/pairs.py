"""Narrows neighbouring float32 registers two at a time.

ptxas merges two single conversions only where their results are packed in the same basic block. One that it leaves
single is several times slower, and if it reads an accumulator, ptxas runs every `wgmma` of the kernel synchronously.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from tilebridge.backends.cuda.dialect import ptx_type
from tilebridge.backends.cuda.ptx import inline
from tilebridge.backends.cuda.targets import capability
from tilebridge.core import ir
from tilebridge.core.cfamily import TYPE_NAMES, Printer
from tilebridge.core.ir import Body, For, Issue, Op, Run, Stmt, Store, Var, walk
from tilebridge.core.ir.dtypes import bfloat16, float8_e4m3fn, float8_e5m2, float16, float32, unsigned
from tilebridge.core.ir.linear import coefficient
from tilebridge.core.target import Target


@dataclass(frozen=True)
class NarrowPair(ir.Instruction):
    """`cvt.rn.{dtype}x2.f32`. Operands: a local run of two elements, and their values."""


def in_pairs(kernel: ir.ThreadKernel, target: Target) -> ir.ThreadKernel:
    narrow = [float16, bfloat16] * (capability(target) >= 80) + [float8_e4m3fn, float8_e5m2] * (
        "fp8" in target.features
    )

    def change(loop: Stmt) -> Body | None:
        if not (isinstance(loop, For) and loop.unroll and loop.extent.divisor % 2 == 0 and len(loop.body) == 1):
            return None
        (store,), var = loop.body, loop.var
        if not (isinstance(store, Store) and store.buffer.space is ir.Space.LOCAL and ir.is_op(store.value, Op.CAST)):
            return None
        (at,), (value,), buffer = store.indices, store.value.args, store.buffer
        narrows = value.dtype is float32 and buffer.dtype in narrow
        if not narrows or coefficient(at, var) != 1 or (at - var).divisor % 2:
            return None
        if any(load.buffer.storage is buffer.storage for load in walk.loads([value])):
            return None
        pair = Var.below("pair", loop.extent // 2)
        first, second = (walk.Substitution({var: 2 * pair + half}) for half in (0, 1))
        issue = Issue(NarrowPair(), (Run(buffer, first(at), 2), first(value), second(value)), span=store.span)
        return (dataclasses.replace(loop, var=pair, extent=loop.extent // 2, body=(issue,)),)

    return dataclasses.replace(kernel, body=walk.transform(kernel.body, change))


def narrow_pair(printer: Printer, stmt: Issue) -> None:
    dest, low, high = stmt.operands
    assert isinstance(dest, Run) and isinstance(low, ir.Expr) and isinstance(high, ir.Expr)
    dtype = dest.buffer.dtype
    word = unsigned(2 * dtype.bits)
    text = f"cvt.rn{'.satfinite' * (dtype.bits == 8)}.{ptx_type(dtype)}x2.f32 $r, $0, $1;"
    value = inline(printer.dialect, text, printer.term(high), printer.term(low), result=word, kind="pure")
    printer.line(
        "*{} = {};".format(*printer.render(printer.pointer_to(dest.buffer, dest.offset, TYPE_NAMES[word]), value))
    )
