"""`from_triton`. Triton's own binder, autotuner and heuristics decide what to launch, and we launch it."""

from __future__ import annotations

import copy
import functools
import math
import operator
import struct
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from tilebridge.core.errors import ArgumentError, ResourceError, UnsupportedError
from tilebridge.frontends.triton import ttir
from tilebridge.frontends.triton.arguments import allocation_of, presented
from tilebridge.frontends.triton.compiled import Bound, Compiled
from tilebridge.plugins.devices import HOST
from tilebridge.runtime import arrays, destinations, profiler
from tilebridge.runtime.memo import forget_with_plugins, remember

_bits = struct.Struct("d").pack
_ABSENT = object()


def _frozen(value: Any) -> object:
    """Equal only for arguments that launch alike. Python holds 1 == True == 1.0, and 0.0 == -0.0."""
    kind = type(value)
    if isinstance(value, float | np.floating):
        return kind, _bits(value)
    if isinstance(value, tuple | list):
        return kind, *map(_frozen, value)
    if kind.__name__ in ("TensorDescriptor", "constexpr"):
        return kind, *map(_frozen, vars(value).values())
    if hasattr(value, "data_ptr") or arrays.is_array(value):
        return str(getattr(value, "dtype", None) or arrays.describe(value).dtype), allocation_of(value)
    return kind, value


def _key_text(name: str, value: object) -> str:
    if arrays.is_torch(value):
        return f"{name}.data_ptr(), {name}.dtype, {name}.untyped_storage().nbytes(), {name}.storage_offset()"
    return (
        name
        if type(value) in (int, bool, str, type(None))
        else f"{'bits' if type(value) is float else 'frozen'}({name})"
    )


