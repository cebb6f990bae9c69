"""Products whose tiles are recovered as boxes, and those that only look as if they could be."""

import numpy as np
import pytest
import triton
import triton.language as tl
from numpy.testing import assert_allclose

import tilebridge

HOPPER = ("sim:cuda:sm_90a", "cuda")


def check(result, expected):
    assert_allclose(result.astype(np.float32), expected, rtol=1e-2, atol=3e-2)


def product(a, b):
    return a.astype(np.float32) @ b.astype(np.float32)


@triton.jit
def wrapping_gemm(a, b, c, m, n, k, a_pitch, b_down, b_across, a_batch, c_batch):
    rows, columns, inner = tl.program_id(0) * 64 + tl.arange(0, 64), tl.arange(0, 64), tl.arange(0, 32)
    left = a + a_batch * tl.program_id(1) + (rows % m)[:, None] * a_pitch + inner
    right = b + inner[:, None] * b_down + (columns % n) * b_across
    total = tl.zeros((64, 64), tl.float32)
    for done in range(0, k, 32):
        total += tl.dot(tl.load(left, inner < k - done, 0.0), tl.load(right, inner[:, None] < k - done, 0.0))
        left, right = left + 32, right + 32 * b_down
    tl.store(c + c_batch * tl.program_id(1) + rows[:, None] * n + columns, total, (rows[:, None] < m) & (columns < n))


def gemm(launch, a, b):
    (batch, m, k), n = a.shape, b.shape[1]
    c = np.zeros((batch, m, n), np.float16)
    steps = [stride // 2 for stride in (a.strides[1], *b.strides, a.strides[0], c.strides[0])]
    compiled = launch(wrapping_gemm, (triton.cdiv(m, 64), batch), a, b, c, m, n, k, *steps)
    check(c, product(a, b))
    return compiled.explain()


@pytest.mark.parametrize("flipped", [False, True])
def test_a_pointer_gemm_gets_the_copy_engine_and_roles(launch, normal, target, flipped):
    b = normal(64, 72, dtype=np.float16).T if flipped else normal(72, 64, dtype=np.float16)
    explanation = gemm(launch, normal(2, 130, 80, dtype=np.float16)[:, :128, :72], b)
    if target in HOPPER:
        assert explanation.count("TMA load") == 2
        assert all(word in explanation for word in ("wgmma", "roles", "persistent", "TMA store"))


@pytest.mark.parametrize(("m", "n", "k"), [(100, 64, 64), (64, 48, 64), (64, 64, 37), (1, 1, 1)])
def test_sizes_that_break_an_assumption_get_a_general_variant(launch, normal, m, n, k):
    gemm(launch, normal(1, 128, 64, dtype=np.float16), normal(64, 64, dtype=np.float16))
    gemm(launch, normal(1, m, k, dtype=np.float16), normal(k, n, dtype=np.float16))


def test_rows_that_overlap_and_a_stride_of_zero(launch, normal):
    flat = normal(2048, dtype=np.float16)
    for pitch in (8, 0):
        a = np.ndarray((1, 64, 64), np.float16, flat, strides=(0, 2 * pitch, 2))
        gemm(launch, a, normal(64, 64, dtype=np.float16))


@triton.jit
def shifted_tile(a, b, c, starts, shift, bound, fill: tl.constexpr):
    i, k = tl.arange(0, 64), tl.arange(0, 32)
    rows = tl.program_id(0) * 64 + i + shift
    total = tl.zeros((64, 64), tl.float32)
    for step in range(2):
        left = tl.load(a + tl.load(starts) * 64 + rows[:, None] * 64 + step * 32 + k, rows[:, None] < bound, fill)
        total = tl.dot(left, tl.load(b + (step * 32 + k[:, None]) * 64 + i), total)
    tl.store(c + (rows[:, None] - shift) * 64 + i, total)


@pytest.mark.parametrize(("start", "shift", "bound", "fill"), [(0, 0, 90, 1.0), (8, -8, 90, 0.0), (3, 5, 0, 0.0)])
def test_fills_loaded_offsets_and_bounds_that_leave_nothing(launch, normal, start, shift, bound, fill):
    a, b, c = normal(160, 64, dtype=np.float16), normal(64, 64, dtype=np.float16), normal(128, 64)
    launch(shifted_tile, (2,), a, b, c, np.int32([start]), shift, bound, fill)
    rows = np.arange(128) + shift
    check(c, product(np.where(rows[:, None] < bound, a[start + rows], fill), b))


@triton.jit
def window_gemm(a, b, c, m, k, top, descriptors: tl.constexpr):
    total = tl.zeros((64, 64), tl.float32)
    if descriptors:
        left = tl.make_tensor_descriptor(a, [2, m, k], [m * k, k, 1], [1, 64, 32])
        right = tl.make_tensor_descriptor(b, [64, k], [k, 1], [64, 32])
        for at in range(0, k, 32):
            tile = left.load([tl.program_id(0), top, at]).reshape(64, 32)
            total = tl.dot(tile, right.load([0, at]).T, total)
    else:
        rows = tl.make_block_ptr(a + tl.program_id(0) * m * k, (m, k), (k, 1), (top, 0), (64, 32), (1, 0))
        columns = tl.make_block_ptr(b, (k, 64), (1, k), (0, 0), (32, 64), (0, 1))
        for _ in range(0, k, 32):
            x = tl.load(rows, boundary_check=(0, 1), padding_option="zero")
            total = tl.dot(x, tl.load(columns, boundary_check=(0,), padding_option="zero"), total)
            rows, columns = tl.advance(rows, (0, 32)), tl.advance(columns, (32, 0))
    tl.store(c + tl.program_id(0) * 4096 + tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64), total)


