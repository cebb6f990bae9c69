"""The examples whose blocks cooperate, under several schedules and with more blocks than run at once."""

import runpy
from pathlib import Path

import numpy as np
import pytest

from tilebridge.backends import sim

EXAMPLES = sorted((Path(__file__).parents[1] / "examples" / "atomics").glob("[!_]*.py"))
LARGE = {
    "attention_backward": {"heads": 24, "length": 1024, "depth": 128, "causal": False},
    "histogram": {"length": 3_000_001},
    "look_back_scan": {"length": 3_000_001},
    "message_passing": {"stations": 6000},
    "spin_lock": {"rows": 3000},
    "work_queue": {"jobs": 5000},
}


def check(run, path, **sizes):
    kernel, arguments, expected = runpy.run_path(str(path))["case"](**sizes)
    run(kernel, *arguments)
    if path.stem == "attention_backward":
        np.testing.assert_allclose(arguments[-3:], expected, rtol=5e-3, atol=5e-3)
    else:
        np.testing.assert_array_equal(arguments[-1], expected)


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
@pytest.mark.parametrize("schedule", [{}, {"seed": 1}, {"seed": 2, "resident_threads": 1}], ids=str)
def test_result_matches_numpy(run, path, schedule):
    with sim.configure(**schedule):
        check(run, path)


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
@pytest.mark.parametrize("target", [pytest.param("cuda", marks=pytest.mark.gpu)])
def test_with_more_blocks_than_a_gpu_holds(run, target, path):
    check(run, path, **LARGE[path.stem])


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
@pytest.mark.filterwarnings("ignore::tilebridge.runtime.destinations.SimulatorWarning")
def test_runs_as_a_script_on_the_device_present(path, capsys):
    runpy.run_path(str(path), run_name="__main__")
    assert "matches NumPy" in capsys.readouterr().out
