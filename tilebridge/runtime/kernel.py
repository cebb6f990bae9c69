"""A compiled kernel, as users hold it."""

from __future__ import annotations

import dataclasses
import hashlib
import itertools
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from tilebridge.core import forks
from tilebridge.core.errors import ArgumentError, ProgramError
from tilebridge.core.ir import Buffer, Guards, Note, Program
from tilebridge.core.options import Options
from tilebridge.core.target import Target
from tilebridge.plugins.devices import Device, Function
from tilebridge.runtime import destinations, pytorch
from tilebridge.runtime.arrays import torch_dtype
from tilebridge.runtime.compiler import Compiler, to_program
from tilebridge.runtime.destinations import Destination, TargetName
from tilebridge.runtime.dispatch import Dispatcher
from tilebridge.runtime.pass_configs import Configured, to_options
from tilebridge.runtime.signature import Signature
from tilebridge.runtime.variants import Variant, make_variant

if TYPE_CHECKING:
    from tilebridge.runtime.inspection import Picture, Stage
    from tilebridge.runtime.profiler import Profiler, TensorSupplyType


class DTypeName(str):
    """Equals the dtype's name, and PyTorch's object for it."""

    def __eq__(self, other: object) -> bool:
        return str(self) == str(other).removeprefix("torch.")

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


class Param(NamedTuple):
    """A parameter as TileLang's programs see it. A run-time extent is -1, and a scalar has no shape."""

    dtype: DTypeName
    shape: list[int]

    def torch_dtype(self) -> Any:
        return torch_dtype(self.dtype)


class Kernel:
    """Call it with the program's inputs. It returns None, the one output, or a list of the outputs."""

    def __init__(self, signature: Signature, target: str | None) -> None:
        self.signature = signature
        self.requested_target = target
        self.handle = pytorch.handle(self)
        self._dispatcher = Dispatcher(signature, target, self._variant)
        # A class of its own makes the generated launcher the only frame of a call, and one that Dynamo can trace.
        kind = type(self)
        self.__class__ = type(kind.__name__, (kind,), {"__call__": self._dispatcher.generate()})

    @property
    def target(self) -> TargetName:
        """The one that was asked for, or else "device"."""
        return TargetName(self.requested_target or destinations.OF_ARGUMENTS)

    if TYPE_CHECKING:

        def __call__(self, *arguments: object, **named: object) -> Any: ...

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.signature} for {self.requested_target or 'the device of its arguments'}>"

    def _variant(self, destination: Destination, guards: Guards, device: Device | None) -> Variant:
        raise NotImplementedError

    @property
    def digest(self) -> str:
        """Equal for kernels that compute the same in the same way."""
        raise NotImplementedError

    def variant_for(self, *arguments: object) -> Variant:
        """The variant that a call with these inputs runs. Compiles nothing."""
        return self._dispatcher.variant(arguments)

    def call_for_check(self, *arguments: object) -> Any:
        """A call whose outputs start with every bit set. Recycled memory may hold an earlier, right result."""
        return self._dispatcher.general(self, arguments, {}, poisoned=True)

    def accepts(self, *arguments: object) -> bool:
        """Whether these inputs have the dtypes, shapes and strides that the kernel takes."""
        try:
            self.signature.match(*self._dispatcher.read(self.signature.arrange(arguments, {})))
        except ArgumentError:
            return False
        return True

    def as_torch_op(self, name: str | None = None) -> Any:
        """The kernel as a `torch.library.custom_op` called `namespace::name`. It mutates the inputs that it writes."""
        return pytorch.operator_of(self, name)


