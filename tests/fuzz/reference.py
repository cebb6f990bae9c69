"""Runs the source of a kernel with NumPy, and with nothing of the compiler's.

Blocks run one after another. Within a block all lanes run each statement together, under a mask.
"""

import ast
import contextlib
import itertools
import operator
import zlib

import numpy as np

from tests.fuzz.arrays import Array, Box, Element, convert, numpy_dtype, promote, require, uniform
from tests.fuzz.operations import OF_LANES, OF_SCALARS, OF_TILES

_OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.RShift: operator.rshift,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}
_ORDERING = ("sync_threads", "sync_grid", "alloc_barrier", "mbarrier_wait_parity", "mbarrier_arrive", "wait_wgmma")
"""These mean nothing where every statement is finished before the next."""
_MOST_TRIPS = 10_000
_MARGIN = 64
"""Elements on both sides of each tensor, where a stray store shows."""


def definition_in(tree):
    return next(node for node in tree.body if isinstance(node, ast.FunctionDef))


def arguments(source):
    """A value for each parameter, which depends on its name alone. The dynamic size `n37` is 37.

    A tensor whose name ends in `_odd` starts one element past an aligned address.
    """
    values = {}
    for parameter in definition_in(ast.parse(source)).args.args:
        name, random = parameter.arg, np.random.default_rng(zlib.crc32(parameter.arg.encode()))
        if not isinstance(parameter.annotation, ast.Call):
            values[name] = int(random.integers(4))
            continue
        shape, *strides, dtype = map(_Block({}).value, parameter.annotation.args)
        strides = strides[0] if strides else np.cumprod([1, *shape[:0:-1]])[::-1]
        dtype, start = numpy_dtype(dtype), _MARGIN + name.endswith("_odd")
        memory = random.integers(0 if dtype.kind == "u" else -3, 4, start + shape[0] * strides[0] + _MARGIN)
        strides = [stride * dtype.itemsize for stride in strides]
        values[name] = np.ndarray(shape, dtype, memory.astype(dtype), start * dtype.itemsize, strides)
    return values


def run(source, values):
    """Updates the tensors among `values`, or raises `Undefined`."""
    names = {name: Array(v, "global") if isinstance(v, np.ndarray) else v for name, v in values.items()}
    with np.errstate(all="ignore"):
        for launch in definition_in(ast.parse(source)).body:
            (item,) = launch.items
            grid, options = _Block(names).operands(item.context_expr)
            for position in itertools.product(*map(range, grid)):
                block = _Block(names, options.get("threads", 128))
                block.bind(item.optional_vars, [np.int64(index) for index in position])
                block.body(launch.body)


class _Variable(Array):
    pass


