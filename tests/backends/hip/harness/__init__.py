"""Runs HIP kernels on the host, through the real launcher and the real hip-python, with no AMD GPU.

A stand-in `libamdhip64.so` takes each code object, and runs the LLVM IR from which it was made. That checks the
generated source and the launch. It says nothing of instruction selection, real memory ordering or speed.
"""

import contextlib
import copy
import ctypes
import functools
import hashlib
import itertools
import platform
import shutil
import subprocess
import tempfile
import traceback
from pathlib import Path

import pytest

import tilebridge
from tests.backends.hip.harness.retarget import metadata, retarget, size_of
from tests.mirrors import run_mirrored
from tilebridge.backends.hip import compile as compiler
from tilebridge.backends.hip import driver
from tilebridge.backends.hip.targets import TARGETS
from tilebridge.core.ir.dtypes import DTYPES
from tilebridge.runtime.arrays import DeviceArray

_SOURCES = sorted(Path(__file__).parent.glob("*.cpp"))
_HOST = ["-march=x86-64-v3"] if platform.machine() == "x86_64" else []
_folder = functools.cache(lambda: tempfile.TemporaryDirectory(prefix="tilebridge-harness-"))
_numbers = itertools.count()
_paths = []


def _two_over_pi(bits):
    """Its leading bits, by Machin's formula."""
    one = 1 << bits + 64

    def arctan_of_inverse(x):
        return sum((-1) ** n * (one // x ** (2 * n + 1) // (2 * n + 1)) for n in range(bits))

    return (2 * one << bits) // (16 * arctan_of_inverse(5) - 4 * arctan_of_inverse(239))


@functools.cache
def library():
    """Once it is loaded, hip-python finds it by its name."""
    if shutil.which("c++") is None:
        pytest.skip("there is no C++ compiler")
    with contextlib.suppress(RuntimeError):
        driver.api().hipGetDeviceCount()
        pytest.skip("the real HIP runtime is installed, and cannot be replaced")
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in (*_SOURCES, _SOURCES[0].with_name("lanes.h"))))
    path = Path(__file__).parent / "__pycache__" / f"standin-{digest.hexdigest()[:16]}.so"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            flags = ["-std=c++17", "-O2", "-U_FORTIFY_SOURCE", "-shared", "-fPIC", "-Wl,-soname,libamdhip64.so"]
            subprocess.run(["c++", *flags, *_SOURCES, "-o", f"{folder}/built", "-ldl"], check=True)
            Path(folder, "built").replace(path)
    loaded = ctypes.CDLL(str(path))
    loaded.standin_last_fault.restype = ctypes.c_char_p
    (ctypes.c_char * 160).in_dll(loaded, "standin_two_over_pi").raw = _two_over_pi(1280).to_bytes(160, "big")
    return loaded


@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_char_p)
def _translate(address, arch):
    try:
        size = size_of(ctypes.string_at(address, 64))
        notes, text = metadata(ctypes.string_at(address, size)), ctypes.string_at(address + size).decode()
        assert notes["amdhsa.target"].endswith("--" + arch.decode()), "the code object is for another architecture"
        tools, path = compiler.toolchain(), f"{_folder().name}/{next(_numbers)}"
        source = retarget(text, notes["amdhsa.kernels"], arch.decode()).encode()
        flags = ["-O0", *_HOST, "-fPIC", "-w", "-c", "-x", "ir", "-", "-o", f"{path}.o"]
        subprocess.run([*tools.clang, *flags], input=source, check=True)
        subprocess.run([*tools.linker, "-shared", "-Bsymbolic", f"{path}.o", library()._name, "-o", path], check=True)
    except Exception:
        traceback.print_exc()
        return None
    _paths.append(ctypes.create_string_buffer(path.encode()))
    return ctypes.addressof(_paths[-1])


def _plug_in(architectures):
    names = (ctypes.c_char_p * len(architectures))(*(arch.encode() for arch in architectures))
    library().standin_install(names, len(architectures), _translate)
    driver.devices.cache_clear()


@contextlib.contextmanager
def installed(architectures=tuple(TARGETS)):
    """A machine with one device of each architecture. Meanwhile, each code object is followed by its LLVM IR."""
    code_object, version = compiler.code_object, compiler.version

    def with_ir(target, optimised, flags):
        image, assembly = code_object(target, optimised, flags)
        return image + optimised.encode() + b"\0", assembly

    _plug_in(architectures)
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(compiler, "code_object", with_ir)
            patch.setattr(compiler, "version", lambda: f"{version()} with IR")
            yield library()
    finally:
        _plug_in(())


def _view(mirror, offset, like):
    view = copy.copy(mirror)
    view.address += offset
    view.shape, view._dtype = like.shape, DTYPES[like.dtype.name]
    view._strides = tuple(stride // like.itemsize for stride in like.strides)
    return view


def _download(value):
    return value.numpy() if isinstance(value, DeviceArray) else value


run = functools.partial(run_mirrored, tilebridge.to_device, _view, _download)
"""Calls a kernel on NumPy arrays, on the default target's device, be it a stand-in or a real one."""
