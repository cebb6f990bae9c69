"""Prints lowered kernels as one LLVM module: a function for a block of each, and `work`, which each core runs.

No name or text of the user's reaches the module. Prints and assertions go by number.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from tilebridge.backends.cpu.expressions import Evaluator, Mask, positions, stored
from tilebridge.backends.cpu.job import Site, Word
from tilebridge.backends.cpu.lanes import Lanes
from tilebridge.backends.cpu.llvm import Value, Writer, literal
from tilebridge.backends.cpu.operations import operate
from tilebridge.backends.cpu.toolchain import BODY
from tilebridge.core.errors import InternalError, UnsupportedError
from tilebridge.core.ir import (
    INDEX,
    TRUE,
    Assert,
    Atomic,
    AtomicOp,
    Body,
    Break,
    Buffer,
    Continue,
    DType,
    For,
    If,
    Let,
    Lowered,
    Order,
    Print,
    Return,
    Space,
    Stmt,
    Store,
    ThreadKernel,
    Var,
    While,
    cast,
    walk,
)
from tilebridge.core.ir.dtypes import Kind, boolean, float64, uint64, unsigned
from tilebridge.core.ir.foreign import Foreign

_ORDERS = {order: order.value for order in Order} | {Order.RELAXED: "monotonic", Order.CONSUME: "acquire"}
_FAILURE_ORDERS = _ORDERS | {Order.RELEASE: "monotonic", Order.ACQ_REL: "acquire"}
_FEW = 4
"""LLVM may unroll a loop of vectors that has at most so many iterations, and a nest of them up to its square."""

_DRIVER = """
declare i32 @sched_yield()

define void @{body}(ptr %job, ptr %arena, i64 %leads) {{
entry:
{words}
  %kernel = load i64, ptr %KERNEL
  %blocks = load i64, ptr %BLOCKS
  %chunk = load i64, ptr %CHUNK
  %width = load i64, ptr %WIDTH
  %height = load i64, ptr %HEIGHT
  br label %claim
claim:
  %first = atomicrmw add ptr %NEXT, i64 %chunk monotonic
  %found = icmp slt i64 %first, %blocks
  br i1 %found, label %claimed, label %idle
claimed:
  %left = sub i64 %blocks, %first
  %count = call i64 @llvm.smin(i64 %left, i64 %chunk)
  %end = add i64 %first, %count
  %x.first = urem i64 %first, %width
  %line = udiv i64 %first, %width
  %y.first = urem i64 %line, %height
  %z.first = udiv i64 %line, %height
  br label %run
run:
  %block = phi i64 [%first, %claimed], [%following, %ran]
  %x = phi i64 [%x.first, %claimed], [%x.next, %ran]
  %y = phi i64 [%y.first, %claimed], [%y.next, %ran]
  %z = phi i64 [%z.first, %claimed], [%z.next, %ran]
  switch i64 %kernel, label %ran [{cases}]
{calls}
ran:
  %x.more = add i64 %x, 1
  %x.ends = icmp eq i64 %x.more, %width
  %x.next = select i1 %x.ends, i64 0, i64 %x.more
  %y.step = zext i1 %x.ends to i64
  %y.more = add i64 %y, %y.step
  %y.ends = icmp eq i64 %y.more, %height
  %y.next = select i1 %y.ends, i64 0, i64 %y.more
  %z.step = zext i1 %y.ends to i64
  %z.next = add i64 %z, %z.step
  %following = add i64 %block, 1
  %more = icmp slt i64 %following, %end
  br i1 %more, label %run, label %report, !llvm.loop !0
report:
  %before = atomicrmw add ptr %DONE, i64 %count release
  br label %claim
idle:
  %waits = icmp ne i64 %leads, 0
  br i1 %waits, label %look, label %exit
look:
  %done = load atomic i64, ptr %DONE acquire, align 8
  %finished = icmp eq i64 %done, %blocks
  br i1 %finished, label %exit, label %pause
pause:
  %ignored = call i32 @sched_yield()
  br label %look
exit:
  ret void
}}

