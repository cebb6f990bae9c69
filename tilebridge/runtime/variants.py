"""A program under one set of guards, ready to run on one device: compiled and loaded, or lowered for a simulator."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tilebridge.core import forks
from tilebridge.core.errors import ResourceError, Span
from tilebridge.core.ir import Buffer, Guards, Note
from tilebridge.core.target import Target
from tilebridge.plugins import registry
from tilebridge.plugins.devices import Device, Function, Launch, Launcher, TensorMap
from tilebridge.runtime.arrays import footprint, host_run
from tilebridge.runtime.artifacts import Artifact
from tilebridge.runtime.compiler import Compiler, required
from tilebridge.runtime.destinations import SIMULATED, Destination, resolve
from tilebridge.runtime.signature import Signature, slots_of

if TYPE_CHECKING:
    from tilebridge.runtime.transport import Job

_loaded: weakref.WeakKeyDictionary[Artifact, dict[Device, Sequence[Launcher]]] = weakref.WeakKeyDictionary()


class Variant:
    """Runs a binary. Each step is taken when it is first needed."""

    def __init__(
        self,
        compiler: Compiler | None,
        signature: Signature,
        destination: Destination,
        guards: Guards,
        device: Device | None,
    ) -> None:
        """With no compiler, it must `adopt` an artifact."""
        self._compiler = compiler
        self.signature = signature
        self.destination = destination
        self.target = destination.target
        self.guards = guards
        self.device = device
        self.hardware = device.target if device else self.target
        self._launchers: Sequence[Launcher] = ()

    @property
    def compiler(self) -> Compiler:
        assert self._compiler
        return self._compiler

    @property
    def artifact(self) -> Artifact:
        # Not a cached_property, which before Python 3.12 lets only one thread compile at a time.
        if "_artifact" not in vars(self):
            self._artifact = self.compiler.build(self.target, self.guards, self.hardware)
        return self._artifact

    def job(self) -> Job:
        """The work behind `artifact`, for an executor. `adopt` takes its result."""
        from tilebridge.runtime.transport import Job, Parcel

        return Job(Parcel(self.compiler.program), self.compiler.options, self.target, self.guards, self.hardware)

    def adopt(self, artifact: Artifact) -> None:
        self._artifact = artifact

    @property
    def source(self) -> str:
        return self.artifact.source

    @property
    def notes(self) -> Sequence[Note]:
        return self.artifact.notes

    def resources(self) -> list[tuple[str, int, int, Function | None]]:
        """Each kernel's name, threads, shared bytes, and what the device's compiler reported."""
        pairs = zip(self.artifact.kernels, self.artifact.binary.functions, strict=True)
        return [(plan.name, plan.entry.threads, plan.entry.shared_bytes, function) for plan, function in pairs]

    @forks.shielded()
    def _load(self) -> Sequence[Launcher]:
        assert self.device
        artifact, device = self.artifact, self.device
        loaded = _loaded.setdefault(artifact, {})
        if device not in loaded:
            entries = [plan.entry for plan in artifact.kernels]
            image = artifact.binary.image
            loaded[device] = required("tilebridge_load", self.target, device=device, image=image, entries=entries)
        return loaded[device]

    def bind(self, slots: Sequence[Any]) -> Launch:
        """The launches of one call."""
        launches = []
        self._launchers = self._launchers or self._load()
        for plan, launcher in zip(self.artifact.kernels, self._launchers, strict=True):
            x, y, z = plan.grid.function(slots)
            if x < 1 or y < 1 or z < 1:
                continue
            _check_grid((x, y, z), self.target, plan.span)
            arguments = [slots[slot] for slot in plan.slots]
            for each in plan.maps:
                extents, rank = each.extents.function(slots), len(each.box)
                arguments[each.position] = TensorMap(
                    arguments[each.position], each.dtype, extents[:rank], extents[rank:], each.box, each.swizzle
                )
            launches.append(launcher((x, y, z), arguments))
        return launches[0] if len(launches) == 1 else functools.partial(_in_order, launches)


class SimulatedVariant(Variant):
    """Runs the lowered kernels on the host. It needs no device compiler unless asked for its `artifact`."""

    reasons: tuple[Note, ...] = ()
    """Why it stands in for the target that was asked for."""

    @property
    def source(self) -> str:
        return self.compiler.source(self.target, self.guards)

    @property
    def notes(self) -> Sequence[Note]:
        return (*self.reasons, *self.compiler.lower(self.target, self.guards).notes)

    def resources(self) -> list[tuple[str, int, int, Function | None]]:
        kernels = self.compiler.lower(self.target, self.guards).kernels
        return [(kernel.name, kernel.threads, kernel.shared_bytes, None) for kernel in kernels]

    @forks.shielded()
    def bind(self, slots: Sequence[Any]) -> Launch:
        lowered = self.compiler.lower(self.target, self.guards)
        interpreter = registry.interpreter(self.destination.interpreter)
        assert interpreter
        values = {holder: slots[slot] for holder, slot in slots_of(lowered.program).items()}
        for holder, param in zip(values, (*self.signature.parameters, *self.signature.scratch), strict=False):
            if isinstance(holder, Buffer):
                values[holder] = host_run(slots[param.slot], footprint(*param.layout(slots)), param.dtype)
        return forks.shielded()(lambda _: interpreter(self.target, lowered, values))


def make_variant(
    compiler: Compiler, signature: Signature, destination: Destination, guards: Guards, device: Device | None
) -> Variant:
    """A program that a host target cannot run natively goes to the simulator."""
    if destination.interpreter:
        return SimulatedVariant(compiler, signature, destination, guards, device)
    obstacle = registry.hook.tilebridge_obstacle(target=destination.target, program=compiler.program)
    if obstacle is None:
        return Variant(compiler, signature, destination, guards, device)
    variant = SimulatedVariant(compiler, signature, resolve(SIMULATED), guards, device)
    variant.reasons = (obstacle,)
    return variant


def _in_order(launches: Sequence[Launch], stream: int) -> None:
    for launch in launches:
        launch(stream)


def _check_grid(grid: tuple[int, int, int], target: Target, span: Span | None) -> None:
    limit = target.max_grid
    if grid[0] > limit[0] or grid[1] > limit[1] or grid[2] > limit[2]:
        hint = "Put the longest axis first, or give each block more work."
        raise ResourceError(f"a grid of {grid} blocks exceeds the {limit} of {target.name}", span, hint)
