"""Fragments that cross between threads when shared memory has no room for copies of them."""

import functools
import textwrap

import pytest

import tilebridge
from tests.fuzz import campaign, harness, reference
from tests.fuzz.test_hard_cases import source
from tilebridge.core import lowering
from tilebridge.runtime import destinations
from tilebridge.runtime.cache import cache

CASES = {
    "a transposition": """
        G = T.alloc_fragment((64, 32), "float32")
        for i, j in T.Parallel(64, 32):
            G[i, j] = F[j, i] + F[(i + 1) % 32, (j * 3) % 64]
        T.copy(G, Y[32, 0])
    """,
    "indices from the fragment itself, and guarded ones": """
        S = T.alloc_shared((8,), "int32")
        T.copy(X[1, 0], S)
        for i, j in T.Parallel(32, 64):
            k = T.int32(F[(T.int32(F[i, 63 - j]) + i) % 32, j]) + 3
            if i >= 8 or F[S[i] + 3, k] > 0:
                Y[32 + i, j] = T.if_then_else(j < 8, F[k, S[j] + 3], -1)
    """,
    "a scatter": """
        for i, j in T.Parallel(16, 64):
            F[(i * 3 + 1) % 32, (j + T.int32(X[i, 0])) % 64] = X[i + 1, j] + 7
    """,
    "each point's own loop, sum and array": """
        for i, j in T.Parallel(8, 32):
            total = T.alloc_var("float32", 0)
            last = T.alloc_local((2,), "float32")
            last[j % 2] = 1
            for k in T.serial(j % 4):
                if F[k, i] == 3:
                    break
                if F[i, k] < 0:
                    continue
                total += F[j, k + i]
                last[j % 2] = F[k, k]
            Y[32 + i, j] = total + last[j % 2]
    """,
    "threads chase indices, write and leave": """
        at = T.alloc_var("int32", t % 32)
        while at < 40 and F[at % 32, t % 64] != 0:
            at += 9
        if t % 3 == 0:
            F[t // 64, t % 64] = at
        Y[32, t] = F[1 - t // 64, t % 64] + T.shfl_xor(F[t % 32, 5], 1)
        T.copy(F, Y[40, 0])
        if F[t % 32, 9] > 0:
            return
        Y[33, t] = F[7, t // 2]
    """,
    "elements steer tile statements": """
        trips = T.int32(F[30, 7]) + 4
        for k in T.serial(trips):
            if F[k * 4, 60] >= 0:
                T.copy(X[T.int32(F[k, k]) + 3, 0:128], Y[32 + k, 0:128])
    """,
    "fewer points than threads": """
        R = T.alloc_fragment((16,), "float32")
        for i in T.Parallel(16):
            R[i] = F[i * 2, 63 - i]
            F[31 - i, i * 3] = R[i] + 8
        for i, j in T.Parallel(16, 64):
            Y[32 + i, j] = R[i]
    """,
    "a scan down the columns": """
        G = T.alloc_fragment((64, 128), "float32")
        T.copy(X[0, 0], G)
        T.cumsum(G, G, dim=0)
        T.copy(G, Y[32, 0])
    """,
    "both operands of a product": """
        A = T.alloc_fragment((32, 72), "float16")
        B = T.alloc_fragment((72, 64), "float16")
        T.copy(H[0, 0], A)
        T.copy(H[32, 0], B)
        T.gemm(A, B, F, clear_accum=True)
    """,
}


def with_fragment(body):
    start = 'F = T.alloc_fragment((32, 64), "float32")\nT.copy(X[0, 0], F)'
    end = "" if "return" in body else "T.copy(F, Y[0, 0])\n"
    return source("\n" + textwrap.indent(start + textwrap.dedent(body) + end, " " * 8))


def use_a_small_window(monkeypatch):
    monkeypatch.setattr(lowering, "Thrift", functools.partial(lowering.Thrift, window=1024))
    monkeypatch.setattr(cache, "get", lambda key: None)
    monkeypatch.setattr(cache, "put", lambda key, artifact: None)


@pytest.mark.parametrize("name", CASES)
def test_whole_and_through_a_small_window(name, target, run, monkeypatch):
    def shared_bytes():
        return harness.check(with_fragment(CASES[name]), target, run).variant.resources()[0][2]

    whole = shared_bytes()
    use_a_small_window(monkeypatch)
    assert shared_bytes() < whole


def test_the_points_of_a_thread_may_share_its_variables(target, run, monkeypatch):
    use_a_small_window(monkeypatch)
    body = """
        held = T.alloc_var("float32", 0)
        total = T.alloc_var("float32", 0)
        for i, j in T.Parallel(8, 64):
            held = F[(j * 5) % 32, i + T.int32(X[0, 0]) + 3]
            Y[32 + i, j] = held
            total += held
        Y[40, t] = total + held * 0
    """
    x, h, y = reference.arguments(with_fragment(body)).values()
    run(tilebridge.compile(harness.traced(with_fragment(body))), x, h, y)
    expected = x[[j * 5 % 32 for j in range(64)], int(x[0, 0]) + 3 :][:, :8].T
    assert (y[32:40, :64] == expected).all()
    assert y[40, :128].sum() == expected.sum()


def test_a_fragment_larger_than_shared_memory_is_transposed(target, run):
    body = """threads=512
        F = T.alloc_fragment((256, 256), "float32")
        T.copy(X[0, 0], F)
        for i, j in T.Parallel(256, 256):
            Y[i, j] = F[j, i] - F[i, j]
    """
    notes = harness.check(source(body), target, run).variant.notes
    assert any("in pages" in note.text for note in notes)


def test_the_users_own_buffers_must_still_fit():
    size = destinations.resolve("sim:cuda:sm_80").target.shared_bytes // 4
    body = f"""
        S = T.alloc_shared(({size + 1},), "float32")
        T.clear(S)
        Y[32, t] = F[t % 32, 0] + S[t]
    """
    with pytest.raises(tilebridge.TileError, match="largest buffers, in bytes: S "):
        tilebridge.compile(harness.traced(with_fragment(body)), target="sim:cuda:sm_80")


@pytest.mark.parametrize("number", range(6))
def test_random_programs_through_a_small_window(number, monkeypatch):
    use_a_small_window(monkeypatch)
    outcome, program = campaign.attempt(number, ["sim:cuda:sm_90a", "sim:hip:gfx942"])
    assert not outcome.fault, f"{outcome.details}\n{program}"