class _Block:
    def __init__(self, names, threads=1):
        self.names = dict(names)
        self.active = np.ones(threads, bool)
        self.broken = self.active
        self.in_parallel = False

    def bind(self, target, values):
        names = [name.id for name in getattr(target, "elts", [target])] if target else []
        self.names.update(zip(names, values, strict=False))

    @contextlib.contextmanager
    def only(self, condition):
        others = self.active & ~np.asarray(condition, bool)
        self.active = self.active & ~others
        yield
        self.active = self.active | others

    def body(self, statements):
        for node in statements:
            if self.active.any():
                self.statement(node)

    def statement(self, node):
        match node:
            case ast.Assign(targets=[ast.Name(id=name)]) if not isinstance(self.names.get(name), _Variable):
                self.names[name] = self.value(node.value)
            case ast.Assign(targets=[target], value=ast.Call(func=ast.Attribute(attr="alloc_var"))):
                self.names[target.id] = self.value(node.value)
            case ast.Assign(targets=[target]):
                value, place = self.value(node.value), self.place(target)
                place.array.store(place.indices, value, self.active)
            case ast.AugAssign(op=ast.Add()) if self.in_parallel and self.is_shared_by_points(node.target):
                OF_LANES["atomic_add"](self.active, self.place(node.target), self.value(node.value))
            case ast.AugAssign():
                self.statement(ast.Assign([node.target], ast.BinOp(node.target, node.op, node.value)))
            case ast.If():
                condition = np.asarray(self.value(node.test), bool)
                for holds, body in ((condition, node.body), (~condition, node.orelse)):
                    with self.only(holds):
                        self.body(body)
            case ast.With() if node.items[0].context_expr.func.attr == "ws":
                self.body(node.body)
            case ast.With():
                (first, count), _ = self.operands(node.items[0].context_expr)
                thread = np.arange(len(self.active))
                with self.only((thread >= first) & (thread < first + count)):
                    self.body(node.body)
            case ast.For() if node.iter.func.attr == "Parallel":
                self.parallel(node)
            case ast.For():
                bounds, _ = self.operands(node.iter)
                start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]

                def goes_on(trip):
                    self.bind(node.target, [index := start + np.int64(trip) * step])
                    return index < stop if step > 0 else index > stop

                self.loop(goes_on, node.body)
            case ast.While():
                self.loop(lambda _: self.value(node.test), node.body)
            case ast.Break() | ast.Continue():
                self.broken = self.broken | (self.active & isinstance(node, ast.Break))
                self.active = np.zeros_like(self.active)
            case ast.Return():
                self.active = np.zeros_like(self.active)  # Random programs return outside all loops.
            case ast.Expr():
                self.value(node.value)

    def is_shared_by_points(self, target):
        place = self.place(target)
        _, cells = place.array.cells(place.indices, self.active)
        return len(np.unique(np.ravel_multi_index(cells, place.array.data.shape))) < len(cells[0])

    def loop(self, goes_on, body):
        entered, outer = self.active, self.broken
        self.broken = ~entered
        for trip in itertools.count():
            require(trip < _MOST_TRIPS, "a loop does not end")
            self.broken = self.broken | ~np.asarray(goes_on(trip), bool)
            if self.broken.all():
                break
            self.active = ~self.broken
            self.body(body)
            self.active = ~self.broken
        self.active, self.broken = entered, outer

    def parallel(self, node):
        require(self.active, "only some threads reach a parallel loop")
        extents = [max(uniform(extent), 0) for extent in self.operands(node.iter)[0]]
        points = np.indices(extents).reshape(len(extents), -1)
        inner = _Block({}, points.shape[1])
        for name, value in self.names.items():
            if not isinstance(value, np.ndarray):
                inner.names[name] = value
            elif np.all(value == value.flat[0]):
                inner.names[name] = value.flat[0]
        inner.in_parallel = True
        inner.bind(node.target, points)
        inner.body(node.body)

    def place(self, node):
        """The element or box that a name or a subscript stands for."""
        array = self.names[getattr(node, "value", node).id]
        parts = getattr(node.slice, "elts", [node.slice]) if isinstance(node, ast.Subscript) else [ast.Constant(0)]
        if any(isinstance(part, ast.Slice) for part in parts):
            spans = [self.span(part, extent) for part, extent in zip(parts, array.data.shape, strict=True)]
            return Box(array, *zip(*spans, strict=True))
        indices = tuple(np.asarray(self.value(part), np.int64) for part in parts)
        if array.space == "local" and self.in_parallel:
            require(array.data == array.data[:1], "a parallel loop uses a value that differs between threads")
            return Element(array, (0, *indices))
        return Element(array, (np.arange(len(self.active)), *indices) if array.space in ("local", "point") else indices)

    def span(self, part, extent):
        if not isinstance(part, ast.Slice):
            return uniform(self.value(part)), 1
        start = uniform(self.value(part.lower)) if part.lower else 0
        return start, (uniform(self.value(part.upper)) if part.upper else extent) - start

    def value(self, node):
        match node:
            case ast.Constant():
                return node.value
            case ast.Tuple():
                return tuple(map(self.value, node.elts))
            case ast.Attribute():
                return node.attr
            case ast.Name(id=name) if name not in self.names:
                require(name[0] == "n" and name[1:].isdigit(), f"{name} is not defined")
                return np.int64(name[1:])
            case ast.Name(id=name) if not isinstance(self.names[name], _Variable):
                return self.names[name]
            case ast.Name() | ast.Subscript():
                place = self.place(node)
                return place if isinstance(place, Box) else place.array.load(place.indices, self.active)
            case ast.UnaryOp():
                return (np.logical_not if isinstance(node.op, ast.Not) else operator.neg)(self.value(node.operand))
            case ast.BinOp(left=a, op=op, right=b) | ast.Compare(left=a, ops=[op], comparators=[b]):
                return _OPERATORS[type(op)](*promote(self.value(a), self.value(b)))
            case ast.BoolOp(values=[first, *rest]):
                rest = ast.BoolOp(node.op, rest) if len(rest) > 1 else rest[0]
                arms = (rest, ast.Constant(False)) if isinstance(node.op, ast.And) else (ast.Constant(True), rest)
                return self.choose(first, *arms)
            case ast.Lambda():
                names = [parameter.arg for parameter in node.args.args]
                return lambda *values: _Block(dict(zip(names, values, strict=True))).value(node.body)
            case ast.Call():
                return self.call(node.func.attr, node)
        raise NotImplementedError(ast.unparse(node))

    def choose(self, test, then, otherwise):
        """Each lane evaluates only its own arm."""
        condition, arms = np.asarray(self.value(test), bool), []
        for holds, arm in ((condition, then), (~condition, otherwise)):
            with self.only(holds) if len(self.active) > 1 or condition.size == 1 else contextlib.nullcontext():
                arms.append(self.value(arm))
        return np.where(condition, *promote(*arms))

    def operands(self, call, places=0):
        """The first `places` are not loaded."""
        values = [
            self.place(node) if n < places and isinstance(node, ast.Subscript) else self.value(node)
            for n, node in enumerate(call.args)
        ]
        return values, {keyword.arg: self.value(keyword.value) for keyword in call.keywords if keyword.arg != "barrier"}

    def call(self, name, node):
        if name in _ORDERING:
            return None
        if name == "if_then_else":
            return self.choose(*node.args)
        values, options = self.operands(node, 2 if name.endswith("copy") else name.startswith("atomic_"))
        if name == "get_thread_binding":
            return np.arange(len(self.active))
        if name.startswith("alloc_"):
            return self.allocate(name.removeprefix("alloc_"), *values)
        if name in OF_LANES:
            return OF_LANES[name](self.active, *values, **options)
        if name in OF_TILES:
            require(self.active, "only some threads reach a tile operation")
            return OF_TILES[name](*values, **options)
        return OF_SCALARS[name](*values) if name in OF_SCALARS else convert(values[0], numpy_dtype(name))

    def allocate(self, space, first, second):
        lanes, private = len(self.active), "point" if self.in_parallel else "local"
        if space == "var":
            variable = _Variable(np.zeros((lanes, 1), numpy_dtype(first)), private)
            variable.store((np.arange(lanes), 0), second, self.active)
            return variable
        shape = (lanes, *first) if space == "local" else first
        return Array(np.zeros(shape, numpy_dtype(second)), private if space == "local" else space)
