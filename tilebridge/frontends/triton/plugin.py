"""The Triton frontend's hook. It does not import Triton."""

from __future__ import annotations

from tilebridge.core.ir import Program
from tilebridge.frontends.triton.compiled import Compiled
from tilebridge.plugins.hooks import hookimpl


@hookimpl
def tilebridge_frontend(source: object) -> Program | None:
    """A Triton kernel has a program only once its arguments are known, so this takes what a launch returned."""
    return source.latest.program if isinstance(source, Compiled) else None
