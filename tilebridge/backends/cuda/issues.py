"""The PTX of each class in `instructions`."""

from __future__ import annotations

import dataclasses

from tilebridge.backends.cuda import instructions as isa
from tilebridge.backends.cuda.dialect import ptx_type
from tilebridge.backends.cuda.ptx import Operand, Registers, inline
from tilebridge.core.cfamily import TYPE_NAMES, Printer, Term, call, choose, literal, verbatim
from tilebridge.core.errors import UnsupportedError
from tilebridge.core.ir import AtomicOp, Descriptor, DType, Eviction, Expr, Instruction, Issue, Run, Space, address
from tilebridge.core.ir.dtypes import float32, int32, uint32, unsigned

_INWARDS = "shared::cluster.global.mbarrier::complete_tx::bytes"


def operand_of(printer: Printer, operand: Expr | Run | Descriptor, accumulates: bool) -> Operand:
    """Registers are untyped words, except those of an accumulator."""
    if isinstance(operand, Descriptor):
        return verbatim(f"&{printer.name(operand)}")
    if isinstance(operand, Expr):
        return printer.term(operand, int32)
    buffer = operand.buffer
    if buffer.space is Space.SHARED:
        return printer.term(address(buffer, operand.offset), uint32)
    if buffer.space is Space.GLOBAL:
        return call("(const void*)__cvta_generic_to_global", (printer.pointer_to(buffer, operand.offset),), None)
    word = buffer.dtype if accumulates and buffer.dtype.bits == 32 else uint32
    pointer = printer.pointer_to(buffer, operand.offset, None if word is buffer.dtype else TYPE_NAMES[word])
    return Registers(pointer, max(operand.count * buffer.dtype.bytes // 4, 1), word)


def _matrix_types(a: DType, b: DType) -> tuple[str, str]:
    """The accumulator's type, and those of the inputs."""
    inputs = ".".join("tf32" if dtype is float32 else ptx_type(dtype) for dtype in (a, b))
    return "s32" if a.is_integer else "f32", inputs


def wgmma_text(op: isa.Wgmma, a_in_registers: bool) -> str:
    accumulator, inputs = _matrix_types(op.a, op.b)
    setup = f".reg .pred p; .reg .b64 a, b; setp.ne.b32 p, $3, 0; mov.b64 b, {{$2, {op.b_high:#x}}};"
    if not a_in_registers:
        setup += f" mov.b64 a, {{$1, {op.a_high:#x}}};"
    immediates = [] if op.a.is_integer else [1, 1]
    if op.a.bits == 16:
        immediates += [op.transpose_b] if a_in_registers else [op.transpose_a, op.transpose_b]
    operands = ["$0", "$1" if a_in_registers else "a", "b", "p", *(str(int(value)) for value in immediates)]
    mnemonic = f"wgmma.mma_async.sync.aligned.m64n{op.n}k{32 // op.a.bytes}.{accumulator}.{inputs}"
    return f"{{{setup} {mnemonic} {', '.join(operands)};}}"


def _coordinates(first: int, rank: int) -> str:
    return "{" + ", ".join(f"${first + axis}" for axis in range(rank)) + "}"


def _matrix_text(op: Instruction, operands: list[Operand]) -> str | None:
    match op:
        case isa.Mma():
            accumulator, inputs = _matrix_types(op.a, op.b)
            return f"mma.sync.aligned.m16n8k{op.k}.row.col.{accumulator}.{inputs}.{accumulator} $0, $1, $2, $0;"
        case isa.LoadMatrix():
            return f"ldmatrix.sync.aligned.m8n8.x{op.count}{'.trans' * op.transposed}.shared.b16 $0, [$1];"
        case isa.StoreMatrix():
            return f"stmatrix.sync.aligned.m8n8.x{op.count}{'.trans' * op.transposed}.shared.b16 [$0], $1;"
        case isa.Wgmma():
            return wgmma_text(op, isinstance(operands[1], Registers))
        case isa.WgmmaFence():
            return "wgmma.fence.sync.aligned;"
        case isa.WgmmaCommit():
            return "wgmma.commit_group.sync.aligned;"
        case isa.WgmmaWait():
            return f"wgmma.wait_group.sync.aligned {op.pending};"
        case isa.PinRegisters():
            return ""
        case isa.SetRegisters():
            return f"setmaxnreg.{'inc' if op.increase else 'dec'}.sync.aligned.u32 {op.count};"
    return None


def _evicting(mnemonic: str, operands: str, eviction: Eviction, suffix: str = "") -> str:
    if eviction is Eviction.NORMAL:
        return f"{mnemonic}{suffix} {operands};"
    policy = f".reg .b64 policy; createpolicy.fractional.L2::{eviction.value}.b64 policy, 1.0;"
    return f"{{{policy} {mnemonic}.L2::cache_hint{suffix} {operands}, policy;}}"


def _reduction(op: AtomicOp, dtype: DType) -> str:
    if op not in (AtomicOp.ADD, AtomicOp.MIN, AtomicOp.MAX):
        return f".{op.value}.b{dtype.bits}"
    if op is AtomicOp.ADD:
        return f".add{'.noftz' * (dtype.bits == 16)}.{ptx_type(unsigned(dtype.bits) if dtype.is_integer else dtype)}"
    return f".{op.value}.{ptx_type(dtype)}"


def _copy_text(op: Instruction, first: object) -> str | None:
    match op:
        case isa.AsyncCopy():
            return f"cp.async.{'cg' if op.size == 16 else 'ca'}.shared.global [$0], [$1], {op.size}, $2;"
        case isa.AsyncCopyArrive():
            return "cp.async.mbarrier.arrive.shared::cta.b64 [$0];"
        case isa.AsyncCopyCommit():
            return "cp.async.commit_group;"
        case isa.AsyncCopyWait():
            return f"cp.async.wait_group {op.pending};"
        case isa.BulkLoad():
            return _evicting(f"cp.async.bulk.{_INWARDS}", f"[$0], [$1], {op.size}, [$2]", op.eviction)
        case isa.BulkStore() if isinstance(first, Run):
            start, operation = ("cp.reduce", _reduction(op.reduce, first.buffer.dtype)) if op.reduce else ("cp", "")
            mnemonic = f"{start}.async.bulk.global.shared::cta.bulk_group"
            return _evicting(mnemonic, f"[$1], [$0], {op.size}", op.eviction, operation)
        case isa.TensorLoad():
            operands = f"[$0], [$1, {_coordinates(3, op.rank)}], [$2]"
            spread, mask = (".multicast::cluster", f", {op.multicast}") if op.multicast else ("", "")
            return _evicting(f"cp.async.bulk.tensor.{op.rank}d.{_INWARDS}{spread}", operands + mask, op.eviction)
        case isa.TensorStore():
            start, operation = ("cp.reduce", f".{op.reduce.value}") if op.reduce else ("cp", "")
            mnemonic = f"{start}.async.bulk.tensor.{op.rank}d.global.shared::cta{operation}.bulk_group"
            return _evicting(mnemonic, f"[$1, {_coordinates(2, op.rank)}], [$0]", op.eviction)
        case isa.PrefetchDescriptor():
            return "prefetch.tensormap [$0];"
        case isa.BulkCommit():
            return "cp.async.bulk.commit_group;"
        case isa.BulkWait():
            return f"cp.async.bulk.wait_group{'.read' * op.reads_only} {op.pending};"
        case isa.ProxyFence():
            return "fence.proxy.async.shared::cta;"
    return None


def _mbarrier_text(op: Instruction) -> str | None:
    match op:
        case isa.MbarrierInit():
            return "mbarrier.init.shared::cta.b64 [$0], $1;"
        case isa.MbarrierArrive():
            return "mbarrier.arrive.shared::cta.b64 _, [$0];"
        case isa.MbarrierArriveIn():
            return "{.reg .b32 a; mapa.shared::cluster.u32 a, $0, $1; mbarrier.arrive.shared::cluster.b64 _, [a];}"
        case isa.ClusterSync():
            return "barrier.cluster.arrive; barrier.cluster.wait;"
        case isa.MbarrierExpect():
            return "mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;"
        case isa.MbarrierWait():
            return "{.reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [$0], $1; @!p bra again;}"
    return None


def issue(printer: Printer, stmt: Issue) -> Term:
    op = stmt.instruction
    accumulates = isinstance(op, isa.Mma | isa.Wgmma | isa.PinRegisters)
    operands = [operand_of(printer, operand, accumulates and not place) for place, operand in enumerate(stmt.operands)]
    text = _copy_text(op, next(iter(stmt.operands), None)) or _mbarrier_text(op) or _matrix_text(op, operands)
    if text is None:
        raise UnsupportedError(f"CUDA has no instruction {type(op).__name__}", stmt.span)
    if operands and isinstance(first := operands[0], Registers):
        operands[0] = dataclasses.replace(first, access="=" if isinstance(op, isa.LoadMatrix) else "+")
    if isinstance(op, isa.AsyncCopy):
        wanted = stmt.operands[2]
        assert isinstance(wanted, Expr)
        operands[2] = choose(printer.term(wanted), literal(op.size), literal(0))
    name = "".join(f"_{c.lower()}" if c.isupper() else c for c in type(op).__name__).lstrip("_")
    return inline(printer.dialect, text, *operands, kind="ordered" if isinstance(op, isa.Mma) else "memory", name=name)
