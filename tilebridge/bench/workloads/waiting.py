"""What users wait for, beside the catalogue's launch and compiles: long or cached kernels, imports, autotuning."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator

import torch

from tilebridge.bench import catalogue
from tilebridge.bench.workload import Tensor, Workload


def _layers(count: int) -> Workload:
    def reference(x: Tensor, gains: Tensor, _: Tensor) -> Tensor:
        for gain in gains:
            x = x * gain + 1
            x = x - x.mean(1, keepdim=True)
        return x

    return Workload(
        f"compile-layers-{count}",
        "tilebridge.bench.kernels.long:layers",
        {"rows": 8, "width": 512, "count": count},
        lambda: [torch.randn(8, 512), torch.rand(count, 512), torch.empty(8, 512)],
        reference,
        clock="compile",
    )


def workloads(quick: bool) -> Iterator[Workload]:
    yield from map(_layers, (2,) if quick else (10, 100))
    size = 256 if quick else 4096
    gemm = dataclasses.replace(catalogue.gemm("load-gemm", size, size, size), flops=0, clock="load")
    yield gemm
    yield dataclasses.replace(gemm, name="import", clock="import")
    tiles = itertools.product((128,), (64, 128, 256), (32, 64)), [(256, 128, 32), (256, 128, 64)]
    space = list(itertools.product(itertools.chain(*tiles), (2, 3)))[: 2 if quick else None]
    yield dataclasses.replace(
        gemm,
        name="autotune-gemm",
        clock="autotune",
        configs=[{"tile": tile, "stages": stages} for tile, stages in space],
        triton=[{"tile": tile, "stages": stages, "warps": 8} for tile, stages in space],
    )
