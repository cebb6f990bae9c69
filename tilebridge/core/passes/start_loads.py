"""Starts small loads that no ring holds as early as their body allows, so that they wait for memory together.

A large one stays where it is: its buffer would live longer, and could share its memory with fewer others.
"""

from __future__ import annotations

import dataclasses
import math

from tilebridge.core.ir import TILE_STATEMENTS, Body, Copy, If, Kernel, Let, Stmt, Store, walk
from tilebridge.core.passes.context import Context
from tilebridge.core.passes.order_blocks import may_communicate
from tilebridge.core.passes.streams import is_load

_SMALL_BYTES = 2048
_BRIEF = (*TILE_STATEMENTS, Let, Store, If)


def start_loads(kernel: Kernel, context: Context) -> Kernel:
    if not context.lane_engine or may_communicate(kernel.body):
        return kernel
    written = context.effects(*kernel.body).writes

    def is_small_load(stmt: Stmt) -> bool:
        if not (isinstance(stmt, Copy) and is_load(stmt)) or context.storage(stmt.source.buffer) in written:
            return False
        return math.prod(stmt.dest.extents) * stmt.dest.buffer.dtype.bytes <= _SMALL_BYTES

    def passes(load: Stmt, other: Stmt) -> bool:
        is_brief = all(isinstance(inner, _BRIEF) for inner in walk.statements([other]))
        return is_brief and not context.effects(load).conflicts(context.effects(other))

    def reordered(body: Body) -> Body:
        code: list[Stmt] = []
        for stmt in body:
            place = len(code)
            while place and is_small_load(stmt) and passes(stmt, code[place - 1]):
                place -= 1
            while place < len(code) and is_load(code[place]):
                place += 1  # Loads may finish in order, and this one is needed last.
            code.insert(place, walk.with_bodies(stmt, reordered))
        return tuple(code)

    return dataclasses.replace(kernel, body=reordered(kernel.body))
