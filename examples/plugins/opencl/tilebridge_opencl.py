"""A tilebridge backend for OpenCL 3.0 devices that have shared virtual memory and C11 atomics.

    x = tilebridge.to_device(array, "opencl")
    kernel(x).numpy()

OpenCL compiles for a device when a program is loaded, so the binary is the source itself.
"""

from __future__ import annotations

import ctypes
import functools
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyopencl as cl

from tilebridge.plugins import sdk
from tilebridge.plugins.sdk import cfamily, dtypes, hookimpl, ir, walk

tilebridge_interface = 1

# OpenCL promises 32 KiB of local memory. It has no warps, so `lanes` only says how threads are grouped.
TARGET = sdk.Target("opencl", "", lanes=32, shared_bytes=32 << 10, max_threads=256)
DLPACK_OPENCL = 4
NEEDED_FEATURES = {
    "__opencl_c_atomic_order_acq_rel",
    "__opencl_c_atomic_order_seq_cst",
    "__opencl_c_atomic_scope_device",
}
BUILD_OPTIONS = ["-cl-std=CL3.0", "-cl-fp32-correctly-rounded-divide-sqrt", "-w"]

SPACES = {ir.Space.GLOBAL: "global", ir.Space.SHARED: "local", ir.Space.LOCAL: "private"}
ATOMIC_TYPES = {dtypes.int32: "atomic_int", dtypes.uint32: "atomic_uint"}
ATOMIC_NAMES = {ir.AtomicOp.LOAD: "load", ir.AtomicOp.STORE: "store", ir.AtomicOp.EXCHANGE: "exchange"}
# A compare-and-swap that fails has only loaded, and so cannot release.
FAILURE_ORDERS = {"release": "relaxed", "acq_rel": "acquire"}


class Dialect(cfamily.Dialect):
    int64_name = "long"

    def pointer(self, element: str, space: ir.Space) -> str:
        return f"{SPACES[space]} {element}*"

    def library(self, name: str, dtype: ir.DType) -> str:
        return name  # The functions are overloaded.

    def count_bits(self, op: ir.Op, value: cfamily.Term) -> cfamily.Term:
        return cfamily.converted(cfamily.call(op.value, [value], value.dtype), dtypes.int32)


class Printer(cfamily.Printer):
    restrict = "restrict"
    long_format = "l"

    def heading(self, symbol: str, parameters: Sequence[str]) -> str:
        return f"kernel void {symbol}({', '.join(parameters)})"

    def thread_index(self) -> str:
        return "get_local_id(0)"

    def block_index(self, axis: int) -> str:
        return f"get_group_id({axis})"

    def declare_shared_memory(self) -> str:
        return f"local u8 {self.shared_memory}[{self.kernel.shared_bytes}] __attribute__((aligned(128)));"

    def zero_vector(self, size: int) -> str:
        return f"({self.vector_type(size)}){{{', '.join('0' * max(size // 4, 1))}}}"

    def barrier(self, stmt: ir.Barrier) -> None:
        if stmt.name is not None or not stmt.waits:
            raise sdk.UnsupportedError("OpenCL has no named barriers", stmt.span)
        if self.some_threads_return:
            hint = "Put the rest of the kernel under an `if` instead."
            raise sdk.UnsupportedError("an OpenCL barrier needs all threads, but some may return", stmt.span, hint)
        self.line("barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);")

    @functools.cached_property
    def some_threads_return(self) -> bool:
        """Whether a `return` lies under a condition or in a loop that may differ between threads."""
        uniform = {*self.kernel.blocks, *self.kernel.arguments}
        for stmt in walk.statements(self.kernel.body):
            differs = any(value.reads_memory or not value.free <= uniform for value in walk.expressions(stmt))
            if not differs and isinstance(stmt, ir.Let | ir.For):
                uniform.add(stmt.var)
            if differs and any(isinstance(inner, ir.Return) for inner in walk.statements([stmt])):
                return True
        return False

    def fail(self, stmt: ir.Assert) -> None:
        hint = f"Remove the check, or block the plugin that adds it: {stmt.message}"
        raise sdk.UnsupportedError("an OpenCL kernel cannot stop at an assertion", stmt.span, hint)

    def atomic(self, stmt: ir.Atomic, results: Sequence[str]) -> None:
        cell = self.pointer_to(stmt.buffer, stmt.indices[0], f"volatile {ATOMIC_TYPES[stmt.buffer.dtype]}")
        order = "acquire" if stmt.order is ir.Order.CONSUME else stmt.order.value
        scope = "memory_scope_device" if stmt.buffer.space is ir.Space.GLOBAL else "memory_scope_work_group"
        if stmt.expected is None:
            operands = ", ".join(self.render(cell, *map(self.term, stmt.values)))
            name = ATOMIC_NAMES.get(stmt.op, f"fetch_{stmt.op.value}")
            call = f"atomic_{name}_explicit({operands}, memory_order_{order}, {scope})"
            self.line(f"{results[0]} = {call};" if results else f"{call};")
            return
        address, expected, value = self.render(cell, self.term(stmt.expected), self.term(stmt.values[0]))
        orders = f"memory_order_{order}, memory_order_{FAILURE_ORDERS.get(order, order)}"
        with self.block(""):
            self.line(f"{cfamily.TYPE_NAMES[stmt.buffer.dtype]} seen = {expected};")
            self.line(f"atomic_compare_exchange_strong_explicit({address}, &seen, {value}, {orders}, {scope});")
            if results:
                self.line(f"{results[0]} = seen;")


