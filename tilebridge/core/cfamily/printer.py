"""The statement half of a backend's printer: one `ThreadKernel` as one function."""

from __future__ import annotations

import abc
import contextlib
import functools
from collections.abc import Iterator, Sequence

from tilebridge.core import ir
from tilebridge.core.cfamily.dialect import Dialect
from tilebridge.core.cfamily.expressions import Expressions, stored
from tilebridge.core.cfamily.integers import carrier
from tilebridge.core.cfamily.names import Names, string_literal
from tilebridge.core.cfamily.sharing import INDENT, Renderer
from tilebridge.core.cfamily.terms import TYPE_NAMES, Term, call, choose, converted, prefix, verbatim
from tilebridge.core.errors import InternalError, UnsupportedError
from tilebridge.core.ir import TRUE, Body, Buffer, DType, Expr, Run, Space, Stmt, ThreadKernel, Var, walk
from tilebridge.core.ir.dtypes import Kind, boolean, float64, int64, uint32, uint64
from tilebridge.core.ir.foreign import Foreign

_MOST_PRINTED_VALUES = 32
_MOST_UNROLLED_BYTES = 4096
"""Registers hold a quarter of this. Unrolling over a larger array gains nothing, and takes minutes to compile."""


class Printer(abc.ABC):
    """A subclass says how its language spells the function's frame, barriers and atomics.

    A statement's method writes with `line` and `block`. It gets the text of its operands from `render`, in one call,
    since that may first write temporaries.
    """

    shared_memory = "shared_memory"
    """The name of the block's shared memory, an array of bytes."""
    restrict = "__restrict__"
    long_format = "ll"
    """What `printf` needs before `d` or `u` for 64 bits."""

    def __init__(self, dialect: Dialect, kernel: ThreadKernel, lanes: int, overlapping: bool) -> None:
        self.dialect = dialect
        self.kernel = kernel
        self.lanes = lanes
        self.overlapping = overlapping
        self.names = Names()
        self.expressions = Expressions(dialect, self.name, self.shared_origin)
        self.term = self.expressions.term
        self._lines: list[str] = []
        self._depth = 1
        self._variables: dict[Var, str] = {}
        self._shadowed: list[tuple[Var, str | None]] = []
        self._objects: dict[Buffer | ir.Descriptor, str] = {}
        self._used: set[Var] = set()

    # What each backend must supply.

    @abc.abstractmethod
    def heading(self, symbol: str, parameters: Sequence[str]) -> str:
        """The function's declaration."""

    @abc.abstractmethod
    def thread_index(self) -> str: ...

    @abc.abstractmethod
    def block_index(self, axis: int) -> str: ...

    @abc.abstractmethod
    def declare_shared_memory(self) -> str:
        """The declaration of `shared_memory`."""

    @abc.abstractmethod
    def barrier(self, stmt: ir.Barrier) -> None: ...

    @abc.abstractmethod
    def atomic(self, stmt: ir.Atomic, results: Sequence[str]) -> None:
        """Performs an atomic whose mask holds, and assigns the old values to `results`, if there are any."""

    # What a backend may supply.

    def wave_index(self) -> str:
        return f"{self.thread_index()} / {self.lanes}"

    def shared_origin(self, buffer: Buffer) -> Term:
        """The `Address` of a shared buffer's first element, as a u32."""
        return self.term(ir.const(self.shared_offset(buffer)), uint32)

    def descriptor_parameter(self, name: str) -> str:
        raise InternalError("this backend has no descriptors")

    def shuffle(self, stmt: ir.Shuffle) -> Term:
        """The value that the lane receives."""
        raise UnsupportedError("this target has no shuffles", stmt.span)

    def wave_barrier(self, stmt: ir.WaveBarrier) -> None:
        raise UnsupportedError("this target has no barrier for a wave", stmt.span)

    def issue(self, stmt: ir.Issue) -> None:
        raise UnsupportedError(f"this target has no instruction {type(stmt.instruction).__name__}", stmt.span)

    def fail(self, stmt: ir.Assert) -> None:
        """Reports a failed assertion and stops the kernel."""
        self.print_line(ir.Print((f"{stmt.span or self.kernel.name}: assertion failed: {stmt.message}",)))
        self.line("__builtin_trap();")

    def masked_load(self, source: Run, mask: Expr) -> Term | None:
        """The `vector_type` that a `Move` loads, zeros and all, where there is a better way than a branch."""
        return None

    def vector_type(self, size: int) -> str:
        """A type of `size` bytes, aligned to its size, that is moved by one access and may alias anything."""
        element = TYPE_NAMES[ir.dtypes.unsigned(8 * min(size, 4))]
        vector = f"vector_size({size}), " * (size > 4)
        self.dialect.require(f"typedef {element} bytes{size} __attribute__(({vector}may_alias));")
        return f"bytes{size}"

    def zero_vector(self, size: int) -> str:
        return f"({self.vector_type(size)}){{0}}"

    # What a backend builds with.

    def line(self, text: str) -> None:
        self._lines.append(INDENT * self._depth + text)

    @contextlib.contextmanager
    def block(self, opening: str) -> Iterator[None]:
        """A scope in braces. What is bound inside ends with it."""
        if opening == "else":
            self._lines[-1] += " else {"
        else:
            self.line(f"{opening} {{")
        self._depth += 1
        outer = len(self._shadowed)
        yield
        while len(self._shadowed) > outer:
            var, name = self._shadowed.pop()
            if name is None:
                del self._variables[var]
            else:
                self._variables[var] = name
        self._depth -= 1
        self.line("}")

    def render(self, *terms: Term) -> list[str]:
        renderer = Renderer(terms, self.names, self._variables)
        for term in renderer.terms:
            if term.definition:
                self.dialect.require(term.definition)
            elif term.var is not None:
                if term.var not in self._variables:
                    raise InternalError(f"{term.var.name} is used in {self.kernel.name} outside its binding")
                self._used.add(term.var)
        lines, texts = renderer.render()
        for text in lines:
            self.line(text)
        return texts

    def run(self, term: Term) -> None:
        """A statement that evaluates `term` for its effect."""
        self.line(f"{self.render(term)[0]};")

    def name(self, item: Buffer | ir.Descriptor) -> str:
        if item not in self._objects:
            self._objects[item] = self.names.fresh(item.name)
        return self._objects[item]

    def pointer_to(self, buffer: Buffer, offset: Expr, element: str | None = None) -> Term:
        """The address of an element, as a pointer to `element` if that is given."""
        pointer = prefix("&", self.expressions.element(buffer, offset), None)
        return prefix(f"({self.dialect.pointer(element, buffer.space)})", pointer, None) if element else pointer

    def shared_offset(self, buffer: Buffer) -> int:
        return self.kernel.shared[buffer if buffer in self.kernel.shared else buffer.storage]

    # The function.

    def function(self, symbol: str) -> str:
        kernel = self.kernel
        parameters = [self._parameter(argument) for argument in kernel.arguments]
        coordinates = {kernel.thread: self.thread_index(), kernel.wave: self.wave_index()}
        coordinates.update({var: self.block_index(axis) for axis, var in enumerate(kernel.blocks)})
        declarations = {var: f"const {self._bind(var)} = {text};" for var, text in coordinates.items()}
        self._declare_buffers()
        self._body(kernel.body)
        start = [INDENT + text for var, text in declarations.items() if var in self._used]
        return "\n".join([f"{self.heading(symbol, parameters)} {{", *start, *self._lines, "}"])

    @functools.cached_property
    def _statements(self) -> list[Stmt]:
        return list(walk.statements(self.kernel.body))

    def _is_unaliased(self, buffer: Buffer) -> bool:
        """Whether to promise that nothing else touches the buffer, which lets accesses cross fences and barriers."""
        atomics = (stmt for stmt in self._statements if isinstance(stmt, ir.Atomic))
        if self.overlapping or any(stmt.order is not ir.Order.RELAXED for stmt in atomics):
            return False
        meets_others = (ir.Barrier, ir.WaveBarrier, ir.Issue, ir.Atomic)
        return buffer not in self.kernel.written or not any(isinstance(stmt, meets_others) for stmt in self._statements)

    def _pointer_type(self, buffer: Buffer) -> str:
        constant = buffer.space is Space.GLOBAL and not {buffer, buffer.storage} & self.kernel.written
        return self.dialect.pointer("const " * constant + TYPE_NAMES[stored(buffer.dtype)], buffer.space)

    def _parameter(self, argument: Buffer | Var | ir.Descriptor) -> str:
        if isinstance(argument, ir.Descriptor):
            return self.descriptor_parameter(self.name(argument))
        if isinstance(argument, Buffer):
            promise = f" {self.restrict}" if self._is_unaliased(argument) else ""
            return f"{self._pointer_type(argument)}{promise} {self.name(argument)}"
        if carrier(argument) is stored(argument.dtype):
            return self._bind(argument)
        name = self.names.fresh(f"{argument.name}_argument")
        self.line(f"const {self._bind(argument)} = ({TYPE_NAMES[carrier(argument)]}){name};")
        return f"{TYPE_NAMES[stored(argument.dtype)]} {name}"

    def _declare_buffers(self) -> None:
        mentioned = walk.buffers(self.kernel.body)
        if any(buffer.space is Space.SHARED for buffer in mentioned):
            self.line(self.declare_shared_memory())
        issues = [stmt for stmt in self._statements if isinstance(stmt, ir.Issue)]
        operands = {run.buffer.storage for stmt in issues for run in stmt.operands if isinstance(run, Run)}
        for buffer in dict.fromkeys(buffer.storage for buffer in mentioned if buffer.space is Space.LOCAL):
            alignment = min(16, 1 << (max(buffer.size, 1) * buffer.dtype.bytes).bit_length() - 1)
            array = f"{TYPE_NAMES[stored(buffer.dtype)]} {self.name(buffer)}[{max(buffer.size, 1)}]"
            array += f" __attribute__((aligned({alignment})))" * (alignment > buffer.dtype.bytes)
            # Threads that hold only padding compute on what they never wrote, which must not be undefined.
            self.line(array + " = {0}" * (buffer not in operands) + ";")
        for buffer in mentioned:
            if buffer.space is Space.SHARED:
                start = f"({self.shared_memory} + {self.shared_offset(buffer)})"
            elif buffer.base is not None and buffer not in self.kernel.arguments:
                start = self.name(buffer.base)
            else:
                continue
            pointer = self._pointer_type(buffer)
            self.line(f"{pointer} const {self.name(buffer)} = ({pointer}){start};")

    def _bind(self, var: Var, name: str | None = None) -> str:
        """Gives the variable a new name until the end of the scope, and returns its declarator."""
        self._shadowed.append((var, self._variables.get(var)))
        self._variables[var] = name or self.names.fresh(var.name)
        return f"{TYPE_NAMES[carrier(var)]} {self._variables[var]}"

    def _body(self, body: Body) -> None:
        merged: Stmt | None = None
        for stmt, following in zip(body, (*body[1:], None), strict=False):
            if merged is not None:
                merged = None
            elif isinstance(stmt, ir.ThreadGroup):
                merged = self._group(stmt, following)
            else:
                self._statement(stmt)

    def _statement(self, stmt: Stmt) -> None:
        match stmt:
            case ir.Let(var=var, value=value):
                self._let(var, self.term(value, carrier(var)))
            case ir.Store(buffer=buffer, indices=(offset,), value=value):
                element = self.expressions.element(buffer, offset)
                self.line("{} = {};".format(*self.render(element, self.term(value, stored(buffer.dtype)))))
            case ir.If():
                self._branch(stmt.condition, stmt.then, stmt.otherwise)
            case ir.For():
                self._for(stmt)
            case ir.While():
                self._while(stmt)
            case ir.Break() | ir.Continue() | ir.Return():
                self.line(f"{type(stmt).__name__.lower()};")
            case ir.Move():
                self._move(stmt)
            case ir.Atomic():
                self._masked_atomic(stmt)
            case ir.Shuffle():
                self._let(stmt.result, converted(self.shuffle(stmt), carrier(stmt.result)))
            case ir.Barrier():
                self.barrier(stmt)
            case ir.WaveBarrier():
                self.wave_barrier(stmt)
            case ir.Issue():
                self.issue(stmt)
            case Foreign():
                self.foreign(stmt)
            case ir.Print():
                self.print_line(stmt)
            case ir.Assert():
                with self._when(~stmt.condition):
                    self.fail(stmt)
            case _:
                raise InternalError(f"{type(stmt).__name__} is not a statement of the thread level", stmt.span)

    def foreign(self, stmt: Foreign) -> None:
        operands = self.render(*(converted(self.term(value), value.dtype) for value in stmt.operands))
        if stmt.definitions:
            for definition in stmt.definitions:
                self.dialect.require(definition)
            for result in stmt.results:
                self.line(f"{self._bind(result)};")
            self.line(f"{stmt.text}({', '.join([*(self._variables[each] for each in stmt.results), *operands])});")
            return
        if not stmt.constraints:
            (result,), types = stmt.results, ", ".join(TYPE_NAMES[value.dtype] for value in stmt.operands)
            self.dialect.require(f'extern "C" __device__ {TYPE_NAMES[result.dtype]} {stmt.text}({types});')
            self.line(f"const {self._bind(result)} = {stmt.text}({', '.join(operands)});")
            return
        for result in stmt.results:
            self.line(f"{self._bind(result)};")
        values, count = [*(self._variables[result] for result in stmt.results), *operands], len(stmt.results)
        slots = [f"{string_literal(rule)}({value})" for rule, value in zip(stmt.constraints, values, strict=True)]
        parts = [string_literal(stmt.text), ", ".join(slots[:count]), ", ".join(slots[count:])]
        self.line(f"asm({' : '.join(parts)});" if stmt.pure else f'asm volatile({" : ".join(parts)} : "memory");')

    def _let(self, var: Var, value: Term) -> None:
        (text,) = self.render(value)
        self.line(f"const {self._bind(var)} = {text};")

    def _when(self, condition: Expr) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if condition is TRUE else self._if(condition)

    def _if(self, condition: Expr) -> contextlib.AbstractContextManager[None]:
        return self.block(f"if ({self.render(self.term(condition))[0]})")

    def _branch(self, condition: Expr, then: Body, otherwise: Body) -> None:
        with self._if(condition):
            self._body(then)
        if otherwise:
            with self.block("else"):
                self._body(otherwise)

    def _group(self, group: ir.ThreadGroup, following: Stmt | None) -> Stmt | None:
        """Returns `following` if it holds the remaining threads, and so became the other branch."""
        threads, end = self.kernel.threads, group.first + group.count
        whole_waves = group.first % self.lanes == 0 and (end % self.lanes == 0 or end == threads)
        position, size = (self.kernel.wave, self.lanes) if whole_waves else (self.kernel.thread, 1)
        above = position >= group.first // size if group.first else TRUE
        condition = above & (position < end // size if end < threads else TRUE)
        rest = (0 if group.first else end, threads - group.count)
        at_edge = group.first == 0 or end == threads
        if isinstance(following, ir.ThreadGroup) and at_edge and (following.first, following.count) == rest:
            self._branch(condition, group.body, following.body)
            return following
        self._branch(condition, group.body, ())
        return None

    @functools.cached_property
    def _oversized(self) -> set[Buffer]:
        local = (buffer for buffer in walk.buffers(self.kernel.body) if buffer.space is Space.LOCAL)
        return {buffer for buffer in local if buffer.size * buffer.dtype.bytes > _MOST_UNROLLED_BYTES}

    def _loop_hint(self, loop: ir.For | ir.While) -> None:
        unrolls = isinstance(loop, ir.For) and loop.unroll
        if unrolls and not (self._oversized and self._oversized.intersection(walk.buffers(loop.body))):
            self.line("#pragma unroll")
        elif any(isinstance(stmt, ir.Issue) for stmt in walk.statements(loop.body)):
            self.line("#pragma unroll" if unrolls else "#pragma unroll 1")

    def _for(self, loop: ir.For) -> None:
        counter = Var(loop.var.name, low=0, high=loop.extent.high)
        bound = Var("", low=min(loop.extent.low, 0), high=loop.extent.high)
        if carrier(counter) is carrier(loop.var):
            counter = loop.var
        (extent,) = self.render(self.term(loop.extent, carrier(bound)))
        if not isinstance(loop.extent, ir.Const) and not extent.isidentifier():
            end = self.names.temporary()
            self.line(f"const {TYPE_NAMES[carrier(bound)]} {end} = {extent};")
            extent = end
        name = self.names.fresh(counter.name)
        start = f"{TYPE_NAMES[carrier(counter)]} {name} = 0;"
        # The device's compiler may not see that the loop runs at least once, and would add a path around it.
        surely_runs = loop.extent.low >= 1 and not isinstance(loop.extent, ir.Const)
        if surely_runs:
            self.line(start)
        self._loop_hint(loop)
        with self.block("do" if surely_runs else f"for ({start} {name} < {extent}; ++{name})"):
            self._bind(counter, name)
            if counter is not loop.var:
                self._let(loop.var, self.term(counter, carrier(loop.var)))
            self._body(loop.body)
        if surely_runs:
            self._lines[-1] += f" while (++{name} < {extent});"

    def _while(self, loop: ir.While) -> None:
        self._loop_hint(loop)
        with self.block("while (true)"):
            if loop.condition is not TRUE:
                self.line(f"if ({self.render(self.term(~loop.condition))[0]}) break;")
            self._body(loop.body)

    def vector(self, run: Run) -> Term:
        """One side of a `Move`, to read or to assign."""
        vector = self.vector_type(run.count * run.buffer.dtype.bytes)
        return prefix("*", self.pointer_to(run.buffer, run.offset, vector), None)

    def _move(self, move: ir.Move) -> None:
        dest, source = self.vector(move.dest), self.vector(move.source)
        if (whole := self.masked_load(move.source, move.mask)) is not None:
            self.line("{} = {};".format(*self.render(dest, whole)))
        elif move.mask is not TRUE and move.dest.buffer.space is Space.LOCAL:
            # Choosing between whole vectors keeps narrow elements packed in their registers.
            size, loaded = move.dest.count * move.dest.buffer.dtype.bytes, self.names.temporary()
            self.line(f"{self.vector_type(size)} {loaded} = {self.zero_vector(size)};")
            with self._when(move.mask):
                self.line(f"{loaded} = {self.render(source)[0]};")
            self.line(f"{self.render(dest)[0]} = {loaded};")
        else:
            with self._when(move.mask):
                self.line("{} = {};".format(*self.render(dest, source)))

    def _masked_atomic(self, stmt: ir.Atomic) -> None:
        results = [self.names.fresh(var.name) for var in stmt.results]
        for var, name in zip(stmt.results, results, strict=True):
            self.line(f"{TYPE_NAMES[carrier(var)]} {name}{' = 0' * (stmt.mask is not TRUE)};")
        with self._when(stmt.mask):
            self.atomic(stmt, results)
        for var, name in zip(stmt.results, results, strict=True):
            self._bind(var, name)

    def _printed(self, value: Expr) -> tuple[str, Term]:
        dtype: DType = value.dtype
        if dtype is boolean:
            words = choose(self.term(value), verbatim('"True"'), verbatim('"False"'))
            return "%s", words
        if dtype.is_float:
            return "%g", self.term(ir.cast(value, float64))
        if dtype.kind is Kind.SIGNED:
            return f"%{self.long_format}d", self.term(value, int64)
        return f"%{self.long_format}u", self.term(value, uint64)

    def print_line(self, stmt: ir.Print) -> None:
        pattern = ""
        values: list[Term] = []
        for part in stmt.parts:
            if isinstance(part, str):
                pattern += part.replace("%", "%%")
                continue
            if len(values) == _MOST_PRINTED_VALUES:
                self.run(call("printf", (verbatim(string_literal(pattern)), *values), None))
                pattern, values = "", []
            conversion, value = self._printed(part)
            pattern += conversion
            values.append(value)
        self.run(call("printf", (verbatim(string_literal(pattern + "\n")), *values), None))
