"""The Triton source of a workload. Its launches are recorded, so that they compile in any thread or process."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import tilebridge
from tilebridge.bench import languages
from tilebridge.bench.contenders import BRIDGED
from tilebridge.bench.workload import Config, Tensor, Workload
from tilebridge.core.ir.dtypes import DTYPES
from tilebridge.runtime import arrays

Through = Callable[[Any], Any]


def through(contender: str, target: str) -> Through:
    """What a contender makes of Triton kernels."""
    if contender != BRIDGED:
        return lambda kernel: kernel
    return functools.partial(tilebridge.from_triton, target=target)


def launch(workload: Workload, wrap: Through, tensors: Sequence[Tensor], config: Config) -> Callable[[], object]:
    name = workload.kernel if isinstance(workload.kernel, str) else ""
    if not (source := workload.triton_kernel or name.rpartition(":")[2]):
        raise ValueError(f"{workload.name} has Triton configurations, but no triton_kernel")
    found: Callable[[], object] = languages.find(source, "tilebridge.bench.kernels.triton_peer")(
        wrap, *tensors, **config
    )
    return found


@dataclass(frozen=True)
class StandIn:
    """A tensor with no memory. Triton takes it as it is."""

    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    misalignment: int

    def data_ptr(self) -> int:
        return self.misalignment

    def array(self) -> Any:
        """Its pages are never touched, so it too takes no memory."""
        dtype = DTYPES[self.dtype]
        size = arrays.footprint(self.shape, self.strides) * dtype.bytes
        raw = np.empty(size + 256, np.uint8)
        start = (self.misalignment - raw.ctypes.data) % 256
        return arrays.strided(raw[start : start + size].view(dtype.numpy), self.shape, self.strides)


def stand_in(value: Any) -> Any:
    if not arrays.is_torch(value):
        return value
    return StandIn(str(value.dtype).removeprefix("torch."), tuple(value.shape), value.stride(), value.data_ptr() % 256)


class Call(NamedTuple):
    kernel: Any
    grid: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def convert(self, change: Callable[[Any], Any]) -> Call:
        """With each argument changed, also within tuples."""

        def deep(value: Any) -> Any:
            return tuple(map(deep, value)) if type(value) is tuple else change(value)

        return self._replace(args=deep(self.args), kwargs={name: deep(each) for name, each in self.kwargs.items()})

    def run(self, wrap: Through) -> None:
        wrap(self.kernel)[self.grid](*self.args, **self.kwargs)

    def compile(self, contender: str, target: str) -> Any:
        if contender != BRIDGED:
            kernel = self.kernel.warmup(*self.args, grid=self.grid, **self.kwargs)
            _build_launcher(kernel)
            return kernel
        call = self.convert(lambda value: value.array() if isinstance(value, StandIn) else value)
        return through(contender, target)(call.kernel).warmup(*call.args, grid=call.grid, **call.kwargs).latest


def _build_launcher(kernel: Any) -> None:
    """Puts in Triton's cache the C stub that it would otherwise build at the first launch, one kernel at a time."""
    from triton.runtime import driver

    # A driver with no device has no launcher. Any other failure shows again at the launch.
    with contextlib.suppress(Exception):
        driver.active.launcher_cls(kernel.src, kernel.metadata)


class Intercepted:
    """Takes a kernel's place in a launch, and hands each call to `receive`."""

    def __init__(self, receive: Callable[[Call], object], kernel: Any) -> None:
        self._receive = receive
        self._kernel = kernel

    def __getitem__(self, grid: Any) -> Callable[..., object]:
        return lambda *args, **kwargs: self._receive(Call(self._kernel, grid, args, kwargs))


def record(workload: Workload, tensors: Sequence[Tensor], config: Config) -> list[Call]:
    calls: list[Call] = []
    launch(workload, functools.partial(Intercepted, calls.append), tensors, config)()
    if not calls:
        raise ValueError(f"the launch of {workload.name} calls no kernel as through(kernel)[grid](...)")
    return calls


def converting(wrap: Through, change: Callable[[Any], Any]) -> Through:
    return functools.partial(Intercepted, lambda call: call.convert(change).run(wrap))


def jit_function(kernel: Any) -> Any:
    """The `triton.jit` function under any `autotune` and `heuristics`."""
    return kernel if hasattr(kernel, "params") else jit_function(kernel.fn)


def prepare_for_threads(calls: Sequence[Call]) -> None:
    """Triton makes its driver and each kernel's tables on first use, with no lock."""
    from triton.runtime import driver

    for call in calls:
        jit_function(call.kernel).device_caches[driver.active.get_current_device()]
