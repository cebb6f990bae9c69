"""Layouts. On a shared or fragment buffer one is a hint, which layout inference does without.

On a tensor it says where each element lives. The tensor is then reached through a view with the mapped shape, and its
bounds are checked on the indices that the user wrote.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from tilebridge.core import ir
from tilebridge.core.ir import Op, Space, walk
from tilebridge.frontends.tile import values
from tilebridge.frontends.tile.allocation import check_viewable, fits_in
from tilebridge.frontends.tile.buffers import Indices, Tile, shape_text
from tilebridge.frontends.tile.builder import current
from tilebridge.frontends.tile.declarations import extents_of
from tilebridge.frontends.tile.positions import here, invalid, unsupported


class LayoutHint:
    """An arrangement of a shared or fragment buffer. The compiler chooses its own, with the same results."""

    def __init__(self, *args: object, **keywords: object) -> None:
        pass

    def _derived(self, *args: object, **keywords: object) -> LayoutHint:
        return LayoutHint()

    repeat = replicate = reshape = expand = condense_rep_var = _derived


class Layout(LayoutHint):
    """`forward_fn` maps an element's indices within `shape` to its indices in memory."""

    def __init__(self, shape: object, forward_fn: Callable[..., object]) -> None:
        self.extents = extents_of(shape)
        self.forward_fn = forward_fn


@dataclass(frozen=True)
class Placement:
    tensor: ir.Buffer
    view: ir.Buffer
    axes: tuple[ir.Var, ...]
    mapped: Indices

    def locate(self, indices: Indices) -> tuple[ir.Buffer, Indices, ir.Expr]:
        inside = ir.all_of(test for i, n in zip(indices, self.tensor.shape, strict=True) for test in (i >= 0, i < n))
        substitute = walk.Substitution(dict(zip(self.axes, indices, strict=True)))
        return self.view, tuple(map(substitute, self.mapped)), inside


def _extent(mapped: ir.Expr, sizes: Mapping[ir.Expr, ir.Expr]) -> ir.Expr:
    """An upper bound of a mapped index, which stays symbolic for a dynamic axis."""
    if mapped in sizes:
        return sizes[mapped]
    if ir.is_op(mapped, Op.FLOORDIV) and mapped.args[0] in sizes and mapped.args[1].low > 0:
        return ir.ceildiv(sizes[mapped.args[0]], mapped.args[1])
    return ir.const(mapped.high + 1)


def _place(tile: Tile, layout: object) -> Placement:
    tensor = check_viewable(tile, "A layout").buffer
    if not isinstance(layout, Layout) or tile.dtype.code:
        raise unsupported(f"the tensor {tile.name} cannot take this kind of layout", "Give it a T.Layout, or none.")
    if layout.extents != tensor.shape:
        message = f"the layout is for the shape {shape_text(layout.extents)}, not for {tile!r}"
        raise invalid(message, f"Build it with T.Layout({tile.name}.shape, ...).")
    axes = tuple(ir.Var.below(f"axis{axis}", extent) for axis, extent in enumerate(tensor.shape))
    mapped = extents_of(layout.forward_fn(*map(values.index, axes)), "a layout's index")
    sizes: dict[ir.Expr, ir.Expr] = dict(zip(axes, tensor.shape, strict=True))
    shape = [_extent(item, sizes) for item in mapped]
    view = ir.Buffer.dense(f"{tensor.name}_placed", tensor.dtype, Space.GLOBAL, shape, here(), tensor.storage)
    if fits_in(view, tensor) is None or any(item.low < 0 or item.reads_memory for item in mapped):
        message = f"the layout spreads {tile!r} over {shape_text(shape)}, which may not fit in its memory"
        raise invalid(message, "Make each extent a static multiple of what the layout divides it by.")
    return Placement(tensor, view, axes, mapped)


def annotate_layout(layout_map: Mapping[object, object]) -> None:
    """Gives buffers their layouts, for the current kernel."""
    launch = current().kernel("T.annotate_layout")
    for tile, layout in layout_map.items():
        if not isinstance(tile, Tile):
            raise invalid(f"`{tile!r}` is not a buffer", "Pass a dict from whole buffers to layouts.")
        if tile.buffer.space is Space.GLOBAL:
            if tile in launch.touched:
                raise invalid(f"{tile.name} gets its layout after its first use", "Move this to the kernel's start.")
            launch.placements[tile] = _place(tile, layout)


def annotate_safe_value(safe_value_map: Mapping[object, object]) -> None:
    """Has loads outside these tensors give a value other than 0, until the kernel or `T.sblock` ends."""
    launch = current().kernel("T.annotate_safe_value")
    for key, value in safe_value_map.items():
        tile = check_viewable(key, "T.annotate_safe_value", dense=False)
        if tile.dtype.code:
            raise unsupported(f"a tensor of {tile.dtype} cannot take a safe value", "Test its indices yourself.")
        axes = tuple(ir.Var.below(f"axis{axis}", extent) for axis, extent in enumerate(tile.buffer.shape))
        launch.placements.setdefault(tile, Placement(tile.buffer, tile.buffer, axes, axes))
        launch.safe_values[tile] = tile.dtype(value).expr


@contextlib.contextmanager
def sblock(name: str = "") -> Iterator[None]:
    """TVM's block, which here only bounds the reach of safe values."""
    launch = current().kernel("T.sblock")
    outer = dict(launch.safe_values)
    yield
    launch.safe_values = outer
