"""The contention passes keep every result, act where they should, and stop at each of their limits."""

import functools
import re
import sys

import numpy as np
import pytest

import tilebridge
import tilebridge.language as T
from tests.core.passes.bare import ptx_of, run_on
from tilebridge.backends import sim
from tilebridge.core.ir import AtomicOp, ShuffleMode, Space
from tilebridge.core.ir.dtypes import DTYPES
from tilebridge.core.ir.ops import compute
from tilebridge.core.passes.atomics import COMBINERS
from tilebridge.core.passes.contention import merge
from tilebridge.core.target import AtomicRule, ShuffleRule

GATHERED, MERGED, RESERVED = "are gathered in shared memory", "blocks are merged", "reserves one range"
FOLDED, COMBINED, READ_FIRST = "are folded into one", "combine their updates", "is read first"
REWRITES = (GATHERED, MERGED, RESERVED, FOLDED, COMBINED, READ_FIRST)
LENGTH, BLOCK, THREADS = 5000, 512, 64
ADDS = (AtomicRule({AtomicOp.ADD}, {DTYPES["int32"]}, {Space.GLOBAL}),)
MANUAL_BARRIERS = {tilebridge.PassConfigKey.TL_DISABLE_THREAD_STORAGE_SYNC: True}


@pytest.fixture(autouse=True)
def a_small_device(monkeypatch):
    """Three blocks fill it, so that small inputs are merged."""
    monkeypatch.setattr(merge, "_THREADS_THAT_FILL_A_DEVICE", 3 * THREADS)


def launch(run, program, *arrays, **options):
    """Runs the program, and gives the rewrites that it got."""
    kernel = tilebridge.compile(program, **options)
    run(kernel, *arrays)
    return {rewrite for rewrite in REWRITES if rewrite in kernel.explain()}


def keys_of(pattern, bins, length=LENGTH):
    generator = np.random.default_rng(0)
    if pattern == "distinct":
        return (generator.permutation(length) % bins).astype(np.int32)
    keys = {"uniform": generator.integers(-2, bins + 2, length), "skewed": generator.zipf(1.5, length) * 7 % bins}
    return keys.get(pattern, np.full(length, bins - 1)).astype(np.int32)


def counts_of(keys, bins):
    return np.bincount(keys[(keys >= 0) & (keys < bins)], minlength=bins)


def scatter(bins, dtype="int32", op=AtomicOp.ADD, length=LENGTH, **keywords):
    update = getattr(T, f"atomic_{op.value}")

    @T.prim_func
    def main(Keys: T.Tensor((length,), "int32"), Values: T.Tensor((length,), dtype), Cells: T.Tensor((bins,), dtype)):
        with T.Kernel(T.ceildiv(length, BLOCK), threads=THREADS) as b:
            for i in T.Parallel(BLOCK):
                if b * BLOCK + i < length:
                    update(Cells[Keys[b * BLOCK + i]], Values[b * BLOCK + i], **keywords)

    return main


def count(run, program, bins, pattern="uniform", length=LENGTH, **options):
    keys, counts = keys_of(pattern, bins, length), np.zeros(bins, np.int32)
    rewrites = launch(run, program, keys, np.ones(length, np.int32), counts, **options)
    assert counts.tolist() == counts_of(keys, bins).tolist()
    return rewrites


PATTERNS = ["uniform", "skewed", "equal", "distinct"]


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize(
    ("bins", "expected"), [(16, {GATHERED, MERGED}), (255, {GATHERED, MERGED}), (10**6, {COMBINED})]
)
def test_a_histogram(run, pattern, bins, expected):
    assert count(run, scatter(bins), bins, pattern) == expected


@pytest.mark.parametrize(("long", "is_gathered"), [(LENGTH, True), (2 * LENGTH, False)])
def test_only_a_long_kernel_gathers_few_updates_for_each_cell(run, monkeypatch, long, is_gathered):
    monkeypatch.setattr(sys.modules["tilebridge.core.passes.contention.gather"], "_LONG_KERNEL", long)
    bins = 1879 + is_gathered  # Each case needs a program of its own, since the limit is no part of the cache's key.
    assert (GATHERED in count(run, scatter(bins), bins)) == is_gathered


