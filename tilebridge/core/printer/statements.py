"""Statements as tile DSL. One that the DSL cannot spell prints from its dataclass fields, for dumps."""

from __future__ import annotations

import dataclasses
import functools

from tilebridge.core import ir
from tilebridge.core.ir import AtomicOp, Var, walk
from tilebridge.core.printer.expressions import UNARY
from tilebridge.core.printer.writer import Writer

_SHUFFLES = {"index": "shfl_sync", "xor": "shfl_xor", "up": "shfl_up", "down": "shfl_down"}


def call(function: str, *args: str, **keywords: object) -> str:
    """Keywords that are None or False are left out. The others are source text, or numbers."""
    given = [f"{name}={value}" for name, value in keywords.items() if value is not None and value is not False]
    return f"T.{function}({', '.join([*args, *given])})"


def write_body(body: ir.Body, out: Writer) -> None:
    for stmt in body:
        write(stmt, out)


def _results(out: Writer, variables: tuple[Var, ...] | list[Var]) -> str:
    names = [out.bind(var, Var("", var.dtype)) for var in variables]
    return f"{', '.join(names)} = " if names else ""


def _typed(out: Writer, value: ir.Expr) -> str:
    """For an operand whose width matters: a bare index would count as 32 bits."""
    return f"T.int64({out.expr(value)})" if value.dtype is ir.INDEX else out.expr(value)


@functools.singledispatch
def write(stmt: ir.Stmt, out: Writer) -> None:
    record = out.record(stmt)
    header = _results(out, walk.bound(stmt)) + record
    bodies = [field.name for field in dataclasses.fields(stmt) if "nested" in field.metadata]
    if not bodies:
        out.line(header)
    for position, name in enumerate(bodies):
        with out.block(name if position else header):
            write_body(getattr(stmt, name), out)


@write.register
def _let(stmt: ir.Let, out: Writer) -> None:
    value = out.expr(stmt.value)
    name = out.bind(stmt.var, Var.like("", stmt.value))
    out.line(f"{name} = {value if stmt.value.reads_memory else call('let', value)}")


@write.register
def _store(stmt: ir.Store, out: Writer) -> None:
    out.line(f"{out.element(stmt.buffer, stmt.indices)} = {out.stored(stmt.value)}")


@write.register
def _if(stmt: ir.If, out: Writer) -> None:
    with out.block(f"if {out.expr(stmt.condition)}"):
        write_body(stmt.then, out)
    if stmt.otherwise:
        with out.block("else"):
            write_body(stmt.otherwise, out)


@write.register
def _for(stmt: ir.For, out: Writer) -> None:
    extent = out.expr(stmt.extent)
    loop = call("unroll" if stmt.unroll else "serial", extent)
    if stmt.stages is not None:
        loop = call("Pipelined", extent, num_stages=stmt.stages, unroll=stmt.unroll)
    with out.block(f"for {out.bind(stmt.var, Var.below('', stmt.extent))} in {loop}"):
        write_body(stmt.body, out)


@write.register
def _parallel(stmt: ir.Parallel, out: Writer) -> None:
    extents = out.listed(stmt.extents)
    names = [out.bind(var, Var.below("", extent)) for var, extent in zip(stmt.vars, stmt.extents, strict=True)]
    with out.block(f"for {', '.join(names) or '_'} in T.Parallel({extents or 1})"):
        write_body(stmt.body, out)


@write.register
def _while(stmt: ir.While, out: Writer) -> None:
    """A condition that needs temporaries is tested inside the loop, where they are computed afresh in each round."""
    with out.block("while True"):
        header = len(out.lines) - 1
        condition = out.text(stmt.condition)
        if len(out.lines) == header + 1:
            out.lines[header] = out.lines[header].replace("True", condition.source, 1)
            out.loaded = {}
        else:
            with out.block(f"if ~{condition.within(UNARY)}"):
                out.line("break")
        write_body(stmt.body, out)


@write.register
def _jump(stmt: ir.Break | ir.Continue | ir.Return, out: Writer) -> None:
    out.line("T.thread_return()" if isinstance(stmt, ir.Return) else type(stmt).__name__.lower())


@write.register
def _thread_group(stmt: ir.ThreadGroup, out: Writer) -> None:
    with out.block(f"with T.thread_group({stmt.first}, {stmt.count})"):
        write_body(stmt.body, out)


