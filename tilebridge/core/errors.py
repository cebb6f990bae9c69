"""Source positions and the errors that point at them.

Every error that bad input can cause is a `TileError`. Anything else that escapes is a bug in the compiler.
"""

from __future__ import annotations

import linecache
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Span:
    """A place in the user's source. Columns count characters from 0; an end of 0 means the whole line."""

    file: str
    line: int
    column: int = 0
    end_column: int = 0

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.line).rstrip()

    def excerpt(self) -> str:
        """The position, the source line and a row of carets under the offending part."""
        text = self.text
        if not text:
            return f"  --> {self}"
        start = self.column if self.end_column else len(text) - len(text.lstrip())
        end = min(self.end_column or len(text), len(text))
        indent = "".join(c if c == "\t" else " " for c in text[:start])
        margin = " " * len(str(self.line))
        return f"  --> {self}\n{self.line} | {text}\n{margin} | {indent}{'^' * max(end - start, 1)}"


class TileError(Exception):
    """What went wrong, where in the user's source, and a way out."""

    def __init__(self, message: str, span: Span | None = None, hint: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.span = span
        self.hint = hint

    def __str__(self) -> str:
        return "\n".join(part for part in (self.message, self.span and self.span.excerpt(), self.hint) if part)


class ProgramError(TileError):
    """The kernel's source has no meaning: a shape mismatch, a wrong dtype, a misplaced statement."""


class UnsupportedError(TileError):
    """The kernel has a meaning that this target, or the compiler, cannot provide."""


class ResourceError(TileError):
    """The kernel needs more shared memory, threads or other resources than there are."""


class ArgumentError(TileError):
    """A call passed something that the kernel's signature does not allow."""


class TargetError(TileError):
    """A target is unknown, or lacks its extra, its driver or a device."""


class InternalError(TileError):
    """The compiler or a plugin broke one of its own invariants."""
