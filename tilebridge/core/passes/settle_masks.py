"""Takes masking out of the tiles that need none, and lets a GEMM clear its own accumulator.

A loop over registers often tests its position against a diagonal or an edge, and in most tiles every point gives the
same answer. The corners of the tile decide that once, and a loop without the test runs instead. A loop that then only
writes zeros to an accumulator becomes the `clear` of the GEMM behind it.
"""

from __future__ import annotations

import dataclasses

from tilebridge.core import loops
from tilebridge.core.addressing import throughout
from tilebridge.core.ir import (
    FALSE,
    TRUE,
    Body,
    Buffer,
    Const,
    Expr,
    Gemm,
    If,
    Kernel,
    Load,
    Op,
    Parallel,
    Space,
    Stmt,
    Store,
    const,
    is_op,
    walk,
)
from tilebridge.core.passes.context import Context
from tilebridge.core.passes.divergence import exits, has_side_effects, varies
from tilebridge.core.passes.infer_layouts import overwrites


def settle_masks(kernel: Kernel, context: Context) -> Kernel:
    if not any(isinstance(stmt, Gemm) for stmt in walk.statements(kernel.body)):
        return kernel

    def fuse(body: Body) -> Body:
        return _fuse_clears(tuple(walk.with_bodies(stmt, fuse) for stmt in body), context)

    split = walk.transform(kernel.body, lambda stmt: _split(stmt, context) if isinstance(stmt, Parallel) else None)
    return dataclasses.replace(kernel, body=fuse(split))


def _negated(condition: Expr) -> Expr:
    return _negated(condition.args[0]) & _negated(condition.args[1]) if is_op(condition, Op.OR) else ~condition


def _masks_out(value: Expr) -> float:
    """How much a value looks like a filler: a constant, and the more so the larger."""
    return abs(value.value) if isinstance(value, Const) else -1


def _usual_answers(loop: Parallel) -> dict[Expr, bool]:
    """Each test in the loop, with the answer that keeps the data."""
    answers = {}
    for stmt in walk.statements(loop.body):
        if isinstance(stmt, If):
            fillers = [inner for inner in stmt.then if isinstance(inner, Store) and isinstance(inner.value, Const)]
            answers[stmt.condition] = not fillers or len(fillers) < len(stmt.then)
        for node in walk.nodes(walk.expressions(stmt)):
            if is_op(node, Op.SELECT):
                answers[node.args[0]] = _masks_out(node.args[1]) <= _masks_out(node.args[2])
    return answers


def _split(loop: Parallel, context: Context) -> Body | None:
    if has_side_effects(loop):
        return None
    usual: Expr = TRUE
    answers = {}
    inner = walk.bound_within(loop.body)
    for test, answer in _usual_answers(loop).items():
        whole = throughout(test if answer else _negated(test), loop.vars)
        is_known = whole is not None and not whole.reads_memory and inner.isdisjoint(whole.free)
        if whole is not None and is_known and whole is not FALSE and not varies(whole, context.varying):
            usual, answers[test] = usual & whole, TRUE if answer else FALSE
    if not answers:
        return None

    def prune(stmt: Stmt) -> Body | None:
        if isinstance(stmt, If) and isinstance(stmt.condition, Const):
            return stmt.then if stmt.condition is TRUE else stmt.otherwise
        unchanged = isinstance(stmt, Store) and isinstance(stmt.value, Load) and stmt.value is stmt.buffer[stmt.indices]
        return () if unchanged else None

    plain = walk.transform(walk.Substitution(answers).body(loop.body), prune)
    simple = (dataclasses.replace(loop, body=plain),) if plain else ()
    context.note(loop.span, "tiles that lie wholly on one side of the test skip it")
    return simple if usual is TRUE else (If(usual, simple, (loop,), span=loop.span),)


def _zeroed(stmt: Stmt) -> Buffer | None:
    """The fragment, if all that the statement does is fill one with zeros."""
    if not (isinstance(stmt, Parallel) and len(stmt.body) == 1 and isinstance(store := stmt.body[0], Store)):
        return None
    buffer = store.buffer
    return (
        buffer
        if buffer.space is Space.FRAGMENT and store.value is const(0, buffer.dtype) and overwrites(stmt, buffer)
        else None
    )


def _fuse_clears(body: Body, context: Context) -> Body:
    slots: list[Body] = [(stmt,) for stmt in body]
    for place, stmt in enumerate(body):
        branches = isinstance(stmt, If) and len(stmt.then) == 1 and not stmt.condition.reads_memory
        buffer = _zeroed(stmt.then[0] if isinstance(stmt, If) and branches else stmt)
        if buffer is None:
            continue
        later = range(place + 1, len(body))
        user = next((n for n in later if context.effects(body[n]).touches(buffer) or exits((body[n],))), place)
        gemm = body[user]
        if isinstance(gemm, Gemm) and gemm.c == buffer.whole and buffer not in (gemm.a.buffer, gemm.b.buffer):
            when = stmt.condition if isinstance(stmt, If) else TRUE
            slots[place] = loops.guarded(~when, stmt.otherwise, stmt.span) if isinstance(stmt, If) else ()
            slots[user] = (dataclasses.replace(gemm, clear=gemm.clear | when),)
    return tuple(stmt for slot in slots for stmt in slot)
