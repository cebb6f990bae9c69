"""`autotune` and `AutoTuner`: which configurations to try, on which inputs, and remembering the winner."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import hashlib
import inspect
import itertools
import json
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from tilebridge.core import forks
from tilebridge.core.errors import ArgumentError, TileError
from tilebridge.plugins.templates import TensorType
from tilebridge.runtime import arrays, destinations, pytorch
from tilebridge.runtime.cache import TUNING, cache
from tilebridge.runtime.captures import Captures
from tilebridge.runtime.comparison import Tolerance
from tilebridge.runtime.jit import JITFunction, Made, jit
from tilebridge.runtime.kernel import JITKernel
from tilebridge.runtime.memo import forget_with_plugins, remember
from tilebridge.runtime.pass_configs import to_options
from tilebridge.runtime.profiler import TensorSupplyType, current_device
from tilebridge.runtime.trials import Rules, Search, Trial

Config: TypeAlias = Mapping[str, Any]
Configs: TypeAlias = Sequence[Config] | Mapping[str, Sequence[Any]] | Callable[..., Any]

FORMAT = 1
_PASS_CONFIGS = "pass_configs"
_given_inputs: contextvars.ContextVar[list[Any] | None] = contextvars.ContextVar("autotune inputs", default=None)
_tuning = forks.lock()
"""Two searches at once would time each other."""


@contextlib.contextmanager
def set_autotune_inputs(*inputs: Any) -> Iterator[None]:
    """Has the factories called inside tune on these inputs. They are left as they were."""
    listed = len(inputs) == 1 and isinstance(inputs[0], list | tuple)
    token = _given_inputs.set(list(inputs[0] if listed else inputs))
    try:
        yield
    finally:
        _given_inputs.reset(token)


def get_autotune_inputs() -> list[Any] | None:
    return _given_inputs.get()


@dataclass(frozen=True)
class Settings:
    """The keywords of `autotune`. Those after `timeout` are TileLang's, and change nothing."""

    warmup: float = 25
    rep: float = 100
    supply_type: TensorSupplyType = TensorSupplyType.Auto
    supply_prog: Callable[..., Sequence[Any]] | None = None
    ref_prog: Callable[..., Any] | None = None
    manual_check_prog: Callable[[Any, Any], object] | None = None
    skip_check: bool = False
    rtol: float = 1e-2
    atol: float = 1e-2
    max_mismatched_ratio: float = 0.01
    do_not_specialize: Sequence[str] | None = None
    early_stop: bool = True
    early_stop_factor: float = 1.5
    executor: Executor | None = None
    timeout: float = 0
    cache_input_tensors: bool = True
    backend: str = "event"
    use_pipeline: bool = False
    enable_grouped_compile: bool = False
    group_compile_size: int = 2

    @staticmethod
    def of(keywords: Mapping[str, Any]) -> Settings:
        known = inspect.signature(Settings).parameters
        if unknown := [name for name in keywords if name not in known]:
            raise ArgumentError(f"autotune has no setting {unknown[0]!r}", hint=f"It takes {', '.join(known)}.")
        return Settings(**keywords)

    @property
    def rules(self) -> Rules:
        tolerance = Tolerance(self.rtol, self.atol, self.max_mismatched_ratio)
        factor = self.early_stop_factor if self.early_stop else float("inf")
        checks = self.ref_prog, self.manual_check_prog, self.skip_check
        return Rules(self.warmup, self.rep, *checks, tolerance, factor, self.executor, self.supply_type, self.timeout)


@dataclass(frozen=True)
class AutotuneResult:
    """Latencies are in milliseconds. `trials` is empty where the result was remembered."""

    kernel: JITKernel
    config: Config
    latency: float | None = None
    ref_latency: float | None = None
    trials: Sequence[Trial] = field(default=(), repr=False)


