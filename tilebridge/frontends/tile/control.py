"""What rewritten control flow calls. A Python condition steers the trace; a device one is traced both ways."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from tilebridge.core import ir
from tilebridge.frontends.tile import values
from tilebridge.frontends.tile.allocation import allocate_variable
from tilebridge.frontends.tile.builder import MOST_STATEMENTS, Block, Builder, Role, current
from tilebridge.frontends.tile.kernels import Unpackable
from tilebridge.frontends.tile.loops import Domain, Nest, serial
from tilebridge.frontends.tile.positions import here, invalid, unsupported
from tilebridge.frontends.tile.values import Value


def decide(test: object) -> bool | ir.Expr:
    """A condition's value if it is known now, and else its expression."""
    if not isinstance(test, Value):
        return bool(test)
    condition = values.condition(test)
    return condition is ir.TRUE if isinstance(condition, ir.Const) else condition


class Branch:
    """An `if` statement. The rewritten code asks `then()`, asks `otherwise()`, and calls `close()`."""

    def __init__(self, builder: Builder, test: object) -> None:
        self.builder = builder
        self.condition = decide(test)
        if isinstance(self.condition, ir.Expr):
            if builder.launch is None:
                hint = "Move the `if` into the kernel, or make its condition a compile-time value."
                raise unsupported(f"a branch outside T.Kernel depends on the run-time value `{test!r}`", hint)
            self.span = here()

    def then(self) -> bool:
        if isinstance(self.condition, bool):
            return self.condition
        self.first = self.builder.open(Role.BRANCH)
        return True

    def otherwise(self) -> bool:
        if isinstance(self.condition, bool):
            return not self.condition
        self.first_body = self.builder.close()
        self.builder.open(Role.BRANCH).follows = self.first
        return True

    def close(self) -> None:
        if isinstance(self.condition, ir.Expr):
            self.builder.emit(ir.If(self.condition, self.first_body, self.builder.close(), span=self.span))


class Choice(Branch):
    """A conditional expression, or `and` or `or`. An arm's effects happen only where that arm is chosen."""

    def __init__(self, builder: Builder, test: object) -> None:
        self.builder = builder
        self.test = test
        self.condition = decide(test)
        self.arms: list[object] = []

    def keep(self, arm: object) -> None:
        """Takes an arm's value while its block is still open."""
        if isinstance(self.condition, ir.Expr):
            if not values.is_scalar(arm):
                hint = "Use an `if` statement with the operation in each arm."
                raise invalid(f"a device condition can choose only between scalars, not `{arm!r}`", hint)
            arm = _Arm(arm.expr, arm.is_index) if isinstance(arm, Value) else arm
        self.arms.append(arm)

    def result(self) -> object:
        if isinstance(self.condition, bool):
            return self.arms[0]
        bodies = self.first_body, self.builder.close()
        (first, second), is_index = values.promote(self.arms)
        if not any(bodies):
            return Value(_select(self.condition, first, second), is_index)
        span, variable = here(), allocate_variable("choice", first.dtype)
        stores = [ir.Store(variable.tile.buffer, (ir.ZERO,), arm, span=span) for arm in (first, second)]
        self.builder.emit(ir.If(self.condition, (*bodies[0], stores[0]), (*bodies[1], stores[1])))
        return Value(variable.expr, is_index)


class _Arm(Value):
    """An expression that goes at the end of its own arm, whatever is traced in between."""

    @property
    def expr(self) -> ir.Expr:
        return self._expr


def _select(condition: ir.Expr, then: ir.Expr, otherwise: ir.Expr) -> ir.Expr:
    if otherwise is ir.FALSE:
        return condition & then
    return condition | otherwise if then is ir.TRUE else ir.select(condition, then, otherwise)


