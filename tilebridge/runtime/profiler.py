"""Timing on the device's own clock, and the profiler that TileLang programs expect of a kernel."""

from __future__ import annotations

import enum
import functools
import statistics
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tilebridge.core.errors import ArgumentError
from tilebridge.core.ir import DType
from tilebridge.core.ir.ops import Array
from tilebridge.plugins.devices import HOST, Device
from tilebridge.runtime import arrays, destinations
from tilebridge.runtime.comparison import Tolerance, as_list

if TYPE_CHECKING:
    from tilebridge.runtime.kernel import JITKernel


_MOST_DRAWN = (1 << 20) - 3
"""Larger inputs repeat, with this prime as their period: drawing them whole would take longer than timing them."""


def measure(
    function: Callable[[], object], device: Device, runs: int, reset: Callable[[], object] = tuple
) -> list[float]:
    """The seconds of each run. `reset` and a flush of the device's cache come before each, and are not timed."""
    timer, stream = arrays.timer_of(device), arrays.current_stream(device.place)
    marks = []
    # Give the host a head start, so that no run waits between its first mark and its launch.
    for _ in range(8):
        timer.flush_cache(stream)
    for _ in range(runs):
        reset()
        timer.flush_cache(stream)
        start = timer.mark(stream)
        function()
        marks.append((start, timer.mark(stream)))
    return [timer.seconds(*pair) for pair in marks]


def current_device(target: str | None) -> Device:
    device = destinations.select(target, None)[1]
    torch = sys.modules.get("torch")
    if device.place != HOST and torch and arrays.torch_device(device.place) is not None:
        return destinations.select(target, device.place._replace(ordinal=torch.cuda.current_device()))[1]
    return device


def do_bench(
    fn: Callable[[], object],
    warmup: float = 25,
    rep: float = 100,
    _n_warmup: int = 0,
    _n_repeat: int = 0,
    quantiles: Sequence[float] | None = None,
    backend: str = "event",
    return_mode: str = "mean",
    target: str | None = None,
) -> Any:
    """The milliseconds that `fn` takes on the device, over about `rep` ms after `warmup` ms, or over the given counts.

    Every `backend` is timed by device events, with the cache flushed before each run.
    """
    summaries: dict[str, Any] = {"mean": statistics.mean, "median": statistics.median, "min": min, "max": max}
    if return_mode not in summaries:
        raise ArgumentError(f"return_mode is {return_mode!r}", hint=f"It is one of {', '.join(summaries)}.")
    device = current_device(target)
    fn()
    each = max(1e3 * min(measure(fn, device, 2)), 0.02)
    measure(fn, device, _n_warmup or int(warmup / each))
    times = [1e3 * seconds for seconds in measure(fn, device, _n_repeat or max(int(rep / each), 1))]
    if quantiles is None:
        return summaries[return_mode](times)
    found = np.quantile(times, quantiles).tolist()
    return found if len(found) > 1 else found[0]


class TensorSupplyType(enum.Enum):
    Integer = 1
    Uniform = 2
    Normal = 3
    Randn = 4
    Zero = 5
    One = 6
    Auto = 7


def _supply(kind: TensorSupplyType, dtype: DType, count: int, random: np.random.Generator) -> Array:
    if kind in (TensorSupplyType.Zero, TensorSupplyType.One):
        return np.full(count, kind is TensorSupplyType.One).astype(dtype.numpy)
    if count > _MOST_DRAWN:
        # As bytes, since NumPy copies the dtypes of ml_dtypes an element at a time.
        return np.resize(_supply(kind, dtype, _MOST_DRAWN, random).view(np.uint8), count * dtype.bytes).view(
            dtype.numpy
        )
    if kind is TensorSupplyType.Integer or not dtype.is_float:
        low, high = (-2, 2) if dtype.is_float else dtype.limits
        return random.integers(max(low, -2), min(high, 2) + 1, count, np.int8).astype(dtype.numpy)
    if kind in (TensorSupplyType.Normal, TensorSupplyType.Randn):
        mean = -1 if kind is TensorSupplyType.Normal else 0  # TileLang's; its examples' tolerances count on it.
        return (random.standard_normal(count, np.float32) + mean).astype(dtype.numpy)
    return (2 * random.random(count, np.float32) - 1).astype(dtype.numpy)


def make_array(
    kind: TensorSupplyType,
    device: Device,
    dtype_name: str,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    random: np.random.Generator,
) -> Any:
    """A PyTorch tensor if that is imported."""
    dtype = arrays.stored_dtype(dtype_name)
    assert dtype
    run = _supply(kind, dtype, arrays.footprint(shape, strides), random)
    if (where := arrays.torch_device(device.place)) is not None:
        tensor = sys.modules["torch"].from_numpy(run.view(np.uint8)).to(where).view(arrays.torch_dtype(dtype_name))
        return tensor.as_strided(shape, strides)
    if device.place == HOST:
        return arrays.strided(run, shape, strides)
    result = arrays.DeviceArray(device, dtype, shape, strides)
    result.fill(run)
    return result


