"""The NVIDIA architectures, with their limits and features.

Limits are those of the CUDA C++ Programming Guide, "Technical Specifications per Compute Capability". Features follow
the "Target ISA Notes" of each instruction in the PTX ISA.
"""

from __future__ import annotations

from tilebridge.core.target import Target

BACKEND = "cuda"

_TURING = frozenset({"ldmatrix"})
_AMPERE = _TURING | {"cp_async", "mma_bf16"}
_ADA = _AMPERE | {"fp8"}
_HOPPER = _ADA | {"stmatrix", "bulk_copy", "vector_atomics"}
# CUDA Programming Guide, "Compute Capabilities": the most resident threads and blocks.
_RESIDENT = {"sm_75": (1024, 16), "sm_86": (1536, 16), "sm_89": (1536, 24), "sm_120": (1536, 24)}


def _target(arch: str, units: int, unit_kib: int, reserved_kib: int, features: frozenset[str]) -> Target:
    threads, blocks = _RESIDENT.get(arch, (2048, 32))
    return Target(
        BACKEND,
        arch,
        lanes=32,
        shared_bytes=(unit_kib - reserved_kib) * 1024,
        shared_bytes_per_unit=unit_kib * 1024,
        reserved_shared_bytes=reserved_kib * 1024,
        usual_units=units,
        named_barriers=16,
        features=features,
        threads_per_unit=threads,
        blocks_per_unit=blocks,
    )


TARGETS: dict[str, Target] = {
    target.arch: target
    for target in (
        _target("sm_75", 40, 64, 0, _TURING),
        _target("sm_80", 108, 164, 1, _AMPERE),
        _target("sm_86", 84, 100, 1, _AMPERE),
        _target("sm_89", 128, 100, 1, _ADA),
        _target("sm_90a", 132, 228, 1, _HOPPER | {"wgmma", "setmaxnreg"}),
        _target("sm_100", 148, 228, 1, _HOPPER),
        _target("sm_120", 170, 100, 1, _HOPPER),
    )
}


def capability(target: Target) -> int:
    """The compute capability as one number: 90 for sm_90a."""
    return int(target.arch.removeprefix("sm_").removesuffix("a"))
