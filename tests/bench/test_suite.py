"""The command and `run_suite`, with real worker processes."""

import dataclasses
import json
import multiprocessing
import signal
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import psutil
import pytest

from tilebridge.bench import catalogue, collection, jobs, results, tables
from tilebridge.bench.contenders import BRIDGED, OURS, TILELANG, TRITON
from tilebridge.bench.method import ROUNDS, Race
from tilebridge.bench.runner import Runner
from tilebridge.bench.settings import Settings
from tilebridge.bench.sites import Site
from tilebridge.bench.suite import default_targets, run_suite

SIM = "sim:cuda:sm_80"


def saved(bench):
    return {each.name: each for each in results.load(bench.folder / "out.json")}


def test_a_workload_that_fails_hangs_or_crashes_stops_no_other(bench):
    status, text = bench(
        *("--workloads", bench.scenarios, "--workloads", "no_such_module", "-k", "first|hangs|crashes|wrong|last"),
        *("--target", SIM, "--timeout", "8", "--output", "out.json"),
    )
    assert status == 1
    failures = {name: "".join(result.failures) for name, result in saved(bench).items()}
    assert (failures.pop("first"), failures.pop("last")) == ("", "")
    causes = {"no_such_module": "No module", "hangs": "8 s", "crashes": "Segmentation", "wrong": "wrong result"}
    assert {name: cause in failures[name] for name, cause in causes.items()} == dict.fromkeys(failures, True)
    assert "[5/5] last: right, not timed" in text
    assert not list(bench.folder.glob("tilebridge-bench-*"))


def test_a_compilation_that_hangs_is_blamed_on_its_own_workload(bench):
    arguments = ("--workloads", bench.scenarios, "-k", "first|never", "--target", SIM, "--timeout", "5")
    assert bench(*arguments, "--output", "out.json")[0] == 1
    errors = {name: result.failures for name, result in saved(bench).items()}
    assert errors == {"first": [], "never-compiles": ["while it compiled, it did not finish in 5 s"]}


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_run_keeps_its_results_and_leaves_no_process(bench, how):
    process = bench.start("--workloads", bench.scenarios, "-k", "first|hangs", "--target", SIM)
    [(_, worker)] = bench.until(lambda: bench.processes("hangs"))
    process.send_signal(how)
    process.communicate(timeout=30)
    [path] = (bench.folder / ".benchmarks").iterdir()
    assert [(each.name, each.failures) for each in results.load(path)] == [("first", [])]
    bench.until(lambda: not psutil.pid_exists(worker) or psutil.Process(worker).status() == psutil.STATUS_ZOMBIE)


def test_several_targets_share_one_file(bench):
    status, text = bench("--quick", "-k", "^add$", "--target", "cpu", "--target", SIM, "--output", "out.json")
    assert status == 0, text
    native, simulated = results.load(bench.folder / "out.json")
    assert (native.machine["execution"], simulated.machine["execution"]) == ("hardware", "simulated")
    assert {each.contender: len(each.seconds) for each in native.best} == dict.fromkeys(
        [OURS, BRIDGED, "PyTorch"], ROUNDS
    )
    assert [(each.contender, each.seconds) for each in simulated.best] == [(OURS, []), (BRIDGED, [])]
    assert json.loads((bench.folder / "out.json").read_text())["format"] == 1


MOCK_TILELANG = """
import os, sys, types, tilebridge, tilebridge.language as language
sys.modules["tilelang.language"] = language
def jit(function):
    return types.SimpleNamespace(get_tir=tilebridge.jit(function).trace, pass_configs=None)
def compile(program, pass_configs):
    kernel = tilebridge.compile(program, target="cpu")
    return (lambda *tensors: os.abort()) if os.path.exists("poison") else kernel
"""


@pytest.mark.parametrize("poisoned", [False, True])
def test_a_peer_from_another_environment_takes_its_turns_or_fails_alone(bench, poisoned):
    (bench.folder / "site").mkdir()
    (bench.folder / "site" / "tilelang.py").write_text(MOCK_TILELANG)
    python = bench.folder / "python"
    python.write_text(f'#!/bin/sh\nPYTHONPATH="{bench.folder / "site"}" exec "{sys.executable}" "$@"\n')
    python.chmod(0o755)
    if poisoned:
        (bench.folder / "poison").touch()
    status, text = bench(
        *("--workloads", bench.scenarios, "-k", "first", "--target", "cpu", "--output", "out.json"),
        *("--tilelang", "--tilelang-python", str(python)),
    )
    assert status == 0, text
    rounds = {each.contender: len(each.seconds) for each in saved(bench)["first"].best}
    assert rounds == dict.fromkeys([OURS, "PyTorch", *[TILELANG] * (not poisoned)], ROUNDS)
    assert ("TileLang {} failed: its process died" in text) == poisoned
    assert len(bench.processes("first")) == 2


