"""Every assumption about an argument is checked at launch: a miss picks a general variant, or names the parameter."""

import warnings

import ml_dtypes
import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import tilebridge
import tilebridge.language as T
from tests.runtime.kernels import add_one, scale
from tilebridge.core.errors import ArgumentError, ProgramError
from tilebridge.runtime import destinations

F32 = np.float32


@pytest.fixture
def simulated(monkeypatch):
    monkeypatch.setenv("TILEBRIDGE_TARGET", "sim:cuda:sm_80")


def test_dynamic_lengths(run):
    kernel = add_one()
    for n in (256, 0, 1, 7, 130, 256):
        x, y = np.arange(n, dtype=F32), np.full(n + 4, -1, F32)
        run(kernel, x, y[:n])
        assert_array_equal(y, [*(x + 1), -1, -1, -1, -1])


@pytest.mark.parametrize(("source", "dest"), [(1, 0), (0, 3), (2, 2)])
def test_views_that_start_inside_their_storage(run, source, dest):
    kernel = add_one(256)
    x, y = np.arange(260, dtype=F32), np.zeros(260, F32)
    run(kernel, x[:256], np.zeros(256, F32))
    run(kernel, x[source : source + 256], y[dest : dest + 256])
    assert_array_equal(y, np.pad(x[source : source + 256] + 1, (dest, 4 - dest)))
    assert "misaligned" in kernel.explain()


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[:2, :4],
        lambda x: x.T,
        lambda x: x[::2, 1::3],
        lambda x: x[3:4, :],
        lambda x: x[:, 5:6],
        lambda x: x[:0],
        lambda x: np.broadcast_to(x[1], (3, 8)),
    ],
)
def test_strides(run, view):
    x = view(np.arange(48, dtype=F32).reshape(6, 8))
    assert_array_equal(run(scale(), x, 2.0, -1), x * 2 - 1)


def test_one_tensor_as_two_arguments(run):
    @T.prim_func
    def main(A: T.Tensor((32,), "int32"), B: T.Tensor((32,), "int32"), Out: T.Tensor((32,), "int32")):
        with T.Kernel(1, threads=32):
            i = T.get_thread_binding()
            before = B[i]
            A[i] = before + 5
            Out[i] = before * 100 + B[i]

    kernel = tilebridge.compile(main, out_idx=2)
    a, b = np.zeros(32, np.int32), np.ones(32, np.int32)
    assert_array_equal(run(kernel, a, b), 101)
    assert "overlap" not in kernel.explain()
    assert_array_equal(run(kernel, b, b), 106)
    assert "overlap" in kernel.explain()


def test_sizes_inside_expressions_and_scalars(run):
    n = T.dynamic("n")

    @T.prim_func
    def differences(Edges: T.Tensor((2 * n + 1,), "int32"), limit: T.int32, Out: T.Tensor((n,), "int32")):
        with T.Kernel(T.min(n, limit), threads=32) as i:
            Out[i] = Edges[2 * i + 2] - Edges[2 * i]

    kernel = tilebridge.compile(differences)
    edges, out = np.arange(9, dtype=np.int32) ** 2, np.zeros(4, np.int32)
    run(kernel, edges, 3, out)
    assert_array_equal(out, [4, 12, 20, 0])
    with pytest.raises(ArgumentError, match=r"'Edges' has shape \(8,\), but must have \(7,\)"):
        run(kernel, edges[:8], 3, out[:3])


def test_scratch_lasts_from_one_kernel_to_the_next(run):
    @T.prim_func
    def main(X: T.Tensor((64,), "int32"), Y: T.Tensor((64,), "int32")):
        between = T.alloc_global((64,), "int32")
        with T.Kernel(1, threads=32):
            for i in T.Parallel(64):
                between[i] = X[i] * 2
        with T.Kernel(1, threads=32):
            for i in T.Parallel(64):
                Y[i] = between[63 - i]

    x = np.arange(64, dtype=np.int32)
    assert_array_equal(run(tilebridge.compile(main, out_idx=-1), x), x[::-1] * 2)


def test_sizes_share_variants(simulated):
    kernel = add_one.with_target("sim:cuda:sm_80")()
    for n in (16, 48, 1024, 3, 5, 77):
        kernel(np.zeros(n, F32), np.zeros(n, F32))
    assert len(kernel._variants) == 3  # Beside the one that was compiled before any call.


class Foreign:
    """An array known only through DLPack."""

    def __init__(self, array):
        self.__dlpack__ = array.__dlpack__
        self.__dlpack_device__ = array.__dlpack_device__


class OldForeign(Foreign):
    def __init__(self, array):
        super().__init__(array)
        self.__dlpack__ = lambda stream=None: array.__dlpack__()


@pytest.mark.parametrize("wrap", [torch.from_numpy, Foreign, OldForeign])
def test_other_libraries_arrays_are_used_in_place(simulated, wrap):
    x, y = np.arange(12, dtype=F32), np.zeros(12, F32)
    wrapped = wrap(x[1:]), wrap(y[1:])
    for _ in range(2):
        x += 1
        add_one()(*wrapped)
        assert_array_equal(y[1:], x[1:] + 1)
    result = scale()(wrap(x.reshape(3, 4).T), 2.0, 0)
    assert isinstance(result, torch.Tensor if wrap is torch.from_numpy else np.ndarray)
    assert_array_equal(result, x.reshape(3, 4).T * 2)


