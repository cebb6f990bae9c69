"""The functions of `tilebridge.language` that random programs use, with NumPy."""

import functools

import numpy as np

from tests.fuzz.arrays import (
    Array,
    Box,
    Element,
    convert,
    is_float,
    numpy_dtype,
    promote,
    require,
    require_exact,
    uniform,
)

FOLDS = {
    "sum": np.add,
    "add": np.add,
    "max": np.maximum,
    "min": np.minimum,
    "bitand": np.bitwise_and,
    "bitor": np.bitwise_or,
    "bitxor": np.bitwise_xor,
}
WARP = 32


def box_of(operand, other=None):
    """A start point takes its extents from the other operand."""
    if isinstance(operand, Element):
        extents = (1,) * len(operand.indices) + tuple(box_of(other).extents)
        return Box(operand.array, tuple(map(uniform, operand.indices)), extents[-len(operand.indices) :])
    return operand if isinstance(operand, Box) else operand.whole


def copy(source, dest):
    box_of(dest, source).write(box_of(source, dest).read())


def fill(dest, value=0):
    box_of(dest).write(np.full(box_of(dest).extents, uniform(value)))


def view(base, shape, dtype=None):
    data = base.data.reshape(-1).view(numpy_dtype(dtype) if dtype else base.dtype).reshape(shape)
    return Array(data, base.space, base.known)


def _wide(values):
    return values.astype(np.float64 if is_float(values.dtype) else np.int64)


def _terms(kind, values, dtype, dim):
    """Sources convert to the result's dtype, except that narrow floats add up in float32."""
    dtype = np.dtype(np.float32) if kind == "sum" and is_float(dtype) and dtype.itemsize < 4 else dtype
    terms = np.concatenate([_wide(convert(part, dtype)) for part in values], dim)
    require_exact(np.abs(terms).sum(dim) if kind == "sum" else 0, dtype)
    return terms


def reduce(kind, source, dest, dim=-1, clear=True):
    values, dest = box_of(source).read(), box_of(dest)
    values, kind = np.abs(values) if kind.startswith("abs") else values, kind.removeprefix("abs")
    old = [] if clear else [dest.read().reshape(np.take(values, [0], dim).shape)]
    dest.write(FOLDS[kind].reduce(_terms(kind, [values, *old], dest.array.dtype, dim), dim))


def scan(kind, source, dest=None, dim=0, reverse=False):
    dest = box_of(dest or source)
    flip = functools.partial(np.flip, axis=dim) if reverse else np.asarray
    dest.write(flip(FOLDS[kind].accumulate(flip(_terms(kind, [box_of(source).read()], dest.array.dtype, dim)), dim)))


def fold(sources, dests, dim, combine, identity):
    values = [np.moveaxis(box_of(source).read(), dim, 0) for source in sources]
    totals = identity
    for items in zip(*values, strict=True):
        totals = combine(*totals, *items)
    for dest, total in zip(dests, totals, strict=True):
        box_of(dest).write(total)


def gemm(a, b, c, transpose_A=False, transpose_B=False, policy=None, clear_accum=False):
    def matrix(operand, transposed=False):
        values = _wide(box_of(operand).read().reshape(box_of(operand).extents[-2:]))
        return values.T if transposed else values

    left, right, dest = matrix(a, transpose_A), matrix(b, transpose_B), box_of(c)
    old = 0 if uniform(clear_accum) else matrix(c)
    magnitude = np.abs(left) @ np.abs(right) + np.abs(old)
    require_exact(magnitude, dest.array.dtype)
    if box_of(a).array.dtype.name.startswith("float8"):
        require_exact(magnitude, np.dtype(np.float16))  # Hopper adds these products in fewer bits than float32.
    dest.write(left @ right + old)


def atomic(kind, active, dest, value, return_prev=False, memory_order=None):
    if isinstance(value, Array | Box):
        dest, active = box_of(dest, value), True
        value = box_of(value).read().reshape(dest.extents)
    array = dest.array
    value, active, *indices = np.broadcast_arrays(convert(value, array.dtype), active, *dest.indices)
    lanes, cells = array.cells(indices, active)
    old = array.load(indices, active)
    if return_prev:
        places = np.ravel_multi_index(cells, array.data.shape)
        require(len(np.unique(places)) == len(places), "an atomic's result depends on the order")
    if kind == "add":
        np.add.at(array.added, cells, np.abs(_wide(value[lanes])))
        require_exact(array.added[cells] + np.abs(_wide(old[lanes])), array.dtype)
    FOLDS.get(kind, FOLDS.get(f"bit{kind}")).at(array.data, cells, value[lanes])
    return old


def shuffle(kind, active, value, operand, width=WARP):
    value, thread = np.broadcast_arrays(value, np.arange(len(active)))
    lane = thread % width
    wanted = {"sync": operand % width, "xor": lane ^ operand, "up": lane - operand, "down": lane + operand}[kind]
    source = np.where((wanted >= 0) & (wanted < width), thread - lane + wanted, thread)
    require(active.all() and source < len(active), "a shuffle reads an absent lane")
    return value[source]


def warp_reduce(kind, active, value):
    require(active, "a warp's reduction misses some lanes")
    value, thread = np.broadcast_arrays(value, np.arange(len(active)))
    require_exact(np.add.reduceat(np.abs(_wide(value)), thread[::WARP]) if kind == "sum" else 0, value.dtype)
    return convert(FOLDS[kind].reduceat(_wide(value), thread[::WARP])[thread // WARP], value.dtype)


def _family(prefix, function, kinds):
    return {prefix + kind: functools.partial(function, kind) for kind in kinds.split()}


OF_TILES = {
    "copy": copy,
    "tma_copy": copy,
    "fill": fill,
    "clear": fill,
    "view": view,
    "reshape": view,
    "gemm": gemm,
    "wgmma_gemm": gemm,
    "fold": fold,
    **_family("reduce_", reduce, "sum max min abssum absmax bitand bitor bitxor"),
    **_family("cum", scan, "sum max"),
}
OF_LANES = {
    **_family("atomic_", atomic, "add max min and or xor"),
    **_family("shfl_", shuffle, "sync xor up down"),
    **_family("warp_reduce_", warp_reduce, "sum max min"),
}
OF_SCALARS = {
    "cast": lambda value, dtype: convert(value, numpy_dtype(dtype)),
    "abs": np.abs,
    "min": lambda a, b: np.minimum(*promote(a, b)),
    "max": lambda a, b: np.maximum(*promote(a, b)),
    "clamp": lambda value, low, high: OF_SCALARS["min"](OF_SCALARS["max"](value, low), high),
    "ceildiv": lambda a, b: -(-a // b),
    "truncmod": lambda a, b: np.fmod(*promote(a, b)),
}
