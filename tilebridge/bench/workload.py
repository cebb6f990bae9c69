"""What a workload declares, and what comes of running one."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

Config: TypeAlias = Mapping[str, Any]
Tensor: TypeAlias = Any
Source: TypeAlias = str | Callable[..., Any]
"""A function at the top level of a module, or its name as `module:function`."""

OURS = "tilebridge"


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
    start: float | None = None
    """For a result that accumulates: its value before each run."""
    tolerance: float = 1e-2
    """The error allowed, relative to the result's norm and to its largest element."""
    also_holds: Callable[..., bool] | None = None
    """A further check of the tensors after a run."""
    clock: str = "device"
    """`device` times the kernel, `launch` the host's side of a call, and `compile` a cold compilation."""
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


@dataclass
class Timing:
    """One contender at one configuration. One that failed, or that was only simulated, has no samples."""

    contender: str
    config: dict[str, Any]
    seconds: list[float] = field(default_factory=list)
    """One for each round."""
    error: str = ""
    remark: str = ""

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    @property
    def spread(self) -> float:
        return (max(self.seconds) - min(self.seconds)) / self.median


@dataclass
class Result:
    name: str
    flops: float = 0
    bytes: float = 0
    best: list[Timing] = field(default_factory=list)
    """For each contender that gave the right result."""
    tried: list[Timing] = field(default_factory=list)
    """Every configuration, with the time that chose among them."""
    error: str = ""

    @property
    def ours(self) -> Timing | None:
        return next((timing for timing in self.best if timing.contender == OURS), None)

    @property
    def failures(self) -> list[str]:
        """Of our own; a peer's failure is only reported."""
        errors = [f"{each.config}: {each.error}" for each in self.tried if each.error and each.contender == OURS]
        return [self.error, *errors] if self.error else errors

    @property
    def ratios(self) -> dict[str, float]:
        """Our speed over each peer's: above 1, we are ahead."""
        ours = self.ours
        if ours is None or not ours.seconds:
            return {}
        return {each.contender: each.median / ours.median for each in self.best if each is not ours and each.seconds}
