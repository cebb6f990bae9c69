"""Runs kernels once in another process, on copies of their inputs. Only the end of its process stops a hung kernel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from tilebridge.core.errors import TileError
from tilebridge.core.ir.ops import Array
from tilebridge.core.options import Options
from tilebridge.plugins.devices import Place
from tilebridge.runtime import arrays, destinations
from tilebridge.runtime.kernel import JITKernel
from tilebridge.runtime.transport import Parcel
from tilebridge.runtime.worker import Worker, WorkerError

_PREPARING = 300
"""Seconds for starting, copying the inputs and compiling."""


class RehearsalError(TileError):
    """The kernel hung, crashed or faulted."""


class _Copy(NamedTuple):
    run: Array
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def _copy(value: Any) -> Any:
    if not arrays.is_array(value):
        return value
    view = arrays.describe(value)
    return _Copy(arrays.run_of(view)[0].view("u1"), view.dtype, view.shape, view.strides)


class _Stage:
    """Lives in the other process."""

    def __init__(self, target: str, place: Place, copies: Sequence[Any]) -> None:
        self.target, self.copies = target, copies
        device = destinations.select(target, place)[1]
        self.inputs = list(copies)
        for at, copy in enumerate(copies):
            if isinstance(copy, _Copy) and (dtype := arrays.stored_dtype(copy.dtype)):
                self.inputs[at] = arrays.DeviceArray(device, dtype, copy.shape, copy.strides)
        self.stale = [at for at, copy in enumerate(copies) if isinstance(copy, _Copy)]

    def prepare(self, parcel: Parcel, options: Options) -> None:
        self.kernel = JITKernel(parcel.program, self.target, options)
        self.variant = self.kernel.variant_for(*self.inputs)
        self.variant.resources()
        for at in self.stale:
            self.inputs[at].fill(self.copies[at].run.view(self.inputs[at].dtype))
        self.stale = [at for at, param in enumerate(self.kernel.signature.inputs) if param.written]

    def run(self) -> None:
        self.kernel(*self.inputs)
        assert self.variant.device
        arrays.finish(self.variant.device, 0)


class Rehearsal:
    """One process serves all kernels, until one of them ends it."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self._worker: Worker | None = None
        self._inputs: Sequence[Any] | None = None

    def run(self, kernel: JITKernel, inputs: Sequence[Any]) -> None:
        """Raises `WorkerError` where the other process cannot get as far as the launch."""
        variant = kernel.variant_for(*inputs)
        assert variant.device
        worker = self._worker = self._worker or Worker(_PREPARING)
        worker.timeout = _PREPARING
        if inputs is not self._inputs:
            worker.open(_Stage, variant.destination.name, variant.device.place, list(map(_copy, inputs)))
            self._inputs = inputs
        worker.prepare(Parcel(kernel.program), kernel.options)
        worker.timeout = self.timeout
        try:
            worker.run()
        except WorkerError as error:
            self.close()
            raise RehearsalError(error.message, kernel.signature.span) from None

    def close(self) -> None:
        if self._worker:
            self._worker.close()
        self._worker = self._inputs = None
