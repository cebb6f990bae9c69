"""Plain tile source, with no scheduling. TileLang runs this same file with its imports swapped."""

import tilebridge
import tilebridge.language as T

FAST_MATH = {tilebridge.PassConfigKey.TL_ENABLE_FAST_MATH: True}


@tilebridge.jit
def add(n, block=1024, threads=256):
    @T.prim_func
    def main(X: T.Tensor((n,), "float32"), Y: T.Tensor((n,), "float32"), Sum: T.Tensor((n,), "float32")):
        with T.Kernel(T.ceildiv(n, block), threads=threads) as part:
            for i in T.Parallel(block):
                Sum[part * block + i] = X[part * block + i] + Y[part * block + i]

    return main


@tilebridge.jit(pass_configs=FAST_MATH)
def softmax(rows, width, threads=256):
    @T.prim_func
    def main(X: T.Tensor((rows, width), "bfloat16"), Y: T.Tensor((rows, width), "bfloat16")):
        with T.Kernel(rows, threads=threads) as row:
            values = T.alloc_fragment((1, width), "float32")
            peak = T.alloc_fragment((1,), "float32")
            mass = T.alloc_fragment((1,), "float32")
            T.copy(X[row, 0], values)
            T.reduce_max(values, peak, dim=1)
            for i, j in T.Parallel(1, width):
                values[i, j] = T.exp(values[i, j] - peak[i])
            T.reduce_sum(values, mass, dim=1)
            for i, j in T.Parallel(1, width):
                Y[row + i, j] = values[i, j] / mass[i]

    return main


@tilebridge.jit(pass_configs=FAST_MATH)
def rms_norm(rows, width, threads=256):
    @T.prim_func
    def main(
        X: T.Tensor((rows, width), "bfloat16"),
        Gain: T.Tensor((width,), "bfloat16"),
        Y: T.Tensor((rows, width), "bfloat16"),
    ):
        with T.Kernel(rows, threads=threads) as row:
            values = T.alloc_fragment((1, width), "float32")
            squares = T.alloc_fragment((1, width), "float32")
            energy = T.alloc_fragment((1,), "float32")
            T.copy(X[row, 0], values)
            for i, j in T.Parallel(1, width):
                squares[i, j] = values[i, j] * values[i, j]
            T.reduce_sum(squares, energy, dim=1)
            for i, j in T.Parallel(1, width):
                Y[row + i, j] = values[i, j] * T.rsqrt(energy[i] / width + 1e-6) * Gain[j]

    return main


@tilebridge.jit
def gemm(
    M, N, K, dtype="bfloat16", flip_a=False, flip_b=False, fused=False, tile=(128, 256, 64), stages=3, staged=True
):
    """`A @ B`, or with `fused`, `relu(A @ B + Bias)`. A flipped operand is stored transposed."""
    height, width, depth = tile
    a_shape, a_tile = ((K, M), (depth, height)) if flip_a else ((M, K), (height, depth))
    b_shape, b_tile = ((N, K), (width, depth)) if flip_b else ((K, N), (depth, width))

    @T.prim_func
    def main(
        A: T.Tensor(a_shape, dtype),
        B: T.Tensor(b_shape, dtype),
        Bias: T.Tensor((N,), "bfloat16"),
        C: T.Tensor((M, N), "bfloat16"),
    ):
        with T.Kernel(T.ceildiv(N, width), T.ceildiv(M, height), threads=256) as (column, row):
            a = T.alloc_shared(a_tile, dtype)
            b = T.alloc_shared(b_tile, dtype)
            total = T.alloc_fragment((height, width), "float32")
            T.use_swizzle(8)
            T.clear(total)
            for k in T.Pipelined(T.ceildiv(K, depth), num_stages=stages):
                if flip_a:
                    T.copy(A[k * depth, row * height], a)
                else:
                    T.copy(A[row * height, k * depth], a)
                if flip_b:
                    T.copy(B[column * width, k * depth], b)
                else:
                    T.copy(B[k * depth, column * width], b)
                T.gemm(a, b, total, transpose_A=flip_a, transpose_B=flip_b)
            if fused:
                for i, j in T.Parallel(height, width):
                    total[i, j] = T.max(total[i, j] + Bias[column * width + j], 0)
            if staged:
                result = T.alloc_shared((height, width), "bfloat16")
                T.copy(total, result)
                T.copy(result, C[row * height, column * width])
            else:
                T.copy(total, C[row * height, column * width])

    return main


