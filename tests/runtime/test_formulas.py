import operator

from hypothesis import given, settings
from hypothesis import strategies as st

from tilebridge.core import ir
from tilebridge.core.ir.dtypes import float32, int8, int32
from tilebridge.core.ir.evaluate import evaluate
from tilebridge.runtime.formulas import Formulas

A, B = ir.Var("a", int32), ir.Var("b", int32)
RULES = [
    *(operator.add, operator.sub, operator.mul, operator.xor, ir.minimum, ir.maximum),
    lambda a, b: a // (b | 1),
    lambda a, b: a % (b | 1),
    lambda a, b: ir.select(a < b, a, b * 3),
    lambda a, b: ir.cast(ir.cast(a, int8), int32) + b,
    lambda a, b: ir.cast(ir.cast(a, float32) * 0.3, int32) - b,
    lambda a, b: ir.cast(ir.cast(a, ir.INDEX) * 5 + ir.cast(b, ir.INDEX) - 7, int32),
]
expressions = st.recursive(
    st.sampled_from([A, B, ir.const(7, int32)]),
    lambda inner: st.builds(lambda rule, a, b: rule(a, b), st.sampled_from(RULES), inner, inner),
    max_leaves=6,
)
values = st.integers(*int32.limits)


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.builds(lambda value: [value], expressions), values, values)
def test_formulas_agree_with_the_meaning_of_each_op(roots, a, b):
    assert Formulas.of(roots, {A: 0, B: 1}).function([a, b]) == (evaluate(roots[0], {A: a, B: b}).item(),)
