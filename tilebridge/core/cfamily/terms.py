"""Terms: C expressions as a graph, before anything is decided about temporaries.

A term's C type is that of its `dtype`. Floats narrower than 32 bits are carried as their bit patterns.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import attrgetter

from tilebridge.core.ir import DType, Var, dtypes
from tilebridge.core.ir.dtypes import Kind, boolean, int32, int64, uint32

TYPE_NAMES: dict[DType, str] = {
    boolean: "bool",
    dtypes.int8: "i8",
    dtypes.int16: "i16",
    dtypes.int32: "int",
    dtypes.int64: "i64",
    dtypes.uint8: "u8",
    dtypes.uint16: "u16",
    dtypes.uint32: "u32",
    dtypes.uint64: "u64",
    dtypes.float8_e4m3fn: "e4m3",
    dtypes.float8_e5m2: "e5m2",
    dtypes.float16: "f16",
    dtypes.bfloat16: "bf16",
    dtypes.float32: "float",
    dtypes.float64: "double",
}


class Level(enum.IntEnum):
    """How tightly an expression binds. Operators whose order few readers remember share a level."""

    CHOICE = 0
    LOGIC = 1
    BITS = 2
    COMPARISON = 3
    SUM = 4
    PRODUCT = 5
    UNARY = 6
    ATOM = 7


_is_risky = attrgetter("risky")
_LEVELS = {
    **dict.fromkeys(("&&", "||"), Level.LOGIC),
    **dict.fromkeys(("&", "|", "^", "<<", ">>"), Level.BITS),
    **dict.fromkeys(("<", "<=", "==", "!="), Level.COMPARISON),
    **dict.fromkeys(("+", "-"), Level.SUM),
    **dict.fromkeys(("*", "/", "%"), Level.PRODUCT),
}


@dataclass(eq=False, slots=True)
class Term:
    """`template` has one `{}` for each of `args`; one that binds less tightly than its `needs` gets parentheses.

    A term with no dtype, such as a pointer, is never put in a temporary.
    """

    template: str
    dtype: DType | None
    args: tuple[Term, ...] = ()
    level: Level = Level.ATOM
    needs: tuple[int, ...] = ()
    definition: str = ""
    """What the file must contain for the term to compile."""
    var: Var | None = None
    """The term is this variable's name, which depends on the place of use."""
    number: int | None = None
    """The value of an integer literal."""
    risky: bool = False
    """Whether it holds a load that must not run unless the program asks for it."""
    arms: tuple[Term, Term] | None = field(default=None, repr=False)
    """Where `args[0]` guards a risky operand: the term's values if that is true and if it is false."""

    def __post_init__(self) -> None:
        self.risky = self.risky or any(map(_is_risky, self.args))


def verbatim(text: str, dtype: DType | None = None) -> Term:
    """Source text that binds as tightly as a name."""
    return Term(text.replace("{", "{{").replace("}", "}}"), dtype)


def literal(value: int, dtype: DType = int32) -> Term:
    """An integer or bool, or the bit pattern of a narrow float."""
    if dtype is boolean:
        return Term("true" if value else "false", dtype, number=int(bool(value)))
    if dtype.is_float:
        return Term(f"({TYPE_NAMES[dtype]}){value:#x}", dtype, level=Level.UNARY)
    value = dtype.wrap(value)
    if dtype in (int32, int64) and value == dtype.limits[0]:
        text = f"({value + 1} - 1)"  # C has no literal for the least value.
    elif dtype.kind is Kind.UNSIGNED:
        text = f"{value}u" if value < 1 << 16 else f"{value:#x}u"
    else:
        text = str(value)
    if dtype not in (int32, uint32):
        text = f"({TYPE_NAMES[dtype]}){text}"
    return Term(text, dtype, level=Level.UNARY, number=value)


def prefix(operator: str, operand: Term, dtype: DType | None) -> Term:
    needs = Level.ATOM if operator == "-" else Level.UNARY
    return Term(operator + "{}", dtype, (operand,), Level.UNARY, (needs,))


def converted(term: Term, dtype: DType) -> Term:
    """C's own conversion."""
    if term.dtype is dtype:
        return term
    if term.number is not None and not dtype.is_float:
        return literal(term.number, dtype)
    if term.dtype in (int32, uint32) and term.template == f"({TYPE_NAMES[term.dtype]}){{}}":
        (inner,) = term.args
        if inner.dtype is dtype and dtype.is_integer and dtype.bits <= 32:
            return inner
    return prefix(f"({TYPE_NAMES[dtype]})", term, dtype)


def binary(left: Term, operator: str, right: Term | int) -> Term:
    """Both sides have one type, of 32 bits or more, except in a comparison or a shift."""
    if isinstance(right, int):
        right = literal(right, int32 if operator in ("<<", ">>") else left.dtype or int32)
    level = _LEVELS[operator]
    needs: tuple[int, int] = (level, level + 1)
    if level is Level.BITS:
        needs = (Level.UNARY, Level.UNARY)
    elif level is Level.COMPARISON:
        needs = (Level.SUM, Level.SUM)
    elif level is Level.LOGIC:
        needs = (level if left.template == f"{{}} {operator} {{}}" else Level.COMPARISON, Level.COMPARISON)
    dtype = boolean if level in (Level.COMPARISON, Level.LOGIC) else left.dtype
    term = Term(f"{{}} {operator} {{}}", dtype, (left, right), level, needs)
    if level is Level.LOGIC and right.risky:
        term.arms = (right, literal(False, boolean)) if operator == "&&" else (literal(True, boolean), right)
    return term


def choose(condition: Term, then: Term, otherwise: Term) -> Term:
    arms = (then, otherwise) if then.risky or otherwise.risky else None
    return Term("{} ? {} : {}", then.dtype, (condition, then, otherwise), Level.CHOICE, (Level.LOGIC,) * 3, arms=arms)


def call(function: str, args: Sequence[Term], dtype: DType | None, definition: str = "") -> Term:
    return Term(f"{function}({', '.join(['{}'] * len(args))})", dtype, tuple(args), definition=definition)
