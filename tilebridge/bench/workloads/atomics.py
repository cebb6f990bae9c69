"""The workloads of atomics: a histogram, a dispatch of tokens to experts, and rows scattered into a table.

Each has its usual size with uniform keys, and keys that never collide. Those named `contention-` cross three patterns
of keys with three numbers of cells.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import warnings
from collections.abc import Callable, Iterator

import torch

from tilebridge.bench.workload import Tensor, Workload

_KERNELS = "tilebridge.bench.kernels.atomics"
_PATTERNS = ("uniform", "skewed", "equal")
_BLOCKS = ({"block": 1024}, {"block": 4096})
_EXACT_TERMS = {"bfloat16": 1 << 8, "float32": 1 << 24, "int32": 1 << 30}
"""A sum of this many of -1, 0 and 1 is exact in any order."""


def _keys(n: int, cells: int, pattern: str) -> Tensor:
    """Skewed keys follow Zipf's law, with the frequent ones anywhere in the table."""
    if pattern == "distinct":
        return torch.randperm(cells)[:n].int()
    if pattern == "skewed":
        return torch.randperm(cells)[((cells + 1) ** torch.rand(n) - 1).long().clamp(max=cells - 1)].int()
    return (torch.randint(cells, (n,)) if pattern == "uniform" else torch.full((n,), cells // 3)).int()


def _count(keys: Tensor, bins: int) -> Tensor:
    """On the host, `histc` takes no integers."""
    return torch.histc(keys, bins, 0, bins) if keys.is_cuda else torch.bincount(keys, minlength=bins)


def histogram(name: str, n: int, bins: int, pattern: str = "uniform", order: str | None = None) -> Workload:
    return Workload(
        name,
        f"{_KERNELS}:histogram",
        {"n": n, "bins": bins, "order": order},
        lambda: [_keys(n, bins, pattern), torch.empty(bins, dtype=torch.int32)],
        lambda keys, _: torch.bincount(keys, minlength=bins),
        configs=_BLOCKS,
        triton=_BLOCKS,
        triton_kernel="histogram",
        libraries={"PyTorch": lambda keys, _: _count(keys, bins)},
        bytes=4 * n,
        start=0,
        tolerance=0,
    )


def dispatch(name: str, n: int, experts: int, pattern: str = "uniform", order: str | None = None) -> Workload:
    def every_seat_once(choice: Tensor, seat: Tensor, taken: Tensor) -> bool:
        places = (taken.cumsum(0) - taken)[choice] + seat
        in_range = ((seat >= 0) & (seat < taken[choice])).all()
        return bool(in_range and places.sort().values.equal(torch.arange(n, device=seat.device)))

    return Workload(
        name,
        f"{_KERNELS}:dispatch",
        {"n": n, "experts": experts, "order": order},
        lambda: [_keys(n, experts, pattern), *(torch.empty(size, dtype=torch.int32) for size in (n, experts))],
        lambda choice, *_: torch.bincount(choice, minlength=experts),
        configs=_BLOCKS,
        triton=_BLOCKS,
        triton_kernel="dispatch",
        bytes=8 * n,
        start=0,
        tolerance=0,
        also_holds=every_seat_once,
    )


def scatter(operation: str, dtype: str, name: str, n: int, height: int, pattern: str = "uniform") -> Workload:
    width, maximum, kind = 128, operation == "max", getattr(torch, dtype)
    start = -100 if maximum else 0

    def tensors() -> list[Tensor]:
        keys, table = _keys(n, height, pattern), torch.empty(height, width, dtype=kind)
        if maximum:
            return [torch.randn(n, width).to(kind), keys, table]
        counts = torch.rand(n) * torch.bincount(keys)[keys] < _EXACT_TERMS[dtype]
        return [(torch.randint(-1, 2, (n, width), dtype=torch.int8) * counts[:, None]).to(kind), keys, table]

    def library(rows: Tensor, keys: Tensor, table: Tensor) -> Tensor:
        with warnings.catch_warnings(action="ignore"):  # PyTorch calls index_reduce a beta.
            return table.index_reduce_(0, keys, rows, "amax") if maximum else table.index_add_(0, keys, rows)

    def reference(rows: Tensor, keys: Tensor, table: Tensor) -> Tensor:
        # By sorting: PyTorch's own float maximum is a compare-and-swap loop, which equal keys make very slow.
        order, lengths = keys.argsort(), torch.bincount(keys, minlength=height)
        return torch.segment_reduce(rows[order].float(), "max" if maximum else "sum", lengths=lengths, initial=start)

    return Workload(
        name,
        f"{_KERNELS}:scatter",
        {"n": n, "height": height, "width": width, "dtype": dtype, "maximum": maximum},
        tensors,
        reference,
        configs=[{"block": block} for block in (16, 64)],
        # Triton's frontend refuses a maximum of bfloat16.
        triton=[] if maximum and dtype == "bfloat16" else [{"block": n, "maximum": maximum} for n in (16, 64)],
        triton_kernel="scatter",
        libraries={"PyTorch": library},
        bytes=n * width * kind.itemsize,
        start=start,
        tolerance=0,
    )


def workloads(quick: bool) -> Iterator[Workload]:
    keys, rows, height = (1 << 12, 64, 8) if quick else (1 << 24, 1 << 20, 4096)
    families: dict[str, tuple[Callable[..., Workload], int, int]] = {
        "histogram": (histogram, keys, 256),
        "dispatch": (dispatch, keys, 64),
    }
    for operation, dtype in itertools.product(("max", "add"), ("float32", "bfloat16")):
        families[f"scatter-{operation}-{dtype}"] = functools.partial(scatter, operation, dtype), rows, height
    for family, (make, n, cells) in families.items():
        yield make(f"atomic-{family}", n, cells)
        yield make(f"atomic-{family}-distinct", n, n, "distinct")
    yield histogram("atomic-histogram-acq-rel", keys, 256, order="acq_rel")
    yield dispatch("atomic-dispatch-acq-rel", keys, 64, order="acq_rel")
    yield scatter("add", "int32", "atomic-scatter-add-int32", rows, height)
    sweep = list(itertools.product(families, (16, 4096, 10**6), _PATTERNS))
    for family, cells, pattern in sweep[1:2] if quick else sweep:
        make, n, _ = families[family]
        case = make(f"contention-{family}-{cells}-{pattern}", n, cells, pattern)
        # PyTorch's scatters may be compare-and-swap loops, which equal keys make very slow.
        libraries = case.libraries if family == "histogram" else {}
        yield dataclasses.replace(case, configs=case.configs[:1], triton=case.triton[:1], libraries=libraries)
