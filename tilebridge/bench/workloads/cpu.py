"""Float32 workloads sized for a processor, beside NumPy, PyTorch and Triton's interpreter."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

import numpy as np
import torch
from torch.nn import functional

from tilebridge.bench import catalogue
from tilebridge.bench.workload import Tensor, Workload

_TILE, _TRITON = "tilebridge.bench.kernels.cpu", "tilebridge.bench.kernels.cpu_triton"
_PRODUCTS = (
    (1024, 1024, 1024),
    (2048, 2048, 2048),
    (1000, 1000, 1000),
    (509, 1021, 757),
    (61, 2039, 1031),
    (127, 127, 127),
)
_ROWS = ((4096, 4096), (512, 1024), (1009, 1531), (20011, 67), (7, 50021))
_TILES = [{"tile": tile} for tile in ((64, 128, 64), (128, 128, 64), (128, 256, 64), (256, 256, 64))]


def _gemm(m: int, n: int, k: int) -> Workload:
    """Triton 3.6's interpreter cannot run its loop with NumPy 2.4."""
    return Workload(
        f"cpu-gemm-{m}x{n}x{k}",
        f"{_TILE}:gemm",
        {"M": m, "N": n, "K": k},
        lambda: [torch.randn(m, k), torch.randn(k, n), torch.empty(m, n)],
        lambda a, b, _: a.double() @ b.double(),
        _TILES,
        triton=_TILES[:3],
        triton_kernel=f"{_TRITON}:gemm",
        libraries={"NumPy": lambda a, b, c: np.matmul(a.numpy(), b.numpy(), out=c.numpy())},
        flops=2 * m * n * k,
        tolerance=1e-5,
        host=True,
    )


def _rows(kernel: str, rows: int, width: int) -> Workload:
    """Where PyTorch can write to a given tensor it does, as the kernels do."""
    gains = int(kernel == "rms_norm")

    def operation(x: Tensor, second: Tensor, *_: Tensor) -> Tensor:
        return functional.rms_norm(x, second.shape, second, 1e-6) if gains else torch.softmax(x, 1, out=second)

    return Workload(
        f"cpu-{kernel}-{rows}x{width}",
        f"{_TILE}:{kernel}",
        {"rows": rows, "width": width},
        lambda: [torch.randn(rows, width), *[torch.randn(width)] * gains, torch.empty(rows, width)],
        lambda *tensors: operation(*(each.double() for each in tensors)),
        triton=[{}],
        triton_kernel=f"{_TRITON}:{kernel}",
        libraries={"PyTorch": operation},
        bytes=8 * rows * width,
        tolerance=1e-5,
        host=True,
        interpret=rows < 1000,
    )


def workloads(quick: bool) -> Iterator[Workload]:
    if quick:
        yield dataclasses.replace(_gemm(70, 130, 65), configs=_TILES[:1], triton=_TILES[:1])
    yield from (_gemm(*sizes) for sizes in (() if quick else _PRODUCTS))
    for kernel in ("softmax", "rms_norm"):
        yield from (_rows(kernel, *sizes) for sizes in (((3, 229),) if quick else _ROWS))
    length = 3001 if quick else 1_000_003
    yield dataclasses.replace(catalogue.add(f"cpu-add-{length}", length), host=True, interpret=True)
