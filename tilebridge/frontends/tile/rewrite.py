"""Rewrites a function so that its assignments and control flow go through a `Frame`. Positions are kept.

The rewritten function takes the frame and then every parameter, all by position. A statement becomes a few statements
at the same depth, so Python's limits on nesting are no nearer. Nested functions and classes stay as they are.
"""

from __future__ import annotations

import ast
import itertools
from collections.abc import Sequence
from typing import TypeVar

FRAME = "_tile_frame"
N = TypeVar("N", bound=ast.expr | ast.stmt)

_COMPARISONS = {ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge", ast.Eq: "eq", ast.NotEq: "ne"}


def _at(where: ast.expr | ast.stmt, node: N) -> N:
    node.lineno, node.end_lineno = where.lineno, where.end_lineno
    node.col_offset, node.end_col_offset = where.col_offset, where.end_col_offset
    return node


def _load(where: ast.expr | ast.stmt, name: str) -> ast.expr:
    return _at(where, ast.Name(name, ast.Load()))


def _call(where: ast.expr | ast.stmt, owner: str, method: str, *args: ast.expr | str | bool) -> ast.Call:
    function = _at(where, ast.Attribute(_load(where, owner), method, ast.Load()))
    # Python places a method call at its attribute's last line, so that must be the construct's first.
    function.end_lineno, function.end_col_offset = where.lineno, where.col_offset
    operands = [arg if isinstance(arg, ast.expr) else _at(where, ast.Constant(arg)) for arg in args]
    return _at(where, ast.Call(function, operands, []))


def _set(where: ast.expr | ast.stmt, name: str, value: ast.expr) -> ast.stmt:
    return _at(where, ast.Assign([_at(where, ast.Name(name, ast.Store()))], value))


def _do(call: ast.expr) -> ast.stmt:
    return _at(call, ast.Expr(call))


def _names(target: ast.expr) -> list[str]:
    items = target.elts if isinstance(target, ast.Tuple | ast.List) else [target]
    names = [item.id for item in items if isinstance(item, ast.Name)]
    return names if len(names) == len(items) else []


def parameters(definition: ast.FunctionDef) -> list[str]:
    """In the order of `inspect.signature`."""
    args = definition.args
    return [arg.arg for arg in (*args.posonlyargs, *args.args, args.vararg, *args.kwonlyargs, args.kwarg) if arg]


def rewrite(definition: ast.FunctionDef, local_names: Sequence[str]) -> ast.FunctionDef:
    """Consumes `definition`."""
    names = parameters(definition)
    body = _Rewriter(names, local_names).block(definition.body)
    args = [ast.copy_location(ast.arg(name), definition) for name in (FRAME, *names)]
    definition.args = ast.arguments([], args, None, [], [], None, [])
    definition.body, definition.decorator_list, definition.returns = body, [], None
    return definition


class _Rewriter(ast.NodeTransformer):
    def __init__(self, params: Sequence[str], local_names: Sequence[str]) -> None:
        self.params = frozenset(params)
        self.local_names = frozenset(local_names)
        self.serials = itertools.count()
        self.loops: list[str] = []

    def temporary(self) -> str:
        return f"_tile_{next(self.serials)}"

    def block(self, body: Sequence[ast.stmt]) -> list[ast.stmt]:
        results = [self.visit(stmt) for stmt in body]
        return [stmt for result in results for stmt in (result if isinstance(result, list) else [result])]

    def unchanged(self, node: ast.AST) -> ast.AST:
        return node

    visit_FunctionDef = visit_AsyncFunctionDef = visit_ClassDef = visit_Constant = unchanged

    def store(self, where: ast.expr | ast.stmt, target: ast.expr, value: ast.expr, how: str) -> list[ast.stmt]:
        """Assigns to any target. `how` is the frame's method for a plain name."""
        if isinstance(target, ast.Name):
            return [_set(where, target.id, _call(where, FRAME, how, target.id, value))]
        if not isinstance(target, ast.Tuple | ast.List):
            return [_at(where, ast.Assign([self.place(where, target)], value))]
        slots: list[ast.expr] = []
        parts: list[ast.stmt] = []
        for item in target.elts:
            slot = _at(item, ast.Name(self.temporary(), ast.Store()))
            slots.append(_at(item, ast.Starred(slot, ast.Store())) if isinstance(item, ast.Starred) else slot)
            parts += self.store(where, item.value if isinstance(item, ast.Starred) else item, _load(item, slot.id), how)
        items = _call(where, FRAME, "unpack", value) if how == "assign" else value
        return [_at(where, ast.Assign([_at(target, ast.Tuple(slots, ast.Store()))], items)), *parts]

    def place(self, where: ast.expr | ast.stmt, target: ast.expr) -> ast.Subscript | ast.Attribute:
        assert isinstance(target, ast.Subscript | ast.Attribute)
        self.generic_visit(target)
        target.value = _call(target.value, FRAME, "target", target.value)
        return _at(where, target)

    def named(self, target: ast.expr, value: ast.expr) -> list[ast.stmt]:
        """Offers the target's names to whatever the value allocates."""
        names = _names(target) if isinstance(value, ast.Call | ast.Tuple) else []
        return [_do(_call(target, FRAME, "naming", *names))] if names else []

    def visit_Assign(self, node: ast.Assign) -> list[ast.stmt]:
        result = self.named(node.targets[0], node.value)
        value = self.visit(node.value)
        if len(node.targets) == 1:
            return result + self.store(node, node.targets[0], value, "assign")
        kept = self.temporary()
        result.append(_set(node, kept, value))
        return result + [stmt for item in node.targets for stmt in self.store(node, item, _load(node, kept), "assign")]

    def visit_AugAssign(self, node: ast.AugAssign) -> list[ast.stmt]:
        node.value = self.visit(node.value)
        if not isinstance(node.target, ast.Name):
            node.target = self.place(node, node.target)
            return [node]
        target, kept = node.target, self.temporary()
        node.target = _at(target, ast.Name(kept, ast.Store()))
        before = _set(node, kept, self.visit(_load(target, target.id)))
        return [before, node, *self.store(node, target, _load(node, kept), "assign")]

    def visit_AnnAssign(self, node: ast.AnnAssign) -> list[ast.stmt]:
        target = node.target
        if node.value is not None:
            value = node.value
            if isinstance(node.annotation, ast.Attribute):
                value = _call(node, FRAME, "annotated", value, node.annotation)
            return self.visit_Assign(_at(node, ast.Assign([target], value)))
        if isinstance(target, ast.Name) and target.id in self.params:
            call = _call(node, FRAME, "declare", target.id, _load(target, target.id), self.visit(node.annotation))
            return [_set(node, target.id, call)]
        return [_at(node, ast.Pass())]

    def visit_With(self, node: ast.With) -> list[ast.stmt]:
        first, *others = node.items
        body = self.visit_With(_at(node, ast.With(others, node.body))) if others else self.block(node.body)
        before: list[ast.stmt] = []
        if (target := first.optional_vars) is not None:
            before = self.named(target, first.context_expr)
            first.optional_vars = _at(target, ast.Name(kept := self.temporary(), ast.Store()))
            body = self.store(target, target, _load(target, kept), "bind") + body
        first.context_expr = self.visit(first.context_expr)
        return [*before, _at(node, ast.With([first], body))]

    def visit_If(self, node: ast.If) -> list[ast.stmt]:
        test, branch = node.test, self.temporary()
        return [
            _set(test, branch, _call(test, FRAME, "branch", self.visit(test))),
            _at(node, ast.If(_call(test, branch, "then"), self.block(node.body), [])),
            _at(node, ast.If(_call(test, branch, "otherwise"), self.block(node.orelse) or [_at(test, ast.Pass())], [])),
            _do(_call(test, branch, "close")),
        ]

    def loop_bodies(self, node: ast.For | ast.While, loop: str) -> None:
        self.loops.append(loop)
        node.body = self.block(node.body)
        self.loops.pop()
        if node.orelse:
            node.orelse = [_do(_call(node, loop, "check_else")), *self.block(node.orelse)]

    def visit_For(self, node: ast.For) -> list[ast.stmt]:
        source, target, loop, item = node.iter, node.target, self.temporary(), self.temporary()
        start = _set(source, loop, _call(source, FRAME, "for_loop", self.visit(source), *_names(target)))
        self.loop_bodies(node, loop)
        node.iter = _at(source, ast.Attribute(_load(source, loop), "items", ast.Load()))
        node.target = _at(target, ast.Name(item, ast.Store()))
        node.body = self.store(target, target, _load(target, item), "bind") + node.body
        return [start, node, _do(_call(source, loop, "close"))]

    def visit_While(self, node: ast.While) -> list[ast.stmt]:
        test, loop = node.test, self.temporary()
        start = _set(test, loop, _call(test, FRAME, "while_loop", isinstance(test, ast.Constant) and bool(test.value)))
        steps: list[ast.expr] = [_call(test, loop, "begin"), _call(test, loop, "test", self.visit(test))]
        node.test = _at(test, ast.BoolOp(ast.And(), steps))
        self.loop_bodies(node, loop)
        return [start, node, _do(_call(test, loop, "close"))]

    def visit_Break(self, node: ast.Break) -> ast.stmt:
        return _at(node, ast.If(_call(node, self.loops[-1], "breaks"), [node], []))

    def visit_Continue(self, node: ast.Continue) -> ast.stmt:
        return _at(node, ast.If(_call(node, self.loops[-1], "continues"), [node], []))

    def visit_Return(self, node: ast.Return) -> ast.stmt:
        self.generic_visit(node)
        return _at(node, ast.If(_call(node, FRAME, "returns", node.value is not None), [node], []))

    def visit_Assert(self, node: ast.Assert) -> ast.stmt:
        """The test moves out of the `assert`, so that a check on the device does not vanish under -O."""
        text = str(node.msg.value) if isinstance(node.msg, ast.Constant) else ast.unparse(node.test)
        holds = _call(node, FRAME, "holds", self.visit(node.test), text)
        node.test = _at(node, ast.Constant(False))
        return _at(node, ast.If(holds, [_at(node, ast.Pass())], [node]))

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if isinstance(node.ctx, ast.Load) and node.id in self.local_names:
            return _call(node, FRAME, "read", node.id, node)
        return node

    def inner_scope(self, node: ast.Lambda | ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp) -> ast.expr:
        """Its own variables are not the function's, whatever their names."""
        if isinstance(node, ast.Lambda):
            own = {arg.arg for arg in ast.walk(node.args) if isinstance(arg, ast.arg)}
        else:
            own = {name.id for loop in node.generators for name in ast.walk(loop.target) if isinstance(name, ast.Name)}
        outer, self.local_names = self.local_names, self.local_names - own
        self.generic_visit(node)
        self.local_names = outer
        return node

    visit_Lambda = visit_ListComp = visit_SetComp = visit_DictComp = visit_GeneratorExp = inner_scope

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        if isinstance(node.func, ast.Name) and node.func.id in ("range", "min", "max"):
            call = _call(node, FRAME, "builtin", node.func, *node.args)
            call.keywords = node.keywords
            return call
        return node

    def choice(self, where: ast.expr, test: ast.expr, then: ast.expr, otherwise: ast.expr) -> ast.expr:
        nothing = _at(where, ast.Constant(None))
        first = ast.IfExp(_call(where, FRAME, "then", test), _call(then, FRAME, "keep", then), nothing)
        second = ast.IfExp(_call(where, FRAME, "otherwise"), _call(otherwise, FRAME, "keep", otherwise), nothing)
        return _call(where, FRAME, "chosen", _at(where, first), _at(where, second))

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        return self.choice(node, self.visit(node.test), self.visit(node.body), self.visit(node.orelse))

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        is_or = isinstance(node.op, ast.Or)
        result: ast.expr = self.visit(node.values[0])
        for operand in node.values[1:]:
            arms = [_call(operand, FRAME, "truth", self.visit(operand)), _call(node, FRAME, "tested", is_or)]
            result = self.choice(node, result, *(reversed(arms) if is_or else arms))
        return result

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        self.generic_visit(node)
        return _call(node, FRAME, "negate", node.operand) if isinstance(node.op, ast.Not) else node

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        self.generic_visit(node)
        if len(node.ops) == 1 or any(type(op) not in _COMPARISONS for op in node.ops):
            return node
        names = _at(node, ast.Tuple([_at(node, ast.Constant(_COMPARISONS[type(op)])) for op in node.ops], ast.Load()))
        return _call(node, FRAME, "compare", names, node.left, *node.comparators)
