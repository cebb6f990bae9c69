"""Printing, assertions, barriers and hints."""

from __future__ import annotations

from tilebridge.core.ir import TRUE, ZERO, Assert, Barrier, Expr, Print, cast
from tilebridge.core.ir.dtypes import unsigned
from tilebridge.frontends.triton.builder import Builder, handles
from tilebridge.frontends.triton.mlir import Operation
from tilebridge.frontends.triton.values import Value


def _listed(label: str, values: list[Expr]) -> list[str | Expr]:
    parts: list[str | Expr] = [part for value in values for part in (", ", value)]
    return [f"{label} (", *parts[1:], ")"]


@handles("tt.print")
def _print(builder: Builder, op: Operation, *values: Value) -> None:
    if op.number("hex"):
        raise builder.refuse("in hexadecimal")
    program = _listed("pid", [block if block.high else ZERO for block in builder.parameters.blocks])
    if not values:
        builder.parallel((), [Print((*program, op.text("prefix")))])
    for place, (value, is_signed) in enumerate(zip(values, op.numbers("isSigned"), strict=True)):
        shown = builder.parameters.absolute(value).expr if value.pointee else value.expr
        shown = cast(shown, unsigned(shown.dtype.bits)) if shown.dtype.is_integer and not is_signed else shown
        label = op.text("prefix") + (f"(operand {place}) " if len(values) > 1 else "")
        builder.parallel(value.axes, [Print((*program, *_listed(" idx", list(value.axes)), label, shown))])


@handles("tt.assert")
def _assert(builder: Builder, op: Operation, condition: Value) -> None:
    if condition.expr is not TRUE:
        builder.parallel(condition.axes, [Assert(condition.expr, op.text("message"))])


@handles("gpu.barrier", "ttg.barrier")
def _barrier(builder: Builder, op: Operation) -> None:
    builder.emit(Barrier())


@handles("llvm.intr.assume")
def _assume(builder: Builder, op: Operation, condition: Value) -> None:
    """Hints are not relied on, here or in `tl.multiple_of`: what a launch can check, it checks."""
