"""Hopper's explicit scheduling: warp groups with roles, the barriers between them, and asynchronous copies and GEMMs.

A role is traced as the branch that it is. `core.passes.roles` decides how the roles run.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from tilebridge.core import ir
from tilebridge.core.ir.dtypes import uint64
from tilebridge.core.ir.scheduled import extended
from tilebridge.core.ir.signals import Arrive, Declare, Phases, SignalledCopy, Wait
from tilebridge.core.passes.streams import is_load
from tilebridge.frontends.tile import kernels, values
from tilebridge.frontends.tile.builder import current
from tilebridge.frontends.tile.control import Branch
from tilebridge.frontends.tile.copies import copy
from tilebridge.frontends.tile.positions import here, invalid, unsupported
from tilebridge.frontends.tile.values import Value

WARP_GROUP = 4 * kernels.WARP


class Barriers:
    """What `T.alloc_barrier` gives, or one of its elements."""

    def __init__(self, phases: Phases, index: ir.Expr = ir.ZERO) -> None:
        self.phases, self.index = phases, index

    def __getitem__(self, key: object) -> Barriers:
        index = values.pinned_offset(key)
        if index.high < 0 or index.low >= len(self.phases.counts):
            raise invalid(f"there is no barrier {key!r} among {len(self.phases.counts)}", "Count them from 0.")
        return Barriers(self.phases, index)


def alloc_barrier(arrive_count: Any) -> Barriers:
    """One barrier, or one for each count of a list. A phase ends when that many threads have arrived."""
    builder = current()
    builder.kernel("T.alloc_barrier")
    given = arrive_count if isinstance(arrive_count, list | tuple) else [arrive_count]
    counts = tuple(values.static(count, "arrive_count") for count in given)
    if min(counts, default=0) < 1:
        raise invalid(f"arrive_count is {arrive_count}", "Each barrier waits for at least one thread.")
    phases = Phases(
        ir.Buffer.dense(builder.take_name("barrier"), uint64, ir.Space.SHARED, [len(counts)], here()), counts
    )
    builder.emit(Declare(phases))
    return Barriers(phases)


def _barrier(mbarrier: object, what: str) -> Barriers:
    current().collective(what)
    if not isinstance(mbarrier, Barriers):
        raise invalid(f"{what} needs a barrier, not `{mbarrier!r}`", "Make one with T.alloc_barrier.")
    return mbarrier


def mbarrier_arrive(mbarrier: object, cta_id: object = None) -> None:
    if cta_id is not None:
        raise unsupported("clusters of blocks are not supported", "Remove `cta_id`.")
    barrier = _barrier(mbarrier, "An arrival")
    current().emit(Arrive(barrier.phases, barrier.index))


def mbarrier_arrive_expect_tx(mbarrier: object, tx: object) -> None:
    mbarrier_arrive(mbarrier)


def mbarrier_wait_parity(mbarrier: object, parity: object) -> None:
    """Waits until the phase of that parity has ended."""
    barrier = _barrier(mbarrier, "A wait")
    current().emit(Wait(barrier.phases, barrier.index, values.pinned_offset(parity) % 2))


def tma_copy(src: object, dst: object, *, barrier: object = None, cluster_mask: object = None, **hints: Any) -> None:
    if cluster_mask is not None:
        raise unsupported("clusters of blocks are not supported", "Remove `cluster_mask`.")
    items = current().block.items
    count = len(items)
    copy(src, dst, eviction_policy=hints.get("eviction_policy"))
    if barrier is not None and len(items) > count and is_load(items[-1]):
        signal = _barrier(barrier, "T.tma_copy")
        items[-1] = extended(items[-1], SignalledCopy, phases=signal.phases, index=signal.index)


@contextlib.contextmanager
def ws(*warp_groups: int) -> Iterator[None]:
    """`with T.ws(0, 1):` runs its body on those groups of 128 threads. -1 means all."""
    builder = current()
    launch = builder.collective("T.ws")
    if not warp_groups or not all(-1 <= group < launch.threads // WARP_GROUP for group in warp_groups):
        raise invalid(f"a block of {launch.threads} threads lacks the warp groups {warp_groups}", "Count them from 0.")
    tests = [ir.TRUE if group < 0 else (launch.thread // WARP_GROUP).equals(group) for group in warp_groups]
    branch = Branch(builder, Value(functools.reduce(ir.Expr.__or__, tests)))
    branch.then()
    yield
    branch.otherwise()
    branch.close()


def shuffle_elect(thread_extent: int) -> Value:
    """True on the first of each so many threads, or with 0 on the block's first."""
    launch = current().kernel("T.shuffle_elect")
    return Value((launch.thread % (thread_extent or launch.threads)).equals(0))
