"""Works round a fault of ptxas 13.0, which may reuse the registers of a `wgmma`'s A operand that a later one needs.

After each wait, the operand is combined with a zero that the assembler cannot see through, so the next `wgmma` reads
values made after the last. The C++ compiler drops that wherever the operand is not used again.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

from tilebridge.backends.cuda.instructions import PinRegisters, Wgmma, WgmmaWait
from tilebridge.backends.cuda.ptx import hidden_zero
from tilebridge.core.cfamily import Printer
from tilebridge.core.ir import ZERO, Body, Instruction, Issue, Run, Stmt, ThreadKernel, walk


@dataclass(frozen=True)
class Renew(Instruction):
    """Rewrites a local run, the operand, with the values that it has."""


def _instruction(stmt: Stmt) -> Instruction | None:
    return stmt.instruction if isinstance(stmt, Issue) else None


def with_renewals(kernel: ThreadKernel) -> ThreadKernel:
    lefts = [
        s.operands[1] for s in walk.statements(kernel.body) if isinstance(s, Issue) and isinstance(s.instruction, Wgmma)
    ]
    operands = {left.buffer for left in lefts if isinstance(left, Run)}

    def visit(body: Body) -> Iterator[Stmt]:
        has_waited = False
        for stmt in body:
            yield walk.with_bodies(stmt, visit)
            is_pin = isinstance(_instruction(stmt), PinRegisters)
            if has_waited and is_pin and isinstance(stmt, Issue):
                runs = [run for run in stmt.operands if isinstance(run, Run) and run.buffer in operands]
                yield from (Issue(Renew(), (run,), span=stmt.span) for run in runs)
            has_waited = isinstance(_instruction(stmt), WgmmaWait) or (has_waited and is_pin)

    return dataclasses.replace(kernel, body=tuple(visit(kernel.body))) if operands else kernel


def renew(printer: Printer, stmt: Issue) -> None:
    (run,) = stmt.operands
    assert isinstance(run, Run)
    words, value = printer.render(printer.pointer_to(run.buffer, ZERO, "u32"), hidden_zero(printer.dialect))
    printer.line("#pragma unroll")
    printer.line(
        f"for (int word = 0; word < {run.count * run.buffer.dtype.bytes // 4}; ++word) ({words})[word] ^= {value};"
    )
