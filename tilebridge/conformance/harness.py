"""What every case uses. A case is a function of the target that stands alone, so that its source is its reproducer."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import tilebridge
from tilebridge.core.ir.dtypes import DTYPES
from tilebridge.core.ir.ops import Array

_CONTENDED_SECONDS = 0.06
"""Of processor time, which a busy host does not inflate. A device that spends none of it stops by the wall clock."""
_LONGEST_WAIT = 1.0


def sample(shape: int | tuple[int, ...], dtype: str, seed: int = 0, reach: int = 8) -> Array:
    """Small whole numbers, whose sums are exact in any order."""
    low = 0 if dtype.startswith("uint") else -reach
    return np.random.default_rng(seed).integers(low, reach + 1, shape).astype(DTYPES[dtype].numpy)


def launch(kernel: Callable[..., Any], target: str, *arguments: Array | float) -> None:
    """Runs a kernel on copies of the arrays in the target's memory, and copies them back."""
    placed = [tilebridge.to_device(each, target) if isinstance(each, np.ndarray) else each for each in arguments]
    kernel(*placed)
    for array, copy in zip(arguments, placed, strict=True):
        if isinstance(array, np.ndarray) and isinstance(copy, tilebridge.DeviceArray):
            array[...] = copy.numpy()


def ever_longer(most: int) -> Iterator[int]:
    """Growing counts of rounds, until the loop's body takes so long that threads meet even on one busy core."""
    yield (rounds := 1)  # This one compiles and loads.
    while (rounds := rounds * 4) <= most:
        busy, wall = time.process_time(), time.perf_counter()
        yield rounds
        if time.process_time() - busy > _CONTENDED_SECONDS or time.perf_counter() - wall > _LONGEST_WAIT:
            return


def expect(what: str, actual: Any, expected: Any, tolerance: float = 0) -> None:
    actual, expected = np.broadcast_arrays(actual, expected)
    with np.errstate(all="ignore"):
        if actual.dtype.kind in "biu":
            right = actual == expected
        else:
            actual, expected = actual.astype(np.float64), expected.astype(np.float64)
            right = np.isclose(actual, expected, tolerance, tolerance, equal_nan=True)
    if not right.all():
        first = tuple(np.argwhere(~right)[0].tolist())
        count = f"{np.count_nonzero(~right)} of {right.size} are wrong"
        raise AssertionError(f"{what}{list(first) or ''} is {actual[first]}, not {expected[first]} ({count})")
