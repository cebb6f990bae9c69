"""The eager style: a `@jit` function that takes tensors, annotates them in its body and returns what `T.empty` made.

`T.const` must give Python integers, yet their values follow from annotations further down. So the body first runs with
symbols. As soon as the annotations have matched every symbol with an argument's extent or stride, it starts again.
"""

from __future__ import annotations

import ast
import inspect
from collections.abc import Callable, Iterator, Mapping, Set
from dataclasses import dataclass
from types import FunctionType

from tilebridge.core import ir
from tilebridge.core.errors import ArgumentError, ProgramError, Span, TileError
from tilebridge.core.ir import linear, walk
from tilebridge.frontends.tile import dtypes, values
from tilebridge.frontends.tile.declarations import (
    Declaration,
    Pointer,
    StridedKind,
    TensorKind,
    declaration,
    size_variable,
)
from tilebridge.frontends.tile.positions import here
from tilebridge.frontends.tile.signatures import Signature
from tilebridge.frontends.tile.source import Source, parse
from tilebridge.frontends.tile.values import Value
from tilebridge.plugins.templates import TensorType

_PYTHON_TYPES = ("int", "float", "bool", "str", "dtype")


class _Solved(BaseException):
    """Ends a run with symbols. User code that catches `Exception` lets it through."""


