"""Runs the examples, checks them against NumPy, and shows what the compiler chose for two of them."""

from __future__ import annotations

import functools
import importlib.util
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from rich.console import Console

from tilebridge.core.errors import TargetError
from tilebridge.plugins.devices import HOST
from tilebridge.runtime import destinations
from tilebridge.runtime.arrays import DeviceArray, to_device
from tilebridge.runtime.kernel import JITKernel

_EXAMPLES = ("elementwise", "softmax", "rmsnorm", "gemm", "split_k", "attention")
_EXPLAINED = ("gemm", "attention")
_GPUS = ("cuda:sm_90a", "hip:gfx942")
"""With no GPU, a kernel of each frontend is compiled for these."""


def _report(name: str, run: Callable[[], DeviceArray], expected: Any, tolerance: float, console: Console) -> bool:
    start = time.perf_counter()
    result = run().numpy().astype(np.float32)
    seconds, error = time.perf_counter() - start, np.abs(result - expected).max()
    right = bool(np.allclose(result, expected, tolerance, tolerance))
    verdict = "matches NumPy" if right else "IS WRONG"
    line = f"{name:12} {verdict}: largest error {error:.1e}, compiled and run in {seconds:.2f} s"
    console.print(line, style="green" if right else "red", soft_wrap=True)
    return right


def _run_triton(target: str, console: Console) -> tuple[bool, JITKernel]:
    from tilebridge.cli.demo_triton import axpy
    from tilebridge.frontends.triton.bridge import from_triton

    x, y = np.random.default_rng(0).random((2, 5000), np.float32)
    arrays, kernels = [to_device(array, target) for array in (x, y, np.zeros_like(x))], []

    def run() -> DeviceArray:
        kernels.append(from_triton(axpy, target)[(5,)](*arrays, 2.0, len(x), BLOCK=1024).latest)
        return arrays[2]

    return _report("Triton axpy", run, 2 * x + y, 1e-5, console), kernels[0]


def _compile_for_gpus(kernel: JITKernel, console: Console) -> None:
    for target in _GPUS:
        try:
            image = JITKernel(kernel.program, target, kernel.options).variant.artifact.binary.image
            console.print(f"{kernel.program.name} compiles for {target}: {len(image)} bytes, not run", soft_wrap=True)
        except TargetError as error:
            console.print(f"Not compiled for {target}: {error.message}. {error.hint}", soft_wrap=True)


def run_demo(target: str | None, console: Console) -> bool:
    """Whether every result was right."""
    destination, device = destinations.select(target, None)
    console.print(f"Running on {device.name}, as the target {destination.name}.\n", style="bold")
    verdicts, kernels = [], {}
    for name in _EXAMPLES:
        example, inputs, expected, tolerance = importlib.import_module(f"tilebridge.examples.{name}").case()
        kernel = kernels[name] = JITKernel(example.program, destination.name, example.options)
        run = functools.partial(kernel, *(to_device(array, destination.name) for array in inputs))
        verdicts.append(_report(name, run, expected, tolerance, console))
    portable = [kernels["gemm"]]
    if importlib.util.find_spec("triton"):
        right, kernel = _run_triton(destination.name, console)
        verdicts, portable = [*verdicts, right], [*portable, kernel]
    else:
        console.print("For a Triton kernel too: pip install 'tilebridge[triton]'.")
    for kernel in portable if device.place == HOST else ():
        _compile_for_gpus(kernel, console)
    for name in _EXPLAINED:
        console.print(f"\n{kernels[name].explain()}", soft_wrap=True)
    return all(verdicts)