@write.register
def _barrier(stmt: ir.Barrier, out: Writer) -> None:
    args = [] if stmt.name is None and stmt.count is None else [str(stmt.name), str(stmt.count)]
    out.line(call("sync_threads" if stmt.waits else "named_barrier_arrive", *args))


@write.register
def _wave_barrier(stmt: ir.WaveBarrier, out: Writer) -> None:
    out.line(call("sync_warp", mask=None if stmt.mask is None else _typed(out, stmt.mask)))


@write.register
def _atomic(stmt: ir.Atomic, out: Writer) -> None:
    args = [out.element(stmt.buffer, stmt.indices), *([] if stmt.expected is None else [out.stored(stmt.expected)])]
    values = ", ".join(map(out.stored, stmt.values))
    args += [f"({values})"] if len(stmt.values) > 1 else [values] if values else []
    is_update = stmt.op not in (AtomicOp.EXCHANGE, AtomicOp.CAS, AtomicOp.LOAD, AtomicOp.STORE)
    is_usual = stmt.order is ir.Order.RELAXED and stmt.op not in (AtomicOp.LOAD, AtomicOp.STORE)
    source = call(
        f"atomic_{stmt.op.value}",
        *args,
        memory_order=not is_usual and repr(stmt.order.value),
        return_prev=is_update and bool(stmt.results),
        scope=stmt.scope is not ir.Scope.DEVICE and repr(stmt.scope.value),
        use_tma=stmt.bulk,
        mask=stmt.mask is not ir.TRUE and out.expr(stmt.mask),
        width=stmt.op is AtomicOp.LOAD and stmt.width > 1 and stmt.width,
    )
    out.line(_results(out, stmt.results) + source)


@write.register
def _shuffle(stmt: ir.Shuffle, out: Writer) -> None:
    mask = None if stmt.mask is None else _typed(out, stmt.mask)
    value = _typed(out, stmt.value)
    if stmt.mode is ir.ShuffleMode.BALLOT:
        source = call("uint32", call("ballot_sync", value, mask=mask))
    else:
        source = call(_SHUFFLES[stmt.mode.value], value, out.expr(stmt.lane), width=stmt.width, mask=mask)
    out.line(_results(out, [stmt.result]) + source)


@write.register
def _print(stmt: ir.Print, out: Writer) -> None:
    out.line(call("print_line", *(repr(part) if isinstance(part, str) else out.expr(part) for part in stmt.parts)))


@write.register
def _assert(stmt: ir.Assert, out: Writer) -> None:
    out.line(call("device_assert", out.expr(stmt.condition), repr(stmt.message)))


@write.register
def _copy(stmt: ir.Copy, out: Writer) -> None:
    regions = out.region(stmt.source), out.region(stmt.dest)
    eviction = stmt.eviction is not ir.Eviction.NORMAL and repr(stmt.eviction.value)
    out.line(call("copy", *regions, disable_tma=not stmt.bulk, eviction_policy=eviction))


@write.register
def _gemm(stmt: ir.Gemm, out: Writer) -> None:
    source = call(
        "gemm",
        *map(out.region, (stmt.a, stmt.b, stmt.c)),
        transpose_A=stmt.transpose_a,
        transpose_B=stmt.transpose_b,
        policy=stmt.policy is not ir.WarpPolicy.SQUARE and f"T.GemmWarpPolicy.{stmt.policy.value}",
        clear_accum=stmt.clear is not ir.FALSE and out.expr(stmt.clear),
        tf32=stmt.tf32,
    )
    out.line(source)


def _combiner(combiner: ir.Combiner, out: Writer) -> str:
    """Defines the function, and gives the arguments that name it and its identity."""
    name = out.fresh("combine")
    with out.block(f"def {name}({', '.join(out.bind(v, Var('', v.dtype)) for v in combiner.left + combiner.right)})"):
        out.line(f"return {out.listed(combiner.results)}")
    return f"{name}, [{', '.join(_typed(out, value) for value in combiner.identity)}]"


@write.register
def _fold(stmt: ir.Reduce | ir.Scan, out: Writer) -> None:
    combiner = _combiner(stmt.combiner, out)
    args = out.any(stmt.sources), out.any(stmt.dests), str(stmt.axis), combiner
    if isinstance(stmt, ir.Reduce):
        out.line(call("fold", *args, clear=not stmt.clear and "False"))
    else:
        out.line(call("scan", *args, reverse=stmt.reverse))
