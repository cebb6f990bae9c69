"""Every refusal names the user's line, the offending values and a way out."""

import runpy
import textwrap

import numpy as np
import pytest

import tilebridge
import tilebridge.language as T
from tilebridge import TileError

MODULE = "import tilebridge\nimport tilebridge.language as T\n"
KERNEL = """\
@T.prim_func
def kernel(A: T.Tensor((128,)), M: T.Tensor((12, 64)), I: T.Tensor((128,), "int32"), n: T.int32):
    with T.Kernel(4) as b:
        t = T.get_thread_binding()
        S, F = T.alloc_shared((64,), "float32"), T.alloc_fragment((16, 32), "float32")
"""

# Each case is source, in which `# !` marks the line that the error must name, and text that the error must hold.
IN_KERNEL = [
    ("x = 0\nif t > 3:\n    x = 1\nA[t] = x  # !", "`x` was rebound under a device branch"),
    ("if t > 3:\n    x = 1\nelse:\n    x = 2\nA[t] = x  # !", "x = T.alloc_var"),
    ("x = 1\nif t > 3:\n    x = 2\nelse:\n    x = 1\nA[t] = x  # !", "`x` was rebound"),
    ("if t > 3:\n    x = 1\nelse:\n    A[t] = x  # !", "only in the other arm"),
    ("x = 0\nfor k in range(n):\n    x = k\nA[t] = x  # !", "rebound under a device loop"),
    ("x = 0\nfor k in range(4):\n    x += 1  # !\n    A[k] = x", "both read and rebound"),
    (
        "x = 0\nfor k in range(4):\n    if k == t:\n        x = 1\n    else:\n        A[k] = x  # !",
        "both read and rebound",
    ),
    ("x = I[t]\nwhile x > 0:\n    x = x - 1  # !", "both read and rebound"),
    ("x = [0]\nif t > 3:\n    x[0] = 1  # !", "a Python list is changed"),
    ("for k in range(4):\n    x = A[k]\nA[t] = x  # !", "`x` is used after the end of a device loop"),
    ("for k in (1, 2):\n    if t == k:\n        break  # !", "a loop that Python unrolls"),
    ("for k in T.Parallel(8):\n    break  # !", "cannot leave T.Parallel"),
    ("T.loop_break()  # !", "no serial loop"),
    ("for k in range(n):  # !\n    pass\nelse:\n    pass", "cannot have an `else`"),
    ("for i, j in T.Parallel(8):  # !\n    pass", "1 extents but 2 variables"),
    ("for i in T.Parallel():  # !\n    pass", "has no extents"),
    ("for i in T.serial(0, 8, 0):  # !\n    pass", "step cannot be 0"),
    ("for i in T.serial(8 / 2):  # !\n    pass", "`4.0` is a float"),
    ("for i in T.Pipelined(8, num_stages=-1):  # !\n    pass", "num_stages is -1"),
    ("x = [i for i in T.serial(4)]  # !", "cannot iterate over a device loop"),
    ("for x in S:  # !\n    pass", "cannot iterate over S [64]"),
    ("k = 0\nwhile k < 1:  # !\n    pass", "still running"),
    ("for k in [0] * 10**6:\n    T.sync_threads()  # !", "more than 50000 statements"),
    ("for k in range(2):\n    A[t] = [1, 2][k]  # !", "`k` is known only on the device"),
    ("def f(x):\n    return 1 if x > 3 else 2  # !\nf(t)", "@T.macro"),
    ("import math\nA[t] = math.exp(A[t])  # !", "Python needs a float now"),
    ("x = S if t > 3 else A  # !", "only between scalars"),
    ("@T.macro\ndef f():\n    if t > 3:\n        return 1  # !\nf()", "`return` is under a device branch"),
    ("@T.macro\ndef f():\n    f()  # !\nf()", "more than 90 deep"),
    ("@T.macro\ndef f(x):\n    pass\nf()  # !", "cannot call the macro f"),
    ("@T.macro\ndef f(x: T.Ref):\n    pass\nf(t + 1)  # !", "cannot refer to `thread + 1`"),
    ("A[t] = t / 2  # !", "Use `//`"),
    ("A[t] = A[t] % 2  # !", "need integers, not float32"),
    ("A[t] = A[t] & 1  # !", "a bit operation needs integers"),
    ("A[t] = ~A[t]  # !", "`~` needs an integer"),
    ("A[t] = t ** t  # !", "constant exponent"),
    ("A[t] = t + (1 << 70)  # !", "does not fit in 64 bits"),
    ("A[t] = T.ceildiv(t, 0)  # !", "divisor is 0"),
    ("A[t] = T.exp(S)  # !", "not S [64]"),
    ("A[t] = T.exp(1, 2)  # !", "T.exp got 2 arguments"),
    ("A[t] = T.popcount(A[t])  # !", "needs an integer, not float32"),
    ("A[t] = T.reinterpret(A[t], 'int16')  # !", "32 bits of float32 as the 16 of int16"),
    ("A[t] = T.infinity('int32')  # !", "int32 has no infinity"),
    ("A[t] = T.round(A[t], 'up')  # !", "no rounding mode 'up'"),
    ("A[t] = T.cast(t, 'float16', round='rz')  # !", "round='rz'"),
    ("A[t] = T.cast(t, 'real')  # !", "'real' is not a dtype"),
    ("T.alloc_shared((4,), 'float6_e2m3fn')  # !", "float6_e2m3fn is not supported"),
    ("A[t] = missing  # !", "NameError: name 'missing' is not defined"),
    ("T.copy(A[0], S, speed=3)  # !", "unexpected keyword argument 'speed'"),
    ("A[A[t]] = 1  # !", "`A[thread]` is a float"),
    ("M[t] = 1  # !", "M [12, 64] has 2 axes, but 1 are indexed"),
    ("A[t] = S[-1]  # !", "index -1 is outside axis 0 of S [64]"),
    ("T.copy(A[0:32], S[40:72])  # !", "index 71 is outside axis 0 of S [64]"),
    ("T.copy(A[0:32], S)  # !", "cannot copy A [32] to S [64]"),
    ("T.copy(A[0], F)  # !", "A [128] has too few axes for F [16, 32]"),
    ("T.copy(A[0:128:2], S)  # !", "the step 2"),
    ("T.copy(A[64:-1], S)  # !", "ends before it starts"),
    ("T.copy(3, S)  # !", "needs a buffer"),
    ("A[0:3] = 1, 2  # !", "cannot assign 2 values to A [3]"),
    ("x = T.alloc_shared((n,), 'float32')  # !", "the shape of x must be known at compile time"),
    ("x = T.alloc_local((0,), 'float32')  # !", "x has the shape [0]"),
    ("T.alloc_shared((1,) * 17, 'float32')  # !", "17 axes"),
    ("T.alloc_shared((4,), 'float32', 'shared.tmem')  # !", "'shared.tmem' is not supported"),
    ("T.alloc_var('int32', 1, init=2)  # !", "2 initial values"),
    ("T.alloc_var('int32', 'shared')  # !", "belongs to one thread"),
    ("x, y = T.alloc_var('int32')  # !", "cannot be unpacked"),
    ("T.alloc_global((t,), 'int32')  # !", "not known at the launch"),
    ("T.reshape(S, (8, 9))  # !", "float32 [8, 9] is not the size of S [64]"),
    ("T.view(S[0:4], (2, 2))  # !", "needs a whole buffer"),
    ("T.annotate_layout({M: T.Layout((12, 64), lambda i, j: [i // 8, j, i % 8])})  # !", "over [2, 64, 8]"),
    ("T.annotate_layout({M: T.Layout((64,), lambda i: i)})  # !", "for the shape [64], not for M [12, 64]"),
    ("T.annotate_layout({A: tilebridge.layout.make_swizzled_layout(A)})  # !", "cannot take this kind of layout"),
    ("T.annotate_layout({3: None})  # !", "`3` is not a buffer"),
    ("A[t] = 0\nT.annotate_layout({A: T.Layout((128,), lambda i: i)})  # !", "after its first use"),
    ("T.gemm(F, F, F)  # !", "16 x 32 (F) by 16 x 32 (F) into 16 x 32 (F)"),
    ("T.gemm(M, F, F)  # !", "M [12, 64], is in global memory"),
    ("T.gemm(S, F, F)  # !", "S [64], is not a matrix"),
    ("H = T.alloc_shared((32, 32), 'float16')\nT.gemm(F, H, F)  # !", "F of float32 by H of float16"),
    ("C = T.alloc_fragment((16, 16), 'int32')\nT.gemm(F, F, C, transpose_B=True)  # !", "to C of int32"),
    ("T.gemm(F, F, F, mbar=S)  # !", "`mbar`"),
    ("for i in T.Parallel(4):\n    T.gemm(F, F, F)  # !", "cannot be inside T.Parallel"),
    ("for i in T.Parallel(4):\n    T.sync_threads()  # !", "cannot be inside T.Parallel"),
    ("for i in T.Parallel(4):\n    T.thread_return()  # !", "cannot end inside T.Parallel"),
    ("T.reduce_sum(F, S, dim=0)  # !", "along axis 0 gives [32], not S [64]"),
    ("T.reduce_sum(F, S, dim=2)  # !", "has no axis 2"),
    ("T.reduce_bitor(F, S[0:16])  # !", "needs integers, not float32"),
    ("T.reduce(F, S[0:16], 'mean')  # !", "no reduction 'mean'"),
    ("T.reduce_sum(A[0:n], S[0:1])  # !", "dynamic in size"),
    ("T.fold([F, F], [S[0:16]], 1, max, 0)  # !", "do not pair up"),
    ("T.fold(F, S[0:16], 1, lambda a, b: (a, b), 0.0)  # !", "must each have 1 values"),
    ("T.fold(F, S[0:16], 1, lambda a, b: a + b + t, 0.0)  # !", "only its arguments and constants"),
    ("T.atomic_load(I[b], memory_order='release')  # !", "It takes relaxed, consume, acquire, seq_cst."),
    ("T.atomic_store(I[b], 1, 'acquire')  # !", "It takes relaxed, release, seq_cst."),
    ("T.atomic_add(I[b], 1, 'strong')  # !", "relaxed, consume, acquire, release, acq_rel, seq_cst"),
    ("T.atomic_add(I[b], 1, scope='gpu')  # !", "It takes block, device, system."),
    ("T.atomic_or(A[b], 1)  # !", "no meaning for A of float32"),
    ("T.atomic_add(F[0, 0], 1)  # !", "a fragment buffer"),
    ("T.atomic_add(A[0:32], S)  # !", "cannot apply S [64] to A [32]"),
    ("T.atomic_addx4(A[0:2], S[0])  # !", "needs 4 consecutive elements"),
    ("T.atomic_addx2(A[0], 1)  # !", "cannot add `1`"),
    ("T.sync_threads(arrive_count=64)  # !", "arrive_count=64 has no barrier_id"),
    ("T.sync_threads(16, 64)  # !", "no barrier 16"),
    ("T.sync_threads(1, 48)  # !", "cannot wait for 48 threads"),
    ("T.shfl_xor(t, 1, width=12)  # !", "the width 12"),
    ("T.thread_group(96, 64)  # !", "no 64 threads from 96"),
    ("T.get_thread_binding(3)  # !", "no axis 3"),
    ("with T.Kernel(1):  # !\n    pass", "inside another T.Kernel"),
    ("A[t] = T.dynamic('m')  # !", "no parameter gives a value to `m`"),
    ("T.const('m')  # !", "T.const belongs in a @tilebridge.jit function"),
    ("T.empty((4,))  # !", "T.empty is inside T.Kernel"),
    ("T.tcgen05_gemm(A, S)  # !", "T.tcgen05_gemm is not supported"),
    ("for i in T.Parallel(4): A[i] = T.shfl_xor(A[i], 1)  # !", "A shuffle needs several threads together"),
    ("for i in T.unroll(10**7): A[i] = 1  # !", "unrolls to more than 50000 statements"),
    ("for i in iter(int, 1): pass  # !", "still running after 50000 rounds"),
    ("T.alloc_local((10**8,))  # !", "400000000 bytes on each thread"),
    ("T.reduce_summ(F, S)  # !", "Did you mean T.reduce_sum?"),
    ("tilebridge.layout.make_volta_layout(S)  # !", "tilebridge.layout.make_volta_layout is not supported"),
]

