"""Cases that nobody chose: four of each kind, with sizes drawn from a fixed seed."""

from __future__ import annotations

import dataclasses
import random
from collections.abc import Callable, Iterator

import torch

from tilebridge.bench import catalogue
from tilebridge.bench.workload import Config, Tensor, Workload
from tilebridge.bench.workloads import atomics

_SEED = 2027
_EACH = 4
_PRIMES = [n for n in range(101, 4096) if all(n % factor for factor in range(2, 64))]
_TILES = {(128, 256, 64): (3, 8), (128, 128, 64): (4, 8), (64, 128, 64): (4, 4), (64, 64, 128): (3, 4)}
"""With their stages and warps. Every contender tries the same."""


def _gemm(m: int, n: int, k: int, batch: int = 0, slack: int = 0, is_dynamic: bool = False) -> Workload:
    leading = (batch,) if batch else ()

    def tensors() -> list[Tensor]:
        a, b, c = (torch.randn(*leading, *shape).bfloat16() for shape in ((m, k + slack), (k, n + slack), (m, n)))
        return [a[..., :k], b[..., :n], c.new_zeros(1), c]

    pitches = (k + slack, n + slack) if slack else (0, 0)
    return Workload(
        "x".join(map(str, (*leading, m, n, k))),
        "tilebridge.bench.kernels.untuned:gemm",
        {"M": m, "N": n, "K": k, "batch": batch, "pitches": pitches, "is_dynamic": is_dynamic},
        tensors,
        lambda a, b, *_: a.float() @ b.float(),
        configs=[{"tile": tile, "stages": stages, "threads": 32 * warps} for tile, (stages, warps) in _TILES.items()],
        triton=[{"tile": tile, "stages": stages, "warps": warps} for tile, (stages, warps) in _TILES.items()],
        triton_kernel="gemm",
        libraries={"cuBLAS": lambda a, b, _, c: torch.matmul(a, b, out=c)},
        flops=2 * max(batch, 1) * m * n * k,
    )


def _attention(batch: int, heads: int, length: int, dim: int, causal: bool) -> Workload:
    tiles = [(128, 64, 8), (64, 64, 4)] if dim > 128 else [(128, 128, 8), (128, 64, 4), (64, 64, 4)]
    configs: list[Config] = [{"queries": m, "keys": n, "threads": 32 * warps} for m, n, warps in tiles]
    triton = [{"tile": (m, n), "warps": warps, "stages": 2 + (dim <= 128), "causal": causal} for m, n, warps in tiles]
    name = f"{batch}x{heads}x{length}x{dim}" + "-causal" * causal
    base = catalogue.attention(name, (batch, heads, length, dim), causal)
    return dataclasses.replace(base, configs=configs, triton=triton)


def _kinds(draw: random.Random, shrink: int) -> dict[str, Callable[[], Workload]]:
    def size(low: int, high: int, step: int = 8) -> int:
        return max(draw.randrange(low, high + 1, step) // shrink // step, 1) * step

    def prime() -> int:
        return draw.choice(_PRIMES[: len(_PRIMES) // shrink // shrink or 1])

    def attention(shortest: int, longest: int, dim: int) -> Workload:
        return _attention(size(1, 8, 1), size(8, 32, 1), size(shortest, longest, 128), dim, draw.random() < 0.5)

    return {
        "small": lambda: _gemm(size(32, 512), size(32, 512), size(32, 512)),
        "prime": lambda: _gemm(prime(), prime(), prime()),
        "skinny": lambda: _gemm(size(1, 64, 1), size(2048, 16384, 64), size(2048, 8192, 64)),
        "batched": lambda: _gemm(size(64, 1024), size(64, 1024), size(64, 1024), batch=size(4, 64, 1)),
        "strided": lambda: _gemm(size(512, 4096), size(512, 4096), size(512, 4096), slack=size(8, 512)),
        "dynamic": lambda: _gemm(size(512, 4096), size(512, 4096), size(512, 4096), is_dynamic=True),
        "head-64": lambda: attention(1024, 4096, 64),
        "head-256": lambda: attention(1024, 4096, 256),
        "short": lambda: attention(128, 512, 128),
        "softmax": lambda: catalogue.softmax(f"{(rows := size(64, 16384, 1))}x{(width := prime())}", rows, width),
        "add": lambda: catalogue.add(f"{(n := prime() * prime())}", n),
        "histogram": lambda: atomics.histogram(f"{(n := prime() * prime())}-{(bins := prime())}", n, bins),
    }


def workloads(quick: bool) -> Iterator[Workload]:
    for kind, make in _kinds(random.Random(_SEED), 32 if quick else 1).items():
        for _ in range(1 if quick else _EACH):
            case = make()
            yield dataclasses.replace(case, name=f"untuned-{kind}-{case.name}")
