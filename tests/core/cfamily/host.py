"""The portable dialect as a backend for this machine's C compiler, which traps on undefined behaviour."""

import ctypes
import shutil
import subprocess
import sys

import numpy as np
import pytest

from tilebridge.core.cfamily import Dialect, Printer, symbol
from tilebridge.core.ir import ONE, Buffer, Space, ThreadKernel, Var

needs_compiler = pytest.mark.skipif(shutil.which("cc") is None, reason="there is no C compiler")
THREAD = Var.below("thread", 1 << 20)


class HostDialect(Dialect):
    def library(self, name, dtype):
        return super().library("1 / sqrt" if name == "rsqrt" else name, dtype)


class HostPrinter(Printer):
    """A call of the function is one thread."""

    def heading(self, symbol, parameters):
        return f"void {symbol}({', '.join(['int thread', *parameters])})"

    def thread_index(self):
        return "thread"

    def block_index(self, axis):
        return "0"

    def declare_shared_memory(self):
        return f"static u8 {self.shared_memory}[{self.kernel.shared_bytes}] __attribute__((aligned(1024)));"

    def barrier(self, stmt):
        raise NotImplementedError

    def atomic(self, stmt, results):
        raise NotImplementedError


def tensor(name, dtype, size):
    return Buffer.dense(name, dtype, Space.GLOBAL, (size,))


def source(body, buffers, threads=1, name="main"):
    kernel = ThreadKernel(
        name,
        tuple(buffers),
        {},
        frozenset(buffers),
        (ONE,),
        Var("units"),
        (),
        threads,
        THREAD,
        Var("wave"),
        tuple(body),
    )
    dialect, function = HostDialect(), symbol(0, kernel)
    text = dialect.source([HostPrinter(dialect, kernel, 32, overlapping=False).function(function)])
    headers = "#define _GNU_SOURCE\n" + "".join(f"#include <{name}.h>\n" for name in ("math", "stdbool", "stdio"))
    pointers = "".join(f", p[{position}]" for position in range(len(buffers)))
    launch = f"void launch(void** p) {{ for (int t = 0; t < {threads}; ++t) {function}(t{pointers}); fflush(stdout); }}"
    return f"{headers}{text}{launch}\n"


def run(folder, body, arrays, threads=1, name="main"):
    """Runs `body` on `arrays`, a dict from buffer to array. Undefined behaviour is reported on standard error."""
    library = folder / f"kernel{len(list(folder.iterdir()))}.so"
    flags = ["-shared", "-fPIC", "-fsanitize=undefined,float-cast-overflow", "-Werror=implicit-function-declaration"]
    text = source(body, list(arrays), threads, name)
    done = subprocess.run(["cc", *flags, "-xc", "-", "-o", library, "-lm"], input=text, text=True, capture_output=True)
    if done.returncode and "ubsan" in done.stderr:
        pytest.skip("the C compiler has no sanitiser for undefined behaviour")
    print(done.stderr, file=sys.stderr, end="")
    assert done.returncode == 0
    pointers = np.array([array.ctypes.data for array in arrays.values()], np.uintp)
    ctypes.CDLL(str(library)).launch(ctypes.c_void_p(pointers.ctypes.data))
