# mypy: ignore-errors
"""Cases for copies, arithmetic, reductions and products."""

import math

import numpy as np

import tilebridge
import tilebridge.language as T
from tilebridge.conformance.harness import expect, launch, sample


def copy(target, dtype, rows, columns, tile, staged):
    """Ragged tiles, through shared memory or registers. The rows around the result must stay as they were."""

    @T.prim_func
    def main(X: T.Tensor((rows, columns), dtype), Y: T.Tensor((3, rows, columns), dtype)):
        with T.Kernel(T.ceildiv(columns, tile[1]), T.ceildiv(rows, tile[0]), threads=128) as (x, y):
            held = T.alloc_shared(tile, dtype) if staged else T.alloc_fragment(tile, dtype)
            T.copy(X[y * tile[0], x * tile[1]], held)
            T.copy(held, Y[1, y * tile[0], x * tile[1]])

    kernel = tilebridge.compile(main, target=target)
    x, y = sample((rows, columns), dtype), np.full((3, rows, columns), 16, sample(1, dtype).dtype)
    launch(kernel, target, x, y)
    expect("the copy", y[1], x)
    expect("the memory beside the copy", y[::2], 16)
    return kernel


def pipeline(target, rows, columns):
    """Tiles that overhang the tensor are padded with zeros."""

    @T.prim_func
    def main(X: T.Tensor((rows, columns), "float32"), Sums: T.Tensor((16, 64), "float32")):
        with T.Kernel(1, threads=128):
            tile, total = T.alloc_shared((16, 64), "float32"), T.alloc_fragment((16, 64), "float32")
            T.clear(total)
            for step in T.Pipelined(T.ceildiv(rows, 16), num_stages=2):
                T.copy(X[step * 16, 0], tile)
                for i, j in T.Parallel(16, 64):
                    total[i, j] += tile[i, j]
            T.copy(total, Sums)

    kernel = tilebridge.compile(main, target=target)
    x, sums = sample((rows, columns), "float32"), np.zeros((16, 64), np.float32)
    launch(kernel, target, x, sums)
    expect("the sums", sums, np.pad(x, ((0, -rows % 16), (0, 64 - columns))).reshape(-1, 16, 64).sum(0))
    return kernel


