"""The conformance kit: runs each feature on a target, and compares the values with NumPy's.

In a plugin's own tests:

    @pytest.mark.parametrize("feature", conformance.FEATURES, ids=str)
    def test_feature(feature):
        conformance.require(feature, "acme")
"""

from tilebridge.conformance.catalogue import FEATURES, Feature
from tilebridge.conformance.verdicts import Outcome, Verdict, check, device_for, require

__all__ = ["FEATURES", "Feature", "Outcome", "Verdict", "check", "device_for", "require"]
