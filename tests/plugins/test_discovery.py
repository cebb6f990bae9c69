import dataclasses
import subprocess
import sys
from importlib.metadata import EntryPoint

import numpy as np
import pytest

import tilebridge
from tests.runtime.kernels import add_one
from tilebridge.core import ir
from tilebridge.core.errors import InternalError, TargetError
from tilebridge.core.passes.interface import Pass, Phase
from tilebridge.plugins import hookimpl, register, unregister, vetting
from tilebridge.plugins.discovery import PluginWarning, Registry

BACKEND = """
from tilebridge.core.target import Target
from tilebridge.plugins import hookimpl

tilebridge_interface = 1
calls = []

@hookimpl
def tilebridge_targets():
    return [Target("acme", "one", lanes=8, shared_bytes=1024)]

@hookimpl
def tilebridge_atomics(target):
    calls.append(target)
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(vetting, "_fingerprints", {})
    modules = []

    def install(name, source):
        modules.append(f"plugin_{name.replace('.', '_')}")
        (tmp_path / f"{modules[-1]}.py").write_text(source)
        return EntryPoint(name, modules[-1], "tilebridge")

    yield install
    for module in modules:
        sys.modules.pop(module, None)


def test_a_backend_is_imported_when_wanted_and_asked_once(install):
    registry = Registry([install("backend.acme", BACKEND), install("backend.other", "raise SystemExit")])
    assert registry.backends() == ["acme", "other"]
    assert "plugin_backend_acme" not in sys.modules
    target = registry.target("acme:one")
    assert registry.machine(target) is registry.machine(target)
    assert sys.modules["plugin_backend_acme"].calls == [target]
    with pytest.raises(TargetError, match="no acme device"):
        registry.target("acme")


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import not_installed_anywhere", "not_installed_anywhere"),
        (BACKEND.replace("acme", "bad").replace("tilebridge_atomics", "tilebridge_atomic"), "tilebridge_atomic"),
        (BACKEND.replace("acme", "bad").replace("(target):", "(targte):"), "targte"),
        ("raise SystemExit('no licence')", "no licence"),
        (BACKEND.replace("acme", "bad").replace("interface = 1", "interface = 2"), "needs version 2"),
        (BACKEND.replace("acme", "bad").replace("tilebridge_interface = 1", ""), "must declare"),
        (BACKEND.replace("acme", "bad").replace("@hookimpl", ""), "under @hookimpl"),
        (BACKEND.replace("acme", "bad").replace("lanes=8", "lanes=24"), "no power of two"),
        ("tilebridge_interface = 1", "no targets"),
        (BACKEND, "acme:one belongs to backend.acme"),
    ],
)
def test_a_broken_plugin_is_named_and_the_others_go_on(install, source, cause):
    points = [("backend.acme", BACKEND), ("backend.bad", source), ("backend.zeta", BACKEND.replace("acme", "zeta"))]
    registry = Registry([install(*point) for point in points])
    with pytest.warns(PluginWarning, match=r"backend\.bad"):
        assert [target.name for target in registry.targets()] == ["acme:one", "zeta:one"]
    with pytest.raises(TargetError, match=f"(?s)backend.bad.*{cause}"):
        registry.target("bad:one")


def test_editing_a_plugin_changes_the_fingerprint(install):
    def fingerprint(source):
        vetting._fingerprints.clear()
        registry = Registry([install("backend.acme", source)])
        return registry.fingerprint(registry.target("acme:one"))

    assert fingerprint(BACKEND) != fingerprint(BACKEND + "# edited")


def test_a_registered_pass_runs_and_is_observed():
    class Emptying:
        def __init__(self):
            self.seen = []

        @hookimpl
        def tilebridge_passes(self):
            return [Pass("empty", Phase.TILE, lambda kernel, context: dataclasses.replace(kernel, body=()))]

        @hookimpl
        def tilebridge_after_pass(self, name):
            self.seen.append(name)

    def build(target):
        return tilebridge.compile(add_one.function(4), target=target)

    before, x = build("cuda:sm_80").get_kernel_source(), np.zeros(4, np.float32)
    name = register(plugin := Emptying())
    try:
        build("sim:cuda:sm_80")(x, x)
        assert build("cuda:sm_80").get_kernel_source() != before
    finally:
        unregister(name)
    assert "empty" in plugin.seen
    assert not x.any()
    assert build("cuda:sm_80").get_kernel_source() == before


def test_importing_the_package_imports_no_backend():
    code = "import sys, tilebridge; tilebridge.jit; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not [name for name in modules if name.startswith(("tilebridge.backends", "cuda", "torch", "typer", "rich"))]


def test_a_missing_extra_is_named():
    code = (
        "import sys, tilebridge, numpy; sys.modules['cuda'] = None; tilebridge.to_device(numpy.ones(1), 'cuda:sm_80')"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stderr.strip().endswith("pip install 'tilebridge[cuda]'.")


def test_the_first_to_load_cannot_take_anothers_target(install):
    registry = Registry([install("backend.aaa", BACKEND), install("backend.acme", BACKEND)])
    with pytest.warns(PluginWarning, match=r"backend\.aaa"):
        assert not registry.targets("aaa")
    assert registry.target("acme:one").lanes == 8


def test_a_backend_hears_only_of_its_own_targets(install):
    registry = Registry([install("backend.acme", BACKEND), install("backend.zeta", BACKEND.replace("acme", "zeta"))])
    acme, _ = registry.targets()
    registry.machine(acme)
    assert (sys.modules["plugin_backend_acme"].calls, sys.modules["plugin_backend_zeta"].calls) == ([acme], [])


@pytest.mark.parametrize("way", ["call", "variable"])
def test_a_blocked_plugin_is_never_imported(install, monkeypatch, way):
    monkeypatch.setenv("TILEBRIDGE_BLOCK_PLUGINS", "other, acme" if way == "variable" else "")
    registry = Registry([install("backend.acme", BACKEND)])
    if way == "call":
        registry.block("backend.acme")
    with pytest.raises(TargetError, match="is blocked"):
        registry.target("acme:one")
    assert "plugin_backend_acme" not in sys.modules


PASSES = """
from tilebridge.plugins.sdk import Pass, Phase, hookimpl

