"""What each instruction does, for the simulator. The models share no layout code with the lowering that they check."""

from __future__ import annotations

import numpy as np

from tilebridge.backends.hip.instructions import DirectLoad, JoinHalves, MatrixProduct, WaitForLoads
from tilebridge.core.ir import DType, Instruction
from tilebridge.core.ir.ops import Array
from tilebridge.core.target import Target
from tilebridge.plugins.simulation import IllegalInstruction, Location, Model, Pieces, Queue, Threads

_LOADS = Queue("direct-to-LDS loads")


def result_rows(product: MatrixProduct, lanes: int) -> Array:
    """The row of D in each register of each group of lanes."""
    group, register = np.ogrid[: lanes // product.size, : product.size**2 // lanes]
    if product.builtin.startswith("wmma"):
        return np.asarray(8 * group + register if product.builtin.endswith("gfx12") else 2 * register + group)
    if product.d.bits == 64:
        return np.asarray(4 * register + group)
    return np.asarray(8 * (register // 4) + 4 * group + register % 4)


def _lines(threads: Threads, product: MatrixProduct, registers: Location, dtype: DType) -> Array:
    """For each wave, an operand's rows or columns."""
    data = np.ascontiguousarray(threads.get(registers))
    if product.builtin.endswith("xf32"):
        data = data.view(np.uint32) & np.uint32(0xFFFFE000)
    groups = data.view(dtype.numpy).reshape(-1, threads.target.lanes // product.size, product.size, product.held)
    if product.held == product.depth:
        if groups[:, 0].tobytes() != groups[:, 1].tobytes():
            raise IllegalInstruction(f"the halves of a wave give {product.builtin} different operands", threads.span)
        groups = groups[:, :1]
    return groups.astype(np.float64).swapaxes(1, 2).reshape(-1, product.size, product.depth)


def _multiply(threads: Threads, product: MatrixProduct, d: Location, a: Location, b: Location) -> None:
    """The sum is rounded once, where the hardware's order is not specified. Integers wrap."""
    matrix = _lines(threads, product, a, product.a) @ _lines(threads, product, b, product.b).swapaxes(1, 2)
    old = threads.get(d).view(product.d.numpy)
    added = matrix[:, result_rows(product, threads.target.lanes)].swapaxes(2, 3).reshape(old.shape)
    threads.put(d, (old + added.astype(np.int64 if product.d.is_integer else np.float64)).astype(old.dtype))


def _join(threads: Threads, _: JoinHalves, both: Location, own: Location) -> None:
    halves = threads.get(own).reshape(-1, 2, 16, own.elements)
    joined = np.concatenate([halves[:, 0], halves[:, 1]], axis=-1)
    threads.put(both, np.stack([joined, joined], axis=1).reshape(-1, both.elements))


def _load(threads: Threads, load: DirectLoad, start: Location, source: Location) -> None:
    target = threads.target
    if "direct_loads" not in target.features or load.size not in (4, 16 * ("wide_lds" in target.features)):
        raise IllegalInstruction(f"{target.name} cannot load {load.size} bytes a lane into LDS", threads.span)
    wave, lane = np.divmod(threads.thread, target.lanes)
    together = (np.diff(wave) == 0) & (np.diff(threads.block) == 0)
    if np.diff(start.address)[together].any():
        raise IllegalInstruction("the lanes of a wave give a direct load different addresses in LDS", threads.span)
    data = threads.read(Pieces(source.buffer, threads.lanes, source.address, load.size), _LOADS)
    threads.write(Pieces(start.buffer, threads.lanes, start.address + lane * load.size, load.size), data, _LOADS)


def _wait(threads: Threads, _: WaitForLoads) -> None:
    threads.commit(_LOADS)
    threads.wait(_LOADS, 0)


def models(target: Target) -> dict[type[Instruction], Model]:
    return {
        MatrixProduct: Model(_multiply, together=target.lanes),
        JoinHalves: Model(_join, together=target.lanes),
        DirectLoad: Model(_load),
        WaitForLoads: Model(_wait),
    }
