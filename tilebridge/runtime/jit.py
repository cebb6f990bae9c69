"""The `jit` decorator, for factories of programs and for functions that take tensors themselves."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, overload

from tilebridge.core import forks
from tilebridge.core.errors import ArgumentError, Span
from tilebridge.core.ir import Program
from tilebridge.core.options import Options
from tilebridge.plugins import registry
from tilebridge.plugins.templates import Template, TensorType
from tilebridge.runtime import destinations, environment, pytorch
from tilebridge.runtime.arrays import describe, is_array, stored_dtype
from tilebridge.runtime.captures import Captures, freeze
from tilebridge.runtime.compiler import to_program
from tilebridge.runtime.dispatch import tensor_key
from tilebridge.runtime.kernel import JITKernel, with_outputs
from tilebridge.runtime.memo import forget_with_plugins, remember
from tilebridge.runtime.pass_configs import to_options


class Made(NamedTuple):
    """A kernel, and what its function saw. `inputs` gives each input's position among the function's parameters."""

    kernel: JITKernel
    captures: Captures
    inputs: tuple[int, ...] = ()


class JITFunction:
    """Calling a factory gives its kernel. Calling a function that takes tensors runs its kernel on them."""

    def __init__(
        self, function: Callable[..., Any], out_idx: int | Sequence[int] | None, target: str | None, options: Options
    ) -> None:
        functools.update_wrapper(self, function)
        self.function = function
        self.out_idx = out_idx
        self.target = target
        self.options = options
        # Asked now, while the scopes that postponed annotations refer to are still running.
        self.template: Template | None = registry.ask_frontends("tilebridge_template", function=function)
        self.signature = inspect.signature(function)
        self.handle = pytorch.handle(self)
        self._made: dict[Hashable, Made] = {}
        self._families: dict[Hashable, list[Made]] = {}
        forget_with_plugins(self, self._made, self._families)

    def __repr__(self) -> str:
        return f"<jit {self.function.__name__}{self.signature}>"

    @property
    def span(self) -> Span | None:
        code = getattr(inspect.unwrap(self.function), "__code__", None)
        return code and Span(code.co_filename, code.co_firstlineno)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if pytorch.is_traced():
            return pytorch.call_function(self.handle, args, kwargs)
        try:
            key, values = self.read(*args, **kwargs)
            made = self._made[key]
        except Exception:  # A first call, arrays of another library than PyTorch, or a mistake.
            made = None
        if made is None or not made.captures.unchanged():
            made, values = self._find(args, kwargs)
        return made.kernel if self.template is None else made.kernel(*[values[position] for position in made.inputs])

    def with_target(self, target: str | None) -> JITFunction:
        """The same function, for another target."""
        other = copy.copy(self)
        other.target, other._made, other._families = target, {}, {}
        forget_with_plugins(other, other._made, other._families)
        other.handle = pytorch.handle(other)
        vars(other).pop("read", None)
        return other

    @forks.shielded()
    def trace(self, /, *args: Any, **kwargs: Any) -> Program:
        """The program for these arguments. A function that takes tensors also takes their named sizes instead."""
        if self.template is None:
            self.bind(args, kwargs)
            return with_outputs(to_program(self.function(*args, **kwargs)), self.out_idx)
        arguments = self.bind(args, kwargs, {*self.template.tensors, *self.template.scalars}, sizes=True)
        sizes = {name: arguments.pop(name) for name in list(arguments) if name not in self.signature.parameters}
        return with_outputs(self.template.specialize(self._types(arguments, strict=False), sizes), self.out_idx)

    get_tir = trace

    def compile(self, /, *args: Any, **kwargs: Any) -> JITKernel:
        """The kernel for these arguments, which are as for `trace`."""
        if self.template is None:
            return self(*args, **kwargs)  # type: ignore[no-any-return]
        return self._kernel(self.trace(*args, **kwargs))

    def _kernel(self, program: Program) -> JITKernel:
        kernel = JITKernel(program, self.target, self.options)
        return kernel.build() if kernel.requested_target else kernel

    def par_compile(
        self, configs: Iterable[Mapping[str, Any] | Sequence[Any]], num_workers: int | None = None
    ) -> list[JITKernel]:
        """Compiles for several sets of arguments, with the device's compiler running in threads."""
        from concurrent.futures import ThreadPoolExecutor

        target = destinations.requested(self.target)
        programs = [self.trace(**each) if isinstance(each, Mapping) else self.trace(*each) for each in configs]
        with ThreadPoolExecutor(num_workers) as pool:
            return list(pool.map(JITKernel.build, [JITKernel(each, target, self.options) for each in programs]))

    def get_kernel_source(self, /, *args: Any, **kwargs: Any) -> str:
        return self.compile(*args, **kwargs).get_kernel_source()

    def bind(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], optional: Iterable[str] = (), sizes: bool = False
    ) -> dict[str, Any]:
        """The arguments by name, in order. With `sizes`, the keywords that name no parameter come last."""
        parameters = self.signature.parameters
        sizes = sizes and bool(self.template) and not any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        others = {name: value for name, value in kwargs.items() if sizes and name not in parameters}
        try:
            bound = self.signature.bind_partial(*args, **{name: kwargs[name] for name in kwargs if name not in others})
        except TypeError as error:
            raise ArgumentError(f"{self.function.__name__}: {error}", self.span) from None
        bound.apply_defaults()
        if missing := [name for name in parameters if name not in {*bound.arguments, *optional}]:
            message = f"{self.function.__name__} is missing {', '.join(map(repr, missing))}"
            raise ArgumentError(message, self.span, f"Pass {' '.join(f'{name}=VALUE' for name in missing)}.")
        return dict(bound.arguments) | others

    def exact_key(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Hashable:
        """Tells apart calls with other constants, or with arrays of other types or places. Slower than `read`."""
        given = {**dict(zip(self.signature.parameters, args, strict=False)), **kwargs}
        scalars = self.template.scalars if self.template else ()
        parts = [
            describe(value)[2:] if is_array(value) else value for name, value in given.items() if name not in scalars
        ]
        return destinations.requested(self.target), tuple(given), freeze(parts), freeze(args[len(given) :])

    def positions(self, kernel: JITKernel) -> tuple[int, ...]:
        """Where each of the kernel's inputs is among the function's parameters."""
        names = list(self.signature.parameters)
        return tuple(names.index(param.name) for param in kernel.signature.inputs) if self.template else ()

    def _types(self, arguments: Mapping[str, Any], strict: bool) -> dict[str, Any]:
        """The arguments as a template takes them. Unless `strict`, it may be given type objects of its own."""
        assert self.template
        result = {name: value for name, value in arguments.items() if name not in self.template.scalars}
        for name, value in result.items():
            if name not in self.template.tensors or value is None:
                continue
            try:
                view = describe(value)
            except (TypeError, BufferError) as error:
                if strict or isinstance(error, BufferError):
                    raise ArgumentError(f"argument {name!r} cannot be a tensor: {error}", self.span) from None
                continue
            if (dtype := stored_dtype(view.dtype)) is None:
                raise ArgumentError(f"argument {name!r} has dtype {view.dtype}, which kernels do not have", self.span)
            result[name] = TensorType(dtype, view.shape, view.strides)
        return result

    def _find(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Made, list[Any]]:
        """Takes a kernel that accepts these tensors, or traces a new one."""
        arguments = self.bind(args, kwargs)
        if self.template is None:
            key, kernel = self.read(*args, **kwargs)[0], self._kernel(self.trace(*args, **kwargs))
            return remember(self._made, key, Made(kernel, Captures(self.function, [*args, *kwargs.values()]))), []
        values, types = list(arguments.values()), self._types(arguments, strict=True)
        target = destinations.requested(self.target)
        family_key = (target, freeze([each.dtype if isinstance(each, TensorType) else each for each in types.values()]))
        exact_key = (family_key, tuple(each for each in types.values() if isinstance(each, TensorType)))
        made = self._made.get(exact_key)
        if made is None or not made.captures.unchanged():
            family = [each for each in self._families.get(family_key, ()) if each.captures.unchanged()]
            made = next((each for each in family if each.kernel.accepts(*[values[at] for at in each.inputs])), None)
            if made is None:
                made = self._specialize(types, target)
                # A kernel with no run-time size fits one set of shapes, and the exact key finds it.
                remember(self._families, family_key, [*family, made] if made.kernel.signature.sizes else family)
            remember(self._made, exact_key, made)
        try:
            quick_key = self.read(*args, **kwargs)[0]
        except (AttributeError, TypeError):
            return made, values
        return remember(self._made, quick_key, made), values

    @forks.shielded()
    def _specialize(self, types: Mapping[str, Any], target: str | None) -> Made:
        assert self.template
        kernel = JITKernel(with_outputs(self.template.specialize(types, {}), self.out_idx), target, self.options)
        constants = [value for value in types.values() if not isinstance(value, TensorType)]
        return Made(kernel, Captures(self.function, constants), self.positions(kernel))

    @functools.cached_property
    def read(self) -> Callable[..., tuple[Hashable, Sequence[Any]]]:
        """A generated function with the same parameters, which gives a key for PyTorch tensors, and the arguments.

        A constant that the call leaves out is `...` in both, whatever its default.
        """
        tensors, scalars = (self.template.tensors, self.template.scalars) if self.template else ((), ())
        parameters = self.signature.parameters
        key = "".join(
            f"None if {name} is None else ({tensor_key(name)}), "
            if name in tensors
            else f"{name} if {name} is ... or {name}.__class__ is _tb_int_ else _tb_({name}), "
            for name in parameters
            if name not in scalars
        )
        key += "" if self.target else "_tb_target_(), "
        bare = inspect.Signature([p.replace(default=p.empty, annotation=p.empty) for p in parameters.values()])
        scope: dict[str, Any] = {"_tb_": freeze, "_tb_int_": int, "_tb_target_": environment.target}
        exec(f"def read{bare}: return ({key}), ({''.join(f'{name}, ' for name in parameters)})", scope)
        read = scope["read"]
        defaults = [
            (each, each.default if name in {*tensors, *scalars} and each.default is not each.empty else ...)
            for name, each in parameters.items()
        ]
        read.__defaults__ = tuple(value for each, value in defaults if each.kind <= each.POSITIONAL_OR_KEYWORD)
        read.__kwdefaults__ = {each.name: value for each, value in defaults if each.kind is each.KEYWORD_ONLY}
        return read  # type: ignore[no-any-return]


@overload
def jit(func: Callable[..., Any], /, **settings: Any) -> JITFunction: ...


@overload
def jit(func: None = None, /, **settings: Any) -> Callable[[Callable[..., Any]], JITFunction]: ...


def jit(func: Any = None, /, **settings: Any) -> Any:
    """Decorates a factory that returns a program, or a function that takes the kernel's tensors itself.

    The settings are those of `compile`: `out_idx`, `target`, `pass_configs` and `compile_flags`.
    """
    known = ("out_idx", "target", "pass_configs", "compile_flags")
    ignored = ("execution_backend", "target_host", "verbose")
    if unknown := [name for name in settings if name not in (*known, *ignored)]:
        raise ArgumentError(f"jit has no setting {unknown[0]!r}", hint=f"It takes {', '.join(known)}.")
    out_idx, target, pass_configs, compile_flags = map(settings.get, known)
    options = to_options(pass_configs, compile_flags)

    def decorate(function: Any) -> JITFunction | JITKernel:
        if inspect.isfunction(function) or hasattr(function, "cache_info"):
            return JITFunction(function, out_idx, target, options)
        return JITKernel(with_outputs(to_program(function), out_idx), target, options)

    return decorate if func is None else decorate(func)
