"""The demo's Triton kernel. Importing this needs Triton."""

# mypy: ignore-errors

import triton
import triton.language as tl


@triton.jit
def axpy(x, y, out, factor, n, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < n
    tl.store(out + offsets, factor * tl.load(x + offsets, inside) + tl.load(y + offsets, inside), inside)
