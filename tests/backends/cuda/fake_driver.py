"""A stand-in for libcuda behind the real cuda-bindings, with the C signatures of cuda.h.

Device memory is host memory, and a launch is only recorded. Install it in a fresh process, before any driver call.
"""

import ctypes
import mmap
import subprocess
import threading
from ctypes import POINTER, c_char_p, c_float, c_int, c_size_t, c_uint, c_uint32, c_uint64, c_void_p
from types import SimpleNamespace

SHIM = """
void* (*resolve)(const char*);
int cuGetProcAddress_v2(const char* name, void** function, int version, unsigned long long flags, int* status) {
    *function = resolve(name);
    return 0;
}
"""
INVALID_VALUE, NO_MEMORY, NO_DEVICE, INVALID_CONTEXT, INVALID_HANDLE = 1, 2, 100, 201, 400


def build(folder):
    library = folder / "libcuda.so.1"
    command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", library, "-x", "c", "-"]
    subprocess.run(command, input=SHIM, text=True, check=True)
    return library


def takes(*types, context=False):
    def decorate(method):
        method.prototype, method.needs_context = ctypes.CFUNCTYPE(c_int, *types), context
        return method

    return decorate


class _Thread(threading.local):
    def __init__(self):
        self.contexts = []
        self.capture_mode = 0


