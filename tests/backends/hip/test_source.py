"""Shuffles, atomics and refusals of the HIP backend, and faults planted in its source that the harness must notice."""

import dataclasses
import itertools
import re
import sys
import tempfile

import numpy as np
import pytest

import tilebridge
import tilebridge.language as T
from tests.backends.cuda import test_emit
from tests.backends.hip import harness, test_matrices
from tests.core.passes import atomic_matrix
from tilebridge.backends.hip import compile as compiler
from tilebridge.backends.hip import emit
from tilebridge.backends.hip.targets import TARGETS
from tilebridge.core.errors import InternalError, ResourceError, TargetError, UnsupportedError
from tilebridge.core.ir import AtomicOp, Order, Scope, Space
from tilebridge.core.ir.dtypes import DTYPES
from tilebridge.core.passes.atomics import find_rule
from tilebridge.plugins import registry
from tilebridge.runtime import environment
from tilebridge.runtime.cache import cache

EXCHANGES = [T.shfl_sync, T.shfl_xor, T.shfl_up, T.shfl_down]


@pytest.fixture(autouse=True)
def nothing_is_cached(monkeypatch):
    monkeypatch.setattr(cache, "get", lambda key: None)
    monkeypatch.setattr(cache, "put", lambda key, artifact: None)


def exchanges(widths, threads=128):
    cases = list(itertools.product(EXCHANGES, widths, (0, 1, 2, 3, 4, 8, 15, 16, 32, 37, None)))

    @T.prim_func
    def main(X: T.Tensor((threads,), "int32"), Out: T.Tensor((len(cases), threads), "int32")):
        with T.Kernel(1, threads=threads):
            t = T.get_thread_binding()
            for row, (exchange, width, lane) in list(enumerate(cases)):
                Out[row, t] = exchange(X[t], X[t] % 32 if lane is None else lane, width)

    return main, np.random.default_rng(0).permutation(threads).astype(np.int32)


@pytest.mark.parametrize("arch", ["gfx942", "gfx1100"])
def test_groups_of_32_lanes_exchange_as_on_nvidia(both_ways, arch):
    program, x = exchanges((2, 4, 16, 32))
    expected = tilebridge.compile(program, out_idx=1, target="sim:cuda:sm_80")(x)
    for run in both_ways():
        kernel = tilebridge.compile(program, out_idx=1)
        np.testing.assert_array_equal(run(kernel, x), expected)
    wanted = ["quad_perm", "row_shl", "row_shr", "ds_swizzle", "ds_bpermute"]
    wanted += ["row_ror"] if arch == "gfx942" else ["row_xmask", "permlanex16", "readlane"]
    assert [word for word in wanted if word not in kernel.get_assembly()] == []


@pytest.mark.parametrize("arch", ["gfx950"])
def test_all_64_lanes_exchange(both_ways):
    program, x = exchanges((64,))
    simulated, compiled = (run(tilebridge.compile(program, out_idx=1), x) for run in both_ways())
    np.testing.assert_array_equal(simulated, compiled)
    assert (compiled[19] == x[np.arange(128) ^ 32]).all()


