"""One running call of a rewritten function: its assignments, its reads of names, and its control flow.

The trace runs each device branch and loop body once, so a Python name that is rebound there cannot have one value
afterwards, nor in the next iteration. The frame knows where each name was bound, and refuses such a read.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from tilebridge.frontends.tile import control, dtypes, loops, scalars, threads, values
from tilebridge.frontends.tile.buffers import Element, Tile, Variable, snapshot
from tilebridge.frontends.tile.builder import Block, Builder, Role
from tilebridge.frontends.tile.positions import here, invalid, unsupported
from tilebridge.frontends.tile.values import Value

_USE_A_VARIABLE = "Make it mutable beforehand, as in `{} = T.alloc_var(dtype, initial)`, or use a new name."
_DEVICE_BUILTINS: dict[object, Callable[..., object]] = {range: loops.serial, min: scalars.min, max: scalars.max}


@dataclass(eq=False, slots=True)
class _Binding:
    value: object
    block: Block
    time: int
    hidden: _Binding | None
    """What the name meant before, and still means wherever `block` does not run."""
    last_read: int = 0


def _same(a: object, b: object) -> bool:
    return a is b or (type(a) is type(b) and isinstance(a, int | float | str) and repr(a) == repr(b))


def _unconditional(builder: Builder) -> Block:
    """The innermost block that may run other than exactly once."""
    return builder.blocks[0] if builder.block.role is Role.KERNEL else builder.block


class Frame:
    def __init__(self, builder: Builder, is_macro: bool) -> None:
        self.builder = builder
        self.is_macro = is_macro
        self.outside = _unconditional(builder)
        self.bindings: dict[str, _Binding] = {}
        self.choices: list[control.Choice] = []

    def bind(self, name: str, value: object) -> object:
        """Gives a name a new meaning."""
        builder, latest = self.builder, self.bindings.get(name)
        block, old = _unconditional(builder), self._visible(latest)
        builder.names = []
        if old is not None and old.block is not block:
            if old is latest and old.block.is_open and _same(old.value, value):
                return old.value
            # No later iteration could index a scalar, so one that takes a buffer's name only hides it.
            if not (isinstance(old.value, Tile) and values.is_scalar(value)):
                self._check_not_carried(name, old, old.last_read)
        hidden = latest.hidden if latest is not None and latest.block is block else latest
        self.bindings[name] = _Binding(value, block, builder.tick(), hidden)
        if not isinstance(value, Value | Tile | int | float | str | tuple):
            builder.containers.setdefault(id(value), (value, block))
        return value

    def _check_not_carried(self, name: str, binding: _Binding, read_at: int) -> None:
        """For a binding that is both replaced and read here."""
        for block in self.builder.blocks:
            if block.role in (Role.LOOP, Role.PARALLEL) and binding.time < block.opened < read_at:
                message = f"`{name}` is both read and rebound in a device loop, so later iterations would not see it"
                raise invalid(message, _USE_A_VARIABLE.format(name))

    def _visible(self, binding: _Binding | None) -> _Binding | None:
        """Skips what was bound in the first arm of a branch whose second arm is now open."""
        if binding is not None and not binding.block.is_open:
            for block in reversed(self.builder.blocks):
                while block.follows is not None and binding and block.follows.opened < binding.time < block.opened:
                    binding = binding.hidden
        return binding

    def read(self, name: str, value: object) -> object:
        latest = self.bindings.get(name)
        if latest is None or latest.value is not value:
            return value  # It was bound by `def`, `import` or `:=`.
        binding = self._visible(latest)
        if binding is None:
            raise invalid(f"`{name}` is bound only in the other arm of this branch", "Bind it before the `if`.")
        if not binding.block.is_open and not self._is_settled(binding):
            message = f"`{name}` was rebound under {binding.block.role.value}, so it has no single value here"
            raise invalid(message, _USE_A_VARIABLE.format(name))
        binding.last_read = self.builder.tick()
        if binding is not latest:
            self._check_not_carried(name, binding, binding.last_read)
        return binding.value

    @staticmethod
    def _is_settled(binding: _Binding) -> bool:
        earlier = binding.hidden
        while earlier is not None and _same(earlier.value, binding.value):
            earlier = None if earlier.block.is_open else earlier.hidden
        return earlier is None

    def naming(self, *names: str) -> None:
        self.builder.names = list(names)

    def assign(self, name: str, value: object) -> object:
        """`name = value`: a store if the name is a variable's, and else a binding."""
        is_new = isinstance(value, Variable) and value.is_new
        old = self._visible(self.bindings.get(name))
        is_store = values.is_scalar(value) and not is_new
        if is_store and old and old.block.is_open and isinstance(old.value, Variable) and old.value.is_alive:
            old.value.store(value)
            self.builder.names = []
            return self.bindings[name].value
        value = snapshot(value)
        if isinstance(value, Variable):
            value.is_new = False
        elif isinstance(value, scalars.Unevaluated):
            value = value.value
        elif isinstance(value, Value) and (isinstance(value, Element) or value.expr.reads_memory):
            value = Value(value.pinned(name), value.is_index)  # It is a number now, and no longer names a place.
        elif isinstance(value, values.Narrow):
            value = +value  # A name holds only the bits of its dtype.
        return self.bind(name, value)

    @staticmethod
    def unpack(items: Iterable[object]) -> list[object]:
        return [snapshot(item) for item in items]

    @staticmethod
    def annotated(value: object, annotation: object) -> object:
        return annotation(value) if isinstance(annotation, dtypes.dtype) and values.is_scalar(value) else value

    def declare(self, name: str, value: object, annotation: object) -> object:
        """`name: annotation`, for one of the function's parameters."""
        declared = value if self.is_macro else self.builder.signature.declare(name, annotation, here())
        return self.bind(name, value if declared is None else declared)

    def target(self, owner: object) -> object:
        """The object of an assignment to an item or an attribute."""
        return owner if isinstance(owner, Tile | Variable) else _Target(self.builder, owner)

    @staticmethod
    def builtin(function: Callable[..., object], *args: object, **keywords: object) -> object:
        """A call of `range`, `min` or `max`."""
        if function in _DEVICE_BUILTINS and any(isinstance(arg, Value) and arg.constant is None for arg in args):
            function = _DEVICE_BUILTINS[function]
        return function(*args, **keywords)

    def branch(self, test: object) -> control.Branch:
        return control.Branch(self.builder, test)

    def for_loop(self, iterable: Iterable[object], *names: str) -> control.ForLoop:
        return control.ForLoop(self.builder, iterable, names)

    def while_loop(self, forever: bool) -> control.WhileLoop:
        return control.WhileLoop(self.builder, forever)

    def returns(self, has_value: bool) -> bool:
        """Traces `return`. Answers whether Python itself should return."""
        if _unconditional(self.builder) is self.outside:
            return True
        if self.is_macro or has_value:
            hint = "Assign the result to a variable from T.alloc_var, and return that at the end."
            raise unsupported(f"this `return` is under {self.builder.block.role.value}", hint)
        threads.thread_return()
        return False

    def holds(self, test: object, message: str) -> bool:
        """Traces `assert`. Answers whether Python's own assertion passes."""
        if isinstance(condition := control.decide(test), bool):
            return condition
        self.builder.signature.require(condition, message)
        return True

    # A conditional expression is `chosen(keep(a) if then(test) else None, keep(b) if otherwise() else None)`.

    def then(self, test: object) -> bool:
        self.choices.append(control.Choice(self.builder, test))
        return self.choices[-1].then()

    def otherwise(self) -> bool:
        return self.choices[-1].otherwise()

    def keep(self, arm: object) -> None:
        self.choices[-1].keep(arm)

    def tested(self, outcome: bool) -> object:
        """The left operand of `and` or `or`, where it is the result."""
        choice = self.choices[-1]
        return choice.test if isinstance(choice.condition, bool) else outcome

    def truth(self, operand: object) -> object:
        """The right operand. Once a device value takes part, the result is a bool."""
        if isinstance(self.choices[-1].condition, bool):
            return operand
        return Value(values.condition(operand)) if isinstance(operand, Value) else bool(operand)

    def chosen(self, *_: None) -> object:
        return self.choices.pop().result()

    @staticmethod
    def negate(operand: object) -> object:
        return Value(~values.condition(operand)) if isinstance(operand, Value) else not operand

    @staticmethod
    def compare(names: tuple[str, ...], *operands: object) -> object:
        """`a < b <= c`."""
        result: object = True
        for name, left, right in zip(names, operands, operands[1:], strict=False):
            if (outcome := getattr(operator, name)(left, right)) is False:
                return False
            result = outcome if result is True else result & outcome
        return result