@pytest.mark.parametrize(("bins", "length"), [(1, 5000), (100, 1), (100, 4099), (2048, 3000), (9000, 5000)])
def test_sizes_known_only_at_launch(run, bins, length):
    assert GATHERED in count(run, scatter(T.dynamic("bins"), length=T.dynamic("n")), bins, length=length) or length == 1


def test_the_barriers_of_gathering_are_placed_when_the_users_are_not(run):
    assert GATHERED in count(run, scatter(16), 16, pass_configs=MANUAL_BARRIERS)


OPERATIONS = [
    (op, dtype)
    for op in COMBINERS
    for dtype in ("int8", "uint16", "int32", "uint64", "float16", "bfloat16", "float32", "float64")
    if "float" not in dtype or op in (AtomicOp.ADD, AtomicOp.MIN, AtomicOp.MAX)
]


def operands(op, dtype, shape, seed):
    """Float sums stay exact. Extrema meet NaN and both zeros, and bitwise operations keep some of their bits."""
    generator, kind = np.random.default_rng(seed), DTYPES[dtype].numpy
    if "float" in dtype:
        choices = [-1, 1, 0, -0.0] if op is AtomicOp.ADD else [np.nan, np.nan, 0, -0.0, 3 if op is AtomicOp.MIN else -3]
        return generator.choice(choices, shape).astype(kind)
    bit = (np.uint64(1) << generator.integers(0, 64, shape).astype(np.uint64)) * (generator.random(shape) < 0.2)
    anything = generator.integers(0, 2**64, shape, np.uint64)
    return {AtomicOp.AND: ~bit, AtomicOp.OR: bit}.get(op, anything).astype(kind)


def assert_folds(op, dtype, initial, keys, values, cells):
    kind = DTYPES[dtype]
    expected = initial.reshape(-1).copy()
    with np.errstate(all="ignore"):
        for key, value in zip(keys.reshape(-1), values.reshape(-1, 1), strict=True):
            if 0 <= key < len(expected):
                expected[key : key + 1] = compute(COMBINERS[op], [expected[key : key + 1], value], kind, kind)
        shown = np.float64 if kind.is_float else kind.numpy
        assert str(cells.reshape(-1).astype(shown).tolist()) == str(expected.astype(shown).tolist())


@pytest.mark.parametrize(("op", "dtype"), OPERATIONS, ids=lambda item: getattr(item, "value", item))
@pytest.mark.parametrize(("bins", "rewrite"), [(100, GATHERED), (3000, COMBINED)])
def test_every_operator_and_dtype(run, op, dtype, bins, rewrite):
    keys, values = keys_of("skewed", bins, 1000), operands(op, dtype, 1000, seed=1)
    initial = operands(op, dtype, bins, seed=2)
    cells = initial.copy()
    assert rewrite in launch(run, scatter(bins, dtype, op, 1000), keys, values, cells)
    assert_folds(op, dtype, initial, keys, values, cells)


def test_a_narrow_float_sum_is_gathered_in_float32(run):
    cells = np.zeros(4, np.float16)
    launch(run, scatter(4, "float16", length=6144), np.zeros(6144, np.int32), np.ones(6144, np.float16), cells)
    assert cells[0] == 6144  # One at a time, float16 stops at 2048.


def test_several_axes_tables_and_shared_buffers(run):
    @T.prim_func
    def main(Keys: T.Tensor((5, 4, 256), "int32"), Pairs: T.Tensor((5, 6), "int32"), Top: T.Tensor((6,), "int32")):
        with T.Kernel(4, 5, threads=THREADS) as (x, y):
            keys = T.alloc_shared((256,), "int32")
            T.copy(Keys[y, x, :], keys)
            for i in T.Parallel(256):
                T.atomic_add(Pairs[keys[255 - i], keys[i]], x + 1)
            T.atomic_max(Top[keys[T.get_thread_binding()]], y * 10 + x)

    keys, pairs, top = keys_of("uniform", 6, 5120).reshape(5, 4, 256), np.zeros((5, 6), np.int32), np.zeros(6, np.int32)
    assert launch(run, main, keys, pairs, top) >= {GATHERED, MERGED}
    expected = np.zeros((12, 12), np.int32)
    np.add.at(expected, (keys[..., ::-1] + 2, keys + 2), np.arange(1, 5)[:, None])
    assert pairs.tolist() == expected[2:7, 2:8].tolist()
    ranks = np.arange(5)[:, None] * 10 + np.arange(4)
    assert top.tolist() == [ranks[(keys[..., :THREADS] == key).any(axis=2)].max() for key in range(6)]


