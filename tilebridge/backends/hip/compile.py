"""HIP C++ to a code object, by ROCm's clang or else ziglang's. Needs no device.

The compiler runs as a process of its own, so that its crash is only an error. hiprtc, which would run in ours, crashes
on an architecture that it does not know.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import re
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tilebridge.core.cfamily import symbol
from tilebridge.core.errors import InternalError, TargetError, UnsupportedError
from tilebridge.core.ir import Apply, Assert, Lowered, Note, Print, walk
from tilebridge.core.ir.foreign import Foreign
from tilebridge.core.options import Options
from tilebridge.core.target import Target
from tilebridge.plugins.devices import Binary, Function
from tilebridge.runtime import environment

INSTALL = "Install the extra: pip install 'tilebridge[hip]'."
WAVES = "TB_WAVES"
"""A macro around the number of waves for which the source asks that a SIMD's registers suffice."""

_OLDEST_CLANG = 20
"""That of ROCm 7.0. Version 19 crashes on some of the generated source."""
_TRIPLE = "--target=amdgcn-amd-amdhsa"
_COMMON = ("-nogpulib", "-O3", "-mcode-object-version=5", "-w")
_SOURCE = (
    "-x",
    "hip",
    "--cuda-device-only",
    "--no-gpu-bundle-output",
    "-nogpuinc",
    "-std=c++17",
    "-fno-strict-aliasing",
    # Threads that hold a tile's padding compute on registers that nothing has set. Were that undefined, LLVM would
    # conclude that there are no such threads, and drop the bounds checks that stop them.
    "-ftrivial-auto-var-init=zero",
)
_NVCC_ONLY = re.compile(r"--?(use_fast_math|expt-.*|extended-lambda|ptxas-options=.*|Xptxas=.*)")


@dataclass(frozen=True)
class Toolchain:
    name: str
    clang: tuple[str, ...]
    linker: tuple[str, ...]
    libraries: Path | None
    """The folder of `ocml.bc` and `ockl.bc`."""


def _package(name: str) -> Path | None:
    """Where a package is, without importing it."""
    spec = importlib.util.find_spec(name)
    return Path(spec.origin).parent if spec and spec.origin else None


@functools.cache
def toolchain() -> Toolchain:
    rocm, zig, triton = Path(environment.rocm_folder()), _package("ziglang"), _package("triton")
    folders = [rocm / "amdgcn/bitcode", rocm / "lib/llvm/amdgcn/bitcode"]
    folders += [triton / "backends/amd/lib"] if triton else []
    libraries = next((folder for folder in folders if (folder / "ocml.bc").is_file()), None)
    for folder in (rocm / "llvm/bin", rocm / "lib/llvm/bin"):
        # A clang keeps its own headers in a folder named after its version.
        versions = [int(path.name.partition(".")[0]) for path in folder.parent.glob("lib/clang/[0-9]*")]
        if (folder / "clang").is_file() and max(versions, default=0) >= _OLDEST_CLANG:
            return Toolchain(
                f"ROCm's clang {max(versions)}", (str(folder / "clang"),), (str(folder / "ld.lld"),), libraries
            )
    if zig is None:
        lacking = f"there is no ROCm with clang {_OLDEST_CLANG} or later in {rocm}, and no ziglang"
        raise TargetError(f"HIP targets need a compiler: {lacking}", hint=INSTALL)
    return Toolchain("ziglang's clang", (str(zig / "zig"), "clang"), (str(zig / "zig"), "ld.lld"), libraries)


def version() -> str:
    """A name, and then a line that tells installations apart without running them."""
    tools = toolchain()
    files = [Path(tools.clang[0]), *(sorted(tools.libraries.glob("oc[mk]l.bc")) if tools.libraries else [])]
    return "\n".join([tools.name, *(f"{(status := file.stat()).st_size}:{status.st_mtime_ns}" for file in files)])


class _RejectedError(InternalError):
    """The compiler found an error in the source, and did not crash."""


def _run(command: Sequence[str], target: Target, text: str = "", flags: Sequence[str] = ()) -> str:
    name = toolchain().name
    try:
        done = subprocess.run([*command, *flags], input=text, capture_output=True, encoding="utf-8", errors="replace")
    except OSError as error:
        raise TargetError(f"{name} cannot be run: {error}") from error
    if not done.returncode:
        return done.stdout
    log = "\n".join(done.stderr.splitlines()[:40])
    if re.search("unsupported HIP gpu architecture|invalid target ID", log):
        raise TargetError(f"{name} does not know {target.arch}", hint="Upgrade ROCm.")
    hint = "This is a fault of the compiler. Please report it, with the kernel."
    # Clang's driver outlives a crash of the compiler proper, and may then list every flag.
    if done.returncode < 0 or re.search("^Stack dump:|frontend command failed", done.stderr, re.MULTILINE):
        how = f" with signal {-done.returncode}" if done.returncode < 0 else ""
        raise InternalError(f"{name} crashed{how} on the generated source for {target.arch}:\n{log}", hint=hint)
    if any(flag in log for flag in flags):
        raise UnsupportedError(f"{name} refused the flags {list(flags)}:\n{log}", hint="Check `compile_flags`.")
    raise _RejectedError(f"{name} could not compile the generated source for {target.arch}:\n{log}", hint=hint)


def _scratch() -> tempfile.TemporaryDirectory[str]:
    try:
        return tempfile.TemporaryDirectory(prefix="tilebridge-")
    except OSError as error:
        hint = "Set TMPDIR to a writable folder with some room."
        raise TargetError(f"compiling for AMD needs a temporary folder: {error}", hint=hint) from error


