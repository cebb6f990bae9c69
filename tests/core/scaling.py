"""Prints how compile time grows with a kernel's length: `python -m tests.core.scaling [SHAPE ...]`."""

import sys
import time

import tilebridge
from tests.fuzz.harness import traced

_HEAD = """
import tilebridge.language as T

@T.prim_func
def main(X: T.Tensor((4096, 128), "float32"), H: T.Tensor((4096, 64), "float16"), Y: T.Tensor((4096, 128), "float32")):
    with T.Kernel(1, threads=128) as b:
        t = T.get_thread_binding()
        F = T.alloc_fragment((64, 64), "float32")
        R = T.alloc_fragment((64,), "float32")
        S = T.alloc_shared((64, 64), "float16")
        x = T.alloc_var("float32", 0)
        y = X[0, t]
        z = t
        T.clear(F)
"""
_TAIL = ["T.copy(F, Y[0, 0])", "Y[4095, t] = x + y + z % 7"]

SHAPES = {
    "loops": ([], ["for i, j in T.Parallel(64, 64):", "    F[i, j] += X[i + {n}, j]"]),
    "copies": ([], ["T.copy(X[{n}, 0], F)", "T.copy(F, Y[{n}, 64])"]),
    "disjoint stores": ([], ["Y[{n} + 64, t] = X[{n}, t]"]),
    "buffers": ([], ['S{n} = T.alloc_shared((128,), "float32")', "S{n}[t] = x", "x = S{n}[127 - t] + 1"]),
    "fragments": ([], ['G{n} = T.alloc_fragment((64, 64), "float32")', "T.copy(F, G{n})", "T.copy(G{n}, F)"]),
    "reductions": ([], ["T.reduce_max(F, R)", "for i, j in T.Parallel(64, 64):", "    F[i, j] -= R[i] + {n}"]),
    "gemms": ([], ["T.copy(H[{n}, 0], S)", "T.gemm(S, S, F)"]),
    "branches": ([], ["if t % 7 == {n} % 5:", "    x += X[{n}, t]"]),
    "values": ([], ["y = T.max(y - 1, X[{n}, t])"]),
    "indices": ([], ["z = (z * 5 + t + {n}) % (1021 - {n} % 2)"]),
    "loop body": (
        ["for i, j in T.Parallel(64, 64):", "    v = F[i, j]"],
        ["    v = T.max(v - 1, X[i + {n}, j])", "    F[i, j] = v"],
    ),
    "pure loop body": (
        ["for i, j in T.Parallel(64, 64):", "    v = T.float32(j)"],
        ["    v = T.abs(v - {n} % 9)", "    F[i, j] += v"],
    ),
    "pipeline body": (["for k in T.Pipelined(2):"], ["    T.copy(H[k * 64 + {n}, 0], S)", "    T.gemm(S, S, F)"]),
    "guarded exchanges": (["if t < 64:"], ["    S[0, t] = x", "    x = S[0, 63 - t] + 1"]),
}


def source(shape, count):
    opening, step = SHAPES[shape]
    lines = [*opening, *(line.format(n=n) for n in range(count) for line in step), *_TAIL]
    return _HEAD + "".join(f"        {line}\n" for line in lines)


def seconds(shape, count):
    """Of the passes alone."""
    program = traced(source(shape, count))
    start = time.process_time()
    tilebridge.compile(program, target="sim:cuda:sm_90a")
    return time.process_time() - start


if __name__ == "__main__":
    seconds("gemms", 1)
    for name in sys.argv[1:] or SHAPES:
        short, long = seconds(name, 40), seconds(name, 400)
        print(f"{name:20} 40 steps: {short:5.2f} s   400 steps: {long:5.2f} s   {long / short:4.1f} times", flush=True)
