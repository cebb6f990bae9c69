"""The parameters of the program being traced, and the program that comes of it."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from tilebridge.core import ir
from tilebridge.core.errors import ProgramError, Span, TileError
from tilebridge.core.verifier import verify
from tilebridge.frontends.tile import dtypes, positions
from tilebridge.frontends.tile.buffers import Tile
from tilebridge.frontends.tile.builder import Builder, current, tracing
from tilebridge.frontends.tile.declarations import Declaration, Pointer
from tilebridge.frontends.tile.positions import invalid, unsupported
from tilebridge.frontends.tile.source import Source
from tilebridge.frontends.tile.values import Value, brief
from tilebridge.runtime.pass_configs import Configured


class Signature:
    """That of a `@T.prim_func`, whose annotations say everything. `eager` extends it."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.params: dict[str, ir.Buffer | ir.Var] = {}
        self.allocated: list[Tile] = []
        self.pass_configs: dict[Any, object] = {}
        self.compile_flags: list[str] = []

    def declare(self, name: str, annotation: object, span: Span) -> object:
        """What the body gets for a parameter, or None if the annotation is not that of a tensor or a scalar."""
        if isinstance(annotation, Declaration):
            tile = annotation.make(name, span)
            self.params[name] = tile.memory
            return tile
        if annotation is Pointer:
            return Pointer(name)
        if isinstance(annotation, dtypes.dtype):
            annotation = Value(ir.Var(name, annotation.stored))
        if isinstance(annotation, Value) and isinstance(var := annotation.expr, ir.Var):
            self.params[name] = var
            return annotation
        return None

    def constant(self, name: str) -> int | Value:
        hint = "Under @T.prim_func, use a Python integer, or T.dynamic."
        raise invalid("T.const belongs in a @tilebridge.jit function that takes tensors", hint)

    def require(self, condition: ir.Expr, message: str) -> None:
        """An `assert` that Python cannot decide."""
        if (builder := current()).launch is None:
            hint = "Move it into the kernel, or name the size with T.const."
            raise unsupported(f"an `assert` outside T.Kernel depends on the run-time value `{brief(condition)}`", hint)
        builder.emit(ir.Assert(condition, message))

    def trace(self, name: str, arguments: Mapping[str, object], outputs: Sequence[int] = ()) -> ir.Program:
        builder = Builder(name, self)
        with tracing(builder):
            try:
                returned = self.source.run(arguments, is_macro=False)
            except TileError:
                raise
            except Exception as error:
                if (explained := positions.explain(error)) is None:
                    raise
                raise explained from error
        results = self._results(returned)
        for parameter, value in arguments.items():
            if isinstance(value, Pointer) and parameter not in self.params:
                hint = "Annotate it with T.Tensor(shape, dtype), or with a dtype such as T.int32 for a scalar."
                message = f"the parameter {parameter} is neither a tensor nor a scalar"
                raise ProgramError(message, self.source.span(parameter), hint)
        inputs = [self.params[name] for name in self.source.signature.parameters if name in self.params]
        scratch = builder.scratch + [tile.memory for tile in self.allocated if tile.memory not in results]
        outputs = (*outputs, *range(len(inputs), len(inputs) + len(results)))
        span = self.source.span()
        program = ir.Program(name, (*inputs, *results), tuple(builder.kernels), tuple(scratch), outputs, span)
        if self.pass_configs or self.compile_flags:
            fields = [getattr(program, field.name) for field in dataclasses.fields(program)]
            program = Configured(*fields, pass_configs=self.pass_configs, compile_flags=tuple(self.compile_flags))
        _check_complete(program, builder)
        verify(program)
        return program

    def _results(self, returned: object) -> list[ir.Buffer]:
        items = [] if returned is None else list(returned) if isinstance(returned, tuple | list) else [returned]
        for item in items:
            if not isinstance(item, Tile) or item not in self.allocated or sum(other is item for other in items) > 1:
                hint = "Return only tensors from T.empty, each once. Arguments are written in place."
                raise ProgramError(f"{self.source.name} cannot return `{item!r}`", self.source.span(), hint)
        return [item.memory for item in items if isinstance(item, Tile)]


def annotate_pass_configs(pass_configs: Mapping[Any, object]) -> None:
    """As the keyword of `jit`, for this program."""
    current().signature.pass_configs.update(pass_configs)


def annotate_compile_flags(flags: str | Sequence[str]) -> None:
    current().signature.compile_flags += [flags] if isinstance(flags, str) else flags


def _check_complete(program: ir.Program, builder: Builder) -> None:
    if not program.kernels:
        hint = "Put its statements under `with T.Kernel(blocks) as block:`."
        raise ProgramError(f"{program.name} has no T.Kernel", program.span, hint)
    known = {*program.sizes, *program.params}
    for var, span in builder.sizes.items():
        if var not in known:
            hint = "Use it in the shape of a tensor parameter, or pass it as a scalar parameter such as `n: T.int32`."
            raise ProgramError(f"no parameter gives a value to `{var.name}`", span, hint)
