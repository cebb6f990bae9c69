"""Runs the operations of a region through their handlers, and imports branches, loops and calls."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from tilebridge.core.errors import UnsupportedError
from tilebridge.core.ir import (
    FALSE,
    TRUE,
    ZERO,
    Apply,
    Break,
    Copy,
    Expr,
    For,
    If,
    Load,
    Op,
    Space,
    Stmt,
    Var,
    While,
    cast,
    ceildiv,
    is_op,
    maximum,
    select,
    walk,
)
from tilebridge.core.passes.streams import gathered
from tilebridge.frontends.triton.builder import HANDLERS, Builder, handles
from tilebridge.frontends.triton.carried import Carried, assign_all, cell, depends_on
from tilebridge.frontends.triton.dots import feeds_only_dots
from tilebridge.frontends.triton.integers import is_index
from tilebridge.frontends.triton.mlir import Block, Operation, Result
from tilebridge.frontends.triton.pointers import alike
from tilebridge.frontends.triton.values import Item, Value, Window, flattened, regrouped

_MOST_WORK = 2_000_000
"""Operations imported, counting each time that a loop's body or the code behind an early return is gone through."""
_CHEAP = 6
"""Integer operations on data that are sooner repeated than stored."""


def _is_rearranged(load: Load) -> bool:
    """Whether each use of it may have to fetch elements from other threads."""
    return load.buffer.space is Space.FRAGMENT and any(index.args for index in load.args)


def _settled(builder: Builder, result: Result, value: Value) -> Value:
    """Computes a tensor now if leaving it as an expression would repeat work."""
    expr = value.expr
    if result.name and expr.args and not value.pointee:
        builder.names.setdefault(builder.integers.lifted(expr) if is_index(expr) else expr, result.name)
    if value.pointee or value.is_uniform:
        return value
    if len(result.users) > 1 and any(map(_is_rearranged, walk.loads([expr]))):
        return builder.computed(value, result.name)
    if isinstance(expr, Load):
        return value
    in_loop = any(user.depth > result.depth for user in result.users)
    if in_loop and feeds_only_dots(result):
        return value.holding(builder.whole(value, result.name, Space.SHARED))
    if not (in_loop or len(result.users) > 1 or any(user.name == "tt.expand_dims" for user in result.users)):
        return value
    is_float = expr.dtype.is_float
    nodes = walk.nodes([expr], lambda node: node.reads_memory or (is_float and not node.free.isdisjoint(value.axes)))
    work = sum(isinstance(node, Apply) and not is_op(node, Op.CAST) for node in nodes)
    return builder.computed(value, result.name) if work > (0 if is_float else _CHEAP) else value


def _run(builder: Builder, op: Operation) -> None:
    builder.op, builder.span = op, op.span or builder.span
    builder.assumptions.asserts_overflow = op in builder.makers_of_data
    builder.work += 1
    if builder.work > _MOST_WORK:
        raise UnsupportedError("the kernel is too long, or nests too many loops or early returns", builder.span)
    if op.name not in HANDLERS:
        raise builder.refuse()
    made = HANDLERS[op.name](builder, op, *(builder.items[operand] for operand in op.operands))
    for result, item in zip(op.results, made if isinstance(made, list) else [made], strict=False):
        builder.items[result] = _settled(builder, result, item) if isinstance(item, Value) else item


def _reachable(block: Block, avoiding: Block | None = None) -> list[Block]:
    found = [] if block is avoiding else [block]
    for each in found:
        found += [later for later in each.operations[-1].successors if later not in found and later is not avoiding]
    return found


def _meeting(block: Block) -> Block | None:
    """The first block that every path from this one goes through."""
    later = _reachable(block)[1:]
    meetings = [each for each in later if all(b.operations[-1].successors for b in _reachable(block, each))]
    return max(meetings, key=lambda each: len(_reachable(each)), default=None)


def run_block(builder: Builder, block: Block, arguments: Sequence[Item], until: Block | None = None) -> list[Item]:
    """Imports from a block on. Gives what is yielded or returned in the end, or else passed to `until`."""
    while block is not until:
        builder.items.update(zip(block.arguments, arguments, strict=True))
        *operations, last = block.operations
        for op in operations:
            _run(builder, op)
        arguments = [builder.items[operand] for operand in last.operands]
        if not last.successors:
            break
        builder.op, builder.span = last, last.span or builder.span
        if last.name not in ("cf.br", "cf.cond_br"):
            raise builder.refuse()
        following = last.successors[0] if last.name == "cf.br" else _meeting(block)
        if last.name == "cf.cond_br":
            arguments = _jump(builder, last, arguments, following)
        if following is None:
            break
        block = following
    return list(arguments)


