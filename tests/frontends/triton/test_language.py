"""The operations of triton.language."""

import math

import ml_dtypes
import numpy as np
import pytest
import triton
import triton.language as tl
from numpy.testing import assert_allclose, assert_array_equal
from triton.language.extra import libdevice

import tilebridge


@triton.jit
def softmax_rows(x, y, pitch, width, block: tl.constexpr):
    column = tl.arange(0, block)
    row = tl.load(x + pitch * tl.program_id(0) + column, column < width, -float("inf"))
    powers = tl.exp(row - tl.max(row))
    tl.store(y + pitch * tl.program_id(0) + column, powers / tl.sum(powers), column < width)


@pytest.mark.parametrize("width", [1, 96, 229])
def test_masks_keep_padding_out_of_reductions_and_memory(launch, normal, width):
    x, y = normal(3, 256), np.full((3, 256), 7, np.float32)
    launch(softmax_rows, (3,), x, y, 256, width, block=256)
    powers = np.exp(x[:, :width])
    assert_allclose(y[:, :width], powers / powers.sum(1, keepdims=True), rtol=1e-5)
    assert (y[:, width:] == 7).all()


@triton.jit
def integer_rules(out, a, b):
    i = tl.arange(0, 16)
    tl.store(out + i, (i - a) // b)
    tl.store(out + 16 + i, (i - a) % b)
    tl.store(out + 32 + i, ((i + a) * 0x20000001 > 0).to(tl.int32))
    tl.store(out + 48 + i, ((i + a) * 0x20000001).to(tl.int64) >> 20)
    tl.store(out + 64 + i, ((i - a).to(tl.uint32) // b.to(tl.uint32)).to(tl.int32))


@pytest.mark.parametrize("a", [0, 7, -3])
def test_division_truncates_and_int32_wraps(launch, a):
    out, i = np.zeros((5, 16), np.int32), np.arange(16, dtype=np.int32)
    launch(integer_rules, (1,), out, a, 3)
    product = (i + a) * np.int32(0x20000001)
    unsigned = ((i - a).view(np.uint32) // 3).view(np.int32)
    assert_array_equal(out, [np.trunc((i - a) / 3), np.fmod(i - a, 3), product > 0, product >> 20, unsigned])


@triton.jit
def sign_of_product(out, factor):
    tl.store(out + tl.program_id(0), (tl.program_id(0) * factor < 0).to(tl.int32))


def test_a_launch_that_overflows_does_not_reuse_the_program_of_one_that_did_not(launch):
    for factor in (16, 1 << 29, 32):
        out = np.full(8, -1, np.int32)
        launch(sign_of_product, (8,), out, factor)
        assert_array_equal(out, np.arange(8, dtype=np.int32) * np.int32(factor) < 0)


@triton.jit
def linear_recurrence(a1, b1, a2, b2):
    return a1 * a2, b1 * a2 + b2


@triton.jit
def folds(x, y, where, backwards, states):
    at = tl.arange(0, 8)[:, None] * 64 + tl.arange(0, 64)
    tile = tl.load(x + at)
    tl.store(where + tl.arange(0, 8), tl.argmax(tile, 1))
    tl.store(backwards + at, tl.cumsum(tile, 0, reverse=True))
    tl.store(states + at, tl.associative_scan((tile, tl.load(y + at)), 1, linear_recurrence)[1])


def test_folds_with_several_operands_and_no_identity(launch, normal):
    x, y, where = normal(8, 64).round() / 2, normal(8, 64), np.zeros(8, np.int32)
    backwards, states, expected = x * 0, x * 0, y.copy()
    launch(folds, (1,), x, y, where, backwards, states)
    for column in range(1, 64):
        expected[:, column] += expected[:, column - 1] * x[:, column]
    assert_array_equal(where, x.argmax(1))
    assert_array_equal(backwards, x[::-1].cumsum(0)[::-1])
    assert_allclose(states, expected, rtol=1e-4, atol=1e-4)


@triton.jit
def rearrange(x, out):
    i = tl.arange(0, 32)
    keys = tl.load(x + i)
    even, odd = tl.split(tl.reshape(keys, (16, 2)))
    tl.store(out + i, tl.sort(keys))
    tl.store(out + 32 + i, tl.gather(i * 10, keys, 0))
    tl.store(out + 64 + i, tl.histogram(keys, 32, mask=i < 20))
    tl.store(out + 96 + i, tl.reshape(tl.join(odd, even), (32,)))
    tl.store(out + 128 + i, tl.reshape(tl.trans(tl.reshape(keys, (4, 8))), (32,)))


def test_sort_gather_histogram_join_and_reshape(launch):
    x, out = np.random.default_rng(1).integers(0, 32, 32, np.int32), np.zeros((5, 32), np.int32)
    launch(rearrange, (1,), x, out)
    swapped, turned = x.reshape(16, 2)[:, ::-1].ravel(), x.reshape(4, 8).T.ravel()
    assert_array_equal(out, [np.sort(x), x * 10, np.bincount(x[:20], minlength=32), swapped, turned])


@triton.jit
def carried(x, out, trips):
    i = tl.arange(0, 16)
    steady, jumping, spread, crooked = x + i, x + i, i, 0
    a, b = tl.zeros((16,), tl.int32), tl.load(x + i)
    for step in range(trips):
        a, b = b, a + tl.load(steady) + tl.load(jumping)
        steady += 16
        if step % 2 == 1:
            jumping += step
        spread = spread * 2 + step
        crooked += crooked % 16 + 1
    tl.store(out + i, a)
    tl.store(out + 16 + i, b + tl.load(steady))
    tl.store(out + 32 + i, spread + crooked)


@pytest.mark.parametrize("trips", [0, 5, -2])
def test_values_carried_round_a_loop(launch, trips):
    x, out, i = np.arange(128, dtype=np.int32) ** 2, np.zeros((3, 16), np.int32), np.arange(16)
    launch(carried, (1,), x, out, trips)
    a, b, jump, spread, crooked = i * 0, x[i], 0, i, 0
    for step in range(trips):
        a, b = b, a + x[i + 16 * step] + x[i + jump]
        jump, spread, crooked = jump + step * (step % 2), spread * 2 + step, crooked + crooked % 16 + 1
    assert_array_equal(out, [a, b + x[i + 16 * max(trips, 0)], spread + crooked])


@triton.jit
def halved_or_tripled(n):
    if n % 2 == 0:
        return n // 2
    return 3 * n + 1


@triton.jit
def collatz(starts, even_out, odd_out):
    n = tl.load(starts + tl.program_id(0))
    if n < 1:
        return
    out, steps = even_out if n % 2 == 0 else odd_out, 0
    while n != 1:
        n, steps = halved_or_tripled(n), steps + 1
    tl.store(out + tl.program_id(0), steps)


def test_while_early_returns_and_a_choice_between_tensors(launch):
    even, odd = np.full(4, -1, np.int32), np.full(4, -1, np.int32)
    launch(collatz, (4,), np.int32([6, 0, 7, 1]), even, odd)
    assert_array_equal([even, odd], [[8, -1, -1, -1], [-1, -1, 16, 0]])


@triton.jit
def updates(keys, values, counts, tickets, peaks, flag, n):
    i = tl.program_id(0) * 64 + tl.arange(0, 64)
    key = tl.load(keys + i, i < n)
    tl.store(tickets + i, tl.atomic_add(counts + key, 1, i < n), i < n)
    tl.atomic_max(peaks + key, tl.load(values + i, i < n), i < n, sem="relaxed")
    tl.atomic_add(flag + 1, tl.atomic_cas(flag, 0, 5))


def test_atomics_act_once_for_each_element_and_scalars_once_for_each_program(launch, normal):
    keys, values = np.arange(150, dtype=np.int32) % 4, normal(150) - 2 * (np.arange(150, dtype=np.float32) % 4)
    counts, tickets, peaks, flag = np.zeros(4, np.int32), keys * 0, np.full(4, -99, np.float32), np.zeros(2, np.int32)
    launch(updates, (3,), keys, values, counts, tickets, peaks, flag, 150)
    assert_array_equal(counts, np.bincount(keys))
    assert all(sorted(tickets[key::4]) == list(range(counts[key])) for key in range(4))
    assert_array_equal(peaks, [values[key::4].max() for key in range(4)])
    assert_array_equal(flag, [5, 10])


@triton.jit
def shift_in_place(source, dest):
    i = tl.arange(0, 512)
    tl.store(dest + i, tl.load(source + i) * 2)


@pytest.mark.parametrize("shift", [0, 1, 16])
def test_overlapping_arguments_give_the_sequential_result(launch, shift):
    x = np.arange(528, dtype=np.int32)
    launch(shift_in_place, (1,), x, x[shift:])
    assert_array_equal(x[shift : shift + 512], np.arange(512) * 2)


@triton.jit
def random_words(out, seed):
    i = tl.arange(0, 4)
    a, b, c, d = tl.philox(seed, i * 0, i * 0, i * 0, i * 0)
    tl.store(out + i, tl.where(i < 2, tl.where(i == 0, a, b), tl.where(i == 2, c, d)))


def test_random_numbers_are_philox(launch):
    out = np.zeros(4, np.uint32)
    launch(random_words, (1,), out, 0)
    assert_array_equal(out, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8])  # Random123's known answer for zeros.


@triton.jit
def functions(x, out):
    i = tl.arange(0, 16)
    v = tl.load(x + i)
    results = (
        libdevice.round(v),
        libdevice.asinh(v),
        libdevice.acosh(tl.abs(v) + 1),
        libdevice.atanh(v / 1e11),
        libdevice.hypot(v, v * 1e20),
        libdevice.ldexp(v, i - 8),
        libdevice.float2int_rd(v / 1e3).to(tl.float32),
        libdevice.tanh(v),
        libdevice.nextafter(v, v * 0 + 1) - v,
        v.to(tl.bfloat16, fp_downcast_rounding="rtz").to(tl.float32),
    )
    for row in tl.static_range(10):
        tl.store(out + row * 16 + i, results[row])


def test_libdevice_and_rounding_towards_zero(launch):
    x = np.float32([0, 0.5, -0.5, 1.5, 2.5, -2.5, 0.49999997, 1e-6, -1e-6, 3, -7.3, 1e3, -1e5, 1e10, 1.007, -1.007])
    out, wide = np.zeros((10, 16), np.float32), x.astype(np.float64)
    launch(functions, (1,), x, out)
    expected = [
        [math.copysign(math.floor(abs(each) + 0.5), each) for each in wide],
        np.arcsinh(wide),
        np.arccosh(np.abs(x) + 1),
        np.arctanh(wide / 1e11),
        np.abs(wide) * 1e20,
        np.ldexp(wide, np.arange(16) - 8),
        np.floor(x / np.float32(1e3)),
        np.tanh(wide),
        np.nextafter(x, np.float32(1)) - x,
        (x.view(np.uint32) & 0xFFFF0000).view(np.float32),
    ]
    assert_allclose(out[:6], expected[:6], rtol=3e-6)
    assert_allclose(out[6], expected[6], rtol=1e-6, atol=1)
    assert_allclose(out[7:], expected[7:], rtol=1e-6)


@triton.jit
def scaled_product(a, scales, b, c):
    i, packed, k = tl.arange(0, 16), tl.arange(0, 32), tl.arange(0, 64)
    left, factors = tl.load(a + i[:, None] * 32 + packed), tl.load(scales + i[:, None] * 2 + tl.arange(0, 2))
    tl.store(
        c + i[:, None] * 16 + i, tl.dot_scaled(left, factors, "e2m1", tl.load(b + k[:, None] * 16 + i), None, "bf16")
    )


def test_dot_scaled_unpacks_four_bit_floats(launch, normal):
    random = np.random.default_rng(2)
    codes, scales = random.integers(0, 16, (16, 64), np.uint8), random.integers(125, 130, (16, 2), np.uint8)
    b, c = normal(64, 16, dtype=ml_dtypes.bfloat16), normal(16, 16)
    launch(scaled_product, (1,), codes[:, ::2] | codes[:, 1::2] << 4, scales, b, c)
    a = codes.view(ml_dtypes.float4_e2m1fn).astype(np.float32) * 2.0 ** (scales.repeat(32, 1) - 127.0)
    assert_allclose(c, a @ b.astype(np.float32), rtol=1e-4, atol=1e-3)


@triton.jit
def through_table(table, out):
    source = tl.load(table + tl.program_id(0)).to(tl.pointer_type(tl.float32))
    tl.store(out + tl.program_id(0) * 8 + tl.arange(0, 8), tl.load(source + tl.arange(0, 8)))


def test_pointers_that_are_loaded_from_memory(normal):
    rows, out = [normal(8), normal(9)[1:]], normal(2, 8)
    tilebridge.from_triton(through_table, "sim:cuda:sm_90a")[(2,)](np.int64([row.ctypes.data for row in rows]), out)
    assert_array_equal(out, rows)


@triton.jit
def report(x):
    values = tl.load(x + tl.arange(0, 2))
    tl.device_print('100% "x"', values)
    tl.device_assert(values < 5, "too large")


def test_print_and_assert(capfd):
    ours = tilebridge.from_triton(report, "sim:cuda:sm_90a")[(1,)]
    ours(np.int32([3, 9]))
    assert sorted(capfd.readouterr().out.splitlines()) == [
        f'pid (0, 0, 0) idx ({n}) 100% "x": {3 + 6 * n}' for n in (0, 1)
    ]
    with pytest.raises(tilebridge.TileError, match="too large"):
        ours(np.int32([3, 9]), debug=True)


@triton.jit
def packed_assembly(x):
    at = x + tl.arange(0, 512)
    tl.store(at, tl.inline_asm_elementwise("and.b32 $0, $1, 0x0F0F0F03;", "=r,r", [tl.load(at)], tl.uint8, True, 4))


def test_inline_assembly_runs_on_its_vendor_and_is_refused_elsewhere(launch, target):
    x = np.full(512, 255, np.uint8)
    if target.startswith("cuda"):
        launch(packed_assembly, (1,), x)
        assert_array_equal(x, [3, 15, 15, 15] * 128)
    else:
        with pytest.raises(
            tilebridge.TileError, match=r"(?s)tt\.elementwise_inline_asm.*test_language\.py:\d+.*and\.b32"
        ):
            launch(packed_assembly, (1,), x)


@pytest.mark.parametrize("name", ["cuda:sm_90a", "cuda:sm_80", "hip:gfx942"])
def test_kernels_compile_for_both_vendors(normal, name):
    x, whole = normal(8, 64), np.zeros(160, np.int32)
    cases = [(softmax_rows, x, x * 0, 64, 50, 64), (carried, whole, whole * 0, 3), (functions, x, x * 0)]
    cases += [(updates, whole, x, whole * 0, whole * 0, x * 0, whole * 0, 99)]
    cases += [(packed_assembly, whole.view(np.uint8))] * name.startswith("cuda")
    for kernel, *arguments in cases:
        assert tilebridge.from_triton(kernel, name).warmup(*arguments, grid=(2,)).variant.artifact.binary.image


@triton.jit
def checked_sum(a, b):
    tl.device_assert(a + b < 100, "the sum is too large")
    return a + b


@triton.jit
def total_of(x):
    tl.store(x, tl.reduce(tl.load(x + tl.arange(0, 64)), 0, checked_sum))


def test_a_combiner_may_assert():
    ours, x = tilebridge.from_triton(total_of, "sim:cuda:sm_90a")[(1,)], np.ones(64, np.int32)
    ours(x, debug=True)
    assert x[0] == 64
    with pytest.raises(tilebridge.TileError, match="the sum is too large"):
        ours(x, debug=True)


@triton.jit
def peaks(x, where, total, rows: tl.constexpr, width: tl.constexpr):
    row, column = tl.arange(0, rows), tl.arange(0, width)
    tile = tl.load(x + row[:, None] * width + column)
    first = tl.argmax(tile, 1)
    tl.store(where + row[:, None] * width + column, first[:, None] + 0 * column)
    tl.store(total + row, tl.sum(tile, 1))


@pytest.mark.parametrize(("rows", "width", "warps"), [(16, 32, 4), (2, 2048, 8), (1, 4096, 16)])
def test_every_thread_gets_the_same_result_of_a_fold_with_ties(launch, rows, width, warps):
    x = np.random.default_rng(0).integers(0, width // 4, (rows, width)).astype(np.float32)
    where, total = np.zeros((rows, width), np.int32), np.zeros(rows, np.float32)
    launch(peaks, (1,), x, where, total, rows, width, num_warps=warps)
    assert_array_equal(where, np.broadcast_to(x.argmax(1)[:, None], x.shape))
    assert_array_equal(total, x.sum(1))


@triton.jit
def scale_by_channel(x, weights, size, channels, temperature):
    i = tl.arange(0, 256)
    weight = tl.load(weights + i // (size // channels), i < size, 0.0)
    tl.store(x + i, tl.load(x + i, i < size) * weight * tl.exp(1 / temperature), i < size)


def test_a_launch_whose_vectors_span_two_quotients_does_not_reuse_the_program_of_one_whose_did_not(launch, normal):
    for size, channels in ((192, 4), (240, 4), (192, 12)):
        x, weights = normal(size), normal(channels)
        wanted = x * np.repeat(weights, size // channels) * math.exp(0.5)
        launch(scale_by_channel, (1,), x, weights, size, channels, 2.0)
        assert_allclose(x, wanted, rtol=1e-5)


@triton.jit
def recurrences(x, out, rounds):
    i = tl.arange(0, 4)
    now, count = tl.load(x + i), tl.zeros((4,), tl.int32)
    before = now * 10
    for _ in range(rounds):
        count += (now < 12).to(tl.int32)
        now, before = before + 1, now
    old = now * 0
    while tl.max(tl.abs(now - old)) > 1:
        old, now = now, now / 2
    tl.store(out + i, now)
    tl.store(out + 4 + i, before)
    tl.store(out + 8 + i, count)


def test_carried_tiles_see_each_others_values_of_the_same_round(launch):
    x, out = np.float32([0, 1, 2, 11]), np.zeros((3, 4), np.float32)
    launch(recurrences, (1,), x, out, 5)
    now, before, count, old = x, x * 10, 0, 0
    for _ in range(5):
        now, before, count = before + 1, now, count + (now < 12)
    while abs(now - old).max() > 1:
        old, now = now, now / 2
    assert_array_equal(out, [now, before, count])