def with_ending(ending, **keywords):
    """A histogram of 16 bins, and then more."""

    @T.prim_func
    def main(Keys: T.Tensor((LENGTH,), "int32"), Other: T.Tensor((LENGTH,), "int32"), Counts: T.Tensor((16,), "int32")):
        with T.Kernel(T.ceildiv(LENGTH, BLOCK), threads=THREADS) as b:
            for i in T.Parallel(BLOCK):
                if b * BLOCK + i < LENGTH:
                    T.atomic_add(Counts[Keys[b * BLOCK + i]], 1, **keywords)
            ending(Keys, Other, Counts, b)

    return main


@T.macro
def reads(Keys, Other, Counts, b):
    if Keys[0] > 99:
        Other[b] = Counts[0]


@T.macro
def stores(Keys, Other, Counts, b):
    if Keys[0] > 99:
        Counts[0] = 0


@T.macro
def uses_another_operator(Keys, Other, Counts, b):
    T.atomic_max(Counts[0], 0)


@T.macro
def uses_a_view(Keys, Other, Counts, b):
    T.atomic_add(T.view(Counts, (4, 4))[0, 0], 0)


@pytest.mark.parametrize("ending", [reads, stores, uses_another_operator, uses_a_view])
def test_a_destination_with_another_use_keeps_plain_atomics(run, ending):
    assert not count(run, with_ending(ending), 16)


def test_a_destination_that_may_be_aliased_keeps_plain_atomics(run):
    memory, keys = np.ones(LENGTH + 8, np.int32), keys_of("uniform", 8)
    keys[keys >= 8] = -1
    assert not launch(run, scatter(16), np.where(keys >= 0, keys + 8, keys), memory[:LENGTH], memory[LENGTH - 8 :])
    assert memory[LENGTH:].tolist() == (counts_of(keys, 8) + 1).tolist()


@pytest.mark.parametrize("op", [AtomicOp.ADD, AtomicOp.MAX])
def test_system_scope_is_never_rewritten(run, op):
    keys, cells = keys_of("skewed", 16), np.zeros(16, np.int32)
    assert not launch(run, scatter(16, op=op, scope="system"), keys, keys, cells)
    assert_folds(op, "int32", np.zeros(16, np.int32), keys, keys, cells)


def test_blocks_that_wait_for_each_other_are_never_merged(run):
    @T.macro
    def meet(Keys, Other, Counts, b):
        if T.get_thread_binding() == 0:
            T.atomic_add(Other[0], 1)
            while T.atomic_load(Other[0], memory_order="relaxed") <= T.ceildiv(LENGTH, BLOCK):
                pass

    assert MERGED not in count(run, with_ending(meet), 16)


@pytest.mark.parametrize("form", ["scattered", "one cell", "tickets"])
def test_no_barrier_is_added_where_threads_may_wait_at_a_named_one(run, target, form):
    if "hip" in target:
        pytest.skip("AMD has no named barriers")

    @T.prim_func
    def main(Keys: T.Tensor((512,), "int32"), Counts: T.Tensor((4,), "int32"), Slots: T.Tensor((512,), "int32")):
        with T.Kernel(1, threads=128):
            early = T.get_thread_binding() < 64
            if early:
                T.sync_threads(1, 128)
            for i in T.Parallel(512):
                if form == "tickets":
                    Slots[i] = T.atomic_add(Counts[Keys[i]], 1, return_prev=True)
                else:
                    T.atomic_add(Counts[0 if form == "one cell" else Keys[i]], 1)
            if not early:
                T.sync_threads(1, 128)

    keys, counts = keys_of("uniform", 4, 512) * (form != "one cell"), np.zeros(4, np.int32)
    assert launch(run, main, keys, counts, np.zeros(512, np.int32), pass_configs=MANUAL_BARRIERS) <= {COMBINED}
    assert counts.tolist() == counts_of(keys, 4).tolist()


