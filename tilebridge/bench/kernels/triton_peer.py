"""The Triton peers. Each public function takes a workload's tensors and a configuration, and returns the launch."""

import triton
import triton.language as tl


@triton.jit
def _add(x, y, total, n, block: tl.constexpr):
    at = block * tl.program_id(0) + tl.arange(0, block)
    inside = at < n
    tl.store(total + at, tl.load(x + at, inside) + tl.load(y + at, inside), inside)


def add(x, y, total, block, warps):
    n = len(x)
    launch = _add[(triton.cdiv(n, block),)]
    return lambda: launch(x, y, total, n, block, num_warps=warps)


@triton.jit
def _softmax(x, y, width: tl.constexpr):
    at = width * tl.program_id(0) + tl.arange(0, width)
    values = tl.load(x + at).to(tl.float32)
    powers = tl.exp(values - tl.max(values))
    tl.store(y + at, powers / tl.sum(powers))


def softmax(x, y, warps):
    return lambda: _softmax[(len(x),)](x, y, x.shape[1], num_warps=warps)


@triton.jit
def _rms_norm(x, gain, y, width: tl.constexpr):
    columns = tl.arange(0, width)
    start = width * tl.program_id(0)
    values = tl.load(x + start + columns).to(tl.float32)
    tl.store(y + start + columns, values * tl.rsqrt(tl.sum(values * values) / width + 1e-6) * tl.load(gain + columns))


def rms_norm(x, gain, y, warps):
    return lambda: _rms_norm[(len(x),)](x, gain, y, x.shape[1], num_warps=warps)


@triton.jit
def _count(keys, seats, counts, n, block: tl.constexpr):
    at = block * tl.program_id(0) + tl.arange(0, block)
    inside = at < n
    before = tl.atomic_add(counts + tl.load(keys + at, inside), 1, inside, sem="relaxed")
    if seats is not None:
        tl.store(seats + at, before, inside)


def dispatch(keys, seats, counts, block):
    return lambda: _count[(triton.cdiv(len(keys), block),)](keys, seats, counts, len(keys), block)


def histogram(keys, counts, block):
    return dispatch(keys, None, counts, block)


@triton.jit
def _scatter(rows, keys, table, width: tl.constexpr, block: tl.constexpr, maximum: tl.constexpr):
    at = block * tl.program_id(0) + tl.arange(0, block)[:, None]
    columns = tl.arange(0, width)[None, :]
    cells, values = table + width * tl.load(keys + at) + columns, tl.load(rows + width * at + columns)
    if maximum:
        tl.atomic_max(cells, values, sem="relaxed")
    else:
        tl.atomic_add(cells, values, sem="relaxed")


def scatter(rows, keys, table, block, maximum):
    assert len(rows) % block == 0
    return lambda: _scatter[(len(rows) // block,)](rows, keys, table, rows.shape[1], block, maximum)
