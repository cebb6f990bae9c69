"""One run of NVRTC. Its assembler serves one thread at a time, so large sources that overlap go to other processes.

Such a process runs this file as a script, which is why it imports nothing of ours.
"""

from __future__ import annotations

import contextlib
import marshal
import os
import subprocess
import sys
import threading
from typing import Any, NamedTuple

_WORTH_A_PROCESS = 8000
"""Characters of source. Starting a process costs about as much as compiling a small kernel twice."""
_FEWEST_CORES = 4
_in_use = threading.Lock()


class Outcome(NamedTuple):
    failure: str
    """The name of NVRTC's status, or empty."""
    log: bytes = b""
    cubin: bytes = b""
    ptx: bytes = b""


def run(api: Any, source: bytes, flags: list[bytes]) -> Outcome:
    """`api` is `cuda.bindings.nvrtc`."""
    if len(source) < _WORTH_A_PROCESS or (os.cpu_count() or 1) < _FEWEST_CORES:
        return _here(api, source, flags)
    if not _in_use.acquire(blocking=False):
        return _elsewhere(api, source, flags) or _here(api, source, flags)
    try:
        return _here(api, source, flags)
    finally:
        _in_use.release()


def _here(api: Any, source: bytes, flags: list[bytes]) -> Outcome:
    status, program = api.nvrtcCreateProgram(source, b"kernel.cu", 0, [], [])
    if status:
        return Outcome(status.name)
    try:
        (status,) = api.nvrtcCompileProgram(program, len(flags), flags)
        outputs = []
        for kind in ("ProgramLog",) if status else ("ProgramLog", "CUBIN", "PTX"):
            sized, size = getattr(api, f"nvrtcGet{kind}Size")(program)
            buffer = bytearray(0 if sized else size)
            (copied,) = getattr(api, f"nvrtcGet{kind}")(program, buffer) if buffer else (sized,)
            status = status or copied
            outputs.append(bytes(buffer))
        return Outcome(status.name if status else "", *outputs)
    finally:
        api.nvrtcDestroyProgram(program)


def _elsewhere(api: Any, source: bytes, flags: list[bytes]) -> Outcome | None:
    """None if no process can be had, or it finds another release of NVRTC than ours."""
    if not os.path.basename(sys.executable or "").startswith("python"):
        return None  # An application that embeds Python names itself there.
    request = marshal.dumps(([*map(str, sys.path)], source, flags))
    with contextlib.suppress(OSError, subprocess.CalledProcessError, EOFError, ValueError, TypeError):
        done = subprocess.run([sys.executable, "-P", __file__], input=request, capture_output=True, check=True)
        version, outcome = marshal.loads(done.stdout)
        if version == api.nvrtcVersion()[1:]:
            return Outcome(*outcome)
    return None


if __name__ == "__main__":
    sys.path[:], *job = marshal.load(sys.stdin.buffer)
    from cuda.bindings import nvrtc

    marshal.dump((nvrtc.nvrtcVersion()[1:], tuple(_here(nvrtc, *job))), sys.stdout.buffer)
