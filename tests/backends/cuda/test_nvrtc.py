"""Compilations that overlap go to other processes, and give what they would give here."""

import pytest

from tilebridge.backends.cuda import bindings, nvrtc

SOURCE = b'extern "C" __global__ void one(float* x) { *x = 1; }'
FLAGS = [b"-arch=sm_80", b"--no-cache"]


@pytest.fixture
def busy(monkeypatch):
    monkeypatch.setattr(nvrtc, "_WORTH_A_PROCESS", 0)
    monkeypatch.setattr(nvrtc, "_FEWEST_CORES", 0)
    with nvrtc._in_use:
        yield


@pytest.mark.parametrize("source", [SOURCE, SOURCE[:-1]], ids=["right", "wrong"])
def test_another_process_gives_the_same(source, busy, monkeypatch):
    api = bindings.module("nvrtc")
    expected = nvrtc._here(api, source, FLAGS)
    assert bool(expected.cubin) == (source is SOURCE) != bool(expected.failure and b"error" in expected.log)
    monkeypatch.delattr(nvrtc, "_here")
    assert nvrtc.run(api, source, FLAGS) == expected


def test_without_another_process_it_compiles_here(busy, monkeypatch):
    monkeypatch.setattr(nvrtc.sys, "executable", "/nonexistent/python")
    assert nvrtc.run(bindings.module("nvrtc"), SOURCE, FLAGS).cubin.startswith(b"\x7fELF")
