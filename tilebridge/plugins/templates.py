"""Functions that take a kernel's arguments directly, and give a program for each choice of shapes and constants.

`jit` asks the frontends for a `Template` of the function that it decorates. A function with none is a factory: `jit`
calls it, and hands what it returns to `tilebridge_frontend`.
"""

from __future__ import annotations

from collections.abc import Mapping, Set
from dataclasses import dataclass
from typing import Protocol

from tilebridge.core.ir import DType, Program


@dataclass(frozen=True)
class TensorType:
    """What a template may know of a tensor argument. Strides count elements."""

    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class Template(Protocol):
    @property
    def tensors(self) -> Set[str]:
        """The function's parameters that take tensors."""

    @property
    def scalars(self) -> Set[str]:
        """Those that take a number at each launch. Every other parameter is a constant of the program."""

    def specialize(self, arguments: Mapping[str, object], sizes: Mapping[str, int]) -> Program:
        """The program for these arguments, which are keyed by parameter name and have their defaults applied.

        Scalars are absent. A tensor is a `TensorType`, or None where the caller passed None. In `.compile(...)` it may
        also be absent, or be a type object of the frontend's own; `sizes` then holds the keywords that name no
        parameter, such as `M=1024`.

        The program's inputs carry the names of the function's parameters. `Program.outputs` lists what the function
        returns, in that order. A program is reused for all tensors that its parameters accept, so it may depend on an
        extent or a stride only where it fixes that to a constant. The launcher checks the tensors against the program:
        a template need not report a mismatch.
        """
