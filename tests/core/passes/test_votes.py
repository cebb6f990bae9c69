"""Votes and warp scans by value: with the instruction, from shuffles, and through shared memory."""

import numpy as np
import pytest

import tilebridge
import tilebridge.language as T
from tests.core.passes.bare import run_on
from tilebridge.core.errors import ProgramError
from tilebridge.core.ir import ShuffleMode
from tilebridge.core.target import ShuffleRule

INDEXED, EVERY = (ShuffleRule({ShuffleMode.INDEX}),), (ShuffleRule(set(ShuffleMode)),)
MACHINES = {
    "indexed": {"shuffles": INDEXED},
    "indexed-64": {"shuffles": INDEXED, "lanes": 64},
    "native-64": {"shuffles": EVERY, "lanes": 64},
    "none": {},
}


def bits(flags):
    return sum(1 << lane for lane in np.flatnonzero(flags).tolist())


def check_votes(launch, threads):
    @T.prim_func
    def main(X: T.Tensor((threads,), "int8"), Out: T.Tensor((threads, 7), "int64")):
        with T.Kernel(1, threads=threads):
            t = T.get_thread_binding()
            Out[t, 0] = T.ballot(X[t] > 1)
            Out[t, 1] = T.any_sync(X[t] - 2)
            Out[t, 2] = T.all_sync(X[t])
            Out[t, 3] = T.match_any_sync(X[t] & 3)
            Out[t, 4] = T.syncthreads_count(X[t] == 2)
            Out[t, 5] = T.syncthreads_or(X[t] == 3) + 2 * T.syncthreads_or(X[t] == 4)
            Out[t, 6] = T.syncthreads_and(X[t]) + 2 * T.syncthreads_and(X[t] < 4)

    x, out = np.random.default_rng(0).integers(0, 4, threads, np.int8), np.zeros((threads, 7), np.int64)
    x[32:64] = 2
    launch(main, x, out)
    for t in range(threads):
        warp = x[t // 32 * 32 :][:32]
        votes = [bits(warp > 1), (warp != 2).any(), warp.all(), bits(warp == x[t])]
        assert out[t].tolist() == [*votes, (x == 2).sum(), 1, 2], t


@pytest.mark.parametrize("threads", [96, 48])
def test_votes(run, threads):
    check_votes(lambda program, *arrays: run(tilebridge.compile(program), *arrays), threads)


@pytest.mark.parametrize("threads", [96, 48])
@pytest.mark.parametrize("machine", MACHINES)
def test_votes_on_other_machines(machine, threads):
    check_votes(lambda program, *arrays: run_on(program, *arrays, **MACHINES[machine]), threads)


def test_only_the_lanes_of_the_mask_vote(run):
    @T.prim_func
    def main(Out: T.Tensor((32, 2), "int64")):
        with T.Kernel(1, threads=32):
            t = T.get_thread_binding()
            if t % 4 == 1:
                Out[t, 0] = T.ballot_sync(t > 9, mask=0x22222222)
                Out[t, 1] = T.all_sync(t % 2, mask=0x22222222)

    for launch in (lambda out: run(tilebridge.compile(main), out), lambda out: run_on(main, out, shuffles=INDEXED)):
        out = np.zeros((32, 2), np.int64)
        launch(out)
        assert out.tolist() == [[0x22222000, 1] if t % 4 == 1 else [0, 0] for t in range(32)]


def test_lanes_match_by_all_their_bits(run):
    @T.prim_func
    def main(X: T.Tensor((64,), "float32"), Out: T.Tensor((64, 2), "uint32")):
        with T.Kernel(1, threads=64):
            t = T.get_thread_binding()
            Out[t, 0] = T.match_any_sync(X[t])
            Out[t, 1] = T.match_all_sync(X[t])

    out = np.zeros((64, 2), np.uint32)
    run(tilebridge.compile(main), np.array([0.0, -0.0] * 16 + [np.nan] * 32, np.float32), out)
    assert out.tolist() == [[0x55555555, 0], [0xAAAAAAAA, 0]] * 16 + [[0xFFFFFFFF] * 2] * 32


SCANS = {"sum": np.add, "max": np.maximum, "min": np.minimum, "bitand": np.bitwise_and, "bitor": np.bitwise_or}


def check_scans(launch, dtype):
    kinds = list(SCANS)[: 3 if "float" in dtype else 5]

    @T.prim_func
    def main(X: T.Tensor((80,), dtype), Out: T.Tensor((len(kinds), 80), dtype)):
        with T.Kernel(1, threads=80):
            t = T.get_thread_binding()
            for row, kind in list(enumerate(kinds)):
                Out[row, t] = getattr(T, f"warp_scan_{kind}")(X[t])

    x = np.random.default_rng(0).integers(*((-9, 9) if "float" in dtype else (-(2**63), 2**63)), 80).astype(dtype)
    out = np.zeros((len(kinds), 80), dtype)
    launch(main, x, out)
    for row, kind in zip(out, kinds, strict=True):
        expected = [SCANS[kind].accumulate(warp, dtype=dtype) for warp in np.split(x, [32, 64])]
        np.testing.assert_array_equal(row, np.concatenate(expected))


@pytest.mark.parametrize("dtype", ["int8", "int32", "uint64", "float16", "float64"])
def test_scans(run, dtype):
    check_scans(lambda program, *arrays: run(tilebridge.compile(program), *arrays), dtype)


@pytest.mark.parametrize("machine", MACHINES)
def test_scans_on_other_machines(machine):
    check_scans(lambda program, *arrays: run_on(program, *arrays, **MACHINES[machine]), "int32")


@pytest.mark.parametrize("vote", [T.ballot, T.any_sync, T.all_sync, T.match_any_sync, T.match_all_sync])
def test_a_vote_is_refused_where_the_compiler_chooses_the_lanes(vote):
    with pytest.raises(ProgramError, match=r"(?s)cannot be inside T.Parallel.*vote\(X\[i\]\)"):

        @T.prim_func
        def main(X: T.Tensor((128,), "int32")):
            with T.Kernel(1, threads=128):
                for i in T.Parallel(128):
                    X[i] = vote(X[i])
