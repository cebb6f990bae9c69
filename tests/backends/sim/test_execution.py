"""Values that thread-level kernels compute, whatever the schedule."""

import numpy as np
import pytest

from tests.backends.sim.bench import HOPPER, WIDE, Bench, at, atomic, flat, issue, loop, spin, store
from tilebridge.backends import sim
from tilebridge.core.errors import ArgumentError, UnsupportedError
from tilebridge.core.ir import (
    TRUE,
    AtomicOp,
    Barrier,
    Break,
    Buffer,
    Continue,
    For,
    If,
    Instruction,
    Let,
    Move,
    Order,
    Print,
    Return,
    Run,
    Shuffle,
    ShuffleMode,
    Space,
    Var,
    WaveBarrier,
    While,
    cast,
    const,
    index,
    select,
)
from tilebridge.core.ir.dtypes import DTYPES, float32, int32, uint32, uint64
from tilebridge.core.ir.foreign import Foreign
from tilebridge.plugins.simulation import Model, Pieces, Queue, UseBeforeWait

seeds = pytest.mark.parametrize("seed", [0, 1, 2])


def test_masked_vectors_across_batches():
    bench, data = Bench(64, 40), np.arange(10000, dtype=np.float32)
    source, dest, registers = bench.tensor(data), bench.zeros(10240, np.float32), bench.local(4, "float32")
    start = (bench.b * 64 + bench.t) * 4
    load = Move(Run(registers, const(0), 4), Run(source, start, 4), start < 10000)
    add = loop(4, lambda i: store(registers, i, registers[i] + 1.0))
    bench.run(load, add, Move(Run(dest, start, 4), Run(registers, const(0), 4)), resident_threads=448)
    np.testing.assert_array_equal(bench[dest], np.append(data, np.zeros(240)) + 1)


def test_guards_keep_loads_from_the_lanes_that_do_not_take_them():
    bench = Bench()
    short, out, t = bench.tensor(np.arange(5, dtype=np.int32)), bench.zeros(96), bench.t
    bench.run(
        store(out, t, select(t < 5, short[t], -1)),
        store(out, t + 32, (t < 5) & (short[t] > 2)),
        store(out, t + 64, (t >= 5) | (short[t] > 2)),
    )
    lanes = np.arange(32)
    expected = [np.where(lanes < 5, lanes, -1), (lanes > 2) & (lanes < 5), lanes > 2]
    np.testing.assert_array_equal(bench[out], np.concatenate(expected))


@pytest.mark.parametrize("space", ["local", "shared", "global"])
def test_iterations_that_depend_on_each_other_run_in_order(space):
    bench = Bench()
    out = bench.zeros(32 * 8)
    sums = {"local": bench.local(8), "shared": bench.shared(256), "global": out}[space]
    base = 0 if space == "local" else bench.t * 8
    bench.run(
        loop(8, lambda i: store(sums, base + i, i + bench.t)),
        loop(7, lambda i: store(sums, base + i + 1, sums[base + i] + sums[base + i + 1])),
        loop(8, lambda i: store(out, bench.t * 8 + i, sums[base + i])),
    )
    np.testing.assert_array_equal(bench[out].reshape(32, 8), np.add.outer(np.arange(32), np.arange(8)).cumsum(axis=1))


def test_overlapping_tensors_give_the_sequential_result():
    bench, data = Bench(1), np.ones(9, np.int32)
    source, dest = bench.tensor(data[:8]), bench.tensor(data[1:])
    bench.run(loop(8, lambda i: store(dest, i, source[i] * 2)))
    np.testing.assert_array_equal(data, 2 ** np.arange(9))