def test_no_update_is_delayed_past_a_grid_sync(run):
    """A counting sort. Each table is updated on one side of the sync and read on the other."""

    @T.prim_func
    def main(
        Keys: T.Tensor((5120,), "int32"),
        Counts: T.Tensor((8,), "int32"),
        Top: T.Tensor((1,), "int32"),
        Fill: T.Tensor((8,), "int32"),
        Sorted: T.Tensor((5120,), "int32"),
    ):
        with T.Kernel(10, threads=THREADS) as b:
            keys, starts = T.alloc_fragment((BLOCK,), "int32"), T.alloc_shared((8,), "int32")
            T.copy(Keys[b * BLOCK], keys)
            for i in T.Parallel(BLOCK):
                T.atomic_add(Counts[keys[i]], 1)
                T.atomic_max(Top[0], b * BLOCK + i)
            T.sync_grid()
            T.copy(Counts, starts)
            T.cumsum(starts, dim=0)
            for i in T.Parallel(BLOCK):
                rank = T.atomic_add(Fill[keys[i]], 1, return_prev=True)
                Sorted[starts[keys[i]] - 1 - rank] = keys[i] + Top[0]

    keys, (counts, fill), result = keys_of("skewed", 8, 5120), np.zeros((2, 8), np.int32), np.zeros(5120, np.int32)
    assert launch(run, main, keys, counts, np.zeros(1, np.int32), fill, result) >= {FOLDED, GATHERED, MERGED, RESERVED}
    assert result.tolist() == (np.sort(keys) + 5119).tolist()


def test_threads_that_return_early_miss_no_flush(run):
    @T.prim_func
    def main(Keys: T.Tensor((LENGTH,), "int32"), Ones: T.Tensor((LENGTH,), "int32"), Counts: T.Tensor((4,), "int32")):
        with T.Kernel(T.ceildiv(LENGTH, THREADS), threads=THREADS) as b:
            at = b * THREADS + T.get_thread_binding()
            if Ones[at] == 0:
                T.thread_return()
            T.atomic_add(Counts[Keys[at]], 1)

    assert not count(run, main, 4)


def global_atomics(program, target):
    """The order and operation of each, and each barrier, as they stand in the assembly."""
    assembly = ptx_of(program, target)
    found = re.findall(r"(?:red|atom)\.(\w+)\.gpu\.global\.(\w+)|(bar)(?:rier)?\.sync", assembly)
    return [" ".join(filter(None, parts)) for parts in found]


def test_a_later_release_covers_the_flush(run, target):
    @T.macro
    def announce(Keys, Other, Counts, b):
        T.atomic_or(Other[b], 2, memory_order="release")

    assert count(run, with_ending(announce), 16) == {GATHERED}
    assert global_atomics(with_ending(announce), target)[-3:] == ["relaxed add", "bar", "release or"]


def test_no_update_is_delayed_past_a_release(run):
    @T.macro
    def announce_between(Keys, Other, Counts, b):
        T.atomic_or(Other[b], 2, memory_order="release")
        T.atomic_add(Counts[0], 0)

    assert not count(run, with_ending(announce_between), 16)


def test_a_gathered_update_keeps_its_order(run, target):
    assert count(run, scatter(16, memory_order="acq_rel"), 16, "skewed") == {GATHERED, MERGED}
    assert set(global_atomics(scatter(16, memory_order="acq_rel"), target)) == {"bar", "acq_rel add"}


def test_updates_that_order_other_writes_are_not_gathered(run):
    @T.macro
    def writes(Keys, Other, Counts, b):
        if T.get_thread_binding() == 0:
            Other[b] = 5

    assert not count(run, with_ending(writes, memory_order="acq_rel"), 16)


def dispatch(cells, dtype="int32", **keywords):
    @T.prim_func
    def main(
        Keys: T.Tensor((LENGTH,), "int32"),
        Sizes: T.Tensor((LENGTH,), dtype),
        Fill: T.Tensor((cells,), dtype),
        Starts: T.Tensor((LENGTH,), dtype),
    ):
        with T.Kernel(T.ceildiv(LENGTH, BLOCK), threads=THREADS) as b:
            for i in T.Parallel(BLOCK):
                at = b * BLOCK + i
                size = Sizes[at]
                if at < LENGTH:
                    if Keys[at] == 3:
                        Starts[at] = 99
                    else:
                        Starts[at] = T.atomic_add(Fill[Keys[at]], size, return_prev=True, **keywords) + size

    return main


