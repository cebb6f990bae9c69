"""Takes one program through lowering, emission and the device's compiler, for any target and guards."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import json
from typing import Any

from tilebridge.core import forks
from tilebridge.core.errors import ProgramError, TargetError
from tilebridge.core.ir import Guards, Kernel, Lowered, Program
from tilebridge.core.ir.walk import buffers, statements
from tilebridge.core.options import Options
from tilebridge.core.target import Target
from tilebridge.plugins import registry
from tilebridge.runtime.artifacts import Artifact
from tilebridge.runtime.cache import cache

# The passes are Python and gain nothing from threads. The device's compiler runs outside this lock.
_passes_lock = forks.lock()


def to_program(source: object) -> Program:
    program = source if isinstance(source, Program) else registry.ask_frontends("tilebridge_frontend", source=source)
    if not isinstance(program, Program):
        hint = "Pass a @T.prim_func. A function under @tilebridge.jit must return one, or take tensors itself."
        broken = "".join(f"\nThe plugin {name!r} failed: {why}" for name, why in registry.failures.items())
        raise ProgramError(f"no frontend takes a {type(source).__name__} as a kernel", hint=hint + broken)
    return program


def required(hook: str, target: Target, /, **arguments: object) -> Any:
    """The answer to a hook that a backend cannot do without."""
    answer = getattr(registry.hook, hook)(**arguments)
    if answer is None:
        raise TargetError(f"the backend {target.backend} does not implement {hook} for {target.name}")
    return answer


class Compiler:
    def __init__(self, program: Program, options: Options) -> None:
        self.program = program
        self.options = options
        self._lowered: dict[tuple[Target, Guards], Lowered] = {}

    def lower(self, target: Target, guards: Guards) -> Lowered:
        with forks.shielded(), _passes_lock:
            if (target, guards) not in self._lowered:
                machine, hook = registry.machine(target), registry.hook
                lowered = hook.tilebridge_lower(
                    target=target, program=self.program, options=self.options, guards=guards
                )
                if lowered is None:
                    from tilebridge.core.lowering import lower

                    passes = registry.passes(target)
                    lowered = lower(self.program, machine, self.options, guards, passes, _observe)
                self._lowered[target, guards] = lowered
            return self._lowered[target, guards]

    def source(self, target: Target, guards: Guards) -> str:
        with forks.shielded(), _passes_lock:
            lowered = self.lower(target, guards)
            return str(required("tilebridge_emit", target, target=target, lowered=lowered, options=self.options))

    @forks.shielded()
    def build(self, target: Target, guards: Guards, hardware: Target) -> Artifact:
        """The code for `target`, compiled for `hardware`, which is the same or one that also runs it."""
        key = self._key(target, guards, hardware)
        artifact = cache.get(key)
        if artifact is None:
            source, lowered = self.source(target, guards), self.lower(target, guards)
            binary = required(
                "tilebridge_compile", target, target=hardware, source=source, lowered=lowered, options=self.options
            )
            artifact = Artifact.of(lowered, source, binary)
            cache.put(key, artifact)
        return artifact

    @functools.cached_property
    def text(self) -> str:
        from tilebridge.core.printer import print_program

        return print_program(self.program)

    @functools.cached_property
    def _identity(self) -> list[object]:
        """Notes and messages point into the user's source, so positions count as well as meaning."""
        program = self.program
        body = [stmt for kernel in program.kernels for stmt in kernel.body]
        placed: list[Any] = [program, *program.kernels, *program.tensors, *statements(body), *buffers(body)]
        return [self.text, [var.name for var in program.sizes], [repr(each.span) for each in placed]]

    def _key(self, target: Target, guards: Guards, hardware: Target) -> str:
        plugins = registry.fingerprint(target)
        toolchain = registry.hook.tilebridge_toolchain(target=hardware)
        text = json.dumps(
            [self._identity, target, hardware, self.options, guards, toolchain, plugins], default=_canonical
        )
        return hashlib.sha256(text.encode()).hexdigest()


def _canonical(value: Any) -> object:
    if isinstance(value, frozenset):
        return sorted(value)
    return [getattr(value, field.name) for field in dataclasses.fields(value)]


def _observe(name: str, kernel: Kernel, seconds: float) -> None:
    registry.hook.tilebridge_after_pass(name=name, kernel=kernel, seconds=seconds)
