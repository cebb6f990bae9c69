"""Calls TVM's registered functions through its stable C interface, `tvm/ffi/c_api.h`.

Its Python package is not imported: that takes seconds, and imports PyTorch wherever it is installed. Calls release the
interpreter lock.
"""

from __future__ import annotations

import ctypes
import functools
import importlib.util
import weakref
from pathlib import Path
from typing import Any

from tilebridge.core.errors import InternalError, TargetError

_NONE, _INT, _BOOL, _RAW_STRING, _SMALL_STRING, _FIRST_OBJECT, _STRING = 0, 1, 2, 8, 11, 64, 65
_HEADER_BYTES = 24
_LIBRARIES = (("tvm_ffi", "libtvm_ffi"), ("tvm", "libtvm_runtime"), ("tvm", "libtvm_compiler"))


class _Any(ctypes.Structure):
    _fields_ = (("kind", ctypes.c_int32), ("length", ctypes.c_uint32), ("value", ctypes.c_int64))


class _Text(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("size", ctypes.c_size_t))

    def __str__(self) -> str:
        return ctypes.string_at(self.data, self.size).decode(errors="replace")


@functools.cache
def library_files() -> tuple[Path, ...]:
    """In the order of loading. Raises where the extra is missing."""
    files = []
    for package, stem in _LIBRARIES:
        spec = importlib.util.find_spec(package)
        found = sorted(Path(spec.origin).parent.glob(f"lib/{stem}.*")) if spec and spec.origin else []
        if not found:
            raise TargetError("the cpu backend needs apache-tvm", hint="Install it: pip install 'tilebridge[cpu]'.")
        files.append(found[0])
    return tuple(files)


@functools.cache
def _interface() -> ctypes.CDLL:
    *runtimes, compiler = library_files()
    libraries = [ctypes.CDLL(str(file), ctypes.RTLD_GLOBAL) for file in runtimes]
    ctypes.CDLL(str(compiler), ctypes.RTLD_LOCAL)  # Its LLVM must not meet Triton's.
    return libraries[0]


class Handle:
    """One reference to an object of TVM's. If that is a function, calling the handle calls it."""

    def __init__(self, kind: int, address: int) -> None:
        self.kind, self.address = kind, address
        # At exit, another thread may still be running a module's code.
        weakref.finalize(self, _interface().TVMFFIObjectDecRef, ctypes.c_void_p(address)).atexit = False

    def __call__(self, *arguments: Handle | str | int | None) -> Any:
        texts = {each: ctypes.create_string_buffer(each.encode()) for each in arguments if isinstance(each, str)}
        packed, result = (_Any * len(arguments))(), _Any()
        for slot, each in zip(packed, arguments, strict=True):
            if isinstance(each, Handle):
                slot.kind, slot.value = each.kind, each.address
            elif isinstance(each, str):
                slot.kind, slot.value = _RAW_STRING, ctypes.addressof(texts[each])
            elif each is not None:
                slot.kind, slot.value = _BOOL if isinstance(each, bool) else _INT, each
        if _interface().TVMFFIFunctionCall(ctypes.c_void_p(self.address), packed, len(packed), ctypes.byref(result)):
            raise InternalError(f"TVM failed: {_raised()}")
        return _unpacked(result)


def _unpacked(result: _Any) -> Any:
    if result.kind == _SMALL_STRING:
        return bytes(result)[_Any.value.offset :][: result.length].decode()
    if result.kind < _FIRST_OBJECT:
        return None if result.kind == _NONE else result.value
    handle = Handle(result.kind, result.value)
    return str(_Text.from_address(handle.address + _HEADER_BYTES)) if result.kind == _STRING else handle


def _raised() -> str:
    error = ctypes.c_void_p()
    _interface().TVMFFIErrorMoveFromRaised(ctypes.byref(error))
    kind, message = (_Text * 2).from_address((error.value or 0) + _HEADER_BYTES)
    text = f"{kind}: {message}"
    _interface().TVMFFIObjectDecRef(error)
    return text


@functools.cache
def _function(name: str) -> Handle:
    text, found = ctypes.create_string_buffer(name.encode()), ctypes.c_void_p()
    _interface().TVMFFIFunctionGetGlobal(ctypes.byref(_Text(ctypes.addressof(text), len(name))), ctypes.byref(found))
    if not found.value:
        hint = "Install the version that tilebridge[cpu] names."
        raise TargetError(f"the installed apache-tvm has no function {name}", hint=hint)
    return Handle(_FIRST_OBJECT, found.value)


def call(name: str, *arguments: Handle | str | int | None) -> Any:
    return _function(name)(*arguments)
