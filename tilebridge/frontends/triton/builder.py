"""The state of one import: the statements so far, and the means to give a value storage."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

from tilebridge.core.addressing import throughout
from tilebridge.core.errors import Span, UnsupportedError
from tilebridge.core.ir import (
    TRUE,
    ZERO,
    Assert,
    Buffer,
    DType,
    Expr,
    Let,
    Load,
    Note,
    Op,
    Parallel,
    Space,
    Stmt,
    Store,
    Var,
    const,
)
from tilebridge.frontends.triton.assumptions import Assumptions
from tilebridge.frontends.triton.integers import Integers
from tilebridge.frontends.triton.mlir import Operation, Result, Type
from tilebridge.frontends.triton.parameters import Parameters
from tilebridge.frontends.triton.values import DTYPES, Item, Value

Handler: TypeAlias = Callable[..., Any]
"""Takes the builder, the operation and its operands. Gives the result, a list of them, or None if there is none."""
H = TypeVar("H", bound=Handler)
HANDLERS: dict[str, Handler] = {}
_PURE = ("arith.", "tt.splat", "tt.broadcast", "tt.expand_dims", "tt.reshape", "tt.trans")
_ADDRESSING = ("tt.addptr", "tt.advance", "tt.make_tensor_ptr", "tt.make_tensor_descriptor", "tt.descriptor_load")
_ADDRESS_OPERANDS = {
    "tt.load": (0, 1),
    "tt.store": (0, 2),
    "tt.atomic_rmw": (0, 2),
    "tt.descriptor_store": (0, 2, 3, 4, 5, 6),
    "scf.for": (0, 1, 2),
}


def handles(*names: str) -> Callable[[H], H]:
    def register(handler: H) -> H:
        HANDLERS.update(dict.fromkeys(names, handler))
        return handler

    return register


def _makers_of_data(module: Operation) -> set[Operation]:
    """The operations whose results may end up as more than an address, a mask or a loop's bound."""
    found: set[Operation] = set()
    for op in reversed(list(module.walk())):
        if op.name in _ADDRESSING or (op.name.startswith(_PURE) and op not in found):
            continue
        skipped = _ADDRESS_OPERANDS.get(op.name, ())
        found.update(each.source for n, each in enumerate(op.operands) if each.source and n not in skipped)
    return {op for op in found if op.name.startswith("arith.")}


