"""Arrays of JAX and CuPy go in, and our own come out, through DLPack."""

import gc
import weakref

import ml_dtypes
import numpy as np
import pytest
import torch

import tilebridge
from tests.runtime.kernels import add_one, eager_add, late_copy, scale
from tilebridge.core.errors import ArgumentError

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [np.float32, np.int8, np.uint8, np.bool_, ml_dtypes.bfloat16, ml_dtypes.float8_e5m2])
def test_our_arrays_are_lent(device, dtype):
    host = np.arange(6).reshape(2, 3).astype(dtype)
    ours = tilebridge.to_device(host, device)
    tensor, address, alive = torch.from_dlpack(ours), ours.address, weakref.ref(ours)
    del ours
    gc.collect()
    assert alive() and (tensor.data_ptr(), tensor.device.type) == (address, device)
    assert str(tensor.dtype) == f"torch.{host.dtype}" and tensor.float().tolist() == host.astype(float).tolist()
    del tensor
    assert not alive()


@pytest.mark.parametrize("device", DEVICES)
def test_jax(device, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    x = jax.device_put(np.arange(12, dtype=np.float32), jax.devices(device)[0])
    for result in (scale()(x.reshape(3, 4) + 0, 2.0, 0), eager_add(x, x)):
        back = jax.numpy.from_dlpack(result)
        assert back.device == x.device and back.ravel().tolist() == list(range(0, 24, 2))
    with pytest.raises(ArgumentError, match="'Y' is read-only"):
        add_one()(x, x + 1)


@pytest.mark.gpu
def test_cupy_on_a_stream_of_its_own():
    cupy = pytest.importorskip("cupy")
    kernel = late_copy(128)
    with cupy.cuda.Stream(non_blocking=True):
        for value in (1, 2, 3):
            x = cupy.full(128, value, "float32")
            result = kernel(x)
            x.fill(-1)
            y = cupy.zeros(129, "float32")
            add_one()(cupy.from_dlpack(result), y[1:])
            assert y.tolist() == [0] + [value + 1] * 128
