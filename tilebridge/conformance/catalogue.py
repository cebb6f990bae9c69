"""The features: which cases each runs, whether a backend may refuse it, and what makes it native."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from tilebridge.core.ir import AtomicOp, Gemm, Kernel, Order, ShuffleMode, Space, walk
from tilebridge.core.ir.dtypes import DTYPES
from tilebridge.core.ir.scheduled import Background, BulkCopy
from tilebridge.core.lowering import lower
from tilebridge.core.passes.atomics import find_rule
from tilebridge.core.target import Machine

Fallback: TypeAlias = Callable[[Machine, Any], str]
"""Given the machine and what the case returned: what the core had to stand in for, or nothing."""


@dataclass(frozen=True)
class Feature:
    name: str
    case: str
    """`module.function`, in this package."""
    arguments: Mapping[str, Any] = field(default_factory=dict)
    required: bool = False
    """Whether a refusal fails the backend."""
    fallback: Fallback = lambda machine, kernel: ""
    parts: str = ""
    """An argument that lists independent checks. After a failure, the first that fails alone is the reproducer."""

    def __str__(self) -> str:
        return self.name

    def arguments_for(self, machine: Machine) -> dict[str, Any]:
        """An argument may be a function of the machine."""
        return {name: value(machine) if callable(value) else value for name, value in self.arguments.items()}


def _atomic_fallback(ops: tuple[str, ...], dtype: str, space: str, width: int, machine: Machine, _: Any) -> str:
    missing = [op for op in ops if not find_rule(machine, AtomicOp(op), DTYPES[dtype], Space(space), width)]
    if missing and width > 1:
        return "in narrower parts"
    return f"{'all' if len(missing) == len(ops) else ', '.join(missing)} by compare-and-swap" if missing else ""


def _shuffle_fallback(modes: tuple[str, ...], machine: Machine, _: Any) -> str:
    missing = [mode for mode in modes if not any(ShuffleMode(mode) in rule.modes for rule in machine.shuffles)]
    return "through memory" if not machine.shuffles else f"{', '.join(missing)} by index" if missing else ""


def _gemm_fallback(machine: Machine, kernel: Any) -> str:
    (source,) = kernel.program.kernels
    gemm = next(stmt for stmt in walk.statements(source.body) if isinstance(stmt, Gemm))
    plans = [unit.plan(gemm, source.threads, False) for unit in machine.matrix_units]
    return "multiply-add loops" if all(isinstance(plan, str) for plan in plans) else ""


def _copy_fallback(machine: Machine, kernel: Any, spaces: tuple[Space, ...] = tuple(Space)) -> str:
    """Only a copy out of one of `spaces` counts."""
    found: list[object] = []

    def observe(name: str, result: Kernel, seconds: float) -> None:
        for stmt in walk.statements(result.body):
            if isinstance(stmt, Background) or (isinstance(stmt, BulkCopy) and stmt.source.buffer.space in spaces):
                found.append(stmt)

    if machine.copy_engines:
        lower(kernel.program, machine, kernel.options, observe=observe)
    return "" if found else "vector loops"


def _tiles() -> Iterator[Feature]:
    for dtype, staged in (("uint8", False), ("float16", True), ("float32", False), ("int64", True)):
        shape = {"dtype": dtype, "rows": 37, "columns": 53, "tile": (16, 24), "staged": staged}
        yield Feature(f"copy {dtype}", "tiles.copy", shape, required=True)
    yield Feature("copy of arguments and block indices", "tiles.arguments", required=True)
    for dtype in ("int8", "uint16", "int32", "uint32", "int64"):
        yield Feature(f"arithmetic {dtype}", "tiles.integers", {"dtype": dtype}, required=True)
    for dtype, tolerance in {"float16": 2e-3, "bfloat16": 2e-2, "float32": 1e-6, "float64": 1e-15}.items():
        arguments = {"dtype": dtype, "tolerance": tolerance}
        yield Feature(f"arithmetic {dtype}", "tiles.floats", arguments, required=dtype != "float64")
    yield Feature("arithmetic functions", "tiles.functions", required=True)
    yield Feature("arithmetic conversions", "tiles.conversions", required=True)
    for dtype, extents, threads in (("float32", (8, 256), 128), ("int32", (5, 229), 96), ("int64", (3, 48), 48)):
        arguments = {"dtype": dtype, "shape": extents, "threads": threads}
        yield Feature(f"reduction {dtype}", "tiles.reductions", arguments, required=True)
    yield Feature("reduction scan", "tiles.scan", required=True)
    sums = {"float32": "float32", "float16": "float32", "bfloat16": "float32", "int8": "int32"}
    for dtype, accumulator in (sums | {"float8_e4m3fn": "float32"}).items():
        arguments = {"dtype": dtype, "accumulator": accumulator, "flip_b": DTYPES[dtype].bits == 8}
        arguments["depth"] = 512 // DTYPES[dtype].bits
        yield Feature(f"gemm {dtype}", "tiles.gemm", arguments, dtype == "float32", _gemm_fallback)


def _bulk_copies() -> Iterator[Feature]:
    for name, dtype, rows, columns, tile in (
        ("whole tiles", "float16", 64, 128, (32, 64)),
        ("overhanging tiles", "float32", 37, 72, (16, 32)),
        ("200 bytes", "float16", 1, 100, (1, 100)),
    ):
        arguments = {"dtype": dtype, "rows": rows, "columns": columns, "tile": tile, "staged": True}
        yield Feature(f"bulk copy of {name}", "tiles.copy", arguments, True, _copy_fallback)
    loads = functools.partial(_copy_fallback, spaces=(Space.GLOBAL,))
    yield Feature("bulk copy in a pipeline", "tiles.pipeline", {"rows": 83, "columns": 60}, True, loads)


def _own_ops(dtype: str, space: str, machine: Machine) -> tuple[str, ...]:
    """Those that the backend has a rule for. A sum stands for the others, which are all one loop of the core's."""
    ops = ("exchange", "cas", "max", "min", *(("or", "xor") if DTYPES[dtype].is_integer else ()))
    return ("add", *(op for op in ops if find_rule(machine, AtomicOp(op), DTYPES[dtype], Space(space))))


