import dataclasses
import itertools
import runpy

import numpy as np
import pytest

import tilebridge
import tilebridge.language as T
from tilebridge.core.printer import print_program

_serials = itertools.count()


@pytest.fixture
def reprint(tmp_path):
    """The program that a program's printed source traces to."""

    def trace(program):
        path = tmp_path / f"printed_{next(_serials)}.py"
        path.write_text(print_program(program), encoding="utf-8")
        (traced,) = [item for item in runpy.run_path(str(path)).values() if isinstance(item, T.PrimFunc)]
        return traced.program

    return trace


@pytest.fixture
def launch(run, target, reprint):
    """`launch(prim_func, *arrays)` runs it in place.

    On one simulated target its printed source must give the same bits, and on the other NVRTC must accept it.
    """

    def launch_once(function, *arguments):
        printed = reprint(function.program)
        assert print_program(reprint(printed)) == print_program(printed)
        copies = [item.copy() if isinstance(item, np.ndarray) else item for item in arguments]
        is_dense = all(item.flags.c_contiguous for item in arguments if isinstance(item, np.ndarray))
        run(tilebridge.compile(function), *arguments)
        if target == "sim:cuda:sm_80":
            tilebridge.compile(function, target="cuda:sm_80")
        if target == "sim:cuda:sm_90a" and is_dense:
            # Another name gives another cache key, so that it is compiled afresh.
            run(tilebridge.compile(dataclasses.replace(printed, name="reprinted")), *copies)
            for original, copy in zip(arguments, copies, strict=True):
                assert np.asarray(original).tobytes() == np.asarray(copy).tobytes()

    return launch_once


@pytest.fixture
def elementwise(launch):
    """`elementwise(f, dtype, *vectors)` is the vector of `f(x, ...)`, computed on the device and stored as `dtype`."""

    def apply(function, dtype, *vectors):
        x, y = vectors[0], vectors[-1]

        @T.prim_func
        def kernel(X: T.Tensor(x.shape, x.dtype), Y: T.Tensor(y.shape, y.dtype), Out: T.Tensor(x.shape, dtype)):
            with T.Kernel(1, threads=32):
                for i in T.Parallel(len(x)):
                    Out[i] = function(*(X[i], Y[i])[: len(vectors)])

        out = np.zeros(x.shape, T.dtype(dtype).as_numpy())
        launch(kernel, x, y.copy(), out)
        return out

    return apply
