"""Runs a port on the inputs that were recorded, and compares what it leaves with what the original left."""

from __future__ import annotations

import runpy
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from tilebridge.core.errors import InternalError
from tilebridge.frontends.triton.porting.modules import Port, module_text
from tilebridge.frontends.triton.porting.recording import Record
from tilebridge.runtime import arrays
from tilebridge.runtime.comparison import Tolerance
from tilebridge.runtime.kernel import JITKernel

_TOLERANCES = {8: 0.13, 16: 1e-2, 32: 1e-4, 64: 1e-9}
"""By the bits of a float. Sums may be taken in another order."""


def compiled_port(port: Port, target: str) -> JITKernel:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "port.py")
        path.write_text(module_text([port], "Triton"), encoding="utf-8")
        factory = runpy.run_path(str(path))[port.name]
        return JITKernel(factory.trace(), target, factory.options)


def check(port: Port, record: Record) -> str:
    """Says what was compared, or raises."""
    where = record.destination
    kernel, tensors = compiled_port(port, where.name), dict(record.before)
    device = record.compiled.variant.device
    if device and arrays.memory_of(device):
        tensors = {
            at: each if arrays.is_torch(each) else arrays.to_device(each, where.name) for at, each in tensors.items()
        }
    before = {at: arrays.on_host(each).tobytes() for at, each in record.before.items()}
    kernel(*(tensors.get(at, record.numbers[at]) for at in port.positions))
    written: list[Any] = [
        (p, at) for p, at in zip(kernel.signature.parameters, port.positions, strict=True) if p.written
    ]
    for param, at in written:
        ours, theirs = arrays.on_host(tensors[at]), arrays.on_host(record.after[at])
        limit = _TOLERANCES[param.dtype.bits] if param.dtype.is_float else 0
        sizes = np.abs(theirs.astype(np.float64))
        sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
        scale = float(np.median(sizes)) if sizes.size else 0
        if mismatch := Tolerance(limit, limit * scale, 0).mismatch(param.name, ours, theirs):
            hint = "If the order of its atomics decides the result, then the two need not agree."
            raise InternalError(f"the port differs from the original: {mismatch}", record.compiled.span, hint)
    if all(before[at] == arrays.on_host(record.after[at]).tobytes() for _, at in written):
        return f"is not checked: the launch on {where.name} changed nothing"
    return f"agrees with the original on {where.name} in {', '.join(param.name for param, _ in written)}"