def _jump(builder: Builder, op: Operation, operands: Sequence[Item], until: Block | None) -> list[Item]:
    condition, count = flattened(operands)[0].expr, op.numbers("operandSegmentSizes")[1]
    passed = operands[1 : count + 1], operands[count + 1 :]
    return _branch(builder, condition, lambda arm: run_block(builder, op.successors[arm], passed[arm], until), "")


def _pure_region(builder: Builder, op: Operation, arguments: Sequence[Item]) -> list[Value]:
    with builder.nested() as body:
        results = flattened(run_block(builder, op.regions[0][0], arguments))
    if body:
        raise builder.refuse("with a function that loops or touches memory")
    return results


def _either(builder: Builder, condition: Expr, a: Value, b: Value) -> Value:
    """Where two tiles of indices differ by a scalar, only that is chosen, so that their structure survives."""
    if a.axes and condition.free.isdisjoint(a.axes) and is_index(a.expr, b.expr):
        first, second = builder.integers.lifted(a.expr), builder.integers.lifted(b.expr)
        if (first - second).free.isdisjoint(a.axes):
            return a.holding(cast(second + select(condition, first - second, 0), a.dtype))
    return a.holding(select(condition, a.expr, b.expr))


def _pairs(builder: Builder, first: Sequence[Item], second: Sequence[Item]) -> list[list[Value]]:
    windows = [(a, b) for a, b in zip(first, second, strict=True) if isinstance(a, Window) and isinstance(b, Window)]
    if any(a.pads_with_nan != b.pads_with_nan for a, b in windows):
        raise builder.refuse("between descriptors that pad differently")
    return [alike(builder, pair) for pair in zip(flattened(first), flattened(second), strict=True)]


@handles("arith.select")
def _select(builder: Builder, op: Operation, condition: Value, a: Item, b: Item) -> list[Item]:
    test = condition.expr
    # Kernels clamp the rows of a ragged tile this way. With whole tiles the clamp would only hide a box.
    is_clamp = builder.has_dots and condition.axes and isinstance(a, Value) and is_index(a.expr)
    if is_clamp and builder.assumptions.within(test, 1, 1):
        return [a]
    return regrouped([_either(builder, test, *pair) for pair in _pairs(builder, [a], [b])], [a])


def _branch(builder: Builder, condition: Expr, run_arm: Callable[[int], list[Item]], name: str) -> list[Item]:
    if condition is TRUE or condition is FALSE:
        return run_arm(int(condition is FALSE))
    bodies: list[list[Stmt]] = []
    yields = []
    for arm in (0, 1):
        with builder.nested() as body:
            yields.append(run_arm(arm))
        bodies.append(body)
    merged, stored = [], {}
    for place, pair in enumerate(_pairs(builder, *yields)):
        if any(depends_on(value.expr, body) for value, body in zip(pair, bodies, strict=True)):
            stored[place] = cell(builder, name, pair[0]), pair
        merged.append(pair[0] if place in stored else _either(builder, condition, *pair))
    for arm, body in enumerate(bodies):
        with builder.nested() as ending:
            assign_all(builder, [(element, pair[arm].expr) for element, pair in stored.values()])
        body += ending
    if any(bodies):
        then, otherwise = map(tuple, bodies)
        builder.emit(If(condition, then, otherwise) if then else If(~condition, otherwise))
    for place, (element, (a, b)) in stored.items():
        merged[place] = a.holding(element)
        if element.buffer.space is Space.LOCAL:
            x, y = a.expr, b.expr
            var = Var(element.buffer.name, a.dtype, min(x.low, y.low), max(x.high, y.high))
            var.divisor = math.gcd(x.divisor, y.divisor) or 1
            merged[place] = a.holding(builder.let(var, element))
    return regrouped(merged, yields[0])


@handles("scf.if")
def _if(builder: Builder, op: Operation, condition: Value) -> list[Item]:
    def run_arm(arm: int) -> list[Item]:
        return run_block(builder, op.regions[arm][0], ()) if op.regions[arm] else []

    return _branch(builder, condition.expr, run_arm, op.results[0].name if op.results else "")


@handles("tt.call")
def _call(builder: Builder, op: Operation, *arguments: Item) -> list[Item]:
    return run_block(builder, builder.functions[op.text("callee")].regions[0][0], arguments)


