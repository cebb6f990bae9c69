"""A bulk copy is only an optimisation: on either side of each of its conditions, the result is the plain copy's."""

import itertools
import re

import numpy as np
import pytest

import tilebridge
import tilebridge.language as T
from tilebridge.backends.cuda.targets import TARGETS
from tilebridge.core.errors import ProgramError
from tilebridge.core.ir.dtypes import DTYPES

LINEAR, TENSOR, PLAIN = "1D bulk", "TMA", None
WITH_TMA = ("cuda", "sim:cuda:sm_90a", "sim:cuda:sm_100", "sim:cuda:sm_120")
NO_TMA = {tilebridge.PassConfigKey.TL_DISABLE_TMA_LOWER: True}
NO_ROLES = {tilebridge.PassConfigKey.TL_DISABLE_WARP_SPECIALIZED: True}


@pytest.fixture
def launch(run, target):
    """Runs a program, checks the way that each kind of copy took where the target has TMA, and gives `explain()`."""

    def launch(program, *arrays, because="", pass_configs=None, **ways):
        kernel = tilebridge.compile(program, pass_configs=pass_configs)
        run(kernel, *arrays)
        text, has_tma = kernel.explain(), target in WITH_TMA
        for kind, way in ways.items():
            taken = set(re.findall(rf"^ +(1D bulk|TMA) {kind} of", text, re.MULTILINE))
            assert taken == ({way} if way and has_tma else set()), text
        assert because in text or not has_tma, text
        return text

    return launch


def numbers(shape, dtype="float32", start=1):
    """Distinct within any 251 elements, and exact in every dtype."""
    return (np.arange(np.prod(shape)) % 251 + start).astype(DTYPES[dtype].numpy).reshape(shape)


def aligned(array, skew=0):
    """A copy that starts `skew` elements past a multiple of 16 bytes."""
    memory = np.zeros(array.size + 32, array.dtype)
    first = -memory.ctypes.data % 16 // array.itemsize + skew
    view = memory[first : first + array.size].reshape(array.shape)
    view[...] = array
    return view


def box(origin, extents):
    return tuple(slice(start, start + extent) for start, extent in zip(origin, extents, strict=True))


def one_copy(kind, shape, origin, extents, dtype, tile=None, corner=None, tile_dtype=None, **keywords):
    """Between a box of X and one of a shared tile. Parallel loops fill the tile from Y, and write it back there."""
    tile = tile or extents
    near, far = box(corner or (0,) * len(tile), extents), box(origin, extents)

    @T.prim_func
    def main(X: T.Tensor(shape, dtype), Y: T.Tensor((int(np.prod(tile)),), tile_dtype or dtype)):
        with T.Kernel(1, threads=64):
            cells = T.alloc_shared(tile, tile_dtype or dtype)
            flat = T.view(cells, Y.shape)
            for i in T.Parallel(Y.shape[0]):
                flat[i] = Y[i]
            if kind == "load":
                T.copy(X[far], cells[near], **keywords)
            elif kind == "store":
                T.copy(cells[near], X[far], **keywords)
            else:
                T.atomic_add(X[far], cells[near], use_tma=True)
            for i in T.Parallel(Y.shape[0]):
                Y[i] = flat[i]

    return main


def check(launch, kind, way, because, shape, origin, extents, dtype="float32", skew=0, pass_configs=None, **more):
    tile = more.get("tile", extents)
    x, y = aligned(numbers(shape, dtype), skew), numbers(tile, more.get("tile_dtype", dtype), start=0)
    padded, expected = np.pad(x, 300 if len(shape) == 1 else 64), y.copy()
    margin = (padded.shape[0] - shape[0]) // 2
    near, far = box(more.get("corner", (0,) * len(tile)), extents), box([n + margin for n in origin], extents)
    if kind == "load":
        expected[near] = padded[far]
    else:
        padded[far] = y[near] + padded[far] * (kind == "reduction")
    program = one_copy(kind, shape, origin, extents, dtype, **more)
    text = launch(program, x, y.reshape(-1), because=because, pass_configs=pass_configs, **{kind: way})
    np.testing.assert_array_equal(x, padded[box([margin] * len(shape), shape)])
    np.testing.assert_array_equal(y, expected)
    return text


