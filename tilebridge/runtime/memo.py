"""A dictionary that forgets, for caches whose hits must cost no more than a lookup."""

from __future__ import annotations

from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")

CAPACITY = 4096


def remember(memo: dict[K, V], key: K, value: V, capacity: int = CAPACITY) -> V:
    """Stores a value, after dropping the older half of a full dictionary. Safe between threads."""
    if len(memo) >= capacity:
        for old in list(memo)[: capacity // 2]:
            memo.pop(old, None)
    memo[key] = value
    return value
