"""Allocating buffers, and viewing them with another shape or dtype. No allocation clears its memory."""

from __future__ import annotations

import dataclasses
import math

from tilebridge.core import ir
from tilebridge.core.ir import Space
from tilebridge.frontends.tile import dtypes, values
from tilebridge.frontends.tile.buffers import Tile, Variable, shape_text
from tilebridge.frontends.tile.builder import current
from tilebridge.frontends.tile.declarations import declaration, extents_of
from tilebridge.frontends.tile.positions import here, invalid, unsupported

_SCOPES = {
    "shared": Space.SHARED,
    "shared.dyn": Space.SHARED,
    "local.fragment": Space.FRAGMENT,
    "local": Space.LOCAL,
    "local.var": Space.LOCAL,
}


def allocate(name: str, space: Space, shape: object, dtype: object) -> Tile:
    launch = current().kernel(f"The allocation of {name}")
    extents = [values.static(values.index(extent), f"the shape of {name}") for extent in extents_of(shape)]
    if any(extent < 1 for extent in extents):
        raise invalid(f"{name} has the shape {extents}", "Every extent must be at least 1.")
    kind = dtypes.dtype(dtype)
    return Tile(ir.Buffer.dense(name, kind.stored, space, extents, here()), kind, launch)


def allocate_variable(name: str, dtype: object) -> Variable:
    return Variable(allocate(name, Space.LOCAL, 1, dtype), (ir.ZERO,), is_new=True)


def _space(scope: str) -> Space:
    if scope not in _SCOPES:
        raise unsupported(f"the scope {scope!r} is not supported", f"The scopes are {', '.join(_SCOPES)}.")
    return _SCOPES[scope]


def alloc_shared(shape: object, dtype: object = "float32", scope: str = "shared.dyn") -> Tile:
    """A buffer that the threads of a block share."""
    return allocate(current().take_name("shared"), _space(scope), shape, dtype)


def alloc_fragment(shape: object, dtype: object = "float32", scope: str = "local.fragment") -> Tile:
    """A tile spread over the registers of the block's threads."""
    return allocate(current().take_name("fragment"), _space(scope), shape, dtype)


def alloc_local(shape: object, dtype: object = "float32", scope: str = "local") -> Tile:
    """An array of which each thread has its own."""
    return allocate(current().take_name("local"), _space(scope), shape, dtype)


def alloc_var(dtype: object = "float32", *args: object, scope: str = "local.var", init: object = None) -> Variable:
    """A mutable scalar for each thread. A second argument is its initial value, or its scope if a string."""
    initial = [arg for arg in (*args, init) if arg is not None and not isinstance(arg, str)]
    if len(initial) > 1:
        raise invalid(f"T.alloc_var has {len(initial)} initial values", "Give one, by position or as `init=`.")
    if _space(next((arg for arg in args if isinstance(arg, str)), scope)) is not Space.LOCAL:
        raise unsupported("a variable belongs to one thread", "For a shared scalar, use T.alloc_shared((1,), dtype).")
    variable = allocate_variable(current().take_name("variable"), dtype)
    if initial:
        variable.tile.write(variable.indices, initial[0])
    return variable


def alloc_global(shape: object, dtype: object = "float32", scope: str = "global") -> Tile:
    """A tensor that lasts for one call, and that all its kernels can use."""
    builder, span = current(), here()
    tile = declaration(shape, dtype).make(builder.take_name("scratch"), span)
    if any(extent.reads_memory or not extent.free.isdisjoint(builder.homes) for extent in tile.buffer.shape):
        raise invalid(f"the shape of {tile!r} is not known at the launch", "Build it from sizes and scalar parameters.")
    builder.check_visible(tile.buffer.shape, span)
    builder.scratch.append(tile.buffer)
    return tile


def fits_in(view: ir.Buffer, base: ir.Buffer) -> bool | None:
    """Whether a dense view takes exactly the bytes of `base` (True), fewer (False), or perhaps more (None)."""
    sides = []
    for buffer in (view, base):
        symbolic = sorted((e for e in buffer.shape if not isinstance(e, ir.Const)), key=lambda extent: extent.order)
        sides.append((symbolic, buffer.dtype.bits * math.prod(e.low for e in buffer.shape if isinstance(e, ir.Const))))
    (view_sizes, view_bits), (base_sizes, base_bits) = sides
    return view_bits == base_bits if view_sizes == base_sizes and view_bits <= base_bits else None


def check_viewable(tile: object, what: str, dense: bool = True) -> Tile:
    if not isinstance(tile, Tile):
        raise invalid(f"{what} needs a whole buffer, not `{tile!r}`", "Apply it to the buffer, and index the result.")
    buffer = tile.buffer
    if dense and buffer.strides != ir.Buffer.dense("", buffer.dtype, buffer.space, buffer.shape).strides:
        raise unsupported(f"{what} needs a contiguous buffer, but {tile!r} is strided", "Declare it with T.Tensor.")
    return tile


def view(src: object, shape: object = None, dtype: object = None, *, strides: object = None) -> Tile:
    """The same memory with another shape or dtype. With `strides` it may cover only a part."""
    tile, builder = check_viewable(src, "T.view", dense=strides is None), current()
    if builder.launch is not None and tile in builder.launch.placements:
        raise unsupported(f"{tile.name} has a layout, so it cannot be viewed", "Remove the layout, or the view.")
    declared = declaration(tile.shape if shape is None else shape, dtype or tile.dtype, strides)
    made = declared.make(builder.take_name(f"{tile.name}_view"), here()).buffer
    buffer = dataclasses.replace(made, space=tile.buffer.space, base=tile.buffer.storage)
    if strides is None and not fits_in(buffer, tile.buffer):
        message = f"{declared.dtype} {shape_text(buffer.shape)} is not the size of {tile!r} of {tile.dtype}"
        raise invalid(message, "A view must have the same number of bytes.")
    return Tile(buffer, declared.dtype, tile.owner)


def reshape(src: object, shape: object) -> Tile:
    return view(src, shape)
