"""The simulator as a user meets it: through the tile language, with faults at the user's lines."""

import subprocess
import sys

import numpy as np
import pytest

import tilebridge
import tilebridge.language as T
from examples import attention, elementwise, gemm, rmsnorm, softmax, split_k
from tilebridge.backends import sim
from tilebridge.plugins import simulation as faults

TARGET = "sim:cuda:sm_90a"
MANUAL_BARRIERS = {tilebridge.PassConfigKey.TL_DISABLE_THREAD_STORAGE_SYNC: True}


def source_lines(error):
    return [span.text.strip() for span in (error.value.span, *(span for _, span in error.value.others))]


@tilebridge.jit(out_idx=-1, target=TARGET, pass_configs=MANUAL_BARRIERS)
def block_sum(careful):
    @T.prim_func
    def kernel(X: T.Tensor((4, 128), "int32"), Sums: T.Tensor((4,), "int32")):
        with T.Kernel(4, threads=128) as row:
            t = T.get_thread_binding()
            partial = T.alloc_shared((128,), "int32")
            partial[t] = X[row, t]
            for level in T.serial(7):
                stride = 64 >> level
                if careful or stride > 16:
                    T.sync_threads()
                if t < stride:
                    partial[t] += partial[t + stride]
            if t == 0:
                Sums[row] = partial[0]

    return kernel


def test_a_reduction_that_trusts_lockstep_races():
    x = np.arange(512, dtype=np.int32).reshape(4, 128)
    np.testing.assert_array_equal(block_sum(True)(x), x.sum(axis=1))
    with pytest.raises(faults.DataRace, match=r"partial\[16\].* by thread 0 of block 0") as error:
        block_sum(False)(x)
    assert source_lines(error) == ["partial[t] += partial[t + stride]"] * 2


@tilebridge.jit(out_idx=-1, target=TARGET)
def handover(order):
    @T.prim_func
    def kernel(Flag: T.Tensor((1,), "int32"), Data: T.Tensor((2,), "int32")):
        with T.Kernel(2, threads=1) as block:
            if block == 1:
                Data[0] = 41
                T.atomic_store(Flag[0], 1, memory_order=order)
            else:
                while T.atomic_load(Flag[0], memory_order="acquire") == 0:
                    pass
                Data[1] = Data[0] + 1

    return kernel


def test_a_relaxed_flag_publishes_nothing():
    assert handover("release")(np.zeros(1, np.int32)).tolist() == [41, 42]
    with pytest.raises(faults.DataRace) as error:
        handover("relaxed")(np.zeros(1, np.int32))
    assert source_lines(error) == ["Data[1] = Data[0] + 1", "Data[0] = 41"]


@tilebridge.jit(out_idx=-1, target=TARGET)
def look_up():
    @T.prim_func
    def kernel(X: T.Tensor((2,), "int32"), Y: T.Tensor((2,), "int32")):
        with T.Kernel(1, threads=2):
            t = T.get_thread_binding()
            table = T.alloc_fragment((4,), "int32")
            for i in T.serial(4):
                table[i] = 10 * i
            Y[t] = table[X[t]]

    return kernel


def test_an_index_beyond_a_small_fragment_does_not_wrap():
    assert look_up()(np.array([3, 1], np.int32)).tolist() == [30, 10]
    with pytest.raises(faults.OutOfBounds, match=r"table\[4\] by thread 1") as error:
        look_up()(np.array([3, 4], np.int32))
    assert source_lines(error) == ["Y[t] = table[X[t]]"]


@tilebridge.jit(target=TARGET)
def positive():
    @T.prim_func
    def kernel(X: T.Tensor((2,), "float32")):
        with T.Kernel(1, threads=2):
            t = T.get_thread_binding()
            T.print(X[t], msg='100% "x"')
            T.device_assert(X[t] > 0, "not positive")

    return kernel


def test_print_and_assert(capsys):
    positive()(np.array([1.5, 2], np.float32))
    printed = ['100% "x" block (0) thread 0: 1.5', '100% "x" block (0) thread 1: 2']
    assert capsys.readouterr().out.splitlines() == printed
    with pytest.raises(faults.AssertionFailed, match="thread 1 of block 0: not positive") as error:
        positive()(np.array([1, -2], np.float32))
    assert source_lines(error) == ['T.device_assert(X[t] > 0, "not positive")']


@pytest.mark.gpu
def test_print_and_assert_on_the_gpu():
    """In a process of its own, since a failed assertion leaves the device unusable."""
    script = """
import numpy as np, tilebridge
from tests.backends.sim.test_language import positive
x = tilebridge.to_device(np.array([1.5, -2], np.float32), "cuda")
tilebridge.compile(positive().program, target="cuda")(x)
x.numpy()
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert result.returncode
    assert "not positive" in result.stdout + result.stderr


@tilebridge.jit(out_idx=-1, target=TARGET)
def transpose():
    @T.prim_func
    def kernel(X: T.Tensor((32, 32), "float32"), Y: T.Tensor((32, 32), "float32")):
        with T.Kernel(1, threads=32):
            t = T.get_thread_binding()
            tile = T.alloc_shared((32, 32), "float32")
            for i in T.serial(32):
                tile[t, i] = X[i, t]
            for i in T.serial(32):
                Y[t, i] = tile[t, i]

    return kernel


def test_the_profile_names_the_lines():
    x, profile = np.arange(1024, dtype=np.float32).reshape(32, 32), sim.Profile()
    with sim.configure(profile=profile):
        np.testing.assert_array_equal(transpose()(x), x.T)
    counts = {span.text.strip(): counts for span, counts in profile.lines.items()}
    load, store = counts["tile[t, i] = X[i, t]"], counts["Y[t, i] = tile[t, i]"]
    assert (load.global_bytes, store.global_bytes) == (4096, 4096)
    assert (load.coalescing, store.coalescing, load.bank_conflicts) == (1, 1 / 2, 8 * 28)


@pytest.mark.parametrize("example", [attention, elementwise, gemm, rmsnorm, softmax, split_k], ids=lambda m: m.__name__)
def test_no_false_alarm_when_waves_are_parted(example, target):
    if not target.startswith("sim:"):
        pytest.skip("only the simulator has seeds")
    kernel, inputs, expected, tolerance = example.case()
    with sim.configure(seed=1):
        result = kernel(*inputs)
    np.testing.assert_allclose(result.astype(np.float32), expected, rtol=tolerance, atol=tolerance)