@pytest.mark.parametrize("descriptors", [True, False])
def test_descriptors_and_block_pointers_pad_on_every_side(launch, normal, target, descriptors):
    if not descriptors and triton.__version__.startswith("3.9"):
        pytest.skip("this Triton has no block pointers")
    a, b, c = normal(2, 40, 72, dtype=np.float16), normal(64, 72, dtype=np.float16), normal(3, 64, 64)
    compiled = launch(window_gemm, (2 + descriptors,), a, b, c, 40, 72, -4, descriptors)
    expected = np.pad(product(a, b.T), ((0, 1), (4, 20), (0, 0)))
    check(c[: 2 + descriptors], expected[: 2 + descriptors])
    assert target not in HOPPER or compiled.explain().count("TMA load") == 2


@triton.jit
def attend(q, k, v, state, rows, first, last, masked: tl.constexpr):
    peak, total, mixed = state
    depth = tl.arange(0, 64)
    for start in range(first, last, 64):
        keys = start + tl.arange(0, 64)
        scores = tl.dot(q, tl.load(k + keys * 64 + depth[:, None])) * 0.18
        if masked:
            scores = tl.where(keys <= rows[:, None], scores, -1e9)
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        mixed = tl.dot(weights.to(tl.float16), tl.load(v + keys[:, None] * 64 + depth), mixed * decay[:, None])
        peak, total = higher, total * decay + tl.sum(weights, 1)
    return peak, total, mixed


@triton.jit
def causal_attention(q, k, v, out, head_pitch):
    first, head = tl.program_id(0) * 128, tl.program_id(1) * head_pitch
    rows = first + tl.arange(0, 128)
    at = head + rows[:, None] * 64 + tl.arange(0, 64)
    queries = tl.load(q + at)
    state = tl.full((128,), -1e9, tl.float32), tl.zeros((128,), tl.float32), tl.zeros((128, 64), tl.float32)
    state = attend(queries, k + head, v + head, state, rows, 0, first, False)
    _, total, mixed = attend(queries, k + head, v + head, state, rows, first, first + 128, True)
    tl.store(out + at, mixed / total[:, None])


def test_attention_overlaps_its_products(launch, normal, target):
    q, k, v, out = (normal(2, 256, 64, dtype=np.float16) for _ in range(4))
    explanation = launch(causal_attention, (2, 2), q, k, v, out, 256 * 64, num_warps=8).explain()
    weights = np.exp2(product(q, k.swapaxes(1, 2)) * 0.18) * np.tri(256)
    check(out, product(weights / weights.sum(2, keepdims=True), v))
    assert target not in HOPPER or all(word in explanation for word in ("TMA load", "wgmma", "roles", "overlapped:"))


