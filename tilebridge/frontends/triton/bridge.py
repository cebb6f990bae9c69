"""`from_triton`. Triton's own binder, autotuner and heuristics decide what to launch, and we launch it."""

from __future__ import annotations

import copy
import functools
import math
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from types import MethodType
from typing import Any

import numpy as np

from tilebridge.core import forks
from tilebridge.core.errors import ArgumentError, ResourceError, UnsupportedError
from tilebridge.frontends.triton import repeats, ttir
from tilebridge.frontends.triton.arguments import presented
from tilebridge.frontends.triton.compiled import Bound, Compiled
from tilebridge.plugins.devices import HOST
from tilebridge.runtime import arrays, destinations, profiler
from tilebridge.runtime.memo import forget_with_plugins


class Launcher:
    """A `JITFunction` on a target."""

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
        with forks.PARSING:  # Triton parses a kernel when it is first asked for its key.
            self._source, self._globals = self.fn.cache_key, repeats.watched_globals(self.fn)
        readers: dict[Hashable, repeats.Reader] = {}
        self._compiled: dict[Hashable, Compiled] = {}
        self._launch = repeats.launcher(self.fn, readers, self._bound, self._extents, self._launch_again)
        forget_with_plugins(self, readers, self._compiled)

    def _refresh(self) -> None:
        if self.fn.hash is not self._source or any(scope.get(name) is not old for scope, name, old in self._globals):
            self._forget()

    def __getitem__(self, grid: Any) -> Callable[..., Compiled]:
        if self.fn.pre_run_hooks or grid is None:
            return functools.partial(self.run, grid=grid, warmup=False)
        return MethodType(self._launch, grid)

    def run(self, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Compiled:
        if not warmup:
            for hook in self.fn.pre_run_hooks:
                hook(*args, **kwargs)
            return self._launch(grid, *args, **kwargs)
        self._refresh()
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
        return self._extents(grid)

    def _extents(self, grid: Any) -> tuple[int, ...]:
        try:
            return tuple(map(operator.index, grid))
        except TypeError:
            raise ArgumentError(f"the grid must be a tuple of integers, but is {grid!r}", self.span) from None

    def _launch_again(self, grid: Any, /, *args: Any, **options: Any) -> Compiled:
        """Triton's binder raises if the arguments do not fit. If they do, the kernel has changed."""
        if len(args) > len(self.arg_names):
            self._specialised(args, options)
        self._given(options, args)
        return self._launch(grid, *args, **options)

    def _given(self, options: Mapping[str, Any], values: Sequence[Any]) -> tuple[Compiled, list[Any]]:
        self._refresh()
        given = {name: value for name, value in zip(self.arg_names, values, strict=True) if value is not repeats.ABSENT}
        return self._specialised((), {**given, **options})

    def _bound(self, grid: tuple[int, ...], options: Mapping[str, Any], values: Sequence[Any]) -> Bound:
        compiled, arguments = self._given(options, values)
        return compiled.bind(arguments, grid)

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
