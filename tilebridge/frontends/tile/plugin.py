"""The tile frontend's hooks."""

from __future__ import annotations

from collections.abc import Callable

from tilebridge.core.ir import Program
from tilebridge.frontends.tile.eager import template_of
from tilebridge.frontends.tile.functions import PrimFunc
from tilebridge.plugins.hooks import hookimpl
from tilebridge.plugins.templates import Template


@hookimpl
def tilebridge_frontend(source: object) -> Program | None:
    return source.program if isinstance(source, PrimFunc) else None


@hookimpl
def tilebridge_template(function: Callable[..., object]) -> Template | None:
    return template_of(function)
