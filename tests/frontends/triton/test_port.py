"""`tilebridge port`."""

import runpy
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tilebridge

SIM = "sim:cuda:sm_90a"
SCRIPT = """
import numpy as np
import triton
import triton.language as tl


@triton.jit
def centre(x, y, width, BLOCK: tl.constexpr, HALVE: tl.constexpr):
    column = tl.arange(0, BLOCK)
    row = tl.load(x + tl.program_id(0) * width + column, column < width, 0.0)
    centred = row - tl.sum(row) / width
    tl.store(y + tl.program_id(0) * width + column, centred / 2 if HALVE else centred, column < width)


@triton.jit
def product(a, b, c, m, k, ROWS: tl.constexpr):
    rows, columns, inner = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)) % m, tl.arange(0, 16), tl.arange(0, 32)
    total = tl.zeros((ROWS, 16), tl.float32)
    for step in range(tl.cdiv(k, 32)):
        at = step * 32 + inner
        left = tl.load(a + rows[:, None] * k + at, at < k, 0.0)
        total = tl.dot(left, tl.load(b + at[:, None] * 16 + columns, at[:, None] < k, 0.0), total)
    tl.store(c + rows[:, None] * 16 + columns, total)


if __name__ == "__main__":
    random = np.random.default_rng(0)
    x, a, b = (random.standard_normal(shape).astype("f2") for shape in ((3, 50), (256, 64), (64, 16)))
    centre[(3,)](x.astype("f4"), np.zeros((3, 50), "f4"), 50, BLOCK=64, HALVE=True)
    product[(4,)](a, b, np.zeros((256, 16), "f4"), 256, 64, ROWS=64)
"""


def port(*arguments):
    command = [sys.executable, "-c", "from tilebridge.cli.main import main; main()", "port", "--target", SIM]
    return subprocess.run([*command, *map(str, arguments)], capture_output=True, text=True, check=False)


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    path = tmp_path_factory.mktemp("port") / "kernels.py"
    path.write_text(SCRIPT)
    result = port(path)
    assert result.stdout.count("agrees with the original") == 2, result.stderr
    return path


@pytest.fixture
def ported(script, monkeypatch):
    monkeypatch.setenv("TILEBRIDGE_TARGET", SIM)
    return runpy.run_path(script.with_name("kernels_tile.py"))


def test_a_port_takes_other_sizes_and_other_constants(ported, normal):
    x, y = normal(5, 101), normal(505)
    ported["centre"](BLOCK=128)(x.ravel(), y, 101, 5)
    assert_allclose(y.reshape(5, 101), (x - x.mean(1, keepdims=True)) / 2, atol=1e-5)
    with pytest.raises(AssertionError):
        ported["centre"](BLOCK=4096)


def test_a_ported_product_is_pipelined_and_asserts_what_it_relies_on(ported, normal, script):
    a, b, c = normal(128, 40, dtype=np.float16), normal(40, 16, dtype=np.float16), normal(128 * 16)
    kernel = ported["product"]()
    kernel(a.ravel(), b.ravel(), c, 128, 40, 2)
    assert_allclose(c.reshape(128, 16), a.astype(np.float32) @ b.astype(np.float32), atol=1e-3)
    assert "TMA load" in kernel.explain()
    text = script.with_name("kernels_tile.py").read_text()
    assert all(word in text for word in ("T.Pipelined", "T.copy(", "T.gemm(left", "T.reduce_sum(row", "HALVE=True"))
    with pytest.raises(tilebridge.TileError, match="does not cover these sizes"):
        kernel(a.ravel(), b.ravel(), c, 100, 40, 2)


def test_a_signature_stands_in_for_the_script_and_nothing_is_overwritten(script, tmp_path):
    output = tmp_path / "mine.py"
    output.write_text("mine")
    arguments = [f"{script}:centre", "--grid", "2", "x=fp32[2,9]", "y=fp32[18]", "width=9", "BLOCK=16", "HALVE=False"]
    assert port(*arguments, "-o", output).returncode == port(*arguments, "-o", script, "--force").returncode == 1
    assert (output.read_text(), script.read_text()) == ("mine", SCRIPT)
    assert port(*arguments, "-o", output, "--force").returncode == 0
    assert "def centre(BLOCK=16" in output.read_text()


def test_a_port_does_not_compute_data_exactly_where_triton_wraps(tmp_path, monkeypatch):
    path = tmp_path / "mix.py"
    path.write_text(
        "import triton\nimport triton.language as tl\n\n@triton.jit\ndef mix(out, seed):\n"
        '    """Scatters the lanes."""\n    i = tl.arange(0, 8)\n    tl.store(out + i, i * seed % 1000)\n'
    )
    assert port(f"{path}:mix", "--grid", "1", "out=i32[8]", "seed=5").returncode == 0
    monkeypatch.setenv("TILEBRIDGE_TARGET", SIM)
    mix, out = runpy.run_path(tmp_path / "mix_tile.py")["mix"], np.zeros(8, np.int32)
    mix()(out, 999, 1)
    assert (out.tolist(), mix.__doc__) == ([i * 999 % 1000 for i in range(8)], "Scatters the lanes.")
    with pytest.raises(tilebridge.TileError, match="does not cover"):
        mix()(out, 1_000_000_007, 1)


def test_a_signature_that_checks_nothing_or_overruns_is_reported(script, tmp_path):
    arguments = [f"{script}:centre", "--grid", "1", "x=fp32[9]", "y=fp32[9]", "BLOCK=16", "HALVE=False"]
    assert "changed nothing" in port(*arguments, "width=0", "-o", tmp_path / "idle.py").stdout
    assert "out of bounds" in port(*arguments, "width=16", "-o", tmp_path / "far.py").stderr
