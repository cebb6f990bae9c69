"""The one place that reads the environment."""

from __future__ import annotations

import os


def target() -> str | None:
    return os.environ.get("TILEBRIDGE_TARGET") or None


def cache_folder() -> str:
    shared = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tilebridge")
    return os.path.expanduser(os.environ.get("TILEBRIDGE_CACHE_DIR") or shared)
