"""TileLang's names for kernels and for operations on whole programs."""

from typing import TypeVar

from tilebridge.runtime.jit import JITFunction as JITImpl
from tilebridge.runtime.jit import jit
from tilebridge.runtime.kernel import JITKernel, compile
from tilebridge.runtime.kernel import Param as KernelParam
from tilebridge.runtime.pass_configs import PassConfigKey

__all__ = ["JITImpl", "JITKernel", "KernelParam", "PassConfigKey", "compile", "jit", "simplify_prim_func"]

F = TypeVar("F")


def simplify_prim_func(function: F) -> F:
    """Programs are simplified as they are built."""
    return function
