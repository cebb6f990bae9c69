"""PTX ISA, "Asynchronous copy": cp.async and the bulk copies. Tensor limits are those of cuTensorMapEncodeTiled."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from tilebridge.backends.cuda.instructions import (
    AsyncCopy,
    AsyncCopyArrive,
    AsyncCopyCommit,
    AsyncCopyWait,
    BulkCommit,
    BulkLoad,
    BulkStore,
    BulkWait,
    PrefetchDescriptor,
    ProxyFence,
    TensorLoad,
    TensorStore,
)
from tilebridge.backends.cuda.models.mbarriers import start_copy, users
from tilebridge.backends.cuda.models.rules import CHUNK, require, require_aligned, swizzled
from tilebridge.core.ir import AtomicOp, Instruction, Space
from tilebridge.core.ir.ops import Array
from tilebridge.plugins.simulation import Location, Model, Pieces, Queue, TensorView, Threads

_COPIES = Queue("cp.async")
_BULK_READS = Queue("bulk reads", bypasses=True)
_BULK_WRITES = Queue("bulk writes", bypasses=True)

_WORDS = ("int32", "uint32", "int64", "uint64")
_ORDERED = ("float16", "bfloat16", *_WORDS)
_REDUCTIONS = {
    AtomicOp.ADD: (*_ORDERED, "float32", "float64"),
    AtomicOp.MIN: _ORDERED,
    AtomicOp.MAX: _ORDERED,
    AtomicOp.AND: _WORDS,
    AtomicOp.OR: _WORDS,
    AtomicOp.XOR: _WORDS,
}
"""PTX ISA, "cp.reduce.async.bulk"."""
_NOT_IN_TENSORS = ("float64", "int64")
"""The ISA's "cp.reduce.async.bulk.tensor" lacks only their sums, but an H100 faults on further reductions of int64."""


def _async_copy(threads: Threads, copy: AsyncCopy, dest: Location, source: Location, valid: Array) -> None:
    require(threads, copy.size in (4, 8, 16), f"cp.async copies 4, 8 or 16 bytes, not {copy.size}")
    spaces = dest.buffer.space is Space.SHARED and source.buffer.space is Space.GLOBAL
    require(threads, spaces, "cp.async copies from global to shared memory")
    data, lanes = np.zeros((len(valid), copy.size), np.uint8), valid.nonzero()[0]
    data[lanes] = threads.read(Pieces(source.buffer, lanes, source.address[lanes], copy.size), _COPIES)
    threads.write(Pieces(dest.buffer, threads.lanes, dest.address, copy.size), data, _COPIES)


def _async_arrive(threads: Threads, _: AsyncCopyArrive, barrier: Location) -> None:
    """Without `.noinc` it adds an arrival and makes it, so the phase only has to wait for the copies."""
    for lanes, signal in users(threads, barrier):
        threads.hand_over(_COPIES, lanes, signal)


def _runs(
    threads: Threads, tile: Location, tensor: Location, size: int, piece: int = CHUNK
) -> Iterator[tuple[int, Pieces, Pieces]]:
    """For each lane of a copy with no descriptor, the pieces in shared memory and those in global memory."""
    require(threads, size > 0 and size % CHUNK == 0, f"a bulk copy moves a multiple of {CHUNK} bytes, not {size}")
    spaces = tile.buffer.space is Space.SHARED and tensor.buffer.space is Space.GLOBAL
    require(threads, spaces, "a bulk copy is between global and shared memory")
    for end in (tile, tensor):
        require_aligned(threads, f"the bulk copy's run of {end.buffer.name}", end.address, CHUNK)
    steps = np.arange(0, size, piece)
    for lane in threads.lanes.tolist():
        near, far = (
            Pieces(e.buffer, np.full(len(steps), lane), e.address[lane] + steps, piece) for e in (tile, tensor)
        )
        yield lane, near, far


