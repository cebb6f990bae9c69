import importlib.util
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.backends.cuda import fake_driver

SCENARIOS = [
    "arguments_are_packed",
    "empty_and_oversized_grids",
    "threads_share_a_kernel",
    "each_device_gets_its_own_code",
    "older_code_runs_on_a_newer_device",
    "memory_is_copied_and_freed",
    "events_time_the_launch_alone",
    "a_fault_is_reported_once",
    "unused_modules_are_unloaded",
    "no_device",
]


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    if sys.platform != "linux" or not shutil.which("cc") or not importlib.util.find_spec("cuda"):
        pytest.skip("the stand-in driver needs Linux, a C compiler and cuda-bindings")
    return fake_driver.build(tmp_path_factory.mktemp("driver"))


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_against_the_stand_in_driver(library, scenario):
    script = Path(__file__).with_name("driver_scenarios.py")
    result = subprocess.run([sys.executable, script, scenario, library], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
