"""Plain pointer-style Triton source, which runs in Triton itself and through `from_triton`.

Each public function takes `through`, a workload's tensors and a configuration, and returns the launch.
"""

import math

import triton
import triton.language as tl


@triton.jit
def _add(x, y, total, n, block: tl.constexpr):
    at = block * tl.program_id(0) + tl.arange(0, block)
    inside = at < n
    tl.store(total + at, tl.load(x + at, inside) + tl.load(y + at, inside), inside)


def add(through, x, y, total, block, warps):
    n = len(x)
    launch = through(_add)[(triton.cdiv(n, block),)]
    return lambda: launch(x, y, total, n, block, num_warps=warps)


@triton.jit
def _softmax(x, y, width: tl.constexpr, block: tl.constexpr):
    at = width * tl.program_id(0) + tl.arange(0, block)
    if block == width:
        inside = None
        values = tl.load(x + at).to(tl.float32)
    else:
        inside = tl.arange(0, block) < width
        values = tl.load(x + at, inside, -float("inf")).to(tl.float32)
    powers = tl.exp(values - tl.max(values))
    tl.store(y + at, powers / tl.sum(powers), inside)


def softmax(through, x, y, warps):
    launch, block = through(_softmax)[(len(x),)], triton.next_power_of_2(x.shape[1])
    return lambda: launch(x, y, x.shape[1], block, num_warps=warps)


@triton.jit
def _rms_norm(x, gain, y, width: tl.constexpr):
    columns = tl.arange(0, width)
    start = width * tl.program_id(0)
    values = tl.load(x + start + columns).to(tl.float32)
    tl.store(y + start + columns, values * tl.rsqrt(tl.sum(values * values) / width + 1e-6) * tl.load(gain + columns))


def rms_norm(through, x, gain, y, warps):
    launch = through(_rms_norm)[(len(x),)]
    return lambda: launch(x, gain, y, x.shape[1], num_warps=warps)


