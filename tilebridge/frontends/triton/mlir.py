"""Reads MLIR's generic form, which has one operation or block label to a line, into linked operations."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from tilebridge.core.errors import InternalError, Span

_STRING = r'"(?:[^"\\]|\\.)*"'
_OPERATION = re.compile(r'(?:(%[^"]*) = )?"([^"]+)"\(([^)]*)\)(?:\[([^\]]*)\])?(.*)')
_ATTRIBUTE = re.compile(rf"([\w.]+) = ({_STRING}|array<[^>]*>|dense<[^>]*>|[^,}} ]+)")
_ARGUMENT = re.compile(r"(%[^\s:]+): (.*?) loc\((.*?)\)(?=, %|\):)")
_TENSOR = re.compile(r"(?:tensor<)?((?:\d+x)*)(.*)")


@dataclass(frozen=True)
class Type:
    """`element` is MLIR's name of a scalar. A pointer's is that of what it points at, and `block` that one's shape."""

    element: str
    shape: tuple[int, ...] = ()
    is_pointer: bool = False
    block: tuple[int, ...] | None = None


@dataclass(eq=False)
class Result:
    """A result of an operation, or an argument of a block. `depth` counts the loops around its definition."""

    type: Type
    name: str
    depth: int
    source: Operation | None = None
    users: list[Operation] = field(default_factory=list)


@dataclass(eq=False)
class Block:
    arguments: list[Result] = field(default_factory=list)
    operations: list[Operation] = field(default_factory=list)


@dataclass(eq=False)
class Operation:
    name: str
    operands: list[Result]
    depth: int
    results: list[Result] = field(default_factory=list)
    attributes: dict[str, str] = field(default_factory=dict)
    regions: list[list[Block]] = field(default_factory=list)
    successors: list[Block] = field(default_factory=list)
    span: Span | None = None

    @property
    def type(self) -> Type:
        return self.results[0].type

    def number(self, key: str, default: int = 0) -> int:
        text = self.attributes.get(key)
        return default if text is None else int({"true": "1", "false": "0"}.get(text, text))

    def numbers(self, key: str) -> list[int]:
        return [int(item) for item in re.findall(r"-?\d+", self.attributes.get(key, "").partition(":")[2])]

    def text(self, key: str) -> str:
        return _unquoted(self.attributes[key].removeprefix("@"))

    def walk(self) -> Iterator[Operation]:
        yield self
        for region in self.regions:
            for block in region:
                for operation in block.operations:
                    yield from operation.walk()


def _unquoted(text: str) -> str:
    if not text.startswith('"'):
        return text
    raw = re.sub(rb"\\(\\|..)", lambda m: m[1] if m[1] == b"\\" else bytes.fromhex(m[1].decode()), text[1:-1].encode())
    return raw.decode(errors="replace")


@functools.cache
def _type(text: str) -> Type:
    shape, element = _shaped(text)
    if not element.startswith("!tt."):
        return Type(element.rstrip(">").partition(",")[0], shape)
    block, pointee = _shaped(element.partition("<")[2])
    return Type("i64" if pointee.startswith("!") else re.split("[,>]", pointee)[0], shape, True, block or None)


def _shaped(text: str) -> tuple[tuple[int, ...], str]:
    match = _TENSOR.match(text)
    assert match
    return tuple(int(extent) for extent in match[1].split("x")[:-1]), match[2]


def _result_types(signature: str) -> list[Type]:
    listed = signature.rpartition(" -> ")[2].strip("()")
    return [_type(text) for text in re.split(r", (?![^<]*>)", listed) if text]


def _unname_operands(op: Operation) -> None:
    """Every step of an assignment carries the variable's name, which belongs to the last alone."""
    for operand in op.operands if op.results else ():
        if operand.source and operand.source.span == op.span and operand.name == op.results[0].name:
            operand.name = ""


class _Reader:
    def __init__(self, text: str, library: str) -> None:
        self.library = library
        self.aliases = dict(re.findall(r"^(#\w+) = loc\((.*)\)$", text, re.MULTILINE))
        self.lines = iter([line.strip() for line in text.split("\n") if line.strip() and not line.startswith("#")])
        self.values: dict[str, Result] = {}
        self.places: dict[str, tuple[Span | None, str]] = {}

    def place(self, text: str) -> tuple[Span | None, str]:
        """A location's innermost line outside the library, and the name of the variable that is assigned there."""
        if text not in self.places:
            self.places[text] = self._place(text)
        return self.places[text]

    def _place(self, text: str) -> tuple[Span | None, str]:
        if text in self.aliases:
            return self.place(self.aliases[text])
        if match := re.fullmatch(rf"({_STRING}):(\d+):\d+", text):
            file = _unquoted(match[1])
            return None if file.startswith(self.library) else Span(file, int(match[2])), ""
        if match := re.fullmatch(rf"({_STRING})(?:\((.*)\))?", text):
            return self.place(match[2] or "")[0], _unquoted(match[1])
        found = [self.place(part) for part in re.findall(r"#\w+", text) if part in self.aliases]
        return next((each for each in found if each[0]), (None, ""))

    def operation(self, line: str, depth: int, labels: dict[str, Block]) -> Operation:
        match = _OPERATION.fullmatch(line)
        if match is None:
            raise InternalError(f"this line of TTIR cannot be read: {line}")
        defined, name, operands, successors, rest = match.groups()
        op = Operation(name, [self.values[key] for key in operands.split(", ") if key], depth)
        op.successors = [labels.setdefault(label, Block()) for label in (successors or "").split(", ") if label]
        for operand in op.operands:
            operand.users.append(op)
        if rest.endswith("({"):
            rest += self.regions(op, depth + (name in ("scf.for", "scf.while")))
        attributes, _, signature = rest.rpartition(" : (")
        signature, _, location = signature.partition(" loc(")
        op.attributes = dict(_ATTRIBUTE.findall(attributes))
        op.span, label = self.place(location[:-1])
        op.results = [Result(kind, label, depth, op) for kind in _result_types(signature)]
        results = iter(op.results)
        for group in defined.split(", ") if defined else ():
            key, _, count = group.partition(":")
            self.values |= {f"{key}#{n}": next(results) for n in range(int(count))} if count else {key: next(results)}
        return op

    def regions(self, op: Operation, depth: int) -> str:
        """Reads up to the line that closes the last region, and gives that line."""
        blocks: list[Block] = []
        labels: dict[str, Block] = {}
        for line in self.lines:
            if line.startswith("}"):
                op.regions.append(blocks)
                if line != "}, {":
                    return line
                blocks, labels = [], {}
            elif line.startswith("^"):
                blocks.append(labels.setdefault(re.split("[(:]", line)[0], Block()))
                for key, kind, location in _ARGUMENT.findall(line):
                    self.values[key] = Result(_type(kind), self.place(location)[1], depth)
                    blocks[-1].arguments.append(self.values[key])
            else:
                blocks = blocks or [Block()]
                blocks[-1].operations.append(self.operation(line, depth, labels))
                _unname_operands(blocks[-1].operations[-1])
        raise InternalError(f"a region of {op.name} does not end")


def parse(text: str, library: str) -> Operation:
    """The module. Positions in files under the folder `library` give way to those of their callers."""
    reader = _Reader(text, library)
    return reader.operation(next(reader.lines), 0, {})
