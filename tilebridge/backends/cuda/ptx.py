"""Inline PTX, wrapped in small functions that join the source only when they are called."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Literal, TypeAlias

from tilebridge.core.cfamily import TYPE_NAMES, Dialect, Term
from tilebridge.core.ir import DType
from tilebridge.core.ir.dtypes import float32, float64, uint32


@dataclass(frozen=True)
class Registers:
    """An operand in braces: `count` elements of a local array. `access` is "" to read, "=" to write, "+" for both."""

    pointer: Term
    count: int
    dtype: DType
    access: Literal["", "=", "+"] = ""


Operand: TypeAlias = Term | tuple[Term, ...] | Registers
"""A term with no dtype is a generic pointer. A tuple goes in braces."""


def _constraint(dtype: DType | None) -> str:
    if dtype is None:
        return "l"
    return {float32: "f", float64: "d"}.get(dtype) or {16: "h", 32: "r", 64: "l"}[dtype.bits]


def inline(
    dialect: Dialect,
    text: str,
    *operands: Operand,
    result: DType | None = None,
    kind: Literal["pure", "ordered", "memory"] = "memory",
    name: str = "",
) -> Term:
    """A call that runs `text`, in which `$r` is the result and `$0`, `$1`, ... are the operands.

    A pure instruction may be moved, merged or dropped. An ordered one keeps its place among the others that are not
    pure, and one that touches memory keeps its place among loads and stores too.
    """
    parameters: list[str] = []
    args: list[Term] = []
    slots: list[tuple[str, str]] = [("r", f'"={_constraint(result)}"(result)')] if result else []
    for position, operand in enumerate(operands):
        if isinstance(operand, Registers):
            array, constraint = f"a{len(args)}", operand.access + _constraint(operand.dtype)
            parameters.append(f"{TYPE_NAMES[operand.dtype]}* {array}")
            args.append(operand.pointer)
            slots += [(str(position), f'"{constraint}"({array}[{i}])') for i in range(operand.count)]
            continue
        for term in operand if isinstance(operand, tuple) else (operand,):
            parameters.append(f"{TYPE_NAMES[term.dtype] if term.dtype else 'const void*'} a{len(args)}")
            slots.append((str(position), f'"{_constraint(term.dtype)}"(a{len(args)})'))
            args.append(term)
    outputs = [slot for slot in slots if slot[1][1] in "=+"]
    inputs = [slot for slot in slots if slot[1][1] not in "=+"]

    def numbered(match: re.Match[str]) -> str:
        numbers = ", ".join(f"%{i}" for i, (key, _) in enumerate(outputs + inputs) if key == match[1])
        return numbers if match[1] == "r" or isinstance(operands[int(match[1])], Term) else f"{{{numbers}}}"

    sections = ['"' + re.sub(r"\$(r|\d+)", numbered, text) + '"']
    sections += [", ".join(binding for _, binding in group) for group in (outputs, inputs)]
    sections += ['"memory"'] * (kind == "memory")
    body = f"asm{' volatile' * (kind != 'pure')}({' : '.join(sections)});"
    if result:
        body = f"{TYPE_NAMES[result]} result;\n{body}\nreturn result;"
    name = name or "_".join(re.findall(r"[a-z0-9]+", text.split()[0].replace(".sync.aligned", "")))
    return dialect.define(name, parameters, args, result, body)


def hidden_zero(dialect: Dialect) -> Term:
    """0, in a form that neither the C++ compiler nor ptxas can fold."""
    text = "mov.u32 $r, %%dynamic_smem_size; shr.u32 $r, $r, 30;"
    return inline(dialect, text, result=uint32, kind="pure", name="hidden_zero")
