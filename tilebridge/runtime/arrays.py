"""One description for NumPy, PyTorch and DLPack arrays and our own. Describing an array never copies it."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from tilebridge.core.errors import ArgumentError, TargetError
from tilebridge.core.ir import DType
from tilebridge.core.ir.dtypes import DTYPES
from tilebridge.core.ir.ops import Array
from tilebridge.plugins import registry
from tilebridge.plugins.devices import HOST, Device, HostTimer, Launch, Memory, Place, Timer
from tilebridge.runtime import destinations, dlpack

_PINNED_KINDS = (3, 11)
"""DLPack's kinds for host memory that a GPU's driver has pinned."""


class View(NamedTuple):
    """Strides count elements. `dtype` is a name, and need not be one that kernels have."""

    owner: object
    address: int
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    place: Place
    writable: bool = True


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def footprint(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The number of elements from an array's first to its last."""
    return 1 + sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True)) if all(shape) else 0


def host_run(address: int, count: int, dtype: DType) -> Array:
    """Host memory as a flat array that does not own it."""
    if not count or not address:
        return np.empty(count, dtype.numpy)
    interface = {"version": 3, "data": (address, False), "shape": (count * dtype.bytes,), "typestr": "|u1"}
    return np.asarray(SimpleNamespace(__array_interface__=interface)).view(dtype.numpy)


def strided(run: Array, shape: Sequence[int], strides: Sequence[int]) -> Array:
    return np.ndarray(shape, run.dtype, run.view(np.uint8), strides=[stride * run.itemsize for stride in strides])


class DeviceArray:
    """An array in a device's memory, for users with no array library. `to_device` makes one."""

    def __init__(self, device: Device, dtype: DType, shape: tuple[int, ...], strides: tuple[int, ...]) -> None:
        self.device = device
        self.shape = shape
        self._dtype = dtype
        self._strides = strides
        self._count = footprint(shape, strides)
        size = max(self._count * dtype.bytes, 1)
        self._memory = memory_of(device)
        self._storage = self._memory.allocate(size) if self._memory else np.empty(size, np.uint8)
        self.address = self._storage.ctypes.data if isinstance(self._storage, np.ndarray) else self._storage.address

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._dtype.numpy

    def view(self) -> View:
        return View(self, self.address, self._dtype.name, self.shape, self._strides, self.device.place)

    def numpy(self) -> Array:
        """A copy on the host, taken when the device has finished its work."""
        run = np.empty(self._count, self.dtype)
        if self._memory and run.size:
            self._memory.download(run.ctypes.data, self.address, run.nbytes)
        elif run.size:
            run[:] = host_run(self.address, self._count, self._dtype)
        return strided(run, self.shape, self._strides)

    def fill(self, dense: Array) -> None:
        """Overwrites the memory from the first element to the last with that of a contiguous host array."""
        if dense.size != self._count or dense.dtype != self.dtype or not dense.flags.c_contiguous:
            raise ArgumentError(f"{self} takes {self._count} contiguous elements of its own dtype")
        if self._memory and dense.size:
            self._memory.upload(self.address, dense.ctypes.data, dense.nbytes)
        elif dense.size:
            host_run(self.address, self._count, self._dtype)[:] = dense.reshape(-1)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.device.place.kind, self.device.place.ordinal

    def __dlpack__(
        self, *, stream: object = None, dl_device: object = None, copy: bool | None = None, **rest: Any
    ) -> Any:
        """Lends the memory to another library, once the device has finished its work."""
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("a DeviceArray is only lent where it is. numpy() copies it to the host")
        if self._memory:
            self._memory.download(ctypes.addressof(byte := ctypes.c_char()), self.address, ctypes.sizeof(byte))
        return dlpack.lend(self, self.address, self._dtype, self.shape, self._strides, self.device.place, **rest)

    def __repr__(self) -> str:
        return f"DeviceArray({self._dtype}{list(self.shape)} on {self.device.name})"


def memory_of(device: Device) -> Memory | None:
    """None for a device that works on host arrays."""
    if device.place == HOST:
        return None
    memory: Memory | None = registry.hook.tilebridge_memory(device=device)
    if memory is None:
        raise TargetError(f"the backend {device.target.backend} cannot allocate memory", hint="Pass every array in.")
    return memory


