"""Looking inside one lowering: the IR after each pass, and where each buffer's elements went.

Both lower the program again, since a kernel from the cache has never been through the passes in this process.
"""

from __future__ import annotations

import html
from dataclasses import dataclass

import numpy as np

from tilebridge.core import ir
from tilebridge.core.errors import ArgumentError, UnsupportedError
from tilebridge.core.ir.evaluate import evaluate
from tilebridge.core.ir.ops import Array
from tilebridge.core.layout import Axis
from tilebridge.core.lowering import Observer, lower
from tilebridge.core.passes.context import Context
from tilebridge.core.passes.interface import Pass, Phase
from tilebridge.core.printer import print_kernel
from tilebridge.plugins import registry
from tilebridge.runtime.variants import Variant

_ROWS, _COLUMNS = 32, 64
"""A picture shows this corner of a buffer's last two axes."""
_BANKS, _BANK_BYTES = 32, 4


@dataclass(frozen=True)
class Stage:
    """A kernel after one pass. Printing it gives the IR."""

    name: str
    seconds: float
    kernel: ir.Kernel

    def __str__(self) -> str:
        return f"# {self.kernel.name} after {self.name} ({1e3 * self.seconds:.2f} ms)\n{print_kernel(self.kernel)}"


def _lower(variant: Variant, extra: tuple[Pass, ...] = (), observe: Observer | None = None) -> None:
    target, compiler = variant.target, variant.compiler
    if not registry.simulable(target):
        raise UnsupportedError(f"{target.name} has a lowering of its own", hint="Compile for a GPU target to see ours.")
    passes = (*registry.passes(target), *extra)
    lower(compiler.program, registry.machine(target), compiler.options, variant.guards, passes, observe)


def stages(variant: Variant) -> list[Stage]:
    found: list[Stage] = []
    _lower(variant, observe=lambda name, kernel, seconds: found.append(Stage(name, seconds, kernel)))
    return found


@dataclass(frozen=True, eq=False)
class Picture:
    """Each element of a fragment has a `thread` and a `register`; of a shared buffer, an `offset` and a `bank`."""

    title: str
    places: dict[str, Array]
    """Arrays of the buffer's shape."""

    def _cells(self) -> list[list[tuple[int, int]]]:
        corners = [np.atleast_2d(each)[(0,) * (each.ndim - 2)][:_ROWS, :_COLUMNS] for each in self.places.values()]
        return [list(zip(*pair, strict=True)) for pair in zip(*(each.tolist() for each in corners), strict=True)]

    @property
    def _caption(self) -> str:
        return f"{self.title}: {':'.join(self.places)} of up to {_ROWS} x {_COLUMNS} elements from the first"

    def __repr__(self) -> str:
        rows = [[f"{first}:{second}" for first, second in row] for row in self._cells()]
        width = max(len(cell) for row in rows for cell in row)
        return "\n".join([self._caption, *(" ".join(cell.rjust(width) for cell in row) for row in rows)])

    def _repr_html_(self) -> str:
        """Colours follow the thread or the bank."""
        style = "padding:1px 3px;font:9px monospace;color:#000;background:hsl({},70%,82%)"
        rows = [
            "".join(f'<td style="{style.format(first * 137 % 360)}">{first}:{second}</td>' for first, second in row)
            for row in self._cells()
        ]
        return f"<table><caption>{html.escape(self._caption)}</caption><tr>{'</tr><tr>'.join(rows)}</tr></table>"


def picture(variant: Variant, name: str) -> Picture:
    found: dict[str, tuple[ir.Buffer, Context]] = {}

    def collect(kernel: ir.Kernel, context: Context) -> ir.Kernel:
        found.update({buffer.name: (buffer, context) for buffer in (*context.layouts, *context.shared_offsets)})
        return kernel

    _lower(variant, (Pass("collect_layouts", Phase.THREAD, collect),))
    if name not in found:
        hint = f"Those in registers or shared memory are: {', '.join(sorted(found)) or 'none'}."
        raise ArgumentError(f"the lowered kernel has no buffer {name!r}", hint=hint)
    buffer, context = found[name]
    axes = [ir.Var.below("index", extent) for extent in buffer.extents]
    indices = dict(zip(axes, np.indices(buffer.extents), strict=True))
    if buffer in context.layouts:
        layout = context.layouts[buffer]
        places = {axis.value: layout.locate(axes, axis) for axis in (Axis.THREAD, Axis.REGISTER)}
    else:
        offset = context.offset(buffer, axes)
        address = context.shared_offsets[buffer] + offset * buffer.dtype.bytes
        places = {"bank": address // _BANK_BYTES % _BANKS, "offset": offset}
    arrays = {kind: np.broadcast_to(evaluate(place, indices), buffer.extents) for kind, place in places.items()}
    return Picture(f"{name} {list(buffer.extents)} of {buffer.dtype}", arrays)