!0 = distinct !{{!0, !1, !2}}
!1 = !{{!"llvm.loop.unroll.disable"}}
!2 = !{{!"llvm.loop.isvectorized", i32 1}}
"""


def _sites(lowered: Lowered) -> list[Print | Assert]:
    everything = (stmt for kernel in lowered.kernels for stmt in walk.statements(kernel.body))
    return list(dict.fromkeys(stmt for stmt in everything if isinstance(stmt, Print | Assert)))


def _word_type(dtype: DType) -> DType:
    return float64 if dtype.is_float else uint64 if dtype.kind is Kind.UNSIGNED else INDEX


def sites(lowered: Lowered) -> list[Site]:
    codes = {float64: "d", uint64: "Q", INDEX: "q"}
    found = []
    for stmt in _sites(lowered):
        parts = stmt.parts if isinstance(stmt, Print) else (stmt.message,)
        coded = [
            (True, part)
            if isinstance(part, str)
            else (False, "?" if part.dtype is boolean else codes[_word_type(part.dtype)])
            for part in parts
        ]
        found.append(Site(tuple(coded), stmt.span))
    return found


def emit(lowered: Lowered) -> str:
    declarations: set[str] = set()
    numbers = {stmt: number for number, stmt in enumerate(_sites(lowered))}
    functions, cases, calls = [], [], []
    for number, kernel in enumerate(lowered.kernels):
        functions.append(_Block(kernel, declarations, numbers).function(f"block{number}"))
        cases.append(f"i64 {number}, label %kernel{number}")
        buffers = [f"%buffer{number}.{offset}" for offset in kernel.shared.values()]
        calls += [
            f"kernel{number}:",
            *(
                f"  {b} = getelementptr i8, ptr %arena, i64 {at}"
                for b, at in zip(buffers, kernel.shared.values(), strict=True)
            ),
            f"  call void @block{number}(ptr %job, i64 %x, i64 %y, i64 %z{''.join(f', ptr {b}' for b in buffers)})",
            "  br label %ran",
        ]
    words = "\n".join(f"  %{word.name} = getelementptr i64, ptr %job, i64 {word.value}" for word in Word)
    driver = _DRIVER.format(body=BODY, words=words, cases=" ".join(cases), calls="\n".join(calls))
    return "\n".join([*sorted(declarations), *functions, driver])


def _copies(loop: For) -> int:
    """Of its innermost body, were it unrolled with all the short loops directly within it."""
    inner = [_copies(stmt) for stmt in loop.body if isinstance(stmt, For) and stmt.extent.high <= _FEW]
    return loop.extent.high * max(inner, default=1)


class _Block:
    def __init__(self, kernel: ThreadKernel, declarations: set[str], numbers: dict[Print | Assert, int]) -> None:
        self.kernel, self.numbers = kernel, numbers
        self.out = Writer(declarations)
        self.values = Evaluator(self.out)
        self.loops: list[tuple[str, str]] = []
        """Where `Continue` and `Break` go."""

    def function(self, name: str) -> str:
        kernel, out, values = self.kernel, self.out, self.values
        values.variables |= {var: Value(f"%{axis}", INDEX) for var, axis in zip(kernel.blocks, "xyz", strict=False)}
        values.pointers |= {buffer: f"%buffer{offset}" for buffer, offset in kernel.shared.items()}
        for position, argument in enumerate(kernel.arguments):
            word = self._word(Word.ARGUMENTS + position)
            if isinstance(argument, Buffer):
                values.pointers[argument] = out.let(f"load ptr, ptr {word}")
            elif isinstance(argument, Var):
                wide = Var("word", _word_type(argument.dtype))
                passed = out.value(f"load {literal(0, wide.dtype).type}, ptr {word}", wide.dtype)
                same = wide.dtype is argument.dtype
                values.variables[argument] = passed if same else operate(out, cast(wide, argument.dtype), [passed])
        for buffer in dict.fromkeys(each.storage for each in walk.buffers(kernel.body)):
            if buffer.space is not Space.GLOBAL and buffer not in kernel.shared:
                # Cleared, because LLVM takes a branch on uninitialised memory as never reached.
                size = buffer.size * buffer.dtype.bytes
                values.pointers[buffer] = out.stack(f"[{size} x i8]", 32)
                out.do(f"call void @llvm.memset(ptr {values.pointers[buffer]}, i8 0, i64 {size}, i1 false)")
        self._body(kernel.body, None)
        arena = "".join(f", ptr noalias align 64 %buffer{offset}" for offset in kernel.shared.values())
        head = f"\ndefine void @{name}(ptr %job, i64 %x, i64 %y, i64 %z{arena}) {{"
        return "\n".join([head, *out.head, *out.lines, "  ret void", "}"])

    def _word(self, position: int) -> str:
        return self.out.let(f"getelementptr i64, ptr %job, i64 {position:d}")

    def _body(self, body: Body, mask: Mask) -> None:
        outer = self.values.variables
        self.values.variables = dict(outer)
        for stmt in body:
            self.values.forget()
            self._statement(stmt, mask)
        self.values.variables = outer

    @contextlib.contextmanager
    def _when(self, condition: Value) -> Iterator[None]:
        then, done = self.out.name("then"), self.out.name("done")
        self.out.branch(condition, then, done)
        self.out.start(then)
        yield
        self.out.jump(done)
        self.out.start(done)

    def _leave(self, instruction: str) -> None:
        self.out.do(instruction)
        self.out.start(self.out.name("unreached"))

    def _statement(self, stmt: Stmt, mask: Mask) -> None:
        out, values = self.out, self.values
        match stmt:
            case Let():
                values.variables[stmt.var] = values(stmt.value, mask)
            case Store():
                values.store(stmt.buffer, stmt.indices[0], stmt.value, mask)
            case If():
                self._branch(stmt, mask)
            case For() | While():
                self._loop(stmt, mask)
            case Lanes():
                values.lane, values.variables[stmt.var] = stmt.var, positions(stmt.var.high + 1)
                self._body(stmt.body, None)
                values.lane = None
            case Break() | Continue():
                self._leave(f"br label {self.loops[-1][isinstance(stmt, Break)]}")
            case Return():
                self._leave("ret void")
            case Atomic():
                self._atomic(stmt)
            case Print():
                self._print(stmt)
            case Assert():
                with self._when(out.negated(values(stmt.condition, None))):
                    out.do(
                        f"store atomic i64 {self.numbers[stmt] + 1}, ptr {self._word(Word.FAULT)} monotonic, align 8"
                    )
                    self._leave("ret void")
            case Foreign():
                hint = "Write it with the language's own operations."
                raise UnsupportedError("cpu cannot run a GPU's assembly or call its library", stmt.span, hint)
            case _:
                raise InternalError(f"cpu cannot run {type(stmt).__name__}", stmt.span)

    def _branch(self, stmt: If, mask: Mask) -> None:
        condition = self.values(stmt.condition, mask)
        for test, body in ((condition, stmt.then), (None, stmt.otherwise)):
            if body:
                test = test or self.out.negated(condition)
                inner = self.out.both(mask, test) if test.lanes else mask
                with self._when(self.out.any(inner) if inner and test.lanes else test):
                    self._body(body, inner)

    def _loop(self, stmt: For | While, mask: Mask) -> None:
        out, values = self.out, self.values
        test, body, step, done = (out.name(stem) for stem in ("test", "body", "step", "done"))
        if isinstance(stmt, For):
            extent, counter = values(stmt.extent, mask), out.stack("i64")
            out.do(f"store i64 0, ptr {counter}")
        out.jump(test)
        out.start(test)
        if isinstance(stmt, For):
            count = values.variables[stmt.var] = out.value(f"load i64, ptr {counter}", INDEX)
            out.branch(out.compare("icmp slt", count, extent), body, done)
        else:
            out.branch(values(stmt.condition, mask), body, done)
        out.start(body)
        self.loops.append((step, done))
        self._body(stmt.body, mask)
        self.loops.pop()
        out.jump(step)
        out.start(step)
        if isinstance(stmt, For):
            out.do(f"store {out.binary('add nsw', count, 1)}, ptr {counter}")
        is_long = isinstance(stmt, For) and not stmt.unroll and (stmt.extent.high > _FEW or _copies(stmt) > _FEW**2)
        has_vectors = is_long and any(isinstance(inner, Lanes) for inner in walk.statements(stmt.body))
        out.do(f"br label {test}, !llvm.loop !0" if has_vectors else f"br label {test}")
        out.start(done)

    def _atomic(self, stmt: Atomic) -> None:
        """Integers of any operation, and any dtype's loads, stores and exchanges."""
        out, values, dtype = self.out, self.values, stmt.buffer.dtype
        word = unsigned(dtype.bits)
        result = out.stack(literal(0, word).type)
        out.do(f"store {literal(0, word)}, ptr {result}")
        with self._when(values(stmt.mask, None)) if stmt.mask is not TRUE else contextlib.nullcontext():
            cell = f"ptr {values.address(stmt.buffer, values(stmt.indices[0], None))}"
            given = [values(each, None) for each in (stmt.expected, *stmt.values) if each is not None]
            given = [out.convert("zext" if dtype is boolean else "bitcast", each, word) for each in given]
            if (old := self._exchange(stmt, cell, given, word)) is not None:
                out.do(f"store {old}, ptr {result}")
        for var in stmt.results:
            found = out.value(f"load {literal(0, word).type}, ptr {result}", word)
            values.variables[var] = out.convert("bitcast" if stored(dtype) is dtype else "trunc", found, dtype)

    def _exchange(self, stmt: Atomic, cell: str, given: list[Value], word: DType) -> Value | None:
        out, order, kind = self.out, _ORDERS[stmt.order], literal(0, word).type
        match stmt.op:
            case AtomicOp.LOAD:
                return out.value(f"load atomic {kind}, {cell} {_FAILURE_ORDERS[stmt.order]}, align {word.bytes}", word)
            case AtomicOp.STORE:
                out.do(f"store atomic {given[0]}, {cell} {order}, align {word.bytes}")
                return None
            case AtomicOp.CAS:
                pair = out.let(f"cmpxchg {cell}, {given[0]}, {given[1]} {order} {_FAILURE_ORDERS[stmt.order]}")
                return out.value(f"extractvalue {{{kind}, i1}} {pair}, 0", word)
        name = "xchg" if stmt.op is AtomicOp.EXCHANGE else stmt.op.value
        if stmt.op in (AtomicOp.MIN, AtomicOp.MAX) and stmt.buffer.dtype.kind is not Kind.SIGNED:
            name = f"u{name}"
        return out.value(f"atomicrmw {name} {cell}, {given[0]} {order}", word)

    def _print(self, stmt: Print) -> None:
        out, shown = self.out, [part for part in stmt.parts if not isinstance(part, str)]
        words = out.stack(f"[{len(shown) + 1} x i64]")
        for position, part in enumerate(shown):
            value = self.values(cast(part, _word_type(part.dtype)), None)
            out.do(f"store {value}, ptr {out.let(f'getelementptr i64, ptr {words}, i64 {position}')}")
        printer = out.let(f"load ptr, ptr {self._word(Word.PRINTER)}")
        out.do(f"call void {printer}(i64 {self.numbers[stmt]}, ptr {words})")
