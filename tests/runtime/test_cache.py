"""The key covers all that decides a kernel. An entry is published by rename, and a bad one is a miss."""

import os
import subprocess
import sys

import pytest

import tilebridge
from tests.runtime.kernels import add_one, scale
from tilebridge.runtime import environment
from tilebridge.runtime.artifacts import Artifact
from tilebridge.runtime.cache import cache, trim
from tilebridge.runtime.compiler import Compiler

SCRIPT = """
import tilebridge
import tilebridge.language as T

VALUE = 123456

def helper():
    return VALUE

@tilebridge.jit(out_idx=0, target="cuda:sm_80")
def fill():
    @T.prim_func
    def main(Out: T.Tensor((128,), "int32")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(128):
                Out[i] = helper()
    return main

print(fill().get_assembly())
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEBRIDGE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "memory", {})
    return tmp_path / "cache"


def build(factory=add_one, target="cuda:sm_80", **settings):
    """As a new process would."""
    cache.memory.clear()
    return tilebridge.compile(factory.function(), target=target, **settings)


def start(path):
    return subprocess.Popen([sys.executable, "-B", path], stdout=subprocess.PIPE, text=True)


def test_a_hit_lowers_nothing(monkeypatch):
    first = build(scale)
    monkeypatch.setattr(Compiler, "lower", None)
    second = build(scale)
    assert second.explain() == first.explain()
    assert vars(second.variant.artifact) == vars(first.variant.artifact)
    assert second.variant.artifact is not first.variant.artifact


def test_targets_and_options_have_their_own_entries(folder):
    build(), build(), build(target="cuda:sm_89"), build(compile_flags="-DA"), build(compile_flags="--use_fast_math")
    assert len(list(folder.iterdir())) == 4
    assert folder.stat().st_mode & 0o077 == 0


def test_edits_reach_a_new_process(tmp_path, folder):
    path = tmp_path / "script.py"
    edits = [("", "", 123456), ("123456", "654321", 654321), ("return VALUE", "return VALUE + 1", 123457)]
    for old, new, value in [*edits, edits[0]]:
        path.write_text(SCRIPT.replace(old, new))
        assert str(value) in start(path).communicate()[0]
    assert len(list(folder.iterdir())) == 3


def test_moved_source_gets_its_new_lines(tmp_path):
    path, lines = tmp_path / "script.py", []
    for blank in (0, 3):
        path.write_text("\n" * blank + SCRIPT.replace("get_assembly()", "variant.artifact.kernels[0].span.line"))
        lines.append(int(start(path).communicate()[0]))
    assert lines[1] == lines[0] + 3


def test_eight_cold_processes(tmp_path, folder):
    path = tmp_path / "script.py"
    path.write_text(SCRIPT)
    processes = [start(path) for _ in range(8)]
    assert all("123456" in each.communicate()[0] and each.returncode == 0 for each in processes)
    assert [each.suffix for each in folder.iterdir()] == [".kernel"]


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-9], lambda data: data[:-9] + b"123456789"])
def test_a_damaged_entry_is_replaced(folder, damage):
    image = build().variant.artifact.binary.image
    (entry,) = folder.iterdir()
    good = entry.read_bytes()
    entry.write_bytes(damage(good))
    assert build().variant.artifact.binary.image == image
    assert Artifact.decode(entry.read_bytes()[32:]).binary.image == image


def test_a_folder_that_cannot_be_made_stops_nothing(folder):
    folder.write_text("a file")
    assert ".entry" in build().get_assembly()


def test_a_full_folder_stops_nothing(folder, monkeypatch):
    def full(*arguments):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "replace", full)
    assert ".entry" in build().get_assembly()
    assert not list(folder.iterdir())


def test_a_disabled_cache_stores_nothing(folder):
    tilebridge.disable_cache()
    try:
        build()
    finally:
        tilebridge.enable_cache()
    assert not folder.exists()


def test_the_oldest_kernels_go_when_the_folder_is_full(folder, monkeypatch):
    monkeypatch.setenv("TILEBRIDGE_CACHE_MB", "1")
    folder.mkdir(exist_ok=True)
    for age, name in enumerate(["notes.kernel", f"{'a' * 64}.tuning", f"{'b' * 64}.kernel", f"{'c' * 64}.kernel"]):
        (folder / name).write_bytes(bytes(600_000 if name[0] != "a" else 10))
        os.utime(folder / name, (age, age))
    trim(environment.cache_limit())
    assert sorted(path.name[0] for path in folder.iterdir()) == ["a", "c", "n"]


def test_a_file_that_others_may_write_is_a_miss(folder):
    cache.write(name := f"{'a' * 64}.tuning", b"content")
    assert cache.read(name) == b"content" and (folder / name).stat().st_mode & 0o077 == 0
    (folder / name).chmod(0o666)
    assert cache.read(name) == b""


def test_a_process_killed_while_it_writes_leaves_a_working_cache(folder):
    code = "from tests.runtime.kernels import add_one; print(len(add_one.with_target('cuda:sm_80')(8).get_assembly()))"
    dying = "import os; os.replace = lambda draft, path: (os.truncate(draft, 99), os.kill(os.getpid(), 9)); "
    runs = [subprocess.run([sys.executable, "-B", "-c", text], capture_output=True) for text in (dying + code, code)]
    assert [run.returncode for run in runs] == [-9, 0]
    assert sorted(path.suffix for path in folder.iterdir()) == [".kernel", ".tmp"]
