"""Walking and rewriting the IR. Both follow from the statements' fields, so a new statement needs no code here.

A rewrite returns unchanged nodes as they are.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from tilebridge.core.ir import arith
from tilebridge.core.ir.buffers import Buffer, Region, Run
from tilebridge.core.ir.expr import Address, Expr, Load, Var
from tilebridge.core.ir.statements import Body, Stmt

S = TypeVar("S", bound=Stmt)
R = TypeVar("R")
N = TypeVar("N")
_args = operator.attrgetter("args")
_reads_memory = operator.attrgetter("reads_memory")


@dataclasses.dataclass(frozen=True)
class _Fields:
    operands: tuple[str, ...]
    binders: tuple[str, ...]
    bodies: tuple[str, ...]


class _FieldsByKind(dict[type[Stmt], _Fields]):
    def __missing__(self, kind: type[Stmt]) -> _Fields:
        fields = [field for field in dataclasses.fields(kind) if field.name != "span"]
        self[kind] = _Fields(
            tuple(field.name for field in fields if not field.metadata),
            tuple(field.name for field in fields if "binds" in field.metadata),
            tuple(field.name for field in fields if "nested" in field.metadata),
        )
        return self[kind]


_fields = _FieldsByKind()


def remembered(compute: Callable[[Stmt], R]) -> Callable[[Stmt], R]:
    """Keeps a fact about a statement on the statement, which never changes. Most outlive many passes."""
    key = f"_{compute.__name__}"

    @functools.wraps(compute)
    def fact(stmt: Stmt) -> R:
        facts = stmt.__dict__
        if key not in facts:
            facts[key] = compute(stmt)
        result: R = facts[key]
        return result

    return fact


def _leaves(stmt: Stmt, names: tuple[str, ...]) -> list[object]:
    leaves: list[object] = []
    for name in names:
        value = getattr(stmt, name)
        leaves += value if isinstance(value, tuple) else (value,)
    return leaves


def bodies(stmt: Stmt) -> list[Body]:
    return [getattr(stmt, name) for name in _fields[type(stmt)].bodies]


def bound(stmt: Stmt) -> list[Var]:
    """The variables that the statement itself defines."""
    return [var for var in _leaves(stmt, _fields[type(stmt)].binders) if isinstance(var, Var)]


def statements(body: Iterable[Stmt]) -> Iterator[Stmt]:
    """Every statement, nested ones too, parents first."""
    stack = [*body][::-1]
    while stack:
        yield (stmt := stack.pop())
        for name in _fields[type(stmt)].bodies[::-1]:
            stack += getattr(stmt, name)[::-1]


@remembered
def expressions(stmt: Stmt) -> tuple[Expr, ...]:
    """The statement's own operand expressions, without those of its bodies."""
    found: list[Expr] = []
    for leaf in _leaves(stmt, _fields[type(stmt)].operands):
        if isinstance(leaf, Expr):
            found.append(leaf)
        elif isinstance(leaf, Region):
            found += leaf.origin
        elif isinstance(leaf, Run):
            found.append(leaf.offset)
    return tuple(found)


def nodes(roots: Iterable[Expr], descend: Callable[[Expr], bool] | None = None) -> list[Expr]:
    """Each distinct node that `descend` accepts, operands first."""
    return operands_first(roots, _args, descend)


def operands_first(
    roots: Iterable[N], operands: Callable[[N], Iterable[N]], descend: Callable[[N], bool] | None = None
) -> list[N]:
    """The nodes of any graph without cycles, however deep."""
    found: list[N] = []
    seen: set[N] = set()
    stack: list[tuple[N, Iterator[N]]] = []
    rest = iter(roots)
    while True:
        for node in rest:
            if node not in seen and (descend is None or descend(node)):
                seen.add(node)
                if inner := operands(node):
                    stack.append((node, rest))
                    rest = iter(inner)
                    break
                found.append(node)
        else:
            if not stack:
                return found
            node, rest = stack.pop()
            found.append(node)


