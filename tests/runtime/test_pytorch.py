"""Kernels inside torch.compile, as custom operators, and under autograd."""

import pytest
import torch

import tilebridge
import tilebridge.language as T
from examples.training import train
from tests.runtime.kernels import add_one, eager_add, scale


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    monkeypatch.setenv("TILEBRIDGE_TARGET", "cuda" if request.param == "cuda" else "sim:cuda:sm_90a")
    torch.compiler.reset()
    return request.param


def compiled(function, device, **settings):
    return torch.compile(function, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager", **settings)


def test_a_kernel_with_outputs_and_scalars_has_no_graph_break(device):
    kernel = scale()
    function = compiled(lambda x, shift: kernel(x * 2, 0.5, shift) + kernel(x, shift=0, factor=-0.0), device)
    for rows in (2, 3, 5):  # The second size makes Dynamo trace again, with symbols.
        x = torch.arange(rows * 4.0, device=device).reshape(rows, 4)
        assert torch.equal(function(x, rows), x + rows)


def test_a_write_to_an_input_is_ordered_with_its_neighbours(device):
    kernel = add_one()

    def function(x, y):
        before = y * 10
        kernel(x + 1, y)
        return before + y

    x, y = torch.arange(5.0, device=device), torch.ones(5, device=device)
    assert compiled(function, device)(x, y).tolist() == [12, 13, 14, 15, 16]
    assert y.tolist() == [2, 3, 4, 5, 6]


def test_factories_and_eager_functions_are_called_inside(device):
    def function(x):
        y, z = torch.empty_like(x), torch.empty(2, dtype=torch.int32, device=x.device)
        add_one(x.shape[0], dtype=T.float32)(x, y)
        add_one(2, "int32")(torch.zeros_like(z), z)
        return eager_add(y, Y=x, block=32) + z.sum()

    function = compiled(function, device)
    for size in (3, 7):
        x = torch.arange(float(size), device=device)
        assert torch.equal(function(x), 2 * x + 3)


def test_a_kernel_survives_a_graph_break(device):
    def function(x):
        kernel, y = add_one(x.shape[0]), torch.empty_like(x)
        torch._dynamo.graph_break()
        kernel(x, y)
        return y

    assert torch.compile(function, backend="aot_eager")(torch.ones(4, device=device)).tolist() == [2] * 4


def test_an_autograd_function_calls_kernels_both_ways(device):
    class Triple(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return scale()(x, 3.0, 1)

        @staticmethod
        def backward(ctx, gradient):
            return scale()(gradient.contiguous(), 3.0, 0)

    for function in (Triple.apply, compiled(lambda x: Triple.apply(x), device)):
        x = torch.ones(2, 3, device=device, requires_grad=True)
        function(x).square().sum().backward()
        assert x.grad.unique().tolist() == [24]


def test_a_custom_operator_declares_what_it_mutates(device):
    x = torch.ones(2, 3, device=device)
    writer, maker = add_one().as_torch_op("tests::add_one"), scale().as_torch_op("tests::scale")
    assert [argument.is_write for argument in torch.ops.tests.add_one.default._schema.arguments] == [False, True]
    torch.library.opcheck(writer, (x[0], torch.empty(3, device=device)))
    torch.library.opcheck(maker, (x, 2.0, 1))
    assert torch.ops.tests.scale(x, 2.0, 1).unique().tolist() == [3]


def test_export_sees_an_operator(device):
    kernel = scale()

    class Model(torch.nn.Module):
        def forward(self, x):
            return kernel(x, 2.0, 1)

    x = torch.ones(2, 3, device=device)
    Model()(x)
    assert torch.export.export(Model(), (x,)).module()(2 * x).unique().tolist() == [5]


def test_an_autotuned_factory_is_called_inside(device):
    tuned = tilebridge.autotune(configs={"block": [32, 64]}, warmup=0, rep=0)(eager_add)
    x = torch.arange(70.0, device=device)
    assert torch.equal(compiled(lambda x: tuned(x, x) + 1, device)(x), 2 * x + 1)


def test_the_training_example_follows_pytorchs_own_gradients(device):
    backend = "inductor" if device == "cuda" else "aot_eager"
    ours = train(device, steps=12, backend=backend)
    theirs = train(device, lambda gate, up: torch.nn.functional.silu(gate) * up, 12, "eager")
    assert ours == pytest.approx(theirs, rel=1e-2) and ours[-1] < ours[0] / 3
