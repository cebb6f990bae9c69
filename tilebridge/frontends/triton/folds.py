"""Reductions, scans and histograms."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tilebridge.core.ir import (
    FALSE,
    TRUE,
    Apply,
    Atomic,
    AtomicOp,
    Combiner,
    Expr,
    Op,
    Reduce,
    Scan,
    Scope,
    Space,
    Var,
    const,
    select,
)
from tilebridge.core.ir.dtypes import boolean, int32
from tilebridge.frontends.triton.builder import Builder, handles
from tilebridge.frontends.triton.control import pure_region
from tilebridge.frontends.triton.mlir import Operation
from tilebridge.frontends.triton.values import Value

_NAMES: dict[Op | None, str] = {Op.ADD: "total", Op.MAX: "peak", Op.MIN: "least"}


def _identity(result: Expr, left: Var, right: Var) -> Expr | None:
    if not (isinstance(result, Apply) and result.args in ((left, right), (right, left))):
        return None
    dtype = result.dtype
    if dtype.is_float:
        known = {Op.ADD: -0.0, Op.MUL: 1.0, Op.MIN: math.nan, Op.MAX: math.nan}
    else:
        least, greatest = dtype.limits
        known = {Op.ADD: 0, Op.MUL: 1, Op.OR: 0, Op.XOR: 0, Op.AND: -1, Op.MIN: greatest, Op.MAX: least}
    return const(known[result.op], dtype) if result.op in known else None


def _combiner(builder: Builder, op: Operation, values: Sequence[Value]) -> Combiner:
    """Triton's combiners have no identity. Where none is evident, a last operand says which terms are real."""
    left, right = (tuple(Var(name, value.dtype) for value in values) for name in "ab")
    results = [value.expr for value in pure_region(builder, op, [Value(var) for var in left + right])]
    if any(result.reads_memory or not result.free <= {*left, *right} for result in results):
        raise builder.refuse("with a combiner that uses more than its arguments")
    found = [_identity(*each) for each in zip(results, left, right, strict=True)]
    if all(each is not None for each in found):
        return Combiner(left, right, tuple(results), tuple(each for each in found if each is not None))
    has_a, has_b = Var("has_a", boolean), Var("has_b", boolean)
    chosen = [select(has_a, select(has_b, both, a), b) for both, a, b in zip(results, left, right, strict=True)]
    nothing = (*(const(0, var.dtype) for var in left), FALSE)
    return Combiner((*left, has_a), (*right, has_b), (*chosen, has_a | has_b), nothing)


@handles("tt.reduce", "tt.scan")
def _fold(builder: Builder, op: Operation, *values: Value) -> list[Value]:
    if any(value.pointee for value in values):
        raise builder.refuse("of pointers")
    along, own, is_scan = op.number("axis"), values[0].axes, op.name == "tt.scan"
    axes = builder.axes(op.type.shape)
    if values[0].shape[along] == 1:
        place = own if is_scan else (*axes[:along], own[along], *axes[along:])
        return [Value(value.at(place), axes) for value in values]
    combiner = _combiner(builder, op, values)
    kind = combiner.results[0]
    name = op.results[0].name or _NAMES.get(kind.op if isinstance(kind, Apply) else None, "folded")
    terms = [*values, Value(TRUE, own)][: len(combiner.left)]
    sources = tuple(builder.whole(value, f"{name}_terms").buffer.whole for value in terms)
    results = [builder.tile(name, value.dtype, axes) for value in terms]
    operands = sources, tuple(result.buffer.whole for result in results), sum(axis.high > 0 for axis in own[:along])
    builder.emit(Scan(*operands, combiner, bool(op.number("reverse"))) if is_scan else Reduce(*operands, combiner))
    return [builder.result(result, axes) for result in results[: len(values)]]


@handles("tt.histogram")
def _histogram(builder: Builder, op: Operation, keys: Value, mask: Value | None = None) -> Value:
    axes, name = builder.axes(op.type.shape), op.results[0].name or "counts"
    counts = builder.tile(name, int32, axes, Space.SHARED, squeezed=False)
    builder.assign(counts, const(0, int32))
    key = builder.integers.exact(keys.expr)
    counted = (mask.expr if mask else TRUE) & (key >= 0) & (key < op.type.shape[0])
    count = Atomic(AtomicOp.ADD, counts.buffer, (key,), (const(1, int32),), scope=Scope.BLOCK, mask=counted)
    builder.parallel(keys.axes, [count])
    return builder.computed(Value(counts, axes), name)
