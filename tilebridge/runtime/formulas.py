"""Expressions of a call's values, as plain data that can be stored, and that compiles to one Python function.

>>> from tilebridge.core.ir import Var, ceildiv
>>> n = Var("n", low=0, high=1 << 40)
>>> Formulas.of([ceildiv(n, 128), n * n], {n: 1}).function([0, 1000])
(8, 1000000)
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilebridge.core.errors import InternalError
from tilebridge.core.ir import INDEX, Apply, Const, DType, Expr, Op, Sum
from tilebridge.core.ir.dtypes import DTYPES
from tilebridge.core.ir.ops import compute
from tilebridge.core.ir.walk import nodes
from tilebridge.runtime import records

SLOT, CONSTANT = "slot", "constant"

# The operations whose meaning on integers is Python's, up to wrapping. The others go through NumPy.
_PYTHON = {
    Op.ADD: "{} + {}",
    Op.SUB: "{} - {}",
    Op.MUL: "{} * {}",
    Op.FLOORDIV: "{} // ({} or 1)",
    Op.FLOORMOD: "{} % ({} or 1)",
    Op.MIN: "min({}, {})",
    Op.MAX: "max({}, {})",
    Op.LT: "{} < {}",
    Op.LE: "{} <= {}",
    Op.EQ: "{} == {}",
    Op.SELECT: "{1} if {0} else {2}",
}


@records.stored
@dataclass(frozen=True)
class Step:
    """`op` names an `Op`, whose operands are earlier steps; or it is `SLOT` or `CONSTANT`, with that as its operand."""

    op: str
    dtype: str
    operands: tuple[Any, ...]


@records.stored
@dataclass(frozen=True)
class Formulas:
    steps: tuple[Step, ...]
    results: tuple[int, ...]

    @staticmethod
    def of(values: Iterable[Expr], slots: Mapping[Any, int]) -> Formulas:
        """`slots` gives each variable's position in the sequence that `function` takes."""
        roots = list(values)
        steps: list[Step] = []
        known: dict[Expr, int] = {}

        def add(op: str, dtype: DType, *operands: Any) -> int:
            steps.append(Step(op, dtype.name, operands))
            return len(steps) - 1

        for node in nodes(roots):
            args = [known[arg] for arg in node.args]
            if isinstance(node, Const):
                known[node] = add(CONSTANT, node.dtype, node.value)
            elif node in slots:
                known[node] = add(SLOT, node.dtype, slots[node])
            elif isinstance(node, Apply):
                known[node] = add(node.op.name, node.dtype, *args)
            elif isinstance(node, Sum):
                known[node] = add(CONSTANT, INDEX, node.constant)
                for arg, factor in zip(args, node.factors, strict=True):
                    term = arg if factor == 1 else add("MUL", INDEX, arg, add(CONSTANT, INDEX, factor))
                    known[node] = add("ADD", INDEX, known[node], term)
            else:
                raise InternalError(f"{node!r} has no value before the launch")
        return Formulas(tuple(steps), tuple(known[root] for root in roots))

    @functools.cached_property
    def function(self) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
        """Only positions reach the generated text. Constants and helpers are passed to it as objects."""
        if all(step.op == CONSTANT for step in self.steps):
            constants = tuple(self.steps[result].operands[0] for result in self.results)
            return lambda _: constants
        scope: dict[str, Any] = {}
        lines = [f"    v{position} = {self._text(position, scope)}\n" for position in range(len(self.steps))]
        results = "".join(f"v{result:d}, " for result in self.results)
        exec(f"def evaluate(slots):\n{''.join(lines)}    return ({results})", scope)
        function: Callable[[Sequence[Any]], tuple[Any, ...]] = scope["evaluate"]
        return function

    def _text(self, position: int, scope: dict[str, Any]) -> str:
        step, name = self.steps[position], f"c{position}"
        if step.op == SLOT:
            return f"slots[{step.operands[0]:d}]"
        if step.op == CONSTANT:
            scope[name] = step.operands[0]
            return name
        op, dtype = Op[step.op], DTYPES[step.dtype]
        sources = [DTYPES[self.steps[operand].dtype] for operand in step.operands]
        args = [f"v{operand:d}" for operand in step.operands]
        if sources[-1].is_integer and (op in _PYTHON or (op is Op.CAST and dtype.is_integer)):
            scope[name] = dtype.wrap
            return f"{name}({_PYTHON.get(op, '{}').format(*args)})"
        scope[name] = functools.partial(_by_numpy, op, sources, dtype)
        return f"{name}({', '.join(args)})"


def _by_numpy(op: Op, sources: list[DType], dtype: DType, *values: Any) -> Any:
    with np.errstate(all="ignore"):
        operands = [np.asarray(value, source.numpy) for value, source in zip(values, sources, strict=True)]
        return compute(op, operands, sources[-1], dtype).item()