class Autotuned:
    """A `jit` function that chooses the parameters which a call leaves out."""

    def __init__(self, function: JITFunction, configs: Configs, settings: Settings) -> None:
        functools.update_wrapper(self, function.function)
        self.function, self.configs, self.settings = function, configs, settings
        self.signature, self.template = function.signature, function.template
        self.handle = pytorch.handle(self)
        self._made: dict[Hashable, Made] = {}
        self._winners: dict[str, Config] = {}
        forget_with_plugins(self, self._made)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if pytorch.is_traced():
            return pytorch.call_function(self.handle, args, kwargs)
        try:
            key, values = self.function.read(*args, **kwargs)
            made = self._made[key]
        except Exception:  # A first call, arrays of another library than PyTorch, or a mistake.
            made = None
        if made is None or not made.captures.unchanged():
            made, values = self._find(args, kwargs)
        return made.kernel if self.template is None else made.kernel(*[values[position] for position in made.inputs])

    def compile(self, /, *args: Any, **kwargs: Any) -> JITKernel:
        """The best kernel for these arguments, which are as for the `jit` function's own `compile`."""
        return self(*args, **kwargs) if self.template is None else self.tune(*args, **kwargs).kernel

    def _find(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Made, Sequence[Any]]:
        function = self.function
        key = function.exact_key(args, kwargs)
        made = self._made.get(key)
        if made is None or not made.captures.unchanged():
            result = self.tune(*args, **kwargs)
            constants = [each for each in (*args, *kwargs.values()) if not arrays.is_array(each)]
            made = Made(result.kernel, Captures(function.function, constants), function.positions(result.kernel))
            remember(self._made, key, made)
        with contextlib.suppress(AttributeError, TypeError):
            remember(self._made, function.read(*args, **kwargs)[0], made)
        arguments = function.bind(args, kwargs, self.signature.parameters)
        return made, [arguments.get(name) for name in self.signature.parameters]

    def _candidates(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Config]:
        """Without what the call fixes."""
        configs: Any = self.configs
        configs = configs(*args, **kwargs) if callable(configs) else configs
        if isinstance(configs, Mapping):
            configs = [dict(zip(configs, values, strict=True)) for values in itertools.product(*configs.values())]
        configs = list(configs)
        if not configs or not all(isinstance(config, Mapping) for config in configs):
            raise ArgumentError("configs must be a list of dictionaries, and not empty", self.function.span)
        parameters = self.signature.parameters
        unknown = {name for config in configs for name in config} - {*parameters, _PASS_CONFIGS}
        if unknown and not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
            raise ArgumentError(f"configs has {min(unknown)!r}, which is no parameter", self.function.span)
        given = {*itertools.islice(parameters, len(args)), *kwargs}
        rest = [{name: value for name, value in config.items() if name not in given} for config in configs]
        return list({repr(config): config for config in rest}.values())

    def _kernel(self, args: Sequence[Any], kwargs: Mapping[str, Any], config: Config) -> JITKernel:
        function, values = self.function, dict(config)
        extra = None if _PASS_CONFIGS in self.signature.parameters else values.pop(_PASS_CONFIGS, None)
        options = to_options(extra, None, function.options)
        return JITKernel(function.trace(*args, **kwargs, **values), function.target, options)

    def tune(self, /, *args: Any, **kwargs: Any) -> AutotuneResult:
        """Searches, unless the call leaves nothing to choose or the winner for this device is remembered."""
        configs = self._candidates(args, kwargs)
        make = functools.partial(self._kernel, args, kwargs)
        if configs == [{}]:
            return _stamped(AutotuneResult(self.function.compile(*args, **kwargs), {}))
        arguments = self.function.bind(args, kwargs, self.signature.parameters, sizes=True)
        with _tuning:
            key = self._key(arguments, configs)
            if self.settings.do_not_specialize and key in self._winners:
                return _stamped(AutotuneResult(make(self._winners[key]), self._winners[key]))
            result = _recall(key, configs, make, exact=not self.settings.do_not_specialize)
            if result is None:
                search = Search(self.settings.rules, functools.partial(self._supply, arguments))
                best, trials = search.run(self.function.function.__name__, configs, make)
                assert best.kernel
                result = AutotuneResult(best.kernel, best.config, best.latency, search.reference_latency, trials)
                _store(key, configs, result)
            remember(self._winners, key, result.config)
        return _stamped(result)

    def _supply(self, arguments: Mapping[str, Any], kernel: JITKernel) -> list[Any] | None:
        if (given := _given_inputs.get()) is not None:
            return given
        own = [arguments.get(param.name) for param in kernel.signature.inputs] if self.template else []
        if own and not any(each is None or isinstance(each, TensorType) for each in own) and kernel.accepts(*own):
            return own
        if self.settings.supply_prog:
            return list(self.settings.supply_prog([kernel.params[param.slot] for param in kernel.signature.inputs]))
        return None

    def _key(self, arguments: Mapping[str, Any], configs: Sequence[Config]) -> str:
        tensors = [each for each in (*arguments.values(), *(_given_inputs.get() or ())) if arrays.is_array(each)]
        target, function = self.function.target, self.function.function
        where: object = destinations.requested(target), "remote"
        if not self.settings.rules.is_remote:
            place = arrays.describe(tensors[0]).place if tensors else current_device(target).place
            destination, device = destinations.select(target, place)
            where = destination.name, device.name, device.units
        ignored = {*(self.settings.do_not_specialize or ()), *(self.template.scalars if self.template else ())}
        values = {name: _text(value) for name, value in arguments.items() if name not in ignored}
        given = list(map(_text, _given_inputs.get() or ()))
        identity = [function.__qualname__, values, given, configs, self.function.options, where]
        return hashlib.sha256(repr(identity).encode()).hexdigest()


