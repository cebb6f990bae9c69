"""Compiled kernels and tuning results, kept in memory and on disk.

A file appears by rename, and a kernel's starts with a checksum of its key and content, so a damaged or misplaced one is
a miss. So is a file that another user could have written, since it holds code to run. Nothing that goes wrong with the
folder stops a compilation.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import re
import stat
import time
from typing import NamedTuple

from tilebridge.runtime import environment
from tilebridge.runtime.artifacts import Artifact
from tilebridge.runtime.memo import remember

KERNEL, TUNING, DRAFT = ".kernel", ".tuning", ".tmp"
_OURS = re.compile(r"[0-9a-f]{64}\.(kernel|tuning)(\.[0-9a-f]{16}\.tmp)?")
_ABANDONED_SECONDS = 3600
_IN_MEMORY = 64
"""Each also keeps its binary loaded on the devices where it ran."""


class Entry(NamedTuple):
    used: float
    path: str
    size: int


class Cache:
    def __init__(self) -> None:
        self.enabled = True
        self.memory: dict[str, Artifact] = {}

    def get(self, key: str) -> Artifact | None:
        if self.enabled and (artifact := self.memory.get(key)):
            return artifact
        content = self.read(key + KERNEL)
        with contextlib.suppress(ValueError, KeyError, TypeError):
            if content[:32] == _checksum(key, content[32:]):
                return remember(self.memory, key, Artifact.decode(content[32:]), _IN_MEMORY)
        return None

    def put(self, key: str, artifact: Artifact) -> None:
        if not self.enabled:
            return
        remember(self.memory, key, artifact, _IN_MEMORY)
        data, limit = artifact.encode(), environment.cache_limit()
        self.write(key + KERNEL, _checksum(key, data) + data)
        # Listing a full folder costs as much as a compilation. The key picks about one write in each 1% of the limit.
        if int(key[:8], 16) * limit < 100 * len(data) << 32:
            trim(limit)

    def read(self, name: str) -> bytes:
        """Empty for a miss."""
        path = os.path.join(environment.cache_folder(), name)
        with contextlib.suppress(OSError):
            if self.enabled and _is_private(os.lstat(path)):
                with open(path, "rb") as file:
                    content = file.read() if _is_private(os.fstat(file.fileno())) else b""
                with contextlib.suppress(OSError):
                    os.utime(path)
                return content
        return b""

    def write(self, name: str, content: bytes) -> None:
        if self.enabled:
            with contextlib.suppress(OSError):
                os.makedirs(folder := environment.cache_folder(), mode=0o700, exist_ok=True)
                publish(os.path.join(folder, name), content, 0o600)


def publish(path: str, content: bytes, mode: int) -> None:
    """Writes a file whole or not at all."""
    draft = f"{path}.{os.urandom(8).hex()}{DRAFT}"
    try:
        with open(draft, "xb", opener=functools.partial(os.open, mode=mode)) as file:
            file.write(content)
        os.replace(draft, path)
    finally:
        with contextlib.suppress(OSError):
            os.remove(draft)


def _is_private(status: os.stat_result) -> bool:
    ours = os.name != "posix" or (status.st_uid == os.geteuid() and not status.st_mode & 0o022)
    return ours and stat.S_ISREG(status.st_mode)


def _checksum(key: str, data: bytes) -> bytes:
    return hashlib.sha256(key.encode() + data).digest()


def entries() -> list[Entry]:
    """Our own files, least recently used first."""
    found = []
    with contextlib.suppress(OSError), os.scandir(environment.cache_folder()) as listing:
        for file in listing:
            with contextlib.suppress(OSError):
                if _OURS.fullmatch(file.name) and file.is_file(follow_symlinks=False):
                    found.append(Entry(file.stat().st_mtime, file.path, file.stat().st_size))
    return sorted(found)


def _remove(entry: Entry) -> bool:
    try:
        os.remove(entry.path)
    except OSError:
        return False
    return True


def trim(limit: int) -> None:
    """Removes abandoned drafts, and the oldest kernels beyond `limit` bytes. Tuning results are small and dear."""
    present = entries()
    excess = sum(entry.size for entry in present) - limit
    for entry in present:
        abandoned = entry.path.endswith(DRAFT) and entry.used < time.time() - _ABANDONED_SECONDS
        if (abandoned or (excess > 0 and entry.path.endswith(KERNEL))) and _remove(entry):
            excess -= entry.size


cache = Cache()


def clear_cache() -> int:
    """Removes the stored kernels and tuning results, and no other file. Returns how many went."""
    cache.memory.clear()
    return sum(map(_remove, entries()))


def disable_cache() -> None:
    """Makes every later compilation in this process start afresh, and store nothing."""
    cache.enabled = False


def enable_cache() -> None:
    cache.enabled = True