@pytest.mark.parametrize("name", ["cuda:sm_90a", "hip:gfx942"])
def test_products_compile_for_both_vendors(normal, name):
    tensors = [normal(2, 256, 64, dtype=np.float16) for _ in range(4)]
    compiled = tilebridge.from_triton(causal_attention, name).warmup(*tensors, 256 * 64, grid=(2, 2), num_warps=8)
    assert compiled.variant.artifact.binary.image


@triton.jit
def split_gemm(a, b, c, m, k):
    i, inner = tl.arange(0, 64), tl.program_id(0) * 32 + tl.arange(0, 32)
    part = tl.dot(tl.load(a + i[:, None] * k + inner, i[:, None] < m), tl.load(b + inner[:, None] * 64 + i))
    tl.atomic_add(c + i[:, None] * 64 + i, part, i[:, None] < m, sem="relaxed")


def test_an_atomic_tile_keeps_its_mask(launch, normal):
    a, b, c = normal(40, 96, dtype=np.float16), normal(96, 64, dtype=np.float16), np.ones((64, 64), np.float32)
    launch(split_gemm, (3,), a, b, c, 40, 96)
    check(c, 1 + np.pad(product(a, b), ((0, 24), (0, 0))))


def test_wrapped_rows_that_no_store_uses_are_left_out_of_the_box(launch, normal, target):
    explanation = gemm(launch, normal(1, 100, 64, dtype=np.float16), normal(64, 40, dtype=np.float16))
    assert target not in HOPPER or explanation.count("TMA load") == 2


@triton.jit
def wrapped_rows_show(a, b, c, m, how: tl.constexpr):
    rows, i = tl.program_id(0) * 64 + tl.arange(0, 64), tl.arange(0, 64)
    left = tl.load(a + (rows % m)[:, None] * 64 + i)
    total = tl.dot(left.T if how == "summed" else left, tl.load(b + i[:, None] * 64 + i))
    if how == "reduced":
        total += tl.sum(total, 0)
    if how == "turned":
        total = total.T
    tl.store(c + rows[:, None] * 64 + i, total, rows[:, None] < m + 8 * (how == "stored"))


@pytest.mark.parametrize("how", ["summed", "reduced", "turned", "stored"])
def test_wrapped_rows_that_show_are_loaded(launch, normal, how):
    a, b, c = normal(40, 64, dtype=np.float16), normal(64, 64, dtype=np.float16), normal(64, 64)
    launch(wrapped_rows_show, (1,), a, b, c, 40, how)
    left, kept = a[np.arange(64) % 40], 48 if how == "stored" else 40
    total = product(left.T if how == "summed" else left, b)
    check(c[:kept], {"reduced": total + total.sum(0), "turned": total.T}.get(how, total)[:kept])


@triton.jit
def gathered_rows(a, b, c, picks, counts, k, inner: tl.constexpr):
    """With `inner`, the picks are along the axis that is summed."""
    i, step, count = tl.arange(0, 64), tl.arange(0, 32), tl.load(counts)
    total = tl.zeros((64, 64), tl.float32)
    rows = tl.load(picks + i, i < count, 0)
    for start in range(0, count if inner else k, 32):
        at = start + step
        if inner:
            picked = tl.load(picks + at, at < count, 0)
            left = tl.load(a + picked[:, None] * k + i, at[:, None] < count, 0.0).T
        else:
            left = tl.load(a + rows[:, None] * k + at, (i[:, None] < count) & (at < k), 0.0)
        total = tl.dot(left, tl.load(b + at[:, None] * 64 + i), total)
    tl.store(c + i[:, None] * 64 + i, total)


