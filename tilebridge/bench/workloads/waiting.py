"""What users wait for, beside the catalogue's launch and cold compiles: imports, cached kernels and autotuning."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator

from tilebridge.bench import catalogue
from tilebridge.bench.workload import Workload


def workloads(quick: bool) -> Iterator[Workload]:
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
