"""The hooks through which every frontend, pass and backend, built in or not, joins the compiler.

A plugin is a module or object whose functions carry `@hookimpl`, named by an entry point of the group `tilebridge`.
A hook that takes a target answers None for another backend's. Hooks are called once per target or kernel, never per
node.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import pluggy

if TYPE_CHECKING:
    from tilebridge.core.copy_engines import CopyEngine
    from tilebridge.core.matrix_units import MatrixUnit
    from tilebridge.plugins.simulation import Model

    from tilebridge.core.ir import Instruction, Kernel, Lowered, Program
    from tilebridge.core.options import Options
    from tilebridge.core.passes.interface import Pass
    from tilebridge.core.target import AtomicRule, ShuffleRule, Target

hookspec = pluggy.HookspecMarker("tilebridge")
hookimpl = pluggy.HookimplMarker("tilebridge")


@hookspec
def tilebridge_targets() -> Sequence[Target]:
    """The targets that this backend compiles for. Needs no device."""


@hookspec(firstresult=True)
def tilebridge_emit(target: Target, lowered: Lowered, options: Options) -> str | None:
    """One source file with a function for each kernel. It must handle a block barrier and 32-bit compare-and-swap."""


@hookspec(firstresult=True)
def tilebridge_atomics(target: Target) -> Sequence[AtomicRule] | None:
    """The atomics that the target has. The others become loops on compare-and-swap."""


@hookspec(firstresult=True)
def tilebridge_shuffles(target: Target) -> Sequence[ShuffleRule] | None:
    """The lane exchanges that the target has. Without them, values cross lanes through shared memory."""


@hookspec(firstresult=True)
def tilebridge_copy_engines(target: Target) -> Sequence[CopyEngine] | None:
    """Faster ways to move tiles than a loop of vector accesses."""


@hookspec(firstresult=True)
def tilebridge_matrix_units(target: Target) -> Sequence[MatrixUnit] | None:
    """Matrix instructions, best first. Without them, a GEMM is multiply-add loops."""


@hookspec(firstresult=True)
def tilebridge_instruction_models(target: Target) -> dict[type[Instruction], Model] | None:
    """What each of the backend's instructions does, for the simulator."""


@hookspec
def tilebridge_passes(target: Target) -> Sequence[Pass]:
    """Extra passes. Their phases and constraints order them, not their registration."""


@hookspec(firstresult=True)
def tilebridge_frontend(source: object) -> Program | None:
    """The tile IR of a source object, if it is of this frontend's kind."""


@hookspec
def tilebridge_after_pass(name: str, kernel: Kernel, seconds: float) -> None:
    """Observes the result of each pass."""
