"""A workload's tensors on a device, and the check of what a contender makes of them."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tilebridge.bench.sites import Site
from tilebridge.bench.workload import Tensor, Workload
from tilebridge.core.ir.dtypes import DTYPES
from tilebridge.runtime import arrays


def reaches(site: Site) -> bool:
    """Whether PyTorch can put tensors on the device."""
    return site.device is not None and arrays.torch_device(site.device.place) is not None


def make_tensors(workload: Workload, site: Site) -> Sequence[Tensor]:
    """The same in every process. With no device, or one that PyTorch does not know, they are on the host."""
    torch.manual_seed(0)
    with torch.device((site.device and arrays.torch_device(site.device.place)) or "cpu"):
        return list(workload.tensors())


def sketch_tensors(workload: Workload, site: Site) -> Sequence[Tensor]:
    """For compiling. With no device they have no memory, unless it takes values to make them."""
    if site.device is None:
        with contextlib.suppress(RuntimeError, TypeError), torch.device("meta"):
            return list(workload.tensors())
    return make_tensors(workload, site)


def _host_view(tensor: Tensor) -> Any:
    view = arrays.describe(tensor)
    return arrays.host_run(view.address, arrays.footprint(view.shape, view.strides), DTYPES[view.dtype])


class Stage:
    """Where PyTorch does not reach the device, kernels run on mirrors, which the backend's own hooks copy."""

    def __init__(self, workload: Workload, site: Site) -> None:
        assert site.device
        self.workload = workload
        self.tensors = make_tensors(workload, site)
        # A reference may return one of the tensors, or a view of it.
        self._expected = torch.as_tensor(workload.reference(*self.tensors)).clone()
        self._pristine = [tensor.untyped_storage().clone() for tensor in self.tensors[:-1]]
        self._mirrors: dict[int, arrays.DeviceArray] = {}
        for tensor in () if reaches(site) else self.tensors:
            view = arrays.describe(tensor)
            self._mirrors[id(tensor)] = arrays.DeviceArray(site.device, DTYPES[view.dtype], view.shape, view.strides)

    def on_device(self, value: Any) -> Any:
        return self._mirrors.get(id(value), value)

    def bind(self, kernel: Callable[..., Any]) -> Callable[[], Any]:
        return functools.partial(kernel, *map(self.on_device, self.tensors))

    def reset(self) -> None:
        if self.workload.start is not None:
            self._fill(self.workload.start)

    def _fill(self, value: float) -> None:
        self._upload(self.tensors[-1].fill_(value))

    def _upload(self, tensor: Tensor) -> None:
        if self._mirrors:
            self._mirrors[id(tensor)].fill(_host_view(tensor))

    def check(self, run: Callable[[], Any], returns: bool) -> None:
        """Raises unless the result is right. It is the last tensor, or with `returns`, what `run` gives."""
        workload, result = self.workload, self.tensors[-1]
        # What an earlier contender wrote must not pass for this one's.
        for tensor, pristine in zip(self.tensors, self._pristine, strict=False):
            tensor.untyped_storage().copy_(pristine)
            self._upload(tensor)
        unlikely = math.nan if result.is_floating_point() else 0x5B
        self._fill(unlikely if workload.start is None else workload.start)
        returned = run()
        for tensor in self.tensors if self._mirrors else ():
            copy = self.on_device(tensor).numpy()
            arrays.strided(_host_view(tensor), tensor.shape, tensor.stride())[...] = copy
        compare(torch.as_tensor(returned) if returns else result, self._expected, workload.tolerance)
        if workload.also_holds and not returns and not workload.also_holds(*self.tensors):
            raise AssertionError(f"wrong result: {getattr(workload.also_holds, '__name__', 'a check')} does not hold")


def compare(actual: Tensor, expected: Tensor, tolerance: float) -> None:
    if actual.shape != expected.shape:
        raise AssertionError(f"wrong result: its shape is {list(actual.shape)}, and not {list(expected.shape)}")
    wide = actual.dtype == torch.float64 or not actual.is_floating_point()
    actual, expected = (each.to(actual.device).double() if wide else each.float() for each in (actual, expected))
    same = (actual == expected) | (actual.isnan() & expected.isnan())
    if same.all():
        return
    difference, size = (actual - expected).masked_fill_(same, 0), expected.nan_to_num(0, 0, 0)
    largest = size.abs().max()
    errors = [float(difference.norm() / size.norm()), float(difference.abs().max() / largest)]
    if not all(error <= tolerance for error in errors):
        far = ~(difference.abs() <= tolerance * largest)
        raise AssertionError(
            f"wrong result: the error is {errors[0]:.2g} of the norm and {errors[1]:.2g} of the largest element; "
            f"{int(far.sum())} of {far.numel()} elements are off, first at {far.nonzero()[:1].tolist()}"
        )