HEAD = "@T.prim_func\ndef kernel(A: T.Tensor((8,)), n: T.int32):\n"
EAGER = "@tilebridge.jit\ndef f(A):\n"
TAIL = "    with T.Kernel(1):\n        pass\n"

IN_MODULE = [
    (HEAD + "    A[0] = 1  # !", "is outside T.Kernel"),
    (HEAD + "    if n > 3:  # !\n        pass", "a branch outside T.Kernel"),
    (HEAD + "    assert n > 3  # !", "an `assert` outside T.Kernel"),
    (HEAD + "    with T.Kernel(1, 2) as (x, y, z):  # !\n        pass", "2 axes, but 3 block ids"),
    (HEAD + "    T.Kernel(1, 1, 1, 1)  # !", "the grid has 4 axes"),
    (HEAD + "    T.Kernel(1, threads=0)  # !", "cannot have 0 threads"),
    (HEAD + "    T.Kernel(2, cluster_dims=2)  # !", "cluster_dims"),
    (
        HEAD
        + "    with T.Kernel(1):\n        S = T.alloc_shared((8,))\n    with T.Kernel(1):\n        T.copy(S, A)  # !",
        "S was allocated by another T.Kernel",
    ),
    (HEAD + TAIL + "kernel()  # !", "traced, but not compiled"),
    ("@T.prim_func\ndef kernel():  # !\n    pass", "kernel has no T.Kernel"),
    ("@T.prim_func\ndef kernel(\n    A,  # !\n):\n    pass", "A is neither a tensor nor a scalar"),
    ("@T.prim_func\ndef kernel(A: 'T.Tensor(rows)'):  # !\n    pass", "name 'rows' is not defined"),
    ("@T.prim_func\ndef kernel(A: T.Tensor((8,))):  # !\n" + TAIL + "    return A", "cannot return `A [8]`"),
    ("T.prim_func(lambda: None)  # !", "cannot read the source"),
    ("T.prim_func(3)  # !", "expected a Python function, not 3"),
    ("T.Tensor((-1, 4))  # !", "negative extent"),
    ("T.StridedTensor((4, 4), (1,))  # !", "2 axes, but there are 1 strides"),
    ("T.dynamic('')  # !", "no size is named"),
    ("T.sync_threads()  # !", "no kernel is being traced"),
    ("T.fp8.determine_fp8_type('e3m4')  # !", "no 8-bit float format 'e3m4'"),
    (EAGER + "    A.shape  # !\n    A: T.Tensor((4,))\nf.trace()", "A is used before its annotation"),
    (EAGER + "    n = T.const('n')  # !\n    A: T.Tensor((n,))\n" + TAIL + "f.trace()", "pass `n=...` to .compile()"),
    (EAGER + "    n = T.const('n')\n    A: T.Tensor((n,))  # !\nf.trace(T.Tensor((2, 3)))", "has the shape (2, 3)"),
    (
        "@tilebridge.jit\ndef f(A):  # !\n    A: T.Tensor((4,))\n" + TAIL + "f.trace(m=3)",
        "no parameter or constant named m",
    ),
]

