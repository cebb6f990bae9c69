"""Reductions, scans and histograms."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilebridge.core.ir import (
    FALSE,
    TRUE,
    Apply,
    Assert,
    Atomic,
    AtomicOp,
    Combiner,
    DType,
    Expr,
    Op,
    Parallel,
    Reduce,
    Scan,
    Scope,
    Space,
    Var,
    const,
    select,
    walk,
)
from tilebridge.core.ir.dtypes import boolean, int32
from tilebridge.core.ir.evaluate import evaluate
from tilebridge.frontends.triton.builder import Builder, handles
from tilebridge.frontends.triton.control import run_block
from tilebridge.frontends.triton.mlir import Operation
from tilebridge.frontends.triton.values import Value, flattened

_SELECTING = {Op.SELECT, Op.LT, Op.LE, Op.EQ, Op.NE, Op.AND, Op.OR, Op.NOT, Op.ISNAN}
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


def _extremes(dtype: DType) -> list[float]:
    return [-math.inf, math.inf] if dtype.is_float else list(dtype.limits)


def _selecting_identity(results: Sequence[Expr], left: Sequence[Var], right: Sequence[Var]) -> list[Expr] | None:
    """For a combiner that only compares and chooses, as argmax does, a few values stand for all in trying extremes."""
    nodes = [node for node in walk.nodes(results) if not isinstance(node, Var)]
    if len(left) > 2 or not all(
        isinstance(node, Apply) and node.op in _SELECTING and (node.dtype is boolean or node.op is Op.SELECT)
        for node in nodes
    ):
        return None
    samples = [[*_extremes(var.dtype), 0, 1, *[math.nan] * var.dtype.is_float] for var in right]
    columns = zip(right, zip(*itertools.product(*samples), strict=True), strict=True)
    terms = {var: np.array(column, var.dtype.numpy) for var, column in columns}
    for candidate in itertools.product(*(_extremes(var.dtype) for var in left)):
        both: dict[Var, Any] = {**terms, **dict(zip(left, candidate, strict=True))}
        if all(
            evaluate(result, both).tobytes() == terms[var].tobytes() for result, var in zip(results, right, strict=True)
        ):
            return [const(value, var.dtype) for value, var in zip(candidate, left, strict=True)]
    return None


def _function(builder: Builder, op: Operation, arguments: Sequence[Var]) -> tuple[list[Expr], list[Assert]]:
    """The combiner's results, and what it asserts."""
    with builder.nested() as body:
        results = [value.expr for value in flattened(run_block(builder, op.regions[0][0], list(map(Value, arguments))))]
    checks = [stmt for stmt in walk.statements(body) if isinstance(stmt, Assert)]
    used = [*results, *(check.condition for check in checks)]
    if not all(isinstance(stmt, Parallel | Assert) for stmt in walk.statements(body)) or any(
        value.reads_memory or not value.free <= set(arguments) for value in used
    ):
        raise builder.refuse("with a function that loops, touches memory or uses more than its arguments")
    return results, checks


def _combiner(builder: Builder, op: Operation, values: Sequence[Value]) -> tuple[Combiner, list[Assert]]:
    """Triton's combiners have no identity. Where none is evident, a last operand says which terms are real.

    Each assertion gets an operand too, which says whether it has held so far.
    """
    left, right = ([Var(name, value.dtype) for value in values] for name in "ab")
    results, checks = _function(builder, op, left + right)
    for check in checks:
        left, right = [*left, Var("held_a", boolean)], [*right, Var("held_b", boolean)]
        results.append(left[-1] & right[-1] & check.condition)
    found = [each for each in map(_identity, results, left, right) if each is not None]
    identity = found if len(found) == len(left) else None
    # With a NaN, that of a selection holds only on the left. So it serves only where no term is padding.
    if identity is None and op.name == "tt.reduce" and not builder.has_dots and builder.backend != "cpu":
        identity = _selecting_identity(results, left, right)
    if identity is not None and not checks:
        return Combiner(tuple(left), tuple(right), tuple(results), tuple(identity)), checks
    has_a, has_b = Var("has_a", boolean), Var("has_b", boolean)
    chosen = [select(has_a, select(has_b, both, a), b) for both, a, b in zip(results, left, right, strict=True)]
    nothing = (*(const(0, var.dtype) for var in left), FALSE)
    return Combiner((*left, has_a), (*right, has_b), (*chosen, has_a | has_b), nothing), checks


@handles("tt.reduce", "tt.scan")
def _fold(builder: Builder, op: Operation, *values: Value) -> list[Value]:
    if any(value.pointee for value in values):
        raise builder.refuse("of pointers")
    along, own, is_scan = op.number("axis"), values[0].axes, op.name == "tt.scan"
    axes = builder.axes(op.type.shape)
    if values[0].shape[along] == 1:
        place = own if is_scan else (*axes[:along], own[along], *axes[along:])
        return [Value(value.at(place), axes) for value in values]
    combiner, checks = _combiner(builder, op, values)
    kind = combiner.results[0]
    name = op.results[0].name or _NAMES.get(kind.op if isinstance(kind, Apply) else None, "folded")
    terms = [*values, *[Value(TRUE, own)] * (len(combiner.left) - len(values))]
    sources = tuple(builder.whole(value, f"{name}_terms").buffer.whole for value in terms)
    results = [builder.tile(name, value.dtype, axes) for value in terms]
    operands = sources, tuple(result.buffer.whole for result in results), sum(axis.high > 0 for axis in own[:along])
    builder.emit(Scan(*operands, combiner, bool(op.number("reverse"))) if is_scan else Reduce(*operands, combiner))
    for check, held in zip(checks, results[len(values) :], strict=False):
        builder.parallel(axes, [Assert(held, check.message)])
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
