"""TileLang's names that have no effect here, and those that are refused."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable

from tilebridge.core.errors import UnsupportedError
from tilebridge.frontends.tile.positions import here

_SCHEDULED = "The compiler schedules copies, matrix instructions and waits itself: use T.copy, T.gemm and T.Pipelined."
_WAYS_OUT = {
    r"alloc_(cluster_)?barrier|m?barrier_\w+|tma_\w+|\w*wgmma\w*|warpgroup_\w+|fence_proxy_async|ws|WS\w+|ptx_\w+"
    r"|tcgen05_\w+|alloc_tmem|async_copy|cp_async\w+|shuffle_elect|gemm_\w+|\w*[Cc]luster\w*|clc_\w+": _SCHEDULED,
    r"call_\w+|import_source|access_ptr|address_of|CUDASourceCodeKernel": "Write the function as a @T.macro.",
    r"ptr|handle|make_tensor\w*|match_buffer": "Declare the parameter with T.Tensor or T.StridedTensor.",
    r"alloc_reducer|finalize_reducer|reducer_\w+|comm_reducer": "Use T.reduce_sum and its like, or T.fold.",
    r"Persistent\w*": "Launch one block for each tile. The compiler makes blocks persistent where that is legal.",
    r"sync_grid": "End the kernel there, and go on in a second T.Kernel.",
    r"If|Then|Else|While": "Use Python's own `if` and `while`.",
    r"activemask": "Use T.ballot_sync with the mask of the lanes that take part.",
    r"rng_\w+": "Pass the random numbers in a tensor.",
    r"(ld|st)[gs]\d+|__ldg": "Index the buffer in a T.vectorized loop, or use T.copy.",
    r"(c2d_)?im2col|transpose|dp4a|annotate_safe_value": "Write it element by element in a T.Parallel loop.",
    r"ieee_\w+": "Use the plain operator: it is exact unless fast math is on.",
    r"annotate_(pass_configs|compile_flags)": "Pass them to tilebridge.jit.",
    r"(b|t)?float\d\w+|u?int\d\w*": "Use a scalar dtype of at least 8 bits, and unpack narrower ones with shifts.",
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