class JITKernel(Kernel):
    """A program that compiles a variant for each new kind of call.

    The source, the assembly and the explanation are those of the variant chosen for the latest new kind of call. Before
    any call they are those for aligned, disjoint tensors whose rows are multiples of 16 elements.
    """

    config: Mapping[str, Any] | None = None
    """What `autotune` chose. It also sets the two latencies, in milliseconds."""
    latency: float | None = None
    ref_latency: float | None = None

    @forks.shielded()
    def __init__(self, program: Program, target: str | None, options: Options) -> None:
        if isinstance(program, Configured):
            flags = [flag for flag in program.compile_flags if flag not in options.compile_flags]
            options = to_options(program.pass_configs, flags, options)
        self.program = program
        self.options = options
        self.compiler = Compiler(program, options)
        self._variants: dict[tuple[Destination, Guards, Device | None], Variant] = {}
        self._latest: Variant | None = None
        super().__init__(Signature(program), destinations.requested(target))

    @property
    def digest(self) -> str:
        with forks.shielded():
            return hashlib.sha256(repr((self.compiler.text, self.options, self.target)).encode()).hexdigest()

    @property
    def out_idx(self) -> list[int]:
        return list(self.program.outputs)

    @property
    def params(self) -> list[Param]:
        shapes = [each.shape if isinstance(each, Buffer) else () for each in self.program.params]
        return [
            Param(
                DTypeName(param.array_dtype),
                [extent.low if extent.low == extent.high else -1 for extent in shape],
            )
            for param, shape in zip(self.signature.parameters, shapes, strict=True)
        ]

    def _variant(self, destination: Destination, guards: Guards, device: Device | None) -> Variant:
        new = make_variant(self.compiler, self.signature, destination, guards, device)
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

    @property
    def guards_seen(self) -> list[Guards]:
        """Those of the variants so far."""
        return [guards for _, guards, _ in self._variants]

    def export(self, path: str | os.PathLike[str], targets: str | Sequence[str] | None = None) -> None:
        """Writes a file for `tilebridge.load`, with binaries for these targets, or else for the kernel's own."""
        from tilebridge.runtime.exports import export

        export(self, path, targets)

    def get_kernel_source(self, kernel_only: bool = True) -> str:
        return self.variant.source

    kernel_source = property(get_kernel_source)

    def show_source(self, which: str = "kernel") -> None:
        print(self.get_kernel_source())

    print_source_code = show_source

    def get_assembly(self) -> str:
        return self.variant.artifact.binary.assembly

    def get_profiler(self, tensor_supply_type: TensorSupplyType | None = None) -> Profiler:
        from tilebridge.runtime.profiler import Profiler, TensorSupplyType

        return Profiler(self, tensor_supply_type or TensorSupplyType.Auto)

    def passes(self) -> list[Stage]:
        """Each pass's name, time and result. A lowering that ran out of shared memory and began again shows twice."""
        from tilebridge.runtime.inspection import stages

        return stages(self.variant)

    def layout(self, buffer: str) -> Picture:
        """Where the elements of the fragment or shared buffer of this name are. It prints, and shows in a notebook."""
        from tilebridge.runtime.inspection import picture

        return picture(self.variant, buffer)

    def explain(self) -> str:
        """What the compiler chose for each source line and why it refused a faster way, and each kernel's resources."""
        variant = self.variant
        lines = [f"{self.signature} on {variant.destination.name}"]
        lines += [f"  {line}" for resources in variant.resources() for line in _resources(variant.target, *resources)]
        lines += [f"  assumes {fact}" for fact in _assumptions(self.signature, variant.guards)]
        return "\n".join([*lines, *_by_line(variant.notes)])


def _resources(target: Target, name: str, threads: int, shared_bytes: int, function: Function | None) -> list[str]:
    facts = [f"{threads} threads", f"{shared_bytes} bytes of shared memory"]
    if function and function.registers is not None:
        facts.append(f"{function.registers} registers")
    if function and function.spilled_bytes is not None:
        facts.append(f"{function.spilled_bytes} bytes spilled")
    if function and function.registers and target.shared_bytes_per_unit:
        waves = -(-threads // target.lanes)
        limits = {
            "registers": target.registers_per_unit // (-(-function.registers // 8) * 8 * waves * target.lanes),
            "shared memory": target.shared_bytes_per_unit // max(shared_bytes + target.reserved_shared_bytes, 1),
            "threads": target.threads_per_unit // (waves * target.lanes),
            "the hardware's limit": target.blocks_per_unit,
        }
        limit = min(filter(limits.get, limits), key=limits.__getitem__)
        facts.append(f"at most {limits[limit]} blocks on a multiprocessor, by {limit}")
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
    return kernel.build() if kernel.requested_target else kernel


def par_compile(funcs: Iterable[object], *, num_workers: int | None = None, **settings: Any) -> list[JITKernel]:
    """`compile` for several programs, with the device's compiler running in threads."""
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(num_workers) as pool:
        return list(pool.map(lambda func: compile(func, **settings).build(), funcs))