def _text(value: object) -> str:
    if not arrays.is_array(value):
        return repr(value)
    view = arrays.describe(value)
    return f"{view.dtype} {view.shape} {view.strides}"


def _stamped(result: AutotuneResult) -> AutotuneResult:
    kernel = result.kernel
    kernel.config, kernel.latency, kernel.ref_latency = result.config, result.latency, result.ref_latency
    return result


def _store(key: str, configs: Sequence[Config], result: AutotuneResult) -> None:
    record = {
        "format": FORMAT,
        "position": list(map(repr, configs)).index(repr(result.config)),
        "config": repr(result.config),
        "program": result.kernel.digest,
        "latency": result.latency,
        "ref_latency": result.ref_latency,
    }
    cache.write(key + TUNING, json.dumps(record).encode())


def _recall(
    key: str, configs: Sequence[Config], make: Callable[[Config], JITKernel], exact: bool
) -> AutotuneResult | None:
    """A stored winner counts while it still traces to the same program."""
    with contextlib.suppress(ValueError, LookupError, TypeError, AssertionError, TileError):
        record = json.loads(cache.read(key + TUNING))
        if record["format"] == FORMAT:
            kernel = make(config := configs[record["position"]])
            if kernel.digest == record["program"] or not exact:
                return AutotuneResult(kernel, config, record["latency"], record["ref_latency"])
    return None


def autotune(func: Any = None, /, *, configs: Configs, **settings: Any) -> Any:
    """Decorates a `jit` function. A call that leaves out parameters of `configs` gets their fastest values.

    `configs` is a list of dictionaries, a dictionary of lists to combine, or a function of the call's arguments that
    gives either. `Settings` has the other keywords.
    """
    chosen = Settings.of(settings)

    def decorate(function: Any) -> Autotuned:
        if not isinstance(function, JITFunction):
            raise ArgumentError("autotune takes a function under jit", hint="Put @tilebridge.jit between the two.")
        return Autotuned(function, configs, chosen)

    return decorate if func is None else decorate(func)


class AutoTuner:
    """TileLang's builder: `AutoTuner.from_kernel(factory, configs).set_compile_args(out_idx=-1).run()`."""

    def __init__(self, fn: Callable[..., Any], configs: Configs) -> None:
        self.fn, self.configs = fn, configs
        self._compile_args: dict[str, Any] = {}
        self._profile_args: dict[str, Any] = {}
        self._inputs: list[Any] | None = None

    @classmethod
    def from_kernel(cls, kernel: Callable[..., Any], configs: Configs) -> AutoTuner:
        return cls(kernel, configs)

    def set_compile_args(self, **settings: Any) -> AutoTuner:
        """Those of `jit`."""
        self._compile_args |= settings
        return self

    def set_profile_args(self, **settings: Any) -> AutoTuner:
        """Those of `autotune`."""
        self._profile_args |= settings
        self._inputs = _given_inputs.get()
        return self

    def run(self, warmup: float | None = None, rep: float | None = None, **settings: Any) -> AutotuneResult:
        times = {name: value for name, value in (("warmup", warmup), ("rep", rep)) if value is not None}
        function = self.fn if isinstance(self.fn, JITFunction) else jit(self.fn, **self._compile_args)
        tuned = Autotuned(function, self.configs, Settings.of(self._profile_args | times | settings))
        with contextlib.nullcontext() if self._inputs is None else set_autotune_inputs(self._inputs):
            return tuned.tune()

    __call__ = run
