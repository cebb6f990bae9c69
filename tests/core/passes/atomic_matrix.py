"""One kernel for each dtype, which runs every operation, width and space under contention, with and without results.

Orders and scopes take turns, starting at another place for each dtype. Six shifts give every case every order.
"""

import functools
import itertools
from dataclasses import dataclass

import numpy as np

from tilebridge.core import loops
from tilebridge.core.ir import (
    Atomic,
    AtomicOp,
    Buffer,
    Kernel,
    Order,
    Program,
    Scope,
    Space,
    Store,
    Var,
    const,
)
from tilebridge.core.ir.dtypes import DTYPES, unsigned
from tilebridge.core.ir.ops import compute
from tilebridge.core.passes.atomics import COMBINERS

DTYPES_WITH_ATOMICS = [dtype for dtype in DTYPES.values() if dtype.is_integer or dtype.bits >= 16]
BLOCKS, THREADS, GROUPS, WIDEST = 2, 32, 8, 8
CELLS = GROUPS * WIDEST
ORDERS = {
    AtomicOp.LOAD: [Order.RELAXED, Order.CONSUME, Order.ACQUIRE, Order.SEQ_CST],
    AtomicOp.STORE: [Order.RELAXED, Order.RELEASE, Order.SEQ_CST],
}


@dataclass(frozen=True)
class Case:
    op: AtomicOp
    width: int
    space: Space
    returns: bool
    order: Order
    scope: Scope


def cases(dtype, shift=0):
    widths = [width for width in (1, 2, 4, 8) if width * dtype.bytes <= 16]
    found, turn = [], DTYPES_WITH_ATOMICS.index(dtype)
    for op, width, space, returns in itertools.product(AtomicOp, widths, (Space.GLOBAL, Space.SHARED), (False, True)):
        meaningless = dtype.is_float and op in (AtomicOp.AND, AtomicOp.OR, AtomicOp.XOR)
        if meaningless or (op, returns) in ((AtomicOp.LOAD, False), (AtomicOp.STORE, True)):
            continue
        if width == 1 or op in (AtomicOp.ADD, AtomicOp.LOAD) or (op is AtomicOp.MAX and dtype.is_float):
            orders = ORDERS.get(op, list(Order))
            scopes = list(Scope)[space is Space.GLOBAL :]
            turn += 1
            order = orders[(turn + turn // len(orders) + shift) % len(orders)]
            found.append(Case(op, width, space, returns, order, scopes[turn % len(scopes)]))
    return found


def program(dtype, chosen):
    block, thread = Var.below("block", BLOCKS), Var.below("thread", THREADS)
    cells = Buffer.dense("Cells", dtype, Space.GLOBAL, (len(chosen), BLOCKS, CELLS))
    values, olds = (
        Buffer.dense(name, dtype, Space.GLOBAL, (len(chosen), BLOCKS, THREADS, WIDEST)) for name in ("Values", "Olds")
    )
    table = Buffer.dense("table", dtype, Space.SHARED, (len(chosen), CELLS))
    shared = [const(row) for row, case in enumerate(chosen) if case.space is Space.SHARED]

    def fetch(position):
        return [Store(table, (row, *position), cells[row, block, *position]) for row in shared]

    def deliver(position):
        return [Store(cells, (row, block, *position), table[row, *position]) for row in shared]

    body = [loops.parallel((CELLS,), fetch, None)]
    for row, case in zip(map(const, itertools.count()), chosen, strict=False):
        column, lanes = thread % GROUPS * case.width, range(case.width)
        buffer, at = (table, (row, column)) if case.space is Space.SHARED else (cells, (row, const(0), column))
        operands = tuple(values[row, block, thread, lane] for lane in lanes if case.op is not AtomicOp.LOAD)
        results = tuple(Var("old", dtype) for _ in lanes if case.returns)
        expected = values[row, block, thread, 1] if case.op is AtomicOp.CAS else None
        body.append(Atomic(case.op, buffer, at, operands, results, case.order, case.scope, expected))
        body += [Store(olds, (row, block, thread, const(lane)), old) for lane, old in enumerate(results)]
    body.append(loops.parallel((CELLS,), deliver, None))
    kernel = Kernel("matrix", (const(BLOCKS),), (block,), THREADS, thread, tuple(body))
    return Program("matrix", (cells, values, olds), (kernel,))


def arguments(dtype, chosen):
    """Floats are small whole numbers, so that their sums are exact in any order."""
    generator = np.random.default_rng(0)

    def draw(*shape):
        small = generator.integers(-4, 5, (len(chosen), BLOCKS, *shape))
        wide = small if dtype.is_float else generator.integers(-(2**63), 2**63, small.shape)
        swaps = np.array([case.op is AtomicOp.CAS for case in chosen]).reshape(-1, 1, *(1 for _ in shape))
        return np.where(swaps, small % 3 - 1, wide).astype(dtype.numpy)

    values = draw(THREADS, WIDEST)
    return draw(CELLS), values, np.zeros_like(values)


def check(dtype, chosen, initial, final, values, olds):
    for row, case in enumerate(chosen):
        used = GROUPS * case.width
        assert (final[row, :, used:] == initial[row, :, used:]).all(), case
        teams = [[block] for block in range(BLOCKS)] if case.space is Space.SHARED else [list(range(BLOCKS))]
        for team, column in itertools.product(teams, range(used)):
            group, lane = divmod(column, case.width)
            mine, old = (array[row, team, group::GROUPS].reshape(-1, WIDEST) for array in (values, olds))
            ends = initial[row, team[0], column : column + 1], final[row, team[0], column : column + 1]
            assert _is_serial(dtype, case, *ends, mine[:, lane], mine[:, 1], old[:, lane]), (case, column)


def _is_serial(dtype, case, first, last, values, expected, olds):
    def combined(a, b):
        with np.errstate(all="ignore"):
            return compute(COMBINERS[case.op], [a, b], dtype, dtype)

    if case.op is AtomicOp.LOAD:
        return (olds == first).all() and last == first
    if not case.returns and case.op in COMBINERS:
        return last == functools.reduce(combined, values.reshape(-1, 1), first)
    if not case.returns and case.op is AtomicOp.CAS:
        return last[0] in values if first[0] in expected else last == first
    if not case.returns:
        return last[0] in values
    # In a serial order, each value that the cell takes is the one that the next operation, or the end, finds.
    news = combined(olds, values) if case.op in COMBINERS else values
    news = np.where(olds == expected, values, olds) if case.op is AtomicOp.CAS else news
    taken, found = (np.concatenate(parts).view(unsigned(dtype.bits).numpy) for parts in ((first, news), (olds, last)))
    return sorted(taken) == sorted(found)
