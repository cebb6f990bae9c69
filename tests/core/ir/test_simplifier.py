"""Seeded properties of the expression constructors, against Python's own integers and ml_dtypes."""

import math
import operator
import random
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

from tilebridge.core.ir import INDEX, Op, Var, apply, cast, const, select, walk
from tilebridge.core.ir.dtypes import DTYPES
from tilebridge.core.ir.evaluate import evaluate
from tilebridge.core.ir.ops import convert

SAMPLES = 24
INTEGERS = [DTYPES[name] for name in ("int8", "uint8", "int16", "int32", "uint32", "int64", "uint64")]
NARROW = [DTYPES[name] for name in ("float16", "bfloat16", "float8_e4m3fn", "float8_e5m2")]


def truncating(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


MEANINGS = {
    Op.ADD: operator.add,
    Op.SUB: operator.sub,
    Op.MUL: operator.mul,
    Op.MIN: min,
    Op.MAX: max,
    Op.AND: operator.and_,
    Op.OR: operator.or_,
    Op.XOR: operator.xor,
    Op.FLOORDIV: operator.floordiv,
    Op.FLOORMOD: operator.mod,
    Op.TRUNCDIV: truncating,
    Op.TRUNCMOD: lambda a, b: a - truncating(a, b) * b,
    Op.SHL: operator.lshift,
    Op.SHR: operator.rshift,
}
DIVISIONS = (Op.FLOORDIV, Op.FLOORMOD, Op.TRUNCDIV, Op.TRUNCMOD)
LIKE_LAYOUTS = (Op.ADD, Op.ADD, Op.MUL, Op.FLOORDIV, Op.FLOORMOD)
COMPARISONS = {Op.LT: operator.lt, Op.LE: operator.le, Op.EQ: operator.eq, Op.NE: operator.ne}


class Expressions:
    """Builds an expression and, beside it, its value at each sample."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.samples = {}
        self.made = [self.variable(INDEX) for _ in range(3)]

    def variable(self, dtype):
        pick, (least, greatest) = self.random.choice, dtype.limits
        divisor = pick((1, 1, 1, 2, 3, 16))
        low = max(pick((0, 0, 0, 1, -5, least)), -(-least // divisor))
        high = max(min(pick((1, 3, 7, 31, 127, 47, 1 << 31, greatest)), greatest // divisor), low + 1)
        var = Var(f"v{len(self.samples)}", dtype, low * divisor, high * divisor, divisor)
        self.samples[var] = [pick((low, high, self.random.randint(low, high))) * divisor for _ in range(SAMPLES)]
        return var, self.samples[var]

    def literal(self, dtype, choices):
        value = dtype.wrap(self.random.choice(choices))
        return const(value, dtype), [value] * SAMPLES

    def operand(self, dtype):
        value, samples = self.random.choice([*self.made, *self.made[-2:] * 3])
        return cast(value, dtype), [dtype.wrap(sample) for sample in samples]

    def step(self):
        pick = self.random.choice
        dtype = pick((INDEX,) * 20 + tuple(INTEGERS))
        op = pick(LIKE_LAYOUTS * 4 + tuple(MEANINGS) + tuple(COMPARISONS) * 2)
        (a, left), (b, right) = self.operand(dtype), self.operand(dtype)
        if op in (Op.SHL, Op.SHR):
            b, right = self.literal(dtype, range(dtype.bits))
        elif (op in DIVISIONS and not all(right)) or pick((True, op in DIVISIONS, op is Op.MUL, False)):
            b, right = self.literal(dtype, (2, 4, 8, 16, 32, 64, 3, 6, 12, 48, 7, 1, -1, -4, (1 << 62) + 1))
        if op in COMPARISONS:
            holds = [COMPARISONS[op](x, y) for x, y in zip(left, right, strict=True)]
            test = apply(op, a, b)
            test, holds = (~test, [not h for h in holds]) if pick((False, True)) else (test, holds)
            result = (
                select(test, a, b + 1),
                [x if h else dtype.wrap(y + 1) for h, x, y in zip(holds, left, right, strict=True)],
            )
        else:
            result = apply(op, a, b), [dtype.wrap(MEANINGS[op](x, y)) for x, y in zip(left, right, strict=True)]
        self.made.append(result)
        return result

    def values(self, value):
        arrays = {var: np.array(samples, var.dtype.numpy) for var, samples in self.samples.items()}
        return np.broadcast_to(evaluate(value, arrays), SAMPLES).tolist()


def check(seed):
    expressions = Expressions(seed)
    for _ in range(14):
        value, expected = expressions.step()
        assert expressions.values(value) == expected, f"seed {seed}: {value}"
        assert value.low <= min(expected) and max(expected) <= value.high, f"seed {seed}: the range of {value}"
        assert math.gcd(value.divisor, *expected) == value.divisor, f"seed {seed}: the divisor of {value}"
    at_one_sample = {var: const(samples[0], var.dtype) for var, samples in expressions.samples.items()}
    assert walk.substitute(value, at_one_sample) is const(expected[0], value.dtype), f"seed {seed}: {value}"


@pytest.mark.parametrize("batch", range(4))
def test_values_ranges_and_divisors_survive_simplification(batch):
    for seed in range(batch * 300, (batch + 1) * 300):
        check(seed)


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_narrow_literals_round_and_encode_as_arrays_do(dtype):
    patterns = np.arange(0, 1 << dtype.bits, 1 if dtype.bits == 8 else 97).astype(f"u{dtype.bytes}")
    with np.errstate(all="ignore"):
        exact = patterns.view(dtype.numpy).astype(np.float64)
        following = (patterns + 1).view(dtype.numpy).astype(np.float64)
        numbers = np.concatenate([exact, (exact + following) / 2, exact * 1.01, [1e39, -np.inf, 1e-60]])
        expected = convert(numbers, DTYPES["float64"], dtype).astype(np.float64)
    rounded = np.array([const(float(number), dtype).value for number in numbers])
    np.testing.assert_array_equal(rounded, expected)
    real = ~np.isnan(exact)
    assert [dtype.pattern(number) for number in exact[real]] == patterns[real].tolist()
    assert np.isnan(np.asarray(dtype.pattern(math.nan), patterns.dtype).view(dtype.numpy).astype(np.float32))
    assert dtype.largest == float(ml_dtypes.finfo(dtype.numpy).max)


def test_narrow_literals_need_no_ml_dtypes():
    script = """
import sys
from tilebridge.core.ir import cast, const, dtypes
assert cast(const(1.5, dtypes.bfloat16) * 3, dtypes.float8_e4m3fn).value == 4.5
assert "ml_dtypes" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
