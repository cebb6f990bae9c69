"""The 8-bit float dtypes, by the name of their format."""

from __future__ import annotations

from typing import Any

from tilebridge.frontends.tile.dtypes import dtype
from tilebridge.frontends.tile.positions import invalid

_FORMATS = {"e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2"}


def determine_fp8_type(fp8_format: str = "e4m3", device: object = None) -> dtype:
    """The OCP dtype of that format. It is the same on every device, since the host never decides what is compiled."""
    if fp8_format not in _FORMATS:
        raise invalid(f"there is no 8-bit float format {fp8_format!r}", f"Use {' or '.join(_FORMATS)}.")
    return dtype(_FORMATS[fp8_format])


def determine_torch_fp8_type(fp8_format: str = "e4m3", device: object = None) -> Any:
    return determine_fp8_type(fp8_format).as_torch()
