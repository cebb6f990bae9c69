"""Damage to a really lowered kernel is caught: by a check where it is to synchronisation, else by the values."""

import dataclasses
import functools
import itertools

import numpy as np
import pytest

import tilebridge
import tilebridge.language as T
from examples import attention, gemm, softmax
from tilebridge.backends.cuda import instructions as ptx
from tilebridge.backends.sim.plugin import interpret
from tilebridge.core import ir
from tilebridge.core.ir import walk
from tilebridge.core.lowering import lower
from tilebridge.core.options import Options
from tilebridge.plugins import registry
from tilebridge.plugins.simulation import SimulationError, UseBeforeWait


@tilebridge.jit(out_idx=-1)
def doubled_product(m=256, n=128, k=384):
    """The consumers read one of the prefetched tiles with ordinary loads."""

    @T.prim_func
    def kernel(A: T.Tensor((m, k), "float16"), B: T.Tensor((k, n), "float16"), C: T.Tensor((m, n), "float32")):
        with T.Kernel(m // 64, threads=128) as row:
            a, b = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, n), "float16")
            doubled, c = T.alloc_fragment((64, 64), "float16"), T.alloc_fragment((64, n), "float32")
            T.clear(c)
            for step in T.Pipelined(k // 64, num_stages=2):
                T.copy(A[row * 64, step * 64], a)
                T.copy(B[step * 64, 0], b)
                for i, j in T.Parallel(64, 64):
                    doubled[i, j] = a[i, j] * 2
                T.gemm(doubled, b, c)
            T.copy(c, C[row * 64, 0])

    return kernel


def doubled_case():
    a, b = (np.random.default_rng(0).standard_normal(shape).astype(np.float16) for shape in ((256, 384), (384, 128)))
    return doubled_product(), [a, b], 2 * a.astype(np.float32) @ b.astype(np.float32), 1e-3


# Each has more tiles than there are units, so that persistent blocks reuse their buffers.
CASES = {
    "gemm": lambda: gemm.case(512, 256, 320),
    "attention": lambda: attention.case(heads=2, queries=256, keys=384, causal=False),
    "softmax": softmax.case,
    "doubled": doubled_case,
}


class Subject:
    def __init__(self, name, arch):
        kernel, self.inputs, self.expected, self.tolerance = CASES[name]()
        self.target = registry.target(f"cuda:{arch}")
        self.lowered = lower(kernel.program, registry.machine(self.target), Options())
        (self.kernel,) = self.lowered.kernels

    def is_right(self, body):
        tensors = self.lowered.program.tensors
        out = np.zeros(self.expected.size, tensors[-1].dtype.numpy)
        values = dict(zip(tensors, (*(array.ravel() for array in self.inputs), out), strict=True))
        kernel = dataclasses.replace(self.kernel, body=body)
        interpret(self.target, dataclasses.replace(self.lowered, kernels=(kernel,)), values)
        return np.allclose(out.astype(np.float32), self.expected.ravel(), self.tolerance, self.tolerance)

    def mutated(self, change):
        body = walk.transform(self.kernel.body, change)
        assert body != self.kernel.body, "the kernel has nothing to mutate"
        return body


subject = functools.cache(Subject)


def kind_of(stmt):
    if isinstance(stmt, ir.Barrier) and stmt.name is not None:
        return "NamedBarrier"
    return type(stmt.instruction if isinstance(stmt, ir.Issue) else stmt).__name__


SUBJECTS = [(name, arch) for arch in ("sm_90a", "sm_80") for name in CASES]
SYNCHRONISATION = (
    *("Barrier", "NamedBarrier", "WaveBarrier", "ProxyFence", "AsyncCopyCommit", "AsyncCopyWait"),
    *("BulkCommit", "BulkWait", "WgmmaFence", "WgmmaCommit", "WgmmaWait"),
    *("MbarrierInit", "MbarrierArrive", "MbarrierExpect", "MbarrierWait"),
)


def first_fault(change):
    """From the first kernel that needs what is damaged: the lowering may place more than one kernel needs."""
    for each in itertools.starmap(subject, SUBJECTS):
        body = walk.transform(each.kernel.body, change)
        try:
            assert body == each.kernel.body or each.is_right(body), "wrong values, and no check fired"
        except SimulationError as fault:
            return fault
    pytest.fail("no kernel trips a check")


@pytest.mark.parametrize(("name", "arch"), SUBJECTS)
def test_the_kernel_as_lowered_is_right(name, arch):
    assert subject(name, arch).is_right(subject(name, arch).kernel.body)


@pytest.mark.parametrize("kind", SYNCHRONISATION)
def test_deleting_a_kind_of_synchronisation_trips_a_check(kind):
    assert first_fault(lambda stmt: () if kind_of(stmt) == kind else None).span.text


@pytest.mark.parametrize(("name", "arch"), [("doubled", "sm_90a"), ("doubled", "sm_80"), ("softmax", "sm_80")])
def test_deleting_one_statement_is_never_silently_wrong(name, arch):
    """The lowering places some that this kernel can do without, but most are needed."""
    each, caught = subject(name, arch), 0
    sites = {stmt for stmt in walk.statements(each.kernel.body) if kind_of(stmt) in SYNCHRONISATION}
    for site in sites:
        try:
            assert each.is_right(each.mutated(lambda stmt, site=site: () if stmt is site else None)), site
        except SimulationError:
            caught += 1
    assert caught >= len(sites) / 2


def instructions(kind, change):
    def mutate(stmt):
        if isinstance(stmt, ir.Issue) and isinstance(stmt.instruction, kind):
            return (
                dataclasses.replace(
                    stmt, instruction=dataclasses.replace(stmt.instruction, **change(stmt.instruction))
                ),
            )
        return None

    return mutate


@pytest.mark.parametrize("kind", [ptx.AsyncCopyWait, ptx.WgmmaWait, ptx.BulkWait])
def test_waiting_for_one_group_too_few_trips_a_check(kind):
    assert isinstance(first_fault(instructions(kind, lambda wait: {"pending": wait.pending + 1})), UseBeforeWait)


class _WithoutXor(walk.Substitution):
    def visit(self, original, args):
        return max(args, key=lambda arg: arg.high) if ir.is_op(original, ir.Op.XOR) else super().visit(original, args)


def unswizzled(kind):
    return lambda stmt: (_WithoutXor({}).operands(stmt),) if kind_of(stmt) == kind else None


def unswizzled_tensor_maps(stmt):
    if kind_of(stmt) != "TensorLoad":
        return None
    plain = (
        dataclasses.replace(each, swizzle=0) if isinstance(each, ir.Descriptor) else each for each in stmt.operands
    )
    return (dataclasses.replace(stmt, operands=tuple(plain)),)


LAYOUTS = {
    "ldmatrix transposed": ("sm_80", instructions(ptx.LoadMatrix, lambda load: {"transposed": not load.transposed})),
    "ldmatrix unswizzled": ("sm_80", unswizzled("LoadMatrix")),
    "cp.async unswizzled": ("sm_80", unswizzled("AsyncCopy")),
    "tensor map unswizzled": ("sm_90a", unswizzled_tensor_maps),
    "wgmma swizzle": ("sm_90a", instructions(ptx.Wgmma, lambda mma: {"b_high": mma.b_high ^ 3 << 30})),
    "wgmma stride": ("sm_90a", instructions(ptx.Wgmma, lambda mma: {"a_high": mma.a_high - 8})),
    "wgmma transposed": ("sm_90a", instructions(ptx.Wgmma, lambda mma: {"transpose_b": not mma.transpose_b})),
}


@pytest.mark.parametrize("damage", LAYOUTS)
def test_a_corrupt_layout_is_caught(damage):
    arch, change = LAYOUTS[damage]
    body = subject("gemm", arch).mutated(change)
    try:
        assert not subject("gemm", arch).is_right(body)
    except SimulationError as error:
        assert error.span is not None