def _atomics() -> Iterator[Feature]:
    arguments: dict[str, Any]
    for space in ("global", "shared"):
        for dtype in (
            "int32",
            "uint32",
            "float32",
            "int64",
            "uint64",
            "float64",
            "int8",
            "uint16",
            "float16",
            "bfloat16",
        ):
            ops = tuple(op.value for op in AtomicOp if DTYPES[dtype].is_integer or op.value not in ("and", "or", "xor"))
            arguments = {"dtype": dtype, "space": space, "ops": ops}
            fallback = functools.partial(_atomic_fallback, ops, dtype, space, 1)
            yield Feature(
                f"atomics {space} {dtype}", "atomics.operations", arguments, DTYPES[dtype].bits == 32, fallback, "ops"
            )
            name, required = f"atomics {space} {dtype} under contention", DTYPES[dtype].bits == 32
            if DTYPES[dtype].bits >= 32:
                arguments = {"dtype": dtype, "space": space, "ops": functools.partial(_own_ops, dtype, space)}
                yield Feature(name, "atomics.contention", arguments, required, fallback, "ops")
            else:
                fallback = functools.partial(_atomic_fallback, ("add",), dtype, space, 1)
                yield Feature(name, "atomics.contended_sum", {"dtype": dtype, "space": space}, required, fallback)
    for order in (Order.ACQUIRE, Order.RELEASE, Order.SEQ_CST):
        ops = ("add", "exchange", "cas")
        arguments = {"dtype": "uint32", "space": "global", "ops": ops, "order": order.value}
        fallback = functools.partial(_atomic_fallback, ops, "uint32", "global", 1)
        yield Feature(f"atomics with order {order.value}", "atomics.operations", arguments, True, fallback, "ops")
    for dtype, width in (("float16", 2), ("float32", 4)):
        fallback = functools.partial(_atomic_fallback, ("add",), dtype, "global", width)
        arguments = {"dtype": dtype, "width": width}
        yield Feature(f"atomics vector {dtype} x{width}", "atomics.vectors", arguments, width == 4, fallback)


def _widths(machine: Machine) -> tuple[int, ...]:
    lanes = machine.target.lanes
    return tuple(sorted({min(width, lanes) for width in (2, 8, 32, 64)}))


def _threads() -> Iterator[Feature]:
    arguments: dict[str, Any]
    yield Feature("barrier", "threads.barriers", {"live": 128}, required=True)
    yield Feature("barrier after threads have ended", "threads.barriers", {"live": 64})
    yield Feature("barrier of a wave", "threads.wave_barriers")
    modes = ("index", "xor", "up", "down")
    fallback = functools.partial(_shuffle_fallback, modes)
    for dtype in ("int32", "float16", "int64"):
        arguments = {"dtype": dtype, "modes": modes, "widths": _widths}
        yield (whole := Feature(f"shuffles {dtype}", "threads.shuffles", arguments, True, fallback, "modes"))
    arguments = {"dtype": "int32", "modes": modes, "widths": lambda m: _widths(m)[:2], "threads": 32}
    yield dataclasses.replace(whole, name="shuffles in part of a block", arguments=arguments, required=False)


def _kernels() -> Iterator[Feature]:
    yield from (Feature(f"tile kernel {name}", f"tiles.{name}", required=True) for name in ("softmax", "histogram"))
    for name in ("gemm", "softmax", "histogram"):
        yield Feature(f"Triton kernel {name}", f"triton_source.{name}", required=True)


FEATURES = (*_tiles(), *_threads(), *_atomics(), *_bulk_copies(), *_kernels())
