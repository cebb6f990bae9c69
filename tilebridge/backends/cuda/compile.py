"""CUDA C++ to a cubin, through NVRTC. Needs neither a device nor a driver."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence

from tilebridge.backends.cuda import bindings, nvrtc
from tilebridge.core.errors import InternalError, ResourceError, TargetError, UnsupportedError
from tilebridge.core.options import Options
from tilebridge.core.target import Target
from tilebridge.plugins.devices import Binary, Function

# Flags that users bring from nvcc. They concern host code or vendor headers, or ask for what NVRTC always does.
_NVCC_ONLY = re.compile(r"-O[0-3]|-W[a-z-]+|--?expt-relaxed-constexpr|--?(expt-)?extended-lambda|-U__CUDA_NO_\w+")


@functools.cache
def toolchain() -> str:
    try:
        _, major, minor = bindings.module("nvrtc").nvrtcVersion()
    except (RuntimeError, OSError) as error:
        raise TargetError("NVRTC, the CUDA compiler, was not found", hint=bindings.INSTALL) from error
    return f"NVRTC {major}.{minor}"


def compile_source(target: Target, source: str, symbols: Sequence[str], options: Options) -> Binary:
    """`symbols` names the kernels of `source`, in order."""
    toolchain()
    extra = [part for flag in options.compile_flags if not _NVCC_ONLY.fullmatch(flag) for part in _singly(flag)]
    # NVRTC's own cache would only repeat ours, and a hit in it reports no resources.
    own = [f"-arch={target.arch}", "-std=c++17", "--no-cache", "-Xptxas=-v"]
    # Only users' own code might want the declarations of textures and the device's runtime, which take 5 ms to read.
    flags = [flag.encode() for flag in (*own, *["-minimal"] * ("tb_extern_" not in source), *extra)]
    failure, output, cubin, ptx = nvrtc.run(bindings.module("nvrtc"), source.encode(), flags)
    log = _text(output)
    if failure and extra and (failure == "NVRTC_ERROR_INVALID_OPTION" or "Unknown option" in log):
        raise UnsupportedError(f"{toolchain()} refused the flags {extra}:\n{log}", hint="Check `compile_flags`.")
    if failure and "tb_extern_" in source:
        hint = "Its source is compiled with no vendor header: see T.call_extern in docs/tilelang.md."
        raise UnsupportedError(f"{toolchain()} could not compile an external function:\n{_head(log)}", hint=hint)
    if failure:
        message = f"{toolchain()} could not compile the generated source for {target.arch}:\n{_head(log or failure)}"
        raise InternalError(message, hint="This is a fault of the compiler. Please report it, with the kernel.")
    functions = tuple(_report(symbol, log) for symbol in symbols)
    binary = Binary(cubin, functions, _text(ptx))
    for function in functions:
        check_register_pool(target, function, binary.assembly)
    return binary


def _singly(flag: str) -> list[str]:
    """nvcc takes several options for ptxas with commas between them, and NVRTC one at a time."""
    name, _, values = flag.partition("=")
    return [f"{name}={value}" for value in values.split(",")] if name in ("--ptxas-options", "-Xptxas") else [flag]


def check_register_pool(target: Target, function: Function, ptx: str) -> None:
    """`setmaxnreg.inc` waits for ever if the block starts with fewer registers than its split was planned for.

    Splits are planned for all that the launch bounds allow, which is what ptxas gives a kernel that uses setmaxnreg.
    """
    code = ptx.partition(f".entry {function.symbol}(")[2].partition(".entry ")[0]
    if "setmaxnreg.inc" not in code or any("setmaxnreg" in remark for remark in function.remarks):
        return
    threads, blocks = (re.search(rf"\.{name}\s+(\d+)", code) for name in ("maxntid", "minnctapersm"))
    resident = int(threads[1]) * int(blocks[1] if blocks else 1) if threads else 1
    planned = min(target.registers_per_unit // resident, target.registers_per_thread) // 8 * 8
    if function.registers is None or -(-function.registers // 8) * 8 < planned:
        raise ResourceError(
            f"{function.symbol} would hang: its warps share out {planned} registers a thread, "
            f"but {toolchain()} gave it {function.registers}",
            hint="Remove any register limit from `compile_flags`, or set TL_DISABLE_WARP_SPECIALIZED.",
        )


def _text(output: bytes) -> str:
    return output.rstrip(b"\0").decode(errors="replace").strip()


def _head(log: str) -> str:
    lines = log.splitlines()
    rest = [f"... and {len(lines) - 40} more lines"] if len(lines) > 40 else []
    return "\n".join([*lines[:40], *rest])


def _report(symbol: str, log: str) -> Function:
    """Reads ptxas's verbose output, which has a section for each entry function."""
    section = log.partition(f"Compiling entry function '{symbol}'")[2].partition("Compiling entry function")[0]
    registers = re.search(r"Used (\d+) registers", section)
    spills = re.search(r"(\d+) bytes spill stores", section)
    # Messages C75xx say that wgmma was serialised or setmaxnreg ignored. Most end by naming their function.
    remarks = [
        line.partition(":")[2].strip()
        for line in log.splitlines()
        if "(C75" in line and (f"'{symbol}'" in line or "function '" not in line)
    ]
    return Function(
        symbol,
        int(registers[1]) if registers else None,
        int(spills[1]) if spills else None,
        tuple(dict.fromkeys(remarks)),
    )
