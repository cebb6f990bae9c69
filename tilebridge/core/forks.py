"""Keeps a fork from copying a compilation that another thread is in the middle of.

The child has none of the other threads, so whatever they held stays held for ever: our locks, Python's lock on a module
that is being imported, and the locks inside a device's compiler. So a fork waits for all work that is `shielded`.
"""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator

_LONGEST_WAIT = 60
"""Seconds. Shielded work runs users' code, which may itself be waiting for the thread that forks."""
_LONGEST_YIELD = 1
"""Seconds that new work stands back for a waiting fork. The work that the fork waits for may need it."""

_changed = threading.Condition()
_working: set[int] = set()
_forking: set[int] = set()
_locks: list[threading.RLock] = []


@contextlib.contextmanager
def shielded() -> Iterator[None]:
    """Forks by other threads wait until this ends. Any number of threads may be inside, and it nests."""
    thread = threading.get_ident()
    if thread in _working:
        yield
        return
    try:
        with _changed:
            _changed.wait_for(lambda: not _forking, _LONGEST_YIELD)
            _working.add(thread)
        yield
    finally:
        with _changed:
            _working.discard(thread)
            _changed.notify_all()


def lock() -> threading.RLock:
    """A re-entrant lock for the life of the process, which a child finds free if another thread held it."""
    _locks.append(made := threading.RLock())
    return made


PARSING = lock()
"""Held around whatever parses Python. Before 3.11.8, two threads that build syntax trees at once can fail."""


def _before() -> None:
    thread = threading.get_ident()
    _changed.acquire()
    _forking.add(thread)
    _changed.wait_for(lambda: _working <= _forking, _LONGEST_WAIT)


def _in_parent() -> None:
    _forking.discard(threading.get_ident())
    _changed.notify_all()
    _changed.release()


def _in_child() -> None:
    global _changed
    _changed = threading.Condition()
    _forking.clear()
    _working.intersection_update({threading.get_ident()})
    for each in _locks:
        if each.acquire(blocking=False):
            each.release()
        else:
            each._at_fork_reinit()  # type: ignore[attr-defined]  # As the standard library does with its own.


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
