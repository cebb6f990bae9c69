"""Borrows and lends arrays through the DLPack protocol. The structures are those of dlpack.h, version 1."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from tilebridge.core.ir import DType
from tilebridge.plugins.devices import Place

_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_NAMED = {6: "bool", 10: "float8_e4m3fn", 12: "float8_e5m2"}
_READ_ONLY, _COPIED = 1, 2


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Export(NamedTuple):
    capsule: object
    """Keeps the memory alive. It is left unconsumed, so it releases the export itself."""
    address: int
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    """None means row-major."""
    writable: bool


def export(array: Any, stream: int) -> Export:
    """The producer makes the array's content visible to `stream`."""
    try:
        capsule = array.__dlpack__(stream=stream or None, max_version=(1, 0), copy=False)
    except TypeError:  # The protocol's own way to detect a producer from before version 1.
        capsule = array.__dlpack__(stream=stream or None)
    name = _name(capsule)
    if name == b"dltensor_versioned":
        versioned = _Versioned.from_address(_pointer(capsule, name))
        if versioned.version[0] != 1 or versioned.flags & _COPIED:
            raise BufferError("it exports a copy, or a DLPack version other than 1")
        tensor, writable = versioned.tensor, not versioned.flags & _READ_ONLY
    else:
        tensor, writable = _Tensor.from_address(_pointer(capsule, name)), True
    dtype = _NAMED.get(tensor.code) or f"{_KINDS.get(tensor.code, f'DLPack type {tensor.code} of ')}{tensor.bits}"
    return Export(
        capsule,
        (tensor.data or 0) + tensor.byte_offset,
        dtype if tensor.lanes == 1 else f"{dtype}x{tensor.lanes}",
        tuple(tensor.shape[: tensor.rank]),
        tuple(tensor.strides[: tensor.rank]) if tensor.strides else None,
        writable,
    )


def lend(
    owner: object,
    address: int,
    dtype: DType,
    shape: Sequence[int],
    strides: Sequence[int],
    place: Place,
    **options: Any,
) -> Any:
    """A capsule that keeps `owner` alive.

    NumPy makes it, for an array that is never read: a deleter of ours would call Python even after its exit.
    """
    steps = tuple(stride * dtype.bytes for stride in strides)
    interface = {"version": 3, "data": (address, False), "shape": shape, "strides": steps, "typestr": f"u{dtype.bytes}"}
    capsule = np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner)).__dlpack__(**options)
    name = _name(capsule)
    pointer = _pointer(capsule, name)
    tensor = _Versioned.from_address(pointer).tensor if name == b"dltensor_versioned" else _Tensor.from_address(pointer)
    codes = {kind: code for code, kind in (*_KINDS.items(), *_NAMED.items())}
    tensor.code = codes[dtype.name if dtype.name in codes else dtype.name.rstrip("0123456789")]
    tensor.device[:] = place
    return capsule