def test_bfloat16_from_either_library(simulated):
    ours, theirs = np.zeros(5, ml_dtypes.bfloat16), torch.zeros(5, dtype=torch.bfloat16)
    add_one(5, "bfloat16")(torch.arange(5, dtype=torch.bfloat16), ours)
    add_one(5, "bfloat16")(ours, theirs)
    assert theirs.tolist() == [2, 3, 4, 5, 6]


def test_to_device(target):
    x = np.arange(12, dtype=F32).reshape(3, 4)
    on_device = tilebridge.to_device(x.T)
    x[0, 0] = 99
    assert_array_equal(scale()(on_device, 1.0, 1).numpy(), np.arange(12).reshape(3, 4).T + 1)


def test_a_repeated_call_sees_each_change(simulated):
    kernel, x = scale(), torch.ones(2, 4)
    assert kernel(x, 2.0, 1).tolist() == kernel(x, shift=np.int64(1), factor=2).tolist() == [[3] * 4] * 2
    assert kernel(x, 3.0, 1)[0, 0] == 4
    assert kernel(x.resize_(1, 4), 3.0, True).shape == (1, 4)
    for wrong, message in [((x, 3.0, 1 << 31), "'shift' is 2147483648"), ((x, 3.0, 1.0), "'shift' must be a scalar")]:
        with pytest.raises(ArgumentError, match=message):
            kernel(*wrong)
    with pytest.raises(ArgumentError, match="takes 3 arguments, but got 4"):
        kernel(x, 3.0, 1, x)


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (np.zeros(8), "has dtype float64, but must have float32"),
        (torch.zeros(8, dtype=torch.complex64), "has dtype complex64"),
        (np.zeros((8, 1), F32), "has rank 2"),
        (np.zeros(9, F32), r"(?s)has shape \(9,\), but must have \(8,\).*n = 8 from axis 0 of X"),
        (np.zeros(16, F32)[::2], r"(?s)has strides \(2,\).*never copied"),
        (np.zeros(8, F32)[::-1], "has negative strides"),
        (np.zeros(8, ">f4"), "cannot be used in place"),
        (np.zeros(33, np.uint8)[1:].view(F32), "is not aligned"),
        (read_only(np.zeros(8, F32)), "is read-only"),
        (Foreign(read_only(np.zeros(8, F32))), "is read-only"),
        (torch.zeros(8, device="meta"), "cannot be used in place"),
        (torch.zeros(8).to_sparse(), "cannot be used in place"),
        ([0.0] * 8, "must be a tensor"),
        (None, "must be a tensor"),
    ],
)
def test_a_wrong_tensor_is_named(simulated, y, message):
    kernel = add_one()
    kernel(torch.zeros(8), torch.zeros(8))
    with pytest.raises(ArgumentError, match=message) as caught:
        kernel(torch.zeros(8), y)
    assert str(caught.value).startswith("argument 'Y'")
    assert "Y: T.Tensor" in caught.value.span.text


@pytest.mark.parametrize(
    ("arguments", "named", "message"),
    [
        ((2.0,), {}, "(?s)is missing 'shift'.*allocates and returns Y"),
        ((2.0, 1), {"factor": 1.0}, "repeated argument 'factor'"),
        (("2", 1), {}, "'factor' must be a scalar of float32"),
        ((2.0, np.zeros(2, np.int32)), {}, "'shift' must be a scalar of int32"),
    ],
)
def test_a_wrong_call_is_named(simulated, arguments, named, message):
    with pytest.raises(ArgumentError, match=message):
        scale()(np.zeros((2, 2), F32), *arguments, **named)


def test_a_size_that_no_input_tells(simulated):
    kernel = tilebridge.compile(add_one().program, out_idx=[0, 1])
    with pytest.raises(ProgramError, match="tells the size n"):
        kernel()


@pytest.mark.parametrize(("out_idx", "message"), [(4, "has 4 parameters"), ([1], "'factor' is a scalar")])
def test_a_wrong_out_idx(out_idx, message):
    with pytest.raises(ProgramError, match=message):
        tilebridge.compile(scale.function(), out_idx=out_idx)


def test_host_arrays_with_no_cpu_backend_warn_once(monkeypatch):
    monkeypatch.setattr(destinations.registry, "backends", list)
    destinations._warn_once.cache_clear()
    y = np.zeros(3, F32)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        add_one.with_target(None)()(y[:2], y[:2])
        add_one.with_target(None)()(y, y)
    assert [each.category for each in caught] == [destinations.SimulatorWarning]
    assert_array_equal(y, [2, 2, 1])


@pytest.mark.gpu
def test_a_tensor_on_the_wrong_device_is_named():
    with pytest.raises(ArgumentError, match="'X' is on the host, but 'Y' is on CUDA device 0"):
        add_one()(torch.zeros(8), torch.zeros(8, device="cuda"))


@pytest.mark.gpu
def test_device_arrays_through_dlpack():
    x, y = torch.arange(9.0, device="cuda"), torch.zeros(9, device="cuda")
    add_one()(Foreign(x[1:]), Foreign(y[1:]))
    assert y.tolist() == [0, *range(2, 10)]
