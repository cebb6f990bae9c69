"""Whole programs and kernels: their parameters, allocations and launches."""

from __future__ import annotations

from collections.abc import Iterable

from tilebridge.core.ir import INDEX, Buffer, Descriptor, Kernel, Program, Space, ThreadKernel, Var, walk
from tilebridge.core.ir.program import LARGEST_SIZE
from tilebridge.core.printer.statements import call, write_body
from tilebridge.core.printer.writer import Writer


def _strides(buffer: Buffer, out: Writer) -> str | None:
    """None if they are row-major."""
    is_dense = buffer.strides == Buffer.dense("", buffer.dtype, buffer.space, buffer.shape).strides
    return None if is_dense else out.any(buffer.strides)


def tensor_type(buffer: Buffer, out: Writer) -> str:
    shape, dtype, strides = out.any(buffer.shape), f"T.{buffer.dtype}", _strides(buffer, out)
    return call("Tensor", shape, dtype) if strides is None else call("StridedTensor", shape, strides, dtype)


def _allocate(buffer: Buffer, out: Writer) -> None:
    shape, dtype = out.any(buffer.shape), f"T.{buffer.dtype}"
    if buffer.base is None:
        source = call(f"alloc_{buffer.space.value}", shape, dtype, strides=_strides(buffer, out))
    else:
        source = call("view", out.name(buffer.base), shape, dtype, strides=out.any(buffer.strides))
    out.line(f"{out.name(buffer)} = {source}")


def _write_contents(kernel: Kernel | ThreadKernel, out: Writer, given: Iterable[Buffer] = ()) -> None:
    """`given` are the buffers that are declared already, beside the tensors."""
    declared = set(given)
    thread = out.bind(kernel.thread, Var.below("", kernel.threads))
    if out.remarks or kernel.thread in walk.used(kernel.body):
        out.line(f"{thread} = T.get_thread_binding()")
    for used in walk.buffers(kernel.body):
        for buffer in (used.storage, used):
            if buffer not in declared and (buffer.space is not Space.GLOBAL or buffer.base is not None):
                declared.add(buffer)
                if isinstance(kernel, ThreadKernel) and buffer in kernel.shared:
                    out.remarks.append(f"at byte {kernel.shared[buffer]}")
                _allocate(buffer, out)
    write_body(kernel.body, out)


def _launch(kernel: Kernel | ThreadKernel, out: Writer, usual_name: str) -> str:
    grid = [out.expr(extent) for extent in kernel.grid]
    blocks = [out.bind(var, Var.below("", extent)) for var, extent in zip(kernel.blocks, kernel.grid, strict=True)]
    launch = call("Kernel", *grid, threads=kernel.threads, name=kernel.name != usual_name and repr(kernel.name))
    return f"with {launch} as {blocks[0] if len(blocks) == 1 else '(' + ', '.join(blocks) + ')'}"


def write_kernel(kernel: Kernel, out: Writer, usual_name: str) -> None:
    with out.block(_launch(kernel, out, usual_name)):
        if kernel.band:
            out.line(f"T.use_swizzle({kernel.band})")
        _write_contents(kernel, out)


def _write_sizes(program: Program, out: Writer) -> None:
    """Oldest first, which keeps the order of the terms in every sum."""
    for var in sorted(program.sizes, key=lambda var: var.order):
        if var.dtype is INDEX and var not in program.params:
            out.line(f"{out.bind(var, Var('', INDEX, 0, LARGEST_SIZE))} = T.dynamic({out.name(var)!r})")
        else:
            out.line(f"{out.bind(var, Var('', var.dtype))} = T.scalar({out.name(var)!r}, T.{var.dtype})")


def print_program(program: Program) -> str:
    """A module whose one `@T.prim_func` traces to an equivalent program."""
    out = Writer()
    out.lines += ["import tilebridge.language as T", ""]
    for param in program.params:
        out.name(param)
    _write_sizes(program, out)
    sizes, function = set(program.sizes), out.fresh(program.name)
    types = [
        tensor_type(p, out) if isinstance(p, Buffer) else out.name(p) if p in sizes else f"T.{p.dtype}"
        for p in program.params
    ]
    name, outputs = function != program.name and repr(program.name), list(program.outputs) or None
    out.lines += ["", "@" + call("prim_func", name=name, outputs=outputs).removesuffix("()"), f"def {function}("]
    for param, annotation in zip(program.params, types, strict=True):
        label = out.name(param) if isinstance(param, Buffer) else out.bind(param, Var("", param.dtype))
        out.line(f"    {label}: {annotation},")
    with out.block(")"):
        for buffer in program.scratch:
            _allocate(buffer, out)
        for position, kernel in enumerate(program.kernels):
            write_kernel(kernel, out, f"{program.name}_{position}" if position else program.name)
    return "\n".join(out.lines) + "\n"


def _write_plan(kernel: ThreadKernel, out: Writer) -> None:
    for argument in kernel.arguments:
        if isinstance(argument, Descriptor):
            out.line(f"{argument.name}: {out.record(argument)}")
        elif isinstance(argument, Buffer):
            out.remarks += ["written"] if argument in kernel.written else []
            out.line(f"{out.name(argument)}: {tensor_type(argument, out)}")
        else:
            out.line(f"{out.bind(argument, Var('', argument.dtype))}: T.{argument.dtype}")
    out.line(f"# shared bytes: {kernel.shared_bytes}; resident blocks: {kernel.resident_blocks}")


def print_kernel(kernel: Kernel | ThreadKernel) -> str:
    """A kernel at any stage of lowering, for reading. It need not compile."""
    out = Writer()
    if isinstance(kernel, Kernel):
        write_kernel(kernel, out, "")
    else:
        _write_plan(kernel, out)
        with out.block(_launch(kernel, out, "")):
            _write_contents(kernel, out, (item for item in kernel.arguments if isinstance(item, Buffer)))
    return "\n".join(out.lines) + "\n"
