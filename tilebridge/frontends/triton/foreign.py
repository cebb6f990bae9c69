"""Code for one vendor's devices: inline assembly, and the library functions that the IR has no operations for."""

from __future__ import annotations

from collections.abc import Sequence

from tilebridge.core.ir import Expr
from tilebridge.frontends.triton.builder import Builder


def call_library(builder: Builder, symbol: str, args: Sequence[Expr]) -> Expr:
    raise builder.refuse(f"of {symbol}")
