import dataclasses
import subprocess
import sys
from importlib.metadata import EntryPoint

import numpy as np
import pytest

import tilebridge
from tests.runtime.kernels import add_one
from tilebridge.core.errors import TargetError
from tilebridge.core.passes.interface import Pass, Phase
from tilebridge.plugins import discovery, hookimpl, register, unregister
from tilebridge.plugins.discovery import PluginWarning, Registry

BACKEND = """
from tilebridge.core.target import Target
from tilebridge.plugins import hookimpl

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
    monkeypatch.setattr(discovery, "_fingerprints", {})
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
        discovery._fingerprints.clear()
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
