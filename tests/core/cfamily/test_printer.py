"""The printer's output, compiled for this machine and run."""

import operator
import random

import numpy as np
import pytest

from tests.core.cfamily import cases
from tests.core.cfamily.host import THREAD, needs_compiler, run, source, tensor
from tilebridge.core.ir import (
    ONE,
    ZERO,
    Break,
    Buffer,
    Continue,
    For,
    If,
    Let,
    Load,
    Move,
    Op,
    Print,
    Run,
    Space,
    Store,
    ThreadGroup,
    Var,
    While,
    cast,
    const,
    index,
    select,
)
from tilebridge.core.ir.dtypes import DTYPES, float16, float32, int32, int64, uint32
from tilebridge.core.ir.evaluate import evaluate

pytestmark = needs_compiler


@pytest.fixture(autouse=True)
def no_undefined_behaviour(capfd):
    yield
    assert "runtime error" not in capfd.readouterr().err


def run_sheet(folder, sheet):
    run(folder, sheet.body(), sheet.arrays, cases.POINTS)
    sheet.check()


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=str)
def test_every_operation_on_edge_values(tmp_path, dtype):
    run_sheet(tmp_path, cases.every_operation(THREAD, dtype))


@pytest.mark.parametrize("dtype", [dtype for dtype in DTYPES.values() if dtype.is_float and dtype.bits < 32], ids=str)
def test_narrow_floats_round_to_even(tmp_path, dtype):
    run_sheet(tmp_path, cases.roundings(THREAD, dtype))


@pytest.mark.parametrize("seed", range(8))
def test_narrowing_to_32_bits_changes_no_value(tmp_path, seed):
    run_sheet(tmp_path, cases.random_integers(THREAD, seed))


def test_a_guarded_load_stays_behind_its_guard(tmp_path):
    where, data, out = tensor("where", int64, 2), tensor("data", int64, 4), tensor("out", int64, 6)
    at = where[THREAD]
    inside, loaded = at < 4, data[at]
    square = loaded * loaded
    body = [
        Store(out, (THREAD,), select(inside, square + square * square, -1)),
        Store(out, (THREAD + 2,), cast(inside & (loaded > 0) & (square > loaded), int64)),
        Store(out, (THREAD + 4,), select(inside, square, 0) + select(at < 3, square * square, 1)),
    ]
    arrays = {where: np.array([2, 1 << 50]), data: np.array([0, 1, 3, 4]), out: np.zeros(6, np.int64)}
    run(tmp_path, body, arrays, threads=2)
    assert arrays[out].tolist() == [90, -1, 1, 0, 90, 1]