def _bulk_load(threads: Threads, load: BulkLoad, tile: Location, tensor: Location, barrier: Location) -> None:
    for lane, dest, source in _runs(threads, tile, tensor, load.size):
        signal = int(barrier.address[lane])
        threads.send(dest, threads.fetch(source, signal), signal, start_copy(threads, barrier, lane, load.size))


def _deliver(threads: Threads, reduce: AtomicOp | None, dest: Pieces, data: Array) -> None:
    if reduce is None:
        threads.write(dest, data, _BULK_WRITES)
    else:
        threads.update(reduce, dest, data, _BULK_WRITES)


def _bulk_store(threads: Threads, store: BulkStore, tile: Location, tensor: Location) -> None:
    dtype = tensor.buffer.dtype
    if store.reduce is not None:
        legal = dtype.name in _REDUCTIONS.get(store.reduce, ())
        require(threads, legal, f"a bulk copy cannot {store.reduce.value} {dtype}")
    for _, source, dest in _runs(threads, tile, tensor, store.size, dtype.bytes if store.reduce else CHUNK):
        _deliver(threads, store.reduce, dest, threads.read(source, _BULK_READS))


def _require_encodable(threads: Threads, tensor: TensorView) -> None:
    rank, inner = len(tensor.shape), tensor.box[0] * tensor.buffer.dtype.bytes
    limits = {
        "it needs 1 to 5 axes": 1 <= rank <= 5 and len(tensor.box) == rank == len(tensor.strides) + 1,
        "its base must be aligned to 16 bytes": tensor.address % 16 == 0,
        "each extent must be 1 to 2^32": all(1 <= extent <= 1 << 32 for extent in tensor.shape),
        "each stride must be a multiple of 16 below 2^40": all(
            s % 16 == 0 and 0 <= s < 1 << 40 for s in tensor.strides
        ),
        "each side of the box must be 1 to 256": all(1 <= side <= 256 for side in tensor.box),
        "the box's inner side must be a multiple of 16 bytes": inner % 16 == 0,
        "the swizzle must span 32, 64 or 128 bytes": tensor.swizzle in (0, 32, 64, 128),
        "the box's inner side must not exceed the swizzle's span": not tensor.swizzle or inner <= tensor.swizzle,
        "a box narrower than its swizzle has no model": inner >= tensor.swizzle,
    }
    for limit, holds in limits.items():
        if not holds:
            facts = f"shape {tensor.shape}, strides {tensor.strides}, box {tensor.box}, swizzle {tensor.swizzle}"
            require(threads, False, f"the tensor map of {tensor.buffer.name} ({facts}) is illegal: {limit}")


def _require_copy(threads: Threads, rank: int, tile: Location, tensor: TensorView, origin: Sequence[Array]) -> None:
    _require_encodable(threads, tensor)
    require(threads, rank == len(origin) == len(tensor.shape), f"the tensor map does not have {rank} axes")
    require(threads, tile.buffer.space is Space.SHARED, "the box must be in shared memory")
    require_aligned(threads, "the box", tile.address, 128)
    for start in origin:
        require(threads, start == start.astype(np.int32), "a coordinate does not fit 32 bits")
    require_aligned(threads, "the start of the box's rows", origin[0] * tensor.buffer.dtype.bytes, CHUNK)


def _shared_box(tile: Location, tensor: TensorView, lane: int) -> Pieces:
    """The box is dense, innermost axis first, before the swizzle."""
    chunks = math.prod(tensor.box) * tensor.buffer.dtype.bytes // CHUNK
    addresses = swizzled(tile.address[lane] + CHUNK * np.arange(chunks), tensor.swizzle)
    return Pieces(tile.buffer, np.full(chunks, lane), addresses, CHUNK)


