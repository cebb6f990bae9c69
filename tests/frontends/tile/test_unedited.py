"""What programs get when they import `tilelang` itself."""

import numpy as np
import pytest

import tilebridge
import tilebridge.compat.imports
import tilebridge.compat.language
import tilebridge.language


@pytest.mark.parametrize(("T", "kept"), [(tilebridge.language, 1 + 2.0**-20), (tilebridge.compat.language, 1)])
def test_only_tilelangs_own_module_multiplies_float32_as_tf32(T, kept):
    @T.prim_func
    def kernel(A: T.Tensor((16, 16)), B: T.Tensor((16, 16)), C: T.Tensor((16, 16))):
        with T.Kernel(1, threads=32):
            a, b, c = T.alloc_shared((16, 16)), T.alloc_shared((16, 16)), T.alloc_fragment((16, 16))
            T.copy(A, a)
            T.copy(B, b)
            T.gemm(a, b, c, clear_accum=True)
            T.copy(c, C)

    a, c = np.full((16, 16), 1 + 2.0**-20, np.float32), np.zeros((16, 16), np.float32)
    tilebridge.compile(kernel, target="sim:cuda:sm_80")(a, np.eye(16, dtype=np.float32), c)
    assert (c == kept).all()


def test_an_atomic_on_a_whole_buffer_of_one_element_acts_once(launch):
    T = tilebridge.compat.language

    @T.prim_func
    def kernel(X: T.Tensor((1,), "int32"), Total: T.Tensor((1,), "int32")):
        with T.Kernel(3) as block:
            own = T.alloc_local((1,), "int32")
            T.copy(X, own)
            T.atomic_add(Total, own)
            T.atomic_add(Total, X[0] * block)
            T.atomic_add(Total, 1)

    launch(kernel, np.array([100], np.int32), total := np.zeros(1, np.int32))
    assert total[0] == 603


def test_such_an_atomic_refuses_each_threads_own_value():
    T = tilebridge.compat.language
    with pytest.raises(tilebridge.TileError, match="each thread may have another value"):

        @T.prim_func
        def kernel(Total: T.Tensor((1,), "int32")):
            with T.Kernel(1):
                T.atomic_add(Total, T.get_thread_binding())


def test_the_stand_in_gives_tilelangs_version():
    assert tilebridge.compat.imports.StandIn("tilelang").__version__ == "0.1.16"
