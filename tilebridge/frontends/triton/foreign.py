"""Code for one vendor's devices: inline assembly, and the library functions that the IR has no operations for."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Sequence

from tilebridge.core.ir import DType, Expr, Store, Var, bitcast, cast, dtypes
from tilebridge.core.ir.dtypes import boolean, uint8, unsigned
from tilebridge.core.ir.foreign import Foreign
from tilebridge.frontends.triton.builder import Builder, handles
from tilebridge.frontends.triton.mlir import Operation
from tilebridge.frontends.triton.shapes import reshaped
from tilebridge.frontends.triton.values import Value

_PTX_REGISTERS = {"h": dtypes.uint16, "r": dtypes.uint32, "l": dtypes.uint64, "f": dtypes.float32, "d": dtypes.float64}
_AMD_REGISTERS = ("v", "s", "a")


def _require(builder: Builder, backend: str, what: str) -> None:
    if builder.backend != backend:
        raise builder.refuse(f"{what} on {builder.backend}", f"It needs a {backend} device.")
    builder.needs_device = builder.refuse(f"{what} in a simulator", f"It needs a {backend} device.")


def call_library(builder: Builder, symbol: str, args: Sequence[Expr]) -> Expr:
    if not symbol.isidentifier() or not symbol.isascii():
        raise builder.refuse(f"of {symbol!r}")
    _require(builder, "cuda", f"of {symbol}")
    axes, result = builder.axes(builder.op.type.shape), Var("result", builder.dtype(builder.op.type))
    element = builder.tile(builder.op.results[0].name, result.dtype, axes)
    builder.parallel(axes, [Foreign((result,), symbol, (), tuple(args)), Store(element.buffer, element.args, result)])
    return builder.result(element, axes).expr


def _packed(lanes: Sequence[Expr], register: DType) -> Expr:
    word = unsigned(register.bits)
    bits = [cast(lane, uint8) if lane.dtype is boolean else bitcast(lane, unsigned(lane.dtype.bits)) for lane in lanes]
    parts = [cast(part, word) << place * part.dtype.bits for place, part in enumerate(bits)]
    return bitcast(functools.reduce(Expr.__or__, parts), register)


def _unpacked(register: Expr, dtype: DType, place: int) -> Expr:
    part = cast(bitcast(register, unsigned(register.dtype.bits)) >> place * dtype.bits, unsigned(dtype.bits))
    return cast(part & 1, boolean) if dtype is boolean else bitcast(part, dtype)


def _register(builder: Builder, rules: Sequence[str], place: int, dtype: DType) -> DType:
    if place >= len(rules):
        raise builder.refuse("with fewer constraints than registers")
    letter = rules[place].lstrip("=&")
    if letter.isdigit() and int(letter) < place:
        return _register(builder, rules, int(letter), dtype)
    if letter not in (*_PTX_REGISTERS, *_AMD_REGISTERS):
        raise builder.refuse(f"with the constraint {rules[place]!r}")
    _require(builder, "cuda" if letter in _PTX_REGISTERS else "hip", f"with the constraint {letter!r}")
    return _PTX_REGISTERS.get(letter) or unsigned(max(dtype.bits, 32))


@handles("tt.elementwise_inline_asm")
def _assembly(builder: Builder, op: Operation, *given: Value) -> list[Value]:
    """Each run takes `pack` neighbours of each operand. Those narrower than 32 bits share registers."""
    pack, shape, is_pure = op.number("packed_element", 1), op.type.shape, bool(op.number("pure"))
    rules = [rule.strip() for rule in op.text("constraints").split(",") if not rule.strip().startswith("~")]
    if math.prod(shape) % pack or any(result.type.is_pointer for result in op.results):
        raise builder.refuse("that gives pointers, or whose packs are larger than its tensors")
    rows = shape if shape and shape[-1] % pack == 0 else (math.prod(shape),)
    *leading, last = axes = builder.axes((*rows[:-1], rows[-1] // pack))
    places = [(*leading, last * pack + lane) for lane in range(pack)]
    results: list[Var] = []
    operands: list[Expr] = []
    stores, outputs = [], []
    for result in op.results:
        dtype = builder.dtype(result.type)
        each, element = min(max(32 // dtype.bits, 1), pack), builder.tile(result.name, dtype, builder.axes(rows))
        for lane, place in enumerate(places):
            if lane % each == 0:
                results.append(Var("result", _register(builder, rules, len(results), dtype)))
            at = tuple(index for index, extent in zip(place, rows, strict=True) if extent > 1)
            stores.append(Store(element.buffer, at, _unpacked(results[-1], dtype, lane % each)))
        outputs.append(element)
    for value in given:
        value = reshaped(builder, builder.parameters.absolute(value) if value.pointee else value, rows)
        each = min(max(32 // value.dtype.bits, 1), pack)
        for first in range(0, pack, each):
            register = _register(builder, rules, len(results) + len(operands), value.dtype)
            operands.append(_packed([value.at(place) for place in places[first : first + each]], register))
    if len(rules) != len(results) + len(operands):
        raise builder.refuse("with more constraints than registers")
    text = re.sub(r"\$(\$|\d+|\{\d+\})", _placeholder, op.text("asm_string").replace("%", "%%"))
    builder.touches_any_memory |= not is_pure
    builder.parallel(axes, [Foreign(tuple(results), text, tuple(rules), tuple(operands), is_pure), *stores])
    return [reshaped(builder, builder.result(element, builder.axes(rows)), shape) for element in outputs]


def _placeholder(match: re.Match[str]) -> str:
    return "$" if match[1] == "$" else f"%{match[1].strip('{}')}"
