"""Reducers, persistent loops, random numbers, external functions and TileLang's other small operations."""

import numpy as np
import pytest

import tilebridge
import tilebridge.language as T

RANDOM = np.random.default_rng(0)


def test_a_reducer_counts_each_element_once(launch):
    @T.prim_func
    def kernel(X: T.Tensor((3, 48), "int32"), Out: T.Tensor((2, 3), "int32"), Least: T.Tensor((1,), "int32")):
        with T.Kernel(1, threads=128):
            x, result = T.alloc_fragment((3, 48), "int32"), T.alloc_fragment((1,), "int32")
            total, least = T.alloc_reducer(3, "int32", replication="all"), T.alloc_reducer((1,), "int32", op="min")
            T.copy(X, x)
            T.reducer_init(least, 50)
            for step in range(2):
                T.clear(total)
                for i, j in T.Parallel(3, 48):
                    total[i] += x[i, j] + step
                    T.reducer_update(least[0], x[i, j] + 7)
                T.finalize_reducer(total)
                total[2] = 0
                for i in T.Parallel(3):
                    Out[step, i] = total[i]
            T.finalize_reducer(least, result)
            T.copy(result, Least)

    x = RANDOM.integers(0, 99, (3, 48), np.int32)
    launch(kernel, x, out := np.zeros((2, 3), np.int32), least := np.zeros(1, np.int32))
    assert (out == np.array([x.sum(1), x.sum(1) + 48]) * [1, 1, 0]).all() and least[0] == x.min() + 7


def test_a_reducer_gathers_its_updates_in_registers(launch):
    @T.prim_func
    def kernel(X: T.Tensor((2, 8192), "float32"), Products: T.Tensor((2, 2), "float32"), Rows: T.Tensor((3,), "int32")):
        with T.Kernel(1):
            x = T.alloc_fragment((2, 256), "float32")
            products, rows = T.alloc_reducer((2, 2), "float32"), T.alloc_reducer(3, "int32")
            T.clear(products)
            T.fill(rows, 5)
            for k in range(32):
                T.copy(X[0, 256 * k], x)
                for a, b in T.grid(2, 2):
                    for j in T.Parallel(256):
                        products[a, b] += x[a, j] * x[b, j]
                for i, j in T.Parallel(4, 40):
                    if i < 3 and j < k:
                        rows[i] += i
            T.finalize_reducer(products, Products)
            T.finalize_reducer(rows, Rows)

    # Added one at a time, each of these ones would be lost beside the first product.
    x = np.ones((2, 8192), np.float32)
    x[0, 0] = 4096
    launch(kernel, x, products := np.zeros((2, 2), np.float32), rows := np.zeros(3, np.int32))
    np.testing.assert_allclose(products, x.astype(float) @ x.T, atol=64, rtol=0)
    assert (rows == 5 + 496 * np.arange(3)).all()


@pytest.mark.parametrize(("threads", "axis"), [((8, 4), 0), ((4, 16), 1), ((64, 2), 0), ((5, 3), 1)])
def test_an_all_reduce_over_one_axis_of_the_threads(launch, threads, axis):
    @T.prim_func
    def kernel(X: T.Tensor(threads, "int32")):
        with T.Kernel(1, threads=threads):
            x = T.thread_binding(0, threads[0], thread="threadIdx.x")
            y = T.thread_binding(0, threads[1], thread="threadIdx.y")
            total = T.alloc_local((1,), "int32")
            with T.attr(T.comm_reducer(lambda a, b: a + b, [0]), "reduce_scope", T.reinterpret(T.uint64(0), "handle")):
                T.evaluate(T.tvm_thread_allreduce(T.uint32(1), X[x, y], True, total[0], (x, y)[axis], dtype="handle"))
            X[x, y] = total[0]

    x = RANDOM.integers(0, 99, threads, np.int32)
    expected = x.sum(axis, keepdims=True)
    launch(kernel, x)
    assert (x == expected).all()


@pytest.mark.parametrize("shape", [(3, 16), (5, 11), (1, 3)])
def test_a_persistent_loop_visits_each_point_once(launch, shape):
    @T.prim_func
    def kernel(Visits: T.Tensor(shape, "int32")):
        with T.Kernel(4, threads=1) as block:
            for i, j in T.Persistent(shape, 4, block):
                Visits[i, j] += 1

    launch(kernel, visits := np.zeros(shape, np.int32))
    assert (visits == 1).all()


