"""From LLVM IR to assembly for this host, and from assembly to an address that can be called.

TVM optimises the IR as the import of a TIR function that only calls it. The kernels are not written in TIR itself,
whose code generator takes integer overflow as impossible, and has no atomics and no saturating conversions.
"""

from __future__ import annotations

import functools
import json
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tilebridge.backends.cpu.bindings import Handle, call, library_files
from tilebridge.core import forks

BODY = "work"
"""The IR's function `void (ptr job, ptr arena, i64 leads)`."""
_ENTRY = "tilebridge_entry"
_KEY, _VALUE, _ADVANCE = range(3)
# Setting up a target saves and restores LLVM's process-wide options.
_lock = forks.lock()


@dataclass(frozen=True)
class Host:
    triple: str
    cpu: str
    features: tuple[str, ...]
    """Each with its sign, as in `+avx2`. A virtual machine may lack some that the CPU's name implies."""

    @property
    def vector_bytes(self) -> int:
        return 64 if "+avx512f" in self.features else 32 if "+avx" in self.features else 16

    @property
    def vector_registers(self) -> int:
        return 16 if self.triple.startswith("x86") and "+avx512f" not in self.features else 32


@functools.cache
def host() -> Host:
    found = call("tvm.codegen.llvm.GetHostCPUFeatures")
    cursor, features = call("ffi.MapForwardIterFunctor", found), []
    yes = call("ir.IntImm", "bool", 1, None)
    for _ in range(call("ffi.MapSize", found)):
        is_present = call("ffi.StructuralEqual", cursor(_VALUE), yes, False, False)
        features.append(("+" if is_present else "-") + cursor(_KEY))
        cursor(_ADVANCE)
    return Host(
        call("tvm.codegen.llvm.GetProcessTriple"),
        call("tvm.codegen.llvm.GetHostCPUName"),
        tuple(sorted(features)),
    )


def version() -> str:
    stamps = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in library_files()]
    return f"LLVM {call('target.llvm_version_major')} of apache-tvm, for {host().cpu}\n{stamps} {host()}"


def _wrapper(source: str) -> Handle:
    """The TIR module."""
    nothing = call("ir.TupleType", call("ffi.Array"), None)
    pointer = call("ir.PointerType", call("ir.PrimType", "void"), "")
    params = [call("ir.Var", name, pointer, None) for name in ("job", "arena")]
    params.append(call("ir.Var", "leads", call("ir.PrimType", "int64"), None))
    operands = call("ffi.Array", call("ir.StringImm", BODY, None), *params)
    inner = call("ir.Call", nothing, call("ir.GetOp", "tirx.call_extern"), operands, None, call("ffi.Array"), None)
    text = call("ir.StringImm", source, None)
    body = call("tirx.AttrStmt", 0, "pragma_import_llvm", text, call("tirx.Evaluate", inner, None), None)
    attributes = call(
        "ffi.MakeObjectFromPackedArgs", "ir.DictAttrs", "__dict__", call("ffi.Map", "global_symbol", _ENTRY)
    )
    function = call("tirx.PrimFunc", call("ffi.Array", *params), body, nothing, attributes, None)
    functions = call("ffi.Map", call("ir.GlobalVar", _ENTRY), function)
    module: Handle = call("ir.IRModule", functions, None, call("ffi.Map"))
    return module


def _target(machine: Host) -> str:
    return json.dumps({"kind": "llvm", "mtriple": machine.triple, "mcpu": machine.cpu, "mattr": machine.features})


def assemble(source: str, machine: Host) -> str:
    with _lock:
        module = call("target.build.llvm", _wrapper(source), call("target.Target", _target(machine)))
        return str(call("ffi.ModuleInspectSource", module, "asm"))


@functools.cache
def _empty_module() -> str:
    """It names the host's triple and data layout."""
    module = call("codegen.LLVMModuleCreate", _target(host()), "kernel")
    return str(call("ffi.ModuleInspectSource", module, "ll"))


def load(assembly: str) -> tuple[int, Handle]:
    """The address of `BODY`, and what keeps it valid.

    TVM loads no object file without a linker. As the inline assembly of a module, the code needs only the assembler.
    """
    local = re.sub(r"(?m)^\s*\.(globl|weak|weak_definition)\s.*$", "", assembly)
    quoted = local.replace("\\", "\\5C").replace('"', "\\22")
    text = f"""
        module asm "{quoted}"
        declare hidden void @{_ENTRY}(ptr, ptr, i64)
        define i32 @__tvm_ffi_address(ptr %self, ptr %arguments, i32 %count, ptr %result) {{
          store i32 1, ptr %result
          %value = getelementptr i8, ptr %result, i64 8
          store ptr @{_ENTRY}, ptr %value
          ret i32 0
        }}
    """
    with _lock, tempfile.TemporaryDirectory(prefix="tilebridge-") as folder:
        file = Path(folder, "kernel.ll")
        file.write_text(_empty_module() + text, encoding="utf-8")
        function = call("ffi.ModuleGetFunction", call("ffi.ModuleLoadFromFile", str(file)), "address", False)
        return function(), function
