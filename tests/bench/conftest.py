import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

SCENARIOS = str(Path(__file__).with_name("user_scenarios.py"))


class Bench:
    """The command, run in a folder of its own."""

    def __init__(self, folder):
        self.folder = folder
        self.notes = folder / "notes"
        self.notes.mkdir()
        self.scenarios = SCENARIOS
        own = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_XDIST")}
        self.environment = {**own, "BENCH_NOTES": str(self.notes), "TMPDIR": str(folder)}
        self.started = []

    def spawn(self, *command, **environment):
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        process = subprocess.Popen(command, cwd=self.folder, env=self.environment | environment, **streams)
        self.started.append(process)
        return process

    def start(self, *arguments):
        return self.spawn(sys.executable, "-c", "from tilebridge.cli.main import main; main()", "bench", *arguments)

    def __call__(self, *arguments):
        process = self.start(*arguments)
        text = process.communicate()[0]
        assert "Traceback" not in text
        return process.returncode, text

    @staticmethod
    def until(condition):
        deadline = time.monotonic() + 120
        while not (found := condition()):
            assert time.monotonic() < deadline
            time.sleep(0.1)
        return found

    def processes(self, workload):
        """The parent and the process that ran it, for each time that one did."""
        return [tuple(map(int, each.name.split(".")[1:])) for each in self.notes.glob(f"{workload}.*")]


@pytest.fixture
def bench(tmp_path):
    yield (found := Bench(tmp_path))
    for process in found.started:
        process.kill()
        process.wait()
        process.stdout.close()
