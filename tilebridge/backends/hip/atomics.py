"""The atomics that each architecture does in one instruction on any memory, and their source.

LLVM uses more instructions than these if it is promised that no memory is fine-grained or remote, and on gfx90a those
can lose an update to host memory without a trace. The promise is never made. LLVM writes its own compare-and-swap loop
for what is left, such as most bitwise operations at system scope.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tilebridge.backends.hip.dialect import reinterpreted
from tilebridge.backends.hip.targets import is_cdna
from tilebridge.core.cfamily import TYPE_NAMES, Term, binary, call, converted, verbatim
from tilebridge.core.ir import Atomic, AtomicOp, Body, Order, Scope, Space
from tilebridge.core.ir.dtypes import DTYPES, bfloat16, float16, float32, float64, uint32, unsigned
from tilebridge.core.passes.atomics import COMBINERS, extremum_by_integers, swap_loop
from tilebridge.core.target import AtomicRule, Target

if TYPE_CHECKING:
    from tilebridge.backends.hip.emit import HipPrinter

# Since version 21, clang makes the promise unless it is told not to. Older ones ignore the attribute.
ANY_MEMORY = "[[clang::atomic(fine_grained_memory, remote_memory)]]"

_MEMORY, _LDS = {Space.GLOBAL, Space.SHARED}, {Space.SHARED}
_SCOPES = {Scope.BLOCK: ("workgroup", 3), Scope.DEVICE: ("agent", 4), Scope.SYSTEM: ("", 5)}
"""LLVM's name, and clang's `__HIP_MEMORY_SCOPE_*`."""
_RELEASING = (Order.RELEASE, Order.ACQ_REL, Order.SEQ_CST)


def rules(target: Target) -> tuple[AtomicRule, ...]:
    everywhere = "coherent_atomics" in target.features
    spaces = _MEMORY if everywhere else _LDS
    words = {dtype for dtype in DTYPES.values() if dtype.bits >= 32}
    integers = {dtype for dtype in words if dtype.is_integer}
    table = [
        AtomicRule({AtomicOp.CAS, AtomicOp.LOAD, AtomicOp.STORE}, set(DTYPES.values()), _MEMORY),
        AtomicRule({AtomicOp.EXCHANGE}, words, _MEMORY),
        AtomicRule({AtomicOp.ADD}, integers, _MEMORY),
        AtomicRule(set(COMBINERS), integers, spaces),
        AtomicRule({AtomicOp.ADD}, {float32}, spaces),
        AtomicRule({AtomicOp.MIN, AtomicOp.MAX}, {float32, float64}, spaces, lower=extremum_by_integers),
    ]
    if is_cdna(target):
        table.append(AtomicRule({AtomicOp.ADD}, {float64}, spaces))
    if everywhere:
        table.append(AtomicRule({AtomicOp.ADD}, {float16, bfloat16}, _MEMORY, widths=(2,), lower=_packed))
    return tuple(table)


def _packed(stmt: Atomic) -> Body:
    """Clang has the packed add only at device scope."""
    return swap_loop(stmt, uint32, can_load=True) if stmt.scope is Scope.SYSTEM else (stmt,)


def fence(order: Order, scope: Scope, *spaces: str) -> str:
    names = ", ".join(f'"{name}"' for name in (_SCOPES[scope][0], *spaces))
    return f"__builtin_amdgcn_fence({_order(order)}, {names});"


def _order(order: Order) -> str:
    return f"__ATOMIC_{(Order.ACQUIRE if order is Order.CONSUME else order).name}"


def atomic(printer: HipPrinter, stmt: Atomic, results: Sequence[str]) -> None:
    if stmt.buffer.space is Space.SHARED and stmt.order is Order.RELAXED:
        stmt = dataclasses.replace(stmt, scope=Scope.BLOCK)
    old = _packed_add(printer, stmt) if stmt.width == 2 else _scalar(printer, stmt)
    if not results:
        printer.run(old)
        return
    dtype = stmt.buffer.dtype
    parts = [old, binary(old, ">>", 16)] if stmt.width == 2 else [old]
    if dtype.is_float and dtype.bits >= 32 and old.dtype is not dtype:
        parts = [printer.dialect.bitcast(old, dtype)]
    for name, text in zip(results, printer.render(*(converted(part, dtype) for part in parts)), strict=True):
        printer.line(f"{name} = {text};")


def _scalar(printer: HipPrinter, stmt: Atomic) -> Term:
    """Whatever does no arithmetic works on bit patterns."""
    dtype, op = stmt.buffer.dtype, stmt.op
    cell = dtype if op in COMBINERS else unsigned(dtype.bits)
    kind, order, scope = TYPE_NAMES[cell], _order(stmt.order), _SCOPES[stmt.scope][1]
    values = [printer.term(value, dtype) for value in (stmt.expected, *stmt.values) if value is not None]
    wide_float = dtype.is_float and dtype.bits >= 32 and cell is not dtype
    values = [printer.dialect.bitcast(value, cell) if wide_float else converted(value, cell) for value in values]
    names = ["expected", "value"][2 - len(values) :]
    if op is AtomicOp.CAS:
        failed = {Order.RELEASE: Order.RELAXED, Order.ACQ_REL: Order.ACQUIRE}.get(stmt.order, stmt.order)
        swap = f"__hip_atomic_compare_exchange_strong(cell, &expected, value, {order}, {_order(failed)}, {scope})"
        body = f"{swap}; return expected;"
    else:
        function = f"fetch_{op.value}" if op in COMBINERS else op.value
        body = f"return __hip_atomic_{function}({', '.join(['cell', *names, order, str(scope)])});"
    return printer.dialect.define(
        f"atomic_{op.value}_{kind}",
        [f"{kind}* cell", *(f"{kind} {name}" for name in names)],
        [printer.pointer_to(stmt.buffer, stmt.indices[0], kind), *values],
        None if op is AtomicOp.STORE else cell,
        f"{ANY_MEMORY} {{ {body} }}",
    )


def _packed_add(printer: HipPrinter, stmt: Atomic) -> Term:
    """The built-in is relaxed, so fences give it its order."""
    dtype, order = stmt.buffer.dtype, stmt.order
    pair = printer.dialect.vector("_Float16" if dtype is float16 else "short", 2)
    low, high = (converted(printer.term(value), uint32) for value in stmt.values)
    total = order is Order.SEQ_CST
    lines = [fence(order if total else Order.RELEASE, stmt.scope)] * (order in _RELEASING)
    add = call(
        f"__builtin_amdgcn_flat_atomic_fadd_v2{TYPE_NAMES[dtype]}",
        (verbatim(f"({pair}*)cell"), reinterpreted(verbatim("value"), pair)),
        None,
    )
    lines.append(f"const u32 old = {printer.render(reinterpreted(add, 'u32'))[0]};")
    lines += [fence(order if total else Order.ACQUIRE, stmt.scope)] * (order not in (Order.RELAXED, Order.RELEASE))
    operands = (printer.pointer_to(stmt.buffer, stmt.indices[0]), binary(low, "|", binary(high, "<<", 16)))
    body = "\n".join([*lines, "return old;"])
    return printer.dialect.define(
        f"atomic_add_{TYPE_NAMES[dtype]}x2", ("void* cell", "u32 value"), operands, uint32, body
    )
