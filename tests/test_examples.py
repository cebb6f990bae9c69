"""Every example gives NumPy's result, at even sizes and at ragged ones."""

import runpy
from pathlib import Path

import numpy as np
import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"
# The tests of PyTorch run `training`.
NAMES = sorted({path.stem for path in EXAMPLES.glob("[!_]*.py")} - {"training"})

CASES = [
    ("elementwise", {"length": 4096}),
    ("elementwise", {"length": 1}),
    ("elementwise", {"length": 5003}),
    ("softmax", {"rows": 3, "columns": 4096}),
    ("softmax", {"rows": 5, "columns": 229}),
    ("softmax", {"rows": 2, "columns": 1}),
    ("rmsnorm", {"rows": 4, "columns": 2048}),
    ("rmsnorm", {"rows": 7, "columns": 333}),
    ("gemm", {"m": 128, "n": 256, "k": 320}),
    ("gemm", {"m": 130, "n": 72, "k": 200}),
    ("gemm", {"m": 1, "n": 131, "k": 67}),
    ("split_k", {"m": 64, "n": 128, "k": 512, "splits": 2}),
    ("split_k", {"m": 70, "n": 50, "k": 333, "splits": 4}),
    ("attention", {"heads": 1, "queries": 128, "keys": 384, "depth": 128, "causal": False}),
    ("attention", {"heads": 1, "queries": 256, "keys": 256, "causal": True}),
    ("attention", {"batch": 2, "heads": 1, "queries": 50, "keys": 203, "causal": False}),
    ("attention", {"queries": 131, "keys": 203, "causal": True}),
    ("attention", {"heads": 1, "queries": 1, "keys": 1, "causal": True}),
]


def test_every_example_has_cases():
    assert sorted({name for name, _ in CASES}) == NAMES


@pytest.mark.parametrize(("name", "sizes"), CASES, ids=[f"{n}-{'x'.join(map(str, s.values()))}" for n, s in CASES])
def test_result_matches_numpy(run, name, sizes):
    kernel, inputs, expected, tolerance = runpy.run_path(str(EXAMPLES / f"{name}.py"))["case"](**sizes)
    np.testing.assert_allclose(run(kernel, *inputs).astype(np.float32), expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.filterwarnings("ignore::tilebridge.runtime.destinations.SimulatorWarning")
def test_runs_as_a_script_on_the_device_present(name, capsys):
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert "matches NumPy" in capsys.readouterr().out
