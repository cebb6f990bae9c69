"""Compares a compiled program with the reference, and cuts a failing one down."""

import ast
import linecache
import re
import traceback
import zlib

import numpy as np

import tilebridge
from tests.fuzz import reference
from tilebridge.backends import sim
from tilebridge.core.options import Options
from tilebridge.runtime import destinations
from tilebridge.runtime.compiler import to_program


class WrongValue(AssertionError):
    pass


def shared_bytes(target):
    """The CPU has no limit, and gets the programs of a small GPU."""
    return min(destinations.resolve(target).target.shared_bytes, 228 << 10) if target != "cpu" else 64 << 10


def traced(source):
    name = f"<random program {zlib.crc32(source.encode()):08x}>"
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    scope = {}
    exec(compile(source, name, "exec"), scope)
    return scope["main"]


def _call(kernel, *arguments):
    kernel(*arguments)


def check(source, target, run=_call, seed=0, options=None):
    """Gives the kernel. Raises `Undefined` if the program has no one right answer, and `WrongValue` if it misses it."""
    expected, actual = reference.arguments(source), reference.arguments(source)
    reference.run(source, expected)
    kernel = tilebridge.JITKernel(to_program(traced(source)), target, options or Options())
    with sim.configure(seed=seed, step_limit=300):
        run(kernel, *actual.values())
    for name, value in actual.items():
        if isinstance(value, np.ndarray) and not np.array_equal(value.base, expected[name].base):
            places = np.argwhere(value != expected[name])
            if not len(places):
                raise WrongValue(f"memory around {name} has changed")
            first = tuple(map(int, places[0]))
            sample = f"{name}{list(first)} is {value[first]}, not {expected[name][first]}"
            raise WrongValue(f"{len(places)} of {value.size} elements are wrong: {sample}")
    return kernel


def signature(error):
    """What failures of one cause have in common."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return type(error).__name__ if isinstance(error, WrongValue) else f"{type(error).__name__} in {frame.name}"


def reduced(source, fails):
    """The least program found, by deleting statements and simplifying expressions, for which `fails` still holds."""
    tree, size = ast.parse(source), None
    while size != (size := len(source)):
        for parent in ast.walk(reference.definition_in(tree)):
            for simpler in _simplifications(parent):
                with simpler:
                    candidate = _tidied(tree)
                    if len(candidate) < len(source) and fails(candidate):
                        source, simpler.kept = candidate, True
        tree = ast.parse(source)
    return source


class _Change:
    """Replaces a child of a node for the length of a `with` block, or for good once `kept` is set."""

    def __init__(self, parent, field, value):
        self.parent, self.field, self.value, self.kept = parent, field, value, False

    def __enter__(self):
        self.old = getattr(self.parent, self.field)
        setattr(self.parent, self.field, self.value)

    def __exit__(self, *_):
        if not self.kept:
            setattr(self.parent, self.field, self.old)


def _simplifications(parent):
    for field in ("body", "orelse") if isinstance(parent, ast.With | ast.For | ast.While | ast.If) else ():
        for statement in reversed(getattr(parent, field, [])):
            for stand_in in ([], *(getattr(statement, inner, None) for inner in ("body", "orelse"))):
                body = getattr(parent, field)
                if statement in body and stand_in is not None and "alloc_" not in ast.unparse(statement).split("\n")[0]:
                    place = body.index(statement)
                    body = body[:place] + stand_in + body[place + 1 :]
                    if body or field == "orelse":
                        yield _Change(parent, field, body)
    if isinstance(parent, ast.Assign | ast.AugAssign | ast.If):
        field = "test" if isinstance(parent, ast.If) else "value"
        operands = [node for node in ast.walk(getattr(parent, field)) if isinstance(node, ast.Subscript | ast.Compare)]
        for operand in operands[:4] if "alloc_" not in ast.unparse(getattr(parent, field)) else ():
            yield _Change(parent, field, operand)


def _tidied(tree):
    """The source, without the declarations that nothing uses."""
    tree = ast.parse(ast.unparse(tree))
    function = reference.definition_in(tree)
    for owner, field in ((function.body[0], "body"), (function.args, "args"), (tree, "body")):
        words = re.findall(r"(?<!')\b\w+", ast.unparse(tree))
        kept = [node for node in getattr(owner, field) if words.count(_declared(node)) != 1]
        setattr(owner, field, kept or getattr(owner, field))
    return ast.unparse(tree) + "\n"


def _declared(node):
    return getattr(node.targets[0], "id", None) if isinstance(node, ast.Assign) else getattr(node, "arg", None)
