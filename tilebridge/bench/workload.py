"""What a workload declares."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from tilebridge.bench.contenders import BASE, INTERPRETER, OWN, TILELANG, TRITON

CLOCKS = ("device", "launch", "compile", "load", "import", "autotune")
Config: TypeAlias = Mapping[str, Any]
Tensor: TypeAlias = Any
Source: TypeAlias = str | Callable[..., Any]
"""A function at the top level of a module, or its name as `module:function`."""


@dataclass(frozen=True)
class Workload:
    """The tensors are the kernel's arguments, and the last of them is its result."""

    name: str
    kernel: Source
    """The tile factory. A bare name is looked up in `kernels.tile`."""
    sizes: Config
    """The factory's arguments that define the problem."""
    tensors: Callable[[], Sequence[Tensor]]
    """Makes them on PyTorch's default device."""
    reference: Callable[..., Tensor]
    """The right result, from the tensors before any kernel ran."""
    configs: Sequence[Config] = ({},)
    """Further arguments of the factory. Each contender takes its best. With none, there is no tile source."""
    triton: Sequence[Config] = ()
    """Keyword arguments of `triton_kernel`. With none, there is no Triton source."""
    libraries: Mapping[str, Callable[..., Tensor]] = field(default_factory=dict)
    """Peers that take the tensors and return the result."""
    flops: float = 0
    bytes: float = 0
    """With `flops` alone, the roofline counts each tensor once."""
    start: float | None = None
    """For a result that accumulates: its value before each run."""
    tolerance: float = 1e-2
    """The error allowed, relative to the result's norm and to its largest element."""
    also_holds: Callable[..., bool] | None = None
    """A further check of the tensors after a kernel's run. A library returns its result instead."""
    clock: str = "device"
    """`device` times the kernel, and `launch` the host's side of a call.

    In fresh processes, `compile` times a cold compilation, `load` a cached one, `import` the compiler's import, and
    `autotune` the search among all configurations.
    """
    triton_kernel: Source = ""
    """`function(through, *tensors, **config)` gives the launch, which calls each kernel as `through(kernel)[grid]`.

    A bare name is looked up in `kernels.triton_peer`, and the default is `kernel`.
    """
    host: bool = False
    """Whether it is sized for a processor, and not for an accelerator."""
    interpret: bool = False
    """Whether Triton's interpreter is a peer on the host."""
    series: str = ""
    """Workloads of one series differ only in size, and make a scaling curve."""
    base: Workload | None = None
    """What this one is a variant of. Our tile kernel for it takes turns here too, and the two rates are compared."""

    def __post_init__(self) -> None:
        if self.clock not in CLOCKS:
            raise ValueError(f"{self.name} has the clock {self.clock!r}, which is none of {', '.join(CLOCKS)}")
        if not self.configs and not self.triton:
            raise ValueError(f"{self.name} has no source: give it `configs`, `triton` or both")
        if self.base and not (self.configs and self.base.configs):
            raise ValueError(f"{self.name} and its base both need tile source")
        if taken := self.libraries.keys() & {*OWN, BASE, INTERPRETER, TILELANG, TRITON}:
            raise ValueError(f"{self.name} has a library called {min(taken)!r}, which is a name of the suite's own")
