"""Joins the `wgmma`s of a long unrolled loop into one statement of inline PTX, which compiles sooner.

NVRTC's optimiser handles each register of each statement by itself, and an accumulator has up to 128 of them.
"""

from __future__ import annotations

import dataclasses
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass

from tilebridge.backends.cuda import issues
from tilebridge.backends.cuda.instructions import Wgmma
from tilebridge.backends.cuda.ptx import Operand, Registers, inline
from tilebridge.core import ir
from tilebridge.core.cfamily import Printer, Term
from tilebridge.core.ir import Body, Expr, For, Issue, Run, Stmt, walk

_LENGTHS = range(8, 33)
"""All operands are computed before the first link. That is not worth it for a few, and takes registers for many."""
_OPERANDS = 4


@dataclass(frozen=True)
class Chain(ir.Instruction):
    """`link` several times. The operands are those of each, one after another."""

    link: Wgmma


def _joined(loop: Stmt) -> Issue | None:
    stmt, steps = loop, {}
    while isinstance(stmt, For) and stmt.unroll and len(stmt.body) == 1 and (count := ir.static(stmt.extent)):
        steps[stmt.var], stmt = range(count), stmt.body[0]
    # An integer accumulator could share a register with an input of equal value, which a later link still reads.
    if not (isinstance(stmt, Issue) and isinstance(stmt.instruction, Wgmma) and stmt.instruction.a.is_float):
        return None
    points = [dict(zip(steps, map(ir.const, point), strict=True)) for point in itertools.product(*steps.values())]
    if len(points) not in _LENGTHS:
        return None
    operands = [operand for point in points for operand in walk.Substitution(point).field(stmt.operands)]
    return Issue(Chain(stmt.instruction), tuple(operands), span=stmt.span)


def in_chains(kernel: ir.ThreadKernel) -> ir.ThreadKernel:
    def visit(body: Body) -> Iterator[Stmt]:
        return (_joined(stmt) or walk.with_bodies(stmt, visit) for stmt in body)

    return dataclasses.replace(kernel, body=tuple(visit(kernel.body)))


def chain(printer: Printer, stmt: Issue) -> Term:
    assert isinstance(stmt.instruction, Chain)
    places: dict[Expr | Run | ir.Descriptor, int] = {}
    operands: list[Operand] = []
    for at, value in enumerate(stmt.operands):
        if value not in places:
            places[value], is_sum = len(operands), at % _OPERANDS == 0
            operand = issues.operand_of(printer, value, is_sum)
            if is_sum and isinstance(operand, Registers):
                operand = dataclasses.replace(operand, access="+")
            operands.append(operand)
    text = issues.wgmma_text(stmt.instruction.link, isinstance(stmt.operands[1], Run))
    links = [_renumbered(text, [places[each] for each in link]) for link in _links(stmt)]
    return inline(printer.dialect, " ".join(links), *operands, name="wgmma")


def _links(stmt: Issue) -> list[tuple[Expr | Run | ir.Descriptor, ...]]:
    return [stmt.operands[start : start + _OPERANDS] for start in range(0, len(stmt.operands), _OPERANDS)]


def _renumbered(text: str, numbers: list[int]) -> str:
    return re.sub(r"\$(\d)", lambda found: f"${numbers[int(found[1])]}", text)
