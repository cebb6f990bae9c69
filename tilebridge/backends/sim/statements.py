"""Statements that never wait for another thread and never jump. Each becomes a function that runs it for a frame."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from tilebridge.backends.sim import atomics, instructions
from tilebridge.backends.sim.batch import Batch
from tilebridge.backends.sim.expressions import Plan
from tilebridge.backends.sim.frames import Frame
from tilebridge.backends.sim.independence import is_independent
from tilebridge.core.errors import InternalError, UnsupportedError
from tilebridge.core.ir import (
    Assert,
    Atomic,
    Expr,
    For,
    If,
    Instruction,
    Issue,
    Let,
    Move,
    Print,
    Space,
    Stmt,
    Store,
    static,
)
from tilebridge.core.ir.foreign import Foreign
from tilebridge.core.ir.ops import Array
from tilebridge.plugins.simulation import AssertionFailed, Model

Action: TypeAlias = Callable[[Batch, Frame], None]

_MOST_LANES = 1 << 17
"""A loop is expanded only up to this many lanes: longer arrays leave the processor's cache, and gain nothing."""


@dataclass(frozen=True)
class Context:
    """What the translation of a kernel depends on."""

    models: Mapping[type[Instruction], Model]
    aliased: bool
    """Whether different global buffers share memory."""

    def model(self, stmt: Issue) -> Model:
        kind = type(stmt.instruction)
        if kind not in self.models:
            hint = "The target's backend supplies models through the hook tilebridge_instruction_models."
            raise UnsupportedError(f"the simulator has no model of the instruction {kind.__name__}", stmt.span, hint)
        return self.models[kind]


def sequence(body: Iterable[Stmt], context: Context) -> Action:
    actions = [(stmt.span, _action(stmt, context)) for stmt in body]

    def run(batch: Batch, frame: Frame) -> None:
        outer = batch.span
        for span, action in actions:
            batch.span = span or outer
            action(batch, frame)
        batch.span = outer

    return run


@functools.singledispatch
def _action(stmt: Stmt, context: Context) -> Action:
    raise InternalError(f"{type(stmt).__name__} is no statement of the thread level", stmt.span)


@_action.register
def _let(stmt: Let, context: Context) -> Action:
    plan = Plan(stmt.value)

    def run(batch: Batch, frame: Frame) -> None:
        (frame.values[stmt.var],) = plan(batch, frame)

    return run


@_action.register
def _store(stmt: Store, context: Context) -> Action:
    plan, buffer = Plan(*stmt.indices, stmt.value), stmt.buffer
    if stmt.value.dtype is not buffer.dtype:
        raise InternalError(f"a {stmt.value.dtype} is stored to {buffer.name}, which holds {buffer.dtype}", stmt.span)

    def run(batch: Batch, frame: Frame) -> None:
        index, value = plan(batch, frame)
        if buffer.space is Space.LOCAL:
            batch.registers(buffer).store(buffer, frame.threads, index, value)
        else:
            batch.store(buffer, frame.threads, frame.each(index), frame.each(value)[:, None])

    return run


@_action.register
def _move(stmt: Move, context: Context) -> Action:
    source, dest, count = stmt.source.buffer, stmt.dest.buffer, stmt.source.count
    mask, offsets, dest_offset = Plan(stmt.mask), Plan(stmt.source.offset, stmt.dest.offset), Plan(stmt.dest.offset)

    def run(batch: Batch, frame: Frame) -> None:
        (wanted,) = mask(batch, frame)
        active = frame.where(wanted)
        if active is not None:
            start, end = offsets(batch, active)
            if source.space is Space.LOCAL:
                values = batch.registers(source).load(source, active.threads, start, count, aligned=True)
            else:
                values = batch.load(source, active.threads, active.each(start), count)
            if dest.space is Space.LOCAL:
                batch.registers(dest).store(dest, active.threads, end, values, count, aligned=True)
            else:
                batch.store(dest, active.threads, active.each(end), values)
        if active is not frame and dest.space is Space.LOCAL and (masked := frame.where(~wanted)) is not None:
            zero = np.zeros((), dest.dtype.numpy)
            batch.registers(dest).store(dest, masked.threads, dest_offset(batch, masked)[0], zero, count)

    return run


