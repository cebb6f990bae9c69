"""Runs a script as Python would, with TileLang's imports and Triton's launches leading to us."""

from __future__ import annotations

import contextlib
import importlib.util
import multiprocessing.spawn
import os
import runpy
import sys
from collections.abc import Sequence

from tilebridge.compat.imports import replace_tilelang
from tilebridge.core.errors import ArgumentError
from tilebridge.frontends.triton.takeover import triton_backend
from tilebridge.runtime import destinations, environment

_for_good = contextlib.ExitStack()


class _InChild:
    """Unpickling it redirects a spawned process, which happens before that imports the script again."""

    def __reduce__(self) -> tuple[object, ...]:
        return _redirect_child, ()


def _redirect_child() -> None:
    _redirect()
    _for_good.enter_context(triton_backend())


def _redirect() -> None:
    replace_tilelang()
    prepare = multiprocessing.spawn.get_preparation_data
    multiprocessing.spawn.get_preparation_data = lambda name: {**prepare(name), "tilebridge": _InChild()}


def run_script(script: str, arguments: Sequence[str], is_module: bool, target: str | None) -> None:
    if target:
        destinations.resolve(target)
        environment.set_target(target)
    sys.argv = [script, *arguments]
    sys.path.insert(0, os.getcwd() if is_module else os.path.dirname(os.path.realpath(script)))
    if not (importlib.util.find_spec(script.partition(".")[0]) if is_module else os.path.exists(script)):
        raise ArgumentError(f"there is no {'module' if is_module else 'file'} {script}")
    _redirect()
    with triton_backend():
        if is_module:
            runpy.run_module(script, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(os.path.abspath(script), run_name="__main__")
