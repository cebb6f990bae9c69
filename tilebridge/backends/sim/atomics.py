"""Atomics. The lanes that hit one address act one after another, in an order that the seed decides."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tilebridge.backends.sim.accesses import Access, Kind
from tilebridge.backends.sim.batch import Batch, is_widened
from tilebridge.backends.sim.frames import run_starts
from tilebridge.backends.sim.memory import Memory, piece_type
from tilebridge.backends.sim.ordering import Message
from tilebridge.core.ir import Atomic, AtomicOp, DType, Op, Order, Scope
from tilebridge.core.ir.ops import Array, compute

ACQUIRING = frozenset({Order.CONSUME, Order.ACQUIRE, Order.ACQ_REL, Order.SEQ_CST})
_RELEASING = frozenset({Order.RELEASE, Order.ACQ_REL, Order.SEQ_CST})
_OVERWRITING = (AtomicOp.STORE, AtomicOp.EXCHANGE)


def execute(batch: Batch, stmt: Atomic, threads: Array, index: Array, operands: Sequence[Array]) -> Array:
    """A row of old values for each thread. `operands` are the statement's values, and then what it expects."""
    dtype, op = stmt.buffer.dtype, stmt.op
    kind = Kind(writes=op is not AtomicOp.LOAD, reads=op not in _OVERWRITING or bool(stmt.results), scope=stmt.scope)
    addresses = batch.address(stmt.buffer, index)
    memory, access = batch.access(kind, stmt.buffer, threads, addresses, stmt.width * dtype.bytes)
    order = batch.launch.random.permutation(len(threads))
    order = order[np.argsort(access.offsets[order], kind="stable")]
    old = np.empty((len(threads), stmt.width), dtype.numpy)
    for element in range(stmt.width):
        offsets = access.offsets[order] + element * dtype.bytes
        if op is AtomicOp.LOAD:
            old[:, element] = memory.get(access.offsets + element * dtype.bytes, dtype.bytes).view(dtype.numpy)
        else:
            expected = operands[-1][order] if op is AtomicOp.CAS else None
            old[order, element] = apply(memory, op, dtype, offsets, operands[element][order], expected)
    if memory.shadow is not None:
        # An acquire orders the atomic itself after what it learns of, and a release covers the atomic itself.
        if batch.acquires and stmt.order in ACQUIRING:
            _acquire(batch, stmt, memory, access)
        if (effect := _narrowed(stmt, access, operands) if is_widened(stmt.buffer) else access) is not None:
            memory.shadow.record(batch, effect)
        if batch.acquires and op is not AtomicOp.LOAD:
            bits = piece_type(dtype.bytes)
            wrote = old[:, 0].view(bits) == operands[-1].view(bits) if op is AtomicOp.CAS else np.ones(len(old), bool)
            _release(batch, stmt, memory, access, order[wrote[order]])
    return old


def _narrowed(stmt: Atomic, access: Access, operands: Sequence[Array]) -> Access | None:
    """The elements that a compare-and-swap on their whole word means to change."""
    if stmt.op is not AtomicOp.CAS:
        return None if stmt.op is AtomicOp.LOAD else access
    size = stmt.buffer.storage.dtype.bytes
    new, expected = (operand.view(piece_type(size)).reshape(len(operand), -1) for operand in operands)
    lanes, part = np.nonzero(new != expected)
    chosen = access.threads[lanes], access.agents[lanes], access.offsets[lanes] + part * size
    return Access(access.kind, stmt.buffer.storage, *chosen, size) if len(lanes) else None


def apply(
    memory: Memory, op: AtomicOp, dtype: DType, offsets: Array, values: Array, expected: Array | None = None
) -> Array:
    """Applies the values in their order, and gives what each found. `offsets` are sorted."""
    starts = run_starts(offsets)
    group, first = np.cumsum(starts) - 1, starts.nonzero()[0]
    initial = memory.get(offsets[first], dtype.bytes).view(dtype.numpy)
    if op in _OVERWRITING:
        after = values
    elif expected is not None:
        after = _compare_and_swap(initial, group, values, expected)
    elif op is AtomicOp.ADD and dtype.is_float:
        after = _serial_sums(initial, first, values, dtype)
    else:
        after = _prefixes(Op[op.name], initial, first, group, values, dtype)
    last = np.append(first[1:], len(offsets)) - 1
    memory.set(offsets[first], after[last].view(piece_type(dtype.bytes)))
    before = np.roll(after, 1)
    before[first] = initial
    return before