def _global_box(tensor: TensorView, origin: Sequence[Array], lane: int, size: int) -> tuple[Pieces, Array]:
    """The pieces of the box that are inside the tensor, and the position of each among all of the box's."""
    element = tensor.buffer.dtype.bytes
    addresses, inside = np.array([tensor.address]), np.array([True])
    for axis in reversed(range(len(origin))):
        position = int(origin[axis][lane]) + np.arange(0, tensor.box[axis], 1 if axis else size // element)
        addresses = (addresses[:, None] + position * (tensor.strides[axis - 1] if axis else element)).ravel()
        inside = (inside[:, None] & (position >= 0) & (position < tensor.shape[axis])).ravel()
    kept = inside.nonzero()[0]
    return Pieces(tensor.buffer, np.full(len(kept), lane), addresses[kept], size), kept


def _boxes(
    threads: Threads, tile: Location, tensor: TensorView, origin: Sequence[Array], largest: int = CHUNK
) -> Iterator[tuple[int, Pieces, Pieces, Array]]:
    size = math.gcd(largest, tensor.shape[0] * tensor.buffer.dtype.bytes)
    for lane in threads.lanes.tolist():
        yield lane, _shared_box(tile, tensor, lane), *_global_box(tensor, origin, lane, size)


def _tensor_load(
    threads: Threads, load: TensorLoad, tile: Location, tensor: TensorView, barrier: Location, *origin: Array
) -> None:
    _require_copy(threads, load.rank, tile, tensor, origin)
    for lane, dest, source, kept in _boxes(threads, tile, tensor, origin):
        signal = int(barrier.address[lane])
        data = np.zeros((len(dest.lanes) * CHUNK // source.size, source.size), np.uint8)
        ranks = [rank for rank in range(load.multicast.bit_length()) if load.multicast >> rank & 1]
        peers: list[int | None] = [threads.peer(lane, rank) for rank in ranks]
        for block in peers or [None]:
            data[kept] = threads.fetch(source._replace(block=block), signal)
            threads.send(dest._replace(block=block), data, signal, start_copy(threads, barrier, lane, data.size, block))


def _tensor_store(threads: Threads, store: TensorStore, tile: Location, tensor: TensorView, *origin: Array) -> None:
    _require_copy(threads, store.rank, tile, tensor, origin)
    for start in origin:
        require(threads, start >= 0, "a stored box must not start at a negative coordinate")
    dtype = tensor.buffer.dtype
    if store.reduce is not None:
        legal = dtype.name in _REDUCTIONS.get(store.reduce, ()) and dtype.name not in _NOT_IN_TENSORS
        require(threads, legal, f"a tensor copy cannot {store.reduce.value} {dtype}")
    # Seen on an H100: a row that ends within 16 bytes is written to the end of those.
    per_chunk = CHUNK // dtype.bytes
    tensor = tensor._replace(shape=(-(-tensor.shape[0] // per_chunk) * per_chunk, *tensor.shape[1:]))
    for _, source, dest, kept in _boxes(threads, tile, tensor, origin, dtype.bytes if store.reduce else CHUNK):
        _deliver(threads, store.reduce, dest, threads.read(source, _BULK_READS).reshape(-1, dest.size)[kept])


def _bulk_commit(threads: Threads, _: BulkCommit) -> None:
    threads.commit(_BULK_READS)
    threads.commit(_BULK_WRITES)


def _bulk_wait(threads: Threads, wait: BulkWait) -> None:
    threads.wait(_BULK_READS, wait.pending)
    if not wait.reads_only:
        threads.wait(_BULK_WRITES, wait.pending)


MODELS: dict[type[Instruction], Model] = {
    AsyncCopy: Model(_async_copy),
    AsyncCopyArrive: Model(_async_arrive),
    AsyncCopyCommit: Model(lambda threads, _: threads.commit(_COPIES)),
    AsyncCopyWait: Model(lambda threads, wait: threads.wait(_COPIES, wait.pending)),
    BulkLoad: Model(_bulk_load),
    BulkStore: Model(_bulk_store),
    TensorLoad: Model(_tensor_load),
    TensorStore: Model(_tensor_store),
    PrefetchDescriptor: Model(lambda threads, _, tensor: _require_encodable(threads, tensor)),
    BulkCommit: Model(_bulk_commit),
    BulkWait: Model(_bulk_wait),
    ProxyFence: Model(lambda threads, _: threads.fence_memory()),
}
