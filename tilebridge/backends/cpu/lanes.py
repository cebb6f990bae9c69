"""The one statement that this backend adds to the IR."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from tilebridge.core.ir import Body, Stmt, Var
from tilebridge.core.ir.statements import BINDS, NESTED


@dataclass(frozen=True, eq=False)
class Lanes(Stmt):
    """Runs the body once, on vectors with an element for each value of `var`.

    The body has only `Let`, `Store`, `If`, and `For` with an extent that is the same for all lanes.
    """

    var: Var = field(metadata=BINDS)
    body: Body = field(metadata=NESTED)

    @staticmethod
    def of(count: int, body: Callable[[Var], Iterable[Stmt]]) -> Lanes:
        lane = Var.below("lane", count)
        return Lanes(lane, tuple(body(lane)))
