"""Thread-level kernels as CUDA C++ that needs no header."""

from __future__ import annotations

from collections.abc import Sequence

from tilebridge.backends.cuda import atomics, chains, issues, pairs, renewal, shuffles
from tilebridge.backends.cuda.dialect import CudaDialect
from tilebridge.backends.cuda.instructions import Wgmma
from tilebridge.backends.cuda.ptx import hidden_zero, inline
from tilebridge.backends.cuda.reconverge import Rejoin
from tilebridge.core import ir
from tilebridge.core.cfamily import Printer, Term, binary, call, literal, string_literal, symbol, verbatim
from tilebridge.core.ir import walk
from tilebridge.core.ir.dtypes import uint32
from tilebridge.core.ir.foreign import Foreign
from tilebridge.core.options import Options
from tilebridge.core.target import Target

__all__ = ["emit", "symbol"]

_VECTORS = {1: "u8", 2: "u16", 4: "u32", 8: "uint2", 16: "uint4"}


class CudaPrinter(Printer):
    marks_lines = False
    """Whether profilers are to show the user's source lines."""
    shared_start: int | None = None
    """The address of shared memory, where it is taken as known. The kernel checks it."""

    def _statement(self, stmt: ir.Stmt) -> None:
        if self.marks_lines and stmt.span:
            self.line(f"#line {stmt.span.line} {string_literal(stmt.span.file)}")
        super()._statement(stmt)

    def heading(self, symbol: str, parameters: Sequence[str]) -> str:
        bounds = ", ".join(str(bound) for bound in (self.kernel.threads, self.kernel.resident_blocks) if bound)
        cluster = f" __cluster_dims__({self.kernel.cluster}, 1, 1)" * (self.kernel.cluster > 1)
        return f'extern "C" __global__ void __launch_bounds__({bounds}){cluster}\n{symbol}({", ".join(parameters)})'

    def thread_index(self) -> str:
        return "threadIdx.x"

    def block_index(self, axis: int) -> str:
        return f"blockIdx.{'xyz'[axis]}"

    def wave_index(self) -> str:
        # A value that came from a shuffle is known to be uniform, so what depends on it stays in uniform registers.
        return "__shfl_sync(0xffffffffu, threadIdx.x / 32, 0)"

    def declare_shared_memory(self) -> str:
        declaration = f"extern __shared__ __align__(1024) u8 {self.shared_memory}[];"
        check = (
            f' if ((u32)__cvta_generic_to_shared({self.shared_memory}) != {self.shared_start}) asm volatile("trap;");'
        )
        return declaration if self.shared_start is None else declaration + check

    def shared_origin(self, buffer: ir.Buffer) -> Term:
        if self.shared_start is not None:
            return literal(self.shared_start + self.shared_offset(buffer), uint32)
        body = f"{self.declare_shared_memory()}\nreturn __cvta_generic_to_shared({self.shared_memory});"
        start, offset = self.dialect.define("shared_start", (), (), uint32, body), self.shared_offset(buffer)
        return binary(start, "+", offset) if offset else start

    def descriptor_parameter(self, name: str) -> str:
        self.dialect.require("struct alignas(64) TensorMap { u64 words[16]; };")
        return f"const __grid_constant__ TensorMap {name}"

    def vector_type(self, size: int) -> str:
        return _VECTORS[size]

    def zero_vector(self, size: int) -> str:
        return f"{_VECTORS[size]}{{}}"

    def barrier(self, stmt: ir.Barrier) -> None:
        if stmt.name is None and stmt.waits:
            self.line("__syncthreads();")
            return
        count = stmt.count or -(-self.kernel.threads // self.lanes) * self.lanes
        verb = "sync" if stmt.waits else "arrive"
        self.run(inline(self.dialect, f"bar.{verb} {stmt.name or 0}, {count};", name=f"{verb}_{stmt.name}_{count}"))

    def wave_barrier(self, stmt: ir.WaveBarrier) -> None:
        mask = shuffles.lane_mask(self, stmt.mask)
        if isinstance(stmt, Rejoin):
            mask = binary(mask, "^", binary(verbatim("threadIdx.x", uint32), "&", hidden_zero(self.dialect)))
        self.run(call("__syncwarp", (mask,), None))

    def atomic(self, stmt: ir.Atomic, results: Sequence[str]) -> None:
        atomics.atomic(self, stmt, results)

    def shuffle(self, stmt: ir.Shuffle) -> Term:
        return shuffles.shuffle(self, stmt)

    def issue(self, stmt: ir.Issue) -> None:
        if isinstance(stmt.instruction, pairs.NarrowPair):
            pairs.narrow_pair(self, stmt)
        elif isinstance(stmt.instruction, chains.Chain):
            self.run(chains.chain(self, stmt))
        elif isinstance(stmt.instruction, renewal.Renew):
            renewal.renew(self, stmt)
        else:
            self.run(issues.issue(self, stmt))

    def fail(self, stmt: ir.Assert) -> None:
        if any(
            isinstance(each, ir.Issue) and isinstance(each.instruction, Wgmma | chains.Chain)
            for each in self._statements
        ):
            # A call, even one that never runs, makes ptxas serialise every wgmma. The simulator gives the message.
            self.run(inline(self.dialect, "trap;"))
            return
        file, line = (stmt.span.file, stmt.span.line) if stmt.span else ("", 0)
        message, place, kernel = map(string_literal, (stmt.message, file, self.kernel.name))
        self.run(verbatim(f"__assertfail({message}, {place}, {line}, {kernel}, 1)"))


def _known_start(kernel: ir.ThreadKernel, target: Target, lowered: ir.Lowered) -> int | None:
    """Dynamic shared memory follows the reserved part, unless imported code has some of its own.

    In a cluster, an address also holds the block's rank.

    Constant descriptors cost one move each. Computed ones may be hoisted, until they overflow the uniform registers.
    """
    everything = [stmt for each in lowered.kernels for stmt in walk.statements(each.body)]
    multiplies = any(isinstance(s, ir.Issue) and isinstance(s.instruction, Wgmma) for s in walk.statements(kernel.body))
    imports = any(isinstance(stmt, Foreign) and stmt.definitions for stmt in everything)
    return target.reserved_shared_bytes if multiplies and not imports and kernel.cluster == 1 else None


def emit(target: Target, lowered: ir.Lowered, options: Options) -> str:
    """One source file, with a function named by `symbol` for each kernel."""
    dialect = CudaDialect(target, options)
    functions = []
    for position, kernel in enumerate(lowered.kernels):
        adapted = chains.in_chains(renewal.with_renewals(pairs.in_pairs(kernel, target)))
        printer = CudaPrinter(dialect, adapted, target.lanes, lowered.guards.overlapping)
        printer.marks_lines = "-lineinfo" in options.compile_flags
        printer.shared_start = _known_start(kernel, target, lowered)
        functions.append(printer.function(symbol(position, kernel)))
    return dialect.source(functions)
