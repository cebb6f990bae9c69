"""Scalar expressions on edge values, each with the values that `ops.compute` gives it."""

import itertools
import random
from dataclasses import dataclass

import numpy as np

from tilebridge.core.ir import Buffer, Expr, Let, Op, Space, Store, Var, apply, bitcast, cast, const, select
from tilebridge.core.ir.dtypes import DTYPES, boolean, float32, float64, int64, unsigned
from tilebridge.core.ir.ops import PREDICATES, compute, convert

EDGES = 32
POINTS = EDGES * EDGES
INTEGERS = [dtype for dtype in DTYPES.values() if dtype.is_integer]

ANY_DTYPE = [Op.MIN, Op.MAX, Op.LT, Op.LE, Op.EQ, Op.NE]
ARITHMETIC = [Op.ADD, Op.SUB, Op.MUL, Op.NEG, Op.ABS]
DIVISIONS = [Op.FLOORDIV, Op.FLOORMOD, Op.TRUNCDIV, Op.TRUNCMOD]
LOGIC = [Op.AND, Op.OR, Op.XOR, Op.NOT]
BITS = [Op.SHL, Op.SHR, Op.POPCOUNT, Op.CLZ]
EXACT = [Op.DIV, Op.SQRT, Op.FLOOR, Op.CEIL, Op.TRUNC, Op.ROUND, Op.COPYSIGN, Op.ISNAN, Op.ISINF]
_LISTED = {*ANY_DTYPE, *ARITHMETIC, *DIVISIONS, *LOGIC, *BITS, *EXACT, Op.SELECT, Op.CAST, Op.BITCAST}
APPROXIMATE = [op for op in Op if op not in _LISTED]
BINARY = {*ANY_DTYPE, *DIVISIONS, Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.AND, Op.OR, Op.XOR, Op.SHL, Op.SHR}
BINARY |= {Op.ATAN2, Op.POW, Op.COPYSIGN}


