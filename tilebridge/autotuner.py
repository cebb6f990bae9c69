"""Choosing a kernel's parameters by timing them."""

from tilebridge.runtime.autotune import AutoTuner, AutotuneResult, autotune, get_autotune_inputs, set_autotune_inputs
from tilebridge.runtime.trials import TuningError, TuningWarning

__all__ = [
    "AutoTuner",
    "AutotuneResult",
    "TuningError",
    "TuningWarning",
    "autotune",
    "get_autotune_inputs",
    "set_autotune_inputs",
]