def test_no_load_escapes_from_random_guards(tmp_path):
    """Each load's index is wild wherever evaluating the expression lazily would not reach it."""
    draw, threads, sites, count = random.Random(0), 32, 4, 60
    data, out = tensor("data", int32, 7), tensor("out", int32, count * threads)
    where = tensor("where", int64, count * sites * threads)
    arrays = {
        data: np.arange(7, dtype=np.int32),
        where: np.full(where.size, 1 << 50),
        out: np.zeros(out.size, np.int32),
    }

    def lazily(node, thread):
        if isinstance(node, Load):
            cell = int(evaluate(node.args[0].args[0], {THREAD: thread}))
            arrays[where][cell] = cell * cell % 7
            return cell * cell % 7
        if not node.reads_memory:
            return evaluate(node, {THREAD: thread}).item()
        first, *rest = node.args
        if node.op is Op.SELECT:
            return lazily(rest[0] if lazily(first, thread) else rest[1], thread)
        if node.op in (Op.AND, Op.OR):
            return lazily(rest[0], thread) if lazily(first, thread) == (node.op is Op.AND) else node.op is Op.OR
        return {Op.ADD: operator.add, Op.LT: operator.lt}[node.op](lazily(first, thread), lazily(rest[0], thread))

    body, expected = [], []
    for case in range(count):
        values = [const(1, int32), *(data[where[(case * sites + site) * threads + THREAD]] for site in range(sites))]
        tests = [THREAD // (1 << bit) % 2 < 1 for bit in range(5)]
        for _ in range(8):
            a, b, c = draw.choices(values[-6:], k=3)
            p, q = draw.choices(tests, k=2)
            tests.append(draw.choice([a < 3, p & (a < b), (c < 2) | q, p & q]))
            values.append(draw.choice([select(p, a, b), select(p, a, 0) + select(q, a + c, 2)]))
        body.append(Store(out, (case * threads + THREAD,), values[-1]))
        expected += [lazily(values[-1], thread) for thread in range(threads)]
    run(tmp_path, body, arrays, threads)
    assert arrays[out].tolist() == expected


@pytest.mark.parametrize(
    "step",
    [
        lambda x, flag: x * x + x,
        lambda x, flag: select(flag, x + 1, x * 3),
        lambda x, flag: select(x < 5, x + 1, x ^ 9),
        lambda x, flag: select(flag, x + 1, 7) + select(THREAD < 1, x * 3, 2),
    ],
)
def test_source_grows_with_the_graph_and_not_with_its_tree(tmp_path, step):
    data = tensor("data", uint32, 4)

    def body(depth):
        value = data[THREAD]
        for _ in range(depth):
            value = step(value, THREAD % 2 < 1)
        return [Store(data, (THREAD,), value)]

    assert len(source(body(14), [data])) < 3 * len(source(body(7), [data]))
    nested, stepwise = np.arange(4, dtype=np.uint32), np.arange(4, dtype=np.uint32)
    run(tmp_path, body(40), {data: nested}, threads=4)
    run(tmp_path, body(1) * 40, {data: stepwise}, threads=4)
    assert nested.tolist() == stepwise.tolist()


def test_a_long_chain_needs_no_recursion(tmp_path):
    data = tensor("data", float32, 1)
    value = data[0]
    for _ in range(3000):
        value = value + 1.0
    array = np.ones(1, np.float32)
    run(tmp_path, [Store(data, (ZERO,), value)], {data: array})
    assert array[0] == 3001


def test_a_use_means_the_nearest_binding(tmp_path):
    out, x = tensor("out", int64, 4), Var("x")
    body = [
        Let(x, out[0] + 1),
        Let(x, x * 10),
        If(x > 0, (Let(x, x + 5), Store(out, (ONE,), x))),
        For(x, index(3), (Store(out, (index(2),), out[2] + x),)),
        Store(out, (index(3),), x),
    ]
    array = np.zeros(4, np.int64)
    run(tmp_path, body, {out: array})
    assert array.tolist() == [0, 15, 3, 10]


def test_an_extent_is_read_once_and_a_condition_each_time(tmp_path):
    out, i = tensor("out", int64, 3), Var("i", low=0, high=100)
    count = Store(out, (ONE,), out[1] + 1)
    body = [
        For(i, out[0], (Store(out, (ZERO,), out[0] + 1),)),
        While(out[1] * out[1] < 50, (count, If(out[1] % 2 < 1, (Continue(),)), Store(out, (index(2),), out[2] + 1))),
        For(i, index(1 << 40), (If(i >= 2, (Break(),)), count)),
    ]
    array = np.array([5, 0, 0])
    run(tmp_path, body, {out: array})
    assert array.tolist() == [10, 10, 4]


@pytest.mark.parametrize("groups", [[(0, 64), (64, 32)], [(64, 32), (0, 64)], [(3, 7), (32, 32)], [(0, 96), (90, 6)]])
def test_thread_groups(tmp_path, groups):
    out = tensor("out", int32, 96)
    array, expected = np.zeros(96, np.int32), np.zeros(96, np.int32)
    body = []
    for mark, (first, count) in enumerate(groups, 1):
        body.append(ThreadGroup(first, count, (Store(out, (THREAD,), out[THREAD] + mark),)))
        expected[first : first + count] += mark
    run(tmp_path, body, {out: array}, threads=96)
    assert array.tolist() == expected.tolist()


def test_a_masked_move_loads_zeros_and_stores_nothing(tmp_path):
    data, out = tensor("data", float16, 24), tensor("out", float16, 24)
    held = Buffer.dense("held", float16, Space.LOCAL, (8,))
    body = [
        Move(Run(held, ZERO, 8), Run(data, THREAD * 8, 8), THREAD < 1),
        Store(held, (ONE,), held[1] + const(0.5, float16)),
        Move(Run(out, THREAD * 8, 8), Run(held, ZERO, 8), THREAD < 2),
    ]
    arrays = {data: np.arange(24, dtype=np.float16), out: np.full(24, 9, np.float16)}
    run(tmp_path, body, arrays, threads=3)
    assert arrays[out].tolist() == [0, 1.5, 2, 3, 4, 5, 6, 7, 0, 0.5, *[0] * 6, *[9] * 8]


def test_any_name_and_any_text_is_safe(tmp_path, capfd):
    names = [
        "int",
        "half",
        "main",
        "größe",
        "",
        "t1",
        "x_",
        "x",
        "x2",
        "x",
        "__LINE__",
        "a b;*/",
        "NULL",
        "u32",
        "变量",
    ]
    arrays = {tensor(name, int32, 1): np.zeros(1, np.int32) for name in names}
    body = []
    for number, buffer in enumerate(arrays):
        var = Var(buffer.name, int32)
        body += [Let(var, buffer[0] + number), Store(buffer, (ZERO,), var)]
    text = '100%s "größe" {0} \\ ??/ */\n%n7'
    body.append(Print((text, var, " ", var > 3, " ", cast(var, float16) * 0.25, *[THREAD] * 40)))
    run(tmp_path, body, arrays, name="größe();")
    assert [array[0] for array in arrays.values()] == list(range(len(names)))
    assert capfd.readouterr() == (f"{text}14 True 3.5{'0' * 40}\n", "")


def test_an_element_with_a_long_index_is_still_addressed_in_place(tmp_path):
    data, out = (tensor(f"{name}_{'x' * 60}", int32, 8) for name in ("data", "out"))
    held, at = Buffer.dense("held", int32, Space.LOCAL, (1,)), Var.below("a" * 50, 8)
    body = [Let(at, THREAD % 8), Move(Run(held, ZERO), Run(data, at)), Move(Run(out, at), Run(held, ZERO))]
    arrays = {data: np.arange(8, dtype=np.int32), out: np.zeros(8, np.int32)}
    run(tmp_path, body, arrays, threads=8)
    assert arrays[out].tolist() == list(range(8))


def test_a_loop_that_surely_runs_counts_and_continues_like_any_other(tmp_path):
    out, step = tensor("out", int32, 4), Var.below("step", 4)
    count = Store(out, (THREAD,), out[THREAD] + cast(step + 1, int32))
    arrays = {out: np.zeros(4, np.int32)}
    run(tmp_path, [For(step, THREAD % 4 + 1, (If(step.equals(1), (Continue(),)), count))], arrays, threads=4)
    assert arrays[out].tolist() == [1, 1, 4, 8]
