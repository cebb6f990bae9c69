"""Random valid tile programs, as source text."""

from dataclasses import dataclass

from hypothesis import strategies as st

from tests.fuzz import expressions, roles
from tests.fuzz.statements import operand, pipeline, scope, several
from tests.fuzz.writer import Writer


@dataclass(frozen=True)
class Program:
    source: str
    kinds: frozenset

    def __repr__(self):
        return self.source


def generate(random, shared_bytes):
    """A program for a target with this much shared memory."""
    writer = Writer(random, shared_bytes)
    if writer.style != "awkward" and writer.chance(12):
        roles.write(writer)
    else:
        _write(writer)
    if len({parameter.rpartition(", ")[2] for parameter in writer.parameters if "Tensor" in parameter}) > 1:
        writer.kinds.add("mixed dtypes")
    writer.kinds.update(["awkward extents"] * (writer.style == "awkward") + ["dynamic sizes"] * bool(writer.sizes))
    return Program(writer.source(), frozenset(writer.kinds))


def _write(writer):
    with scope(writer):
        if writer.style == "hopper" and writer.chance(60):
            several(writer, writer.below(2))
            pipeline(writer)
        several(writer, writer.pick(1, 2, 3, 4, 6))
    if writer.chance(5):
        _return_early(writer)


def _return_early(writer):
    """Whole blocks leave before further tile operations, or some threads before further per-thread code."""
    writer.may_return = True
    with scope(writer):
        tile = operand(writer)
        writer.line("t = T.get_thread_binding()")
        axes = [("t", writer.threads)] * writer.chance(50)
        with writer.block(f"if {expressions.condition(writer, axes, [tile])}"):
            writer.line("return")
        if axes:
            dest = writer.tensor((writer.threads,), tile.dtype, writable=True)
            writer.line(f"{dest.at(['t'])} = {expressions.value(writer, axes, [tile])}")
            writer.tiles.clear()
        else:
            several(writer, 2)


def programs(shared_bytes):
    return st.randoms(use_true_random=False).map(lambda random: generate(random, shared_bytes))
