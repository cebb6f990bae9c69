"""Compiled kernels, kept in memory and on disk.

A file appears by rename and starts with a checksum of its key and content, so a damaged or misplaced one is a miss.
Nothing that goes wrong with the folder stops a compilation.
"""

from __future__ import annotations

import contextlib
import hashlib
import os

from tilebridge.runtime import environment
from tilebridge.runtime.artifacts import Artifact
from tilebridge.runtime.memo import remember

_SUFFIX = ".kernel"


class Cache:
    def __init__(self) -> None:
        self.enabled = True
        self.memory: dict[str, Artifact] = {}

    def get(self, key: str) -> Artifact | None:
        if not self.enabled:
            return None
        if artifact := self.memory.get(key):
            return artifact
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError), open(_path(key), "rb") as file:
            checksum, data = file.read(32), file.read()
            if checksum == _checksum(key, data):
                return remember(self.memory, key, Artifact.decode(data), 512)
        return None

    def put(self, key: str, artifact: Artifact) -> None:
        if not self.enabled:
            return
        remember(self.memory, key, artifact, 512)
        data, path = artifact.encode(), _path(key)
        draft = f"{path}.{os.urandom(8).hex()}.tmp"
        try:
            with contextlib.suppress(OSError):
                os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)
                with open(draft, "xb") as file:
                    file.write(_checksum(key, data) + data)
                os.replace(draft, path)
        finally:
            with contextlib.suppress(OSError):
                os.remove(draft)


def _path(key: str) -> str:
    return os.path.join(environment.cache_folder(), key + _SUFFIX)


def _checksum(key: str, data: bytes) -> bytes:
    return hashlib.sha256(key.encode() + data).digest()


cache = Cache()


def disable_cache() -> None:
    """Makes every later compilation in this process start afresh, and store nothing."""
    cache.enabled = False


def enable_cache() -> None:
    cache.enabled = True