UNALIGNED, GAPS = "is not known to start at a multiple of 16 bytes", "is not contiguous"
CONDITIONS = {
    "one dtype": (LINEAR, "1024 bytes", (512,), (256,), (256,), {}),
    "two dtypes": (PLAIN, "converts", (512,), (256,), (256,), {"tile_dtype": "float16"}),
    "16 bytes": (LINEAR, "16 bytes", (512,), (0,), (8,), {"dtype": "float16"}),
    "208 bytes": (LINEAR, "208 bytes", (512,), (0,), (104,), {"dtype": "float16"}),
    "200 bytes": (PLAIN, "no multiple of 16", (512,), (0,), (100,), {"dtype": "float16"}),
    "no bytes": (PLAIN, "", (512,), (0,), (0,), {"tile": (8,)}),
    "whole rows": (LINEAR, "", (9, 6), (2, 0), (4, 6), {}),
    "parts of rows": (TENSOR, f"X {GAPS}", (9, 64), (2, 0), (4, 32), {}),
    "part of one row": (LINEAR, "", (9, 64), (2, 4), (1, 32), {}),
    "a column": (PLAIN, f"X {GAPS}", (8, 64), (0, 4), (8, 1), {}),
    "whole rows of the tile": (LINEAR, "", (9, 8), (2, 0), (4, 8), {"tile": (7, 8), "corner": (3, 0)}),
    "gaps in the tile": (PLAIN, f"cells {GAPS}", (9, 8), (2, 0), (4, 8), {"tile": (4, 16)}),
    "from element 4": (LINEAR, "", (512,), (4,), (256,), {}),
    "from element 1": (PLAIN, f"X {UNALIGNED}", (512,), (1,), (256,), {}),
    "a tensor at 16 bytes": (LINEAR, "", (512,), (0,), (256,), {"skew": 4}),
    "a tensor at 8 bytes": (PLAIN, f"X {UNALIGNED}", (512,), (0,), (256,), {"skew": 2}),
    "the tile from element 4": (LINEAR, "", (512,), (0,), (64,), {"tile": (128,), "corner": (4,)}),
    "the tile from element 2": (PLAIN, f"cells {UNALIGNED}", (512,), (0,), (64,), {"tile": (128,), "corner": (2,)}),
    "to the last element": (LINEAR, "", (300,), (44,), (256,), {}),
    "past the last element": (TENSOR, "may reach outside X", (300,), (48,), (256,), {}),
    "past a ragged end": ({"load": TENSOR}, "may reach outside X", (301,), (48,), (256,), {}),
    "past the last row": (TENSOR, "may reach outside X", (5, 32), (2, 0), (4, 32), {}),
    "from the first element": (LINEAR, "", (300,), (0,), (256,), {}),
    "before the first row": ({"load": TENSOR}, "may reach outside X", (5, 32), (-1, 0), (4, 32), {}),
}
KINDS = ["load", "store", "reduction"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", CONDITIONS)
def test_each_side_of_each_condition(launch, name, kind):
    way, because, shape, origin, extents, more = CONDITIONS[name]
    check(launch, kind, way.get(kind) if isinstance(way, dict) else way, because, shape, origin, extents, **more)


@pytest.mark.parametrize("transposes", [False, True])
def test_a_swizzled_tile_takes_the_tensor_form(launch, transposes):
    """A tile that is read by columns gets a swizzle. It lies behind a buffer of 128 bytes."""

    @T.prim_func
    def main(
        X: T.Tensor((32, 32), "float32"),
        Read: T.Tensor((32, 32), "float32"),
        Stored: T.Tensor((32, 32), "float32"),
        Added: T.Tensor((32, 32), "float32"),
    ):
        with T.Kernel(1, threads=64):
            small, tile = T.alloc_shared((32,), "float32"), T.alloc_shared((32, 32), "float32")
            T.fill(small, 0)
            T.copy(X, tile)
            for i, j in T.Parallel(32, 32):
                Read[i, j] = (tile[j, i] if transposes else tile[i, j]) + small[j]
            T.copy(tile, Stored)
            T.atomic_add(Added, tile, use_tma=True)

    x, outputs = np.arange(1024, dtype=np.float32).reshape(32, 32), np.zeros((3, 32, 32), np.float32)
    ways = dict.fromkeys(KINDS, TENSOR if transposes else LINEAR)
    launch(main, x, *outputs, because="tile is swizzled" * transposes, **ways)
    np.testing.assert_array_equal(outputs, [x.T if transposes else x, x, x])


@pytest.mark.parametrize(("length", "way"), [(1024, TENSOR), (1000, TENSOR), (0, PLAIN)])
def test_a_length_known_only_at_launch(launch, length, way):
    n = T.dynamic("n")

    @T.prim_func
    def main(X: T.Tensor((n,), "float32"), Y: T.Tensor((1024,), "float32")):
        with T.Kernel(4, threads=64) as b:
            tile = T.alloc_shared((256,), "float32")
            T.copy(X[b * 256], tile)
            T.copy(tile, Y[b * 256])

    x, y = numbers(length), np.ones(1024, np.float32)
    launch(main, x, y, load=way, store=LINEAR)
    np.testing.assert_array_equal(y, np.pad(x, (0, 1024 - length)))


@pytest.mark.parametrize("kind", ["load", "store"])
def test_it_can_be_turned_off_for_a_copy_or_a_kernel(launch, kind):
    check(launch, kind, PLAIN, "turned off for this copy", (64,), (0,), (64,), disable_tma=True)
    check(launch, kind, PLAIN, "turned off for this kernel", (64,), (0,), (64,), pass_configs=NO_TMA)


@pytest.mark.parametrize("policy", ["evict_first", "evict_last"])
@pytest.mark.parametrize("kind", ["load", "store"])
@pytest.mark.parametrize(("way", "shape"), [(LINEAR, (8, 32)), (TENSOR, (8, 64)), (PLAIN, (8, 32))])
def test_the_eviction_policy_reaches_the_instruction(launch, target, policy, kind, way, shape):
    keywords = {"eviction_policy": policy, "disable_tma": way is PLAIN}
    text = check(launch, kind, way, "", shape, (0, 0), (8, 32), **keywords)
    if "cuda" not in target:
        return
    program = one_copy(kind, shape, (0, 0), (8, 32), "float32", **keywords)
    assembly = tilebridge.compile(program, target=target.removeprefix("sim:")).get_assembly()
    is_bulk = way is not PLAIN and target in WITH_TMA
    assert bool(re.search(rf"L2::{policy}.*; cp\.async\S+L2::cache_hint", assembly)) == is_bulk
    assert (f"{policy} has no effect" in text) != is_bulk


def test_an_unknown_eviction_policy_is_refused():
    with pytest.raises(ProgramError, match="evict_normal, evict_first, evict_last"):
        one_copy("load", (64,), (0,), (64,), "float32", eviction_policy="first")


REDUCTIONS = {"add": np.add, "min": np.fmin, "max": np.fmax}
REDUCTIONS |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}


