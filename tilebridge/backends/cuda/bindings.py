"""The optional modules of cuda-bindings, imported on first need."""

from __future__ import annotations

import functools
import importlib
from typing import Any

from tilebridge.core.errors import TargetError

INSTALL = "Install the extra: pip install 'tilebridge[cuda]'."


@functools.cache
def module(name: str) -> Any:
    try:
        return importlib.import_module(f"cuda.bindings.{name}")
    except ImportError as error:
        raise TargetError(f"CUDA targets need cuda-bindings and NVRTC ({error})", hint=INSTALL) from error
