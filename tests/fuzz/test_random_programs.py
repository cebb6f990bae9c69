"""A quick batch of random programs on every target. `python -m tests.fuzz` runs long ones."""

import collections
import math
import multiprocessing
import random
import types

import hypothesis
import pytest

from tests.fuzz import campaign, harness, programs, reference
from tests.fuzz.arrays import Undefined
from tilebridge.core.lowering import lower
from tilebridge.core.options import Options
from tilebridge.core.verifier import verify
from tilebridge.plugins import registry
from tilebridge.runtime import destinations
from tilebridge.runtime.compiler import to_program

SIMULATED = ["sim:cuda:sm_90a", "sim:cuda:sm_80", "sim:hip:gfx942"]
TARGETS = [*SIMULATED, "cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
KINDS = {
    *("awkward extents", "mixed dtypes", "dynamic sizes", "slice", "broadcast", "gather", "view", "copy"),
    *("elementwise", "reduction", "scan", "gemm", "atomic", "pipeline", "branch", "loop", "per-thread code"),
    *("several stores", "roles"),
}


@pytest.mark.parametrize("name", TARGETS)
def test_programs_that_hypothesis_draws(name):
    @hypothesis.seed(name)
    @hypothesis.settings(max_examples=20, deadline=None, database=None, suppress_health_check=hypothesis.HealthCheck)
    @hypothesis.given(programs.programs(harness.shared_bytes(name)))
    def check(program):
        try:
            campaign.check(program.source, 0, name)
        except Undefined:
            hypothesis.reject()

    check()


@pytest.mark.parametrize("name", TARGETS)
def test_numbered_programs(name):
    first = 1000 * TARGETS.index(name) if name in TARGETS else 0
    for number in range(first, first + 20):
        outcome, source = campaign.attempt(number, [name])
        assert not outcome.fault, f"program {number}: {outcome.details}\n{source}"


def test_every_kind_of_statement_is_common():
    mix = collections.Counter(kind for n in range(300) for kind in programs.generate(random.Random(n), 1 << 17).kinds)
    assert mix.keys() == KINDS
    assert min(mix.values()) >= 0.05 * 300


@pytest.mark.parametrize("name", SIMULATED)
def test_the_ir_is_valid_after_every_pass(name):
    target = destinations.resolve(name).target
    passes = [each for group in registry.hook.tilebridge_passes(target=target) for each in group]
    for number in range(5000, 5015):
        program = to_program(harness.traced(programs.generate(random.Random(number), target.shared_bytes).source))
        verify(lower(program, registry.machine(target), Options(), None, passes, lambda _, kernel, __: verify(kernel)))


DOUBLE = """
import tilebridge.language as T

@T.prim_func
def main(X: T.Tensor((64,), "int32"), Y: T.Tensor((64,), "int32"), Z: T.Tensor((64,), "int32")):
    with T.Kernel(1):
        F = T.alloc_fragment((64,), "int32")
        T.copy(X, F)
        T.copy(X, Z)
        for i in T.Parallel(64):
            F[i] = F[i] * 2
        T.copy(F, Y)
"""


@pytest.mark.parametrize(("place", "message"), [(64 + 5, r"Y\[5\] is 99"), (63, "around Y")])
def test_a_wrong_or_stray_store_is_noticed(place, message):
    def damaged(kernel, x, y, z):
        kernel(x, y, z)
        y.base[place] = 99

    with pytest.raises(harness.WrongValue, match=message):
        harness.check(DOUBLE, SIMULATED[0], damaged)


@pytest.mark.parametrize("silent", [None, 0, 2])
def test_a_program_that_never_reports_has_failed(silent):
    pending = [(campaign.Outcome(number, "cpu", frozenset()), "") for number in range(3) if number != silent]

    def next_result(timeout):
        if not pending:
            raise multiprocessing.TimeoutError
        return pending.pop(0)

    outcomes = campaign.collect(types.SimpleNamespace(next=next_result), range(3), ["cpu"], math.inf, patience=0)
    assert [outcome.number for outcome in outcomes if outcome.fault] == ([] if silent is None else [silent])


def test_reduction_keeps_what_the_fault_needs_and_stays_defined():
    def doubles(source):
        try:
            reference.run(source, reference.arguments(source))
        except Undefined:
            return False
        return "* 2" in source

    least = harness.reduced(DOUBLE, doubles)
    assert "T.copy(X, F)" in least
    assert "Y" not in least and "Z" not in least
