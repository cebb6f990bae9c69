"""Tells a retried compare-and-swap from a wait, by following each path through its loop while the cell stands still.

A retry then leaves the loop, or swaps, by its second trip: the first may expect a stale value. A semaphore, which swaps
only when it likes what it sees, goes round again. So does a lock, which expects something other than what it saw.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from tilebridge.core.ir import (
    FALSE,
    TRUE,
    Atomic,
    Body,
    Break,
    Buffer,
    Continue,
    Expr,
    For,
    If,
    Let,
    Load,
    Return,
    Space,
    Stmt,
    Store,
    Var,
    While,
    conjuncts,
    walk,
)

_MOST_PATHS = 256
"""A loop with more is taken to wait."""


class _TooManyPathsError(Exception):
    pass


@dataclasses.dataclass(frozen=True)
class _Path:
    values: Mapping[Var | Buffer, Expr]
    """A buffer stands for the element of it that was stored last."""
    facts: Mapping[Expr, Expr]
    has_asked: bool = False
    jump: Break | Continue | None = None

    def value(self, expr: Expr) -> Expr:
        known: dict[Expr, Expr] = {var: self.values[var] for var in expr.free if var in self.values}
        loads: list[Load] = [load for load in walk.loads([expr]) if load.buffer in self.values]
        known |= {load: self.values[load.buffer] for load in loads}
        return walk.Substitution(self.facts)(walk.Substitution(known)(expr))

    def assuming(self, condition: Expr) -> list[_Path]:
        if (test := self.value(condition)) is FALSE:
            return []
        facts = {key: truth for each in conjuncts(test) for key, truth in ((each, TRUE), (~each, FALSE))}
        return [dataclasses.replace(self, facts={**self.facts, **facts})]

    def holding(self, name: Var | Buffer, value: Expr) -> _Path:
        return dataclasses.replace(self, values={**self.values, name: value})


def may_stall(loop: While, attempt: Atomic) -> bool:
    """Whether the loop can keep asking for the attempt's cell without ever swapping it."""
    try:
        paths = _Rehearsal(attempt).trips(loop, [_Path({}, {})])
    except _TooManyPathsError:
        return True
    return any(path.has_asked and path.assuming(loop.condition) for path in paths if path.jump is None)


class _Rehearsal:
    """Each method gives the paths that have neither swapped nor returned."""

    def __init__(self, attempt: Atomic) -> None:
        self.cell, self.seen = (attempt.buffer, attempt.indices), Var("seen", attempt.buffer.dtype)

    def trips(self, loop: While | For, paths: list[_Path]) -> list[_Path]:
        condition = loop.condition if isinstance(loop, While) else TRUE
        ended = []
        for _ in range(2):
            ended += [dataclasses.replace(each, jump=Break()) for path in paths for each in path.assuming(~condition)]
            paths = self._body(loop.body, [each for path in paths for each in path.assuming(condition)])
            ended += [path for path in paths if isinstance(path.jump, Break)]
            paths = [dataclasses.replace(path, jump=None) for path in paths if not isinstance(path.jump, Break)]
        return paths + ended

    def _body(self, body: Body, paths: list[_Path]) -> list[_Path]:
        for stmt in body:
            paths = [each for path in paths for each in ([path] if path.jump else self._statement(stmt, path))]
            if len(paths) > _MOST_PATHS:
                raise _TooManyPathsError
        return paths

    def _statement(self, stmt: Stmt, path: _Path) -> list[_Path]:
        match stmt:
            case Let():
                return [path.holding(stmt.var, path.value(stmt.value))]
            case Store() if stmt.buffer.space is not Space.GLOBAL:
                return [path.holding(stmt.buffer, path.value(stmt.value))]
            case If():
                taken = self._body(stmt.then, path.assuming(stmt.condition))
                return taken + self._body(stmt.otherwise, path.assuming(~stmt.condition))
            case While() | For():
                return [dataclasses.replace(each, jump=None) for each in self.trips(stmt, [path])]
            case Break() | Continue():
                return [dataclasses.replace(path, jump=stmt)]
            case Return():
                return []
            case Atomic() if (stmt.buffer, stmt.indices) == self.cell:
                return self._ask(stmt, path)
        for var in walk.bound(stmt):
            path = path.holding(var, Var(var.name, var.dtype))
        return self._body(tuple(inner for body in walk.bodies(stmt) for inner in body), [path])

    def _ask(self, stmt: Atomic, path: _Path) -> list[_Path]:
        is_sure = self.seen not in path.value(stmt.mask).free
        if stmt.expected is not None and is_sure and path.value(stmt.expected) is self.seen:
            return []
        for var in stmt.results:
            path = path.holding(var, self.seen)
        return [dataclasses.replace(path, has_asked=True)]
