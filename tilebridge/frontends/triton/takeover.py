"""`triton_backend`: sends every Triton launch of a program through us, and leaves Triton as it was."""

from __future__ import annotations

import contextlib
import copy
import functools
import importlib.abc
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from tilebridge.core.errors import UnsupportedError
from tilebridge.frontends.triton import ttir
from tilebridge.frontends.triton.bridge import from_triton
from tilebridge.frontends.triton.compiled import Compiled
from tilebridge.runtime import arrays, destinations, profiler

_INDUCTOR = {
    "compile_threads": 1,
    "use_static_cuda_launcher": False,
    "fx_graph_cache": False,
    "autotune_local_cache": False,
}
"""Inductor's worker processes, its own launcher and its caches would each bring back Triton's binaries or timings."""
_ABSENT = object()


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: object) -> Iterator[None]:
    previous = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    try:
        yield
    finally:
        delattr(owner, name) if previous is _ABSENT else setattr(owner, name, previous)


class _Driver:
    """Answers what scripts ask of Triton's driver, where Triton has none for the target."""

    def __init__(self, target: str | None) -> None:
        self._name = target
        self._where, self._device = destinations.select(target, None)
        self.utils = SimpleNamespace(get_device_properties=self._properties, set_printf_fifo_size=lambda _: None)

    def _properties(self, device: object) -> dict[str, int]:
        target = self._where.target
        sizes = {"max_shared_mem": target.shared_bytes, "max_num_regs": target.registers_per_unit}
        return {**sizes, "multiprocessor_count": self._device.units, "warpSize": target.lanes}

    def get_current_target(self) -> Any:
        return ttir.gpu_target(self._where.target)

    def get_current_device(self) -> int:
        return self._device.place.ordinal

    def get_current_stream(self, device: object = None) -> int:
        return arrays.current_stream(self._device.place)

    def get_active_torch_device(self) -> Any:
        importlib.import_module("torch")
        return arrays.torch_device(self._device.place)

    def get_benchmarker(self) -> Callable[..., Any]:
        return functools.partial(profiler.do_bench, target=self._name)


def _needs_driver(target: str | None) -> bool:
    from triton.backends import backends

    where = destinations.resolve(target)
    return bool(where.interpreter) or not any(
        each.driver.is_active() for name, each in backends.items() if name in ("nvidia", "amd")
    )


def _forget_compiled_graphs() -> None:
    """A graph that `torch.compile` has finished holds its kernels, whoever compiled them."""
    if "torch._dynamo" in sys.modules:
        sys.modules["torch._dynamo"].reset()
    if "torch._inductor.utils" in sys.modules:
        sys.modules["torch._inductor.utils"].clear_caches()


def _launches(name: str | None) -> Iterator[contextlib.AbstractContextManager[None]]:
    triton = ttir.require_triton()
    tuner = triton.runtime.Autotuner
    tune, warm = tuner.run, tuner.warmup

    def run(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        return from_triton(kernel, name).run(*args, **kwargs)

    def tuned(method: Callable[..., Any], kernel: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        ours = kernel if hasattr(kernel, "is_bridged") else from_triton(kernel, name)
        ours.configs = kernel.configs
        result = method(ours, *args, **kwargs)
        kernel.best_config = getattr(ours, "best_config", None)
        return result

    def compile_(src: Any, target: object = None, options: Any = None, **_: object) -> Compiled:
        if not isinstance(src, triton.compiler.ASTSource):
            raise UnsupportedError("triton.compile of a file of Triton's IR is not supported")
        return Compiled(src, {key: value for key, value in (options or {}).items() if key in ttir.OPTIONS}, name)

    yield replaced(triton.JITFunction, "run", run)
    yield replaced(triton.JITFunction, "__getitem__", lambda kernel, grid: from_triton(kernel, name)[grid])
    yield replaced(tuner, "run", lambda kernel, /, *args, **kwargs: tuned(tune, kernel, args, kwargs))
    yield replaced(tuner, "warmup", lambda kernel, /, *args, **kwargs: tuned(warm, kernel, args, kwargs))
    for module in (triton, triton.compiler, sys.modules["triton.compiler.compiler"]):
        yield replaced(module, "compile", compile_)


class _ImportWatch(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, action: Callable[[Any], object]) -> None:
        self.name, self.action = name, action

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name != self.name:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None:
            execute = spec.loader.exec_module
            spec.loader = copy.copy(spec.loader)
            spec.loader.exec_module = lambda module: (execute(module), self.action(module))
        return spec


def _once_imported(stack: contextlib.ExitStack, name: str, action: Callable[[Any], object]) -> None:
    """Acts on a module now, or as soon as the program imports it. Triton and Inductor each take long to import."""
    if name in sys.modules:
        action(sys.modules[name])
    else:
        sys.meta_path.insert(0, watch := _ImportWatch(name, action))
        stack.callback(sys.meta_path.remove, watch)


@contextlib.contextmanager
def triton_backend(target: str | None = None) -> Iterator[None]:
    """Within the block, in every thread, each Triton launch is as if through `from_triton(kernel, target)`.

    That includes the kernels of libraries and of `torch.compile`, whose graphs are compiled afresh on both sides.
    """
    target = destinations.requested(target)

    def take_over(_: object) -> None:
        for replacement in _launches(target):
            stack.enter_context(replacement)
        if _needs_driver(target):
            stack.enter_context(ttir.active_driver(_Driver(target)))

    with contextlib.ExitStack() as stack:
        _once_imported(stack, "triton", take_over)
        _once_imported(stack, "torch._inductor.config", lambda config: stack.enter_context(config.patch(_INDUCTOR)))
        _forget_compiled_graphs()
        stack.callback(_forget_compiled_graphs)
        yield