@seeds
def test_divergent_loops_with_break_continue_and_return(seed):
    bench = Bench(70, 2)
    out, total, t, i = bench.zeros(140), bench.local(1), bench.t, Var.below("i", 70)
    body = [If((i % 3).equals(1), (Continue(),)), If(total[0] > 100, (Break(),)), store(total, 0, index(total[0]) + i)]
    leave = If((t % 7).equals(0), (Return(),))
    bench.run(
        store(total, 0, 1), For(i, t, flat(body)), leave, Barrier(), store(out, bench.b * 70 + t, total[0]), seed=seed
    )

    def expected(thread):
        total = 1
        for step in range(thread):
            total += step if step % 3 != 1 and total <= 100 else 0
        return total if thread % 7 else 0

    assert bench[out].tolist() == [expected(thread) for thread in range(70)] * 2


def test_a_use_means_the_nearest_binding():
    bench, x = Bench(), Var("x")
    out = bench.zeros(96)
    inner = loop(2, lambda i: [store(out, bench.t, x), Let(x, x + 100), Barrier(), store(out, bench.t + 32, x)])
    bench.run(Let(x, bench.t), inner, store(out, bench.t + 64, x))
    assert bench[out].tolist() == [*range(32), *range(100, 132), *range(32)]


@pytest.mark.parametrize("target", [HOPPER, WIDE], ids=["32", "64"])
@pytest.mark.parametrize("mode", [mode for mode in ShuffleMode if mode is not ShuffleMode.BALLOT])
@pytest.mark.parametrize("width", [8, 32])
def test_shuffles(target, mode, width):
    bench, got = Bench(128, 2, target), Var("got")
    out, own = bench.zeros(256), bench.b * 128 + bench.t
    bench.run(Shuffle(got, mode, own, const(3 if mode is not ShuffleMode.XOR else 9), width), store(out, own, got))
    lane = np.arange(256)
    first = lane // width * width
    source = {"index": first + 3, "xor": lane ^ 9, "up": lane - 3, "down": lane + 3}[mode.value]
    inside = (source < first + width) & ((source >= first) | (mode is ShuffleMode.XOR))
    np.testing.assert_array_equal(bench[out], np.where(inside, source, lane))


@pytest.mark.parametrize("target", [HOPPER, WIDE], ids=["32", "64"])
def test_a_ballot_covers_32_lanes(target):
    bench, got = Bench(64, 1, target), Var("got", uint32)
    out, votes = bench.zeros(64), cast((bench.t % 31).equals(2), uint32)
    bench.run(Shuffle(got, ShuffleMode.BALLOT, votes, const(0), 32), store(out, bench.t, cast(got, int32)))
    assert bench[out].tolist() == [1 << 2] * 32 + [1 << 1] * 32


def test_halves_of_a_wave_shuffle_apart():
    bench, got = Bench(), Var("got")
    out, t = bench.zeros(32), bench.t
    halves = [
        (Shuffle(got, ShuffleMode.INDEX, t, const(lane), 32, const(mask, uint64)), store(out, t, got))
        for lane, mask in ((2, 0xFFFF), (20, 0xFFFF0000))
    ]
    assert bench.run(If(t < 16, *halves))[out].tolist() == [2] * 16 + [20] * 16


@seeds
@pytest.mark.parametrize(
    ("op", "dtype"),
    [
        ("add", "int8"),
        ("add", "float32"),
        ("add", "bfloat16"),
        ("max", "float16"),
        ("xor", "uint64"),
        ("exchange", "int32"),
    ],
)
@pytest.mark.parametrize("bins", [1, 100])
def test_atomics_happen_in_some_serial_order(op, dtype, bins, seed):
    bench, generator, old = Bench(96, 3), np.random.default_rng(0), Var("old", DTYPES[dtype])
    keys, values = generator.integers(0, bins, 288), generator.integers(1, 100, 288).astype(old.dtype.numpy)
    cells, olds, own = bench.zeros(bins, values.dtype), bench.zeros(288, values.dtype), bench.b * 96 + bench.t
    update = atomic(AtomicOp(op), cells, bench.tensor(keys)[own], bench.tensor(values)[own], result=old)
    bench.run(update, store(olds, own, old), seed=seed)
    combine = {"add": np.add, "max": np.maximum, "xor": np.bitwise_xor, "exchange": lambda _, new: new}[op]
    for key in range(bins):
        found = bench[olds][keys == key]
        left = combine(found, values[keys == key])
        assert sorted([*found, bench[cells][key]]) == sorted([0, *left])


