"""Reductions and scans along one axis of a tile. Each named one is `fold` or `scan` with a particular combiner."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from tilebridge.core import ir
from tilebridge.core.ir import DType, Space, walk
from tilebridge.core.ir.dtypes import boolean, float32
from tilebridge.frontends.tile import scalars, values
from tilebridge.frontends.tile.allocation import allocate, allocate_variable
from tilebridge.frontends.tile.buffers import Box, as_box, shape_text
from tilebridge.frontends.tile.builder import current
from tilebridge.frontends.tile.copies import is_shared_work
from tilebridge.frontends.tile.loops import for_each
from tilebridge.frontends.tile.positions import invalid
from tilebridge.frontends.tile.values import Value

Combine = Callable[..., object]

COMBINE: dict[str, Callable[[Any, Any], object]] = {
    "sum": lambda a, b: a + b,
    "max": scalars.max,
    "min": scalars.min,
    "bitand": lambda a, b: a & b,
    "bitor": lambda a, b: a | b,
    "bitxor": lambda a, b: a ^ b,
}


def _listed(items: object) -> list[object]:
    return list(items) if isinstance(items, tuple | list) else [items]


def _combiner(combine: Combine, identity: object, count: int) -> ir.Combiner:
    neutral = tuple(values.as_value(item).expr for item in _listed(identity))
    left, right = (tuple(ir.Var(side, item.dtype) for item in neutral) for side in ("left", "right"))
    results = _listed(combine(*map(Value, left + right))) if len(neutral) == count else []
    if len(results) != count:
        hint = "For n operands, give n identities, and a function from 2n values to n."
        raise invalid(f"the identity and the combiner's result must each have {count} values", hint)
    exprs = tuple(values.convert(result, item.dtype) for result, item in zip(results, neutral, strict=True))
    if any(expr.reads_memory or not expr.free <= {*left, *right} for expr in exprs + neutral):
        raise invalid("a combiner may use only its arguments and constants", "Apply other values before or after.")
    return ir.Combiner(left, right, exprs, neutral)


def _operands(sources: object, dests: object, dim: object, is_scan: bool) -> tuple[list[Box], list[Box], int]:
    what = "A scan" if is_scan else "A reduction"
    inputs, outputs = ([as_box(item, what) for item in _listed(side)] for side in (sources, dests))
    if all(box.space is not Space.LOCAL for box in inputs + outputs):
        current().collective(what)
    first, axis = inputs[0], values.static(dim, "dim")
    rank = len(first.extents)
    if not -rank <= axis < rank:
        raise invalid(f"{first!r} has no axis {axis}", f"Give a `dim` from {-rank} to {rank - 1}.")
    if len(inputs) != len(outputs) or any(box.extents != first.extents for box in inputs):
        raise invalid(
            f"the operands {inputs} and {outputs} do not pair up", "Give sources of one shape, each a result."
        )
    axis %= rank
    left = first.extents if is_scan else first.extents[:axis] + first.extents[axis + 1 :]
    for box in outputs:
        if box.squeezed != tuple(extent for extent in left if extent is not ir.ONE):
            message = f"{what.lower()} of {first!r} along axis {axis} gives {shape_text(left)}, not {box!r}"
            raise invalid(message, "Allocate the result with that shape, or check `dim`.")
    return inputs, outputs, axis


def _regions(boxes: Sequence[Box]) -> tuple[ir.Region, ...]:
    return tuple(box.region("A reduction or scan") for box in boxes)


def _round(results: Sequence[Box]) -> None:
    """A tile of a narrow dtype is kept in a wider one, and must hold only values of its own."""
    for box in results:
        if box.dtype.code:
            for_each(box.squeezed, functools.partial(_round_element, box), shared=True)


def _round_element(box: Box, position: Sequence[ir.Expr]) -> None:
    box.tile.write(box.element(position), Value(box.at(position).expr))


def fold(sources: object, dests: object, dim: object, combine: Combine, identity: object, clear: bool = True) -> None:
    """Reduces several tiles at once, in any order. `combine(*left, *right)` computes in the dtypes of `identity`."""
    inputs, outputs, axis = _operands(sources, dests, dim, is_scan=False)
    combiner = _combiner(combine, identity, len(inputs))
    if is_shared_work(*inputs, *outputs):
        current().emit(ir.Reduce(_regions(inputs), _regions(outputs), axis, combiner, bool(clear)))
        _round(outputs)
    else:
        _fold_on_each_thread(inputs, outputs, axis, combiner, clear)


def _fold_on_each_thread(inputs: list[Box], outputs: list[Box], axis: int, combiner: ir.Combiner, clear: bool) -> None:
    extents = inputs[0].extents
    kept = [position for position, extent in enumerate(extents) if position != axis and extent is not ir.ONE]
    totals = [allocate_variable("total", value.dtype) for value in combiner.identity]

    def step(at: dict[int, ir.Expr]) -> None:
        position = [at[n] for n, extent in enumerate(extents) if extent is not ir.ONE]
        items = [values.convert(box.at(position), var.dtype) for box, var in zip(inputs, combiner.right, strict=True)]
        arguments = zip(combiner.left + combiner.right, [total.expr for total in totals] + items, strict=True)
        results = [Value(result) for result in map(walk.Substitution(dict(arguments)), combiner.results)]
        for total, result in zip(totals, results, strict=True):
            total.store(result)

    def visit(position: Sequence[ir.Expr]) -> None:
        for total, box, identity in zip(totals, outputs, combiner.identity, strict=True):
            total.store(Value(identity) if clear else box.at(position))
        for_each([extents[axis]], lambda k: step({**dict(zip(kept, position, strict=True)), axis: k[0]}), shared=False)
        for total, box in zip(totals, outputs, strict=True):
            box.tile.write(box.element(position), total)

    for_each([extents[position] for position in kept], visit, shared=False)


def scan(
    sources: object, dests: object, dim: object, combine: Combine, identity: object, reverse: bool = False
) -> None:
    """An inclusive prefix `fold`."""
    inputs, outputs, axis = _operands(sources, dests, dim, is_scan=True)
    combiner = _combiner(combine, identity, len(inputs))
    current().emit(ir.Scan(_regions(inputs), _regions(outputs), axis, combiner, bool(reverse)))
    _round(outputs)


def identity_of(kind: str, result: DType) -> Value:
    """Its dtype is the one to compute in: that of the result, but narrow floats add up in float32."""
    if kind.startswith("bit") and result.is_float:
        raise invalid(f"a {kind} reduction needs integers, not {result}", "Use T.view to reach a float's bits.")
    if result.is_float and result.bits < (32 if kind == "sum" else 16):
        result = float32
    low, high = (-math.inf, math.inf) if result.is_float else result.limits
    return Value(ir.const({"max": low, "min": high, "bitand": True if result is boolean else -1}.get(kind, 0), result))


def _magnitudes(source: Box, shared: bool) -> Box:
    result = allocate("magnitudes", Space.FRAGMENT if shared else Space.LOCAL, source.shape, source.dtype).whole
    for_each(source.squeezed, lambda at: result.tile.write(result.element(at), abs(source.at(at))), shared)
    return result


def _keeping_nan(combine: Combine) -> Combine:
    return lambda a, b: scalars.if_then_else(
        scalars.isnan(a), a, scalars.if_then_else(scalars.isnan(b), b, combine(a, b))
    )


def reduce(
    buffer: object,
    out: object,
    reduce_type: str,
    dim: object = -1,
    clear: bool = True,
    batch: int = 1,
    nan_propagate: bool = False,
    annotations: object = None,
) -> None:
    """Reduces `buffer` along `dim` into `out`. With `clear` off, the old `out` counts once too."""
    source, dest, kind = as_box(buffer, "A reduction"), as_box(out, "A reduction"), reduce_type
    if kind in ("abssum", "absmax"):
        _operands(source, dest, dim, is_scan=False)
        source, kind = _magnitudes(source, is_shared_work(source, dest)), kind.removeprefix("abs")
    if kind not in COMBINE:
        raise invalid(f"there is no reduction {kind!r}", f"The kinds are {', '.join(COMBINE)}, abssum and absmax.")
    combine = _keeping_nan(COMBINE[kind]) if nan_propagate else COMBINE[kind]
    fold(source, dest, dim, combine, identity_of(kind, dest.dtype.stored), clear)


def _reduction(kind: str) -> Callable[..., None]:
    def reduction(
        buffer: object,
        out: object,
        dim: object = -1,
        clear: bool = True,
        batch: int = 1,
        nan_propagate: bool = False,
        annotations: object = None,
    ) -> None:
        reduce(buffer, out, kind, dim, clear, batch, nan_propagate)

    reduction.__qualname__ = f"T.reduce_{kind}"
    return reduction


def _prefix(kind: str) -> Callable[..., None]:
    def prefix(
        src: object, dst: object = None, dim: object = 0, reverse: bool = False, annotations: object = None
    ) -> None:
        dest = as_box(src if dst is None else dst, "A scan")
        scan(src, dest, dim, COMBINE[kind], identity_of(kind, dest.dtype.stored), reverse)

    prefix.__qualname__ = f"T.cum{kind}"
    return prefix


reduce_sum = _reduction("sum")
reduce_max = _reduction("max")
reduce_min = _reduction("min")
reduce_abssum = _reduction("abssum")
reduce_absmax = _reduction("absmax")
reduce_bitand = _reduction("bitand")
reduce_bitor = _reduction("bitor")
reduce_bitxor = _reduction("bitxor")
cumsum = _prefix("sum")
cummax = _prefix("max")
