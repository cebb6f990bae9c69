import dataclasses

import pytest
from rich.console import Console

from tilebridge.bench import catalogue, report
from tilebridge.bench.method import ROUNDS, Runner
from tilebridge.bench.workload import OURS, Result, Timing


@pytest.fixture
def run():
    """Times the simulator with the host's clock, only to exercise the method."""
    runner = Runner("sim:cuda:sm_80", tilelang=False)
    runner.timed = True

    def run(workload):
        runner.compile([workload])
        return runner.run(workload)

    return run


def test_only_right_results_are_timed(run):
    peers = {"good": lambda x, y, _: y + x, "bad": lambda x, y, _: x - y}
    result = run(dataclasses.replace(catalogue.add("add", 64), libraries=peers, configs=({}, {"no_such": 1})))
    assert {each.contender: len(each.seconds) for each in result.best} == {OURS: ROUNDS, "good": ROUNDS}
    assert [bool(each.error) for each in result.tried] == [False, True, False, True]
    assert list(result.ratios) == ["good"]
    assert len(result.failures) == 1


def test_a_wrong_kernel_fails(run):
    result = run(dataclasses.replace(catalogue.add("add", 64), reference=lambda x, y, _: x + y + 1e-3))
    assert result.ours is None
    assert all("wrong result" in failure for failure in result.failures)
    assert result.failures


def test_the_table_starts_with_failures_and_then_the_worst_ratio():
    def result(name, ours, *peers):
        timings = [Timing(f"peer{at}", {}, [seconds]) for at, seconds in enumerate(peers)]
        return Result(name, best=[Timing(OURS, {}, [ours]), *timings])

    console = Console(width=200, record=True)
    console.print(report.table([result("win", 1, 2), result("loss", 2, 8, 1), Result("broken", error="fault")]))
    rows = [line.split()[:2] for line in console.export_text().splitlines()[1:]]
    assert rows == [["broken", "(FAILED)"], ["loss", "0.50x"], ["win", "2.00x"]]
