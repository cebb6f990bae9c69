"""Integer arithmetic for choosing sizes on the host."""

from __future__ import annotations


def cdiv(numerator: int, denominator: int) -> int:
    """The quotient, rounded up."""
    return -(-numerator // denominator)


def next_power_of_2(value: int) -> int:
    """The least power of two that is at least `value`."""
    return 1 << max(int(value) - 1, 0).bit_length()
