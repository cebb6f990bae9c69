"""From a module of TTIR and a sample launch to a program at tile level."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tilebridge.core.effects import Mode, accesses
from tilebridge.core.ir import Body, Copy, Expr, For, Gemm, Kernel, Let, Parallel, Program, Stmt, Var, static, walk
from tilebridge.core.options import Options
from tilebridge.core.passes.streams import gathered, is_load
from tilebridge.core.target import Target
from tilebridge.frontends.triton.builder import Builder
from tilebridge.frontends.triton.control import run_block
from tilebridge.frontends.triton.mlir import Block, Operation
from tilebridge.frontends.triton.parameters import Parameters
from tilebridge.frontends.triton.pointers import descriptor
from tilebridge.frontends.triton.tidy import tidy
from tilebridge.frontends.triton.values import Item, Value
from tilebridge.frontends.triton.wrapped_rows import are_unused

for _module in ("debugging", "elementwise", "folds", "libdevice", "memory", "shapes"):
    importlib.import_module(f"{__package__}.{_module}")  # Each registers its handlers.

_NO_FUSION = {"cuda": ("--fmad=false",), "hip": ("-ffp-contract=off",)}
_THREADS_PER_WARP = 32
_MOST_POINTS = 16
_MOST_STAGES = 4
"""More were measured to gain nothing."""
_MOST_ACCUMULATORS = 160
"""Registers for each thread. With more, the products' operands would spill."""


def _arguments(block: Block, values: Sequence[Value], nan_padded: Sequence[bool]) -> Iterator[Item]:
    """A descriptor from the host is followed by its shape and its strides."""
    pads = iter(nan_padded)
    for place, (argument, value) in enumerate(zip(block.arguments, values, strict=True)):
        box = argument.type.block
        yield value if box is None else descriptor(values[place : place + 1 + 2 * len(box)], box, next(pads))


def _threads(body: Body, warps: int, target: Target) -> int:
    """`num_warps` is a hint. Products get enough threads for the matrix units, their accumulators and their gathers,
    and large tiles enough to keep their registers from crowding out other blocks.
    """
    threads, everything = max(warps * _THREADS_PER_WARP, target.lanes), list(walk.statements(body))
    products = {stmt.c.buffer for stmt in everything if isinstance(stmt, Gemm)}
    if not products:
        loops = [math.prod(extent.high for extent in stmt.extents) for stmt in everything if isinstance(stmt, Parallel)]
        points = max(loops, default=0)
        return min(max(threads, min(points // _MOST_POINTS, 512), points // _MOST_POINTS // 2), target.max_threads)
    rows, size = min(c.extents[0] for c in products), sum(c.size for c in products)
    gathers = any(gathered(each) for stmt in everything if isinstance(stmt, For) and stmt.stages for each in stmt.body)
    while threads < min(2 * rows, 256) and (threads < 128 or gathers or size > _MOST_ACCUMULATORS * threads):
        threads *= 2
    return min(threads, target.max_threads)


def _deepened(body: Body, room: int) -> Body:
    """Lets gathers run as far ahead as `room` bytes of shared memory allow."""

    def deepen(stmt: Stmt) -> Body | None:
        if not (isinstance(stmt, For) and stmt.stages and stmt.stages > 1 and any(map(gathered, stmt.body))):
            return None
        tiles = [each.dest.buffer if isinstance(each, Copy) and is_load(each) else gathered(each) for each in stmt.body]
        slots = room // sum(tile.size * tile.dtype.bytes for tile in tiles if tile)
        return (dataclasses.replace(stmt, stages=max(stmt.stages, min(slots, _MOST_STAGES))),)

    return walk.transform(body, deepen)


class Imported:
    """A kernel for every launch that has the sample's facts and answers its `assumptions` alike."""

    def __init__(
        self,
        module: Operation,
        parameters: Parameters,
        nan_padded: Sequence[bool],
        options: Mapping[str, Any],
        target: Target,
    ) -> None:
        self.parameters, span = parameters, parameters.span
        function = next(op for op in module.regions[0][0].operations if "public" in op.attributes["sym_visibility"])
        block = function.regions[0][0]
        for may_unwrap in (True, False):
            builder = Builder(module, parameters, target.backend, options["num_stages"], may_unwrap)
            builder.span = span
            run_block(builder, block, list(_arguments(block, parameters.values, nan_padded)))
            if not any(builder.spoilt.values()) or are_unused(tuple(builder.body), builder.spoilt):
                break
        self.name, self.span, self.target, self.warps = function.text("sym_name"), span, target, options["num_warps"]
        self.body, self.has_dots = tuple(builder.body), builder.has_dots
        self.notes, self.names = tuple(builder.notes), builder.names
        may_fuse = options["enable_fp_fusion"] and not builder.forbids_fusion
        self.options = Options(
            approximate=frozenset(op.name for op in builder.approximate - builder.precise),
            compile_flags=() if may_fuse else _NO_FUSION.get(target.backend, ()),
        )
        self.written = {access.buffer.storage for access in accesses(self.body) if access.mode is not Mode.READ}
        self.follows_addresses = builder.touches_any_memory or parameters.memory in parameters.params
        self.takes_addresses = len({parameters.positions.get(each) for each in parameters.params}) < len(
            parameters.params
        )
        self.needs_device = builder.needs_device
        self._programs: dict[bool, Program] = {}
        self._single_wave = self._blocks_if_few()

    def _blocks_if_few(self) -> Expr | None:
        """The number of blocks, if each gets a multiprocessor to itself. Its pipelines may then fill shared memory."""
        assumptions = self.parameters.assumptions
        is_pipelined = any(isinstance(stmt, For) and stmt.stages for stmt in walk.statements(self.body))
        if assumptions.is_general or not is_pipelined:
            return None
        return assumptions.narrowed(functools.reduce(operator.mul, self.parameters.grid), 1, self.target.usual_units)

    def __getstate__(self) -> dict[str, Any]:
        """Only a port wants the names, and it imports afresh."""
        return vars(self) | {"names": {}}

    def program(self, overlapping: bool) -> Program:
        if overlapping not in self._programs:
            self._programs[overlapping] = self._program(overlapping)
        return self._programs[overlapping]

    def _program(self, overlapping: bool) -> Program:
        parameters, body = self.parameters, tidy(self.body, overlapping, self.has_dots)
        rank = max([1, *(axis + 1 for axis, extent in enumerate(parameters.grid) if static(extent) is None)])
        threads = _threads(body, self.warps, self.target)
        grid, blocks = tuple(parameters.grid[:rank]), tuple(parameters.blocks[:rank])
        if self._single_wave is not None:
            block = Var.below("block", self._single_wave)
            rest: Expr = block
            places: list[Stmt] = []
            for axis, extent in zip(blocks, grid, strict=True):
                places.append(Let(axis, rest if axis is blocks[-1] else rest % extent, span=self.span))
                rest = rest // extent
            body = _deepened(body, self.target.shared_bytes // 2)
            grid, blocks, body = (self._single_wave,), (block,), (*places, *body)
        kernel = Kernel(self.name, grid, blocks, threads, Var.below("thread", threads), body, self.span)
        return Program(self.name, tuple(parameters.params), (kernel,), span=self.span)
