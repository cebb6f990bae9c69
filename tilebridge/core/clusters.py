"""What a bulk engine may also supply, so that two blocks can share their loads."""

from __future__ import annotations

import abc

from tilebridge.core.copy_engines import BulkPlan
from tilebridge.core.ir import Body, Expr, Run

PAIR = 2


class PairEngine(abc.ABC):
    """Blocks `2n` and `2n + 1` run at once, with ranks 0 and 1. Both have their buffers at the same offsets."""

    meet: Body
    """A barrier for all threads of both blocks."""

    @abc.abstractmethod
    def arrive_in(self, signal: Run, rank: Expr) -> Body: ...

    @abc.abstractmethod
    def for_both(self, plan: BulkPlan) -> BulkPlan | None:
        """The same load, with its data and its count of bytes delivered to both blocks."""
