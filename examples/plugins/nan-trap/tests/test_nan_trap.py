import numpy as np
import pytest

import tilebridge
import tilebridge.language as T


def logarithms(way):
    @T.prim_func
    def main(X: T.Tensor((100,), "float32"), Y: T.Tensor((100,), "float32")):
        with T.Kernel(1):
            y = T.alloc_fragment((128,), "float32")
            for i in T.Parallel(128):
                y[i] = T.log(X[i] - 1)  # A NaN beyond the tensor's end, where nothing is stored.
                if way == "store":
                    Y[i] = y[i]
                if way == "atomic_add":
                    T.atomic_add(Y[i], y[i])
            if way == "copy":
                T.copy(y, Y[0])

    return main


@pytest.mark.parametrize("target", ["cpu", "sim:cuda:sm_80"])
@pytest.mark.parametrize(
    ("way", "line"), [("store", r"Y\[i\] = y"), ("atomic_add", "T.atomic_add"), ("copy", "T.copy")]
)
def test_the_first_nan_stops_the_kernel_at_its_line(target, way, line):
    kernel = tilebridge.compile(logarithms(way), target=target)
    x, y = np.arange(2, 102, dtype=np.float32), np.zeros(100, np.float32)
    kernel(x, y)
    np.testing.assert_allclose(y, np.log(x - 1), rtol=1e-6)
    x[57] = 0
    with pytest.raises(tilebridge.TileError, match=f"(?s)a NaN is stored to Y.*{line}"):
        kernel(x, y)
    assert not np.isnan(y).any()
