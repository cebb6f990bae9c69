import os
import subprocess
import sys

import pytest

SOURCE = """
import tilebridge.language as T
from neighbour import FACTOR

def scale(n, dtype="int32"):
    @T.prim_func
    def main(X: T.Tensor((n,), dtype)):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(n):
                X[i] = X[i] * FACTOR
    return main
"""


@pytest.fixture
def command(tmp_path):
    folder = tmp_path / "my [kernels]"
    folder.mkdir()
    (folder / "k.py").write_bytes(SOURCE.replace("\n", "\r\n").encode("utf-8-sig"))
    (folder / "neighbour.py").write_text("FACTOR = 12345")

    def command(*arguments):
        code = "from tilebridge.cli.main import main; main()"
        environment = os.environ | {"COLUMNS": "200"}
        return subprocess.run(
            [sys.executable, "-c", code, *arguments], cwd=tmp_path, env=environment, capture_output=True, text=True
        )

    return command


def test_demo(command):
    result = command("demo")
    assert (result.returncode, result.stdout.count("matches NumPy")) == (0, 7), result.stderr
    assert result.stdout.count("compiles for") in (0, 4)


def test_targets(command):
    output = command("targets").stdout
    assert all(name in output for name in ("cuda:sm_75", "cuda:sm_90a", "wgmma", "sim:TARGET"))


@pytest.mark.parametrize(
    ("emit", "text"),
    [
        ("passes", "after lower_tiles"),
        ("ir", "T.Tensor([40], T.int64)"),
        ("source", "__global__"),
        ("asm", ".target sm_89"),
        ("explain", "registers"),
    ],
)
def test_compile(command, emit, text):
    result = command(
        "compile", "my [kernels]/k.py:scale", "40", "dtype=int64", "--target", "cuda:sm_89", "--emit", emit
    )
    assert text in result.stdout, result.stderr
    assert emit == "explain" or "12345" in result.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.py:scale"], "there is no file absent.py"),
        (["my [kernels]/k.py"], "Write FILE:KERNEL"),
        (["my [kernels]/k.py:other"], "defines no other"),
        (["my [kernels]/k.py:scale"], "scale is missing 'n'"),
        (["my [kernels]/k.py:scale", "n=4", "--target", "cuda:sm_1"], "unknown target"),
    ],
)
def test_a_mistake_gets_a_message_and_no_traceback(command, arguments, message):
    result = command("compile", *arguments)
    assert result.returncode == 1
    assert message in result.stderr
    assert "Traceback" not in result.stderr


SCRIPT = """
from __future__ import annotations
import sys
import numpy as np
import tilelang
import tilelang.language as T
from tilelang.autotuner import *
from tilelang.carver.arch import CUDA
from tilelang.jit import JITKernel
from tvm import DataType, tirx

@autotune(configs=[{"threads": 32}])
@tilelang.jit(out_idx=[0])
def größe(n, threads):
\t@T.prim_func
\tdef main(Ω: T.Tensor((n,), "int32")):
\t\twith T.Kernel(1, threads=threads):
\t\t\tfor i in T.Parallel(n):
\t\t\t\tΩ[i] = i * tirx.const(DataType("float16").bits, "int32")
\treturn main

kernel = größe(3, 64)
print(kernel(), sys.argv[1:], isinstance(kernel, JITKernel))
CUDA("cuda")
"""


def test_run_takes_a_tilelang_script_as_it_was_saved(command, tmp_path):
    (tmp_path / "my [kernels]" / "é.py").write_bytes(SCRIPT.replace("\n", "\r\n").encode("utf-8-sig"))
    result = command("run", "--target", "sim:cuda:sm_80", "my [kernels]/é.py", "--target", "-x")
    assert result.stdout == "[ 0 16 32] ['--target', '-x'] True\n", result.stderr
    assert "tilelang.carver.arch.CUDA is not supported" in result.stderr and "é.py:24" in result.stderr


def test_clearing_the_cache_leaves_other_files(command, tmp_path, monkeypatch):
    monkeypatch.setenv("TILEBRIDGE_CACHE_DIR", str(folder := tmp_path / "cache"))
    command("compile", "my [kernels]/k.py:scale", "n=40", "--target", "cuda:sm_80", "--emit", "asm")
    (folder / "mine.kernel").write_text("kept")
    assert "1 kernels, 0 tuning results" in command("cache", "info").stdout
    assert command("cache", "clear").stdout == "Removed 1 files.\n"
    assert [path.name for path in folder.iterdir()] == ["mine.kernel"]


SPAWNING = """
import multiprocessing
import tilelang.language as T

def child():
    print(T.prim_func.__module__.partition(".")[0])

if __name__ == "__main__":
    (process := multiprocessing.get_context("spawn").Process(target=child)).start()
    process.join()
"""


def test_run_redirects_spawned_children(command, tmp_path):
    (tmp_path / "spawning.py").write_text(SPAWNING)
    result = command("run", "spawning.py")
    assert (result.stdout, result.stderr) == ("tilebridge\n", "")
