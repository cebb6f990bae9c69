"""The instructions that lowering uses, each with its operands in order."""

from __future__ import annotations

from dataclasses import dataclass

from tilebridge.core.ir import DType, Instruction


@dataclass(frozen=True)
class MatrixProduct(Instruction):
    """An MFMA or WMMA instruction: `D += A @ B`, with D square. Operands: D (updated), A and B, all local runs.

    Lane `size * group + line` holds `held` values of row `line` of A and of column `line` of B, and some of column
    `line` of D. On gfx1100 both groups must hold the same A and B; elsewhere they hold different parts of the depth.
    """

    builtin: str
    """Clang's name for it, after `__builtin_amdgcn_`."""
    size: int
    depth: int
    held: int
    a: DType
    b: DType
    d: DType
    rows_together: int
    """How many neighbouring rows of D a group holds before the next group's turn."""


@dataclass(frozen=True)
class JoinHalves(Instruction):
    """Gives lanes `i` and `i + 16` the values of both, those of `i` first. Operands: the result and the own values."""


@dataclass(frozen=True)
class DirectLoad(Instruction):
    """`global_load_lds`: copies `size` bytes for each lane, with no register between.

    Operands: where lane 0 of the wave writes in shared memory, and this lane's source. Lane `i` writes `i * size` bytes
    further on.
    """

    size: int


@dataclass(frozen=True)
class WaitForLoads(Instruction):
    """`s_waitcnt vmcnt(0)`: the wave's direct loads have landed."""
