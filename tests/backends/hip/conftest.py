import pytest

from tilebridge.backends.hip.targets import TARGETS


@pytest.fixture(params=list(TARGETS))
def arch(request):
    return request.param


@pytest.fixture
def both_ways(arch, stand_in, monkeypatch):
    """`for run in both_ways():` makes the simulator the default target, and then the harness."""
    from tests.backends.hip import harness

    def ways():
        monkeypatch.setenv("TILEBRIDGE_TARGET", f"sim:hip:{arch}")
        yield lambda kernel, *arguments: kernel(*arguments)
        monkeypatch.setenv("TILEBRIDGE_TARGET", f"hip:{arch}")
        yield harness.run

    return ways
