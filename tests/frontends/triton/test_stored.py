"""Imports that the disk cache keeps. Running a module's source again stands for a later process."""

import runpy
import sys
from types import ModuleType

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilebridge
from tilebridge.frontends.triton import ttir

SOURCE = """
import triton
import triton.language as tl

import settings

SHIFT = tl.constexpr({shift})


@triton.constexpr_function
def from_outside():
    return settings.OUTSIDE


@triton.jit
def scaled(value):
    return value * settings.SCALE {operator} SHIFT


@triton.jit
def kernel(x, y, step):
    i = tl.arange(0, 8)
    tl.store(y + i, scaled(tl.load(x + 7 - i)) + (i * step < 0) {extra})
"""


@pytest.fixture
def later(tmp_path, monkeypatch):
    """Launches a fresh copy of the kernel, checks its result, and says whether Triton had to make TTIR."""
    monkeypatch.setenv("TILEBRIDGE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setitem(sys.modules, "settings", settings := ModuleType("settings"))
    made, make = [], ttir.make_ttir
    monkeypatch.setattr(ttir, "make_ttir", lambda *args: made.append(1) or make(*args))

    def later(shift=1, operator="+", scale=2, outside=None, step=16, in_place=False):
        made.clear()
        settings.SCALE, settings.OUTSIDE = scale, outside
        path = tmp_path / "kernels.py"
        path.write_text(SOURCE.format(shift=shift, operator=operator, extra="+ from_outside()" * bool(outside)))
        x, i = np.arange(8, dtype=np.int32), np.arange(8, dtype=np.int32)
        y = x if in_place else np.zeros_like(x)
        tilebridge.from_triton(runpy.run_path(path)["kernel"], "sim:cuda:sm_90a")[(1,)](x, y, step)
        shifted = i[::-1] * scale + (shift if operator == "+" else -shift)
        assert_array_equal(y, shifted + (i * np.int32(step) < 0) + (outside or 0))
        return bool(made)

    return later


@pytest.mark.parametrize(
    "change", [{"shift": 25}, {"operator": " -"}, {"scale": 3}, {"step": 1 << 29}, {"in_place": True}], ids=str
)
def test_a_kept_import_serves_only_the_same_kernel_and_facts(later, change):
    assert [later(), later(), later(**change), later(**change), later()] == [True, False, True, False, False]


def test_a_kernel_that_calls_python_is_not_kept(later):
    assert [later(outside=4), later(outside=5)] == [True, True]


def test_a_damaged_entry_is_a_miss(later, tmp_path):
    later()
    for path in (tmp_path / "cache").iterdir():
        path.write_bytes(path.read_bytes()[:-9])
    assert [later(), later()] == [True, False]
