"""Simulates a program on a machine with only the given tables, or gives its PTX."""

import tilebridge
from tilebridge.backends.sim.plugin import interpret
from tilebridge.core.ir import Guards
from tilebridge.core.lowering import lower
from tilebridge.core.options import Options
from tilebridge.core.target import Machine, Target
from tilebridge.runtime.compiler import to_program


def run_on(source, *arrays, lanes=32, misaligned=(), **tables):
    program, target = to_program(source), Target("bare", "", lanes, shared_bytes=1 << 16)
    lowered = lower(program, Machine(target, **tables), Options(), Guards(misaligned=frozenset(misaligned)))
    interpret(target, lowered, {param: array.reshape(-1) for param, array in zip(program.params, arrays, strict=True)})


def ptx_of(program, target):
    """For the target if that is a CUDA one, simulated or not, and else for Hopper."""
    name = target.removeprefix("sim:") if "cuda" in target else "cuda:sm_90a"
    return tilebridge.compile(program, target=name).get_assembly()
