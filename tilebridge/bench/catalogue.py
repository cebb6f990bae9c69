"""The workloads. `quick` shrinks each to a size that a simulator can run."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.nn import functional

from tilebridge.bench.workload import Config, Tensor, Workload

_WIDE = ({"stages": 3, "staged": True}, {"stages": 4, "staged": False})
_NARROW = ({"tile": (128, 128, 64), "stages": 4}, {"tile": (128, 192, 64), "stages": 4})


def _normal(*shape: int, dtype: str = "bfloat16") -> Tensor:
    return torch.randn(shape).to(getattr(torch, dtype))


def gemm(name: str, m: int, n: int, k: int, configs: Sequence[Config] = _WIDE, **kind: Any) -> Workload:
    dtype, flip_a, flip_b, fused = kind.get("dtype", "bfloat16"), *map(kind.get, ("flip_a", "flip_b", "fused"))

    def tensors() -> list[Tensor]:
        a, b = (
            _normal(*((k, m) if flip_a else (m, k)), dtype=dtype),
            _normal(*((n, k) if flip_b else (k, n)), dtype=dtype),
        )
        return [a, b, _normal(n) * k**0.5, _normal(m, n)]

    def reference(a: Tensor, b: Tensor, bias: Tensor, _: Tensor) -> Tensor:
        product = (a.T if flip_a else a).float() @ (b.T if flip_b else b).float()
        return (product + bias).relu() if fused else product

    one: list[Tensor] = []

    def library(a: Tensor, b: Tensor, bias: Tensor, c: Tensor) -> Tensor:
        a, b = a.T if flip_a else a, b.T if flip_b else b
        if dtype != "bfloat16":
            one[:] = one or [torch.ones((), device=a.device)]
            return torch._scaled_mm(a, b, one[0], one[0], out_dtype=c.dtype, use_fast_accum=True)
        return torch._addmm_activation(bias, a, b) if fused else torch.mm(a, b, out=c)

    sizes, tolerance = {"M": m, "N": n, "K": k, **kind}, 1e-2 if dtype == "bfloat16" else 3e-2
    peers, form = {"cuBLAS": library}, {key: value for key, value in kind.items() if key != "dtype"}
    depth = 64 if dtype == "bfloat16" else 128
    choices = ((256, 8, 3), (256, 8, 4), (128, 4, 4))
    triton = [
        {"tile": (128, width, depth), "warps": warps, "stages": stages, **form} for width, warps, stages in choices
    ]
    return Workload(name, "gemm", sizes, tensors, reference, configs, triton, peers, 2 * m * n * k, tolerance=tolerance)


def split_gemm(name: str, m: int, n: int, k: int, configs: Sequence[Config]) -> Workload:
    return Workload(
        name,
        "split_gemm",
        {"M": m, "N": n, "K": k},
        lambda: [_normal(m, k), _normal(k, n), torch.empty(m, n)],
        lambda a, b, _: a.float() @ b.float(),
        configs,
        triton=[
            {"tile": (64, 64, 128), "warps": 4, "stages": 3, "splits": 8},
            {"tile": (128, 128, 64), "warps": 8, "stages": 4, "splits": 32},
        ],
        libraries={"cuBLAS": lambda a, b, _: a @ b},
        flops=2 * m * n * k,
        start=0,
    )


def _cudnn_attention(q: Tensor, k: Tensor, v: Tensor, *_: Tensor, causal: bool) -> Tensor:
    only_cudnn = torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.CUDNN_ATTENTION)
    with only_cudnn if q.is_cuda and torch.version.cuda else contextlib.nullcontext():
        return functional.scaled_dot_product_attention(q, k, v, is_causal=causal)


def attention(name: str, shape: tuple[int, int, int, int], causal: bool, bias: str = "", window: int = 0) -> Workload:
    batch, heads, length, dim = shape

    def tensors() -> list[Tensor]:
        q, k, v, out = (_normal(*shape, dtype="float16") for _ in range(4))
        table = _normal(length, length, dtype="float16")
        return [q, k, v, table.abs() / 64 if bias == "slope" else table, out]

    def reference(q: Tensor, k: Tensor, v: Tensor, table: Tensor, out: Tensor) -> Tensor:
        position = torch.arange(length, device=q.device)
        behind = position[:, None] - position
        hidden = (behind < 0) | (behind >= (window or length)) if causal else behind > length
        result = torch.empty_like(out, dtype=torch.float32)
        for head in range(heads):
            added = {"matrix": table, "slope": -table[0, head].float() * behind, "": torch.zeros_like(table)}[bias]
            one = (each[:, head : head + 1].float() for each in (q, k, v))
            mask = added.float().masked_fill(hidden, -torch.inf)
            result[:, head : head + 1] = functional.scaled_dot_product_attention(*one, attn_mask=mask)
        return result

    seen = window or length
    pairs = length * seen - seen**2 / 2 if causal else length**2
    sizes = {"batch": batch, "heads": heads, "length": length, "dim": dim, "causal": causal}
    return Workload(
        name,
        "attention",
        {**sizes, "bias": bias, "window": window},
        tensors,
        reference,
        configs=({}, {"keys": 64, "stages": 3}),
        triton=[]
        if bias or window
        else [{"tile": (128, n), "warps": 8, "stages": 3, "causal": causal} for n in (128, 64)],
        libraries={} if bias or window else {"cuDNN": functools.partial(_cudnn_attention, causal=causal)},
        flops=4 * batch * heads * pairs * dim,
    )


def attention_backward(name: str, shape: tuple[int, int, int, int], causal: bool) -> Workload:
    batch, heads, length, dim = shape

    def weights(q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        scores = q.float() @ k.float().T / dim**0.5
        if causal:
            scores.masked_fill_(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
        return scores.softmax(1), scores.logsumexp(1) / math.log(2)

    def tensors() -> list[Tensor]:
        q, k, v, out, dout, dk, dv, dq = (_normal(*shape, dtype="float16") for _ in range(8))
        lse = torch.empty(shape[:3])
        for at in itertools.product(range(batch), range(heads)):
            p, lse[at] = weights(q[at], k[at])
            out[at] = p @ v[at].float()
        return [q, k, v, out, dout, lse, torch.empty_like(lse), torch.empty(shape), dk, dv, dq]

    def gradients(at: tuple[int, ...], *tensors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v, out, dout = (each[at].float() for each in tensors[:5])
        p = weights(q, k)[0]
        ds = p * (dout @ v.T - (out * dout).sum(1, keepdim=True)) / dim**0.5
        return ds @ k, ds.T @ q, p.T @ dout

    def reference(*tensors: Tensor) -> Tensor:
        everywhere = itertools.product(range(batch), range(heads))
        return torch.stack([gradients(at, *tensors)[0] for at in everywhere]).view(shape)

    def dk_and_dv_are_right(*tensors: Tensor) -> bool:
        return all(
            (ours[at] - right).norm() < 1e-2 * right.norm()
            for at in itertools.product(range(batch), range(heads))
            for ours, right in zip(tensors[8:10], gradients(at, *tensors)[1:], strict=True)
        )

    graph: list[Tensor] = []

    def cudnn(*tensors: Tensor) -> Tensor:
        if not graph:
            leaves = [each.detach().requires_grad_() for each in tensors[:3]]
            graph[:] = _cudnn_attention(*leaves, causal=causal), *leaves
        return torch.autograd.grad(graph[0], graph[1:], tensors[4], retain_graph=True)[0]

    return Workload(
        name,
        "attention_backward",
        {"batch": batch, "heads": heads, "length": length, "dim": dim, "causal": causal},
        tensors,
        reference,
        triton=[{"tile": (n, 64), "warps": n // 16, "stages": 2, "causal": causal} for n in (128, 64)],
        triton_kernel="tilebridge.bench.kernels.triton_backward:attention_backward",
        libraries={"cuDNN": cudnn},
        flops=10 * batch * heads * length**2 * dim / (1 + causal),
        also_holds=dk_and_dv_are_right,
    )


def dual_gemm(name: str, m: int, n: int, k: int) -> Workload:
    def gated(x: Tensor, gate: Tensor, up: Tensor, _: Tensor) -> Tensor:
        return functional.silu(x @ gate) * (x @ up)

    return Workload(
        name,
        "dual_gemm",
        {"M": m, "N": n, "K": k},
        lambda: [_normal(m, k) / k**0.5, _normal(k, n), _normal(k, n), _normal(m, n)],
        lambda *tensors: gated(*(each.float() for each in tensors)),
        configs=({"stages": 3}, {"stages": 4}),
        libraries={"PyTorch": gated},
        flops=4 * m * n * k,
    )


def linear_attention(name: str, shape: tuple[int, int, int, int]) -> Workload:
    batch, heads, length, dim = shape

    def reference(*tensors: Tensor) -> Tensor:
        q, k, v = (each.float() for each in tensors[:3])
        return torch.stack([(q[:, h] @ k[:, h].mT).tril() @ v[:, h] for h in range(heads)], dim=1)

    return Workload(
        name,
        "linear_attention",
        {"batch": batch, "heads": heads, "length": length, "dim": dim},
        lambda: [_normal(*shape) for _ in range(4)],
        reference,
        configs=({"values": 64, "threads": 128}, {"values": 128, "threads": 256}),
        flops=4 * batch * heads * length * dim * (64 + dim),
    )


def dequant_gemm(name: str, m: int, n: int, k: int) -> Workload:
    def tensors() -> list[Tensor]:
        scale, x, y = (_normal(*shape, dtype="float16") for shape in ((k // 128, n), (m, k), (n, m)))
        return [torch.randint(256, (n, k // 2), dtype=torch.uint8), scale / 64, x, y]

    def reference(w: Tensor, scale: Tensor, x: Tensor, _: Tensor) -> Tensor:
        levels = torch.stack([w & 15, w >> 4], dim=-1).reshape(n, k).float() - 8
        return (levels * scale.T.repeat_interleave(128, dim=1)) @ x.float().T

    configs: list[Config] = [{"tile": (128, 128, 128)}, {"tile": (128, 256, 64)}]
    return Workload(name, "dequant_gemm", {"M": m, "N": n, "K": k}, tensors, reference, configs, flops=2 * m * n * k)


def add(name: str, n: int) -> Workload:
    return Workload(
        name,
        "add",
        {"n": n},
        lambda: [torch.randn(n) for _ in range(3)],
        lambda x, y, _: x + y,
        configs=({"block": 1024, "threads": 256}, {"block": 1024, "threads": 128}),
        triton=({"block": 1024, "warps": 8}, {"block": 1024, "warps": 4}),
        libraries={"PyTorch": lambda x, y, total: torch.add(x, y, out=total)},
        bytes=12 * n,
        tolerance=0,
    )


def _rows(kernel: str, rows: int, width: int, gains: int, operation: Any) -> Workload:
    return Workload(
        kernel,
        kernel,
        {"rows": rows, "width": width},
        lambda: [_normal(rows, width), *[_normal(width)] * gains, _normal(rows, width)],
        lambda *tensors: operation(*(each.float() for each in tensors)),
        configs=[{"threads": threads} for threads in (128, 256, 512)],
        triton=[{"warps": warps} for warps in (4, 8, 16)],
        libraries={"PyTorch": operation},
        bytes=4 * rows * width,
    )


def softmax(name: str, rows: int, width: int) -> Workload:
    return dataclasses.replace(_rows("softmax", rows, width, 0, lambda x, _: x.softmax(1)), name=name)


def _tensor_cores(quick: bool) -> Iterator[Workload]:
    def size(m: int, n: int, k: int) -> tuple[int, int, int]:
        return (128 + m % 128, 256 + n % 128, 256 + k % 128) if quick else (m, n, k)

    yield gemm("gemm-8192", *size(8192, 8192, 8192))
    yield gemm("gemm-4096", *size(4096, 4096, 4096))
    yield gemm("gemm-8192x8192x512", *size(8192, 8192, 512))
    yield gemm("gemm-1000x3000x2056", *size(1000, 3000, 2056), (*_WIDE, *_NARROW))
    yield gemm("gemm-4096-nt", *size(4096, 4096, 4096), flip_b=True)
    yield gemm("gemm-4096-tn", *size(4096, 4096, 4096), flip_a=True)
    yield gemm("gemm-4096-tt", *size(4096, 4096, 4096), flip_a=True, flip_b=True)
    yield gemm("gemm-4096-bias-relu", *size(4096, 4096, 4096), fused=True)
    deep = [{**config, "tile": (128, 256, 128)} for config in _WIDE]
    yield gemm("gemm-8192-fp8", *size(8192, 8192, 8192), deep, dtype="float8_e4m3fn", flip_b=True)
    splits: list[Config] = [
        {"splits": 2 if quick else 32},
        {"splits": 2 if quick else 8, "tile": (64, 64, 128), "threads": 128},
    ]
    yield split_gemm("gemm-256x256x32768-split", *size(256, 256, 32768), splits)
    shape = (1, 2, 256, 128) if quick else (4, 16, 8192, 128)
    yield (plain := attention("attention", shape, causal=False))
    yield attention("attention-causal", shape, causal=True)
    for variant in (
        attention("attention-bias-matrix", shape, causal=False, bias="matrix"),
        attention("attention-bias-slope", shape, causal=False, bias="slope"),
        attention("attention-window", shape, causal=True, window=shape[2] // 2),
    ):
        yield dataclasses.replace(variant, base=plain)
    yield attention_backward("attention-backward", shape, causal=False)
    yield attention_backward("attention-backward-causal", shape, causal=True)
    yield dual_gemm("dual-gemm", *size(4096, 4096, 4096))
    yield linear_attention("linear-attention", shape if quick else (8, 32, 2048, 128))
    yield dequant_gemm("dequant-gemm", *size(4096, 4096, 4096))


def _memory_bound(quick: bool) -> Iterator[Workload]:
    rows = 4 if quick else 32768
    yield add("add", 1 << (12 if quick else 27))
    yield softmax("softmax", rows, 4096)
    yield _rows("rms_norm", rows, 4096, 1, lambda x, gain, _: functional.rms_norm(x, gain.shape, gain, 1e-6))


def workloads(quick: bool) -> dict[str, Workload]:
    found = {each.name: each for group in (_tensor_cores, _memory_bound) for each in group(quick)}
    small = add("launch", 1024)
    found["launch"] = dataclasses.replace(
        small, configs=small.configs[:1], triton=small.triton[:1], bytes=0, clock="launch"
    )
    for name, base in {"compile-gemm": "gemm-4096", "compile-attention": "attention", "compile-add": "add"}.items():
        found[name] = dataclasses.replace(found[base], name=name, flops=0, bytes=0, clock="compile")
    return found