CASES = [(KERNEL + textwrap.indent(source, " " * 8), text) for source, text in IN_KERNEL] + IN_MODULE


def error_of(tmp_path, source):
    path = tmp_path / "user.py"
    path.write_text(MODULE + source + "\n", encoding="utf-8")
    with pytest.raises(TileError) as caught:
        runpy.run_path(str(path))
    assert caught.value.span.file == str(path)
    return caught.value


@pytest.mark.parametrize(("source", "text"), CASES, ids=[text for _, text in CASES])
def test_refusal(tmp_path, source, text):
    error = error_of(tmp_path, source)
    assert text in error.message or text in error.hint
    assert error.span.text.endswith("# !")
    assert error.hint


def test_the_carets_count_characters(tmp_path):
    error = error_of(tmp_path, KERNEL + "        größe = 1 + (t / 2) * 3")
    assert error.span.excerpt().splitlines()[1:] == [
        "8 |         größe = 1 + (t / 2) * 3",
        "  |                      ^^^^^",
    ]


def test_a_very_long_expression_is_refused(tmp_path):
    assert "nests too deeply" in error_of(tmp_path, KERNEL + "        A[t] = t" + " + t" * 1500).message


def test_statements_carry_their_lines():
    @T.prim_func
    def kernel(A: T.Tensor((8,))):
        with T.Kernel(1):
            for i in T.Parallel(8):
                A[i] = 1

    (loop,) = kernel.program.kernels[0].body
    marked = [stmt.span.text[stmt.span.column : stmt.span.end_column] for stmt in (loop, *loop.body)]
    assert marked == ["T.Parallel(8)", "A[i] = 1"]


def test_the_users_own_exceptions_pass_through():
    with pytest.raises(AssertionError, match="too wide"):

        @T.prim_func
        def kernel(A: T.Tensor((8,))):
            assert A.shape[0] < 4, "too wide"


def test_an_unbuilt_name_can_be_probed():
    assert not hasattr(T, "tcgen05_gemm")


def test_an_eager_mismatch_names_the_parameter():
    @tilebridge.jit(target="sim:cuda:sm_80")
    def copy(Source, Dest):
        n = T.const("n")
        Source: T.Tensor((n,))
        Dest: T.Tensor((n,))
        with T.Kernel(1):
            T.copy(Source, Dest)

    with pytest.raises(TileError, match="Dest"):
        copy(np.zeros(4, np.float32), np.zeros(5, np.float32))
