"""The names of the compilers in a race. Any other contender is a library that a workload names."""

OURS = "tilebridge"
BRIDGED = "tilebridge from Triton"
TRITON = "Triton"
INTERPRETER = "Triton interpreter"
TILELANG = "TileLang"

LANGUAGES = {"tile": OURS, "triton": BRIDGED}
"""Our own contender for each source language."""
OWN = tuple(LANGUAGES.values())
BASE = "base"
"""Our own kernel for another workload, which is no peer."""