class Loop:
    """A `for` or `while` statement. With no block of its own it is Python's, and unrolls."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.outside = builder.block
        self.block: Block | None = None
        self.skips = False

    def jump(self, kind: type[ir.Break | ir.Continue]) -> bool:
        """Traces `break` or `continue`. Answers whether Python itself should make the jump."""
        word = kind.__name__.lower()
        if self.block is None:
            if self.builder.block is not self.outside:
                hint = "Make it a device loop with `range` or T.serial, or put the rest of its body under an `if`."
                raise unsupported(f"`{word}` on a device condition cannot leave a loop that Python unrolls", hint)
            return True
        is_last = self.builder.block is self.block
        if kind is ir.Break or not is_last:
            self.skips |= kind is ir.Continue
            self.builder.emit(kind())
        return is_last

    def breaks(self) -> bool:
        return self.jump(ir.Break)

    def continues(self) -> bool:
        return self.jump(ir.Continue)

    def check_else(self) -> None:
        if self.block is not None:
            raise unsupported("a device loop cannot have an `else`", "Keep a flag in a variable from T.alloc_var.")


def _bounded(items: Iterable[object]) -> Iterator[object]:
    for count, item in enumerate(items):
        if count > MOST_STATEMENTS:
            hint = "Loops over Python's iterables unroll. Use `range` or T.serial for a loop on the device."
            raise unsupported(f"this loop is still running after {MOST_STATEMENTS} rounds at compile time", hint)
        yield item


class ForLoop(Loop):
    def __init__(self, builder: Builder, iterable: Iterable[object], names: Sequence[str]) -> None:
        super().__init__(builder)
        self.nest: Nest | None = None
        self.items: Iterable[object] = _bounded(iterable)
        if isinstance(iterable, range) and builder.launch is not None:
            iterable = serial(iterable.start, iterable.stop, iterable.step)
        if isinstance(iterable, Domain):
            if names and not iterable.coordinates and len(names) not in (1, len(iterable.extents)):
                message = f"the loop has {len(iterable.extents)} extents but {len(names)} variables"
                raise invalid(message, "Name one variable for each extent.")
            self.nest = Nest(iterable, names)
            self.block = self.nest.block
            position = [values.index(item) for item in self.nest.position]
            position = iterable.coordinates(position[0]) if iterable.coordinates else position
            self.items = [Unpackable(position[0].expr, True) if len(position) == 1 else tuple(position)]

    def breaks(self) -> bool:
        if self.nest is not None and (self.nest.domain.parallel or len(self.nest.vars) > 1):
            hint = "Put the rest of the body under an `if`, or write one T.serial loop for each axis."
            raise invalid("`break` cannot leave T.Parallel or a T.grid of several axes", hint)
        return super().breaks()

    def close(self) -> None:
        if self.nest is not None:
            self.nest.close(self.skips)


class WhileLoop(Loop):
    """Each round is `begin()`, then the condition, then `test()`. The first round on the device is the last traced."""

    def __init__(self, builder: Builder, forever: bool) -> None:
        super().__init__(builder)
        self.forever = forever
        self.rounds = 0

    def begin(self) -> bool:
        if self.block is None and self.builder.launch is not None:
            self.builder.open(Role.LOOP)
        return self.block is None

    def test(self, test: object) -> bool:
        builder, condition = self.builder, decide(test)
        if builder.launch is None:
            return self._unrolled(bool(test))
        if isinstance(condition, bool) and not self.forever and not builder.block.items and not builder.block.late:
            builder.close()
            return self._unrolled(condition)
        self.block, self.span, self.condition = builder.block, here(), values.condition(test)
        if self.block.items or self.block.late:
            builder.emit(ir.If(~self.condition, (ir.Break(span=self.span),)))
            self.condition = ir.TRUE
        return True

    def _unrolled(self, goes_on: bool) -> bool:
        self.rounds += 1
        if self.rounds > MOST_STATEMENTS:
            hint = "Its condition holds only Python values. For a device loop, keep the counter in T.alloc_var."
            raise invalid(f"this loop is still running after {MOST_STATEMENTS} rounds at compile time", hint)
        return goes_on

    def close(self) -> None:
        if self.block is not None:
            self.builder.emit(ir.While(self.condition, self.builder.close(), span=self.span))


def loop_break() -> None:
    """Leaves the nearest device loop."""
    builder = current()
    loops = [block.role for block in builder.blocks if block.role in (Role.LOOP, Role.PARALLEL)]
    if loops[-1:] != [Role.LOOP]:
        raise invalid("T.loop_break has no serial loop to leave", "Use it in T.serial, `range` or `while`.")
    builder.emit(ir.Break())
