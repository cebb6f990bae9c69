"""Triton's calling conventions, and taking over a program's launches."""

import collections
import subprocess
import sys

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from numpy.testing import assert_array_equal
from triton.compiler.errors import CompilationError
from triton.tools.tensor_descriptor import TensorDescriptor

import tilebridge

SIM = "sim:cuda:sm_90a"
Affine = collections.namedtuple("Affine", "scale shift")
OFFSET = tl.constexpr(1)


@triton.jit
def affine(pair, how, bias, n, block: tl.constexpr = 32):
    i = tl.program_id(0) * block + tl.arange(0, block)
    y = tl.load(pair[0] + i, i < n) * how.scale + how.shift
    if bias is not None:
        y += tl.load(bias)
    tl.store(pair[1] + i, y, i < n)


@pytest.mark.parametrize("target", [SIM, "cpu"])
@pytest.mark.parametrize("array", [np.float32, torch.Tensor])
def test_tuples_none_keywords_defaults_and_grid_callables(array, target):
    ours = tilebridge.from_triton(affine, target)[lambda meta: (triton.cdiv(meta["n"], meta["block"]),)]
    x, y = array(list(range(50))), array([0] * 50)
    for how, bias, n in ((Affine(2.0, 1), None, 50), (Affine(-0.5, 7), array([3]), 50), (Affine(9.0, 0), None, 0)):
        expected = np.arange(50) * how.scale + how.shift + 3 * (bias is not None) if n else np.asarray(y).copy()
        for _ in range(2):
            ours((x, y), how, n=n, bias=bias)
            assert_array_equal(np.asarray(y), expected)


@triton.jit
def fill(out, value):
    tl.store(out, value + OFFSET - 1)
    tl.store(out + 1, value)


def test_equal_numbers_of_other_kinds_and_changed_globals_are_other_launches(monkeypatch):
    ours, out = tilebridge.from_triton(fill, SIM)[(1,)], torch.ones(2)
    for value in (0.0, -0.0):
        ours(out, value)
        assert np.signbit(out[1].item()) == np.signbit(value)
    monkeypatch.setitem(globals(), "OFFSET", tl.constexpr(5))
    ours(out, -0.0)
    assert out[0] == 4
    monkeypatch.undo()
    ours(out, value=8.0)
    assert out.tolist() == [7 + OFFSET.value, 8]


@triton.jit
def copy_block(source, dest):
    dest.store([0, 0], source.load([4, 0]))


def test_descriptors_from_the_host_keep_their_padding():
    x, y = torch.arange(48.0).reshape(6, 8), torch.ones(8, 8)
    for padding, value in (("zero", 0), ("nan", np.nan)):
        pair = TensorDescriptor.from_tensor(x, [8, 8], padding), TensorDescriptor.from_tensor(y, [8, 8])
        tilebridge.from_triton(copy_block, SIM)[(1,)](*pair)
        assert_array_equal(y, np.pad(x[4:], ((0, 6), (0, 0)), constant_values=value))


def tuned_sum(seen):
    configs = [triton.Config({"block": size}, pre_hook=lambda args: seen.append(args["block"])) for size in (1, 32, 64)]

    @triton.autotune(configs, key=["n"], reset_to_zero=["total"], restore_value=["x"])
    @triton.heuristics({"even": lambda args: args["n"] % args["block"] == 0})
    @triton.jit
    def kernel(x, total, n, block: tl.constexpr, even: tl.constexpr):
        tl.static_assert(block > 1)
        i = tl.program_id(0) * block + tl.arange(0, block)
        values = tl.load(x + i) if even else tl.load(x + i, i < n, 0)
        tl.atomic_add(total, tl.sum(values))
        tl.store(x + i, values + 1, i < n)

    return kernel


@pytest.mark.parametrize("target", [SIM, "cpu"])
def test_autotuning_has_the_effect_of_one_launch(target):
    seen, x, total = [], np.ones(120, np.int32), np.zeros(1, np.int32)
    kernel = tuned_sum(seen)
    ours = tilebridge.from_triton(kernel, target)
    ours[lambda meta: (triton.cdiv(120, meta["block"]),)](x, total, 120)
    assert (total[0], set(x)) == (120, {2})
    assert seen[-1] == ours.best_config.kwargs["block"] > 1
    assert not kernel.cache