def test_im2col_and_a_tensor_over_anothers_data(launch):
    @T.prim_func
    def kernel(Image: T.Tensor((2, 5, 5, 3), "float32"), Out: T.Tensor((2, 3, 3, 32), "float32")):
        with T.Kernel(2, 2, threads=32) as (row, column):
            tile, flat = T.alloc_shared((16, 16)), T.Tensor((18, 32), "float32", Out.data)
            T.im2col(Image, tile, row, column, 3, 2, 1, 1)
            T.copy(tile, flat[row * 16, column * 16])

    image = RANDOM.random((2, 5, 5, 3), np.float32)
    launch(kernel, image, out := np.ones((2, 3, 3, 32), np.float32))
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(image, [(0, 0), (1, 1), (1, 1), (0, 0)]), (3, 3), (1, 2))
    assert (out[..., :27] == windows[:, ::2, ::2].transpose(0, 1, 2, 4, 5, 3).reshape(2, 3, 3, 27)).all()
    assert not out[..., 27:].any()


def test_transposes_quantifiers_dot_products_and_safe_values(launch):
    @T.prim_func
    def kernel(X: T.Tensor((4, 8), "int8"), Y: T.Tensor((8, 4), "int8"), Out: T.Tensor((5,), "int32")):
        with T.Kernel(1, threads=32):
            T.annotate_safe_value({X: -5})
            T.transpose(X, Y)
            if T.get_thread_binding() == 0:
                T.dp4a(X[1, 4], X[2, 0], Out[0])
                Out[1], Out[2], Out[3] = T.all_of(X[0, :]), T.any_of(X[0, :]), T.all_of(X[1, :])
                Out[4] = X[4, 0]

    x = (np.arange(32, dtype=np.int8) * 4).reshape(4, 8)
    launch(kernel, x, y := np.zeros((8, 4), np.int8), out := np.ones(5, np.int32))
    assert (y == x.T).all()
    assert out.tolist() == [1 + x[1, 4:].astype(int) @ x[2, :4], 0, 1, 1, -5]


@pytest.mark.parametrize("name", ["asinh", "acosh", "atanh"])
def test_inverse_hyperbolic_functions(elementwise, name):
    x = np.float32({"asinh": [-1e30, -2, 1e-8, 0], "acosh": [1, 1.001, 7, 1e30], "atanh": [-0.99, 1e-8, 0.5, 1]}[name])
    with np.errstate(divide="ignore"):
        np.testing.assert_allclose(elementwise(getattr(T, name), "float32", x), getattr(np, f"arc{name[1:]}")(x), 1e-5)


def test_ldexp_and_find_first_set(elementwise):
    x, n = np.float32([1.5, 1e-30, 1e30, 3]), np.int32([3, 200, -200, 1000])
    with np.errstate(over="ignore"):
        assert (elementwise(T.ldexp, "float32", x, n) == np.ldexp(x, n)).all()
    assert elementwise(getattr(T, "__ffs"), "int32", np.int32([0, 1, 12, -(2**31)])).tolist() == [0, 1, 3, 32]