def to_device(array: object, target: str | None = None) -> DeviceArray:
    """A row-major copy of a host array on the target's device; with no target, on the best device present."""
    try:
        view = describe(array)
    except (TypeError, BufferError) as error:
        raise ArgumentError(f"to_device cannot take this array: {error}") from error
    if view.place != HOST:
        raise ArgumentError("to_device takes a host array, and this one is on a device already")
    if view.dtype not in DTYPES:
        raise ArgumentError(f"kernels have no dtype {view.dtype}", hint=f"They have {', '.join(DTYPES)}.")
    dtype = DTYPES[view.dtype]
    if not isinstance(array, np.ndarray):
        array = strided(host_run(view.address, footprint(view.shape, view.strides), dtype), view.shape, view.strides)
    result = DeviceArray(destinations.select(target, None)[1], dtype, view.shape, dense_strides(view.shape))
    result.fill(np.ascontiguousarray(array))
    return result


def is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_array(value: object) -> bool:
    return hasattr(value, "__dlpack_device__")


def dtype_name(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def torch_dtype(name: str) -> Any:
    return getattr(sys.modules["torch"], name)


def stored_dtype(name: str) -> DType | None:
    """For the name of an array's dtype. PyTorch's narrow floats are bytes to a kernel."""
    return DTYPES.get("uint8" if name in ("float4_e2m1fn_x2", "float8_e8m0fnu") else name)


@functools.lru_cache(maxsize=1024)
def _numpy_layout(dtype: np.dtype[Any], steps: tuple[int, ...]) -> tuple[str, tuple[int, ...]]:
    """The dtype's name, which NumPy takes microseconds to make, and the strides in elements."""
    if not dtype.isnative or any(step % (dtype.itemsize or 1) for step in steps):
        raise BufferError("its bytes are swapped, or its strides are not whole elements")
    return dtype.name, tuple(step // (dtype.itemsize or 1) for step in steps)


def describe(value: Any) -> View:
    """Raises TypeError for what is no array, and BufferError for an array whose memory a kernel cannot use."""
    if isinstance(value, DeviceArray):
        return value.view()
    if isinstance(value, np.ndarray):
        name, strides = _numpy_layout(value.dtype, value.strides)
        return View(value, value.ctypes.data, name, value.shape, strides, HOST, value.flags.writeable)
    if not hasattr(value, "__dlpack_device__"):
        raise TypeError(f"a {type(value).__name__} is no NumPy, PyTorch or DLPack array")
    try:
        kind, ordinal = value.__dlpack_device__()
        place = HOST if kind in (HOST.kind, *_PINNED_KINDS) else Place(int(kind), ordinal)
        if is_torch(value):
            if value.is_neg() or value.layout != sys.modules["torch"].strided:
                raise BufferError("it is sparse, or a lazily negated view")
            return View(value, value.data_ptr(), dtype_name(value), tuple(value.shape), value.stride(), place)
        found = dlpack.export(value, current_stream(place))
    except (RuntimeError, ValueError) as error:
        raise BufferError(str(error)) from error
    strides = dense_strides(found.shape) if found.strides is None else found.strides
    # JAX's arrays never change, and its export does not say so.
    writable = found.writable and not isinstance(value, getattr(sys.modules.get("jax"), "Array", ()))
    return View(found.capsule, found.address, found.dtype, found.shape, strides, place, writable)


def torch_device(place: Place) -> Any:
    """PyTorch's name for a place, if PyTorch is imported and can use it. It calls every GPU "cuda"."""
    torch = sys.modules.get("torch")
    if torch is None:
        return None
    if place == HOST:
        return torch.device("cpu")
    its_kind = 10 if torch.version.hip else 2
    return torch.device("cuda", place.ordinal) if place.kind == its_kind and torch.cuda.is_available() else None


def current_stream(place: Place) -> int:
    """PyTorch's current stream where it is in use, and else the default stream."""
    torch = sys.modules.get("torch")
    if place == HOST or torch is None or not torch.cuda.is_initialized() or torch_device(place) is None:
        return 0
    return int(torch._C._cuda_getCurrentRawStream(place.ordinal))


def stream_reader(place: Place, like: object) -> Callable[[], int]:
    """`current_stream`, with as little work as a call with arrays such as `like` allows."""
    if place != HOST and is_torch(like) and torch_device(place) is not None:
        return functools.partial(sys.modules["torch"]._C._cuda_getCurrentRawStream, place.ordinal)
    return functools.partial(current_stream, place)


@functools.cache
def timer_of(device: Device) -> Timer:
    timer: Timer | None = None if device.place == HOST else registry.hook.tilebridge_timer(device=device)
    return timer or HostTimer()


def finish(device: Device, stream: int) -> None:
    """Waits for the work on a stream."""
    timer = timer_of(device)
    timer.seconds(mark := timer.mark(stream), mark)


def is_foreign(owner: object) -> bool:
    """Whether an array's library has streams that we do not know. It could read, free or reuse the memory too soon."""
    return not (is_torch(owner) or isinstance(owner, DeviceArray))


def awaited(launch: Launch, device: Device) -> Launch:
    """For foreign arrays on a device: a launch that returns when the kernel has ended."""

    def launch_and_wait(stream: int) -> None:
        launch(stream)
        finish(device, stream)

    return launch_and_wait


def allocator(
    device: Device, like: Any, dtype: DType, shape: tuple[int, ...], strides: tuple[int, ...], torch_name: str
) -> Callable[[], Any]:
    """Makes uninitialised arrays of the library of `like`. With None, that is PyTorch on a GPU that it can use."""
    if is_torch(like) or (like is None and device.place != HOST and torch_device(device.place) is not None):
        torch = sys.modules["torch"]
        where = torch_device(device.place) if like is None else like.device
        return functools.partial(torch.empty_strided, shape, strides, dtype=torch_dtype(torch_name), device=where)
    if device.place == HOST and not isinstance(like, DeviceArray):
        return lambda: strided(np.empty(footprint(shape, strides), dtype.numpy), shape, strides)
    return functools.partial(DeviceArray, device, dtype, shape, strides)


def run_of(view: View) -> tuple[Array, Callable[[], None]]:
    """A host copy of the memory from an array's first element to its last, and a function that writes it back."""
    dtype, count = stored_dtype(view.dtype), footprint(view.shape, view.strides)
    if dtype is None:
        raise ArgumentError(f"kernels have no dtype {view.dtype}")
    if view.place == HOST or not count:
        live = host_run(view.address, count, dtype)
        run = live.copy()
        return run, functools.partial(np.copyto, live, run)
    memory, run = memory_of(destinations.for_place(view.place)[1]), np.empty(count, dtype.numpy)
    assert memory
    memory.download(run.ctypes.data, view.address, run.nbytes)
    return run, lambda: memory.upload(view.address, run.ctypes.data, run.nbytes)


def poison(array: Any) -> None:
    """Sets every bit of an array that `allocator` made. In each float type, that is NaN."""
    if is_torch(array):
        array.untyped_storage().fill_(255)
    elif isinstance(array, DeviceArray):
        size = footprint(array.shape, array.view().strides) * array.dtype.itemsize
        array.fill(np.full(size, 255, np.uint8).view(array.dtype))
    else:
        array[...] = np.full(array.itemsize, 255, np.uint8).view(array.dtype)[0]


def on_host(value: Any) -> Array:
    """A NumPy copy of any array."""
    if isinstance(value, np.ndarray) or not is_array(value):
        return np.array(value)
    view = describe(value.cpu() if is_torch(value) else value)
    return strided(run_of(view)[0], view.shape, view.strides)


def for_reference(inputs: Sequence[Any]) -> list[Any]:
    """Our own arrays have no arithmetic, so a reference gets NumPy copies of them."""
    return [value.numpy() if isinstance(value, DeviceArray) else value for value in inputs]


def snapshot(value: Any) -> Any:
    """A copy that later launches leave alone."""
    return value.detach().clone() if is_torch(value) else on_host(value)


@contextlib.contextmanager
def preserved(values: Sequence[Any]) -> Iterator[Callable[[], None]]:
    """Gives a function that puts the arrays' content back, and calls it at the end."""
    steps: list[Callable[[], object]] = []
    for value in values:
        if is_torch(value) and not value.is_cpu:
            # Through its storage, so that neither autograd nor inference mode sees a change.
            start, size = value.storage_offset(), footprint(value.shape, value.stride())
            live = value.untyped_storage()[start * value.itemsize : (start + size) * value.itemsize]
            steps.append(functools.partial(live.copy_, live.clone(), non_blocking=True))
        else:
            steps.append(run_of(describe(value))[1])

    def restore() -> None:
        for step in steps:
            step()

    try:
        yield restore
    finally:
        restore()
