"""A statement of both levels that holds code for one vendor's devices."""

from __future__ import annotations

from dataclasses import dataclass, field

from tilebridge.core.ir.expr import Expr, Var
from tilebridge.core.ir.statements import BINDS, Stmt


@dataclass(frozen=True, eq=False)
class Foreign(Stmt):
    """Inline assembly in GCC's syntax, with a constraint for each result and then for each operand.

    With no constraints, `text` names a function of the device's library, which has one result. Code that is not `pure`
    keeps its place among loads and stores. Only a backend's emitter can give it a meaning.
    """

    results: tuple[Var, ...] = field(metadata=BINDS)
    text: str
    constraints: tuple[str, ...]
    operands: tuple[Expr, ...]
    pure: bool = True
    definitions: tuple[str, ...] = ()
    """Source for the file. With any, `text` names a function there, which takes the results by reference first."""
