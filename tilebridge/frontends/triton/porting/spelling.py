"""Prints an imported kernel as a person would write it: with the source's names, and the DSL's words for idioms."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from tilebridge.core import ir
from tilebridge.core.ir import Buffer, Expr, Load, Op, Region, Var, walk
from tilebridge.core.ir.buffers import UNBOUNDED
from tilebridge.core.printer.expressions import Text
from tilebridge.core.printer.programs import tensor_type, write_kernel
from tilebridge.core.printer.statements import call, write
from tilebridge.core.printer.writer import Writer
from tilebridge.frontends.triton.boxes import LONGEST
from tilebridge.frontends.triton.importer import Imported
from tilebridge.frontends.triton.parameters import LARGEST_PLAIN_SIZE

EXTENTS = {LONGEST: "UNLIMITED", UNBOUNDED.low: "UNCHECKED"}
"""The names of the extents of axes that the original does not bound."""
_REDUCTIONS = {Op.ADD: "reduce_sum", Op.MAX: "reduce_max", Op.MIN: "reduce_min"}


@dataclass(frozen=True, eq=False)
class _Call(ir.Stmt):
    function: str
    operands: tuple[Region | Expr, ...]
    dim: int | None = None


@write.register
def _write_call(stmt: _Call, out: Writer) -> None:
    operands = [out.stored(each) if isinstance(each, Expr) else out.region(each) for each in stmt.operands]
    out.line(call(stmt.function, *operands, dim=stmt.dim))


@dataclass(frozen=True, eq=False)
class _Naming(ir.Stmt):
    """Names these values here, once for all their later uses."""

    values: tuple[Expr, ...]


@write.register
def _write_naming(stmt: _Naming, out: Writer) -> None:
    out.listed(stmt.values)


def _hoisted(body: ir.Body, labels: Mapping[Expr, str], everywhere: set[Var]) -> ir.Body:
    """Names first what is the same throughout the kernel, and asserts it once, outside any loop."""
    values = [value for stmt in walk.statements(body) for value in walk.expressions(stmt)]
    named = [
        node for node in walk.nodes(values) if node in labels and node.free <= everywhere and not node.reads_memory
    ]
    tests: dict[Expr, ir.Stmt] = {}

    def without_tests(statements: ir.Body) -> Iterator[ir.Stmt]:
        for stmt in statements:
            if isinstance(stmt, ir.Assert) and stmt.condition.free <= everywhere and not stmt.condition.reads_memory:
                tests.setdefault(stmt.condition, stmt)
            else:
                yield walk.with_bodies(stmt, without_tests) if isinstance(stmt, ir.For) else stmt

    rest = tuple(without_tests(body))
    return (_Naming(tuple(named)), *tests.values(), *rest)


def _idiom(stmt: ir.Stmt) -> ir.Body | None:
    match stmt:
        case ir.Parallel(body=(ir.Store() as store,)) if (
            store.indices == stmt.vars and store.buffer.shape == stmt.extents
        ):
            value, whole = store.value, store.buffer.whole
            if isinstance(value, ir.Const):
                is_zero = value is ir.const(0, value.dtype)
                return (_Call("clear", (whole,)) if is_zero else _Call("fill", (whole, value)),)
            value = value.args[0] if ir.is_op(value, Op.CAST) else value
            if isinstance(value, Load) and value.args == stmt.vars and value.buffer.shape == stmt.extents:
                return (ir.Copy(value.buffer.whole, whole),)
        case ir.Reduce(combiner=ir.Combiner(results=(ir.Apply() as result,))) if result.op in _REDUCTIONS:
            return (_Call(_REDUCTIONS[result.op], (*stmt.sources, *stmt.dests), stmt.axis),)
        case ir.Scan(combiner=ir.Combiner(results=(ir.Apply(op=Op.ADD),)), reverse=False):
            return (_Call("cumsum", (*stmt.sources, *stmt.dests), stmt.axis),)
    return None


class _Writer(Writer):
    def __init__(self, labels: Mapping[Expr, str]) -> None:
        super().__init__()
        self.labels = labels

    def bind(self, var: Var, usual: Var) -> str:
        """Only the indices of parallel loops are bound twice, and what depends on them ends with their loop."""
        return self.name(var)

    def name(self, item: Var | Buffer) -> str:
        if item not in self.names and isinstance(item, Buffer) and item.base:
            self.names[item] = self.fresh(
                item.name.removesuffix("_ptr") if item.name.endswith("_ptr") else f"{item.name}_view"
            )
        elif item not in self.names and isinstance(item, Var):
            self.names[item] = self.fresh(self.labels.get(item, item.name))
        return super().name(item)

    def remember(self, node: Expr, text: Text) -> None:
        is_compound = node in self.labels and bool(node.args) and not ir.is_op(node, Op.CAST)
        if is_compound and not node.reads_memory and text.source not in self.taken:
            return self.name_operand(node, text, self.labels[node])
        return super().remember(node, text)

    def region(self, region: Region) -> str:
        """A tensor's tile is given by its first element, and takes its extents from the other side of the copy."""
        is_tile = region.buffer.space is ir.Space.GLOBAL and region.extents[-len(region.shape) :] == region.shape
        return self.element(region.buffer, region.origin) if is_tile else super().region(region)


def kernel_source(imported: Imported, overlapping: bool, reserved: set[str]) -> tuple[str, ir.Program]:
    """The body of a factory, and the program that it spells. The names `reserved` are left for its parameters."""
    program = imported.program(overlapping)
    (kernel,) = program.kernels
    body = walk.transform(kernel.body, _idiom)
    axes = {var: None for stmt in walk.statements(body) if isinstance(stmt, ir.Parallel) for var in stmt.vars}
    labels = {value: name for value, name in imported.names.items() if value not in (*program.params, *axes)}
    body = _hoisted(body, labels, {*kernel.blocks, *(each for each in program.params if isinstance(each, Var))})
    out = _Writer(labels)
    out.taken.update(dict.fromkeys((*reserved, "tilebridge", *EXTENTS.values()), 0))
    for param in program.params:
        out.name(param)
    letters = {
        name: out.fresh(name * 2 if name in labels.values() else name) for name in dict.fromkeys(a.name for a in axes)
    }
    out.names |= {axis: letters[axis.name] for axis in axes}
    sizes = [
        each for each in program.params if isinstance(each, Var) and each.low >= 0 and each.high == LARGEST_PLAIN_SIZE
    ]
    if names := [out.name(size) for size in (*program.sizes, *sizes)]:
        out.line(f"{', '.join(names)} = T.dynamic({', '.join(names)!r})")
    annotations = [
        tensor_type(each, out)
        if isinstance(each, Buffer)
        else out.name(each)
        if each in sizes
        else f"T.{_passed(each)}"
        for each in program.params
    ]
    function = out.fresh("kernel")
    listed = ", ".join(f"{out.name(each)}: {kind}" for each, kind in zip(program.params, annotations, strict=True))
    out.line("@T.prim_func")
    with out.block(f"def {function}({listed})"):
        write_kernel(ir.Kernel("", kernel.grid, kernel.blocks, kernel.threads, kernel.thread, body), out, "")
    out.line(f"return {function}")
    return "\n".join(out.lines), program


def _passed(var: Var) -> ir.DType:
    """The narrowest type that holds it. For a grid's later axes, it shows that a device can launch them."""
    narrow = (ir.dtypes.uint16, ir.dtypes.int32) if var.dtype is ir.INDEX else ()
    return next((each for each in narrow if each.limits[0] <= var.low and var.high <= each.limits[1]), var.dtype)
