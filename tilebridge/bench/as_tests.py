"""The installed workloads as pytest-benchmark tests: `pytest --pyargs tilebridge.bench.as_tests`."""

import pytest

from tilebridge.bench.fixture import TileBenchmark
from tilebridge.bench.runner import Runner
from tilebridge.bench.settings import Settings
from tilebridge.bench.workload import Workload

_CASES = [
    pytest.param(workload, language, id=f"{name}-{language}")
    for name, workload in Runner.of_suite(Settings(), None, "").workloads.items()
    for language, configs in (("tile", workload.configs), ("triton", workload.triton))
    if configs and workload.clock in ("device", "launch")
]


@pytest.mark.parametrize(("workload", "language"), _CASES)
def test_workload(tile_benchmark: TileBenchmark, workload: Workload, language: str) -> None:
    tile_benchmark(workload, language=language)
