"""The method, in this process: on the CPU backend's real clock, in the simulator, and compiled only."""

import dataclasses

import numpy as np
import pytest
import torch

from tilebridge.bench import catalogue, tables
from tilebridge.bench.contenders import BRIDGED, OURS
from tilebridge.bench.method import ROUNDS, Race
from tilebridge.bench.runner import Runner
from tilebridge.bench.settings import Settings
from tilebridge.bench.sites import Site
from tilebridge.bench.stage import compare

ADD = dataclasses.replace(catalogue.add("add", 64), configs=({},), triton=())


def race(workload, target="cpu", **settings):
    runner = Runner(Settings(**settings), Site.of(target))
    runner.add(workload, quick=True)
    found = Race(workload.name, runner, {})
    for _ in range(ROUNDS):
        found.round()
    return found.result


def test_only_right_results_are_timed():
    peers = {"NumPy": lambda x, y, _: np.add(x.numpy(), y.numpy()), "bad": lambda x, y, _: x - y}
    result = race(dataclasses.replace(ADD, libraries=peers, configs=({}, {"no_such": 1})))
    assert {each.contender: len(each.seconds) for each in result.best} == {OURS: ROUNDS, "NumPy": ROUNDS}
    assert [bool(each.error) for each in result.tried] == [False, True, False, True]
    assert [bool(each.seconds) for each in result.tried] == [True, False, True, False]
    assert list(result.ratios) == ["NumPy"]
    assert len(result.failures) == 1


def test_a_wrong_kernel_has_no_time():
    result = race(dataclasses.replace(ADD, reference=lambda x, y, _: x + y + 1e-3))
    assert not result.best
    assert "wrong result" in result.failures[0]


def test_a_contender_inherits_nothing_from_the_one_before():
    def vandal(x, y, total):
        return x.add_(y)

    peers = {"idle": lambda x, y, total: total, "vandal": vandal, "honest": lambda x, y, _: x + y}
    result = race(dataclasses.replace(ADD, libraries=peers))
    assert [each.contender for each in result.tried if each.error] == ["idle"]


def test_contenders_take_turns():
    order = []
    peers = {name: lambda x, y, _, name=name: order.append(name) or x + y for name in "ab"}
    race(dataclasses.replace(ADD, libraries=peers))
    turns = [name for name, before in zip(order, ["", *order], strict=False) if name != before]
    # The order rotates, so one of the two may end a round and start the next.
    assert turns.count("a") >= ROUNDS - 1 <= turns.count("b")


def test_one_declaration_runs_through_both_frontends():
    both = dataclasses.replace(ADD, triton=[{"block": 32, "warps": 1}])
    assert [(row.contender, list(row.ratios)) for row in race(both).rows] == [
        (OURS, ["PyTorch"]),
        (BRIDGED, ["PyTorch"]),
    ]
    assert [row.contender for row in race(both, languages=["triton"]).rows] == [BRIDGED]


def test_a_launch_that_bypasses_the_bridge_gets_no_credit():
    def bypass(through, x, y, total):
        return lambda: torch.add(x, y, out=total)

    result = race(dataclasses.replace(ADD, configs=(), triton=[{}], triton_kernel=bypass))
    assert "calls no kernel" in result.failures[0]


@pytest.mark.parametrize(
    ("target", "outcome"), [("sim:cuda:sm_80", "right, not timed"), ("hip:gfx942", "compiled, not run")]
)
def test_a_target_that_did_not_run_on_hardware_has_static_figures_and_no_time(target, outcome):
    if Site.of(target).timed:
        pytest.skip("this machine has the device")
    result = race(dataclasses.replace(ADD, triton=[{"block": 256, "warps": 4}]), target)
    assert [tables.outcome(row) for row in result.rows] == [outcome] * 2
    assert not any(each.seconds for each in (*result.tried, *result.best))
    static = result.best[0].static
    assert (static["threads"], static["shared_bytes"], static["spilled_bytes"]) == (256, 0, 0)
    assert 0 < static["registers"] < 64
    assert 5 < static["instructions"] < 200


def test_a_device_that_pytorch_cannot_reach_runs_on_mirrors(monkeypatch):
    for module in ("stage", "runner"):
        monkeypatch.setattr(f"tilebridge.bench.{module}.reaches", lambda site: False)
    both = dataclasses.replace(ADD, triton=[{"block": 32, "warps": 1}], start=0)
    assert [
        (each.contender, len(each.seconds)) for each in sorted(race(both).best, key=lambda each: each.contender)
    ] == [
        (OURS, ROUNDS),
        (BRIDGED, ROUNDS),
    ]
    assert len(race(dataclasses.replace(both, reference=lambda x, y, _: x - y)).failures) == 2


def test_the_share_of_the_roofline_comes_from_the_binding_limit():
    result = race(dataclasses.replace(ADD, flops=64, bytes=0), peaks={"bytes": 1e6, "float32": 1e9})
    row = result.rows[0]
    assert row.share == pytest.approx(12 * 64 / 1e6 / row.ours.median)


@pytest.mark.parametrize(
    ("actual", "expected", "right"),
    [
        ([0.0, 0.0], [0.0, 0.0], True),
        ([-torch.inf, 1.001], [-torch.inf, 1.0], True),
        ([-torch.inf, 2.0], [-torch.inf, 1.0], False),
        ([torch.nan, 1.0], [1.0, 1.0], False),
        ([1e-9, 0.0], [0.0, 0.0], False),
        ([1.0], [1.0, 1.0], False),
    ],
)
def test_the_check_at_zeros_infinities_and_shapes(actual, expected, right):
    if right:
        compare(torch.tensor(actual), torch.tensor(expected), 1e-2)
    else:
        with pytest.raises(AssertionError, match="wrong result"):
            compare(torch.tensor(actual), torch.tensor(expected), 1e-2)


def test_large_counts_are_compared_exactly():
    with pytest.raises(AssertionError, match="wrong result"):
        compare(torch.tensor([2**24 + 1]), torch.tensor([2**24]), 0)


def test_a_configuration_too_large_for_the_target_is_no_failure():
    both = race(dataclasses.replace(ADD, configs=[{"threads": 2048}, {}]), "sim:cuda:sm_80")
    assert ([each.fits for each in both.tried], both.failures) == ([False, True], [])
    none = race(dataclasses.replace(ADD, configs=[{"threads": 2048}]), "sim:cuda:sm_80")
    assert (tables.outcome(none.rows[0]), none.failures) == ("does not fit", [])
    assert "2048" in tables.progress(none)


@pytest.mark.parametrize("load", [0, 1e4])
def test_times_from_an_overloaded_host_are_marked(monkeypatch, load):
    monkeypatch.setattr("os.getloadavg", lambda: (load, 0, 0))
    assert ("busy host" in tables.progress(race(ADD))) == bool(load)
