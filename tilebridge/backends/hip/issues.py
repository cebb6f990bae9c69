"""The source of each class in `instructions`. All are clang's built-ins, so LLVM knows what they do."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tilebridge.backends.hip import instructions as isa
from tilebridge.backends.hip.shuffles import other_row
from tilebridge.core.cfamily import TYPE_NAMES, Term, call, verbatim
from tilebridge.core.ir import DType, Issue, Run
from tilebridge.core.ir.dtypes import Kind, bfloat16, float16, int32

if TYPE_CHECKING:
    from tilebridge.backends.hip.emit import HipPrinter

_NO_VECTOR_MEMORY = 0x0F70
"""The operand of CDNA's `s_waitcnt` with vmcnt at 0 and the other counters at their most."""


def issue(printer: HipPrinter, stmt: Issue) -> Term | None:
    """None for another backend's instruction."""
    runs = [operand for operand in stmt.operands if isinstance(operand, Run)]
    pointers = [printer.pointer_to(run.buffer, run.offset) for run in runs]
    match stmt.instruction:
        case isa.MatrixProduct() as product:
            parameters = ("void* d", "const void* a", "const void* b")
            return printer.dialect.define(product.builtin, parameters, pointers, None, _product(printer, product))
        case isa.JoinHalves():
            words = runs[1].count * runs[1].buffer.dtype.bytes // 4
            word = printer.vector_type(4)
            (other,) = printer.render(other_row(verbatim(f"(({word}*)own)[i]")))
            body = (
                f"const bool upper = {printer.thread_index()} & 16;\n"
                f"for (int i = 0; i < {words}; ++i) {{\n"
                f"  const u32 mine = (({word}*)own)[i], other = {other};\n"
                f"  (({word}*)both)[i] = upper ? other : mine;\n"
                f"  (({word}*)both)[i + {words}] = upper ? mine : other;\n}}"
            )
            return printer.dialect.define("join_halves", ("void* both", "const void* own"), pointers, None, body)
        case isa.DirectLoad(size=size):
            source, dest = (
                f"(__attribute__((address_space({n}))) void*){name}" for n, name in ((1, "from"), (3, "to"))
            )
            kind = printer.vector_type(size)
            body = (
                "#if __has_builtin(__builtin_amdgcn_global_load_lds)\n"
                f"__builtin_amdgcn_global_load_lds({source}, {dest}, {size}, 0, 0);\n"
                "#else  // Clang 20 lacks it on gfx90a.\n"
                f"(({kind}*)to)[{printer.thread_index()} % {printer.lanes}] = *({kind}*)from;\n"
                "#endif"
            )
            return printer.dialect.define(f"load_{size}", ("void* to", "const void* from"), pointers, None, body)
        case isa.WaitForLoads():
            return call("__builtin_amdgcn_s_waitcnt", (verbatim(hex(_NO_VECTOR_MEMORY)),), None)
    return None


def _operand_type(printer: HipPrinter, product: isa.MatrixProduct, dtype: DType) -> str:
    """Clang takes 8-bit values packed in integers, and bfloat16 as short except in gfx950's own instructions."""
    is_mfma, count = product.builtin.startswith("mfma"), product.held
    if dtype.bits == 8:
        return "long" if is_mfma and count == 8 else printer.dialect.vector("int", count // 4)
    native = {float16: "_Float16", bfloat16: "__bf16" if is_mfma and count == 8 else "short"}
    return printer.dialect.vector(native.get(dtype, TYPE_NAMES[dtype]), count)


def _product(printer: HipPrinter, product: isa.MatrixProduct) -> str:
    sums = printer.dialect.vector(TYPE_NAMES[product.d], product.size**2 // printer.lanes)
    inputs = _operand_type(printer, product, product.a)
    operands = ["x", "y", "z"]
    if product.builtin.startswith("mfma"):
        operands += ["0", "0", "0"]
    elif product.d is int32:
        a, b = (str(int(dtype.kind is Kind.SIGNED)) for dtype in (product.a, product.b))
        operands = [a, "x", b, "y", "z", "0"]
    return (
        f"{inputs} x, y;\n{sums} z;\n"
        "__builtin_memcpy(&x, a, sizeof x);\n__builtin_memcpy(&y, b, sizeof y);\n__builtin_memcpy(&z, d, sizeof z);\n"
        f"z = __builtin_amdgcn_{product.builtin}({', '.join(operands)});\n__builtin_memcpy(d, &z, sizeof z);"
    )
