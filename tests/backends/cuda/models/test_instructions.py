"""Each model against the manual's formulas, and against the hardware."""

import dataclasses

import numpy as np
import pytest

from tests.backends.cuda.models.cases import CASES
from tests.backends.sim.bench import HOPPER
from tilebridge.backends.cuda import instructions
from tilebridge.backends.cuda.models import models
from tilebridge.core.ir import Guards, Instruction, Issue, Lowered, Program, walk
from tilebridge.core.options import Options
from tilebridge.plugins import registry
from tilebridge.plugins.devices import DESCRIPTOR, POINTER, Entry, TensorMap


def assert_same(actual, expected):
    np.testing.assert_array_equal(actual.astype(np.float64), np.ravel(expected).astype(np.float64))


def compiled(bench, body):
    pytest.importorskip("cuda.bindings")
    kernel = dataclasses.replace(bench.kernel(*body), resident_blocks=1)
    lowered = Lowered(Program("case", tuple(bench.arrays), ()), Guards(), (kernel,))
    registry.machine(HOPPER)
    source = registry.hook.tilebridge_emit(target=HOPPER, lowered=lowered, options=Options())
    return registry.hook.tilebridge_compile(target=HOPPER, source=source, lowered=lowered, options=Options())


def on_gpu(bench, body):
    """The arrays after a run on copies of them."""
    device = registry.devices("cuda")[0]
    if device.target.arch != HOPPER.arch:
        pytest.skip(f"needs {HOPPER.name}")
    binary, memory = compiled(bench, body), registry.hook.tilebridge_memory(device=device)
    allocations = {buffer: memory.allocate(array.nbytes) for buffer, array in bench.arrays.items()}
    for buffer, array in bench.arrays.items():
        memory.upload(allocations[buffer].address, array.ctypes.data, array.nbytes)
    arguments = [allocation.address for allocation in allocations.values()]
    for each in bench.descriptors:
        shape, strides = (tuple(value.value for value in values) for values in (each.shape, each.strides))
        address = allocations[each.buffer].address
        arguments.append(TensorMap(address, each.buffer.dtype.name, shape, strides, each.box, each.swizzle))
    types = (POINTER,) * len(allocations) + (DESCRIPTOR,) * len(bench.descriptors)
    entry = Entry(binary.functions[0].symbol, bench.threads, bench.shared_bytes, types)
    (launcher,) = registry.hook.tilebridge_load(device=device, image=binary.image, entries=[entry])
    launcher((bench.blocks, 1, 1), arguments)(0)
    results = {buffer: np.empty_like(array) for buffer, array in bench.arrays.items()}
    for buffer, array in results.items():
        memory.download(array.ctypes.data, allocations[buffer].address, array.nbytes)
    return results


def test_every_instruction_has_a_model_and_a_case():
    declared = {kind for kind in Instruction.__subclasses__() if kind.__module__ == instructions.__name__}
    kernels = (bench.kernel(*body) for bench, body, _ in (case() for case in CASES.values()))
    used = {type(s.instruction) for kernel in kernels for s in walk.statements(kernel.body) if isinstance(s, Issue)}
    assert set(models(HOPPER)) == declared == used


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("name", CASES)
def test_model_follows_the_manual(name, seed):
    bench, body, expected = CASES[name]()
    bench.run(*body, seed=seed)
    for buffer, values in expected.items():
        assert_same(bench[buffer], values)


@pytest.mark.parametrize("name", CASES)
def test_case_compiles(name):
    bench, body, _ = CASES[name]()
    assert compiled(bench, body).image


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_model_agrees_with_the_hardware(name):
    bench, body, _ = CASES[name]()
    results = on_gpu(bench, body)
    bench.run(*body)
    for buffer, values in results.items():
        assert_same(bench[buffer], values)