def reductions(dtype, width):
    """Three blocks apply their tiles to each row of Cells, with an operation for each row."""
    names = list(REDUCTIONS)[: 3 if "float" in dtype else 6]

    @T.prim_func
    def main(
        X: T.Tensor((3, 4, 32), dtype),
        A: T.Tensor((4, width), dtype),
        B: T.Tensor((4, width), dtype),
        C: T.Tensor((4, width), dtype),
        D: T.Tensor((4, width), dtype),
        E: T.Tensor((4, width), dtype),
        F: T.Tensor((4, width), dtype),
    ):
        with T.Kernel(3, threads=64) as b:
            tile = T.alloc_shared((4, 32), dtype)
            T.copy(X[b, :, :], tile)
            for name, cells in list(zip(names, (A, B, C, D, E, F), strict=False)):
                getattr(T, f"atomic_{name}")(cells[0, 0], tile, use_tma=True)

    return main, names


@pytest.mark.parametrize(("way", "width"), [(LINEAR, 32), (TENSOR, 48)])
@pytest.mark.parametrize(
    "dtype", ["int16", "int32", "uint32", "int64", "uint64", "float16", "bfloat16", "float32", "float64"]
)
def test_every_reduction(launch, dtype, way, width):
    generator, kind = np.random.default_rng(0), DTYPES[dtype].numpy
    choices = [-3, -1, 2, 5, 0, np.nan] if "float" in dtype else generator.integers(-(2**63), 2**63, 99)
    x, cells = (generator.choice(choices, shape).astype(kind) for shape in ((3, 4, 32), (6, 4, width)))
    (program, names), expected = reductions(dtype, width), cells.copy()
    lacks_all = dtype == "int16" or (dtype in ("int64", "float64") and way == TENSOR)
    launch(program, x, *cells, reduction=PLAIN if lacks_all else way)
    with np.errstate(invalid="ignore"):
        for (row, name), tile in itertools.product(enumerate(names), x):
            expected[row, :, :32] = REDUCTIONS[name](expected[row, :, :32], tile)
    shown = np.float64 if "float" in dtype else kind
    np.testing.assert_array_equal(cells.astype(shown), expected.astype(shown))