def edges(dtype):
    if dtype is boolean:
        return np.arange(EDGES) % 3 == 0
    if dtype.is_integer:
        low, high = dtype.limits
        values = [low, low + 1, high, high - 1, high // 2 + 1, 0, 1, -1, 2, -2, 3, -3, 7, -7, 8, 15, 16, 31, 32, 33, 63]
        values += [
            64,
            100,
            -512,
            2049,
            65520,
            2**24 + 1,
            2**31,
            -(2**31) - 1,
            2**32,
            2**40 + 2**16 + 1,
            0x0123456789ABCD,
        ]
        return np.array([dtype.wrap(value) for value in values], dtype.numpy)
    values = [
        0.0,
        -0.0,
        1.0,
        -1.0,
        0.5,
        -1.5,
        2.5,
        3.0,
        -7.0,
        0.1,
        1 + 2**-8,
        1 + 2**-11 + 2**-40,
        127.5,
        -129.0,
        256.0,
    ]
    values += [
        464.0,
        61440.0,
        65520.0,
        2.0**31,
        -(2.0**31),
        2.0**32,
        2.0**63,
        -(2.0**70),
        3.4e38,
        2.0**-10,
        3 * 2.0**-17,
    ]
    values += [2.0**-25, 3 * 2.0**-25, 1e-40, np.inf, -np.inf, np.nan]
    with np.errstate(all="ignore"):
        return np.array(values).astype(dtype.numpy)


@dataclass
class Value:
    """An expression, what it should give at each point, and the points at which that is specified."""

    expr: Expr
    expected: np.ndarray
    specified: np.ndarray
    approximate: bool = False

    @property
    def dtype(self):
        return self.expr.dtype


def applied(op, *args, dtype=None):
    source = args[-1].dtype
    result = dtype or (boolean if op in PREDICATES else source)
    operands = [arg.expr for arg in args]
    if op in (Op.CAST, Op.BITCAST):
        expr = (cast if op is Op.CAST else bitcast)(*operands, result)
    else:
        expr = select(*operands) if op is Op.SELECT else apply(op, *operands)
    specified = np.logical_and.reduce([arg.specified for arg in args])
    with np.errstate(all="ignore"):
        expected = compute(op, [arg.expected for arg in args], source, result)
        if op in DIVISIONS and source.is_integer:
            specified = specified & (args[1].expected != 0)
        if op is Op.COPYSIGN:
            specified = specified & ~np.isnan(args[1].expected)
    return Value(expr, expected, specified, op in APPROXIMATE)


def constant(number, dtype):
    expr = const(number, dtype)
    return Value(expr, np.full(POINTS, expr.value, dtype.numpy), np.ones(POINTS, bool))


class Sheet:
    """Many expressions as one kernel body, in which `point` picks the inputs."""

    def __init__(self, point):
        self.point = point
        self.arrays = {}
        self.values = []
        self._lets = []
        self._outputs = {}

    def input(self, array, dtype, low=None, high=None, divisor=1):
        buffer = Buffer.dense("input", dtype, Space.GLOBAL, (POINTS,))
        var = Var("x", dtype, low, high, divisor)
        self.arrays[buffer] = np.ascontiguousarray(array)
        self._lets.append(Let(var, buffer[self.point]))
        return Value(var, array, np.ones(POINTS, bool))

    def body(self):
        stores = []
        for dtype in dict.fromkeys(value.dtype for value in self.values):
            rows = [value for value in self.values if value.dtype is dtype]
            buffer = Buffer.dense("output", dtype, Space.GLOBAL, (len(rows) * POINTS,))
            self.arrays[buffer], self._outputs[buffer] = np.zeros(buffer.size, dtype.numpy), rows
            stores += [Store(buffer, (self.point + row * POINTS,), value.expr) for row, value in enumerate(rows)]
        return (*self._lets, *stores)

    def check(self):
        faults = []
        for buffer, rows in self._outputs.items():
            for value, actual in zip(rows, self.arrays[buffer].reshape(-1, POINTS), strict=True):
                wrong = np.flatnonzero(~_agrees(actual, value) & value.specified)
                if len(wrong):
                    at = wrong[0]
                    inputs = [self.arrays[let.value.buffer][at] for let in self._lets if let.var in value.expr.free]
                    faults.append(f"{value.expr} as {value.dtype} of {inputs}: {actual[at]}, not {value.expected[at]}")
        assert not faults, "\n".join(faults)


def _agrees(actual, value):
    expected, dtype = value.expected, value.dtype
    if not dtype.is_float:
        return actual == expected
    bits = unsigned(dtype.bits).numpy
    with np.errstate(all="ignore"):
        steps = np.maximum(actual.view(bits), expected.view(bits)) - np.minimum(actual.view(bits), expected.view(bits))
        allowed = (8 if dtype.bits >= 32 else 1) if value.approximate else 0
        return (steps <= allowed) | (np.isnan(actual) & np.isnan(expected))


def every_operation(point, dtype):
    """Each operation and conversion of one dtype, on every pair of edge values."""
    sheet, values = Sheet(point), edges(dtype)
    a, b = sheet.input(np.repeat(values, EDGES), dtype), sheet.input(np.tile(values, EDGES), dtype)
    ops = ANY_DTYPE + (LOGIC if dtype is boolean else ARITHMETIC + DIVISIONS)
    ops += EXACT + APPROXIMATE if dtype.is_float else LOGIC + BITS if dtype.is_integer else []
    for op in ops:
        sheet.values.append(applied(op, *((a, b, a) if op is Op.FMA else (a, b) if op in BINARY else (a,))))
    sheet.values.append(applied(Op.SELECT, applied(Op.LT, a, b), a, b))
    sheet.values += [applied(Op.CAST, a, dtype=other) for other in DTYPES.values()]
    same_size = [other for other in DTYPES.values() if other.bits == dtype.bits and other is not boolean]
    sheet.values += [applied(Op.BITCAST, a, dtype=other) for other in same_size]
    sheet.values += [constant(number.item(), dtype) for number in values]
    for op, number in itertools.product(
        [*DIVISIONS, Op.SHL, Op.SHR] if dtype.is_integer else [], (1, 4, 7, -1, -8, 64)
    ):
        sheet.values.append(applied(op, a, constant(number, dtype)))
    return sheet


def roundings(point, dtype):
    """A narrow float's patterns widened, the ties between them rounded, and small integers converted."""
    sheet, bits = Sheet(point), unsigned(dtype.bits).numpy
    ends = np.arange(-128, 128)
    patterns = np.concatenate([ends, ends + 0x400, ends + 0x7C00, np.arange(256) * 257]).astype(bits)
    sheet.values.append(applied(Op.CAST, sheet.input(patterns.view(dtype.numpy), dtype), dtype=float32))
    with np.errstate(all="ignore"):
        lower, upper = (convert(side.view(dtype.numpy), dtype, float64) for side in (patterns, patterns + bits.type(1)))
        ties = ((lower + upper) / 2).astype(np.float32)
        for near in (ties, np.nextafter(ties, np.float32(0)), np.nextafter(ties, 2 * ties)):
            sheet.values.append(applied(Op.CAST, sheet.input(near, float32), dtype=dtype))
    for low, high in ((0, 15), (-8, 7), (0, 2**23 - 1), (1 - 2**22, 2**22 - 1), (-(2**22) - 1, 2**23)):
        integers = sheet.input(np.linspace(low, high, POINTS).astype(np.int64), int64, low, high)
        sheet.values.append(applied(Op.CAST, integers, dtype=dtype))
    return sheet


def random_integers(point, seed, count=150):
    """Nested integer expressions over variables whose ranges end near the limits of 32 bits."""
    sheet, draw, generator = Sheet(point), random.Random(seed), np.random.default_rng(seed)
    limits = [0, 1, 5, 31, 63, 255, 2**16, 2**30, 2**31 - 1, 2**31, 2**32 - 1, 2**32, 2**40, 2**62]
    pool = []
    for _ in range(10):
        low, high = -draw.choice(limits) * (draw.random() < 0.4), draw.choice(limits[1:])
        inside = generator.integers(low, high, POINTS, endpoint=True)
        array = np.choose(generator.integers(0, 4, POINTS), [low, high, inside, np.clip(inside % 9 - 4, low, high)])
        pool.append(sheet.input(array, int64, low, high))
    ops = [*ANY_DTYPE, *ARITHMETIC, *ARITHMETIC, *DIVISIONS, *LOGIC, *BITS]
    for _ in range(count):
        op, dtype = draw.choice(ops), draw.choice([int64] * 12 + INTEGERS)
        a, b, c = (applied(Op.CAST, draw.choice(pool[: draw.choice((10, 30, None))]), dtype=dtype) for _ in range(3))
        if draw.random() < 0.4:
            b = constant(draw.choice([1, 2, 3, 8, 31, 48, -1, -4, 2**16, 2**31, 2**32]), dtype)
        value = applied(op, *((a, b) if op in BINARY else (a,)))
        value = applied(Op.SELECT, value, a, c) if value.dtype is boolean else value
        pool.append(value)
        sheet.values += [value, applied(Op.CAST, value, dtype=draw.choice(INTEGERS))]
    return sheet
