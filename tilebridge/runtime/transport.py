"""Compilation as a job that any `concurrent.futures.Executor` can run, in this process or another.

Expressions are interned and dtypes compare by identity, so a copy of a program must be built by their constructors.
"""

from __future__ import annotations

import io
import pickle
from dataclasses import dataclass
from typing import Any

from tilebridge.core.ir import Apply, Const, DType, Guards, Load, Program, Sum, Var, arith, linear
from tilebridge.core.ir.dtypes import DTYPES
from tilebridge.core.options import Options
from tilebridge.core.target import Target
from tilebridge.runtime.compiler import Compiler


@dataclass(frozen=True)
class Parcel:
    """A program that can be pickled."""

    program: Program

    def __reduce__(self) -> tuple[Any, ...]:
        survey = _Pickler(io.BytesIO())
        survey.dump(self.program)
        # Variables sort by age, so the copies must be made in the order of the originals.
        _Pickler(data := io.BytesIO()).dump((sorted(survey.variables, key=lambda var: var.order), self.program))
        return _load, (data.getvalue(),)


@dataclass(frozen=True)
class Job:
    """Calling it gives the encoded `Artifact`."""

    parcel: Parcel
    options: Options
    target: Target
    guards: Guards
    hardware: Target

    def __call__(self) -> bytes:
        return Compiler(self.parcel.program, self.options).build(self.target, self.guards, self.hardware).encode()


def _load(data: bytes) -> Parcel:
    return Parcel(pickle.loads(data)[1])


def _dtype(name: str) -> DType:
    return DTYPES[name]


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.variables: list[Var] = []

    def reducer_override(self, value: Any) -> Any:
        match value:
            case DType():
                return _dtype, (value.name,)
            case Var():
                self.variables.append(value)
                return Var, (value.name, value.dtype, value.low, value.high, value.divisor)
            case Const():
                return arith.const, (value.value, value.dtype)
            case Apply():
                return arith.node, (value.op, value.args, value.dtype)
            case Load():
                return arith.load, (value.buffer, value.args)
            case Sum():
                return linear.combine, (list(zip(value.args, value.factors, strict=True)), value.constant)
        return NotImplemented
