"""Matrix instructions: their values, their layouts beside Triton's, and their use of LDS."""

import functools
import itertools
import operator
import re

import numpy as np
import pytest

import tilebridge
import tilebridge.language as T
from tilebridge.backends.hip import mma, models
from tilebridge.backends.hip.targets import TARGETS
from tilebridge.bench import amd_loops
from tilebridge.core.ir import Move, Space, walk
from tilebridge.core.ir.dtypes import DTYPES
from tilebridge.core.ir.evaluate import evaluate
from tilebridge.core.lowering import lower
from tilebridge.core.options import Options
from tilebridge.plugins import registry
from tilebridge.runtime.compiler import to_program


def product(m, n, k, a, b, c, flip_a=False, flip_b=False, threads=128, held=False, steps=2, stages=2):
    @T.prim_func
    def main(
        A: T.Tensor((steps * k, m) if flip_a else (m, steps * k), a),
        B: T.Tensor((n, steps * k) if flip_b else (steps * k, n), b),
        C: T.Tensor((m, n), c),
    ):
        with T.Kernel(1, threads=threads):
            left = (T.alloc_fragment if held else T.alloc_shared)((k, m) if flip_a else (m, k), a)
            right, total = T.alloc_shared((n, k) if flip_b else (k, n), b), T.alloc_fragment((m, n), c)
            T.clear(total)
            for step in T.Pipelined(steps, num_stages=stages) if stages else T.serial(steps):
                T.copy(A[step * k, 0] if flip_a else A[0, step * k], left)
                T.copy(B[0, step * k] if flip_b else B[step * k, 0], right)
                T.gemm(left, right, total, transpose_A=flip_a, transpose_B=flip_b)
            T.copy(total, C)

    return main


def check(run, m, n, k, a, b, c, flip_a=False, flip_b=False, **more):
    """Small whole numbers are exact in every dtype."""
    random = np.random.default_rng(0)
    x, y = (
        random.integers(*((0, 256) if dtype == "uint8" else (-7, 8)), shape)
        for dtype, shape in ((a, (m, 2 * k)), (b, (2 * k, n)))
    )
    kernel = tilebridge.compile(product(m, n, k, a, b, c, flip_a, flip_b, **more), out_idx=2)
    inputs = [
        np.ascontiguousarray(value.T if flip else value).astype(DTYPES[dtype].numpy)
        for value, flip, dtype in ((x, flip_a, a), (y, flip_b, b))
    ]
    np.testing.assert_array_equal(run(kernel, *inputs), x @ y)
    return kernel.explain()


KINDS = [
    ("float16", "float16", "float32"),
    ("bfloat16", "bfloat16", "float32"),
    ("int8", "int8", "int32"),
    ("float8_e4m3fn", "float8_e5m2", "float32"),
    ("uint8", "int8", "int32"),
    ("float32", "float32", "float32"),
    ("float64", "float64", "float64"),
]
FORMS = [
    ((64, 64, 32), {}),
    ((16, 32, 64), {"flip_b": True}),
    ((64, 32, 32), {"held": True}),
    ((32, 96, 64), {"flip_a": True}),
    ((40, 24, 40), {"flip_a": True, "flip_b": True}),
]


@pytest.mark.parametrize("dtypes", KINDS, ids=lambda dtypes: dtypes[0])
def test_every_dtype(both_ways, arch, dtypes):
    sizes, options = FORMS[(KINDS.index(dtypes) + list(TARGETS).index(arch)) % len(FORMS)]
    is_cdna = TARGETS[arch].lanes == 64
    has_instruction = {"uint8": not is_cdna, "float32": is_cdna, "float64": is_cdna}.get(dtypes[0], True)
    for run in both_ways():
        notes = check(run, *sizes, *dtypes, **options)
        assert (("v_mfma" if is_cdna else "v_wmma") in notes) == has_instruction
        assert ("widened to" in notes) == ("float8" in dtypes[0] and arch in ("gfx90a", "gfx942", "gfx1100"))


@pytest.mark.parametrize("arch", ["gfx950"])
def test_a_direct_load_swizzles_its_source(both_ways):
    for run in both_ways():
        notes = check(run, 64, 64, 64, *KINDS[0], flip_b=True, stages=0)
        assert notes.count("direct-to-LDS loads, 16 bytes") == 2 and "after all" not in notes


@pytest.mark.parametrize(("arch", "pitch"), [("gfx90a", 66), ("gfx942", 66), ("gfx950", 72)])
def test_a_direct_load_fills_what_overhangs_with_zeros(both_ways, pitch):
    @T.prim_func
    def main(X: T.Tensor((30, pitch), "float16"), Out: T.Tensor((32, 128), "float16")):
        with T.Kernel(1, threads=128):
            tile = T.alloc_shared((32, 128), "float16")
            T.copy(X[0, 0], tile)
            for i, j in T.Parallel(32, 128):
                Out[i, j] = tile[31 - i, j]

    x = np.arange(30 * pitch, dtype=np.float16).reshape(30, pitch)
    for run in both_ways():
        kernel = tilebridge.compile(main, out_idx=1)
        np.testing.assert_array_equal(run(kernel, x), np.pad(x, ((0, 2), (0, 128 - pitch)))[::-1])
    assert re.search("global_load.*lds", kernel.get_assembly())


def every_product(target):
    dtypes = [DTYPES[kind[0]] for kind in KINDS]
    return [each for dtype in dtypes for each in mma.products(target, dtype, dtype, tf32=True)]