def _settings(target: Target, folder: str) -> str:
    """A module of the constants that configure the device libraries. Defined in HIP, they would not fold."""
    major, minor, stepping = target.arch[3:-2], target.arch[-2], target.arch[-1]
    values = {
        "ISA_version": f"i32 {1000 * int(major) + 100 * int(minor) + int(stepping, 16)}",
        "ABI_version": "i32 500",
        "wavefrontsize64": f"i8 {int(target.lanes == 64)}",
        "wavefrontsize_log2": f"i32 {target.lanes.bit_length() - 1}",
        "correctly_rounded_sqrt32": "i8 1",
        **dict.fromkeys(("daz_opt", "finite_only_opt", "unsafe_math_opt"), "i8 0"),
    }
    text = "".join(f"@__oclc_{name} = weak_odr hidden addrspace(4) constant {v}\n" for name, v in values.items())
    path = f"{folder}/settings.bc"
    _run([*toolchain().clang, _TRIPLE, *_COMMON, "-c", "-emit-llvm", "-x", "ir", "-", "-o", path], target, text)
    return path


def _linking(target: Target, library: str, need: Note | None, folder: str) -> list[str]:
    """The flags that link a device library, if something needs it."""
    libraries = toolchain().libraries
    if need is None:
        return []
    if libraries is None:
        hint = "It comes with ROCm, and with Triton: pip install 'tilebridge[triton]'."
        raise UnsupportedError(f"{need.text} needs AMD's device library {library}, which is missing", need.span, hint)
    files = (str(libraries / library), _settings(target, folder))
    return [flag for file in files for flag in ("-Xclang", "-mlink-builtin-bitcode", "-Xclang", file)]


def _needs(source: str, lowered: Lowered) -> tuple[Note | None, Note | None]:
    """The first use of the math library, and of the one that prints."""
    everything = [stmt for kernel in lowered.kernels for stmt in walk.statements(kernel.body)]
    printing = next((Note(s.span, "printing from a kernel") for s in everything if isinstance(s, Print | Assert)), None)
    first = re.search(r"__ocml_(\w+)_f(\d+)", source)
    if first is None:
        return None, printing
    users = (
        stmt.span
        for stmt in everything
        if any(isinstance(node, Apply) and node.op.value == first[1] for node in walk.nodes(walk.expressions(stmt)))
    )
    return Note(next(users, None), f"a precise {first[1]} of float{first[2]}"), printing


def code_object(target: Target, optimised: str, flags: Sequence[str]) -> tuple[bytes, str]:
    """The image and the assembly of LLVM IR, which is optimised no further."""
    tools = toolchain()
    clang = [*tools.clang, _TRIPLE, f"-mcpu={target.arch}", *_COMMON]
    if target.arch == "gfx1100":  # LLVM 22 folds DPP moves into forms with constants, which this architecture lacks.
        flags = [*flags, "-mllvm", "-amdgpu-dpp-combine=false"]
    assembly = _run(
        [*clang, *flags, "-Xclang", "-disable-llvm-passes", "-S", "-x", "ir", "-", "-o", "-"], target, optimised
    )
    with _scratch() as folder:
        part, whole = Path(folder, "kernel.o"), Path(folder, "kernel.hsaco")
        _run([*clang, "-c", "-x", "assembler", "-", "-o", str(part)], target, assembly)
        _run([*tools.linker, "-shared", "--no-undefined", str(part), "-o", str(whole)], target)
        return whole.read_bytes(), assembly


def compile_source(target: Target, source: str, lowered: Lowered, options: Options) -> Binary:
    flags = [flag for flag in options.compile_flags if not _NVCC_ONLY.fullmatch(flag)]
    # The number of waves rests on an estimate, and is not worth a spill.
    for fewer in ("", f"#define {WAVES}(count) (count * 4 + 1) / 5\n", f"#define {WAVES}(count) 1\n"):
        with _blaming_foreign_code(lowered):
            binary = _compile(target, fewer + source, lowered, flags)
        if WAVES not in source or not any(function.spilled_bytes for function in binary.functions):
            break
    return binary


@contextlib.contextmanager
def _blaming_foreign_code(lowered: Lowered) -> Iterator[None]:
    try:
        yield
    except _RejectedError as error:
        everything = (stmt for kernel in lowered.kernels for stmt in walk.statements(kernel.body))
        if foreign := next((stmt for stmt in everything if isinstance(stmt, Foreign)), None):
            hint = "The kernel brings C++ or assembly of its own. PTX and CUDA's functions work only on NVIDIA."
            raise UnsupportedError(error.message, foreign.span, hint) from None
        raise


def _compile(target: Target, source: str, lowered: Lowered, flags: Sequence[str]) -> Binary:
    math, printing = _needs(source, lowered)
    with _scratch() as folder:
        command = [*toolchain().clang, *_SOURCE, *_COMMON, f"--offload-arch={target.arch}", "-S", "-emit-llvm"]
        optimised = _run([*command, *_linking(target, "ocml.bc", math, folder), "-", "-o", "-"], target, source, flags)
        image, assembly = code_object(target, optimised, _linking(target, "ockl.bc", printing, folder))
    functions = (_report(symbol(position, kernel), assembly) for position, kernel in enumerate(lowered.kernels))
    return Binary(image, tuple(functions), assembly)


def _report(name: str, assembly: str) -> Function:
    """Reads the comments that follow a kernel's descriptor."""
    section = assembly.partition(f".amdhsa_kernel {name}\n")[2].partition(".amdhsa_kernel ")[0]
    figures = {key: int(value) for key, value in re.findall(r"^; (\w+): (\d+)$", section, re.MULTILINE)[::-1]}
    return Function(name, figures.get("TotalNumVgprs", figures.get("NumVgprs")), figures.get("ScratchSize"))
