"""Kernels are written as Triton's users write them, run through the bridge, and compared with NumPy."""

import numpy as np
import pytest

import tilebridge

pytest.importorskip("triton")


@pytest.fixture
def launch(run):
    """`launch(kernel, grid, *arguments)` updates NumPy arrays in place, and gives the launch's `Compiled`."""

    def launch(kernel, grid, *args, **kwargs):
        made = []
        run(lambda *args, **kwargs: made.append(tilebridge.from_triton(kernel)[grid](*args, **kwargs)), *args, **kwargs)
        return made[0]

    return launch


@pytest.fixture
def normal():
    random = np.random.default_rng(0)
    return lambda *shape, dtype=np.float32: random.standard_normal(shape).astype(dtype)
