# mypy: ignore-errors
"""Cases for atomics: what each computes and returns, and whether it holds when threads contend."""

import numpy as np

import tilebridge
import tilebridge.language as T
from tilebridge.conformance.harness import ever_longer, expect, launch, sample


def operations(target, dtype, space, ops, order=None):
    """Each thread updates cells of its own, with and without the old value. The last thread is masked off."""
    shape = (2 * len(ops), 67)

    def update(op, cell, value, guess, returns):
        if op == "load":
            return T.atomic_load(cell, memory_order="relaxed")
        if op == "store":
            return T.atomic_store(cell, value, memory_order="relaxed")
        if op in ("cas", "exchange"):
            return getattr(T, f"atomic_{op}")(cell, *([guess] if op == "cas" else []), value, memory_order=order)
        return getattr(T, f"atomic_{op}")(cell, value, memory_order=order, return_prev=returns)

    @T.prim_func
    def main(Cells: T.Tensor(shape, dtype), X: T.Tensor((2, 67), dtype), Old: T.Tensor((len(ops), 67), dtype)):
        with T.Kernel(1, threads=128):
            t = T.get_thread_binding()
            cells = Cells if space == "global" else T.alloc_shared(shape, dtype)
            if space == "shared":
                T.copy(Cells, cells)
            if t < 66:
                for row, op in enumerate(ops):
                    update(op, cells[2 * row, t], X[0, t], X[1, t], False)
                    old = update(op, cells[2 * row + 1, t], X[0, t], X[1, t], True)
                    if op != "store":
                        Old[row, t] = old
            if space == "shared":
                T.copy(cells, Cells)

    start, value = sample(67, dtype, 1), sample(67, dtype, 2)
    if start.dtype.kind in "iu":
        start, value = (each * each.dtype.type(np.iinfo(dtype).max // 8) for each in (start, value))
    guess = np.where(np.arange(67) % 2, start, value)
    cells, old = np.tile(start, (shape[0], 1)), np.zeros((len(ops), 67), start.dtype)
    launch(tilebridge.compile(main, target=target), target, cells, np.stack([value, guess]), old)
    results = {"add": np.add, "min": np.minimum, "max": np.maximum, "load": lambda cell, _: cell}
    results |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
    results |= {"cas": lambda cell, new: np.where(cell == guess, new, cell)}
    for row, op in enumerate(ops):
        new = results.get(op, lambda _, new: new)(start, value)
        expect(f"the cells after {op}", cells[2 * row : 2 * row + 2], np.append(new[:66], start[66:]))
        expect(f"the old values from {op}", old[row, :66], 0 if op == "store" else start[:66])


def vectors(target, dtype, width):
    """Consecutive elements at once. One that is out of bounds is left out."""

    @T.prim_func
    def main(Cells: T.Tensor((63 * width,), dtype), X: T.Tensor((64 * width,), dtype)):
        with T.Kernel(3, threads=64):
            at = T.get_thread_binding() * width
            getattr(T, f"atomic_addx{width}")(Cells[at], X[at])

    cells, x = sample(63 * width, dtype, 1), sample(64 * width, dtype, 2)
    launch(tilebridge.compile(main, target=target), target, cells, x)
    expect("the cells", cells, sample(63 * width, dtype, 1) + 3 * x[:-width].astype(np.float64))


def contention(target, dtype, space, ops):
    """Eight threads hammer one cell, and note what a lost update would contradict."""
    blocks, threads = (2, 4) if space == "global" else (1, 8)
    top = 1 << 24 if dtype == "float32" else 1 << 30  # Every number stays below it, and is exact.

    def step(op, cell, number, bit):
        """What the thread adds to its note. `number` differs between threads, and grows by 8."""
        if op == "add":
            amount = number if dtype in ("int32", "uint32") else number & 3
            T.atomic_add(cell, amount)
            return amount
        if op == "exchange":
            return number - T.int32(T.atomic_exchange(cell, number))
        if op == "cas":
            seen = T.atomic_load(cell, memory_order="relaxed")
            return T.int32(T.atomic_cas(cell, seen, seen + 1) == seen)
        if op == "max":
            return T.int32((T.int32(T.atomic_max(cell, number + 8, return_prev=True)) < number) & (number >= 8))
        if op == "min":
            old = T.int32(T.atomic_min(cell, top - number - 8, return_prev=True))
            return T.int32((old > top - number) & (number >= 8))
        set_bit = T.atomic_xor if op == "xor" else T.atomic_or
        was_set = set_bit(cell, bit, return_prev=True) & bit != 0
        return T.int32(was_set) + T.int32(T.atomic_and(cell, ~bit, return_prev=True) & bit == 0)

    @T.prim_func
    def main(Cell: T.Tensor((1,), dtype), Notes: T.Tensor((8,), "int32"), which: T.int32, rounds: T.int32):
        with T.Kernel(blocks, threads=threads) as block:
            own, note = block * threads + T.get_thread_binding(), T.alloc_var("int32", 0)
            cell = Cell if space == "global" else T.alloc_shared((1,), dtype)
            if space == "shared":
                T.copy(Cell, cell)
            T.sync_threads()
            for position, op in enumerate(ops):
                for turn in T.serial(T.if_then_else(which == position, rounds, 0)):
                    note += step(op, cell[0], T.int32(turn * 8 + own), T.cast(1 << own, dtype))
            Notes[own] = note
            T.sync_threads()
            if space == "shared":
                T.copy(cell, Cell)

    # A barrier in the loop would keep the threads from meeting anywhere else.
    kernel = tilebridge.compile(main, target=target, pass_configs={"tl.disable_thread_storage_sync": True})
    for position, op in enumerate(ops):
        for rounds in ever_longer(top // 16):
            cell, notes = np.array([top if op == "min" else 0], dtype), np.zeros(8, np.int32)
            launch(kernel, target, cell, notes, position, rounds)
            if op in ("add", "exchange", "cas"):
                expect(
                    f"after {rounds} rounds of {op}, the cell",
                    cell.astype(np.int64).astype(np.int32)[0],
                    notes.sum(dtype=np.int32),
                )
            else:
                expect(f"after {rounds} rounds of {op}, the count of lost updates", notes.sum(), 0)


def contended_sum(target, dtype, space):
    """Each thread adds 1 and takes it off again, so every sum is exact. Neighbouring cells share a word."""

    @T.prim_func
    def main(Cells: T.Tensor((2,), dtype), Steps: T.Tensor((2,), dtype), rounds: T.int32):
        with T.Kernel(2 if space == "global" else 1, threads=4 if space == "global" else 8):
            cells = Cells if space == "global" else T.alloc_shared((2,), dtype)
            if space == "shared":
                T.copy(Cells, cells)
            T.sync_threads()
            for step in T.serial(2 * rounds + 1):
                T.atomic_add(cells[T.get_thread_binding() % 2], Steps[step % 2], memory_order="acq_rel")
            T.sync_threads()
            if space == "shared":
                T.copy(cells, Cells)

    kernel = tilebridge.compile(main, target=target, pass_configs={"tl.disable_thread_storage_sync": True})
    for rounds in ever_longer(1 << 24):
        cells = sample(2, dtype, reach=0)
        launch(kernel, target, cells, np.array([1, -1]).astype(cells.dtype), rounds)
        expect(f"after {rounds} rounds, the cells", cells, 4)
