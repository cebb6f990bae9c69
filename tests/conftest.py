"""Fixtures for running one test body on simulated targets and on the GPU that is present."""

import functools
import os
import tempfile

import numpy as np
import pytest

import tilebridge
from tilebridge.core.ir.dtypes import DTYPES
from tilebridge.plugins import registry


@functools.cache
def gpu():
    try:
        return next(iter(registry.devices("cuda")), None)
    except tilebridge.TileError:
        return None


def pytest_configure(config):
    folder = tempfile.TemporaryDirectory(prefix="tilebridge-cache-")
    config.add_cleanup(folder.cleanup)
    os.environ["TILEBRIDGE_CACHE_DIR"] = folder.name
    os.environ.pop("TILEBRIDGE_TARGET", None)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and gpu() is None:
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(
    params=[
        "sim:cuda:sm_90a",
        "sim:cuda:sm_80",
        pytest.param("cuda", marks=pytest.mark.gpu),
        pytest.param("cuda:sm_80", marks=pytest.mark.gpu),
    ]
)
def target(request, monkeypatch):
    """A target's name. It is also the default, so a kernel that names no target is compiled for it."""
    name = request.param
    if name.startswith("cuda:") and name not in gpu().also_runs:
        pytest.skip(f"{gpu().name} cannot run {name}")
    monkeypatch.setenv("TILEBRIDGE_TARGET", name)
    return name


@pytest.fixture
def run(target):
    """`run(kernel, *arguments)` calls a kernel on NumPy arrays, updates those it writes, and returns NumPy outputs.

    On a GPU, views of one array stay views of one allocation, with their strides and their alignment.
    """
    return (lambda kernel, *args, **kwargs: kernel(*args, **kwargs)) if target.startswith("sim:") else _run_on_gpu


def _root(array):
    return _root(array.base) if isinstance(array.base, np.ndarray) else array


def _run_on_gpu(kernel, *args, **kwargs):
    import torch

    mirrors = {}

    def upload(value):
        if not isinstance(value, np.ndarray):
            return value
        root = _root(value)
        if id(root) not in mirrors:
            raw = root.ravel(order="K").view(np.uint8)
            mirrors[id(root)] = raw, torch.from_numpy(raw.copy()).cuda()
        dtype = getattr(torch, value.dtype.name)
        if not value.size:
            return torch.empty(value.shape, dtype=dtype, device="cuda")
        flat = mirrors[id(root)][1][value.ctypes.data - root.ctypes.data :]
        flat = flat[: len(flat) - len(flat) % value.itemsize].view(dtype)
        return flat.as_strided(value.shape, [stride // value.itemsize for stride in value.strides])

    def download(value):
        if isinstance(value, list | tuple):
            return [download(each) for each in value]
        if value is None:
            return None
        dtype = DTYPES[str(value.dtype).removeprefix("torch.")].numpy
        if not value.numel():
            return np.empty(value.shape, dtype)
        return value.contiguous().reshape(-1).view(torch.uint8).cpu().numpy().view(dtype).reshape(value.shape)

    result = kernel(*map(upload, args), **{name: upload(value) for name, value in kwargs.items()})
    torch.cuda.synchronize()
    for raw, mirror in mirrors.values():
        if raw.flags.writeable:
            raw[:] = mirror.cpu().numpy()
    return download(result)