def loads(roots: Iterable[Expr]) -> list[Load]:
    reading = [root for root in roots if root.reads_memory]
    return [node for node in nodes(reading, _reads_memory) if isinstance(node, Load)] if reading else []


@remembered
def _own_buffers(stmt: Stmt) -> tuple[Buffer, ...]:
    leaves = (*nodes(expressions(stmt)), *_leaves(stmt, _fields[type(stmt)].operands))
    named = (leaf.buffer if isinstance(leaf, (Region, Run, Load, Address)) else leaf for leaf in leaves)
    return tuple(buffer for buffer in named if isinstance(buffer, Buffer))


def buffers(body: Iterable[Stmt]) -> list[Buffer]:
    """Every buffer that the statements mention, in order of first appearance."""
    return list({buffer: None for stmt in statements(body) for buffer in _own_buffers(stmt)})


def bound_within(body: Iterable[Stmt]) -> set[Var]:
    """The variables that the statements, or any nested in them, bind."""
    return {var for stmt in statements(body) for var in bound(stmt)}


def used(body: Iterable[Stmt]) -> set[Var]:
    """Every variable that the statements use."""
    return {var for stmt in statements(body) for value in expressions(stmt) for var in value.free}


def with_bodies(stmt: S, change: Callable[[Body], Iterable[Stmt]]) -> S:
    changed: dict[str, Any] = {}
    for name in _fields[type(stmt)].bodies:
        if (body := tuple(change(getattr(stmt, name)))) != getattr(stmt, name):
            changed[name] = body
    return dataclasses.replace(stmt, **changed) if changed else stmt


def transform(body: Iterable[Stmt], change: Callable[[Stmt], Iterable[Stmt] | None]) -> Body:
    """Replaces each statement, children first, by those that `change` gives for it. None keeps it."""
    result: list[Stmt] = []
    for original in body:
        nests = _fields[type(original)].bodies
        stmt = with_bodies(original, lambda inner: transform(inner, change)) if nests else original
        replacement = change(stmt)
        result.extend((stmt,) if replacement is None else replacement)
    return tuple(result)


class Substitution:
    """Replaces expressions and buffers, and simplifies the result. A replacement is not itself searched."""

    def __init__(self, values: Mapping[Any, Expr], buffers: Mapping[Buffer, Buffer] | None = None) -> None:
        self.known: dict[Expr, Expr] = dict(values)
        self.buffers = {} if buffers is None else buffers

    def visit(self, original: Expr, args: tuple[Expr, ...]) -> Expr:
        """The replacement of a node whose operands have become `args`. Subclasses add their rules here."""
        if isinstance(original, Load) and original.buffer in self.buffers:
            return arith.load(self.buffers[original.buffer], args)
        return original if args == original.args else arith.rebuild(original, args)

    def __call__(self, value: Expr) -> Expr:
        known = self.known
        if value not in known:
            for node in nodes([value], lambda node: node not in known) if value.args else (value,):
                known[node] = self.visit(node, tuple(map(known.__getitem__, node.args)))
        return known[value]

    def field(self, value: Any) -> Any:
        if isinstance(value, Expr):
            return self(value)
        if isinstance(value, tuple):
            return tuple([self.field(item) for item in value])
        if isinstance(value, Buffer):
            return self.buffers.get(value, value)
        if isinstance(value, Region):
            return Region(self.field(value.buffer), self.field(value.origin), value.extents)
        if isinstance(value, Run):
            return Run(self.field(value.buffer), self(value.offset), value.count)
        return value

    def operands(self, stmt: S) -> S:
        """The statement with its own operands replaced, and its bodies as they were."""
        changed = {}
        for name in _fields[type(stmt)].operands:
            if (value := self.field(old := getattr(stmt, name))) != old:
                changed[name] = value
        return dataclasses.replace(stmt, **changed) if changed else stmt

    def body(self, body: Iterable[Stmt]) -> Body:
        return transform(body, lambda stmt: (self.operands(stmt),))


def substitute(value: Expr, values: Mapping[Any, Expr]) -> Expr:
    return Substitution(values)(value)
