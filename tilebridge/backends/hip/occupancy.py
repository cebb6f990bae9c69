"""Asks LLVM to leave registers for as many blocks as could share a unit."""

from __future__ import annotations

from tilebridge.backends.hip.targets import SIMDS, is_cdna
from tilebridge.core import occupancy
from tilebridge.core.ir import Gemm, Kernel, walk
from tilebridge.core.passes.context import Context


def choose_occupancy(kernel: Kernel, context: Context) -> Kernel:
    """Needs shared memory allocated. Unasked, LLVM starts all of a GEMM's reads at once, in too many registers."""
    target = context.target
    if any(isinstance(stmt, Gemm) for stmt in walk.statements(kernel.body)):
        needed = occupancy.registers_needed(kernel.body, context)
        most = SIMDS * (8 if is_cdna(target) else 16) // -(-kernel.threads // target.lanes)
        fitting = (
            count
            for count in range(most, 1, -1)
            if context.shared_bytes <= occupancy.shared_share(count, context)
            and needed <= occupancy.registers_at_launch(kernel.threads, count, target)
        )
        context.resident_blocks = next(fitting, None)
    return kernel
