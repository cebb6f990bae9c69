"""Writes the instructions of one LLVM function. A value is a scalar, or a vector where lanes may differ.

Floats narrower than 32 bits are held as integers of their size.
"""

from __future__ import annotations

import itertools
import struct
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from tilebridge.core.ir import DType
from tilebridge.core.ir.dtypes import boolean, float32, float64, unsigned

_TYPES = {boolean: "i1", float32: "float", float64: "double"}


def type_name(dtype: DType, lanes: int = 0) -> str:
    return shaped(_TYPES.get(dtype, f"i{dtype.bits}"), lanes)


def shaped(element: str, lanes: int) -> str:
    return f"<{lanes} x {element}>" if lanes else element


class Value(NamedTuple):
    text: str
    dtype: DType
    lanes: int = 0
    """0 for a scalar."""

    @property
    def type(self) -> str:
        return type_name(self.dtype, self.lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.text}"


def literal(number: float, dtype: DType, lanes: int = 0) -> Value:
    if dtype is boolean:
        text = "true" if number else "false"
    elif dtype in _TYPES:
        text = f"0x{struct.pack('>d', number).hex()}"
    elif dtype.is_float:
        text = str(np.asarray(number, dtype.numpy).view(unsigned(dtype.bits).numpy).item())
    else:
        text = str(int(number))
    return Value(f"splat ({type_name(dtype)} {text})" if lanes else text, dtype, lanes)


class Writer:
    def __init__(self, declarations: set[str]) -> None:
        self.declarations = declarations
        """Those of the whole module."""
        self.head: list[str] = []
        """The start of the entry block, where stack memory is allocated."""
        self.lines: list[str] = []
        self._serials = itertools.count()

    def name(self, stem: str = "v") -> str:
        return f"%{stem}{next(self._serials)}"

    def do(self, instruction: str) -> None:
        self.lines.append(f"  {instruction}")

    def let(self, instruction: str) -> str:
        self.do(f"{(name := self.name())} = {instruction}")
        return name

    def value(self, instruction: str, dtype: DType, lanes: int = 0) -> Value:
        return Value(self.let(instruction), dtype, lanes)

    def stack(self, type_text: str, alignment: int = 8) -> str:
        self.head.append(f"  {(name := self.name('cell'))} = alloca {type_text}, align {alignment}")
        return name

    def start(self, label: str) -> None:
        self.lines.append(f"{label[1:]}:")

    def jump(self, label: str) -> None:
        self.do(f"br label {label}")

    def branch(self, condition: Value, then: str, otherwise: str) -> None:
        self.do(f"br {condition}, label {then}, label {otherwise}")

    def call(self, function: str, dtype: DType, lanes: int, operands: Iterable[object]) -> Value:
        """LLVM's parser declares an intrinsic by itself, from the types at the call."""
        return self.value(f"call {type_name(dtype, lanes)} @{function}({', '.join(map(str, operands))})", dtype, lanes)

    def spread(self, value: Value, lanes: int) -> Value:
        if value.lanes == lanes:
            return value
        vector = type_name(value.dtype, lanes)
        first = self.let(f"insertelement {vector} poison, {value}, i32 0")
        shuffle = f"shufflevector {vector} {first}, {vector} poison, <{lanes} x i32> zeroinitializer"
        return self.value(shuffle, value.dtype, lanes)

    def alike(self, *values: Value) -> list[Value]:
        lanes = max(value.lanes for value in values)
        return [self.spread(value, lanes) for value in values]

    def binary(self, instruction: str, a: Value, b: Value | float, result: DType | None = None) -> Value:
        a, b = self.alike(a, b if isinstance(b, Value) else literal(b, a.dtype, a.lanes))
        return self.value(f"{instruction} {a}, {b.text}", result or a.dtype, a.lanes)

    def compare(self, instruction: str, a: Value, b: Value | float) -> Value:
        return self.binary(instruction, a, b, boolean)

    def convert(self, instruction: str, value: Value, dtype: DType) -> Value:
        if value.type == type_name(dtype, value.lanes):
            return value._replace(dtype=dtype)
        return self.value(f"{instruction} {value} to {type_name(dtype, value.lanes)}", dtype, value.lanes)

    def select(self, condition: Value, then: Value, otherwise: Value) -> Value:
        lanes = max(condition.lanes, then.lanes, otherwise.lanes)
        then, otherwise = self.spread(then, lanes), self.spread(otherwise, lanes)
        return self.value(f"select {condition}, {then}, {otherwise}", then.dtype, lanes)

    def negated(self, condition: Value) -> Value:
        return self.binary("xor", condition, True)

    def both(self, mask: Value | None, condition: Value) -> Value:
        """None is the mask that holds everywhere."""
        return condition if mask is None else self.binary("and", mask, condition)

    def any(self, mask: Value) -> Value:
        return self.call("llvm.vector.reduce.or", boolean, 0, [mask]) if mask.lanes else mask
