"""Has Triton turn a kernel into TTIR, for one of our targets. What differs between its versions is kept here."""

from __future__ import annotations

import contextlib
import importlib
import os
import re
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

from tilebridge.core import forks
from tilebridge.core.errors import ArgumentError, ProgramError, Span, TargetError, TileError
from tilebridge.core.target import Target

OLDEST, NEWEST = (3, 6), (3, 9)

OPTIONS = {
    "num_warps": 4,
    "num_stages": 3,
    "num_ctas": 1,
    "debug": False,
    "sanitize_overflow": True,
    "enable_fp_fusion": True,
    "launch_cooperative_grid": False,
}
"""The launch options that we read, with Triton's defaults."""
_FRONTEND_OPTIONS = {
    "supported_fp8_dtypes": ("fp8e4nv", "fp8e5"),
    "deprecated_fp8_dot_operand_dtypes": (),
    "default_dot_input_precision": "tf32",
    "allowed_dot_input_precisions": ("tf32", "tf32x3", "ieee", "bf16x3", "bf16x6"),
    "max_num_imprecise_acc_default": 0,
}


def require_triton() -> Any:
    supported = "Triton {}.{} to {}.{}".format(*OLDEST, *NEWEST)
    hint = "Install it with: pip install 'tilebridge[triton]'"
    try:
        triton = importlib.import_module("triton")
    except ImportError as error:
        raise TargetError(f"the bridge needs {supported}, which cannot be imported: {error}", hint=hint) from None
    if not OLDEST <= tuple(map(int, re.findall(r"\d+", triton.__version__)[:2])) <= NEWEST:
        raise TargetError(f"Triton {triton.__version__} is not supported: the bridge needs {supported}", hint=hint)
    return triton


def also(ours: type[TileError], theirs: type[Exception]) -> type[TileError]:
    """An error of ours that is also what Triton would raise, since libraries and the autotuner catch that."""
    return type(ours.__name__, (ours, theirs), {"__init__": _describe})


def _describe(error: TileError, message: str, span: Span | None = None, hint: str = "") -> None:
    error.args, error.message, error.span, error.hint = (message,), message, span, hint


def library_folder() -> str:
    return os.path.join(os.path.dirname(require_triton().__file__), "")


def checked_options(given: Mapping[str, Any], span: Span | None) -> dict[str, Any]:
    """The options that matter here. The rest of what Triton's own backends take only tunes those backends."""
    from triton import knobs
    from triton.backends import backends

    modules = [importlib.import_module(each.compiler.__module__) for each in backends.values()]
    kinds = [kind for module in modules for name, kind in vars(module).items() if name.endswith("Options")]
    known = {*OPTIONS, *(name for kind in kinds for name in getattr(kind, "__dataclass_fields__", ()))}
    if unknown := [name for name in given if name not in known]:
        raise ArgumentError(f"{unknown[0]!r} is neither a parameter of the kernel nor a launch option", span)
    if given.get("ir_override"):
        raise ArgumentError("the launch option ir_override is not supported", span)
    defaults = OPTIONS | {"enable_fp_fusion": knobs.language.default_fp_fusion}
    options = {name: usual if given.get(name) is None else given[name] for name, usual in defaults.items()}
    if options["num_warps"] < 1 or options["num_warps"].bit_count() != 1:
        raise also(ArgumentError, AssertionError)(
            f"num_warps must be a power of 2, and is {options['num_warps']}", span
        )
    return options


def gpu_target(target: Target) -> Any:
    """Triton's name for a target, which kernels and libraries may branch on."""
    from triton.backends.compiler import GPUTarget

    number = re.fullmatch(r"sm_(\d+)[a-z]?", target.arch)
    return GPUTarget(target.backend, int(number[1]) if number else target.arch, target.lanes)


@contextlib.contextmanager
def active_driver(stand_in: object) -> Iterator[None]:
    from triton.runtime import driver

    previous, driver._active = driver._active, stand_in
    try:
        yield
    finally:
        driver._active = previous


class _Tracing:
    """The driver while a kernel is traced. Only the target is ours."""

    def __init__(self, target: Any) -> None:
        from triton.runtime import driver

        self._config, self._previous, self._target = driver, driver._active, target

    def get_current_target(self) -> Any:
        return self._target

    def __getattr__(self, name: str) -> Any:
        return getattr(self._previous or self._config.default, name)


def make_ttir(source: Any, options: Mapping[str, Any], target: Target) -> str:
    """The module of an `ASTSource` in MLIR's generic form, with calls inlined and no vendor's rewrite applied."""
    from triton._C.libtriton import ir, passes
    from triton.compiler.errors import CompilationError
    from triton.language.extra.cuda import libdevice

    settings = SimpleNamespace(**_FRONTEND_OPTIONS, **options, arch=target.arch, backend_name=target.backend)
    settings.sanitize_overflow = settings.sanitize_overflow and settings.debug
    context = ir.context()
    ir.load_dialects(context)
    # NVIDIA's names for the math functions serve on every target: `libdevice` translates them.
    modules, hooks = {"triton.language.extra.libdevice": libdevice}, {"min_dot_size": lambda *_: (1, 1, 1)}
    try:
        with forks.PARSING, active_driver(_Tracing(gpu_target(target))):
            module = source.make_ir(gpu_target(target), settings, hooks, modules, context)
    except CompilationError as error:
        raise _refusal(error, source.fn) from (error.__cause__ or error)
    manager, common = ir.pass_manager(context), passes.common
    simplify = (common.add_canonicalizer, passes.ttir.add_combine, common.add_cse, common.add_symbol_dce)
    for add in (common.add_inliner, *simplify):
        add(manager)
    manager.run(module, "tilebridge")
    # An attribute with no dialect makes the module fail to verify, and MLIR then prints the generic form.
    module.set_attr("generic", ir.builder(context).get_unit_attr())
    return str(module.str())


def span_of(function: Any, line: int = 1) -> Span:
    """A line of a `JITFunction`, counted from its `def`."""
    decorators = next((n for n, text in enumerate(function.raw_src) if text.lstrip().startswith("def ")), 0)
    return Span(function.fn.__code__.co_filename, function.starting_line_number + decorators + line - 1)


def _refusal(error: Any, function: Any) -> TileError:
    cause = error
    while not getattr(cause, "error_message", None) and cause.__cause__:
        cause = cause.__cause__
    reason = getattr(cause, "error_message", str(cause)) or "a static assertion fails"
    message = f"Triton rejects the kernel: {reason}"
    refusal = also(ProgramError, type(error))(message, span_of(function, getattr(error.node, "lineno", 1)))
    vars(refusal).update(vars(error) | vars(refusal))
    return refusal
