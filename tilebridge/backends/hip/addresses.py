"""Spells addresses so that a loop spends few instructions and registers on them."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING

from tilebridge.backends.hip.targets import is_cdna
from tilebridge.core.cfamily import Term, binary, choose, literal
from tilebridge.core.ir import TRUE, ZERO, Expr, Op, Run, Space, is_op
from tilebridge.core.ir.dtypes import int32
from tilebridge.core.ir.linear import combine, terms_of

if TYPE_CHECKING:
    from tilebridge.backends.hip.emit import HipPrinter

_BUFFER_BYTES = 0x7FFF0000
"""The least extent that a buffer resource is given. A load at 2 GiB is beyond it, touches nothing, and gives zeros."""


def buffer_load(printer: HipPrinter, source: Run, mask: Expr) -> Term | None:
    """Its address is a base for the wave and 32 bits for the lane, and its mask needs no branch."""
    buffer, item, kernel = source.buffer, source.buffer.dtype.bytes, printer.kernel
    size = source.count * item
    if buffer.space is not Space.GLOBAL or buffer.storage in kernel.written or printer.overlapping:
        return None
    base = combine((term, factor) for term, factor in terms_of(source.offset)[0].items() if printer.is_uniform(term))
    base += (source.offset - base).low
    distance = (source.offset - base) * item
    if kernel.thread not in distance.free or distance.reads_memory or distance.high + size > _BUFFER_BYTES:
        return None
    # The last word of the resource: a 32-bit format and, on RDNA, a check of the offset alone.
    flags = 0x27000 if is_cdna(printer.target) else 0x31027000
    # Were the extents of two tensors equal, LLVM would keep one and copy it in each iteration.
    extent = _BUFFER_BYTES + kernel.arguments.index(buffer if buffer in kernel.arguments else buffer.storage)
    resource = f"__builtin_amdgcn_make_buffer_rsrc((void*)base, 0, {extent:#x}, {flags:#x})"
    load = f"__builtin_amdgcn_raw_buffer_load_b{8 * size}({resource}, lane, wave, 0)"
    lane = printer.term(distance, int32)
    lane = lane if mask is TRUE else choose(printer.term(mask), lane, literal(-1 << 31))
    # Where it fits, the wave's part is an operand too, and one resource serves a whole loop.
    fits = base.low >= 0 and base.high * item + distance.high + size <= _BUFFER_BYTES
    start, wave = (ZERO, base * item) if fits else (base, ZERO)
    operands = (printer.pointer_to(buffer, start), lane, printer.term(wave, int32))
    kind, parameters = printer.vector_type(size), ("const void* base", "int lane", "int wave")
    body = f"return __builtin_bit_cast({kind}, {load});"
    return printer.dialect.define(f"load_bytes{size}", parameters, operands, kind, body)


def _leaves(value: Expr) -> Iterator[Expr]:
    if is_op(value, Op.XOR):
        for arg in value.args:
            yield from _leaves(arg)
    else:
        yield value


def swizzled(printer: HipPrinter, run: Run) -> Term | None:
    """The byte offset of a swizzled access to LDS, as one of a few values of the thread's plus a constant.

    Left alone, LLVM finds no two of those values equal, and then adds their parts up again in every iteration.
    """
    thread, (terms, _) = printer.kernel.thread, terms_of(run.offset)
    turns = [term for term in terms if is_op(term, Op.XOR)]
    if run.buffer.space is not Space.SHARED or len(turns) != 1 or run.offset.reads_memory:
        return None
    (turn,), item = turns, run.buffer.dtype.bytes
    own, fixed = (
        functools.reduce(Expr.__xor__, [ZERO, *(leaf for leaf in _leaves(turn) if (thread in leaf.free) == side)])
        for side in (True, False)
    )
    row = combine((term, factor) for term, factor in terms.items() if thread in term.free and term is not turn)

    def opaque(value: Term) -> Term:
        # A shift by nothing, which LLVM can hoist but does not see through.
        return printer.dialect.function("opaque", (value,), int32, "return __builtin_amdgcn_alignbyte(0, a, 0);")

    unit = binary(opaque(printer.term(own, int32)), "^", printer.term(fixed, int32))
    varying = opaque(binary(printer.term(row * item, int32), "+", binary(unit, "*", terms[turn] * item)))
    return binary(varying, "+", printer.term((run.offset - row - turn * terms[turn]) * item, int32))