def test_random_numbers_are_philox(launch):
    @T.prim_func
    def kernel(Words: T.Tensor((64, 6), "uint32"), Reals: T.Tensor((2, 64, 8), "float32")):
        with T.Kernel(1, threads=64):
            t = T.get_thread_binding()
            T.rng_init(0, t // 2, t % 2 * 3)
            for i in range(6):
                Words[t, i] = T.rng_rand()
            for i in range(8):
                Reals[0, t, i], Reals[1, t, i] = T.rng_rand_float(), T.rng_rand_float(dist="normal")

    launch(kernel, words := np.zeros((64, 6), np.uint32), reals := np.zeros((2, 64, 8), np.float32))
    # Random123's known answer for a counter and a key of zeros.
    assert words[0, :4].tolist() == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    assert (words[::2, 3:] == words[1::2, :3]).all() and len(np.unique(words)) == 32 * 9
    assert reals[0].min() > 0 and reals[0].max() <= 1
    np.testing.assert_allclose([reals[0].mean(), reals[1].mean(), reals[1].std()], [0.5, 0, 1], atol=0.12)


def test_pointer_parameters_get_their_types_in_the_body(run):
    @T.prim_func
    def kernel(x: T.ptr, unused: T.Tensor((T.dynamic("m"),), "int8"), n: T.int32):
        X = T.make_tensor(x, (n, 4), "int32")
        with T.Kernel(1, threads=32):
            flat = T.reshape(X, (n * 4,))
            flat[T.get_thread_binding()] = n

    run(tilebridge.compile(kernel), x := np.zeros((3, 4), np.int32), None, 3)
    assert (x == 3).all()


SOURCE = """
template <typename A, typename B> __device__ void reverse(A* in, B* out, int n) {
  for (int i = 0; i < n; ++i) out[i] = in[n - 1 - i];
}
__device__ float scaled(float x, int by) { return x * by; }
"""


def external():
    @T.prim_func
    def kernel(X: T.Tensor((32, 5), "float16"), Y: T.Tensor((32,), "float32")):
        with T.Kernel(1, threads=32, prelude=SOURCE):
            t, a, b = T.get_thread_binding(), T.alloc_local((5,), "float16"), T.alloc_local((5,), "float16")
            T.copy(X[t, :], a)
            T.clear(b)
            T.call_extern("handle", "reverse", T.access_ptr(a[1], "r"), T.access_ptr(b, "w"), 4)
            T.copy(b, X[t, :])
            Y[t] = T.call_extern("float32", "scaled", Y[t], t)

    return kernel


def test_an_external_function_compiles_for_its_vendor_alone():
    assert "mul.f32" in tilebridge.compile(external(), target="cuda:sm_80").get_assembly()
    with pytest.raises(tilebridge.TileError):
        tilebridge.compile(external(), target="sim:cuda:sm_80")(np.zeros((32, 5), np.float16), np.ones(32, np.float32))


@pytest.mark.gpu
def test_an_external_function_runs():
    x = np.arange(160, dtype=np.float16).reshape(32, 5)
    arrays = [tilebridge.to_device(each, "cuda") for each in (x, np.full(32, 0.5, np.float32))]
    tilebridge.compile(external(), target="cuda")(*arrays)
    assert (arrays[0].numpy() == np.pad(x[:, :0:-1], [(0, 0), (0, 1)])).all()
    assert (arrays[1].numpy() == np.arange(32) / 2).all()


def test_some_of_cudas_functions_run_everywhere(elementwise):
    x = np.float32([1.0009, -1.0009, 2, 1e6])
    rounded = elementwise(lambda value: T.call_extern("float16", "__float2half_rz", value), "float16", x)
    assert rounded.tolist() == [1, -1, 2, 65504]


def test_a_variable_starts_at_zero(launch):
    @T.prim_func
    def kernel(X):
        X: T.Tensor((3,), "int32")
        with T.Kernel(1, threads=1):
            for i in range(3):
                total = T.alloc_var("int32")
                total += X[i]
                X[i] = 2 * total

    launch(kernel, x := np.int32([1, 2, 3]))
    assert x.tolist() == [2, 4, 6]


def test_nextafter_and_symmetric_clamps(elementwise):
    x, y = np.float32([1, 1, -1, 0, 0, 5, np.nan, -7]), np.float32([2, 0.5, 3, -1, 0, np.nan, 1, 7])
    np.testing.assert_array_equal(elementwise(T.nextafter, "float32", x, y), np.nextafter(x, y))
    np.testing.assert_array_equal(elementwise(T.clamp_symmetric, "float32", x, abs(y)), np.clip(x, -abs(y), abs(y)))


def test_a_program_brings_its_own_options():
    @T.prim_func
    def kernel(X: T.Tensor((1,), "float32")):
        T.annotate_pass_configs({tilebridge.PassConfigKey.TL_ENABLE_FAST_MATH: True})
        with T.Kernel(1, threads=1):
            X[0] = T.sin(X[0])

    assert "sin.approx" in tilebridge.compile(kernel, target="cuda:sm_80").get_assembly()


def test_a_scalar_may_hide_a_tensor_for_the_rest_of_an_iteration(launch):
    @T.prim_func
    def kernel(scale: T.Tensor((3,), "int32"), Out: T.Tensor((3,), "int32")):
        with T.Kernel(1, threads=1):
            for i in range(3):
                scale = scale[i] * 2
                Out[i] = scale

    launch(kernel, np.int32([1, 2, 3]), out := np.zeros(3, np.int32))
    assert out.tolist() == [2, 4, 6]


def test_a_broadcast_fills_a_slice(launch):
    @T.prim_func
    def kernel(X: T.Tensor((8,), "int32")):
        with T.Kernel(1, threads=1):
            X[0:4] = T.Broadcast(X[1] + 10, 4)

    launch(kernel, x := np.arange(8, dtype=np.int32))
    assert x.tolist() == [11] * 4 + [4, 5, 6, 7]
