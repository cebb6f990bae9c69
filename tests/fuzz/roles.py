"""Random programs that are scheduled by hand: one warpgroup fills a ring of slots, and others empty it.

The roles share a loop in which the producer comes first, so the reference can run them in order with no barriers.
"""

import contextlib
import math

from tests.fuzz import statements
from tests.fuzz.arrays import numpy_dtype
from tests.fuzz.writer import Tile

_GROUP = 128


def write(writer):
    writer.kinds.add("roles")
    groups = list(range(writer.pick(2, 2, 3)))
    writer.threads, writer.has_roles = _GROUP * len(groups), True
    producer = groups.pop(writer.pick(0, -1))
    counter, trips, (m, n, k) = writer.name("k"), writer.pick(1, 2, 3, 5), writer.extents
    dtype = writer.pick("float16", "float16", "bfloat16", writer.dtype())
    multiplies = dtype in ("float16", "bfloat16") and writer.chance(70)
    shapes = [(m, k), (k, n)] if multiplies else [writer.shape()]
    size = sum(map(math.prod, shapes)) * numpy_dtype(dtype).itemsize
    depth = min(writer.pick(1, 2, 2, 3), max(writer.room // size, 1))
    slots = [_slot(writer, shape, dtype, depth, counter) for shape in shapes]
    consumers = [groups] if writer.chance(60) else [[group] for group in groups]
    writer.allocations.append(f"full = T.alloc_barrier({(_GROUP,) * depth})")
    writer.allocations.append(f"empty = T.alloc_barrier({(_GROUP * len(groups),) * depth})")
    slot, turn, kept = f"{counter} % {depth}", f"{counter} // {depth}", [[] for _ in consumers]
    for members, tiles in zip(consumers, kept, strict=True):
        with _role(writer, members, tiles):
            statements.load(writer, *(((m, n), "float32", "fragment") if multiplies else (shapes[0],)))
    with writer.block(f"for {counter} in T.serial({statements.trip_count(writer, trips)})"):
        with _role(writer, [producer], []), statements.scope(writer, (counter, trips)):
            writer.line(f"T.mbarrier_wait_parity(empty[{slot}], ({turn} + 1) % 2)")
            for each in slots:
                _fill(writer, each, f"full[{slot}]")
            writer.line(f"T.mbarrier_arrive(full[{slot}])")
        for members, tiles in zip(consumers, kept, strict=True):
            with _role(writer, members, [*tiles, *slots]), statements.scope(writer, (counter, trips)):
                writer.line(f"T.mbarrier_wait_parity(full[{slot}], {turn} % 2)")
                _consume(writer, slots, tiles[0])
                writer.line(f"T.mbarrier_arrive(empty[{slot}])")
    for members, tiles in zip(consumers, kept, strict=True):
        with _role(writer, members, tiles), statements.scope(writer):
            statements.several(writer, writer.below(2))
            statements.store(writer, tiles[0])


def _slot(writer, shape, dtype, depth, counter):
    ring = writer.allocate((depth, *shape), dtype, "shared")
    return Tile(ring.name, "shared", dtype, shape, (f"{counter} % {depth}", *"0" * len(shape)), writable=False)


@contextlib.contextmanager
def _role(writer, groups, tiles):
    writer.tiles = tiles
    with writer.block(f"with T.ws({', '.join(map(str, groups))})"):
        yield


def _fill(writer, slot, barrier):
    way = writer.pick("bulk", "bulk", "copy", "computed")
    if way == "computed":
        source = statements.load(writer, slot.shape)
        statements.several(writer, writer.below(2))
    else:
        source = writer.tensor(slot.shape, slot.dtype, writable=False)
    writer.line(f"T.tma_copy({source}, {slot}, barrier={barrier})" if way == "bulk" else f"T.copy({source}, {slot})")


def _consume(writer, slots, total):
    if len(slots) == 2:
        writer.kinds.add("gemm")
        explicit = writer.chance(50)
        writer.line(f"T.{'wgmma_gemm' if explicit else 'gemm'}({slots[0]}, {slots[1]}, {total})")
        if explicit:
            writer.line("T.wait_wgmma(0)")
    else:
        position = list("ijk"[: len(total.shape)])
        with writer.block(f"for {', '.join(position)} in T.Parallel({', '.join(map(str, total.shape))})"):
            writer.line(f"{total.at(position)} += {slots[0].at(position)}")
    statements.several(writer, writer.pick(0, 0, 1, 2))