@triton.jit
def _gemm(
    a,
    b,
    bias,
    c,
    m,
    n,
    k,
    a_row,
    a_step,
    b_step,
    b_column,
    height: tl.constexpr,
    width: tl.constexpr,
    depth: tl.constexpr,
    splits: tl.constexpr,
    batched: tl.constexpr,
):
    if batched:
        a, b, c = a + m * k * tl.program_id(2), b + k * n * tl.program_id(2), c + m * n * tl.program_id(2)
    # Programs go down bands of eight rows of tiles, so that neighbours share operands in L2.
    per_band = 8 * tl.cdiv(n, width)
    top, within = 8 * (tl.program_id(0) // per_band), tl.program_id(0) % per_band
    tall = tl.minimum(tl.cdiv(m, height) - top, 8)
    rows = height * (top + within % tall) + tl.arange(0, height)[:, None]
    columns = width * (within // tall) + tl.arange(0, width)[None, :]
    total = tl.zeros((height, width), tl.float32)
    for start in range(depth * tl.program_id(1) if splits > 1 else 0, k, depth * splits):
        steps = start + tl.arange(0, depth)
        left = tl.load(a + rows * a_row + steps[None, :] * a_step, (rows < m) & (steps[None, :] < k), 0.0)
        right = tl.load(b + steps[:, None] * b_step + columns * b_column, (steps[:, None] < k) & (columns < n), 0.0)
        total = tl.dot(left, right, total)
    if bias is not None:
        total = tl.maximum(total + tl.load(bias + columns, columns < n), 0.0)
    if splits > 1:
        tl.atomic_add(c + rows * n + columns, total, (rows < m) & (columns < n), sem="relaxed")
    else:
        tl.store(c + rows * n + columns, total, (rows < m) & (columns < n))


def gemm(through, a, b, bias, c, tile, warps, stages, flip_a=False, flip_b=False, fused=False, splits=1):
    (*batch, m, n), k = c.shape, a.shape[-2 if flip_a else -1]
    strides = (*(a.mT if flip_a else a).stride()[-2:], *(b.mT if flip_b else b).stride()[-2:])
    launch = through(_gemm)[(triton.cdiv(m, tile[0]) * triton.cdiv(n, tile[1]), splits, *batch)]
    arguments = (a, b, bias if fused else None, c, m, n, k, *strides, *tile, splits, bool(batch))
    return lambda: launch(*arguments, num_warps=warps, num_stages=stages)


def split_gemm(through, a, b, c, **config):
    return gemm(through, a, b, None, c, **config)


@triton.jit
def _attend(state, queries, keys, values, rows, begin, end, scale, width: tl.constexpr, masked: tl.constexpr):
    peak, mass, total = state
    dim: tl.constexpr = queries.shape[1]
    for start in range(begin, end, width):
        columns = start + tl.arange(0, width)
        at = dim * columns[:, None] + tl.arange(0, dim)[None, :]
        scores = tl.dot(queries, tl.load(keys + at).T)
        if masked:
            scores = tl.where(columns[None, :] <= rows[:, None], scores, -float("inf"))
        higher = tl.maximum(peak, scale * tl.max(scores, 1))
        weights, decay = tl.exp2(scale * scores - higher[:, None]), tl.exp2(peak - higher)
        peak, mass = higher, decay * mass + tl.sum(weights, 1)
        total = tl.dot(weights.to(queries.dtype), tl.load(values + at), decay[:, None] * total)
    return peak, mass, total


@triton.jit
def _attention(
    q, k, v, out, length, scale, dim: tl.constexpr, height: tl.constexpr, width: tl.constexpr, causal: tl.constexpr
):
    head, top = dim * length * tl.program_id(1), height * tl.program_id(0)
    rows = top + tl.arange(0, height)
    at = head + dim * rows[:, None] + tl.arange(0, dim)[None, :]
    queries = tl.load(q + at)
    zeros = tl.zeros((height,), tl.float32)
    state = (zeros - float("inf"), zeros, tl.zeros((height, dim), tl.float32))
    state = _attend(state, queries, k + head, v + head, rows, 0, top if causal else length, scale, width, False)
    if causal:
        state = _attend(state, queries, k + head, v + head, rows, top, top + height, scale, width, True)
    tl.store(out + at, state[2] / state[1][:, None])


def attention(through, q, k, v, _, out, tile, warps, stages, causal=False):
    batch, heads, length, dim = q.shape
    assert length % tile[0] == 0 == tile[0] % tile[1], "this kernel takes whole tiles only"
    launch, scale = through(_attention)[(length // tile[0], batch * heads)], math.log2(math.e) / math.sqrt(dim)
    return lambda: launch(q, k, v, out, length, scale, dim, *tile, causal, num_warps=warps, num_stages=stages)


@triton.jit
def _count(keys, seats, counts, n, block: tl.constexpr):
    at = block * tl.program_id(0) + tl.arange(0, block)
    inside = at < n
    before = tl.atomic_add(counts + tl.load(keys + at, inside), 1, inside, sem="relaxed")
    if seats is not None:
        tl.store(seats + at, before, inside)


def dispatch(through, keys, seats, counts, block):
    launch = through(_count)[(triton.cdiv(len(keys), block),)]
    return lambda: launch(keys, seats, counts, len(keys), block)


def histogram(through, keys, counts, block):
    return dispatch(through, keys, None, counts, block)


@triton.jit
def _scatter(rows, keys, table, width: tl.constexpr, block: tl.constexpr, maximum: tl.constexpr):
    at = block * tl.program_id(0) + tl.arange(0, block)[:, None]
    columns = tl.arange(0, width)[None, :]
    cells, values = table + width * tl.load(keys + at) + columns, tl.load(rows + width * at + columns)
    if maximum:
        tl.atomic_max(cells, values, sem="relaxed")
    else:
        tl.atomic_add(cells, values, sem="relaxed")


def scatter(through, rows, keys, table, block, maximum):
    assert len(rows) % block == 0
    launch = through(_scatter)[(len(rows) // block,)]
    return lambda: launch(rows, keys, table, rows.shape[1], block, maximum)
