"""The hooks through which every frontend, pass and backend, built in or not, joins the compiler.

A plugin is a module or object whose functions carry `@hookimpl`, named by an entry point of the group `tilebridge`.
It declares `tilebridge_interface = 1`, and its hooks may leave out parameters. A plugin that has targets hears only of
its own. Hooks are called once per target or kernel, never per node. A backend needs targets, emit, compile and load.

The entry point's name says when it is imported: `backend.NAME` when a target of the backend NAME is wanted,
`frontend.NAME` when no frontend imported so far accepts a source, and any other before the first compilation.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import pluggy

if TYPE_CHECKING:
    from tilebridge.core.copy_engines import CopyEngine
    from tilebridge.core.ir import Guards, Instruction, Kernel, Lowered, Note, Program
    from tilebridge.core.matrix_units import MatrixUnit
    from tilebridge.core.options import Options
    from tilebridge.core.passes.interface import Pass
    from tilebridge.core.target import AtomicRule, ShuffleRule, Target
    from tilebridge.plugins.devices import Binary, Device, Entry, Interpreter, Launcher, Memory, Timer
    from tilebridge.plugins.simulation import Model
    from tilebridge.plugins.templates import Template

INTERFACE = 1
"""The version of these hooks and of the names in `sdk`. It rises with any change that could break a plugin."""

hookspec = pluggy.HookspecMarker("tilebridge")
hookimpl = pluggy.HookimplMarker("tilebridge")


@hookspec
def tilebridge_targets() -> Sequence[Target]:
    """The targets that this backend compiles for. Needs no device."""


@hookspec(firstresult=True)
def tilebridge_devices(backend: str) -> Sequence[Device] | None:
    """The devices present. Raises a `TargetError` that names the cause where a library or the driver is missing.

    Without it, each target has one device, which works on host arrays.
    """


@hookspec(firstresult=True)
def tilebridge_lower(target: Target, program: Program, options: Options, guards: Guards) -> Lowered | None:
    """Replaces the core's lowering, for a machine with no threads of its own. The bodies may stay at tile level."""


@hookspec(firstresult=True)
def tilebridge_obstacle(target: Target, program: Program) -> Note | None:
    """Why a target that works on host arrays cannot run this program. It then runs on the simulator."""


@hookspec(firstresult=True)
def tilebridge_emit(target: Target, lowered: Lowered, options: Options) -> str | None:
    """One source file with a function for each kernel. It must handle a block barrier and 32-bit compare-and-swap."""


@hookspec(firstresult=True)
def tilebridge_compile(target: Target, source: str, lowered: Lowered, options: Options) -> Binary | None:
    """The binary of emitted source. Needs no device. The source may be that of a target in `Device.also_runs`."""


@hookspec(firstresult=True)
def tilebridge_toolchain(target: Target) -> str | None:
    """The versions of whatever `tilebridge_compile` calls. They go into the cache key."""


@hookspec(firstresult=True)
def tilebridge_load(device: Device, image: bytes, entries: Sequence[Entry]) -> Sequence[Launcher] | None:
    """Puts a binary on a device, and gives a launcher for each entry."""


@hookspec(firstresult=True)
def tilebridge_memory(device: Device) -> Memory | None:
    """Allocation and copies. A device that works on host arrays needs none."""


@hookspec(firstresult=True)
def tilebridge_timer(device: Device) -> Timer | None:
    """The device's clock. Without it, launches are taken to be synchronous and the host's clock is used."""


@hookspec(firstresult=True)
def tilebridge_interpreter(backend: str) -> Interpreter | None:
    """Makes `BACKEND:TARGET` a target for every other target, as in `sim:cuda:sm_90a`. It needs no other hook."""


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


@hookspec(firstresult=True)
def tilebridge_template(function: Callable[..., object]) -> Template | None:
    """The template of a function under `jit`, if it is of this frontend's kind and not a factory of programs.

    It imports no `frontend.NAME` of another package, so give a plugin that has it any other name.
    """


@hookspec
def tilebridge_after_pass(name: str, kernel: Kernel, seconds: float) -> None:
    """Observes the result of each pass."""
