"""Timing kernels, and checking them against a reference."""

from tilebridge.runtime.profiler import Profiler, TensorSupplyType, do_bench

__all__ = ["Profiler", "TensorSupplyType", "do_bench"]
