"""Small kernels around each instruction, on random inputs. Each gives a bench, a body and what NumPy expects.

The expected values come from the manual's formulas for single elements, which the models do not use.
"""

import functools
import itertools

import numpy as np

from tests.backends.sim.bench import Bench, at, flat, issue, loop, store
from tilebridge.backends.cuda import instructions as ptx
from tilebridge.core.copy_engines import Sending
from tilebridge.core.ir import TRUE, AtomicOp, Barrier, If, Run, ThreadGroup, WaveBarrier, address, const, index
from tilebridge.core.ir.dtypes import DTYPES

CASES = {}


def cases(*parameters):
    def register(function):
        for values in parameters:
            CASES["-".join(map(str, (function.__name__, *values)))] = functools.partial(function, *values)
        return function

    return register


def random(shape, dtype, seed=0):
    """Floats are small multiples of 1/4, so that sums of products are exact in any order."""
    generator, dtype = np.random.default_rng([seed, *np.atleast_1d(shape)]), DTYPES[dtype]
    if dtype.is_float:
        return (generator.integers(-7, 8, shape) / 4).astype(dtype.numpy)
    return generator.integers(*dtype.limits, shape, dtype.numpy, endpoint=True)


def whole(buffer):
    return Run(buffer, const(0), buffer.size)


def run(buffer, offset=0):
    return Run(buffer, index(offset))


def to_registers(bench, rows):
    source, registers = bench.tensor(np.ascontiguousarray(rows)), bench.local(rows.shape[1], rows.dtype.name)
    return registers, loop(registers.size, lambda i: store(registers, i, source[bench.t * registers.size + i]))


def from_registers(bench, registers):
    dest = bench.zeros(bench.threads * registers.size, registers.dtype.numpy)
    return dest, loop(registers.size, lambda i: store(dest, bench.t * registers.size + i, registers[i]))


