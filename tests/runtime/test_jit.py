import types

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import tilebridge
import tilebridge.language as T
from tests.runtime.kernels import add_one, eager_add, scale
from tilebridge import PassConfigKey
from tilebridge.core.errors import ArgumentError, ProgramError, ResourceError, TargetError, UnsupportedError
from tilebridge.core.options import Options
from tilebridge.runtime.pass_configs import to_options

F32 = np.float32
VALUE = 1
DTYPE = "float32"
SETTINGS = types.SimpleNamespace(values={"extra": 0})


@pytest.fixture
def simulated(monkeypatch):
    monkeypatch.setenv("TILEBRIDGE_TARGET", "sim:cuda:sm_90a")


def constant(value):
    @T.prim_func
    def main(Out: T.Tensor((4,), "float32")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(4):
                Out[i] = value

    return main


def helper():
    return VALUE + SETTINGS.values["extra"]


def test_a_factory_is_remembered_by_its_arguments(simulated):
    factory = tilebridge.jit(constant, out_idx=0)
    assert factory(128) is factory(128)
    assert (factory(128)()[0], factory(256)()[0]) == (128, 256)
    assert [np.signbit(factory(zero)()[0]) for zero in (0.0, -0.0)] == [False, True]


def test_a_factory_sees_what_it_captured_change(simulated, monkeypatch):
    offset = 0
    factory = tilebridge.jit(lambda: constant(helper() + offset), out_idx=0)
    assert factory()()[0] == 1
    monkeypatch.setitem(globals(), "VALUE", 2)
    assert factory()()[0] == 2
    monkeypatch.setitem(SETTINGS.values, "extra", 10)
    assert factory()()[0] == 12
    offset = 100
    assert factory()()[0] == 112
    monkeypatch.setitem(globals(), "helper", lambda: 5)
    assert factory()()[0] == 105
    assert factory() is factory()


def test_an_eager_function_sees_its_macros_and_annotations_change(simulated, monkeypatch):
    @T.macro
    def bump(x):
        return x + VALUE

    @tilebridge.jit
    def increment(X):
        X: T.Tensor((4,), DTYPE)
        with T.Kernel(1, threads=32):
            for i in T.Parallel(4):
                X[i] = bump(X[i])

    x = torch.zeros(4)
    increment(x), increment(x)
    monkeypatch.setitem(globals(), "VALUE", 10)
    increment(x)
    assert x.tolist() == [12] * 4
    monkeypatch.setitem(globals(), "DTYPE", "int32")
    with pytest.raises(ArgumentError, match="must have int32"):
        increment(x)


def test_the_eager_style(run):
    for n in (100, 7, 100):
        x = np.arange(n, dtype=F32)
        assert_array_equal(run(eager_add, x, Y=x * 2), x * 3)
    assert_array_equal(run(eager_add.compile(n=100, block=32), x, x), x * 2)
    assert_array_equal(run(eager_add.compile(x, x), x, x), x * 2)
    with pytest.raises(ArgumentError, match="'Y' has shape"):
        run(eager_add, x, x[:5])
    with pytest.raises(ArgumentError, match="missing 'Y'"):
        run(eager_add, x)


def test_dynamic_sizes_are_traced_once(simulated, monkeypatch):
    @tilebridge.jit
    def shift(X, amount: T.float32 = 1):
        n = T.dynamic("n")
        X: T.Tensor((n,), "float32")
        Low, High = T.empty((n,), "float32"), T.empty((n,), "float32")
        with T.Kernel(n, threads=32) as i:
            Low[i] = X[i] - amount
            High[i] = X[i] + amount
        return High, Low

    assert [each.tolist() for each in shift(torch.zeros(1))] == [[1], [-1]]
    monkeypatch.setattr(shift, "_specialize", None)
    for amount in (2, 3):
        assert [each.tolist() for each in shift(torch.zeros(2), amount)] == [[amount] * 2, [-amount] * 2]


def test_compiling_needs_no_device():
    kernel = add_one.with_target("cuda:sm_90a")(1000)
    assert "__global__" in kernel.get_kernel_source()
    assert ".target sm_90a" in kernel.get_assembly()
    assert "registers" in kernel.explain()
    assert add_one.with_target("sim:cuda:sm_90a")(1000).get_kernel_source() == kernel.get_kernel_source()
    kernels = add_one.with_target("cuda:sm_75").par_compile([{"n": 5}, (6,)])
    assert [each.program.params[0].extents for each in kernels] == [(5,), (6,)]


def test_awkward_names_compile_and_run(run):
    @T.prim_func
    def größe(int: T.Tensor((4,), "int32"), half: T.int32, main: T.Tensor((4,), "int32")):
        with T.Kernel(1, threads=32):
            for extra in T.Parallel(4):
                main[extra] = int[extra] + half

    kernel = tilebridge.compile(größe, out_idx=-1)
    assert_array_equal(run(kernel, half=2, int=np.arange(4, dtype=np.int32)), [2, 3, 4, 5])
    assert ".entry" in kernel.get_assembly() or kernel.target.kind.name != "cuda"


def test_too_much_shared_memory_is_refused_when_compiling():
    @T.prim_func
    def main(X: T.Tensor((256, 256), "float32"), Y: T.Tensor((256, 256), "float32")):
        with T.Kernel(1):
            tile = T.alloc_shared((256, 256), "float32")
            T.copy(X, tile)
            for i, j in T.Parallel(256, 256):
                Y[i, j] = tile[j, i]

    with pytest.raises(ResourceError, match="shared memory") as caught:
        tilebridge.compile(main, target="cuda:sm_80")
    assert caught.value.span.file == __file__


@pytest.mark.parametrize("name", ["cuda:sm_90", "sim:cuda:sm_90", "cdua:sm_90a"])
def test_an_unknown_target(name):
    with pytest.raises(TargetError, match=r"(?s)unknown target.*Did you mean cuda:sm_90a"):
        tilebridge.compile(constant(1), target=name)


def test_what_is_no_kernel():
    with pytest.raises(ProgramError, match="no frontend takes a NoneType"):
        tilebridge.jit(lambda: None)()
    with pytest.raises(ArgumentError, match="no setting 'outidx'"):
        tilebridge.jit(outidx=1)


def test_pass_configs():
    hints = {PassConfigKey.TL_DISABLE_VECTORIZE_256: True, "tl.enable_dump_ir": False}
    assert to_options(hints, None) == Options()
    configs = {"tl.disable_tma_lower": True, PassConfigKey.TL_DISABLE_WARP_SPECIALIZED: True}
    expected = Options(fast_math=True, warp_specialize=False, bulk_copies=False, compile_flags=("-DA=1", "-O3"))
    assert to_options(configs, ["--use_fast_math -DA=1", "-O3"]) == expected
    with pytest.raises(UnsupportedError, match="TIR_ADD_LOWER_PASS"):
        to_options({PassConfigKey.TIR_ADD_LOWER_PASS: [print]}, None)
    with pytest.raises(UnsupportedError, match=r"Did you mean 'tl\.enable_fast_math'"):
        to_options({"tl.enable_fastmath": True}, None)
    with pytest.raises(UnsupportedError, match="--no-such-flag"):
        tilebridge.compile(constant(1), target="cuda:sm_80", compile_flags="--no-such-flag")


def test_the_profiler(target):
    profiler = eager_add.compile(n=200).get_profiler(tilebridge.TensorSupplyType.Normal)
    profiler.assert_allclose(lambda x, y: x + y)
    with pytest.raises(AssertionError, match="elements of Out differ"):
        profiler.assert_allclose(lambda x, y: x - y)
    assert profiler.do_bench(n_warmup=1, n_repeat=2) > 0
    with pytest.raises(ArgumentError, match="cannot choose a value for rows"):
        scale().get_profiler().do_bench()


def test_host_arithmetic():
    assert [tilebridge.cdiv(n, 4) for n in (0, 4, 5)] == [0, 1, 2]
    assert [tilebridge.next_power_of_2(n) for n in (0, 1, 3, 4, 5)] == [1, 1, 4, 4, 8]


@pytest.mark.parametrize("slots", [False, True])
def test_a_factory_sees_an_attribute_that_hides_its_classes_or_lives_in_a_slot(slots):
    settings = type("Settings", (), {"__slots__": ("size",)} if slots else {"size": 2})()
    if slots:
        settings.size = 2
    factory = tilebridge.jit(lambda: add_one.function(settings.size))
    assert factory() is factory() and factory().params[0].shape == [2]
    settings.size = 3
    assert factory().params[0].shape == [3]
