"""Turns a recorded kernel into a factory, whose parameters are the constants that the source can be written in.

TTIR has the constants folded in. So the kernel is ported again for other values of each, and a constant becomes a
parameter where the ports differ only in literals that one formula explains. The factory accepts just the values whose
every combination was ported to that same text.
"""

from __future__ import annotations

import ast
import copy
import inspect
import itertools
import math
import subprocess
import sys
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, TypeAlias

from tilebridge.core.errors import TileError, UnsupportedError
from tilebridge.core.printer.writer import identifier
from tilebridge.frontends.triton.boxes import LONGEST
from tilebridge.frontends.triton.compiled import Compiled
from tilebridge.frontends.triton.importer import Imported
from tilebridge.frontends.triton.parameters import Parameters
from tilebridge.frontends.triton.porting.recording import Record
from tilebridge.frontends.triton.porting.spelling import EXTENTS, kernel_source

_MOST_COMBINATIONS = 81
_HINTS = ("threads", "num_stages")

Setting: TypeAlias = tuple[tuple[str, int], ...]


@dataclass(frozen=True)
class Port:
    name: str
    source: str
    positions: tuple[int, ...]
    """Where each parameter's value is among the numbers of a launch."""


class _Draft:
    """The port for one setting of the constants: its text with the integers blanked, and those integers."""

    def __init__(self, record: Record, constants: Mapping[Any, Any], reserved: set[str]) -> None:
        original, target = record.compiled, record.destination.target
        source = copy.copy(original.src)
        source.constants = dict(constants)
        module = Compiled(source, original.options, None).module_for(target)[1]
        parameters = Parameters(original.layout.leaves, record.numbers, record.aliases, original.span, is_general=True)
        self.imported = imported = Imported(module, parameters, record.nan_padded, original.options, target)
        if imported.needs_device or imported.follows_addresses or imported.takes_addresses:
            raise UnsupportedError(
                "the tile language has no inline assembly, and no addresses as values", original.span
            )
        text, self.program = kernel_source(imported, record.overlaps, reserved)
        self.tree = ast.parse(text)
        self.hints: dict[str, int] = {}
        for keyword in (node for node in ast.walk(self.tree) if isinstance(node, ast.keyword) and node.arg in _HINTS):
            if self.hints.setdefault(str(keyword.arg), ast.literal_eval(keyword.value)) == ast.literal_eval(
                keyword.value
            ):
                keyword.value = ast.Name(str(keyword.arg))
        self.literals = [
            node for node in ast.walk(self.tree) if isinstance(node, ast.Constant) and type(node.value) is int
        ]
        self.numbers = [int(str(node.value)) for node in self.literals]
        for node in self.literals:
            node.value = 0
        self.skeleton = ast.dump(self.tree)


def _formula(samples: Sequence[tuple[Setting, int]]) -> str | None:
    """`factor * product of powers + offset`, if that gives every sample. The first is the one recorded."""
    (base, first), names = samples[0], [name for name, _ in samples[0][0]]
    if all(number == first for _, number in samples):
        return EXTENTS.get(first, str(first))
    for offset in (offset for offset in (0, -1, 1) if all(number > offset for _, number in samples)):
        powers = dict.fromkeys(names, 0)
        for setting, number in samples:
            if (
                len(
                    moved := [
                        (name, new / old) for (name, new), (_, old) in zip(setting, base, strict=True) if new != old
                    ]
                )
                == 1
            ):
                powers[moved[0][0]] = round(math.log((number - offset) / (first - offset), moved[0][1]))
        factors = {Fraction(n - offset) / math.prod(Fraction(v) ** powers[k] for k, v in at) for at, n in samples}
        if len(factors) == 1:
            (factor,) = factors
            above = [name for name in names for _ in range(powers[name])] + [str(factor.numerator)] * (
                factor.numerator > 1
            )
            below = [name for name in names for _ in range(-powers[name])] + [str(factor.denominator)] * (
                factor.denominator > 1
            )
            return " // ".join([" * ".join(above) or "1", *below]) + {0: "", -1: " - 1", 1: " + 1"}[offset]
    return None