def test_layouts_agree_with_tritons(arch):
    """Triton describes a layout by where each bit of the register's and of the lane's number leads."""
    native = pytest.importorskip("triton._C.libtriton")
    from triton.experimental.gluon.language import DotOperandLayout, amd

    context = native.ir.context()
    native.ir.load_dialects(context)
    builder, lanes = native.gluon_ir.GluonOpBuilder(context), TARGETS[arch].lanes

    def table(layout, shape):
        found = builder.to_linear_layout(layout._to_ir(builder), shape)
        bases = np.array([*found.reg_bases, *found.lane_bases])
        bits = np.arange(1 << len(bases))[:, None] >> np.arange(len(bases)) & 1
        return np.bitwise_xor.reduce(bits[:, :, None] * bases, axis=1).reshape(lanes, -1, 2)

    for each in every_product(TARGETS[arch]):
        size, version = each.size, {"gfx90a": 2, "gfx942": 3, "gfx950": 4, "gfx1100": 1, "gfx1201": 2}[arch]
        if lanes == 64:
            result = amd.AMDMFMALayout(version, [size, size, each.depth], False, [1, 1], each.d.bits)
        else:
            result = amd.AMDWMMALayout(version, False, [1, 1])
        group, line = np.divmod(np.arange(lanes)[:, None], size)
        depth = (group * each.held + np.arange(each.held)) % each.depth
        a = table(DotOperandLayout(0, result, each.held), [size, each.depth])
        b = table(DotOperandLayout(1, result, each.held), [each.depth, size])
        d = table(result, [size, size])
        assert (a[..., 0] == line).all() and (a[..., 1] == depth).all() and (b == a[..., ::-1]).all(), each
        assert (d[..., 0] == models.result_rows(each, lanes)[group[:, 0]]).all() and (d[..., 1] == line).all(), each


def test_every_instruction_compiles_and_multiplies(arch, stand_in, monkeypatch):
    """Planning prefers the deepest, so each in turn is made the only one."""
    from tests.backends.hip import harness

    monkeypatch.setenv("TILEBRIDGE_TARGET", f"hip:{arch}")
    monkeypatch.setattr(tilebridge.runtime.compiler.cache, "get", lambda key: None)
    older = {
        each.builtin for other in itertools.takewhile(arch.__ne__, TARGETS) for each in every_product(TARGETS[other])
    }
    for each in (each for each in every_product(TARGETS[arch]) if each.builtin not in older):
        monkeypatch.setattr(mma, "products", lambda *_, each=each: [each])
        assert each.builtin in check(harness.run, 32, 32, 64, each.a.name, each.b.name, each.d.name, threads=64)


def phases(arch, size, writes):
    """The lanes that LDS serves together, and the bytes of all its banks."""
    lanes, line = TARGETS[arch].lanes, 256 if arch == "gfx950" and not writes else 128
    if size < 16 or writes or lanes == 32:
        return np.arange(lanes).reshape(-1, min(line // max(size, 4), lanes)), line
    quads = [[0, 3, 5, 6], [1, 2, 4, 7]] if arch == "gfx950" else [[0, 5], [1, 4], [2, 7], [3, 6]]
    half = (4 * np.array(quads)[:, :, None] + np.arange(4)).reshape(len(quads), -1)
    return np.concatenate([half, half + 32]), line


@pytest.mark.parametrize("flip_b", [False, True])
@pytest.mark.parametrize(
    ("sizes", "dtypes"),
    [
        ((128, 128, 64), KINDS[0]),
        ((128, 128, 32), KINDS[0]),
        ((128, 64, 64), KINDS[0]),
        ((64, 64, 128), KINDS[0]),
        ((128, 128, 128), KINDS[2]),
    ],
    ids=lambda value: "x".join(map(str, value)),
)
def test_no_access_to_lds_has_a_bank_conflict(arch, sizes, dtypes, flip_b):
    target = TARGETS[arch]
    passes = functools.reduce(
        operator.add, map(tuple, registry.hook.tilebridge_passes(target=registry.target(target.name)))
    )
    program = to_program(product(*sizes, *dtypes, flip_b=flip_b, threads=256))
    (kernel,) = lower(program, registry.machine(target), Options(), None, passes).kernels
    moves = [stmt for stmt in walk.statements(kernel.body) if isinstance(stmt, Move)]
    runs = [(run, run is move.dest) for move in moves for run in (move.dest, move.source)]
    runs = [(run, writes) for run, writes in runs if run.buffer.space is Space.SHARED]
    assert len(runs) >= 4
    for run, writes in runs:
        counters = [*(run.offset.free - {kernel.thread}), kernel.thread]
        values = np.meshgrid(*(np.arange(var.high + 1) for var in counters), indexing="ij")
        item = run.buffer.dtype.bytes
        addresses = (evaluate(run.offset, dict(zip(counters, values, strict=True))) * item).reshape(-1, target.lanes)
        together, line = phases(arch, run.count * item, writes)
        word = max(run.count * item, 4)
        for phase in (addresses[:, together] // word).reshape(-1, together.shape[1]):
            assert len(set(phase % (line // word))) == len(set(phase)), (run.buffer, writes)


@pytest.mark.parametrize("name", ["GEMM", "attention, depth 64"])
def test_the_main_loop_is_as_lean_as_tritons(arch, name):
    pytest.importorskip("triton")
    ours, tritons = amd_loops.ours(name, TARGETS[arch]), amd_loops.tritons(name, TARGETS[arch])
    loads = {each for each in ours.loop if each.startswith(("buffer_load", "global_load"))}
    assert loads in ({"buffer_load_dwordx4"}, {"buffer_load_b128"}) and not ours.spilled_bytes
    assert ours.matrix_instructions == tritons.matrix_instructions > 0
    assert len(ours.loop) <= len(tritons.loop) and ours.waves >= tritons.waves