@pytest.mark.parametrize("arch", ["gfx90a"])
def test_half_a_wave_is_a_warp_with_a_path_of_its_own(both_ways):
    @T.prim_func
    def main(Out: T.Tensor((128,), "int32")):
        with T.Kernel(1, threads=128):
            t = T.get_thread_binding()
            total = T.alloc_var("int32", init=t)
            for _ in T.serial(t // 32):
                total = T.warp_reduce_sum(total)
            Out[t] = total

    sums = np.arange(128).reshape(4, 32).sum(axis=1)
    for run in both_ways():
        out = run(tilebridge.compile(main, out_idx=0))
        assert out.tolist() == [*range(32), *np.repeat(sums[1:] * [1, 32, 1024], 32)]


def test_an_atomic_with_a_rule_is_one_instruction_and_none_assumes_ordinary_memory(arch, stand_in):
    machine = registry.machine(TARGETS[arch])
    for name in ("int32", "uint64", "float32", "float64", "float16", "bfloat16"):
        dtype, width = DTYPES[name], 2 if "16" in name else 1
        ops = [op for op in AtomicOp if op is not AtomicOp.CAS and (op is AtomicOp.ADD or dtype.is_integer)]
        cases = [
            atomic_matrix.Case(op, width, space, op is not AtomicOp.STORE, Order.RELAXED, Scope.DEVICE)
            for op, space in itertools.product(ops, (Space.GLOBAL, Space.SHARED))
            if find_rule(machine, op, dtype, space, width)
        ]
        if cases:
            kernel = tilebridge.compile(atomic_matrix.program(dtype, cases), target=f"hip:{arch}")
            assert not re.search("cmpswap|cmpst", kernel.get_assembly()), name
            # Clang's packed add always carries the promise, but these architectures have it on any memory.
            assert (b"amdgpu.no.fine.grained" in kernel.variant.artifact.binary.image) == (width == 2), name


@T.prim_func
def accumulate(Total: T.Tensor((1024,), "float32"), X: T.Tensor((1024,), "float32")):
    with T.Kernel(8, threads=128) as block:
        t = T.get_thread_binding()
        T.atomic_add(Total[block * 128 + t], X[t], memory_order="acq_rel")


@pytest.mark.parametrize("arch", ["gfx90a", "gfx1100"])
def test_a_float_add_that_fine_grained_memory_could_lose_is_a_loop(arch):
    assembly = tilebridge.compile(accumulate, target=f"hip:{arch}").get_assembly()
    assert "global_atomic_cmpswap" in assembly and "global_atomic_add_f32" not in assembly


def test_an_order_reaches_the_instructions():
    assembly = tilebridge.compile(accumulate, target="hip:gfx942").get_assembly()
    assert re.search("buffer_wbl2 sc1.*global_atomic_add_f32.*buffer_inv sc1", assembly, re.DOTALL)


def gemm():
    test_matrices.check(harness.run, 64, 64, 32, "float16", "float16", "float32")


def direct_gemm():
    test_matrices.check(harness.run, 64, 64, 64, "float16", "float16", "float32", flip_b=True, stages=0)


def chained_gemm():
    test_matrices.check(harness.run, 64, 32, 32, "float16", "float16", "float32", held=True)


def shuffles():
    program, x = exchanges((16,), 64)
    expected = tilebridge.compile(program, out_idx=1, target="sim:cuda:sm_80")(x)
    np.testing.assert_array_equal(harness.run(tilebridge.compile(program, out_idx=1), x), expected)


def maxima():
    dtype, cases = (
        DTYPES["int32"],
        [atomic_matrix.Case(AtomicOp.MAX, 1, Space.GLOBAL, True, Order.SEQ_CST, Scope.SYSTEM)],
    )
    initial, values, olds = atomic_matrix.arguments(dtype, cases)
    final = initial.copy()
    harness.run(tilebridge.compile(atomic_matrix.program(dtype, cases)), final, values, olds)
    atomic_matrix.check(dtype, cases, initial, final, values, olds)


def ragged_copy():
    @T.prim_func
    def main(X: T.Tensor((1000,), "float32"), Out: T.Tensor((1020,), "float32")):
        with T.Kernel(1, threads=128):
            for i in T.Parallel(1024):
                Out[i] = X[i]

    assert harness.run(tilebridge.compile(main, out_idx=1), np.ones(1000, np.float32)).sum() == 1000


FAULTS = {
    "no barrier": ("gfx942", gemm, r"__builtin_amdgcn_s_barrier\(\);", ""),
    "matrix operands swapped": ("gfx1201", gemm, r"\(x, y, z", "(y, x, z"),
    "the other 16-bit float": ("gfx90a", gemm, r"x8f16\(x", "x8bf16_1k(x"),
    "too little LDS": ("gfx942", gemm, r"shared_memory\[8192\]", "shared_memory[8000]"),
    "halves joined in the wrong order": ("gfx1100", chained_gemm, r"upper \? mine : other", "other"),
    "no wait for direct loads": ("gfx950", direct_gemm, r"__builtin_amdgcn_s_waitcnt\(\w+\)", ""),
    "a DPP shift the wrong way": ("gfx942", shuffles, ", 257, ", ", 273, "),
    "a swap that always succeeds": ("gfx90a", maxima, r"__hip_atomic_compare\w+\(.*?\);", "*cell = value;"),
    "a masked load that is made": ("gfx942", ragged_copy, r"\(-2147483647 - 1\)", "0"),
    "a store past the end": ("gfx1100", ragged_copy, r"if \(.*\) \{", "{"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(stand_in, monkeypatch, fault):
    arch, check, pattern, replacement = FAULTS[fault]
    monkeypatch.setenv("TILEBRIDGE_TARGET", f"hip:{arch}")
    check()
    right, changes = emit.emit, []

    def wrong(*arguments):
        source, count = re.subn(pattern, replacement, right(*arguments))
        changes.append(count)
        return source

    monkeypatch.setattr(emit, "emit", wrong)
    with pytest.raises((AssertionError, TargetError)) as caught:
        check()
    assert all(changes) and (caught.type is AssertionError or "launching" in str(caught.value))


@T.prim_func
def sine(X: T.Tensor((64,), "float64")):
    with T.Kernel(1, threads=64):
        for i in T.Parallel(64):
            X[i] = T.sin(X[i])


def test_math_is_precise_on_huge_arguments(stand_in, monkeypatch):
    monkeypatch.setenv("TILEBRIDGE_TARGET", "hip:gfx942")
    x = np.geomspace(1, 1e300, 64)
    result = x.copy()
    kernel = tilebridge.compile(sine)
    harness.run(kernel, result)
    assert "__oclc" not in kernel.get_assembly()
    np.testing.assert_allclose(result, np.sin(x), rtol=1e-15)


def with_tools(monkeypatch, **changes):
    tools = dataclasses.replace(compiler.toolchain(), **changes)
    monkeypatch.setattr(compiler, "toolchain", lambda: tools)


def test_with_no_device_library_math_is_refused_at_its_line(monkeypatch):
    with_tools(monkeypatch, libraries=None)
    with pytest.raises(UnsupportedError, match=r"(?s)precise sin of float64 needs .*ocml.bc.*T\.sin"):
        tilebridge.compile(sine, target="hip:gfx942")
    assert (
        "v_mfma"
        in tilebridge.compile(
            test_matrices.product(32, 32, 32, *test_matrices.KINDS[0]), target="hip:gfx942"
        ).get_assembly()
    )


def test_a_compiler_that_crashes_leaves_the_process_alive(monkeypatch):
    with_tools(monkeypatch, clang=(sys.executable, "-c", "import os; os.kill(os.getpid(), 9)"))
    with pytest.raises(InternalError, match="crashed with signal 9"):
        tilebridge.compile(accumulate, target="hip:gfx950")


def test_a_crash_that_clangs_driver_outlives_is_named_as_one(monkeypatch, tmp_path):
    monkeypatch.setenv("CLANG_CRASH_DIAGNOSTICS_DIR", str(tmp_path))
    monkeypatch.chdir(tmp_path)  # For a core dump.
    with pytest.raises(InternalError, match=r"crashed.* on the generated source"):
        tilebridge.compile(calling("\n#pragma clang __debug crash\n"), target="hip:gfx950", compile_flags=["-O3"])


def test_an_unusable_temporary_folder_is_named(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "gone"))
    with pytest.raises(TargetError, match=r"(?s)gone.*TMPDIR"):
        tilebridge.compile(accumulate, target="hip:gfx942")


def test_rocms_compiler_is_preferred(monkeypatch, tmp_path):
    own, tools = compiler.toolchain(), tmp_path / "llvm" / "bin"
    for folder in (tools, tmp_path / "llvm/lib/clang/20"):
        folder.mkdir(parents=True)
    for name, command in (("clang", own.clang), ("ld.lld", own.linker)):
        (tools / name).write_text(f'#!/bin/sh\ntouch "$0.ran"\nexec {" ".join(command)} "$@"\n')
        (tools / name).chmod(0o755)
    monkeypatch.setattr(environment, "rocm_folder", lambda: str(tmp_path))
    monkeypatch.setattr(compiler, "toolchain", compiler.toolchain.__wrapped__)
    tilebridge.compile(accumulate, target="hip:gfx942")
    assert (tools / "clang.ran").exists() and (tools / "ld.lld.ran").exists()


def test_with_no_compiler_the_extra_is_named(monkeypatch, tmp_path):
    monkeypatch.setattr(environment, "rocm_folder", lambda: str(tmp_path))
    monkeypatch.setattr(compiler, "_package", lambda name: None)
    monkeypatch.setattr(compiler, "toolchain", compiler.toolchain.__wrapped__)
    with pytest.raises(TargetError, match=r"(?s)no ROCm.*tilebridge\[hip\]"):
        tilebridge.compile(accumulate, target="hip:gfx942")


def test_flags_for_nvcc_are_dropped_and_wrong_ones_named():
    tilebridge.compile(accumulate, target="hip:gfx942", compile_flags=["--use_fast_math", "-O3"])
    with pytest.raises(UnsupportedError, match="refused the flags"):
        tilebridge.compile(accumulate, target="hip:gfx942", compile_flags=["--no-such-flag"])


def test_what_amd_lacks_is_refused_by_name():
    @T.prim_func
    def named(X: T.Tensor((128,), "int32")):
        with T.Kernel(1, threads=128):
            T.sync_threads(1, 64)

    with pytest.raises(UnsupportedError, match=r"(?s)no named barriers.*T.sync_threads\(1, 64\)"):
        tilebridge.compile(named, target="hip:gfx942")

    @T.prim_func
    def from_two_places(X: T.Tensor((128,), "int32")):
        with T.Kernel(1, threads=128):
            if T.get_thread_binding() < 32:
                T.sync_threads(1, 128)
            else:
                T.sync_threads(1, 128)

    with pytest.raises(UnsupportedError, match="no named barriers"):
        tilebridge.compile(from_two_places, target="hip:gfx942")
    with pytest.raises(ResourceError, match="gfx942 has 65,536"):
        tilebridge.compile(test_matrices.product(256, 256, 128, *test_matrices.KINDS[0]), target="hip:gfx942")
    with pytest.raises(TargetError, match=r"(?s)unknown target 'hip:gfx906'.*hip:gfx90a"):
        tilebridge.compile(named, target="hip:gfx906")


def calling(body):
    @T.prim_func
    def main(X: T.Tensor((64,), "int32")):
        with T.Kernel(1, threads=64):
            T.import_source(f"__device__ int changed(int x) {{ {body} return x; }}")
            t = T.get_thread_binding()
            X[t] = T.call_extern("int32", "changed", X[t])

    return main


def test_the_users_own_code_runs_unless_it_is_ptx(stand_in, monkeypatch):
    monkeypatch.setenv("TILEBRIDGE_TARGET", "hip:gfx942")
    x = np.arange(64, dtype=np.int32)
    harness.run(tilebridge.compile(calling("x *= 2;")), x)
    assert x.tolist() == list(range(0, 128, 2))
    with pytest.raises(UnsupportedError, match=r"(?s)T\.call_extern.*only on NVIDIA"):
        tilebridge.compile(calling('asm("brev.b32 %0, %0;" : "+r"(x));'))


@pytest.mark.parametrize("arch", ["gfx1100"])
def test_a_byte_that_crosses_lanes_keeps_its_sign(both_ways):
    @T.prim_func
    def main(X: T.Tensor((32,), "int8"), Out: T.Tensor((32,), "int8")):
        with T.Kernel(1, threads=32):
            t = T.get_thread_binding()
            Out[t] = T.warp_reduce_min(X[t])

    for run in both_ways():
        assert (run(tilebridge.compile(main, out_idx=1), np.arange(-9, 23, dtype=np.int8)) == -9).all()


def test_threads_that_hold_only_padding_store_nothing(both_ways):
    for run in both_ways():
        test_emit.test_threads_that_hold_only_padding_store_nothing(run)
