"""A user's file of workloads. Some hang, crash or wait on purpose; each notes its process in $BENCH_NOTES."""

import dataclasses
import os
import signal
import time
from pathlib import Path

import numpy as np
import torch

import tilebridge
import tilebridge.language as T
from tilebridge.bench.workload import Workload


@tilebridge.jit
def double(n, block=32, trouble=""):
    if trouble == "hang":
        time.sleep(600)

    @T.prim_func
    def main(X: T.Tensor((n,), "float32"), Y: T.Tensor((n,), "float32")):
        with T.Kernel(T.ceildiv(n, block), threads=32) as part:
            for i in T.Parallel(block):
                Y[part * block + i] = 2 * X[part * block + i]

    return main


def _workload(name, action=None, **fields):
    def reference(x, _):
        notes = Path(os.environ["BENCH_NOTES"])
        (notes / f"{name}.{os.getppid()}.{os.getpid()}").touch()
        if action:
            action(notes)
        return x + x

    plain = Workload(
        name, double, {"n": 100}, lambda: [torch.randn(100), torch.empty(100)], reference, bytes=np.prod([100, 8])
    )
    return dataclasses.replace(plain, **{"libraries": {"PyTorch": lambda x, _: x * 2}, **fields})


def _hang_once(notes):
    if len(list(notes.glob("stuck-once.*"))) == 1:
        time.sleep(600)


def workloads(quick):
    yield _workload("first")
    yield _workload("hangs", lambda _: time.sleep(600))
    yield _workload("crashes", lambda _: os.kill(os.getpid(), signal.SIGSEGV))
    yield _workload("never-compiles", configs=[{"trouble": "hang"}])
    yield _workload("wrong", reference=lambda x, _: x)
    yield _workload("stuck-once", _hang_once)
    yield _workload("cold", clock="compile")
    yield _workload("bad-peer", libraries={"doomed": lambda *_: os.abort(), "PyTorch": lambda x, _: x * 2})
    yield _workload("last")
