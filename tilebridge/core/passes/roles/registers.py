"""Shares a multiprocessor's registers among the roles of its blocks."""

from __future__ import annotations

from collections.abc import Sequence

from tilebridge.core import occupancy
from tilebridge.core.ir import Kernel, Space, walk
from tilebridge.core.passes.context import Context

_GRANULE = 8
_COMFORT = 16
"""Beyond the estimate: what a role must have, for another block to be worth it."""
_MOST_RESIDENT = 4


def needed(role: Kernel, context: Context) -> int:
    """An estimate for each thread of a role that still has its fragments."""
    arrays = [each for each in walk.buffers(role.body) if each.space is Space.LOCAL and not context.is_flat(each)]
    words = occupancy.registers_needed(role.body, context) + sum(each.size * each.dtype.bytes for each in arrays) // 4
    return min(-(-words // _GRANULE) * _GRANULE, context.target.registers_per_thread // _GRANULE * _GRANULE)


def share(needs: Sequence[int], threads: Sequence[int], context: Context) -> tuple[int, int, list[int]]:
    """The blocks on a multiprocessor, each thread's registers at launch, and those of each role's threads after it."""
    target, total = context.target, sum(threads)
    wanted = sum((need + _COMFORT) * count for need, count in zip(needs, threads, strict=True))

    def fits(resident: int) -> bool:
        launched = occupancy.registers_at_launch(total, resident, target)
        has_memory = context.shared_bytes <= occupancy.shared_share(resident, context)
        return has_memory and launched >= context.least_registers and launched * total >= wanted

    resident = next(filter(fits, range(_MOST_RESIDENT, 1, -1)), 1)
    launched = occupancy.registers_at_launch(total, resident, target)
    shares = list(needs)
    spare = launched * total - sum(need * count for need, count in zip(needs, threads, strict=True))
    if spare < 0 or max(needs) + 2 * _COMFORT <= launched:
        return resident, launched, [launched] * len(needs)
    most = target.registers_per_thread - _GRANULE
    while hungry := [n for n, each in enumerate(shares) if each <= most and threads[n] * _GRANULE <= spare]:
        role = min(hungry, key=lambda n: (shares[n] - needs[n], -needs[n]))
        shares[role] += _GRANULE
        spare -= threads[role] * _GRANULE
    return resident, launched, shares
