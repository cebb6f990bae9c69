"""What `launch` and the compiled code agree on: a block of 64-bit words for each launch, and the image's format."""

from __future__ import annotations

import dataclasses
import enum
import json
from typing import NamedTuple

from tilebridge.core.errors import Span


class Word(enum.IntEnum):
    """The two counters have cache lines of their own."""

    NEXT = 0
    """The first block that no core has claimed."""
    DONE = 8
    KERNEL = 16
    BLOCKS = 17
    CHUNK = 18
    """How many blocks a core claims at once."""
    WIDTH = 19
    HEIGHT = 20
    PRINTER = 21
    """`void (i64 site, ptr values)`."""
    FAULT = 22
    """One more than the site of an assertion that failed, or 0."""
    ARGUMENTS = 23
    """The first of them. An integer has 64 bits, and a float is a float64."""


class Site(NamedTuple):
    """A print or an assertion. A part is a text, or the `struct` code of a value."""

    parts: tuple[tuple[bool, str], ...]
    """Whether each is a text, and the text or code."""
    span: Span | None


def encode_image(sites: list[Site], assembly: str) -> bytes:
    plain = [(site.parts, site.span and dataclasses.astuple(site.span)) for site in sites]
    return f"{json.dumps(plain)}\n{assembly}".encode()


def decode_image(image: bytes) -> tuple[list[Site], str]:
    head, _, assembly = image.decode().partition("\n")
    return [Site(parts, span and Span(*span)) for parts, span in json.loads(head)], assembly
