"""Evaluates expressions and accesses memory, with no branches: what must not be touched is masked off."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TypeAlias

from tilebridge.backends.cpu.llvm import Value, Writer, literal, type_name
from tilebridge.backends.cpu.memory import capacity
from tilebridge.backends.cpu.operations import operate
from tilebridge.core.ir import INDEX, Buffer, DType, Expr, Load, Op, Space, Var, is_op, walk
from tilebridge.core.ir.dtypes import boolean, uint8
from tilebridge.core.ir.linear import coefficient

Mask: TypeAlias = Value | None
_Task: TypeAlias = tuple[Expr, Mask]

ZEROS = "@zeros = private unnamed_addr constant [4096 x i8] zeroinitializer, align 64"
"""What a load reads when its mask, the same for all lanes, is false."""


def stored(dtype: DType) -> DType:
    return uint8 if dtype is boolean else dtype


class Evaluator:
    def __init__(self, out: Writer) -> None:
        self.out = out
        self.variables: dict[Var, Value] = {}
        self.pointers: dict[Buffer, str] = {}
        self.lane: Var | None = None
        self._known: dict[_Task, Value] = {}

    def forget(self) -> None:
        """At each statement: memory may have changed, and earlier instructions may not have run."""
        self._known.clear()

    def __call__(self, root: Expr, mask: Mask) -> Value:
        """With a stack of its own, since expressions nest deeper than Python's calls may."""
        stack = [self._steps(root, mask)]
        while stack:
            if (task := next(stack[-1], None)) is None:
                stack.pop()
            else:
                stack.append(self._steps(*task))
        return self._get(root, mask)

    def _get(self, node: Expr, mask: Mask) -> Value:
        return self._known[node, mask if node.reads_memory else None]

    def _steps(self, node: Expr, mask: Mask) -> Iterator[_Task]:
        """Yields each operand that it needs the value of."""
        key = (node, mask if node.reads_memory else None)
        if key in self._known:
            return
        if isinstance(node, Var):
            self._known[key] = self.variables[node]
        elif isinstance(node, Load):
            start = self._start(node.args[0])
            yield start, mask
            self._known[key] = self._load(node.buffer, node.args[0], self._get(start, mask), mask)
        else:
            args: list[Value] = []
            for position, arg in enumerate(node.args):
                inner = self._narrowed(node, position, args[0], mask) if args and arg.reads_memory else mask
                inner = mask if (arg, mask) in self._known else inner
                yield arg, inner
                args.append(self._get(arg, inner))
            self._known[key] = operate(self.out, node, args)

    def _narrowed(self, node: Expr, position: int, first: Value, mask: Mask) -> Mask:
        """The mask of an operand that is evaluated only for some values of the first."""
        if not is_op(node, Op.SELECT) and not (node.dtype is boolean and (is_op(node, Op.AND) or is_op(node, Op.OR))):
            return mask
        return self.out.both(mask, self.out.negated(first) if position == 2 or is_op(node, Op.OR) else first)

    def _start(self, offset: Expr) -> Expr:
        """The offset of the first lane, if the others follow it. Otherwise the offset itself."""
        if self.lane is None or coefficient(offset, self.lane) != 1:
            return offset
        rest = offset - self.lane
        return offset if any(self.variables[var].lanes for var in rest.free) else rest

    def _is_safe(self, buffer: Buffer, offset: Expr) -> bool:
        """Whether the access is in bounds even in lanes that are masked off, whose variables may hold anything."""
        if buffer.space is Space.GLOBAL or offset.low < 0 or offset.high >= capacity(buffer):
            return False
        return not walk.loads([offset]) and all(
            var is self.lane or not self.variables[var].lanes for var in offset.free
        )

    def address(self, buffer: Buffer, offset: Value) -> str:
        return self.out.let(
            f"getelementptr {type_name(stored(buffer.dtype))}, ptr {self.pointers[buffer.storage]}, {offset}"
        )

    def _lanes(self, offset: Expr, start: Value) -> int:
        return start.lanes or (self.lane.high + 1 if self.lane is not None and self._start(offset) is not offset else 0)

    def _load(self, buffer: Buffer, offset: Expr, start: Value, mask: Mask) -> Value:
        out, dtype, lanes = self.out, stored(buffer.dtype), self._lanes(offset, start)
        mask = None if self._is_safe(buffer, offset) else mask
        pointer, align, nothing = self.address(buffer, start), f"align {dtype.bytes}", literal(0, dtype, lanes)
        if start.lanes:
            active = out.spread(mask or literal(True, boolean), lanes)
            value = out.call(
                "llvm.masked.gather", dtype, lanes, [f"<{lanes} x ptr> {align} {pointer}", active, nothing]
            )
        elif lanes and mask and mask.lanes:
            value = out.call("llvm.masked.load", dtype, lanes, [f"ptr {align} {pointer}", mask, nothing])
        else:
            if mask:
                out.declarations.add(ZEROS)
                pointer = out.let(f"select {out.any(mask)}, ptr {pointer}, ptr @zeros")
            value = out.value(f"load {type_name(dtype, lanes)}, ptr {pointer}, {align}", dtype, lanes)
        return out.compare("icmp ne", value, 0) if buffer.dtype is boolean else value

    def store(self, buffer: Buffer, offset: Expr, source: Expr, mask: Mask) -> None:
        """A mask is a vector, with some lane active."""
        out, dtype = self.out, stored(buffer.dtype)
        value, start = out.convert("zext", self(source, mask), dtype), self(self._start(offset), mask)
        lanes = max(self._lanes(offset, start), value.lanes)
        if lanes and not self._lanes(offset, start):
            start = out.spread(start, lanes)
        value, pointer, align = out.spread(value, lanes), self.address(buffer, start), f"align {dtype.bytes}"
        if start.lanes:
            active = mask or literal(True, boolean, lanes)
            out.do(f"call void @llvm.masked.scatter({value}, <{lanes} x ptr> {align} {pointer}, {active})")
        elif lanes and mask and not self._is_safe(buffer, offset):
            out.do(f"call void @llvm.masked.store({value}, ptr {align} {pointer}, {mask})")
        else:
            if lanes and mask:  # No other core sees the block's memory, and a blend is cheaper than a masked store.
                value = out.select(mask, value, out.value(f"load {value.type}, ptr {pointer}, {align}", dtype, lanes))
            out.do(f"store {value}, ptr {pointer}, {align}")


def positions(lanes: int) -> Value:
    return Value(f"<{', '.join(f'i64 {lane}' for lane in range(lanes))}>", INDEX, lanes)
