"""Random kernels, against plain implementations that go thread by thread."""

import dataclasses
import itertools

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.backends.sim.bench import HOPPER, Bench, atomic, loop, store
from tilebridge.core.ir import AtomicOp, Barrier, If, Move, Run, WaveBarrier, const
from tilebridge.plugins.simulation import DataRace

LANES, WAVES, CELLS = 2, 3, 16
THREADS = LANES * WAVES
NARROW = dataclasses.replace(HOPPER, lanes=LANES)
seeded = settings(derandomize=True, deadline=None, max_examples=300, database=None)

accesses = st.tuples(
    st.sampled_from(["read", "read", "write", "add"]),
    st.sampled_from([1, 1, 2, 4]),
    st.dictionaries(st.integers(0, THREADS - 1), st.integers(0, CELLS - 1), min_size=1, max_size=3),
)
meetings = st.tuples(st.sampled_from(["block", "wave", "named"]), st.sets(st.integers(0, WAVES - 1), min_size=1))


def has_race(steps):
    """`before[thread]` has the numbers of the accesses that happen before the thread's next."""
    made, before = [], [set() for _ in range(THREADS)]
    for kind, *details in steps:
        if kind in ("block", "wave", "named"):
            waves = {"block": [range(WAVES)], "named": [details[0]], "wave": [[wave] for wave in details[0]]}[kind]
            for group in waves:
                threads = [thread for thread in range(THREADS) if thread // LANES in group]
                seen = set().union(*(before[thread] for thread in threads))
                for thread in threads:
                    before[thread] = set(seen)
            continue
        width, places = details
        for thread, place in places.items():
            cells = set(range(place // width * width, place // width * width + width))
            for number, (other, theirs) in enumerate(made):
                if number not in before[thread] and cells & theirs and (kind != other or kind == "write"):
                    return True
            before[thread].add(len(made))
            made.append((kind, cells))
    return False


def statement(bench, memory, number, kind, *details):
    t = bench.t
    if kind == "block":
        return Barrier()
    if kind in ("wave", "named"):
        taking_part = bench.tensor(np.isin(np.arange(WAVES), list(details[0])))[t // LANES]
        return If(taking_part, (WaveBarrier() if kind == "wave" else Barrier(number % 16, LANES * len(details[0])),))
    width, places = details
    place = bench.tensor(np.array([places.get(thread, -1) for thread in range(THREADS)]))[t]
    registers = bench.local(width)
    near, far = Run(registers, const(0), width), Run(memory, place // width * width, width)
    if kind == "add":
        return atomic(AtomicOp.ADD, memory, far.offset, *[1 << 20] * width, mask=place >= 0)
    unique = loop(width, lambda i: store(registers, i, 1 + number * THREADS + t))
    return [unique, Move(far, near, place >= 0)] if kind == "write" else Move(near, far, place >= 0)


@seeded
@given(st.lists(accesses | meetings, max_size=16), st.booleans(), st.integers(0, 2))
def test_a_race_is_reported_exactly_when_there_is_one(steps, shared, seed):
    bench = Bench(THREADS, 1, NARROW)
    memory = bench.shared(CELLS) if shared else bench.zeros(CELLS)
    clear = [If(bench.t.equals(0), (Move(Run(memory, const(0), CELLS), Run(bench.local(CELLS), const(0), CELLS)),))]
    # A step that makes a race is tried and then left out, so that long runs without one are common too.
    safe = []
    for step in steps:
        if has_race([*safe, step]):
            assert raises_race(bench, memory, clear, [*safe, step], seed)
        else:
            safe.append(step)
    assert not raises_race(bench, memory, clear, safe, seed)


def raises_race(bench, memory, clear, steps, seed):
    try:
        bench.run(clear, Barrier(), [statement(bench, memory, n, *step) for n, step in enumerate(steps)], seed=seed)
    except DataRace:
        return True
    return False


indices = st.tuples(*[st.integers(0, 4)] * 3, st.sampled_from([3, 8, 64]))


@seeded
@given(st.lists(st.tuples(indices, indices), min_size=1, max_size=2))
def test_loops_run_side_by_side_only_where_that_changes_nothing(assignments):
    def position(form, i, j):
        return (i * form[0] + j * form[1] + form[2]) % form[3]

    bench, expected = Bench(2), list(range(64))
    registers, out = bench.local(64), bench.zeros(128)

    def body(i, j):
        return [store(registers, position(to, i, j), registers[position(of, i, j)] * 3 + 1) for to, of in assignments]

    bench.run(
        loop(64, lambda i: store(registers, i, i)),
        loop(3, lambda i: loop(4, lambda j: body(i, j))),
        loop(64, lambda i: store(out, bench.t * 64 + i, registers[i])),
    )
    for i, j, (to, of) in itertools.product(range(3), range(4), assignments):
        expected[position(to, i, j)] = expected[position(of, i, j)] * 3 + 1
    np.testing.assert_array_equal(bench[out], np.array(expected * 2).astype(np.int32))
