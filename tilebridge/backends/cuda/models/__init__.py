"""What each PTX instruction does, for the simulator.

The models follow the PTX ISA, whose sections they name, and share no layout code with the lowering that they check.
"""

from __future__ import annotations

from tilebridge.backends.cuda.models import copies, matrices, mbarriers, warpgroups
from tilebridge.core.ir import Instruction
from tilebridge.core.target import Target
from tilebridge.plugins.simulation import Model


def models(target: Target) -> dict[type[Instruction], Model]:
    return {**matrices.MODELS, **warpgroups.MODELS, **mbarriers.MODELS, **copies.MODELS}