def test_the_backend_takes_every_launch_and_leaves_triton_as_it_was():
    def state():
        # Python notes __slotnames__ on a class the first time that one of its objects is copied.
        classes = [{**vars(each), "__slotnames__": None} for each in (triton.JITFunction, triton.runtime.Autotuner)]
        return [*classes, triton.compile, triton.runtime.driver._active, list(sys.meta_path)]

    kernel, x, total, before = (
        tuned_sum([]),
        torch.ones(64, dtype=torch.int32),
        torch.zeros(1, dtype=torch.int32),
        state(),
    )
    with pytest.raises(KeyError, match="leaving"), tilebridge.triton_backend(SIM):
        assert triton.runtime.driver.active.get_current_target().arch == 90
        kernel[lambda meta: (64 // meta["block"],)](x, total, 64)
        source = triton.compiler.ASTSource(fill, {"out": "*i32", "value": "i32"})
        triton.compile(source, options={"num_warps": 1}).run(1, 1, 1, 0, None, None, None, None, None, x, 9)
        raise KeyError("leaving")
    assert (total.item(), x[:3].tolist()) == (64, [9, 9, 2])
    assert state() == before
    assert not kernel.cache
    assert not fill.device_caches


@pytest.mark.gpu
def test_torch_compile_goes_through_the_backend(monkeypatch):
    from tilebridge.frontends.triton.compiled import Compiled

    def step(x):
        return torch.softmax(x * 2 + 1, 1)

    launched, bind, x = [], Compiled.bind, torch.randn(64, 200, device="cuda")
    monkeypatch.setattr(Compiled, "bind", lambda *args: launched.append(1) or bind(*args))
    with tilebridge.triton_backend():
        torch.testing.assert_close(torch.compile(step)(x), step(x))
    assert launched


def test_run_takes_over_a_script(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import sys, numpy, triton, triton.language as tl\n"
        "@triton.jit\n"
        "def square(x):\n"
        "    tl.store(x, tl.load(x) * tl.load(x))\n"
        "x = numpy.int32([sys.argv[1]])\n"
        "square[(1,)](x)\n"
        "print(x[0])\n"
    )
    command = [
        sys.executable,
        "-c",
        "from tilebridge.cli.main import main; main()",
        "run",
        "--target",
        SIM,
        script,
        "7",
    ]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "49\n"


@triton.jit
def uneven(out):
    tl.store(out + tl.arange(0, 3), 0)


@triton.jit
def hexadecimal(out):
    tl.device_print("x", tl.load(out), hex=True)


def test_errors_name_the_line_and_the_cause():
    x, frozen = np.zeros(4, np.float32), np.broadcast_to(np.float32(0), 4)
    with pytest.raises(tilebridge.TileError, match=r"(?s)power of 2.*tl\.arange\(0, 3\)") as caught:
        tilebridge.from_triton(uneven, SIM)[(1,)](x)
    assert isinstance(caught.value, CompilationError)
    with pytest.raises(tilebridge.TileError, match=r"(?s)tt\.print in hexadecimal.*hex=True"):
        tilebridge.from_triton(hexadecimal, SIM)[(1,)](x)
    ours = tilebridge.from_triton(fill, SIM)
    for grid, args, kwargs, message in [
        ((1,), (x,), {}, "missing 1 required"),
        (lambda meta: (meta["value"] + 1,), (x,), {}, "missing 1 required"),
        ((1,), (x, 1.0, 2.0), {}, "takes 2 positional"),
        ((1,), (x, 1.0), {"num_wraps": 2}, "'num_wraps' is neither"),
        ((1,), (frozen, 1.0), {}, "'out' is read-only"),
        ((-1,), (x, 1.0), {}, "negative extent"),
        ((1.5,), (x, 1.0), {}, "tuple of integers"),
        ((1, 1, 1, 1), (x, 1.0), {}, "4 axes"),
    ]:
        with pytest.raises(tilebridge.TileError, match=message):
            ours[grid](*args, **kwargs)
    with pytest.raises(tilebridge.TileError, match="takes a Triton kernel"):
        tilebridge.from_triton(print)


def test_an_unsupported_version_is_named(monkeypatch):
    monkeypatch.setattr(triton, "__version__", "3.2.0")
    with pytest.raises(tilebridge.TileError, match=r"3\.2\.0 is not supported.*3\.6 to 3\.9"):
        tilebridge.from_triton(uneven, "cpu")


@triton.jit
def count_from_before(keys, counts):
    tl.atomic_add(counts + tl.load(keys + 1024 * tl.program_id(0) + tl.arange(0, 1024)) - 3, 1, sem="relaxed")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_atomics_reach_what_lies_before_their_pointer(device):
    keys = (torch.arange(1 << 16, device=device) % 40).int()
    counts = torch.zeros(64, dtype=torch.int32, device=device)
    tilebridge.from_triton(count_from_before, device)[(64,)](keys, counts[10:])
    assert counts.tolist() == torch.bincount(keys + 7, minlength=64).tolist()


@triton.jit
def scaled_copy(x, y, n, step, factor):
    i = tl.program_id(0) * 64 + tl.arange(0, 64)
    tl.store(y + i, tl.load(x + i, i < n) * factor + (i * step < 0), i < n)
    tl.store(y + i, tl.load(y + i, i < n) + tl.load(x + i, i < n), i < n)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_launches_that_differ_in_addresses_and_numbers_share_only_what_holds_for_both(device):
    ours, kept = tilebridge.from_triton(scaled_copy, SIM if device == "cpu" else None), []
    calls = [(32, 16, False), (112, 32, False), (112, 1 << 29, False), (48, 16, True), (80, 48, False), (2, 18, False)]
    for factor, (n, step, in_place) in enumerate(calls):
        x, y = torch.rand(128, device=device), torch.zeros(128, device=device)
        kept += x, y
        first = x * (factor + 0.5) + (torch.arange(128, dtype=torch.int32, device=device) * step < 0)
        y = x if in_place else y
        wanted = torch.cat([(first + (first if in_place else x))[:n], y[n:]])
        ours[(triton.cdiv(n, 64),)](x, y, n, step, factor + 0.5)
        torch.testing.assert_close(y, wanted)
