"""Each check has a kernel that trips it, and a twin that differs in one thing and does not.

A kernel takes `faulty`, and gives its bench and body. The statements that the fault must name are at lines 1 and 2.
"""

import numpy as np
import pytest

from tests.backends.cuda.models import cases
from tests.backends.sim.bench import WIDE, Bench, at, atomic, flat, issue, lines, loop, spin, store
from tilebridge.backends.cuda import instructions as ptx
from tilebridge.core.ir import (
    TRUE,
    Assert,
    AtomicOp,
    Barrier,
    If,
    Move,
    Order,
    Return,
    Run,
    Scope,
    Shuffle,
    ShuffleMode,
    ThreadGroup,
    Var,
    WaveBarrier,
    While,
    address,
    const,
    index,
)
from tilebridge.core.ir.dtypes import float16, int32, uint64
from tilebridge.plugins import simulation as faults

KERNELS = []


def trips(fault, named=(1, 2), **parameters):
    def register(kernel):
        name = "-".join([kernel.__name__, *map(str, parameters.values())])
        KERNELS.append(pytest.param(lambda faulty: kernel(faulty, **parameters), fault, set(named), id=name))
        return kernel

    return register


def only(thread, *body):
    return ThreadGroup(thread, 1, flat(body))


def run(buffer, offset=0, count=1):
    return Run(buffer, index(offset), count)


def read(bench, buffer, position):
    return store(bench.local(1, buffer.dtype.name), 0, buffer[position])


@trips(faults.DataRace, space="shared")
@trips(faults.DataRace, space="global")
def read_after_write(faulty, space):
    bench = Bench(64, 1)
    tile, t = bench.shared(64) if space == "shared" else bench.zeros(64), bench.t
    return bench, [at(1, store(tile, t, t)), not faulty and Barrier(), at(2, read(bench, tile, t ^ 1))]


