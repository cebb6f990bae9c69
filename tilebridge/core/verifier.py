"""Checks the invariants of both levels of the IR.

A broken invariant is the fault of a frontend or a pass, so it is an `InternalError`. The one fault that is the user's
is an access that lies outside a shared, fragment or local buffer for certain. A statement of a class that is not known
here is checked through its fields: its variables must be bound, and its expressions well typed.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence

from tilebridge.core import ir
from tilebridge.core.errors import InternalError, ProgramError, Span
from tilebridge.core.ir import INDEX, AtomicOp, Buffer, DType, Expr, Op, Region, Space, Var, walk
from tilebridge.core.ir.dtypes import boolean


def verify(subject: ir.Program | ir.Lowered | ir.Kernel | ir.ThreadKernel) -> None:
    """Raises a `TileError` at the first fault. In a lone `Kernel`, a variable that nothing binds is a parameter."""
    if isinstance(subject, ir.Lowered):
        for lowered in subject.kernels:
            verify(lowered)
    elif isinstance(subject, ir.Program):
        _verify_program(subject)
    elif isinstance(subject, ir.ThreadKernel):
        scalars = [argument for argument in subject.arguments if isinstance(argument, Var)]
        tensors = {argument.storage for argument in subject.arguments if isinstance(argument, Buffer)}
        _Checker(subject, [*scalars, subject.wave], tensors).run()
    else:
        bound = walk.bound_within(subject.body)
        _Checker(subject, walk.used(subject.body) - bound, None).run()


def _verify_program(program: ir.Program) -> None:
    if len(set(program.params)) != len(program.params):
        raise InternalError(f"a parameter of {program.name} is listed twice", program.span)
    for position in program.outputs:
        if not 0 <= position < len(program.params) or not isinstance(program.params[position], Buffer):
            raise ProgramError(f"output {position} of {program.name} is not the position of a tensor", program.span)
    scalars = {*program.sizes, *(param for param in program.params if isinstance(param, Var))}
    for kernel in program.kernels:
        checker = _Checker(kernel, scalars, {*program.tensors, *program.scratch}, is_source=True)
        if any(extent.reads_memory for extent in kernel.grid):
            hint = "Build it from sizes and scalar parameters."
            raise ProgramError("the grid depends on the contents of a tensor", kernel.span, hint)
        checker.require(all(extent.free <= scalars for extent in kernel.grid), "the grid uses an unbound variable")
        checker.run()


class _Checker:
    def __init__(
        self,
        kernel: ir.Kernel | ir.ThreadKernel,
        scalars: Iterable[Var],
        tensors: set[Buffer] | None,
        is_source: bool = False,
    ) -> None:
        """`tensors` are the global buffers that exist, if that is known. `is_source` says that no pass has run."""
        self.kernel = kernel
        self.visible = {*scalars, *kernel.blocks, kernel.thread}
        self.tensors = tensors
        self.is_source = is_source
        self.is_flat = isinstance(kernel, ir.ThreadKernel)
        self.span: Span | None = kernel.span
        self.seen: set[Expr] = set()
        self.around: list[ir.Stmt] = []

    def require(self, holds: object, fault: str) -> None:
        if not holds:
            hint = "This is a fault in a frontend or a pass. Please report it with the kernel."
            raise InternalError(f"invalid IR in {self.kernel.name}: {fault}", self.span, hint)

    def typed(self, values: Iterable[Expr], dtype: DType, what: str) -> None:
        for value in values:
            if value.dtype is not dtype:
                self.require(False, f"{what} is {value.dtype}, not {dtype}")

    def run(self) -> None:
        kernel = self.kernel
        self.require(1 <= len(kernel.grid) == len(kernel.blocks) <= 3, "the grid and the block ids do not pair up")
        self.require(kernel.threads > 0, "there are no threads")
        self.typed((*kernel.grid, *kernel.blocks, kernel.thread), INDEX, "a grid extent or an id")
        self.body(kernel.body, ())

    def body(self, body: ir.Body, variables: Sequence[Var]) -> None:
        added = [var for var in variables if var not in self.visible]
        self.visible.update(added)
        for stmt in body:
            self.span = stmt.span or self.span
            self.operands(stmt)
            self.placement(stmt)
            self.statement(stmt)
            bound, bodies = walk.bound(stmt), walk.bodies(stmt)
            self.around.append(stmt)
            for inner in bodies:
                self.body(inner, bound)
            self.around.pop()
            if not bodies:
                added += [var for var in bound if var not in self.visible]
                self.visible.update(bound)
        self.visible.difference_update(added)

    def operands(self, stmt: ir.Stmt) -> None:
        values = list(walk.expressions(stmt))
        for value in values:
            if not value.free <= self.visible:
                self.require(False, f"{min(var.name for var in value.free - self.visible)} is not bound here")
        for node in walk.nodes(values, lambda node: node not in self.seen):
            self.seen.add(node)
            self.node(node)
        for field in dataclasses.fields(stmt):
            operand = () if field.metadata else getattr(stmt, field.name)
            for item in operand if isinstance(operand, tuple) else (operand,):
                if isinstance(item, Region):
                    self.require(not self.is_flat, f"a region of {item.buffer} is left at thread level")
                    self.require(len(item.extents) == len(item.origin), f"a region of {item.buffer} has two ranks")
                    self.access(item.buffer, item.origin, item.extents)
                elif isinstance(item, ir.Run):
                    self.access(item.buffer, (item.offset,))

    def node(self, node: Expr) -> None:
        if isinstance(node, ir.Load | ir.Address):
            self.access(node.buffer, node.args)
        elif isinstance(node, ir.Sum):
            self.typed(node.args, INDEX, "a term of a sum")
        elif isinstance(node, ir.Apply):
            self.typed(node.args[: node.op is Op.SELECT], boolean, "the condition of a select")
            self.typed(node.args[node.op is Op.SELECT :], node.args[-1].dtype, f"an operand of {node.op.name}")

    def access(self, buffer: Buffer, indices: Sequence[Expr], extents: Sequence[int] = ()) -> None:
        self.require(len(indices) == len(buffer.shape), f"{buffer} has {len(buffer.shape)} axes, not {len(indices)}")
        self.typed(indices, INDEX, f"an index of {buffer}")
        if self.is_flat:
            self.require(len(indices) == 1 and buffer.space is not Space.FRAGMENT, f"{buffer} is not a flat array")
        if buffer.space is Space.GLOBAL:
            self.require(self.tensors is None or buffer.storage in self.tensors, f"{buffer} is not a parameter")
        elif self.is_source:
            for axis, (start, size) in enumerate(zip(indices, buffer.extents, strict=True)):
                count = extents[axis] if extents else 1
                if start.high < 0 or start.low + count > size:
                    reach = start.high if start.high < 0 else start.low + count - 1
                    message = f"index {reach} is outside axis {axis} of {buffer} {list(buffer.extents)}"
                    hint = "Only tensors are bounds-checked, and a negative index does not count from the end."
                    raise ProgramError(message, self.span, hint)

    def placement(self, stmt: ir.Stmt) -> None:
        name = type(stmt).__name__
        if isinstance(stmt, ir.TILE_STATEMENTS):
            self.require(not self.is_flat, f"{name} is left at thread level")
        if isinstance(stmt, (*ir.TILE_STATEMENTS, ir.Barrier)):
            self.require(not any(isinstance(outer, ir.Parallel) for outer in self.around), f"{name} is inside Parallel")
        if isinstance(stmt, ir.Break | ir.Continue):
            loops = [outer for outer in self.around if isinstance(outer, ir.For | ir.While | ir.Parallel)]
            self.require(loops and not isinstance(loops[-1], ir.Parallel), f"{name} is outside a loop")

    def statement(self, stmt: ir.Stmt) -> None:
        match stmt:
            case ir.Let():
                self.typed([stmt.value], stmt.var.dtype, f"the value of {stmt.var}")
            case ir.Store():
                self.access(stmt.buffer, stmt.indices)
                self.typed([stmt.value], stmt.buffer.dtype, f"the value stored to {stmt.buffer}")
            case ir.If() | ir.While() | ir.Assert():
                self.typed([stmt.condition], boolean, "a condition")
            case ir.For():
                self.typed([stmt.var, stmt.extent], INDEX, "a loop's variable or extent")
            case ir.Parallel():
                self.require(len(stmt.vars) == len(stmt.extents), "Parallel's variables and extents do not pair up")
                self.typed(stmt.vars + stmt.extents, INDEX, "a loop's variable or extent")
            case ir.ThreadGroup():
                self.require(stmt.first >= 0 and stmt.count > 0, "a thread group is empty or starts below 0")
            case ir.Shuffle():
                self.typed([stmt.value], stmt.result.dtype, "a shuffled value")
                self.require(stmt.width.bit_count() == 1, f"a shuffle has the width {stmt.width}")
            case ir.Copy():
                self.require(
                    stmt.source.shape == stmt.dest.shape, f"a copy from {stmt.source.shape} to {stmt.dest.shape}"
                )
            case ir.Move():
                self.typed([stmt.mask], boolean, "a mask")
                self.require(stmt.source.buffer.dtype is stmt.dest.buffer.dtype, "a move changes the dtype")
                self.require(stmt.source.count == stmt.dest.count, "a move changes the count")
            case ir.Atomic():
                self.atomic(stmt)
            case ir.Gemm():
                self.gemm(stmt)
            case ir.Reduce() | ir.Scan():
                self.fold(stmt)

    def atomic(self, stmt: ir.Atomic) -> None:
        self.access(stmt.buffer, stmt.indices)
        expected = () if stmt.expected is None else (stmt.expected,)
        self.typed(stmt.values + stmt.results + expected, stmt.buffer.dtype, f"an atomic's operand on {stmt.buffer}")
        self.typed([stmt.mask], boolean, "a mask")
        self.require(
            stmt.buffer.space in (Space.GLOBAL, Space.SHARED), f"an atomic acts on {stmt.buffer}, in registers"
        )
        self.require(bool(expected) == (stmt.op is AtomicOp.CAS), "only compare-and-swap has an expected value")
        self.require(bool(stmt.values) != (stmt.op is AtomicOp.LOAD), "only an atomic load has no values")
        self.require(len(stmt.results) in (0, stmt.width), "an atomic's results and values do not pair up")

    def gemm(self, stmt: ir.Gemm) -> None:
        for region in (stmt.a, stmt.b, stmt.c):
            is_matrix = len(region.extents) >= 2 and set(region.extents[:-2]) <= {1}
            self.require(is_matrix, f"the region of {region.buffer} is not a matrix")
        m, n, k = stmt.sizes
        fits = stmt.a.extents[-2:] == ((k, m) if stmt.transpose_a else (m, k))
        fits &= stmt.b.extents[-2:] == ((n, k) if stmt.transpose_b else (k, n))
        self.require(fits, f"a GEMM of {stmt.a.extents} and {stmt.b.extents} gives {stmt.c.extents}")
        self.typed([stmt.clear], boolean, "a GEMM's `clear`")

    def fold(self, stmt: ir.Reduce | ir.Scan) -> None:
        combiner = stmt.combiner
        sides = (stmt.sources, stmt.dests, combiner.left, combiner.right, combiner.results, combiner.identity)
        self.require(stmt.sources and len(set(map(len, sides))) == 1, "a fold's operands and combiner do not pair up")
        for left, *others in zip(combiner.left, combiner.right, combiner.results, combiner.identity, strict=True):
            self.typed(others, left.dtype, "a part of a combiner")
        arguments = {*combiner.left, *combiner.right}
        is_pure = all(not value.reads_memory and value.free <= arguments for value in combiner.results)
        self.require(is_pure, "a combiner uses more than its arguments")
        extents = stmt.sources[0].extents
        self.require(0 <= stmt.axis < len(extents), f"a fold of {extents} has no axis {stmt.axis}")
        self.require(all(source.extents == extents for source in stmt.sources), "a fold's sources differ in shape")
        kept = [n for axis, n in enumerate(extents) if n != 1 and (axis != stmt.axis or isinstance(stmt, ir.Scan))]
        self.require(all(list(dest.shape) == kept for dest in stmt.dests), f"a fold's result is not of shape {kept}")