@handles("tt.map_elementwise")
def _map(builder: Builder, op: Operation, *values: Value) -> list[Value]:
    """The function takes `pack` neighbours of each operand, and gives as many of each result."""
    pack, (*leading, last) = op.number("pack", 1), values[0].axes
    if (last.high + 1) % pack:
        raise builder.refuse("with packs that span rows")
    arguments = [Value(value.at([*leading, last // pack * pack + lane])) for value in values for lane in range(pack)]
    results = [value.expr for value in _pure_region(builder, op, arguments)]
    merged = results[::pack]
    for lane in range(1, pack):
        merged = [select((last % pack).equals(lane), *pair) for pair in zip(results[lane::pack], merged, strict=True)]
    return [Value(expr, values[0].axes) for expr in merged]


def _varies(counter: Var | None, body: Sequence[Stmt], guesses: Sequence[Carried], value: Expr) -> bool:
    """Whether it may differ between rounds. The body does not yet write the carried tiles."""
    carried = {guess.storage.buffer for guess in guesses}
    is_carried = any(load.buffer in carried for load in walk.loads([value]))
    return counter in value.free or is_carried or depends_on(value, body)


def _iterate(
    builder: Builder,
    names: Sequence[Result],
    starts: Sequence[Item],
    counter: Var | None,
    run_round: Callable[[list[Item]], list[Item]],
) -> tuple[list[Carried], list[Stmt]]:
    """Emits what must precede a loop, and gives its carried values and its body."""
    labelled = [(result.name, value) for result, item in zip(names, starts, strict=True) for value in flattened([item])]
    guesses = [Carried.hopeful(builder, name, value, counter is not None) for name, value in labelled]
    while True:
        with builder.nested() as body:
            old = [guess.read(builder, ZERO if counter is None else counter) for guess in guesses]
            yielded = run_round(regrouped(old, starts))
        _pairs(
            builder,
            [item for item in starts if isinstance(item, Window)],
            [y for y in yielded if isinstance(y, Window)],
        )
        rounds = list(zip(guesses, old, flattened(yielded), strict=True))
        varies = functools.partial(_varies, counter, body, guesses)
        revised = [guess.revised(builder, before, after, varies, counter) for guess, before, after in rounds]
        if all(new is guess for new, guess in zip(revised, guesses, strict=True)):
            break
        guesses = revised
    with builder.nested() as ending:
        ends = [guess.stored(builder, alike(builder, [before, after])[1]) for guess, before, after in rounds]
        assign_all(builder, [pair for end in ends for pair in end])
    assign_all(builder, [pair for guess in guesses for pair in guess.stored(builder, guess.start)])
    return guesses, body + ending


def _loads_tiles(body: Sequence[Stmt]) -> bool:
    return any(
        (isinstance(stmt, Copy) and stmt.dest.buffer.space is Space.SHARED)
        or gathered(stmt) is not None
        or (isinstance(stmt, If) and _loads_tiles(stmt.then + stmt.otherwise))
        for stmt in body
    )


@handles("scf.for")
def _for(builder: Builder, op: Operation, low: Value, high: Value, stride: Value, *starts: Item) -> list[Item]:
    block, exact = op.regions[0][0], builder.integers.exact
    first, end, step = exact(low.expr), exact(high.expr), maximum(exact(stride.expr), 1)
    trips = ceildiv(end - first, step)
    if trips.reads_memory:
        trips = builder.let("trips", trips)
    counter = Var.below(
        f"{block.arguments[0].name or 'loop'}{'' if first is ZERO and step.high == 1 else '_step'}", trips
    )
    builder.assumptions.extents[counter] = trips
    index = Value(cast(first + counter * step, low.dtype))
    carried, body = _iterate(
        builder, block.arguments[1:], starts, counter, lambda items: run_block(builder, block, [index, *items])
    )
    stages = op.number("tt.num_stages", builder.stages) if _loads_tiles(body) else None
    if stages == 2 and any(map(gathered, body)):
        stages = 3  # Threads that load for themselves start only once their product is issued, and so need a slot more.
    builder.emit(For(counter, trips, tuple(body), stages=stages))
    return regrouped([each.read(builder, maximum(trips, 0)) for each in carried], starts)


@handles("scf.while")
def _while(builder: Builder, op: Operation, *starts: Item) -> list[Item]:
    before, after = op.regions[0][0], op.regions[1][0]
    results: list[Item] = []

    def run_round(items: list[Item]) -> list[Item]:
        condition, *passed = run_block(builder, before, items)
        values = flattened(passed)
        cells = [cell(builder, op.results[0].name, value) for value in values]
        with builder.nested() as leaving:
            assign_all(builder, [(element, value.expr) for element, value in zip(cells, values, strict=True)])
        builder.emit(If(~flattened([condition])[0].expr, (*leaving, Break(span=builder.span))))
        results[:] = regrouped([value.holding(element) for element, value in zip(cells, values, strict=True)], passed)
        return run_block(builder, after, passed)

    builder.emit(While(TRUE, tuple(_iterate(builder, before.arguments, starts, None, run_round)[1])))
    return regrouped([builder.computed(value, op.results[0].name) for value in flattened(results)], results)
