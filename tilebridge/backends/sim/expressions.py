"""The values of expressions for the lanes of a frame.

An expression is put in order once, as a plan. The arms of a SELECT, and the right side of a bool AND or OR, get plans
of their own if they read memory, and run only on the lanes that take them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from tilebridge.backends.sim.frames import Frame
from tilebridge.core.ir import FALSE, TRUE, Address, Apply, Const, Expr, Load, Op, Space, Sum, Var
from tilebridge.core.ir.dtypes import boolean
from tilebridge.core.ir.ops import Array, compute

if TYPE_CHECKING:
    from tilebridge.backends.sim.batch import Batch

Known: TypeAlias = dict[Expr, Array]
Rule: TypeAlias = Callable[["Batch", Frame, Known], Array]


def _choice(node: Expr) -> tuple[Expr, ...] | None:
    """The condition and arms of a node that guards a load."""
    if not isinstance(node, Apply) or not any(arg.reads_memory for arg in node.args[1:]):
        return None
    if node.dtype is boolean and node.op in (Op.AND, Op.OR):
        return (*node.args, FALSE) if node.op is Op.AND else (node.args[0], TRUE, node.args[1])
    return node.args if node.op is Op.SELECT else None


class Plan:
    """Computes several expressions, and what they share only once."""

    def __init__(self, *roots: Expr) -> None:
        self.roots = roots
        self.rules: dict[Expr, Rule] = {}
        stack = [(root, False) for root in reversed(roots)]
        while stack:
            node, expanded = stack.pop()
            if node in self.rules:
                continue
            if expanded:
                self.rules[node] = _rule(node)
            else:
                stack.append((node, True))
                stack.extend((arg, False) for arg in reversed(node.args[:1] if _choice(node) else node.args))

    def __call__(self, batch: Batch, frame: Frame, known: Known | None = None) -> list[Array]:
        known = {} if known is None else known
        for node, rule in self.rules.items():
            if node not in known:
                known[node] = rule(batch, frame, known)
        return [known[root] for root in self.roots]


def _rule(node: Expr) -> Rule:
    if isinstance(node, Const):
        with np.errstate(all="ignore"):
            value = np.asarray(node.value, node.dtype.numpy)
        return lambda batch, frame, known: value
    if isinstance(node, Var):
        return lambda batch, frame, known: frame[node]
    if isinstance(node, Sum):
        return _sum(node)
    if isinstance(node, Load):
        return _load(node)
    if isinstance(node, Address):
        return lambda batch, frame, known: batch.address(node.buffer, known[node.args[0]])
    assert isinstance(node, Apply)
    if choice := _choice(node):
        return _guarded(*choice)
    op, args, source, result = node.op, node.args, node.args[-1].dtype, node.dtype
    divisor = args[-1].low
    if op is Op.FLOORMOD and source.is_integer and 0 < divisor == args[-1].high and divisor.bit_count() == 1:
        return lambda batch, frame, known: known[args[0]] & divisor - 1  # NumPy's remainder is ten times slower.
    return lambda batch, frame, known: compute(op, [known[arg] for arg in args], source, result)


def _sum(node: Sum) -> Rule:
    constant = np.asarray(node.constant, np.int64)
    terms = list(zip(node.args, node.factors, strict=True))

    def rule(batch: Batch, frame: Frame, known: Known) -> Array:
        uniform, total = constant, None
        for arg, factor in terms:
            term = known[arg] if factor == 1 else known[arg] * factor
            if not term.ndim:
                uniform = uniform + term
            else:
                total = term if total is None else total + term
        return uniform if total is None else total + uniform if uniform else total

    return rule


def _load(node: Load) -> Rule:
    buffer, (index,) = node.buffer, node.args
    if buffer.space is Space.LOCAL:
        return lambda batch, frame, known: batch.registers(buffer).load(buffer, frame.threads, known[index])
    return lambda batch, frame, known: batch.load(buffer, frame.threads, frame.each(known[index]))[:, 0]


def _guarded(condition: Expr, then: Expr, otherwise: Expr) -> Rule:
    plans: dict[Expr, Plan] = {}

    def plan(arm: Expr) -> Plan:
        # Made on first use: nested choices that share operands would otherwise multiply.
        if arm not in plans:
            plans[arm] = Plan(arm)
        return plans[arm]

    def rule(batch: Batch, frame: Frame, known: Known) -> Array:
        taken = known[condition]
        count = np.count_nonzero(taken)
        if count in (0, taken.size):
            return plan(then if count else otherwise)(batch, frame, known)[0]
        result = np.empty(len(frame), then.dtype.numpy)
        for arm, picks in ((then, taken.nonzero()[0]), (otherwise, (~taken).nonzero()[0])):
            shared = ((node, known[node]) for node in plan(arm).rules if node in known)
            inherited = {node: value[picks] if value.ndim else value for node, value in shared}
            result[picks] = plan(arm)(batch, frame.nested(picks), inherited)[0]
        return result

    return rule
