"""The inputs behind the twelve kinds of fault that users of other compilers report, natively on `cpu`.

Where another file has the input, its test runs here on this target. A name starts with the number of its kind. The
input that waits for a flag is in test_cpu_waiting.py, and the tracer refuses an illegal order for every target.
Streams, graphs, 64-lane waves and a second device mean nothing here.
"""

import subprocess
import sys

import numpy as np
import pytest

import tilebridge
import tilebridge.language as T
from tests.core.passes import test_atomics as atomics
from tests.core.passes import test_bulk_copies as copies
from tests.core.passes import test_shuffles as shuffles
from tests.frontends.tile import test_intrinsics as intrinsics
from tests.frontends.tile import test_scalars as scalars
from tests.frontends.tile import test_signatures as signatures
from tests.frontends.tile import test_threads as threads
from tests.frontends.tile import test_tiles as tiles
from tests.fuzz import harness
from tests.fuzz import test_hard_cases as hard_cases
from tests.runtime import test_arguments as arguments
from tests.runtime import test_autotune as autotune
from tests.runtime import test_cache as cache
from tests.runtime import test_calls as calls
from tests.runtime import test_jit as jit
from tests.runtime.kernels import add_one
from tilebridge.backends.cpu import waiting
from tilebridge.core.errors import ArgumentError

pytestmark = [pytest.mark.parametrize("target", ["cpu"], indirect=True), pytest.mark.usefixtures("natively")]


@pytest.fixture
def natively(target, monkeypatch):
    """Fails a test in which a kernel goes to the simulator."""
    found, obstacle = [], waiting.obstacle
    monkeypatch.setattr(waiting, "obstacle", lambda program: found.append(obstacle(program)) or found[-1])
    yield
    assert not any(found)


@pytest.fixture
def launch():
    """Takes, and ignores, what a test expects of a GPU's copy engine."""
    return lambda program, *arrays, **_: tilebridge.compile(program)(*arrays)


@pytest.fixture
def elementwise(launch):
    def apply(function, dtype, x, y):
        @T.prim_func
        def main(X: T.Tensor(x.shape, x.dtype), Y: T.Tensor(y.shape, y.dtype), Out: T.Tensor(x.shape, dtype)):
            with T.Kernel(1):
                for i in T.Parallel(len(x)):
                    Out[i] = function(X[i], Y[i])

        launch(main, x, y, out := np.zeros(x.shape, dtype))
        return out

    return apply


test_1_one_owner_swaps = atomics.test_one_owner_acts_for_the_replicas_of_a_small_tile
test_1_each_element_counts_once = atomics.test_a_tile_of_awkward_width_counts_each_element_once
test_1_a_reducer = intrinsics.test_a_reducer_counts_each_element_once
test_1_each_thread_acts = atomics.test_each_thread_acts_in_per_thread_code

test_2_the_value_converts = atomics.test_the_value_converts_to_the_destinations_dtype
test_2_a_vector_add = atomics.test_a_vector_add_at_any_position
test_2_masked_and_stray = atomics.test_a_masked_or_stray_atomic_touches_nothing_and_returns_zero
test_2_nan_and_signed_zero = atomics.test_min_and_max_ignore_nan_and_order_the_zeros
test_2_neighbours = atomics.test_a_16_bit_atomic_leaves_its_neighbour_alone

test_3_a_partial_wave = shuffles.test_a_sum_over_a_partial_wave
test_3_only_sync_warp = shuffles.test_a_wave_reduces_through_shared_memory_with_its_own_barrier

test_4_a_tile_behind_128_bytes = copies.test_a_swizzled_tile_takes_the_tensor_form

test_7_offsets_past_32_bits = signatures.test_offsets_past_32_bits

test_8_a_negative_fill = tiles.test_filling_int8_with_a_negative_number
test_8_narrow_integers_wrap = scalars.test_narrow_integers_wrap_after_each_step

test_9_dynamic_lengths = arguments.test_dynamic_lengths
test_9_views_inside_their_storage = arguments.test_views_that_start_inside_their_storage
test_9_strides = arguments.test_strides
test_9_one_tensor_twice = arguments.test_one_tensor_as_two_arguments

