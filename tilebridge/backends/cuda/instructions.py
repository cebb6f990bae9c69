"""The PTX instructions that lowering uses, each with its operands in order.

A run of a local buffer stands for the 32-bit registers that hold its bytes, lowest element first. A run of shared or
global memory stands for the address of its first element. Section names are those of the PTX ISA.
"""

from __future__ import annotations

from dataclasses import dataclass

from tilebridge.core.ir import AtomicOp, DType, Eviction, Instruction


@dataclass(frozen=True)
class Mma(Instruction):
    """`mma.sync.aligned.m16n8k{k}.row.col`. Operands: the accumulator (updated), A and B, all local runs.

    float32 inputs mean tf32. Integer inputs accumulate in int32, the others in float32.
    """

    k: int
    a: DType
    b: DType


@dataclass(frozen=True)
class LoadMatrix(Instruction):
    """`ldmatrix.sync.aligned.m8n8.x{count}[.trans].shared.b16`. Operands: a local run, and this lane's shared row."""

    count: int
    transposed: bool


@dataclass(frozen=True)
class StoreMatrix(Instruction):
    """`stmatrix.sync.aligned.m8n8.x{count}[.trans].shared.b16`. Operands: this lane's shared row, and a local run."""

    count: int
    transposed: bool


@dataclass(frozen=True)
class Wgmma(Instruction):
    """`wgmma.mma_async.sync.aligned.m64n{n}k{32 bytes}`. Dtypes are as for `Mma`.

    Operands: the accumulator (a local run, updated); A, as a local run or a descriptor; B's descriptor; and a bool,
    false to ignore the accumulator's old value. A descriptor operand is its low 32 bits, and the high 32 bits are
    `a_high` or `b_high`. `transpose_a` and `transpose_b` are the instruction's tnspA and tnspB: MN-major operands.
    """

    n: int
    a: DType
    b: DType
    a_high: int
    b_high: int
    transpose_a: bool
    transpose_b: bool


@dataclass(frozen=True)
class WgmmaFence(Instruction):
    """`wgmma.fence.sync.aligned`."""


@dataclass(frozen=True)
class WgmmaCommit(Instruction):
    """`wgmma.commit_group.sync.aligned`."""


@dataclass(frozen=True)
class WgmmaWait(Instruction):
    """`wgmma.wait_group.sync.aligned {pending}`."""

    pending: int


@dataclass(frozen=True)
class PinRegisters(Instruction):
    """No instruction: keeps the C++ compiler from moving accesses to a local run, the operand, across this point."""


@dataclass(frozen=True)
class AsyncCopy(Instruction):
    """`cp.async.{cg if size is 16, else ca}.shared.global` of `size` bytes.

    Operands: a shared run, a global run, and a bool. Where that is false, nothing is read and zeros are written.
    """

    size: int


@dataclass(frozen=True)
class AsyncCopyCommit(Instruction):
    """`cp.async.commit_group`."""


@dataclass(frozen=True)
class AsyncCopyWait(Instruction):
    """`cp.async.wait_group {pending}`."""

    pending: int


@dataclass(frozen=True)
class AsyncCopyArrive(Instruction):
    """`cp.async.mbarrier.arrive.shared::cta.b64`: the phase also waits for this thread's copies so far.

    Operand: the mbarrier.
    """


@dataclass(frozen=True)
class TensorLoad(Instruction):
    """`cp.async.bulk.tensor.{rank}d.shared::cluster.global.mbarrier::complete_tx::bytes`.

    Operands: a shared run, a descriptor, the mbarrier (a shared run), and the coordinates, innermost first.
    """

    rank: int
    eviction: Eviction = Eviction.NORMAL
    multicast: int = 0
    """With a bit for each of some blocks of the cluster: all get the box, and count its bytes, at the same offsets."""


@dataclass(frozen=True)
class TensorStore(Instruction):
    """`cp.async.bulk.tensor.{rank}d.global.shared::cta.bulk_group`, or with `reduce`, `cp.reduce.async.bulk.tensor`.

    Operands: a shared run, a descriptor, and the coordinates, innermost first.
    """

    rank: int
    reduce: AtomicOp | None = None
    eviction: Eviction = Eviction.NORMAL


@dataclass(frozen=True)
class BulkLoad(Instruction):
    """`cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes` of `size` bytes.

    Operands: a shared run, a global run, and the mbarrier.
    """

    size: int
    eviction: Eviction = Eviction.NORMAL


@dataclass(frozen=True)
class BulkStore(Instruction):
    """`cp.async.bulk.global.shared::cta.bulk_group` of `size` bytes, or with `reduce`, `cp.reduce.async.bulk`.

    Operands: a shared run, and a global run whose dtype is that of the reduction.
    """

    size: int
    reduce: AtomicOp | None = None
    eviction: Eviction = Eviction.NORMAL


@dataclass(frozen=True)
class PrefetchDescriptor(Instruction):
    """`prefetch.tensormap`. Operand: a descriptor."""


@dataclass(frozen=True)
class BulkCommit(Instruction):
    """`cp.async.bulk.commit_group`."""


@dataclass(frozen=True)
class BulkWait(Instruction):
    """`cp.async.bulk.wait_group[.read] {pending}`. With `reads_only`, it frees the sources and publishes nothing."""

    pending: int
    reads_only: bool


@dataclass(frozen=True)
class ProxyFence(Instruction):
    """`fence.proxy.async.shared::cta`."""


@dataclass(frozen=True)
class MbarrierInit(Instruction):
    """`mbarrier.init.shared::cta.b64`. Operands: the mbarrier (a shared run of one uint64), and the arrival count."""


@dataclass(frozen=True)
class MbarrierArrive(Instruction):
    """`mbarrier.arrive.shared::cta.b64`. Operand: the mbarrier."""


@dataclass(frozen=True)
class MbarrierArriveIn(Instruction):
    """`mapa` and `mbarrier.arrive.shared::cluster.b64`. Operands: the mbarrier, and a block's rank in the cluster."""


@dataclass(frozen=True)
class ClusterSync(Instruction):
    """`barrier.cluster.arrive` and `barrier.cluster.wait`, for all threads of the cluster that have not exited."""


@dataclass(frozen=True)
class MbarrierExpect(Instruction):
    """`mbarrier.arrive.expect_tx.shared::cta.b64`. Operands: the mbarrier, and the number of bytes."""


@dataclass(frozen=True)
class MbarrierWait(Instruction):
    """A loop on `mbarrier.try_wait.parity.shared::cta.b64`. Operands: the mbarrier, and the parity to outlast."""


@dataclass(frozen=True)
class SetRegisters(Instruction):
    """`setmaxnreg.{inc or dec}.sync.aligned.u32 {count}`."""

    count: int
    increase: bool
