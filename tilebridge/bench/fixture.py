"""The pytest plugin. `tile_benchmark(workload)` checks a workload, and times it under pytest-benchmark.

pytest imports this in every project, so all that is heavy is imported on use.
"""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from tilebridge.bench.method import Race
    from tilebridge.bench.results import Result
    from tilebridge.bench.workload import Workload

_RESULTS = pytest.StashKey["list[Result]"]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("tilebridge")
    group.addoption("--tilebridge-json", type=Path, help="Save tile_benchmark's results for `tilebridge bench report`.")
    group.addoption("--tilebridge-tilelang", action="store_true", help="Add TileLang as a peer of tile_benchmark.")


class TileBenchmark:
    def __init__(self, request: pytest.FixtureRequest) -> None:
        self._request = request
        self._elapsed = 0.0

    def __call__(self, workload: Workload, target: str | None = None, language: str | None = None) -> Result:
        """pytest-benchmark records our time in one language, by default `tile` where the workload has that source."""
        __tracebackhide__ = True
        from tilebridge.bench.contenders import LANGUAGES, TILELANG
        from tilebridge.bench.method import Race
        from tilebridge.bench.runner import Runner
        from tilebridge.bench.settings import Settings
        from tilebridge.bench.sites import Site
        from tilebridge.runtime.cluster import exclusive

        language = language or ("tile" if workload.configs else "triton")
        if language not in LANGUAGES or workload.clock not in ("device", "launch"):
            pytest.fail(f"tile_benchmark takes the languages {', '.join(LANGUAGES)}, and the clocks device and launch")
        settings, site = Settings(languages=[language]), Site.of(target)
        peers = [TILELANG] * self._request.config.getoption("tilebridge_tilelang")
        runners = {peer: Runner(settings, site, peer) for peer in ("", *peers)}
        for runner in runners.values():
            runner.add(workload, quick=False)
        with exclusive(site.device) if site.device and site.timed else contextlib.nullcontext():
            race = Race(workload.name, runners.pop(""), runners)
            row = race.result.rows[0]
            if site.timed and row.ours and not row.failed:
                self._time(race, row.contender)
        self._keep(race.result)
        if row.failed or not row.ours:
            pytest.fail("\n".join(race.result.failures) or f"{workload.name} has no {language} source that can run")
        if site.device is None:
            pytest.skip(f"{workload.name} compiles for {site.destination.name}, but there is no device to check it on")
        return race.result

    def device_clock(self) -> float:
        """Advances only by what the device's timer measured."""
        return self._elapsed

    def _time(self, race: Race, contender: str) -> None:
        from tilebridge.bench.method import ROUNDS

        def turn() -> None:
            self._elapsed += race.round()[contender]

        if self._elapsed:
            pytest.fail("pytest-benchmark records one time for each test, so parametrise the test instead")
        node = self._request.node
        given: Any = marker.kwargs if (marker := node.get_closest_marker("benchmark")) else {}
        node.add_marker(pytest.mark.benchmark(**{**given, "timer": self.device_clock}), append=False)
        benchmark = self._request.getfixturevalue("benchmark")
        benchmark.pedantic(turn, rounds=ROUNDS)
        benchmark.extra_info.update(race.result.machine, ratios=race.result.ratios)

    def _keep(self, result: Result) -> None:
        from tilebridge.bench.results import save

        config = self._request.config
        config.stash.setdefault(_RESULTS, []).append(result)
        if path := config.getoption("tilebridge_json"):
            save(config.invocation_params.dir / path, config.stash[_RESULTS])


@pytest.fixture
def tile_benchmark(request: pytest.FixtureRequest) -> TileBenchmark:
    """Checks a tilebridge `Workload` and its peers, and times them on the device's clock."""
    if "benchmark" in request.fixturenames:
        pytest.fail("tile_benchmark gives pytest-benchmark its own timer, so the test cannot take `benchmark` too")
    return TileBenchmark(request)


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    if results := config.stash.get(_RESULTS, None):
        from tilebridge.bench.tables import progress

        terminalreporter.section("tilebridge beside its peers")
        for result in sorted(results, key=lambda each: min(each.ratios.values(), default=float("inf"))):
            terminalreporter.line(progress(result))