test_11_fresh_threads = calls.test_threads_share_a_kernel
test_11_a_tuned_sum_counts_once = autotune.test_the_first_call_of_a_tuned_sum_counts_once

test_12_an_int16_cell = threads.test_every_thread_adds_to_an_int16_cell
test_12_awkward_names = jit.test_awkward_names_compile_and_run
test_12_names_of_other_languages = signatures.test_names_that_mean_something_elsewhere
test_12_printed_text = threads.test_printed_text_stays_text


@pytest.mark.parametrize("order", ["acq_rel", "seq_cst"])
def test_2_a_tile_add_keeps_its_order(order):
    cells, values = np.zeros(256, np.float16), np.arange(256, dtype=np.float16)
    kernel = tilebridge.compile(atomics.tile_add("float16", order))
    kernel(cells, values)
    np.testing.assert_array_equal(cells, values * 3)
    swaps = [line for line in kernel.get_kernel_source().splitlines() if "cmpxchg" in line]
    assert {line.split()[-2] for line in swaps} == {order}


def test_3_a_gemm_on_32_threads():
    shuffles.test_a_gemm_on_32_threads_whatever_the_wave("cpu")


@pytest.mark.parametrize("kind", copies.KINDS)
@pytest.mark.parametrize(
    "name",
    ["200 bytes", "from element 1", "past the last row", "before the first row", "no bytes", "gaps in the tile"],
)
def test_4_awkward_copies(launch, name, kind):
    copies.test_each_side_of_each_condition(launch, name, kind)


@pytest.mark.parametrize(
    "name",
    [
        "48 of 64 threads mirror shared cells",
        "clear, fill a part, sum",
        "pipelines of no, one and two trips in four stages",
        "229 values on 128 threads",
        "a product feeds one that splits its waves differently",
    ],
)
def test_5_and_6_barriers_and_layouts(name):
    harness.check(hard_cases.source(hard_cases.CASES[name]), "cpu")


def test_8_division_rounds_down(elementwise):
    x, y = np.array([-1, 7], np.int32), np.array([512, -3], np.int32)
    assert elementwise(lambda a, b: a // b, "int32", x, y).tolist() == [-1, -3]
    assert elementwise(lambda a, _: a // 512, "int32", x, y).tolist() == [-1, 0]
    assert elementwise(T.ceildiv, "int32", x, y).tolist() == [0, -2]


def test_7_and_8_triton_truncates_and_wraps():
    pytest.importorskip("triton")
    from tests.frontends.triton import test_language

    def launch(kernel, grid, *args):
        tilebridge.from_triton(kernel)[grid](*args)

    test_language.test_division_truncates_and_int32_wraps(launch, 7)


@pytest.mark.parametrize("y", [np.zeros((8, 1), np.float32), np.zeros(8), np.zeros(9, np.float32)])
def test_9_a_wrong_rank_dtype_or_shape_is_named(y):
    with pytest.raises(ArgumentError, match="argument 'Y'"):
        add_one()(np.ones(8, np.float32), y)
    assert not y.any()


def test_10_a_factory_closed_over_two_values():
    factory = tilebridge.jit(jit.constant, out_idx=0)
    assert [factory(value)()[0] for value in (128, 256, 128)] == [128, 256, 128]


def test_10_cold_processes_share_a_folder_and_see_edits(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEBRIDGE_CACHE_DIR", str(tmp_path / "cache"))
    path, script = tmp_path / "script.py", cache.SCRIPT.replace("cuda:sm_80", "cpu").replace(".get_assembly()", "()[5]")
    path.write_text(script)
    assert [each.communicate()[0] for each in [cache.start(path) for _ in range(8)]] == ["123456\n"] * 8
    for old, new, value in [("123456", "654321", 654321), ("return VALUE", "return VALUE + 1", 123457)]:
        path.write_text(script.replace(old, new))
        assert int(subprocess.check_output([sys.executable, "-B", path])) == value


def test_10_a_folder_that_cannot_be_written_stops_nothing(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TILEBRIDGE_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert tilebridge.compile(jit.constant(8191), out_idx=0)().tolist() == [8191] * 4
