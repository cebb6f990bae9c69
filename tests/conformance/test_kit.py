"""Our backends pass the kit, the guide's steps work, and each planted fault is caught."""

import importlib
import re
import subprocess
import sys
import textwrap
import uuid
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import tilebridge
import tilebridge.language as T
from tilebridge import conformance, plugins
from tilebridge.cli.main import app
from tilebridge.cli.new_backend import write_backend

GUIDE = Path(__file__).parents[2] / "docs" / "writing-a-backend.md"
FEATURES = {feature.name: feature for feature in conformance.FEATURES}


@pytest.mark.parametrize(
    "name", ["cpu", "sim:cuda:sm_90a", "sim:hip:gfx942", pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_our_backends_pass(name):
    result = CliRunner().invoke(app, ["conformance", name])
    assert result.exit_code == 0, result.output
    assert "0 refused, 0 wrong, 0 skipped" in result.output


@pytest.fixture
def guided(tmp_path, monkeypatch):
    """Registers the generated backend with the guide's additions, and with one piece of text replaced."""
    name = f"chip{uuid.uuid4().hex[:8]}"
    package = write_backend(name, tmp_path) / f"tilebridge_{name}"
    monkeypatch.syspath_prepend(tmp_path)

    def install(old="", new=""):
        plugin, printer = ((package / file).read_text() for file in ("plugin.py", "printer.py"))
        for place, code in re.findall(r"(?s)```python\n# (Add to plugin.py|In Printer)\n(.*?)```", GUIDE.read_text()):
            if place == "In Printer":
                printer = printer.replace("\n\ndef _entry", f"\n{textwrap.indent(code, '    ')}\n\ndef _entry")
            else:
                plugin += f"\n\n{code}"
        assert old in printer
        (package / "plugin.py").write_text(plugin)
        (package / "printer.py").write_text(printer.replace(old, new))
        plugins.register(importlib.import_module(f"{package.name}.plugin"), name)
        return name

    yield install
    plugins.unregister(name)


def test_the_guides_steps_make_features_native(guided):
    target = guided()
    native = ["shuffles in part of a block", "bulk copy of 200 bytes", "atomics with order release"]
    right = [
        "atomics global int64",
        "atomics shared int64 under contention",
        "barrier of a wave",
        "shuffles float16",
        "reduction int64",
        "barrier",
    ]
    verdicts = {name: conformance.require(FEATURES[name], target) for name in (*native, *right)}
    assert verdicts["bulk copy of 200 bytes"].verdict == verdicts["atomics with order release"].verdict == "native"
    assert verdicts["shuffles in part of a block"].detail == "xor, up, down by index"
    assert "refused" not in {outcome.verdict for outcome in verdicts.values()}


FETCH = 'call = f"__atomic_fetch_{stmt.op.value}({texts}, {order})"'
PLAIN_ADD = """
            if stmt.op is ir.AtomicOp.ADD:
                self.dialect.require("#define add(p, v) ({ __auto_type old = *p; *(volatile int*)p = old + v; old; })")
                call = f"add({texts})"
"""
FAULTS = {
    "not atomic": (FETCH, FETCH + PLAIN_ADD, "atomics global uint32 under contention", "rounds of add"),
    "not atomic in shared memory": (FETCH, FETCH + PLAIN_ADD, "atomics shared int32 under contention", "rounds of add"),
    "wrong old value": (
        "__atomic_fetch_{stmt.op.value}",
        "__atomic_{stmt.op.value}_fetch",
        "atomics global int32",
        "old",
    ),
    "width ignored": (
        "own // stmt.width * stmt.width + ir.index(stmt.lane) % stmt.width",
        "ir.index(stmt.lane) % self.lanes",
        "shuffles int32",
        "index at width 2",
    ),
    "tail dropped": ("source.buffer.dtype.bytes))", "source.buffer.dtype.bytes // 16 * 16))", "bulk copy of 200", "96"),
    "no barrier": ('self.line("block_barrier();")', "pass", "barrier", "X"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_fails_the_kit(guided, fault):
    old, new, feature, clue = FAULTS[fault]
    result = CliRunner().invoke(app, ["conformance", guided(old, new), "-k", feature])
    assert result.exit_code == 1
    assert re.search(f"{feature}.* is wrong: .*{clue}", result.output), result.output


def test_a_reproducer_is_narrowed_and_repeats_the_failure(guided, tmp_path):
    target = guided(*FAULTS["wrong old value"][:2])
    outcome = conformance.check(FEATURES["atomics global int32"], target)
    assert "ops=('add',)" in outcome.reproducer
    start = f"import tilebridge.plugins, tilebridge_{target}.plugin as own\ntilebridge.plugins.register(own)\n"
    (tmp_path / "repeat.py").write_text(start + outcome.reproducer)
    result = subprocess.run([sys.executable, tmp_path / "repeat.py"], capture_output=True, text=True)
    assert result.stderr.strip().endswith(outcome.detail)


def test_only_a_required_feature_may_not_be_refused(guided):
    target = guided("if stmt.name is not None or not stmt.waits:", "if True:")
    outcomes = [conformance.check(FEATURES[name], target) for name in ("barrier", "barrier after threads have ended")]
    assert [(outcome.verdict, outcome.fails) for outcome in outcomes] == [("refused", True), ("refused", False)]


def test_a_failed_assertion_raises_on_the_generated_backend(guided):
    @T.prim_func
    def main(X: T.Tensor((64,), "int32")):
        with T.Kernel(1, threads=64):
            t = T.get_thread_binding()
            T.device_assert(X[t] != 40, '100% "forty"')
            X[t] = T.shfl_xor(X[t], 1)

    with pytest.raises(tilebridge.TileError, match='100% "forty"'):
        tilebridge.compile(main, target=guided())(np.arange(64, dtype=np.int32))
