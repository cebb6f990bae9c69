"""Builds thread-level kernels by hand, and runs them."""

import dataclasses

import numpy as np

from tilebridge.backends import sim
from tilebridge.backends.cuda.models import models
from tilebridge.backends.cuda.targets import TARGETS
from tilebridge.core.errors import Span
from tilebridge.core.ir import (
    TRUE,
    Atomic,
    AtomicOp,
    Break,
    Buffer,
    Descriptor,
    For,
    If,
    Issue,
    Space,
    Store,
    ThreadKernel,
    Var,
    While,
    cast,
    const,
    index,
)
from tilebridge.core.ir.dtypes import DTYPES

HOPPER = TARGETS["sm_90a"]
WIDE = dataclasses.replace(HOPPER, backend="other", arch="wide", lanes=64)


class Bench:
    def __init__(self, threads=32, blocks=1, target=HOPPER, cluster=1):
        self.threads, self.blocks, self.target, self.cluster = threads, blocks, target, cluster
        self.t, self.b = Var.below("t", threads), Var.below("b", blocks)
        self.wave = Var.below("wave", -(-threads // target.lanes))
        self.arrays, self.descriptors, self.offsets, self.shared_bytes = {}, [], {}, 0

    def tensor(self, array, name=None):
        dtype = DTYPES[array.dtype.name]
        buffer = Buffer.dense(name or f"g{len(self.arrays)}", dtype, Space.GLOBAL, [array.size])
        self.arrays[buffer] = array.reshape(-1)
        return buffer

    def zeros(self, size, dtype=np.int32, name=None):
        return self.tensor(np.zeros(size, dtype), name)

    def shared(self, size, dtype="int32", name="tile", alignment=1024):
        buffer = Buffer.dense(name, DTYPES[dtype], Space.SHARED, [size])
        self.offsets[buffer] = -(-self.shared_bytes // alignment) * alignment
        self.shared_bytes = self.offsets[buffer] + size * buffer.dtype.bytes
        return buffer

    def local(self, size, dtype="int32", name="registers"):
        return Buffer.dense(name, DTYPES[dtype], Space.LOCAL, [size])

    def descriptor(self, array, box, swizzle=0):
        """`box` is innermost first."""
        shape, strides = (tuple(map(const, values[::-1])) for values in (array.shape, array.strides[:-1]))
        root = array if array.base is None else array.base
        self.descriptors.append(Descriptor("map", self.tensor(root), shape, strides, box, swizzle))
        return self.descriptors[-1]

    def kernel(self, *body):
        return ThreadKernel(
            name="kernel",
            arguments=(*self.arrays, *self.descriptors),
            origins={buffer: buffer for buffer in self.arrays},
            written=frozenset(self.arrays),
            grid=(const(self.blocks),),
            units=Var("units"),
            blocks=(self.b,),
            threads=self.threads,
            thread=self.t,
            wave=self.wave,
            body=flat(body),
            shared=self.offsets,
            shared_bytes=self.shared_bytes,
            cluster=self.cluster,
        )

    def run(self, *body, **settings):
        with sim.configure(**settings):
            sim.run(self.kernel(*body), self.target, self.arrays, models(self.target))
        return self

    def __getitem__(self, buffer):
        return self.arrays[buffer]


def flat(body):
    """Nested lists become one body. None and False stand for no statement."""
    return tuple(stmt for part in body if part for stmt in (flat(part) if isinstance(part, list | tuple) else [part]))


def store(buffer, position, value):
    value = const(value, buffer.dtype) if isinstance(value, int | float) else cast(value, buffer.dtype)
    return Store(buffer, (index(position),), value)


def loop(extent, body):
    """`body` is a function of the counter."""
    counter = Var.below("i", extent)
    return For(counter, index(extent), flat([body(counter)]), unroll=isinstance(extent, int))


def atomic(op, buffer, position, *values, result=None, expected=None, **fields):
    def typed(value):
        return const(value, buffer.dtype) if isinstance(value, int | float) else cast(value, buffer.dtype)

    results = () if result is None else (result,)
    compared = None if expected is None else typed(expected)
    return Atomic(op, buffer, (index(position),), tuple(map(typed, values)), results, expected=compared, **fields)


def spin(flag, position, until, **fields):
    seen = Var("seen", flag.dtype)
    return While(TRUE, (atomic(AtomicOp.LOAD, flag, position, result=seen, **fields), If(seen >= until, (Break(),))))


def issue(instruction, *operands):
    return Issue(instruction, tuple(const(operand) if isinstance(operand, int) else operand for operand in operands))


def at(line, stmt):
    return dataclasses.replace(stmt, span=Span("kernel.py", line))


def lines(error):
    """The source lines that a fault names."""
    return {span.line for span in (error.value.span, *(span for _, span in error.value.others)) if span}