class _Generaliser:
    def __init__(self, record: Record) -> None:
        self.record = record
        names, self.constants = record.compiled.src.fn.arg_names, record.compiled.src.constants
        self.named = {names[path[0]]: value for path, value in self.constants.items() if len(path) == 1}
        self.paths = {name: (names.index(name),) for name in self.named}
        self.reserved = {*self.named, *_HINTS}
        self.base = _Draft(record, self.constants, self.reserved)
        self.drafts: dict[Setting, _Draft | None] = {(): self.base}
        self.allowed: dict[str, list[int]] = {}
        for name, value in self.named.items():
            for other in (value * 2, value // 2) if type(value) is int and value > 1 and name not in _HINTS else ():
                wider = {**self.allowed, name: [*self.allowed.get(name, [value]), other]}
                if math.prod(map(len, wider.values())) <= _MOST_COMBINATIONS and self.formulas(wider) is not None:
                    self.allowed = wider

    def _draft(self, setting: Setting) -> _Draft | None:
        changed = tuple((name, value) for name, value in setting if value != self.named[name])
        if changed not in self.drafts:
            try:
                constants = self.constants | {self.paths[name]: value for name, value in changed}
                self.drafts[changed] = _Draft(self.record, constants, self.reserved)
            except TileError:
                self.drafts[changed] = None
        return self.drafts[changed]

    def formulas(self, allowed: Mapping[str, Sequence[int]]) -> list[str] | None:
        """One for each literal, if the text is otherwise the same for all these values."""
        drafts = {}
        for values in itertools.product(*allowed.values()):
            setting = tuple(zip(allowed, values, strict=True))
            draft = self._draft(setting)
            if draft is None or draft.skeleton != self.base.skeleton:
                return None
            drafts[setting] = draft
        columns = zip(*(draft.numbers for draft in drafts.values()), strict=True)
        found = [_formula(list(zip(drafts, column, strict=True))) for column in columns]
        return None if None in found else [each for each in found if each]


def _heading(found: _Generaliser, name: str, used: set[str]) -> Iterator[str]:
    base, allowed = found.base, {key: sorted(values) for key, values in found.allowed.items() if key in used}
    loose = sorted(map(str.lower, base.imported.options.approximate))
    settings = [f"pass_configs={{tilebridge.PassConfigKey.APPROXIMATE: {loose}}}"] if loose else []
    settings += [f"compile_flags={list(flags)}"] if (flags := base.imported.options.compile_flags) else []
    defaults = {**{key: found.named[key] for key in allowed}, **base.hints}
    fixed = {key: value for key, value in found.named.items() if key not in found.allowed}
    fixed |= base.imported.parameters.constants
    listed = ", ".join(f"{key}={value!r}" for key, value in fixed.items())
    yield f"@tilebridge.jit({', '.join(settings)})" if settings else "@tilebridge.jit"
    yield f"def {name}({', '.join(f'{key}={value}' for key, value in defaults.items())}):"
    about = [inspect.getdoc(found.record.compiled.src.fn.fn) or "", f"Ported for {listed}." * bool(fixed)]
    if text := "\n\n".join(filter(None, about)):
        yield textwrap.indent(ast.unparse(ast.parse(repr(text))), "    ")
    yield from (f"    assert {key} in {tuple(values)}" for key, values in allowed.items())


def port_of(record: Record) -> Port:
    found = _Generaliser(record)
    base, name = found.base, identifier(record.name)
    formulas = dict(zip(base.literals, found.formulas(found.allowed) or (), strict=True))

    class Filled(ast.NodeTransformer):
        def visit_Constant(self, node: ast.Constant) -> ast.AST:
            return ast.parse(formulas[node], mode="eval").body if node in formulas else node

    tree = Filled().visit(base.tree)
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    name += "_" * (name in ("T", "tilebridge", *EXTENTS.values()))
    lines = [*_heading(found, name, used), *(f"    {line}" for line in ast.unparse(tree).split("\n"))]
    positions = tuple(base.imported.parameters.positions[param] for param in base.program.params)
    return Port(name, "\n".join(lines), positions)


def module_text(ports: Sequence[Port], origin: str) -> str:
    """Formatted, where Ruff is installed."""
    about = (
        f"Ported from {origin}.\n\nA kernel takes each pointer as a flat tensor that starts there, and its grid last.\n"
        "Its index arithmetic has 64 bits. A factory asserts the values for which it is known to follow the original.\n"
    )
    heading = ast.unparse(ast.parse(repr(about))) + "\n\nimport tilebridge\nimport tilebridge.language as T"
    if any("UNLIMITED" in port.source for port in ports):
        heading += f"\n\nUNLIMITED = {LONGEST}  # The extent of an axis that the original does not bound."
    if any("UNCHECKED" in port.source for port in ports):
        heading += "\n\nUNCHECKED = 1 << 60  # A view of this extent is not bounds-checked, like a pointer."
    text = "\n\n\n".join([heading, *(port.source for port in ports)]) + "\n"
    command = [sys.executable, "-m", "ruff", "format", "--isolated", "--line-length", "120", "-"]
    formatted = subprocess.run(command, input=text, capture_output=True, encoding="utf-8", check=False)
    return text if formatted.returncode else formatted.stdout
