"""A user's test file, run by pytest with pytest-benchmark."""

import json
import sys

import pytest

from tilebridge.bench import results
from tilebridge.bench.method import ROUNDS

USER = """
import dataclasses
import pytest
from tilebridge.bench.catalogue import add

@pytest.mark.benchmark(group="mine")
def test_timed(tile_benchmark):
    assert tile_benchmark(add("mine", 100), "cpu").ratios["PyTorch"] > 0

def test_simulated(tile_benchmark):
    assert not tile_benchmark(add("simulated", 100), "sim:cuda:sm_80", "triton").ratios

def test_wrong(tile_benchmark):
    tile_benchmark(dataclasses.replace(add("wrong", 100), reference=lambda x, y, _: x), "cpu")
"""


def run_pytest(bench, *arguments, **environment):
    options = ("-q", "--benchmark-json", "theirs.json", "--tilebridge-json", "ours.json")
    return bench.spawn(sys.executable, "-m", "pytest", *options, *arguments, **environment).communicate()[0]


def test_pytest_benchmark_records_the_devices_times_of_right_results(bench):
    (bench.folder / "test_user.py").write_text(USER)
    text = run_pytest(bench, "test_user.py")
    assert "1 failed, 2 passed" in text
    assert "wrong result" in text
    [theirs] = json.loads((bench.folder / "theirs.json").read_text())["benchmarks"]
    timed, simulated, wrong = results.load(bench.folder / "ours.json")
    assert (theirs["name"], theirs["group"], theirs["stats"]["rounds"]) == ("test_timed", "mine", ROUNDS)
    assert theirs["stats"]["data"] == pytest.approx(timed.rows[0].ours.seconds)
    assert theirs["extra_info"]["ratios"] == timed.ratios
    assert (simulated.failures, bool(wrong.failures)) == ([], True)


def test_the_installed_workloads_run_as_tests(bench):
    text = run_pytest(bench, "--pyargs", "tilebridge.bench.as_tests", "-k", "[add-", TILEBRIDGE_TARGET="cpu")
    assert "2 passed" in text
    names = [each["name"] for each in json.loads((bench.folder / "theirs.json").read_text())["benchmarks"]]
    assert names == ["test_workload[add-tile]", "test_workload[add-triton]"]
