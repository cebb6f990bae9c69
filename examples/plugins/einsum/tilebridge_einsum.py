"""Einsum strings as kernels, for contiguous float32 tensors of any size.

    product = tilebridge.compile("ik,kj->ij")
    c = product(a, b)

Each letter becomes a dynamic size, so the launcher checks that the shapes agree.
"""

from __future__ import annotations

import math
import re

from tilebridge.plugins import sdk
from tilebridge.plugins.sdk import dtypes, hookimpl, ir

tilebridge_interface = 1

THREADS = 128


def _parse(text: str) -> tuple[list[str], str]:
    match = re.fullmatch("([a-zA-Z]+(?:,[a-zA-Z]+)*)->([a-zA-Z]*)", "".join(text.split()))
    if match is None:
        raise sdk.ProgramError(f"{text!r} is no einsum", hint="Write it as in 'ik,kj->ij', with no ellipsis.")
    inputs, output = match.groups()
    for letter in output:
        if letter not in inputs or output.count(letter) > 1:
            raise sdk.ProgramError(f"the result of {text!r} needs {letter} once, and from an operand")
    return inputs.split(","), output


@hookimpl
def tilebridge_frontend(source: object) -> ir.Program | None:
    if not isinstance(source, str) or "->" not in source:
        return None
    inputs, output = _parse(source)
    sizes = {letter: ir.Var(letter, low=0, high=sdk.LARGEST_SIZE) for letter in dict.fromkeys("".join(inputs))}

    def tensor(name: str, letters: str) -> ir.Buffer:
        return ir.Buffer.dense(name, dtypes.float32, ir.Space.GLOBAL, [sizes[letter] for letter in letters])

    operands = [tensor(f"operand{position}", letters) for position, letters in enumerate(inputs)]
    result = tensor("result", output)

    # Each thread computes one element of the result.
    count = math.prod(result.shape, start=ir.ONE)
    grid = ir.ceildiv(count, THREADS)
    block, thread = ir.Var.below("block", grid), ir.Var.below("thread", THREADS)
    number = block * THREADS + thread
    at = {letter: number // step % sizes[letter] for letter, step in zip(output, result.strides, strict=True)}
    summed = {letter: ir.Var.below(letter, size) for letter, size in sizes.items() if letter not in output}
    at |= summed

    total = ir.Buffer.dense("total", dtypes.float32, ir.Space.LOCAL, [1])
    first, *others = (each[tuple(at[x] for x in letters)] for each, letters in zip(operands, inputs, strict=True))
    add: ir.Stmt = ir.Store(total, (ir.ZERO,), total[0] + math.prod(others, start=first))
    for letter, counter in summed.items():
        add = ir.For(counter, sizes[letter], (add,))
    clear = ir.Store(total, (ir.ZERO,), ir.const(0, dtypes.float32))
    keep = ir.Store(result, tuple(at[letter] for letter in output), total[0])
    kernel = ir.Kernel("einsum", (grid,), (block,), THREADS, thread, (ir.If(number < count, (clear, add, keep)),))
    return ir.Program("einsum", (*operands, result), (kernel,), outputs=(len(operands),))
