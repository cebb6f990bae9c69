"""The statements of `ir.signals` as tile DSL."""

from __future__ import annotations

from tilebridge.core.ir import Eviction, Expr, signals
from tilebridge.core.printer.statements import call, write
from tilebridge.core.printer.writer import Writer


def _barrier(phases: signals.Phases, index: Expr, out: Writer) -> str:
    return out.element(phases.memory, (index,))


@write.register
def _declare(stmt: signals.Declare, out: Writer) -> None:
    out.line(f"{out.name(stmt.phases.memory)} = {call('alloc_barrier', str(list(stmt.phases.counts)))}")


@write.register
def _arrive(stmt: signals.Arrive, out: Writer) -> None:
    out.line(call("barrier_arrive", _barrier(stmt.phases, stmt.index, out)))


@write.register
def _wait(stmt: signals.Wait, out: Writer) -> None:
    out.line(call("barrier_wait", _barrier(stmt.phases, stmt.index, out), out.expr(stmt.parity)))


@write.register
def _signalled_copy(stmt: signals.SignalledCopy, out: Writer) -> None:
    regions, barrier = (out.region(stmt.source), out.region(stmt.dest)), _barrier(stmt.phases, stmt.index, out)
    eviction = stmt.eviction is not Eviction.NORMAL and repr(stmt.eviction.value)
    out.line(call("tma_copy", *regions, barrier=barrier, eviction_policy=eviction))


@write.register
def _thread_copy(stmt: signals.ThreadCopy, out: Writer) -> None:
    ends = (out.element(region.buffer, region.origin) for region in (stmt.dest, stmt.source))
    out.line(call("ptx_cp_async", *ends, str(stmt.dest.extents[-1]), out.expr(stmt.mask)))