def test_seeds_give_different_orders_and_one_seed_the_same():
    def tickets(seed):
        bench, old = Bench(64, 2), Var("old", int32)
        out = bench.zeros(128)
        take = atomic(AtomicOp.ADD, bench.zeros(1), 0, 1, result=old)
        return bench.run(take, store(out, bench.b * 64 + bench.t, old), seed=seed)[out].tolist()

    assert tickets(1) == tickets(1) != tickets(2)
    assert sorted(tickets(2)) == list(range(128))


def test_a_masked_atomic_touches_nothing_and_gives_zero():
    bench, old = Bench(), Var("old", int32)
    cells, out = bench.tensor(np.full(4, 7, np.int32)), bench.zeros(32)
    bench.run(atomic(AtomicOp.ADD, cells, bench.t, 1, result=old, mask=bench.t < 3), store(out, bench.t, old))
    assert (bench[cells].tolist(), bench[out].tolist()) == ([8, 8, 8, 7], [7] * 3 + [0] * 29)


def test_a_word_wide_swap_leaves_its_neighbour_to_others():
    bench = Bench(2)
    halves = bench.tensor(np.zeros(4, np.uint16)[:3])
    words = Buffer.dense("words", uint32, Space.GLOBAL, [2], base=halves)
    swaps = [atomic(AtomicOp.CAS, words, word, 5, expected=0) for word in (0, 1)]
    bench.run(If(bench.t.equals(0), flat(swaps)), If(bench.t.equals(1), (store(halves, 1, 9),)), seed=0)
    assert bench[halves].tolist() == [5, 9, 5]


@seeds
@pytest.mark.parametrize("threads", [1, 40])
def test_a_spin_lock_among_lanes_and_blocks(seed, threads):
    bench, old = Bench(threads, 5), Var("old", int32)
    lock, count = bench.zeros(1), bench.zeros(1)
    attempt = atomic(AtomicOp.CAS, lock, 0, 1, expected=0, result=old, order=Order.ACQUIRE)
    take = While(TRUE, (attempt, If(old.equals(0), (Break(),))))
    give = atomic(AtomicOp.STORE, lock, 0, 0, order=Order.RELEASE)
    assert (
        bench.run(take, store(count, 0, count[0] + 1), give, seed=seed, resident_threads=120)[count][0] == 5 * threads
    )


@seeds
@pytest.mark.parametrize("direction", [1, -1])
def test_a_chain_of_flags_between_blocks(seed, direction):
    bench = Bench(64, 9)
    flags, sums, t = bench.zeros(9), bench.zeros(9 * 64), bench.t
    rank = bench.b if direction == 1 else 8 - bench.b
    wait = If((rank > 0) & t.equals(0), (spin(flags, rank - 1, 1, order=Order.ACQUIRE),))
    add = store(sums, rank * 64 + t, select(rank > 0, sums[rank * 64 - 1 - t], 0) + 1)
    signal = If(t.equals(5), (atomic(AtomicOp.STORE, flags, rank, 1, order=Order.RELEASE),))
    bench.run(wait, Barrier(), add, Barrier(), signal, seed=seed, resident_threads=256 if direction == 1 else 1024)
    np.testing.assert_array_equal(bench[sums], np.repeat(np.arange(1, 10), 64))


def test_an_element_beyond_32_bits():
    bench, huge = Bench(1), np.zeros(3 << 30, np.int8)
    tensor = bench.tensor(huge)
    bench.run(store(tensor, 5, 1), store(tensor, 2147483653, tensor[5] + 6))
    assert (huge[2147483653], huge[5]) == (7, 1)


