"""A dictionary that forgets, for caches whose hits must cost no more than a lookup."""

from __future__ import annotations

import weakref
from typing import Any, TypeVar

from tilebridge.plugins import registry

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


_holders: weakref.WeakKeyDictionary[object, tuple[dict[Any, Any], ...]] = weakref.WeakKeyDictionary()


def forget_with_plugins(holder: object, *memos: dict[Any, Any]) -> None:
    """Empties these whenever a plugin is added or removed, for as long as the holder lives."""
    _holders[holder] = memos


def _forget() -> None:
    for memos in list(_holders.values()):
        for memo in memos:
            memo.clear()


registry.listeners.append(_forget)
