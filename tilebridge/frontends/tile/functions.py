"""The decorators `prim_func` and `macro`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tilebridge.core import forks, ir
from tilebridge.core.errors import ProgramError, TileError
from tilebridge.frontends.tile import dtypes
from tilebridge.frontends.tile.buffers import Element, Variable
from tilebridge.frontends.tile.builder import DEEPEST_NESTING, current
from tilebridge.frontends.tile.declarations import Pointer, Ref
from tilebridge.frontends.tile.positions import invalid, unsupported
from tilebridge.frontends.tile.signatures import Signature
from tilebridge.frontends.tile.source import Source


@dataclass(frozen=True, eq=False)
class PrimFunc:
    """A traced function, ready for `tilebridge.compile`."""

    program: ir.Program

    def script(self) -> str:
        """Its tile IR, as source that compiles again."""
        from tilebridge.core.printer import print_program

        return print_program(self.program)

    __str__ = script

    def __call__(self, *args: object, **keywords: object) -> None:
        hint = "Compile it with tilebridge.compile, or return it from a @tilebridge.jit function, and call the result."
        raise invalid(f"{self.program.name} is traced, but not compiled", hint)


@forks.shielded()
def prim_func(function: Callable[..., object] | None = None, *, name: str = "", outputs: Sequence[int] = ()) -> Any:
    """Traces a function of annotated tensors and scalars. `outputs` are the parameters that a call allocates."""
    if function is None:
        return functools.partial(prim_func, name=name, outputs=outputs)
    source = Source(function)
    signature = Signature(source)
    arguments, late = {}, source.annotated_in_body()
    for parameter in source.signature.parameters:
        annotation, span = source.annotation(parameter), source.span(parameter)
        if annotation is int or annotation is float or annotation is bool or type(annotation) is str:
            annotation = dtypes.dtype(annotation)
        # One that is annotated in the body has no type until then, like a pointer.
        arguments[parameter] = signature.declare(parameter, Pointer if parameter in late else annotation, span)
        if arguments[parameter] is None:
            hint = "Annotate it with T.Tensor(shape, dtype), or with a dtype such as T.int32 for a scalar."
            raise ProgramError(f"the parameter {parameter} is neither a tensor nor a scalar", span, hint)
    return PrimFunc(signature.trace(name or source.name, arguments, outputs))


def _is_reference(source: Source, parameter: str) -> bool:
    try:
        return source.annotation(parameter) is Ref
    except TileError:
        return False  # A macro's other annotations are comments, so they need not evaluate.


def _pass(parameter: str, value: object, by_reference: bool) -> object:
    if not by_reference:
        return value.snapshot() if isinstance(value, Variable) else value
    if not isinstance(value, Element):
        hint = "Pass an element of a buffer, or a variable from T.alloc_var."
        raise invalid(f"the T.Ref parameter {parameter} cannot refer to `{value!r}`", hint)
    return Variable(value.tile, value.origin)


def macro(function: Callable[..., object] | None = None) -> Any:
    """Makes a helper that is inlined at each call, and may hold device loops and branches."""
    if function is None:
        return macro
    source = Source(function)
    references = {parameter for parameter in source.signature.parameters if _is_reference(source, parameter)}

    @functools.wraps(function)
    def expand(*args: object, **keywords: object) -> object:
        builder = current()
        if builder.macro_depth >= DEEPEST_NESTING:
            hint = "A macro is inlined, so a recursion must end on a Python condition."
            raise unsupported(f"macros call each other more than {DEEPEST_NESTING} deep", hint)
        try:
            bound = source.signature.bind(*args, **keywords)
        except TypeError as error:
            hint = f"Its parameters are {', '.join(source.signature.parameters) or 'none'}."
            raise invalid(f"cannot call the macro {source.name}: {error}", hint) from None
        bound.apply_defaults()
        arguments = {name: _pass(name, value, name in references) for name, value in bound.arguments.items()}
        builder.macro_depth += 1
        result = source.run(arguments, is_macro=True)
        builder.macro_depth -= 1
        return result

    return expand