@pytest.mark.parametrize("kind", ["threads", "processes"])
def test_any_executor_runs_the_suite(bench, monkeypatch, kind):
    monkeypatch.setenv("BENCH_NOTES", str(bench.notes))
    settings = Settings("first|wrong|last", [SIM], files=[bench.scenarios])
    spawn = multiprocessing.get_context("spawn")
    with ThreadPoolExecutor(3) if kind == "threads" else ProcessPoolExecutor(1, spawn) as executor:
        found = run_suite(settings, executor=executor)
    failures = {each.name: each.failures for each in found}
    assert "wrong result" in failures.pop("wrong")[0]
    assert failures == {"first": [], "last": []}


def test_assistants_on_a_large_machine_change_no_result(tmp_path, monkeypatch):
    monkeypatch.setattr(jobs.os, "cpu_count", lambda: 4)
    monkeypatch.setenv("TILEBRIDGE_CACHE_DIR", str(tmp_path))
    found = run_suite(Settings("^atomic-(histogram|dispatch)", ["cuda:sm_75"], quick=True, languages=["tile"]))
    assert len(found) >= 5
    assert [failure for each in found for failure in each.failures] == []
    assert all(each.best[0].static["registers"] for each in found)


def test_cold_compiles_are_timed_in_both_compilers_and_only_on_request():
    settings = Settings("^compile-add$|^import$", ["sim:cuda:sm_80"], quick=True, time_compiles=True)
    found = {each.name: {timing.contender: timing for timing in each.best} for each in run_suite(settings)}
    assert {name: set(timings) for name, timings in found.items()} == {
        "compile-add": {OURS, BRIDGED, TRITON},
        "import": {OURS, TRITON, "NumPy"},
    }
    assert all(timing.seconds for timings in found.values() for timing in timings.values())
    assert "imports took" in found["compile-add"][TRITON].remark
    unasked = run_suite(dataclasses.replace(settings, pattern="^(compile-)?add$", time_compiles=False))
    assert [each.name for each in unasked] == ["add"]


def test_a_quick_run_covers_every_installed_backend(monkeypatch):
    monkeypatch.delenv("TILEBRIDGE_TARGET", raising=False)
    backends = {name.removeprefix("sim:").partition(":")[0] for name in default_targets(Settings(quick=True))}
    assert backends >= {"cpu", "cuda", "hip"}


def test_a_plugin_adds_workloads(tmp_path, monkeypatch):
    info = tmp_path / "chip-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: chip\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[tilebridge.workloads]\nchip = chip_workloads\nclash = chip_clash\n")
    source = "from tilebridge.bench.catalogue import add\ndef workloads(quick): return [add({!r}, 8)]"
    (tmp_path / "chip_workloads.py").write_text(source.format("chip-add"))
    (tmp_path / "chip_clash.py").write_text(source.format("add"))
    monkeypatch.syspath_prepend(tmp_path)
    found = collection.collect(quick=True)
    assert found.workloads["chip-add"].sizes == {"n": 8} != found.workloads["add"].sizes
    assert found.broken == {"chip_clash": "ValueError: two workloads are named 'add'"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-k", "("], "no regular expression"),
        (["--target", "cuda:sm_8"], "unknown target"),
        (["--target", SIM, "-k", "nothing-has-this-name"], "no workload"),
        (["--language", "rust"], "no language 'rust'"),
        (["--peak", "bytes=fast"], "is no peak"),
        (["--workloads", "absent.py"], "no file absent.py"),
        (["--output", "notes"], "cannot be written"),
        (["--tilelang-python", "absent/python"], "is no program"),
    ],
)
def test_a_mistake_gets_a_message(bench, arguments, message):
    status, text = bench(*arguments)
    assert (status, message in text) == (1, True), text


def test_on_a_device_a_cold_compile_runs_to_its_first_result():
    (found,) = run_suite(Settings("^compile-layers", ["cpu"]))
    (timing,) = found.best
    assert not found.failures and timing.memory > 0 and 0 < timing.to_binary < max(timing.seconds)


def test_a_base_takes_turns_and_is_compared_by_rate_but_is_no_peer(tmp_path):
    runner = Runner(Settings(languages=["tile"]), Site.of("cpu"))
    runner.add(dataclasses.replace(catalogue.add("long", 4096), base=catalogue.add("short", 1024)), quick=True)
    race = Race("long", runner, {})
    seconds = race.round()
    results.save(tmp_path / "run.json", [race.result])
    (row,) = results.load(tmp_path / "run.json")[0].rows
    assert row.kept[0] == pytest.approx(4 * seconds["base"] / seconds[OURS]) and set(row.ratios) == {"PyTorch"}
    assert "the rate of its base" in tables.progress(race.result)


def test_a_peer_that_ends_our_process_fails_alone(bench):
    status, text = bench("--workloads", bench.scenarios, "-k", "bad-peer", "--target", "cpu", "--output", "out.json")
    assert status == 0 and "doomed failed" in text
    assert {each.contender for each in saved(bench)["bad-peer"].best if each.seconds} == {OURS, "PyTorch"}
