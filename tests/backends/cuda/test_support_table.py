"""The support table of docs/atomics.md follows from the rules. Run this file as a script to rewrite it."""

import re
from pathlib import Path

from tilebridge.backends.cuda import targets as cuda
from tilebridge.backends.hip import targets as hip
from tilebridge.core.ir import AtomicOp, Space
from tilebridge.core.ir.dtypes import DTYPES
from tilebridge.core.passes.atomics import extremum_by_integers, find_rule
from tilebridge.plugins import registry

PAGE = Path(__file__).parents[3] / "docs" / "atomics.md"
TABLES = re.compile(r"(?<=<!-- support -->\n).*(?=<!-- /support -->)", re.DOTALL)
ROWS = ["add", "min, max", "and, or, xor", "exchange", "cas, store", "load"]
COLUMNS = ["int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64"]


def way(machine, op, dtype, space):
    if dtype.is_float and op in (AtomicOp.AND, AtomicOp.OR, AtomicOp.XOR):
        return "-"
    scalar = find_rule(machine, op, dtype, space)
    vectors = [f"x{width}" for width in (2, 4, 8) if find_rule(machine, op, dtype, space, width)]
    return " ".join(
        ["loop" if scalar is None else "integer" if scalar.lower is extremum_by_integers else "yes", *vectors[-1:]]
    )


def entry(machine, row, column):
    dtypes = [DTYPES[name] for name in (column, f"u{column}") if name in DTYPES]
    ops = [AtomicOp(name) for name in row.split(", ")]
    ways = {tuple(way(machine, op, d, space) for space in (Space.GLOBAL, Space.SHARED)) for op in ops for d in dtypes}
    assert len(ways) == 1, f"the members of {row} on {column} now differ"
    return " / ".join(dict.fromkeys(ways.pop()))


def tables():
    groups = {}
    for arch, target in (cuda.TARGETS | hip.TARGETS).items():
        machine = registry.machine(target)
        rows = [["", *COLUMNS], ["---"] * (len(COLUMNS) + 1)]
        rows += [[row, *(entry(machine, row, column) for column in COLUMNS)] for row in ROWS]
        groups.setdefault("\n".join(f"| {' | '.join(row)} |" for row in rows), []).append(arch)
    return "".join(f"\n**{', '.join(archs)}**\n\n{table}\n" for table, archs in groups.items()) + "\n"


def test_the_page_matches_the_rules():
    assert TABLES.search(PAGE.read_text())[0] == tables()


if __name__ == "__main__":
    PAGE.write_text(TABLES.sub(tables(), PAGE.read_text()))