@pytest.mark.parametrize(("inner", "count", "k"), [(False, 50, 112), (False, 64, 100), (True, 150, 64), (True, 0, 64)])
def test_gathered_operands_are_prefetched(launch, normal, target, inner, count, k):
    a, b, c = normal(90, k, dtype=np.float16), normal(160, 64, dtype=np.float16), normal(64, 64)
    picks = np.random.default_rng(0).integers(0, 90, count, np.int32)
    explanation = launch(gathered_rows, (1,), a, b, c, picks, np.int32([count]), k, inner).explain()
    left = a[picks].T if inner else np.pad(a[picks], ((0, 64 - count), (0, 0)))
    check(c, product(left, b[: left.shape[1]]))
    assert "cuda" not in target or all(word in explanation for word in ("cp.async", "iterations ahead"))


@pytest.mark.parametrize(("blocks", "ahead"), [(1, 3), (1000, 2)])
def test_gathers_run_further_ahead_where_a_block_has_a_multiprocessor_to_itself(normal, blocks, ahead):
    a, b, c = normal(90, 112, dtype=np.float16), normal(160, 64, dtype=np.float16), normal(64, 64)
    arguments = a, b, c, np.zeros(64, np.int32), np.int32([64]), 112, False
    compiled = tilebridge.from_triton(gathered_rows, "sim:cuda:sm_90a").warmup(*arguments, grid=(blocks,))
    assert f"{ahead} iterations ahead" in compiled.explain()


@triton.jit
def biased_by_step(a, b, c, bias, pairs):
    i = tl.arange(0, 64)
    total = tl.zeros((64, 64), tl.float32)
    for start in range(0, 128, 64):
        left = tl.load(a + i[:, None] * 128 + start + i) + tl.load(bias + start + i, (start + i) // 2 < pairs, 0.0)
        total = tl.dot(left, tl.load(b + (start + i[:, None]) * 64 + i), total)
    tl.store(c + i[:, None] * 64 + i, total)


def test_a_pipeline_reads_nothing_that_a_mask_leaves_out(launch, normal):
    (a, b, bias), c = (normal(*shape, dtype=np.float16) for shape in ((64, 128), (128, 64), (80,))), normal(64, 64)
    launch(biased_by_step, (1,), a, b, c, bias, 40)
    check(c, product(a + np.pad(bias, (0, 48)), b))


@triton.jit
def chain(x, w, rounds):
    """Each round reads what the one before has written."""
    i, step = tl.arange(0, 64), tl.arange(0, 32)
    for _ in range(rounds):
        total = tl.zeros((64, 64), tl.float32)
        for start in range(0, 64, 32):
            at = start + step
            total = tl.dot(tl.load(x + i[:, None] * 64 + at), tl.load(w + at[:, None] * 64 + i), total)
        tl.store(x + i[:, None] * 64 + i, total)


def test_a_loop_prefetches_what_only_the_code_around_it_writes(launch, normal, target):
    x, w = normal(64, 64, dtype=np.float16), np.roll(np.eye(64, dtype=np.float16), 5, 1)
    wanted = np.roll(x, 15, 1)
    explanation = launch(chain, (1,), x, w, 3).explain()
    check(x, wanted)
    assert "cuda" not in target or "iterations ahead" in explanation


@triton.jit
def through_addresses(x, out, offsets, described: tl.constexpr):
    source, i = (x.to(tl.int64) + tl.load(offsets)).to(tl.pointer_type(tl.float32)), tl.arange(0, 32)
    pitch = tl.load(offsets + 1)
    if described:
        tile = tl.make_tensor_descriptor(source, [32, 32], [pitch, 1], [32, 32]).load([0, 0])
    else:
        tile = tl.load(tl.multiple_of(source + i[:, None] * pitch + i, [16, 16]))
    tl.store(out + i[:, None] * 32 + i, tile)


@pytest.mark.parametrize("described", [False, True])
def test_alignment_that_is_promised_of_loaded_addresses_is_used_and_checked(normal, described):
    x, out = normal(33, 40), normal(32, 32)
    launch = tilebridge.from_triton(through_addresses, "sim:cuda:sm_90a")[(1,)]
    assert "memory is loaded 16 bytes" in launch(x, out, np.int32([16, 40]), described).explain()
    check(out, x[:32, 4:36])
    for offsets in ([4, 40], [16, 39]):
        with pytest.raises(tilebridge.TileError, match="less aligned"):
            launch(x, out, np.int32(offsets), described)
