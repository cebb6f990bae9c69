"""The options of one compilation."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Options:
    fast_math: bool = False
    """Allows approximate division and transcendental functions, and flushing subnormals in them."""
    approximate: frozenset[str] = frozenset()
    """The names of the `Op`s that may be approximate without `fast_math`. Division then still covers the full range."""
    warp_specialize: bool = True
    """Allows extra threads that do nothing but load."""
    bulk_copies: bool = True
    automatic_barriers: bool = True
    compile_flags: tuple[str, ...] = ()
    """Passed to the device's compiler."""