class FakeDriver:
    """A context's handle is its device's ordinal plus one."""

    def __init__(self, library, capabilities=(90,)):
        self.capabilities = capabilities
        self.thread = _Thread()
        self.modules, self.functions, self.launches, self.maps, self.events = [], [], [], [], []
        self.memory = {}
        self.capturing, self.running = set(), set()
        self.argument_sizes = ()
        self.failure = 0
        self.clock = 0
        self._callbacks = {}
        self._resolve = ctypes.CFUNCTYPE(c_void_p, c_char_p)(self.resolve)
        shim = ctypes.CDLL(str(library))
        c_void_p.in_dll(shim, "resolve").value = ctypes.cast(self._resolve, c_void_p).value

    def resolve(self, name):
        method = getattr(self, name.decode(), None)
        if method is None:
            return None

        def call(*arguments):
            return INVALID_CONTEXT if method.needs_context and not self.thread.contexts else method(*arguments) or 0

        return ctypes.cast(self._callbacks.setdefault(name, method.prototype(call)), c_void_p).value

    @takes(c_uint)
    def cuInit(self, flags):
        return 0 if self.capabilities else NO_DEVICE

    @takes(POINTER(c_int))
    def cuDriverGetVersion(self, version):
        version[0] = 13010

    @takes(POINTER(c_int))
    def cuDeviceGetCount(self, count):
        count[0] = len(self.capabilities)

    @takes(POINTER(c_int), c_int)
    def cuDeviceGet(self, device, ordinal):
        device[0] = ordinal

    @takes(c_void_p, c_int, c_int)
    def cuDeviceGetName(self, name, length, device):
        ctypes.memmove(name, b"Fake GPU\0", 9)

    @takes(POINTER(c_int), c_int, c_int)
    def cuDeviceGetAttribute(self, value, attribute, device):
        major, minor = divmod(self.capabilities[device], 10)
        value[0] = {16: 132, 38: 1 << 20, 75: major, 76: minor, 81: 167936, 97: 166912}[attribute]

    @takes(POINTER(c_void_p), c_int)
    def cuDevicePrimaryCtxRetain(self, context, device):
        context[0] = device + 1

    @takes(c_void_p)
    def cuCtxPushCurrent(self, context):
        self.thread.contexts.append(context)

    @takes(POINTER(c_void_p), context=True)
    def cuCtxPopCurrent(self, context):
        context[0] = self.thread.contexts.pop()

    @takes(POINTER(c_void_p))
    def cuCtxGetCurrent(self, context):
        context[0] = self.thread.contexts[-1] if self.thread.contexts else None

    @takes(context=True)
    def cuCtxSynchronize(self):
        return self.failure

    @takes(POINTER(c_int))
    def cuThreadExchangeStreamCaptureMode(self, mode):
        mode[0], self.thread.capture_mode = self.thread.capture_mode, mode[0]

    @takes(POINTER(c_void_p), c_void_p, context=True)
    def cuModuleLoadData(self, module, image):
        if ctypes.string_at(image, 4) != b"\x7fELF":
            return INVALID_VALUE
        self.modules.append(self.thread.contexts[-1])
        module[0] = len(self.modules)
        return 0

    @takes(POINTER(c_void_p), c_void_p, c_char_p, context=True)
    def cuModuleGetFunction(self, function, module, name):
        context = self.modules[module - 1]
        self.functions.append(SimpleNamespace(name=name.decode(), module=module, context=context, shared=48 << 10))
        function[0] = len(self.functions)

    @takes(c_void_p, c_int, c_int)
    def cuFuncSetAttribute(self, function, attribute, value):
        self.functions[function - 1].shared = value
        return 0 if attribute == 8 else INVALID_VALUE

    @takes(c_char_p, POINTER(c_void_p), c_int, c_uint64, POINTER(c_int))
    def cuGetProcAddress(self, name, function, version, flags, found):
        function[0], found[0] = self.resolve(name), 0

    @takes(c_void_p, POINTER(c_int))
    def cuStreamIsCapturing(self, stream, status):
        status[0] = stream in self.capturing

    @takes(c_void_p, context=True)
    def cuModuleUnload(self, module):
        assert module not in self.running and not self.capturing
        self.modules[module - 1] = None

    @takes(c_void_p, c_void_p, POINTER(c_void_p), c_void_p, context=True)
    def cuLaunchKernelEx(self, address, handle, parameters, extra):
        from cuda.bindings.driver import CUlaunchConfig

        config, function = CUlaunchConfig(address), self.functions[handle - 1]
        x, y, z, threads, ty, tz = (getattr(config, f"{kind}Dim{axis}") for kind in ("grid", "block") for axis in "XYZ")
        shared, stream = config.sharedMemBytes, int(config.hStream)
        assert self.modules[function.module - 1] and not config.numAttrs
        self.running.add(function.module)
        if function.context != self.thread.contexts[-1]:
            return INVALID_HANDLE
        if shared > function.shared or extra or 0 in (x, y, z):
            return INVALID_VALUE
        arguments = [ctypes.string_at(parameters[at], size) for at, size in enumerate(self.argument_sizes)]
        launch = SimpleNamespace(grid=(x, y, z), block=(threads, ty, tz), shared=shared, stream=stream)
        launch.function, launch.arguments = function, arguments
        self.launches.append(launch)
        self.clock += 2
        return self.failure

    @takes(c_void_p, c_int, c_uint32, c_void_p, *[POINTER(c_uint64)] * 2, *[POINTER(c_uint32)] * 2, *[c_int] * 4)
    def cuTensorMapEncodeTiled(self, encoded, dtype, rank, address, shape, strides, box, steps, *modes):
        if encoded % 8 or address % 16 or not strides or 0 in shape[:rank]:
            return INVALID_VALUE
        self.maps.append((dtype, address, shape[:rank], strides[: rank - 1], box[:rank], steps[:rank], *modes))
        ctypes.memset(encoded, len(self.maps), 128)
        return 0

    @takes(POINTER(c_uint64), c_size_t, context=True)
    def cuMemAlloc(self, pointer, size):
        if size > 1 << 30:
            return NO_MEMORY
        block = mmap.mmap(-1, size)
        pointer[0] = ctypes.addressof(ctypes.c_char.from_buffer(block))
        self.memory[pointer[0]] = block
        return 0

    @takes(c_uint64, context=True)
    def cuMemFree(self, pointer):
        self.running.clear()
        del self.memory[pointer]

    @takes(c_uint64, c_void_p, c_size_t, context=True)
    def cuMemcpyHtoD(self, dest, source, size):
        self.memory[dest][:size] = ctypes.string_at(source, size)

    @takes(c_void_p, c_uint64, c_size_t, context=True)
    def cuMemcpyDtoH(self, dest, source, size):
        ctypes.memmove(dest, self.memory[source][:size], size)

    @takes(c_uint64, c_uint, c_size_t, c_void_p, context=True)
    def cuMemsetD32Async(self, dest, value, count, stream):
        self.clock += 100
        return 0 if 4 * count <= len(self.memory[dest]) else INVALID_VALUE

    @takes(POINTER(c_void_p), c_uint, context=True)
    def cuEventCreate(self, event, flags):
        self.events.append(None)
        event[0] = len(self.events)

    @takes(c_void_p, c_void_p, context=True)
    def cuEventRecord(self, event, stream):
        self.events[event - 1] = self.clock

    @takes(c_void_p)
    def cuEventSynchronize(self, event):
        return self.failure

    @takes(POINTER(c_float), c_void_p, c_void_p)
    def cuEventElapsedTime(self, milliseconds, start, end):
        milliseconds[0] = self.events[end - 1] - self.events[start - 1]

    @takes(c_void_p)
    def cuEventDestroy(self, event):
        self.events[event - 1] = None