class Launcher:
    """A `JITFunction` on a target. A launch that repeats an earlier one costs a key and two lookups."""

    def __init__(self, function: Any, target: str | None) -> None:
        from triton.backends.compiler import BaseBackend
        from triton.runtime.jit import create_function_from_signature

        self.fn, self.arg_names, self.target = function, function.arg_names, target
        self.span = ttir.span_of(function)
        if function.is_gluon():
            raise UnsupportedError("Gluon kernels are not supported", self.span)
        self.latest: Compiled | None = None
        self._bind = create_function_from_signature(function.signature, function.params, BaseBackend)
        self._defaults = {param.name: param.default for param in function.params if param.has_default}
        self._forget()

    def _forget(self) -> None:
        self._source = self.fn.cache_key
        self._globals = [(scope, name, scope.get(name)) for (name, _), (_, scope) in self.fn.used_global_vals.items()]
        self._readers: dict[Hashable, tuple[Callable[..., Hashable], dict[Hashable, Bound]]] = {}
        self._compiled: dict[Hashable, Compiled] = {}
        forget_with_plugins(self, self._readers, self._compiled)

    def _globals_changed(self) -> bool:
        return any(scope.get(name, _ABSENT) is not value for scope, name, value in self._globals)

    def __getitem__(self, grid: Any) -> Callable[..., Compiled]:
        return functools.partial(self._launch, grid)

    def run(self, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Compiled:
        if not warmup:
            return self._launch(grid, *args, **kwargs)
        if self.fn.hash is not self._source or self._globals_changed():
            self._forget()
        compiled, arguments = self._specialised(args, kwargs)
        return compiled.build(arguments, self._grid(grid or (1,), args, kwargs))

    def warmup(self, *args: Any, grid: Any, **kwargs: Any) -> Compiled:
        """Compiles for these arguments and launches nothing. Needs no device. A dtype may stand for a tensor."""
        from triton.runtime.jit import MockTensor

        return self.run(*map(MockTensor.wrap_dtype, args), grid=grid, warmup=True, **kwargs)

    def explain(self) -> str:
        if self.latest is None:
            raise ArgumentError(f"{self.fn.__name__} has not been launched", self.span)
        return self.latest.explain()

    def _grid(self, grid: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[int, ...]:
        if callable(grid):
            grid = grid({**self._defaults, **dict(zip(self.arg_names, args, strict=False)), **kwargs})
        try:
            return tuple(map(operator.index, grid))
        except TypeError:
            raise ArgumentError(f"the grid must be a tuple of integers, but is {grid!r}", self.span) from None

    def _launch(self, grid: Any, /, *args: Any, **kwargs: Any) -> Compiled:
        for hook in self.fn.pre_run_hooks:
            hook(*args, **kwargs)
        if self.fn.hash is not self._source or (self._globals and self._globals_changed()):
            self._forget()
        values = (*args, *kwargs.values())
        if type(grid) is not tuple or len(grid) != 1 or type(grid[0]) is not int:
            grid = self._grid(grid, args, kwargs)
        form = (*map(type, values), *kwargs)
        read, launches = self._readers.get(form) or self._reader(form, values)
        try:
            key = read(grid, *values)
            bound = launches.get(key)
        except (
            TypeError,
            BufferError,
            RuntimeError,
        ):  # An argument that cannot be a key. Reading it says if it is bad.
            key = bound = None
        if bound is None:
            compiled, arguments = self._specialised(args, kwargs)
            bound = compiled.bind(arguments, grid)
            if key is not None:
                remember(launches, key, bound, 1024)
        launch, stream, compiled = bound
        launch(stream())
        return compiled

    def _reader(self, form: Hashable, values: Sequence[Any]) -> tuple[Callable[..., Hashable], dict[Hashable, Bound]]:
        names = [f"a{position}" for position in range(len(values))]
        text = f"lambda {', '.join(['grid', *names])}: (grid, {', '.join(map(_key_text, names, values))})"
        return remember(self._readers, form, (eval(text, {"bits": _bits, "frozen": _frozen}), {}))

    def _specialised(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Compiled, list[Any]]:
        """Triton's specialisation for these arguments, and one argument for each parameter."""
        try:
            named = {name: presented(value) for name, value in kwargs.items()}
            bound, specialisation, options = self._bind(*map(presented, args), **named)
        except (TypeError, BufferError, OverflowError) as error:
            message = str(error).replace("dynamic_func()", self.fn.__name__)
            raise ttir.also(ArgumentError, type(error))(message, self.span) from None
        arguments, kinds = list(bound.values()), [each[0] for each in specialisation]
        constants = dict(_constants((), kinds, arguments))
        key = (*kinds, *map(_constant_key, constants.values()), repr(options))
        if key not in self._compiled:
            from triton import knobs
            from triton.compiler import ASTSource

            source = ASTSource(self.fn, dict(zip(self.arg_names, kinds, strict=True)), constants)
            options = {**options, "debug": options.get("debug", self.fn.debug) or knobs.runtime.debug}
            self._compiled[key] = Compiled(source, options, self.target)
        compiled = self.latest = self._compiled[key]
        return compiled, arguments


def _constants(path: tuple[int, ...], kinds: Sequence[Any], values: Sequence[Any]) -> list[tuple[Any, Any]]:
    found = []
    for place, (kind, value) in enumerate(zip(kinds, values, strict=True)):
        if kind == "constexpr":
            found.append(((*path, place), value))
        elif isinstance(kind, tuple):
            found += _constants((*path, place), kind, value)
    return found


def _constant_key(value: Any) -> object:
    if isinstance(value, tuple | list):
        return tuple(map(_constant_key, value))
    return value if type(value) is int else (type(value), getattr(value, "cache_key", None) or repr(value))


class _Trials:
    """What Triton's autotuner needs for arrays of any library and for devices of ours."""

    def __init__(self, tuner: Any, target: str | None) -> None:
        self.tuner, self.target = tuner, target
        self.is_simulated = self.has_run = False
        self.refusal: ResourceError | None = None
        self.saved: dict[str, Any] = {}

    def before(self, arguments: Mapping[str, Any], reset_only: bool = False) -> None:
        for name in self.tuner.reset_to_zero:
            _overwrite(arguments[name], None)
        if not reset_only:
            self.saved = {name: arrays.snapshot(arguments[name]) for name in self.tuner.restore_value}

    def after(self, arguments: Mapping[str, Any], exception: Exception | None) -> None:
        for name, old in self.saved.items():
            _overwrite(arguments[name], old)
        self.saved = {}

    def measure(self, launch: Callable[[], object], quantiles: Sequence[float]) -> Any:
        """A simulator's times mean nothing, so there the first configuration that runs is taken."""
        never, call = [math.inf] * len(quantiles), self.tuner.nargs
        if self.is_simulated and self.has_run is call:
            return never
        try:
            launch()
        except ResourceError:
            return never
        inner = self.tuner.fn
        while not isinstance(inner, Launcher):
            inner = inner.fn
        assert inner.latest
        where, device = inner.latest.variant.destination, inner.latest.variant.device
        self.is_simulated, self.has_run = bool(where.interpreter), call
        if self.is_simulated:
            return [0.0] * len(quantiles)
        warmup, rep = (1, 5) if device and device.place == HOST else (5, 25)
        return profiler.do_bench(launch, warmup, rep, quantiles=quantiles, target=where.name)


def _overwrite(array: Any, values: Any) -> None:
    """With zeros, if there are no values."""
    if arrays.is_torch(array):
        array.zero_() if values is None else array.copy_(values)
    elif isinstance(array, np.ndarray):
        array[...] = 0 if values is None else values
    elif isinstance(array, arrays.DeviceArray):
        array.fill(np.zeros(array.shape, array.dtype) if values is None else arrays.on_host(values))
    elif array is not None:
        raise ArgumentError(f"the autotuner cannot reset a {type(array).__name__}")


def _wrapped(kernel: Any, target: str | None) -> Any:
    triton = ttir.require_triton()
    if isinstance(kernel, triton.JITFunction):
        return Launcher(kernel, target)
    if not isinstance(kernel, triton.runtime.Autotuner | triton.runtime.Heuristics):
        hint = "Pass a function under @triton.jit, with TRITON_INTERPRET unset."
        raise ArgumentError(f"from_triton takes a Triton kernel, and this is a {type(kernel).__name__}", hint=hint)
    ours = copy.copy(kernel)
    ours.fn = from_triton(kernel.fn, target)
    ours.explain, ours.is_bridged = ours.fn.explain, True
    if isinstance(kernel, triton.runtime.Autotuner):
        trials = _Trials(ours, target)
        ours.cache, ours.cache_results, ours.do_bench = {}, False, trials.measure
        ours.pre_hook = kernel.pre_hook if kernel.user_defined_pre_hook else trials.before
        ours.post_hook = kernel.post_hook if kernel.user_defined_post_hook else trials.after
    return ours


def from_triton(kernel: Any, target: str | None = None) -> Any:
    """A Triton kernel, perhaps under `autotune` or `heuristics`, as one that we compile: `result[grid](*arguments)`.

    With no target, here or in TILEBRIDGE_TARGET, each launch runs on its arguments' device. A launch returns an object
    with `explain()` and `get_kernel_source()`. The kernel itself stays as it is, and still launches through Triton.
    """
    target = destinations.requested(target)
    owner, made = getattr(kernel, "_tilebridge", (None, None))
    known: dict[str | None, Any] = made if owner is kernel and made else {}  # A copy of a kernel may have been changed.
    if target not in known:
        known[target] = _wrapped(kernel, target)
        kernel._tilebridge = kernel, known
    return known[target]
