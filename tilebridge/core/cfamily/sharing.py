"""Turns the terms of one statement into text, with a temporary for each that is shared or long.

A risky term is computed only where the program would certainly compute it. One that lies behind a guard gets its
temporary behind that guard, and the guard then prints as an `if`. One that lies behind several is computed beforehand,
if any of them holds; it prints behind each only where those guards themselves contain guarded loads.
"""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from tilebridge.core.cfamily.names import Names
from tilebridge.core.cfamily.terms import TYPE_NAMES, Level, Term, choose, literal, prefix, verbatim
from tilebridge.core.ir import Var
from tilebridge.core.ir.dtypes import boolean
from tilebridge.core.ir.walk import operands_first

INDENT = "  "
_LONGEST_INLINE = 100
_args = operator.attrgetter("args")
_ALWAYS = literal(True, boolean)
Text: TypeAlias = tuple[str, Level]


class Renderer:
    """Serves one statement, since a load may not be reused after it."""

    def __init__(self, roots: Sequence[Term], names: Names, variables: Mapping[Var, str]) -> None:
        self._roots = roots
        self._names = names
        self._variables = variables
        self.terms = operands_first(roots, _args)
        self._uses = Counter([*roots, *(arg for term in self.terms for arg in term.args)])
        self._certain: dict[Term, tuple[Term, ...]] = {}
        calling: set[Term] = set()
        for term in self.terms:
            if term.definition or not calling.isdisjoint(term.args):
                calling.add(term)
            if term.level is Level.CHOICE and not term.arms:
                # Compilers do not speculate inline assembly, so a call within `?:` would cost a branch.
                self._uses.update(calling.intersection(term.args[1:]))
            if term.arms:
                then, otherwise = (operands_first([arm], self._certain_operands) for arm in term.arms)
                in_both = set(otherwise)
                self._certain[term] = (term.args[0], *(inner for inner in then if inner in in_both))

    def _certain_operands(self, term: Term) -> Sequence[Term]:
        return self._certain.get(term, term.args)

    def render(self) -> tuple[list[str], list[str]]:
        """The lines that must come first, and the text of each root."""
        known: dict[Term, Text] = {}
        lines: list[str] = []
        if not self._certain:
            self._add(self.terms, known, lines)
            return lines, [known[root][0] for root in self._roots]
        certain = set(operands_first(self._roots, self._certain_operands))
        plain: dict[Term, None] = {}
        for term in self.terms:
            if not term.risky or (term in certain and not term.arms and all(arg in plain for arg in term.args)):
                plain[term] = None
        self._region(list(plain), known, lines)
        for term, need in reversed(self._behind_several_guards(certain, known)):
            early = choose(need, term, verbatim("0"))
            self._certain[early], self._uses[early], self._uses[term] = (need,), 2, 1
            self._region([early], known, lines)
            known[term] = known[early]
        self._region(self._roots, known, lines)
        return lines, [known[root][0] for root in self._roots]

    def _behind_several_guards(self, certain: set[Term], known: Mapping[Term, Text]) -> list[tuple[Term, Term]]:
        """Those terms, users first, each with the condition under which the program computes it."""
        found: list[tuple[Term, Term]] = []
        ways: dict[Term, dict[Term | None, None]] = {}  # None is a way past a guard that is not known yet.
        for term in reversed([term for term in self.terms if term not in known]):
            need, *others = (_ALWAYS,) if term in certain else ways[term]
            for other in others:
                need = self._joined(need, "||", other)
            if others and need and term.dtype:
                found.append((term, need))
            guard = term.args[0] if term.args[0] in known else None
            tests = (guard, guard and prefix("!", guard, boolean))
            guarded = [(arm, self._joined(need, "&&", test)) for arm, test in zip(term.arms or (), tests, strict=False)]
            for arg, way in [*guarded, *((arg, need) for arg in (term.args[:1] if term.arms else term.args))]:
                ways.setdefault(arg, {})[way] = None
        return found

    def _joined(self, left: Term | None, symbol: str, right: Term | None) -> Term | None:
        if left is None or right is None:
            return None
        if left is _ALWAYS and symbol == "&&":
            return right
        joined = Term(f"{{}} {symbol} {{}}", boolean, (left, right), Level.LOGIC, (Level.COMPARISON,) * 2)
        self._uses[joined] = 2
        return joined

    def _region(self, roots: Sequence[Term], known: dict[Term, Text], lines: list[str]) -> list[Term]:
        """Adds to `known` all that `roots` certainly compute, and returns those terms."""
        added = operands_first(roots, self._certain_operands, lambda term: term not in known)
        self._add(added, known, lines)
        return added

    def _add(self, terms: Sequence[Term], known: dict[Term, Text], lines: list[str]) -> None:
        for term in terms:
            text = self._guarded(term, known, lines) if term.arms else self._filled(term, known)
            wanted = self._uses[term] > 1 or (len(text[0]) > _LONGEST_INLINE and term not in self._roots)
            if wanted and term.args and term.dtype and not text[0].isidentifier():
                name = self._names.temporary()
                lines.append(f"const {TYPE_NAMES[term.dtype]} {name} = {text[0]};")
                text = name, Level.ATOM
            known[term] = text

    def _filled(self, term: Term, known: Mapping[Term, Text]) -> Text:
        if term.var is not None:
            return self._variables[term.var], Level.ATOM
        operands = [known[arg][0] for arg in term.args]
        for at, need in enumerate(term.needs):
            if known[term.args[at]][1] < need:
                operands[at] = f"({operands[at]})"
        return term.template.format(*operands), term.level

    def _guarded(self, term: Term, known: dict[Term, Text], lines: list[str]) -> Text:
        assert term.arms and term.dtype
        values = {term.args[0]: known[term.args[0]]}
        branches: list[list[str]] = [[], []]
        for arm, branch in zip(term.arms, branches, strict=True):
            added = self._region([arm], known, branch)
            values[arm] = known[arm]
            for inner in added:
                del known[inner]
        if not any(branches):
            return self._filled(term, values)
        name = self._names.temporary()
        lines.append(f"{TYPE_NAMES[term.dtype]} {name};")
        openings = (f"if ({values[term.args[0]][0]}) {{", "} else {")
        for opening, arm, branch in zip(openings, term.arms, branches, strict=True):
            lines.append(opening)
            lines.extend(INDENT + line for line in (*branch, f"{name} = {values[arm][0]};"))
        lines.append("}")
        return name, Level.ATOM
