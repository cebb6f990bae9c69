"""Frames: threads that execute a statement together, with their variables.

A value is an array with an element for each of the frame's lanes, or has no axis where all lanes agree. Values are
never changed in place, so frames share them freely.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from tilebridge.core.errors import InternalError
from tilebridge.core.ir import Var
from tilebridge.core.ir.ops import Array


class Frame:
    """`threads` numbers each lane's thread within the batch, in rising order. An expanded loop repeats a thread."""

    __slots__ = ("_parent", "_picks", "threads", "values")

    def __init__(
        self, threads: Array, values: dict[Var, Array], parent: Frame | None = None, picks: Array | None = None
    ) -> None:
        self.threads = threads
        self.values = values
        self._parent = parent
        self._picks = picks

    def __len__(self) -> int:
        return len(self.threads)

    def __getitem__(self, var: Var) -> Array:
        value = self.values.get(var)
        if value is None:
            if self._parent is None:
                raise InternalError(f"the variable {var.name} is used where it is not bound")
            value = self._parent[var]
            value = self.values[var] = value[self._picks] if value.ndim else value
        return value

    def each(self, value: Array) -> Array:
        """`value` with an element for every lane."""
        return value if value.ndim else np.full(len(self.threads), value)

    def nested(self, picks: Array) -> Frame:
        """The lanes `picks`, for as long as this frame stands still. It takes over variables as it needs them."""
        return Frame(self.threads[picks], {}, self, picks)

    def where(self, condition: Array) -> Frame | None:
        """The lanes that meet the condition, nested, if there are any."""
        count = np.count_nonzero(condition)
        return None if not count else self if count == condition.size else self.nested(condition.nonzero()[0])

    def part(self, chosen: Array, live: Iterable[Var]) -> Frame:
        """The chosen lanes as a frame that goes its own way, with the variables that it may still need."""
        kept = ((var, self.values[var]) for var in live if var in self.values)
        return Frame(self.threads[chosen], {var: value[chosen] if value.ndim else value for var, value in kept})


def merge(frames: Sequence[Frame], live: Iterable[Var]) -> Frame:
    if len(frames) == 1:
        return frames[0]
    threads = np.concatenate([frame.threads for frame in frames])
    order = np.argsort(threads, kind="stable")
    values = {}
    for var in live:
        parts = [frame.values[var] for frame in frames if var in frame.values]
        if len(parts) < len(frames):
            continue
        if all(not part.ndim and part.tobytes() == parts[0].tobytes() for part in parts):
            values[var] = parts[0]
        else:
            values[var] = np.concatenate([frame.each(part) for frame, part in zip(frames, parts, strict=True)])[order]
    return Frame(threads[order], values)


def run_starts(*keys: Array) -> Array:
    """Marks each position at which one of the keys differs from the position before, and the first."""
    starts = np.zeros(len(keys[0]), bool)
    starts[:1] = True
    for key in keys:
        starts[1:] |= key[1:] != key[:-1]
    return starts
