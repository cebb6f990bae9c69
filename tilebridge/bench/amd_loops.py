"""Static figures of AMD code beside Triton's for the same kernels: `python -m tilebridge.bench.amd_loops`.

They need no device, and are no timings. Both sides get the same tiles and threads, and every size as a constant.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import tilebridge
from tilebridge.bench.kernels import tile
from tilebridge.core.occupancy import SCHEDULERS
from tilebridge.core.target import Target
from tilebridge.plugins import registry

SIZE, THREADS, STAGES = 4096, 256, 2
KERNELS = {"GEMM": False, "GEMM, B transposed": True, "attention, depth 64": 64, "attention, depth 128": 128}
"""For each: whether B is transposed, or the depth of a head."""


@dataclass(frozen=True)
class Figures:
    loop: tuple[str, ...]
    """The mnemonics of the main loop."""
    spilled_bytes: int
    waves: int
    """On each SIMD, in whole blocks, as far as registers and LDS allow."""

    @property
    def matrix_instructions(self) -> int:
        return sum(name.startswith(("v_mfma", "v_wmma")) for name in self.loop)

    @property
    def per_matrix_instruction(self) -> float:
        return len(self.loop) / self.matrix_instructions


def _loops(assembly: str) -> Iterator[tuple[str, ...]]:
    """The instructions from each label to each later branch back to it."""
    lines = assembly.splitlines()
    labels = {line.partition(":")[0]: number for number, line in enumerate(lines) if line.startswith(".LBB")}
    for end, line in enumerate(lines):
        if (branch := re.match(r"\ts_c?branch\w* (\S+)", line)) and labels.get(branch[1], end) < end:
            yield tuple(text.split()[0] for text in lines[labels[branch[1]] : end + 1] if re.match(r"\t[a-z]", text))


def read(assembly: str, target: Target, dynamic_lds: int = 0) -> Figures:
    noted = {key: int(value) for key, value in re.findall(r"^; (\w+): (\d+)", assembly, re.MULTILINE)}
    waves = THREADS // target.lanes // SCHEDULERS
    blocks = min(noted["Occupancy"] // waves, target.shared_bytes_per_unit // (noted["LDSByteSize"] + dynamic_lds))
    return Figures(max(_loops(assembly), key=len), noted["ScratchSize"], blocks * waves)


def ours(name: str, target: Target) -> Figures:
    if name.startswith("GEMM"):
        factory: Any = tile.gemm
        program = factory.trace(SIZE, SIZE, SIZE, flip_b=KERNELS[name], tile=(128, 128, 64), stages=STAGES)
    else:
        factory = tile.attention
        program = factory.trace(1, 16, SIZE, KERNELS[name], False, keys=64, stages=STAGES, threads=THREADS)
    fast = {tilebridge.PassConfigKey.TL_ENABLE_FAST_MATH: True}
    return read(tilebridge.compile(program, target=target.name, pass_configs=fast).get_assembly(), target)


def tritons(name: str, target: Target) -> Figures:
    import triton
    from triton.backends.compiler import GPUTarget

    from tilebridge.bench.kernels import triton_peer

    values: tuple[object, ...]
    if name.startswith("GEMM"):
        function, b_strides = triton_peer._gemm, (1, SIZE) if KERNELS[name] else (SIZE, 1)
        values = ("*bf16", "*bf16", None, "*bf16", SIZE, SIZE, SIZE, SIZE, 1, *b_strides, 128, 128, 64, 1, False)
    else:
        function, values = triton_peer._attention, (*["*fp16"] * 4, SIZE, 0.18, KERNELS[name], 128, 64, False)
    given = dict(zip(function.arg_names, values, strict=True))
    constants = {key: value for key, value in given.items() if not isinstance(value, str)}
    # What Triton's launcher finds of aligned tensors below 2 GiB.
    facts = [["tt.divisibility", 16], ["tt.pointer_range", 32]]
    pointers = {(place,): facts for place, value in enumerate(values) if isinstance(value, str)}
    source = triton.compiler.ASTSource(function, given | dict.fromkeys(constants, "constexpr"), constants, pointers)
    options = {"num_warps": THREADS // target.lanes, "num_stages": STAGES}
    kernel = triton.compile(source, GPUTarget("hip", target.arch, target.lanes), options)
    return read(kernel.asm["amdgcn"], target, kernel.metadata.shared)


def main() -> None:
    print(
        "| Kernel | Target | Instructions per matrix instruction | Triton | Waves per SIMD | Triton | Spills | Triton |"
    )
    print("|---|---|---|---|---|---|---|---|")
    for name in KERNELS:
        for target in registry.targets("hip"):
            both = ours(name, target), tritons(name, target)
            cells = [f"{each.per_matrix_instruction:.2f}" for each in both]
            cells += [*(str(each.waves) for each in both), *(str(each.spilled_bytes) for each in both)]
            print(f"| {' | '.join([name, target.arch, *cells])} |")


if __name__ == "__main__":
    main()
