"""Kernels whose source is in no file."""

import linecache
import os
import pty
import subprocess
import sys

import numpy as np

SOURCE = """import numpy as np, tilebridge, tilebridge.language as T
@tilebridge.jit(target="sim:cuda:sm_80")
def triple(X):
    X: T.Tensor((2,), "int32")
    with T.Kernel(1, threads=32):
        for i in T.Parallel(2):
            X[i] *= 3

triple(x := np.int32([5, 7]))
print("sum", x.sum())
"""


def test_a_notebook_cell():
    linecache.cache["<cell 1>"] = len(SOURCE), None, SOURCE.splitlines(keepends=True), "<cell 1>"
    exec(compile(SOURCE, "<cell 1>", "exec"), scope := {"__name__": "__main__"})
    assert np.array_equal(scope["x"], [15, 21])


def test_the_command_line():
    assert subprocess.run([sys.executable, "-c", SOURCE], capture_output=True, text=True).stdout == "sum 36\n"


def test_the_prompt(tmp_path):
    ours, theirs = pty.openpty()
    environment = os.environ | {"HOME": str(tmp_path), "PYTHON_BASIC_REPL": "1", "TERM": "dumb"}
    with subprocess.Popen(
        [sys.executable, "-q"], stdin=theirs, stdout=theirs, stderr=theirs, env=environment
    ) as python:
        os.write(ours, f"{SOURCE}exit()\n".encode())
        python.wait(60)
    assert b"sum 36" in os.read(ours, 1 << 16)
