"""The one place that reads the environment."""

from __future__ import annotations

import os

from tilebridge.core.errors import ArgumentError


def target() -> str | None:
    return os.environ.get("TILEBRIDGE_TARGET") or None


def set_target(name: str) -> None:
    """For this process and its children."""
    os.environ["TILEBRIDGE_TARGET"] = name


def threads() -> str | None:
    return os.environ.get("TILEBRIDGE_NUM_THREADS") or None


def cache_folder() -> str:
    shared = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tilebridge")
    return os.path.expanduser(os.environ.get("TILEBRIDGE_CACHE_DIR") or shared)


def cache_limit() -> int:
    """In bytes."""
    text = os.environ.get("TILEBRIDGE_CACHE_MB", "").strip() or "1024"
    if not text.isdecimal():
        raise ArgumentError(f"TILEBRIDGE_CACHE_MB is {text!r}", hint="Set it to a whole number of megabytes.")
    return int(text) << 20


def rocm_folder() -> str:
    return os.environ.get("ROCM_PATH") or os.environ.get("ROCM_HOME") or "/opt/rocm"
