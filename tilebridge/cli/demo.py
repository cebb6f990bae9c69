"""Runs the examples, checks them against NumPy, and shows what the compiler chose for two of them."""

from __future__ import annotations

import importlib
import time

import numpy as np
from rich.console import Console

from tilebridge.runtime import destinations
from tilebridge.runtime.arrays import to_device
from tilebridge.runtime.kernel import JITKernel

_EXAMPLES = ("elementwise", "softmax", "rmsnorm", "gemm", "split_k", "attention")
_EXPLAINED = ("gemm", "attention")


def run_demo(target: str | None, console: Console) -> bool:
    """Whether every result was right."""
    destination, device = destinations.select(target, None)
    console.print(f"Running on {device.name}, as the target {destination.name}.\n", style="bold")
    all_right, explanations = True, []
    for name in _EXAMPLES:
        example, inputs, expected, tolerance = importlib.import_module(f"tilebridge.examples.{name}").case()
        kernel = JITKernel(example.program, destination.name, example.options)
        start = time.perf_counter()
        result = kernel(*(to_device(array, destination.name) for array in inputs)).numpy().astype(np.float32)
        seconds = time.perf_counter() - start
        right = bool(np.allclose(result, expected, tolerance, tolerance))
        all_right &= right
        verdict = "matches NumPy" if right else "IS WRONG"
        error = np.abs(result - expected).max()
        line = f"{name:12} {verdict}: largest error {error:.1e}, compiled and run in {seconds:.2f} s"
        console.print(line, style="green" if right else "red", soft_wrap=True)
        if name in _EXPLAINED:
            explanations.append(kernel.explain())
    for explanation in explanations:
        console.print(f"\n{explanation}", soft_wrap=True)
    return all_right
