"""Printing and assertions on the device."""

from __future__ import annotations

from collections.abc import Sequence

from tilebridge.core import ir
from tilebridge.core.ir import Space
from tilebridge.frontends.tile import values
from tilebridge.frontends.tile.buffers import Box, Tile, as_box
from tilebridge.frontends.tile.builder import current
from tilebridge.frontends.tile.copies import is_shared_work
from tilebridge.frontends.tile.loops import for_each


def print_line(*parts: object) -> None:
    """Each thread that gets here prints the texts and values, with nothing between them."""
    current().emit(ir.Print(tuple(part if isinstance(part, str) else values.as_value(part).expr for part in parts)))


def print(obj: object = None, msg: str = "", warp_group_id: int = 0, warp_id: int = 0) -> None:
    """Prints a scalar or a local buffer on each thread, or any other buffer once for the block."""
    builder = current()
    launch = builder.kernel("T.print")
    label = f"{msg} " if msg else ""
    block = [part for var in launch.blocks for part in (", ", values.index(var))][1:]
    if obj is None or isinstance(obj, str):
        print_line(f"{label}{obj}" if obj else msg)
    elif not isinstance(obj, Box | Tile):
        print_line(f"{label}block (", *block, ") thread ", values.index(launch.thread), ": ", obj)
    else:
        box = as_box(obj, "T.print")
        thread = (" thread ", values.index(launch.thread)) if box.space is Space.LOCAL else ()

        def visit(position: Sequence[ir.Expr]) -> None:
            indices = [part for item in box.element(position) for part in (", ", values.index(item))][1:]
            print_line(
                f"{label}block (", *block, ")", *thread, f": {box.tile.name}[", *indices, "] = ", box.at(position)
            )

        for_each(box.squeezed, visit, is_shared_work(box))


def device_assert(condition: object, msg: str = "", no_stack_info: bool = False) -> None:
    """Stops the kernel with the message if the condition is false on any thread that gets here."""
    current().emit(ir.Assert(values.condition(condition), str(msg)))
