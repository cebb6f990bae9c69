"""Finds the kernel that `FILE:KERNEL` and `NAME=VALUE` arguments name."""

from __future__ import annotations

import ast
import importlib.machinery
import importlib.util
import inspect
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tilebridge.compat.imports import replace_tilelang
from tilebridge.core.errors import ArgumentError
from tilebridge.core.options import Options
from tilebridge.runtime.autotune import Autotuned
from tilebridge.runtime.compiler import to_program
from tilebridge.runtime.jit import JITFunction
from tilebridge.runtime.kernel import JITKernel


def _value(text: str) -> object:
    """A Python literal, or else the text itself, so that `dtype=float16` needs no quotes."""
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        if text[:1].isdigit():
            raise ArgumentError(f"{text} is not a number", hint="To pass it as text, put it in quotes.") from None
        return text


def _split(arguments: Sequence[str]) -> tuple[list[object], dict[str, object]]:
    positional, named = [], {}
    for argument in arguments:
        name, equals, text = argument.partition("=")
        if equals and name.isidentifier():
            named[name] = _value(text)
        else:
            positional.append(_value(argument))
    return positional, named


def _import(path: Path) -> dict[str, Any]:
    """Runs the file as a module that is not `__main__`, with its neighbours importable."""
    if not path.is_file():
        raise ArgumentError(f"there is no file {path}")
    name = path.stem if path.stem not in sys.modules else f"_tilebridge_{path.stem}"
    loader = importlib.machinery.SourceFileLoader(name, str(path.resolve()))
    spec = importlib.util.spec_from_file_location(name, loader.path, loader=loader)
    assert spec
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.resolve().parent))
    replace_tilelang()
    loader.exec_module(module)
    return vars(module)


def find_kernel(location: str, arguments: Sequence[str], target: str | None) -> JITKernel:
    """KERNEL is a function under `jit`, a plain factory, a program, or a compiled kernel."""
    file, colon, name = location.rpartition(":")
    if not colon or not name.isidentifier():
        raise ArgumentError(f"{location!r} names no kernel", hint="Write FILE:KERNEL, as in gemm.py:matmul.")
    names = _import(Path(file))
    if name not in names:
        kernels = [key for key, value in names.items() if isinstance(value, JITFunction | JITKernel | Autotuned)]
        raise ArgumentError(f"{file} defines no {name}", hint=f"Its kernels are: {', '.join(kernels) or 'none'}.")
    found = names[name].function if isinstance(names[name], Autotuned) else names[name]
    if inspect.isfunction(found):
        found = JITFunction(found, None, None, Options())
    if isinstance(found, JITFunction):
        positional, named = _split(arguments)
        return JITKernel(found.trace(*positional, **named), target or found.target, found.options)
    if arguments:
        raise ArgumentError(f"{name} is a finished program, and takes no arguments here")
    if isinstance(found, JITKernel):
        return JITKernel(found.program, target or found.requested_target, found.options)
    return JITKernel(to_program(found), target, Options())