class Builder:
    def __init__(self, module: Operation, parameters: Parameters, backend: str, stages: int, may_unwrap: bool) -> None:
        self.may_unwrap = may_unwrap
        self.spoilt: dict[Buffer, Sequence[Any]] = {}
        """For `wrapped_rows`."""
        self.functions = {op.text("sym_name"): op for op in module.regions[0][0].operations}
        self.parameters = parameters
        self.backend = backend
        self.stages = stages
        self.has_dots = any(op.name in ("tt.dot", "tt.dot_scaled") for op in module.walk())
        self.assumptions: Assumptions = parameters.assumptions
        self.makers_of_data = _makers_of_data(module) if self.assumptions.is_general else set()
        self.integers = Integers(self.assumptions)
        self.items: dict[Result, Item] = {}
        self.body: list[Stmt] = []
        self.op = module
        self.span: Span | None = None
        self.notes: dict[Note, None] = {}
        self.names: dict[Expr, str] = {}
        """What the source calls each expression."""
        self.approximate: set[Op] = set()
        self.precise: set[Op] = set()
        """The operations that the kernel uses in a form that Triton approximates, and in one that it does not."""
        self.needs_device: UnsupportedError | None = None
        """What to raise in a simulator."""
        self.touches_any_memory = self.forbids_fusion = False
        self.work = 0
        self._axes: dict[tuple[int, int], Var] = {}

    def refuse(self, what: str = "", hint: str = "") -> UnsupportedError:
        return UnsupportedError(f"{self.op.name}{what and ' '}{what} is not supported", self.span, hint)

    def note(self, text: str) -> None:
        self.notes[Note(self.span, text)] = None

    def dtype(self, kind: Type) -> DType:
        if kind.element not in DTYPES:
            raise self.refuse(f"on {kind.element}")
        return DTYPES[kind.element]

    def axes(self, shape: Sequence[int]) -> tuple[Expr, ...]:
        return tuple(ZERO if extent == 1 else self._axis(position, extent) for position, extent in enumerate(shape))

    def _axis(self, position: int, extent: int) -> Var:
        if (position, extent) not in self._axes:
            axis = self._axes[position, extent] = Var.below("ijk"[position] if position < 3 else f"i{position}", extent)
            self.integers.axes.add(axis)
        return self._axes[position, extent]

    def assert_assumptions(self) -> None:
        """Emits the tests of what a general kernel has come to rely on."""
        tests, self.assumptions.relied_on = self.assumptions.relied_on, []
        for test in tests:
            axes = sorted(test.free & self.integers.axes, key=lambda axis: axis.order)
            whole = throughout(test, axes)
            check = Assert(
                test if whole is None else whole,
                "the port does not cover these sizes: port a launch that has them",
                span=self.span,
            )
            if whole is None:
                self.parallel(axes, [check])
            elif whole is not TRUE and all(
                stmt.condition is not whole for stmt in self.body if isinstance(stmt, Assert)
            ):
                self.body.append(check)

    def emit(self, stmt: Stmt) -> None:
        self.assert_assumptions()
        self.body.append(stmt if stmt.span else dataclasses.replace(stmt, span=self.span))

    @contextlib.contextmanager
    def nested(self) -> Iterator[list[Stmt]]:
        """Collects what is emitted meanwhile, apart from the body in hand."""
        self.assert_assumptions()
        outer, place, self.body = self.body, (self.op, self.span), []
        yield self.body
        self.assert_assumptions()
        self.body, (self.op, self.span) = outer, place

    def parallel(self, axes: Sequence[Expr], body: Iterable[Stmt]) -> None:
        """Runs the body once for each element."""
        moving = tuple(axis for axis in axes if isinstance(axis, Var))
        placed = tuple(dataclasses.replace(stmt, span=self.span) for stmt in body)
        self.emit(Parallel(moving, tuple(const(axis.high + 1) for axis in moving), placed))

    def let(self, name: str | Var, value: Expr) -> Var:
        var = name if isinstance(name, Var) else Var.like(name or "value", value)
        self.emit(Let(var, value))
        return var

    def tile(
        self, name: str, dtype: DType, axes: Sequence[Expr], space: Space = Space.FRAGMENT, squeezed: bool = True
    ) -> Load:
        """A new buffer, as its element at these axes. If `squeezed`, it has none of extent 1."""
        moving = tuple(axis for axis in axes if axis.high or not squeezed)
        element = Buffer.dense(name or "tile", dtype, space, [axis.high + 1 for axis in moving], self.span)[moving]
        assert isinstance(element, Load)
        return element

    def assign(self, element: Load, value: Expr, axes: Sequence[Expr] | None = None) -> None:
        store = Store(element.buffer, element.args, value)
        if element.buffer.space is Space.LOCAL:
            self.emit(store)
        else:
            self.parallel(element.args if axes is None else axes, [store])

    def whole(self, value: Value, name: str, space: Space = Space.FRAGMENT) -> Load:
        """The value's element in a buffer that holds just that value. It is computed now, unless there is one."""
        expr, moving = value.expr, tuple(axis for axis in value.axes if axis.high)
        held = (moving, tuple(axis.high + 1 for axis in moving), space)
        if isinstance(expr, Load) and (expr.args, expr.buffer.extents, expr.buffer.space) == held:
            return expr
        element = self.tile(name, value.dtype, value.axes, space)
        self.assign(element, expr)
        return element

    def computed(self, value: Value, name: str) -> Value:
        """The value as it is now, held once however it is broadcast."""
        if value.is_uniform:
            return value.holding(self.let(name, value.expr))
        varying = tuple(axis for axis in value.axes if axis in value.expr.free)
        return value.holding(self.whole(Value(value.expr, varying), name))

    def result(self, element: Load, axes: Sequence[Expr]) -> Value:
        """What a tile statement left in a fragment. Every thread takes a scalar for itself."""
        return Value(element if element.args else self.let(element.buffer.name, element), tuple(axes))
