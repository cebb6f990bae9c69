"""TileLang's aids for tests. The marks need pytest."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import operator
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tilebridge.compat import devices
from tilebridge.core.errors import TargetError
from tilebridge.runtime import destinations
from tilebridge.runtime.arrays import dense_strides
from tilebridge.runtime.cache import cache
from tilebridge.runtime.comparison import Tolerance
from tilebridge.runtime.kernel import Param
from tilebridge.runtime.profiler import TensorSupplyType as TensorSupplyType
from tilebridge.runtime.profiler import current_device, make_array


def torch_assert_close(
    tensor_a: Any,
    tensor_b: Any,
    rtol: float = 1e-2,
    atol: float = 1e-3,
    max_mismatched_ratio: float = 0.001,
    verbose: bool = False,
    equal_nan: bool = True,
    *,
    base_name: str = "the first tensor",
    **attributes: object,
) -> bool:
    """Raises AssertionError if more than the given share of the elements differ. Dtypes and devices may differ."""
    if problem := Tolerance(rtol, atol, max_mismatched_ratio, equal_nan).mismatch(base_name, tensor_a, tensor_b):
        raise AssertionError(problem)
    return True


def get_tensor_supply(supply_type: TensorSupplyType = TensorSupplyType.Integer) -> Callable[[Param], Any]:
    """A function that makes a tensor for a parameter of static shape."""
    draws = np.random.default_rng(0)

    def supply(param: Param) -> Any:
        shape = tuple(param.shape)
        return make_array(supply_type, current_device(None), param.dtype, shape, dense_strides(shape), draws)

    return supply


def set_random_seed(seed: int = 42) -> None:
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)


@contextlib.contextmanager
def without_kernel_cache() -> Iterator[None]:
    before, cache.enabled = cache.enabled, False
    try:
        yield
    finally:
        cache.enabled = before


def main() -> None:
    """Runs pytest on the caller's file."""
    sys.exit(importlib.import_module("pytest").main([sys._getframe(1).f_code.co_filename, *sys.argv[1:]]))


def _backend() -> str | None:
    """That of the default target, if it can run."""
    try:
        destination = destinations.select(None, None)[0]
    except TargetError:
        return None
    return None if destination.interpreter and not destinations.requested(None) else destination.target.backend


class _Requirement:
    """A decorator that skips a test unless a condition holds."""

    def __init__(self, what: str, holds: Callable[[], bool]) -> None:
        self.what, self.holds = what, holds

    def marks(self, support_required: str = "") -> list[Any]:
        return [importlib.import_module("pytest").mark.skipif(not self.holds(), reason=f"needs {self.what}")]

    def __call__(self, test: Any = None) -> Any:
        return self if test is None else self.marks()[0](test)


def _on(*backends: str) -> _Requirement:
    return _Requirement(" or ".join(backends), lambda: _backend() in backends)


requires_cuda, requires_rocm, requires_cdna, requires_llvm = _on("cuda"), _on("hip"), _on("hip"), _on("cpu")
requires_metal, requires_ascend, requires_cutedsl = _on("metal"), _on("ascend"), _on("cutedsl")
requires_cuda_or_cdna = _on("cuda", "hip")
requires_gfx950 = _Requirement("gfx950", lambda: destinations.resolve(None).target.arch == "gfx950")


def default_target_is_cutedsl() -> bool:
    return _backend() == "cutedsl"


def ascend_backend_compiled() -> bool:
    return _backend() == "ascend"


def requires_package(*names: str) -> _Requirement:
    return _Requirement(", ".join(names), lambda: all(map(importlib.util.find_spec, names)))


def requires_cuda_compute_version(major_version: int, minor_version: int = 0, mode: str = "ge") -> _Requirement:
    def holds() -> bool:
        version = _backend() == "cuda" and devices.parse_compute_version(devices.get_target_compute_version())
        return bool(version and getattr(operator, mode)(version, (major_version, minor_version)))

    return _Requirement(f"CUDA compute version {mode} {major_version}.{minor_version}", holds)


requires_cuda_compute_version_ge = functools.partial(requires_cuda_compute_version, mode="ge")
requires_cuda_compute_version_gt = functools.partial(requires_cuda_compute_version, mode="gt")
requires_cuda_compute_version_eq = functools.partial(requires_cuda_compute_version, mode="eq")
requires_cuda_compute_version_lt = functools.partial(requires_cuda_compute_version, mode="lt")
requires_cuda_compute_version_le = functools.partial(requires_cuda_compute_version, mode="le")
