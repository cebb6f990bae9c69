"""The atomics that each architecture has, and their PTX.

Forms and limits are from the PTX ISA: "atom", "red", "ld", "st" and "Memory Consistency Model".
"""

from __future__ import annotations

from collections.abc import Sequence

from tilebridge.backends.cuda.dialect import ptx_type
from tilebridge.backends.cuda.ptx import Operand, Registers, inline
from tilebridge.backends.cuda.targets import capability
from tilebridge.core.cfamily import TYPE_NAMES, Printer, Term, binary, call, converted, verbatim
from tilebridge.core.ir import Atomic, AtomicOp, DType, Order, Scope, Space, address
from tilebridge.core.ir.dtypes import (
    DTYPES,
    bfloat16,
    boolean,
    float16,
    float32,
    float64,
    uint8,
    uint16,
    uint32,
    uint64,
    unsigned,
)
from tilebridge.core.passes.atomics import Peek, extremum_by_integers
from tilebridge.core.target import AtomicRule, Target

_MEMORY = frozenset({Space.GLOBAL, Space.SHARED})
_GLOBAL = frozenset({Space.GLOBAL})
_SCOPES = {Scope.BLOCK: "cta", Scope.DEVICE: "gpu", Scope.SYSTEM: "sys"}
_OPERATIONS = {AtomicOp.EXCHANGE: "exch"}
_ARITHMETIC = frozenset({AtomicOp.ADD, AtomicOp.MIN, AtomicOp.MAX})

# There is no byte-wide form, and only the real address says which word encloses the byte.
_BYTE_CAS = """\
const u32 shift = (u32)(u64)cell % 4 * 8, mask = 0xffu << shift;
u32 seen = 0, guess;
do {{
  guess = seen & ~mask | (u32)expected << shift;
  asm volatile("{fence}atom{qualifiers}.cas.b32 %0, [%1], %2, %3;" : "=r"(seen)
               : "l"((u64)cell & ~3ull), "r"(guess), "r"(guess & ~mask | (u32)desired << shift) : "memory");
}} while (seen != guess && (u8)(seen >> shift) == expected);
return seen >> shift;"""


def _of_size(*bits: int) -> frozenset[DType]:
    return frozenset(dtype for dtype in DTYPES.values() if dtype.bits in bits)


def rules(target: Target) -> tuple[AtomicRule, ...]:
    words = _of_size(32, 64)
    integers = frozenset(dtype for dtype in words if dtype.is_integer)
    halves = {float16, bfloat16} if capability(target) >= 90 else {float16}
    bitwise = {AtomicOp.AND, AtomicOp.OR, AtomicOp.XOR}
    extrema = {AtomicOp.MIN, AtomicOp.MAX}
    table = [
        AtomicRule(_ARITHMETIC | bitwise, integers, _MEMORY),
        AtomicRule({AtomicOp.EXCHANGE}, words, _MEMORY),
        AtomicRule({AtomicOp.CAS, AtomicOp.LOAD, AtomicOp.STORE}, _of_size(8, 16, 32, 64), _MEMORY),
        AtomicRule({AtomicOp.LOAD}, _of_size(16), _MEMORY, widths=(2, 4, 8)),
        AtomicRule({AtomicOp.LOAD}, _of_size(32), _MEMORY, widths=(2, 4)),
        AtomicRule({AtomicOp.LOAD}, _of_size(64), _MEMORY, widths=(2,)),
        AtomicRule({AtomicOp.ADD}, {float32, float64}, _MEMORY),
        AtomicRule({AtomicOp.ADD}, halves, _MEMORY, widths=(1, 2)),
        AtomicRule(extrema, {float32, float64}, _MEMORY, lower=extremum_by_integers),
    ]
    if "vector_atomics" in target.features:
        table += [
            AtomicRule({AtomicOp.ADD}, {float32}, _GLOBAL, widths=(2, 4)),
            AtomicRule(_ARITHMETIC, halves, _GLOBAL, widths=(2, 4, 8)),
        ]
    return tuple(table)


def _ordering(stmt: Atomic) -> tuple[str, str]:
    """The fence that comes first, if any, and the instruction's order."""
    if stmt.order is Order.SEQ_CST:
        return f"fence.sc.{_SCOPES[stmt.scope]}; ", "relaxed" if stmt.op is AtomicOp.STORE else "acquire"
    return "", "acquire" if stmt.order is Order.CONSUME else stmt.order.value


def _register(stmt: Atomic) -> tuple[DType, int]:
    """The type of the registers that carry the values, and how many values each holds."""
    dtype = stmt.buffer.dtype
    if dtype.bits == 16 and stmt.width > 1 and (stmt.width > 2 or stmt.op not in (AtomicOp.MIN, AtomicOp.MAX)):
        return uint32, 2
    return uint16 if dtype.bits <= 16 else dtype, 1


