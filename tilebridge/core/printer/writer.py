"""Indented lines, unique names, and the temporaries that keep shared expressions from being repeated."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import keyword
import unicodedata
from collections import ChainMap
from collections.abc import Iterator
from typing import Any

from tilebridge.core.ir import Buffer, Const, Descriptor, DType, Expr, Region, Run, Var, walk
from tilebridge.core.printer.expressions import LONGEST_OPERAND, SUM, Text, literal, spell


def identifier(name: str) -> str:
    letters = "".join(c if f"a{c}".isidentifier() else "_" for c in unicodedata.normalize("NFKC", name))
    is_usable = letters.isidentifier() and not letters.startswith(("_tile_", "__"))
    return letters if is_usable else f"v{letters}"


class Writer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.depth = 0
        self.taken = dict.fromkeys((*keyword.kwlist, "T"), 0)
        """Each name in use, with the last number that was added to it."""
        self.names: dict[Var | Buffer, str] = {}
        self.known: dict[Expr, Text] = {}
        self.scoped: list[Expr] = []
        """The keys of `known`, oldest first. Each is forgotten at the end of the block that wrote it."""
        self.loaded: dict[Expr, Text] = {}
        """The nodes that read memory. These hold for one statement only."""
        self.remarks: list[str] = []

    def line(self, text: str) -> None:
        """Ends a statement."""
        remark = f"  # {'; '.join(self.remarks)}" if self.remarks else ""
        self.lines.append(f"{'    ' * self.depth}{text}{remark}" if text else "")
        self.loaded, self.remarks = {}, []

    @contextlib.contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(f"{header}:")
        self.depth += 1
        lines, scoped = len(self.lines), len(self.scoped)
        yield
        if len(self.lines) == lines:
            self.line("pass")
        self.depth -= 1
        while len(self.scoped) > scoped:
            self.known.pop(self.scoped.pop(), None)

    def fresh(self, wanted: str) -> str:
        base = name = identifier(wanted)
        while name in self.taken:
            self.taken[base] += 1
            name = f"{base}_{self.taken[base]}"
        self.taken[name] = 0
        return name

    def name(self, item: Var | Buffer) -> str:
        if item not in self.names:
            self.names[item] = self.fresh(item.name)
        return self.names[item]

    def bind(self, var: Var, usual: Var) -> str:
        """The name for a binding. What is known of the variable beyond the `usual` goes into a comment."""
        if var in self.names:
            self.known.clear()  # A temporary may hold what an earlier binding gave.
        name = self.name(var)
        if (var.low, var.high, var.divisor) != (usual.low, usual.high, usual.divisor):
            self.remarks.append(f"{name} from {var.low} to {var.high} by {var.divisor}")
        return name

    def text(self, value: Expr) -> Text:
        """Writes the temporaries that the expression needs, and gives the rest."""
        known = ChainMap(self.known, self.loaded) if value.reads_memory else self.known
        for node in walk.nodes([value], lambda node: node not in known):
            for arg in node.args:
                if len(known[arg].source) > LONGEST_OPERAND and known[arg].source not in self.taken:
                    self.name_operand(arg, known[arg])
            self.remember(node, spell(node, known, self.name))
        return known[value]

    def remember(self, node: Expr, text: Text) -> None:
        if node.reads_memory:
            self.loaded[node] = text
        else:
            self.known[node] = text
            self.scoped.append(node)

    def name_operand(self, node: Expr, text: Text, wanted: str = "t") -> None:
        name = self.fresh(wanted)
        source = f"T.meta_var({text.source})" if node.reads_memory else text.source
        self.lines.append(f"{'    ' * self.depth}{name} = {source}")
        self.remember(node, Text(name))

    def expr(self, value: Expr) -> str:
        return self.text(value).source

    def stored(self, value: Expr) -> str:
        """For a place that converts to the value's own dtype."""
        return literal(value).source if isinstance(value, Const) else self.expr(value)

    def listed(self, values: tuple[Expr, ...]) -> str:
        return ", ".join(map(self.expr, values))

    def element(self, buffer: Buffer, indices: tuple[Expr, ...]) -> str:
        return f"{self.name(buffer)}[{self.listed(indices) or '()'}]"

    def _slice(self, start: Expr, extent: int) -> str:
        text = self.text(start)
        return (
            f"{start.low}:{start.low + extent}"
            if isinstance(start, Const)
            else f"{text.source} : {text.within(SUM)} + {extent}"
        )

    def region(self, region: Region) -> str:
        if region.is_whole and all(isinstance(extent, Const) for extent in region.buffer.shape):
            return self.name(region.buffer)
        axes = zip(region.origin, region.extents, strict=True)
        parts = [self.expr(start) if n == 1 and region.shape else self._slice(start, n) for start, n in axes]
        return f"{self.name(region.buffer)}[{', '.join(parts)}]"

    def any(self, value: object) -> str:
        """Any field of a statement."""
        match value:
            case Expr():
                return self.expr(value)
            case Buffer():
                return self.name(value)
            case Region():
                return self.region(value)
            case Run():
                return f"{self.name(value.buffer)}[{self._slice(value.offset, value.count)}]"
            case Descriptor():
                return value.name
            case enum.Enum():
                return value.name
            case tuple() | list():
                return f"[{', '.join(map(self.any, value))}]"
            case frozenset() | set():
                return f"{{{', '.join(sorted(map(self.any, value)))}}}"
        return self.record(value) if dataclasses.is_dataclass(value) and not isinstance(value, DType) else repr(value)

    def record(self, value: Any) -> str:
        """A dataclass as a call, without the variables that it binds, its bodies, and the fields at their defaults."""
        fields = [field for field in dataclasses.fields(value) if field.repr and not field.metadata]
        items = [(field.name, item) for field in fields if (item := getattr(value, field.name)) is not field.default]
        return f"{type(value).__name__}({', '.join(f'{name}={self.any(item)}' for name, item in items)})"
