"""Thread-level kernels as HIP C++ that needs no header."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from tilebridge.backends.hip import addresses, atomics, issues, shuffles
from tilebridge.backends.hip.compile import WAVES
from tilebridge.backends.hip.dialect import DEVICE, HipDialect
from tilebridge.backends.hip.targets import SIMDS
from tilebridge.core import ir
from tilebridge.core.cfamily import Printer, Term, symbol
from tilebridge.core.ir import Expr, Order, Scope, Space, Var, walk
from tilebridge.core.ir.foreign import Foreign
from tilebridge.core.options import Options
from tilebridge.core.target import Target


class HipPrinter(Printer):
    dialect: HipDialect

    @property
    def target(self) -> Target:
        return self.dialect.target

    def heading(self, symbol: str, parameters: Sequence[str]) -> str:
        threads = self.kernel.threads
        attributes = ["global", f"amdgpu_flat_work_group_size({threads}, {threads})"]
        if self.kernel.resident_blocks:
            waves = -(-self.kernel.resident_blocks * -(-threads // self.lanes) // SIMDS)
            self.dialect.require(f"#ifndef {WAVES}\n#define {WAVES}(count) count\n#endif")
            attributes.append(f"amdgpu_waves_per_eu({WAVES}({waves}))")
        return f'extern "C" __attribute__(({", ".join(attributes)})) void\n{symbol}({", ".join(parameters)})'

    def thread_index(self) -> str:
        return "__builtin_amdgcn_workitem_id_x()"

    def block_index(self, axis: int) -> str:
        return f"__builtin_amdgcn_workgroup_id_{'xyz'[axis]}()"

    def wave_index(self) -> str:
        return f"__builtin_amdgcn_readfirstlane({super().wave_index()})"

    def declare_shared_memory(self) -> str:
        # With its size known, LLVM knows how many waves fit, and so how many registers are free to use.
        return f"__attribute__((shared, aligned(1024))) u8 {self.shared_memory}[{max(self.kernel.shared_bytes, 1)}];"

    @functools.cached_property
    def _uniform(self) -> set[Var]:
        kernel = self.kernel
        known = {kernel.wave, *kernel.blocks, *(argument for argument in kernel.arguments if isinstance(argument, Var))}
        varying: set[Var] = set()
        for stmt in self._statements:
            same = isinstance(stmt, ir.For) and not stmt.unroll
            same = same or (isinstance(stmt, ir.Let) and self._is_within(stmt.value, known - varying))
            (known if same else varying).update(walk.bound(stmt))
        return known - varying

    @staticmethod
    def _is_within(value: Expr, uniform: set[Var]) -> bool:
        return value.free <= uniform and not value.reads_memory

    def is_uniform(self, value: Expr) -> bool:
        """Whether the running lanes of a wave surely agree on it. Unrolled counters, being constants, do not count."""
        return self._is_within(value, self._uniform)

    @functools.cached_property
    def _ordering_tensors(self) -> set[ir.Stmt]:
        """The statements that may run between two accesses to tensors that the kernel writes."""
        kernel, places = self.kernel, []
        if any(isinstance(stmt, ir.Atomic) and stmt.order is not Order.RELAXED for stmt in self._statements):
            return set(self._statements)  # Others may write them too.
        for place, stmt in enumerate(kernel.body):
            tensors = {buffer.storage for buffer in walk.buffers([stmt]) if buffer.space is Space.GLOBAL}
            places += [place] if tensors & kernel.written or (tensors and self.overlapping) else []
        return set(walk.statements(kernel.body[places[0] : places[-1] + 1])) if places else set()

    def barrier(self, stmt: ir.Barrier) -> None:
        # A fence for global memory would wait for the loads that a pipeline has just started.
        spaces = () if stmt in self._ordering_tensors else ("local",)
        # At the top of a loop they are due, and one wait then stands for one in front of each store.
        opens_loop = any(isinstance(loop, ir.For) and loop.body[:1] == (stmt,) for loop in self._statements)
        release = atomics.fence(Order.RELEASE, Scope.BLOCK, *(() if opens_loop else spaces))
        acquire = atomics.fence(Order.ACQUIRE, Scope.BLOCK, *spaces)
        body = f"{release}\n__builtin_amdgcn_s_barrier();\n{acquire}"
        self.run(self.dialect.define("_".join(["barrier", *spaces]), (), (), None, body))

    def wave_barrier(self, stmt: ir.WaveBarrier) -> None:
        release, acquire = (f'__builtin_amdgcn_fence(__ATOMIC_{o}, "wavefront");' for o in ("RELEASE", "ACQUIRE"))
        body = f"{release}\n__builtin_amdgcn_wave_barrier();\n{acquire}"
        self.run(self.dialect.define("wave_barrier", (), (), None, body))

    def atomic(self, stmt: ir.Atomic, results: Sequence[str]) -> None:
        atomics.atomic(self, stmt, results)

    def shuffle(self, stmt: ir.Shuffle) -> Term:
        return shuffles.shuffle(self, stmt)

    def issue(self, stmt: ir.Issue) -> None:
        term = issues.issue(self, stmt)
        super().issue(stmt) if term is None else self.run(term)

    def foreign(self, stmt: Foreign) -> None:
        self.dialect.require(
            f"#define __device__ {DEVICE}\n#define __forceinline__ inline __attribute__((always_inline))"
        )
        super().foreign(stmt)

    def print_line(self, stmt: ir.Print) -> None:
        self.dialect.require(f'extern "C" {DEVICE} int printf(const char*, ...);')
        super().print_line(stmt)

    def masked_load(self, source: ir.Run, mask: Expr) -> Term | None:
        return addresses.buffer_load(self, source, mask)

    def vector(self, run: ir.Run) -> Term:
        offset = addresses.swizzled(self, run)
        if offset is None:
            return super().vector(run)
        kind = self.vector_type(run.count * run.buffer.dtype.bytes)
        return Term(f"(*({kind}*)((u8*){self.name(run.buffer)} + ({{}})))", None, (offset,))


def emit(target: Target, lowered: ir.Lowered, options: Options) -> str:
    dialect, overlapping = HipDialect(target, options), lowered.guards.overlapping
    printers = [HipPrinter(dialect, kernel, target.lanes, overlapping) for kernel in lowered.kernels]
    return dialect.source(each.function(symbol(position, each.kernel)) for position, each in enumerate(printers))
