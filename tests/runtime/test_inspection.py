"""Passes, resources and layouts can be seen."""

import numpy as np
import pytest

import tilebridge
import tilebridge.language as T


@pytest.fixture(scope="module")
def kernel():
    @T.prim_func
    def square(A: T.Tensor((16, 64), "float16"), C: T.Tensor((16, 16), "float32")):
        with T.Kernel(1, threads=32):
            a, c = T.alloc_shared((16, 64), "float16"), T.alloc_fragment((16, 16), "float32")
            T.copy(A, a)
            T.gemm(a, a, c, transpose_B=True, clear_accum=True)
            T.copy(c, C)

    return tilebridge.compile(square, target="cuda:sm_80")


def test_each_pass_has_its_result_and_time(kernel):
    stages = kernel.passes()
    assert "T.gemm" in str(stages[0]) and "T.gemm" not in str(stages[-1])
    assert all(stage.seconds > 0 for stage in stages) and "infer_layouts" in [stage.name for stage in stages]


def test_explain_gives_the_occupancy(kernel):
    assert "at most 32 blocks on a multiprocessor, by the hardware's limit" in kernel.explain()


def test_a_fragment_far_beyond_the_registers_is_not_unrolled(run):
    @T.prim_func
    def column_sums(X: T.Tensor((32,), "float32"), Y: T.Tensor((32,), "float32")):
        with T.Kernel(1, threads=32):
            rows, sums = T.alloc_fragment((2048, 32), "float32"), T.alloc_fragment((32,), "float32")
            for i, j in T.Parallel(2048, 32):
                rows[i, j] = X[j] + i % 2
            T.reduce_sum(rows, sums, dim=0)
            T.copy(sums, Y)

    assert len(tilebridge.compile(column_sums, target="cuda:sm_80").get_assembly().splitlines()) < 2048
    result = run(tilebridge.compile(column_sums, out_idx=-1), np.arange(32, dtype=np.float32))
    assert result.tolist() == [2048 * j + 1024 for j in range(32)]


def test_an_accumulator_has_the_layout_of_the_ptx_manual(kernel):
    picture, (rows, columns) = kernel.layout("c"), np.indices((16, 16))
    assert (picture.places["thread"] == rows % 8 * 4 + columns % 8 // 2).all()
    assert picture._repr_html_().count("<td") == 256 and len(repr(picture).splitlines()) == 17


def test_a_swizzled_column_is_spread_over_the_banks(kernel):
    places = kernel.layout("a").places
    assert len(set(places["bank"][:8, 0])) == 8 and sorted(places["offset"].flat) == list(range(1024))
    with pytest.raises(tilebridge.TileError, match=r"(?s)no buffer 'b'.*a, "):
        kernel.layout("b")