@functools.cache
def usable_devices() -> list[cl.Device]:
    try:
        devices = [device for platform in cl.get_platforms() for device in platform.get_devices()]
    except cl.Error as error:
        hint = "Install your device's driver, or Debian's pocl-opencl-icd to run on the CPU."
        raise sdk.TargetError(f"there is no OpenCL driver: {error}", hint=hint) from None
    modern = [device for device in devices if device.version >= "OpenCL 3" and device.svm_capabilities]
    return [device for device in modern if {feature.name for feature in device.opencl_c_features} >= NEEDED_FEATURES]


@functools.cache
def queue_of(device: sdk.Device) -> cl.CommandQueue:
    return cl.CommandQueue(cl.Context([usable_devices()[device.place.ordinal]]))


def window(address: int, size: int = 1) -> np.ndarray:
    """An array that stands for memory at an address. Making it touches nothing."""
    return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))


class Allocation:
    def __init__(self, queue: cl.CommandQueue, size: int) -> None:
        self.memory = cl.SVMAllocation(queue.context, size + 256, 0, cl.svm_mem_flags.READ_WRITE, queue)
        self.address = self.memory.svm_ptr + -self.memory.svm_ptr % 256


class Memory:
    def __init__(self, queue: cl.CommandQueue) -> None:
        self.queue = queue

    def allocate(self, size: int) -> Allocation:
        return Allocation(self.queue, size)

    def upload(self, address: int, host_address: int, size: int) -> None:
        cl.enqueue_copy(self.queue, cl.SVM(window(address, size)), window(host_address, size))

    def download(self, host_address: int, address: int, size: int) -> None:
        cl.enqueue_copy(self.queue, window(host_address, size), cl.SVM(window(address, size)))


class Launcher:
    def __init__(self, queue: cl.CommandQueue, program: cl.Program, entry: sdk.Entry) -> None:
        self.queue, self.entry = queue, entry
        self.kernel = cl.Kernel(program, entry.symbol)
        self.lock = threading.Lock()  # An OpenCL kernel holds one set of arguments.

    def __call__(self, grid: tuple[int, int, int], arguments: Sequence[Any]) -> sdk.Launch:
        values = [
            cl.SVM(window(value)) if kind == sdk.POINTER else np.array(value, dtypes.DTYPES[kind].numpy).tobytes()
            for kind, value in zip(self.entry.types, arguments, strict=True)
        ]
        block, size = (self.entry.threads, 1, 1), (grid[0] * self.entry.threads, grid[1], grid[2])

        def launch(stream: int) -> None:
            with self.lock:
                for position, value in enumerate(values):
                    self.kernel.set_arg(position, value)
                done = cl.enqueue_nd_range_kernel(self.queue, self.kernel, size, block)
            done.wait()  # With no timer hook, a launch is taken to be synchronous.

        return launch


@hookimpl
def tilebridge_targets() -> Sequence[sdk.Target]:
    return [TARGET]


@hookimpl
def tilebridge_devices() -> Sequence[sdk.Device]:
    return [
        sdk.Device(TARGET, each.name, sdk.Place(DLPACK_OPENCL, ordinal), each.max_compute_units)
        for ordinal, each in enumerate(usable_devices())
    ]


@hookimpl
def tilebridge_atomics() -> Sequence[sdk.AtomicRule]:
    return [sdk.AtomicRule(set(ir.AtomicOp), set(ATOMIC_TYPES), {ir.Space.GLOBAL, ir.Space.SHARED})]


@hookimpl
def tilebridge_emit(target: sdk.Target, lowered: ir.Lowered) -> str:
    dialect = Dialect()
    return dialect.source(
        Printer(dialect, kernel, target.lanes, lowered.guards.overlapping).function(cfamily.symbol(position, kernel))
        for position, kernel in enumerate(lowered.kernels)
    )


@hookimpl
def tilebridge_compile(source: str, lowered: ir.Lowered) -> sdk.Binary:
    symbols = [cfamily.symbol(position, kernel) for position, kernel in enumerate(lowered.kernels)]
    return sdk.Binary(source.encode(), tuple(map(sdk.Function, symbols)))


@hookimpl
def tilebridge_load(device: sdk.Device, image: bytes, entries: Sequence[sdk.Entry]) -> Sequence[sdk.Launcher]:
    queue = queue_of(device)
    program = cl.Program(queue.context, image.decode()).build(BUILD_OPTIONS)
    return [Launcher(queue, program, entry) for entry in entries]


@hookimpl
def tilebridge_memory(device: sdk.Device) -> sdk.Memory:
    return Memory(queue_of(device))
