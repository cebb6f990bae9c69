"""How many blocks of a kernel with roles fit on a multiprocessor, and how they share its registers."""

from __future__ import annotations

from dataclasses import dataclass

from tilebridge.core.ir import Body, Buffer, Space
from tilebridge.core.liveness import lifetimes, peak
from tilebridge.core.passes.context import Context
from tilebridge.core.target import Target

_BESIDE_FRAGMENTS = 32
"""Registers for addresses, counters and values in flight."""
_PRODUCER_REGISTERS = (40, 24)
_GRANULE = 8
_MOST_RESIDENT = 4
SCHEDULERS = 4
"""A unit's registers are split evenly among its schedulers, and a wave lives in one."""


@dataclass(frozen=True)
class Registers:
    """Per thread."""

    launched: int
    worker: int
    producer: int


def footprint(buffer: Buffer, context: Context) -> int:
    """The bytes of a shared buffer."""
    return context.shared_layout(buffer).size(buffer).high * buffer.dtype.bytes


def words(fragment: Buffer, context: Context) -> int:
    """The registers that it takes in each thread."""
    layout = context.layouts.get(fragment)
    return -(-(layout.registers if layout else -(-fragment.size // context.threads)) * fragment.dtype.bytes // 4)


def fragment_registers(body: Body, context: Context) -> int:
    return peak(lifetimes(body, Space.FRAGMENT, context), lambda each: words(each, context))


def registers_needed(body: Body, context: Context) -> int:
    """An estimate for one of the user's threads."""
    return fragment_registers(body, context) + _BESIDE_FRAGMENTS


def fragment_budget(context: Context) -> int:
    """The most registers that a worker can spend on fragments."""
    return share_registers(1, context.target.registers_per_thread, context).worker - _BESIDE_FRAGMENTS


def share_registers(resident: int, needed: int, context: Context) -> Registers:
    """The producer's group gives up what it can, and more than is comfortable only if the workers need it.

    Where that gains nothing, or would launch with too few for one matrix instruction, the producer is a single wave.
    """
    target, group = context.target, context.bulk_engine.group_threads if context.bulk_engine else 0
    total = context.threads + group
    launched = registers_at_launch(total, resident, target)
    for producer in _PRODUCER_REGISTERS:
        worker = _granted((launched * total - producer * group) // context.threads, target)
        if worker >= needed + _BESIDE_FRAGMENTS:
            break
    equal = registers_at_launch(context.threads + target.lanes, resident, target)
    if worker <= equal or launched < context.least_registers:
        return Registers(equal, equal, equal)
    return Registers(launched, worker, producer)


def _granted(registers: int, target: Target) -> int:
    return min(registers, target.registers_per_thread) // _GRANULE * _GRANULE


def registers_at_launch(threads: int, resident: int, target: Target) -> int:
    """The most for each thread, if so many blocks are to share a unit."""
    waves = resident * -(-threads // target.lanes)
    return _granted(target.registers_per_unit // (-(-waves // SCHEDULERS) * SCHEDULERS * target.lanes), target)


def shared_share(resident: int, context: Context) -> int:
    """The bytes that each of so many blocks can have."""
    target = context.target
    per_unit = target.shared_bytes_per_unit or target.shared_bytes
    return min(per_unit // resident - target.reserved_shared_bytes, target.shared_bytes)


def resident_blocks(shared_bytes: int, needed: int, context: Context) -> int:
    fitting = (
        count
        for count in range(_MOST_RESIDENT, 1, -1)
        if shared_bytes <= shared_share(count, context)
        and max(needed, context.least_registers) <= share_registers(count, needed, context).worker
    )
    return next(fitting, 1)