@trips(faults.DataRace)
def write_after_the_read_of_one_of_many(faulty):
    """Of three waves that read a cell, the middle one is left out of the barrier."""
    bench = Bench(96, 3)
    tile, t = bench.shared(1), bench.t
    meet = If((t // 32).equals(1), (), (Barrier(1, 64),)) if faulty else Barrier(1, 96)
    return bench, [
        only(0, store(tile, 0, 1)),
        Barrier(),
        at(1, read(bench, tile, 0)),
        meet,
        only(0, at(2, store(tile, 0, 2))),
    ]


@trips(faults.DataRace, named=(1,))
def different_values_at_once(faulty):
    bench = Bench()
    tile = bench.shared(1)
    return bench, [at(1, store(tile, 0, bench.t // 31 if faulty else 4)), read(bench, tile, 0)]


@trips(faults.DataRace)
def different_values_from_blocks_of_different_batches(faulty):
    bench = Bench(1024, 33)
    out = bench.zeros(1)
    first, last = at(1, store(out, 0, 4)), at(2, store(out, 0, 4 + faulty))
    return bench, [If(bench.b.equals(0), (first,)), If(bench.b.equals(32), (last, read(bench, out, 0)))]


@trips(faults.DataRace)
def overwriting_what_several_stored(faulty):
    bench = Bench(64)
    tile = bench.shared(1)
    return bench, [at(1, store(tile, 0, 4)), WaveBarrier() if faulty else Barrier(), only(63, at(2, store(tile, 0, 5)))]


@trips(faults.DataRace)
def vector_over_a_neighbours_element(faulty):
    bench = Bench(2)
    out, registers = bench.zeros(16, np.int8), bench.local(8, "int8")
    write = at(1, Move(run(out, 0, 8), run(registers, 0, 8)))
    return bench, [only(0, write), only(1, at(2, read(bench, out, 8 - faulty)))]


@trips(faults.DataRace)
def wave_barrier_between_waves(faulty):
    bench = Bench(64) if faulty else Bench(64, target=WIDE)
    tile, t = bench.shared(64), bench.t
    return bench, [at(1, store(tile, t, t)), WaveBarrier(), at(2, read(bench, tile, 63 - t))]


@trips(faults.DataRace)
def wave_barrier_of_half_a_wave(faulty):
    bench = Bench()
    tile, t = bench.shared(32), bench.t
    halves = If(t < 16, (WaveBarrier(const(0xFFFF, uint64)),), (WaveBarrier(const(0xFFFF0000, uint64)),))
    both = If(t < 16, (WaveBarrier(),), (WaveBarrier(),))
    return bench, [at(1, store(tile, t, t)), halves if faulty else both, at(2, read(bench, tile, 31 - t))]


@trips(faults.DataRace)
def arriving_without_waiting(faulty):
    bench = Bench(64)
    tile, t = bench.shared(32), bench.t
    writer = ThreadGroup(0, 32, (at(1, store(tile, t % 32, t)), Barrier(3, 64, waits=faulty)))
    reader = ThreadGroup(32, 32, (Barrier(3, 64, waits=not faulty), at(2, read(bench, tile, t % 32))))
    return bench, [store(tile, t % 32, 0), Barrier(), writer, reader]


@trips(faults.DataRace, weak="release")
@trips(faults.DataRace, weak="acquire")
@trips(faults.DataRace, weak="barrier")
def message_passing(faulty, weak):
    bench = Bench(32, 2)
    data, flag, weak = bench.zeros(32), bench.zeros(1), faulty and weak
    signal = atomic(AtomicOp.ADD, flag, 0, 1, order=Order.RELAXED if weak == "release" else Order.RELEASE)
    wait = spin(flag, 0, 1, order=Order.RELAXED if weak == "acquire" else Order.ACQUIRE)
    sender = [at(1, store(data, bench.t, 1)), weak != "barrier" and Barrier(), only(0, signal)]
    return bench, [If(bench.b.equals(1), flat(sender), (wait, at(2, read(bench, data, 31 - bench.t))))]


@trips(faults.DataRace)
def acquiring_after_a_relaxed_spin(faulty):
    bench = Bench(1, 2)
    data, flag = bench.zeros(1), bench.zeros(1)
    sender = at(1, store(data, 0, 1)), atomic(AtomicOp.STORE, flag, 0, 1, order=Order.RELEASE)
    acquire = atomic(AtomicOp.ADD, flag, 0, 0, order=Order.RELEASE if faulty else Order.ACQUIRE)
    receiver = spin(flag, 0, 1), acquire, at(2, read(bench, data, 0))
    return bench, [If(bench.b.equals(1), sender, receiver)]


@trips(faults.DataRace)
def only_the_last_block_may_read_all(faulty):
    bench, ticket = Bench(1, 6), Var("ticket", int32)
    parts, count = bench.zeros(6), bench.zeros(1)
    take = atomic(AtomicOp.ADD, count, 0, 1, result=ticket, order=Order.ACQ_REL)
    gather = loop(6, lambda i: at(2, read(bench, parts, i)))
    return bench, [at(1, store(parts, bench.b, 1)), take, If(ticket.equals(5 - faulty), (gather,))]


@trips(faults.DataRace, apart=True)
@trips(faults.DataRace, named=(1,), apart=False)
def block_scope_between_blocks(faulty, apart):
    bench = Bench(32, 2)
    add = atomic(AtomicOp.ADD, bench.zeros(1), 0, 1, scope=Scope.BLOCK if faulty else Scope.DEVICE)
    return bench, [If(bench.b.equals(0), (at(1, add),), (at(2, add),)) if apart else at(1, add)]


@trips(faults.DataRace, first="atomic")
@trips(faults.DataRace, first="plain")
def atomic_and_plain(faulty, first):
    bench = Bench(64)
    bins = bench.shared(1)
    pair = [atomic(AtomicOp.ADD, bins, 0, 1), read(bench, bins, 0)][:: 1 if first == "atomic" else -1]
    return bench, [store(bins, 0, 0), Barrier(), at(1, pair[0]), not faulty and Barrier(), at(2, pair[1])]


@trips(faults.DataRace)
def one_reader_among_many_misses_an_atomic(faulty):
    bench = Bench(96)
    cell, t = bench.zeros(1), bench.t
    meet = If((t // 32).equals(1), (), (Barrier(1, 64),)) if faulty else Barrier(1, 96)
    return bench, [only(0, at(1, atomic(AtomicOp.ADD, cell, 0, 1))), meet, at(2, read(bench, cell, 0))]


@trips(faults.UninitializedRead, named=(1,))
def uninitialised_shared_memory(faulty):
    bench = Bench()
    tile, t = bench.shared(32), bench.t
    return bench, [If(t < 32 - faulty, (store(tile, t, t),)), Barrier(), at(1, read(bench, tile, 31 - t))]


@trips(faults.OutOfBounds, named=(1,), space="global")
@trips(faults.OutOfBounds, named=(1,), space="shared")
@trips(faults.OutOfBounds, named=(1,), space="local")
def past_the_end(faulty, space):
    bench = Bench()
    buffer = {"global": bench.zeros, "shared": bench.shared, "local": bench.local}[space](32)
    bench.shared(8)
    return bench, [at(1, store(buffer, bench.t + int(faulty), 1))]


@trips(faults.OutOfBounds, named=(1,))
def before_the_start(faulty):
    bench = Bench()
    return bench, [at(1, read(bench, bench.zeros(32), bench.t - int(faulty)))]


@trips(faults.MisalignedAccess, named=(1,))
def misaligned_tensor(faulty):
    bench = Bench(1)
    source = bench.tensor(np.zeros(8, np.int32)[3 if faulty else 4 :])
    return bench, [at(1, Move(run(bench.local(4), 0, 4), run(source, 0, 4)))]


@trips(faults.DivergentBarrier, split=16)
@trips(faults.DivergentBarrier, split=32)
def barrier_in_a_branch(faulty, split):
    bench = Bench(64, 2)
    return bench, [If(bench.t < split if faulty else bench.b < 1, (at(1, Barrier()),)), at(2, Barrier())]


@trips(faults.DivergentBarrier, named=(1,), split=5, shuffles=False)
@trips(faults.DivergentBarrier, named=(1,), split=32, shuffles=False)
@trips(faults.AbsentLane, named=(1,), split=16, shuffles=True)
def passed_by_on_the_way_to_the_end(faulty, split, shuffles):
    bench = Bench(64, 2)
    meet = at(1, Shuffle(Var("got"), ShuffleMode.XOR, bench.t, const(1), 32) if shuffles else Barrier())
    leave = not faulty and If(bench.t >= split, (Return(),))
    return bench, [leave, If(bench.t < split, (meet,)), store(bench.zeros(64), bench.t, 1)]


@trips(faults.DataRace)
def the_same_value_again(faulty):
    """Thread 0 stores twice, and thread 1 once in between."""
    bench = Bench(2)
    cell = bench.zeros(1)
    return bench, [
        only(0, at(1, store(cell, 0, 1))),
        only(1, at(1, store(cell, 0, 1))),
        only(0, at(1, store(cell, 0, 1)), at(2, store(cell, 0, 1 + faulty))),
    ]


@trips(faults.Deadlock, named=(1,))
def barrier_of_the_whole_grid(faulty):
    """An H100 holds 264 such blocks."""
    bench = Bench(1024, 264 + faulty)
    count = bench.zeros(1)
    arrive = atomic(AtomicOp.ADD, count, 0, 1, order=Order.RELEASE)
    return bench, [only(0, arrive, at(1, spin(count, 0, bench.blocks, order=Order.ACQUIRE)))]


@trips(faults.DivergentBarrier, named=(1,))
def collective_without_the_whole_warpgroup(faulty):
    return Bench(256), [ThreadGroup(128, 96 if faulty else 128, (at(1, issue(ptx.WgmmaFence())),))]


@trips(faults.AbsentLane, named=(1,), why="ended")
@trips(faults.AbsentLane, named=(1,), why="short")
@trips(faults.AbsentLane, named=(1,), why="masked")
def shuffle_from_an_absent_lane(faulty, why):
    bench = Bench(16 if why == "short" else 32, 2)
    mask = const(0xFFFF, uint64) if why == "masked" else None
    shuffle = at(1, Shuffle(Var("got"), ShuffleMode.INDEX, bench.t, const(15 + faulty), 32, mask))
    return bench, [If(bench.t < 16, (shuffle,)) if why == "masked" else [If(bench.t >= 16, (Return(),)), shuffle]]


@trips(faults.Deadlock)
def named_barriers_crossed(faulty):
    first, second = at(1, Barrier(1, 64)), at(2, Barrier(2, 64))
    return Bench(64), [
        ThreadGroup(0, 32, (first, second)),
        ThreadGroup(32, 32, (second, first) if faulty else (first, second)),
    ]


@trips(faults.Deadlock)
def flag_behind_a_barrier(faulty):
    bench = Bench(64, 2)
    flag, barrier = bench.zeros(2), at(2, Barrier())
    signal = only(0, atomic(AtomicOp.STORE, flag, bench.b, 1))
    return bench, [not faulty and signal, only(40, at(1, spin(flag, bench.b, 1))), barrier, signal]


@trips(faults.Deadlock, named=(1,))
def flag_of_a_block_that_is_not_resident(faulty):
    bench = Bench(1024, 33 if faulty else 32)
    flag = bench.zeros(1)
    signal = If(bench.b.equals(bench.blocks - 1), (atomic(AtomicOp.STORE, flag, 0, 1),))
    return bench, [only(0, signal, at(1, spin(flag, 0, 1)))]


@trips(faults.StepLimit, named=(1,))
def polling_with_a_counter(faulty):
    bench = Bench()
    count, flag = bench.local(1), bench.zeros(1)
    waiting = flag[0].equals(0) & (count[0] < (1000 if faulty else 300))
    return bench, [store(count, 0, 0), at(1, While(waiting, (store(count, 0, count[0] + 1),)))]


@trips(faults.Deadlock, named=(1,))
def more_registers_than_the_block_has(faulty):
    give, take = issue(ptx.SetRegisters(40, False)), at(1, issue(ptx.SetRegisters(240 if faulty else 232, True)))
    return Bench(384, 8), [ThreadGroup(0, 256, (take,)), ThreadGroup(256, 128, (give,))]


@trips(faults.UninitializedRead, named=(1,))
def what_another_buffer_left(faulty):
    bench = Bench()
    first, second, t = bench.shared(32), bench.shared(32), bench.t
    bench.offsets[second] = 0
    return bench, [store(first, t, 1), not faulty and store(second, t, 2), at(1, read(bench, second, t))]


@trips(faults.DataRace, space="shared")
@trips(faults.DataRace, space="global")
def a_stranger_among_many_private_reads(faulty, space):
    bench = Bench(2)
    cells, total, t = bench.shared(2) if space == "shared" else bench.zeros(2), bench.local(1), bench.t
    reads = loop(20, lambda i: at(1, store(total, 0, total[0] + cells[(t + index(i.equals(9) & faulty)) % 2])))
    return bench, [store(cells, t, 1), Barrier(), reads, at(2, store(cells, t, 2))]


@trips(faults.StepLimit, named=(1,))
def endless_loop(faulty):
    bench = Bench()
    count = bench.local(1)
    return bench, [store(count, 0, 0), at(1, While(~count[0].equals(301), (store(count, 0, count[0] + 1 + faulty),)))]


@trips(faults.AssertionFailed, named=(1,))
def assertion(faulty):
    bench = Bench()
    return bench, [at(1, Assert(bench.t < 32 - faulty, "too far"))]


@trips(faults.UseBeforeWait, lacking="wait")
@trips(faults.UseBeforeWait, lacking="commit")
@trips(faults.UseBeforeWait, lacking="depth")
@trips(faults.DataRace, lacking="barrier")
def async_copy(faulty, lacking):
    bench, lacking = Bench(), faulty and lacking
    tile, t = bench.shared(32), bench.t
    copy = at(1, issue(ptx.AsyncCopy(4), run(tile, t), run(bench.zeros(32), t), TRUE))
    wait = lacking != "wait" and issue(ptx.AsyncCopyWait(int(lacking == "depth")))
    commit = lacking != "commit" and issue(ptx.AsyncCopyCommit())
    return bench, [copy, commit, wait, lacking != "barrier" and Barrier(), at(2, read(bench, tile, 31 - t))]


@trips(faults.UseBeforeWait, lacking="report")
@trips(faults.UseBeforeWait, lacking="wait")
@trips(faults.UseBeforeWait, lacking="own wait")
def async_copy_to_an_mbarrier(faulty, lacking):
    bench, by_group, lacking = Bench(), lacking == "own wait", faulty and lacking
    tile, full, t = bench.shared(32), run(bench.shared(1, "uint64", "full", 8)), bench.t
    copy = at(1, issue(ptx.AsyncCopy(4), run(tile, t), run(bench.zeros(32), t), TRUE))
    report = [lacking != "report" and issue(ptx.AsyncCopyArrive(), full), issue(ptx.MbarrierArrive(), full)]
    wait = (
        [issue(ptx.AsyncCopyCommit()), issue(ptx.AsyncCopyWait(0))] if by_group else issue(ptx.MbarrierWait(), full, 0)
    )
    setup = [only(0, issue(ptx.MbarrierInit(), full, 32)), Barrier()]
    return bench, [setup, copy, report, "wait" not in str(lacking) and wait, at(2, read(bench, tile, t))]


@trips(faults.UseBeforeWait, wrong="no wait")
@trips(faults.UseBeforeWait, wrong="parity")
@trips(faults.WrongByteCount, named=(1, 3), wrong="more")
@trips(faults.WrongByteCount, named=(1, 3), wrong="fewer")
@trips(faults.Deadlock, named=(4,), wrong="count")
@trips(faults.MissingFence, named=(1, 5), wrong="no fence")
@trips(faults.DataRace, named=(3, 5), wrong="no barrier")
@trips(faults.MisalignedAccess, named=(1,), wrong="box address")
@trips(faults.MisalignedAccess, named=(1,), wrong="origin")
@trips(faults.IllegalInstruction, named=(1,), wrong="stride")
@trips(faults.OutOfBounds, named=(1,), wrong="room")
def tensor_load(faulty, wrong):
    bench, wrong = Bench(), faulty and wrong
    tile, full = bench.shared(31 if wrong == "room" else 64), run(bench.shared(1, "uint64", "full", 8))
    tensor = bench.descriptor(np.ones((4, 17 if wrong == "stride" else 16), np.int32), (16, 2))
    setup = [
        at(5, issue(ptx.MbarrierInit(), full, 1 + (wrong == "count"))),
        wrong != "no fence" and issue(ptx.ProxyFence()),
    ]
    expect = at(3, issue(ptx.MbarrierExpect(), full, {"more": 144, "fewer": 112}.get(wrong, 128)))
    dest = run(tile, 16 * (wrong == "box address"))
    load = at(1, issue(ptx.TensorLoad(2), dest, tensor, full, int(wrong == "origin"), 0))
    wait = wrong != "no wait" and at(4, issue(ptx.MbarrierWait(), full, int(wrong == "parity")))
    meet = wrong != "no barrier" and Barrier()
    return bench, [only(0, setup), meet, only(1, expect, load), WaveBarrier(), wait, at(2, read(bench, tile, bench.t))]


@trips(faults.MissingFence, named=(1, 3), wrong="no fence")
@trips(faults.MissingFence, named=(1, 3), wrong="early fence")
@trips(faults.UseBeforeWait, wrong="no wait")
@trips(faults.UseBeforeWait, named=(1, 4), wrong="reads only")
@trips(faults.UseBeforeWait, named=(1,), wrong="ends")
@trips(faults.IllegalInstruction, named=(1,), wrong="negative")
def tensor_store(faulty, wrong):
    bench, ends, wrong = Bench(), wrong == "ends", faulty and wrong
    tile, tensor, t = bench.shared(32), bench.descriptor(np.ones((4, 16), np.int32), (16, 2)), bench.t
    fence = issue(ptx.ProxyFence())
    fill = [wrong == "early fence" and fence, at(3, store(tile, t, t)), "fence" not in str(wrong) and fence]
    write = [at(1, issue(ptx.TensorStore(2), run(tile), tensor, 0, -(wrong == "negative"))), issue(ptx.BulkCommit())]
    wait = wrong not in ("no wait", "ends") and issue(ptx.BulkWait(0, wrong == "reads only"))
    after = not ends and [Barrier(), at(2, store(tile, t, 99)), at(4, read(bench, tensor.buffer, t))]
    return bench, [fill, Barrier(), only(0, write, wait), after]


@trips(faults.MissingFence, named=(1, 3), wrong="no proxy fence")
@trips(faults.UninitializedRead, named=(1,), wrong="another buffer")
@trips(faults.MissingFence, named=(1,), wrong="no register fence")
@trips(faults.UseBeforeWait, wrong="early read")
@trips(faults.UseBeforeWait, named=(1, 4), wrong="early write of A")
@trips(faults.UseBeforeWait, named=(1, 5), wrong="early write of B")
@trips(faults.IllegalInstruction, named=(1,), wrong="descriptor")
def wgmma(faulty, wrong):
    bench, wrong = Bench(128), faulty and wrong
    tile, accumulator, a = bench.shared(128, "float16"), bench.local(4, "float32"), bench.local(8, "float16")
    filled = bench.shared(128, "float16") if wrong == "another buffer" else tile
    bench.offsets[filled] = 0
    fill = [at(3, store(filled, bench.t, 1.0)), wrong != "no proxy fence" and issue(ptx.ProxyFence()), Barrier()]
    low = address(tile) // 16 + (8 << 16) + bench.t // 127 * (wrong == "descriptor")
    multiply = issue(
        ptx.Wgmma(8, float16, float16, 0, 16, False, False), run(accumulator, 0, 4), run(a, 0, 8), low, TRUE
    )
    uses = {
        "early read": at(2, read(bench, accumulator, 3)),
        "early write of A": at(4, store(a, 7, 0.0)),
        "early write of B": at(5, store(tile, bench.t, 2.0)),
    }
    start = [
        issue(ptx.WgmmaFence()),
        store(accumulator, 2, 0.0),
        wrong != "no register fence" and issue(ptx.WgmmaFence()),
    ]
    finish = [issue(ptx.WgmmaCommit()), uses.get(wrong), issue(ptx.WgmmaWait(0))]
    return bench, [fill, start, at(1, multiply), finish, *uses.values()]


@trips(faults.WrongByteCount, named=(1,), wrong="arrival")
@trips(faults.DataRace, wrong="early")
@trips(faults.DataRace, named=(1, 4), wrong="start")
@trips(faults.UseBeforeWait, named=(3,), wrong="end")
@trips(faults.WrongByteCount, named=(1,), wrong="own bytes")
@trips(faults.IllegalInstruction, named=(3,), wrong="rank")
def multicast(faulty, wrong):
    return cases.multicast_ring(2, 3, faulty and wrong)[:2]


@trips(faults.DataRace)
def block_scope_in_a_cluster(faulty):
    bench = Bench(1, 2, cluster=2)
    cell, scope = bench.zeros(1), Scope.BLOCK if faulty else Scope.DEVICE
    first, second = (at(line, atomic(AtomicOp.ADD, cell, 0, 1, scope=scope)) for line in (1, 2))
    return bench, [If(bench.b < 1, (first,), (second,))]


@trips(faults.DataRace)
def a_cluster_barrier_orders_only_its_own_blocks(faulty):
    bench = Bench(1, 4, cluster=2)
    cells, b = bench.zeros(4), bench.b
    return bench, [at(1, store(cells, b, 1)), issue(ptx.ClusterSync()), at(2, read(bench, cells, b ^ 1 + faulty))]


@pytest.mark.parametrize("seed", [0, 1, 2])
@pytest.mark.parametrize(("kernel", "fault", "named"), KERNELS)
def test_a_fault_is_named_and_its_twin_passes(kernel, fault, named, seed):
    bench, body = kernel(False)
    bench.run(*body, seed=seed, step_limit=400)
    bench, body = kernel(True)
    # Under another schedule the same fault may show first as another of its symptoms.
    with pytest.raises(faults.SimulationError if seed else fault) as error:
        bench.run(*body, seed=seed, step_limit=400)
    assert seed or lines(error) == named


def test_a_race_names_the_block_the_threads_and_the_address():
    bench = Bench(64, 3)
    bench.shared(4)
    tile = bench.shared(8, name="sums", alignment=16)
    with pytest.raises(faults.DataRace) as error:
        bench.run(If(bench.b.equals(2), (only(7, at(1, store(tile, 3, 1))), only(40, at(2, read(bench, tile, 3))))))
    assert str(error.value).splitlines()[:4] == [
        "the read of sums[3] (shared address 28) by thread 40 of block 2 races with another thread's write",
        "  --> kernel.py:2",
        "The write by thread 7 of block 2:",
        "  --> kernel.py:1",
    ]


def test_a_race_in_a_huge_tensor():
    bench = Bench(2)
    huge = bench.zeros(3 << 30, np.int8, "huge")
    with pytest.raises(faults.DataRace, match=r"huge\[2147483653\]"):
        bench.run(only(0, store(huge, 2147483653, 1), store(huge, 9, 1)), only(1, read(bench, huge, 2147483653)))


def test_without_checks_a_copy_that_is_not_awaited_has_not_arrived():
    bench = Bench()
    tile, out, t = bench.shared(32), bench.zeros(64), bench.t
    copy = issue(ptx.AsyncCopy(4), run(tile, t), run(bench.tensor(np.full(32, 7, np.int32)), t), TRUE)
    finish = [issue(ptx.AsyncCopyCommit()), issue(ptx.AsyncCopyWait(0))]
    bench.run(store(tile, t, 1), copy, store(out, t, tile[t]), finish, store(out, t + 32, tile[t]), checks=False)
    assert bench[out].tolist() == [1] * 32 + [7] * 32
