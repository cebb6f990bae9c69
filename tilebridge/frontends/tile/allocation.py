"""Allocating buffers, and viewing them with another shape or dtype. Only a variable starts with a value."""

from __future__ import annotations

import math
from collections import Counter

from tilebridge.core import ir
from tilebridge.core.ir import Space
from tilebridge.frontends.tile import dtypes, values
from tilebridge.frontends.tile.buffers import CodedTensor, Tile, Variable, shape_text
from tilebridge.frontends.tile.builder import current
from tilebridge.frontends.tile.declarations import declaration, extents_of
from tilebridge.frontends.tile.positions import here, invalid, unsupported

LARGEST_LOCAL = 512 << 10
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
    if not isinstance(dtype, dtypes.dtype):
        from tilebridge.frontends.tile.vectors import VectorTile, VectorType

        if vector := VectorType.named(dtype):
            return VectorTile(
                allocate(name, space, [*extents, vector.lanes], vector.element).buffer, vector.element, launch
            )
    kind = dtypes.dtype(dtype)
    if space is Space.LOCAL and (size := math.prod(extents) * kind.stored.bytes) > LARGEST_LOCAL:
        hint = f"A thread can have {LARGEST_LOCAL}. Use T.alloc_global for more."
        raise unsupported(f"{name} takes {size} bytes on each thread", hint)
    return Tile(ir.Buffer.dense(name, kind.stored, space, extents, here()), kind, launch)


def allocate_variable(name: str, dtype: object) -> Variable:
    return Variable(allocate(name, Space.LOCAL, 1, dtypes.dtype(dtype)), (ir.ZERO,), is_new=True)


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
    """A mutable scalar per thread. A second argument is its initial value (else 0), or its scope if a string."""
    initial = [arg for arg in (*args, init) if arg is not None and not isinstance(arg, str)]
    if len(initial) > 1:
        raise invalid(f"T.alloc_var has {len(initial)} initial values", "Give one, by position or as `init=`.")
    if _space(next((arg for arg in args if isinstance(arg, str)), scope)) is not Space.LOCAL:
        raise unsupported("a variable belongs to one thread", "For a shared scalar, use T.alloc_shared((1,), dtype).")
    variable = allocate_variable(current().take_name("variable"), dtype)
    variable.tile.write(variable.indices, initial[0] if initial else 0)
    return variable


def alloc_global(shape: object, dtype: object = "float32", scope: str = "global") -> Tile:
    """A tensor that lasts for one call, and that all its kernels can use."""
    builder, span = current(), here()
    tile = declaration(shape, dtype).make(builder.take_name("scratch"), span)
    if any(extent.reads_memory or not extent.free.isdisjoint(builder.homes) for extent in tile.buffer.shape):
        raise invalid(f"the shape of {tile!r} is not known at the launch", "Build it from sizes and scalar parameters.")
    builder.check_visible(tile.buffer.shape, span)
    builder.scratch.append(tile.memory)
    return tile


def alloc_buffer(shape: object, dtype: object = "float32", scope: str = "global") -> Tile:
    """TVM's name for every allocation."""
    return alloc_global(shape, dtype) if scope == "global" else alloc_shared(shape, dtype, scope)


def fits_in(view: ir.Buffer, base: ir.Buffer) -> bool | None:
    """Whether a dense view takes exactly the bytes of `base` (True), fewer (False), or perhaps more (None)."""
    (view_sizes, view_bits), (base_sizes, base_bits) = _factors(view), _factors(base)
    return view_bits == base_bits if view_sizes == base_sizes and view_bits <= base_bits else None


def _factors(buffer: ir.Buffer) -> tuple[Counter[ir.Expr], int]:
    """Its size in bits, as a product of symbols and a number."""
    symbols, number, pending = Counter[ir.Expr](), buffer.dtype.bits, list(buffer.shape)
    while pending:
        factor = pending.pop()
        if isinstance(factor, ir.Const):
            number *= factor.low
        elif ir.is_op(factor, ir.Op.CAST) and factor.dtype is ir.INDEX and factor.args[0].dtype.is_integer:
            pending += factor.args
        elif ir.is_op(factor, ir.Op.MUL) or (
            isinstance(factor, ir.Sum) and len(factor.args) == 1 and not factor.constant
        ):
            pending += factor.args
            number *= factor.factors[0] if isinstance(factor, ir.Sum) else 1
        else:
            symbols[factor] += 1
    return symbols, number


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
    made, is_tensor = declared.make(builder.take_name(f"{tile.name}_view"), here()), tile.buffer.space is Space.GLOBAL
    if not is_tensor and declared.dtype != tile.dtype and (declared.dtype.code or tile.dtype.code):
        hint = "View the tensor before copying it, or use T.reinterpret on the elements."
        raise unsupported(f"a {tile.scope()} buffer of {tile.dtype} cannot be viewed as {declared.dtype}", hint)
    own = made.memory if is_tensor else made.buffer
    buffer = ir.Buffer(own.name, own.dtype, tile.buffer.space, own.shape, own.strides, own.span, tile.memory.storage)
    if strides is None and not fits_in(buffer, tile.memory):
        message = f"{declared.dtype} {shape_text(declared.extents)} is not the size of {tile!r} of {tile.dtype}"
        raise invalid(message, "A view must have the same number of bytes.")
    if is_tensor and declared.dtype.code:
        return CodedTensor(made.buffer, declared.dtype, buffer)
    return Tile(buffer, declared.dtype, tile.owner)


def reshape(src: object, shape: object) -> Tile:
    return view(src, shape)