tilebridge_interface = 1

@hookimpl
def tilebridge_passes():
    return [Pass({name!r}, Phase.TILE, lambda kernel, context: kernel, before={before!r}, after=("canonicalise",))]
"""


@pytest.mark.parametrize(
    ("name", "before", "cause"),
    [
        ("loop", ("specialise",), "loop"),
        ("text", "specialise", "not a string"),
        ("specialise", (), "already a pass named"),
    ],
)
def test_a_pass_with_no_place_leaves_out_its_plugin_alone(install, name, before, cause):
    sources = {"bad": PASSES.format(name=name, before=before), "good": PASSES.format(name="fine", before=())}
    registry = Registry([install("backend.acme", BACKEND), *(install(*each) for each in sources.items())])
    with pytest.warns(PluginWarning, match="'bad'"):
        registry.check()
    assert list(registry.failures) == ["bad"]
    assert cause in registry.failures["bad"]
    assert [each.name for each in registry.passes(registry.target("acme:one"))] == ["fine"]


def test_targets_lists_a_broken_plugin_and_unused_ones_are_not_imported(tmp_path):
    (tmp_path / "broken-1.0.dist-info").mkdir()
    (tmp_path / "broken-1.0.dist-info" / "METADATA").write_text("Name: broken\nVersion: 1.0\n")
    points = "[tilebridge]\nbackend.aaa = broken\nfrontend.aaa = broken\n"
    (tmp_path / "broken-1.0.dist-info" / "entry_points.txt").write_text(points)
    (tmp_path / "broken.py").write_text("print('imported')\nraise OSError('no driver')")

    def python(code):
        start = f"import sys; sys.path.append({str(tmp_path)!r}); "
        return subprocess.run([sys.executable, "-c", start + code], capture_output=True, text=True, check=True).stdout

    listing = python("from tilebridge.cli.main import app; app(['targets'])")
    assert all(
        text in listing for text in ("'backend.aaa' is broken: OSError: no driver", "'frontend.aaa'", "cuda:sm_80")
    )
    assert python("from examples.elementwise import case; kernel, inputs, *_ = case(); kernel(*inputs)") == ""


class Rewriting:
    def __init__(self, run, phase=Phase.TILE):
        self.passes = [Pass("rewrite", phase, run)]

    @hookimpl
    def tilebridge_passes(self):
        return self.passes


def appending(make):
    return lambda kernel, context: dataclasses.replace(kernel, body=(*kernel.body, make()))


@pytest.mark.parametrize("phase", Phase)
@pytest.mark.parametrize(
    ("run", "complaint"),
    [
        (appending(lambda: ir.Let(ir.Var("x"), ir.TRUE)), "left invalid IR"),
        (appending(lambda: ir.Print((ir.Var("stray"),))), "left invalid IR: nothing binds stray"),
        (lambda kernel, context: None, "returned NoneType"),
        (lambda kernel, context: 1 / 0, "failed: ZeroDivisionError"),
    ],
)
def test_a_faulty_pass_is_named(phase, run, complaint):
    name = register(Rewriting(run, phase))
    try:
        with pytest.raises(InternalError, match=f"the pass 'rewrite' of the plugin 'Rewriting' {complaint}"):
            tilebridge.compile(add_one.function(4), target="sim:cuda:sm_80")
    finally:
        unregister(name)


def test_registering_again_replaces_the_plugin_and_its_kernels():
    def result():
        x = np.zeros(4, np.float32)
        add_one(4)(x, x)
        return x[0]

    results = [result()]
    try:
        for run in (lambda kernel, _: dataclasses.replace(kernel, body=()), lambda kernel, _: kernel):
            register(Rewriting(run))
            results.append(result())
    finally:
        unregister("Rewriting")
    assert results == [1, 0, 1]


def test_editing_what_a_plugin_imports_changes_the_fingerprint(install, tmp_path):
    point = install("backend.acme", BACKEND + "def later():\n    import os, plugin_middle as middle\n")
    install("middle", "from plugin_dialect import NAME")
    marks = []
    for text in ("NAME = 'expf'", "NAME = 'expf'", "NAME = 'sqrtf'"):
        if len(marks) != 1:
            install("dialect", text)
        vetting._fingerprints.clear()
        registry = Registry([point])
        marks.append(registry.fingerprint(registry.target("acme:one")))
    assert marks[0] == marks[1] != marks[2]


def test_a_misspelt_neighbour_is_warned_of(install):
    registry = Registry(
        [install("backend.acme", BACKEND), install("near", PASSES.format(name="x", before=("setle_masks",)))]
    )
    with pytest.warns(PluginWarning, match="did you mean settle_masks"):
        registry.check()