@_action.register
def _if(stmt: If, context: Context) -> Action:
    plan, then, otherwise = Plan(stmt.condition), sequence(stmt.then, context), sequence(stmt.otherwise, context)

    def run(batch: Batch, frame: Frame) -> None:
        (condition,) = plan(batch, frame)
        if (taken := frame.where(condition)) is not None:
            then(batch, taken)
        if stmt.otherwise and (rest := frame.where(~condition)) is not None:
            otherwise(batch, rest)

    return run


@_action.register
def _for(stmt: For, context: Context) -> Action:
    plan, body, trips = Plan(stmt.extent), sequence(stmt.body, context), static(stmt.extent) or 0
    independent = functools.cache(lambda: is_independent(stmt, context.aliased))

    def run(batch: Batch, frame: Frame) -> None:
        # A profile counts what each wave asks for in each iteration.
        if trips > 1 and trips * len(frame) <= _MOST_LANES and batch.settings.profile is None and independent():
            picks, counter = np.divmod(np.arange(trips * len(frame)), trips)
            expanded = frame.nested(picks)
            expanded.values[stmt.var] = counter
            body(batch, expanded)
            return
        (extent,) = plan(batch, frame)
        least = extent.min()
        for iteration in range(extent.max()):
            active = frame if iteration < least else frame.nested((iteration < extent).nonzero()[0])
            active.values[stmt.var] = np.asarray(iteration, stmt.var.dtype.numpy)
            body(batch, active)

    return run


@_action.register
def _atomic(stmt: Atomic, context: Context) -> Action:
    mask = Plan(stmt.mask)
    operands = Plan(*stmt.indices, *stmt.values, *([] if stmt.expected is None else [stmt.expected]))

    def run(batch: Batch, frame: Frame) -> None:
        wanted = frame.each(mask(batch, frame)[0])
        old = np.zeros((len(frame), stmt.width), stmt.buffer.dtype.numpy)
        if (active := frame.where(wanted)) is not None:
            index, *values = map(active.each, operands(batch, active))
            old[wanted] = atomics.execute(batch, stmt, active.threads, index, values)
        frame.values.update(zip(stmt.results, np.ascontiguousarray(old.T), strict=False))

    return run


@_action.register
def _issue(stmt: Issue, context: Context) -> Action:
    return functools.partial(instructions.Call(stmt), context.model(stmt).run)


@_action.register
def _foreign(stmt: Foreign, context: Context) -> Action:
    hint = "Run the kernel on its device, or write that step in the language."
    raise UnsupportedError("the simulator cannot run inline assembly or a call of vendor code", stmt.span, hint)


def _text(value: Array) -> str:
    return str(value.item()) if value.dtype.kind in "biu" else f"{float(value):g}"


@_action.register
def _print(stmt: Print, context: Context) -> Action:
    plan = Plan(*(part for part in stmt.parts if isinstance(part, Expr)))

    def run(batch: Batch, frame: Frame) -> None:
        columns = [frame.each(value) for value in plan(batch, frame)]
        for lane in range(len(frame)):
            values = (column[lane] for column in columns)
            print("".join(part if isinstance(part, str) else _text(next(values)) for part in stmt.parts))

    return run


@_action.register
def _assert(stmt: Assert, context: Context) -> Action:
    plan = Plan(stmt.condition)

    def run(batch: Batch, frame: Frame) -> None:
        if (failed := frame.where(~plan(batch, frame)[0])) is not None:
            message = f"an assertion fails in {batch.describe(failed.threads)}"
            raise AssertionFailed(f"{message}: {stmt.message}" if stmt.message else message, batch.span)

    return run
