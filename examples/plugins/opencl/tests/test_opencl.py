import pytest

import tilebridge
from tilebridge import conformance


@pytest.fixture(autouse=True)
def device():
    import tilebridge_opencl  # noqa: F401  (a broken install must fail, not skip)

    try:
        conformance.device_for("opencl")
    except tilebridge.TileError as error:
        pytest.skip(str(error))


@pytest.mark.parametrize("feature", conformance.FEATURES, ids=str)
def test_feature(feature):
    outcome = conformance.require(feature, "opencl")
    if outcome.verdict == "skipped":
        pytest.skip(outcome.detail)