def test_print_keeps_text_as_text(capsys):
    bench = Bench(4)
    bench.run(If(bench.t >= 2, (Print(('100% "', bench.t, " ", cast(bench.t, float32) * 0.25, " ", bench.t < 3)),)))
    assert capsys.readouterr().out == '100% "2 0.5 True\n100% "3 0.75 False\n'


def test_the_profile_counts_each_line():
    bench, profile = Bench(64, 2), sim.Profile()
    data, bins, tile, registers = bench.zeros(4096), bench.zeros(4), bench.shared(2048), bench.local(4)
    t = bench.t
    body = [
        loop(2, lambda i: store(registers, i, data[t + 64 * i])),
        store(registers, 0, data[t * 8]),
        store(tile, t * 32, 1),
        [Barrier(), store(tile, t * 31, 1), Barrier()],
        store(registers, 0, tile[0]),
        atomic(AtomicOp.ADD, bins, t % 4, 1),
        [Barrier(), Move(Run(tile, t * 4, 4), Run(registers, const(0), 4)), Barrier()],
        Move(Run(tile, t * 8, 4), Run(registers, const(0), 4)),
    ]
    bench.run([at(line, stmt) for line, part in enumerate(body, 1) for stmt in flat([part])], profile=profile)
    counts = {span.line: counts for span, counts in profile.lines.items()}
    assert [(counts[line].global_bytes, counts[line].coalescing) for line in (1, 2)] == [(1024, 1.0), (512, 0.125)]
    assert [counts[line].bank_conflicts for line in (3, 4, 5, 7, 8)] == [4 * 31, 0, 0, 0, 4 * 4]
    assert (counts[6].atomics, counts[6].atomic_collisions) == (128, 4 * 28)
    assert str(profile).splitlines()[2].split() == ["512", "12%", "0", "0", "kernel.py:2"]


def test_an_instruction_without_a_model_is_refused():
    class Strange(Instruction):
        pass

    with pytest.raises(UnsupportedError, match="Strange"):
        Bench().run(issue(Strange()))


@pytest.mark.parametrize(
    "settings", [{"sead": 1}, {"seed": -1}, {"step_limit": "many"}, {"profile": True}, {"checks": "no"}]
)
def test_bad_settings_are_refused(settings):
    with pytest.raises(ArgumentError, match=next(iter(settings))):
        Bench().run(**settings)


def test_vendor_code_is_refused():
    with pytest.raises(UnsupportedError, match="inline assembly"):
        Bench().run(Foreign((), "nanosleep.u32 1;", (), (), pure=False))


def test_a_strangers_model_on_64_lanes_inherits_the_checks():
    """A load straight to shared memory, whose lanes land one after another, and a wait that counts such loads."""

    class DirectLoad(Instruction):
        pass

    class Wait(Instruction):
        pass

    counter = Queue("loads")

    def direct_load(threads, _, dest, source):
        data = threads.read(Pieces(source.buffer, threads.lanes, source.address, 4), counter)
        threads.write(Pieces(dest.buffer, threads.lanes, dest.address + threads.thread % 64 * 4, 4), data, counter)
        threads.commit(counter)

    models = {DirectLoad: Model(direct_load, together=64), Wait: Model(lambda threads, _: threads.wait(counter, 0))}
    bench = Bench(128, 2, WIDE)
    source, out, tile, t = bench.tensor(np.arange(128, dtype=np.int32)), bench.zeros(256), bench.shared(128), bench.t
    load, use = (
        issue(DirectLoad(), Run(tile, bench.wave * 64), Run(source, t)),
        store(out, bench.b * 128 + t, tile[t ^ 63]),
    )
    sim.run(bench.kernel(load, issue(Wait()), WaveBarrier(), use), WIDE, bench.arrays, models)
    np.testing.assert_array_equal(bench[out], np.arange(256) % 128 ^ 63)
    with pytest.raises(UseBeforeWait):
        sim.run(bench.kernel(load, WaveBarrier(), use), WIDE, bench.arrays, models)