def copy(bench, source, dest):
    def step(i):
        position = i * bench.threads + bench.t
        return If(position < dest.size, (store(dest, position, source[position]),))

    return loop(const(-(-dest.size // bench.threads)), step)


def to_shared(bench, array):
    tile = bench.shared(array.size, array.dtype.name)
    return tile, copy(bench, bench.tensor(array), tile)


def from_shared(bench, tile):
    dest = bench.zeros(tile.size, tile.dtype.numpy)
    return dest, copy(bench, tile, dest)


def a_fragments(matrix):
    per = 4 // matrix.itemsize
    thread, i = np.ogrid[: 2 * len(matrix), : matrix.shape[1] // 2]
    return matrix[
        thread // 32 * 16 + thread % 32 // 4 + i // per % 2 * 8, thread % 4 * per + i % per + i // per // 2 * 4 * per
    ]


def c_fragments(matrix):
    thread, i = np.ogrid[: 2 * len(matrix), : matrix.shape[1] // 2]
    return matrix[thread // 32 * 16 + thread % 32 // 4 + i // 2 % 2 * 8, thread % 4 * 2 + i % 2 + i // 4 * 8]


def operands(m, n, k, first, second):
    """A, B with K last, C, and the result. The low bits of a tf32 are noise."""
    a, b = random((m, k), first, 1), random((n, k), second, 2)
    c = random((m, n), "float32") if DTYPES[first].is_float else random((m, n), "int16").astype(np.int32)
    result = (a.astype(np.float64) @ b.astype(np.float64).T + c).astype(c.dtype)
    if first == "float32":
        a, b = ((x.view(np.uint32) | random(x.shape, "uint32") % 8192 * (x != 0)).view(np.float32) for x in (a, b))
    return a, b, c, result


INPUTS = [(name, name) for name in ("float16", "bfloat16", "float32", "int8", "float8_e4m3fn")]
INPUTS += [("uint8", "int8"), ("float8_e5m2", "float8_e4m3fn")]


@cases(*((32, *pair) for pair in INPUTS), *((16, *pair) for pair in INPUTS[:4]))
def mma(depth, first, second):
    bench, per = Bench(), 4 // DTYPES[first].bytes
    k = depth // DTYPES[first].bytes
    a, b, c, result = operands(16, 8, k, first, second)
    lane, i = np.ogrid[:32, : k // 4]
    b = b[lane // 4, lane % 4 * per + i % per + i // per * 4 * per]
    registers, loads = zip(*(to_registers(bench, rows) for rows in (c_fragments(c), a_fragments(a), b)), strict=True)
    out, save = from_registers(bench, registers[0])
    multiply = issue(ptx.Mma(k, DTYPES[first], DTYPES[second]), *map(whole, registers))
    return bench, [loads, multiply, save], {out: c_fragments(result)}


def matrix_fragments(rows, transposed):
    lane, i = np.ogrid[:32, : len(rows) // 4]
    row, column = lane // 4, lane % 4 * 2 + i % 2
    return rows[i // 2 * 8 + column, row] if transposed else rows[i // 2 * 8 + row, column]


@cases(*itertools.product((1, 2, 4), (False, True)))
def load_matrix(count, transposed):
    bench, data = Bench(), random((32, 8), "uint16")
    (tile, fill), registers = to_shared(bench, data), bench.local(2 * count, "uint16")
    load = issue(ptx.LoadMatrix(count, transposed), whole(registers), run(tile, (bench.t * 5 + 3) % 32 * 8))
    out, save = from_registers(bench, registers)
    return (
        bench,
        [fill, Barrier(), load, save],
        {out: matrix_fragments(data[(np.arange(8 * count) * 5 + 3) % 32], transposed)},
    )


@cases(*itertools.product((1, 2, 4), (False, True)))
def store_matrix(count, transposed):
    bench, data = Bench(), random((8 * count, 8), "uint16")
    tile, (registers, load) = bench.shared(data.size, "uint16"), to_registers(bench, matrix_fragments(data, transposed))
    write = issue(ptx.StoreMatrix(count, transposed), run(tile, (bench.t ^ 5) % (8 * count) * 8), whole(registers))
    out, save = from_shared(bench, tile)
    return bench, [load, write, Barrier(), save], {out: data[np.arange(8 * count) ^ 5]}


def swizzle_bytes(offsets, span):
    line, chunk = offsets // 128, offsets % 128 // 16
    return line * 128 + (chunk ^ line % (max(span, 16) // 16)) * 16 + offsets % 16


def shared_operand(bench, matrix, span, transposed):
    """Lays a matrix out in atoms of 8 lines, with gaps between them, and gives its descriptor's two halves."""
    size, line = matrix.itemsize, span or 16
    mn, k = np.indices(matrix.shape)
    near, far = 2048, 4096 + 1024
    if transposed:
        offsets = mn * size % line + k % 8 * line + k // 8 * near + mn * size // line * far
        leading, stride, start = (far, near, 0) if span else (near, far, 0)
    else:
        start = max(span - 32, 0)
        offsets = start + k * size % line + k * size // line * near + mn % 8 * line + mn // 8 * far
        leading, stride = 16 if span else near, far
    image = random(int(offsets.max()) // 1024 * 1024 // size + 1024 // size, matrix.dtype.name)
    image[swizzle_bytes(offsets, span) // size] = matrix
    tile, fill = to_shared(bench, image.view(np.uint32))
    low = (address(tile) + start) // 16 + (leading // 16 << 16)
    return fill, low, stride // 16 | {0: 0, 128: 1, 64: 2, 32: 3}[span] << 30


@cases(
    *((*pair, 64, span, "KK", True) for pair, span in zip(INPUTS, itertools.cycle((128, 64, 32, 0)))),
    *(("float16", "float16", 128, span, form, True) for span in (0, 32, 64, 128) for form in ("KK", "MM", "RM")),
    *((*pair, 32, 128, "RK", True) for pair in INPUTS),
    ("bfloat16", "bfloat16", 256, 128, "MK", False),
    ("bfloat16", "bfloat16", 8, 64, "KM", False),
    ("float16", "float16", 88, 128, "KM", True),
)
def wgmma(first, second, n, span, form, keep):
    """`form` says of A and B whether it is K-major, MN-major or in registers."""
    bench = Bench(128)
    a, b, c, result = operands(64, n, 32 // DTYPES[first].bytes, first, second)
    accumulator, load = to_registers(bench, c_fragments(c))
    pins = [issue(ptx.PinRegisters(), whole(accumulator))]
    if form[0] == "R":
        registers, fill_a = to_registers(bench, a_fragments(a))
        left, a_high = whole(registers), 0
        pins.append(issue(ptx.PinRegisters(), left))
    else:
        fill_a, left, a_high = shared_operand(bench, a, span, form[0] == "M")
    fill_b, right, b_high = shared_operand(bench, b, span, form[1] == "M")
    instruction = ptx.Wgmma(n, DTYPES[first], DTYPES[second], a_high, b_high, form[0] == "M", form[1] == "M")
    out, save = from_registers(bench, accumulator)
    body = [load, fill_a, fill_b, issue(ptx.ProxyFence()), Barrier(), pins, issue(ptx.WgmmaFence())]
    body += [issue(instruction, whole(accumulator), left, right, const(keep, DTYPES["bool"]))]
    body += [issue(ptx.WgmmaCommit()), issue(ptx.WgmmaWait(0)), pins, save]
    return bench, body, {out: c_fragments(result if keep else result - c)}


@cases((4,), (8,), (16,))
def async_copy(size):
    bench, data = Bench(64), random((2, 64, size), "uint8")
    source, tile, t = bench.tensor(data), bench.shared(data.size, "uint8"), bench.t
    body, out = [], bench.zeros(data.size, np.uint8)
    for half in range(2):
        position = (half * 64 + t) * size
        body += [issue(ptx.AsyncCopy(size), run(tile, position), run(source, position), t % 3 > 0)]
        body += [issue(ptx.AsyncCopyCommit())]
    for half in range(2):
        start = (half * 64 + 63 - t) * size
        body += [issue(ptx.AsyncCopyWait(1 - half)), Barrier()]
        body += [loop(size, lambda i, start=start: store(out, start + i, tile[start + i]))]
    return bench, body, {out: data * (np.arange(64) % 3 > 0)[:, None].astype(np.uint8)}


@cases((16,))
def async_copy_to_an_mbarrier(size):
    bench, data = Bench(64), random((64, size), "uint8")
    source, tile, t = bench.tensor(data), bench.shared(data.size, "uint8"), bench.t
    full, out, start = run(bench.shared(1, "uint64", "full", 8)), bench.zeros(data.size, np.uint8), (63 - t) * size
    body = [ThreadGroup(0, 1, (issue(ptx.MbarrierInit(), full, 64),)), Barrier()]
    body += [issue(ptx.AsyncCopy(size), run(tile, t * size), run(source, t * size), TRUE)]
    body += [issue(ptx.AsyncCopyArrive(), full), issue(ptx.MbarrierArrive(), full), issue(ptx.MbarrierWait(), full, 0)]
    return bench, [*body, loop(size, lambda i: store(out, start + i, tile[start + i]))], {out: data}


BOXES = [
    ("float32", (100,), (64,), 0, (48,)),
    ("float16", (50, 200), (64, 16), 128, (160, 40)),
    ("float16", (50, 197), (32, 24), 64, (176, 3)),
    ("int32", (5, 20, 36), (8, 8, 2), 32, (32, 15, 4)),
    ("uint8", (2, 3, 4, 64), (48, 3, 2, 2), 0, (32, 2, 0, 1)),
    ("float64", (2, 2, 3, 9, 16), (16, 4, 2, 1, 2), 128, (0, 7, 1, 1, 0)),
]
"""The dtype and shape of a tensor; and innermost first, a box, its swizzle and its origin."""


def padded(shape, dtype):
    return random((*shape[:-1], -(-shape[-1] // 16) * 16), dtype)[..., : shape[-1]]


def box_of(tensor, box, span, origin):
    """Each element's place in shared memory, whether it is inside the tensor, and the indices of those that are."""
    where = np.indices(box[::-1]).reshape(len(box), -1) + np.array(origin[::-1])[:, None]
    inside = ((where >= 0) & (where < np.array(tensor.shape)[:, None])).all(axis=0)
    places = swizzle_bytes(np.arange(inside.size) * tensor.itemsize, span) // tensor.itemsize
    return places, inside, tuple(where[:, inside])


@cases(*((number, False) for number in range(len(BOXES))), (1, True), (3, True))
def tensor_load(number, negative):
    dtype, shape, box, span, origin = BOXES[number]
    origin = (-(16 // DTYPES[dtype].bytes), *(-1 for _ in box[1:])) if negative else origin
    bench, tensor = Bench(64), padded(shape, dtype)
    places, inside, where = box_of(tensor, box, span, origin)
    tile, full = bench.shared(len(places), dtype), run(bench.shared(1, "uint64", "full", 8))
    descriptor = bench.descriptor(tensor, box, span)
    out, save = from_shared(bench, tile)
    setup = [issue(ptx.PrefetchDescriptor(), descriptor), issue(ptx.MbarrierInit(), full, 1), issue(ptx.ProxyFence())]
    load = [issue(ptx.MbarrierExpect(), full, len(places) * tensor.itemsize)]
    load += [issue(ptx.TensorLoad(len(box)), run(tile), descriptor, full, *origin)]
    expected = np.zeros(len(places), tensor.dtype)
    expected[places[inside]] = tensor[where]
    body = [ThreadGroup(0, 1, flat(setup)), Barrier(), ThreadGroup(40, 1, flat(load))]
    return bench, [body, issue(ptx.MbarrierWait(), full, 0), save], {out: expected}


REDUCTIONS = {"add": np.add, "min": np.minimum, "max": np.maximum}
REDUCTIONS |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}


@cases(
    *((number, None) for number in range(len(BOXES))),
    (0, "add"),
    (1, "add"),
    (2, "max"),
    *((3, name) for name in REDUCTIONS),
)
def tensor_store(number, reduce):
    dtype, shape, box, span, origin = BOXES[number]
    bench, tensor = Bench(64), padded(shape, dtype)
    written = tensor.base[..., : -(-shape[-1] * tensor.itemsize // 16) * 16 // tensor.itemsize]  # as on an H100
    places, inside, where = box_of(written, box, span, origin)
    data, expected = random(len(places), dtype, 7), tensor.base.copy()
    expected[where] = REDUCTIONS[reduce](written[where], data[places[inside]]) if reduce else data[places[inside]]
    descriptor, (tile, fill) = bench.descriptor(tensor, box, span), to_shared(bench, data)
    write = [issue(ptx.TensorStore(len(box), reduce and AtomicOp(reduce)), run(tile), descriptor, *origin)]
    write += [issue(ptx.BulkCommit()), issue(ptx.BulkWait(0, reads_only=bool(number % 2)))]
    body = [fill, issue(ptx.ProxyFence()), Barrier(), ThreadGroup(0, 1, flat(write))]
    return bench, body, {descriptor.buffer: expected}


@cases(("uint8", 16), ("float32", 1000))
def bulk_load(dtype, count):
    bench, data = Bench(64), random(count + 32, dtype)
    tile, full = bench.shared(count, dtype), run(bench.shared(1, "uint64", "full", 8))
    (out, save), size = from_shared(bench, tile), count * data.itemsize
    setup = [issue(ptx.MbarrierInit(), full, 1), issue(ptx.ProxyFence())]
    load = [issue(ptx.MbarrierExpect(), full, size)]
    load += [issue(ptx.BulkLoad(size), run(tile), run(bench.tensor(data), 16), full)]
    body = [ThreadGroup(0, 1, flat(setup)), Barrier(), ThreadGroup(40, 1, flat(load))]
    return bench, [body, issue(ptx.MbarrierWait(), full, 0), save], {out: data[16:-16]}


@cases(("uint8", None), ("float64", "add"), ("bfloat16", "min"), *(("int64", name) for name in REDUCTIONS))
def bulk_store(dtype, reduce):
    bench, data, expected = Bench(64), random(48, dtype), random(80, dtype)
    tensor, (tile, fill) = bench.tensor(expected.copy()), to_shared(bench, data)
    expected[16:64] = REDUCTIONS[reduce](expected[16:64], data) if reduce else data
    write = [Sending(ptx.BulkStore(data.nbytes, reduce and AtomicOp(reduce)), (run(tile), run(tensor, 16)))]
    write += [issue(ptx.BulkCommit()), issue(ptx.BulkWait(0, reads_only=True))]
    return bench, [fill, issue(ptx.ProxyFence()), Barrier(), ThreadGroup(0, 1, flat(write))], {tensor: expected}


@cases((5,))
def mbarrier_ring(turns):
    """One warp hands values to another through a single slot."""
    bench, data = Bench(64), random((turns, 32), "int32")
    source, out, slot, t = bench.tensor(data), bench.zeros(data.size), bench.shared(32), bench.t
    barriers = bench.shared(2, "uint64", "barriers", 8)
    full, empty = run(barriers, 0), run(barriers, 1)

    def produce(i):
        wait = issue(ptx.MbarrierWait(), empty, (i + 1) % 2)
        return [wait, store(slot, t % 32, source[i * 32 + t % 32]), issue(ptx.MbarrierArrive(), full)]

    def consume(i):
        take = [issue(ptx.MbarrierWait(), full, i % 2), store(out, i * 32 + t % 32, slot[31 - t % 32]), WaveBarrier()]
        return [take, If(t.equals(32), (issue(ptx.MbarrierArrive(), empty),))]

    setup = ThreadGroup(0, 1, (issue(ptx.MbarrierInit(), full, 32), issue(ptx.MbarrierInit(), empty, 1)))
    roles = [ThreadGroup(0, 32, (loop(turns, produce),)), ThreadGroup(32, 32, (loop(turns, consume),))]
    return bench, [setup, Barrier(), roles], {out: data[:, ::-1]}


@cases((2, 5), (4, 3))
def multicast_ring(size, turns, wrong=None):
    """Each block of a cluster loads some rows of a tile for all, through one slot. `wrong` names a mistake to make."""
    bench, data = Bench(64, 2 * size, cluster=size), random((2, turns, size * 2, 16), "int32")
    t, rank, count = bench.t, bench.b % size, size * 32
    tensor, out = bench.descriptor(data.reshape(-1, 16).copy(), (16, 2)), bench.zeros(size * data.size)
    slot, barriers = bench.shared(count), bench.shared(2, "uint64", "barriers", 8)
    full, empty, meet = run(barriers, 0), run(barriers, 1), issue(ptx.ClusterSync())

    def produce(i):
        row = ((bench.b // size * turns + i) * size + rank) * 2
        load = issue(ptx.TensorLoad(2, multicast=(1 << size) - 1), run(slot, rank * 32), tensor, full, 0, row)
        expect = issue(ptx.MbarrierExpect(), full, 128 if wrong == "own bytes" else 4 * count)
        return [issue(ptx.MbarrierWait(), empty, (i + 1) % 2), expect, at(1, load)]

    def consume(i):
        first, lane = (bench.b * turns + i) * count, t % 32
        take = loop(size, lambda j: at(2, store(out, first + j * 32 + lane, slot[j * 32 + lane])))
        release = at(3, issue(ptx.MbarrierArriveIn(), empty, rank if wrong == "arrival" else lane + (wrong == "rank")))
        own, others = (If(test & (lane < size), (release,)) for test in (lane.equals(rank), ~lane.equals(rank)))
        steps = [others, take, WaveBarrier(), own] if wrong == "early" else [take, WaveBarrier(), own, others]
        return [issue(ptx.MbarrierWait(), full, i % 2), steps]

    setup = [at(4, issue(ptx.MbarrierInit(), cell, arrivals)) for cell, arrivals in ((full, 1), (empty, size))]
    roles = [ThreadGroup(0, 1, (loop(turns, produce),)), ThreadGroup(32, 32, (loop(turns, consume),))]
    start = [ThreadGroup(0, 1, (*setup, issue(ptx.ProxyFence()))), Barrier() if wrong == "start" else meet]
    return bench, [start, roles, wrong != "end" and meet], {out: np.repeat(data[:, None], size, axis=1)}


@cases((256, 256, 256), (130, 264, 200))
def hopper_gemm(m, n, k, stages=2):
    """128 x 128 x 64 tiles, a producer thread and two consumer warpgroups. A is K-major and B is N-major."""
    across, steps = -(-n // 128), -(-k // 64)
    bench = Bench(384, -(-m // 128) * across)
    a, b, t = random((m, k), "float16"), random((k, n), "float16", 1), bench.t
    maps = bench.descriptor(a, (64, 128), 128), bench.descriptor(b, (64, 64), 128)
    out, ring = bench.zeros(m * n, np.float32), bench.shared(stages * 16384, "float16")
    barriers, accumulator = bench.shared(2 * stages, "uint64", "barriers", 8), bench.local(64, "float32")
    row, column = bench.b // across * 128, bench.b % across * 128

    def produce(i):
        full, slot = run(barriers, i % stages), i % stages * 16384
        yield issue(ptx.MbarrierWait(), run(barriers, stages + i % stages), (i // stages + 1) % 2)
        yield issue(ptx.MbarrierExpect(), full, 32768)
        yield issue(ptx.TensorLoad(2), run(ring, slot), maps[0], full, i * 64, row)
        for box in range(2):
            yield issue(
                ptx.TensorLoad(2), run(ring, slot + 8192 + box * 4096), maps[1], full, column + box * 64, i * 64
            )

    def consume(i):
        slot, high, half = address(ring, i % stages * 16384), 64 | 1 << 30, DTYPES["float16"]
        yield issue(ptx.MbarrierWait(), run(barriers, i % stages), i // stages % 2)
        yield issue(ptx.WgmmaFence())
        for step in range(4):
            left = (slot + bench.wave // 4 * 8192 + 32 * step) // 16 + (1 << 16)
            right = (slot + 16384 + 2048 * step) // 16 + (512 << 16)
            instruction = ptx.Wgmma(128, half, half, high, high, False, True)
            yield issue(instruction, whole(accumulator), left, right, TRUE if step else i > 0)
        yield from (issue(ptx.WgmmaCommit()), issue(ptx.WgmmaWait(1)))
        yield If((i > 0) & (t % 32).equals(0), (issue(ptx.MbarrierArrive(), run(barriers, stages + (i - 1) % stages)),))

    def save(i):
        y, x = row + t // 32 * 16 + t % 32 // 4 + i // 2 % 2 * 8, column + i // 4 * 8 + t % 4 * 2 + i % 2
        return If((y < m) & (x < n), (store(out, y * n + x, accumulator[i]),))

    setup = [issue(ptx.MbarrierInit(), run(barriers, i), 1 if i < stages else 8) for i in range(2 * stages)]
    producer = [issue(ptx.SetRegisters(40, False)), ThreadGroup(256, 1, (loop(steps, lambda i: list(produce(i))),))]
    consumers = [issue(ptx.SetRegisters(232, True)), loop(steps, lambda i: list(consume(i))), issue(ptx.WgmmaWait(0))]
    consumers += [issue(ptx.PinRegisters(), whole(accumulator)), loop(64, save)]
    body = [ThreadGroup(0, 1, flat([setup, issue(ptx.ProxyFence())])), Barrier()]
    body += [ThreadGroup(256, 128, flat(producer)), ThreadGroup(0, 256, flat(consumers))]
    return bench, body, {out: a.astype(np.float32) @ b.astype(np.float32)}
