"""What a backend supplies for `Gemm`: units that plan it, and plans that lower it."""

from __future__ import annotations

import abc
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tilebridge.core.ir import Body, Buffer, DType, Gemm, Stmt
from tilebridge.core.ir.scheduled import PlannedGemm
from tilebridge.core.layout import Layout, SharedLayout

if TYPE_CHECKING:
    from tilebridge.core.passes.context import Context


class Queue(abc.ABC):
    """Asynchronous work that finishes in the order of issue, one group for each statement."""

    @abc.abstractmethod
    def wait(self, pending: int, registers: Sequence[Buffer]) -> Body:
        """Waits until at most `pending` groups are unfinished. `registers` are those that the finished ones used."""

    def commit(self) -> Body:
        """Closes a group."""
        return ()


@dataclass(frozen=True, kw_only=True)
class GemmPlan(abc.ABC):
    summary: str
    """For `explain()`."""
    accumulator: DType
    c: Layout
    a: Layout | None = None
    """The layout that A must have, if it is a fragment. None sends it through shared memory."""
    shared: Mapping[Buffer, SharedLayout] = field(default_factory=dict)
    """The widest swizzle that the plan can read, for operands where that matters."""
    queue: Queue | None = None
    """None if the result is ready when the statements end."""
    fence: Body = ()
    """What threads that wrote an operand to shared memory must run before the barrier."""
    clocks: int = 0
    """How long a GEMM in the background keeps the matrix units of one multiprocessor busy."""
    least_registers: int = 0
    """What each thread must be launched with for one instruction to compile."""

    @abc.abstractmethod
    def lower(self, gemm: Gemm, context: Context) -> Sequence[Stmt]:
        """Statements for a Gemm whose C is a whole fragment, and whose operands lie as the plan asked."""


class MatrixUnit(abc.ABC):
    @abc.abstractmethod
    def plan(self, gemm: Gemm, threads: int, by_rows: bool) -> GemmPlan | str:
        """A plan, or the reason why there is none. `by_rows` asks that rows of C stay within a wave if they can."""


def is_background_gemm(stmt: Stmt) -> bool:
    return isinstance(stmt, PlannedGemm) and stmt.plan.queue is not None
