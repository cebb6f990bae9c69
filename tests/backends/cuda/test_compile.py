"""What is checked of a binary before anything can launch it."""

import dataclasses

import pytest

from tilebridge.backends.cuda.compile import check_register_pool, compile_source
from tilebridge.backends.cuda.targets import TARGETS
from tilebridge.core.errors import ResourceError
from tilebridge.core.options import Options

SPLIT = """
extern "C" __global__ void __launch_bounds__(384, 1) split(float* x) {
  if (threadIdx.x < 256) { asm volatile("setmaxnreg.inc.sync.aligned.u32 232;"); x[threadIdx.x] = 1; }
  else asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
}
"""


def test_a_split_of_more_registers_than_the_block_has_is_refused():
    target = next(each for each in TARGETS.values() if each.arch == "sm_90a")
    binary = compile_source(target, SPLIT, ["split"], Options())
    assert binary.functions[0].registers == 168
    with pytest.raises(ResourceError, match="would hang"):
        check_register_pool(target, dataclasses.replace(binary.functions[0], registers=160), binary.assembly)


def test_nvccs_flags_are_understood():
    flags = ("-O3", "-Wno-deprecated-declarations", "--ptxas-options=-v,--register-usage-level=10")
    target = next(each for each in TARGETS.values() if each.arch == "sm_90a")
    assert compile_source(target, SPLIT, ["split"], Options(compile_flags=flags)).image