def check_dispatch(run, program, cells, pattern="uniform", dtype="int32"):
    keys, sizes = keys_of(pattern, cells), (np.arange(LENGTH) % 4 - 1).astype(dtype)
    fill, ends = np.full(cells, 7, dtype), np.zeros(LENGTH, dtype)
    rewrites = launch(run, program, keys, sizes, fill, ends)
    stray = (keys < 0) | (keys >= cells)
    assert (ends[keys == 3] == 99).all() and (ends[stray] == sizes[stray]).all()
    for key in set(range(cells)) - {3}:
        mine = keys == key
        assert sorted([7, *ends[mine]]) == sorted([*(ends - sizes)[mine], fill[key]])
    return rewrites


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize(("cells", "expected"), [(64, {RESERVED}), (1000, set())])
def test_old_values_are_those_of_a_serial_order(run, pattern, cells, expected):
    assert check_dispatch(run, dispatch(cells), cells, pattern) == expected


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int64"])
def test_ranges_of_other_widths(run, dtype):
    assert check_dispatch(run, dispatch(20, dtype), 20, dtype=dtype) == {RESERVED}


@pytest.mark.parametrize("cells", [7, 256, 257])
def test_ranges_in_a_table_whose_size_is_known_only_at_launch(run, cells):
    assert check_dispatch(run, dispatch(T.dynamic("cells")), cells) == {RESERVED}


def test_blocks_reserve_together_where_the_grid_is_large(run):
    kernel = tilebridge.compile(dispatch(400))
    assert check_dispatch(run, dispatch(400), 400) == {RESERVED}  # One block's 512 points would be too few.
    assert "takes the points of several" in kernel.explain()


