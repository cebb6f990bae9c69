"""Other modules' kernels on AMD, in the simulator and through the harness. The architectures share the cases out.

`pytest --targets harness:hip:ARCH` runs every case on one.
"""

import itertools
import runpy

import numpy as np
import pytest

from tests import test_atomics_examples, test_examples
from tests.backends.cuda import test_emit as scalars
from tests.core.passes import atomic_matrix, test_atomics, test_shuffles, test_votes
from tests.fuzz import campaign
from tilebridge.backends.hip.targets import TARGETS
from tilebridge.core.ir.dtypes import DTYPES

KINDS = ["float8_e4m3fn", "float32", "float8_e5m2", "float16", "float64", "int8", "int64", "bfloat16"]


def shared_out(cases, label=str):
    pairs = zip(cases, itertools.cycle(TARGETS))
    return pytest.mark.parametrize(("case", "arch"), [pytest.param(c, a, id=f"{label(c)}-{a}") for c, a in pairs])


@shared_out(test_examples.CASES, lambda case: case[0])
def test_an_example(both_ways, case):
    for run in both_ways():
        test_examples.test_result_matches_numpy(run, *case)


def test_attention(both_ways):
    for run in both_ways():
        kernel, inputs, expected, tolerance = runpy.run_path(str(test_examples.EXAMPLES / "attention.py"))["case"](
            heads=1, queries=100, keys=200
        )
        np.testing.assert_allclose(run(kernel, *inputs).astype(np.float32), expected, rtol=tolerance, atol=tolerance)
        assert "q stays in registers" in kernel.explain() and "passes through" not in kernel.explain()


@shared_out(test_atomics_examples.EXAMPLES, lambda path: path.stem)
def test_blocks_that_cooperate(both_ways, case):
    for run in both_ways():
        test_atomics_examples.check(run, case)


@shared_out(atomic_matrix.DTYPES_WITH_ATOMICS)
def test_the_atomics_matrix(both_ways, case):
    for run in both_ways():
        test_atomics.test_the_matrix_under_contention(run, case, 0)


@shared_out([DTYPES[name] for name in KINDS])
def test_every_operation_on_edge_values(both_ways, case):
    *_, run = both_ways()
    scalars.test_every_operation_on_edge_values(run, case)
    if case in scalars.NARROW_FLOATS:
        scalars.test_narrow_floats_round_to_even(run, case)


@shared_out(
    [
        scalars.test_fast_math_is_close,
        test_shuffles.test_only_the_lanes_of_the_mask_take_part,
        test_votes.test_only_the_lanes_of_the_mask_vote,
        test_votes.test_lanes_match_by_all_their_bits,
        scalars.test_names_and_messages_stay_text,
        test_shuffles.test_a_wave_reduces_through_shared_memory_with_its_own_barrier,
    ],
    lambda test: test.__name__,
)
def test_what_threads_do(both_ways, case):
    for run in both_ways():
        case(run)


def test_random_programs(arch):
    first = 7000 + 100 * list(TARGETS).index(arch)
    for number in range(first, first + 3):
        for way in ("sim", "harness"):
            outcome, source = campaign.attempt(number, [f"{way}:hip:{arch}"])
            assert not outcome.fault, f"program {number}: {outcome.details}\n{source}"