@tilebridge.jit
def split_gemm(M, N, K, splits, tile=(128, 128, 64), stages=4, threads=256):
    """Adds `A @ B` to C, with `splits` blocks sharing the K axis of each tile."""
    height, width, depth = tile
    steps = tilebridge.cdiv(K, splits * depth)

    @T.prim_func
    def main(A: T.Tensor((M, K), "bfloat16"), B: T.Tensor((K, N), "bfloat16"), C: T.Tensor((M, N), "float32")):
        with T.Kernel(T.ceildiv(N, width), T.ceildiv(M, height), splits, threads=threads) as (column, row, split):
            a = T.alloc_shared((height, depth), "bfloat16")
            b = T.alloc_shared((depth, width), "bfloat16")
            total = T.alloc_fragment((height, width), "float32")
            T.clear(total)
            for k in T.Pipelined(steps, num_stages=stages):
                T.copy(A[row * height, (split * steps + k) * depth], a)
                T.copy(B[(split * steps + k) * depth, column * width], b)
                T.gemm(a, b, total)
            T.atomic_add(C[row * height, column * width], total)

    return main


@tilebridge.jit(pass_configs=FAST_MATH)
def attention(batch, heads, length, dim, causal, bias=None, window=0, queries=128, keys=128, stages=2, threads=256):
    """`bias` is "matrix", to add `Bias[query, key]` to the scores, or "slope", to add `Bias[0, head] * (key - query)`.

    With `window`, a query sees only that many keys, up to its own.
    """
    assert length % keys == 0
    shape = (batch, heads, length, dim)
    scale = 1.4426950408889634 / dim**0.5

    @T.prim_func
    def main(
        Q: T.Tensor(shape, "float16"),
        K: T.Tensor(shape, "float16"),
        V: T.Tensor(shape, "float16"),
        Bias: T.Tensor((length, length), "float16"),
        Out: T.Tensor(shape, "float16"),
    ):
        with T.Kernel(T.ceildiv(length, queries), heads, batch, threads=threads) as (part, head, item):
            q = T.alloc_shared((queries, dim), "float16")
            k = T.alloc_shared((keys, dim), "float16")
            v = T.alloc_shared((keys, dim), "float16")
            result = T.alloc_shared((queries, dim), "float16")
            scores = T.alloc_fragment((queries, keys), "float32")
            weights = T.alloc_fragment((queries, keys), "float16")
            total = T.alloc_fragment((queries, dim), "float32")
            peak = T.alloc_fragment((queries,), "float32")
            old_peak = T.alloc_fragment((queries,), "float32")
            decay = T.alloc_fragment((queries,), "float32")
            step_mass = T.alloc_fragment((queries,), "float32")
            mass = T.alloc_fragment((queries,), "float32")
            first = part * queries
            T.copy(Q[item, head, first : first + queries, :], q)
            T.clear(total)
            T.clear(mass)
            T.fill(peak, -1e30)
            steps = T.ceildiv(first + queries, keys) if causal else length // keys
            for step in T.Pipelined(T.max(first - window + 1, 0) // keys if window else 0, steps, num_stages=stages):
                T.copy(K[item, head, step * keys : (step + 1) * keys, :], k)
                T.gemm(q, k, scores, transpose_B=True, clear_accum=True, policy=T.GemmWarpPolicy.FullRow)
                if bias == "matrix":
                    for i, j in T.Parallel(queries, keys):
                        scores[i, j] += Bias[first + i, step * keys + j] * dim**0.5
                if bias == "slope":
                    for i, j in T.Parallel(queries, keys):
                        scores[i, j] += Bias[0, head] * dim**0.5 * (step * keys + j - first - i)
                if causal:
                    for i, j in T.Parallel(queries, keys):
                        behind = first + i - step * keys - j
                        is_visible = (behind >= 0 and behind < window) if window else behind >= 0
                        scores[i, j] = T.if_then_else(is_visible, scores[i, j], -T.infinity("float32"))
                T.copy(peak, old_peak)
                T.reduce_max(scores, peak, dim=1, clear=False)
                for i in T.Parallel(queries):
                    decay[i] = T.exp2((old_peak[i] - peak[i]) * scale)
                for i, j in T.Parallel(queries, keys):
                    scores[i, j] = T.exp2(scores[i, j] * scale - peak[i] * scale)
                T.reduce_sum(scores, step_mass, dim=1)
                for i in T.Parallel(queries):
                    mass[i] = mass[i] * decay[i] + step_mass[i]
                T.copy(scores, weights)
                for i, j in T.Parallel(queries, dim):
                    total[i, j] *= decay[i]
                T.copy(V[item, head, step * keys : (step + 1) * keys, :], v)
                T.gemm(weights, v, total, policy=T.GemmWarpPolicy.FullRow)
            for i, j in T.Parallel(queries, dim):
                total[i, j] /= mass[i]
            T.copy(total, result)
            T.copy(result, Out[item, head, first : first + queries, :])

    return main


@tilebridge.jit(pass_configs=FAST_MATH)
def attention_backward(batch, heads, length, dim, causal, keys=128, queries=64, stages=2, threads=256):
    """All three gradients. `Lse` is the forward pass's log-sum-exp in base 2; `Delta` and `Sums` are scratch."""
    assert length % keys == length % queries == 0
    shape, rows = (batch, heads, length, dim), (batch, heads, length)
    scale = dim**-0.5
    by_rows = T.GemmWarpPolicy.FullRow

    @T.prim_func
    def main(
        Q: T.Tensor(shape, "float16"),
        K: T.Tensor(shape, "float16"),
        V: T.Tensor(shape, "float16"),
        Out: T.Tensor(shape, "float16"),
        DOut: T.Tensor(shape, "float16"),
        Lse: T.Tensor(rows, "float32"),
        Delta: T.Tensor(rows, "float32"),
        Sums: T.Tensor(shape, "float32"),
        DK: T.Tensor(shape, "float16"),
        DV: T.Tensor(shape, "float16"),
        DQ: T.Tensor(shape, "float16"),
    ):
        with T.Kernel(length // 32, heads, batch, threads=128) as (part, head, item):
            products = T.alloc_fragment((32, dim), "float32")
            row_sums = T.alloc_fragment((32,), "float32")
            for i, j in T.Parallel(32, dim):
                at = part * 32 + i
                products[i, j] = T.cast(Out[item, head, at, j], "float32") * DOut[item, head, at, j]
                Sums[item, head, at, j] = 0
            T.reduce_sum(products, row_sums, dim=1)
            T.copy(row_sums, Delta[item, head, part * 32 : (part + 1) * 32])

        with T.Kernel(length // keys, heads, batch, threads=threads) as (part, head, item):
            q = T.alloc_shared((queries, dim), "float16")
            k = T.alloc_shared((keys, dim), "float16")
            v = T.alloc_shared((keys, dim), "float16")
            do = T.alloc_shared((queries, dim), "float16")
            lse = T.alloc_shared((queries,), "float32")
            delta = T.alloc_shared((queries,), "float32")
            ds_shared = T.alloc_shared((keys, queries), "float16")
            p = T.alloc_fragment((keys, queries), "float32")
            dp = T.alloc_fragment((keys, queries), "float32")
            weights = T.alloc_fragment((keys, queries), "float16")
            ds = T.alloc_fragment((keys, queries), "float16")
            dq = T.alloc_fragment((queries, dim), "float32")
            dk = T.alloc_fragment((keys, dim), "float32")
            dv = T.alloc_fragment((keys, dim), "float32")
            first = part * keys
            T.copy(K[item, head, first : first + keys, :], k)
            T.copy(V[item, head, first : first + keys, :], v)
            T.clear(dk)
            T.clear(dv)
            for step in T.Pipelined(first // queries if causal else 0, length // queries, num_stages=stages):
                T.copy(Q[item, head, step * queries : (step + 1) * queries, :], q)
                T.copy(DOut[item, head, step * queries : (step + 1) * queries, :], do)
                T.copy(Lse[item, head, step * queries : (step + 1) * queries], lse)
                T.copy(Delta[item, head, step * queries : (step + 1) * queries], delta)
                T.gemm(k, q, p, transpose_B=True, clear_accum=True, policy=by_rows)
                for i, j in T.Parallel(keys, queries):
                    p[i, j] = T.exp2(p[i, j] * (scale * 1.4426950408889634) - lse[j])
                if causal:
                    for i, j in T.Parallel(keys, queries):
                        p[i, j] = T.if_then_else(first + i <= step * queries + j, p[i, j], 0)
                T.copy(p, weights)
                T.gemm(weights, do, dv, policy=by_rows)
                T.gemm(v, do, dp, transpose_B=True, clear_accum=True, policy=by_rows)
                for i, j in T.Parallel(keys, queries):
                    ds[i, j] = p[i, j] * (dp[i, j] - delta[j])
                T.gemm(ds, q, dk, policy=by_rows)
                T.copy(ds, ds_shared)
                T.gemm(ds_shared, k, dq, transpose_A=True, clear_accum=True)
                T.atomic_add(Sums[item, head, step * queries : (step + 1) * queries, :], dq)
            for i, j in T.Parallel(keys, dim):
                dk[i, j] *= scale
            T.copy(dk, DK[item, head, first : first + keys, :])
            T.copy(dv, DV[item, head, first : first + keys, :])

        with T.Kernel(length // 32, heads, batch, threads=128) as (part, head, item):
            for i, j in T.Parallel(32, dim):
                DQ[item, head, part * 32 + i, j] = Sums[item, head, part * 32 + i, j] * scale

    return main


@tilebridge.jit(pass_configs=FAST_MATH)
def dual_gemm(M, N, K, tile=(128, 128, 64), stages=3, threads=256):
    """`silu(X @ Gate) * (X @ Up)`, the first half of a gated feed-forward layer."""
    height, width, depth = tile

    @T.prim_func
    def main(
        X: T.Tensor((M, K), "bfloat16"),
        Gate: T.Tensor((K, N), "bfloat16"),
        Up: T.Tensor((K, N), "bfloat16"),
        Y: T.Tensor((M, N), "bfloat16"),
    ):
        with T.Kernel(T.ceildiv(N, width), T.ceildiv(M, height), threads=threads) as (column, row):
            x = T.alloc_shared((height, depth), "bfloat16")
            gate = T.alloc_shared((depth, width), "bfloat16")
            up = T.alloc_shared((depth, width), "bfloat16")
            result = T.alloc_shared((height, width), "bfloat16")
            gated = T.alloc_fragment((height, width), "float32")
            raised = T.alloc_fragment((height, width), "float32")
            T.use_swizzle(8)
            T.clear(gated)
            T.clear(raised)
            for k in T.Pipelined(T.ceildiv(K, depth), num_stages=stages):
                T.copy(X[row * height, k * depth], x)
                T.copy(Gate[k * depth, column * width], gate)
                T.copy(Up[k * depth, column * width], up)
                T.gemm(x, gate, gated)
                T.gemm(x, up, raised)
            for i, j in T.Parallel(height, width):
                raised[i, j] *= gated[i, j] / (1 + T.exp(-gated[i, j]))
            T.copy(raised, result)
            T.copy(result, Y[row * height, column * width])

    return main


@tilebridge.jit
def linear_attention(batch, heads, length, dim, chunk=64, values=128, stages=2, threads=128):
    """Causal attention with no softmax. A block carries `k^T v`, for some value columns, from chunk to chunk."""
    shape = (batch, heads, length, dim)

    @T.prim_func
    def main(
        Q: T.Tensor(shape, "bfloat16"),
        K: T.Tensor(shape, "bfloat16"),
        V: T.Tensor(shape, "bfloat16"),
        Out: T.Tensor(shape, "bfloat16"),
    ):
        with T.Kernel(dim // values, heads, batch, threads=threads) as (part, head, item):
            q = T.alloc_shared((chunk, dim), "bfloat16")
            k = T.alloc_shared((chunk, dim), "bfloat16")
            v = T.alloc_shared((chunk, values), "bfloat16")
            weights = T.alloc_shared((chunk, chunk), "bfloat16")
            earlier = T.alloc_shared((dim, values), "bfloat16")
            result = T.alloc_shared((chunk, values), "bfloat16")
            scores = T.alloc_fragment((chunk, chunk), "float32")
            state = T.alloc_fragment((dim, values), "float32")
            total = T.alloc_fragment((chunk, values), "float32")
            T.clear(state)
            for step in T.Pipelined(T.ceildiv(length, chunk), num_stages=stages):
                T.copy(Q[item, head, step * chunk : (step + 1) * chunk, :], q)
                T.copy(K[item, head, step * chunk : (step + 1) * chunk, :], k)
                T.copy(V[item, head, step * chunk : (step + 1) * chunk, part * values : (part + 1) * values], v)
                T.gemm(q, k, scores, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(chunk, chunk):
                    weights[i, j] = T.if_then_else(j <= i, scores[i, j], 0)
                T.copy(state, earlier)
                T.gemm(weights, v, total, clear_accum=True)
                T.gemm(q, earlier, total)
                T.gemm(k, v, state, transpose_A=True)
                T.copy(total, result)
                T.copy(result, Out[item, head, step * chunk : (step + 1) * chunk, part * values : (part + 1) * values])

    return main


@tilebridge.jit
def dequant_gemm(M, N, K, group=128, tile=(128, 128, 128), stages=3, threads=256):
    """`W @ X^T` for 4-bit weights, two to a byte and offset by 8, with a scale for each `group` of a row."""
    height, width, depth = tile
    assert group % depth == 0

    @T.prim_func
    def main(
        W: T.Tensor((N, K // 2), "uint8"),
        Scale: T.Tensor((K // group, N), "float16"),
        X: T.Tensor((M, K), "float16"),
        Y: T.Tensor((N, M), "float16"),
    ):
        with T.Kernel(T.ceildiv(M, width), T.ceildiv(N, height), threads=threads) as (column, row):
            w = T.alloc_shared((height, depth // 2), "uint8")
            x = T.alloc_shared((width, depth), "float16")
            result = T.alloc_shared((height, width), "float16")
            packed = T.alloc_fragment((height, depth // 2), "uint8")
            weights = T.alloc_fragment((height, depth), "float16")
            total = T.alloc_fragment((height, width), "float32")
            T.clear(total)
            for k in T.Pipelined(T.ceildiv(K, depth), num_stages=stages):
                T.copy(W[row * height, k * (depth // 2)], w)
                T.copy(X[column * width, k * depth], x)
                T.copy(w, packed)
                for i, j in T.Parallel(height, depth):
                    level = T.cast(packed[i, j // 2], "int32") >> j % 2 * 4 & 15
                    weights[i, j] = T.cast(level - 8, "float16") * Scale[k * depth // group, row * height + i]
                T.gemm(weights, x, total, transpose_B=True)
            T.copy(total, result)
            T.copy(result, Y[row * height, column * width])

    return main
