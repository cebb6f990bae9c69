"""Makes `sim:TARGET` a target for every GPU target."""

from __future__ import annotations

from collections.abc import Mapping

from tilebridge.backends.sim.launch import run
from tilebridge.core.ir import Buffer, Lowered, Var
from tilebridge.core.ir.ops import Array
from tilebridge.core.target import Target
from tilebridge.plugins import registry
from tilebridge.plugins.devices import Interpreter
from tilebridge.plugins.hooks import hookimpl


def interpret(target: Target, lowered: Lowered, values: Mapping[Buffer | Var, Array | int | float]) -> None:
    models = registry.hook.tilebridge_instruction_models(target=target) or {}
    for kernel in lowered.kernels:
        scalars = {key: values[key] for key in values if not isinstance(key, Buffer)}
        arguments = {own: values[origin] for own, origin in kernel.origins.items() if origin in values}
        run(kernel, target, dict([*scalars.items(), *arguments.items()]), models)


@hookimpl
def tilebridge_interpreter(backend: str) -> Interpreter | None:
    return interpret if backend == "sim" else None
