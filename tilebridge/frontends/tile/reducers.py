"""Reductions that user code feeds one value at a time: reducers, and TVM's all-reduce over an axis of the threads."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tilebridge.core import ir
from tilebridge.core.ir import AtomicOp, Space
from tilebridge.frontends.tile import externs, kernels, threads, values
from tilebridge.frontends.tile.allocation import allocate, allocate_variable
from tilebridge.frontends.tile.buffers import Element, Indices, Tile
from tilebridge.frontends.tile.builder import current
from tilebridge.frontends.tile.copies import copy, fill
from tilebridge.frontends.tile.loops import for_each
from tilebridge.frontends.tile.positions import invalid, unsupported
from tilebridge.frontends.tile.reductions import identity_of

_ATOMICS = {
    "sum": AtomicOp.ADD,
    "max": AtomicOp.MAX,
    "min": AtomicOp.MIN,
    "bitand": AtomicOp.AND,
    "bitor": AtomicOp.OR,
    "bitxor": AtomicOp.XOR,
}


class Reducer(Tile):
    """A shared buffer whose updates are atomics, so that each counts once however a loop is spread over the threads.

    Until it is finalized, a read gives the identity. `r[i] = r[i] + x` then stores just the contribution.
    """

    def __init__(self, tile: Tile, kind: str) -> None:
        super().__init__(tile.buffer, tile.dtype, tile.owner)
        self.op, self.identity = _ATOMICS[kind], values.convert(identity_of(kind, tile.buffer.dtype), tile.buffer.dtype)
        self.is_open = True
        self.was_read = False

    def read(self, indices: Indices) -> ir.Expr:
        self.was_read = True
        return self.identity if self.is_open else super().read(indices)

    def __setitem__(self, key: Any, value: object) -> None:
        was_open, was_read, place = self.is_open, self.was_read, self[key]
        if was_open and was_read and isinstance(place, Element):
            self.contribute(place.indices, value)
        else:
            super().__setitem__(key, value)
        self.is_open, self.was_read = was_open, False

    def write(self, indices: Indices, value: object) -> None:
        """Filling it with the identity starts a new reduction."""
        self.is_open |= self.dtype(value).expr is self.identity
        self.was_read = False
        super().write(indices, value)

    def contribute(self, indices: Indices, value: object) -> None:
        self.touch().reducers[self.buffer] = self.identity
        current().emit(ir.Atomic(self.op, self.buffer, indices, (values.convert(value, self.buffer.dtype),)))


def alloc_reducer(shape: object, dtype: object, op: str = "sum", replication: str | None = None) -> Reducer:
    """A tile that the iterations of `T.Parallel` loops combine values into."""
    if op not in _ATOMICS:
        raise invalid(f"there is no reducer for {op!r}", f"The kinds are {', '.join(_ATOMICS)}.")
    return Reducer(allocate(current().take_name("reducer"), Space.SHARED, shape, dtype), op)


def _reducer(tile: object, what: str) -> Reducer:
    if not isinstance(tile, Reducer):
        raise invalid(f"{what} needs a reducer, not `{tile!r}`", "Make one with T.alloc_reducer.")
    return tile


def reducer_init(reducer: object, init: object = None) -> None:
    """Starts a reduction. `init` counts once in each element."""
    tile = _reducer(reducer, "T.reducer_init")
    fill(tile, values.Value(tile.identity) if init is None else init)
    tile.is_open = True


def reducer_update(target: Any, value: object) -> None:
    tile = _reducer(getattr(target, "tile", target), "T.reducer_update")
    if not (current().in_parallel and tile.is_open):
        hint = "Put it in a T.Parallel loop, between T.reducer_init and T.finalize_reducer."
        raise invalid("T.reducer_update is outside any T.Parallel, or after the reducer's end", hint)
    tile.contribute(target.indices, value)


def finalize_reducer(reducer: object, dst: object = None, batch: int = 1, annotations: object = None) -> None:
    """Makes the result readable, in the reducer or in `dst`."""
    tile = _reducer(reducer, "T.finalize_reducer")
    current().collective("T.finalize_reducer")
    tile.is_open = False
    if dst is not None:
        copy(tile, dst)


@dataclass(frozen=True)
class comm_reducer:
    """The operation of `T.tvm_thread_allreduce`, which `T.attr(..., "reduce_scope", ...)` puts in force."""

    combiner: Callable[[Any, Any], Any]
    identity: Sequence[object]


@contextlib.contextmanager
def attr(node: object, attr_key: str, value: Any) -> Iterator[None]:
    launch = current().kernel("T.attr")
    outer = launch.all_reducer
    if attr_key == "pragma_import_c":
        externs.import_source(value)
    elif attr_key == "reduce_scope":
        launch.all_reducer = node
    else:
        raise unsupported(f"T.attr({attr_key!r}) is not supported", "Remove it if it is only a hint.")
    yield
    launch.all_reducer = outer


def tvm_thread_allreduce(count: object, value: Any, where: object, dest: Any, *axes: Any, dtype: object = None) -> None:
    """Combines `value` over the threads that differ only in the given thread id, and stores the result on each."""
    launch = current().collective("T.tvm_thread_allreduce")
    ids = [kernels.get_thread_binding(dim).expr for dim in range(len(launch.thread_extents))]
    how = launch.all_reducer
    if not isinstance(how, comm_reducer) or len(axes) != 1 or values.offset(axes[0]) not in ids:
        hint = 'Give one value and one thread id, under `with T.attr(T.comm_reducer(...), "reduce_scope", ...)`.'
        raise unsupported("this form of T.tvm_thread_allreduce is not supported", hint)
    axis = ids.index(values.offset(axes[0]))
    step, extent = math.prod(launch.thread_extents[:axis]), launch.thread_extents[axis]
    total = allocate_variable("total", dest.tile.dtype)
    total.store(values.Value(ir.select(values.condition(where), *values.promote([value, how.identity[0]])[0])))
    in_warp = 1
    if step.bit_count() == 1 and launch.threads % kernels.WARP == 0:
        in_warp = math.gcd(extent, max(kernels.WARP // step, 1))
    for level in range(in_warp.bit_length() - 1):
        total.store(how.combiner(total.snapshot(), threads.shfl_xor(total, step << level)))
    if in_warp < extent:
        partial = allocate("partial", Space.SHARED, launch.threads, dest.tile.dtype)
        partial.write((launch.thread,), total)
        total.store(how.identity[0])
        first = launch.thread - ids[axis] * step

        def gather(at: Sequence[ir.Expr]) -> None:
            total.store(how.combiner(total.snapshot(), Element(partial, (first + at[0] * (in_warp * step),))))

        for_each([ir.const(extent // in_warp)], gather, shared=False)
    dest.tile.write(dest.indices, total)