def _form(stmt: Atomic) -> str:
    """The operation, vector size and type."""
    dtype, (_, packed) = stmt.buffer.dtype, _register(stmt)
    vector = f".v{stmt.width // packed}" if stmt.width > packed else ""
    if stmt.op in (AtomicOp.LOAD, AtomicOp.STORE):
        return f"{vector}.b{dtype.bits * packed}"
    operation = _OPERATIONS.get(stmt.op, stmt.op.value)
    if stmt.op not in _ARITHMETIC:
        return f".{operation}.b{dtype.bits}"
    # There is no add.s64, and only for add.u32 does the assembler count the lanes that add 1 to one address.
    kind = ptx_type(unsigned(dtype.bits) if dtype.is_integer and stmt.op is AtomicOp.ADD else dtype)
    return f".{operation}{'.noftz' * (dtype.bits == 16)}{vector}.{kind}{'x2' * (packed == 2)}"


def _values(printer: Printer, stmt: Atomic) -> Operand:
    register, packed = _register(stmt)
    terms = [printer.term(value, value.dtype) for value in stmt.values]
    if packed == 2:
        halves = [converted(term, uint32) for term in terms]
        terms = [binary(low, "|", binary(high, "<<", 16)) for low, high in zip(halves[::2], halves[1::2], strict=True)]
    terms = [converted(term, register) for term in terms]
    return terms[0] if len(terms) == 1 else tuple(terms)


def _byte_cas(printer: Printer, stmt: Atomic, fence: str, qualifiers: str) -> Term:
    assert stmt.expected is not None
    values = [converted(printer.term(value), uint8) for value in (stmt.expected, *stmt.values)]
    cell = printer.pointer_to(stmt.buffer, stmt.indices[0])
    body = _BYTE_CAS.format(fence=fence, qualifiers=qualifiers)
    return printer.dialect.define("cas_b8", ("void* cell", "u8 expected", "u8 desired"), (cell, *values), uint8, body)


def _cell(printer: Printer, stmt: Atomic) -> Term:
    if stmt.buffer.space is Space.SHARED:
        return printer.term(address(stmt.buffer, stmt.indices[0]), uint32)
    return call("__cvta_generic_to_global", (printer.pointer_to(stmt.buffer, stmt.indices[0]),), uint64)


def atomic(printer: Printer, stmt: Atomic, results: Sequence[str]) -> None:
    fence, order = _ordering(stmt)
    # At block scope a load may be served by the multiprocessor's own cache.
    qualifiers = f".{order}.{_SCOPES[Scope.BLOCK if isinstance(stmt, Peek) else stmt.scope]}"
    if stmt.op is AtomicOp.CAS and stmt.buffer.dtype.bits == 8:
        _assign(printer, stmt, _byte_cas(printer, stmt, fence, qualifiers), results)
        return
    register, packed = _register(stmt)
    operands: list[Operand] = [_cell(printer, stmt)]
    if stmt.expected is not None:
        operands.append(converted(printer.term(stmt.expected, stmt.expected.dtype), register))
    if stmt.values:
        operands.append(_values(printer, stmt))
    reduces = not results and order in ("relaxed", "release") and stmt.op not in (AtomicOp.EXCHANGE, AtomicOp.CAS)
    opcode = {AtomicOp.LOAD: "ld", AtomicOp.STORE: "st"}.get(stmt.op, "red" if reduces else "atom")
    mnemonic = f"{opcode}{qualifiers}.{stmt.buffer.space.value}{_form(stmt)}"
    name = mnemonic.replace(".", "_") + "_fenced" * bool(fence)
    sources = ", ".join(["[$0]", *(f"${position}" for position in range(1, len(operands)))])
    if opcode in ("st", "red"):
        printer.run(inline(printer.dialect, f"{fence}{mnemonic} {sources};", *operands, name=name))
    elif stmt.width == packed:
        text = f"{fence}{mnemonic} $r, {sources};"
        _assign(printer, stmt, inline(printer.dialect, text, *operands, result=register, name=name), results)
    else:
        old, count = printer.names.temporary(), stmt.width // packed
        printer.line(f"{TYPE_NAMES[register]} {old}[{count}];")
        text = f"{fence}{mnemonic} ${len(operands)}, {sources};"
        printer.run(inline(printer.dialect, text, *operands, Registers(verbatim(old), count, register, "="), name=name))
        for word in range(count if results else 0):
            _assign(printer, stmt, verbatim(f"{old}[{word}]", register), results[word * packed :][:packed])


def _assign(printer: Printer, stmt: Atomic, register: Term, results: Sequence[str]) -> None:
    """Unpacks one register of old values."""
    if not results:
        printer.run(register)
        return
    dtype = stmt.buffer.dtype
    parts = [register, binary(register, ">>", 16)][: len(results)]
    values = [converted(part, unsigned(8) if dtype is boolean else dtype) for part in parts]
    for name, text in zip(results, printer.render(*values), strict=True):
        printer.line(f"{name} = {text};")
