"""Rules that several instructions share."""

from __future__ import annotations

import numpy as np

from tilebridge.core.ir import Space
from tilebridge.core.ir.ops import Array
from tilebridge.plugins.simulation import IllegalInstruction, Location, MisalignedAccess, Threads

WARP = 32
WARPGROUP = 128
CHUNK = 16
"""The bytes that a swizzle keeps together, and the row of an 8x8 matrix."""


def require(threads: Threads, holds: Array | bool, message: str) -> None:
    """`holds` is a truth for each lane, or one for all."""
    if not np.all(holds):
        failed = np.broadcast_to(np.logical_not(holds), threads.lanes.shape).nonzero()[0]
        raise IllegalInstruction(f"{message}, in {threads.describe(failed)}", threads.span)


def require_aligned(threads: Threads, name: str, addresses: Array, alignment: int) -> None:
    if len(failed := np.flatnonzero(addresses % alignment)):
        message = f"{name} is at address {addresses[failed[0]]}, and must be aligned to {alignment} bytes"
        raise MisalignedAccess(f"{message}, in {threads.describe(failed)}", threads.span)


def require_registers(threads: Threads, name: str, location: Location, count: int) -> None:
    size = location.elements * location.buffer.dtype.bytes
    fits = location.buffer.space is Space.LOCAL and size == 4 * count
    require(threads, fits, f"{name} must be {count} registers, not {size} bytes of {location.buffer.name}")
    require_aligned(threads, name, location.address, 4)


def swizzled(addresses: Array, span: int) -> Array:
    """PTX ISA, "Swizzling Modes": the low bits of the number of a 128-byte line flip those of the chunk within it."""
    return addresses ^ (addresses >> 7 & span // CHUNK - 1) << 4 if span else addresses
