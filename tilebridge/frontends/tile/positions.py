"""Where the user's code stands now, read from the interpreter's stack. This also works inside plain helpers."""

from __future__ import annotations

import dis
import functools
import linecache
import sys
import traceback
from types import CodeType, FrameType

from tilebridge.core.errors import ProgramError, Span, TileError, UnsupportedError

_OURS = (
    *(f"tilebridge.{name}" for name in ("frontends.tile.", "language", "layout", "core.", "compat.")),
    "contextlib",
)


def _is_ours(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(_OURS)


@functools.lru_cache(maxsize=256)
def _positions(code: CodeType, identity: int) -> list[tuple[int | None, ...]]:
    """Code objects from different files can be equal, so `identity` is part of the key."""
    return list(code.co_positions())


def span_of(file: str, line: int, last_line: int | None, column: int | None, end_column: int | None) -> Span:
    """Python's columns count bytes of UTF-8. A construct of several lines is marked to the end of its first."""
    text = linecache.getline(file, line).rstrip().encode()
    if column is None or end_column is None or not text:
        return Span(file, line)
    start, end = text[:column], text[:end_column] if last_line == line else text
    return Span(file, line, len(start.decode(errors="ignore")), len(end.decode(errors="ignore")))


def _span_at(code: CodeType, offset: int) -> Span:
    line, last_line, column, end_column = _positions(code, id(code))[offset // 2]
    return span_of(code.co_filename, line or code.co_firstlineno, last_line, column, end_column)


def here() -> Span:
    frame = sys._getframe(1)
    while _is_ours(frame) and frame.f_back is not None:
        frame = frame.f_back
    return _span_at(frame.f_code, frame.f_lasti)


def invalid(message: str, hint: str) -> TileError:
    return ProgramError(message, here(), hint)


def unsupported(message: str, hint: str) -> TileError:
    return UnsupportedError(message, here(), hint)


def explain(error: Exception) -> TileError | None:
    """A Python error from tracing, placed at the user's line. None for one that the user's own code raised."""
    entry, last = error.__traceback__, None
    while entry is not None:
        last = last if _is_ours(entry.tb_frame) else entry
        entry = entry.tb_next
    if last is None or last.tb_frame.f_code.co_code[last.tb_lasti] == dis.opmap["RAISE_VARARGS"]:
        return None
    message = traceback.format_exception_only(error)[0].strip()
    hint = "Python raised this while it traced the kernel. Correct the marked expression."
    return ProgramError(message, _span_at(last.tb_frame.f_code, last.tb_lasti), hint)
