"""Fixtures for running one test body on simulated targets and on the GPU that is present."""

import functools
import os
import tempfile

import pytest

import tilebridge
from tests.mirrors import run_with_torch
from tilebridge.plugins import registry

TARGETS = [
    "sim:cuda:sm_90a",
    "sim:cuda:sm_80",
    pytest.param("cuda", marks=pytest.mark.gpu),
    pytest.param("cuda:sm_80", marks=pytest.mark.gpu),
]


@functools.cache
def gpu():
    try:
        return next(iter(registry.devices("cuda")), None)
    except tilebridge.TileError:
        return None


def pytest_addoption(parser):
    parser.addoption(
        "--targets",
        help="run only the tests that take a target, on these: for example hip,sim:hip:gfx942,harness:hip:gfx1100",
    )


def _chooses_its_target(node):
    return any("target" in mark.args[0] for mark in node.iter_markers("parametrize"))


def pytest_generate_tests(metafunc):
    if "target" in metafunc.fixturenames and not _chooses_its_target(metafunc.definition):
        chosen = metafunc.config.getoption("targets")
        metafunc.parametrize("target", chosen.split(",") if chosen else TARGETS, indirect=True)


def pytest_collection_modifyitems(config, items):
    if config.getoption("targets"):
        items[:] = [item for item in items if "target" in item.fixturenames and not _chooses_its_target(item)]


def pytest_configure(config):
    folder = tempfile.TemporaryDirectory(prefix="tilebridge-cache-")
    config.add_cleanup(folder.cleanup)
    os.environ["TILEBRIDGE_CACHE_DIR"] = folder.name
    os.environ.pop("TILEBRIDGE_TARGET", None)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not item.config.getoption("targets") and gpu() is None:
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture
def target(request, monkeypatch):
    """A target's name. It is also the default, so a kernel that names no target is compiled for it."""
    name = request.param.removeprefix("harness:")
    if name != request.param:
        request.getfixturevalue("stand_in")
    if name.startswith("cuda:") and name not in gpu().also_runs:
        pytest.skip(f"{gpu().name} cannot run {name}")
    monkeypatch.setenv("TILEBRIDGE_TARGET", name)
    return name


@pytest.fixture
def stand_in():
    """The HIP library of a machine with one device of each AMD architecture, which run kernels on the host."""
    from tests.backends.hip import harness

    with harness.installed() as library:
        yield library


@pytest.fixture
def run(target):
    """`run(kernel, *arguments)` calls a kernel on NumPy arrays, updates those it writes, and returns NumPy outputs.

    On a GPU, views of one array stay views of one allocation, with their strides and their alignment.
    """
    if target.startswith("hip"):
        from tests.backends.hip import harness

        return harness.run
    return run_with_torch if target.startswith("cuda") else lambda kernel, *args, **kwargs: kernel(*args, **kwargs)