def arguments(target):
    """Scalars of each size, a dynamic length, three axes of blocks, and two kernels in order."""
    n = T.dynamic("n")

    @T.prim_func
    def main(Y: T.Tensor((n,), "int64"), a: T.int8, b: T.int64, c: T.float32, d: T.float16, e: T.bool, f: T.uint32):
        with T.Kernel(2, 3, 5, threads=32) as (x, y, z):
            Y[((z * 3 + y) * 2 + x) * 32 + T.get_thread_binding()] = x + y * 10 + z * 100
        with T.Kernel(T.ceildiv(n, 64), threads=64) as block:
            for i in T.Parallel(64):
                Y[block * 64 + i] += b + a + T.int64(c * d) + T.int64(e) + T.int64(f)

    y = np.zeros(941, np.int64)
    launch(tilebridge.compile(main, target=target), target, y, -3, 1 << 40, 1.5, 4.0, True, 1 << 31)
    block = np.arange(941) // 32
    expect("Y", y, block % 2 + block // 2 % 3 * 10 + block // 6 * 100 + (1 << 40) + 4 + (1 << 31))


def integers(target, dtype):
    names = ["add", "subtract", "multiply", "floor_divide", "mod", "minimum", "bitwise_xor", "right_shift", "less"]

    @T.prim_func
    def main(A: T.Tensor((300,), dtype), B: T.Tensor((300,), dtype), Y: T.Tensor((len(names), 300), dtype)):
        with T.Kernel(1, threads=128):
            for i in T.Parallel(300):
                a, b = A[i], B[i]
                for row, value in enumerate([a + b, a - b, a * b, a // b, a % b, T.min(a, b), a ^ b, a >> 3, a < b]):
                    Y[row, i] = value

    limits = np.iinfo(dtype)
    a, b = np.random.default_rng(0).integers(limits.min, limits.max, (2, 300), dtype, endpoint=True)
    b[::2] = sample(150, dtype)
    b[b == 0] = 1
    y = np.zeros((len(names), 300), dtype)
    launch(tilebridge.compile(main, target=target), target, a, b, y)
    for name, row in zip(names, y, strict=True):
        with np.errstate(all="ignore"):
            expect(name, row, a >> 3 if name == "right_shift" else getattr(np, name)(a, b).astype(dtype))


def floats(target, dtype, tolerance):
    """Sums and products round once. Minimum and maximum ignore a NaN."""
    names = ["add", "subtract", "multiply", "fmin", "fmax", "divide"]

    @T.prim_func
    def main(A: T.Tensor((300,), dtype), B: T.Tensor((300,), dtype), Y: T.Tensor((len(names), 300), dtype)):
        with T.Kernel(1, threads=128):
            for i in T.Parallel(300):
                a, b = A[i], B[i]
                for row, value in enumerate([a + b, a - b, a * b, T.min(a, b), T.max(a, b), a / b]):
                    Y[row, i] = value

    kind = sample(1, dtype).dtype
    a, b = np.random.default_rng(0).normal(size=(2, 300)).astype(kind)
    a[:3], b[2:5] = (np.nan, np.inf, np.nan), (np.nan, np.nan, -np.inf)
    y = np.zeros((len(names), 300), kind)
    launch(tilebridge.compile(main, target=target), target, a, b, y)
    for name, row in zip(names, y, strict=True):
        with np.errstate(all="ignore"):
            exact = getattr(np, name)(a.astype(np.float64), b.astype(np.float64))
        expect(name, row, exact.astype(kind), tolerance * (name == "divide"))


def functions(target):
    references = {name: getattr(np, name) for name in ("exp", "exp2", "log", "log2", "sqrt", "sin", "cos", "tanh")}
    references |= {"floor": np.floor, "round": np.rint, "rsqrt": lambda x: x**-0.5, "erf": np.vectorize(math.erf)}

    @T.prim_func
    def main(X: T.Tensor((200,), "float32"), Y: T.Tensor((len(references), 200), "float32")):
        with T.Kernel(1, threads=128):
            for i in T.Parallel(200):
                for row, name in enumerate(references):
                    Y[row, i] = getattr(T, name)(X[i])

    x, y = np.arange(1, 201, dtype=np.float32) / 16, np.zeros((len(references), 200), np.float32)
    launch(tilebridge.compile(main, target=target), target, x, y)
    for (name, reference), row in zip(references.items(), y, strict=True):
        expect(name, row, reference(x.astype(np.float64)), 1e-5)


def conversions(target):
    """A float becomes an integer towards zero, saturating. An 8-bit float saturates too."""
    limits = {"int8": (-128, 127), "uint8": (0, 255), "int32": (-(2**31), 2**31 - 1)}
    narrow = {"float16": np.inf, "bfloat16": np.inf, "float8_e4m3fn": 448, "float8_e5m2": 57344}

    @T.prim_func
    def main(X: T.Tensor((128,), "float32"), Whole: T.Tensor((3, 128), "int32"), Near: T.Tensor((4, 128), "float32")):
        with T.Kernel(1, threads=128):
            for i in T.Parallel(128):
                for row, dtype in enumerate(limits):
                    Whole[row, i] = T.cast(X[i], dtype)
                for row, dtype in enumerate(narrow):
                    Near[row, i] = T.cast(X[i], dtype)

    x = np.float32(np.random.default_rng(0).normal(size=128) * 10.0 ** (np.arange(128) % 16 - 5))
    x[:4] = np.nan, 1 + 2**-11, 1 + 3 * 2**-8, -2.5
    whole, near = np.zeros((3, 128), np.int32), np.zeros((4, 128), np.float32)
    launch(tilebridge.compile(main, target=target), target, x, whole, near)
    for (dtype, (low, high)), row in zip(limits.items(), whole, strict=True):
        expect(dtype, row, np.trunc(np.nan_to_num(x.astype(np.float64)).clip(low, high)))
    for (dtype, largest), row in zip(narrow.items(), near, strict=True):
        with np.errstate(all="ignore"):
            expect(dtype, row, x.clip(-largest, largest).astype(sample(1, dtype).dtype))


def reductions(target, dtype, shape, threads):
    rows, columns = shape

    @T.prim_func
    def main(X: T.Tensor(shape, dtype), Sums: T.Tensor((rows,), dtype), Peaks: T.Tensor((columns,), dtype)):
        with T.Kernel(1, threads=threads):
            x = T.alloc_fragment(shape, dtype)
            sums, peaks = T.alloc_fragment((rows,), dtype), T.alloc_fragment((columns,), dtype)
            T.copy(X, x)
            T.reduce_sum(x, sums, dim=1)
            T.reduce_max(x, peaks, dim=0)
            T.copy(sums, Sums)
            T.copy(peaks, Peaks)

    x, sums, peaks = sample(shape, dtype), sample(rows, dtype, 1), sample(columns, dtype, 2)
    launch(tilebridge.compile(main, target=target), target, x, sums, peaks)
    expect("the sums", sums, x.sum(1))
    expect("the maxima", peaks, x.max(0))


def scan(target):
    @T.prim_func
    def main(X: T.Tensor((300,), "int32")):
        with T.Kernel(1, threads=128):
            x = T.alloc_shared((300,), "int32")
            T.copy(X, x)
            T.cumsum(x)
            T.copy(x, X)

    x = sample(300, "int32")
    launch(tilebridge.compile(main, target=target), target, x)
    expect("the prefix sums", x, sample(300, "int32").cumsum())


def gemm(target, dtype, accumulator, flip_b, depth):
    m, n, k = 70, 72, 2 * depth + 16

    @T.prim_func
    def main(
        A: T.Tensor((m, k), dtype), B: T.Tensor((n, k) if flip_b else (k, n), dtype), C: T.Tensor((m, n), accumulator)
    ):
        with T.Kernel(T.ceildiv(n, 64), T.ceildiv(m, 64), threads=128) as (x, y):
            a = T.alloc_shared((64, depth), dtype)
            b = T.alloc_shared((64, depth) if flip_b else (depth, 64), dtype)
            c = T.alloc_fragment((64, 64), accumulator)
            T.clear(c)
            for step in T.Pipelined(T.ceildiv(k, depth), num_stages=2):
                T.copy(A[y * 64, step * depth], a)
                T.copy(B[x * 64, step * depth] if flip_b else B[step * depth, x * 64], b)
                T.gemm(a, b, c, transpose_B=flip_b)
            T.copy(c, C[y * 64, x * 64])

    kernel = tilebridge.compile(main, target=target)
    a, b, c = sample((m, k), dtype, 1, 3), sample((k, n), dtype, 2, 3), np.zeros((m, n), accumulator)
    launch(kernel, target, a, b.T.copy() if flip_b else b, c)
    expect("the product", c, a.astype(np.float64) @ b.astype(np.float64))
    return kernel


def softmax(target):
    @T.prim_func
    def main(X: T.Tensor((5, 229), "float32"), Y: T.Tensor((5, 229), "float32")):
        with T.Kernel(5, threads=128) as row:
            x = T.alloc_fragment((229,), "float32")
            peak, total = T.alloc_fragment((1,), "float32"), T.alloc_fragment((1,), "float32")
            T.copy(X[row, :], x)
            T.reduce_max(x, peak)
            for j in T.Parallel(229):
                x[j] = T.exp(x[j] - peak[0])
            T.reduce_sum(x, total)
            for j in T.Parallel(229):
                Y[row, j] = x[j] / total[0]

    x, y = sample((5, 229), "float32"), np.zeros((5, 229), np.float32)
    launch(tilebridge.compile(main, target=target), target, x, y)
    expect("the softmax", y, np.exp(x) / np.exp(x).sum(1, keepdims=True), 1e-6)


def histogram(target):
    @T.prim_func
    def main(Keys: T.Tensor((3001,), "uint32"), Counts: T.Tensor((17,), "int32")):
        with T.Kernel(3, threads=128) as block:
            for i in T.Parallel(1024):
                if block * 1024 + i < 3001:
                    T.atomic_add(Counts[Keys[block * 1024 + i]], 1)

    keys, counts = sample(3001, "uint32", reach=16), np.zeros(17, np.int32)
    launch(tilebridge.compile(main, target=target), target, keys, counts)
    expect("the counts", counts, np.bincount(keys))
