"""Computes each costly value once: outside the loops that do not change it, and ahead of the statements that share it.

Device compilers will not, since they move neither a division nor inline assembly past a branch or a wait. Only values
that read no memory move. They cannot trap, so it is harmless to compute one that turns out not to be needed.
"""

from __future__ import annotations

import collections
import dataclasses

from tilebridge.core.ir import Apply, Body, Expr, For, Kernel, Let, Op, Stmt, ThreadGroup, Var, While, static, walk
from tilebridge.core.passes.context import Context

_CHEAP_FLOATS = {Op.ADD, Op.SUB, Op.MUL, Op.FMA, Op.NEG, Op.ABS, Op.MIN, Op.MAX, Op.SELECT, Op.CAST, Op.BITCAST}
_DIVISIONS = {Op.FLOORDIV, Op.FLOORMOD, Op.TRUNCDIV, Op.TRUNCMOD}

_Wanted = dict[Expr, bool]
"""Costly values, operands first, and whether the code would compute each more than once."""


def hoist_costly(kernel: Kernel, context: Context) -> Kernel:
    return dataclasses.replace(kernel, body=_hoisted(kernel.body, {}))


def _is_costly(node: Expr) -> bool:
    if not isinstance(node, Apply) or node.reads_memory:
        return False
    return node.op not in _CHEAP_FLOATS if node.dtype.is_float else node.op in _DIVISIONS and not static(node.args[1])


@walk.remembered
def _costly(stmt: Stmt) -> _Wanted:
    """What the statement and all within it compute."""
    found = dict.fromkeys(filter(_is_costly, walk.nodes(walk.expressions(stmt))), False)
    for body in walk.bodies(stmt):
        for inner in body:
            found |= {node: again or node in found for node, again in _costly(inner).items()}
    return dict.fromkeys(found, True) if isinstance(stmt, For | While) else found


def _movable(stmt: Stmt) -> _Wanted:
    """What could be computed in front of it. A role keeps its own, since the others have no use for them."""
    if isinstance(stmt, ThreadGroup) or not _costly(stmt):
        return {}
    inner = walk.bound_within([stmt])
    return {node: again for node, again in _costly(stmt).items() if inner.isdisjoint(node.free)}


def _hoisted(body: Body, outer: dict[Expr, Var]) -> Body:
    """`outer` has the values that are at hand."""
    named, movable = dict(outer), list(map(_movable, body))
    users = collections.Counter(node for wanted in movable for node in wanted)
    code: list[Stmt] = []
    for stmt, wanted in zip(body, movable, strict=True):
        for node, again in wanted.items():
            if node not in named and (again or users[node] > 1):
                value = _with_names(node, named)
                named[node] = Var.like("hoisted", node)
                code.append(Let(named[node], value, span=stmt.span))
        before = {node: named[node] for node in _costly(stmt) if node in named}
        if named and (rebound := walk.bound_within([stmt])):
            named = {node: var for node, var in named.items() if rebound.isdisjoint(node.free)}
        usable = {node: var for node, var in before.items() if node in named}
        code.append(_within(stmt, usable) if _costly(stmt) else stmt)
    return tuple(code)


def _with_names(node: Expr, named: dict[Expr, Var]) -> Expr:
    return walk.substitute(node, {inner: named[inner] for inner in walk.nodes([node]) if inner in named})


def _within(stmt: Stmt, named: dict[Expr, Var]) -> Stmt:
    return walk.with_bodies(walk.Substitution(named).operands(stmt), lambda body: _hoisted(body, named))
