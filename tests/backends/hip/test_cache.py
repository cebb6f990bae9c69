"""A code object that comes from the cache, or from an exported file, is the right one and still runs."""

import dataclasses
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tilebridge
from tests.backends.hip import harness
from tests.runtime import test_cache
from tests.runtime.kernels import add_one
from tilebridge.backends.hip import compile as compiler
from tilebridge.runtime.cache import cache

folder = test_cache.folder
on_the_harness = pytest.mark.parametrize("target", ["harness:hip:gfx942"], indirect=True)

SCRIPT = """
import tilebridge
import tilebridge.language as T
from tests.backends.hip import harness

VALUE = 123456

def helper():
    return VALUE

@tilebridge.jit(out_idx=0, target="hip:gfx942")
def fill():
    @T.prim_func
    def main(Out: T.Tensor((128,), "int32")):
        with T.Kernel(1, threads=64):
            for i in T.Parallel(128):
                Out[i] = helper()
    return main

with harness.installed():
    print(*set(harness.run(fill()).tolist()))
"""


def start(path):
    variables = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[3])}
    return subprocess.Popen([sys.executable, "-B", path], stdout=subprocess.PIPE, text=True, env=variables)


def build(length=128, **settings):
    """As a new process would."""
    cache.memory.clear()
    return tilebridge.compile(add_one.function(length), out_idx=1, **settings)


def adds_one(kernel, length=128):
    return harness.run(kernel, np.arange(length, dtype=np.float32)).tolist() == list(range(1, length + 1))


def test_edits_reach_a_new_process(stand_in, tmp_path):
    path = tmp_path / "script.py"
    for old, new, value in [("", "", 123456), ("123456", "654321", 654321), ("return VALUE", "return -VALUE", -123456)]:
        path.write_text(SCRIPT.replace(old, new))
        assert int(start(path).communicate()[0]) == value


def test_eight_cold_processes(stand_in, tmp_path, folder):
    path = tmp_path / "script.py"
    path.write_text(SCRIPT)
    processes = [start(path) for _ in range(8)]
    assert [each.communicate()[0] for each in processes] == ["123456\n"] * 8
    assert [each.suffix for each in folder.iterdir()] == [".kernel"]


def test_each_size_and_architecture_hits_its_own_entry(stand_in, monkeypatch):
    cases = [(128, "hip:gfx942"), (256, "hip:gfx942"), (128, "hip:gfx950")]
    for length, name in cases:
        build(length, target=name)
    monkeypatch.setattr(compiler, "compile_source", None)
    for length, name in cases:
        monkeypatch.setenv("TILEBRIDGE_TARGET", name)
        assert adds_one(build(length), length)


@pytest.mark.parametrize("library", ["ocml.bc", "ockl.bc"])
def test_another_device_library_is_a_miss(monkeypatch, tmp_path, folder, library):
    tools = compiler.toolchain()
    copied = dataclasses.replace(tools, libraries=shutil.copytree(tools.libraries, tmp_path / "bitcode"))
    monkeypatch.setattr(compiler, "toolchain", lambda: copied)
    build(target="hip:gfx942"), build(target="hip:gfx942")
    os.utime(copied.libraries / library, (0, 0))
    build(target="hip:gfx942")
    assert len(list(folder.iterdir())) == 2


@on_the_harness
def test_a_damaged_entry_is_a_miss(target, folder):
    build()
    (entry,) = folder.iterdir()
    entry.write_bytes(entry.read_bytes()[:-9])
    assert adds_one(build())


@on_the_harness
def test_a_folder_that_cannot_be_made_stops_nothing(target, folder):
    folder.write_text("a file")
    assert adds_one(build())


@on_the_harness
def test_an_exported_kernel_needs_no_compiler(target, tmp_path, monkeypatch):
    build().export(tmp_path / "add", ["hip:gfx1100", target])
    monkeypatch.setattr(compiler, "compile_source", None)
    assert adds_one(tilebridge.load(tmp_path / "add"))