@pytest.mark.parametrize("options", [{}, {"pass_configs": MANUAL_BARRIERS}], ids=["automatic", "manual"])
def test_all_at_once_on_a_dynamic_grid_and_strided_tables(run, options):
    rows, length, height, width, pitch = map(T.dynamic, ("rows", "length", "height", "width", "pitch"))

    @T.prim_func
    def main(
        Keys: T.Tensor((rows, length), "int32"),
        Fill: T.StridedTensor((height, width), (pitch, 1), "int32"),
        Next: T.Tensor((1,), "int64"),
        Top: T.Tensor((height,), "float32"),
        Tickets: T.Tensor((2, rows, length), "int64"),
    ):
        with T.Kernel(T.ceildiv(length, 128), rows, threads=THREADS) as (x, y):
            for i in T.Parallel(128):
                at = x * 128 + i
                if at < length:
                    key = Keys[y, at]
                    Tickets[0, y, at] = T.atomic_add(Fill[key // 30, key % 30], 1, return_prev=True)
                    T.atomic_max(Top[key // 30], at)
                    Tickets[1, y, at] = T.atomic_add(Next[0], 1, return_prev=True)

    keys, tickets = keys_of("skewed", 900, 4900).reshape(7, 700), np.zeros((2, 7, 700), np.int64)
    fill, top = np.zeros((30, 40), np.int32), np.zeros(30, np.float32)
    rewrites = launch(run, main, keys, fill[:, :30], np.zeros(1, np.int64), top, tickets, **options)
    assert rewrites >= {RESERVED, GATHERED, MERGED}
    assert fill[:, :30].ravel().tolist() == counts_of(keys, 900).tolist() and not fill[:, 30:].any()
    assert all(sorted(tickets[0][keys == key]) == list(range((keys == key).sum())) for key in range(900))
    assert sorted(tickets[1].ravel()) == list(range(4900))
    assert top.tolist() == [np.nonzero(keys // 30 == row)[1].max(initial=0) for row in range(30)]


def test_points_that_wait_for_each_other_reserve_nothing(run):
    @T.prim_func
    def main(Next: T.Tensor((1,), "int32"), Serving: T.Tensor((1,), "int32"), Served: T.Tensor((64,), "int32")):
        with T.Kernel(2, threads=32) as b:
            for i in T.Parallel(32):
                ticket = T.atomic_add(Next[0], 1, return_prev=True)
                while T.atomic_load(Serving[0], memory_order="acquire") != ticket:
                    pass
                Served[ticket] = b * 32 + i
                T.atomic_store(Serving[0], ticket + 1, memory_order="release")

    served = np.zeros(64, np.int32)
    assert not launch(run, main, *np.zeros((2, 4), np.int32)[:, :1], served)
    assert sorted(served) == list(range(64))


def test_points_that_take_turns_at_their_threads_slot_reserve_nothing(run):
    @T.prim_func
    def main(Items: T.Tensor((BLOCK,), "int32"), Next: T.Tensor((1,), "int32"), Queue: T.Tensor((BLOCK,), "int32")):
        with T.Kernel(1, threads=THREADS):
            slots, thread = T.alloc_shared((THREADS,), "int32"), T.get_thread_binding()
            for i in T.Parallel(BLOCK):
                slots[thread] = Items[i]
                place = T.atomic_add(Next[0], 1, return_prev=True)
                Queue[place] = slots[thread]

    items, queue = np.arange(BLOCK, dtype=np.int32), np.zeros(BLOCK, np.int32)
    assert not launch(run, main, items, np.zeros(1, np.int32), queue)
    assert sorted(queue) == items.tolist()


def test_an_ordered_update_by_zero_is_sent_and_a_cell_with_no_update_is_left_alone():
    def atomics_sent(program, *arrays):
        profile = sim.Profile()
        with sim.configure(profile=profile):
            tilebridge.compile(program, target="sim:cuda:sm_90a")(*arrays)
        return sum(counts.global_bytes for span, counts in profile.lines.items() if "update(" in span.text) // 4

    keys, zeros = keys_of("equal", 16), np.zeros(LENGTH, np.int32)
    loaded, blocks = 2 * LENGTH, 3
    assert atomics_sent(scatter(16, memory_order="release"), keys, zeros, zeros[:16].copy()) % loaded == blocks
    assert atomics_sent(scatter(16), keys, zeros, zeros[:16].copy()) % loaded == 0


def test_a_reserved_range_keeps_its_order(run, target):
    assert check_dispatch(run, dispatch(8, memory_order="acq_rel"), 8) == {RESERVED}
    assert global_atomics(dispatch(8, memory_order="acq_rel"), target) == ["bar", "bar", "acq_rel add", "bar"]


def test_a_float_sum_whose_old_value_is_used_is_not_regrouped(run):
    assert not check_dispatch(run, dispatch(8, "float32"), 8, dtype="float32")


@pytest.mark.parametrize("per_thread", [False, True])
def test_tickets_are_distinct(run, per_thread):
    @T.prim_func
    def main(Keys: T.Tensor((LENGTH,), "int32"), Fill: T.Tensor((64,), "int32"), Slot: T.Tensor((LENGTH,), "int32")):
        block = THREADS if per_thread else BLOCK
        with T.Kernel(T.ceildiv(LENGTH, block), threads=THREADS) as b:
            for i in [T.get_thread_binding()] if per_thread else T.Parallel(block):
                if b * block + i < LENGTH:
                    Slot[b * block + i] = T.atomic_add(Fill[Keys[b * block + i]], 1, return_prev=True)

    keys, fill, slots = keys_of("skewed", 64), np.zeros(64, np.int32), np.zeros(LENGTH, np.int32)
    assert launch(run, main, keys, fill, slots) == {RESERVED}
    assert fill.tolist() == counts_of(keys, 64).tolist()
    assert all(sorted(slots[keys == key]) == list(range(fill[key])) for key in range(64))


@pytest.mark.parametrize(("op", "dtype"), OPERATIONS[::3], ids=lambda item: getattr(item, "value", item))
@pytest.mark.parametrize("kept", ["neither", "rows", "columns"])
def test_updates_of_one_address_are_folded(run, op, dtype, kept):
    update = getattr(T, f"atomic_{op.value}")

    def address(b, i, j):
        return {"neither": b * 0 + 5, "rows": b * 12 + i, "columns": j}[kept]

    @T.prim_func
    def main(X: T.Tensor((30, 20), dtype), Cells: T.Tensor((29,), dtype)):
        with T.Kernel(3, threads=THREADS) as b:
            for i, j in T.Parallel(12, 20):
                if b * 12 + i < 30:
                    update(Cells[address(b, i, j)], X[b * 12 + i, j])

    values, initial = operands(op, dtype, (30, 20), seed=1), operands(op, dtype, 29, seed=2)
    cells, (rows, columns) = initial.copy(), np.indices((30, 20))
    assert FOLDED in launch(run, main, values, cells)
    assert_folds(op, dtype, initial, address(rows // 12, rows % 12, columns), values, cells)


def rows_maximum(dtype, **keywords):
    @T.prim_func
    def main(Rows: T.Tensor((200, 128), dtype), Index: T.Tensor((200,), "int32"), Table: T.Tensor((40, 128), dtype)):
        with T.Kernel(13, threads=128) as b:
            for i, d in T.Parallel(16, 128):
                if b * 16 + i < 200:
                    T.atomic_max(Table[Index[b * 16 + i], d], Rows[b * 16 + i, d], **keywords)

    return main


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("order", "expected"), [("relaxed", {READ_FIRST}), ("release", set())])
def test_only_a_relaxed_maximum_is_skipped(run, dtype, order, expected):
    index, kind = keys_of("skewed", 40, 200), DTYPES[dtype].numpy
    rows, table = np.random.default_rng(0).normal(size=(200, 128)).astype(kind), np.full((40, 128), -np.inf, kind)
    assert launch(run, rows_maximum(dtype, memory_order=order), rows, index, table) == expected
    maxima = [functools.reduce(np.maximum, rows[index == row], np.full(128, -np.inf, kind)) for row in range(40)]
    assert (table == maxima).all()


@pytest.mark.parametrize("dtype", ["int32", "float32", "float64", "float16"])
def test_a_maximum_that_reads_first_replaces_a_nan(run, dtype):
    index, generator = keys_of("uniform", 40, 200), np.random.default_rng(0)
    choices = [-7, -1, 0, 2, *([np.nan, -np.nan, -np.inf] if "float" in dtype else [])]
    rows, table = (generator.choice(choices, (height, 128)).astype(dtype) for height in (200, 40))
    maxima = [functools.reduce(np.fmax, rows[index == row], table[row].copy()) for row in range(40)]
    assert launch(run, rows_maximum(dtype), rows, index, table) == {READ_FIRST}
    np.testing.assert_array_equal(table, maxima)


@pytest.mark.parametrize("lanes", [32, 64])
def test_lanes_combine_only_where_their_whole_wave_takes_a_branch(lanes):
    @T.prim_func
    def main(Keys: T.Tensor((256,), "int32"), Counts: T.Tensor((10**6,), "int32")):
        with T.Kernel(1, threads=256):
            t = T.get_thread_binding()
            if t < 170:  # noqa: SIM102  (the branches must nest)
                if Keys[t] != 0:
                    T.atomic_add(Counts[Keys[t]], t)

    keys, counts, profile = np.full(256, 5, np.int32), np.zeros(10**6, np.int32), sim.Profile()
    keys[40] = 0
    with sim.configure(profile=profile):
        run_on(main, keys, counts, lanes=lanes, atomics=ADDS, shuffles=(ShuffleRule({ShuffleMode.INDEX}),))
    assert counts[5] == counts.sum() == sum(range(170)) - 40
    assert sum(each.atomics for each in profile.lines.values()) == {32: 4 + 31 + 10, 64: 63 + 1 + 42}[lanes]


def test_far_fewer_bytes_go_to_global_memory():
    def sent(bins, pattern, **keywords):
        profile, keys = sim.Profile(), keys_of(pattern, bins)
        with sim.configure(profile=profile):
            kernel = tilebridge.compile(scatter(bins, **keywords), target="sim:cuda:sm_90a")
            kernel(keys, keys + 1, np.zeros(bins, np.int32))
        return sum(counts.global_bytes for counts in profile.lines.values()) - 2 * keys.nbytes

    assert sent(16, "equal", scope="system") == 4 * LENGTH
    assert sent(16, "distinct") == 4 * 16 * 3
    assert sent(10**6, "equal") < 4 * LENGTH / 25
