"""TileLang's names that have no effect here, and those that are refused."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable

from tilebridge.core.errors import UnsupportedError
from tilebridge.frontends.tile.positions import here

_WAYS_OUT = {
    r"tma_\w+|\w*wgmma\w*|ptx_\w+|tcgen05_\w+|alloc_tmem|\w*gemm_\w+|\w*Emitter|mfma\w*": (
        "The compiler chooses copy and matrix instructions itself: use T.copy, T.gemm and T.Pipelined."
    ),
    r"\w*[Cc]luster\w*|clc_\w+": "Launch single blocks, and exchange data through tensors.",
    r"call_\w+|CUDASourceCodeKernel": "Write the function as a @T.macro, or use T.call_extern.",
    r"PersistentTileScheduler": "Loop over the tiles with T.Persistent.",
    r"If|Then|Else|While": "Use Python's own `if` and `while`.",
    r"activemask": "Use T.ballot_sync with the mask of the lanes that take part.",
    r"ieee_\w+": "Use the plain operator: it is exact unless fast math is on.",
    r"(b|t)?float\d\w+|u?int\d\w*": "Use a dtype that docs/language.md lists, and unpack others with shifts.",
}


class UnbuiltName(UnsupportedError, AttributeError):
    """Also an `AttributeError`, so that `hasattr` can probe for a name."""


def refuse(prefix: str, name: str, known: Iterable[str]) -> UnbuiltName:
    for pattern, way_out in _WAYS_OUT.items():
        if re.fullmatch(pattern, name):
            return UnbuiltName(f"{prefix}.{name} is not supported", here(), way_out)
    close = difflib.get_close_matches(name, list(known), n=1, cutoff=0.8)
    hint = f"Did you mean {prefix}.{close[0]}?" if close else "docs/language.md lists what the language has."
    return UnbuiltName(f"{prefix}.{name} is not supported", here(), hint)


def hint(*args: object, **keywords: object) -> None:
    """A tuning hint that this compiler has no use for."""
