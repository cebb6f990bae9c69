"""Printed IR traces to the same IR. The other tests here also run their printed source, through `launch`."""

import math
import random
import struct

import numpy as np
import pytest

from tilebridge.core import ir
from tilebridge.core.ir import INDEX, Op, Space, Var, dtypes, walk
from tilebridge.core.ir.evaluate import evaluate
from tilebridge.core.printer import print_program

COMMON = "ADD SUB MUL MIN MAX NEG ABS TRUNCMOD LT LE EQ NE"
OPS = {
    "int": f"{COMMON} FLOORDIV FLOORMOD TRUNCDIV AND OR XOR NOT SHL SHR POPCOUNT CLZ",
    "float": f"{COMMON} DIV FMA EXP2 LOG RSQRT POW ATAN2 COPYSIGN FLOOR ROUND ISNAN ISINF",
    "bool": "AND OR XOR NOT EQ NE MAX LT",
}
UNARY = {"NEG", "ABS", "NOT", "POPCOUNT", "CLZ", "EXP2", "LOG", "RSQRT", "FLOOR", "ROUND", "ISNAN", "ISINF"}
TYPES = list(dtypes.DTYPES.values())
ODD_NAN = struct.unpack("d", struct.pack("Q", 0xFFFC << 48))[0]
FLOATS = [0.0, -0.0, 1.0, -1.5, 0.1, 1e-40, 3e38, math.inf, -math.inf, math.nan, ODD_NAN]
INTEGERS = [0, 1, -1, 3, 8, -128, 255, (1 << 31) - 1, -(1 << 31), 1 << 40, -(1 << 63), (1 << 64) - 1]


def program_of(params, *body):
    kernel = ir.Kernel("k", (ir.ONE,), (Var.below("b", 1),), 32, Var.below("t", 32), body)
    return ir.Program("k", tuple(params), (kernel,))


def random_expressions(seed, variables):
    rng, pool = random.Random(seed), {var.dtype: [var] for var in variables}

    def operand(dtype):
        if rng.random() < 0.3:
            return ir.const(rng.choice(FLOATS if dtype.is_float else INTEGERS), dtype)
        return rng.choice(pool[dtype][-3:])

    for _ in range(250):
        dtype, other, draw = rng.choice([*TYPES, INDEX, dtypes.int32]), rng.choice(TYPES), rng.random()
        name = rng.choice(OPS[dtype.kind.value.removeprefix("u")].split())
        if draw < 0.1:
            made = ir.select(operand(dtypes.boolean), operand(dtype), operand(dtype))
        elif draw < 0.3:
            is_bitcast = other.bits == dtype.bits and dtypes.boolean not in (dtype, other)
            made = (ir.bitcast if is_bitcast else ir.cast)(operand(dtype), other)
        else:
            made = ir.apply(Op[name], *(operand(dtype) for _ in range(1 if name in UNARY else 2 + (name == "FMA"))))
        pool[made.dtype] += [made] if made.free else []
        yield made


@pytest.mark.parametrize("seed", range(12))
def test_random_expressions_keep_their_dtypes_and_bits(reprint, seed):
    variables = [Var(f"x_{dtype}", dtype) for dtype in TYPES]
    parts = tuple(random_expressions(seed, variables))
    traced = reprint(program_of(variables, ir.Print(parts)))
    rng = np.random.default_rng(seed)
    inputs = [np.concatenate([rng.integers(-9, 9, 8), rng.integers(-(2**62), 2**62, 8)]) for _ in TYPES]
    with np.errstate(all="ignore"):
        inputs = [values.astype(dtype.numpy) for values, dtype in zip(inputs, TYPES, strict=True)]
    before, after = dict(zip(variables, inputs, strict=True)), dict(zip(traced.params, inputs, strict=True))
    for original, again in zip(parts, traced.kernels[0].body[0].parts, strict=True):
        assert again.dtype is original.dtype
        actual, expected = np.broadcast_arrays(evaluate(again, after), evaluate(original, before))
        assert actual.tobytes() == expected.tobytes(), (original, again)


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_stored_constants_are_the_same_nodes(reprint, dtype):
    out = ir.Buffer.dense("Out", dtype, Space.GLOBAL, (1,))
    constants = [ir.const(value, dtype) for value in (FLOATS if dtype.is_float else INTEGERS)]
    traced = reprint(program_of([out], *(ir.Store(out, (ir.ZERO,), constant) for constant in constants)))
    assert [store.value for store in traced.kernels[0].body] == constants


def test_shared_expressions_print_once_and_keep_their_loads_guarded(reprint):
    cells, n = ir.Buffer.dense("cells", dtypes.int32, Space.SHARED, (8,)), Var("n")
    value = cells[n]
    for _ in range(1200):
        value = value * value ^ value
    program = program_of([n], ir.While(ir.select(n < 8, value, 0) > 5, (ir.Store(cells, (n,), value),)))
    assert len(print_program(program)) < 1200 * 400
    statements = list(walk.statements(reprint(program).kernels[0].body))
    assert [type(stmt) for stmt in statements] == [ir.While, ir.If, ir.Break, ir.Store]
    assert len(list(walk.nodes([statements[-1].value]))) == len(list(walk.nodes([value])))


def test_awkward_names_and_texts_survive(reprint):
    names = ["T", "lambda", "a b", "a_b", "a_b", "1st", "", "_tile_frame", "k", "ﬁ", "fi"]
    params, text = [Var(name, dtypes.int32) for name in names], "\"'\n\\ # größe"
    traced = reprint(program_of(params, ir.Print((text, *params)), ir.Assert(params[0] > 0, text)))
    printed, assertion = traced.kernels[0].body
    assert printed.parts == (text, *traced.params)
    assert (len(set(traced.params)), assertion.message, traced.name) == (len(names), text, "k")


def test_a_scalar_parameter_may_be_a_size(reprint):
    n = Var("n", dtypes.int32)
    tensor = ir.Buffer.dense("A", dtypes.float32, Space.GLOBAL, (ir.index(n) * 2,))
    traced = reprint(program_of([tensor, n], ir.Print((tensor[n],))))
    assert traced.sizes == (traced.params[1],)