@pytest.mark.parametrize(
    ("keywords", "because"),
    [
        ({"memory_order": "release"}, "has a memory order"),
        ({"return_prev": True}, "no bulk reduction"),
        ({"scope": "system"}, "system scope"),
    ],
    ids=str,
)
def test_a_reduction_that_the_engine_cannot_stand_for_keeps_its_atomics(launch, keywords, because):
    @T.prim_func
    def main(Cells: T.Tensor((64,), "float32")):
        with T.Kernel(3, threads=64):
            tile = T.alloc_shared((64,), "float32")
            T.fill(tile, 2)
            T.atomic_add(Cells, tile, use_tma=True, **keywords)

    cells = np.ones(64, np.float32)
    launch(main, cells, because=because, reduction=PLAIN)
    assert (cells == 7).all()


def test_a_tile_is_refilled_only_when_its_reduction_has_read_it(launch):
    @T.prim_func
    def main(Cells: T.Tensor((16, 16), "float32")):
        with T.Kernel(2, threads=64):
            tile = T.alloc_shared((16, 16), "float32")
            for step in T.serial(5):
                T.fill(tile, step)
                T.atomic_add(Cells, tile)

    cells = np.zeros((16, 16), np.float32)
    launch(main, cells, reduction=LINEAR)
    assert (cells == 20).all()


@pytest.mark.parametrize("trips", [1, 2])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_an_accumulator_is_added_through_shared_memory(launch, dtype, trips):
    @T.prim_func
    def main(A: T.Tensor((60, 96), "float16"), B: T.Tensor((96, 72), "float16"), C: T.Tensor((60, 72), dtype)):
        with T.Kernel(2, 3, threads=128) as (x, k):
            a, b = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 64), "float16")
            product = T.alloc_fragment((64, 64), "float32")
            T.copy(A[0, k * 32], a)
            T.copy(B[k * 32, x * 64], b)
            for _ in T.serial(trips) if trips > 1 else [0]:
                T.gemm(a, b, product, clear_accum=True)
                T.atomic_add(C[0, x * 64], product)

    a, b, c = numbers((60, 96), "float16") % 3, numbers((96, 72), "float16") % 4, np.ones((60, 72), dtype)
    launch(main, a, b, c, load=TENSOR, reduction=TENSOR)
    np.testing.assert_array_equal(c, a.astype(np.float32) @ b * trips + 1)


def test_a_block_that_acquires_a_flag_sees_the_store_before_its_release(launch):
    @T.prim_func
    def main(Flag: T.Tensor((1,), "int32"), Data: T.Tensor((256,), "float32"), Seen: T.Tensor((256,), "float32")):
        with T.Kernel(2, threads=64) as b:
            tile, leads = T.alloc_shared((256,), "float32"), T.get_thread_binding() == 0
            if b == 0:
                T.fill(tile, 7)
                T.copy(tile, Data)
                if leads:
                    T.atomic_store(Flag[0], 1, memory_order="release")
            else:
                if leads:
                    while T.atomic_load(Flag[0], memory_order="acquire") == 0:
                        pass
                T.copy(Data, tile)
                T.copy(tile, Seen)

    data, seen = np.zeros((2, 256), np.float32)
    launch(main, np.zeros(1, np.int32), data, seen)
    assert (seen == 7).all()


def test_bulk_stores_and_reductions_have_landed_after_a_grid_sync(launch):
    @T.prim_func
    def main(Rows: T.Tensor((3, 64), "int32"), Sum: T.Tensor((64,), "int32"), Seen: T.Tensor((3, 64), "int32")):
        with T.Kernel(3, threads=64) as b:
            tile = T.alloc_shared((64,), "int32")
            T.fill(tile, b + 1)
            T.copy(tile, Rows[b, :])
            T.atomic_add(Sum, tile)
            T.sync_grid()
            for i in T.Parallel(64):
                Seen[b, i] = Sum[i] * 10 + Rows[2 - b, i]

    rows, seen = np.zeros((2, 3, 64), np.int32)
    launch(main, rows, np.zeros(64, np.int32), seen, store=LINEAR, reduction=LINEAR)
    assert (seen.T == [63, 62, 61]).all()


def test_a_load_sees_what_the_kernel_has_stored(launch):
    @T.prim_func
    def main(X: T.Tensor((256,), "float32"), Y: T.Tensor((256,), "float32")):
        with T.Kernel(1, threads=64):
            tile = T.alloc_shared((256,), "float32")
            for i in T.Parallel(256):
                X[255 - i] = i
            T.copy(X, tile)
            T.copy(tile, Y)

    x, y = np.zeros((2, 256), np.float32)
    launch(main, x, y, because="the kernel may write to X", load=PLAIN)
    assert y.tolist() == list(range(255, -1, -1))