def _prefixes(op: Op, initial: Array, first: Array, group: Array, values: Array, dtype: DType) -> Array:
    """For an associative operation, by doubling."""
    after, rank = values.copy(), np.arange(len(values)) - first[group]
    after[first] = compute(op, [initial, values[first]], dtype, dtype)
    distance = 1
    while len(later := np.flatnonzero(rank >= distance)):
        after[later] = compute(op, [after[later - distance], after[later]], dtype, dtype)
        distance *= 2
    return after


def _serial_sums(initial: Array, first: Array, values: Array, dtype: DType) -> Array:
    """Rounds after each addition: in step across the addresses while there are many, then address by address."""
    after = np.empty_like(values)
    position, end, total = first, np.append(first[1:], len(values)), initial
    while len(position) > (end - position).max(initial=0) or (len(position) and dtype.bits == 8):
        after[position] = total = compute(Op.ADD, [total, values[position]], dtype, dtype)
        left = position + 1 < end
        position, end, total = position[left] + 1, end[left], total[left]
    for start, stop, carried in zip(position, end, total, strict=True):
        after[start:stop] = np.add.accumulate(np.append(carried, values[start:stop]), dtype=values.dtype)[1:]
    return after


def _compare_and_swap(initial: Array, group: Array, values: Array, expected: Array) -> Array:
    """Each round finds, for every address, the next lane that changes it."""
    bits = piece_type(values.itemsize)
    current, wanted, new = initial.view(bits).copy(), expected.view(bits), values.view(bits)
    after, done = current[group], np.full(len(initial), -1)
    lanes = np.arange(len(values))
    while len(winners := np.flatnonzero((wanted == current[group]) & (wanted != new) & (lanes > done[group]))):
        winners = winners[run_starts(group[winners])]
        done[group[winners]], current[group[winners]] = winners, new[winners]
        after = np.where(lanes >= done[group], current[group], after)
    return after.view(values.dtype)


def _acquire(batch: Batch, stmt: Atomic, memory: Memory, access: Access) -> None:
    lanes = np.flatnonzero(list(map(memory.releases.__contains__, access.offsets.tolist())))
    if not len(lanes):
        return
    lanes = lanes[np.argsort(access.offsets[lanes], kind="stable")]
    for members in np.split(lanes, run_starts(access.offsets[lanes]).nonzero()[0][1:]):
        _hear(batch, stmt, memory.releases[int(access.offsets[members[0]])], access.threads[members])


def _hear(batch: Batch, stmt: Atomic, releases: dict[int | None, Message], threads: Array) -> None:
    blocks = batch.first_block + batch.block[threads]
    for block in sorted(set(blocks.tolist()) & releases.keys()):
        batch.ordering.hear(threads[blocks == block].tolist(), releases[block])
    if stmt.scope is not Scope.BLOCK and None in releases:
        batch.ordering.hear(threads.tolist(), releases[None])


def _release(batch: Batch, stmt: Atomic, memory: Memory, access: Access, lanes: Array) -> None:
    """A store starts a new chain of releases at its address, and any other write continues the one there."""
    releases = stmt.order in _RELEASING
    if not releases and stmt.op is not AtomicOp.STORE:
        return
    copies: dict[int, Array] = {}
    for thread, offset in zip(access.threads[lanes].tolist(), access.offsets[lanes].tolist(), strict=True):
        if stmt.op is AtomicOp.STORE:
            memory.releases.pop(offset, None)
        if releases:
            chains = memory.releases.setdefault(offset, {})
            if stmt.order in ACQUIRING:
                _hear(batch, stmt, chains, np.array([thread]))
            block = batch.first_block + thread // batch.kernel.threads
            for audience in (block,) if stmt.scope is Scope.BLOCK else (block, None):
                chains[audience] = batch.ordering.message(thread, chains.get(audience), copies)