class Profiler:
    """Makes inputs for a kernel, as PyTorch tensors if that is imported, and checks or times the kernel on them."""

    def __init__(self, kernel: JITKernel, supply: TensorSupplyType) -> None:
        self.kernel = kernel
        self.supply = supply

    def inputs(self, sizes: Mapping[str, int] | None = None) -> list[Any]:
        """`sizes` gives the run-time sizes and scalars by name."""
        signature, device = self.kernel.signature, current_device(self.kernel.target)
        needed = {size.slot: size.name for size in signature.sizes}
        needed |= {param.slot: param.name for param in signature.inputs if not param.extents}
        if missing := [name for name in needed.values() if name not in (sizes or {})]:
            hint = "Pass input_tensors, or give it in dynamic_symbolic_constraints."
            raise ArgumentError(f"the profiler cannot choose a value for {missing[0]}", signature.span, hint)
        slots = [(sizes or {}).get(needed.get(slot, ""), 0) for slot in range(signature.slot_count)]
        random = np.random.default_rng(0)
        return [
            make_array(self.supply, device, param.array_dtype, *param.layout(slots), random)
            if param.extents
            else slots[param.slot]
            for param in signature.inputs
        ]

    def assert_allclose(
        self,
        reference_program: Callable[..., Any],
        input_tensors: Sequence[Any] | None = None,
        atol: float = 1e-2,
        rtol: float = 1e-2,
        max_mismatched_ratio: float = 0.01,
    ) -> None:
        """Raises AssertionError if more than the given share of any output differs from the reference's."""
        inputs = self.inputs() if input_tensors is None else input_tensors
        expected, actual = (
            as_list(reference_program(*arrays.for_reference(inputs))),
            as_list(self.kernel.call_for_check(*inputs)),
        )
        outputs, tolerance = self.kernel.signature.outputs, Tolerance(rtol, atol, max_mismatched_ratio)
        if not outputs or len(expected) != len(outputs):
            raise AssertionError(f"the kernel returns {len(outputs)} outputs, and the reference {len(expected)}")
        for param, ours, theirs in zip(outputs, actual, expected, strict=True):
            if theirs is not None and (problem := tolerance.mismatch(param.name, ours, theirs)):
                raise AssertionError(problem)

    def manual_assert_close(
        self,
        reference_program: Callable[..., Any],
        input_tensors: Sequence[Any] | None = None,
        *,
        manual_check_prog: Callable[[list[Any], list[Any]], object],
    ) -> None:
        """Hands the kernel's outputs and the reference's to a check of the caller's."""
        inputs = self.inputs() if input_tensors is None else input_tensors
        expected = as_list(reference_program(*arrays.for_reference(inputs)))
        manual_check_prog(as_list(self.kernel.call_for_check(*inputs)), expected)

    def assert_consistent(self, repeat: int = 10) -> None:
        """Raises AssertionError if runs on the same inputs differ."""
        inputs = self.inputs()
        first = self.kernel(*inputs)
        for _ in range(repeat):
            self.assert_allclose(lambda *_: first, inputs, atol=1e-8, rtol=1e-5, max_mismatched_ratio=0)

    def run_once(self, func: Callable[..., Any] | None = None) -> Any:
        return (func or self.kernel)(*self.inputs())

    def __call__(self, *arguments: object) -> Any:
        return self.kernel(*arguments)

    # TileLang's examples use these two.
    def _get_inputs(self, *, dynamic_symbolic_constraints: Any = None) -> list[Any]:
        return self.inputs(dynamic_symbolic_constraints)

    @property
    def func(self) -> JITKernel:
        return self.kernel

    def do_bench(
        self,
        func: Callable[..., object] | None = None,
        warmup: float = 25,
        rep: float = 100,
        n_warmup: int = 0,
        n_repeat: int = 0,
        input_tensors: Sequence[Any] | None = None,
        backend: str = "event",
        quantiles: Sequence[float] | None = None,
        return_mode: str = "mean",
        dynamic_symbolic_constraints: Mapping[str, int] | None = None,
    ) -> Any:
        """The milliseconds of the kernel, or of `func` on the same inputs."""
        inputs = self.inputs(dynamic_symbolic_constraints) if input_tensors is None else input_tensors
        run = functools.partial(func or self.kernel, *inputs)
        return do_bench(run, warmup, rep, n_warmup, n_repeat, quantiles, backend, return_mode, self.kernel.target)