@pytest.mark.parametrize("manual", [False, True])
def test_loads_until_the_data_say_stop(launch, manual):
    """The place of each load comes from the last one. With no automatic barriers, the engine still gets its own."""

    @T.prim_func
    def main(Links: T.Tensor((8, 64), "int32"), Sums: T.Tensor((3, 64), "int32")):
        with T.Kernel(3, threads=64) as b:
            row, t = T.alloc_shared((64,), "int32"), T.get_thread_binding()
            at, total = T.alloc_var("int32", b), T.alloc_var("int32", 0)
            while True:
                T.copy(Links[at, 0], row)
                total += row[63 - t]
                at = row[0]
                if at == 0:
                    break
            Sums[b, t] = total

    links, sums = numbers((8, 64), "int32"), np.zeros((3, 64), np.int32)
    links[:, 0] = [5, 9, 0, 0, 0, 7, 0, 2]
    launch(
        main, links, sums, load=TENSOR, pass_configs={tilebridge.PassConfigKey.TL_DISABLE_THREAD_STORAGE_SYNC: manual}
    )
    np.testing.assert_array_equal(sums[:, ::-1], [links[[0, 5, 7, 2]].sum(axis=0), links[1], links[2]])


def row_sums(stages):
    """Each block loads some rows of X in a loop, and every other one of Z. The tiles are also written in place."""

    @T.prim_func
    def main(
        X: T.Tensor((8, 128), "float32"),
        Z: T.Tensor((8, 128), "float32"),
        Trips: T.Tensor((4,), "int32"),
        Y: T.Tensor((4, 128), "float32"),
    ):
        with T.Kernel(4, threads=96) as b:
            x, z = T.alloc_shared((128,), "float32"), T.alloc_shared((128,), "float32")
            total = T.alloc_fragment((128,), "float32")
            T.clear(total)
            T.clear(z)
            for _ in T.serial(2):
                for row in T.Pipelined(Trips[b], num_stages=stages) if stages else T.serial(Trips[b]):
                    T.copy(X[row % 8, :], x)
                    if row % 2 == 1:
                        T.copy(Z[row % 8, :], z)
                    for i in T.Parallel(128):
                        x[i] += z[127 - i]
                    for i in T.Parallel(128):
                        total[i] += x[127 - i]
            T.copy(total, Y[b, :])

    return main


@pytest.mark.parametrize("stages", [0, 2, 3])
def test_loads_in_loops_and_branches(launch, target, stages):
    x, z, trips = numbers((8, 128)), numbers((8, 128), start=9), np.array([0, 1, 2, 7], np.int32)
    y, expected = np.zeros((2, 4, 128), np.float32)
    text = launch(row_sums(stages), x, z, trips, y, load=LINEAR)
    assert ("pipelined" in text) == bool(stages) or target == "cpu"
    for block, count in enumerate(trips):
        latest = np.zeros(128, np.float32)
        for row in [*range(count)] * 2:
            latest = z[row] if row % 2 else latest
            expected[block] += x[row, ::-1] + latest
    np.testing.assert_array_equal(y, expected)


def pipelined_gemm(stages):
    @T.prim_func
    def main(A: T.Tensor((128, 200), "float16"), B: T.Tensor((200, 64), "float16"), C: T.Tensor((128, 64), "float32")):
        with T.Kernel(2, threads=128) as y:
            a, b = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 64), "float16")
            product = T.alloc_fragment((64, 64), "float32")
            T.clear(product)
            for k in T.Pipelined(7, num_stages=stages):
                T.copy(A[y * 64, k * 32], a)
                T.copy(B[k * 32, 0], b, disable_tma=stages == 4)
                T.gemm(a, b, product)
            T.copy(product, C[y * 64, 0])

    return main


@pytest.mark.parametrize("stages", [2, 3, 4])
def test_a_pipeline_with_no_producer_role(launch, stages):
    a, b, c = numbers((128, 200), "float16") % 3, numbers((200, 64), "float16") % 4, np.ones((128, 64), np.float32)
    launch(pipelined_gemm(stages), a, b, c, pass_configs=NO_ROLES, load=TENSOR, store=TENSOR)
    np.testing.assert_array_equal(c, a.astype(np.float32) @ b)


@pytest.mark.parametrize("arch", [arch for arch, target in TARGETS.items() if "bulk_copy" in target.features])
def test_every_target_with_tma_compiles_its_forms(arch):
    programs = [row_sums(2), pipelined_gemm(3), reductions("uint64", 32)[0], reductions("bfloat16", 48)[0]]
    for program in programs:
        assert "cp.async.bulk" in tilebridge.compile(program, target=f"cuda:{arch}").get_assembly()
