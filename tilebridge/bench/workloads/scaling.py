"""One kernel at sizes from tiny to large, for the scaling curves."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from tilebridge.bench import catalogue
from tilebridge.bench.workload import Workload


def workloads(quick: bool) -> Iterator[Workload]:
    for size in () if quick else (512, 1024, 2048, 4096, 8192):
        yield dataclasses.replace(catalogue.gemm(f"scaling-gemm-{size}", size, size, size), series="square GEMM")
    for length in () if quick else (512, 2048, 8192):
        causal = catalogue.attention(f"scaling-attention-{length}", (4, 16, length, 128), causal=True)
        yield dataclasses.replace(causal, series="causal attention, by length")
    for power in (11, 13) if quick else (15, 18, 21, 24, 27):
        yield dataclasses.replace(catalogue.add(f"scaling-add-2^{power}", 1 << power), series="add")
