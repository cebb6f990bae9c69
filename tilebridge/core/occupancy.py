"""How many blocks of a kernel with roles fit on a multiprocessor, and how they share its registers."""

from __future__ import annotations

from dataclasses import dataclass

from tilebridge.core.ir import Body, Buffer, Space
from tilebridge.core.liveness import lifetimes, peak
from tilebridge.core.passes.context import Context

_BESIDE_FRAGMENTS = 32
"""Registers for addresses, counters and values in flight."""
_PRODUCER_REGISTERS = (40, 24)
_GRANULE = 8
_MOST_RESIDENT = 4


@dataclass(frozen=True)
class Registers:
    """Per thread."""

    launched: int
    worker: int
    producer: int


def footprint(buffer: Buffer, context: Context) -> int:
    """The bytes of a shared buffer."""
    return context.shared_layout(buffer).size(buffer).high * buffer.dtype.bytes


def registers_needed(body: Body, context: Context) -> int:
    """An estimate for one of the user's threads."""

    def words(buffer: Buffer) -> int:
        layout = context.layouts.get(buffer)
        return -(-(layout.registers if layout else -(-buffer.size // context.threads)) * buffer.dtype.bytes // 4)

    return peak(lifetimes(body, Space.FRAGMENT, context), words) + _BESIDE_FRAGMENTS


def share_registers(resident: int, needed: int, context: Context) -> Registers:
    """The producer's group gives up what it can, and more than is comfortable only if the workers need it."""
    target, group = context.target, context.bulk_engine.group_threads if context.bulk_engine else 0
    total = context.threads + group
    most = target.registers_per_thread // _GRANULE * _GRANULE
    launched = min(target.registers_per_unit // (resident * total) // _GRANULE * _GRANULE, most)
    for producer in _PRODUCER_REGISTERS:
        worker = min((launched * total - producer * group) // context.threads // _GRANULE * _GRANULE, most)
        if worker >= needed + _BESIDE_FRAGMENTS:
            break
    return Registers(launched, worker, producer)


def shared_share(resident: int, context: Context) -> int:
    """The bytes that each of so many blocks can have."""
    target = context.target
    per_unit = target.shared_bytes_per_unit or target.shared_bytes
    return min(per_unit // resident - target.reserved_shared_bytes, target.shared_bytes)


def resident_blocks(shared_bytes: int, needed: int, context: Context) -> int:
    fitting = (
        count
        for count in range(_MOST_RESIDENT, 1, -1)
        if shared_bytes <= shared_share(count, context) and needed <= share_registers(count, needed, context).worker
    )
    return next(fitting, 1)
