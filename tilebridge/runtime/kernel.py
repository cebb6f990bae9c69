"""A compiled kernel, as users hold it."""

from __future__ import annotations

import dataclasses
import itertools
import operator
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tilebridge.core.errors import ArgumentError, ProgramError
from tilebridge.core.ir import Buffer, Guards, Note, Program
from tilebridge.core.options import Options
from tilebridge.plugins.devices import Device, Function
from tilebridge.runtime import destinations
from tilebridge.runtime.compiler import Compiler, to_program
from tilebridge.runtime.destinations import Destination
from tilebridge.runtime.dispatch import Dispatcher
from tilebridge.runtime.pass_configs import to_options
from tilebridge.runtime.signature import Signature
from tilebridge.runtime.variants import SimulatedVariant, Variant

if TYPE_CHECKING:
    from tilebridge.runtime.profiler import Profiler, TensorSupplyType


class JITKernel:
    """Call it with the program's inputs. It returns None, the one output, or a list of the outputs.

    The source, the assembly and the explanation are those of the variant chosen for the latest new kind of call. Before
    any call they are those for aligned, disjoint tensors whose rows are multiples of 16 elements.
    """

    def __init__(self, program: Program, target: str | None, options: Options) -> None:
        self.program = program
        self.target = destinations.requested(target)
        self.options = options
        self.signature = Signature(program)
        self._compiler = Compiler(program, options)
        self._variants: dict[tuple[Destination, Guards, Device | None], Variant] = {}
        self._latest: Variant | None = None
        self._dispatcher = Dispatcher(self.signature, self.target, self._variant)
        self._call = self._dispatcher.call

    if TYPE_CHECKING:

        def __call__(self, *arguments: object, **named: object) -> Any: ...

    else:
        # Python calls what this property returns, which saves a frame at each launch.
        __call__ = property(operator.attrgetter("_call"))

    def __repr__(self) -> str:
        return f"<JITKernel {self.signature} for {self.target or 'the device of its arguments'}>"

    def _variant(self, destination: Destination, guards: Guards, device: Device | None) -> Variant:
        kind = SimulatedVariant if destination.interpreter else Variant
        new = kind(self._compiler, self.signature, destination, guards, device)
        self._latest = self._variants.setdefault((destination, guards, device), new)
        return self._latest

    @property
    def variant(self) -> Variant:
        guards = Guards(self.signature.likely_facts)
        return self._latest or self._variant(destinations.resolve(self.target), guards, None)

    def build(self) -> JITKernel:
        """Compiles now what the first call is likely to need, and raises what that raises."""
        self.variant.resources()
        return self

    def accepts(self, *arguments: object) -> bool:
        """Whether these inputs have the dtypes, shapes and strides that the kernel takes."""
        try:
            self.signature.match(*self._dispatcher.read(self.signature.arrange(arguments, {})))
        except ArgumentError:
            return False
        return True

    def get_kernel_source(self) -> str:
        return self.variant.source

    def get_assembly(self) -> str:
        return self.variant.artifact.binary.assembly

    def get_profiler(self, tensor_supply_type: TensorSupplyType | None = None) -> Profiler:
        from tilebridge.runtime.profiler import Profiler, TensorSupplyType

        return Profiler(self, tensor_supply_type or TensorSupplyType.Auto)

    def explain(self) -> str:
        """What the compiler chose for each source line and why it refused a faster way, and each kernel's resources."""
        variant = self.variant
        lines = [f"{self.signature} on {variant.destination.name}"]
        lines += [f"  {line}" for resources in variant.resources() for line in _resources(*resources)]
        lines += [f"  assumes {fact}" for fact in _assumptions(self.signature, variant.guards)]
        return "\n".join([*lines, *_by_line(variant.notes)])


def _resources(name: str, threads: int, shared_bytes: int, function: Function | None) -> list[str]:
    facts = [f"{threads} threads", f"{shared_bytes} bytes of shared memory"]
    if function and function.registers is not None:
        facts.append(f"{function.registers} registers")
    if function and function.spilled_bytes is not None:
        facts.append(f"{function.spilled_bytes} bytes spilled")
    return [f"kernel {name}: {', '.join(facts)}", *(function.remarks if function else ())]


def _assumptions(signature: Signature, guards: Guards) -> list[str]:
    facts = []
    for size, known in zip(signature.sizes, guards.sizes, strict=True):
        if known.low == known.high:
            facts.append(f"{size.name} is {known.low}")
        elif known.divisor > 1:
            facts.append(f"{size.name} is a multiple of {known.divisor}")
    facts += [f"{signature.parameters[slot].name} may be misaligned" for slot in sorted(guards.misaligned)]
    return [*facts, "tensors may overlap"] if guards.overlapping else facts


def _by_line(notes: Sequence[Note]) -> list[str]:
    def place(note: Note) -> tuple[str, int]:
        return (note.span.file, note.span.line) if note.span else ("", 0)

    lines = []
    for _, group in itertools.groupby(sorted(notes, key=place), place):
        same = list(group)
        if span := same[0].span:
            lines.append(f"{os.path.basename(span.file)}:{span.line}: {span.text.strip()}")
        lines += dict.fromkeys(f"{'    ' if span else '  '}{note.text}" for note in same)
    return lines


def with_outputs(program: Program, out_idx: int | Sequence[int] | None) -> Program:
    if out_idx is None:
        return program
    count = len(program.params)
    wanted = list(out_idx) if isinstance(out_idx, Sequence) else [out_idx]
    for position in wanted:
        if not isinstance(position, int) or not -count <= position < count:
            raise ProgramError(f"out_idx has {position!r}, but {program.name} has {count} parameters", program.span)
        if not isinstance(param := program.params[position], Buffer):
            raise ProgramError(f"out_idx has {position}, but the parameter {param.name!r} is a scalar", program.span)
    outputs = tuple(position % count for position in wanted)
    if program.outputs and outputs != program.outputs:
        raise ProgramError(f"{program.name} returns its own outputs", program.span, "Remove out_idx.")
    return dataclasses.replace(program, outputs=outputs)


def compile(
    func: object,
    out_idx: int | Sequence[int] | None = None,
    execution_backend: str | None = None,
    target: str | None = None,
    target_host: str | None = None,
    verbose: bool | None = None,
    pass_configs: Mapping[Any, object] | None = None,
    compile_flags: str | Sequence[str] | None = None,
) -> JITKernel:
    """Compiles a program of any frontend. The parameters at `out_idx` are allocated by each call, and returned.

    With a target, here or in TILEBRIDGE_TARGET, it compiles now and needs no device. With none, each call compiles for
    its arguments' device. `execution_backend`, `target_host` and `verbose` are TileLang's, and change nothing here.
    """
    kernel = JITKernel(with_outputs(to_program(func), out_idx), target, to_options(pass_configs, compile_flags))
    return kernel.build() if kernel.target else kernel
