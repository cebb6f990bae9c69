"""What the compiler can say of kernels without running them."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Sequence

from tilebridge.core.errors import TargetError
from tilebridge.runtime.kernel import JITKernel

# An indented line that starts with a word or a predicate. That leaves out labels, directives, comments and metadata.
_INSTRUCTION = re.compile(r"^[ \t]+(?:@!?%?\w+[ \t]+)?[a-z][\w.:]*(?<!:)(?:;|[ \t]|$)", re.MULTILINE)


def figures(kernels: Sequence[JITKernel], from_binaries: bool) -> dict[str, int]:
    """The most of each resource that one of the kernels takes, and the instructions of them all."""
    plans = [plan for kernel in kernels for plan in kernel.variant.resources()]
    found = {"threads": max(plan[1] for plan in plans), "shared_bytes": max(plan[2] for plan in plans)}
    if not from_binaries:
        return found
    # A simulated target need not have its device's compiler installed.
    with contextlib.suppress(TargetError):
        binaries = [kernel.variant.artifact.binary for kernel in kernels]
        for name in ("registers", "spilled_bytes"):
            values = [getattr(function, name) for binary in binaries for function in binary.functions]
            if None not in values:
                found[name] = max(values)
        if count := sum(len(_INSTRUCTION.findall(binary.assembly)) for binary in binaries):
            found["instructions"] = count
    return found