class _Undeclared:
    """A parameter before its annotation. Reading it would make the program depend on more than it declares."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __getattr__(self, attribute: str) -> object:
        raise self._error()

    def __getitem__(self, key: object) -> object:
        raise self._error()

    def __setitem__(self, key: object, value: object) -> None:
        raise self._error()

    def _error(self) -> TileError:
        hint = f"Put `{self.name}: T.Tensor(shape, dtype)` first, and name its sizes with T.const."
        return ProgramError(f"the tensor {self.name} is used before its annotation", here(), hint)

    def __repr__(self) -> str:
        return f"{self.name}, which has no annotation yet"


def _described(argument: object) -> TensorType | None:
    if not isinstance(argument, Declaration):
        return argument if isinstance(argument, TensorType) else None
    buffer = argument.make("", here()).memory
    return TensorType(buffer.dtype, buffer.extents, tuple(stride.high for stride in buffer.strides))


class _EagerSignature(Signature):
    def __init__(self, source: Source, tensors: Mapping[str, TensorType | None], sizes: dict[str, int]) -> None:
        super().__init__(source)
        self.tensors = tensors
        """Those that are not None in the call, with their types where the caller gave any."""
        self.sizes = sizes
        self.named: set[str] = set()
        self.symbols: dict[ir.Var, Span] = {}
        self.equations: list[tuple[ir.Expr, int]] = []

    def constant(self, name: str) -> int | Value:
        self.named.add(name)
        if name in self.sizes:
            return self.sizes[name]
        self.symbols[symbol := size_variable(name)] = here()
        return values.index(symbol)

    def require(self, condition: ir.Expr, message: str) -> None:
        if condition.free.isdisjoint(self.symbols):
            super().require(condition, message)

    def declare(self, name: str, annotation: object, span: Span) -> object:
        if isinstance(annotation, Declaration):
            if name not in self.tensors:
                return None
            if (given := self.tensors[name]) is not None and self.symbols:
                self._match(name, annotation, given, span)
        return super().declare(name, annotation, span)

    def _match(self, name: str, declared: Declaration, given: TensorType, span: Span) -> None:
        if len(declared.extents) != len(given.shape):
            message = f"{name} must have {len(declared.extents)} axes, but has the shape {given.shape}"
            raise ArgumentError(message, span, "Reshape the argument, or change the annotation.")
        shape, strides = given.shape, given.strides
        if declared.dtype.bits == 4 and shape:  # Its argument counts bytes.
            shape, strides = (*shape[:-1], 2 * shape[-1]), (*(2 * stride for stride in strides[:-1]), strides[-1])
        self.equations += zip(declared.extents, shape, strict=True)
        self.equations += zip(declared.pitches or (), strides, strict=False)
        while self._solve_one():
            if all(symbol.name in self.sizes for symbol in self.symbols):
                raise _Solved

    def _solve_one(self) -> bool:
        """Finds a symbol from an extent such as `M` or `2 * M + 1`, the plainest first."""
        known = walk.Substitution({s: ir.const(self.sizes[s.name]) for s in self.symbols if s.name in self.sizes})
        for declared, actual in sorted(self.equations, key=lambda pair: len(pair[0].args)):
            terms, constant = linear.terms_of(known(declared))
            for symbol, factor in terms.items() if len(terms) == 1 else ():
                if isinstance(symbol, ir.Var) and symbol in self.symbols:
                    self.sizes[symbol.name] = (actual - constant) // factor
                    return True
        return False

    def check_solved(self) -> None:
        for symbol, span in self.symbols.items():
            if symbol.name not in self.sizes:
                hint = f"Use it as an extent in a tensor's annotation, or pass `{symbol.name}=...` to .compile()."
                raise ArgumentError(f"no argument gives a value to the constant {symbol.name}", span, hint)


@dataclass(frozen=True)
class EagerTemplate:
    source: Source
    tensors: Set[str]
    scalars: Set[str]
    annotations: Mapping[str, object]
    """Those in the function's signature. A bare `T.Tensor` takes its argument's shape and dtype."""

    def specialize(self, arguments: Mapping[str, object], sizes: Mapping[str, int]) -> ir.Program:
        given = {name: _described(arguments.get(name)) for name in self.tensors if arguments.get(name, ...) is not None}
        known = dict(sizes)
        while True:
            signature, solved = _EagerSignature(self.source, given, known), len(known)
            try:
                program = signature.trace(self.source.name, self._arguments(signature, arguments))
            except _Solved:
                continue
            except TileError:
                if len(known) > solved:
                    continue
                if signature.params.keys() >= given.keys():
                    signature.check_solved()  # A symbol that is left over is the likelier cause.
                raise
            signature.check_solved()
            if unknown := sorted(set(sizes) - signature.named):
                hint = f"Its constants are: {', '.join(sorted(signature.named)) or 'none'}."
                message = f"{self.source.name} has no parameter or constant named {unknown[0]}"
                raise ArgumentError(message, self.source.span(), hint)
            return program

    def _arguments(self, signature: _EagerSignature, arguments: Mapping[str, object]) -> dict[str, object]:
        result = dict(arguments)
        for name in (*self.scalars, *signature.tensors):
            annotation, given = self.annotations.get(name), signature.tensors.get(name)
            if isinstance(annotation, TensorKind) and given is not None:
                strides = given.strides if isinstance(annotation, StridedKind) else None
                annotation = declaration(given.shape, given.dtype, strides)
            declared = signature.declare(name, annotation, self.source.span(name))
            result[name] = _Undeclared(name) if declared is None else declared
        return result


def _own_nodes(definition: ast.FunctionDef) -> Iterator[ast.AST]:
    """The nodes of the body, but not those of the functions that it defines."""
    stack: list[ast.AST] = list(definition.body)
    while stack:
        if not isinstance(node := stack.pop(), ast.FunctionDef | ast.ClassDef | ast.Lambda):
            yield node
            stack.extend(ast.iter_child_nodes(node))


def _last_name(node: ast.expr) -> str:
    """`Tensor` for `T.Tensor(...)` and for `Tensor[...]`."""
    node = node.func if isinstance(node, ast.Call) else node.value if isinstance(node, ast.Subscript) else node
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""


def _signature_annotations(source: Source) -> dict[str, object]:
    found: dict[str, object] = {}
    for name in source.signature.parameters:
        try:
            found[name] = source.annotation(name)
        except TileError:
            if "Tensor" in source.function.__annotations__[name].partition("(")[0]:
                raise
    return found


def template_of(function: Callable[..., object]) -> EagerTemplate | None:
    """None for a factory: a function that neither declares a tensor nor opens a kernel itself."""
    if not isinstance(inspect.unwrap(function), FunctionType):
        return None
    source = Source(function)
    if (definition := parse(source.function.__code__)) is None:
        return None
    annotations = _signature_annotations(source)
    tensors = {
        name for name, kind in annotations.items() if isinstance(kind, Declaration | TensorKind) or kind is Pointer
    }
    scalars = {name for name, kind in annotations.items() if isinstance(kind, dtypes.dtype)}
    nodes = list(_own_nodes(definition))
    launches = any(isinstance(node, ast.withitem) and _last_name(node.context_expr) == "Kernel" for node in nodes)
    for node in nodes:
        if isinstance(node, ast.AnnAssign) and node.value is None and isinstance(node.target, ast.Name):
            name, kind = node.target.id, _last_name(node.annotation)
            is_scalar = dtypes.is_name(kind) and isinstance(node.annotation, ast.Attribute)
            if name in source.signature.parameters and (is_scalar or kind not in _PYTHON_TYPES):
                (scalars if is_scalar else tensors).add(name)
                annotations.pop(name, None)
    return EagerTemplate(source, tensors, scalars, annotations) if tensors or launches else None
