"""What a pass is: a named function from kernel to kernel, with its place in the order."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tilebridge.core.ir import Kernel

if TYPE_CHECKING:
    from tilebridge.core.passes.context import Context


class Phase(enum.IntEnum):
    TILE = 1
    """The kernel is at tile level, and prints as source that compiles again."""
    SCHEDULE = 2
    """Instructions, layouts, rings and barriers are being chosen."""
    THREAD = 3
    """The kernel is at thread level."""


@dataclass(frozen=True)
class Pass:
    """`before` and `after` name other passes. Names that no pass has are ignored."""

    name: str
    phase: Phase
    run: Callable[[Kernel, Context], Kernel]
    before: tuple[str, ...] = ()
    after: tuple[str, ...] = ()
