"""The AMD architectures, with their limits and features.

A unit is a compute unit on CDNA and a workgroup processor on RDNA, which is what HIP counts as a multiprocessor. Both
have four SIMDs.
"""

from __future__ import annotations

from tilebridge.core.target import Target

BACKEND = "hip"
SIMDS = 4


def _cdna(arch: str, units: int, lds_kib: int, *features: str) -> Target:
    lds = lds_kib * 1024
    return Target(
        BACKEND,
        arch,
        lanes=64,
        shared_bytes=lds,
        shared_bytes_per_unit=lds,
        usual_units=units,
        registers_per_unit=SIMDS * 64 * 512,
        registers_per_thread=512,
        features=frozenset({"direct_loads", *features}),
    )


def _rdna(arch: str, units: int, *features: str) -> Target:
    return Target(
        BACKEND,
        arch,
        lanes=32,
        shared_bytes=64 * 1024,
        shared_bytes_per_unit=128 * 1024,
        usual_units=units,
        registers_per_unit=SIMDS * 32 * 1536,
        registers_per_thread=256,
        features=frozenset(features),
    )


# "fp8" means the OCP formats, which kernels have. The 8-bit floats of gfx942 are others, so it lacks the feature.
TARGETS: dict[str, Target] = {
    target.arch: target
    for target in (
        _cdna("gfx90a", 104, 64),
        _cdna("gfx942", 304, 64, "coherent_atomics"),
        _cdna("gfx950", 256, 160, "coherent_atomics", "fp8", "wide_lds"),
        _rdna("gfx1100", 48),
        _rdna("gfx1201", 32, "coherent_atomics", "fp8"),
    )
}


def is_cdna(target: Target) -> bool:
    return target.lanes == 64