class _Target:
    """Stands for a Python object in `object[key] = value` and `object.name = value`."""

    def __init__(self, builder: Builder, owner: Any) -> None:
        object.__setattr__(self, "_parts", (builder, owner))

    def __getattribute__(self, name: str) -> object:
        return getattr(object.__getattribute__(self, "_parts")[1], name)

    def __getitem__(self, key: object) -> object:
        return object.__getattribute__(self, "_parts")[1][key]

    def __setattr__(self, name: str, value: object) -> None:
        builder, owner = object.__getattribute__(self, "_parts")
        _change(builder, owner, getattr(owner, name, None), value, functools.partial(setattr, owner, name))

    def __setitem__(self, key: Any, value: object) -> None:
        builder, owner = object.__getattribute__(self, "_parts")
        old = owner.get(key) if isinstance(owner, dict) else owner[key]
        _change(builder, owner, old, value, functools.partial(operator.setitem, owner, key))


def _change(builder: Builder, owner: object, old: object, value: object, put: Callable[[object], None]) -> None:
    if isinstance(old, Variable) and values.is_scalar(value) and not (isinstance(value, Variable) and value.is_new):
        old.store(value)
        return
    _, home = builder.containers.get(id(owner), (owner, builder.blocks[0]))
    if old is not None and home is not _unconditional(builder) and not _same(old, value):
        message = f"a Python {type(owner).__name__} is changed under {builder.block.role.value}, which is traced once"
        raise invalid(message, "Keep the values in a buffer from T.alloc_local, or in variables from T.alloc_var.")
    put(snapshot(value))
