import numpy as np
from numpy.testing import assert_allclose

import tilebridge
import tilebridge.language as T
from tests.core.passes.bare import ptx_of


@T.prim_func
def in_branches(Out: T.Tensor((6, 3, 32), "float32"), width: T.int32, heat: T.float32):
    with T.Kernel(6, threads=32) as block:
        for step in T.serial(3):
            for i in T.Parallel(32):
                if i % 3 == step:
                    Out[block, step, i] = T.float32(block // width) + T.exp(heat)
                else:
                    Out[block, step, i] = T.float32((block + step) % width) - T.exp(heat)


def test_a_value_leaves_only_the_loops_that_do_not_change_it(run, target):
    out, (block, step, i) = np.zeros((6, 3, 32), np.float32), np.indices((6, 3, 32))
    run(tilebridge.compile(in_branches), out, 4, 0.5)
    assert_allclose(out, np.where(i % 3 == step, block // 4 + np.exp(0.5), (block + step) % 4 - np.exp(0.5)), 1e-6)
    assert ptx_of(in_branches, target).count("ex2") == 1
