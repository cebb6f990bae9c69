"""A device's roofline, measured with PyTorch's copy and its vendor library's matrix product."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

import torch

from tilebridge.bench.results import Result
from tilebridge.bench.workload import Tensor
from tilebridge.plugins.devices import HOST, Device
from tilebridge.runtime import arrays
from tilebridge.runtime.profiler import measure


@functools.cache
def _bandwidth(device: Device) -> float:
    size = 1 << (27 if device.place == HOST else 29)
    source, copy = torch.ones(2, size // 4, device=arrays.torch_device(device.place))
    return 2 * size / min(measure(lambda: copy.copy_(source), device, 5))


@functools.cache
def _arithmetic(device: Device, dtype: str) -> float:
    n, where = 1024 if device.place == HOST else 8192, arrays.torch_device(device.place)
    a, b = torch.randn(2, n, n, device=where).to(getattr(torch, dtype))
    one = torch.ones((), device=where)

    def multiply() -> Tensor:
        if a.element_size() > 1:
            return a @ b
        return torch._scaled_mm(a, b.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True)

    try:
        return 2 * n**3 / min(measure(multiply, device, 5))
    except RuntimeError:  # The library has no product of this dtype.
        return 0


def peaks(
    result: Result, tensors: Sequence[Tensor], device: Device, given: Mapping[str, float], probe: bool
) -> tuple[float, float]:
    """FLOP/s in the narrowest floating-point dtype of the inputs, and bytes per second. 0 is unknown or not needed."""
    floats = [each for each in tensors[:-1] if each.is_floating_point()] or tensors[-1:]
    dtype = str(min(floats, key=lambda each: each.element_size()).dtype).removeprefix("torch.")
    flops = result.flops and (given.get(dtype) or (_arithmetic(device, dtype) if probe else 0))
    return flops, result.bytes and (given.get("bytes") or (_bandwidth(device) if probe else 0))
