"""Whether two arrays of any library agree. PyTorch tensors are compared where they are."""

from __future__ import annotations

import math
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilebridge.runtime import arrays

_CHUNK = 1 << 24


@dataclass(frozen=True)
class Tolerance:
    rtol: float = 1e-2
    atol: float = 1e-2
    max_mismatched_ratio: float = 0.01
    equal_nan: bool = True
    forgives_unwritten: bool = True
    """Whether the share that may differ includes elements that one side left as `arrays.poison` set them."""

    def mismatch(self, name: str, ours: Any, theirs: Any) -> str | None:
        """How `ours` differs from the reference, or None if it is near enough."""
        if arrays.is_torch(ours) and arrays.is_torch(theirs):
            library, pair = sys.modules["torch"], [ours.detach(), theirs.detach().to(ours.device)]
        else:
            library, pair = np, [arrays.on_host(ours), arrays.on_host(theirs)]
        shape, other = (tuple(each.shape) for each in pair)
        if shape != other:
            return f"{name} has shape {shape}, and the reference's {other}"
        flat, count, first = [each.reshape(-1) for each in pair], 0, ""
        for start in range(0, len(flat[0]), _CHUNK):
            a, b = (library.asarray(each[start : start + _CHUNK], dtype=library.float64) for each in flat)
            wrong = ~library.isclose(a, b, self.rtol, self.atol, equal_nan=self.equal_nan)
            count += (found := int(wrong.sum()))
            if found and not self.forgives_unwritten:
                blank = (a != a) | (b != b) | (a == _poison(pair[0])) | (b == _poison(pair[1]))
                if (wrong & blank).any():
                    return f"{name} has elements that are NaN or unwritten on one side alone"
            if count and not first:
                at = int(library.argwhere(wrong)[0, 0])
                place = tuple(map(int, np.unravel_index(start + at, shape)))
                first = f"at {place} it has {float(a[at])}, and the reference {float(b[at])}"
        if count > self.max_mismatched_ratio * len(flat[0]):
            return f"{count} of {len(flat[0])} elements of {name} differ; {first}"
        return None


def _poison(array: Any) -> float:
    """The value of an integer with every bit set."""
    name = arrays.dtype_name(array)
    return float(np.iinfo(name).max) if name.startswith("uint") else -1 if name.startswith("int") else math.nan


def as_list(results: Any) -> list[Any]:
    return [] if results is None else list(results) if isinstance(results, list | tuple) else [results]
